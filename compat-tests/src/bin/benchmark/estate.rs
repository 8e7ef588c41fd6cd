//! Many small topics on one broker, and the groups that read them.

use anyhow::Result;
use bytes::Bytes;
use ferry_client::{CommittedOffset, NewTopic};
use ferry_compat_tests::{Client, eventually};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Now, Offset, TopicPartition};

use crate::contestants::{eager_client, wait_for_records};
use crate::produce::produce;

pub const TOPIC_PREFIX: &str = "topic-";
const PARTITIONS_PER_TOPIC: usize = 10;
const TOPICS_PER_REQUEST: usize = 100;
const PARTITIONS_PER_REQUEST: usize = 2_000;

pub struct Estate {
    pub client: Client,
    pub partitions: Vec<TopicPartition>,
    pub records: i64,
}

impl Estate {
    pub fn new(client: Client) -> Self {
        Self { client, partitions: Vec::new(), records: 0 }
    }

    /// Adds topics up to that many partitions, and writes to all.
    pub async fn grow_to(&mut self, partitions: u32) -> Result<()> {
        let cluster = eager_client(self.client.bootstrap())?;
        let [have, want] = [self.partitions.len(), partitions as usize];
        let numbers = have / PARTITIONS_PER_TOPIC..want / PARTITIONS_PER_TOPIC;
        let topic = |number| format!("{TOPIC_PREFIX}{number:04}");
        for names in Vec::from_iter(numbers.map(topic)).chunks(TOPICS_PER_REQUEST) {
            let count = PARTITIONS_PER_TOPIC as i32;
            cluster
                .create_topics(&Vec::from_iter(names.iter().map(|it| NewTopic::new(it, count, 1))))
                .await?;
            for name in names {
                self.partitions.extend((0..count).map(|it| TopicPartition::new(name.as_str(), it)));
            }
            wait_for_records(self.client.bootstrap(), &self.partitions, 0).await?;
        }
        self.write_to_all().await
    }

    /// One more record in each partition.
    pub async fn write_to_all(&mut self) -> Result<()> {
        self.write_each(1).await
    }

    /// One more batch of so many records in each partition.
    pub async fn write_each(&mut self, records: usize) -> Result<()> {
        let mut batch = BatchBuilder::new(Now::read().wall);
        (0..records).for_each(|_| _ = batch.push(None, Some(&[b'x'; 500])));
        let batch = Bytes::from(batch.finish());
        let leader = self.client.connect().await?;
        for names in self.partitions.chunks(PARTITIONS_PER_REQUEST) {
            produce(&leader, &Vec::from_iter(names.iter().map(|name| (name, batch.clone()))))
                .await?;
        }
        self.records += (self.partitions.len() * records) as i64;
        Ok(())
    }

    /// Has each group commit `offset` on all partitions of one topic.
    pub async fn commit(&self, groups: usize, offset: Offset) -> Result<()> {
        let cluster = self.client.cluster()?;
        let position = CommittedOffset { offset, leader_epoch: None, metadata: String::new() };
        for (group, topic) in (0..groups).zip(self.partitions.chunks(PARTITIONS_PER_TOPIC).cycle())
        {
            let offsets = topic.iter().map(|name| (name.clone(), position.clone())).collect();
            let commit =
                async || Ok(cluster.commit_offsets(&format!("group-{group}"), &offsets).await?);
            eventually("a commit", commit).await?;
        }
        Ok(())
    }
}

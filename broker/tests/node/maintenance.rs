//! Retention, compaction, producer expiry and syncing, as a running node does them.

use std::fs;

use bytes::Bytes;
use ferry_client::{ConfigResource, OffsetSpec};
use ferry_wire::batch::{BatchBuilder, batches};
use ferry_wire::{Now, ProducerEpoch, ProducerId, Timestamp, TopicPartition};

use crate::configs::{BROKER, alter};
use crate::support::{TestNode, eventually, fetch_request, finish, values};

const HOUR: i64 = 3_600_000;

pub async fn busy_node(more: &[(&str, &str)]) -> TestNode {
    let intervals = [
        "log.initial.task.delay.ms",
        "log.retention.check.interval.ms",
        "log.cleaner.backoff.ms",
        "log.flush.scheduler.interval.ms",
        "log.flush.offset.checkpoint.interval.ms",
        "producer.id.expiration.check.interval.ms",
    ];
    TestNode::with(&[&intervals.map(|key| (key, "20")), more].concat()).await
}

pub fn aged(hours: i64) -> BatchBuilder {
    BatchBuilder::new(Timestamp(Now::read().wall.0 - hours * HOUR))
}

impl TestNode {
    pub async fn put(&self, topic: &str, mut batch: BatchBuilder, key: &str, value: Option<&str>) {
        let batch = batch.push(Some(key.as_bytes()), value.map(str::as_bytes)).finish();
        assert_eq!(self.produce(topic, 0, Bytes::from(batch)).await.error_code, 0);
    }

    /// The log start, and every value from there on. `None` if the start moved meanwhile.
    async fn contents(&self, topic: &str) -> Option<(i64, Vec<String>)> {
        let name = TopicPartition::new(topic, 0);
        let starts =
            self.cluster.list_offsets(std::slice::from_ref(&name), OffsetSpec::Earliest).await;
        let start = starts.all().unwrap()[&name].0;
        let (mut offset, mut all) = (start, Vec::new());
        loop {
            let response = self.send(&fetch_request(topic, &[(0, offset)]), 12).await;
            let answer =
                Some(&response.responses[0].partitions[0]).filter(|a| a.error_code == 0)?;
            let bytes = answer.records.clone().unwrap_or_default();
            let Some(last) = batches(&bytes).flatten().last() else {
                return Some((start, all));
            };
            offset = last.next_offset().0;
            all.extend(values(&bytes));
        }
    }

    pub async fn comes_to_hold(&self, topic: &str, start: i64, expected: &[&str]) {
        eventually(&format!("{topic} holds {expected:?} from offset {start}"), async || {
            self.contents(topic).await.filter(|found| found.0 == start && found.1 == expected)
        })
        .await;
    }

    async fn checkpoint_comes_to_say(&self, file: &str, line: &str) {
        eventually(&format!("{file} says {line}"), async || {
            let text = fs::read_to_string(self.data.path().join(file)).ok()?;
            text.lines().any(|found| found == line).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn records_expire_by_age_and_by_size_and_stay_gone() {
    let node = busy_node(&[]).await;
    node.create_topic("aged", 1, &[("segment.ms", "1"), ("retention.ms", "36000000")]).await;
    node.create_topic("sized", 1, &[("segment.ms", "1"), ("retention.bytes", "100")]).await;
    node.create_topic("kept", 1, &[("segment.ms", "1"), ("retention.ms", "-1")]).await;
    for topic in ["kept", "aged", "sized"] {
        for (hours, value) in [(20, "a"), (3, "b"), (2, "c"), (1, "d")] {
            node.put(topic, aged(hours), "key", Some(value)).await;
        }
    }
    node.comes_to_hold("aged", 1, &["b", "c", "d"]).await;
    node.comes_to_hold("sized", 2, &["c", "d"]).await;
    let node = node.restart().await;
    assert_eq!(node.contents("aged").await.unwrap().0, 1);
    assert_eq!(node.contents("kept").await.unwrap().1, ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn an_idle_compacted_topic_ends_with_each_keys_last_value() {
    let node = busy_node(&[]).await;
    let configs = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "1"),
        ("delete.retention.ms", "0"),
    ];
    node.create_topic("table", 1, &configs).await;
    for (key, value) in [("a", Some("a1")), ("b", Some("b1")), ("a", Some("a2")), ("b", None)] {
        node.put("table", aged(1), key, value).await;
    }
    node.checkpoint_comes_to_say("cleaner-offset-checkpoint", "table 0 4").await;
    node.comes_to_hold("table", 0, &["a2", ""]).await;

    // The next pass takes the tombstone too.
    let node = node.restart().await;
    node.put("table", aged(1), "c", Some("c1")).await;
    node.comes_to_hold("table", 0, &["a2", "c1"]).await;
}

#[tokio::test]
async fn a_damaged_partition_does_not_hold_up_the_compaction_of_others() {
    let node = busy_node(&[]).await;
    for topic in ["damaged", "sound"] {
        node.create_topic(topic, 1, &[("segment.ms", "1")]).await;
        for (hours, value) in [(3, "old"), (2, "new"), (1, "active")] {
            node.put(topic, aged(hours), "key", Some(value)).await;
        }
    }
    let segment = node.data.path().join("damaged-0/00000000000000000000.log");
    let mut bytes = fs::read(&segment).unwrap();
    bytes[70] ^= 1;
    fs::write(&segment, &bytes).unwrap();
    for topic in ["damaged", "sound"] {
        let policy = [("cleanup.policy".to_owned(), Some("compact".to_owned()))];
        let change = [(ConfigResource::Topic(topic.to_owned()), policy.into())];
        node.cluster.alter_configs(&change.into()).await.all().unwrap();
    }
    node.comes_to_hold("sound", 0, &["new", "active"]).await;
    let kept = async || fs::read(segment.with_extension("log.0.damaged")).ok();
    assert_eq!(eventually("compaction has the damage set aside", kept).await, bytes);
}

#[tokio::test]
async fn an_idle_producer_is_forgotten() {
    let node = busy_node(&[("producer.id.expiration.ms", "36000000")]).await;
    node.create_topic("events", 1, &[]).await;
    let send = async |producer, hours, sequence| {
        let batch = aged(hours).producer(ProducerId(producer), ProducerEpoch(0), sequence);
        node.produce("events", 0, finish(batch, &["value"])).await.error_code
    };
    assert_eq!((send(1, 1, 0).await, send(2, 20, 0).await), (0, 0));
    // Only an unknown producer may start at any sequence number.
    eventually("producer 2 expires", async || (send(2, 0, 50).await == 0).then_some(())).await;
    assert_eq!(
        send(1, 0, 50).await,
        kafka_protocol::ResponseError::OutOfOrderSequenceNumber.code()
    );
}

#[tokio::test]
async fn rolled_segments_and_topics_with_flush_settings_are_synced() {
    let node = busy_node(&[]).await;
    let topics = [("segment.ms", "1", 2), ("flush.ms", "1", 3), ("flush.messages", "3", 3)];
    for (key, value, synced) in topics {
        node.create_topic(key, 1, &[(key, value)]).await;
        for hours in [3, 2, 1] {
            node.put(key, aged(hours), "key", Some("value")).await;
        }
        let line = format!("{key} 0 {synced}");
        node.checkpoint_comes_to_say("recovery-point-offset-checkpoint", &line).await;
    }
}

#[tokio::test]
async fn a_shorter_backoff_wakes_a_cleaner_that_is_resting() {
    const BACKOFF: &str = "log.cleaner.backoff.ms";
    let node = busy_node(&[(BACKOFF, "36000000")]).await;
    node.create_topic("table", 1, &[("cleanup.policy", "compact"), ("segment.ms", "1")]).await;
    for (hours, value) in [(3, "old"), (2, "new"), (1, "active")] {
        node.put("table", aged(hours), "key", Some(value)).await;
    }
    node.comes_to_hold("table", 0, &["old", "new", "active"]).await;
    assert_eq!(alter(&node, (BROKER, ""), BACKOFF, Some("20"), 1).await, 0);
    node.comes_to_hold("table", 0, &["new", "active"]).await;
}

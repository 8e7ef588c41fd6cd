//! A read of many partitions at once, for a caller that can do with some of their records.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use super::{Answers, Cluster, by_topic};
use crate::{ClientError, Connection};

/// Later versions name a topic by its id, which old clusters lack.
const LAST_VERSION_BY_NAME: i16 = 12;

impl Cluster {
    /// Sends one fetch to each leader, and does not wait for records. Unlike in [`Self::fetch`], an
    /// empty answer proves nothing: the reply may have been full, or a quota may have held it back.
    pub async fn sample(
        &self,
        offsets: &BTreeMap<TopicPartition, Offset>,
        partition_max_bytes: i32,
        max_bytes: i32,
    ) -> Answers<TopicPartition, Bytes> {
        let ask = |connection: Connection, keys: Vec<TopicPartition>| async move {
            let entry = |key: &TopicPartition| {
                FetchPartition::default()
                    .with_partition(key.partition)
                    .with_fetch_offset(offsets[key].0)
                    .with_partition_max_bytes(partition_max_bytes)
            };
            let topics = by_topic(&keys, entry, |name, entries| {
                FetchTopic::default().with_topic(name).with_partitions(entries)
            });
            let request = FetchRequest::default().with_max_bytes(max_bytes).with_topics(topics);
            let version = connection.version_up_to::<FetchRequest>(LAST_VERSION_BY_NAME)?;
            let reply = connection.send_at(&request, version).await?;
            ClientError::check(connection.address(), reply.error_code, None)?;
            let mut replies: BTreeMap<_, _> =
                keys.into_iter().map(|key| (key, Ok(Bytes::new()))).collect();
            for topic in reply.responses {
                for found in topic.partitions {
                    let key = TopicPartition::new(topic.topic.as_str(), found.partition_index);
                    let checked = ClientError::check(&key, found.error_code, None);
                    replies.insert(key, checked.map(|()| found.records.unwrap_or_default()));
                }
            }
            Ok(replies.into_iter().collect())
        };
        self.fan_out(offsets.keys().cloned(), |_| 20_000, ask).await
    }
}

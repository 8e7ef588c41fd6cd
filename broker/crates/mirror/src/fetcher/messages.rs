//! A fetcher's partitions as a request lists them, and as its reply does.

use std::collections::HashMap;

use ferry_cluster::fetch_session::is_incremental;
use ferry_wire::{LeaderEpoch, Offset, TopicId, TopicPartition, topic_name};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use super::state::MirrorFetchState;

pub(crate) const FIRST_VERSION_WITH_READ_REPLICA: i16 = 11;
pub(crate) const FIRST_VERSION_WITH_DIVERGENCE: i16 = 12;
pub(crate) const FIRST_VERSION_BY_ID: i16 = 13;

/// Keeps the order, which is the one in which the source fills its reply.
pub(crate) fn topics(
    wanted: &[(&MirrorFetchState, Offset)],
    version: i16,
    max_bytes: impl Fn(&TopicPartition) -> i32,
) -> Vec<FetchTopic> {
    let partition = |&(state, offset): &(&MirrorFetchState, Offset)| {
        let last_epoch = state.cursor.last_epoch();
        let last_epoch = last_epoch.filter(|_| version >= FIRST_VERSION_WITH_DIVERGENCE);
        FetchPartition::default()
            .with_last_fetched_epoch(last_epoch.unwrap_or(LeaderEpoch::NONE).0)
            .with_partition(state.copy.name.partition)
            .with_current_leader_epoch(state.source_epoch.0)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(max_bytes(&state.copy.name))
    };
    let runs = wanted.chunk_by(|(a, _), (b, _)| a.copy.name.topic == b.copy.name.topic);
    let topics = runs.map(|run| {
        let topic = match FetchKey::of(run[0].0, version) {
            FetchKey::Id(id, _) => FetchTopic::default().with_topic_id(id.0),
            FetchKey::Name(name) => FetchTopic::default().with_topic(topic_name(&name.topic)),
        };
        topic.with_partitions(run.iter().map(partition).collect())
    });
    topics.collect()
}

#[derive(PartialEq, Eq, Hash)]
enum FetchKey {
    Id(TopicId, i32),
    Name(TopicPartition),
}

impl FetchKey {
    fn of(MirrorFetchState { copy, source_id, .. }: &MirrorFetchState, version: i16) -> Self {
        match source_id.filter(|_| version >= FIRST_VERSION_BY_ID) {
            Some(id) => Self::Id(id, copy.name.partition),
            None => Self::Name(copy.name.clone()),
        }
    }
}

/// What a reply says of each partition.
pub(crate) struct Answers {
    found: HashMap<FetchKey, PartitionData>,
    version: i16,
    is_incremental: bool,
    /// Whether the source filled the reply in the request's order. Only then can a partition
    /// without records mean that the source has none to give. A session has an order of its own,
    /// and a quota holds records back.
    pub is_filled_in_order: bool,
}

impl Answers {
    pub fn new(request: &FetchRequest, response: FetchResponse, version: i16) -> Self {
        let is_incremental = is_incremental(request);
        let is_filled_in_order = !is_incremental && response.throttle_time_ms == 0;
        let mut found = HashMap::new();
        for topic in response.responses {
            let name = std::sync::Arc::<str>::from(topic.topic.as_str());
            found.extend(topic.partitions.into_iter().map(|data| match version {
                FIRST_VERSION_BY_ID.. => {
                    (FetchKey::Id(TopicId(topic.topic_id), data.partition_index), data)
                }
                _ => {
                    (FetchKey::Name(TopicPartition::new(name.clone(), data.partition_index)), data)
                }
            }));
        }
        Self { found, version, is_incremental, is_filled_in_order }
    }

    /// Returns false for a partition that a session left out because nothing has changed.
    pub fn covers(&self, state: &MirrorFetchState) -> bool {
        let is_named = || self.found.contains_key(&FetchKey::of(state, self.version));
        !self.is_incremental || (!self.found.is_empty() && is_named())
    }

    pub fn take(&mut self, state: &MirrorFetchState) -> Option<PartitionData> {
        self.found.remove(&FetchKey::of(state, self.version))
    }
}

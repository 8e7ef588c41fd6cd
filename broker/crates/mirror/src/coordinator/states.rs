//! Reads and writes `__mirror_state`. All of one mirror's states share a partition, so that a
//! step of many partitions is one write.

use std::sync::Arc;

use ferry_coordinator::Decision;
use ferry_env::blocking;
use ferry_metadata::names::MIRROR_STATE_TOPIC;
use ferry_wire::{ApiError, TopicPartition};

use super::ClusterMirrorCoordinator;
use super::shard::StateShard;
use crate::protocol::calls::{
    KeyedState, ReadMirrorStatesRequest, ReadMirrorStatesResponse, WriteMirrorStatesRequest,
    WriteMirrorStatesResponse,
};

/// This keeps a batch under a megabyte, even with the longest names and messages.
const STATES_PER_BATCH: usize = 500;

impl ClusterMirrorCoordinator {
    pub async fn read_states(
        &self,
        ReadMirrorStatesRequest { mirror, keys }: ReadMirrorStatesRequest,
    ) -> Result<ReadMirrorStatesResponse, ApiError> {
        let states = &self.states;
        let read = move |shard: &StateShard, _: &StateShard| {
            let found = |key| Some(KeyedState { state: shard.read(&key)?.clone(), key });
            keys.iter().cloned().filter_map(found).collect()
        };
        let states = states.read(states.partition_for(&mirror)?, read).await?;
        Ok(ReadMirrorStatesResponse { states, ..Default::default() })
    }

    pub async fn write_states(
        &self,
        request: WriteMirrorStatesRequest,
    ) -> Result<WriteMirrorStatesResponse, ApiError> {
        let states = &self.states;
        let index = states.partition_for(&request.mirror)?;
        let mut taken = Vec::with_capacity(request.states.len());
        for batch in request.states.chunks(STATES_PER_BATCH) {
            let batch: Vec<_> = batch.iter().map(|it| (it.key.clone(), it.state.clone())).collect();
            taken.extend(states.decide(index, move |shard, _| shard.write(&batch)).await?);
        }
        // A power cut must not keep a stop's markers and lose its cut.
        let partition = self.replicas.leader(&TopicPartition::new(MIRROR_STATE_TOPIC, index))?;
        blocking(move || partition.with_log(|log| log.sync())).await?;
        Ok(WriteMirrorStatesResponse { taken, ..Default::default() })
    }

    /// Removes the states of deleted mirrors and topics. What a failure leaves goes the next time.
    pub(super) async fn forget_obsolete(self: Arc<Self>) {
        loop {
            let image = self.channel.metadata.image();
            let forget = move |shard: &mut StateShard, _| {
                let commits = shard.commits.forget(STATES_PER_BATCH, |mirror, header| {
                    header.term < image.end_offset() && image.mirror(mirror).is_err()
                });
                if !commits.is_empty() {
                    return Decision::new(STATES_PER_BATCH).with_records(commits);
                }
                shard.forget(STATES_PER_BATCH, |key, state| {
                    let topic_mirror =
                        image.topic_by_id(key.topic_id).and_then(|topic| topic.mirror.as_ref());
                    state.run < image.end_offset()
                        && topic_mirror.is_none_or(|topic_mirror| topic_mirror.run != state.run)
                })
            };
            if !self.states.decide_on_all(forget).await.contains(&Ok(STATES_PER_BATCH)) {
                return;
            }
        }
    }
}

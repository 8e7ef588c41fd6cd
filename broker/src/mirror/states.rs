//! Reads and writes `__mirror_state`. All of one mirror's states share a partition, so that a
//! step of many partitions is one write.

use std::sync::Arc;

use ferry_metadata::names::MIRROR_STATE_TOPIC;
use ferry_mirror::StateShard;
use ferry_mirror::calls::{
    KeyedState, ReadMirrorStatesRequest, ReadMirrorStatesResponse, WriteMirrorStatesRequest,
    WriteMirrorStatesResponse,
};
use ferry_wire::{ApiError, TopicPartition};

use crate::coordinators::runtime::Runtime;
use crate::node::{Node, blocking};

/// Keeps a batch under a megabyte, even with the longest names and messages.
const STATES_PER_BATCH: usize = 500;

pub(super) fn start(node: &Arc<Node>) -> Runtime<StateShard> {
    let new_shard = |_, _| StateShard::default();
    Runtime::start(node, MIRROR_STATE_TOPIC, new_shard, |_, _| {}, |_, _, never| match never {})
}

pub(crate) async fn read(
    node: &Arc<Node>,
    ReadMirrorStatesRequest { mirror, keys }: ReadMirrorStatesRequest,
) -> Result<ReadMirrorStatesResponse, ApiError> {
    let states = &node.mirrors().states;
    let read = move |shard: &StateShard, _: &StateShard| {
        let found = |key| Some(KeyedState { state: shard.read(&key)?.clone(), key });
        keys.iter().cloned().filter_map(found).collect()
    };
    let states = states.read(states.partition_for(&mirror)?, read).await?;
    Ok(ReadMirrorStatesResponse { states, ..Default::default() })
}

pub(crate) async fn write(
    node: &Arc<Node>,
    request: WriteMirrorStatesRequest,
) -> Result<WriteMirrorStatesResponse, ApiError> {
    let states = &node.mirrors().states;
    let index = states.partition_for(&request.mirror)?;
    let mut taken = Vec::with_capacity(request.states.len());
    for batch in request.states.chunks(STATES_PER_BATCH) {
        let batch: Vec<_> = batch.iter().map(|it| (it.key.clone(), it.state.clone())).collect();
        taken.extend(states.decide(index, move |shard, _| shard.write(&batch)).await?);
    }
    // A power cut must not keep a stop's markers and lose its cut.
    let partition = node.leader(&TopicPartition::new(MIRROR_STATE_TOPIC, index))?;
    blocking(move || partition.with_log(|log| log.sync())).await?;
    Ok(WriteMirrorStatesResponse { taken, ..Default::default() })
}

/// Removes the states of deleted mirrors and topics. What a failure leaves goes the next time.
pub(super) async fn forget_obsolete(node: Arc<Node>) {
    loop {
        let image = node.metadata.image();
        let forget = move |shard: &mut StateShard, _| {
            shard.forget(STATES_PER_BATCH, |key, state| {
                let tie = image.topic_by_id(key.topic_id).and_then(|topic| topic.mirror.as_ref());
                state.run < image.end_offset() && tie.is_none_or(|tie| tie.run != state.run)
            })
        };
        if !node.mirrors().states.decide_on_all(forget).await.contains(&Ok(STATES_PER_BATCH)) {
            return;
        }
    }
}

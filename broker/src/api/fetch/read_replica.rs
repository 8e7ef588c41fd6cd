//! Fetching from followers (KIP-392): a consumer reads from a replica in its own rack.
//!
//! A mirrored partition is always read from its leader, which alone knows what the source has.

use std::sync::Arc;

use ferry_metadata::config::keys;
use ferry_replica::Partition;
use ferry_wire::{NodeId, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::read::FetchTarget;
use super::session::{TopicKey, Wanted};
use crate::api::Context;

pub(super) fn is_on(context: &Context, rack: &str) -> bool {
    !rack.is_empty() && context.services.settings.get(keys::REPLICA_SELECTOR_CLASS).is_some()
}

/// Sends the consumer to a follower in its rack, or lets it read from this one.
pub(super) fn select(context: &Context, rack: &str, target: &mut FetchTarget) {
    match &target.partition {
        Ok(led) => target.read_replica = nearest(context, rack, led, target.wanted.offset),
        Err(ResponseError::NotLeaderOrFollower) => {
            if let Some(followed) = followed(context, &target.wanted) {
                (target.partition, target.is_followed) = (Ok(followed), true);
            }
        }
        Err(_) => {}
    }
}

/// Returns `None` if the leader is in the rack itself, or no follower there is fit to be read.
fn nearest(context: &Context, rack: &str, led: &Partition, offset: Offset) -> Option<NodeId> {
    let image = context.services.metadata.image();
    let is_near = |id| {
        image.broker(id).is_some_and(|broker| {
            let is_reachable = !broker.fenced && broker.endpoint(&context.peer.listener).is_some();
            is_reachable && broker.rack.as_deref() == Some(rack)
        })
    };
    let is_mirrored = led.leadership().ok()?.topic.is_mirrored(led.name().partition);
    if is_mirrored || is_near(context.services.id()) {
        return None;
    }
    let holders = led.followers_holding(offset).into_iter();
    holders.filter(|(_, id)| is_near(*id)).max().map(|(_, id)| id)
}

fn followed(context: &Context, wanted: &Wanted) -> Option<Arc<Partition>> {
    let (replicas, image) = (&context.services.broker.replicas, context.services.metadata.image());
    let topic = match &wanted.topic {
        TopicKey::Name(name) => image.topic(name)?,
        TopicKey::Id(id) => image.topic_by_id(*id)?,
    };
    let partition = replicas.get(&TopicPartition::new(topic.name.clone(), wanted.index))?;
    (partition.topic_id() == topic.id).then_some(partition)
}

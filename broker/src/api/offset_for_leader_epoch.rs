//! OffsetForLeaderEpoch.

use std::collections::HashSet;
use std::time::Duration;

use ferry_mirror::Upstream;
use ferry_replica::ReplicaManager;
use ferry_wire::mirror::Whose;
use ferry_wire::security::Operation;
use ferry_wire::{LeaderEpoch, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use tokio::time::Instant;

use super::access::On;
use super::list_offsets::{is_mirrored, leader_in_epoch};
use super::{Context, Handler};

/// How long an answer waits for a copy, before its source is asked instead.
const BARRIER_PATIENCE: Duration = Duration::from_secs(2);

impl Handler for OffsetForLeaderEpochRequest {
    async fn handle(self, context: &Context) -> OffsetForLeaderEpochResponse {
        let (services, response) = (&context.services, ends_of_epochs(context, &self));
        if self.replica_id.0 >= 0 || Whose::from_tags(&self.unknown_tagged_fields).is_some() {
            return response;
        }
        let open = open_epochs(&services.broker.replicas, &self, &response);
        if open.is_empty() {
            return response;
        }
        let names: Vec<_> = open.iter().map(|(name, _)| name.clone()).collect();
        let upstreams =
            services.broker.mirroring.barrier.pass(&names, Instant::now() + BARRIER_PATIENCE).await;
        let (mut trailing, mut to_ask) = (HashSet::new(), Vec::new());
        for ((name, epoch), upstream) in open.into_iter().zip(upstreams) {
            if upstream != Upstream::Nothing {
                trailing.insert(name.clone());
            }
            // The source's answer will hold here too, and lets a consumer read during a backlog.
            if matches!(upstream, Upstream::EndsAt(_)) {
                to_ask.push((name, epoch));
            }
        }
        let theirs = services.broker.mirroring.barrier.source_epoch_ends(to_ask).await;
        let mut response = ends_of_epochs(context, &self);
        for topic in &mut response.topics {
            for answer in topic.partitions.iter_mut().filter(|answer| answer.error_code == 0) {
                let name = TopicPartition::new(topic.topic.as_str(), answer.partition);
                let blank = EpochEndOffset::default().with_partition(answer.partition);
                if let Some(end) = theirs.get(&name) {
                    *answer =
                        blank.with_leader_epoch(end.epoch.0).with_end_offset(end.end_offset.0);
                } else if trailing.contains(&name) {
                    *answer = blank.with_error_code(ResponseError::LeaderNotAvailable.code());
                }
            }
        }
        response
    }
}

/// The epochs asked about that do not end within their mirrored partitions' copies.
fn open_epochs(
    replicas: &ReplicaManager,
    request: &OffsetForLeaderEpochRequest,
    response: &OffsetForLeaderEpochResponse,
) -> Vec<(TopicPartition, LeaderEpoch)> {
    let mut open = Vec::new();
    for (topic, answers) in request.topics.iter().zip(&response.topics) {
        for (asked, answer) in topic.partitions.iter().zip(&answers.partitions) {
            let name = TopicPartition::new(topic.topic.as_str(), asked.partition);
            let epoch = LeaderEpoch(asked.leader_epoch).known().filter(|_| answer.error_code == 0);
            let latest = replicas.leader(&name).ok().and_then(|it| it.reader().latest_epoch());
            if let Some(epoch) = epoch.filter(|_| epoch >= latest && is_mirrored(replicas, &name)) {
                open.push((name, epoch));
            }
        }
    }
    open
}

fn ends_of_epochs(
    context: &Context,
    request: &OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let is_broker = context.allows(Operation::ClusterAction, On::Cluster);
    let topics = request.topics.iter().map(|topic| {
        let allowed = if is_broker {
            Ok(())
        } else {
            context.check(Operation::Describe, On::Topic(&topic.topic))
        };
        let partitions = topic.partitions.iter().map(|asked| {
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            let leader = leader_in_epoch(
                &context.services.broker.replicas,
                &topic.topic,
                asked.partition,
                asked.current_leader_epoch,
            );
            match allowed.clone().and(leader).map(|(partition, leadership)| {
                partition.end_of_epoch(LeaderEpoch(asked.leader_epoch), &leadership)
            }) {
                Err(error) => answer.with_error_code(error.code()),
                Ok(None) => answer,
                Ok(Some(end)) => {
                    answer.with_leader_epoch(end.epoch.0).with_end_offset(end.end_offset.0)
                }
            }
        });
        OffsetForLeaderTopicResult::default()
            .with_partitions(partitions.collect())
            .with_topic(topic.topic.clone())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

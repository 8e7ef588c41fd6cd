//! AlterPartition and ElectLeaders.

use ferry_metadata::records::Partition;
use ferry_metadata::{Controller, Election, IsrChange};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, TopicId, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{
    AlterPartitionRequest, AlterPartitionResponse, ElectLeadersRequest, ElectLeadersResponse,
    alter_partition_request, alter_partition_response,
};

use crate::api::topic_metadata::broker_ids;
use crate::api::{Context, Handler, invalid, outcome};

impl Handler for AlterPartitionRequest {
    async fn handle(self, context: &Context) -> AlterPartitionResponse {
        let decided = context.services.controller.commit(move |controller| {
            let leader =
                controller.broker_in_epoch(NodeId(self.broker_id.0), self.broker_epoch)?.id;
            let topics = self.topics.iter().map(|topic| {
                let partitions = topic.partitions.iter().map(|asked| {
                    let altered = controller
                        .alter_partition(leader, &isr_change(TopicId(topic.topic_id), asked));
                    answer(leader, altered).with_partition_index(asked.partition_index)
                });
                alter_partition_response::TopicData::default()
                    .with_topic_id(topic.topic_id)
                    .with_partitions(partitions.collect())
            });
            Ok(topics.collect())
        });
        match decided.await {
            Ok(topics) => AlterPartitionResponse::default().with_topics(topics),
            Err(error) => AlterPartitionResponse::default().with_error_code(error.code()),
        }
    }
}

fn isr_change(topic_id: TopicId, asked: &alter_partition_request::PartitionData) -> IsrChange {
    let with_epochs = asked
        .new_isr_with_epochs
        .iter()
        .map(|one| (NodeId(one.broker_id.0), Some(one.broker_epoch).filter(|epoch| *epoch >= 0)));
    IsrChange {
        topic_id,
        index: asked.partition_index,
        leader_epoch: LeaderEpoch(asked.leader_epoch),
        partition_epoch: asked.partition_epoch,
        isr: asked.new_isr.iter().map(|id| (NodeId(id.0), None)).chain(with_epochs).collect(),
    }
}

fn answer(
    leader: NodeId,
    altered: Result<Partition, ApiError>,
) -> alter_partition_response::PartitionData {
    let answer = alter_partition_response::PartitionData::default();
    match altered {
        Err(error) => answer.with_error_code(error.code()),
        Ok(partition) if partition.leader != leader => {
            answer.with_error_code(ResponseError::NewLeaderElected.code())
        }
        Ok(partition) => answer
            .with_leader_id(leader.0.into())
            .with_leader_epoch(partition.leader_epoch.0)
            .with_isr(broker_ids(&partition.isr))
            .with_partition_epoch(partition.partition_epoch),
    }
}

impl Handler for ElectLeadersRequest {
    async fn handle(self, context: &Context) -> ElectLeadersResponse {
        let decided =
            context.services.controller.decide(move |controller| elect(controller, &self)).await;
        // Version 0 has nowhere to put an error of the whole request.
        let code = if context.version > 0 { outcome(&decided).0 } else { 0 };
        ElectLeadersResponse::default()
            .with_error_code(code)
            .with_replica_election_results(decided.unwrap_or_default())
    }
}

fn elect(
    controller: &mut Controller,
    request: &ElectLeadersRequest,
) -> Result<Vec<ReplicaElectionResult>, ApiError> {
    let election = match request.election_type {
        0 => Election::Preferred,
        1 => Election::Unclean,
        other => {
            return Err(invalid(format!("Election type {other} is unknown.")));
        }
    };
    let asked: Vec<(_, Vec<_>)> = match &request.topic_partitions {
        Some(topics) => {
            topics.iter().map(|topic| (topic.topic.clone(), topic.partitions.clone())).collect()
        }
        None => controller
            .image()
            .topics()
            .map(|topic| (topic_name(&topic.name), (0..topic.partitions.len() as i32).collect()))
            .collect(),
    };
    let results = asked.into_iter().map(|(name, indexes)| {
        let results = indexes.into_iter().filter_map(|index| {
            let (code, message) = outcome(
                &controller
                    .topic(&name)
                    .and_then(|topic| controller.elect_leader(topic.id, index, election)),
            );
            let worth_telling = request.topic_partitions.is_some()
                || code != ResponseError::ElectionNotNeeded.code();
            worth_telling.then(|| {
                PartitionResult::default()
                    .with_partition_id(index)
                    .with_error_code(code)
                    .with_error_message(message)
            })
        });
        ReplicaElectionResult::default().with_partition_result(results.collect()).with_topic(name)
    });
    Ok(results.collect())
}

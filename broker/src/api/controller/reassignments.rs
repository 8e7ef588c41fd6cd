//! AlterPartitionReassignments and ListPartitionReassignments.

use ferry_metadata::{Controller, Topic};
use ferry_wire::{ApiError, topic_name};
use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use crate::api::topic_metadata::broker_ids;
use crate::api::topics::replicas;
use crate::api::{Context, Handler, outcome};

impl Handler for AlterPartitionReassignmentsRequest {
    async fn handle(self, context: &Context) -> AlterPartitionReassignmentsResponse {
        let may_resize = self.allow_replication_factor_change;
        let decided = context.services.controller.decide(move |controller| {
            let topics = self.topics.into_iter().map(|topic| {
                let partitions = topic.partitions.iter().map(|asked| {
                    let (code, message) =
                        outcome(&reassign(controller, &topic.name, asked, may_resize));
                    ReassignablePartitionResponse::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(code)
                        .with_error_message(message)
                });
                ReassignableTopicResponse::default()
                    .with_partitions(partitions.collect())
                    .with_name(topic.name)
            });
            Ok(topics.collect())
        });
        let decided = decided.await;
        let (code, message) = outcome(&decided);
        AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(may_resize)
            .with_error_code(code)
            .with_error_message(message)
            .with_responses(decided.unwrap_or_default())
    }
}

fn reassign(
    controller: &mut Controller,
    topic: &str,
    asked: &ReassignablePartition,
    may_resize: bool,
) -> Result<(), ApiError> {
    let id = controller.topic(topic)?.id;
    match &asked.replicas {
        Some(target) => {
            controller.reassign(id, asked.partition_index, &replicas(target), may_resize)
        }
        None => controller.cancel_reassignment(id, asked.partition_index),
    }
}

impl Handler for ListPartitionReassignmentsRequest {
    async fn handle(self, context: &Context) -> ListPartitionReassignmentsResponse {
        let listed = context.services.controller.decide(move |controller| {
            let image = controller.image();
            Ok(match &self.topics {
                None => image.topics().filter_map(|topic| ongoing(topic, None)).collect(),
                Some(asked) => asked
                    .iter()
                    .filter_map(|one| {
                        ongoing(image.topic(&one.name)?, Some(&one.partition_indexes))
                    })
                    .collect(),
            })
        });
        let listed = listed.await;
        let (code, message) = outcome(&listed);
        ListPartitionReassignmentsResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_topics(listed.unwrap_or_default())
    }
}

fn ongoing(topic: &Topic, indexes: Option<&[i32]>) -> Option<OngoingTopicReassignment> {
    let moving = topic.partitions.iter().filter(|one| {
        one.is_reassigning() && indexes.is_none_or(|indexes| indexes.contains(&one.index))
    });
    let partitions: Vec<_> = moving
        .map(|partition| {
            OngoingPartitionReassignment::default()
                .with_partition_index(partition.index)
                .with_replicas(broker_ids(&partition.replicas))
                .with_adding_replicas(broker_ids(&partition.adding_replicas))
                .with_removing_replicas(broker_ids(&partition.removing_replicas))
        })
        .collect();
    (!partitions.is_empty()).then(|| {
        OngoingTopicReassignment::default()
            .with_name(topic_name(&topic.name))
            .with_partitions(partitions)
    })
}

//! AssignReplicasToDirs.

use ferry_wire::{NodeId, TopicId};
use kafka_protocol::messages::assign_replicas_to_dirs_response::{
    DirectoryData, PartitionData, TopicData,
};
use kafka_protocol::messages::{AssignReplicasToDirsRequest, AssignReplicasToDirsResponse};

use crate::api::{Context, Handler, outcome};

impl Handler for AssignReplicasToDirsRequest {
    async fn handle(self, context: &Context) -> AssignReplicasToDirsResponse {
        let decided = context.services.controller.commit(move |controller| {
            let broker =
                controller.broker_in_epoch(NodeId(self.broker_id.0), self.broker_epoch)?.id;
            let mut directories = Vec::new();
            for directory in &self.directories {
                let topics = directory.topics.iter().map(|topic| {
                    let partitions = topic.partitions.iter().map(|partition| {
                        let (id, index) = (TopicId(topic.topic_id), partition.partition_index);
                        let assigned = controller.assign_replica(broker, (id, index), directory.id);
                        PartitionData::default()
                            .with_partition_index(index)
                            .with_error_code(outcome(&assigned).0)
                    });
                    TopicData::default()
                        .with_topic_id(topic.topic_id)
                        .with_partitions(partitions.collect())
                });
                directories.push(
                    DirectoryData::default().with_id(directory.id).with_topics(topics.collect()),
                );
            }
            Ok(directories)
        });
        match decided.await {
            Ok(directories) => {
                AssignReplicasToDirsResponse::default().with_directories(directories)
            }
            Err(error) => AssignReplicasToDirsResponse::default().with_error_code(error.code()),
        }
    }
}

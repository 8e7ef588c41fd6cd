//! DescribeLogDirs, and the read of a replica by which another is repaired.

use std::collections::HashSet;

use ferry_env::blocking;
use ferry_replica::ReplicaManager;
use ferry_replica::replication::{ReadReplicaRequest, ReadReplicaResponse};
use ferry_wire::{TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::{Context, Handler};

impl Handler for ReadReplicaRequest {
    async fn handle(self, context: &Context) -> ReadReplicaResponse {
        let answer = ferry_replica::read_replica(&context.services.broker.replicas, self).await;
        answer.unwrap_or_else(|error| ReadReplicaResponse {
            status: error.into(),
            ..Default::default()
        })
    }
}

impl Handler for DescribeLogDirsRequest {
    async fn handle(self, context: &Context) -> DescribeLogDirsResponse {
        let wanted = self.topics.map(|topics| {
            let names = topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|i| TopicPartition::new(topic.topic.as_str(), *i))
            });
            names.filter(|name| context.services.broker.replicas.get(name).is_some()).collect()
        });
        let services = context.services.clone();
        DescribeLogDirsResponse::default()
            .with_results(blocking(move || describe(&services.broker.replicas, wanted)).await)
    }
}

fn describe(
    replicas: &ReplicaManager,
    wanted: Option<HashSet<TopicPartition>>,
) -> Vec<DescribeLogDirsResult> {
    let mut partitions = replicas.all();
    partitions
        .retain(|partition| wanted.as_ref().is_none_or(|wanted| wanted.contains(partition.name())));
    partitions.sort_by(|a, b| a.name().cmp(b.name()));
    let folders = replicas.log_dirs().iter().enumerate().map(|(index, log_dir)| {
        let folder = &log_dir.folder;
        let result =
            DescribeLogDirsResult::default().with_log_dir(text(folder.path.to_string_lossy()));
        let Some(Ok(disk)) = log_dir.is_online().then(|| rustix::fs::statvfs(&folder.path)) else {
            return result.with_error_code(ResponseError::KafkaStorageError.code());
        };
        let here: Vec<_> =
            partitions.iter().filter(|partition| partition.folder() == index).collect();
        let topics = here.chunk_by(|a, b| a.topic_id() == b.topic_id()).map(|topic| {
            let partitions = topic.iter().map(|partition| {
                DescribeLogDirsPartition::default()
                    .with_partition_index(partition.name().partition)
                    .with_partition_size(partition.reader().size() as i64)
            });
            DescribeLogDirsTopic::default()
                .with_name(topic_name(&topic[0].name().topic))
                .with_partitions(partitions.collect())
        });
        let bytes =
            |blocks: u64| i64::try_from(blocks.saturating_mul(disk.f_frsize)).unwrap_or(i64::MAX);
        result
            .with_topics(topics.collect())
            .with_total_bytes(bytes(disk.f_blocks))
            .with_usable_bytes(bytes(disk.f_bavail))
    });
    folders.collect()
}

//! DescribeLogDirs, AlterReplicaLogDirs, and the read of a replica by which another is repaired.

use std::collections::{BTreeMap, HashSet};

use ferry_env::blocking;
use ferry_replica::ReplicaManager;
use ferry_replica::replication::{ReadReplicaRequest, ReadReplicaResponse};
use ferry_storage::Condition;
use ferry_wire::{TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse,
};

use super::{Context, Handler, outcome};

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

impl Handler for AlterReplicaLogDirsRequest {
    async fn handle(self, context: &Context) -> AlterReplicaLogDirsResponse {
        let services = context.services.clone();
        let results = blocking(move || alter(&services.broker.replicas, &self)).await;
        AlterReplicaLogDirsResponse::default().with_results(results)
    }
}

/// As in Kafka, the last folder counts where a request names several for one partition.
fn alter(
    replicas: &ReplicaManager,
    request: &AlterReplicaLogDirsRequest,
) -> Vec<AlterReplicaLogDirTopicResult> {
    let mut wanted = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (dir, topic) in
        request.dirs.iter().flat_map(|dir| dir.topics.iter().map(move |it| (dir, it)))
    {
        let places = topic.partitions.iter().map(|index| (*index, dir.path.as_str()));
        wanted.entry(&topic.name).or_default().extend(places);
    }
    let results = wanted.into_iter().map(|(topic, places)| {
        let partitions = places.into_iter().map(|(index, path)| {
            let name = TopicPartition::new(topic.as_str(), index);
            let altered = replicas.alter_log_dir(&name, path.as_ref());
            // The answer has no place for the cause.
            if let Err(error) = &altered
                && error.kind != ResponseError::ReplicaNotAvailable
                && replicas.metadata.image().partition(&name).is_some()
            {
                tracing::warn!(partition = %name, "refused to move the log: {}", error.message.escape_debug());
            }
            AlterReplicaLogDirPartitionResult::default()
                .with_partition_index(index)
                .with_error_code(outcome(&altered).0)
        });
        AlterReplicaLogDirTopicResult::default()
            .with_topic_name(topic.clone())
            .with_partitions(partitions.collect())
    });
    results.collect()
}

fn describe(
    replicas: &ReplicaManager,
    wanted: Option<HashSet<TopicPartition>>,
) -> Vec<DescribeLogDirsResult> {
    let mut partitions = replicas.all();
    partitions
        .retain(|partition| wanted.as_ref().is_none_or(|wanted| wanted.contains(partition.name())));
    partitions.sort_by(|a, b| a.name().cmp(b.name()));
    // Each place is read once, so that a log that has just moved shows in exactly one folder.
    let partitions = Vec::from_iter(partitions.iter().map(|it| (it, it.place())));
    let folders = replicas.log_dirs().iter().enumerate().map(|(index, log_dir)| {
        let folder = &log_dir.folder;
        let result =
            DescribeLogDirsResult::default().with_log_dir(text(folder.path.to_string_lossy()));
        let here = Vec::from_iter(partitions.iter().filter_map(|(partition, place)| {
            let described = DescribeLogDirsPartition::default()
                .with_partition_index(partition.name().partition);
            let described = match place.future {
                _ if place.folder == index => {
                    described.with_partition_size(partition.reader().size() as i64)
                }
                Some((folder, progress)) if folder == index => described
                    .with_partition_size(progress.size as i64)
                    .with_offset_lag((partition.reader().offsets().end - progress.end).max(0))
                    .with_is_future_key(true),
                _ => return None,
            };
            Some((&partition.name().topic, described))
        }));
        let topics = here.chunk_by(|a, b| a.0 == b.0).map(|topic| {
            DescribeLogDirsTopic::default()
                .with_name(topic_name(topic[0].0))
                .with_partitions(topic.iter().map(|(_, described)| described.clone()).collect())
        });
        // The logs of a full folder are listed too, so that an operator can move some away.
        let result = result.with_topics(topics.collect());
        let Some(Ok(disk)) = log_dir.is_online().then(|| rustix::fs::statvfs(&folder.path)) else {
            let is_full = log_dir.folder.condition() == Condition::Full;
            let result = result.with_error_code(ResponseError::KafkaStorageError.code());
            return if is_full { result } else { result.with_topics(Vec::new()) };
        };
        let bytes =
            |blocks: u64| i64::try_from(blocks.saturating_mul(disk.f_frsize)).unwrap_or(i64::MAX);
        result.with_total_bytes(bytes(disk.f_blocks)).with_usable_bytes(bytes(disk.f_bavail))
    });
    folders.collect()
}

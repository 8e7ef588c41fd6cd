//! Tells the controller which replicas here are unfit, so that it moves their leadership (KIP-858).
//!
//! It compares what is true here with what the metadata says, so a report that is lost, or that
//! arrives late, is put right by the next. It touches no disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::ControllerChannel;
use ferry_metadata::ClusterImage;
use ferry_metadata::records::ReplicaHealth;
use ferry_wire::{TopicId, TopicPartition};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::AssignReplicasToDirsRequest;
use kafka_protocol::messages::assign_replicas_to_dirs_request::{
    DirectoryData, PartitionData, TopicData,
};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::manager::{LogDir, ReplicaManager};

const TICK: Duration = Duration::from_millis(250);
/// While no folder changes, the partitions are looked at only once in this many ticks.
const TICKS_PER_ROUND: u32 = 4;
/// Apache Kafka's controller takes no more than 2,250 partitions in one request.
const MAX_PER_REQUEST: usize = 2000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

struct HealthChange {
    topic_id: TopicId,
    index: i32,
    directory: Uuid,
    is_worse: bool,
}

pub struct HealthReporter {
    pub replicas: Arc<ReplicaManager>,
    pub controller: ControllerChannel,
    /// All that the quorum has committed, which the broker may not have applied yet.
    pub committed: watch::Receiver<Arc<ClusterImage>>,
}

impl HealthReporter {
    /// Returns once the controller knows of every replica that is worse than the metadata said.
    pub async fn report_losses(&self) {
        let mut has_warned = false;
        while self.changes().iter().any(|change| change.is_worse) {
            if let Err(cause) = self.report(self.changes()).await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("the start waits until the controller knows what was lost: {cause}");
            }
            sleep(TICK / 5).await;
        }
    }

    pub async fn keep_reporting(self) {
        let (mut online, mut has_failed) = (Vec::new(), false);
        for tick in (0..TICKS_PER_ROUND).cycle() {
            self.replicas.vacate_broken_folders();
            let now = Vec::from_iter(self.replicas.log_dirs().iter().map(LogDir::is_online));
            if std::mem::replace(&mut online, now) != online || tick == 0 {
                let reported = self.report(self.changes()).await;
                if let Some(cause) = reported.as_ref().err().filter(|_| !has_failed) {
                    tracing::warn!("cannot tell the controller of a replica's health yet: {cause}");
                }
                has_failed = reported.is_err();
            }
            sleep(TICK).await;
        }
    }

    fn changes(&self) -> Vec<HealthChange> {
        let (image, replicas) = (self.committed.borrow().clone(), &self.replicas);
        let folders = replicas
            .log_dirs()
            .iter()
            .map(|it| (it.folder.id().unwrap_or_default(), it.is_online()));
        let folders = Vec::from_iter(folders);
        let change = |name: &TopicPartition, id: Option<TopicId>, health: ReplicaHealth, folder| {
            let state = image.partition(name).filter(|it| id.is_none_or(|id| id == it.topic_id))?;
            let known = state.health_of(self.replicas.identity.id);
            let me = self.replicas.identity.id;
            let has_moved = state.is_said_to_be_outside(me, folder);
            ((known != health || has_moved) && state.replicas.contains(&me)).then(|| HealthChange {
                topic_id: state.topic_id,
                index: state.index,
                directory: health.directory(folder),
                is_worse: health > known,
            })
        };
        let mut changes = Vec::new();
        for partition in replicas.all() {
            let (folder, is_online) = folders[partition.folder()];
            let health = if partition.reader().has_lost_records() {
                ReplicaHealth::Lost
            } else if is_online {
                ReplicaHealth::Online
            } else {
                ReplicaHealth::Offline
            };
            changes.extend(change(partition.name(), Some(partition.topic_id()), health, folder));
        }
        let missing = replicas.missing_partitions();
        changes.extend(
            missing.iter().filter_map(|it| change(it, None, ReplicaHealth::Lost, Uuid::nil())),
        );
        changes
    }

    async fn report(&self, changes: Vec<HealthChange>) -> Result<(), String> {
        for changes in changes.chunks(MAX_PER_REQUEST) {
            let mut directories = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
            for change in changes {
                let topic =
                    directories.entry(change.directory).or_default().entry(change.topic_id.0);
                topic
                    .or_default()
                    .push(PartitionData::default().with_partition_index(change.index));
            }
            let topic = |(id, partitions)| {
                TopicData::default().with_topic_id(id).with_partitions(partitions)
            };
            let directories = directories.into_iter().map(|(id, topics)| {
                DirectoryData::default()
                    .with_id(id)
                    .with_topics(topics.into_iter().map(topic).collect())
            });
            let request = AssignReplicasToDirsRequest::default()
                .with_broker_id(self.replicas.identity.id.0.into())
                .with_broker_epoch(self.replicas.identity.broker_epoch())
                .with_directories(directories.collect());
            let answer = timeout(REQUEST_TIMEOUT, self.controller.send(&request)).await;
            let response =
                answer.map_err(|_| "it did not answer")?.map_err(|error| error.message)?;
            if let Some(error) = response.error_code.err() {
                return Err(format!("it answered {error}"));
            }
        }
        Ok(())
    }
}

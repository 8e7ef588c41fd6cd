//! The partitions on this broker, kept in step with the cluster's metadata.

mod boot_mark;
mod checkpoints;
mod choice;
mod closing;
mod discovery;
mod log_dir;
mod missing;
mod moves;
mod opening;
mod startup;
mod topic_configs;
mod topic_incarnation;
mod write_behind;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ferry_cluster::{MetadataCache, NodeIdentity, Settings};
use ferry_log::{FileCache, Log, LogError};
use ferry_metadata::config::{Layers, keys};
use ferry_metadata::{ClusterImage, Topic, TopicChange};
use ferry_wire::{ApiError, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

pub use self::checkpoints::clean_shutdown_epoch;
pub(crate) use self::checkpoints::write_checkpoints;
pub use self::log_dir::LogDir;
use self::missing::Missing;
use self::moves::Moves;
use self::write_behind::WriteBehind;
use crate::metrics::ReplicaMetrics;
use crate::partition::{self, Partition, PartitionMetadata};
use crate::throttles::Throttles;

/// Opening and closing logs mostly waits for the disk, so more threads than cores pay off.
const DISK_THREADS: usize = 8;

pub struct ReplicaManager {
    pub identity: NodeIdentity,
    pub settings: Settings,
    pub metadata: MetadataCache,
    pub(crate) log_dirs: Vec<LogDir>,
    pub(crate) files: FileCache,
    partitions: RwLock<HashMap<TopicPartition, Arc<Partition>>>,
    /// The partitions that are assigned here, but whose logs the disk refused.
    missing: Mutex<HashMap<TopicPartition, Missing>>,
    pub(crate) moves: Moves,
    /// Topics with a partition whose role must be decided again, though the metadata is the same.
    outdated: Mutex<HashSet<Arc<str>>>,
    pub became_outdated: Notify,
    /// It is held while partitions come and go.
    state_change: Mutex<()>,
    /// It is read-locked by the periodic work, so that closing can wait for it.
    pub(crate) maintaining: RwLock<()>,
    /// [`Self::vouch`] has run, so a stop may mark the folders as clean.
    is_vouched_for: AtomicBool,
    is_closed: AtomicBool,
    pub write_behind: Arc<WriteBehind>,
    /// It is notified when some follower is ready to join an ISR.
    pub joiner_waits: Notify,
    pub throttles: Throttles,
    pub metrics: ReplicaMetrics,
}

impl ReplicaManager {
    /// A partition that this broker leads, or the error that tells a client what to do instead.
    pub fn leader(&self, name: &TopicPartition) -> Result<Arc<Partition>, ApiError> {
        if let Some(partition) = self.get(name) {
            return partition.leadership().map(|_| partition);
        }
        Err(if self.missing.lock().contains_key(name) {
            ApiError::new(
                ResponseError::KafkaStorageError,
                format!("The log of {name} cannot be opened."),
            )
        } else if self.metadata.image().partition(name).is_some() {
            partition::not_leader(name)
        } else {
            ApiError::new(
                ResponseError::UnknownTopicOrPartition,
                format!("Partition {name} does not exist."),
            )
        })
    }

    pub fn leader_by_id(&self, id: TopicId, index: i32) -> Result<Arc<Partition>, ApiError> {
        let unknown =
            || ApiError::new(ResponseError::UnknownTopicId, format!("No topic has the id {id}."));
        let name = self.metadata.image().topic_by_id(id).ok_or_else(unknown)?.name.clone();
        // The name may just have passed to another topic.
        Some(self.leader(&TopicPartition::new(name, index))?)
            .filter(|found| found.topic_id() == id)
            .ok_or_else(unknown)
    }

    pub fn get(&self, name: &TopicPartition) -> Option<Arc<Partition>> {
        self.partitions.read().get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().cloned().collect()
    }

    /// Gets all that a topic's logs here hold onto the disk. It blocks the thread.
    pub fn sync_topic(&self, topic: &str) -> Result<(), LogError> {
        let mut partitions = self.all();
        partitions.retain(|partition| &*partition.name().topic == topic);
        in_parallel(&partitions, |partition| {
            partition.with_log(|log| {
                if log.recovery_point() < log.offsets().end { log.sync() } else { Ok(()) }
            })
        })
    }

    pub fn log_dirs(&self) -> &[LogDir] {
        &self.log_dirs
    }

    fn in_folder(&self, folder: usize) -> Vec<Arc<Partition>> {
        self.partitions.read().values().filter(|it| it.folder() == folder).cloned().collect()
    }

    /// Returns why a new start of the node would bring replicas back, if it would.
    pub fn awaits_restart(&self) -> Option<String> {
        let is_back =
            |it: &&LogDir| !it.is_in_use() && it.folder.is_usable() && it.folder.is_online();
        if let Some(log_dir) = self.log_dirs.iter().find(is_back) {
            return Some(format!("the folder {} is back", log_dir.folder.path.display()));
        }
        let partitions = self.partitions.read();
        let mut failed = partitions.values().filter(|partition| partition.reader().has_failed());
        let failed = failed.find(|partition| self.log_dirs[partition.folder()].is_online())?;
        Some(format!("the log of {} must be recovered", failed.name()))
    }

    pub(crate) fn take_on_role_again(&self, name: &TopicPartition) {
        self.outdated.lock().insert(name.topic.clone());
        self.became_outdated.notify_one();
    }

    pub(crate) fn missing_partitions(&self) -> Vec<TopicPartition> {
        self.missing.lock().keys().cloned().collect()
    }

    pub fn offline_count(&self) -> usize {
        self.missing.lock().len()
    }

    /// Creates, reconfigures and deletes logs to match `new`. It blocks the thread.
    pub fn apply(&self, old: &ClusterImage, new: &ClusterImage) {
        let _state_change = self.state_change.lock();
        if self.is_closed.load(Ordering::Relaxed) {
            return;
        }
        // Removals come first: a topic may have been replaced by another of its name.
        let mut changed = HashMap::new();
        for change in new.topic_changes_since(old) {
            match change {
                TopicChange::Removed(topic) => {
                    self.moves.preferred.lock().retain(|name, _| name.topic != topic.name);
                    topic.partitions.iter().for_each(|state| self.delete(&topic.name_of(state)))
                }
                TopicChange::Updated(topic) => {
                    // A snapshot can bring a topic back under its old id, and show no removal.
                    let earlier = old.topic_by_id(topic.id);
                    if let Some(earlier) = earlier.filter(|it| it.created_at != topic.created_at) {
                        earlier.partitions.iter().for_each(|it| self.delete(&earlier.name_of(it)));
                    }
                    let elsewhere = topic
                        .partitions
                        .iter()
                        .filter(|it| !it.replicas.contains(&self.identity.id));
                    elsewhere.for_each(|state| self.delete(&topic.name_of(state)));
                    changed.insert(topic.id, topic);
                }
            }
        }
        if new.broker_configs_changed_since(old) {
            changed.extend(new.topics().map(|topic| (topic.id, topic)));
        }
        let mut retried = std::mem::take(&mut *self.outdated.lock());
        retried.extend(self.missing.lock().keys().map(|name| name.topic.clone()));
        changed.extend(retried.iter().filter_map(|name| new.topic(name)).map(|it| (it.id, it)));

        self.drop_deleted_from_checkpoints();
        let mut load = Vec::new();
        changed.into_values().for_each(|topic| self.update_topic(new, topic, &mut load));
    }

    fn update_topic(&self, image: &ClusterImage, topic: &Arc<Topic>, load: &mut Vec<usize>) {
        let layers = self.topic_settings(image, topic);
        let (config, rules) =
            (topic_configs::log_config(&layers), Arc::new(topic_configs::produce_rules(&layers)));
        let min_isr = image.min_insync_replicas(topic.id);
        let max_lag = self.settings.get(keys::REPLICA_LAG_TIME_MAX_MS);
        for state in &topic.partitions {
            let name = topic.name_of(state);
            if !state.replicas.contains(&self.identity.id) {
                continue;
            }
            let open = || self.open_missing(image, &name, topic, &config, load);
            if let Some(partition) = self.get(&name).or_else(open) {
                let me = self.identity.id;
                partition.update(
                    PartitionMetadata { me, topic, state, rules: &rules, min_isr, max_lag },
                    &config,
                );
            }
        }
    }

    fn topic_settings<'a>(&'a self, image: &'a ClusterImage, topic: &'a Topic) -> Layers<'a> {
        self.settings.layers(image).for_topic(&topic.configs)
    }

    fn delete(&self, name: &TopicPartition) {
        let unopened = self.missing.lock().remove(name).and_then(|missing| missing.folder());
        let partition = self.partitions.write().remove(name);
        let Some(folder) = partition.as_ref().map(|it| it.folder()).or(unopened) else { return };
        let log_dir = &self.log_dirs[folder];
        for folder in partition.iter().flat_map(|it| it.place().folders()).chain([folder]) {
            self.log_dirs[folder].checkpoints_outdated.store(true, Ordering::Relaxed);
        }
        let deleted = log_dir.change(|| match partition {
            Some(partition) => partition.retire(Log::delete),
            None => {
                Ok(ferry_log::remove_partition_dir(&log_dir.folder.path.join(name.to_string()))?)
            }
        });
        if let Err(error) = deleted {
            tracing::error!("cannot delete {name} until the next start: {error}");
        }
    }
}

/// Does the work for every item, and returns the first error.
fn in_parallel<T: Sync, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
    ferry_env::thread::side_by_side(DISK_THREADS.min(items.len()), || {
        while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
            if let Err(error) = work(item) {
                failure.lock().get_or_insert(error);
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

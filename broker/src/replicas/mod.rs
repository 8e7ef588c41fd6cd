//! The partitions on this broker, kept in step with the cluster's metadata.

mod boot_mark;
mod checkpoints;
mod life_mark;
mod maintenance;
mod partition;
mod role;
mod settings;
mod startup;
mod write_behind;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

pub(crate) use checkpoints::write_checkpoints;
use ferry_log::{FileCache, Log, LogError, Recovery};
use ferry_metadata::config::{Layers, Overrides};
use ferry_metadata::{ClusterImage, Topic, TopicChange};
use ferry_wire::{ApiError, NodeId, Now, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
pub(crate) use maintenance::start_maintenance;
use parking_lot::{Mutex, RwLock};
pub(crate) use partition::Partition;
use role::Assignment;
pub(crate) use role::{Following, Leadership};
use write_behind::WriteBehind;

use crate::node::Node;
use crate::storage::Folder;

/// Opening and closing logs mostly waits for the disk, so more threads than cores pay off.
const DISK_THREADS: usize = 8;

pub(crate) struct Replicas {
    node_id: NodeId,
    file_settings: Overrides,
    folders: Vec<Folder>,
    files: FileCache,
    partitions: RwLock<HashMap<TopicPartition, Arc<Partition>>>,
    /// Assigned here, but the disk refused their logs.
    missing: Mutex<HashSet<TopicPartition>>,
    /// Held while partitions come and go. True once closed.
    membership: Mutex<bool>,
    checkpointing: Mutex<()>,
    /// Read-locked by the periodic work, so that closing can wait for it.
    maintaining: RwLock<()>,
    /// The checkpoints may speak of a deleted log, and would mislead a new one of the same name.
    checkpoints_outdated: AtomicBool,
    pub write_behind: WriteBehind,
}

impl Node {
    /// A partition that this broker leads, or the error that tells a client what to do instead.
    pub fn leader(&self, name: &TopicPartition) -> Result<Arc<Partition>, ApiError> {
        if let Some(partition) = self.replicas.get(name) {
            return partition.leadership().map(|_| partition);
        }
        Err(if self.replicas.missing.lock().contains(name) {
            ApiError::new(
                ResponseError::KafkaStorageError,
                format!("The log of {name} could not be created."),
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
}

impl Replicas {
    pub fn get(&self, name: &TopicPartition) -> Option<Arc<Partition>> {
        self.partitions.read().get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().cloned().collect()
    }

    /// Gets all that a topic's logs here hold onto the disk. Blocks.
    pub fn sync_topic(&self, topic: &str) -> Result<(), LogError> {
        let mut partitions = self.all();
        partitions.retain(|partition| &*partition.name().topic == topic);
        in_parallel(&partitions, |partition| {
            partition.with_log(|log| match log.recovery_point() < log.offsets().end {
                true => log.sync(),
                false => Ok(()),
            })
        })
    }

    pub fn folders(&self) -> &[Folder] {
        &self.folders
    }

    pub fn offline_count(&self) -> usize {
        self.missing.lock().len()
    }

    /// Creates, reconfigures and deletes logs to match `new`. Blocks.
    pub fn apply(&self, old: &ClusterImage, new: &ClusterImage) {
        let closed = self.membership.lock();
        if *closed {
            return;
        }
        // Removals come first: a topic may have been replaced by another of its name.
        let mut changed = HashMap::new();
        for change in new.topic_changes_since(old) {
            match change {
                TopicChange::Removed(topic) => {
                    topic.partitions.iter().for_each(|state| self.delete(&topic.name_of(state)))
                }
                TopicChange::Updated(topic) => {
                    // A snapshot can bring a topic back under its old id, and show no removal.
                    let earlier = old.topic_by_id(topic.id);
                    if let Some(earlier) = earlier.filter(|it| it.created_at != topic.created_at) {
                        earlier.partitions.iter().for_each(|it| self.delete(&earlier.name_of(it)));
                    }
                    changed.insert(topic.id, topic);
                }
            }
        }
        if new.broker_configs_changed_since(old) {
            changed.extend(new.topics().map(|topic| (topic.id, topic)));
        }
        let retried: Vec<_> =
            self.missing.lock().iter().filter_map(|name| new.topic(&name.topic)).collect();
        changed.extend(retried.into_iter().map(|topic| (topic.id, topic)));

        let can_create = !self.checkpoints_outdated.load(Ordering::Relaxed)
            || self.checkpoint_all().inspect_err(|error| tracing::error!("{error}")).is_ok();
        let mut load = None;
        for topic in changed.into_values() {
            self.update_topic(new, topic, |name, config| {
                if !can_create {
                    return Err(std::io::Error::other(
                        "the folder's checkpoints cannot be written",
                    )
                    .into());
                }
                let folder = emptiest(load.get_or_insert_with(|| self.partitions_per_folder()));
                self.open_log(new, name, topic, config, folder, Recovery::default())
            });
        }
    }

    fn update_topic(
        &self,
        image: &ClusterImage,
        topic: &Arc<Topic>,
        mut create: impl FnMut(
            &TopicPartition,
            &ferry_log::LogConfig,
        ) -> Result<Arc<Partition>, LogError>,
    ) {
        let layers = self.topic_settings(image, topic);
        let (config, rules) =
            (settings::log_config(&layers), Arc::new(settings::produce_rules(&layers)));
        let min_isr = image.min_insync_replicas(topic.id);
        let max_lag = Layers::of_file(&self.file_settings).millis("replica.lag.time.max.ms");
        for state in &topic.partitions {
            let name = topic.name_of(state);
            if !state.replicas.contains(&self.node_id) {
                self.delete(&name);
                continue;
            }
            match self.get(&name).map_or_else(|| create(&name, &config), Ok) {
                Ok(partition) => {
                    partition.update(
                        Assignment {
                            me: self.node_id,
                            topic,
                            state,
                            rules: &rules,
                            min_isr,
                            max_lag,
                        },
                        &config,
                    );
                    self.missing.lock().remove(&name);
                }
                Err(error) if self.missing.lock().insert(name.clone()) => {
                    tracing::error!(
                        "cannot create the log of {name}, and will keep trying: {error}"
                    );
                }
                Err(_) => {}
            }
        }
    }

    fn topic_settings<'a>(&'a self, image: &'a ClusterImage, topic: &'a Topic) -> Layers<'a> {
        Layers::of_broker(&self.file_settings, image, self.node_id).for_topic(&topic.configs)
    }

    fn open_log(
        &self,
        image: &ClusterImage,
        name: &TopicPartition,
        topic: &Topic,
        config: &ferry_log::LogConfig,
        folder: usize,
        recovery: Recovery,
    ) -> Result<Arc<Partition>, LogError> {
        let dir = self.folders[folder].path.join(name.to_string());
        let log =
            Log::open(&dir, topic.id, config.clone(), &self.files, recovery, Now::read().wall)?;
        life_mark::write(&dir, image.end_offset());
        let partition = Arc::new(Partition::new(name.clone(), topic.id, folder, log));
        self.partitions.write().insert(name.clone(), partition.clone());
        Ok(partition)
    }

    fn delete(&self, name: &TopicPartition) {
        self.missing.lock().remove(name);
        let Some(partition) = self.partitions.write().remove(name) else { return };
        self.checkpoints_outdated.store(true, Ordering::Relaxed);
        if let Err(error) = partition.retire(Log::delete) {
            tracing::error!("cannot delete {name} until the next start: {error}");
        }
    }

    fn partitions_per_folder(&self) -> Vec<usize> {
        let mut counts = vec![0; self.folders.len()];
        if counts.len() > 1 {
            self.partitions.read().values().for_each(|partition| counts[partition.folder()] += 1);
        }
        counts
    }
}

/// Chooses the folder with the fewest partitions, as Kafka does, and counts one more in it.
fn emptiest(load: &mut [usize]) -> usize {
    let folder = (0..load.len()).min_by_key(|folder| load[*folder]).unwrap_or(0);
    load[folder] += 1;
    folder
}

/// Does the work for every item, and returns the first error.
fn in_parallel<T: Sync, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
    std::thread::scope(|scope| {
        for _ in 0..DISK_THREADS.min(items.len()) {
            scope.spawn(|| {
                while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                    if let Err(error) = work(item) {
                        failure.lock().get_or_insert(error);
                    }
                }
            });
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

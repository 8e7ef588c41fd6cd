//! Recovering the logs that are on disk when the node starts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::ensure;
use ferry_cluster::{LoadedMetadata, MetadataCache, NodeIdentity, Settings};
use ferry_log::FileCache;
use ferry_metadata::ClusterImage;
use ferry_metadata::records::Partition;
use ferry_storage::Storage;
use ferry_wire::{Offset, TopicPartition};
use uuid::Uuid;

use super::checkpoints::{StoredOffsets, clean_shutdown_epoch};
use super::discovery::{FoundLog, find_logs, restore_strays};
use super::missing::{Missing, StoredLog};
use super::{LogDir, ReplicaManager, boot_mark, in_parallel, topic_configs};
use crate::throttles::Throttles;

impl ReplicaManager {
    /// The manager holds no partition until [`Self::load`].
    pub fn new(
        identity: NodeIdentity,
        settings: Settings,
        metadata: MetadataCache,
        storage: &Storage,
        max_open_files: usize,
    ) -> Self {
        Self {
            throttles: Throttles::new(identity.id, settings.clone(), metadata.clone()),
            identity,
            settings,
            metadata,
            log_dirs: storage.log_dirs.iter().map(LogDir::new).collect(),
            files: FileCache::new(max_open_files),
            partitions: Default::default(),
            missing: Default::default(),
            moves: Default::default(),
            outdated: Default::default(),
            became_outdated: Default::default(),
            state_change: Default::default(),
            maintaining: Default::default(),
            is_vouched_for: false.into(),
            is_closed: false.into(),
            write_behind: Default::default(),
            joiner_waits: Default::default(),
            metrics: Default::default(),
        }
    }

    fn in_use(&self) -> impl Iterator<Item = &LogDir> {
        self.log_dirs.iter().filter(|log_dir| log_dir.is_in_use())
    }

    fn paths_in_use(&self) -> Vec<&Path> {
        self.in_use().map(|log_dir| &*log_dir.folder.path).collect()
    }

    /// Returns the folders of the future logs. A move that cannot be settled keeps its partition
    /// offline.
    fn settle_moves(&self) -> Vec<PathBuf> {
        let settled = ferry_log::settle_moves(&self.paths_in_use());
        settled.inspect_err(|error| tracing::error!("{error}")).unwrap_or_default()
    }

    /// A folder that cannot be read is taken to be the one that was registered before.
    pub fn folder_ids(&self, image: &ClusterImage) -> Vec<Uuid> {
        let mut ids = Vec::from_iter(self.log_dirs.iter().filter_map(|it| it.folder.id()));
        let registered = image
            .broker(self.identity.id)
            .iter()
            .flat_map(|it| it.log_dirs.clone())
            .collect::<Vec<_>>();
        let unread = Vec::from_iter(registered.into_iter().filter(|id| !ids.contains(id)));
        ids.extend(unread.into_iter().take(self.log_dirs.len() - ids.len()));
        ids
    }

    fn assigned<'a>(&self, image: &'a ClusterImage) -> Vec<(TopicPartition, &'a Partition)> {
        let all =
            image.topics().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)));
        let here = all.filter(|(_, state)| state.replicas.contains(&self.identity.id));
        here.map(|(topic, state)| (topic.name_of(state), state)).collect()
    }

    /// The broker epoch since whose end this broker has lost nothing, if there is one. `image` is
    /// from before it registers again. What the logs themselves show is reported later. It blocks
    /// the thread.
    ///
    /// A partition without a log is normal just after its creation. If a whole folder has gone too,
    /// starting it afresh would pass lost records off as an empty partition.
    pub fn whole_since(&self, image: &ClusterImage) -> anyhow::Result<Option<i64>> {
        // A log that a crash caught between two folders is not lost.
        self.settle_moves();
        let mut epochs = self.in_use().map(|log_dir| {
            clean_shutdown_epoch(&log_dir.folder.path).or_else(|| boot_mark::read(&log_dir.folder))
        });
        let whole =
            epochs.next().flatten().filter(|first| epochs.all(|other| other == Some(*first)));
        if self.in_use().count() < self.log_dirs.len() {
            return Ok(whole);
        }
        let has_log = |name: &TopicPartition| {
            self.in_use().any(|log_dir| log_dir.folder.path.join(name.to_string()).is_dir())
        };
        let mut absent = self.assigned(image);
        absent.retain(|(name, _)| !has_log(name));
        let Some((name, _)) = absent.first() else { return Ok(whole) };
        // A folder that was formatted in a lost one's place is the operator's word that it is lost.
        let registered = image.broker(self.identity.id).map_or(0, |broker| broker.log_dirs.len());
        ensure!(
            self.log_dirs.len() >= registered,
            "{name} has no log, and log.dirs has lost a folder since the last start; put that folder back, \
             or format an empty one in its place to give up its records"
        );
        tracing::warn!(
            "{} assigned partitions have no log on disk and start empty, such as {name}",
            absent.len()
        );
        let is_trusted = |state: &Partition| {
            state.isr.contains(&self.identity.id) || state.eligible.contains(&self.identity.id)
        };
        let lost_records = absent.iter().any(|(_, state)| is_trusted(state));
        Ok(whole.filter(|_| !lost_records))
    }

    /// Opens every log that the metadata assigns to this broker, or notes it as missing. It blocks
    /// the thread.
    pub fn load(&self, loaded: &LoadedMetadata) {
        let (image, state_change) = (&loaded.image, self.state_change.lock());
        let futures = self.settle_moves();
        if self.in_use().count() == self.log_dirs.len() {
            restore_strays(&self.paths_in_use(), loaded, self.identity.id);
        }
        let mut found = HashMap::<_, Vec<_>>::new();
        let mut checkpoints = Vec::new();
        for (index, log_dir) in self.log_dirs.iter().enumerate().filter(|it| it.1.is_in_use()) {
            let logs = find_logs(&log_dir.folder.path, loaded, self.identity.id);
            match logs.and_then(|logs| Ok((logs, StoredOffsets::take(&log_dir.folder)?))) {
                Ok((logs, stored)) => {
                    for (name, verdict) in logs {
                        found.entry(name).or_default().push((verdict, checkpoints.len()));
                    }
                    checkpoints.push((index, stored));
                }
                Err(error) => {
                    log_dir.folder.fail(&error);
                    log_dir.leave_out();
                    log_dir.occupancy.lock().take();
                }
            }
        }
        let stored = |name: &TopicPartition, place: usize| {
            checkpoints[place].1.of(name, checkpoints[place].0)
        };
        let mut on_disk = Vec::new();
        for (name, _) in self.assigned(image) {
            let found = found.remove(&name).unwrap_or_default();
            let with =
                |wanted| Vec::from_iter(found.iter().filter(|it| it.0 == wanted).map(|it| it.1));
            let once_held = (0..checkpoints.len())
                .find(|place| stored(&name, *place).recovery.high_watermark > Offset(0))
                .or(with(FoundLog::Stray).first().copied())
                .filter(|_| with(FoundLog::Outdated).is_empty());
            let missing = match (&with(FoundLog::Assigned)[..], once_held) {
                ([place], _) => Missing::Stored(stored(&name, *place)),
                ([_, _, ..], _) => {
                    tracing::error!(
                        "{name} is in two of log.dirs; move the wrong one away and restart"
                    );
                    Missing::OutOfReach
                }
                _ if checkpoints.len() < self.log_dirs.len() => Missing::OutOfReach,
                _ if !with(FoundLog::Unusable).is_empty() => Missing::OutOfReach,
                (_, Some(place)) => {
                    Missing::Stored(StoredLog { has_vanished: true, ..stored(&name, place) })
                }
                (_, None) => continue,
            };
            on_disk.extend(matches!(missing, Missing::Stored(_)).then(|| name.clone()));
            self.missing.lock().insert(name, missing);
        }
        let _each_stays_missing = in_parallel(&on_disk, |name| {
            let topic = image.topic(&name.topic).ok_or(())?;
            let config = topic_configs::log_config(&self.topic_settings(image, topic));
            self.open_missing(image, name, topic, &config, &mut Vec::new()).map(drop).ok_or(())
        });
        drop(state_change);
        self.apply(&Default::default(), image);
        self.resume_moves(&futures);
    }

    /// From now on a stop, or a kill in this boot, loses nothing that the controller does not know
    /// of. Until now the marks were of an earlier epoch, and so void. It blocks the thread.
    pub fn vouch(&self, broker_epoch: i64) {
        self.is_vouched_for.store(true, Ordering::Relaxed);
        for (index, log_dir) in self.log_dirs.iter().enumerate().filter(|it| it.1.is_in_use()) {
            let has_failed = || self.in_folder(index).iter().any(|it| it.reader().has_failed());
            let is_unopened = self.missing.lock().values().any(|it| it.folder() == Some(index));
            let written = boot_mark::write(&log_dir.folder, broker_epoch).and_then(|()| {
                // The mark would hide that such a log has yet to recover from a power cut.
                if is_unopened || has_failed() { log_dir.folder.disk.remove_mark() } else { Ok(()) }
            });
            // A full disk must not stop the start.
            if let Err(error) = written {
                tracing::warn!("a crash of this process will count as a loss of data: {error}");
            }
        }
    }
}

//! Moving a log from one of `log.dirs` to another, while it is written and read (KIP-113).

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, ensure};
use ferry_log::{FutureLog, LogError};
use ferry_wire::{ApiError, TopicPartition};
use kafka_protocol::ResponseError::{
    InvalidReplicaAssignment, InvalidTopicException, KafkaStorageError, ReplicaNotAvailable,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{ReplicaManager, checkpoints};
use crate::partition::{Partition, Place};

/// A move leaves this much free, since a full disk would stop the logs that are there already.
const SPARE_ROOM: u64 = 16 << 20;

#[derive(Default)]
pub(crate) struct Moves {
    /// Each partition's entry is locked through a step of its move. A finished one holds `None`.
    table: Mutex<BTreeMap<TopicPartition, Arc<Mutex<Option<Move>>>>>,
    /// The folders that were asked for replicas that a reassignment has yet to bring here.
    pub(super) preferred: Mutex<HashMap<TopicPartition, usize>>,
    pub begun: Notify,
}

struct Move {
    partition: Arc<Partition>,
    folder: usize,
    future: FutureLog,
}

impl Moves {
    pub fn partitions(&self) -> Vec<TopicPartition> {
        let mut table = self.table.lock();
        // Whoever else has an entry may be about to fill it.
        table.retain(|_, entry| Arc::strong_count(entry) > 1 || entry.lock().is_some());
        table.keys().cloned().collect()
    }

    fn entry(&self, name: &TopicPartition) -> Arc<Mutex<Option<Move>>> {
        self.table.lock().entry(name.clone()).or_default().clone()
    }
}

impl ReplicaManager {
    /// Begins to move a replica to the folder at `path`, and ends any other move of it. It blocks
    /// the thread.
    pub fn alter_log_dir(&self, name: &TopicPartition, path: &Path) -> Result<(), ApiError> {
        let folder = self.folder_at(path)?;
        let (log_dir, shown) = (&self.log_dirs[folder], path.display());
        let partition = self.get(name);
        let stays = partition.as_ref().is_some_and(|it| it.folder() == folder);
        if !stays && !log_dir.is_online() {
            return Err(ApiError::new(KafkaStorageError, format!("{shown} takes no writes.")));
        }
        if !stays && self.is_cordoned(&self.metadata.image(), folder) {
            let message = format!("{shown} is in cordoned.log.dirs.");
            return Err(ApiError::new(InvalidReplicaAssignment, message));
        }
        if !stays && !FutureLog::can_name(name) {
            let message = "The topic's name is too long for the folder of a move.";
            return Err(ApiError::new(InvalidTopicException, message));
        }
        match partition {
            Some(partition) => self.begin_move(partition, folder),
            None if self.missing.lock().contains_key(name) => {
                Err(ApiError::new(KafkaStorageError, "Its log cannot be opened."))
            }
            None => {
                if self.metadata.image().partition(name).is_some() {
                    self.moves.preferred.lock().insert(name.clone(), folder);
                }
                Err(ApiError::new(ReplicaNotAvailable, "This broker has no replica of it yet."))
            }
        }
    }

    fn begin_move(&self, partition: Arc<Partition>, folder: usize) -> Result<(), ApiError> {
        let (name, entry) = (partition.name(), self.moves.entry(partition.name()));
        let mut entry = entry.lock();
        let is_same = |it: &Move| it.folder == folder && Arc::ptr_eq(&it.partition, &partition);
        if entry.as_ref().is_some_and(is_same) {
            return Ok(());
        }
        let (log_dir, stays) = (&self.log_dirs[folder], partition.folder() == folder);
        if !stays {
            let checked = self.check_room(folder, partition.reader().size());
            checked.map_err(|error| ApiError::new(KafkaStorageError, format!("{error}.")))?;
        }
        if let Some(earlier) = entry.take() {
            tracing::info!(partition = %name, "its move to another folder is called off");
            self.give_up(earlier);
        }
        if stays {
            return Ok(());
        }
        let path = &log_dir.folder.path;
        let future = log_dir.change(|| Ok(FutureLog::create(path, name)?))?;
        tracing::info!(partition = %name, to = %path.display(), "moving the log");
        partition
            .set_place(Place { future: Some((folder, future.progress())), ..partition.place() });
        *entry = Some(Move { partition, folder, future });
        self.moves.begun.notify_one();
        Ok(())
    }

    /// Copies about `step` bytes more, and switches to the copy if that is all. Returns how many, or
    /// `None` if the move must wait. It blocks the thread.
    pub(crate) fn advance_move(&self, name: &TopicPartition, step: u64) -> Option<u64> {
        let _running = self.maintaining.read();
        let entry = self.moves.entry(name);
        let mut entry = entry.lock();
        let mut current = entry.take().filter(|_| !self.is_closed.load(Ordering::Relaxed))?;
        if !self.get(name).is_some_and(|it| Arc::ptr_eq(&it, &current.partition)) {
            self.give_up(current);
            return Some(0);
        }
        match self.take_step(&mut current, step) {
            Ok(copied) => {
                *entry = Some(current).filter(|it| it.partition.folder() != it.folder);
                copied
            }
            // The next start takes the move up again.
            Err(_) if self.is_closed.load(Ordering::Relaxed) => None,
            Err(error) => {
                let to = self.log_dirs[current.folder].folder.path.display();
                tracing::error!(partition = %name, "the move to {to} has failed: {error:#}");
                self.give_up(current);
                Some(0)
            }
        }
    }

    fn take_step(&self, current: &mut Move, step: u64) -> anyhow::Result<Option<u64>> {
        let Move { partition, folder, future } = current;
        let (from, to) = (&self.log_dirs[partition.folder()], &self.log_dirs[*folder]);
        ensure!(to.is_online(), "that folder takes no writes");
        ensure!(from.takes_small_writes(), "its present folder has failed");
        let contents = partition.with_log(|log| log.contents())?;
        let lag = future.lag(&contents);
        self.check_room(*folder, lag)?;
        let copied = to.change(|| Ok(future.copy(&contents, step)?))?;
        partition
            .set_place(Place { future: Some((*folder, future.progress())), ..partition.place() });
        if lag > step {
            return Ok(Some(copied));
        }
        let Some(_no_compaction) = partition.compacting.try_lock() else { return Ok(None) };
        to.change(|| Ok(future.copy_others(&contents)?))?;
        let left = self.switch(partition, *folder, future)?;
        tracing::info!(partition = %partition.name(), to = %to.folder.path.display(), "moved the log");
        if let Err(error) = fs::remove_dir_all(&left) {
            tracing::error!("cannot remove {} until the next start: {error}", left.display());
        }
        Ok(Some(copied))
    }

    /// Returns the folder that the log has left.
    fn switch(
        &self,
        partition: &Partition,
        folder: usize,
        future: &mut FutureLog,
    ) -> Result<PathBuf, LogError> {
        let _state_change = self.state_change.lock();
        let (from, to) = (&self.log_dirs[partition.folder()], &self.log_dirs[folder]);
        self.checkpoint(folder, &checkpoints::ALL)?;
        let left = to.change(|| {
            partition.with_log(|log| {
                let left = log.move_to(future)?;
                log.share_disk(to.folder.disk.clone());
                partition.set_place(Place { folder, future: None });
                Ok(left)
            })
        })?;
        from.checkpoints_outdated.store(true, Ordering::Relaxed);
        self.drop_deleted_from_checkpoints();
        Ok(left)
    }

    fn check_room(&self, folder: usize, bytes: u64) -> anyhow::Result<()> {
        let (folder, needed) = (&self.log_dirs[folder].folder, bytes + SPARE_ROOM);
        ensure!(needed <= folder.room(), "{} lacks {needed} free bytes", folder.path.display());
        Ok(())
    }

    fn give_up(&self, Move { partition, folder, future }: Move) {
        partition.set_place(Place { future: None, ..partition.place() });
        let log_dir = &self.log_dirs[folder];
        log_dir.checkpoints_outdated.store(true, Ordering::Relaxed);
        // A log that has failed in the middle of the switch is recovered by way of its future one.
        if log_dir.takes_small_writes() && !partition.reader().has_failed() {
            let removed = log_dir.change(|| Ok(ferry_log::remove_partition_dir(future.dir())?));
            if let Err(error) = removed {
                tracing::error!(
                    "the next start takes up the move of {}: {error}",
                    partition.name()
                );
            }
        }
        let _state_change = self.state_change.lock();
        self.drop_deleted_from_checkpoints();
    }

    /// Begins each move anew that the last process left unfinished. It blocks the thread.
    pub(super) fn resume_moves(&self, futures: &[PathBuf]) {
        for dir in futures {
            if let Err(error) = self.resume_move(dir) {
                tracing::error!("cannot take up the move to {}: {error:#}", dir.display());
            }
        }
    }

    fn resume_move(&self, dir: &Path) -> anyhow::Result<()> {
        let name = FutureLog::partition_of(dir).context("it is not named after a partition")?;
        ensure!(!self.missing.lock().contains_key(&name), "the log of {name} is not open");
        let partition = self.get(&name);
        ensure!(
            !partition.as_ref().is_some_and(|it| it.reader().has_lost_records()),
            "{name} has lost records that this copy may hold, so it stays until the next start"
        );
        ferry_log::remove_partition_dir(dir)?;
        let Some(partition) = partition else { return Ok(()) };
        let folder = self.folder_at(dir.parent().unwrap_or(dir))?;
        Ok(self.begin_move(partition, folder)?)
    }
}

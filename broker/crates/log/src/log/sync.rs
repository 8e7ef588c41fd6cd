//! Getting the log onto the disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_wire::{Offset, Timestamp};

use super::{Health, Log};
use crate::error::Result;
use crate::segment::Segment;
use crate::snapshots::Stage;
use crate::{disk, layout};

/// The slow part of a sync, which runs without the log's owner.
#[derive(Debug)]
#[must_use]
pub struct SyncJob {
    dir: Arc<Path>,
    generation: u64,
    up_to: Offset,
    rolled: Vec<Arc<Segment>>,
    /// Recovery rebuilds the active segment's indexes, so its data is all that needs a sync.
    active: Option<Arc<Segment>>,
    snapshots: Vec<(Offset, PathBuf)>,
    whole_folder: bool,
}

/// The outcome of a [`SyncJob`], for [`Log::finish_sync`].
#[derive(Debug)]
#[must_use]
pub struct Synced {
    job: SyncJob,
    outcome: io::Result<()>,
}

impl SyncJob {
    pub fn run(self) -> Synced {
        Synced { outcome: self.sync_files(), job: self }
    }

    fn sync_files(&self) -> io::Result<()> {
        self.rolled.iter().try_for_each(|segment| segment.sync())?;
        self.active.iter().try_for_each(|segment| segment.data.sync())?;
        for (_, path) in &self.snapshots {
            // Retention may have removed it meanwhile.
            disk::if_present(disk::sync_path(path))?;
        }
        if self.whole_folder {
            disk::sync_path(&self.dir.join(layout::PARTITION_METADATA))?;
            disk::sync_parent(&self.dir)?;
        }
        if self.whole_folder || !self.snapshots.is_empty() {
            disk::sync_dir(&self.dir)?;
        }
        Ok(())
    }
}

impl Log {
    /// Returns the offset before which everything is on disk.
    pub fn recovery_point(&self) -> Offset {
        self.recovery_point
    }

    /// Returns once every batch is on disk.
    pub fn sync(&mut self) -> Result<()> {
        self.check_writable()?;
        let synced = self.full_sync().run();
        self.finish_sync(synced)
    }

    /// Plans the sync of every batch so far.
    pub fn full_sync(&self) -> SyncJob {
        self.plan_sync(true)
    }

    /// Plans the sync that is due, if any: of the segments that have rolled, or of everything once
    /// `flush.ms` has passed.
    pub fn due_sync(&mut self, now: Timestamp) -> Result<Option<SyncJob>> {
        self.check_writable()?;
        if self.fresh_from < self.end() {
            self.fresh_from = self.end();
            self.publish();
        }
        let flush = self.recovery_point < self.end()
            && now.since(self.last_sync) >= self.config.flush_interval;
        if flush {
            self.last_sync = now;
        }
        let job = self.plan_sync(flush);
        Ok((flush || !job.rolled.is_empty() || !job.snapshots.is_empty()).then_some(job))
    }

    /// Plans the part of a new log's first sync that can be done ahead: its folder. Returns `None`
    /// once done.
    pub fn folder_sync(&self) -> Option<SyncJob> {
        (!self.folder_synced).then(|| self.plan_sync(false))
    }

    /// A failed sync fails the log: the system may have dropped the data, and will not say so twice.
    pub fn finish_sync(&mut self, Synced { job, outcome }: Synced) -> Result<()> {
        self.check_writable()?;
        // A move has synced all that the job was for, and has taken its folder away.
        if !Arc::ptr_eq(&job.dir, &self.dir) {
            return Ok(());
        }
        if let Err(error) = outcome {
            return if disk::is_out_of_descriptors(&error) {
                Err(error.into())
            } else {
                self.or_fail(|_| Err(error.into()))
            };
        }
        if job.generation != self.generation {
            return Ok(());
        }
        self.folder_synced |= job.whole_folder;
        self.recovery_point = self.recovery_point.max(job.up_to);
        if !job.snapshots.is_empty() {
            self.store_epochs()?;
            for (offset, _) in job.snapshots {
                self.snapshots.make_durable(offset)?;
            }
            self.prune_snapshots()?;
        }
        Ok(())
    }

    /// Leaves files that need no recovery. The log is closed even if that fails.
    pub fn close(&mut self) -> Result<()> {
        if self.health == Health::Closed {
            return Ok(());
        }
        // A replica may have copied the mirrored batches after it heard of the stop. Apache Kafka
        // would take their producers from the snapshot.
        if !self.partition.is_mirrored {
            self.reset_producers_if_stopped(self.partition.leader_epoch);
        }
        let outcome = self.come_to_rest();
        self.shut();
        outcome
    }

    fn plan_sync(&self, with_active: bool) -> SyncJob {
        let unsynced = |pair: &&[Arc<Segment>]| {
            pair[1].base > self.recovery_point || self.snapshots.is_pending(pair[1].base)
        };
        let active = self.active();
        let pending = self.snapshots.at_stage(Stage::Pending).filter(|&at| at <= active.base);
        SyncJob {
            dir: self.dir.clone(),
            generation: self.generation,
            up_to: if with_active { self.end() } else { active.base },
            rolled: self.segments.windows(2).filter(unsynced).map(|pair| pair[0].clone()).collect(),
            active: (with_active && self.recovery_point < self.end()).then(|| active.clone()),
            snapshots: pending.map(|at| (at, self.snapshots.path(at, Stage::Pending))).collect(),
            whole_folder: !self.folder_synced,
        }
    }

    /// Syncs everything, indexes included, and records the producers as of the log end.
    pub(super) fn come_to_rest(&mut self) -> Result<()> {
        self.check_writable()?;
        if self.at_rest {
            return Ok(());
        }
        let active = self.active().clone();
        active.seal()?;
        let mut job = self.plan_sync(true);
        job.active = None;
        job.rolled.push(active);
        self.finish_sync(job.run())?;
        self.store_epochs()?;
        self.snapshots.write(self.end(), Stage::Durable, &self.producers)?;
        self.prune_snapshots()?;
        self.inventory.update(&self.segments);
        self.at_rest = true;
        Ok(())
    }

    /// This must precede a durable snapshot, since recovery reads no epochs from before one.
    pub(super) fn store_epochs(&mut self) -> Result<()> {
        if self.stored_epochs.as_ref() != Some(&self.epochs) {
            self.inventory.claim_epochs(&self.epochs)?;
            self.epochs.write(&self.dir)?;
            self.stored_epochs = Some(self.epochs.clone());
        }
        Ok(())
    }
}

//! Closing the logs. Each folder does so by itself, so that one that hangs holds up no other.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use ferry_log::Log;
use ferry_storage::Condition;

use super::checkpoints::{self, mark_clean_shutdown};
use super::missing::Missing;
use super::{ReplicaManager, in_parallel};

const POLL: Duration = Duration::from_millis(100);

impl ReplicaManager {
    /// Lets the writes that are under way end, and allows no more. With `sync`, it leaves the
    /// folders so that the next start needs no recovery. It blocks the thread.
    pub fn close(self: &Arc<Self>, sync: bool) -> anyhow::Result<()> {
        let unless_hung = |succeeds: &dyn Fn() -> bool| {
            let hangs = || self.log_dirs.iter().any(|it| it.folder.condition() == Condition::Hung);
            while !succeeds() && !hangs() {}
        };
        self.is_closed.store(true, Ordering::Relaxed);
        unless_hung(&|| self.write_behind.close(POLL));
        unless_hung(&|| self.maintaining.try_write_for(POLL).is_some());
        unless_hung(&|| self.state_change.try_lock_for(POLL).is_some());

        // Until then the checkpoints would be incomplete, and the controller may not know of a loss.
        let epoch = (sync && self.is_vouched_for.load(Ordering::Relaxed))
            .then(|| self.identity.broker_epoch());
        let in_use = self.log_dirs.iter().enumerate().filter(|(_, log_dir)| log_dir.is_in_use());
        let closings = in_use.map(|(folder, log_dir)| {
            let owner = self.clone();
            log_dir.folder.close_with(move || owner.close_folder(folder, epoch))
        });
        let outcomes =
            Vec::from_iter(Vec::from_iter(closings).into_iter().map(|closing| closing.wait()));
        outcomes.into_iter().collect()
    }

    /// Lets go of each folder whose disk has broken down, so that it can be unmounted. It does not
    /// block.
    pub(crate) fn vacate_broken_folders(self: &Arc<Self>) {
        for (folder, log_dir) in self.log_dirs.iter().enumerate() {
            if log_dir.folder.is_broken() && log_dir.leave_out() {
                let owner = self.clone();
                let _not_awaited = log_dir.folder.close_with(move || owner.vacate(folder));
            }
        }
    }

    fn vacate(&self, folder: usize) -> anyhow::Result<()> {
        self.close_folder(folder, None)?;
        let _state_change = self.state_change.lock();
        for partition in self.in_folder(folder) {
            self.missing.lock().insert(partition.name().clone(), Missing::OutOfReach);
            self.partitions.write().remove(partition.name());
        }
        self.became_outdated.notify_one();
        Ok(())
    }

    fn close_folder(&self, folder: usize, broker_epoch: Option<i64>) -> anyhow::Result<()> {
        let log_dir = &self.log_dirs[folder];
        *log_dir.closed.write() = true;
        let _until_all_are_closed = log_dir.occupancy.lock().take();
        let broker_epoch = broker_epoch.filter(|_| !log_dir.folder.is_broken());
        let end = if broker_epoch.is_some() { Log::close } else { Log::abandon };
        let logs = in_parallel(&self.in_folder(folder), |partition| {
            partition.retire(end).with_context(|| format!("cannot close {}", partition.name()))
        });
        let Some(broker_epoch) = broker_epoch else { return logs };
        self.write_checkpoints(folder, &checkpoints::ALL)?;
        logs?;
        // A log that would not open is as the last process left it.
        if self.missing.lock().values().all(|missing| missing.folder() != Some(folder)) {
            mark_clean_shutdown(&log_dir.folder, broker_epoch)?;
        }
        Ok(())
    }
}

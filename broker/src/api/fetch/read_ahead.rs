//! Checks the batches that a session will fetch next, while its client works on the last ones.
//!
//! A client has one fetch on its way at a time, so a check inside the fetch would hold it up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::{blocking, spawn};
use ferry_log::Checked;
use ferry_wire::TopicPartition;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::read::{FetchTarget, FetchedPartition, Query};

/// A smaller check is not worth a task.
const MIN_BYTES: usize = 64 << 10;
/// A check is trusted for as long as a write is.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// A disk that is slow for one partition must not hold up the fetches for others.
const MAX_WAIT: Duration = Duration::from_millis(100);

/// It is locked while a check runs.
#[derive(Clone, Default)]
pub(super) struct ReadAhead(Arc<Mutex<HashMap<TopicPartition, (Checked, Instant)>>>);

impl ReadAhead {
    /// Waits for the check that is running, and gives each target what was checked for it.
    pub async fn hand_out(&self, targets: &mut [FetchTarget]) {
        let Ok(mut checks) = timeout(MAX_WAIT, self.0.lock()).await else { return };
        checks.retain(|_, (_, until)| Instant::now() < *until);
        if checks.is_empty() {
            return;
        }
        for target in targets {
            target.checked = target.partition.as_ref().ok().and_then(|it| checks.remove(it.name()));
        }
    }

    /// Checks as much again as each partition has just given.
    pub fn start(&self, query: &Query, found: &[FetchedPartition]) {
        let next = query.targets.iter().zip(found).filter_map(|(target, found)| {
            let (partition, offset) = (target.partition.as_ref().ok()?, found.next_offset?);
            let is_due = found.size() >= MIN_BYTES && partition.reader().needs_check(offset);
            // The next read fills the same room with other batches, so it may be somewhat larger.
            is_due
                .then(|| (partition.clone(), offset, target.wanted.max_bytes.min(2 * found.size())))
        });
        let (next, isolation) = (Vec::from_iter(next), query.isolation);
        if next.is_empty() {
            return;
        }
        let Ok(mut checks) = self.0.clone().try_lock_owned() else { return };
        let until = Instant::now() + TRUSTED_FOR;
        spawn(blocking(move || {
            for (partition, offset, bytes) in next {
                // The fetch itself will meet any damage, and report it.
                let read = partition.reader().read(offset, bytes, isolation, false);
                let slice = read.ok().and_then(|read| read.slice);
                checks.extend(slice.map(|it| (partition.name().clone(), (it.checked(), until))));
            }
        }));
    }
}

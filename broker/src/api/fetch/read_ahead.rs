//! Checks the batches that a session will fetch next, while its client works on the last ones.
//!
//! A client has one fetch on its way at a time, so a check inside the fetch would hold it up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::{blocking, spawn};
use ferry_log::{Checked, Isolation};
use ferry_replica::Partition;
use ferry_wire::{Offset, TopicPartition};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

/// A smaller check is not worth a task.
const MIN_BYTES: usize = 64 << 10;
/// A check is trusted for as long as a write is.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// A disk that is slow for one partition must not hold up the fetches for others.
const MAX_WAIT: Duration = Duration::from_millis(100);

pub(super) struct CheckedAhead {
    checked: Checked,
    until: Instant,
}

impl CheckedAhead {
    pub fn if_recent(&self) -> Option<&Checked> {
        (Instant::now() < self.until).then_some(&self.checked)
    }
}

/// What a partition's next fetch will probably ask for.
pub(super) struct NextRead {
    pub partition: Arc<Partition>,
    pub offset: Offset,
    pub max_bytes: usize,
}

/// It is locked while a check runs.
#[derive(Default)]
pub(super) struct ReadAhead(Arc<Mutex<HashMap<TopicPartition, CheckedAhead>>>);

impl ReadAhead {
    /// Waits for the check that is running, and gives each partition what was checked for it.
    pub async fn hand_out(
        &self,
        slots: impl Iterator<Item = (&Arc<Partition>, &mut Option<CheckedAhead>)>,
    ) {
        let Ok(mut checks) = timeout(MAX_WAIT, self.0.lock()).await else { return };
        checks.retain(|_, it| it.if_recent().is_some());
        if !checks.is_empty() {
            slots.for_each(|(partition, slot)| *slot = checks.remove(partition.name()));
        }
    }

    pub fn start(&self, reads: impl Iterator<Item = NextRead>, isolation: Isolation) {
        let is_due = |it: &NextRead| {
            it.max_bytes >= MIN_BYTES && it.partition.reader().needs_check(it.offset)
        };
        let reads = Vec::from_iter(reads.filter(is_due));
        if reads.is_empty() {
            return;
        }
        let Ok(mut checks) = self.0.clone().try_lock_owned() else { return };
        let until = Instant::now() + TRUSTED_FOR;
        spawn(blocking(move || {
            for NextRead { partition, offset, max_bytes } in reads {
                // The fetch itself will meet any damage, and report it.
                let read = partition.reader().read(offset, max_bytes, isolation, false);
                if let Some(slice) = read.ok().and_then(|read| read.slice) {
                    let checked = CheckedAhead { checked: slice.checked(), until };
                    checks.insert(partition.name().clone(), checked);
                }
            }
        }));
    }
}

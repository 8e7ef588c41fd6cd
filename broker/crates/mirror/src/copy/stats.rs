//! What one leader counts of a partition's copy.

use std::time::Duration;

use ferry_env::clock;
use ferry_wire::Offset;
use ferry_wire::mirror::MirroredPartition;
use parking_lot::Mutex;

use super::lag::LagClock;

/// What one leader has seen of a partition's copy.
#[derive(Default)]
pub(crate) struct CopyStats(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    bytes: i64,
    converted_batches: i64,
    clock: Option<LagClock>,
}

impl CopyStats {
    pub fn add_bytes(&self, bytes: usize) {
        self.0.lock().bytes += bytes as i64;
    }

    /// Counts converted batches, and returns whether they are the first.
    pub fn add_converted(&self, batches: usize) -> bool {
        let mut counts = self.0.lock();
        counts.converted_batches += batches as i64;
        counts.converted_batches == batches as i64
    }

    pub fn observe(&self, source_end: Offset, copied: Offset) {
        let (counts, now) = (&mut *self.0.lock(), clock::instant());
        counts.clock.get_or_insert_with(|| LagClock::new(now)).observe(source_end, copied, now);
    }

    /// How long the oldest record that the copy lacks may have been waiting.
    pub fn lag(&self, copied: Offset) -> Option<Duration> {
        Some(self.0.lock().clock.as_ref()?.lag(copied, clock::instant()))
    }

    /// Adds the counts to a description that has its offsets.
    pub fn describe(&self, partition: &mut MirroredPartition) {
        let counts = self.0.lock();
        partition.bytes_copied = counts.bytes;
        partition.converted_batches = counts.converted_batches;
        if let Some(clock) = counts.clock.as_ref().filter(|_| partition.lag().is_some()) {
            let lag = clock.lag(partition.destination_offset, clock::instant());
            partition.lag_ms = lag.as_millis() as i64;
        }
    }
}

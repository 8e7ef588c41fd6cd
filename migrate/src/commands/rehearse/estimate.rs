//! Scales the times of a sample to the whole migration.

use std::time::Duration;

use crate::judge::preflight::copy_time;

/// One part of a rehearsal.
#[derive(Debug, Clone, Copy)]
pub(super) struct Measured {
    pub time: Duration,
    pub bytes: u64,
    /// So much of the time went into getting under way, and would be no longer with more records.
    pub setup: Duration,
    /// So many of the bytes were done by then.
    pub setup_bytes: u64,
}

impl Measured {
    fn scaled_to(self, bytes: u64) -> Duration {
        let steady =
            (self.time.saturating_sub(self.setup), self.bytes.saturating_sub(self.setup_bytes));
        // A sample that was over at once has no steady part to go by.
        let (time, done) = if steady.1 > self.bytes / 2 { steady } else { (self.time, self.bytes) };
        let more = (bytes as f64 - self.bytes as f64) / done.max(1) as f64;
        let seconds = self.time.as_secs_f64() + time.as_secs_f64() * more;
        Duration::try_from_secs_f64(seconds).unwrap_or(self.time)
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Estimate {
    pub copy: Duration,
    pub verify: Duration,
    pub total: Duration,
}

impl Estimate {
    pub fn of(
        bytes: u64,
        copying: Measured,
        comparing: Measured,
        brokers: usize,
        throttle: Option<u64>,
    ) -> Self {
        let throttled = throttle.map(|rate| copy_time(bytes, rate, brokers)).unwrap_or_default();
        let copy = copying.scaled_to(bytes / brokers.max(1) as u64).max(throttled);
        let verify = comparing.scaled_to(bytes);
        // A throttle leaves the proof room beside the copy. Without one, both read the source as
        // fast as it goes, and each has to wait for the other.
        let is_throttled = throttled >= copy.mul_f64(0.8);
        let total = if is_throttled { copy.max(verify) } else { copy.saturating_add(verify) };
        Self { copy, verify, total }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(seconds: u64, bytes: u64, setup: u64) -> Measured {
        let [time, setup] = [seconds, setup].map(Duration::from_secs);
        Measured { time, bytes, setup, setup_bytes: 0 }
    }

    fn seconds(estimate: Estimate) -> [u64; 3] {
        [estimate.copy, estimate.verify, estimate.total].map(|it| it.as_secs())
    }

    #[test]
    fn only_the_steady_part_of_a_sample_grows_with_the_size() {
        let (copying, comparing) = (measured(7, 1000, 5), measured(4, 1000, 3));
        assert_eq!(seconds(Estimate::of(100_000, copying, comparing, 1, None)), [205, 103, 308]);
        assert_eq!(seconds(Estimate::of(100_000, copying, comparing, 4, None)), [55, 103, 158]);
        assert_eq!(seconds(Estimate::of(1000, copying, comparing, 1, None)), [7, 4, 11]);
    }

    #[test]
    fn the_proof_hides_behind_a_throttled_copy() {
        let (copying, comparing) = (measured(10, 1000, 0), measured(1, 1000, 0));
        let estimate = Estimate::of(100_000, copying, comparing, 1, Some(100));
        assert_eq!(seconds(estimate), [1000, 100, 1000]);
    }
}

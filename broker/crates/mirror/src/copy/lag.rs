//! How far behind a copy is in time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferry_wire::Offset;

/// Past this many marks, the newest mark is stretched, which can only overstate the lag.
const MAX_MARKS: usize = 32;

/// Tells how long the oldest record that is not copied may have been waiting. Records' own
/// timestamps cannot: producers choose them.
#[derive(Debug)]
pub(super) struct LagClock {
    /// The source's ends, rising, each with the last moment at which it was seen to end sooner.
    marks: VecDeque<(Offset, Instant)>,
    looked_at: Instant,
}

impl LagClock {
    pub fn new(now: Instant) -> Self {
        Self { marks: VecDeque::new(), looked_at: now }
    }

    pub fn observe(&mut self, source_end: Offset, copied: Offset, now: Instant) {
        let since = std::mem::replace(&mut self.looked_at, now);
        self.marks.retain(|(end, _)| *end > copied);
        let is_full = self.marks.len() >= MAX_MARKS;
        match self.marks.back_mut() {
            Some((end, _)) if is_full || source_end <= *end => *end = source_end,
            _ => self.marks.push_back((source_end, since)),
        }
    }

    pub fn lag(&self, copied: Offset, now: Instant) -> Duration {
        let oldest = self.marks.iter().find(|(end, _)| *end > copied);
        oldest.map_or(Duration::ZERO, |(_, since)| now.saturating_duration_since(*since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lag_is_the_age_of_the_oldest_end_not_reached() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut clock = LagClock::new(start);
        clock.observe(Offset(10), Offset(0), at(1));
        clock.observe(Offset(10), Offset(0), at(2));
        // The source was out of sight for a while.
        clock.observe(Offset(20), Offset(0), at(60));
        let lags = [9, 10, 20].map(|copied| clock.lag(Offset(copied), at(61)).as_secs());
        assert_eq!(lags, [61, 59, 0]);
    }
}

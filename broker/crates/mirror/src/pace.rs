//! How fast a copy may go, and how far behind it is in time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferry_wire::Offset;

/// How much of an idle spell may be made up for at once.
const MAX_CREDIT_SECONDS: f64 = 0.25;
/// Past this many, the newest mark is stretched, which can only overstate the lag.
const MAX_MARKS: usize = 32;
/// What a fetcher with little to copy asks for, so that its long polls leave the budget to others.
const IDLE_REQUEST_BYTES: i32 = 1 << 20;
const SMALLEST_REQUEST_BYTES: i32 = 4 << 10;

/// Holds transfers to a rate. The debt is kept in bytes, so that a new rate applies at once.
#[derive(Debug, Default)]
pub struct Allowance {
    debt: f64,
    settled_at: Option<Instant>,
}

impl Allowance {
    /// How long until the next transfer may begin.
    pub fn delay(&mut self, bytes_per_second: u64, now: Instant) -> Duration {
        let rate = bytes_per_second.max(1) as f64;
        let passed = now.saturating_duration_since(self.settled_at.replace(now).unwrap_or(now));
        self.debt = (self.debt - passed.as_secs_f64() * rate).max(-rate * MAX_CREDIT_SECONDS);
        Duration::from_secs_f64(self.debt.max(0.0) / rate)
    }

    pub fn spend(&mut self, bytes: usize) {
        self.debt += bytes as f64;
    }
}

/// How much to ask a source for at once.
#[derive(Debug)]
pub struct RequestSize {
    wanted: i32,
    /// What the source's quota seems to let through, up to `limit`.
    ceiling: i32,
    limit: i32,
}

impl RequestSize {
    pub fn new(limit: i32) -> Self {
        Self { wanted: IDLE_REQUEST_BYTES, ceiling: limit, limit }
    }

    pub fn bytes(&self) -> i32 {
        self.wanted.min(self.ceiling)
    }

    pub fn received(&mut self, bytes: usize) {
        let bytes = i32::try_from(bytes).unwrap_or(i32::MAX);
        self.wanted = bytes.saturating_mul(4).max(IDLE_REQUEST_BYTES);
        self.ceiling = self.ceiling.saturating_add(bytes / 8).min(self.limit);
    }

    /// An old source refuses a reply that is larger than ten seconds of its quota, every time.
    pub fn refused_by_quota(&mut self) {
        self.ceiling = (self.bytes() / 2).max(SMALLEST_REQUEST_BYTES).min(self.limit);
    }
}

/// Tells how long the oldest record that is not copied may have been waiting. Records' own
/// timestamps cannot: producers choose them.
#[derive(Debug)]
pub struct LagClock {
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
    fn a_debt_is_paid_at_the_rate_in_force_and_idleness_earns_little() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        allowance.spend(1000);
        assert_eq!(allowance.delay(100, at(0)).as_secs(), 10);
        assert_eq!(allowance.delay(100, at(4)).as_secs(), 6);
        assert_eq!(allowance.delay(600, at(4)).as_secs(), 1);
        assert_eq!(allowance.delay(100, at(1000)), Duration::ZERO);
        allowance.spend(125);
        assert_eq!(allowance.delay(100, at(1000)).as_secs(), 1);
    }

    #[test]
    fn requests_shrink_until_a_quota_lets_them_through_and_grow_when_it_is_lifted() {
        let mut size = RequestSize::new(8 << 20);
        let mut after = |replies, quota| {
            for _ in 0..replies {
                match size.bytes() {
                    asked if asked > quota => size.refused_by_quota(),
                    asked => size.received(asked as usize),
                }
            }
            size.bytes()
        };
        assert_eq!(after(2, i32::MAX), 8 << 20);
        assert_eq!(after(7, 100_000), 64 << 10);
        assert_eq!(after(50, i32::MAX), 8 << 20);
    }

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

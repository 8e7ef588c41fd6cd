//! The limit on a rate of copying, for reassignments and for mirrors.

use std::time::{Duration, Instant};

/// How much of an idle spell may be made up for at once.
const MAX_CREDIT_SECONDS: f64 = 0.25;

/// Holds transfers to a rate. The debt is kept in bytes, so that a new rate applies at once.
#[derive(Debug, Default)]
pub struct RateLimiter {
    debt: f64,
    settled_at: Option<Instant>,
}

impl RateLimiter {
    /// Returns how long until the next transfer may begin.
    pub fn delay(&mut self, bytes_per_second: u64, now: Instant) -> Duration {
        let rate = bytes_per_second.max(1) as f64;
        let passed = now.saturating_duration_since(self.settled_at.replace(now).unwrap_or(now));
        self.debt = (self.debt - passed.as_secs_f64() * rate).max(-rate * MAX_CREDIT_SECONDS);
        Duration::from_secs_f64(self.debt.max(0.0) / rate)
    }

    pub fn spend(&mut self, bytes: usize) {
        self.debt += bytes as f64;
    }

    pub fn refund(&mut self, bytes: usize) {
        self.debt -= bytes as f64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_at_the_rate_in_force_and_idleness_earns_little() {
        let (mut limiter, start) = (RateLimiter::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        limiter.spend(1000);
        assert_eq!(limiter.delay(100, at(0)).as_secs(), 10);
        assert_eq!(limiter.delay(100, at(4)).as_secs(), 6);
        assert_eq!(limiter.delay(600, at(4)).as_secs(), 1);
        assert_eq!(limiter.delay(100, at(1000)), Duration::ZERO);
        limiter.spend(125);
        assert_eq!(limiter.delay(100, at(1000)).as_secs(), 1);
    }

    #[test]
    fn transfers_that_overdraw_still_keep_the_rate() {
        let (mut limiter, start, mut sent) = (RateLimiter::default(), Instant::now(), 0);
        for now in (0..1000).map(|tick| start + Duration::from_millis(tick * 100)) {
            if limiter.delay(1000, now).is_zero() {
                limiter.spend(2500);
                sent += 2500;
            }
        }
        assert_eq!(sent, 100_000);
    }
}

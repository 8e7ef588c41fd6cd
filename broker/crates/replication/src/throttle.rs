use std::time::{Duration, Instant};

/// How much of an idle spell may be made up for at once.
const MAX_CREDIT: Duration = Duration::from_secs(1);

/// Holds transfers to a rate on average. A transfer may overdraw; the next waits until that is paid.
#[derive(Debug, Default)]
pub struct Throttle {
    paid_at: Option<Instant>,
}

impl Throttle {
    pub fn allows(&self, now: Instant) -> bool {
        self.paid_at.is_none_or(|paid_at| paid_at <= now)
    }

    pub fn record(&mut self, bytes: usize, bytes_per_second: u64, now: Instant) {
        let earliest = now.checked_sub(MAX_CREDIT).unwrap_or(now);
        let cost = Duration::from_secs_f64(bytes as f64 / bytes_per_second.max(1) as f64);
        self.paid_at = Some(self.paid_at.map_or(now, |paid_at| paid_at.max(earliest)) + cost);
    }
}

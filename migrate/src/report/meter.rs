//! Turns counts into a rate and a time left.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Event, Reporter};

/// Rates are averaged over this long, with one sample per `SAMPLE_INTERVAL` at most.
const WINDOW: Duration = Duration::from_secs(20);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A log gets a line this often; a terminal's bar follows every sample.
const EVENT_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_EVENT_AFTER: Duration = Duration::from_secs(2);

/// A copy or a comparison counts offsets. Other waits count partitions or seconds.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
    pub per_second: Option<u64>,
    /// It is `None` while the work left is not shrinking.
    pub seconds_left: Option<u64>,
    /// What holds the step up.
    pub waiting_for: Option<String>,
}

#[derive(Clone, Copy)]
struct Measurement {
    at: Instant,
    done: u64,
    total: u64,
}

pub struct Meter<'a> {
    reporter: &'a Reporter,
    samples: VecDeque<Measurement>,
    next_event: Instant,
}

impl<'a> Meter<'a> {
    pub(super) fn new(reporter: &'a Reporter) -> Self {
        Self { reporter, samples: VecDeque::new(), next_event: Instant::now() + FIRST_EVENT_AFTER }
    }

    pub fn update(&mut self, done: i64, total: i64, waiting_for: Option<String>) {
        let total = total.max(0).unsigned_abs();
        let now =
            Measurement { at: Instant::now(), done: done.max(0).unsigned_abs().min(total), total };
        if self.samples.back().is_some_and(|last| now.at - last.at < SAMPLE_INTERVAL) {
            return;
        }
        while self.samples.len() > 1 && now.at - self.samples[0].at > WINDOW {
            self.samples.pop_front();
        }
        self.samples.push_back(now);

        let progress = Progress { waiting_for, ..between(self.samples[0], now) };
        self.reporter.screen.draw_bar(&progress);
        if now.at >= self.next_event {
            self.next_event = now.at + EVENT_INTERVAL;
            self.reporter.emit(Event::Progress(&progress));
        }
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        self.reporter.screen.remove_bar();
    }
}

/// The total grows while producers write, so the time left goes by how fast the gap closes.
fn between(then: Measurement, now: Measurement) -> Progress {
    let seconds = (now.at - then.at).as_secs_f64();
    let left = now.total - now.done;
    let closed = (then.total - then.done).saturating_sub(left);
    Progress {
        done: now.done,
        total: now.total,
        per_second: (seconds > 0.0)
            .then(|| (now.done.saturating_sub(then.done) as f64 / seconds) as u64),
        seconds_left: (closed > 0).then(|| (left as f64 * seconds / closed as f64).ceil() as u64),
        waiting_for: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_allows_for_what_producers_add() {
        let then = Measurement { at: Instant::now(), done: 0, total: 1_000 };
        let later =
            |done, total| Measurement { at: then.at + Duration::from_secs(10), done, total };

        let gaining = between(then, later(300, 1_100));
        assert_eq!((gaining.per_second, gaining.seconds_left), (Some(30), Some(40)));
        let losing = between(then, later(300, 1_400));
        assert_eq!((losing.per_second, losing.seconds_left), (Some(30), None));
    }
}

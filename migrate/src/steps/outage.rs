//! Rides out a broker's restart, or the move of a leader or a coordinator.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::failure::{Failure, Result};
use crate::report::Reporter;
use crate::words;

const PAUSE: Duration = Duration::from_millis(500);
/// No call takes this long to fail, so an attempt that lasted longer saw the cluster well.
const RECOVERED_AFTER: Duration = Duration::from_secs(90);
/// A new attempt starts its step's time-out anew, so there must be an end to them.
const MAX_OUTAGES: u32 = 20;

/// The passing failures of one piece of work, which is safe to repeat.
pub struct Outages<'a> {
    patience: Duration,
    reporter: &'a Reporter,
    count: u32,
    /// When the latest outage began, and when it last made an attempt fail.
    latest: Option<(Instant, Instant)>,
}

impl<'a> Outages<'a> {
    pub fn new(patience: Duration, reporter: &'a Reporter) -> Self {
        Self { patience, reporter, count: 0, latest: None }
    }

    /// Returns when it is time for another attempt, or else gives the failure back.
    async fn ride_out(&mut self, failure: Failure) -> Result<()> {
        if !failure.is_passing || self.patience.is_zero() {
            return Err(failure);
        }
        let now = Instant::now();
        let patience = words::duration(self.patience);
        let began = match self.latest.filter(|(_, last)| now - *last < RECOVERED_AFTER) {
            Some((began, _)) => began,
            None => {
                self.count += 1;
                self.reporter.warn(format!("trying again for up to {patience}: {failure}"));
                now
            }
        };
        if now - began > self.patience || self.count > MAX_OUTAGES {
            return Err(failure);
        }
        self.latest = Some((began, now));
        sleep(PAUSE).await;
        Ok(())
    }

    pub async fn repeat<T>(mut self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => self.ride_out(failure).await?,
            }
        }
    }
}

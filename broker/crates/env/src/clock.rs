//! The time. Clippy keeps the drivers from reading the system's clocks in any other way.

use std::time::{Duration, Instant, SystemTime};

use ferry_wire::{Now, Timestamp};

use crate::simulation::installed;

/// The clock for time-outs, which never jumps.
pub fn instant() -> Instant {
    tokio::time::Instant::now().into_std()
}

pub fn since(earlier: Instant) -> Duration {
    instant().saturating_duration_since(earlier)
}

/// The clock for what is stored.
#[allow(clippy::disallowed_methods, reason = "this is the one place that reads it")]
pub fn wall() -> Timestamp {
    installed().map_or_else(|| SystemTime::now().into(), |simulation| simulation.wall())
}

/// Both clocks, as a state machine is told them.
pub fn now() -> Now {
    Now { instant: instant(), wall: wall() }
}

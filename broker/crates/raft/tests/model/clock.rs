//! A machine's clock, which runs at a speed of its own.

use std::time::{Duration, Instant};

use ferry_wire::{Now, Timestamp};
use rand::Rng;

pub struct Clock {
    zero: Now,
    speed: f64,
    stopped_for: Duration,
}

impl Clock {
    pub fn new(random: &mut impl Rng) -> Self {
        let wall = Timestamp(random.random_range(0..1 << 41));
        Self {
            zero: Now { wall, ..Now::read() },
            speed: random.random_range(0.7..1.4),
            stopped_for: Duration::ZERO,
        }
    }

    /// Takes `duration` of the world's time off all later readings.
    pub fn stop_for(&mut self, duration: Duration) {
        self.stopped_for += duration;
    }

    /// What the clock shows at the world's `time`.
    pub fn read(&self, time: Duration) -> Now {
        self.zero + (time - self.stopped_for).mul_f64(self.speed)
    }

    /// The world's time by which the clock will have passed `instant`.
    pub fn time_of(&self, instant: Instant) -> Duration {
        (instant - self.zero.instant).div_f64(self.speed)
            + self.stopped_for
            + Duration::from_micros(1)
    }
}

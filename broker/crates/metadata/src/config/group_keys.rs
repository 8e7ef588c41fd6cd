//! The configs of one consumer group.

use std::time::Duration;

use super::definition::{Definition, dynamic, int};
use super::key::ConfigKey;
use super::{Layers, Overrides, keys};

const HEARTBEAT: Definition = dynamic("consumer.heartbeat.interval.ms", int(1), "5000")
    .from(&[("group.consumer.heartbeat.interval.ms", 1)]);
const SESSION: Definition = dynamic("consumer.session.timeout.ms", int(1), "45000")
    .from(&[("group.consumer.session.timeout.ms", 1)]);

pub const GROUP_CONFIGS: &[Definition] = &[HEARTBEAT, SESSION];

/// The times of a group under the consumer protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GroupTimes {
    pub heartbeat_interval: Duration,
    pub session_timeout: Duration,
}

fn millis(own: &Overrides, definition: &Definition) -> Option<Duration> {
    own.get(definition.name)?.trim().parse().ok().map(Duration::from_millis)
}

impl GroupTimes {
    pub fn new(own: &Overrides, broker: &Layers<'_>) -> Self {
        Self {
            heartbeat_interval: millis(own, &HEARTBEAT)
                .unwrap_or_else(|| broker.get(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS)),
            session_timeout: millis(own, &SESSION)
                .unwrap_or_else(|| broker.get(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS)),
        }
    }

    /// Holds a group's configs to the broker's bounds. The error is a sentence.
    pub fn check(own: &Overrides, broker: &Layers<'_>) -> Result<(), String> {
        let within = |definition, min: ConfigKey<Duration>, max: ConfigKey<Duration>| {
            let range = broker.get(min)..=broker.get(max);
            if millis(own, definition).is_none_or(|value| range.contains(&value)) {
                return Ok(());
            }
            let (name, [from, to]) =
                (definition.name, [range.start(), range.end()].map(Duration::as_millis));
            Err(format!("{name} must be from {from} ({min}) to {to} ({max})."))
        };
        within(
            &HEARTBEAT,
            keys::GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS,
            keys::GROUP_CONSUMER_MAX_HEARTBEAT_INTERVAL_MS,
        )?;
        within(
            &SESSION,
            keys::GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS,
            keys::GROUP_CONSUMER_MAX_SESSION_TIMEOUT_MS,
        )?;
        let times = Self::new(own, broker);
        if times.heartbeat_interval >= times.session_timeout {
            return Err(format!("{} must be below {}.", HEARTBEAT.name, SESSION.name));
        }
        Ok(())
    }
}

//! The broker settings that govern groups.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The defaults are Kafka's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GroupConfig {
    /// `group.min.session.timeout.ms` to `group.max.session.timeout.ms`
    pub classic_session_timeouts: RangeInclusive<Duration>,
    /// `group.initial.rebalance.delay.ms`
    pub initial_rebalance_delay: Duration,
    /// `group.max.size`
    pub classic_max_size: usize,
    /// `group.consumer.session.timeout.ms`
    pub consumer_session_timeout: Duration,
    /// `group.consumer.heartbeat.interval.ms`
    pub consumer_heartbeat_interval: Duration,
    /// The session time-out and the heartbeat interval of each group that has configs of its own.
    pub own_times: BTreeMap<String, (Duration, Duration)>,
    /// `group.consumer.max.size`
    pub consumer_max_size: usize,
    /// `group.consumer.assignors`; the first serves groups whose members name none.
    pub assignors: Vec<Assignor>,
    /// `group.consumer.migration.policy`
    pub migration_policy: MigrationPolicy,
    /// `offset.metadata.max.bytes`
    pub max_metadata_size: usize,
    /// `offsets.retention.minutes`
    pub offsets_retention: Duration,
    /// `offsets.retention.check.interval.ms`; not zero.
    pub retention_check_interval: Duration,
}

impl GroupConfig {
    pub(super) fn session_timeout_of(&self, group_id: &str) -> Duration {
        self.own_times.get(group_id).map_or(self.consumer_session_timeout, |own| own.0)
    }

    pub(super) fn heartbeat_interval_of(&self, group_id: &str) -> Duration {
        self.own_times.get(group_id).map_or(self.consumer_heartbeat_interval, |own| own.1)
    }
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self {
            classic_session_timeouts: Duration::from_secs(6)..=Duration::from_mins(30),
            initial_rebalance_delay: Duration::from_secs(3),
            classic_max_size: i32::MAX as usize,
            consumer_session_timeout: Duration::from_secs(45),
            consumer_heartbeat_interval: Duration::from_secs(5),
            own_times: BTreeMap::new(),
            consumer_max_size: i32::MAX as usize,
            assignors: vec![Assignor::Uniform, Assignor::Range],
            migration_policy: MigrationPolicy { upgrade: true, downgrade: true },
            max_metadata_size: 4096,
            offsets_retention: Duration::from_hours(7 * 24),
            retention_check_interval: Duration::from_mins(10),
        }
    }
}

/// How the broker shares out partitions under the consumer protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Assignor {
    /// Evens out the members' loads, moving as few partitions as it can.
    Uniform,
    /// Gives each member a run of each topic, so that co-partitioned topics stay together.
    Range,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Takes the short name, or the name of Kafka's class.
    pub fn parse(name: &str) -> Option<Self> {
        match name.trim_start_matches("org.apache.kafka.coordinator.group.assignor.") {
            "uniform" | "UniformAssignor" => Some(Self::Uniform),
            "range" | "RangeAssignor" => Some(Self::Range),
            _ => None,
        }
    }
}

/// Which way a group may change protocol while it has members. An empty one always may.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MigrationPolicy {
    pub upgrade: bool,
    pub downgrade: bool,
}

impl MigrationPolicy {
    pub fn parse(name: &str) -> Option<Self> {
        let (upgrade, downgrade) = match name.to_ascii_lowercase().as_str() {
            "bidirectional" => (true, true),
            "upgrade" => (true, false),
            "downgrade" => (false, true),
            "disabled" => (false, false),
            _ => return None,
        };
        Some(Self { upgrade, downgrade })
    }
}

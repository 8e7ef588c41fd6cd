use std::time::Duration;

use ferry_wire::batch::DECOMPRESSION_CEILING;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The topic settings that the log obeys. The default has Kafka's default values.
#[derive(Debug, Clone, PartialEq)]
pub struct LogConfig {
    /// `segment.bytes`
    pub segment_bytes: u64,
    /// `segment.ms`
    pub segment_time: Duration,
    /// `segment.jitter.ms`
    pub segment_jitter: Duration,
    /// `segment.index.bytes`
    pub segment_index_bytes: u64,
    /// `index.interval.bytes`
    pub index_interval_bytes: u64,
    /// `flush.messages`
    pub flush_messages: u64,
    /// `flush.ms`
    pub flush_interval: Duration,
    /// Whether `cleanup.policy` includes `delete`.
    pub delete: bool,
    /// `retention.ms`, or `None` for no limit.
    pub retention_time: Option<Duration>,
    /// `retention.bytes`, or `None` for no limit.
    pub retention_bytes: Option<u64>,
    /// Whether `cleanup.policy` includes `compact`.
    pub compact: bool,
    /// `delete.retention.ms`
    pub delete_retention: Duration,
    /// `min.compaction.lag.ms`
    pub min_compaction_lag: Duration,
    /// `max.compaction.lag.ms`
    pub max_compaction_lag: Duration,
    /// `min.cleanable.dirty.ratio`
    pub min_cleanable_dirty_ratio: f64,
    /// It bounds one batch's records in compaction and in look-ups by timestamp.
    pub decompression_ceiling: usize,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self {
            segment_bytes: 1 << 30,
            segment_time: 7 * DAY,
            segment_jitter: Duration::ZERO,
            segment_index_bytes: 10 << 20,
            index_interval_bytes: 4096,
            flush_messages: u64::MAX,
            flush_interval: Duration::MAX,
            delete: true,
            retention_time: Some(7 * DAY),
            retention_bytes: None,
            compact: false,
            delete_retention: DAY,
            min_compaction_lag: Duration::ZERO,
            max_compaction_lag: Duration::MAX,
            min_cleanable_dirty_ratio: 0.5,
            decompression_ceiling: DECOMPRESSION_CEILING,
        }
    }
}

//! A topic's configs, in the form that its logs and its writers need.

use std::time::Duration;

use ferry_log::LogConfig;
use ferry_metadata::config::{Layers, list_items};
use ferry_wire::batch::{Compression, DECOMPRESSION_CEILING, ProduceRules, TimestampType};

pub(super) fn log_config(topic: &Layers<'_>) -> LogConfig {
    LogConfig {
        segment_bytes: topic.get("segment.bytes"),
        segment_time: topic.millis("segment.ms"),
        segment_jitter: topic.millis("segment.jitter.ms"),
        segment_index_bytes: topic.get("segment.index.bytes"),
        index_interval_bytes: topic.get("index.interval.bytes"),
        flush_messages: topic.get("flush.messages"),
        flush_interval: topic.millis("flush.ms"),
        delete: has_policy(topic, "delete"),
        retention_time: topic.limit("retention.ms").map(Duration::from_millis),
        retention_bytes: topic.limit("retention.bytes"),
        compact: has_policy(topic, "compact"),
        delete_retention: topic.millis("delete.retention.ms"),
        min_compaction_lag: topic.millis("min.compaction.lag.ms"),
        max_compaction_lag: topic.millis("max.compaction.lag.ms"),
        min_cleanable_dirty_ratio: topic.get("min.cleanable.dirty.ratio"),
        // Lowering the topic's limit must not shut out the batches that are already stored.
        decompression_ceiling: DECOMPRESSION_CEILING
            .max(topic.get("max.decompressed.message.bytes")),
    }
}

pub(super) fn produce_rules(topic: &Layers<'_>) -> ProduceRules {
    let (compression, level_key) = match topic.get::<String>("compression.type").as_str() {
        "uncompressed" => (Some(Compression::None), None),
        "gzip" => (Some(Compression::Gzip), Some("compression.gzip.level")),
        "snappy" => (Some(Compression::Snappy), None),
        "lz4" => (Some(Compression::Lz4), None),
        "zstd" => (Some(Compression::Zstd), Some("compression.zstd.level")),
        _ => (None, None),
    };
    ProduceRules {
        max_batch_bytes: topic.get("max.message.bytes"),
        compacted: has_policy(topic, "compact"),
        compression,
        compression_level: level_key.map(|key| topic.get(key)),
        timestamp_type: match topic.get::<String>("message.timestamp.type").as_str() {
            "LogAppendTime" => TimestampType::LogAppendTime,
            _ => TimestampType::CreateTime,
        },
        timestamp_before_max: topic.millis("message.timestamp.before.max.ms"),
        timestamp_after_max: topic.millis("message.timestamp.after.max.ms"),
        zstd_allowed: true,
        decompression_ceiling: topic.get("max.decompressed.message.bytes"),
    }
}

fn has_policy(topic: &Layers<'_>, policy: &str) -> bool {
    list_items(&topic.get::<String>("cleanup.policy")).any(|listed| listed == policy)
}

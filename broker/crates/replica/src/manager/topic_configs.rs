//! A topic's configs, in the form that its logs and its writers need.

use std::time::Duration;

use ferry_log::LogConfig;
use ferry_metadata::config::{Layers, list_items, topic_keys};
use ferry_wire::batch::{Compression, DECOMPRESSION_CEILING, ProduceRules, TimestampType};

pub(crate) fn log_config(topic: &Layers<'_>) -> LogConfig {
    LogConfig {
        segment_bytes: topic.get(topic_keys::SEGMENT_BYTES),
        segment_time: topic.get(topic_keys::SEGMENT_MS),
        segment_jitter: topic.get(topic_keys::SEGMENT_JITTER_MS),
        segment_index_bytes: topic.get(topic_keys::SEGMENT_INDEX_BYTES),
        index_interval_bytes: topic.get(topic_keys::INDEX_INTERVAL_BYTES),
        flush_messages: topic.get(topic_keys::FLUSH_MESSAGES),
        flush_interval: topic.get(topic_keys::FLUSH_MS),
        delete: has_policy(topic, "delete"),
        retention_time: topic.get(topic_keys::RETENTION_MS).map(Duration::from_millis),
        retention_bytes: topic.get(topic_keys::RETENTION_BYTES),
        compact: has_policy(topic, "compact"),
        delete_retention: topic.get(topic_keys::DELETE_RETENTION_MS),
        min_compaction_lag: topic.get(topic_keys::MIN_COMPACTION_LAG_MS),
        max_compaction_lag: topic.get(topic_keys::MAX_COMPACTION_LAG_MS),
        min_cleanable_dirty_ratio: topic.get(topic_keys::MIN_CLEANABLE_DIRTY_RATIO),
        // Lowering the topic's limit must not shut out the batches that are already stored.
        decompression_ceiling: DECOMPRESSION_CEILING
            .max(topic.get(topic_keys::MAX_DECOMPRESSED_MESSAGE_BYTES)),
    }
}

pub(crate) fn produce_rules(topic: &Layers<'_>) -> ProduceRules {
    let (compression, level_key) = match topic.get(topic_keys::COMPRESSION_TYPE).as_str() {
        "uncompressed" => (Some(Compression::None), None),
        "gzip" => (Some(Compression::Gzip), Some(topic_keys::COMPRESSION_GZIP_LEVEL)),
        "snappy" => (Some(Compression::Snappy), None),
        "lz4" => (Some(Compression::Lz4), None),
        "zstd" => (Some(Compression::Zstd), Some(topic_keys::COMPRESSION_ZSTD_LEVEL)),
        _ => (None, None),
    };
    ProduceRules {
        max_batch_bytes: topic.get(topic_keys::MAX_MESSAGE_BYTES),
        compacted: has_policy(topic, "compact"),
        compression,
        compression_level: level_key.map(|key| topic.get(key)),
        timestamp_type: match topic.get(topic_keys::MESSAGE_TIMESTAMP_TYPE).as_str() {
            "LogAppendTime" => TimestampType::LogAppendTime,
            _ => TimestampType::CreateTime,
        },
        timestamp_before_max: topic.get(topic_keys::MESSAGE_TIMESTAMP_BEFORE_MAX_MS),
        timestamp_after_max: topic.get(topic_keys::MESSAGE_TIMESTAMP_AFTER_MAX_MS),
        zstd_allowed: true,
        decompression_ceiling: topic.get(topic_keys::MAX_DECOMPRESSED_MESSAGE_BYTES),
    }
}

fn has_policy(topic: &Layers<'_>, policy: &str) -> bool {
    list_items(&topic.get(topic_keys::CLEANUP_POLICY)).any(|listed| listed == policy)
}

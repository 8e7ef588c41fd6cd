//! Every topic config of Apache Kafka 4.x, and mirroring's two.

use std::time::Duration;

use super::definition::Kind::{
    Bool, GzipLevel, Int, ListOf, Long, OneOf, Ratio, Replicas, Unsupported,
};
use super::definition::{Definition, LONG_MAX, dynamic, int};
use super::key::keys;

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];

keys! {
    Topic;
    CLEANUP_POLICY: String = dynamic("cleanup.policy", ListOf(&["compact", "delete"]), "delete").from(&[("log.cleanup.policy", 1)]);
    COMPRESSION_GZIP_LEVEL: i32 = dynamic("compression.gzip.level", GzipLevel, "-1").from(&[("compression.gzip.level", 1)]);
    COMPRESSION_LZ4_LEVEL: i32 = dynamic("compression.lz4.level", Int(1, 17), "9").from(&[("compression.lz4.level", 1)]);
    COMPRESSION_TYPE: String = dynamic("compression.type", OneOf(CODECS), "producer").from(&[("compression.type", 1)]);
    COMPRESSION_ZSTD_LEVEL: i32 = dynamic("compression.zstd.level", Int(-131_072, 22), "3").from(&[("compression.zstd.level", 1)]);
    DELETE_RETENTION_MS: Duration = dynamic("delete.retention.ms", Long(0), "86400000").from(&[("log.cleaner.delete.retention.ms", 1)]);
    ERRORS_DEADLETTERQUEUE_GROUP_ENABLE: bool = dynamic("errors.deadletterqueue.group.enable", Unsupported("share groups"), "false");
    FILE_DELETE_DELAY_MS: Duration = dynamic("file.delete.delay.ms", Long(0), "60000").from(&[("log.segment.delete.delay.ms", 1)]);
    FLUSH_MESSAGES: u64 = dynamic("flush.messages", Long(1), LONG_MAX).from(&[("log.flush.interval.messages", 1)]);
    FLUSH_MS: Duration = dynamic("flush.ms", Long(0), LONG_MAX).from(&[("log.flush.interval.ms", 1)]);
    FOLLOWER_REPLICATION_THROTTLED_REPLICAS: String = dynamic("follower.replication.throttled.replicas", Replicas, "");
    INDEX_INTERVAL_BYTES: u64 = dynamic("index.interval.bytes", int(0), "4096").from(&[("log.index.interval.bytes", 1)]);
    LEADER_REPLICATION_THROTTLED_REPLICAS: String = dynamic("leader.replication.throttled.replicas", Replicas, "");
    LOCAL_RETENTION_BYTES: i64 = dynamic("local.retention.bytes", Long(-2), "-2");
    LOCAL_RETENTION_MS: i64 = dynamic("local.retention.ms", Long(-2), "-2");
    MAX_COMPACTION_LAG_MS: Duration = dynamic("max.compaction.lag.ms", Long(1), LONG_MAX).from(&[("log.cleaner.max.compaction.lag.ms", 1)]);
    // Kafka's default is 2 GiB, which lets one small request exhaust the memory.
    MAX_DECOMPRESSED_MESSAGE_BYTES: usize = dynamic("max.decompressed.message.bytes", Int(1, 2_147_483_639), "268435456").from(&[("max.decompressed.message.bytes", 1)]);
    MAX_MESSAGE_BYTES: usize = dynamic("max.message.bytes", int(0), "1048588").from(&[("message.max.bytes", 1)]);
    MESSAGE_TIMESTAMP_AFTER_MAX_MS: Duration = dynamic("message.timestamp.after.max.ms", Long(0), "3600000").from(&[("log.message.timestamp.after.max.ms", 1)]);
    MESSAGE_TIMESTAMP_BEFORE_MAX_MS: Duration = dynamic("message.timestamp.before.max.ms", Long(0), LONG_MAX).from(&[("log.message.timestamp.before.max.ms", 1)]);
    MESSAGE_TIMESTAMP_TYPE: String = dynamic("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime").from(&[("log.message.timestamp.type", 1)]);
    MIN_CLEANABLE_DIRTY_RATIO: f64 = dynamic("min.cleanable.dirty.ratio", Ratio, "0.5").from(&[("log.cleaner.min.cleanable.ratio", 1)]);
    MIN_COMPACTION_LAG_MS: Duration = dynamic("min.compaction.lag.ms", Long(0), "0").from(&[("log.cleaner.min.compaction.lag.ms", 1)]);
    MIN_INSYNC_REPLICAS: usize = dynamic("min.insync.replicas", int(1), "1").from(&[("min.insync.replicas", 1)]);
    MIRROR_REPLICATION_THROTTLED_REPLICAS: String = dynamic("mirror.replication.throttled.replicas", Replicas, "*");
    MIRROR_UNCLEAN_LEADER_ELECTION_ENABLE: bool = dynamic("mirror.unclean.leader.election.enable", Bool, "false");
    PREALLOCATE: bool = dynamic("preallocate", Unsupported("preallocated segments"), "false");
    REMOTE_COPY_LAG_BYTES: i64 = dynamic("remote.copy.lag.bytes", Long(-1), "-1");
    REMOTE_COPY_LAG_MS: i64 = dynamic("remote.copy.lag.ms", Long(-1), "0");
    REMOTE_LOG_COPY_DISABLE: bool = dynamic("remote.log.copy.disable", Bool, "false");
    REMOTE_LOG_DELETE_ON_DISABLE: bool = dynamic("remote.log.delete.on.disable", Bool, "false");
    REMOTE_STORAGE_ENABLE: bool = dynamic("remote.storage.enable", Unsupported("tiered storage"), "false");
    RETENTION_BYTES: Option<u64> = dynamic("retention.bytes", Long(i64::MIN), "-1").from(&[("log.retention.bytes", 1)]);
    RETENTION_MS: Option<u64> = dynamic("retention.ms", Long(-1), "604800000").from(&[("log.retention.ms", 1), ("log.retention.minutes", MINUTE), ("log.retention.hours", HOUR)]);
    SEGMENT_BYTES: u64 = dynamic("segment.bytes", int(1 << 20), "1073741824").from(&[("log.segment.bytes", 1)]);
    SEGMENT_INDEX_BYTES: u64 = dynamic("segment.index.bytes", int(4), "10485760").from(&[("log.index.size.max.bytes", 1)]);
    SEGMENT_JITTER_MS: Duration = dynamic("segment.jitter.ms", Long(0), "0").from(&[("log.roll.jitter.ms", 1), ("log.roll.jitter.hours", HOUR)]);
    SEGMENT_MS: Duration = dynamic("segment.ms", Long(1), "604800000").from(&[("log.roll.ms", 1), ("log.roll.hours", HOUR)]);
    UNCLEAN_LEADER_ELECTION_ENABLE: bool = dynamic("unclean.leader.election.enable", Bool, "false").from(&[("unclean.leader.election.enable", 1)]);
}

pub const TOPIC_CONFIGS: &[Definition] = DEFINITIONS;

pub fn topic_definition(name: &str) -> Option<&'static Definition> {
    TOPIC_CONFIGS.iter().find(|definition| definition.name == name)
}

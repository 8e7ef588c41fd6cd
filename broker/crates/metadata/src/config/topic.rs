//! Every topic config of Apache Kafka 4.x, and mirroring's two.

use super::definition::Kind::{
    Bool, GzipLevel, Int, ListOf, Long, OneOf, Ratio, Replicas, Unsupported,
};
use super::definition::{Definition, LONG_MAX, dynamic, int};

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const CODECS: &[&str] = &["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"];

#[rustfmt::skip]
pub const TOPIC_CONFIGS: &[Definition] = &[
    dynamic("cleanup.policy", ListOf(&["compact", "delete"]), "delete").from(&[("log.cleanup.policy", 1)]),
    dynamic("compression.gzip.level", GzipLevel, "-1").from(&[("compression.gzip.level", 1)]),
    dynamic("compression.lz4.level", Int(1, 17), "9").from(&[("compression.lz4.level", 1)]),
    dynamic("compression.type", OneOf(CODECS), "producer").from(&[("compression.type", 1)]),
    dynamic("compression.zstd.level", Int(-131_072, 22), "3").from(&[("compression.zstd.level", 1)]),
    dynamic("delete.retention.ms", Long(0), "86400000").from(&[("log.cleaner.delete.retention.ms", 1)]),
    dynamic("errors.deadletterqueue.group.enable", Unsupported("share groups"), "false"),
    dynamic("file.delete.delay.ms", Long(0), "60000").from(&[("log.segment.delete.delay.ms", 1)]),
    dynamic("flush.messages", Long(1), LONG_MAX).from(&[("log.flush.interval.messages", 1)]),
    dynamic("flush.ms", Long(0), LONG_MAX).from(&[("log.flush.interval.ms", 1)]),
    dynamic("follower.replication.throttled.replicas", Replicas, ""),
    dynamic("index.interval.bytes", int(0), "4096").from(&[("log.index.interval.bytes", 1)]),
    dynamic("leader.replication.throttled.replicas", Replicas, ""),
    dynamic("local.retention.bytes", Long(-2), "-2"),
    dynamic("local.retention.ms", Long(-2), "-2"),
    dynamic("max.compaction.lag.ms", Long(1), LONG_MAX).from(&[("log.cleaner.max.compaction.lag.ms", 1)]),
    // Kafka's default is 2 GiB, which lets one small request exhaust the memory.
    dynamic("max.decompressed.message.bytes", Int(1, 2_147_483_639), "268435456").from(&[("max.decompressed.message.bytes", 1)]),
    dynamic("max.message.bytes", int(0), "1048588").from(&[("message.max.bytes", 1)]),
    dynamic("message.timestamp.after.max.ms", Long(0), "3600000").from(&[("log.message.timestamp.after.max.ms", 1)]),
    dynamic("message.timestamp.before.max.ms", Long(0), LONG_MAX).from(&[("log.message.timestamp.before.max.ms", 1)]),
    dynamic("message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime").from(&[("log.message.timestamp.type", 1)]),
    dynamic("min.cleanable.dirty.ratio", Ratio, "0.5").from(&[("log.cleaner.min.cleanable.ratio", 1)]),
    dynamic("min.compaction.lag.ms", Long(0), "0").from(&[("log.cleaner.min.compaction.lag.ms", 1)]),
    dynamic("min.insync.replicas", int(1), "1").from(&[("min.insync.replicas", 1)]),
    dynamic("mirror.replication.throttled.replicas", Replicas, "*"),
    dynamic("mirror.unclean.leader.election.enable", Bool, "false"),
    dynamic("preallocate", Unsupported("preallocated segments"), "false"),
    dynamic("remote.copy.lag.bytes", Long(-1), "-1"),
    dynamic("remote.copy.lag.ms", Long(-1), "0"),
    dynamic("remote.log.copy.disable", Bool, "false"),
    dynamic("remote.log.delete.on.disable", Bool, "false"),
    dynamic("remote.storage.enable", Unsupported("tiered storage"), "false"),
    dynamic("retention.bytes", Long(i64::MIN), "-1").from(&[("log.retention.bytes", 1)]),
    dynamic("retention.ms", Long(-1), "604800000").from(&[("log.retention.ms", 1), ("log.retention.minutes", MINUTE), ("log.retention.hours", HOUR)]),
    dynamic("segment.bytes", int(1 << 20), "1073741824").from(&[("log.segment.bytes", 1)]),
    dynamic("segment.index.bytes", int(4), "10485760").from(&[("log.index.size.max.bytes", 1)]),
    dynamic("segment.jitter.ms", Long(0), "0").from(&[("log.roll.jitter.ms", 1), ("log.roll.jitter.hours", HOUR)]),
    dynamic("segment.ms", Long(1), "604800000").from(&[("log.roll.ms", 1), ("log.roll.hours", HOUR)]),
    dynamic("unclean.leader.election.enable", Bool, "false").from(&[("unclean.leader.election.enable", 1)]),
];

pub fn topic_definition(name: &str) -> Option<&'static Definition> {
    TOPIC_CONFIGS.iter().find(|definition| definition.name == name)
}

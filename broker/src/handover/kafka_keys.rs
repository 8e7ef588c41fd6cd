//! The broker configs of Apache Kafka 4.1 to 4.4, where they are not in Ferry's own table or are
//! stricter. A `*` in a name stands for any text. A test holds them against Kafka's own classes.

use ferry_metadata::config::Kind::{self, Bool, Int, ListOf, Long, OneOf, Ratio, Text};
use ferry_metadata::config::{Definition, broker_definition};
use ferry_security::{IDLE_KEYS, Mechanism, is_java_pattern};

use crate::config::is_listener_key;

/// Kafka has no such keys. It takes the throttles only as dynamic configs.
const FERRYS_OWN: [&str; 11] = [
    "*er.replication.throttled.rate",
    "cluster.id",
    "connection.login.timeout.ms",
    "log.scrubber.*",
    "logging.format",
    "metrics.listener",
    "mirror.*",
    "sasl.kerberos.kdc",
    "sasl.kerberos.krb5.conf",
    "sasl.kerberos.realm",
    "unclean.recovery.timeout.ms",
];

/// Their values are Java classes.
pub(super) const CLASSES: [&str; 8] = [
    "group.share.assignors",
    "group.share.dlq.manager.class.name",
    "group.share.persister.class.name",
    "group.streams.assignors",
    "group.streams.topology.description.plugin.class",
    "kafka.metrics.reporters",
    "metric.reporters",
    "replica.selector.class",
];

/// These classes come with Kafka.
pub(super) const OWN_CLASSES: [&str; 5] = [
    "kafka.metrics.KafkaCSVMetricsReporter",
    "org.apache.kafka.common.metrics.JmxReporter",
    "org.apache.kafka.common.replica.RackAwareReplicaSelector",
    "simple",
    "sticky",
];

const fn int(min: i32) -> Kind {
    Int(min, i32::MAX)
}

/// What every one of these releases takes.
const KINDS: &[(Kind, &[&str])] = &[
    (
        Bool,
        &[
            "controller.quorum.auto.join.enable",
            "errors.deadletterqueue.auto.create.topics.enable",
            "follower.fetch.last.tiered.offset.enable",
            "group.*.assignor.offload.enable",
            "group.share.enable",
            "log.preallocate",
            "remote.log.storage.system.enable",
            "sasl.oauthbearer.allow.unverified.*",
            "sasl.oauthbearer.assertion.claim.jti.include",
            "ssl.allow.*.changes",
            "transaction.two.phase.commit.enable",
            "unstable.*.versions.enable",
        ],
    ),
    (
        int(i32::MIN),
        &[
            "*.purgatory.purge.interval.requests",
            "controller.socket.timeout.ms",
            "internal.metadata.*bytes",
            "num.replica.alter.log.dirs.threads",
            "replica.socket.*",
            "sasl.login.*.timeout.ms",
            "sasl.oauthbearer.clock.skew.seconds",
            "socket.*.buffer.bytes",
        ],
    ),
    (
        int(0),
        &[
            "*.coordinator.append.linger.ms",
            "add.partitions.to.txn.retry.backoff.max.ms",
            "controller.quorum.append.linger.ms",
            "group.*.assignment.interval.ms",
            "group.streams.*.replicas",
            "group.streams.initial.rebalance.delay.ms",
            "log.cleaner.io.buffer.size",
            "log.flush.start.offset.checkpoint.interval.ms",
            "max.connection.creation.rate",
            "metadata.max.idle.interval.ms",
            "remote.log.metadata.custom.metadata.max.bytes",
        ],
    ),
    (
        int(1),
        &[
            "*.load.buffer.size",
            "*.quota.window.num",
            "*.quota.window.size.seconds",
            "*.thread.pool.size",
            "*.threads",
            "add.partitions.to.txn.retry.backoff.ms",
            "controller.quorum.fetch*.max.bytes",
            "group.*.heartbeat.interval.ms",
            "group.*.session.timeout.ms",
            "group.share.initialize.retry.interval.ms",
            "group.share.max.share.sessions",
            "group.streams.*task.offset.interval.ms",
            "group.streams.max.size",
            "kafka.metrics.polling.interval.secs",
            "metrics.num.samples",
            "num.recovery.threads.per.data.dir",
            "queued.max.requests",
            "remote.fetch.max.wait.ms",
            "remote.log.reader.max.pending.tasks",
            "share.coordinator.*.interval.ms",
            "share.coordinator.state.topic.num.partitions",
            "share.coordinator.state.topic.segment.bytes",
            "share.coordinator.write.timeout.ms",
            "socket.listen.backlog.size",
            "telemetry.max.bytes",
            "transaction.*.cleanup.interval.ms",
        ],
    ),
    (int(10_000), &["group.consumer.regex.refresh.interval.ms"]),
    (int(1 << 19), &["*.coordinator.cached.buffer.max.bytes"]),
    (int(8 << 20), &["metadata.log.segment.bytes"]),
    (Int(0, 4), &["*.topic.compression.codec"]),
    (Int(0, 500), &["share.coordinator.snapshot.update.records.per.snapshot"]),
    (Int(0, 3600), &["sasl.oauthbearer.assertion.claim.nbf.seconds"]),
    (Int(0, 86_400), &["sasl.oauthbearer.assertion.claim.exp.seconds"]),
    (Int(1, 1000), &["group.share.max.size"]),
    (
        Int(1, 32_767),
        &[
            "share.coordinator.state.topic.min.isr",
            "share.coordinator.state.topic.replication.factor",
        ],
    ),
    (Int(2, 5), &["group.share.min.delivery.count.limit"]),
    (Int(2, 10), &["group.share.delivery.count.limit"]),
    (Int(5, 25), &["group.share.max.delivery.count.limit"]),
    (Int(100, 2000), &["group.share.min.partition.max.record.locks"]),
    (Int(100, 10_000), &["group.share.partition.max.record.locks"]),
    (Int(2000, 10_000), &["group.share.max.partition.max.record.locks"]),
    (Int(1000, 30_000), &["group.share.min.record.lock.duration.ms"]),
    (Int(1000, 3_600_000), &["group.share.record.lock.duration.ms"]),
    (Int(30_000, 3_600_000), &["group.share.max.record.lock.duration.ms"]),
    (Int(-32_768, 32_767), &["sasl.login.refresh.*.seconds"]),
    (
        Long(i64::MIN),
        &[
            "connections.max.reauth.ms",
            "internal.metadata.delete.delay.millis",
            "metadata.log.segment.ms",
            "metadata.max.retention.*",
            "sasl.*.retry.backoff.max.ms",
            "sasl.*.retry.backoff.ms",
            "sasl.kerberos.min.time.before.relogin",
            "sasl.oauthbearer.jwks.endpoint.refresh.ms",
            "socket.connection.setup.timeout.*",
        ],
    ),
    (Long(-2), &["log.local.retention.*"]),
    (Long(-1), &["log.remote.copy.lag.*", "remote.log.index.file.cache.ttl.ms"]),
    (
        Long(0),
        &[
            "controller.performance.always.log.threshold.ms",
            "group.streams.acceptable.recovery.lag",
            "server.max.startup.time.ms",
        ],
    ),
    (
        Long(1),
        &[
            "delegation.token.*.ms",
            "metrics.sample.window.ms",
            "remote.list.offsets.request.timeout.ms",
            "remote.log.index.file.cache.total.size.bytes",
            "remote.log.manager.*.max.bytes.per.second",
            "remote.log.manager.task.*.ms",
            "unclean.leader.election.interval.ms",
        ],
    ),
    (Long(100), &["controller.performance.sample.period.ms"]),
    (
        Ratio,
        &[
            "log.cleaner.io.buffer.load.factor",
            "remote.log.manager.task.retry.jitter",
            "sasl.*.jitter",
            "sasl.*.window.factor",
        ],
    ),
    (OneOf(&["INFO", "DEBUG", "TRACE"]), &["metrics.recording.level"]),
    (OneOf(&["RS256", "ES256"]), &["sasl.oauthbearer.assertion.algorithm"]),
    (OneOf(&["TLS", "TLSv1.2", "TLSv1.3"]), &["ssl.protocol"]),
    (OneOf(&["required", "requested", "none"]), &["ssl.client.auth"]),
    (
        OneOf(&["DRBG", "NativePRNG", "NativePRNGBlocking", "NativePRNGNonBlocking", "SHA1PRNG"]),
        &["ssl.secure.random.implementation"],
    ),
    (
        ListOf(&["classic", "consumer", "share", "streams"]),
        &["group.coordinator.rebalance.protocols"],
    ),
    (
        Text,
        &[
            "cordoned.log.dirs",
            "delegation.token.secret.key",
            "early.start.listeners",
            "errors.deadletterqueue.topic.name.prefix",
            "group.streams.rack.aware.assignment.tags",
            "log.cleaner.io.max.bytes.per.second",
            "metrics.jmx.exclude",
            "metrics.jmx.include",
            "remote.log.*.class.name",
            "remote.log.*.class.path",
            "remote.log.*.impl.prefix",
            "remote.log.metadata.manager.listener.name",
        ],
    ),
];

/// Kafka wants the key in the middle to lie between the two others, of which one may be absent.
#[rustfmt::skip]
pub(super) const BOUNDED: [(&str, &str, &str); 19] = [
    ("group.consumer.min.heartbeat.interval.ms", "group.consumer.heartbeat.interval.ms", "group.consumer.max.heartbeat.interval.ms"),
    ("group.consumer.min.session.timeout.ms", "group.consumer.session.timeout.ms", "group.consumer.max.session.timeout.ms"),
    ("group.consumer.min.assignment.interval.ms", "group.consumer.assignment.interval.ms", "group.consumer.max.assignment.interval.ms"),
    ("group.share.min.heartbeat.interval.ms", "group.share.heartbeat.interval.ms", "group.share.max.heartbeat.interval.ms"),
    ("group.share.min.session.timeout.ms", "group.share.session.timeout.ms", "group.share.max.session.timeout.ms"),
    ("group.share.min.assignment.interval.ms", "group.share.assignment.interval.ms", "group.share.max.assignment.interval.ms"),
    ("group.streams.min.heartbeat.interval.ms", "group.streams.heartbeat.interval.ms", "group.streams.max.heartbeat.interval.ms"),
    ("group.streams.min.session.timeout.ms", "group.streams.session.timeout.ms", "group.streams.max.session.timeout.ms"),
    ("group.streams.min.assignment.interval.ms", "group.streams.assignment.interval.ms", "group.streams.max.assignment.interval.ms"),
    ("group.share.min.record.lock.duration.ms", "group.share.record.lock.duration.ms", "group.share.max.record.lock.duration.ms"),
    ("group.share.min.delivery.count.limit", "group.share.delivery.count.limit", "group.share.max.delivery.count.limit"),
    ("group.share.min.partition.max.record.locks", "group.share.partition.max.record.locks", "group.share.max.partition.max.record.locks"),
    ("", "group.share.max.size", "group.share.max.share.sessions"),
    ("", "group.streams.num.standby.replicas", "group.streams.max.standby.replicas"),
    ("", "group.streams.num.warmup.replicas", "group.streams.max.warmup.replicas"),
    ("group.streams.min.task.offset.interval.ms", "group.streams.task.offset.interval.ms", ""),
    ("", "replica.fetch.wait.max.ms", "replica.socket.timeout.ms"),
    ("", "replica.fetch.wait.max.ms", "replica.lag.time.max.ms"),
    ("", "log.cleaner.min.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms"),
];

/// The defaults of the keys that Kafka holds against others. The first that fits counts.
const DEFAULTS: &[(&str, &str)] = &[
    ("group.*.min.heartbeat.interval.ms", "5000"),
    ("group.*.max.heartbeat.interval.ms", "15000"),
    ("group.*.heartbeat.interval.ms", "5000"),
    ("group.*.max.session.timeout.ms", "60000"),
    ("group.*.session.timeout.ms", "45000"),
    ("group.*.min.assignment.interval.ms", "0"),
    ("group.*.max.assignment.interval.ms", "15000"),
    ("group.*.assignment.interval.ms", "1000"),
    ("group.share.min.record.lock.duration.ms", "15000"),
    ("group.share.record.lock.duration.ms", "30000"),
    ("group.share.max.record.lock.duration.ms", "60000"),
    ("group.share.min.delivery.count.limit", "2"),
    ("group.share.delivery.count.limit", "5"),
    ("group.share.max.delivery.count.limit", "10"),
    ("group.share.min.partition.max.record.locks", "100"),
    ("group.share.partition.max.record.locks", "2000"),
    ("group.share.max.partition.max.record.locks", "4000"),
    ("group.share.max.size", "200"),
    ("group.share.max.share.sessions", "2000"),
    ("group.streams.max.standby.replicas", "2"),
    ("group.streams.num.warmup.replicas", "2"),
    ("group.streams.max.warmup.replicas", "20"),
    ("group.streams.min.task.offset.interval.ms", "15000"),
    ("group.streams.task.offset.interval.ms", "60000"),
    ("log.cleaner.threads", "1"),
    ("log.retention.hours", "168"),
    ("replica.socket.timeout.ms", "30000"),
];

fn fits(pattern: &str, key: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == key,
    }
}

fn kind(key: &str) -> Option<Kind> {
    // Where Ferry has the key, its own limits are Kafka's or narrower, unless a row names it in full.
    let is_ferrys = broker_definition(key).is_some();
    let takes = |name: &&str| *name == key || !is_ferrys && fits(name, key);
    KINDS.iter().find(|(_, names)| names.iter().any(takes)).map(|(kind, _)| *kind)
}

/// The key without the listener and the mechanism that it is for.
pub(super) fn without_prefix(key: &str) -> &str {
    let Some((_, rest)) = key.strip_prefix("listener.name.").and_then(|it| it.split_once('.'))
    else {
        return key;
    };
    let of_mechanism =
        rest.split_once('.').filter(|it| Mechanism::from_name(&it.0.to_uppercase()).is_some());
    of_mechanism.map_or(rest, |(_, key)| key)
}

/// Returns whether Kafka acts on the key in a config file.
pub(super) fn is_read(key: &str) -> bool {
    let key = without_prefix(key);
    if FERRYS_OWN.iter().any(|pattern| fits(pattern, key)) {
        return false;
    }
    broker_definition(key).is_some()
        || kind(key).is_some()
        || is_listener_key(key)
        || IDLE_KEYS.contains(&key)
        || CLASSES.contains(&key)
        || ["broker.id", "log.dir"].contains(&key)
        || key.starts_with("config.providers")
        || key.ends_with(".policy.class.name")
        || key == "client.quota.callback.class"
}

pub(super) fn default(key: &str) -> Option<&'static str> {
    DEFAULTS.iter().find(|(pattern, _)| fits(pattern, key)).map(|(_, value)| *value)
}

/// Returns what Kafka wants in place of this value, if it refuses it.
pub(super) fn refusal(key: &str, value: &str) -> Option<String> {
    match key {
        "log.cleaner.io.max.bytes.per.second" => {
            (!value.parse().is_ok_and(|rate: f64| rate > 0.0)).then(|| "a number above 0".into())
        }
        "remote.log.manager.task.retry.jitter" if value.parse().is_ok_and(|it: f64| it > 0.5) => {
            Some("at most 0.5".into())
        }
        "metrics.jmx.include" | "metrics.jmx.exclude" => {
            (!is_java_pattern(value)).then(|| "a plain regular expression".into())
        }
        "socket.send.buffer.bytes"
        | "socket.receive.buffer.bytes"
        | "replica.socket.receive.buffer.bytes"
            if value.parse().is_ok_and(|size: i32| size < 1 && size != -1) =>
        {
            Some("above 0, or -1".into())
        }
        _ => Definition::wanted(kind(key)?, value),
    }
}

/// The value closest to this one that Kafka takes.
pub(super) fn nearest(key: &str, value: &str) -> Option<String> {
    match kind(key)? {
        Int(min, max) => Some(value.parse::<i64>().ok()?.clamp(min.into(), max.into()).to_string()),
        OneOf(words) => {
            words.iter().find(|it| it.eq_ignore_ascii_case(value)).map(|it| it.to_string())
        }
        _ => None,
    }
}

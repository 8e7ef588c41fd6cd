//! The broker configs that have an effect in Ferry. Names, meanings and defaults are Apache Kafka's.

use std::sync::LazyLock;

use super::definition::Kind::{self, Bool, Int, Long, OneOf, Text};
use super::definition::{Definition, INT_MAX, dynamic, fixed, int, optional};
use super::topic::TOPIC_CONFIGS;

const REPLICAS: Kind = Int(1, i16::MAX as i32);

const NODE: &[Definition] = &[
    fixed("node.id", int(0), "1"),
    optional("cluster.id", Text),
    fixed("process.roles", Text, "broker,controller"),
    optional("broker.rack", Text),
    optional("controller.quorum.voters", Text),
    optional("controller.quorum.bootstrap.servers", Text),
    fixed("controller.listener.names", Text, "CONTROLLER"),
    fixed("log.dirs", Text, "data"),
    optional("metadata.log.dir", Text),
    optional("metrics.listener", Text),
    fixed("logging.format", OneOf(&["text", "json"]), "text"),
];

const QUORUM: &[Definition] = &[
    fixed("controller.quorum.election.backoff.max.ms", int(0), "1000"),
    fixed("controller.quorum.election.timeout.ms", int(1), "1000"),
    fixed("controller.quorum.fetch.timeout.ms", int(1), "2000"),
    fixed("controller.quorum.request.timeout.ms", int(1), "2000"),
    fixed("controller.quorum.retry.backoff.ms", int(1), "20"),
    fixed("metadata.log.max.record.bytes.between.snapshots", Long(1), "20971520"),
    fixed("metadata.log.max.snapshot.interval.ms", Long(0), "3600000"),
    // Kafka's default is 1 GiB.
    fixed("metadata.log.segment.bytes", int(1024), "134217728"),
];

const NETWORK: &[Definition] = &[
    fixed("listeners", Text, "PLAINTEXT://localhost:9092"),
    optional("advertised.listeners", Text),
    optional("listener.security.protocol.map", Text),
    dynamic("max.connections", int(0), INT_MAX),
    dynamic("max.connections.per.ip", int(0), INT_MAX),
    optional("max.connections.per.ip.overrides", Text),
    fixed("connections.max.idle.ms", Long(-1), "600000"),
    fixed("socket.request.max.bytes", int(1), "104857600"),
    // Kafka's default is no limit.
    fixed("queued.max.request.bytes", Long(-1), "268435456"),
    fixed("fetch.max.bytes", int(1024), "57671680"),
    fixed("max.incremental.fetch.session.cache.slots", int(0), "1000"),
    fixed("max.request.partition.size.limit", int(1), "2000"),
];

/// Key stores, JAAS lines and other secrets are not here, so that DescribeConfigs cannot show them.
const SECURITY: &[Definition] = &[
    optional("authorizer.class.name", Text),
    optional("super.users", Text),
    fixed("allow.everyone.if.no.acl.found", Bool, "false"),
    optional("security.inter.broker.protocol", Text),
    fixed("sasl.mechanism.inter.broker.protocol", Text, "GSSAPI"),
    fixed("sasl.mechanism.controller.protocol", Text, "GSSAPI"),
    fixed("sasl.server.max.receive.size", int(1024), "524288"),
    fixed("connection.failed.authentication.delay.ms", int(0), "100"),
    // Kafka has no such deadline.
    fixed("connection.login.timeout.ms", int(1), "30000"),
    optional("mirror.allowed.paths", Text),
    optional("mirror.allowed.urls", Text),
    fixed("quota.window.num", int(1), "11"),
    fixed("quota.window.size.seconds", int(1), "1"),
];

const CLUSTER: &[Definition] = &[
    optional("inter.broker.listener.name", Text),
    fixed("request.timeout.ms", int(1), "30000"),
    fixed("broker.heartbeat.interval.ms", int(1), "2000"),
    fixed("broker.session.timeout.ms", int(1), "9000"),
    fixed("initial.broker.registration.timeout.ms", int(1), "60000"),
    fixed("controlled.shutdown.enable", Bool, "true"),
    fixed("auto.leader.rebalance.enable", Bool, "true"),
    fixed("leader.imbalance.check.interval.seconds", int(1), "300"),
    fixed("num.replica.fetchers", Int(1, 64), "1"),
    fixed("replica.lag.time.max.ms", int(2), "30000"),
    fixed("replica.fetch.backoff.ms", int(1), "1000"),
    fixed("replica.fetch.max.bytes", int(0), "1048576"),
    fixed("replica.fetch.min.bytes", int(0), "1"),
    fixed("replica.fetch.response.max.bytes", int(0), "10485760"),
    fixed("replica.fetch.wait.max.ms", int(0), "500"),
    fixed("replica.high.watermark.checkpoint.interval.ms", int(1), "5000"),
    // KIP-966 names it, and Kafka does not have it yet.
    dynamic("unclean.recovery.timeout.ms", Long(0), "60000"),
    dynamic("leader.replication.throttled.rate", Long(0), super::definition::LONG_MAX),
    dynamic("follower.replication.throttled.rate", Long(0), super::definition::LONG_MAX),
];

const TOPICS: &[Definition] = &[
    fixed("auto.create.topics.enable", Bool, "true"),
    fixed("delete.topic.enable", Bool, "true"),
    fixed("num.partitions", int(1), "1"),
    fixed("default.replication.factor", REPLICAS, "1"),
];

const LOGS: &[Definition] = &[
    fixed("log.cleaner.backoff.ms", Long(1), "15000"),
    dynamic("log.cleaner.dedupe.buffer.size", Long(1024), "134217728"),
    fixed("log.cleaner.enable", Bool, "true"),
    fixed("log.dir.failure.timeout.ms", Long(1), "30000"),
    fixed("log.flush.offset.checkpoint.interval.ms", int(1), "60000"),
    // Kafka's default is never. Here the same task syncs the segments that have rolled.
    fixed("log.flush.scheduler.interval.ms", Long(1), "1000"),
    fixed("log.initial.task.delay.ms", Long(0), "30000"),
    fixed("log.retention.check.interval.ms", Long(1), "300000"),
    // Kafka has no scrubber.
    dynamic("log.scrubber.enable", Bool, "true"),
    dynamic("log.scrubber.interval.ms", Long(1), "3600000"),
    dynamic("log.scrubber.io.max.bytes.per.second", Long(1024), "4194304"),
    fixed("producer.id.expiration.check.interval.ms", int(1), "600000"),
    dynamic("producer.id.expiration.ms", int(1), "86400000"),
];

const ASSIGNORS: &[&str] = &[
    "uniform",
    "range",
    "org.apache.kafka.coordinator.group.assignor.UniformAssignor",
    "org.apache.kafka.coordinator.group.assignor.RangeAssignor",
];
const MIGRATION_POLICIES: &[&str] = &["bidirectional", "upgrade", "downgrade", "disabled"];

const GROUPS: &[Definition] = &[
    fixed("group.consumer.assignors", Kind::ListOf(ASSIGNORS), "uniform,range"),
    fixed("group.consumer.heartbeat.interval.ms", int(1), "5000"),
    fixed("group.consumer.max.size", int(1), INT_MAX),
    fixed("group.consumer.migration.policy", OneOf(MIGRATION_POLICIES), "bidirectional"),
    fixed("group.consumer.session.timeout.ms", int(1), "45000"),
    fixed("group.initial.rebalance.delay.ms", int(0), "3000"),
    fixed("group.max.session.timeout.ms", int(0), "1800000"),
    fixed("group.max.size", int(1), INT_MAX),
    fixed("group.min.session.timeout.ms", int(0), "6000"),
    fixed("offset.metadata.max.bytes", int(0), "4096"),
    fixed("offsets.commit.timeout.ms", int(1), "5000"),
    fixed("offsets.retention.check.interval.ms", Long(1), "600000"),
    fixed("offsets.retention.minutes", int(1), "10080"),
    fixed("offsets.topic.num.partitions", int(1), "50"),
    fixed("offsets.topic.replication.factor", REPLICAS, "3"),
    fixed("offsets.topic.segment.bytes", int(1 << 20), "104857600"),
];

const TRANSACTIONS: &[Definition] = &[
    fixed("transaction.state.log.num.partitions", int(1), "50"),
    fixed("transaction.state.log.replication.factor", REPLICAS, "3"),
    fixed("transaction.state.log.segment.bytes", int(1 << 20), "104857600"),
    fixed("transaction.state.log.min.isr", int(1), "2"),
    fixed("transaction.max.timeout.ms", int(1), "900000"),
    fixed("transactional.id.expiration.ms", int(1), "604800000"),
    dynamic("transaction.partition.verification.enable", Bool, "true"),
];

const MIRRORS: &[Definition] = &[
    fixed("mirror.auto.fetchers.max", Int(1, 64), "16"),
    fixed("mirror.failed.retry.initial.backoff.ms", Long(1), "100"),
    fixed("mirror.failed.retry.max.attempts", int(0), "20"),
    fixed("mirror.failed.retry.max.backoff.ms", Long(1), "300000"),
    fixed("mirror.fetch.memory.bytes", int(1 << 20), "100663296"),
    fixed("mirror.log.cleaner.backoff.ms", Long(1), "3600000"),
    fixed("mirror.metadata.refresh.interval.ms", int(10), "60000"),
    fixed("mirror.num.replica.fetchers", Int(1, 64), "1"),
    dynamic("mirror.replication.throttled.rate", Long(1), super::definition::LONG_MAX),
    fixed("mirror.state.topic.num.partitions", int(1), "50"),
    fixed("mirror.state.topic.replication.factor", REPLICAS, "3"),
    fixed("mirror.state.topic.segment.bytes", int(1 << 20), "104857600"),
];

pub static BROKER_CONFIGS: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    let mut all =
        [NODE, QUORUM, NETWORK, SECURITY, CLUSTER, TOPICS, LOGS, GROUPS, TRANSACTIONS, MIRRORS]
            .concat();
    all.extend(TOPIC_CONFIGS.iter().flat_map(topic_defaults));
    all.sort_by_key(|definition| definition.name);
    all
});

/// The broker configs that give a topic config its default.
fn topic_defaults(topic: &Definition) -> impl Iterator<Item = Definition> {
    topic.synonyms.iter().map(|&(name, factor)| match (factor, topic.kind) {
        (2.., Long(min)) => optional(name, int(min as i32)),
        _ if topic.synonyms.len() > 1 => Definition { dynamic: true, ..optional(name, topic.kind) },
        _ => Definition { name, synonyms: &[], ..*topic },
    })
}

pub fn broker_definition(name: &str) -> Option<&'static Definition> {
    let index = BROKER_CONFIGS.binary_search_by_key(&name, |definition| definition.name).ok()?;
    BROKER_CONFIGS.get(index)
}

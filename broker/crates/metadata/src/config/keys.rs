//! The broker configs that have an effect in Ferry. Names, meanings and defaults are Apache Kafka's.

use std::sync::LazyLock;
use std::time::Duration;

use super::definition::Kind::{self, Bool, Int, Long, OneOf, Text};
use super::definition::{Definition, INT_MAX, LONG_MAX, dynamic, fixed, int, optional};
use super::key::keys;
use super::topic_keys::TOPIC_CONFIGS;

const REPLICAS: Kind = Int(1, i16::MAX as i32);

const ASSIGNORS: &[&str] = &[
    "uniform",
    "range",
    "org.apache.kafka.coordinator.group.assignor.UniformAssignor",
    "org.apache.kafka.coordinator.group.assignor.RangeAssignor",
];
/// The one value of `replica.selector.class` that has an effect.
pub const RACK_AWARE_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
const MIGRATION_POLICIES: &[&str] = &["bidirectional", "upgrade", "downgrade", "disabled"];

keys! {
    Broker;

    // The node
    NODE_ID: i32 = fixed("node.id", int(0), "1");
    CLUSTER_ID: Option<String> = optional("cluster.id", Text);
    PROCESS_ROLES: String = fixed("process.roles", Text, "broker,controller");
    BROKER_RACK: Option<String> = optional("broker.rack", Text);
    CONTROLLER_QUORUM_VOTERS: Option<String> = optional("controller.quorum.voters", Text);
    CONTROLLER_QUORUM_BOOTSTRAP_SERVERS: Option<String> = optional("controller.quorum.bootstrap.servers", Text);
    CONTROLLER_LISTENER_NAMES: String = fixed("controller.listener.names", Text, "CONTROLLER");
    LOG_DIRS: String = fixed("log.dirs", Text, "data");
    CORDONED_LOG_DIRS: String = dynamic("cordoned.log.dirs", Kind::List, "");
    METADATA_LOG_DIR: Option<String> = optional("metadata.log.dir", Text);
    METRICS_LISTENER: Option<String> = optional("metrics.listener", Text);
    LOGGING_FORMAT: String = fixed("logging.format", OneOf(&["text", "json"]), "text");

    // The quorum
    CONTROLLER_QUORUM_ELECTION_BACKOFF_MAX_MS: Duration = fixed("controller.quorum.election.backoff.max.ms", int(0), "1000");
    CONTROLLER_QUORUM_ELECTION_TIMEOUT_MS: Duration = fixed("controller.quorum.election.timeout.ms", int(1), "1000");
    CONTROLLER_QUORUM_FETCH_TIMEOUT_MS: Duration = fixed("controller.quorum.fetch.timeout.ms", int(1), "2000");
    CONTROLLER_QUORUM_REQUEST_TIMEOUT_MS: Duration = fixed("controller.quorum.request.timeout.ms", int(1), "2000");
    CONTROLLER_QUORUM_RETRY_BACKOFF_MS: Duration = fixed("controller.quorum.retry.backoff.ms", int(1), "20");
    METADATA_LOG_MAX_RECORD_BYTES_BETWEEN_SNAPSHOTS: u64 = fixed("metadata.log.max.record.bytes.between.snapshots", Long(1), "20971520");
    METADATA_LOG_MAX_SNAPSHOT_INTERVAL_MS: Duration = fixed("metadata.log.max.snapshot.interval.ms", Long(0), "3600000");
    // Kafka's default is 1 GiB.
    METADATA_LOG_SEGMENT_BYTES: u64 = fixed("metadata.log.segment.bytes", int(1024), "134217728");

    // The network
    LISTENERS: String = dynamic("listeners", Text, "PLAINTEXT://localhost:9092");
    ADVERTISED_LISTENERS: Option<String> = optional("advertised.listeners", Text);
    LISTENER_SECURITY_PROTOCOL_MAP: Option<String> = Definition { dynamic: true, ..optional("listener.security.protocol.map", Text) };
    MAX_CONNECTIONS: usize = dynamic("max.connections", int(0), INT_MAX);
    MAX_CONNECTIONS_PER_IP: usize = dynamic("max.connections.per.ip", int(0), INT_MAX);
    MAX_CONNECTIONS_PER_IP_OVERRIDES: Option<String> = Definition { dynamic: true, ..optional("max.connections.per.ip.overrides", Kind::AddressLimits) };
    MAX_CONNECTION_CREATION_RATE: i32 = dynamic("max.connection.creation.rate", int(0), INT_MAX);
    CONNECTIONS_MAX_IDLE_MS: Option<u64> = fixed("connections.max.idle.ms", Long(-1), "600000");
    SOCKET_REQUEST_MAX_BYTES: usize = fixed("socket.request.max.bytes", int(1), "104857600");
    // Kafka's default is no limit.
    QUEUED_MAX_REQUEST_BYTES: Option<u64> = fixed("queued.max.request.bytes", Long(-1), "268435456");
    FETCH_MAX_BYTES: i32 = fixed("fetch.max.bytes", int(1024), "57671680");
    MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS: usize = fixed("max.incremental.fetch.session.cache.slots", int(0), "1000");
    MAX_REQUEST_PARTITION_SIZE_LIMIT: i32 = fixed("max.request.partition.size.limit", int(1), "2000");

    // Security. The keys of TLS and logins may hold secrets, and are in `listener_keys`.
    AUTHORIZER_CLASS_NAME: Option<String> = optional("authorizer.class.name", Text);
    SUPER_USERS: Option<String> = optional("super.users", Text);
    ALLOW_EVERYONE_IF_NO_ACL_FOUND: bool = fixed("allow.everyone.if.no.acl.found", Bool, "false");
    SECURITY_INTER_BROKER_PROTOCOL: Option<String> = optional("security.inter.broker.protocol", Text);
    SASL_MECHANISM_INTER_BROKER_PROTOCOL: String = dynamic("sasl.mechanism.inter.broker.protocol", Text, "GSSAPI");
    SASL_MECHANISM_CONTROLLER_PROTOCOL: String = fixed("sasl.mechanism.controller.protocol", Text, "GSSAPI");
    SASL_SERVER_MAX_RECEIVE_SIZE: usize = fixed("sasl.server.max.receive.size", int(1024), "524288");
    CONNECTION_FAILED_AUTHENTICATION_DELAY_MS: Duration = fixed("connection.failed.authentication.delay.ms", int(0), "100");
    DELEGATION_TOKEN_MAX_LIFETIME_MS: i64 = fixed("delegation.token.max.lifetime.ms", Long(1), "604800000");
    DELEGATION_TOKEN_EXPIRY_TIME_MS: i64 = fixed("delegation.token.expiry.time.ms", Long(1), "86400000");
    // Kafka has no such deadline.
    CONNECTION_LOGIN_TIMEOUT_MS: Duration = fixed("connection.login.timeout.ms", int(1), "30000");
    MIRROR_ALLOWED_PATHS: Option<String> = optional("mirror.allowed.paths", Text);
    MIRROR_ALLOWED_URLS: Option<String> = optional("mirror.allowed.urls", Text);
    QUOTA_WINDOW_NUM: u64 = fixed("quota.window.num", int(1), "11");
    QUOTA_WINDOW_SIZE_SECONDS: u64 = fixed("quota.window.size.seconds", int(1), "1");

    // The cluster
    INTER_BROKER_LISTENER_NAME: Option<String> = optional("inter.broker.listener.name", Text);
    REQUEST_TIMEOUT_MS: Duration = fixed("request.timeout.ms", int(1), "30000");
    BROKER_HEARTBEAT_INTERVAL_MS: Duration = fixed("broker.heartbeat.interval.ms", int(1), "2000");
    BROKER_SESSION_TIMEOUT_MS: Duration = fixed("broker.session.timeout.ms", int(1), "9000");
    INITIAL_BROKER_REGISTRATION_TIMEOUT_MS: Duration = fixed("initial.broker.registration.timeout.ms", int(1), "60000");
    CONTROLLED_SHUTDOWN_ENABLE: bool = fixed("controlled.shutdown.enable", Bool, "true");
    AUTO_LEADER_REBALANCE_ENABLE: bool = fixed("auto.leader.rebalance.enable", Bool, "true");
    LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS: u64 = fixed("leader.imbalance.check.interval.seconds", int(1), "300");
    NUM_REPLICA_FETCHERS: usize = dynamic("num.replica.fetchers", Int(1, 64), "1");
    REPLICA_SELECTOR_CLASS: Option<String> = optional("replica.selector.class", Text);
    REPLICA_LAG_TIME_MAX_MS: Duration = fixed("replica.lag.time.max.ms", int(2), "30000");
    REPLICA_FETCH_BACKOFF_MS: Duration = fixed("replica.fetch.backoff.ms", int(1), "1000");
    REPLICA_FETCH_MAX_BYTES: i32 = fixed("replica.fetch.max.bytes", int(0), "1048576");
    REPLICA_FETCH_MIN_BYTES: i32 = fixed("replica.fetch.min.bytes", int(0), "1");
    REPLICA_FETCH_RESPONSE_MAX_BYTES: i32 = fixed("replica.fetch.response.max.bytes", int(0), "10485760");
    REPLICA_FETCH_WAIT_MAX_MS: Duration = fixed("replica.fetch.wait.max.ms", int(0), "500");
    REPLICA_HIGH_WATERMARK_CHECKPOINT_INTERVAL_MS: Duration = fixed("replica.high.watermark.checkpoint.interval.ms", int(1), "5000");
    // KIP-966 names it, and Kafka does not have it yet.
    UNCLEAN_RECOVERY_TIMEOUT_MS: Duration = dynamic("unclean.recovery.timeout.ms", Long(0), "60000");
    LEADER_REPLICATION_THROTTLED_RATE: u64 = dynamic("leader.replication.throttled.rate", Long(0), LONG_MAX);
    FOLLOWER_REPLICATION_THROTTLED_RATE: u64 = dynamic("follower.replication.throttled.rate", Long(0), LONG_MAX);
    REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND: u64 = dynamic("replica.alter.log.dirs.io.max.bytes.per.second", Long(0), LONG_MAX);

    // Topics
    AUTO_CREATE_TOPICS_ENABLE: bool = fixed("auto.create.topics.enable", Bool, "true");
    DELETE_TOPIC_ENABLE: bool = fixed("delete.topic.enable", Bool, "true");
    NUM_PARTITIONS: i32 = fixed("num.partitions", int(1), "1");
    DEFAULT_REPLICATION_FACTOR: i16 = fixed("default.replication.factor", REPLICAS, "1");

    // Logs
    LOG_CLEANER_BACKOFF_MS: Duration = dynamic("log.cleaner.backoff.ms", Long(1), "15000");
    LOG_CLEANER_DEDUPE_BUFFER_SIZE: usize = dynamic("log.cleaner.dedupe.buffer.size", Long(1024), "134217728");
    LOG_CLEANER_ENABLE: bool = fixed("log.cleaner.enable", Bool, "true");
    LOG_DIR_FAILURE_TIMEOUT_MS: Duration = fixed("log.dir.failure.timeout.ms", Long(1), "30000");
    LOG_FLUSH_OFFSET_CHECKPOINT_INTERVAL_MS: Duration = fixed("log.flush.offset.checkpoint.interval.ms", int(1), "60000");
    // Kafka's default is never. Here the same task syncs the segments that have rolled.
    LOG_FLUSH_SCHEDULER_INTERVAL_MS: Duration = fixed("log.flush.scheduler.interval.ms", Long(1), "1000");
    LOG_INITIAL_TASK_DELAY_MS: Duration = fixed("log.initial.task.delay.ms", Long(0), "30000");
    LOG_RETENTION_CHECK_INTERVAL_MS: Duration = fixed("log.retention.check.interval.ms", Long(1), "300000");
    // Kafka has no scrubber.
    LOG_SCRUBBER_ENABLE: bool = dynamic("log.scrubber.enable", Bool, "true");
    LOG_SCRUBBER_INTERVAL_MS: Duration = dynamic("log.scrubber.interval.ms", Long(1), "3600000");
    LOG_SCRUBBER_IO_MAX_BYTES_PER_SECOND: u64 = dynamic("log.scrubber.io.max.bytes.per.second", Long(1024), "4194304");
    PRODUCER_ID_EXPIRATION_CHECK_INTERVAL_MS: Duration = fixed("producer.id.expiration.check.interval.ms", int(1), "600000");
    PRODUCER_ID_EXPIRATION_MS: Duration = dynamic("producer.id.expiration.ms", int(1), "86400000");

    // Groups
    GROUP_CONSUMER_ASSIGNORS: String = fixed("group.consumer.assignors", Kind::ListOf(ASSIGNORS), "uniform,range");
    GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: Duration = fixed("group.consumer.heartbeat.interval.ms", int(1), "5000");
    GROUP_CONSUMER_MAX_HEARTBEAT_INTERVAL_MS: Duration = fixed("group.consumer.max.heartbeat.interval.ms", int(1), "15000");
    GROUP_CONSUMER_MAX_SESSION_TIMEOUT_MS: Duration = fixed("group.consumer.max.session.timeout.ms", int(1), "60000");
    GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: Duration = fixed("group.consumer.min.heartbeat.interval.ms", int(1), "5000");
    GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: Duration = fixed("group.consumer.min.session.timeout.ms", int(1), "45000");
    GROUP_CONSUMER_MAX_SIZE: usize = fixed("group.consumer.max.size", int(1), INT_MAX);
    GROUP_CONSUMER_MIGRATION_POLICY: String = fixed("group.consumer.migration.policy", OneOf(MIGRATION_POLICIES), "bidirectional");
    GROUP_CONSUMER_SESSION_TIMEOUT_MS: Duration = fixed("group.consumer.session.timeout.ms", int(1), "45000");
    GROUP_INITIAL_REBALANCE_DELAY_MS: Duration = fixed("group.initial.rebalance.delay.ms", int(0), "3000");
    GROUP_MAX_SESSION_TIMEOUT_MS: Duration = fixed("group.max.session.timeout.ms", int(0), "1800000");
    GROUP_MAX_SIZE: usize = fixed("group.max.size", int(1), INT_MAX);
    GROUP_MIN_SESSION_TIMEOUT_MS: Duration = fixed("group.min.session.timeout.ms", int(0), "6000");
    OFFSET_METADATA_MAX_BYTES: usize = fixed("offset.metadata.max.bytes", int(0), "4096");
    OFFSETS_COMMIT_TIMEOUT_MS: Duration = fixed("offsets.commit.timeout.ms", int(1), "5000");
    OFFSETS_RETENTION_CHECK_INTERVAL_MS: Duration = fixed("offsets.retention.check.interval.ms", Long(1), "600000");
    OFFSETS_RETENTION_MINUTES: u64 = fixed("offsets.retention.minutes", int(1), "10080");
    OFFSETS_TOPIC_NUM_PARTITIONS: i32 = fixed("offsets.topic.num.partitions", int(1), "50");
    OFFSETS_TOPIC_REPLICATION_FACTOR: i16 = fixed("offsets.topic.replication.factor", REPLICAS, "3");
    OFFSETS_TOPIC_SEGMENT_BYTES: usize = fixed("offsets.topic.segment.bytes", int(1 << 20), "104857600");

    // Transactions
    TRANSACTION_STATE_LOG_NUM_PARTITIONS: i32 = fixed("transaction.state.log.num.partitions", int(1), "50");
    TRANSACTION_STATE_LOG_REPLICATION_FACTOR: i16 = fixed("transaction.state.log.replication.factor", REPLICAS, "3");
    TRANSACTION_STATE_LOG_SEGMENT_BYTES: usize = fixed("transaction.state.log.segment.bytes", int(1 << 20), "104857600");
    TRANSACTION_STATE_LOG_MIN_ISR: i32 = fixed("transaction.state.log.min.isr", int(1), "2");
    TRANSACTION_MAX_TIMEOUT_MS: Duration = fixed("transaction.max.timeout.ms", int(1), "900000");
    TRANSACTIONAL_ID_EXPIRATION_MS: Duration = fixed("transactional.id.expiration.ms", int(1), "604800000");
    TRANSACTION_PARTITION_VERIFICATION_ENABLE: bool = dynamic("transaction.partition.verification.enable", Bool, "true");

    // Mirrors
    MIRROR_AUTO_FETCHERS_MAX: i32 = fixed("mirror.auto.fetchers.max", Int(1, 64), "16");
    MIRROR_FAILED_RETRY_INITIAL_BACKOFF_MS: Duration = fixed("mirror.failed.retry.initial.backoff.ms", Long(1), "100");
    MIRROR_FAILED_RETRY_MAX_ATTEMPTS: i32 = fixed("mirror.failed.retry.max.attempts", int(0), "20");
    MIRROR_FAILED_RETRY_MAX_BACKOFF_MS: Duration = fixed("mirror.failed.retry.max.backoff.ms", Long(1), "300000");
    MIRROR_FETCH_MEMORY_BYTES: i32 = fixed("mirror.fetch.memory.bytes", int(1 << 20), "100663296");
    MIRROR_LOG_CLEANER_BACKOFF_MS: Duration = fixed("mirror.log.cleaner.backoff.ms", Long(1), "3600000");
    MIRROR_METADATA_REFRESH_INTERVAL_MS: Duration = fixed("mirror.metadata.refresh.interval.ms", int(10), "60000");
    MIRROR_NUM_REPLICA_FETCHERS: i32 = fixed("mirror.num.replica.fetchers", Int(1, 64), "1");
    MIRROR_RANGE_CONNECTIONS_MAX: i32 = fixed("mirror.range.connections.max", Int(0, 1024), "84");
    MIRROR_REPLICATION_THROTTLED_RATE: u64 = dynamic("mirror.replication.throttled.rate", Long(1), LONG_MAX);
    MIRROR_STATE_TOPIC_NUM_PARTITIONS: i32 = fixed("mirror.state.topic.num.partitions", int(1), "50");
    MIRROR_STATE_TOPIC_REPLICATION_FACTOR: i16 = fixed("mirror.state.topic.replication.factor", REPLICAS, "3");
    MIRROR_STATE_TOPIC_SEGMENT_BYTES: usize = fixed("mirror.state.topic.segment.bytes", int(1 << 20), "104857600");
}

pub static BROKER_CONFIGS: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    let mut all = DEFINITIONS.to_vec();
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

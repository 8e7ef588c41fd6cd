//! The broker configs that Apache Kafka lets change while it runs, and that mean nothing to Ferry.
//! They are stored all the same, for the scripts that set them and for a handover.

use super::definition::Kind::{Bool, Long, Ratio, Text, Unsupported};
use super::definition::{Definition, Kind, int, optional};

const fn idle(name: &'static str, kind: Kind) -> Definition {
    Definition { dynamic: true, ..optional(name, kind) }
}

pub const IDLE_CONFIGS: &[Definition] = &[
    idle("background.threads", int(1)),
    idle("config.providers", Text),
    idle("errors.deadletterqueue.auto.create.topics.enable", Bool),
    idle("errors.deadletterqueue.topic.name.prefix", Text),
    idle("follower.fetch.last.tiered.offset.enable", Bool),
    idle("group.consumer.assignment.interval.ms", int(0)),
    idle("group.consumer.assignor.offload.enable", Bool),
    idle("group.coordinator.cached.buffer.max.bytes", int(512 << 10)),
    idle("group.share.assignment.interval.ms", int(0)),
    idle("group.share.assignor.offload.enable", Bool),
    idle("group.streams.assignment.interval.ms", int(0)),
    idle("group.streams.assignor.offload.enable", Bool),
    idle("log.cleaner.io.buffer.load.factor", Ratio),
    idle("log.cleaner.io.buffer.size", int(0)),
    idle("log.cleaner.io.max.bytes.per.second", Text),
    idle("log.cleaner.threads", int(1)),
    idle("log.local.retention.bytes", Long(-2)),
    idle("log.local.retention.ms", Long(-2)),
    idle("log.preallocate", Unsupported("preallocated segments")),
    idle("log.remote.copy.lag.bytes", Long(-1)),
    idle("log.remote.copy.lag.ms", Long(-1)),
    idle("metric.reporters", Text),
    idle("num.io.threads", int(1)),
    idle("num.network.threads", int(1)),
    idle("num.recovery.threads.per.data.dir", int(1)),
    idle("remote.fetch.max.wait.ms", int(1)),
    idle("remote.list.offsets.request.timeout.ms", Long(1)),
    idle("remote.log.index.file.cache.total.size.bytes", Long(1)),
    idle("remote.log.manager.copier.thread.pool.size", int(1)),
    idle("remote.log.manager.copy.max.bytes.per.second", Long(1)),
    idle("remote.log.manager.expiration.thread.pool.size", int(1)),
    idle("remote.log.manager.fetch.max.bytes.per.second", Long(1)),
    idle("remote.log.manager.follower.thread.pool.size", int(1)),
    idle("remote.log.reader.threads", int(1)),
    idle("sasl.kerberos.kinit.cmd", Text),
    idle("sasl.kerberos.min.time.before.relogin", Long(i64::MIN)),
    idle("sasl.kerberos.ticket.renew.jitter", Ratio),
    idle("sasl.kerberos.ticket.renew.window.factor", Ratio),
    idle("sasl.login.refresh.buffer.seconds", int(0)),
    idle("sasl.login.refresh.min.period.seconds", int(0)),
    idle("sasl.login.refresh.window.factor", Ratio),
    idle("sasl.login.refresh.window.jitter", Ratio),
    idle("share.coordinator.cached.buffer.max.bytes", int(512 << 10)),
    idle("ssl.protocol", Text),
    idle("ssl.secure.random.implementation", Text),
];

pub fn idle_definition(name: &str) -> Option<&'static Definition> {
    IDLE_CONFIGS.iter().find(|definition| definition.name == name)
}

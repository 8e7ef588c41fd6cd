//! `/metrics`. Waves have families of their own, so that a sum over any family counts nothing
//! twice.

use std::fmt;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::snapshot::Snapshot;
use crate::report::{RunState, WaitKind, WaveStatus};

/// A label beside `name`, and a value.
type Series<'a> = (Option<(&'a str, &'a str)>, Option<i64>);
type Reading = fn(&WaveStatus) -> Option<i64>;

/// Each is `migrate_NAME` for the migration, and `migrate_wave_NAME` for each wave. A value that is
/// unknown is left out, so that no alert can take it for zero.
const GAUGES: &[(&str, &str, Reading)] = &[
    ("steps", "Steps in the playbook", |it| size(it.steps)),
    ("steps_done", "Steps that have finished", |it| size(it.steps_done)),
    ("running", "1 while a run is under way", |it| Some((it.state == RunState::Running).into())),
    ("finished", "1 once it has finished", |it| Some((it.state == RunState::Finished).into())),
    ("health", "0 if it is well, 1 with a warning, and 2 if critical", |it| Some(it.health as i64)),
    ("awaiting_approval", "1 while a confirm waits for an answer", |it| {
        Some(it.waits(WaitKind::Approval).into())
    }),
    ("partitions", "Partitions in the mirror", |it| size(it.partitions?)),
    ("partitions_failing", "Partitions with an error", |it| size(it.partitions_failing?)),
    ("partitions_stalled", "Partitions that are behind and stand still", |it| {
        size(it.partitions_stalled?)
    }),
    ("lag_offsets", "Offsets that are not copied yet", |it| it.lag),
    ("lag_back_offsets", "Offsets that are not mirrored back yet", |it| it.lag_back),
    ("clients_moved", "Clients that use the destination", |it| size(it.clients_moved?)),
    ("clients_not_moved", "Clients that use the source", |it| size(it.clients_not_moved?)),
];

fn size(value: impl TryInto<i64>) -> Option<i64> {
    value.try_into().ok()
}

fn seconds(time: SystemTime) -> Option<i64> {
    size(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

pub fn text(snapshot: Arc<Snapshot>) -> String {
    let mut registry = Registry::with_prefix("migrate");
    let mut text = String::new();
    registry.register_collector(Box::new(Metrics(snapshot)));
    text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

struct Metrics(Arc<Snapshot>);

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}

impl Collector for Metrics {
    /// The names of playbooks and of waves have no character that a label must escape.
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let Snapshot { facts, subject, waves, per_second, seconds_left, .. } = &*self.0;
        let mut family = |gauge: &str, help: &str, values: &[Series<'_>]| -> fmt::Result {
            if values.iter().all(|(_, value)| value.is_none()) {
                return Ok(());
            }
            let mut family = out.encode_descriptor(gauge, help, None, MetricType::Gauge)?;
            for (label, value) in values.iter().filter_map(|(label, it)| Some((*label, (*it)?))) {
                let name = ("name", &*facts.job().playbook.name);
                let labels = Vec::from_iter([name].into_iter().chain(label));
                ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
            }
            Ok(())
        };

        let observations = &facts.observations;
        let is_stale = self.0.is_stale();
        let is_unsure = is_stale || facts.unreadable.is_some();
        family(
            "stale",
            "1 if status hangs, or cannot use its files",
            &[(None, Some(is_unsure.into()))],
        )?;
        let times = [
            ("status", Some(facts.at)),
            ("source", observations.source.at),
            ("destination", observations.mirror.at),
            ("clients", observations.clients.at),
        ];
        let times = times.map(|(of, time)| (Some(("of", of)), time.and_then(seconds)));
        family("seen_timestamp_seconds", "When each was last seen", &times)?;
        if is_stale {
            return Ok(());
        }
        let sides = [
            ("source", observations.source.current().is_some()),
            ("destination", observations.mirror.current().is_some()),
        ];
        let sides = sides.map(|(side, is_up)| (Some(("side", side)), Some(is_up.into())));
        family("cluster_up", "1 if the cluster answers", &sides)?;
        family("offsets_per_second", "The rate of the copy", &[(None, per_second.and_then(size))])?;
        family(
            "seconds_left",
            "Until the lag is gone, at this rate",
            &[(None, seconds_left.and_then(size))],
        )?;
        for (gauge, help, read) in GAUGES {
            family(gauge, help, &[(None, read(subject))])?;
            let each =
                waves.iter().map(|it| (it.wave.as_deref().map(|name| ("wave", name)), read(it)));
            family(&format!("wave_{gauge}"), &format!("{help}, by wave"), &Vec::from_iter(each))?;
        }
        Ok(())
    }
}

//! The metrics of the mirrored partitions that this broker leads.

use std::collections::BTreeMap;

use ferry_env::clock;
use ferry_wire::Timestamp;
use ferry_wire::mirror::{
    DesiredState, MirrorDescription, MirrorState, MirroredPartition, PartitionMirroredBack,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

type Reading = fn(&MirroredPartition) -> Option<f64>;

/// A value that is unknown is left out, so that no alert can take it for zero.
const OF_PARTITIONS: &[(&str, &str, MetricType, Reading)] = &[
    ("mirror_lag_records", "Offsets still to copy", Gauge, |it| Some(it.lag()? as f64)),
    ("mirror_lag_seconds", "Age of the oldest record still to copy", Gauge, |it| {
        (it.lag_ms >= 0).then(|| it.lag_ms as f64 / 1e3)
    }),
    ("mirror_copied_bytes", "Bytes copied by this leader", Counter, |it| {
        Some(it.bytes_copied as f64)
    }),
    ("mirror_converted_batches", "Old-format batches converted by this leader", Counter, |it| {
        Some(it.converted_batches as f64)
    }),
    ("mirror_errors", "Failures since the last good fetch", Gauge, |it| {
        Some(it.retry_attempt.into())
    }),
    ("mirror_needs_operator", "1 if the partition has failed and is not retried", Gauge, |it| {
        Some(u8::from(it.needs_operator).into())
    }),
    ("mirror_lost_records", "Offsets that the source deleted before the copy", Gauge, |it| {
        Some(it.lost_ranges.iter().map(|range| range.end - range.start).sum::<i64>() as f64)
    }),
];

type BackReading = fn(&PartitionMirroredBack) -> Option<i64>;

const OF_MIRRORING_BACK: &[(&str, &str, BackReading)] = &[
    (
        "mirror_back_lag_records",
        "Offsets still to write back to the source",
        PartitionMirroredBack::lag,
    ),
    ("mirror_back_failing", "1 while the last try to write back has failed", |it| {
        Some(it.error_message.is_some().into())
    }),
    ("mirror_back_diverged", "1 once the source can no longer have the same offsets", |it| {
        Some(it.diverged_at.known().is_some().into())
    }),
];

/// The descriptions of one moment.
#[derive(Debug)]
pub(super) struct MirrorMetrics(pub Vec<MirrorDescription>);

impl MirrorMetrics {
    /// Only running topics with `mode=sync` have these.
    fn encode_synchronous(&self, out: &mut DescriptorEncoder) -> std::fmt::Result {
        let topics = self.0.iter().flat_map(|it| it.topics.iter().map(move |topic| (it, topic)));
        let topics = topics
            .filter(|(_, topic)| topic.sync.is_on && topic.desired_state != DesiredState::Stopped);
        let flag = |since: Timestamp| ConstGauge::new(i64::from(since.if_set().is_some()));
        let help = "1 if the copy has all that the source acknowledges";
        let mut family = out.encode_descriptor("mirror_synchronous", help, None, Gauge)?;
        let mut commits_since = BTreeMap::new();
        for (mirror, topic) in topics {
            commits_since.insert(mirror.name.as_str(), topic.sync.commits_since);
            for each in &topic.partitions {
                let index = each.partition.to_string();
                let labels =
                    [("mirror", &*mirror.name), ("topic", &*topic.name), ("partition", &*index)];
                flag(each.synchronous_since).encode(family.encode_family(&labels)?)?;
            }
        }
        let help =
            "1 on the mirror's coordinator if transactions and group commits are synchronous";
        let mut family = out.encode_descriptor("mirror_synchronous_commits", help, None, Gauge)?;
        for (mirror, since) in commits_since {
            flag(since).encode(family.encode_family(&[("mirror", mirror)])?)?;
        }
        Ok(())
    }

    fn partitions(&self) -> impl Iterator<Item = (Vec<(&str, String)>, &MirroredPartition)> {
        self.0.iter().flat_map(|mirror| {
            mirror.topics.iter().flat_map(move |topic| {
                topic.partitions.iter().map(move |each| {
                    let (mirror, topic) = (mirror.name.clone(), topic.name.clone());
                    let index = each.partition.to_string();
                    (vec![("mirror", mirror), ("topic", topic), ("partition", index)], each)
                })
            })
        })
    }
}

impl Collector for MirrorMetrics {
    fn encode(&self, mut out: DescriptorEncoder) -> std::fmt::Result {
        let mut family =
            out.encode_descriptor("mirror_state", "1 for the present state", None, Gauge)?;
        for (mut labels, partition) in self.partitions() {
            labels.push(("state", partition.state.to_string()));
            ConstGauge::new(1i64).encode(family.encode_family(&labels)?)?;
        }
        for &(name, help, kind, read) in OF_PARTITIONS {
            let mut family = out.encode_descriptor(name, help, None, kind)?;
            let running = self.partitions().filter(|(_, it)| it.state != MirrorState::Stopped);
            for (labels, value) in running.filter_map(|(labels, it)| Some((labels, read(it)?))) {
                let series = family.encode_family(&labels)?;
                match kind {
                    Counter => ConstCounter::new(value).encode(series)?,
                    _ => ConstGauge::new(value).encode(series)?,
                }
            }
        }
        for &(name, help, read) in OF_MIRRORING_BACK {
            let mut family = out.encode_descriptor(name, help, None, Gauge)?;
            for mirror in &self.0 {
                let led = mirror
                    .mirrored_back
                    .iter()
                    .filter(|it| it.destination_offset.known().is_some());
                for (each, value) in led.filter_map(|it| Some((it, read(it)?))) {
                    let index = each.partition.to_string();
                    let labels =
                        [("mirror", &*mirror.name), ("topic", &each.topic), ("partition", &index)];
                    ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
                }
            }
        }
        self.encode_synchronous(&mut out)?;
        let help = "Time since topics, configs and groups were last synced";
        let mut family = out.encode_descriptor("mirror_sync_age_seconds", help, None, Gauge)?;
        for mirror in self.0.iter().filter(|mirror| mirror.last_refresh.0 >= 0) {
            let age = clock::wall().since(mirror.last_refresh).as_secs_f64();
            ConstGauge::new(age)
                .encode(family.encode_family(&[("mirror", mirror.name.as_str())])?)?;
        }
        Ok(())
    }
}

//! What only a series of looks can tell: the rate of the copy, and which partitions stand still.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use ferry_wire::mirror::MirrorState;
use ferry_wire::{Offset, TopicPartition};

use crate::judge::Mirror;

/// This is an hour of looks.
const MAX_SAMPLES: usize = 3_600;
const RATE_WINDOW: Duration = Duration::from_secs(20);
pub const STALLED_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct LagSample {
    at: SystemTime,
    lag: Option<i64>,
    copied: i64,
}

#[derive(Default)]
pub struct Trend {
    samples: VecDeque<LagSample>,
    /// For each partition that is behind, it has the end of the copy and when that last moved.
    behind: HashMap<TopicPartition, (Offset, SystemTime)>,
}

impl Trend {
    /// `mirror` is what the destination said at that time, if it answered.
    pub fn add(&mut self, at: SystemTime, mirror: Option<&Mirror>, is_ours: impl Fn(&str) -> bool) {
        let all = mirror.iter().flat_map(|it| &it.partitions);
        let live = all.filter(|(partition, it)| {
            it.state != MirrorState::Stopped && is_ours(&partition.topic)
        });
        let live = Vec::from_iter(live);
        let behind = live.iter().filter(|(_, it)| it.state == MirrorState::Mirroring);
        let behind = behind.filter(|(_, it)| it.lag() > Some(0)).map(|(partition, copy)| {
            let earlier =
                self.behind.get(partition).filter(|(end, _)| *end == copy.destination_offset);
            ((*partition).clone(), earlier.copied().unwrap_or((copy.destination_offset, at)))
        });
        self.behind = behind.collect();

        let lag = live.iter().try_fold(0, |sum: i64, (_, it)| Some(sum.saturating_add(it.lag()?)));
        let ends = live.iter().map(|(_, it)| it.destination_offset.0.max(0));
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        let lag = lag.filter(|_| !live.is_empty());
        self.samples.push_back(LagSample { at, lag, copied: ends.fold(0, i64::saturating_add) });
    }

    /// It has been behind, and has copied nothing, for [`STALLED_AFTER`].
    pub fn is_stalled(&self, partition: &TopicPartition) -> bool {
        let times = self.behind.get(partition).zip(self.samples.back());
        times.is_some_and(|((_, since), now)| *since + STALLED_AFTER <= now.at)
    }

    /// Offsets a second, and the seconds left by how fast the gap closes.
    pub fn pace(&self) -> Option<(u64, Option<u64>)> {
        let now = self.samples.back()?;
        let recent = self.samples.iter().rev().take_while(|it| it.at + RATE_WINDOW >= now.at);
        let then = recent.filter(|it| it.at < now.at && it.lag.is_some()).last()?;
        let seconds = now.at.duration_since(then.at).ok()?.as_secs_f64();
        let lag = now.lag?;
        let closed = then.lag? - now.lag?;
        let left = (closed > 0).then(|| (lag as f64 * seconds / closed as f64).ceil() as u64);
        Some((((now.copied - then.copied) as f64 / seconds) as u64, left))
    }

    /// The oldest lag comes first.
    pub fn lags(&self) -> Vec<(SystemTime, Option<i64>)> {
        self.samples.iter().map(|sample| (sample.at, sample.lag)).collect()
    }
}

//! Who writes each topic. Its growth shows that someone does, and its batches show who.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use ferry_client::ClientError;
use ferry_mirror::replay::is_of_replay;
use ferry_wire::batch::{Batch, Control};
use ferry_wire::{Offset, ProducerId, TopicPartition};

use super::reader::{self, Unread};
use super::{Round, is_mirrored};
use crate::clusters::cluster::is_denied;
use crate::judge::clients::{Cause, Extents, LastUse, Writes};
use crate::words::some_of;

/// How many of a partition's last offsets are read at first sight. As small a growth is always
/// read.
const SMALL_SAMPLE: i64 = 16;
/// Of a busy topic, a look reads this many offsets in each of a few partitions, which take turns.
const LARGE_SAMPLE: i64 = 500;
const PARTITIONS_SAMPLED: usize = 8;
/// A job that starts often has a new producer id each time, so only a topic's latest are kept.
const MAX_PRODUCERS: usize = 200;

#[derive(Default)]
pub struct WriteTracker {
    /// Where each partition ended when it last answered, and when that was.
    ends: BTreeMap<TopicPartition, (Offset, Instant)>,
    /// The samples that earlier looks had no bytes left for.
    unread: Unread,
    topics: BTreeMap<String, Writes>,
    /// It has the error of each topic whose batches cannot be read.
    errors: BTreeMap<String, ClientError>,
    looks: usize,
}

/// What one partition has gained since it last answered.
struct Growth {
    offsets: Range<Offset>,
    seconds: f64,
    /// The records that were read of each producer.
    records: BTreeMap<Option<ProducerId>, i64>,
    commit_markers: i64,
    /// A coordinator or a stop writes these with no client at work.
    other_markers: i64,
    /// Some of it is the destination's, written back.
    is_replayed: bool,
}

impl WriteTracker {
    pub async fn look(
        &mut self,
        round: &Round<'_>,
        extents: &Extents,
        copied: &Extents,
    ) -> BTreeMap<String, Writes> {
        self.forget(round, copied);
        let mut grown = BTreeMap::new();
        let mut changed = Vec::new();
        let mut kept = BTreeSet::new();
        let mut busy = BTreeMap::<&str, Vec<_>>::new();
        for (partition, extent) in extents {
            let now = Instant::now();
            let own = copied.get(partition).cloned().unwrap_or_default();
            let earlier = self.ends.insert(partition.clone(), (extent.end, now));
            let earlier = earlier.filter(|(end, _)| *end <= extent.end);
            // Clients have written what follows the copy, or else what precedes it.
            let written = if extent.end > own.end {
                own.end..extent.end
            } else {
                Offset(0)..own.start.min(extent.end)
            };
            if written.is_empty() {
                continue;
            }
            let writes = self.topics.entry(partition.topic.to_string()).or_default();
            kept.extend((extent.start < written.end).then_some(&*partition.topic));
            writes.per_second = writes.per_second.or(earlier.map(|_| 0.0));
            let mut from = written.end + -SMALL_SAMPLE;
            if let Some((end, then)) = earlier {
                let offsets = end.max(written.start)..written.end;
                if offsets.is_empty() {
                    continue;
                }
                from = offsets.start;
                let seconds = (now - then).as_secs_f64().max(0.001);
                let records = BTreeMap::new();
                let growth = Growth {
                    offsets,
                    seconds,
                    records,
                    commit_markers: 0,
                    other_markers: 0,
                    is_replayed: false,
                };
                grown.insert(partition.clone(), growth);
            }
            let sample = from.max(written.start).max(extent.start)..written.end;
            if sample.end - sample.start > SMALL_SAMPLE {
                busy.entry(&partition.topic).or_default().push((partition.clone(), sample));
            } else {
                self.unread.insert(partition.clone(), vec![sample]);
            }
            changed.push(partition.clone());
        }
        self.looks += 1;
        busy.into_values().for_each(|partitions| self.choose_samples(round, partitions));
        self.unread.retain(|partition, ranges| {
            extents
                .get(partition)
                .is_some_and(|it| ranges.iter().all(|range| range.start >= it.start))
        });
        self.read_batches(round, &mut grown).await;
        self.add_rates(round, grown);
        if round.depth.is_thorough {
            self.ask_leaders(round, changed, copied).await;
        }
        for (topic, writes) in &mut self.topics {
            writes.is_emptied = !kept.contains(topic.as_str());
            if writes.producers.len() > MAX_PRODUCERS {
                let mut producers = Vec::from_iter(std::mem::take(&mut writes.producers));
                producers.sort_by_key(|(_, it)| Reverse(it.last.time));
                writes.producers.extend(producers.into_iter().take(MAX_PRODUCERS));
            }
        }
        self.explain(round);
        self.topics.clone()
    }

    fn choose_samples(
        &mut self,
        round: &Round<'_>,
        mut busy: Vec<(TopicPartition, Range<Offset>)>,
    ) {
        let partitions = if round.depth.has_shares { PARTITIONS_SAMPLED } else { 1 };
        let offsets = if round.depth.has_shares { LARGE_SAMPLE } else { SMALL_SAMPLE };
        let turn = self.looks * partitions % busy.len();
        busy.rotate_left(turn);
        for (partition, new) in busy.into_iter().take(partitions) {
            let sample = new.start.max(new.end + -offsets)..new.end;
            self.unread.insert(partition, vec![sample]);
        }
    }

    /// Drops what was current at the last look, and the topics that are gone or mirrored again.
    fn forget(&mut self, round: &Round<'_>, copied: &Extents) {
        let exists = |topic: &str| round.metadata.topics.contains_key(topic);
        let is_kept = |topic: &str| exists(topic) && !is_mirrored(copied, topic);
        // A topic that only seemed to be mirrored is then read anew, as at first sight.
        let is_dropped = |topic: &str| self.topics.contains_key(topic) && !is_kept(topic);
        self.ends.retain(|partition, _| exists(&partition.topic) && !is_dropped(&partition.topic));
        self.topics.retain(|topic, _| is_kept(topic));
        self.errors.retain(|topic, _| self.topics.contains_key(topic));
        self.unread.retain(|partition, _| self.topics.contains_key(&*partition.topic));
        for writes in self.topics.values_mut() {
            writes.last.is_current = false;
            writes.per_second = None;
            for producer in writes.producers.values_mut() {
                producer.last.is_current = false;
                producer.per_second = None;
            }
        }
    }

    async fn read_batches(
        &mut self,
        round: &Round<'_>,
        grown: &mut BTreeMap<TopicPartition, Growth>,
    ) {
        let topics = &mut self.topics;
        let failed = &mut self.errors;
        let visit = |partition: &TopicPartition, batch: &Batch<'_>| {
            failed.remove(&*partition.topic);
            let Some(writes) = topics.get_mut(&*partition.topic) else { return };
            let id = batch.producer_id().known();
            if id.is_some_and(is_of_replay) {
                grown.get_mut(partition).into_iter().for_each(|it| it.is_replayed = true);
                return;
            }
            let mut made = LastUse::at(batch.max_timestamp());
            // A producer chooses its timestamps, and may put them in the future.
            made.time = made.time.min(Some(round.now));
            let is_of_client = !batch.is_control() || batch.control() == Some(Control::Commit);
            if !is_of_client {
                let run = writes.markers.entry(partition.partition).or_default();
                let start =
                    if run.end == batch.base_offset() { run.start } else { batch.base_offset() };
                *run = start..batch.next_offset();
            }
            if let Some(growth) =
                grown.get_mut(partition).filter(|it| batch.last_offset() >= it.offsets.start)
            {
                made = LastUse::current(round.now);
                if !is_of_client {
                    growth.other_markers += 1;
                } else if batch.is_control() {
                    growth.commit_markers += 1;
                } else {
                    *growth.records.entry(id).or_default() += i64::from(batch.record_count());
                }
            }
            if is_of_client {
                writes.last.add(made);
                writes.producers.entry(id).or_default().last.add(made);
            }
        };
        for (partition, error) in reader::read(round, &mut self.unread, visit).await {
            self.unread.remove(&partition);
            self.errors.insert(partition.topic.to_string(), error);
        }
    }

    /// The growth gives a topic's rate. The samples say which part of it is markers, and which is
    /// each producer's.
    fn add_rates(&mut self, round: &Round<'_>, grown: BTreeMap<TopicPartition, Growth>) {
        let grown = Vec::from_iter(grown);
        for partitions in grown.chunk_by(|a, b| a.0.topic == b.0.topic) {
            let Some(writes) = self.topics.get_mut(&*partitions[0].0.topic) else { continue };
            // A client's write among these would end the replay, and the account reports that.
            let growths = || partitions.iter().map(|(_, growth)| growth);
            if growths().any(|it| it.is_replayed) && growths().all(|it| it.records.is_empty()) {
                continue;
            }
            let mut rate = 0.0;
            let mut sampled_rate = 0.0;
            let mut shares = BTreeMap::<_, f64>::new();
            for (_, growth) in partitions {
                let offsets = growth.offsets.end - growth.offsets.start;
                if offsets > growth.other_markers {
                    writes.last.add(LastUse::current(round.now));
                }
                let own_rate = offsets as f64 / growth.seconds;
                rate += own_rate;
                let markers = growth.commit_markers + growth.other_markers;
                let read = growth.records.values().sum::<i64>() + markers;
                if read <= 0 {
                    continue;
                }
                sampled_rate += own_rate;
                for (id, records) in &growth.records {
                    *shares.entry(*id).or_default() += own_rate * *records as f64 / read as f64;
                }
            }
            if sampled_rate == 0.0 {
                writes.per_second = Some(rate);
                continue;
            }
            let scale = rate / sampled_rate;
            writes.per_second = Some(shares.values().fold(0.0, |sum, it| sum + it * scale));
            for (id, share) in shares {
                writes.producers.entry(id).or_default().per_second = Some(share * scale);
            }
        }
    }

    /// From Kafka 2.8 on, a leader knows each producer with an id, also one that a sample misses.
    async fn ask_leaders(
        &mut self,
        round: &Round<'_>,
        partitions: Vec<TopicPartition>,
        copied: &Extents,
    ) {
        for (partition, producers) in round.cluster.client.describe_producers(&partitions).await {
            let Some(writes) = self.topics.get_mut(&*partition.topic) else { continue };
            // A rollback writes to the source with producer ids of its own.
            if copied.get(&partition).is_some_and(|own| own.start > Offset(0)) {
                continue;
            }
            for it in producers.into_iter().flatten().filter(|it| !is_of_replay(it.id)) {
                let made = LastUse::at(it.last_timestamp.min(round.now));
                writes.producers.entry(Some(it.id)).or_default().last.add(made);
            }
        }
    }

    fn explain(&self, round: &Round<'_>) {
        let (denied, failed): (Vec<_>, Vec<_>) = self.errors.iter().partition(|it| is_denied(it.1));
        let what = "producers and the time of the last write are unknown for";
        if !denied.is_empty() {
            let topics = some_of(denied.iter().map(|it| it.0));
            round.gap(Cause::Denied, format!("{what} {topics}; grant this client Read on them"));
        }
        // Their growth shows all the same, so no writer goes unnoticed.
        if let Some((_, error)) = failed.first() {
            let topics = some_of(failed.iter().map(|it| it.0));
            round.gap(Cause::Limit, format!("{what} {topics}: {error}"));
        }
        let unread: BTreeSet<_> = self.unread.keys().map(|partition| &*partition.topic).collect();
        if !unread.is_empty() {
            let topics = some_of(unread);
            round.gap(Cause::Limit, format!("the latest batches of {topics} are not all read yet, so producers may be missing"));
        }
    }
}

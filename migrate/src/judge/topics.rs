//! Topics and partitions: each is copied to its end, and the source has nothing more.

use std::collections::BTreeSet;

use ferry_wire::mirror::MirrorState;
use ferry_wire::{Timestamp, TopicPartition};

use super::cleanup::Cleanup;
use super::facts::{ClusterFacts, Facts, Topic};
use super::progress::{UNMIRRORED, VANISHED, at_rest, unequal_ends};
use super::query::{Occasion, Stage};
use super::{Draft, Kind, Pair, Status, mirror_back};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Cut, TopicIds};
use crate::words::count;

pub(super) fn judge(
    draft: &mut Draft<'_>,
    source: &ClusterFacts,
    destination: &ClusterFacts,
    facts: &Facts,
) {
    let none = BTreeSet::new();
    let hidden = source.hidden.as_ref().unwrap_or(&none);
    if let Some(unseen) = source.hidden.as_ref().err().filter(|_| draft.query.is_about_a_copy()) {
        let what = format!("topics and groups may be hidden from this client: {}", unseen.why);
        let is_open = draft.open(Kind::Topic, Code::Hidden, Finding::new(what).about("source"));
        draft.account.may_pass |= is_open && unseen.is_passing;
    }
    let listed = source.topics.keys().chain(hidden).map(String::as_str);
    let mirrored = draft.mirror.partitions.keys().map(|partition| &*partition.topic);
    let names: BTreeSet<_> = listed.chain(mirrored).chain(draft.query.cut_topics()).collect();
    for name in names {
        let finding = |what: &str| Finding::of_topic(name, what);
        match (draft.stage(name), source.topics.get(name)) {
            (Stage::Outside, _) => {}
            (Stage::Excluded(_), None) if !hidden.contains(name) => {}
            (Stage::Excluded(why), _) => draft.left_out(Kind::Topic, Code::Excluded, finding(&why)),
            _ if hidden.contains(name) => {
                let what = "the source stores it, but hides it from this client";
                draft.open(Kind::Topic, Code::Hidden, finding(what));
            }
            (Stage::Waiting, _) => {
                draft.left_out(Kind::Topic, Code::Waiting, finding("waits for a later step"));
            }
            (Stage::RolledBack, _) => {
                draft.account.remark("rolled back, and so used on the source", name);
                let what = "was rolled back, and waits to be moved again";
                draft.left_out(Kind::Topic, Code::Waiting, finding(what));
            }
            (_, Some(Err(unseen))) => draft.unseen(Kind::Topic, unseen, |why| finding(&why)),
            (Stage::Cut, None) => retired(draft, name, destination),
            (_, None) => _ = draft.open(Kind::Topic, Code::TopicVanished, finding(VANISHED)),
            (Stage::Missed | Stage::Copying, Some(Ok(topic)))
                if !draft.mirror.has(name)
                    && facts.replayed.contains_key(&TopicPartition::new(name, 0)) =>
            {
                let before = draft.account.items.len();
                for index in (0..).take(topic.partitions) {
                    mirror_back::judge(draft, facts, &TopicPartition::new(name, index));
                }
                if draft.account.items.len() == before {
                    let what = "was made on the destination, and is mirrored back";
                    draft.moved(Kind::Topic, Code::Returned, finding(what));
                }
            }
            (Stage::Missed, _) if draft.mirror.has(name) => {
                let what = "is selected, but no wave has taken it, so its copy is read-only";
                draft.open(Kind::Topic, Code::NotMoved, finding(what));
            }
            (Stage::Missed, _) => _ = draft.open(Kind::Topic, Code::NotMoved, finding(UNMIRRORED)),
            (stage, Some(Ok(topic))) => {
                TopicJudge { source, destination, facts }.topic(draft, name, topic, &stage);
            }
        }
    }
    losses(draft);
}

/// After the stop, deleting a topic from the source is part of retiring it. That settles nothing
/// which was open, and the destination must still have the topic.
fn retired(draft: &mut Draft<'_>, name: &str, destination: &ClusterFacts) {
    let query = draft.query;
    let finding = |what: &str| Finding::of_topic(name, what);
    for (partition, late) in query.history.late_writes.iter().filter(|(it, _)| *it.topic == *name) {
        let mut lost = late.finding(partition);
        lost.message += ", and the source has since deleted the topic";
        draft.open(Kind::Partition, Code::WrittenAfterCut, lost);
    }
    let at_cut = query.cutover_of(name).and_then(|it| it.agreed.topic_ids.get(name));
    let is_replaced = |copy: &Topic| {
        let now = TopicIds { source: None, destination: copy.id.map(|id| id.to_string()) };
        at_cut.is_some_and(|ids| ids.replaced(&now).is_some())
    };
    match destination.topics.get(name) {
        Some(Err(unseen)) => draft.unseen(Kind::Topic, unseen, |why| finding(&why)),
        Some(Ok(copy)) if !is_replaced(copy) => {
            draft.account.remark("migrated, but no longer on the source to compare", name);
            draft.moved(Kind::Topic, Code::Retired, finding("is no longer on the source"));
        }
        _ => {
            _ = draft.open(
                Kind::Topic,
                Code::TopicMissing,
                finding("has been deleted on both clusters"),
            )
        }
    }
}

/// The source deleted these itself, or the operator agreed to their loss, so they are no finding.
fn losses(draft: &mut Draft<'_>) {
    let query = draft.query;
    let judged = query.history.parts().filter(|(wave, _)| query.focus.takes(wave.as_ref()));
    let recorded = judged.filter_map(|(_, it)| it.promotion()).flat_map(|stop| stop.losses.clone());
    let losses = draft.mirror.losses_in(|topic| draft.stage(topic).is_compared());
    draft.account.warnings.extend(recorded.chain(losses));
}

struct TopicJudge<'a> {
    source: &'a ClusterFacts,
    destination: &'a ClusterFacts,
    facts: &'a Facts,
}

impl TopicJudge<'_> {
    fn topic(&self, draft: &mut Draft<'_>, name: &str, original: &Topic, stage: &Stage) {
        let finding = |what: &str| Finding::of_topic(name, what);
        if *stage != Stage::Cut && !draft.mirror.has(name) {
            draft.open(Kind::Topic, Code::NotMoved, finding(UNMIRRORED));
            return;
        }
        if *stage == Stage::Cut && draft.query.is_stopped_elsewhere(name) {
            let what = "was stopped outside this playbook, so it is writable and no longer copied";
            draft.open(Kind::Topic, Code::NotCopying, finding(what));
            return;
        }
        let copy = match self.destination.topics.get(name) {
            Some(Ok(copy)) => Some(copy),
            Some(Err(unseen)) => return draft.unseen(Kind::Topic, unseen, |why| finding(&why)),
            None => None,
        };
        let text = |topic: &Topic| topic.id.map(|id| id.to_string());
        let ids = TopicIds { source: text(original), destination: copy.and_then(text) };
        let at_cut = draft.query.cutover_of(name).and_then(|it| it.agreed.topic_ids.get(name));
        if let Some(side) = at_cut.filter(|_| *stage == Stage::Cut).and_then(|it| it.replaced(&ids))
        {
            let what = format!("was deleted and made again on the {side} after the cut");
            draft.open(Kind::Topic, Code::TopicReplaced, finding(&what));
            return;
        }
        if *stage != Stage::Cut {
            draft.account.agreed.topic_ids.insert(name.to_owned(), ids);
        }

        let before = draft.account.items.len();
        for index in (0..).take(original.partitions) {
            let partition = TopicPartition::new(name, index);
            self.partition(draft, &partition, stage, copy.map_or(0, |copy| copy.partitions));
        }
        let partitions = &draft.account.items[before..];
        if partitions.iter().all(|item| item.status == Status::Moved) {
            let (code, what) = match stage {
                Stage::Copying => (Code::Mirrored, "is mirrored"),
                _ => (Code::Copied, "is copied"),
            };
            let size = count(original.partitions, "partition");
            draft.moved(Kind::Topic, code, finding(&format!("{what}, with {size}")));
        }
    }

    fn partition(
        &self,
        draft: &mut Draft<'_>,
        topic_partition: &TopicPartition,
        stage: &Stage,
        copies: usize,
    ) {
        let finding = |what: String| Finding::of_partition(topic_partition, what);
        let cut = draft.query.cut(topic_partition, draft.mirror);
        let is_mirrored =
            *stage != Stage::Cut && draft.mirror.partitions.contains_key(topic_partition);
        let source = self.source.bounds.get(topic_partition);
        let destination = self.destination.bounds.get(topic_partition);
        let before = draft.account.items.len();
        let is_replayed = mirror_back::judge(draft, self.facts, topic_partition);
        let is_sound = draft.account.items.len() == before;
        if cut.is_none() && is_replayed {
            if is_sound {
                let what = "was added on the destination, and is mirrored back".to_owned();
                draft.moved(Kind::Partition, Code::Returned, finding(what));
            }
            return;
        }
        if cut.is_none() && !is_mirrored {
            // Both sides were given the same new partition, and only the new cluster's is in use.
            if matches!(source, Some(Ok(it)) if it.written.0 == 0)
                && (topic_partition.partition as usize) < copies
            {
                draft.moved(Kind::Partition, Code::Equal, finding("is empty on the source".into()));
            } else {
                let what = if *stage == Stage::Cut {
                    "was added on the source after the cut, and no other wave can take it; roll this one back, and move it again"
                } else {
                    "is not mirrored"
                };
                draft.open(Kind::Partition, Code::NotMoved, finding(what.into()));
            }
            return;
        }
        let pair = match (source, destination) {
            (Some(Ok(source)), Some(Ok(destination))) => {
                Pair { source: *source, destination: *destination, cut }
            }
            (Some(Err(unseen)), _) | (_, Some(Err(unseen))) => {
                return draft.unseen(Kind::Partition, unseen, finding);
            }
            _ => {
                let what = "is gone from the destination, or hidden there".to_owned();
                draft.open(Kind::Partition, Code::TopicMissing, finding(what));
                return;
            }
        };
        draft.account.pairs.insert(topic_partition.clone(), pair);

        let mut faults = match &cut {
            Some(cut) => self.after_cut(draft, topic_partition, &pair, cut),
            None => before_cut(draft, topic_partition, &pair, stage),
        };
        if let Some(difference) = draft.query.history.differences.get(topic_partition) {
            faults.push((Code::RecordsDiffer, difference.finding(topic_partition)));
        }
        // While the copy runs, the mirror settles this doubt by itself.
        let is_in_doubt =
            draft.mirror.partitions.get(topic_partition).is_some_and(|it| it.may_miss_tombstones);
        if is_in_doubt && *stage != Stage::Copying {
            let what = "its keys have not been compared with the source's, so it may keep one that \
                        the source has deleted";
            faults.push((Code::TombstoneMissed, finding(what.to_owned())));
        }
        if faults.is_empty() && is_sound {
            let (code, what) = match cut {
                Some(cut) => (Code::Copied, format!("copied up to the cut at {}", cut.copied)),
                None => {
                    let copied = pair.destination.end;
                    let end = pair.source.end;
                    (Code::Mirrored, format!("copied up to {copied}; the source ends at {end}"))
                }
            };
            draft.moved(Kind::Partition, code, finding(what));
        }
        for (code, fault) in faults {
            draft.open(Kind::Partition, code, fault);
        }
    }

    fn after_cut(
        &self,
        draft: &mut Draft<'_>,
        partition: &TopicPartition,
        pair: &Pair,
        cut: &Cut,
    ) -> Vec<(Code, Finding)> {
        let Pair { source, destination, .. } = pair;
        let mut faults =
            Vec::from_iter(short_of_cut(partition, cut).map(|it| (Code::NeverCopied, it)));
        let shrunk = |side, end, had| {
            Finding::at(partition, end, format!("the {side} now ends here, but once reached {had}"))
        };
        let reached = cut.offset().max(cut.copied);
        if destination.written < cut.copied {
            faults.push((
                Code::RecordsMissing,
                shrunk("destination", destination.written, cut.copied),
            ));
        } else if source.written < reached {
            faults.push((Code::TopicReplaced, shrunk("source", source.written, reached)));
        } else {
            faults.extend(self.replaced(partition, pair, cut).map(|it| (Code::TopicReplaced, it)));
        }

        let more = source.written - cut.offset();
        let Facts { only_aborted, replayed, .. } = self.facts;
        if more > 0 && !only_aborted.contains(partition) && !replayed.contains_key(partition) {
            let what = match cut.source {
                Some(_) => format!("{} written to the source after the cut", were(more)),
                None => format!(
                    "the copy was cut here, but the source has {} more",
                    count(more, "offset")
                ),
            };
            faults.push((Code::WrittenAfterCut, Finding::at(partition, cut.offset(), what)));
        }
        if source.stable < cut.copied.min(source.end) {
            let what = "this transaction is still open on the source, but the stop aborted it; if \
                        it commits, the destination lacks its records";
            draft.warn(Finding::at(partition, source.stable, what).message);
        }
        match dropped(partition, pair) {
            Some(it) if self.is_too_early(draft, partition) => {
                faults.push((Code::RecordsMissing, it))
            }
            Some(it) => draft.warn(it.message),
            None => {}
        }
        faults
    }

    /// Whether no setting of the destination explains that it has dropped the source's oldest
    /// record. In a check, `verify_data` reads that record and judges this.
    fn is_too_early(&self, draft: &Draft<'_>, partition: &TopicPartition) -> bool {
        let leaders =
            self.destination.configs.get(&*partition.topic).and_then(|it| it.as_ref().ok());
        let Some(configs) = leaders.and_then(|it| it.values().next()) else { return false };
        // Only the destination's settings decide what it may drop.
        let cleanup = Cleanup::new(&partition.topic, configs, configs);
        let oldest = self.source.first_records.get(partition).map(|(_, time)| *time);
        draft.query.occasion != Occasion::Check
            && !cleanup.may_drop_anything
            && !cleanup.has_expired_by(Timestamp::from(draft.account.time), oldest)
    }

    /// Without topic ids, a topic that was made again and is as long as before shows by its times.
    fn replaced(&self, partition: &TopicPartition, pair: &Pair, cut: &Cut) -> Option<Finding> {
        self.source.topics.get(&*partition.topic)?.as_ref().ok().filter(|it| it.id.is_none())?;
        let firsts = self
            .source
            .first_records
            .get(partition)
            .zip(self.destination.first_records.get(partition));
        if let Some(((at, ours), (other, theirs))) = firsts
            && at == other
            && ours != theirs
            && *at < cut.copied
        {
            let what = "the two records here have different times, so the topic was made again";
            return Some(Finding::at(partition, *at, what));
        }
        let newer = (*self.source.first_since_cut.get(partition)?)?;
        let copied = *self.destination.first_since_cut.get(partition)?;
        let should_be_copied = pair.destination.start <= newer && newer < cut.copied;
        let what = "the source's record here is newer than the cut, so the topic was made again";
        (should_be_copied && copied.is_none_or(|at| at > newer))
            .then(|| Finding::at(partition, newer, what))
    }
}

fn before_cut(
    draft: &mut Draft<'_>,
    partition: &TopicPartition,
    pair: &Pair,
    stage: &Stage,
) -> Vec<(Code, Finding)> {
    let copy = &draft.mirror.partitions[partition];
    let may_rest = draft.query.occasion == Occasion::Check || draft.is_paused(&partition.topic);
    let halt = match (&copy.error_message, copy.state) {
        (Some(error), state) => Some(format!("{state}: {error}")),
        (None, MirrorState::Mirroring) => None,
        (None, _) if may_rest => None,
        (None, state) => Some(at_rest(state)),
    };
    if let Some(halt) = halt {
        draft.account.may_pass |= !copy.needs_operator && copy.state != MirrorState::Paused;
        return vec![(Code::NotCopying, Finding::of_partition(partition, halt))];
    }
    let mut faults = Vec::from_iter(dropped(partition, pair).map(|it| (Code::RecordsMissing, it)));
    let written = pair.source.written;
    let copied = pair.destination.end;
    if *stage == Stage::Promoting || copied > written {
        let code = if copied > written { Code::RecordsDiffer } else { Code::Behind };
        faults.extend(unequal_ends(partition, written, copied).map(|it| (code, it)));
    }
    faults
}

fn dropped(partition: &TopicPartition, pair: &Pair) -> Option<Finding> {
    let end = pair.cut.map_or(pair.source.end, |cut| cut.copied);
    let dropped = pair.destination.start.min(end) - pair.source.start;
    let what = format!(
        "the destination has dropped {} that the source still has",
        count(dropped, "offset")
    );
    (dropped > 0).then(|| Finding::at(partition, pair.source.start, what))
}

/// What a forced stop left behind.
pub fn short_of_cut(partition: &TopicPartition, cut: &Cut) -> Option<Finding> {
    let missing = cut.offset() - cut.copied;
    let what = format!("{} never copied, from here to the cut at {}", were(missing), cut.offset());
    (missing > 0).then(|| Finding::at(partition, cut.copied, what))
}

fn were(offsets: i64) -> String {
    format!("{} {}", count(offsets, "offset"), if offsets == 1 { "was" } else { "were" })
}

//! Groups: each resumes on the destination where it stopped on the source.

use std::collections::{BTreeMap, BTreeSet};

use ferry_client::GroupType;
use ferry_wire::{Offset, TopicPartition};

use super::facts::{self, ClusterFacts, Group, Seen};
use super::query::{Occasion, Stage};
use super::{Draft, Kind, Pair};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::position;

/// What is known about one group in one partition.
#[derive(Debug, Clone, Copy)]
struct Evidence {
    /// The group's position on the source. It is the one at the cut, if that was recorded.
    source: Offset,
    /// The group's position on the destination when it was handed over, if it had one and that was
    /// recorded.
    handed_over: Option<Offset>,
    now: Option<Offset>,
    /// Consumers have joined the group on the destination. A sync alone leaves no such trace.
    has_joined: bool,
    pair: Pair,
}

#[derive(Debug, PartialEq)]
enum Judgement {
    Equal,
    /// Equal when it was handed over, and consumers have read on since.
    MovedOn,
    /// The source's offset lies outside the copy, and the destination has the nearest one.
    Clamped,
    Missing,
    Behind(Offset),
    /// The destination has dropped records that the group has yet to read, and the source has.
    Skips,
    /// Equal when it was handed over, and ahead now. That is a consumer that assigns its own
    /// partitions, or someone's reset.
    AheadUnjoined(Offset),
    Differs(String),
}

const UNJOINED: &str = "though no consumer has joined there, so records would be skipped";

fn compare(evidence: Evidence) -> Judgement {
    let Evidence { source, handed_over, now, has_joined, pair } = evidence;
    let Some(now) = now else { return Judgement::Missing };
    let copy_end = pair.cut.map_or(pair.destination.end, |cut| cut.copied);
    // The log start may have moved since the sync, so any offset up to it can be that clamp.
    let is_clamp = |offset: Offset| {
        (copy_end < source && offset == copy_end)
            || (source < offset && offset <= pair.destination.start)
    };
    let unread_from = if is_clamp(now) { source } else { now.max(source) };
    if unread_from.max(pair.source.start) < pair.destination.start.min(copy_end) {
        return Judgement::Skips;
    }
    let differs = |effect: &str| Judgement::Differs(format!("the destination has {now}, {effect}"));
    if is_clamp(now) {
        return Judgement::Clamped;
    } else if now == source {
        return Judgement::Equal;
    } else if now < source.min(copy_end) {
        return Judgement::Behind(now);
    } else if now > pair.destination.end {
        return differs("which is past the end of its log");
    }
    // Consumers that assign their own partitions never join. They show once they have passed a
    // record written after the stop.
    let has_read_new_records = pair.cut.is_some() && now > copy_end;
    if !has_joined && !has_read_new_records {
        if handed_over == Some(source) {
            return Judgement::AheadUnjoined(now);
        }
        return differs(UNJOINED);
    }
    match handed_over {
        Some(then) if then == source => Judgement::MovedOn,
        Some(then) if is_clamp(then) => Judgement::Clamped,
        Some(then) if then < source => Judgement::Differs(format!(
            "the destination had {then} at the stop, so consumers have read records again"
        )),
        Some(then) => Judgement::Differs(format!(
            "the destination had {then} at the stop, so consumers have skipped records"
        )),
        None => {
            differs("from consumers that were not seen to begin here, so records may be skipped")
        }
    }
}

pub(super) fn judge(draft: &mut Draft<'_>, source: &ClusterFacts, destination: &ClusterFacts) {
    if !draft.query.is_about_a_copy() {
        return;
    }
    let (Some(originals), Some(copies)) = (
        listed(draft, "source", &source.groups),
        listed(draft, "destination", &destination.groups),
    ) else {
        return;
    };
    let at_cuts = draft.query.history.stops().filter_map(|stop| stop.source_positions.as_ref());
    let late = draft.query.history.late_commits.keys();
    let names: BTreeSet<_> =
        originals.keys().chain(at_cuts.flat_map(|it| it.keys())).chain(late).collect();
    let absent = Ok(Group::default());
    for name in names {
        let finding = |what: &str| Finding::of_group(name, what);
        let original = originals.get(name);
        let copy = copies.get(name).unwrap_or(&absent);
        if let Some(Ok(group)) = original {
            if facts::is_own_group(name, &group.description) {
                continue;
            }
            let mut cut = draft.query.cut_topics();
            if !group.description.members.is_empty()
                && cut.any(|it| group.description.may_consume(it))
            {
                draft.account.stragglers.insert(name.clone());
            }
        }
        match (original.unwrap_or(&absent), copy) {
            _ if !draft.query.playbook.selects_group(name) && draft.account.is_partial => {}
            _ if !draft.query.playbook.selects_group(name) => {
                draft.left_out(Kind::Group, Code::Excluded, finding("is not selected by `groups`"));
            }
            (Err(unseen), _) | (_, Err(unseen)) => {
                draft.unseen(Kind::Group, unseen, |why| finding(&why));
            }
            (Ok(group), _) if shares_a_topic(draft, group) => {
                let what =
                    "is a share group, which Ferry does not serve, so its positions stay behind";
                draft.open(Kind::Group, Code::Unsupported, finding(what));
            }
            (Ok(group), Ok(copy)) => {
                GroupPair { name, original: group, copy, is_listed: original.is_some() }
                    .judge(draft);
            }
        }
    }
}

/// Whether it is a share group that reads a topic of this migration.
fn shares_a_topic(draft: &Draft<'_>, group: &Group) -> bool {
    let is_ours = |topic: &String| draft.stage(topic).is_selected();
    group.description.group_type == GroupType::Share
        && group.description.share_topics.iter().any(is_ours)
}

fn listed<'a>(
    draft: &mut Draft<'_>,
    side: &str,
    groups: &'a Seen<BTreeMap<String, Seen<Group>>>,
) -> Option<&'a BTreeMap<String, Seen<Group>>> {
    let subject = format!("the {side}'s groups");
    let finding = |why| Finding::new(format!("{subject} {why}")).about(&subject);
    groups.as_ref().inspect_err(|unseen| draft.unseen(Kind::Group, unseen, finding)).ok()
}

struct GroupPair<'a> {
    name: &'a str,
    original: &'a Group,
    copy: &'a Group,
    /// The source still has the group.
    is_listed: bool,
}

impl GroupPair<'_> {
    fn judge(&self, draft: &mut Draft<'_>) {
        let stops = draft.query.history.stops();
        let at_cuts = stops.filter_map(|stop| stop.source_positions.as_ref()?.get(self.name));
        let all = [&self.original.positions, &self.copy.positions].into_iter().chain(at_cuts);
        let late = draft.query.history.late_commits.get(self.name);
        let partitions: BTreeSet<_> =
            all.chain(late).flat_map(|positions| positions.keys()).collect();
        let before = draft.account.items.len();
        for partition in partitions {
            if let Some(pair) = draft.account.pairs.get(partition).copied() {
                self.position(draft, partition, pair);
            }
        }
        if draft.account.items.len() == before && self.is_listed && !draft.account.is_partial {
            let what = "has no position in the topics that were compared";
            draft.left_out(Kind::Group, Code::Excluded, Finding::of_group(self.name, what));
        }
    }

    fn position(&self, draft: &mut Draft<'_>, partition: &TopicPartition, mut pair: Pair) {
        let group = self.name;
        let cutover = draft.query.cutover_of(&partition.topic);
        let finding = |offset, what: &str| Finding::at(partition, offset, what).in_group(group);
        let now = self.copy.positions.get(partition).map(|it| it.0);
        // To delete the group on the source does not undo a commit that was seen there.
        let late = position(&draft.query.history.late_commits, group, partition);
        let on_source = self
            .original
            .positions
            .get(partition)
            .map(|it| it.0)
            .or(late.filter(|it| now < Some(*it)));
        let stop = cutover.and_then(|it| it.stop.as_ref());
        let moved = cutover.and_then(|it| position(&it.moved_groups, group, partition));
        let at_stop = stop.and_then(|it| position(&it.destination_positions, group, partition));
        let at_cut = stop.and_then(|it| it.source_positions.as_ref());
        let mut expected = at_cut.map_or(on_source, |it| position(it, group, partition));

        if let Some(later) = on_source.filter(|_| on_source != expected) {
            if now != on_source {
                let before = expected.map_or("none".into(), |offset| offset.to_string());
                let what = format!("committed on the source after the cut, when it had {before}");
                if draft.query.is_idle_group(group) {
                    let what = format!("{what}, but `idle_groups` lists it");
                    return draft.left_out(Kind::Group, Code::Excluded, finding(later, &what));
                }
                draft.open(Kind::Group, Code::CommittedAfterCut, finding(later, &what));
                return;
            }
            expected = on_source;
        }
        let Some(source) = expected else {
            // With no position, a consumer of the source would begin where its own settings say.
            let has_moved = cutover.is_some_and(|it| it.moved_groups.contains_key(group));
            let stray = if pair.cut.is_some() { at_stop.and(now) } else { now };
            if let Some(stray) = stray.filter(|_| self.is_in_use_on_source() && !has_moved) {
                let what = "only the destination has this position, so records may be skipped";
                draft.open(Kind::Group, Code::PositionDiffers, finding(stray, what));
            }
            return;
        };
        let has_joined = moved.is_some() || !self.copy.description.protocol_type.is_empty();
        // A running Streams application deletes what it has committed, also between two of our looks.
        let topic = partition.topic.strip_prefix(group).filter(|_| has_joined && moved.is_some());
        if topic.is_some_and(|rest| rest.starts_with('-') && rest.ends_with("-repartition")) {
            pair.destination.start = pair.destination.start.min(source);
        }
        let evidence = Evidence { source, handed_over: moved.or(at_stop), now, has_joined, pair };
        let at_source = |what: &str| finding(source, what);
        let but = |how: &str| at_source(&format!("this is the source's position, but {how}"));
        match compare(evidence) {
            Judgement::Equal => {
                draft.moved(Kind::Group, Code::Equal, at_source("equal on both sides"))
            }
            Judgement::MovedOn => {
                let what = "equal when the group moved; its consumers have read on since";
                draft.moved(Kind::Group, Code::MovedOn, at_source(what));
            }
            Judgement::Clamped => {
                let what = "outside the copied log, so the destination has the nearest position";
                if pair.cut.is_some() {
                    draft.account.remark(
                        "groups stood outside the copied log, and were clamped to it",
                        group,
                    );
                }
                draft.moved(Kind::Group, Code::Clamped, at_source(what));
            }
            Judgement::Missing if on_source.is_none() => {
                draft.moved(
                    Kind::Group,
                    Code::Retired,
                    at_source("has since gone from both sides"),
                );
            }
            Judgement::Missing if draft.is_paused(&partition.topic) => {
                draft.left_out(
                    Kind::Group,
                    Code::Waiting,
                    at_source("waits for the paused mirror"),
                );
            }
            Judgement::Missing => {
                let what = "the destination has no committed offset";
                draft.open(Kind::Group, Code::PositionMissing, but(what));
            }
            Judgement::Behind(now) if self.may_trail(draft, partition) => {
                let what = format!("the destination has {now}, and follows with each sync");
                draft.moved(Kind::Group, Code::Mirrored, at_source(&what));
            }
            Judgement::Behind(now) => {
                let how =
                    format!("the destination has {now}, so consumers would read records again");
                draft.open(Kind::Group, Code::PositionDiffers, but(&how));
            }
            Judgement::AheadUnjoined(now) => {
                let finding = but(&format!("the destination has {now}, {UNJOINED}"));
                draft.changed_on_destination(Kind::Group, Code::PositionDiffers, finding);
            }
            Judgement::Skips => {
                let how =
                    "the destination has dropped unread records that only the source still has";
                draft.open(Kind::Group, Code::UnreadDropped, but(how));
            }
            Judgement::Differs(how) => {
                _ = draft.open(Kind::Group, Code::PositionDiffers, but(&how))
            }
        }
    }

    /// A group that only the destination has is someone's experiment, and harms nobody.
    fn is_in_use_on_source(&self) -> bool {
        !self.original.positions.is_empty() || !self.original.description.members.is_empty()
    }

    /// Until the promotion, a position is as old as the last sync.
    fn may_trail(&self, draft: &Draft<'_>, partition: &TopicPartition) -> bool {
        match (draft.stage(&partition.topic), draft.query.occasion) {
            (Stage::Copying, Occasion::Check) => {
                self.original.description.may_consume(&partition.topic)
            }
            (stage, _) => stage == Stage::Copying,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::{Bounds, Cut};

    /// The copy holds offsets 10 to 99, and the destination has written on to 200.
    fn compared(source: i64, at_stop: i64, now: i64, has_joined: bool) -> Judgement {
        let bounds = |end| Bounds {
            start: Offset(10),
            stable: Offset(end),
            end: Offset(end),
            written: Offset(end),
        };
        let cut = Some(Cut { source: Some(bounds(100)), copied: Offset(100) });
        compare(Evidence {
            source: Offset(source),
            handed_over: Offset(at_stop).known(),
            now: Offset(now).known(),
            has_joined,
            pair: Pair { source: bounds(100), destination: bounds(200), cut },
        })
    }

    #[test]
    fn a_position_may_advance_only_if_consumers_are_there_to_advance_it() {
        assert_eq!(compared(50, 50, 50, false), Judgement::Equal);
        assert_eq!(compared(50, 50, 60, true), Judgement::MovedOn);
        assert_eq!(compared(50, 50, 150, false), Judgement::MovedOn);
        assert_eq!(compared(5, 10, 10, false), Judgement::Clamped);
        assert_eq!(compared(120, 100, 100, false), Judgement::Clamped);
        assert_eq!(compared(5, 10, 60, true), Judgement::Clamped);
    }

    #[test]
    fn every_other_change_is_a_difference() {
        assert_eq!(compared(50, 50, 49, true), Judgement::Behind(Offset(49)));
        assert_eq!(compared(50, 50, 100, false), Judgement::AheadUnjoined(Offset(100)));
        assert_eq!(compared(50, 50, -1, true), Judgement::Missing);
        for (at_stop, now, has_joined, expected) in [
            (60, 60, false, "skipped"),
            (50, 201, true, "past the end"),
            (20, 60, true, "had 20 at the stop"),
            (70, 80, true, "had 70 at the stop"),
            (-1, 80, true, "not seen to begin"),
        ] {
            let judgement = compared(50, at_stop, now, has_joined);
            assert!(
                matches!(&judgement, Judgement::Differs(how) if how.contains(expected)),
                "{judgement:?}"
            );
        }
    }
}

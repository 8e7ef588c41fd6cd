//! Groups: each resumes on the source where it stopped on the destination.

use std::collections::BTreeSet;

use ferry_wire::{Offset, TopicPartition};

use super::{BothClusters, RollbackDraft};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Origin, Position, Return, Settled, position};
use crate::judge::Kind;
use crate::judge::facts::{self, Group};

/// What is known about one group in one partition.
#[derive(Debug, Clone, Copy)]
struct ReturnEvidence {
    /// The group's position on the destination.
    now: Offset,
    /// The offset in the source's log that corresponds to `now`.
    mapped: Offset,
    on_source: Option<Offset>,
    /// What each side had when the group was handed over, as far as that was recorded.
    then: Option<Offset>,
    then_on_source: Option<Option<Offset>>,
    /// The destination's first offset.
    start: Offset,
}

#[derive(Debug, PartialEq)]
enum ReturnJudgement {
    Carry,
    /// The group has done nothing on the destination that the source's position lacks.
    SourceStands,
    MovedOnBoth,
}

fn compare(evidence: ReturnEvidence) -> ReturnJudgement {
    let ReturnEvidence { now, mapped, on_source, then, then_on_source, start } = evidence;
    let Some(source) = on_source else { return ReturnJudgement::Carry };
    // The sync may have clamped the position, or have been old at a forced stop.
    let is_untouched = then == Some(now) && (mapped <= source || now <= start);
    match then_on_source {
        _ if is_untouched => ReturnJudgement::SourceStands,
        Some(before) if before == on_source || then == on_source => ReturnJudgement::Carry,
        Some(before) if before == Some(mapped) => ReturnJudgement::SourceStands,
        Some(_) => ReturnJudgement::MovedOnBoth,
        None if then.is_none() && mapped < source => ReturnJudgement::SourceStands,
        None => ReturnJudgement::Carry,
    }
}

pub(super) fn judge(draft: &mut RollbackDraft<'_>, sides: BothClusters<'_>) {
    let query = draft.query;
    if draft.work.promoted.is_empty() && !query.has_moved_groups() {
        return;
    }
    for (side, cluster) in [("source", sides.source), ("destination", sides.destination)] {
        if let Err(unseen) = &cluster.groups {
            let subject = format!("the {side}'s groups");
            let finding = |why| Finding::new(format!("{subject} {why}")).about(&subject);
            return draft.unseen(Kind::Group, unseen, finding);
        }
    }
    let (Ok(originals), Ok(copies)) = (&sides.source.groups, &sides.destination.groups) else {
        return;
    };
    let at_stops = query.history.stops().flat_map(|stop| stop.destination_positions.keys());
    let names: BTreeSet<_> = copies.keys().chain(at_stops).collect();
    let absent = Ok(Group::default());
    for name in names {
        let was_moved = query.history.cutovers().any(|it| it.moved_groups.contains_key(name));
        if draft.work.promoted.is_empty() && !was_moved {
            continue;
        }
        match (originals.get(name).unwrap_or(&absent), copies.get(name).unwrap_or(&absent)) {
            (_, Ok(copy)) if facts::is_own_group(name, &copy.description) => {}
            (Ok(original), Ok(copy)) => ReturningGroup { name, original, copy, sides }.judge(draft),
            (_, Ok(copy)) if !copy.positions.keys().any(|it| query.covers(&it.topic)) => {}
            (Err(unseen), _) | (_, Err(unseen)) => {
                draft.unseen(Kind::Group, unseen, |why| Finding::of_group(name, why));
            }
        }
    }
}

struct ReturningGroup<'a> {
    name: &'a str,
    original: &'a Group,
    copy: &'a Group,
    sides: BothClusters<'a>,
}

impl ReturningGroup<'_> {
    fn judge(&self, draft: &mut RollbackDraft<'_>) {
        let query = draft.query;
        for (partition, now) in self.copy.positions.iter().filter(|it| query.covers(&it.0.topic)) {
            if self.sides.mirroring.read_only.contains(&*partition.topic) {
                self.moved_early(draft, partition, now.0);
            } else if draft.work.topics.values().any(|it| it.contains_key(&*partition.topic)) {
                self.promoted(draft, partition, now.0);
            }
        }
        let at_stops = query.history.stops().map(|stop| &stop.destination_positions);
        for (partition, _) in at_stops.filter_map(|it| it.get(self.name)).flat_map(|it| it.iter()) {
            let back = draft.work.partitions.get(partition);
            if back.is_some_and(|it| it.origin == Origin::Promoted)
                && !self.copy.positions.contains_key(partition)
                && self.settled(draft, partition).is_none()
                && let Some(kept) = self.on_source(partition)
            {
                let what = "the destination has dropped its position, and the source has this one";
                draft.open(
                    Kind::Group,
                    Code::PositionNotReturned,
                    self.finding(partition, kept, what),
                );
            }
        }
    }

    fn finding(&self, partition: &TopicPartition, offset: Offset, what: &str) -> Finding {
        Finding::at(partition, offset, what).in_group(self.name)
    }

    fn on_source(&self, partition: &TopicPartition) -> Option<Offset> {
        self.original.positions.get(partition).map(|it| it.0)
    }

    fn settled(&self, draft: &RollbackDraft<'_>, partition: &TopicPartition) -> Option<Settled> {
        let settled = draft.query.history.returned.positions.get(self.name)?.get(partition);
        settled.copied().filter(|_| !draft.work.fresh.contains(partition))
    }

    fn handed_over(&self, draft: &RollbackDraft<'_>, partition: &TopicPartition) -> Option<Offset> {
        let cutovers = draft.query.history.cutovers();
        cutovers.filter_map(|it| position(&it.moved_groups, self.name, partition)).max()
    }

    /// A group of `move_groups` reads the copy, whose offsets are the source's.
    fn moved_early(&self, draft: &mut RollbackDraft<'_>, partition: &TopicPartition, now: Offset) {
        let mut cutovers = draft.query.history.cutovers();
        if !cutovers.any(|it| it.moved_groups.contains_key(self.name)) {
            return;
        }
        let finding = |what: &str| self.finding(partition, now, what);
        let then = self.handed_over(draft, partition);
        let on_source = self.on_source(partition);
        if self.copy.description.may_consume(&partition.topic) {
            let what = "was moved, and is still consumed on the destination";
            draft.open(Kind::Group, Code::StillConsumed, finding(what));
            return;
        }
        if on_source == Some(now) {
            if then != on_source {
                let moved_on = draft.work.moved_on.entry(self.name.to_owned()).or_default();
                moved_on.0.insert(partition.clone(), Position(now));
            }
            return draft.moved(Kind::Group, Code::Equal, finding("equal on both sides"));
        }
        let mapped = now;
        let then_on_source = then.map(Some);
        let start = Offset(0);
        match compare(ReturnEvidence { now, mapped, on_source, then, then_on_source, start }) {
            ReturnJudgement::Carry => self.carry(draft, partition, now, now),
            ReturnJudgement::SourceStands => {
                draft.moved(Kind::Group, Code::Unchanged, finding(STANDS))
            }
            ReturnJudgement::MovedOnBoth => self.moved_on_both(draft, partition, now),
        }
    }

    fn promoted(&self, draft: &mut RollbackDraft<'_>, partition: &TopicPartition, now: Offset) {
        let finding = |what: &str| self.finding(partition, now, what);
        let query = draft.query;
        let settled = self.settled(draft, partition);
        if let Some(settled) = settled.filter(|it| it.destination == now) {
            return self.conclude(draft, partition, settled);
        }
        let is_selected = query.playbook.selects_group(self.name);
        let before = query.baseline_of(&partition.topic).map(|it| &it.positions);
        if !is_selected && before.and_then(|it| position(it, self.name, partition)) == Some(now) {
            let what = "is not selected by `groups`, and has not moved since the cut";
            return draft.left_out(Kind::Group, finding(what));
        }
        let bounds = self.sides.destination.bounds.get(partition).and_then(|it| it.as_ref().ok());
        let back = draft.work.partitions.get(partition).zip(bounds);
        let Some((back, bounds)) = back.filter(|(back, it)| now.min(it.end) <= back.next) else {
            draft.work.groups.extend(is_selected.then(|| self.name.to_owned()));
            let what = "has read records that the source does not have";
            draft.open(Kind::Group, Code::PositionNotReturned, finding(what));
            return;
        };
        let on_source = self.on_source(partition);
        let mapped = back.position(now);
        let skipped = back.first_skipped(on_source.unwrap_or_default(), mapped);
        let target = skipped.unwrap_or(mapped);
        let judgement = compare(ReturnEvidence {
            mapped,
            start: if back.origin == Origin::Promoted { bounds.start } else { Offset::NONE },
            ..self.evidence(draft, partition, back, now, settled)
        });
        let is_unread = back.origin == Origin::Replaced && now <= bounds.start;
        let settled = match (on_source, judgement) {
            (Some(source), _) if source == mapped => {
                Settled { destination: now, source, is_rewound: false }
            }
            _ if !is_selected => {
                let what = format!(
                    "has committed on the destination, but `groups` does not select it; on the \
                     source that is {mapped}"
                );
                draft.open(Kind::Group, Code::PositionNotReturned, finding(&what));
                return;
            }
            (Some(source), judgement)
                if is_unread || judgement == ReturnJudgement::SourceStands =>
            {
                Settled { destination: now, source, is_rewound: false }
            }
            (Some(source), _) if source == target => {
                Settled { destination: now, source, is_rewound: true }
            }
            (_, ReturnJudgement::MovedOnBoth) => {
                return self.moved_on_both(draft, partition, mapped);
            }
            _ => return self.carry(draft, partition, now, target),
        };
        let of_group = draft.work.settled_positions.entry(self.name.to_owned()).or_default();
        of_group.0.insert(partition.clone(), settled);
        self.conclude(draft, partition, settled);
    }

    fn evidence(
        &self,
        draft: &RollbackDraft<'_>,
        partition: &TopicPartition,
        back: &Return,
        now: Offset,
        settled: Option<Settled>,
    ) -> ReturnEvidence {
        let cutover = draft.query.cutover_of(&partition.topic);
        let stop = cutover.and_then(|it| it.stop.as_ref());
        let at_stop = stop.and_then(|it| position(&it.destination_positions, self.name, partition));
        let moved = self.handed_over(draft, partition);
        let measured = stop.and_then(|it| it.source_positions.as_ref());
        let measured = measured.map(|it| position(it, self.name, partition)).or(moved.map(Some));
        let (then, then_on_source) = match settled {
            Some(settled) => (None, Some(Some(settled.source))),
            None => (moved.or(at_stop).filter(|_| back.origin == Origin::Promoted), measured),
        };
        let on_source = self.on_source(partition);
        ReturnEvidence { now, mapped: now, on_source, then, then_on_source, start: Offset::NONE }
    }

    fn conclude(
        &self,
        draft: &mut RollbackDraft<'_>,
        partition: &TopicPartition,
        settled: Settled,
    ) {
        let Settled { destination, source, is_rewound } = settled;
        let finding = |what: &str| self.finding(partition, destination, what);
        let mapped = draft.work.partitions.get(partition).map(|it| it.position(destination));
        if is_rewound && self.on_source(partition) < mapped {
            let what = format!(
                "resumes at {source} on the source, to read records that the destination never \
                 had, and so reads others again"
            );
            draft.open(Kind::Group, Code::PositionRewound, finding(&what));
        } else if is_rewound || mapped == Some(source) {
            draft.moved(
                Kind::Group,
                Code::Returned,
                finding(&format!("is {source} on the source")),
            );
        } else {
            draft.moved(Kind::Group, Code::Unchanged, finding(STANDS));
        }
    }

    fn carry(
        &self,
        draft: &mut RollbackDraft<'_>,
        partition: &TopicPartition,
        now: Offset,
        target: Offset,
    ) {
        let has = self.on_source(partition).map_or("none".into(), |it| it.to_string());
        let what = format!("on the source this is {target}, but it has {has}");
        draft.work.groups.insert(self.name.to_owned());
        let commits = draft.work.commits.entry(self.name.to_owned()).or_default();
        commits.0.insert(partition.clone(), Position(target));
        draft.open(Kind::Group, Code::PositionNotReturned, self.finding(partition, now, &what));
    }

    fn moved_on_both(
        &self,
        draft: &mut RollbackDraft<'_>,
        partition: &TopicPartition,
        mapped: Offset,
    ) {
        let what = format!(
            "has committed on both clusters; the source keeps this position, and the \
             destination's would be {mapped} there"
        );
        let kept = self.on_source(partition).unwrap_or_default();
        draft.open(Kind::Group, Code::PositionNotReturned, self.finding(partition, kept, &what));
    }
}

const STANDS: &str = "has not read past the source's position, which stands";

#[cfg(test)]
mod tests {
    use super::ReturnJudgement::*;
    use super::*;

    #[test]
    fn the_side_that_has_moved_decides() {
        // The destination and the source: at the handover, where -1 is unknown, and now.
        for (then, then_on_source, now, on_source, expected) in [
            (50, 50, 80, 50, Carry),
            (50, 50, 10, 50, Carry),
            (50, 50, 50, -1, Carry),
            (80, 50, 80, 50, Carry),
            (50, 50, 50, 90, SourceStands),
            (50, 50, 50, 20, SourceStands),
            (20, 50, 20, 50, SourceStands),
            (5, 2, 5, 2, SourceStands),
            (50, 50, 80, 90, MovedOnBoth),
            (50, 50, 80, 60, MovedOnBoth),
            (20, -1, 30, 50, Carry),
            (-1, -1, 80, 50, Carry),
            (-1, -1, 50, 80, SourceStands),
        ] {
            let evidence = ReturnEvidence {
                now: Offset(now),
                mapped: Offset(now),
                on_source: Offset(on_source).known(),
                then: Offset(then).known(),
                then_on_source: Offset(then_on_source).known().map(Some),
                start: Offset(5),
            };
            assert_eq!(compare(evidence), expected, "{evidence:?}");
        }
    }
}

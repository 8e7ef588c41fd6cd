//! Groups: each resumes on the source where it stopped on the destination.

use std::collections::BTreeSet;

use ferry_wire::{Offset, TopicPartition};

use super::{Books, Sides};
use crate::account::{Group, Kind};
use crate::code::Code;
use crate::failure::Finding;
use crate::journal::{Origin, Position, Return, Settled, position};
use crate::lease;

/// What is known about one group in one partition.
#[derive(Debug, Clone, Copy)]
struct Evidence {
    /// On the destination.
    now: Offset,
    /// The same place in the source's log.
    mapped: Offset,
    on_source: Option<Offset>,
    /// What each side had when the group was handed over, as far as that was recorded.
    then: Option<Offset>,
    then_on_source: Option<Option<Offset>>,
    /// The destination's first offset.
    start: Offset,
}

#[derive(Debug, PartialEq)]
enum Judgement {
    Carry,
    /// The group has done nothing on the destination that the source's position lacks.
    SourceStands,
    MovedOnBoth,
}

fn compare(evidence: Evidence) -> Judgement {
    let Evidence { now, mapped, on_source, then, then_on_source, start } = evidence;
    let Some(source) = on_source else { return Judgement::Carry };
    // The sync may have clamped the position, or have been old at a forced stop.
    let is_untouched = then == Some(now) && (mapped <= source || now <= start);
    match then_on_source {
        _ if is_untouched => Judgement::SourceStands,
        Some(before) if before == on_source || then == on_source => Judgement::Carry,
        Some(before) if before == Some(mapped) => Judgement::SourceStands,
        Some(_) => Judgement::MovedOnBoth,
        None if then.is_none() && mapped < source => Judgement::SourceStands,
        None => Judgement::Carry,
    }
}

pub(super) fn judge(books: &mut Books<'_>, sides: Sides<'_>) {
    let question = books.question;
    if books.work.promoted.is_empty() && !question.has_moved_groups() {
        return;
    }
    for (side, cluster) in [("source", sides.source), ("destination", sides.destination)] {
        if let Err(unseen) = &cluster.groups {
            let subject = format!("the {side}'s groups");
            let finding = |why| Finding::new(format!("{subject} {why}")).about(&subject);
            return books.unseen(Kind::Group, unseen, finding);
        }
    }
    let (Ok(originals), Ok(copies)) = (&sides.source.groups, &sides.destination.groups) else {
        return;
    };
    let at_stops = question.history.stops().flat_map(|stop| stop.destination_positions.keys());
    let names: BTreeSet<_> = copies.keys().chain(at_stops).collect();
    let absent = Ok(Group::default());
    for name in names {
        let was_moved = question.history.cutovers().any(|it| it.moved_groups.contains_key(name));
        if books.work.promoted.is_empty() && !was_moved {
            continue;
        }
        match (originals.get(name).unwrap_or(&absent), copies.get(name).unwrap_or(&absent)) {
            (_, Ok(copy)) if copy.description.protocol_type == lease::PROTOCOL_TYPE => {}
            (Ok(original), Ok(copy)) => Both { name, original, copy, sides }.judge(books),
            (_, Ok(copy)) if !copy.positions.keys().any(|it| question.covers(&it.topic)) => {}
            (Err(unseen), _) | (_, Err(unseen)) => {
                books.unseen(Kind::Group, unseen, |why| Finding::of_group(name, why));
            }
        }
    }
}

struct Both<'a> {
    name: &'a str,
    original: &'a Group,
    copy: &'a Group,
    sides: Sides<'a>,
}

impl Both<'_> {
    fn judge(&self, books: &mut Books<'_>) {
        let question = books.question;
        for (place, now) in self.copy.positions.iter().filter(|it| question.covers(&it.0.topic)) {
            if self.sides.mirroring.read_only.contains(&*place.topic) {
                self.moved_early(books, place, now.0);
            } else if books.work.topics.values().any(|it| it.contains_key(&*place.topic)) {
                self.promoted(books, place, now.0);
            }
        }
        let at_stops = question.history.stops().map(|stop| &stop.destination_positions);
        for (place, _) in at_stops.filter_map(|it| it.get(self.name)).flat_map(|it| it.iter()) {
            let back = books.work.partitions.get(place);
            if back.is_some_and(|it| it.origin == Origin::Promoted)
                && !self.copy.positions.contains_key(place)
                && self.settled(books, place).is_none()
                && let Some(kept) = self.on_source(place)
            {
                let what = "the destination has dropped its position, and the source has this one";
                books.open(Kind::Group, Code::PositionNotReturned, self.finding(place, kept, what));
            }
        }
    }

    fn finding(&self, place: &TopicPartition, offset: Offset, what: &str) -> Finding {
        Finding::at(place, offset, what).in_group(self.name)
    }

    fn on_source(&self, place: &TopicPartition) -> Option<Offset> {
        self.original.positions.get(place).map(|it| it.0)
    }

    fn settled(&self, books: &Books<'_>, place: &TopicPartition) -> Option<Settled> {
        let settled = books.question.history.returned.positions.get(self.name)?.get(place);
        settled.copied().filter(|_| !books.work.fresh.contains(place))
    }

    fn handed_over(&self, books: &Books<'_>, place: &TopicPartition) -> Option<Offset> {
        let cutovers = books.question.history.cutovers();
        cutovers.filter_map(|it| position(&it.moved_groups, self.name, place)).max()
    }

    /// A group of `move_groups` reads the copy, whose offsets are the source's.
    fn moved_early(&self, books: &mut Books<'_>, place: &TopicPartition, now: Offset) {
        let mut cutovers = books.question.history.cutovers();
        if !cutovers.any(|it| it.moved_groups.contains_key(self.name)) {
            return;
        }
        let finding = |what: &str| self.finding(place, now, what);
        let (then, on_source) = (self.handed_over(books, place), self.on_source(place));
        if self.copy.description.may_consume(&place.topic) {
            let what = "was moved, and is still consumed on the destination";
            books.open(Kind::Group, Code::StillConsumed, finding(what));
            return;
        }
        if on_source == Some(now) {
            if then != on_source {
                let moved_on = books.work.moved_on.entry(self.name.to_owned()).or_default();
                moved_on.0.insert(place.clone(), Position(now));
            }
            return books.moved(Kind::Group, Code::Equal, finding("equal on both sides"));
        }
        let (mapped, then_on_source, start) = (now, then.map(Some), Offset(0));
        match compare(Evidence { now, mapped, on_source, then, then_on_source, start }) {
            Judgement::Carry => self.carry(books, place, now, now),
            Judgement::SourceStands => books.moved(Kind::Group, Code::Unchanged, finding(STANDS)),
            Judgement::MovedOnBoth => self.moved_on_both(books, place, now),
        }
    }

    fn promoted(&self, books: &mut Books<'_>, place: &TopicPartition, now: Offset) {
        let finding = |what: &str| self.finding(place, now, what);
        let (question, settled) = (books.question, self.settled(books, place));
        if let Some(settled) = settled.filter(|it| it.destination == now) {
            return self.conclude(books, place, settled);
        }
        let is_selected = question.playbook.selects_group(self.name);
        let before = question.baseline_of(&place.topic).map(|it| &it.positions);
        if !is_selected && before.and_then(|it| position(it, self.name, place)) == Some(now) {
            let what = "is not selected by `groups`, and has not moved since the cut";
            return books.left_out(Kind::Group, finding(what));
        }
        let bounds = self.sides.destination.bounds.get(place).and_then(|it| it.as_ref().ok());
        let back = books.work.partitions.get(place).zip(bounds);
        let Some((back, bounds)) = back.filter(|(back, it)| now.min(it.end) <= back.next) else {
            books.work.groups.extend(is_selected.then(|| self.name.to_owned()));
            let what = "has read records that the source does not have";
            books.open(Kind::Group, Code::PositionNotReturned, finding(what));
            return;
        };
        let on_source = self.on_source(place);
        let mapped = back.position(now);
        let skipped = back.first_skipped(on_source.unwrap_or_default(), mapped);
        let target = skipped.unwrap_or(mapped);
        let judgement = compare(Evidence {
            mapped,
            start: if back.origin == Origin::Promoted { bounds.start } else { Offset::NONE },
            ..self.evidence(books, place, back, now, settled)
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
                books.open(Kind::Group, Code::PositionNotReturned, finding(&what));
                return;
            }
            (Some(source), judgement) if is_unread || judgement == Judgement::SourceStands => {
                Settled { destination: now, source, is_rewound: false }
            }
            (Some(source), _) if source == target => {
                Settled { destination: now, source, is_rewound: true }
            }
            (_, Judgement::MovedOnBoth) => return self.moved_on_both(books, place, mapped),
            _ => return self.carry(books, place, now, target),
        };
        let of_group = books.work.settled_positions.entry(self.name.to_owned()).or_default();
        of_group.0.insert(place.clone(), settled);
        self.conclude(books, place, settled);
    }

    fn evidence(
        &self,
        books: &Books<'_>,
        place: &TopicPartition,
        back: &Return,
        now: Offset,
        settled: Option<Settled>,
    ) -> Evidence {
        let cutover = books.question.cutover_of(&place.topic);
        let stop = cutover.and_then(|it| it.stop.as_ref());
        let at_stop = stop.and_then(|it| position(&it.destination_positions, self.name, place));
        let moved = self.handed_over(books, place);
        let measured = stop.and_then(|it| it.source_positions.as_ref());
        let measured = measured.map(|it| position(it, self.name, place)).or(moved.map(Some));
        let (then, then_on_source) = match settled {
            Some(settled) => (None, Some(Some(settled.source))),
            None => (moved.or(at_stop).filter(|_| back.origin == Origin::Promoted), measured),
        };
        let on_source = self.on_source(place);
        Evidence { now, mapped: now, on_source, then, then_on_source, start: Offset::NONE }
    }

    fn conclude(&self, books: &mut Books<'_>, place: &TopicPartition, settled: Settled) {
        let Settled { destination, source, is_rewound } = settled;
        let finding = |what: &str| self.finding(place, destination, what);
        let mapped = books.work.partitions.get(place).map(|it| it.position(destination));
        if is_rewound && self.on_source(place) < mapped {
            let what = format!(
                "resumes at {source} on the source, to read records that the destination never \
                 had, and so reads others again"
            );
            books.open(Kind::Group, Code::PositionRewound, finding(&what));
        } else if is_rewound || mapped == Some(source) {
            books.moved(
                Kind::Group,
                Code::Returned,
                finding(&format!("is {source} on the source")),
            );
        } else {
            books.moved(Kind::Group, Code::Unchanged, finding(STANDS));
        }
    }

    fn carry(&self, books: &mut Books<'_>, place: &TopicPartition, now: Offset, target: Offset) {
        let has = self.on_source(place).map_or("none".into(), |it| it.to_string());
        let what = format!("on the source this is {target}, but it has {has}");
        books.work.groups.insert(self.name.to_owned());
        let commits = books.work.commits.entry(self.name.to_owned()).or_default();
        commits.0.insert(place.clone(), Position(target));
        books.open(Kind::Group, Code::PositionNotReturned, self.finding(place, now, &what));
    }

    fn moved_on_both(&self, books: &mut Books<'_>, place: &TopicPartition, mapped: Offset) {
        let what = format!(
            "has committed on both clusters; the source keeps this position, and the \
             destination's would be {mapped} there"
        );
        let kept = self.on_source(place).unwrap_or_default();
        books.open(Kind::Group, Code::PositionNotReturned, self.finding(place, kept, &what));
    }
}

const STANDS: &str = "has not read past the source's position, which stands";

#[cfg(test)]
mod tests {
    use super::Judgement::*;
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
            let evidence = Evidence {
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

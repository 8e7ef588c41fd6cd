//! `verify_groups`: each group resumes on the destination where it stopped on the source.

use std::collections::BTreeSet;

use ferry_wire::{Offset, TopicPartition};

use super::scope::Pair;
use super::{Scope, Verdict};
use crate::failure::{Finding, Result};
use crate::journal::{Outcome, Positions};
use crate::migration::Migration;
use crate::playbook::Playbook;
use crate::report::words::{count, number};

/// What is known about one group in one partition.
#[derive(Debug, Clone, Copy)]
struct Evidence {
    /// On the source: at the cut, if that was recorded.
    source: Offset,
    /// On the destination right after the stop, if it had one and that was recorded.
    at_stop: Option<Offset>,
    now: Option<Offset>,
    /// Consumers have joined the group on the destination. A sync alone leaves no such trace.
    has_joined: bool,
    pair: Pair,
}

#[derive(Debug, PartialEq)]
enum Judgement {
    Equal,
    /// Equal at the stop, and consumers have read on since.
    MovedOn,
    /// Consumers are reading on the destination, but where they began was not seen.
    AheadUnseen,
    /// The source's offset lies outside the copy, and the destination has the nearest one.
    Clamped,
    /// The destination has dropped records that the group has yet to read, and the source has.
    Skips,
    Differs(String),
}

fn judge(evidence: Evidence) -> Judgement {
    let Evidence { source, at_stop, now, has_joined, pair } = evidence;
    let copy_end = pair.cut.map_or(pair.destination.end, |cut| cut.copied);
    // The log start may have moved since the sync, so any offset up to it can be that clamp.
    let is_clamp = |offset: Offset| {
        (copy_end < source && offset == copy_end)
            || (source < offset && offset <= pair.destination.start)
    };
    let Some(now) = now else {
        return Judgement::Differs("the destination has no committed offset".to_owned());
    };
    let differs = |effect: &str| Judgement::Differs(format!("the destination has {now}, {effect}"));
    let clamped = |to: Offset| match source.max(pair.source.start) < to {
        true => Judgement::Skips,
        false => Judgement::Clamped,
    };
    if is_clamp(now) {
        return clamped(now);
    } else if now == source {
        return Judgement::Equal;
    } else if now < source.min(copy_end) {
        return differs("so consumers would read records again");
    } else if now > pair.destination.end {
        return differs("which is past the end of its log");
    }
    // Consumers that assign their own partitions never join. They show once they have passed a
    // record written after the stop.
    let has_read_new_records = pair.cut.is_some() && now > copy_end;
    if !has_joined && !has_read_new_records {
        return differs("though no consumer has joined there, so records would be skipped");
    }
    match at_stop {
        Some(then) if then == source => Judgement::MovedOn,
        Some(then) if is_clamp(then) => clamped(then),
        Some(then) if then < source => Judgement::Differs(format!(
            "the destination had {then} at the stop, so consumers have read records again"
        )),
        _ => Judgement::AheadUnseen,
    }
}

/// The positions in `now` that `then` does not have.
pub fn commits_since<'a>(
    then: &Positions,
    now: &'a Positions,
) -> impl Iterator<Item = (&'a str, &'a TopicPartition, Offset)> {
    each(now).filter(|(group, place, offset)| position(then, group, place) != Some(*offset))
}

/// Consumers that assign their own partitions are no members, and show only by their commits.
pub fn still_committing(before: &Positions, after: &Positions) -> impl Iterator<Item = Finding> {
    commits_since(before, after).map(|(group, place, offset)| {
        Finding::at(place, offset, "still committing on the source").in_group(group)
    })
}

fn each(positions: &Positions) -> impl Iterator<Item = (&str, &TopicPartition, Offset)> {
    positions.iter().flat_map(|(group, offsets)| {
        offsets.iter().map(move |(place, position)| (group.as_str(), place, position.0))
    })
}

fn position(positions: &Positions, group: &str, place: &TopicPartition) -> Option<Offset> {
    Some(positions.get(group)?.get(place)?.0)
}

pub async fn verify(migration: &Migration<'_>, scope: &Scope) -> Result<Verdict> {
    let Playbook { groups, topics, .. } = migration.playbook;
    let on_source = migration.source.positions(groups, topics).await?;
    let on_destination = migration.destination.positions(groups, topics).await?;
    let described = migration.destination.groups().await?;
    // Read after the positions, so that no consumer can seem to be past the end.
    let places: Vec<_> = scope.pairs.keys().cloned().collect();
    let logs = migration.destination.bounds(&places).await?;
    let mut reading_source = BTreeSet::new();
    if !scope.is_at_cut() {
        let readers = migration.source.readers_of(&scope.topics()).await?;
        reading_source.extend(readers.into_iter().map(|readers| readers.group));
    }

    let mut tally = Tally::default();
    let at_cut = scope.positions_at_cut.as_ref();
    let expected = at_cut.map_or(&on_source, |(source, _)| source);
    for (group, place, offset) in commits_since(expected, &on_source) {
        let before = position(expected, group, place).map_or("none".into(), |o| o.to_string());
        let what = format!("committed on the source after the cut, when it had {before}");
        tally.differences.push(Finding::at(place, offset, what).in_group(group));
    }
    for (group, place, source) in each(expected) {
        match scope.pairs.get(place) {
            None => tally.warn(group, "has positions in partitions that could not be compared"),
            Some(_) if reading_source.contains(group) => {
                tally.warn(group, "is still consuming on the source, and was not compared");
            }
            Some(pair) => {
                let moved = position(&scope.moved_groups, group, place);
                let evidence = Evidence {
                    source,
                    at_stop: moved
                        .or(at_cut.and_then(|(_, copied)| position(copied, group, place))),
                    now: position(&on_destination, group, place),
                    has_joined: moved.is_some()
                        || described.get(group).is_some_and(|it| !it.protocol_type.is_empty()),
                    pair: Pair { destination: logs[place], ..*pair },
                };
                tally.add(group, place, source, judge(evidence));
            }
        }
    }
    if !scope.is_at_cut() && !tally.differences.is_empty() {
        migration
            .report
            .note("until the stop, positions are copied once a minute, or by `sync_groups`");
    }
    Ok(tally.verdict(at_cut.is_some()))
}

#[derive(Default)]
struct Tally<'a> {
    differences: Vec<Finding>,
    equal: usize,
    moved_on: usize,
    groups: BTreeSet<&'a str>,
    warnings: BTreeSet<(&'a str, &'static str)>,
}

impl<'a> Tally<'a> {
    fn warn(&mut self, group: &'a str, what: &'static str) {
        self.warnings.insert((group, what));
    }

    fn add(
        &mut self,
        group: &'a str,
        place: &TopicPartition,
        source: Offset,
        judgement: Judgement,
    ) {
        match judgement {
            Judgement::Equal | Judgement::MovedOn => {
                self.equal += 1;
                self.moved_on += usize::from(judgement == Judgement::MovedOn);
                self.groups.insert(group);
            }
            Judgement::AheadUnseen => {
                self.warn(
                    group,
                    "is reading on the destination; where it began there was not seen",
                );
            }
            Judgement::Clamped => {
                self.warn(group, "had a position outside the copied log, clamped to the nearest");
            }
            Judgement::Skips => {
                self.warn(group, "will skip unread records that only the source still has");
            }
            Judgement::Differs(how) => {
                let what = format!("this is the source's position, but {how}");
                self.differences.push(Finding::at(place, source, what).in_group(group));
            }
        }
    }

    fn verdict(self, at_cut: bool) -> Verdict {
        let subject =
            format!("{} of {}", count(self.equal, "position"), count(self.groups.len(), "group"));
        let proven = format!("{subject} equal at the cut; the source took no commit after it");
        let outcome = match (self.equal, self.moved_on) {
            (0, _) if self.warnings.is_empty() => {
                Outcome::new("no group has a position in these topics")
            }
            (0, _) => Outcome::new("no position could be proven equal"),
            _ if !at_cut => Outcome::proof(format!("{subject} equal on both sides")),
            (_, 0) => Outcome::proof(proven),
            (_, moved) => {
                Outcome::proof(format!("{proven}; consumers have since moved {} on", number(moved)))
            }
        };
        let warnings = self.warnings.iter().map(|(group, what)| format!("group {group} {what}"));
        Verdict { differences: self.differences, outcome: outcome.warnings(warnings.collect()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::{Bounds, Cut};

    /// The copy holds offsets 10 to 99, and the destination has written on to 200.
    fn judged(source: i64, at_stop: i64, now: i64, has_joined: bool) -> Judgement {
        let bounds = |end| Bounds {
            start: Offset(10),
            stable: Offset(end),
            end: Offset(end),
            written: Offset(end),
        };
        let cut = Some(Cut { source: Some(bounds(100)), copied: Offset(100) });
        judge(Evidence {
            source: Offset(source),
            at_stop: Offset(at_stop).known(),
            now: Offset(now).known(),
            has_joined,
            pair: Pair { source: bounds(100), destination: bounds(200), cut },
        })
    }

    #[test]
    fn a_position_may_advance_only_if_consumers_are_there_to_advance_it() {
        assert_eq!(judged(50, 50, 50, false), Judgement::Equal);
        assert_eq!(judged(50, 50, 60, true), Judgement::MovedOn);
        assert_eq!(judged(50, 50, 150, false), Judgement::MovedOn);
        assert_eq!(judged(50, 70, 80, true), Judgement::AheadUnseen);
        assert_eq!(judged(5, 10, 10, false), Judgement::Clamped);
        assert_eq!(judged(120, 100, 100, false), Judgement::Clamped);
        assert_eq!(judged(5, 10, 60, true), Judgement::Clamped);
    }

    #[test]
    fn every_other_change_is_a_difference() {
        for (at_stop, now, has_joined, expected) in [
            (50, 60, false, "skipped"),
            (50, 101, false, "skipped"),
            (50, 49, true, "would read records again"),
            (50, -1, true, "no committed offset"),
            (50, 201, true, "past the end"),
            (20, 60, true, "had 20 at the stop"),
        ] {
            let judgement = judged(50, at_stop, now, has_joined);
            assert!(
                matches!(&judgement, Judgement::Differs(how) if how.contains(expected)),
                "{judgement:?}"
            );
        }
    }
}

//! What a check compares: each selected partition on both sides, and its cut if it has one.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::TopicPartition;

use super::data;
use crate::failure::{Finding, Result};
use crate::journal::{Bounds, ByPartition, Cut, History, Positions};
use crate::migration::{Migration, Mirror};
use crate::report::words::{count, some_of};
use crate::site::partitions_of;
use crate::survey::{VANISHED, unmirrored};

#[derive(Debug, Clone, Copy)]
pub struct Pair {
    pub source: Bounds,
    pub destination: Bounds,
    /// Absent while the partition is mirrored.
    pub cut: Option<Cut>,
}

#[derive(Default)]
pub struct Scope {
    pub pairs: BTreeMap<TopicPartition, Pair>,
    /// What is wrong before any record or group is looked at.
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
    /// The groups at the stop, on the source and on the destination, if the journal has them.
    pub positions_at_cut: Option<(Positions, Positions)>,
    /// Where `move_groups` saw groups stand on both sides.
    pub moved_groups: Positions,
}

impl Scope {
    pub async fn take(migration: &Migration<'_>, history: &History) -> Result<Self> {
        let selected: Vec<_> = partitions_of(&migration.selected_topics().await?).collect();
        if selected.is_empty() {
            return Err(migration.nothing_selected());
        }
        let source = migration.source.bounds(&selected).await?;
        let moved_groups = history.cutover().moved_groups.clone();
        let mut scope = Self { moved_groups, ..Self::default() };
        let cuts = match history.stop() {
            Some(stop) => {
                scope.warnings.clone_from(&stop.losses);
                let at_destination = || stop.destination_positions.clone();
                scope.positions_at_cut =
                    stop.source_positions.clone().map(|p| (p, at_destination()));
                stop.cuts.iter().map(|(place, cut)| (place.clone(), Some(*cut))).collect()
            }
            None => scope.take_from_mirror(&migration.mirror().await?),
        };
        scope.findings.extend(unmirrored(source.keys(), &cuts));
        scope.note_gone_from_source(&cuts, &source);

        let present: BTreeSet<_> = partitions_of(&migration.destination.topics().await?).collect();
        let (both, missing): (Vec<_>, Vec<_>) = selected
            .into_iter()
            .filter(|place| cuts.contains_key(place))
            .partition(|place| present.contains(place));
        let missing =
            missing.iter().map(|at| Finding::of_partition(at, "is gone from the destination"));
        scope.findings.extend(missing);

        for (place, destination) in migration.destination.bounds(&both).await?.0 {
            let pair = Pair { source: source[&place], destination, cut: cuts[&place] };
            if let Some(cut) = &pair.cut {
                scope.findings.extend(short_of_cut(&place, cut));
                scope.findings.extend(shrunk(&place, &pair, cut));
                scope.warnings.extend(still_open(&place, &pair, cut));
                scope.findings.extend(taken_after_cut(migration, &place, &pair, cut).await?);
            }
            scope.pairs.insert(place, pair);
        }
        Ok(scope)
    }

    pub fn is_at_cut(&self) -> bool {
        self.pairs.values().all(|pair| pair.cut.is_some())
    }

    pub fn topics(&self) -> BTreeSet<&str> {
        self.pairs.keys().map(|place| &*place.topic).collect()
    }

    /// Without a journal, a stopped partition's cut is where the mirror says that the copy ended.
    fn take_from_mirror(&mut self, mirror: &Mirror) -> BTreeMap<TopicPartition, Option<Cut>> {
        self.warnings = mirror.losses();
        let mut cuts = BTreeMap::new();
        for (place, copy) in &mirror.partitions {
            let cut = copy.cut_offset.known().map(|copied| Cut { source: None, copied });
            if let Some(error) = copy.error_message.as_ref().filter(|_| cut.is_none()) {
                self.findings
                    .push(Finding::of_partition(place, format!("{}: {error}", copy.state)));
            }
            cuts.insert(place.clone(), cut);
        }
        cuts
    }

    /// After the stop, deleting a topic from the source is part of retiring it.
    fn note_gone_from_source(
        &mut self,
        cuts: &BTreeMap<TopicPartition, Option<Cut>>,
        source: &ByPartition<Bounds>,
    ) {
        let mut retired = BTreeSet::new();
        for (place, cut) in cuts.iter().filter(|(place, _)| !source.contains_key(place)) {
            match cut {
                Some(_) => _ = retired.insert(&*place.topic),
                None => self.findings.push(Finding::of_partition(place, VANISHED)),
            }
        }
        if !retired.is_empty() {
            let topics = some_of(retired);
            self.warnings
                .push(format!("migrated, but no longer on the source to compare: {topics}"));
        }
    }
}

/// What a forced stop left behind.
pub fn short_of_cut(place: &TopicPartition, cut: &Cut) -> Option<Finding> {
    let missing = cut.offset() - cut.copied;
    let what = format!("{} never copied, from here to the cut at {}", were(missing), cut.offset());
    (missing > 0).then(|| Finding::at(place, cut.copied, what))
}

fn were(offsets: i64) -> String {
    format!("{} {}", count(offsets, "offset"), if offsets == 1 { "was" } else { "were" })
}

fn shrunk(place: &TopicPartition, pair: &Pair, cut: &Cut) -> Option<Finding> {
    let (side, end, had) = if pair.destination.written < cut.copied {
        ("destination", pair.destination.written, cut.copied)
    } else if pair.source.written < cut.offset().max(cut.copied) {
        ("source", pair.source.written, cut.offset().max(cut.copied))
    } else {
        return None;
    };
    Some(Finding::at(place, end, format!("the {side} now ends here, but once reached {had}")))
}

fn still_open(place: &TopicPartition, pair: &Pair, cut: &Cut) -> Option<String> {
    let what = "this transaction is still open on the source, but the stop aborted it; if it \
                commits, the destination lacks its records";
    let is_open = pair.source.stable < cut.copied.min(pair.source.end);
    is_open.then(|| Finding::at(place, pair.source.stable, what).message)
}

async fn taken_after_cut(
    migration: &Migration<'_>,
    place: &TopicPartition,
    pair: &Pair,
    cut: &Cut,
) -> Result<Option<Finding>> {
    let more = pair.source.written - cut.offset();
    if more <= 0 {
        return Ok(None);
    }
    // A transaction that was open at the cut ends on the source later, with a marker.
    if let Some(at_cut) = cut.source.filter(|at_cut| at_cut.stable < at_cut.end)
        && pair.source.written == pair.source.end
        && data::only_aborts_follow(migration, place, *pair, at_cut).await?
    {
        return Ok(None);
    }
    let what = match cut.source {
        Some(_) => format!("{} written to the source after the cut", were(more)),
        None => format!("the copy was cut here, but the source has {} more", count(more, "offset")),
    };
    Ok(Some(Finding::at(place, cut.offset(), what)))
}

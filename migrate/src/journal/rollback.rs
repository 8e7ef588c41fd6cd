//! What the journal keeps for a rollback. These names are its format.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::Offset;
use serde::{Deserialize, Serialize};

use super::offsets::Positions;
use super::stored::{ByPartition, Number, Overrides};

/// What the destination had before applications could use it. `None` could not be seen.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// The topics that this migration did not put there.
    pub own_topics: BTreeSet<String>,
    /// The mirror's topics, with their ids.
    pub copies: BTreeMap<String, Option<String>>,
    /// These are the overrides of the mirror's topics that are in the wave.
    pub configs: BTreeMap<String, Overrides>,
    /// These are the positions of the groups that the playbook does not select.
    pub positions: Positions,
    pub acls: Option<BTreeSet<String>>,
    pub users: Option<BTreeSet<String>>,
    pub quotas: Option<BTreeMap<String, String>>,
}

/// How a partition of the destination is related to the source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The two are the same up to the cut.
    Promoted,
    /// Its topic took the place of one that was promoted.
    Replaced,
    /// The source has none of its records.
    New,
}

/// The offsets from `from` up to, but without, `to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    #[serde(with = "Number")]
    pub from: Offset,
    #[serde(with = "Number")]
    pub to: Offset,
}

/// Records that lie one after another on both sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetRun {
    #[serde(with = "Number")]
    pub destination: Offset,
    #[serde(with = "Number")]
    pub source: Offset,
    pub count: i64,
}

/// How far one partition has been copied back, and where its records lie on each side.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Return {
    pub wave: Option<String>,
    /// The topic's id on the destination.
    pub topic_id: Option<String>,
    pub origin: Origin,
    /// Below it, offsets are the same on both sides.
    #[serde(with = "Number")]
    pub cut: Offset,
    /// Every earlier offset of the destination is accounted for.
    #[serde(with = "Number")]
    pub next: Offset,
    /// Every earlier offset of the source is accounted for.
    #[serde(with = "Number")]
    pub scanned: Offset,
    pub runs: Vec<OffsetRun>,
    /// The source has these records after the cut, and did not get them from the destination.
    pub foreign: Vec<Span>,
    /// What the destination deleted before it was copied back.
    pub lost: Vec<Span>,
    /// How many records an accepted finding has cost, by its code.
    pub given_up: BTreeMap<String, i64>,
    /// This many offsets of `runs` hold markers, aborted records or nothing.
    #[serde(default)]
    pub uncommitted: i64,
    /// The brokers had mirrored this many offsets of `runs` back, and no rollback has read them.
    #[serde(default)]
    pub unread: i64,
}

impl Return {
    pub fn push(&mut self, destination: Offset, source: Offset, count: i64) {
        match self.runs.last_mut() {
            _ if count == 0 => {}
            Some(run)
                if run.destination + run.count == destination
                    && run.source + run.count == source =>
            {
                run.count += count
            }
            _ => self.runs.push(OffsetRun { destination, source, count }),
        }
    }

    /// Takes note that the source has the destination's offsets up to `end`. Those from `read_from`
    /// on were read there, and hold this many committed records.
    pub fn push_replayed(&mut self, read_from: Offset, end: Offset, records: i64) {
        self.push(self.scanned, self.scanned, end - self.scanned);
        self.unread += read_from - self.scanned;
        self.uncommitted += end - read_from - records;
        self.next = self.next.max(end);
        self.scanned = end;
    }

    /// Whether any record lies at another offset on the source.
    pub fn has_shifted(&self) -> bool {
        self.runs.iter().any(|run| run.source != run.destination)
    }

    pub fn push_foreign(&mut self, span: Span) {
        match self.foreign.last_mut() {
            Some(last) if last.to == span.from => last.to = span.to,
            _ => self.foreign.push(span),
        }
    }

    /// How many committed records a rollback has read on the source.
    pub fn records(&self) -> i64 {
        self.runs.iter().map(|run| run.count).sum::<i64>() - self.uncommitted - self.unread
    }

    /// Where a consumer goes on that has read the destination up to `position`.
    pub fn position(&self, position: Offset) -> Offset {
        let begun = self.runs.partition_point(|run| run.destination < position);
        match self.runs[..begun].last() {
            Some(run) => run.source + (position - run.destination).min(run.count),
            None if self.origin == Origin::Promoted || position < self.cut => {
                position.min(self.cut)
            }
            None => self.runs.first().map_or(self.scanned, |run| run.source),
        }
    }

    /// The source's first own record that a group would miss by moving from `from` to `to`.
    pub fn first_skipped(&self, from: Offset, to: Offset) -> Option<Offset> {
        let ahead = self.foreign.iter().find(|span| from < span.to)?;
        Some(ahead.from.max(from)).filter(|first| *first < to)
    }
}

/// A position that a rollback has settled, as each side then had it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settled {
    #[serde(with = "Number")]
    pub destination: Offset,
    #[serde(with = "Number")]
    pub source: Offset,
    /// The group reads some records again, so as to skip none.
    pub is_rewound: bool,
}

/// Each group's settled positions.
pub type SettledPositions = BTreeMap<String, ByPartition<Settled>>;

/// What `mirror_back` has asked of the brokers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MirroredBack {
    /// Each promoted topic, with whether it may still be written back.
    pub topics: BTreeMap<String, bool>,
    pub took_new_topics: bool,
    /// The source never got what these offsets held.
    pub trimmed: ByPartition<Span>,
    pub compacted: ByPartition<Span>,
}

impl MirroredBack {
    pub fn running(&self) -> impl Iterator<Item = &String> {
        self.topics.iter().filter(|(_, is_running)| **is_running).map(|(topic, _)| topic)
    }
}

/// What rollbacks have done so far. A repeated one must not undo what the source has done since.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Returned {
    pub partitions: ByPartition<Return>,
    pub positions: SettledPositions,
    /// The values that both sides had.
    pub configs: BTreeMap<String, Overrides>,
}

impl Returned {
    pub(super) fn begin(&mut self, partitions: ByPartition<Return>) {
        for settled in self.positions.values_mut() {
            settled.0.retain(|partition, _| !partitions.contains_key(partition));
        }
        self.partitions.0.extend(partitions.0);
    }

    pub(super) fn settle(
        &mut self,
        positions: SettledPositions,
        configs: BTreeMap<String, Overrides>,
    ) {
        for (group, settled) in positions {
            self.positions.entry(group).or_default().0.extend(settled.0);
        }
        for (topic, values) in configs {
            self.configs.entry(topic).or_default().extend(values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_neither_skips_nor_repeats_a_record() {
        let cut = Offset(100);
        let mut back = Return {
            wave: None,
            topic_id: None,
            origin: Origin::Promoted,
            cut,
            next: cut,
            scanned: cut,
            runs: Vec::new(),
            foreign: vec![Span { from: Offset(103), to: Offset(105) }],
            lost: Vec::new(),
            given_up: BTreeMap::new(),
            uncommitted: 0,
            unread: 0,
        };
        // Markers lie at 100 and 103 on the destination.
        for (destination, source) in [(101, 100), (102, 101), (104, 102)] {
            back.push(Offset(destination), Offset(source), 1);
        }
        let positions =
            [7, 100, 101, 102, 103, 104, 105, 106].map(|at| back.position(Offset(at)).0);
        assert_eq!(positions, [7, 100, 100, 101, 102, 102, 103, 103]);
        let skipped = [(7, 103), (7, 106), (104, 106), (105, 106), (104, 7)]
            .map(|(from, to)| back.first_skipped(Offset(from), Offset(to)).map(|it| it.0));
        assert_eq!(skipped, [None, Some(103), Some(104), None, None]);
    }
}

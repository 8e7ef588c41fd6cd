//! How far the copy is from the source, and what keeps it from being whole.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::mirror::{MirrorState, MirroredPartition, OpenTransaction};
use ferry_wire::{Offset, ProducerId, TopicPartition};

use super::is_accepted;
use super::mirror::Mirror;
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Positions, commits_since};
use crate::playbook::Playbook;
use crate::words::{count, some_of};

pub(super) const UNMIRRORED: &str = "matches the filters, but is not mirrored";

/// Says why a partition that has no error is not being copied.
pub(super) fn at_rest(state: MirrorState) -> String {
    match state {
        MirrorState::Unknown => {
            "is not copying: its leader on the destination is down or still loading".to_owned()
        }
        state => format!("is {state}, not copying"),
    }
}

pub struct MirrorProgress {
    /// Every selected partition that the source has now, mirrored or not.
    pub source: ByPartition<Bounds>,
    pub mirror: Mirror,
    /// The source's open transactions, where a copy that has caught up holds none of their records.
    pub hanging: Transactions,
}

pub type Transactions = BTreeMap<TopicPartition, Vec<OpenTransaction>>;

impl MirrorProgress {
    pub fn topics(&self) -> BTreeSet<&str> {
        self.source.keys().map(|partition| &*partition.topic).collect()
    }

    pub fn size(&self) -> i64 {
        self.source.values().map(|bounds| bounds.end - bounds.start).fold(0, i64::saturating_add)
    }

    /// A partition of which the mirror knows nothing counts in full.
    pub fn lag(&self) -> i64 {
        self.source
            .iter()
            .map(|(partition, bounds)| self.lag_of(partition, bounds))
            .fold(0, i64::saturating_add)
    }

    fn lag_of(&self, partition: &TopicPartition, source: &Bounds) -> i64 {
        let copied = self.mirror.partitions.get(partition).map(|copy| copy.destination_offset);
        (source.end - copied.unwrap_or_default().max(source.start)).max(0)
    }

    pub fn has_unmirrored(&self) -> bool {
        self.source.keys().any(|partition| !self.mirror.partitions.contains_key(partition))
    }

    /// Finds the partitions that the mirror is not copying, or not yet.
    pub fn not_copying(&self) -> Vec<Finding> {
        let mut findings = unmirrored(self.source.keys(), &self.mirror.partitions);
        for (partition, copy) in &self.mirror.partitions {
            let what = match (&copy.error_message, copy.state) {
                (Some(error), state) => format!("{state}: {error}"),
                _ if !self.source.contains_key(partition) => VANISHED.to_owned(),
                (None, MirrorState::Mirroring) if copy.destination_offset.known().is_some() => {
                    continue;
                }
                (None, state) => at_rest(state),
            };
            findings.push(Finding::of_partition(partition, what));
        }
        findings
    }

    /// Compacted partitions that the mirror is still searching for a tombstone that it missed.
    pub fn in_doubt(&self) -> impl Iterator<Item = Finding> {
        let doubted = self.mirror.partitions.iter().filter(|(_, copy)| copy.may_miss_tombstones);
        doubted.map(|(partition, _)| {
            Finding::of_partition(partition, "its keys are being compared with the source's")
        })
    }

    /// Partitions whose copy does not end where the source does, the furthest behind first.
    pub fn unequal(&self) -> Vec<Finding> {
        let mut unequal: Vec<_> = self
            .copies()
            .filter_map(|(partition, source, copy)| {
                let copied = copy.destination_offset.known()?;
                Some((source.end - copied, unequal_ends(partition, source.end, copied)?))
            })
            .collect();
        unequal.sort_by_key(|(lag, _)| std::cmp::Reverse(*lag));
        // The mirror cannot see these, but a producer with `acks=1` has been told they are safe.
        let unreplicated = self.source.iter().filter(|(_, source)| source.written > source.end);
        let unreplicated = unreplicated.map(|(partition, source)| {
            let size = count(source.written - source.end, "offset");
            Finding::at(partition, source.end, format!("the source has yet to replicate {size}"))
        });
        unequal.into_iter().map(|(_, finding)| finding).chain(unreplicated).collect()
    }

    /// Finds the open transactions, but for those that the playbook gives up.
    pub fn open_transactions(&self, playbook: &Playbook) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (partition, source, copy) in self.copies() {
            // Old sources do not name producers, so the copy must. It can once it has caught up.
            let named = self.hanging.get(partition).unwrap_or(&copy.open_transactions);
            findings.extend(open_transactions(playbook, partition, source, named));
        }
        findings
    }

    /// Finds the partitions that took writes, or appeared, since `earlier`.
    pub fn written_since(&self, earlier: &ByPartition<Bounds>) -> Vec<Finding> {
        let written =
            self.source.iter().filter_map(|(partition, now)| match earlier.get(partition) {
                Some(then) if then.written == now.written => None,
                Some(then) => {
                    Some(Finding::at(partition, then.end, "the source is still being written"))
                }
                None => Some(Finding::of_partition(partition, "has just appeared on the source")),
            });
        written.collect()
    }

    /// Finds the partitions in error that `counts` picks out.
    pub fn failing(&self, counts: impl Fn(&MirroredPartition) -> bool) -> Vec<Finding> {
        let failing = self.mirror.partitions.iter().filter(|(_, copy)| counts(copy));
        failing
            .filter_map(|(partition, copy)| {
                Some(Finding::of_partition(partition, copy.error_message.as_ref()?))
            })
            .collect()
    }

    pub fn copies(&self) -> impl Iterator<Item = (&TopicPartition, &Bounds, &MirroredPartition)> {
        self.source
            .iter()
            .filter_map(|(at, source)| Some((at, source, self.mirror.partitions.get(at)?)))
    }

    /// Everything in the logs that keeps the copy from being all that the source has.
    pub fn obstacles(&self, playbook: &Playbook) -> Vec<Finding> {
        let mut obstacles = self.not_copying();
        obstacles.extend(self.unequal());
        obstacles.extend(self.in_doubt());
        obstacles.extend(self.open_transactions(playbook));
        obstacles
    }
}

/// Finds the open transactions of one partition that neither the wave's `abort_transactions` nor
/// `accept` gives up.
pub fn open_transactions(
    playbook: &Playbook,
    partition: &TopicPartition,
    bounds: &Bounds,
    named: &[OpenTransaction],
) -> Vec<Finding> {
    let stops = playbook.stops().filter(|(wave, _)| *wave == playbook.wave.as_ref());
    let waived: BTreeSet<&ProducerId> = stops.flat_map(|(_, it)| &it.abort_transactions).collect();
    if named.is_empty() && bounds.stable < bounds.end {
        let finding = Finding::at(partition, bounds.stable, "a transaction is open");
        let finding = finding.coded(Code::OpenTransaction).acceptable();
        return Vec::from_iter(Some(finding).filter(|it| !is_accepted(&playbook.accept, it)));
    }
    let open = named.iter().filter(|it| !waived.contains(&it.producer_id)).map(|open| {
        let what = format!("producer {} has a transaction open", open.producer_id);
        Finding::at(partition, open.first_offset, what).coded(Code::OpenTransaction)
    });
    open.collect()
}

/// Consumers that assign their own partitions are no members, and show only by their commits.
pub fn still_committing(before: &Positions, after: &Positions) -> impl Iterator<Item = Finding> {
    commits_since(before, after).map(|(group, partition, offset)| {
        Finding::at(partition, offset, "still committing on the source").in_group(group)
    })
}

pub const VANISHED: &str = "is mirrored, but the source no longer shows it";

pub fn unequal_ends(partition: &TopicPartition, source: Offset, copied: Offset) -> Option<Finding> {
    let what = match source - copied {
        0 => return None,
        lag @ 1.. => {
            format!("the copy ends here, {} before the source's end", count(lag, "offset"))
        }
        _ => format!("the source ends here, but the copy goes on to {copied}"),
    };
    Some(Finding::at(partition, source.min(copied), what))
}

/// One finding for each topic with partitions that are not among `mirrored`.
pub fn unmirrored<'a, T>(
    selected: impl Iterator<Item = &'a TopicPartition>,
    mirrored: &BTreeMap<TopicPartition, T>,
) -> Vec<Finding> {
    let mut topics = BTreeMap::<&str, Vec<i32>>::new();
    for topic_partition in
        selected.filter(|topic_partition| !mirrored.contains_key(topic_partition))
    {
        topics.entry(&topic_partition.topic).or_default().push(topic_partition.partition);
    }
    let findings = topics.into_iter().map(|(topic, partitions)| match partitions[..] {
        [0, ..] => Finding::of_topic(topic, UNMIRRORED),
        [partition] => {
            Finding::of_partition(&TopicPartition::new(topic, partition), "is not mirrored")
        }
        _ => {
            Finding::of_topic(topic, format!("partitions {} are not mirrored", some_of(partitions)))
        }
    });
    findings.collect()
}

//! Whether a partition can go back at the same offsets, and if not, why.

use ferry_mirror::replay::{MAX_GAP, Rights, TRANSACTIONAL_ID, VERIFICATION};

use super::TopicLimits;
use crate::words::number;

/// What the source lets a replay do.
#[derive(Debug, Clone, Copy)]
pub struct SourceAbilities {
    pub rights: Rights,
    /// Its brokers verify transactions, and this client may not turn that off.
    pub insists_on_verification: bool,
}

impl SourceAbilities {
    /// Why no batch can be replayed.
    pub fn against_records(&self) -> Option<String> {
        (!self.rights.idempotence)
            .then(|| "this client lacks IdempotentWrite on the source cluster".into())
    }

    /// Why markers cannot, which also stand in for offsets that hold no record.
    pub fn against_markers(&self) -> Option<String> {
        (!self.rights.markers)
            .then(|| "this client lacks ClusterAction on the source cluster".into())
    }

    pub fn against_aborted_records(&self) -> Option<String> {
        if !self.rights.transactions {
            return Some(format!(
                "this client lacks Write on the source's transactional id {TRANSACTIONAL_ID}"
            ));
        }
        self.insists_on_verification.then(|| {
            format!("this client lacks DescribeConfigs or AlterConfigs on the source cluster, to turn {VERIFICATION} off")
        })
    }

    /// Each lack, with what it keeps from going back at the same offsets.
    pub fn lacks(&self) -> impl Iterator<Item = (String, &'static str)> {
        let all = [
            (self.against_records(), "a topic with transactions or compaction"),
            (self.against_markers(), "a topic with transactions or compaction"),
            (self.against_aborted_records(), "a topic with an aborted transaction"),
        ];
        all.into_iter().filter_map(|(lack, topics)| Some((lack?, topics)))
    }
}

/// What the destination has of a partition, and the source lacks.
#[derive(Debug, Default)]
pub struct Backlog {
    pub has_committed: bool,
    pub has_aborted: bool,
    pub has_markers: bool,
    pub longest_gap: i64,
    /// The source may refuse some record, which only a look at each can tell.
    pub is_suspect: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Batches and markers are replayed.
    Replay,
    /// The committed records are produced, as by any application.
    Produce { may_shift: bool },
}

/// Gives the reason if the offsets cannot stay the same. `is_level` says that the source ends where
/// the backlog begins.
pub fn choose_way(
    source: &SourceAbilities,
    limits: &TopicLimits,
    replicas: usize,
    backlog: &Backlog,
    is_level: bool,
) -> Result<Way, String> {
    let needs_markers = backlog.has_markers || backlog.longest_gap > 0;
    if let Some(why) = limits.against_replay(replicas).or(source.against_records()) {
        return match (needs_markers, is_level) {
            (false, true) => Ok(Way::Produce { may_shift: false }),
            (false, false) => Err("the source has taken records of its own after the cut".into()),
            (true, _) => Err(format!("it has transactions or gaps, and {why}")),
        };
    }
    if backlog.longest_gap >= MAX_GAP {
        let (gap, limit) = (number(backlog.longest_gap), number(MAX_GAP));
        return Err(format!(
            "the destination has {gap} empty offsets in a row, and fewer than {limit} can be filled"
        ));
    }
    if let Some(why) = source.against_markers().filter(|_| needs_markers) {
        return Err(format!("it has transactions or gaps, and {why}"));
    }
    match source.against_aborted_records().filter(|_| backlog.has_aborted) {
        Some(why) => Err(format!("it has aborted records, and {why}")),
        None => Ok(Way::Replay),
    }
}

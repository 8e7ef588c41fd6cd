//! Finds the keys that a copy keeps though the source has deleted them.

use std::collections::HashMap;

use ferry_wire::Offset;
use ferry_wire::batch::{Batch, BatchError, DECOMPRESSION_CEILING};
use ferry_wire::mirror::FailureKind;
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::protocol::failure::{Halt, cannot_follow};

/// This many suspects take about 40 MB for each audit, at the worst.
const MAX_SUSPECTS: usize = 400_000;

/// What an audit needs of one record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct AuditedRecord {
    pub offset: Offset,
    /// A hash of the key, since the key itself may be large. Compaction drops a record that has
    /// none.
    key: Option<u128>,
    /// A hash of the value, or `None` for a tombstone.
    value: Option<u64>,
    is_committed: bool,
}

impl AuditedRecord {
    /// Returns the batch's records. A control batch has none.
    pub fn all_of(batch: &Batch<'_>, is_committed: bool) -> Result<Vec<Self>, BatchError> {
        batch.verify_crc()?;
        if batch.is_control() {
            return Ok(Vec::new());
        }
        let records = batch.records(DECOMPRESSION_CEILING)?;
        let entries = records.iter().map(|record| {
            record.map(|record| Self {
                offset: record.offset,
                key: record.key.map(XxHash3_128::oneshot),
                value: record.value.map(XxHash3_64::oneshot),
                is_committed,
            })
        });
        entries.collect()
    }
}

/// A key whose latest value is on one side only.
#[derive(Debug, Clone, Copy)]
struct Suspect {
    /// The copy has to be made anew from here to mend it.
    since: Offset,
    is_ours: bool,
}

/// Takes the records of both logs in the order of their offsets. If there are too many suspects to
/// remember, it asks for more passes, each about a share of the keys.
#[derive(Debug)]
pub(super) struct Audit {
    /// A pass is about the keys whose hash leaves this remainder, for this divisor.
    share: (u128, u128),
    later_shares: Vec<(u128, u128)>,
    max_suspects: usize,
    suspects: HashMap<u128, Suspect>,
    first_stale: Option<Offset>,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            share: (0, 1),
            later_shares: Vec::new(),
            max_suspects: MAX_SUSPECTS,
            suspects: HashMap::new(),
            first_stale: None,
        }
    }
}

impl Audit {
    /// Takes what the copy and the source have at one offset.
    pub fn compare(
        &mut self,
        ours: Option<AuditedRecord>,
        theirs: Option<AuditedRecord>,
    ) -> Result<(), Halt> {
        match (ours, theirs) {
            (Some(ours), Some(theirs)) if (ours.key, ours.value) != (theirs.key, theirs.value) => {
                let found = format!(
                    "The source has another record at offset {} than the copy: it truncated its \
                     log, or the topic was re-created",
                    ours.offset
                );
                return Err(cannot_follow(FailureKind::Diverged, found));
            }
            (Some(ours), None) if ours.value.is_some() => self.suspect(ours, true),
            (Some(ours), _) => self.supersede(ours),
            (None, Some(theirs)) if theirs.value.is_some() => self.suspect(theirs, false),
            // The copy has dropped this tombstone already, and the values before it.
            (None, Some(AuditedRecord { key: Some(key), .. })) => {
                if self.suspects.get(&key).is_some_and(|suspect| !suspect.is_ours) {
                    self.suspects.remove(&key);
                }
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// Takes a record of the copy that explains why either side has dropped its key's earlier ones.
    pub fn supersede(&mut self, ours: AuditedRecord) {
        if let Some(key) = ours.key.filter(|_| ours.is_committed) {
            self.suspects.remove(&key);
        }
    }

    fn suspect(&mut self, entry: AuditedRecord, is_ours: bool) {
        let (remainder, divisor) = self.share;
        let Some(key) = entry.key.filter(|key| entry.is_committed && key % divisor == remainder)
        else {
            return;
        };
        self.suspects.entry(key).or_insert(Suspect { since: entry.offset, is_ours }).is_ours |=
            is_ours;
        if self.suspects.len() > self.max_suspects {
            self.share = (remainder, divisor * 2);
            self.later_shares.push((remainder + divisor, divisor * 2));
            self.suspects.retain(|key, _| key % (divisor * 2) == remainder);
        }
    }

    /// Returns whether both logs must be read once more.
    pub fn end_pass(&mut self) -> bool {
        let found = self.suspects.drain().map(|(_, suspect)| suspect.since);
        self.first_stale = found.chain(self.first_stale).min();
        self.later_shares.pop().map(|share| self.share = share).is_some()
    }

    /// Returns the offset from which the copy must be made anew for its keys to be the source's.
    pub fn first_stale(&self) -> Option<Offset> {
        self.first_stale
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A log has one letter for each offset: a value of that key, a capital for its tombstone, a
    /// '-' for nothing, and a '!' for an aborted value of "a".
    fn entry(log: &str, offset: usize) -> Option<AuditedRecord> {
        let letter = log.as_bytes().get(offset).copied().filter(|letter| *letter != b'-')?;
        let key = if letter == b'!' { b'a' } else { letter.to_ascii_lowercase() };
        Some(AuditedRecord {
            offset: Offset(offset as i64),
            key: Some(key.into()),
            value: (!letter.is_ascii_uppercase()).then_some(1),
            is_committed: letter != b'!',
        })
    }

    fn first_stale(ours: &str, theirs: &str, max_suspects: usize) -> Result<Option<i64>, Halt> {
        let mut audit = Audit { max_suspects, ..Audit::default() };
        loop {
            for offset in 0..theirs.len() {
                audit.compare(entry(ours, offset), entry(theirs, offset))?;
            }
            let tail = (theirs.len()..ours.len()).filter_map(|offset| entry(ours, offset));
            tail.for_each(|entry| audit.supersede(entry));
            if !audit.end_pass() {
                return Ok(audit.first_stale().map(|offset| offset.0));
            }
        }
    }

    #[test]
    fn only_what_compaction_explains_passes() {
        for (ours, theirs, expected) in [
            ("abab", "--ab", None),
            ("--ab", "abab", None),
            ("abA", "-b-", None),
            ("-b-", "abA", None),
            ("b!", "b-", None),
            ("aba", "-b", None),
            ("ba-c", "b--c", Some(1)),
            ("baa-", "b---", Some(1)),
            ("a-!", "--!", Some(0)),
            ("b--", "b-c", Some(2)),
            ("abcdef-abcdf", "-------abcdf", Some(4)),
        ] {
            for max_suspects in [1, 100] {
                assert_eq!(first_stale(ours, theirs, max_suspects), Ok(expected), "{ours}");
            }
        }
        assert!(first_stale("ab", "ac", 100).is_err());
    }
}

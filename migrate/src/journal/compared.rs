//! How far the comparison of records has come. These names are part of the journal's format.

use ferry_wire::Offset;
use serde::{Deserialize, Serialize};

use super::stored::Number;

/// How far `verify_data` has come in one partition, over all its runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Compared {
    /// Every earlier offset is accounted for by one of the counts, or holds no record.
    #[serde(with = "Number")]
    pub next: Offset,
    pub equal: u64,
    /// So many of the equal records are in batches with the same bytes. librdkafka has compared the
    /// others.
    pub identical: u64,
    /// The size of those batches.
    pub bytes: u64,
    /// Only one side of a compacted topic still has this many records.
    pub compacted: u64,
    /// Only one side still has this many offsets, since the other has moved its log start.
    pub expired: u64,
    /// Below this, both sides agree on which records are committed.
    #[serde(with = "Number")]
    pub committed_next: Offset,
    /// Some offset held no record, or some batch was part of a transaction.
    pub has_gaps: bool,
    /// It is the hash of all that was found equal, in order.
    pub digest: u64,
    /// The last equal record's offset and hash, which show whether the logs are still the same.
    pub anchor: Option<(i64, u64)>,
    /// It stands in for `anchor` after an equal batch, and has its last offset and its checksum.
    pub last_batch: Option<(i64, u32)>,
    /// The two sides of a compacted partition may differ in some key's latest value.
    pub keys_in_doubt: bool,
    /// When they were last known not to, in milliseconds since 1970.
    pub keys_agreed_at: Option<i64>,
    /// librdkafka has read so many of the equal records once more, in samples.
    pub sampled: u64,
    /// The samples were drawn from the offsets below this.
    #[serde(with = "Number")]
    pub sampled_next: Offset,
    pub deep: Witnessed,
}

/// How far librdkafka has read every record once more. The fields are like those of [`Compared`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witnessed {
    #[serde(with = "Number")]
    pub next: Offset,
    #[serde(with = "Number")]
    pub committed_next: Offset,
    pub equal: u64,
}

impl Compared {
    /// Whether librdkafka has been over all the offsets that were compared.
    pub fn is_deep(&self) -> bool {
        self.deep.next >= self.next && self.deep.committed_next >= self.committed_next
    }

    /// At least so many of the equal records have been read by librdkafka as a witness.
    pub fn witnessed(&self) -> u64 {
        self.deep.equal.max(self.sampled).min(self.equal)
    }

    pub fn bytes_per_record(&self) -> Option<u64> {
        (self.identical > 0).then(|| self.bytes.div_ceil(self.identical))
    }

    /// Takes what `other` has found of the same copy, wherever that has come further.
    pub fn merged_with(self, other: Self) -> Self {
        let rank = |it: &Self| (it.next, it.committed_next, !it.keys_in_doubt);
        let further = if rank(&other) > rank(&self) { other } else { self };
        let deep = if other.deep.next > self.deep.next { other.deep } else { self.deep };
        Self { deep, sampled: self.sampled, sampled_next: self.sampled_next, ..further }
    }
}

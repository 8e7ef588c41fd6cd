//! Tells two quorums with one cluster id apart.
//!
//! A disk that is formatted with `--standalone` while its quorum is down founds a second one. Each
//! node that followed it would drop its own log for that one's.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferry_wire::fields::encoded;
use uuid::Uuid;

/// It follows from the voters that the log's first batch names, so it never changes. All quorums
/// that began as static ones have the same.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QuorumId(pub(crate) Uuid);

impl QuorumId {
    /// The tagged field that holds it, in a request and in a snapshot's VotersRecord.
    pub(crate) const TAG: u32 = 12790;

    pub(crate) fn founded_on(directories: impl Iterator<Item = Uuid>) -> Self {
        Self(Uuid::from_u128(directories.map(|id| id.as_u128()).fold(0, u128::wrapping_add)))
    }

    pub fn put_in(self, tagged_fields: &mut BTreeMap<i32, Bytes>) {
        tagged_fields.insert(Self::TAG as i32, encoded(&self.0));
    }

    /// Apache Kafka's requests name none, and neither do those of a node with an empty log.
    pub fn named_in(tagged_fields: &BTreeMap<i32, Bytes>) -> Option<Self> {
        Uuid::from_slice(tagged_fields.get(&(Self::TAG as i32))?).ok().map(Self)
    }
}

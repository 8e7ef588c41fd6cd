//! Who the voters are, and the control records that say so (KIP-853).

use std::fmt;
use std::sync::Arc;

use ferry_wire::batch::{Batch, BatchBuilder, Control, batches};
use ferry_wire::fields::{Reader, Writer, encoded};
use ferry_wire::{NodeId, Offset, format_uuid};
use uuid::Uuid;

use crate::QuorumId;

/// The feature whose level 1 keeps the voters in the log.
pub const KRAFT_VERSION: &str = "kraft.version";
/// The lowest and the highest level of it that Ferry supports.
pub const KRAFT_VERSIONS: (i16, i16) = (0, 1);

const KRAFT_VERSION_RECORD: Control = Control::Other(5);
const VOTERS_RECORD: Control = Control::Other(6);
const MAX_CONTROL_BYTES: usize = 1 << 20;

/// A node together with its disk. With a new disk, a node is another replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaKey {
    pub id: NodeId,
    /// The `directory.id` of its metadata folder. It is nil for a static voter, which may have any.
    pub directory: Uuid,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Voter {
    pub key: ReplicaKey,
    pub endpoints: Vec<Endpoint>,
    /// The levels of `kraft.version` that it supports.
    pub versions: (i16, i16),
}

/// The voters in the order of their ids. No id occurs twice.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VoterSet(Arc<[Voter]>);

pub(crate) struct VotersRecord {
    voters: VoterSet,
    quorum_id: Option<QuorumId>,
}

/// The sets of voters that a log has named, each with the end of its batch. The one that `format`
/// wrote ends at zero.
#[derive(Debug, Clone, Default)]
pub struct VoterHistory {
    sets: Vec<(Offset, VoterSet)>,
    /// It is unknown while the log is empty, and after a snapshot that Apache Kafka wrote.
    quorum_id: Option<QuorumId>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a record of the quorum's voters cannot be read")]
pub struct UnreadableVoters;

impl ReplicaKey {
    pub fn with_any_directory(id: NodeId) -> Self {
        Self { id, directory: Uuid::nil() }
    }

    /// Returns whether `replica` is the one that this key stands for.
    pub fn admits(self, replica: Self) -> bool {
        self.id == replica.id && (self.directory.is_nil() || self.directory == replica.directory)
    }
}

impl fmt::Display for ReplicaKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with directory id {}", self.id, format_uuid(self.directory))
    }
}

impl Endpoint {
    pub fn find<'a>(endpoints: &'a [Self], listener: &str) -> Option<&'a Self> {
        endpoints.iter().find(|it| it.listener.eq_ignore_ascii_case(listener))
    }
}

impl Voter {
    /// The order of the endpoints means nothing.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.key, self.versions, self.endpoints.len())
            == (other.key, other.versions, other.endpoints.len())
            && self.endpoints.iter().all(|it| other.endpoints.contains(it))
    }
}

impl FromIterator<Voter> for VoterSet {
    /// Of several voters with one id, the last counts.
    fn from_iter<I: IntoIterator<Item = Voter>>(voters: I) -> Self {
        let by_id = voters.into_iter().map(|voter| (voter.key.id, voter));
        Self(std::collections::BTreeMap::from_iter(by_id).into_values().collect())
    }
}

impl std::ops::Deref for VoterSet {
    type Target = [Voter];

    fn deref(&self) -> &[Voter] {
        &self.0
    }
}

impl VoterSet {
    /// Returns whether the set comes from the log, and so can change.
    pub fn is_dynamic(&self) -> bool {
        self.iter().any(|voter| !voter.key.directory.is_nil())
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.iter().map(|voter| voter.key.id).collect()
    }

    pub fn with_id(&self, id: NodeId) -> Option<&Voter> {
        self.iter().find(|voter| voter.key.id == id)
    }

    pub fn find(&self, replica: ReplicaKey) -> Option<&Voter> {
        self.iter().find(|voter| voter.key.admits(replica))
    }

    pub(crate) fn with(&self, voters: impl IntoIterator<Item = Voter>) -> Self {
        self.iter().cloned().chain(voters).collect()
    }

    /// Adds Kafka's KRaftVersionRecord and VotersRecord to a control batch. Only a snapshot needs
    /// the `quorum_id`.
    pub(crate) fn push_to(&self, batch: &mut BatchBuilder, quorum_id: Option<QuorumId>) {
        let version = Writer::new(true).put(&0i16).put(&1i16).no_tags().take();
        batch.push(Some(&KRAFT_VERSION_RECORD.key()), Some(&version));
        let mut voters = Writer::new(true);
        voters.put(&0i16).array(self.iter(), |out, Voter { key, endpoints, versions }| {
            out.put(&key.id).put(&key.directory).array(endpoints, |out, endpoint| {
                out.put(&endpoint.listener).put(&endpoint.host).put(&endpoint.port).no_tags();
            });
            out.put(&versions.0).put(&versions.1).no_tags().no_tags();
        });
        voters.tags(&[(QuorumId::TAG, quorum_id.map(|id| encoded(&id.0)))]);
        batch.push(Some(&VOTERS_RECORD.key()), Some(&voters.take()));
    }

    /// Returns the last set that the batch names.
    pub(crate) fn named_in(batch: &Batch<'_>) -> Result<Option<VotersRecord>, UnreadableVoters> {
        if !batch.is_control() {
            return Ok(None);
        }
        let mut named = None;
        for record in &batch.records(MAX_CONTROL_BYTES).or(Err(UnreadableVoters))? {
            let record = record.or(Err(UnreadableVoters))?;
            if record.key.and_then(Control::from_key) == Some(VOTERS_RECORD) {
                let voters = Self::read(record.value.unwrap_or_default()).ok();
                named = Some(voters.filter(|it| it.voters.is_dynamic()).ok_or(UnreadableVoters)?);
            }
        }
        Ok(named)
    }

    fn read(value: &[u8]) -> Result<VotersRecord, ferry_wire::WireError> {
        let mut input = Reader::new(value, true);
        let _version: i16 = input.get()?;
        let voters = input.array(|input| {
            let key = ReplicaKey { id: input.get()?, directory: input.get()? };
            let endpoints = input.array(|input| {
                let endpoint =
                    Endpoint { listener: input.get()?, host: input.get()?, port: input.get()? };
                input.skip_tags().map(|()| endpoint)
            })?;
            let versions = (input.get()?, input.get()?);
            input.skip_tags()?;
            input.skip_tags().map(|()| Voter { key, endpoints, versions })
        })?;
        let mut record = VotersRecord { voters: voters.into_iter().collect(), quorum_id: None };
        input.tags(|tag, field| {
            if tag == QuorumId::TAG {
                record.quorum_id = Some(QuorumId(field.get()?));
            }
            Ok(())
        })?;
        Ok(record)
    }
}

impl VoterHistory {
    /// Begins with the voters in the header of a snapshot that ends at `end`.
    pub fn of_snapshot(end: Offset, file: &[u8]) -> Result<Self, UnreadableVoters> {
        let mut history = Self { sets: Vec::new(), quorum_id: Some(QuorumId::default()) };
        let sound = batches(file).map_while(|it| it.ok().filter(|it| it.verify_crc().is_ok()));
        for batch in sound.take_while(|batch| batch.is_control()) {
            if let Some(VotersRecord { voters, quorum_id }) = VoterSet::named_in(&batch)? {
                history.sets.push((end, voters));
                history.quorum_id = quorum_id;
            }
        }
        history.truncate(end);
        Ok(history)
    }

    /// Takes in a batch that continues the log.
    pub fn note(&mut self, batch: &Batch<'_>) -> Result<(), UnreadableVoters> {
        let named = VoterSet::named_in(batch)?.map(|record| record.voters);
        if batch.base_offset() == Offset(0) {
            let voters = named.iter().flat_map(|voters| voters.iter());
            self.quorum_id = Some(QuorumId::founded_on(voters.map(|voter| voter.key.directory)));
        }
        self.sets.extend(named.map(|voters| (batch.next_offset(), voters)));
        Ok(())
    }

    pub fn truncate(&mut self, log_end: Offset) {
        self.sets.retain(|(end, _)| *end <= log_end);
        self.quorum_id = self.quorum_id.filter(|_| log_end > Offset(0));
    }

    pub fn quorum_id(&self) -> Option<QuorumId> {
        self.quorum_id
    }

    /// Returns the sets of a log that ends at `log_end`, the latest first. A set is in force as
    /// soon as it is in the log, whether or not it has committed.
    pub fn before(&self, log_end: Offset) -> impl Iterator<Item = &(Offset, VoterSet)> {
        // A quorum's first batch repeats what `format` wrote, unless that quorum is another one.
        let counts = move |end: Offset| end <= log_end && (end > Offset(0) || log_end == Offset(0));
        self.sets.iter().rev().filter(move |(end, _)| counts(*end))
    }

    pub fn at(&self, log_end: Offset) -> Option<&VoterSet> {
        self.before(log_end).next().map(|(_, voters)| voters)
    }
}

//! Committing, fetching and deleting offsets.

use std::time::Duration;

use ferry_wire::{LeaderEpoch, Now, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::{Offsets, Value, tombstones};
use crate::group::key::MAX_NAME_BYTES;
use crate::group::{Caller, GroupShard, Membership, check_joinable_id};
use crate::{Decision, Transaction};

/// The first OffsetCommit version whose clients know the consumer protocol.
const FIRST_VERSION_WITH_MEMBER_EPOCHS: i16 = 9;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionOffset {
    pub partition: TopicPartition,
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: String,
}

/// An OffsetCommit or a TxnOffsetCommit.
#[derive(Debug, Clone)]
pub struct Commit {
    pub group_id: String,
    pub committer: Caller,
    pub offsets: Vec<PartitionOffset>,
    /// A retention that takes the place of the broker's.
    pub retention: Option<Duration>,
    pub transaction: Option<Transaction>,
    pub version: i16,
}

impl Commit {
    pub(in crate::group) fn knows_member_epochs(&self) -> bool {
        self.version >= FIRST_VERSION_WITH_MEMBER_EPOCHS
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FetchedOffset {
    /// The committed offset. It is [`Offset::NONE`] if there is none.
    pub committed: PartitionOffset,
    /// An open transaction may yet change it, and the client asked to be told.
    pub unstable: bool,
}

impl FetchedOffset {
    pub fn none(partition: TopicPartition) -> Self {
        let (offset, leader_epoch) = (Offset::NONE, LeaderEpoch::NONE);
        let committed =
            PartitionOffset { partition, offset, leader_epoch, metadata: String::new() };
        Self { committed, unstable: false }
    }
}

type PerPartition = Vec<Result<(), ResponseError>>;

impl GroupShard {
    /// Answers for each offset in turn.
    pub fn commit_offsets(&mut self, commit: Commit, now: Now) -> Decision<Self, PerPartition> {
        let allowed = self.check_committer(&commit, now);
        let mut decision = Decision::new(Vec::with_capacity(commit.offsets.len()));
        decision.transaction = commit.transaction;
        for PartitionOffset { partition, offset, leader_epoch, metadata } in commit.offsets {
            let topic_id = self.context.topics.id_for(&partition);
            // Kafka counts Java's characters, in spite of the setting's name.
            let too_large = metadata.encode_utf16().count() > self.context.config.max_metadata_size;
            let outcome = match topic_id {
                None => Err(ResponseError::UnknownTopicOrPartition),
                Some(_) if allowed.is_ok() && too_large => {
                    Err(ResponseError::OffsetMetadataTooLarge)
                }
                Some(_) => allowed,
            };
            if outcome.is_ok() {
                let value = Value {
                    offset,
                    leader_epoch,
                    metadata,
                    committed_at: now.wall,
                    expires_at: commit.retention.map(|retention| now.wall + retention),
                    topic_id,
                    mirrored: false,
                };
                decision.records.push(value.record(&commit.group_id, &partition));
            }
            decision.answer.push(outcome);
        }
        decision
    }

    fn check_committer(&mut self, commit: &Commit, now: Now) -> Result<(), ResponseError> {
        let Commit { group_id, committer, .. } = commit;
        let transactional = commit.transaction.is_some();
        if transactional || group_id.len() > MAX_NAME_BYTES {
            check_joinable_id(group_id)?;
        }
        let membership = self.groups.get(group_id).map(|group| &group.membership);
        if committer.generation < 0 && membership.is_none_or(Membership::is_empty) {
            return Ok(());
        }
        match membership {
            None if commit.knows_member_epochs() && !transactional => {
                Err(ResponseError::GroupIdNotFound)
            }
            None => Err(ResponseError::IllegalGeneration),
            // Producers from before KIP-447 cannot say whose offsets they send.
            Some(_) if transactional && committer.is_outsider() => Ok(()),
            Some(Membership::Classic(group)) if transactional => {
                group.check_generation(committer).map(drop)
            }
            Some(Membership::Classic(group)) => {
                group.accept_commit(committer, &mut self.context.operation(group_id, now))
            }
            Some(Membership::Consumer(group)) => group.check_commit(commit, &self.context.topics),
        }
    }

    /// Answers for `partitions` in turn, or with all of the group's offsets, sorted.
    /// `member` is the id and epoch that a member under the consumer protocol sends.
    pub fn fetch_offsets(
        &self,
        group_id: &str,
        member: Option<(&str, i32)>,
        partitions: Option<Vec<TopicPartition>>,
        require_stable: bool,
    ) -> Result<Vec<FetchedOffset>, ResponseError> {
        let group = self.groups.get(group_id);
        if let Some(Membership::Consumer(group)) = group.map(|group| &group.membership)
            && let Some((member_id, epoch)) = member
        {
            group.check_epoch(member_id, epoch)?;
        }
        let none = Offsets::default();
        let offsets = group.map_or(&none, |group| &group.offsets);
        let topics = &self.context.topics;
        let partitions = partitions.unwrap_or_else(|| {
            let all = offsets.committed.keys();
            all.filter(|partition| offsets.current(partition, topics).is_some()).cloned().collect()
        });
        let fetch = |partition| {
            let unstable = require_stable && offsets.pending_for(&partition).is_some();
            let Some(value) = offsets.current(&partition, topics).filter(|_| !unstable) else {
                return FetchedOffset { unstable, ..FetchedOffset::none(partition) };
            };
            let Value { offset, leader_epoch, metadata, .. } = value.clone();
            let committed = PartitionOffset { partition, offset, leader_epoch, metadata };
            FetchedOffset { committed, unstable }
        };
        Ok(partitions.into_iter().map(fetch).collect())
    }

    /// Marks those of an older state's offsets that an open transaction of this shard may change.
    pub fn mark_unstable(&self, group_id: &str, offsets: &mut [FetchedOffset]) {
        let Some(group) = self.groups.get(group_id) else { return };
        for offset in offsets {
            let partition = &offset.committed.partition;
            if group.offsets.pending_for(partition).is_some() {
                *offset =
                    FetchedOffset { unstable: true, ..FetchedOffset::none(partition.clone()) };
            }
        }
    }

    /// Answers for each partition in turn.
    pub fn delete_offsets(
        &self,
        group_id: &str,
        partitions: &[TopicPartition],
    ) -> Result<Decision<Self, PerPartition>, ResponseError> {
        check_joinable_id(group_id)?;
        let group = self.groups.get(group_id).ok_or(ResponseError::GroupIdNotFound)?;
        if matches!(&group.membership, Membership::Classic(it) if !it.is_empty() && !it.is_of_consumers())
        {
            return Err(ResponseError::NonEmptyGroup);
        }
        let subscribed = group.subscribed_topics();
        let check = |partition: &TopicPartition| {
            self.context.topics.id_for(partition).ok_or(ResponseError::UnknownTopicOrPartition)?;
            match &subscribed {
                Some(topics) if !topics.contains(&*partition.topic) => Ok(()),
                _ => Err(ResponseError::GroupSubscribedToTopic),
            }
        };
        let offsets = &group.offsets;
        let doomed = partitions.iter().filter(|partition| {
            check(partition).is_ok()
                && (offsets.committed.contains_key(partition)
                    || offsets.pending_for(partition).is_some())
        });
        let outcomes = partitions.iter().map(check).collect();
        Ok(Decision::new(outcomes).with_records(tombstones(group_id, doomed)))
    }
}

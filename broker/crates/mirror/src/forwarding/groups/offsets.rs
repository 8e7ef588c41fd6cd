//! Relays the calls about a group's offsets.

use std::collections::HashMap;
use std::time::Duration;

use ferry_coordinator::group::{Commit, FetchedOffset, PartitionOffset};
use ferry_metadata::names::TRANSACTIONS_TOPIC;
use ferry_wire::security::{Operation, ResourceType};
use ferry_wire::{LeaderEpoch, Offset, Timestamp, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::offset_delete_request::*;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::*;
use kafka_protocol::messages::{OffsetCommitResponse, OffsetFetchRequest, TxnOffsetCommitResponse};
use tokio::time::Instant;

use super::GroupRelay;
use super::membership::{check_instance, result};
use super::memory::PendingOffset;
use crate::forwarding::Forwarder;
use crate::forwarding::relay::{RelayCall, TRY_AGAIN, as_coordinator};
use crate::protocol::calls::{ForwardingTask, TransactionName};

/// Later versions add only what the consumer protocol needs.
const LAST_COMMIT: i16 = 8;
const LAST_COMMIT_WITH_RETENTION: i16 = 4;
const FIRST_COMMIT_WITH_INSTANCE: i16 = 7;
/// In later versions a commit adds its group to the transaction by itself.
const LAST_TXN_COMMIT: i16 = 4;
const FIRST_TXN_COMMIT_WITH_MEMBER: i16 = 3;
/// Later versions ask about many groups, in other fields.
const LAST_FETCH_OF_ONE: i16 = 7;
const FIRST_FETCH_WITH_REQUIRE_STABLE: i16 = 7;
/// A transaction's offsets show a moment after its end. After this long, it has been aborted.
const MARKER_TIME: Duration = Duration::from_millis(500);

type PerPartition = Vec<Result<(), ResponseError>>;

/// Nests items under their topics, for messages whose types differ only in their names.
macro_rules! nested {
    ($items:expr, $name:expr, $topic:ty, |$item:ident| $partition:expr) => {{
        let name = $name;
        let runs = $items.chunk_by(|a, b| name(a).topic == name(b).topic);
        let topics = runs.map(|run| {
            let partitions = run.iter().map(|$item| $partition).collect();
            <$topic>::default()
                .with_name(topic_name(&name(&run[0]).topic))
                .with_partitions(partitions)
        });
        topics.collect::<Vec<_>>()
    }};
}

/// A response's outcome for each of the partitions, in their order.
macro_rules! outcomes {
    ($response:expr, $names:expr) => {{
        let mut codes = HashMap::new();
        for topic in &$response.topics {
            for answer in &topic.partitions {
                codes.insert((topic.name.as_str(), answer.partition_index), answer.error_code);
            }
        }
        let outcome = |name: &TopicPartition| {
            result(*codes.get(&(&*name.topic, name.partition)).ok_or(TRY_AGAIN)?)
        };
        $names.map(outcome).collect::<PerPartition>()
    }};
}

/// An error about the group is given for each partition.
macro_rules! first_code {
    ($response:ty) => {
        |it: &$response| {
            it.topics.iter().flat_map(|it| &it.partitions).next().map_or(0, |it| it.error_code)
        }
    };
}

impl GroupRelay<'_> {
    /// Answers for each offset in turn.
    ///
    /// No leader epoch is passed on. It may be this cluster's, which lies above the source's, and a
    /// consumer there would wait for ever for a leader that has it.
    pub async fn commit(
        &self,
        commit: &Commit,
        transactional_id: Option<&str>,
    ) -> Result<PerPartition, ResponseError> {
        let names = || commit.offsets.iter().map(|it| &it.partition);
        self.check_topics(Operation::Read, Vec::from_iter(names())).await?;
        self.remember(|group| group.commits += 1);
        if let Some((id, transaction)) = transactional_id.zip(commit.transaction) {
            let name = TransactionName {
                transactional_id: id.into(),
                producer_id: transaction.producer,
                producer_epoch: transaction.epoch,
            };
            return self.commit_in_transaction(commit, name).await;
        }
        self.remember(|group| names().for_each(|name| _ = group.pending.remove(name)));
        let Commit { committer, retention, .. } = commit;
        let topics = nested!(commit.offsets, offset_name, OffsetCommitRequestTopic, |it| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(it.partition.partition)
                .with_committed_offset(it.offset.0)
                .with_committed_metadata(Some(text(&it.metadata)))
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(self.id())
            .with_member_id(text(&committer.member_id))
            .with_group_instance_id(committer.instance_id.as_ref().map(text))
            .with_generation_id_or_member_epoch(committer.generation)
            .with_retention_time_ms(retention.map_or(-1, |it| it.as_millis() as i64))
            .with_topics(topics);
        let build = |version| {
            check_instance(&committer.instance_id, version >= FIRST_COMMIT_WITH_INSTANCE)?;
            Ok(request.clone())
        };
        let newest = if retention.is_some() { LAST_COMMIT_WITH_RETENTION } else { LAST_COMMIT };
        let call = RelayCall::up_to(newest, build, first_code!(OffsetCommitResponse));
        let response = self.relay.call(call).await?;
        Ok(outcomes!(response, names()))
    }

    async fn commit_in_transaction(
        &self,
        commit: &Commit,
        transaction: TransactionName,
    ) -> Result<PerPartition, ResponseError> {
        // An old source takes offsets for any transaction, and would keep these pending for ever.
        let started = self.forwarder.open_on_source(&transaction).await?;
        let started = started.ok_or(ResponseError::InvalidTxnState)?;
        let topics = nested!(commit.offsets, offset_name, TxnOffsetCommitRequestTopic, |it| {
            TxnOffsetCommitRequestPartition::default()
                .with_partition_index(it.partition.partition)
                .with_committed_offset(it.offset.0)
                .with_committed_metadata(Some(text(&it.metadata)))
        });
        let mut request = TxnOffsetCommitRequest::default()
            .with_group_id(self.id())
            .with_transactional_id(text(&transaction.transactional_id).into())
            .with_producer_id(transaction.producer_id.0.into())
            .with_producer_epoch(transaction.producer_epoch.0)
            .with_topics(topics);
        let member = &commit.committer;
        if self.relay.version_of::<TxnOffsetCommitRequest>().await? >= FIRST_TXN_COMMIT_WITH_MEMBER
        {
            request.member_id = text(&member.member_id);
            request.group_instance_id = member.instance_id.as_ref().map(text);
            request.generation_id = member.generation;
        } else if !member.is_outsider() {
            // The client counts on being refused if it has lost its place in the group (KIP-447).
            match self.heartbeat(member).await {
                Ok(()) | Err(ResponseError::RebalanceInProgress) => {}
                Err(error) => return Err(error),
            }
        }
        self.remember(|group| {
            for PartitionOffset { partition, offset, .. } in commit.offsets.iter().cloned() {
                let transaction = transaction.clone();
                let pending = PendingOffset { offset, transaction, started, ended: None };
                group.pending.insert(partition, pending);
            }
        });
        let build = |_| Ok(request.clone());
        let call = RelayCall::up_to(LAST_TXN_COMMIT, build, first_code!(TxnOffsetCommitResponse));
        let response = self.relay.call(call).await?;
        Ok(outcomes!(response, commit.offsets.iter().map(offset_name)))
    }

    /// Answers for `partitions`, or with all of the group's offsets.
    pub async fn fetch_offsets(
        &self,
        partitions: Option<&[TopicPartition]>,
        require_stable: bool,
    ) -> Result<Vec<FetchedOffset>, ResponseError> {
        let topics = partitions.map(|partitions| {
            let runs = partitions.chunk_by(|a, b| a.topic == b.topic).map(|run| {
                let topic = OffsetFetchRequestTopic::default().with_name(topic_name(&run[0].topic));
                topic.with_partition_indexes(run.iter().map(|it| it.partition).collect())
            });
            runs.collect()
        });
        let request = OffsetFetchRequest::default().with_group_id(self.id()).with_topics(topics);
        let build = |version| {
            let can_tell = version >= FIRST_FETCH_WITH_REQUIRE_STABLE;
            Ok(request.clone().with_require_stable(require_stable && can_tell))
        };
        let call =
            RelayCall::<OffsetFetchRequest, _>::up_to(LAST_FETCH_OF_ONE, build, |it| it.error_code);
        let response = self.relay.call(call).await?;
        result(response.error_code)?;
        let mut fetched = Vec::new();
        for topic in &response.topics {
            for found in &topic.partitions {
                let partition = TopicPartition::new(topic.name.as_str(), found.partition_index);
                let unstable = match result(found.error_code) {
                    Ok(()) | Err(ResponseError::UnknownTopicOrPartition) => false,
                    Err(ResponseError::UnstableOffsetCommit) => true,
                    Err(error) => return Err(error),
                };
                let committed = PartitionOffset {
                    partition,
                    offset: Offset(found.committed_offset),
                    leader_epoch: LeaderEpoch(found.committed_leader_epoch),
                    metadata: found.metadata.as_deref().unwrap_or_default().into(),
                };
                fetched.push(FetchedOffset { committed, unstable });
            }
        }
        for offset in fetched.iter_mut().filter(|_| require_stable) {
            let (group, name) = (&self.relay.key, &offset.committed.partition);
            if self.forwarder.is_unstable(group, self.epoch, name, offset.committed.offset).await? {
                *offset = FetchedOffset { unstable: true, ..FetchedOffset::none(name.clone()) };
            }
        }
        Ok(fetched)
    }

    /// Answers for each partition in turn.
    pub async fn delete_offsets(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<PerPartition, ResponseError> {
        self.check_topics(Operation::Read, Vec::from_iter(partitions)).await?;
        let topics = nested!(partitions, TopicPartition::clone, OffsetDeleteRequestTopic, |it| {
            OffsetDeleteRequestPartition::default().with_partition_index(it.partition)
        });
        let request = OffsetDeleteRequest::default().with_group_id(self.id()).with_topics(topics);
        let build = |_| Ok(request.clone());
        let call = RelayCall::<OffsetDeleteRequest, _>::up_to(i16::MAX, build, |it| it.error_code);
        let response = self.relay.call(call).await?;
        result(response.error_code)?;
        Ok(outcomes!(response, partitions.iter()))
    }

    async fn check_topics(
        &self,
        operation: Operation,
        mut names: Vec<&TopicPartition>,
    ) -> Result<(), ResponseError> {
        names.dedup_by_key(|name| &name.topic);
        for name in names {
            let right = (operation, ResourceType::Topic, &*name.topic);
            let checked = self.forwarder.rights.check(&self.relay.source, self.client, right).await;
            checked.map_err(as_coordinator)?;
        }
        Ok(())
    }
}

fn offset_name(offset: &PartitionOffset) -> &TopicPartition {
    &offset.partition
}

impl Forwarder {
    /// Returns when the producer's transaction began, if it is open on the source.
    async fn open_on_source(
        &self,
        name: &TransactionName,
    ) -> Result<Option<Timestamp>, ResponseError> {
        let task = ForwardingTask::LocateTransaction(name.clone());
        let asked = self.ask_coordinator(TRANSACTIONS_TOPIC, &name.transactional_id, task).await;
        let answer = asked.map_err(|_| TRY_AGAIN)?;
        Ok(answer.is_on_source.then_some(answer.started))
    }

    /// Returns whether a relayed transaction may yet change the offset that the source shows.
    /// Before Kafka 2.5 the source does not tell.
    pub(super) async fn is_unstable(
        &self,
        group: &str,
        epoch: LeaderEpoch,
        partition: &TopicPartition,
        shown: Offset,
    ) -> Result<bool, ResponseError> {
        let groups = &self.relayed_groups;
        let pending = groups.change(group, epoch, |it| it.pending.get(partition).cloned());
        let Some(mut pending) = pending.filter(|pending| pending.offset != shown) else {
            return Ok(false);
        };
        if let Some(ended) = pending.ended {
            return Ok(ended.elapsed() < MARKER_TIME);
        }
        if self.open_on_source(&pending.transaction).await? != Some(pending.started) {
            groups.change(group, epoch, |group| {
                if let Some(known) = group.pending.get_mut(partition).filter(|it| **it == pending) {
                    pending.ended = Some(Instant::now());
                    *known = pending;
                }
            });
        }
        Ok(true)
    }
}

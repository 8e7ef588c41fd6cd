//! OffsetCommit, TxnOffsetCommit and OffsetDelete.

use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::Transaction;
use ferry_coordinator::group::{Caller, Commit, GroupShard, PartitionOffset};
use ferry_coordinator::transaction::Producer;
use ferry_coordinator_runtime::{SupportedOperation, VerificationGuard};
use ferry_mirror::forwarding::GroupCall;
use ferry_wire::clients::UseKind;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::*;
use kafka_protocol::messages::offset_delete_response::*;
use kafka_protocol::messages::txn_offset_commit_response::*;
use kafka_protocol::messages::{
    GroupId, OffsetCommitRequest, OffsetDeleteRequest, TxnOffsetCommitRequest,
};

use super::{code, topics_of};
use crate::api::access::On;
use crate::api::{Context, Handler, partitions_of};

/// The first TxnOffsetCommit that knows TRANSACTION_ABORTABLE, and the first that adds its partition.
const FIRST_TXN_COMMIT_VERSIONS: (i16, i16) = (4, 5);

/// The offsets of either kind of commit, whose messages differ only in their types' names.
macro_rules! offsets_of {
    ($request:expr) => {
        ($request.topics.iter())
            .flat_map(|topic| {
                let name = Arc::<str>::from(topic.name.as_str());
                topic.partitions.iter().map(move |it| PartitionOffset {
                    partition: TopicPartition::new(name.clone(), it.partition_index),
                    offset: Offset(it.committed_offset),
                    leader_epoch: LeaderEpoch(it.committed_leader_epoch),
                    metadata: it.committed_metadata.as_deref().unwrap_or_default().to_owned(),
                })
            })
            .collect()
    };
}

/// A response's topics: the request's, with the next of `$codes` for each partition.
macro_rules! answer_each {
    ($request:expr, $codes:expr, $topic:ty, $partition:ty) => {{
        let mut codes = $codes.into_iter();
        let topics = $request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, code)| {
                let partition = <$partition>::default();
                partition.with_partition_index(asked.partition_index).with_error_code(code)
            });
            <$topic>::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        topics.collect()
    }};
}

/// Takes out the items whose topics may not be read, and returns which they were.
fn take_out_denied<T>(context: &Context, items: &mut Vec<T>, topic: fn(&T) -> &str) -> Vec<bool> {
    let by_topic = items.chunk_by(|a, b| topic(a) == topic(b)).flat_map(|run| {
        let is_denied = context.check(Operation::Read, On::Topic(topic(&run[0]))).is_err();
        std::iter::repeat_n(is_denied, run.len())
    });
    let denied: Vec<_> = by_topic.collect();
    let mut each = denied.iter();
    items.retain(|_| each.next() == Some(&false));
    denied
}

/// An error code for every item, from the outcomes of those that were not denied.
fn with_denials(
    denied: Vec<bool>,
    outcomes: Vec<Result<(), ResponseError>>,
) -> impl Iterator<Item = i16> {
    let mut outcomes = outcomes.into_iter();
    denied.into_iter().map(move |is_denied| {
        let outcome = if is_denied { None } else { outcomes.next() };
        code(&outcome.unwrap_or(Err(ResponseError::TopicAuthorizationFailed)))
    })
}

/// An error code for each offset. `guard` is awaited only if something is to be committed.
async fn commit(
    context: &Context,
    group_id: &GroupId,
    transactional_id: Option<&str>,
    mut commit: Commit,
    guard: impl Future<Output = Result<Option<VerificationGuard>, ApiError>>,
) -> Vec<i16> {
    let may_transact = |id| context.check(Operation::Write, On::TransactionalId(id));
    let allowed = transactional_id.map_or(Ok(()), may_transact);
    if let Err(denial) = allowed.and_then(|()| context.check(Operation::Read, On::Group(group_id)))
    {
        return vec![denial.code(); commit.offsets.len()];
    }
    context.note_use(UseKind::Group, group_id);
    let denied = take_out_denied(context, &mut commit.offsets, |it| &it.partition.topic);
    let count = commit.offsets.len();
    if count == 0 {
        return with_denials(denied, Vec::new()).collect();
    }
    let outcomes = async {
        let topics = topics_of(commit.offsets.iter().map(|it| &it.partition));
        let call = GroupCall::Commit(&topics, commit.committer.generation >= 0);
        if let Some(relay) = context.relay(group_id, call).await? {
            return relay.commit(&commit, transactional_id).await;
        }
        let guard = guard.await;
        let decided = context.decide(group_id.clone(), |shard, _, now| {
            // Markers go through the same shard, so none can come between this and the append.
            guard
                .and_then(|guard| guard.iter().try_for_each(VerificationGuard::check))
                .map_err(|error| as_coordinator(error.kind))?;
            Ok(shard.commit_offsets(commit, now))
        });
        decided.await
    };
    with_denials(denied, outcomes.await.unwrap_or_else(|error| vec![Err(error); count])).collect()
}

impl Handler for OffsetCommitRequest {
    async fn handle(self, context: &Context) -> OffsetCommitResponse {
        let (instance_id, generation) =
            (&self.group_instance_id, self.generation_id_or_member_epoch);
        let request = Commit {
            group_id: self.group_id.to_string(),
            committer: Caller::new(&self.member_id, instance_id.as_ref(), generation),
            offsets: offsets_of!(self),
            retention: u64::try_from(self.retention_time_ms).ok().map(Duration::from_millis),
            transaction: None,
            version: context.version,
        };
        let codes = commit(context, &self.group_id, None, request, async { Ok(None) }).await;
        let topics =
            answer_each!(self, codes, OffsetCommitResponseTopic, OffsetCommitResponsePartition);
        OffsetCommitResponse::default().with_topics(topics)
    }
}

impl Handler for TxnOffsetCommitRequest {
    async fn handle(self, context: &Context) -> TxnOffsetCommitResponse {
        let transaction = Transaction {
            producer: ProducerId(self.producer_id.0),
            epoch: ProducerEpoch(self.producer_epoch),
        };
        let instance_id = self.group_instance_id.as_ref();
        let request = Commit {
            group_id: self.group_id.to_string(),
            committer: Caller::new(&self.member_id, instance_id, self.generation_id),
            offsets: offsets_of!(self),
            retention: None,
            transaction: Some(transaction),
            version: context.version,
        };
        let id = Some(self.transactional_id.as_str());
        let codes = commit(context, &self.group_id, id, request, admit(context, &self)).await;
        let codes = codes.into_iter().map(|code| {
            // Clients this old take a load for a fatal error.
            if context.version < 2 && code == ResponseError::CoordinatorLoadInProgress.code() {
                ResponseError::CoordinatorNotAvailable.code()
            } else {
                code
            }
        });
        let topics = answer_each!(
            self,
            codes,
            TxnOffsetCommitResponseTopic,
            TxnOffsetCommitResponsePartition
        );
        TxnOffsetCommitResponse::default().with_topics(topics)
    }
}

/// Has the transaction coordinator vouch for the group's partition.
async fn admit(
    Context { services, version, .. }: &Context,
    request: &TxnOffsetCommitRequest,
) -> Result<Option<VerificationGuard>, ApiError> {
    let operation = SupportedOperation::of_version(*version, FIRST_TXN_COMMIT_VERSIONS);
    if !operation.is_guarded(&services.settings) {
        return Ok(None);
    }
    let partition = services
        .broker
        .replicas
        .leader(&services.broker.groups.partition_of(&request.group_id)?)?;
    let producer = Producer::new(request.producer_id.0, request.producer_epoch);
    let mut admitted = services
        .broker
        .transactions
        .admit(&request.transactional_id, producer, &[partition], operation)
        .await;
    admitted.pop().transpose()
}

/// An error of a write, as the client of a group coordinator knows it.
fn as_coordinator(kind: ResponseError) -> ResponseError {
    match kind {
        ResponseError::NotLeaderOrFollower | ResponseError::KafkaStorageError => {
            ResponseError::NotCoordinator
        }
        ResponseError::ConcurrentTransactions => ResponseError::CoordinatorLoadInProgress,
        kind => kind,
    }
}

impl Handler for OffsetDeleteRequest {
    async fn handle(self, context: &Context) -> OffsetDeleteResponse {
        let partitions = self.topics.iter().flat_map(|topic| {
            partitions_of(&topic.name, topic.partitions.iter().map(|it| it.partition_index))
        });
        let mut partitions: Vec<_> = partitions.collect();
        let denied = take_out_denied(context, &mut partitions, |it| &it.topic);
        let result = async {
            if let Some(relay) = context.relay(&self.group_id, GroupCall::Delete).await? {
                return relay.delete_offsets(&partitions).await;
            }
            let delete =
                move |shard: &mut GroupShard, id: &str, _| shard.delete_offsets(id, &partitions);
            context.decide(self.group_id.clone(), delete).await
        };
        match result.await {
            Ok(outcomes) => OffsetDeleteResponse::default().with_topics(answer_each!(
                self,
                with_denials(denied, outcomes),
                OffsetDeleteResponseTopic,
                OffsetDeleteResponsePartition
            )),
            Err(error) => OffsetDeleteResponse::default().with_error_code(error.code()),
        }
    }
}

//! The right that each API needs, and Kafka's answer to one who lacks it. An API without an entry
//! here cannot be served.

use ferry_mirror::calls::*;
use ferry_replica::replication::ReadReplicaRequest;
use ferry_wire::clients::DescribeClientsRequest;
use ferry_wire::forwarding::*;
use ferry_wire::handover::CheckHandoverRequest;
use ferry_wire::mirror::*;
use ferry_wire::mirror_back::*;
use ferry_wire::security::ImportScramCredentialsRequest;
use ferry_wire::security::Operation::*;
use ferry_wire::synchronous::*;
use ferry_wire::{ApiError, text};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::On::{Cluster, Group, TransactionalId};
use crate::api::Context;

pub(in crate::api) trait Guarded: Request {
    /// The answer, if the request as a whole is denied.
    fn refusal(&self, _: &Context) -> Option<Self::Response> {
        None
    }

    /// This puts a quota's pause into the response. APIs that have no place for it are not charged.
    const THROTTLE: Option<fn(&mut Self::Response, i32)>;
}

/// An entry is `Requests: |request, context| check => |response, error| how to refuse;`, or just
/// `Requests;` if the handler checks each thing that a request names.
macro_rules! rules {
    ($throttle:ident $($($request:ident),+ $(: |$asked:pat_param, $context:pat_param| $check:expr
        => |$response:ident, $error:ident| $refuse:expr)?;)*) => {$(
        rules!(@each $throttle [$($request)+] ($($asked, $context, $check, $response, $error, $refuse)?));
    )*};
    (@each $throttle:tt [$($request:ident)+] $rule:tt) => {$(
        impl Guarded for $request {
            rules!(@refusal $rule);
            const THROTTLE: Option<fn(&mut Self::Response, i32)> = rules!(@throttle $throttle);
        }
    )+};
    (@refusal ()) => {};
    (@refusal ($asked:pat_param, $context:pat_param, $check:expr, $response:ident, $error:ident, $refuse:expr)) => {
        fn refusal(&self, context: &Context) -> Option<Self::Response> {
            let ($asked, $context) = (self, context);
            let $error: ApiError = $check.err()?;
            let mut $response = Self::Response::default();
            $refuse;
            Some($response)
        }
    };
    (@throttle charged) => { Some(|response, millis| response.throttle_time_ms = millis) };
    (@throttle exempt) => { None };
}

/// Sets `error_code` and `error_message`.
macro_rules! explain {
    ($target:expr, $error:expr) => {{
        $target.error_code = $error.code();
        $target.error_message = Some(text(&$error.message));
    }};
}

/// A list of default results, each with the error and with fields from its item of the request.
macro_rules! each {
    ($list:expr, $items:expr, |$result:ident, $item:pat_param| $fill:expr) => {
        for $item in $items {
            $list.push(Default::default());
            if let Some($result) = $list.last_mut() {
                $fill;
            }
        }
    };
}

rules! { charged
    ApiVersionsRequest;

    // By topic, group or transactional id
    ProduceRequest, FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest, DeleteRecordsRequest;
    MetadataRequest, DescribeTopicPartitionsRequest, DescribeConfigsRequest;
    CreateTopicsRequest, DeleteTopicsRequest, CreatePartitionsRequest;
    AlterConfigsRequest, IncrementalAlterConfigsRequest;
    FindCoordinatorRequest, OffsetCommitRequest, TxnOffsetCommitRequest, OffsetFetchRequest;
    ListGroupsRequest, DescribeGroupsRequest, ConsumerGroupDescribeRequest, DeleteGroupsRequest;
    DescribeProducersRequest, DescribeTransactionsRequest, ListTransactionsRequest;

    // By token, or by its owner
    CreateDelegationTokenRequest, RenewDelegationTokenRequest, ExpireDelegationTokenRequest;
    DescribeDelegationTokenRequest;

    // One group
    JoinGroupRequest: |it, context| context.check(Read, Group(&it.group_id))
        => |response, error| {
            response.error_code = error.code();
            response.protocol_name = (context.version < 7).then(Default::default);
        };
    SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest: |it, context| context.check(Read, Group(&it.group_id))
        => |response, error| response.error_code = error.code();
    ConsumerGroupHeartbeatRequest: |it, context| may_subscribe(it, context)
        => |response, error| explain!(response, error);
    OffsetDeleteRequest: |it, context| context.check(Delete, Group(&it.group_id))
        => |response, error| response.error_code = error.code();

    // One producer
    InitProducerIdRequest: |it, context| may_get_producer_id(it, context)
        => |response, error| {
            response.error_code = error.code();
            response.producer_epoch = -1;
        };
    AddPartitionsToTxnRequest: |_, context| if context.version < 4 {
        Ok(())
    } else {
        context.check(ClusterAction, Cluster)
    } => |response, error| response.error_code = error.code();
    AddOffsetsToTxnRequest: |it, context| context.check(Write, TransactionalId(&it.transactional_id))
        .and_then(|()| context.check(Read, Group(&it.group_id)))
        => |response, error| response.error_code = error.code();
    EndTxnRequest: |it, context| context.check(Write, TransactionalId(&it.transactional_id))
        => |response, error| response.error_code = error.code();

    // The cluster
    DescribeClusterRequest: |_, context| match context.peer.kind {
        crate::config::ListenerKind::Broker => Ok(()),
        crate::config::ListenerKind::Controller => context.check(Alter, Cluster),
    } => |response, error| explain!(response, error);
    DescribeLogDirsRequest: |_, context| context.check(Describe, Cluster)
        => |response, error| response.error_code = if context.version < 3 { 0 } else { error.code() };
    AlterReplicaLogDirsRequest: |it, context| context.check(Alter, Cluster) => |response, error| {
        each!(response.results, it.dirs.iter().flat_map(|dir| &dir.topics), |topic, asked| {
            topic.topic_name = asked.name.clone();
            each!(topic.partitions, &asked.partitions, |result, index| {
                result.partition_index = *index;
                result.error_code = error.code();
            });
        });
    };
    ListConfigResourcesRequest: |_, context| context.check(DescribeConfigs, Cluster)
        => |response, error| response.error_code = error.code();
    ListPartitionReassignmentsRequest, DescribeAclsRequest, DescribeUserScramCredentialsRequest:
        |_, context| context.check(Describe, Cluster) => |response, error| explain!(response, error);
    AlterPartitionReassignmentsRequest, UnregisterBrokerRequest, UpdateFeaturesRequest,
    AddRaftVoterRequest, RemoveRaftVoterRequest:
        |_, context| context.check(Alter, Cluster) => |response, error| explain!(response, error);
    ElectLeadersRequest: |it, context| context.check(Alter, Cluster) => |response, error| {
        response.error_code = if context.version < 1 { 0 } else { error.code() };
        each!(response.replica_election_results, it.topic_partitions.iter().flatten(), |topic, asked| {
            topic.topic = asked.topic.clone();
            each!(topic.partition_result, &asked.partitions, |result, index| {
                result.partition_id = *index;
                explain!(result, error);
            });
        });
    };
    CreateAclsRequest: |it, context| context.check(Alter, Cluster)
        => |response, error| each!(response.results, &it.creations, |result, _| explain!(result, error));
    DeleteAclsRequest: |it, context| context.check(Alter, Cluster)
        => |response, error| each!(response.filter_results, &it.filters, |result, _| explain!(result, error));
    AlterUserScramCredentialsRequest: |it, context| context.check(Alter, Cluster) => |response, error| {
        each!(response.results, users_of(it), |result, user| {
            result.user = user;
            explain!(result, error);
        });
    };
    DescribeClientQuotasRequest: |_, context| context.check(DescribeConfigs, Cluster) => |response, error| {
        response.entries = None;
        explain!(response, error);
    };
    AlterClientQuotasRequest: |it, context| context.check(AlterConfigs, Cluster) => |response, error| {
        let results = it.entries.iter().map(|entry| super::quotas::quota_result(entry, &Err(error.clone())));
        response.entries = results.collect();
    };
}

rules! { exempt
    SaslHandshakeRequest, SaslAuthenticateRequest;

    // Between nodes
    VoteRequest, BeginQuorumEpochRequest, EndQuorumEpochRequest, FetchSnapshotRequest, UpdateRaftVoterRequest,
    BrokerRegistrationRequest, BrokerHeartbeatRequest, AlterPartitionRequest,
    AssignReplicasToDirsRequest, AllocateProducerIdsRequest, EnvelopeRequest: |_, context| context.check(ClusterAction, Cluster)
        => |response, error| response.error_code = error.code();
    DescribeQuorumRequest: |_, context| context.check(Describe, Cluster)
        => |response, error| response.error_code = error.code();
    WriteTxnMarkersRequest: |it, context| if context.allows(Alter, Cluster) {
        Ok(())
    } else {
        context.check(ClusterAction, Cluster)
    } => |response, error| each!(response.markers, &it.markers, |marker, asked| {
        marker.producer_id = asked.producer_id;
        each!(marker.topics, &asked.topics, |topic, asked| {
            topic.name = asked.name.clone();
            each!(topic.partitions, &asked.partition_indexes, |result, index| {
                result.partition_index = *index;
                result.error_code = error.code();
            });
        });
    });

    // Ferry's own
    CheckHandoverRequest:
        |_, context| context.check(DescribeConfigs, Cluster) => |response, error| response.status = error.into();
    ListMirrorsRequest, DescribeMirrorsRequest, MirrorHistoryRequest, DescribeClientsRequest,
    DescribeForwardingRequest:
        |_, context| context.check(Describe, Cluster) => |response, error| response.status = error.into();
    CreateMirrorRequest, StartMirrorRequest, StopMirrorRequest, DeleteMirrorRequest,
    RestartMirrorRequest, ForwardMirrorRequest, UnforwardMirrorRequest, PromoteMirrorRequest,
    StartMirrorBackRequest, StopMirrorBackRequest,
    AttachMirrorRequest, ConfirmMirrorRequest, DetachMirrorRequest,
    SyncMirrorGroupsRequest, AlterMirrorRequest, SteerMirrorRequest, ImportScramCredentialsRequest:
        |_, context| context.check(Alter, Cluster) => |response, error| response.status = error.into();
    ChangeMirrorRequest, ReadMirrorStatesRequest, WriteMirrorStatesRequest,
    DescribeMirrorLogsRequest, StoreMirrorOffsetsRequest, ListMirrorOffsetsRequest,
    RefreshMirrorRequest, ForwardingTaskRequest, RunSwitchRequest, ReadReplicaRequest:
        |_, context| context.check(ClusterAction, Cluster) => |response, error| response.status = error.into();
}

fn may_subscribe(
    request: &ConsumerGroupHeartbeatRequest,
    context: &Context,
) -> Result<(), ApiError> {
    context.check(Read, Group(&request.group_id))?;
    let mut topics = request.subscribed_topic_names.iter().flatten();
    topics.try_for_each(|topic| context.check(Describe, super::On::Topic(topic)))
}

fn may_get_producer_id(request: &InitProducerIdRequest, context: &Context) -> Result<(), ApiError> {
    match &request.transactional_id {
        Some(id) => context.check(Write, TransactionalId(id)),
        None if context.may_write_some_topic() => Ok(()),
        None => context.check(IdempotentWrite, Cluster),
    }
}

fn users_of(
    request: &AlterUserScramCredentialsRequest,
) -> std::collections::BTreeSet<kafka_protocol::protocol::StrBytes> {
    let deleted = request.deletions.iter().map(|it| it.name.clone());
    deleted.chain(request.upsertions.iter().map(|it| it.name.clone())).collect()
}

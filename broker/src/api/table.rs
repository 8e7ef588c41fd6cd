//! The APIs that a listener serves. ApiVersions advertises exactly these.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use ferry_mirror::calls::*;
use ferry_replica::replication::ReadReplicaRequest;
use ferry_wire::clients::DescribeClientsRequest;
use ferry_wire::forwarding::*;
use ferry_wire::handover::CheckHandoverRequest;
use ferry_wire::mirror::*;
use ferry_wire::mirror_back::*;
use ferry_wire::security::ImportScramCredentialsRequest;
use ferry_wire::synchronous::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::{Peer, Running, Services, quorum, run};
use crate::config::ListenerKind::{self, Broker, Controller};

pub(crate) struct Api {
    pub key: i16,
    request_type: &'static str,
    pub versions: RangeInclusive<i16>,
    listeners: &'static [ListenerKind],
    pub run: fn(Arc<Services>, Peer, i16, Bytes) -> Running,
}

impl Api {
    pub fn name(&self) -> &'static str {
        self.request_type.trim_end_matches("Request")
    }

    /// Fetch is not among these, since it moves its session on.
    pub fn only_reads(&self) -> bool {
        let name = self.name();
        name.contains("Describe")
            || name.starts_with("List")
            || ["Metadata", "OffsetFetch", "FindCoordinator"].contains(&name)
    }
}

/// An entry is `Request: versions => [kinds of listener] function,`. Without the kinds it is for
/// brokers, and without the function it goes to the request's handler.
macro_rules! apis {
    (@first $given:expr $(, $default:expr)?) => { $given };
    ($($request:ident: $versions:expr $(=> [$($kind:ident),+] $($run:path)?)?,)*) => {
        &[$(Api {
            key: $request::KEY,
            request_type: stringify!($request),
            versions: $versions,
            listeners: apis!(@first $(&[$($kind),+],)? &[Broker]),
            run: apis!(@first $($($run,)?)? run::<$request>),
        }),*]
    };
}

const APIS: &[Api] = apis! {
    // Records
    ProduceRequest: 3..=13,
    FetchRequest: 4..=18,
    ListOffsetsRequest: 1..=10,
    OffsetForLeaderEpochRequest: 2..=4,
    DeleteRecordsRequest: 0..=2,
    ReadReplicaRequest: 0..=0,
    CheckHandoverRequest: 0..=0,

    // The cluster and its topics
    ApiVersionsRequest: 0..=4 => [Broker, Controller],
    MetadataRequest: 0..=13,
    DescribeClusterRequest: 0..=2 => [Broker, Controller],
    DescribeTopicPartitionsRequest: 0..=0,
    DescribeLogDirsRequest: 1..=4,
    AlterReplicaLogDirsRequest: 1..=2,
    DescribeConfigsRequest: 1..=4 => [Broker, Controller],
    ListConfigResourcesRequest: 1..=1,
    DescribeClientsRequest: 0..=0,

    // Security
    SaslHandshakeRequest: 0..=1 => [Broker, Controller],
    SaslAuthenticateRequest: 0..=2 => [Broker, Controller],
    DescribeAclsRequest: 1..=3 => [Broker, Controller],
    DescribeUserScramCredentialsRequest: 0..=0 => [Broker, Controller],
    DescribeDelegationTokenRequest: 1..=3 => [Broker, Controller],
    DescribeClientQuotasRequest: 0..=1,

    // The quorum
    VoteRequest: 0..=2 => [Controller],
    BeginQuorumEpochRequest: 0..=1 => [Controller],
    EndQuorumEpochRequest: 0..=1 => [Controller],
    FetchRequest: 13..=18 => [Controller] quorum::fetch,
    FetchSnapshotRequest: 0..=1 => [Controller],
    UpdateRaftVoterRequest: 0..=0 => [Controller],

    // What brokers ask of the controller
    BrokerRegistrationRequest: 0..=4 => [Controller],
    BrokerHeartbeatRequest: 0..=1 => [Controller],
    AlterPartitionRequest: 2..=3 => [Controller],
    AllocateProducerIdsRequest: 0..=0 => [Controller],
    AssignReplicasToDirsRequest: 0..=0 => [Controller],
    EnvelopeRequest: 0..=0 => [Controller],

    // Groups
    FindCoordinatorRequest: 0..=6,
    JoinGroupRequest: 0..=9,
    SyncGroupRequest: 0..=5,
    HeartbeatRequest: 0..=4,
    LeaveGroupRequest: 0..=5,
    ConsumerGroupHeartbeatRequest: 0..=1,
    OffsetCommitRequest: 2..=9,
    OffsetFetchRequest: 1..=9,
    OffsetDeleteRequest: 0..=0,
    TxnOffsetCommitRequest: 0..=5,
    ListGroupsRequest: 0..=5,
    DescribeGroupsRequest: 0..=6,
    ConsumerGroupDescribeRequest: 0..=1,
    DeleteGroupsRequest: 0..=2,

    // Producers and transactions
    InitProducerIdRequest: 0..=5,
    AddPartitionsToTxnRequest: 0..=5,
    AddOffsetsToTxnRequest: 0..=4,
    EndTxnRequest: 0..=5,
    WriteTxnMarkersRequest: 1..=1,
    DescribeProducersRequest: 0..=0,
    DescribeTransactionsRequest: 0..=0,
    ListTransactionsRequest: 0..=2,

    // Mirrors
    CreateMirrorRequest: 0..=0,
    StartMirrorRequest: 0..=0,
    RestartMirrorRequest: 0..=0,
    StopMirrorRequest: 0..=0,
    DeleteMirrorRequest: 0..=0,
    ListMirrorsRequest: 0..=0,
    DescribeMirrorsRequest: 0..=0,
    SyncMirrorGroupsRequest: 0..=0,
    AlterMirrorRequest: 0..=0,
    SteerMirrorRequest: 0..=0,
    ForwardMirrorRequest: 0..=0,
    UnforwardMirrorRequest: 0..=0,
    PromoteMirrorRequest: 0..=0,
    DescribeForwardingRequest: 0..=0,
    StartMirrorBackRequest: 0..=0,
    StopMirrorBackRequest: 0..=0,

    // The source of a synchronous mirror
    AttachMirrorRequest: 0..=0,
    ConfirmMirrorRequest: 0..=0,
    DetachMirrorRequest: 0..=0,

    // What nodes ask of each other to run a mirror
    MirrorHistoryRequest: 0..=0,
    ChangeMirrorRequest: 0..=0 => [Controller],
    ReadMirrorStatesRequest: 0..=0,
    WriteMirrorStatesRequest: 0..=0,
    DescribeMirrorLogsRequest: 0..=0,
    StoreMirrorOffsetsRequest: 0..=0,
    RefreshMirrorRequest: 0..=0,
    ListMirrorOffsetsRequest: 0..=0,
    ForwardingTaskRequest: 0..=0,
    RunSwitchRequest: 0..=0,
};

/// These are served on every listener. A broker passes these on to the active controller.
const FORWARDED: &[Api] = apis! {
    CreateTopicsRequest: 2..=7,
    DeleteTopicsRequest: 1..=6,
    CreatePartitionsRequest: 0..=3,
    AlterConfigsRequest: 0..=2,
    IncrementalAlterConfigsRequest: 0..=1,
    ElectLeadersRequest: 0..=2,
    AlterPartitionReassignmentsRequest: 0..=1,
    ListPartitionReassignmentsRequest: 0..=0,
    UnregisterBrokerRequest: 0..=0,
    UpdateFeaturesRequest: 0..=2,
    DescribeQuorumRequest: 0..=2,
    AddRaftVoterRequest: 0..=0,
    RemoveRaftVoterRequest: 0..=0,
    CreateAclsRequest: 1..=3,
    DeleteAclsRequest: 1..=3,
    AlterUserScramCredentialsRequest: 0..=0,
    CreateDelegationTokenRequest: 1..=3,
    RenewDelegationTokenRequest: 1..=2,
    ExpireDelegationTokenRequest: 1..=2,
    AlterClientQuotasRequest: 0..=1,
    ImportScramCredentialsRequest: 0..=0,
};

pub(crate) fn served_on(kind: ListenerKind) -> impl Iterator<Item = &'static Api> {
    APIS.iter().filter(move |api| api.listeners.contains(&kind)).chain(FORWARDED)
}

pub(crate) fn forwarded(key: i16) -> Option<&'static Api> {
    FORWARDED.iter().find(|api| api.key == key)
}

pub(crate) fn find(key: i16, kind: ListenerKind) -> Option<&'static Api> {
    served_on(kind).find(|api| api.key == key)
}

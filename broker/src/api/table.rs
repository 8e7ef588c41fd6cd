//! The APIs that a listener serves. ApiVersions advertises exactly these.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use ferry_wire::mirror::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::{Peer, Running, run};
use crate::node::Node;

pub(super) struct Api {
    pub key: i16,
    request_type: &'static str,
    pub versions: RangeInclusive<i16>,
    pub run: fn(Arc<Node>, Peer, i16, Bytes) -> Running,
}

impl Api {
    pub fn name(&self) -> &'static str {
        self.request_type.trim_end_matches("Request")
    }
}

macro_rules! apis {
    ($($request:ident: $versions:expr,)*) => {
        &[$(Api {
            key: $request::KEY,
            request_type: stringify!($request),
            versions: $versions,
            run: run::<$request>,
        }),*]
    };
}

pub(super) const APIS: &[Api] = apis! {
    // Records
    ProduceRequest: 3..=13,
    FetchRequest: 4..=18,
    ListOffsetsRequest: 1..=10,
    OffsetForLeaderEpochRequest: 2..=4,
    DeleteRecordsRequest: 0..=2,

    // The cluster and its topics
    ApiVersionsRequest: 0..=4,
    MetadataRequest: 0..=13,
    DescribeClusterRequest: 0..=2,
    DescribeTopicPartitionsRequest: 0..=0,
    DescribeLogDirsRequest: 1..=4,
    CreateTopicsRequest: 2..=7,
    DeleteTopicsRequest: 1..=6,
    CreatePartitionsRequest: 0..=3,
    DescribeConfigsRequest: 1..=4,
    AlterConfigsRequest: 0..=2,
    IncrementalAlterConfigsRequest: 0..=1,
    ListConfigResourcesRequest: 1..=1,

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
    StopMirrorRequest: 0..=0,
    DeleteMirrorRequest: 0..=0,
    ListMirrorsRequest: 0..=0,
    DescribeMirrorsRequest: 0..=0,
    SyncMirrorGroupsRequest: 0..=0,
    AlterMirrorRequest: 0..=0,
    SteerMirrorRequest: 0..=0,
};

pub(super) fn find(key: i16) -> Option<&'static Api> {
    APIS.iter().find(|api| api.key == key)
}

//! The group coordinator's APIs, each at every version that is advertised.

mod admin;
mod membership;
mod offsets;
mod unreplicated;

use bytes::Bytes;
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use crate::support::{Client, TestNode, eventually};

const TOPIC: &str = "orders";
/// A version 0 subscription to [`TOPIC`].
const SUBSCRIPTION: &[u8] = b"\0\0\0\0\0\x01\0\x06orders\xff\xff\xff\xff";
const ASSIGNMENT: &[u8] = b"the leader's word";

/// A node with [`TOPIC`], of two partitions, and a coordinator that serves.
async fn start(settings: &[(&str, &str)]) -> TestNode {
    let quick = [("group.initial.rebalance.delay.ms", "0"), ("offsets.topic.num.partitions", "2")];
    let node = TestNode::with(&[&quick, settings].concat()).await;
    node.create_topic(TOPIC, 2, &[]).await;
    assert_eq!(node.send(&FindCoordinatorRequest::default(), 0).await.error_code, 0);
    loaded(&node).await;
    node
}

/// Waits for every shard, and returns the groups' names.
async fn loaded(client: &Client) -> Vec<String> {
    let groups = eventually("the groups are loaded", async || {
        let listed = client.send(&ListGroupsRequest::default(), 0).await;
        (listed.error_code == 0).then_some(listed.groups)
    });
    groups.await.iter().map(|group| group.group_id.to_string()).collect()
}

fn id(group: &str) -> GroupId {
    GroupId(text(group))
}

fn error_of(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

fn join_request(group: &str) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text("range"))
        .with_metadata(Bytes::from_static(SUBSCRIPTION));
    JoinGroupRequest::default()
        .with_group_id(id(group))
        .with_session_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol])
}

fn sync_request(group: &str, joined: &JoinGroupResponse) -> SyncGroupRequest {
    let shares = joined.members.iter().map(|member| {
        SyncGroupRequestAssignment::default()
            .with_member_id(member.member_id.clone())
            .with_assignment(Bytes::from_static(ASSIGNMENT))
    });
    SyncGroupRequest::default()
        .with_group_id(id(group))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(shares.collect())
}

fn heartbeat_request(group: &str, joined: &JoinGroupResponse) -> HeartbeatRequest {
    HeartbeatRequest::default()
        .with_group_id(id(group))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
}

fn consumer_join_request(group: &str, member: &str) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(id(group))
        .with_member_id(text(member))
        .with_rebalance_timeout_ms(600_000)
        .with_subscribed_topic_names(Some(vec![topic_name(TOPIC)]))
        .with_topic_partitions(Some(Vec::new()))
}

/// Makes a stable classic group of one.
async fn start_classic(client: &Client, group: &str) -> JoinGroupResponse {
    let joined = client.send(&join_request(group), 3).await;
    assert_eq!(client.send(&sync_request(group, &joined), 3).await.error_code, 0);
    joined
}

fn commit_request(group: &str, partitions: &[i32], offset: i64) -> OffsetCommitRequest {
    let partitions = partitions.iter().map(|partition| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(*partition)
            .with_committed_offset(offset)
            .with_committed_leader_epoch(4)
            .with_committed_metadata(Some(text("note")))
    });
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name(TOPIC))
        .with_partitions(partitions.collect());
    OffsetCommitRequest::default().with_group_id(id(group)).with_topics(vec![topic])
}

/// For partition 0.
async fn commit(client: &Client, group: &str, offset: i64) {
    let response = client.send(&commit_request(group, &[0], offset), 9).await;
    assert_eq!(response.topics[0].partitions[0].error_code, 0);
}

fn fetch_request(group: &str) -> OffsetFetchRequest {
    let topic = OffsetFetchRequestTopic::default().with_name(topic_name(TOPIC));
    let topics = vec![topic.with_partition_indexes(vec![0, 1])];
    OffsetFetchRequest::default().with_group_id(id(group)).with_topics(Some(topics))
}

/// Of partition 0.
async fn committed(client: &Client, group: &str) -> Result<i64, ResponseError> {
    let response = client.send(&fetch_request(group).with_require_stable(true), 7).await;
    error_of(response.error_code).map_or(Ok(()), Err)?;
    let partition = &response.topics[0].partitions[0];
    error_of(partition.error_code).map_or(Ok(partition.committed_offset), Err)
}

//! Groups under both protocols, and their offsets.

use anyhow::Result;
use bytes::Bytes;
use ferry_wire::{text, topic_name};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use super::probe::Probe;

/// A consumer's subscription, version 0, to the topic "g".
const SUBSCRIPTION: &[u8] = b"\0\0\0\0\0\x01\0\x01g\xff\xff\xff\xff";

fn group(name: &str) -> GroupId {
    GroupId(text(name))
}

fn commit(name: &str, topic: &str, metadata: &str) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default()
        .with_committed_offset(5)
        .with_committed_metadata(Some(text(metadata)));
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name(topic))
        .with_partitions(vec![partition]);
    OffsetCommitRequest::default().with_group_id(group(name)).with_topics(vec![topic])
}

pub fn committed(name: &str, topic: &str) -> OffsetFetchRequest {
    let topic = OffsetFetchRequestTopic::default()
        .with_name(topic_name(topic))
        .with_partition_indexes(vec![0]);
    OffsetFetchRequest::default().with_group_id(group(name)).with_topics(Some(vec![topic]))
}

fn delete_offset(name: &str) -> OffsetDeleteRequest {
    let topic = OffsetDeleteRequestTopic::default().with_name(topic_name("g"));
    OffsetDeleteRequest::default()
        .with_group_id(group(name))
        .with_topics(vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])])
}

fn delete(name: &str) -> DeleteGroupsRequest {
    DeleteGroupsRequest::default().with_groups_names(vec![group(name)])
}

fn describe(name: &str) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(vec![group(name)])
}

pub async fn offsets(probe: &mut Probe) -> Result<()> {
    probe.topic("g", &[]).await?;
    probe.coordinator(0, "plain").await?;
    for name in ["plain", "missing", "classic", "modern", "", "in-transaction"] {
        probe
            .ask_until("offsets before a commit", (&committed(name, "g"), 7), |answer| {
                answer.error_code == 0
            })
            .await?;
    }
    probe.ask("commit", &commit("plain", "g", "note"), 8).await?;
    probe.ask("commit to a missing topic", &commit("plain", "missing", ""), 8).await?;
    probe.ask("commit much metadata", &commit("plain", "g", &"x".repeat(5000)), 8).await?;
    for version in [8, 9] {
        let request = commit("missing", "g", "")
            .with_generation_id_or_member_epoch(3)
            .with_member_id(text("m"));
        probe.ask(&format!("commit v{version} as a member of no group"), &request, version).await?;
    }
    probe.ask("offsets after a commit", &committed("plain", "g"), 7).await?;
    probe.ask("all offsets", &committed("plain", "g").with_topics(None), 7).await?;
    for name in ["plain", "missing"] {
        for version in [5, 6] {
            probe.ask(&format!("describe v{version} {name}"), &describe(name), version).await?;
        }
        probe.ask(&format!("delete an offset of {name}"), &delete_offset(name), 0).await?;
        probe.ask(&format!("delete the group {name}"), &delete(name), 2).await?;
    }
    Ok(())
}

pub async fn classic(probe: &mut Probe) -> Result<()> {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text("range"))
        .with_metadata(SUBSCRIPTION.into());
    let join = JoinGroupRequest::default()
        .with_group_id(group("classic"))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol]);
    probe.ask("join no group", &join.clone().with_group_id(group("")), 7).await?;
    probe.ask("join with a short session", &join.clone().with_session_timeout_ms(1), 7).await?;
    probe.ask("join with no protocol", &join.clone().with_protocols(vec![]), 7).await?;
    probe.ask("join as a stranger", &join.clone().with_member_id(text("stranger")), 7).await?;
    let member = probe.ask("ask to join", &join, 7).await?.member_id;
    probe.ask("join", &join.clone().with_member_id(member.clone()), 7).await?;
    probe
        .ask("join with another type", &join.clone().with_protocol_type(text("connect")), 7)
        .await?;

    let as_member = |generation| {
        commit("classic", "g", "")
            .with_generation_id_or_member_epoch(generation)
            .with_member_id(member.clone())
    };
    probe.ask("commit before the assignment", &as_member(1), 8).await?;
    let assignment = SyncGroupRequestAssignment::default()
        .with_member_id(member.clone())
        .with_assignment(Bytes::from_static(b"all"));
    for (id, generation) in [(&member, 9), (&text("stranger"), 1), (&member, 1)] {
        let label = format!(
            "as {} in generation {generation}",
            if *id == member { "a member" } else { "a stranger" }
        );
        let sync =
            SyncGroupRequest::default().with_group_id(group("classic")).with_member_id(id.clone());
        let sync = sync.with_generation_id(generation).with_assignments(vec![assignment.clone()]);
        probe.ask(&format!("sync {label}"), &sync, 4).await?;
        let beat =
            HeartbeatRequest::default().with_group_id(group("classic")).with_member_id(id.clone());
        probe.ask(&format!("beat {label}"), &beat.with_generation_id(generation), 4).await?;
    }
    probe.ask("commit in the generation", &as_member(1), 8).await?;
    probe.ask("commit in another generation", &as_member(2), 8).await?;
    probe.ask("commit from outside", &commit("classic", "g", ""), 8).await?;
    probe
        .ask(
            "describe a stable group",
            &describe("classic").with_include_authorized_operations(true),
            5,
        )
        .await?;
    probe
        .ask_until("list the groups", (&ListGroupsRequest::default(), 5), |answer| {
            answer.error_code == 0
        })
        .await?;
    probe.ask("delete a busy group", &delete("classic"), 2).await?;
    probe.ask("delete an offset in use", &delete_offset("classic"), 0).await?;
    let leaving =
        [text("stranger"), member.clone()].map(|id| MemberIdentity::default().with_member_id(id));
    probe
        .ask(
            "leave",
            &LeaveGroupRequest::default()
                .with_group_id(group("classic"))
                .with_members(leaving.into()),
            4,
        )
        .await?;
    probe.ask("describe an empty group", &describe("classic"), 5).await.map(drop)
}

pub async fn consumer_protocol(probe: &mut Probe) -> Result<()> {
    let beat = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group("modern"))
        .with_member_id(text("m"));
    let join = (beat.clone().with_rebalance_timeout_ms(600_000))
        .with_subscribed_topic_names(Some(vec![topic_name("g")]))
        .with_topic_partitions(Some(vec![]));
    for (label, request) in [
        ("with no subscription", join.clone().with_subscribed_topic_names(None)),
        ("with an unknown assignor", join.clone().with_server_assignor(Some(text("dice")))),
        ("with a bad regex", join.clone().with_subscribed_topic_regex(Some(text("(")))),
        ("in a missing group", beat.clone().with_group_id(group("missing")).with_member_epoch(1)),
    ] {
        let answer = probe.connection.send_at(&request, 1).await?;
        probe.note(&format!("beat {label}"), &answer.error_code);
    }
    let assigned = |answer: &ConsumerGroupHeartbeatResponse| {
        answer.assignment.as_ref().is_some_and(|one| !one.topic_partitions.is_empty())
    };
    let joined = probe.wait_until("the member has its partition", (&join, 1), assigned).await?;
    probe.note("the assignment", &(joined.assignment, joined.heartbeat_interval_ms));
    let epoch = joined.member_epoch;
    for (label, request) in [
        ("in a later epoch", beat.clone().with_member_epoch(epoch + 5)),
        ("as a stranger", beat.clone().with_member_id(text("stranger")).with_member_epoch(epoch)),
    ] {
        let answer = probe.connection.send_at(&request, 1).await?;
        probe.note(&format!("beat {label}"), &answer.error_code);
    }
    for (ahead, version) in [(0, 9), (1, 9), (0, 8)] {
        let request = commit("modern", "g", "")
            .with_member_id(text("m"))
            .with_generation_id_or_member_epoch(epoch + ahead);
        probe.ask(&format!("commit v{version} {ahead} epochs ahead"), &request, version).await?;
    }
    probe.ask("describe it as classic", &describe("modern"), 6).await?;
    let request = ConsumerGroupDescribeRequest::default()
        .with_group_ids(vec![group("classic"), group("missing")]);
    probe.ask("describe what is no consumer group", &request, 1).await?;
    probe.ask("leave the consumer group", &beat.with_member_epoch(-1), 1).await.map(drop)
}

//! Makes one change to a cluster of one broker.

use std::ops::Range;

use ferry_client::{ClientError, Cluster, CommittedOffset, ConfigResource, NewTopic, OffsetSpec};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::security::{QuotaEntity, ScramMechanism};
use ferry_wire::{Offset, TopicPartition, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreatePartitionsRequest, DeleteGroupsRequest, GroupId, JoinGroupRequest, LeaveGroupRequest,
    ProduceRequest,
};

use crate::change::{self, Change};
use crate::contents::QUOTA;

type Result<T> = std::result::Result<T, ClientError>;

/// Later versions name a topic by its id, hand out a member id first, and list members.
const PRODUCE_VERSION: i16 = 12;
const JOIN_VERSION: i16 = 3;
const LEAVE_VERSION: i16 = 2;
/// Version 0 of a consumer's subscription, with no topics and no user data.
const EMPTY_SUBSCRIPTION: &[u8] = &[0, 0, 0, 0, 0, 0, 255, 255, 255, 255];

pub async fn apply(client: &Cluster, change: Change) -> Result<()> {
    match change {
        Change::Create { topic, partitions } => {
            client.create_topics(&[NewTopic::new(topic, partitions, 1)]).await
        }
        Change::Delete { topic } => {
            client.delete_topics(std::slice::from_ref(&topic)).await?;
            client.retrying(|| check_forgotten(client, &topic)).await
        }
        Change::Grow { topic, partitions } => grow(client, &topic, partitions).await,
        Change::Write { place, serials } => {
            client.retrying(|| write(client, &place, serials.clone())).await
        }
        Change::Join { group } => {
            // This waits for the group's coordinator.
            client.committed_offsets(std::slice::from_ref(&group)).await.all()?;
            client.retrying(|| join_and_leave(client, &group)).await
        }
        Change::Commit { group, place, offset } => {
            let (offset, metadata) = (Offset(offset), String::new());
            let committed = CommittedOffset { offset, leader_epoch: None, metadata };
            client.commit_offsets(&group, &[(place, committed)].into()).await
        }
        Change::DeleteGroup { group } => {
            let names = vec![GroupId(text(&group))];
            let reply =
                client.send(&DeleteGroupsRequest::default().with_groups_names(names)).await?;
            ClientError::check(group, reply.results[0].error_code, None)
        }
        Change::Trim { place, before } => {
            client.delete_records(&[(place, Offset(before))].into()).await.all().map(drop)
        }
        Change::Alter { topic, key, value } => {
            let change = [(key.to_owned(), value.map(str::to_owned))].into();
            let changes = [(ConfigResource::Topic(topic), change)].into();
            client.alter_configs(&changes).await.all().map(drop)
        }
        Change::Grant(acl) => client.create_acls(&[acl]).await,
        Change::Revoke(acl) => client.delete_acls(&[acl]).await,
        Change::Quota { user, rate } => {
            let change = [(QUOTA.to_owned(), rate.map(f64::from))].into();
            client.alter_quotas(&[(QuotaEntity::user(&user), change)].into()).await
        }
        Change::AddUser { user } => {
            client.set_scram_password(&user, ScramMechanism::Sha256, super::PASSWORD).await
        }
    }
}

/// Coordinators drop a deleted topic's positions a moment after the topic has gone.
async fn check_forgotten(client: &Cluster, topic: &str) -> Result<()> {
    let groups = Vec::from_iter(client.list_groups().await?);
    let offsets = client.committed_offsets(&groups).await.all()?;
    if offsets.values().flat_map(|it| it.keys()).any(|place| *place.topic == *topic) {
        return Err(ClientError::refused(topic, ResponseError::CoordinatorLoadInProgress));
    }
    Ok(())
}

async fn grow(client: &Cluster, topic: &str, partitions: i32) -> Result<()> {
    let entry = CreatePartitionsTopic::default().with_name(topic_name(topic));
    let entry = entry.with_count(partitions).with_assignments(None);
    let request = CreatePartitionsRequest::default().with_timeout_ms(60_000);
    let reply = client.send(&request.with_topics(vec![entry])).await?;
    ClientError::check(topic, reply.results[0].error_code, None)?;
    let last = [TopicPartition::new(topic, partitions - 1)];
    client.list_offsets(&last, OffsetSpec::Latest).await.all().map(drop)
}

async fn write(client: &Cluster, place: &TopicPartition, serials: Range<u32>) -> Result<()> {
    let connection = client.any_connection().await?;
    // A few records go one by one, and so pass any size limit. More pass all but a fence.
    let batch_size = if serials.len() <= 5 { 1 } else { 20 };
    for some in Vec::from_iter(serials).chunks(batch_size) {
        let mut batch = BatchBuilder::new(change::record(some[0]).2);
        for (key, value, _) in some.iter().map(|serial| change::record(*serial)) {
            batch.push(Some(key.as_bytes()), Some(value.as_bytes()));
        }
        let data = PartitionProduceData::default().with_index(place.partition);
        let data = vec![data.with_records(Some(batch.finish().into()))];
        let topic = TopicProduceData::default().with_name(topic_name(&place.topic));
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000);
        let request = request.with_topic_data(vec![topic.with_partition_data(data)]);
        let reply = connection.send_at(&request, PRODUCE_VERSION).await?;
        let answer = &reply.responses[0].partition_responses[0];
        ClientError::check(place, answer.error_code, answer.error_message.as_ref())?;
    }
    Ok(())
}

async fn join_and_leave(client: &Cluster, group: &str) -> Result<()> {
    let (connection, id) = (client.any_connection().await?, GroupId(text(group)));
    let protocol = JoinGroupRequestProtocol::default().with_name(text("range"));
    let request = JoinGroupRequest::default()
        .with_group_id(id.clone())
        .with_session_timeout_ms(60_000)
        .with_rebalance_timeout_ms(60_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol.with_metadata(EMPTY_SUBSCRIPTION.into())]);
    let joined = connection.send_at(&request, JOIN_VERSION).await?;
    ClientError::check(group, joined.error_code, None)?;
    let request = LeaveGroupRequest::default().with_group_id(id).with_member_id(joined.member_id);
    ClientError::check(group, connection.send_at(&request, LEAVE_VERSION).await?.error_code, None)
}

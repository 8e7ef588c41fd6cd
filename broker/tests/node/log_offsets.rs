//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Timestamp, topic_name};
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::*;

use crate::support::*;

async fn list_offset(
    node: &Client,
    partition: i32,
    timestamp: i64,
    version: i16,
) -> (i16, i64, i64) {
    let partition =
        ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp);
    let topic =
        ListOffsetsTopic::default().with_name(topic_name("t")).with_partitions(vec![partition]);
    let request =
        ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]);
    let answer = node.send(&request, version).await.topics.remove(0).partitions.remove(0);
    (answer.error_code, answer.offset, answer.timestamp)
}

#[tokio::test]
async fn offsets_are_listed_by_place_and_by_time_at_every_version() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[("retention.ms", "-1")]).await;
    for time in [100, 300, 200] {
        node.produce("t", 0, finish(BatchBuilder::new(Timestamp(time)), &["v"])).await;
    }
    for version in node.versions::<ListOffsetsRequest>().await {
        assert_eq!(list_offset(&node, 0, -2, version).await, (0, 0, -1));
        assert_eq!(list_offset(&node, 0, -1, version).await, (0, 3, -1));
        assert_eq!(list_offset(&node, 0, 150, version).await, (0, 1, 300));
        assert_eq!(list_offset(&node, 0, 301, version).await, (0, -1, -1));
        assert_eq!(
            list_offset(&node, 1, -1, version).await,
            (UnknownTopicOrPartition.code(), -1, -1)
        );
        let newest = if version >= 7 { (0, 1, 300) } else { (UnsupportedVersion.code(), -1, -1) };
        assert_eq!(list_offset(&node, 0, -3, version).await, newest);
    }
}

#[tokio::test]
async fn each_start_is_a_new_epoch_and_each_epoch_has_an_end() {
    // A restart takes two: one without a leader, and one with.
    let mut node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["a", "b"]).await;
    node = node.restart().await.restart().await;
    node.write("t", 0, &["c"]).await;
    node = node.restart().await;
    for version in node.versions::<OffsetForLeaderEpochRequest>().await {
        let cases = [
            ((6, 0), (0, 0, 2)),
            ((6, 3), (0, 0, 2)),
            ((6, 4), (0, 4, 3)),
            ((-1, 6), (0, 6, 3)),
            ((6, 7), (0, -1, -1)),
            ((5, 0), (FencedLeaderEpoch.code(), -1, -1)),
            ((7, 0), (UnknownLeaderEpoch.code(), -1, -1)),
        ];
        for ((current, asked), expected) in cases {
            let partition = OffsetForLeaderPartition::default()
                .with_current_leader_epoch(current)
                .with_leader_epoch(asked);
            let topic = OffsetForLeaderTopic::default()
                .with_topic(topic_name("t"))
                .with_partitions(vec![partition]);
            let response = node
                .send(&OffsetForLeaderEpochRequest::default().with_topics(vec![topic]), version)
                .await;
            let answer = &response.topics[0].partitions[0];
            assert_eq!(
                (answer.error_code, answer.leader_epoch, answer.end_offset),
                expected,
                "epoch {asked}"
            );
        }
    }
}

pub async fn delete_records(node: &Client, topic: &str, before: i64, version: i16) -> (i16, i64) {
    let partition = DeleteRecordsPartition::default().with_offset(before);
    let topic =
        DeleteRecordsTopic::default().with_name(topic_name(topic)).with_partitions(vec![partition]);
    let response =
        node.send(&DeleteRecordsRequest::default().with_topics(vec![topic]), version).await;
    let answer = &response.topics[0].partitions[0];
    (answer.error_code, answer.low_watermark)
}

#[tokio::test]
async fn deleted_records_stay_deleted() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    node.create_topic("compacted", 1, &[("cleanup.policy", "compact")]).await;
    node.write("t", 0, &["a", "b", "c", "d", "e"]).await;
    for version in node.versions::<DeleteRecordsRequest>().await {
        let before = i64::from(version) + 1;
        assert_eq!(delete_records(&node, "t", before, version).await, (0, before));
        assert_eq!(delete_records(&node, "t", 0, version).await, (0, before));
        assert_eq!(delete_records(&node, "t", 6, version).await, (OffsetOutOfRange.code(), -1));
        assert_eq!(
            delete_records(&node, "compacted", 0, version).await,
            (PolicyViolation.code(), -1)
        );
    }
    let node = node.restart().await;
    assert_eq!(list_offset(&node, 0, -2, 1).await, (0, 3, -1));
    assert_eq!(delete_records(&node, "t", -1, 0).await, (0, 5));
}

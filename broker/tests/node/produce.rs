//! Produce and InitProducerId.

use ferry_wire::batch::{BatchBuilder, Compression, batches};
use ferry_wire::{Now, ProducerEpoch, ProducerId, Timestamp};
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::*;

use crate::support::*;

#[tokio::test]
async fn every_version_appends_and_refuses_a_bad_checksum() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    let id = node.topic_id("t").await;
    let mut damaged = batch(&["never stored"]).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    for (offset, version) in (0..).zip(node.versions::<ProduceRequest>().await) {
        let cases = [
            (0, batch(&["v"]), (0, offset)),
            (0, damaged.clone().into(), (CorruptMessage.code(), -1)),
            (1, batch(&["v"]), (UnknownTopicOrPartition.code(), -1)),
        ];
        for (partition, bytes, expected) in cases {
            let mut request = produce_request("t", partition, bytes);
            request.topic_data[0].topic_id = id;
            let response = node.send(&request, version).await;
            let answer = &response.responses[0].partition_responses[0];
            assert_eq!((answer.error_code, answer.base_offset), expected, "v{version}");
        }
    }
    assert!(node.read("t", 0, 0).await.iter().all(|value| value == "v"));
}

#[tokio::test]
async fn a_retry_is_stored_once_even_across_a_restart() {
    let mut node = TestNode::start().await;
    node.create_topic("t", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    let mut ids = Vec::new();
    for version in node.versions::<InitProducerIdRequest>().await {
        let response =
            node.send(&InitProducerIdRequest::default().with_transactional_id(None), version).await;
        assert_eq!((response.error_code, response.producer_epoch), (0, 0));
        ids.push(response.producer_id.0);
    }
    let numbered = |sequence, value| {
        finish(
            BatchBuilder::new(Now::read().wall).producer(
                ProducerId(ids[0]),
                ProducerEpoch(0),
                sequence,
            ),
            &[value],
        )
    };
    assert_eq!(node.produce("t", 0, numbered(0, "a")).await.base_offset, 0);
    let first_try = node.produce("t", 0, numbered(1, "b")).await;
    node = node.restart().await;
    assert_eq!(node.produce("t", 0, numbered(1, "b")).await, first_try);
    assert_eq!(
        node.produce("t", 0, numbered(5, "gap")).await.error_code,
        OutOfOrderSequenceNumber.code()
    );
    assert_eq!(node.read("t", 0, 0).await, ["a", "b"]);

    ids.push(
        node.send(&InitProducerIdRequest::default().with_transactional_id(None), 0)
            .await
            .producer_id
            .0,
    );
    assert!(ids.is_sorted_by(|a, b| a < b), "{ids:?}");
}

#[tokio::test]
async fn the_topics_configs_shape_what_is_stored() {
    let node = TestNode::start().await;
    let configs = [
        ("compression.type", "zstd"),
        ("message.timestamp.type", "LogAppendTime"),
        ("max.message.bytes", "200"),
    ];
    node.create_topic("t", 1, &configs).await;
    let answer = node.produce("t", 0, finish(BatchBuilder::new(Timestamp(5)), &["a"])).await;
    let request = fetch_request("t", &[(0, 0)]);
    let stored = node.send(&request, 12).await.responses[0].partitions[0].records.clone().unwrap();
    let stored = batches(&stored).next().unwrap().unwrap();
    assert_eq!(
        (stored.compression(), stored.max_timestamp().0),
        (Compression::Zstd, answer.log_append_time_ms)
    );
    assert_eq!(
        node.send(&request, 9).await.responses[0].partitions[0].error_code,
        UnsupportedCompressionType.code()
    );
    assert_eq!(
        node.produce("t", 0, batch(&[&"x".repeat(300)])).await.error_code,
        MessageTooLarge.code()
    );
}

#[tokio::test]
async fn bad_acks_and_internal_topics_are_refused() {
    let node = TestNode::start().await;
    node.create_topic("t", 1, &[]).await;
    node.create_topic("__transaction_state", 1, &[]).await;
    let response = node.send(&produce_request("t", 0, batch(&["a"])).with_acks(2), 9).await;
    assert_eq!(response.responses[0].partition_responses[0].error_code, InvalidRequiredAcks.code());
    assert_eq!(
        node.produce("__transaction_state", 0, batch(&["a"])).await.error_code,
        InvalidTopicException.code()
    );
}

//! The check between a transaction and its writes (KIP-890).

use ferry_coordinator_runtime::Marker;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};

use super::*;

#[tokio::test]
async fn produce_needs_or_adds_its_partition_at_every_version() {
    let node = start_node(&[]).await;
    for version in node.versions::<ProduceRequest>().await {
        let producer = Producer::start(&node, &format!("v{version}")).await;
        let refusal = match version {
            ADDING_PRODUCE.. => InvalidProducerEpoch,
            CLASSIC_PRODUCE => TransactionAbortable,
            _ => InvalidTxnState,
        };
        if version < ADDING_PRODUCE {
            assert_eq!(producer.write(&node, 0, 0, version).await, Err(refusal));
            producer.add(&node, 0).await;
        } else {
            assert_eq!(producer.write(&node, 0, 1, version).await, Err(OutOfOrderSequenceNumber));
        }
        producer.write(&node, 0, 0, version).await.unwrap();
        producer
            .end(&node, true, if version < ADDING_PRODUCE { CLASSIC_END } else { BUMPING_END })
            .await
            .unwrap();
        assert_eq!(
            producer.write(&node, 0, 1, version).await,
            Err(refusal),
            "a late write at v{version}"
        );
        assert_eq!(held_back(&node).await, 0);
    }
}

#[tokio::test]
async fn each_partition_of_a_request_gets_its_own_verdict() {
    let node = start_node(&[]).await;
    let producer = Producer::start(&node, "id").await;
    producer.add(&node, 1).await;
    let mut request = producer.produce_request(0, 0);
    for partition in [9, 1] {
        request.topic_data.extend(producer.produce_request(partition, 0).topic_data);
    }
    let verdicts = async |request: &ProduceRequest| -> Vec<Answer> {
        let topics = node.send(request, CLASSIC_PRODUCE).await.responses;
        topics.iter().map(|topic| answer(topic.partition_responses[0].error_code)).collect()
    };
    let anonymous = request.clone().with_transactional_id(None);
    assert_eq!(verdicts(&anonymous).await[2], Err(TransactionalIdAuthorizationFailed));
    assert_eq!(
        verdicts(&request).await,
        [Err(TransactionAbortable), Err(UnknownTopicOrPartition), Ok(())]
    );
}

fn commit_offset_request(producer: &Producer, offset: i64) -> TxnOffsetCommitRequest {
    let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = TxnOffsetCommitRequestTopic::default().with_name(topic_name(TOPIC));
    TxnOffsetCommitRequest::default()
        .with_transactional_id(producer.name.clone())
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
        .with_group_id(text("group").into())
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

async fn commit_offset(client: &Client, producer: &Producer, offset: i64, version: i16) -> Answer {
    let request = commit_offset_request(producer, offset);
    let code = |reply: &TxnOffsetCommitResponse| reply.topics[0].partitions[0].error_code;
    answer(code(&settled(async || client.send(&request, version).await, code).await))
}

async fn add_group(client: &Client, producer: &Producer) {
    let request = AddOffsetsToTxnRequest::default().with_group_id(text("group").into());
    let request =
        request.with_transactional_id(producer.name.clone()).with_producer_id(producer.id.into());
    assert_eq!(client.send(&request.with_producer_epoch(producer.epoch), 3).await.error_code, 0);
}

/// Fails if a transaction that holds an offset of the group never ends.
async fn stable_offset(client: &Client) -> Option<i64> {
    let request = OffsetFetchRequest::default()
        .with_group_id(GroupId(text("group")))
        .with_topics(None)
        .with_require_stable(true);
    crate::support::eventually("the group's offsets are stable", async || {
        let reply = client.send(&request, 7).await;
        let entry = reply.topics.iter().flat_map(|topic| &topic.partitions).next();
        let is_stable = reply.error_code == 0 && entry.is_none_or(|it| it.error_code == 0);
        is_stable.then(|| entry.map(|it| it.committed_offset))
    })
    .await
}

#[tokio::test]
async fn offsets_count_only_once_committed_at_every_version() {
    let node = start_node(&[]).await;
    for version in node.versions::<TxnOffsetCommitRequest>().await {
        let mut producer = Producer::start(&node, &format!("v{version}")).await;
        let kept = 100 + i64::from(version);
        for (offset, commit) in [(kept, true), (7, false)] {
            if version < 5 {
                let refusal = if version < 4 { InvalidTxnState } else { TransactionAbortable };
                assert_eq!(commit_offset(&node, &producer, offset, version).await, Err(refusal));
                add_group(&node, &producer).await;
            }
            commit_offset(&node, &producer, offset, version).await.unwrap();
            producer = producer
                .end(&node, commit, if version < 5 { CLASSIC_END } else { BUMPING_END })
                .await
                .unwrap();
            assert_eq!(stable_offset(&node).await, Some(kept));
        }
        Producer::start(&node, &producer.name).await;
        assert_eq!(commit_offset(&node, &producer, 8, version).await, Err(InvalidProducerEpoch));
    }
}

#[tokio::test]
async fn a_marker_that_comes_again_late_does_not_end_the_next_transaction() {
    let node = start_node(&[("offsets.topic.num.partitions", "1")]).await;
    let first = Producer::start(&node, "id").await;
    first.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    commit_offset(&node, &first, 1, 5).await.unwrap();
    let next = first.end(&node, false, BUMPING_END).await.unwrap();
    let repeat_the_abort = async |topic| {
        let marker = WritableTxnMarker::default()
            .with_coordinator_epoch(i32::MAX)
            .with_unknown_tagged_field(Marker::BUMPING_TAG, Default::default());
        next.send_marker(&node, marker, &TopicPartition::new(topic, 0)).await
    };

    next.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    commit_offset(&node, &next, 2, 5).await.unwrap();
    for topic in [TOPIC, "__consumer_offsets"] {
        assert_eq!(repeat_the_abort(topic).await, Err(InvalidProducerEpoch));
    }
    next.end(&node, true, BUMPING_END).await.unwrap();
    assert_eq!(log(&node, 0).await, ["data@0", "abort@1", "data@1", "commit@2"]);
    assert_eq!(stable_offset(&node).await, Some(2));
}

/// The classic protocol keeps its epoch, so nothing but the admission stops a late write.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_write_that_races_an_abort_never_leaves_a_transaction_open() {
    let node = start_node(&[]).await;
    let (writer, committer) =
        (Client::connect(&node.address).await, Client::connect(&node.address).await);
    let producer = Producer::start(&node, "id").await;
    let mut sequence = 0;
    for _ in 0..100 {
        producer.add(&node, 0).await;
        add_group(&node, &producer).await;
        let (written, _, ended) = tokio::join!(
            producer.write(&writer, 0, sequence, CLASSIC_PRODUCE),
            commit_offset(&committer, &producer, 1, 4),
            producer.end(&node, false, CLASSIC_END),
        );
        ended.unwrap();
        sequence += i32::from(written.is_ok());
        assert_eq!((held_back(&node).await, stable_offset(&node).await), (0, None));
    }
}

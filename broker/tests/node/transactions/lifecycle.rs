//! Starting, ending, fencing and timing out.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;

use super::*;

fn fenced_at(version: i16, first_with_producer_fenced: i16) -> ResponseError {
    if version >= first_with_producer_fenced { ProducerFenced } else { InvalidProducerEpoch }
}

#[tokio::test]
async fn init_bumps_the_epoch_at_every_version() {
    let node = start_node(&[]).await;
    for version in node.versions::<InitProducerIdRequest>().await {
        let request = Producer::init_request(&format!("v{version}"));
        let first = Producer::init(&node, &request, version).await.unwrap();
        let second = Producer::init(&node, &request, version).await.unwrap();
        assert_eq!((first.epoch, second.epoch, second.id), (0, 1, first.id));
        let too_long = request.clone().with_transaction_timeout_ms(900_001);
        assert_eq!(Producer::init(&node, &too_long, version).await, Err(InvalidTransactionTimeout));
        assert_eq!(
            Producer::init(&node, &Producer::init_request(""), version).await,
            Err(InvalidRequest)
        );
        if version >= 3 {
            let bump = |epoch| {
                request.clone().with_producer_id(first.id.into()).with_producer_epoch(epoch)
            };
            assert_eq!(Producer::init(&node, &bump(1), version).await.unwrap().epoch, 2);
            assert_eq!(Producer::init(&node, &bump(0), version).await, Err(fenced_at(version, 4)));
            assert_eq!(Producer::init(&node, &bump(-1), version).await, Err(InvalidRequest));
        }
    }
}

async fn add(
    client: &Client,
    producer: &Producer,
    partitions: &[i32],
    verify_only: bool,
    version: i16,
) -> Vec<Answer> {
    let request = producer.add_request(partitions);
    let topics = if version < 4 {
        client.send(&request, version).await.results_by_topic_v3_and_below
    } else {
        let transaction = AddPartitionsToTxnTransaction::default()
            .with_transactional_id(producer.name.clone())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_verify_only(verify_only)
            .with_topics(request.v3_and_below_topics);
        let request = AddPartitionsToTxnRequest::default().with_transactions(vec![transaction]);
        client.send(&request, version).await.results_by_transaction.remove(0).topic_results
    };
    topics[0]
        .results_by_partition
        .iter()
        .map(|result| answer(result.partition_error_code))
        .collect()
}

#[tokio::test]
async fn partitions_are_added_all_or_none_at_every_version() {
    let node = start_node(&[]).await;
    for version in node.versions::<AddPartitionsToTxnRequest>().await {
        let name = format!("v{version}");
        let (old, producer) =
            (Producer::start(&node, &name).await, Producer::start(&node, &name).await);
        let refused = add(&node, &producer, &[1, 9], false, version).await;
        assert_eq!(refused, [Err(OperationNotAttempted), Err(UnknownTopicOrPartition)]);
        assert_eq!(add(&node, &old, &[1], false, version).await, [Err(fenced_at(version, 2))]);
        assert_eq!(add(&node, &producer, &[0], false, version).await, [Ok(())]);
        if version >= 4 {
            assert_eq!(
                add(&node, &producer, &[0, 1], true, version).await,
                [Ok(()), Err(TransactionAbortable)]
            );
        }
        assert_eq!(producer.describe(&node).await.topics[0].partitions, [0]);
    }
}

#[tokio::test]
async fn a_groups_partition_is_added_at_every_version() {
    let node = start_node(&[]).await;
    for version in node.versions::<AddOffsetsToTxnRequest>().await {
        let producer = Producer::start(&node, &format!("v{version}")).await;
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(producer.name.clone())
            .with_producer_id(producer.id.into())
            .with_group_id(text("group").into());
        assert_eq!(node.send(&request, version).await.error_code, 0);
        assert_eq!(producer.describe(&node).await.topics[0].topic.as_str(), "__consumer_offsets");
        let reply = node.send(&request.with_producer_epoch(7), version).await;
        assert_eq!(answer(reply.error_code), Err(fenced_at(version, 2)));
    }
}

#[tokio::test]
async fn transactions_commit_and_abort_at_every_version() {
    let node = start_node(&[]).await;
    let mut expected = Vec::new();
    for version in node.versions::<EndTxnRequest>().await {
        for (commit, marker) in [(true, "commit"), (false, "abort")] {
            let producer = Producer::start(&node, &format!("v{version}-{marker}")).await;
            assert_eq!(producer.end(&node, true, version).await, Err(InvalidTxnState));
            for partition in 0..2 {
                producer.add(&node, partition).await;
                producer.write(&node, partition, 0, CLASSIC_PRODUCE).await.unwrap();
            }
            assert_eq!(held_back(&node).await, 1);
            let stranger = Producer { epoch: 7, ..producer.clone() };
            assert_eq!(stranger.end(&node, commit, version).await, Err(fenced_at(version, 2)));

            let next = producer.end(&node, commit, version).await.unwrap();
            assert_eq!(next.epoch, i16::from(version >= BUMPING_END));
            assert_eq!(producer.end(&node, commit, version).await.as_ref(), Ok(&next));
            assert_eq!(held_back(&node).await, 0);
            expected.extend(["data@0".to_owned(), format!("{marker}@{}", next.epoch)]);
        }
    }
    assert_eq!([log(&node, 0).await, log(&node, 1).await], [expected.clone(), expected]);
}

#[tokio::test]
async fn a_successor_aborts_the_open_transaction_and_shuts_its_producer_out() {
    let node = start_node(&[]).await;
    let old = Producer::start(&node, "id").await;
    old.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    assert_eq!(Producer::start(&node, "id").await.epoch, 2);
    assert_eq!(old.write(&node, 0, 1, ADDING_PRODUCE).await, Err(InvalidProducerEpoch));
    assert_eq!(old.end(&node, true, BUMPING_END).await, Err(ProducerFenced));
    assert_eq!(log(&node, 0).await, ["data@0", "abort@1"]);
}

#[tokio::test]
async fn a_transaction_times_out() {
    let node = start_node(&[]).await;
    let request = Producer::init_request("id").with_transaction_timeout_ms(1);
    let producer = Producer::init(&node, &request, 4).await.unwrap();
    producer.add(&node, 0).await;
    producer.wait_for(&node, "CompleteAbort").await;
    assert_eq!(log(&node, 0).await, ["abort@1"]);
    assert_eq!(producer.end(&node, true, CLASSIC_END).await, Err(ProducerFenced));
}

#[tokio::test]
async fn an_idle_id_expires() {
    let node = start_node(&[("transactional.id.expiration.ms", "1")]).await;
    let producer = Producer::start(&node, "id").await;
    let gone = async || answer(producer.describe(&node).await.error_code).err();
    assert_eq!(eventually("the id expires", gone).await, TransactionalIdNotFound);
}

#[tokio::test]
async fn an_open_transaction_survives_a_restart() {
    let node = start_node(&[]).await;
    let producer = Producer::start(&node, "id").await;
    producer.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    let node = node.restart().await;
    producer.wait_for(&node, "Ongoing").await;
    assert_eq!(held_back(&node).await, 1);
    producer.write(&node, 0, 1, ADDING_PRODUCE).await.unwrap();
    producer.end(&node, true, BUMPING_END).await.unwrap();
    assert_eq!(log(&node, 0).await, ["data@0", "data@0", "commit@1"]);
}

#[tokio::test]
async fn markers_that_were_never_written_follow_a_restart() {
    let node = start_node(&[]).await;
    let producer = Producer::start(&node, "id").await;
    // From here the partition takes markers only from the coordinator's next epoch.
    producer.abort_by_hand(&node, TOPIC, 1).await.unwrap();
    producer.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    assert_eq!(node.send(&producer.end_request(true), BUMPING_END).await.error_code, 0);
    let next = Producer { epoch: 1, ..producer.clone() };
    assert_eq!(next.write(&node, 1, 0, ADDING_PRODUCE).await, Err(ConcurrentTransactions));
    assert_eq!(next.write(&node, 1, 0, CLASSIC_PRODUCE).await, Err(NotEnoughReplicas));
    assert_eq!(held_back(&node).await, 1);

    let node = node.restart().await;
    producer.wait_for(&node, "CompleteCommit").await;
    assert_eq!(log(&node, 0).await, ["abort@0", "data@0", "commit@1"]);
}

#[tokio::test]
async fn a_deleted_topic_does_not_keep_a_transaction_from_ending() {
    let node = start_node(&[]).await;
    let producer = Producer::start(&node, "id").await;
    producer.write(&node, 0, 0, ADDING_PRODUCE).await.unwrap();
    node.cluster.delete_topics(&[TOPIC.to_owned()]).await.unwrap();
    assert_eq!(producer.end(&node, true, BUMPING_END).await.unwrap().epoch, 1);
}

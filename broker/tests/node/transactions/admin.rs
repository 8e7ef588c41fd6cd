//! What an operator sees of transactions, and how one that hangs is aborted.

use kafka_protocol::ResponseError::*;

use super::*;

#[tokio::test]
async fn transactions_are_listed_and_filtered_at_every_version() {
    let node = start_node(&[]).await;
    let (idle, open) = (Producer::start(&node, "idle").await, Producer::start(&node, "open").await);
    open.add(&node, 0).await;
    for version in node.versions::<ListTransactionsRequest>().await {
        let all = ListTransactionsRequest::default;
        let list = async |request: ListTransactionsRequest| {
            let reply = node.send(&request, version).await;
            let rows = reply.transaction_states.iter();
            let mut rows: Vec<_> = rows
                .map(|row| format!("{} {}", row.transactional_id.0, row.transaction_state))
                .collect();
            rows.sort();
            rows.extend(reply.unknown_state_filters.iter().map(|name| format!("no {name}")));
            answer(reply.error_code).map(|()| rows.join(", "))
        };
        assert_eq!(list(all()).await.unwrap(), "idle Empty, open Ongoing");
        let states = ["Ongoing", "Dead", "Sleepy"].map(text).to_vec();
        assert_eq!(
            list(all().with_state_filters(states)).await.unwrap(),
            "open Ongoing, no Sleepy"
        );
        assert_eq!(
            list(all().with_producer_id_filters(vec![idle.id.into()])).await.unwrap(),
            "idle Empty"
        );
        if version >= 1 {
            assert!(!list(all().with_duration_filter(3_600_000)).await.unwrap().contains("open"));
        }
        if version >= 2 {
            let matching = |pattern| all().with_transactional_id_pattern(Some(text(pattern)));
            assert_eq!(list(matching("o.*|id")).await.unwrap(), "open Ongoing");
            assert_eq!(list(matching("(")).await, Err(InvalidRegularExpression));
        }
    }
}

#[tokio::test]
async fn a_transaction_is_described() {
    let node = start_node(&[]).await;
    assert_eq!(node.versions::<DescribeTransactionsRequest>().await, 0..=0);
    let producer = Producer::start(&node, "id").await;
    assert_eq!(producer.describe(&node).await.transaction_start_time_ms, -1);
    producer.add(&node, 1).await;
    let found = producer.describe(&node).await;
    assert_eq!(
        (found.producer_id.0, found.producer_epoch, found.transaction_timeout_ms),
        (producer.id, 0, 900_000)
    );
    assert_eq!(
        (found.topics[0].topic.as_str(), &found.topics[0].partitions[..]),
        (TOPIC, &[1][..])
    );
    assert!(found.transaction_start_time_ms > 0);
    for (name, error) in [("other", TransactionalIdNotFound), ("", InvalidRequest)] {
        let unknown = Producer { name: text(name).into(), ..producer.clone() };
        assert_eq!(answer(unknown.describe(&node).await.error_code), Err(error));
    }
}

#[tokio::test]
async fn a_hanging_transaction_is_found_and_aborted() {
    let node = start_node(&[("transaction.partition.verification.enable", "false")]).await;
    assert_eq!(node.versions::<DescribeProducersRequest>().await, 0..=0);
    assert_eq!(node.versions::<WriteTxnMarkersRequest>().await, 1..=1);
    let producer = Producer { name: text("lost").into(), id: 77, epoch: 3 };
    node.write(TOPIC, 0, &["before"]).await;
    producer.write(&node, 0, 0, CLASSIC_PRODUCE).await.unwrap();

    let partition = TopicPartition::new(TOPIC, 0);
    let describe = async || {
        node.cluster.describe_producers(std::slice::from_ref(&partition)).await.all().unwrap()
            [&partition][0]
    };
    let hanging = describe().await;
    assert_eq!((hanging.id.0, hanging.epoch.0, hanging.last_sequence), (77, 3, 0));
    assert_eq!(hanging.transaction_start, Some(Offset(1)));

    let with_epoch = |epoch| Producer { epoch, ..producer.clone() };
    assert_eq!(with_epoch(2).abort_by_hand(&node, TOPIC, 5).await, Err(InvalidProducerEpoch));
    assert_eq!(with_epoch(-1).abort_by_hand(&node, TOPIC, 5).await, Err(InvalidRequest));
    assert_eq!(producer.abort_by_hand(&node, "missing", 5).await, Err(UnknownTopicOrPartition));
    assert_eq!(held_back(&node).await, 1);
    producer.abort_by_hand(&node, TOPIC, 5).await.unwrap();
    assert_eq!((held_back(&node).await, describe().await.transaction_start), (0, None));
    assert_eq!(producer.abort_by_hand(&node, TOPIC, 4).await, Err(TransactionCoordinatorFenced));
}

#[tokio::test]
async fn a_mirrored_partition_takes_no_marker_and_joins_no_transaction() {
    let source = start_node(&[]).await;
    let remote = Producer::start(&source, "id").await;
    remote.write(&source, 0, 0, ADDING_PRODUCE).await.unwrap();

    let node = TestNode::with(&[
        ("mirror.state.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
    ])
    .await;
    let settings = [("bootstrap.servers".to_owned(), source.address.clone())].into();
    node.cluster.create_mirror("m", &settings).await.unwrap();
    node.cluster.start_mirror("m", TOPIC, "").await.unwrap();
    let partition = TopicPartition::new(TOPIC, 0);
    let copied = async || {
        let fetched =
            node.cluster.fetch(&partition, Offset(0), 1, Isolation::ReadUncommitted).await;
        fetched.ok().filter(|fetched| fetched.high_watermark == Offset(1))
    };
    eventually("the record is copied", copied).await;

    remote.abort_by_hand(&node, TOPIC, 0).await.unwrap();
    assert_eq!(log(&node, 0).await, ["data@0"]);

    let request = FindCoordinatorRequest::default().with_key(text("id")).with_key_type(1);
    assert_eq!(node.send(&request, 3).await.error_code, 0);
    let local = Producer::start(&node, "id").await;
    assert_eq!(local.write(&node, 0, 0, ADDING_PRODUCE).await, Err(PolicyViolation));
    assert_eq!(local.describe(&node).await.transaction_state.as_str(), "Empty");
}

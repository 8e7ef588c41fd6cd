//! Forwarding and the switch between two nodes, request by request.

use ferry_client::NewTopic;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::forwarding::{DescribeForwardingRequest, SwitchPhase};
use ferry_wire::{Now, ProducerEpoch, ProducerId, text, topic_name};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, ApiVersionsRequest, EndTxnRequest, FindCoordinatorRequest,
    InitProducerIdRequest,
};

use super::cli::tool;
use super::*;

/// The source has "t", with the one record "old", and the destination forwards it.
async fn forwarded() -> (TestNode, TestNode) {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["old"]).await;
    mirror.mirror(&source.address, "t.*", &[]).await;
    mirror.copied_up_to("t", 1).await;
    assert_eq!(mirror.says("--forward").await, "Forwarding: t\n");
    (source, mirror)
}

/// A producer that repeats no call but those that a real one would.
#[derive(Clone, Copy)]
struct Producer {
    id: i64,
    epoch: i16,
}

impl Producer {
    fn batch(self, sequence: i32) -> BatchBuilder {
        let builder = BatchBuilder::new(Now::read().wall);
        builder.producer(ProducerId(self.id), ProducerEpoch(self.epoch), sequence)
    }
}

fn is_final(code: i16) -> bool {
    ResponseError::try_from_code(code)
        .is_none_or(|it| !it.is_retriable() && it != ResponseError::ConcurrentTransactions)
}

impl Client {
    async fn says(&self, action: &str) -> String {
        let (code, printed) = tool(self, &format!("{action} --mirror m")).await;
        assert_eq!(code, 0, "{action}: {printed}");
        printed.split_inclusive('\n').filter(|line| !line.starts_with("waiting: ")).collect()
    }

    async fn refuses(&self, action: &str, why: &str) {
        let (code, printed) = tool(self, &format!("{action} --mirror m")).await;
        assert!(code == 1 && printed.contains(why), "{action}: {printed}");
    }

    async fn init_producer(&self, id: Option<&str>) -> Producer {
        let find = FindCoordinatorRequest::default().with_key(text("any")).with_key_type(1);
        let request = InitProducerIdRequest::default()
            .with_transactional_id(id.map(|id| text(id).into()))
            .with_transaction_timeout_ms(600_000);
        let granted = eventually("there is a producer id", async || {
            self.send(&find, 3).await;
            Some(self.send(&request, 4).await).filter(|it| is_final(it.error_code))
        });
        let granted = granted.await;
        assert_eq!(granted.error_code, 0);
        Producer { id: granted.producer_id.0, epoch: granted.producer_epoch }
    }

    /// Writes to "t" in a transaction of "till", and returns the first error code.
    async fn write_in_transaction(&self, producer: Producer, sequence: i32, value: &str) -> i16 {
        let topic = AddPartitionsToTxnTopic::default().with_name(topic_name("t"));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text("till").into())
            .with_v3_and_below_producer_id(producer.id.into())
            .with_v3_and_below_producer_epoch(producer.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![0])]);
        let added = eventually("the partition is added", async || {
            let topics = self.send(&request, 3).await.results_by_topic_v3_and_below;
            Some(topics[0].results_by_partition[0].partition_error_code).filter(|it| is_final(*it))
        });
        let batch = finish(producer.batch(sequence).transactional(), &[value]);
        let request =
            produce_request("t", 0, batch).with_transactional_id(Some(text("till").into()));
        match added.await {
            0 => self.send(&request, 9).await.responses[0].partition_responses[0].error_code,
            refusal => refusal,
        }
    }

    async fn commit_transaction(&self, producer: Producer) -> i16 {
        let request = EndTxnRequest::default()
            .with_transactional_id(text("till").into())
            .with_producer_id(producer.id.into())
            .with_producer_epoch(producer.epoch)
            .with_committed(true);
        let end = async || Some(self.send(&request, 3).await.error_code).filter(|it| is_final(*it));
        eventually("the transaction ends", end).await
    }

    async fn shows_transaction_version(&self) -> bool {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("test"))
            .with_client_software_version(text("1"));
        let features = self.send(&request, 3).await.finalized_features;
        features.iter().any(|it| it.name.as_str() == "transaction.version")
    }
}

#[tokio::test]
async fn a_forwarded_write_has_the_sources_offset_and_can_be_read_at_once() {
    let (source, mirror) = forwarded().await;
    assert_eq!(source.write("t", 0, &["direct"]).await, 1);
    assert_eq!(mirror.write("t", 0, &["moved"]).await, 2);
    assert_eq!(mirror.read("t", 0, 0).await, ["old", "direct", "moved"]);
    assert_eq!(source.log("t", 0, 3).await, mirror.log("t", 0, 3).await);
    let described = mirror.says("--describe").await;
    let client = described.lines().last().unwrap();
    assert!(described.contains("Forwarded: t\n") && client.ends_with("topic  t"), "{described}");

    mirror.refuses("--pause", "forwarded").await;
    mirror.refuses("--stop", "use --promote").await;
    mirror.refuses("--unforward", "writes to \"t\"").await;
    mirror.says("--unforward --force").await;
    assert_ne!(mirror.produce("t", 0, batch(&["refused"])).await.error_code, 0);
    mirror.refuses("--promote", "not forwarded").await;
    assert_eq!(source.write("t", 0, &["back"]).await, 3);
}

#[tokio::test]
async fn a_batch_that_the_source_stored_is_not_stored_again_after_the_switch() {
    let (source, mirror) = forwarded().await;
    let producer = mirror.init_producer(None).await;
    let write = async |sequence, value| {
        let answer = mirror.produce("t", 0, finish(producer.batch(sequence), &[value])).await;
        (answer.error_code, answer.base_offset)
    };
    assert_eq!([write(0, "a").await, write(0, "a").await], [(0, 1); 2]);
    assert_eq!(mirror.says("--promote").await, "Promoted and writable: t\n");
    assert_eq!([write(0, "a").await, write(1, "b").await], [(0, 1), (0, 2)]);
    assert_eq!(mirror.read("t", 0, 0).await, ["old", "a", "b"]);

    let late = source.produce("t", 0, batch(&["a write that comes too late"])).await;
    assert_eq!(late.error_code, ResponseError::MessageTooLarge.code());
    assert_eq!(mirror.says("--promote").await, "Already writable: t\n");
    let mirror = mirror.restart().await;
    let again = eventually("the node leads", async || {
        let answer = mirror.produce("t", 0, finish(producer.batch(1), &["b"])).await;
        (answer.error_code == 0).then_some(answer.base_offset)
    });
    assert_eq!(again.await, 2);
}

#[tokio::test]
async fn pipelined_writes_keep_their_order_through_the_switch() {
    let (_source, mirror) = forwarded().await;
    let writer = Client::connect(&mirror.address).await;
    let is_over = std::cell::Cell::new(false);
    let write = async {
        let mut next = 1;
        while !is_over.get() {
            let values = Vec::from_iter((next..next + 20).map(|it: i64| format!("value {it:09}")));
            let requests =
                values.iter().map(|it| produce_request("t", 0, batch(&[it])).with_acks(1));
            let requests = Vec::from_iter(requests);
            for response in join_all(requests.iter().map(|it| writer.send(it, 9))).await {
                let answer = &response.responses[0].partition_responses[0];
                assert_eq!((answer.error_code, answer.base_offset), (0, next));
                next += 1;
            }
        }
        next
    };
    let promote = async {
        mirror.says("--promote").await;
        is_over.set(true);
    };
    let (end, ()) = tokio::join!(write, promote);
    let expected = Vec::from_iter((1..end).map(|it| format!("value {it:09}")));
    assert_eq!(values(&mirror.log("t", 0, end).await.1)[1..], expected);
}

#[tokio::test]
async fn a_switch_waits_for_an_open_transaction_and_keeps_a_zombie_fenced() {
    let (source, mirror) = forwarded().await;
    assert!(!mirror.shows_transaction_version().await);
    let zombie = source.init_producer(Some("till")).await;
    let producer = mirror.init_producer(Some("till")).await;
    assert_eq!((producer.id, producer.epoch), (zombie.id, zombie.epoch + 1));
    assert_eq!(mirror.write_in_transaction(producer, 0, "before").await, 0);

    let commit = async {
        let request = DescribeForwardingRequest { mirror: "m".into(), ..Default::default() };
        eventually("the switch waits", async || {
            let topics = mirror.cluster.describe_forwarding(&request).await.unwrap().topics;
            (topics[0].switch == SwitchPhase::Draining).then_some(())
        })
        .await;
        assert_eq!(mirror.commit_transaction(producer).await, 0);
    };
    tokio::join!(commit, mirror.says("--promote"));
    drop(source);

    let fenced = mirror.write_in_transaction(zombie, 0, "zombie").await;
    assert_eq!(fenced, ResponseError::ProducerFenced.code());
    assert_eq!(mirror.write_in_transaction(producer, 1, "after").await, 0);
    assert_eq!(mirror.commit_transaction(producer).await, 0);
    assert_eq!(mirror.read("t", 0, 0).await, ["old", "before", "after"]);
    assert!(mirror.shows_transaction_version().await);
}

#[tokio::test]
async fn topics_are_made_and_changed_on_the_source() {
    let (source, mirror) = forwarded().await;
    mirror.create_topic("t2", 2, &[("retention.ms", "123456789")]).await;
    mirror.cluster.create_topics(&[NewTopic::new("own", 1, 1)]).await.unwrap();
    assert_eq!(mirror.write("t2", 1, &["first"]).await, 0);
    assert_eq!(source.read("t2", 1, 0).await, ["first"]);
    assert!(!source.cluster.metadata().await.unwrap().topics.contains_key("own"));

    mirror.trim("t", 1).await;
    assert_eq!(source.log_start(&TopicPartition::new("t", 0)).await, Offset(1));
    assert_eq!(mirror.says("--promote").await, "Promoted and writable: t, t2\n");
}

#[tokio::test]
async fn markers_that_a_moved_client_has_purged_are_no_direct_writes() {
    let (source, mirror) = forwarded().await;
    let request = DescribeForwardingRequest {
        mirror: "m".into(),
        with_direct_use: true,
        ..Default::default()
    };
    let look = async || mirror.cluster.describe_forwarding(&request).await.unwrap().direct_use;
    let (first, producer) = (look().await, mirror.init_producer(Some("till")).await);
    assert_eq!(mirror.write_in_transaction(producer, 0, "purged").await, 0);
    assert_eq!(mirror.commit_transaction(producer).await, 0);
    mirror.copied_up_to("t", 3).await;
    mirror.trim("t", 3).await;
    assert_eq!(mirror.write("t", 0, &["moved"]).await, 3);
    let name = TopicPartition::new("t", 0);
    eventually("the copy is trimmed", async || {
        (mirror.log_start(&name).await == Offset(3)).then_some(())
    })
    .await;
    assert_eq!(look().await.since(&first), []);

    source.write("t", 0, &["direct"]).await;
    mirror.copied_up_to("t", 5).await;
    assert_eq!(look().await.since(&first).len(), 1);
}

#[tokio::test]
async fn a_transactional_id_that_came_too_early_goes_to_the_source_with_its_next_producer() {
    for has_tried_to_write in [false, true] {
        let (source, mirror) = forwarded().await;
        mirror.says("--unforward").await;
        let early = mirror.init_producer(Some("till")).await;
        if has_tried_to_write {
            assert_ne!(mirror.write_in_transaction(early, 0, "refused").await, 0);
            mirror.init_producer(Some("till")).await;
        }
        mirror.says("--forward").await;
        if !has_tried_to_write {
            let refused = mirror.write_in_transaction(early, 0, "refused").await;
            assert_eq!(refused, ResponseError::PolicyViolation.code());
        }
        let restarted = mirror.init_producer(Some("till")).await;
        assert_eq!(mirror.write_in_transaction(restarted, 0, "moved").await, 0);
        assert_eq!(mirror.commit_transaction(restarted).await, 0);
        assert_eq!(source.read("t", 0, 0).await, ["old", "moved"]);
    }
}

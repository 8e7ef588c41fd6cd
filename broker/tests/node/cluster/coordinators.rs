//! Coordinators that move, and transactions that span brokers.

use std::collections::BTreeMap;

use ferry_client::{CommittedOffset, Isolation, OffsetSpec};
use ferry_wire::{Offset, TopicPartition, text};
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};

use super::*;
use crate::transactions::Producer;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

async fn ask_for(cluster: &TestCluster, kind: i8) -> FindCoordinatorResponse {
    let request = FindCoordinatorRequest::default().with_key(text("id")).with_key_type(kind);
    cluster.any_broker().await.send(&request, 3).await
}

/// Once every running broker knows it.
async fn coordinator(cluster: &TestCluster, kind: i8) -> usize {
    eventually("there is a coordinator", async || {
        (ask_for(cluster, kind).await.error_code == 0).then_some(())
    })
    .await;
    let topic = if kind == GROUP { "__consumer_offsets" } else { "__transaction_state" };
    cluster.leader_of(topic, ferry_coordinator::partition_for("id", 3)).await
}

#[tokio::test]
async fn an_internal_topic_waits_for_enough_brokers() {
    let settings = [("offsets.topic.replication.factor", "3")];
    let cluster = TestCluster::with_roles(&["broker", "broker", "controller"], &settings).await;
    let answer = ask_for(&cluster, GROUP).await;
    assert_eq!(answer.error_code, ResponseError::CoordinatorNotAvailable.code());
    assert!(answer.error_message.unwrap().contains("__consumer_offsets"));
}

#[tokio::test]
async fn a_commit_survives_its_coordinator() {
    let mut cluster = TestCluster::start(&[]).await;
    cluster.create_topic(TOPIC, 1).await;
    let (admin, partition) = (cluster.admin(), TopicPartition::new(TOPIC, 0));
    cluster.leader_of(TOPIC, 0).await;
    let first = coordinator(&cluster, GROUP).await;
    admin
        .commit_offsets(
            "id",
            &BTreeMap::from([(
                partition.clone(),
                CommittedOffset { offset: Offset(7), ..Default::default() },
            )]),
        )
        .await
        .unwrap();
    cluster.crash_node(first).await;
    assert_ne!(coordinator(&cluster, GROUP).await, first);
    let groups = admin.committed_offsets(&["id".to_owned()]).await.all().unwrap();
    assert_eq!(groups["id"][&partition].offset, Offset(7));
}

#[tokio::test]
async fn the_next_coordinator_ends_a_transaction_on_other_brokers() {
    let mut cluster = TestCluster::start(&[]).await;
    let first = coordinator(&cluster, TRANSACTION).await;
    let [one, other] = [1, 2].map(|step| (first + step) % 3);
    cluster.create_topic_on(TOPIC, &[&[one, other], &[other, one]], &[]).await;
    let producer = Producer::start(&cluster.client(first).await, "id").await;
    let write_to = async |partition, version| {
        let leader = cluster.client(cluster.leader_of(TOPIC, partition).await).await;
        producer.write(&leader, partition, 0, version).await
    };
    assert_eq!(write_to(0, 11).await, Err(ResponseError::TransactionAbortable));
    producer.add(&cluster.client(first).await, 0).await;
    write_to(0, 11).await.unwrap();
    write_to(1, 12).await.unwrap();

    cluster.crash_node(first).await;
    let next = cluster.client(coordinator(&cluster, TRANSACTION).await).await;
    producer.wait_for(&next, "Ongoing").await;
    producer.end(&next, true, 5).await.unwrap();
    let (admin, partitions) =
        (cluster.admin(), [0, 1].map(|index| TopicPartition::new(TOPIC, index)));
    let stable = admin.list_offsets(&partitions, OffsetSpec::LastStable).await.all().unwrap();
    for partition in &partitions {
        assert!(stable[partition] >= Offset(2), "{stable:?}");
        let fetched =
            admin.fetch(partition, Offset(0), 1 << 20, Isolation::ReadCommitted).await.unwrap();
        assert_eq!(
            (crate::support::values(&fetched.records), fetched.aborted.len()),
            (vec!["value".into()], 0)
        );
    }
}

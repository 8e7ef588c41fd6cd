//! Commits offsets, each for a group of its own. One that was acknowledged or read is never lost.

use std::cell::RefCell;
use std::collections::BTreeSet;

use ferry_wire::{Offset, text, topic_name};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{OffsetCommitRequest, OffsetFetchRequest, OffsetFetchResponse};

use super::{Calm, topics};
use crate::client::{Answer, Client, insist};
use crate::cluster::Cluster;

/// The groups commit on this topic, and the transactions write to it.
pub const TOPIC: &str = "orders";

pub async fn run(cluster: &Cluster, calm: &Calm) {
    let committed = RefCell::new(BTreeSet::new());
    let (mut writer, mut reader) = (cluster.client(), cluster.client());
    let mut count = 0;
    while calm.is_awaited_after(300).await {
        count += 1;
        // The newest is read while it is being committed, which must not show it too early.
        let (is_acknowledged, is_read) =
            tokio::join!(commit(&mut writer, count), read(&mut reader, count));
        if is_acknowledged || is_read == Ok(true) {
            committed.borrow_mut().insert(count);
        }
    }
    insist("a commit is acknowledged", async || commit(&mut writer, 0).await.then_some(())).await;
    for number in committed.take() {
        let is_there =
            insist("an offset can be read", async || read(&mut writer, number).await.ok()).await;
        assert!(is_there, "the committed offset of group-{number} is lost");
    }
    topics::compare_replicas(cluster, "__consumer_offsets", Offset(0), |_| true).await;
}

pub async fn commit(client: &mut Client, number: i64) -> bool {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(number);
    let topic = OffsetCommitRequestTopic::default()
        .with_name(topic_name(TOPIC))
        .with_partitions(vec![partition]);
    let request = OffsetCommitRequest::default()
        .with_group_id(text(format!("group-{number}")).into())
        .with_topics(vec![topic]);
    client.call(&request, 8, |it| it.topics[0].partitions[0].error_code).await.is_ok()
}

pub async fn read(client: &mut Client, number: i64) -> Answer<bool> {
    Ok(fetch(client, &format!("group-{number}")).await? == number)
}

/// The group's offset, or -1. It fails while a transaction holds one.
pub async fn fetch(client: &mut Client, group: &str) -> Answer<i64> {
    let topic = OffsetFetchRequestTopic::default()
        .with_name(topic_name(TOPIC))
        .with_partition_indexes(vec![0]);
    let request = OffsetFetchRequest::default()
        .with_group_id(text(group).into())
        .with_topics(Some(vec![topic]))
        .with_require_stable(true);
    let error = |it: &OffsetFetchResponse| {
        if it.error_code == 0 { it.topics[0].partitions[0].error_code } else { it.error_code }
    };
    Ok(client.call(&request, 7, error).await?.topics[0].partitions[0].committed_offset)
}

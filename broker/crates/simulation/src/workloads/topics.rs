//! Creating topics, and comparing their replicas.

use ferry_wire::{Offset, text, topic_name};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};

use crate::client::insist;
use crate::cluster::Cluster;
use crate::log_files::{self, BatchId};
use crate::machine::process::Host;

pub async fn create(cluster: &Cluster, name: &str, partitions: i32) {
    // Segments roll a few times in a run.
    let rolling = CreatableTopicConfig::default()
        .with_name(text("segment.ms"))
        .with_value(Some(text("4000")));
    let topic = CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(cluster.hosts.len().min(3) as i16)
        .with_configs(vec![rolling]);
    let request = CreateTopicsRequest::default().with_topics(vec![topic]);
    cluster.client().call(&request, 7, |it| it.topics[0].error_code).await.unwrap();
}

/// Waits until all replicas of each partition are in sync, and their files hold the same batches
/// from `start` on. Those that `is_lasting` refuses may differ.
pub async fn compare_replicas(
    cluster: &Cluster,
    topic: &str,
    start: Offset,
    is_lasting: impl Fn(&BatchId) -> bool,
) {
    let mut client = cluster.client();
    let are_equal = async || {
        let topics = client.topics_at(Host(0)).await.ok()?;
        let described = topics.iter().find(|it| it.name == Some(topic_name(topic)))?;
        let is_equal = described.partitions.iter().all(|partition| {
            let name = format!("{topic}-{}", partition.partition_index);
            let logs = Vec::from_iter(partition.replica_nodes.iter().map(|id| {
                let batches =
                    log_files::read(Host(id.0 as u8), &name).into_iter().map(|batch| batch.id);
                Vec::from_iter(batches.filter(|id| id.next > start && is_lasting(id)))
            }));
            partition.isr_nodes.len() == 3
                && logs.len() == 3
                && logs.iter().all(|log| *log == logs[0])
        });
        is_equal.then_some(())
    };
    insist(&format!("the replicas of {topic} are in sync and equal"), are_equal).await;
}

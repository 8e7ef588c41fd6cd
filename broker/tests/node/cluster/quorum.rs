//! Three embedded controllers.

use std::path::PathBuf;

use ferry_broker::Broker;
use ferry_raft::snapshot::parse_file_name;
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

use crate::support::{Client, TestCluster, TestNode, eventually};

const SNAPSHOT_ALWAYS: &[(&str, &str)] = &[
    ("metadata.log.max.record.bytes.between.snapshots", "1"),
    ("metadata.log.segment.bytes", "1024"),
];
const BROKER_RESOURCE: i8 = 4;
const KEY: &str = "max.connections";

async fn three_controllers(settings: &[(&str, &str)]) -> TestCluster {
    TestCluster::with_roles(&["controller"; 3], settings).await
}

impl TestCluster {
    /// Commits a setting, and returns the node that took it.
    async fn set(&self, value: u32) -> usize {
        eventually("a controller is active", async || {
            for id in self.running() {
                match set(&self.client(id).await, value).await {
                    None => return Some(id),
                    refusal => assert_eq!(refusal, Some(ResponseError::NotController)),
                }
            }
            None
        })
        .await
    }

    async fn wait_until_all_have(&self, value: u32) {
        for id in self.running() {
            let client = self.client(id).await;
            let has_it = async || get(&client).await.filter(|found| *found == value);
            eventually("the node has replayed the setting", has_it).await;
        }
    }
}

async fn set(client: &Client, value: u32) -> Option<ResponseError> {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config =
        AlterableConfig::default().with_name(text(KEY)).with_value(Some(text(value.to_string())));
    let resource = AlterConfigsResource::default()
        .with_resource_type(BROKER_RESOURCE)
        .with_configs(vec![config]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
    ResponseError::try_from_code(client.send(&request, 1).await.responses[0].error_code)
}

async fn get(client: &Client) -> Option<u32> {
    let resource = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(BROKER_RESOURCE)
        .with_configuration_keys(Some(vec![text(KEY)]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let response = client.send(&request, 4).await;
    response.results[0].configs.first()?.value.as_ref()?.parse().ok()
}

async fn describe(client: &Client, version: i16) -> describe_quorum_response::PartitionData {
    let topic = describe_quorum_request::TopicData::default()
        .with_topic_name(topic_name("__cluster_metadata"))
        .with_partitions(vec![Default::default()]);
    let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
    client.send(&request, version).await.topics.remove(0).partitions.remove(0)
}

fn file_names(folder: PathBuf) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Whether a snapshot has taken the place of the log's first segment.
fn is_trimmed(folder: PathBuf) -> bool {
    let names = file_names(folder);
    names.iter().any(|name| parse_file_name(name).is_some())
        && !names.contains(&"00000000000000000000.log".into())
}

#[tokio::test]
async fn three_controllers_elect_a_leader_that_describes_the_quorum() {
    let all = three_controllers(&[]).await;
    all.set(1000).await;
    all.wait_until_all_have(1000).await;
    for version in all.client(0).await.versions::<DescribeQuorumRequest>().await {
        eventually("one node describes three voters that have all of the log", async || {
            let mut answers = Vec::new();
            for id in 0..3 {
                answers.push(describe(&all.client(id).await, version).await);
            }
            answers.retain(|answer| answer.error_code != ResponseError::NotLeaderOrFollower.code());
            let [quorum] = &answers[..] else { return None };
            let ends: Vec<_> = quorum.current_voters.iter().map(|v| v.log_end_offset).collect();
            (quorum.high_watermark > 0 && ends == [quorum.high_watermark; 3]).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn the_others_take_over_and_the_old_leader_catches_up_from_the_log() {
    let mut all = three_controllers(&[]).await;
    let stopped = all.set(1000).await;
    all.stop_node(stopped).await;
    let crashed = all.set(1001).await;
    all.start_node(stopped).await;
    all.wait_until_all_have(1001).await;

    all.crash_node(crashed).await;
    all.set(1002).await;
    all.wait_until_all_have(1002).await;
    assert!(!is_trimmed(all.metadata_folder(stopped)));
}

#[tokio::test]
async fn a_leader_without_a_majority_commits_nothing() {
    let mut all = three_controllers(&[]).await;
    let leader = all.set(1000).await;
    all.wait_until_all_have(1000).await;
    for id in (0..3).filter(|id| *id != leader) {
        all.stop_node(id).await;
    }
    let client = all.client(leader).await;
    assert_eq!(set(&client, 1001).await, Some(ResponseError::NotController));
    assert_eq!(get(&client).await, Some(1000));

    all.start_node((leader + 1) % 3).await;
    all.set(1002).await;
    all.wait_until_all_have(1002).await;
}

#[tokio::test]
async fn a_voter_that_is_far_behind_or_wiped_catches_up_from_a_snapshot() {
    let mut all = three_controllers(SNAPSHOT_ALWAYS).await;
    let mut value = 1000;
    all.stop_node(0).await;
    eventually("the others have trimmed their logs", async || {
        value += 1;
        all.set(value).await;
        (1..3).all(|id| is_trimmed(all.metadata_folder(id))).then_some(())
    })
    .await;
    all.start_node(0).await;
    all.wait_until_all_have(value).await;
    assert!(is_trimmed(all.metadata_folder(0)));

    all.stop_node(1).await;
    std::fs::remove_dir_all(all.folder(1)).unwrap();
    all.start_node(1).await;
    all.wait_until_all_have(value).await;
    all.wait_until_all_vote().await;

    // The two that came back are now a majority, and start from their own disks.
    for id in 0..3 {
        all.stop_node(id).await;
    }
    all.start_node(0).await;
    all.start_node(1).await;
    all.wait_until_all_have(value).await;
    all.set(2000).await;
}

#[tokio::test]
async fn a_node_needs_the_clusters_id() {
    let mut all = three_controllers(&[]).await;
    all.stop_node(0).await;
    std::fs::remove_dir_all(all.folder(0)).unwrap();
    let refusal = Broker::start(all.config(0, "")).await.err().unwrap().to_string();
    assert!(refusal.contains("the same cluster.id"), "{refusal}");

    let request = VoteRequest::default().with_cluster_id(Some(text("theirs")));
    let response = all.client(1).await.send(&request, 2).await;
    assert_eq!(response.error_code, ResponseError::InconsistentClusterId.code());
}

#[tokio::test]
async fn one_node_starts_from_its_snapshot_with_all_its_records() {
    let node = TestNode::with(SNAPSHOT_ALWAYS).await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["kept"]).await;
    let mut value = 1000;
    eventually("the log is trimmed", async || {
        value += 1;
        assert_eq!(set(&node, value).await, None);
        is_trimmed(node.data.path().join("__cluster_metadata-0")).then_some(())
    })
    .await;
    let node = node.restart().await;
    assert_eq!((node.read("t", 0, 0).await, get(&node).await), (vec!["kept".into()], Some(value)));
}

#[tokio::test]
async fn each_kind_of_listener_serves_its_own_apis() {
    let (node, all) = (TestNode::start().await, three_controllers(&[]).await);
    let controller = all.client(0).await.connection;
    assert!(controller.version_of::<VoteRequest>().is_ok());
    assert!(controller.version_of::<ProduceRequest>().is_err());
    assert!(node.connection.version_of::<VoteRequest>().is_err());
}

//! Moving logs between a broker's folders, and cordoning those.

use std::path::{Path, PathBuf};

use ferry_client::NewTopic;
use ferry_wire::{text, topic_name};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::*;
use tempfile::TempDir;

use crate::configs::{BROKER, alter};
use crate::support::*;

const RATE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";
const CORDONED: &str = "cordoned.log.dirs";

/// Each of its brokers has the folders `a` and `b`.
struct Disks {
    cluster: TestCluster,
    root: TempDir,
}

impl Disks {
    async fn start(roles: &[&'static str]) -> Self {
        let root = TempDir::new().unwrap();
        let dirs = format!("{0}/{{id}}a,{0}/{{id}}b", root.path().display());
        let mut cluster = TestCluster::stopped(roles, &[("log.dirs", &dirs)]);
        cluster.start_nodes(&Vec::from_iter(0..roles.len())).await;
        Self { cluster, root }
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn has_files_of(&self, folder: &str, topic: &str) -> bool {
        let mut entries = std::fs::read_dir(self.folder(folder)).unwrap();
        entries.any(|it| it.unwrap().file_name().to_string_lossy().starts_with(topic))
    }
}

async fn move_to(node: &Client, topic: &str, folder: &Path) -> Option<ResponseError> {
    let topic =
        AlterReplicaLogDirTopic::default().with_name(topic_name(topic)).with_partitions(vec![0]);
    let dir = AlterReplicaLogDir::default().with_path(text(folder.to_string_lossy()));
    let request =
        AlterReplicaLogDirsRequest::default().with_dirs(vec![dir.with_topics(vec![topic])]);
    ResponseError::try_from_code(node.send(&request, 2).await.results[0].partitions[0].error_code)
}

/// The last letter of each folder that has the topic's first partition. A future log's is a capital.
async fn places(node: &Client, topic: &str) -> String {
    let mut places = String::new();
    for folder in node.send(&DescribeLogDirsRequest::default().with_topics(None), 4).await.results {
        let letter = folder.log_dir.chars().next_back().unwrap();
        let logs = folder.topics.iter().filter(|it| it.name == topic_name(topic));
        for log in logs.flat_map(|it| &it.partitions).filter(|it| it.partition_index == 0) {
            places.push(if log.is_future_key { letter.to_ascii_uppercase() } else { letter });
        }
    }
    places
}

async fn wait_for_places(node: &Client, topic: &str, wanted: &str) {
    let is_there = async || (places(node, topic).await == wanted).then_some(());
    eventually(&format!("{topic} is in {wanted}"), is_there).await;
}

/// Returns once the broker goes by it.
async fn set(node: &Client, id: &str, key: &str, value: &str) {
    assert_eq!(alter(node, (BROKER, id), key, Some(value), 1).await, 0);
    let is_set = async || {
        let entry = crate::configs::entry(node, (BROKER, id), key, 4).await;
        (entry.value.as_deref() == Some(value)).then_some(())
    };
    eventually("the config is in force", is_set).await;
}

#[tokio::test]
async fn a_log_moves_back_and_forth_while_it_is_written_and_read_and_outlives_a_crash() {
    let mut disks = Disks::start(&[BOTH]).await;
    let node = disks.cluster.client(0).await;
    node.create_topic("t", 1, &[]).await;
    let (writer, mut written) = (disks.cluster.client(0).await, Vec::new());
    let moving = async {
        for letter in ["b", "a", "b", "a", "b"] {
            assert_eq!(move_to(&node, "t", &disks.folder(&format!("0{letter}"))).await, None);
            wait_for_places(&node, "t", letter).await;
        }
    };
    let has_moved = std::cell::Cell::new(false);
    let writing = async {
        while !has_moved.get() || written.len() < 10 {
            let value = written.len().to_string();
            let offset = writer.write("t", 0, &[&value]).await;
            assert_eq!(writer.read("t", 0, offset).await, [&*value]);
            written.push(value);
        }
    };
    tokio::join!(writing, async {
        moving.await;
        has_moved.set(true);
    });
    eventually("the old log is gone", async || (!disks.has_files_of("0a", "t-0")).then_some(()))
        .await;

    disks.cluster.crash_node(0).await;
    disks.cluster.start_node(0).await;
    let node = disks.cluster.client(0).await;
    assert_eq!(places(&node, "t").await, "b");
    assert_eq!(node.read("t", 0, 0).await, written);
}

#[tokio::test]
async fn a_slow_move_shows_its_lag_goes_on_after_a_restart_and_keeps_the_logs_start() {
    let mut disks = Disks::start(&[BOTH]).await;
    let node = disks.cluster.client(0).await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["deleted", &"kept".repeat(1000)]).await;
    set(&node, "0", RATE, "1").await;
    assert_eq!(move_to(&node, "t", &disks.folder("0b")).await, None);
    let described = node.send(&DescribeLogDirsRequest::default().with_topics(None), 4).await;
    assert_eq!(described.results[1].topics[0].partitions[0].offset_lag, 2);

    disks.cluster.stop_node(0).await;
    disks.cluster.start_node(0).await;
    let node = disks.cluster.client(0).await;
    assert_eq!(places(&node, "t").await, "aB");
    let partition = delete_records_request::DeleteRecordsPartition::default().with_offset(1);
    let topic = delete_records_request::DeleteRecordsTopic::default().with_name(topic_name("t"));
    let request =
        DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])]);
    assert_eq!(node.send(&request, 2).await.topics[0].partitions[0].low_watermark, 1);
    set(&node, "0", RATE, "100000000").await;
    wait_for_places(&node, "t", "b").await;

    disks.cluster.crash_node(0).await;
    disks.cluster.start_node(0).await;
    let fetched = disks.cluster.client(0).await.send(&fetch_request("t", &[(0, 1)]), 12).await;
    let partition = &fetched.responses[0].partitions[0];
    assert_eq!((partition.log_start_offset, partition.high_watermark), (1, 2));
}

#[tokio::test]
async fn a_move_that_is_called_off_or_whose_topic_is_deleted_leaves_nothing_behind() {
    let disks = Disks::start(&[BOTH]).await;
    let node = disks.cluster.client(0).await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &[&"x".repeat(4000)]).await;
    set(&node, "0", RATE, "1").await;
    assert_eq!(move_to(&node, "t", &disks.folder("0c")).await, Some(LogDirNotFound));
    assert_eq!(move_to(&node, "other", &disks.folder("0b")).await, Some(ReplicaNotAvailable));
    for (folder, expected) in [("0b", "aB"), ("0b/", "aB"), ("0a", "a"), ("0b", "aB")] {
        assert_eq!(move_to(&node, "t", &disks.folder(folder)).await, None);
        assert_eq!(places(&node, "t").await, expected);
        assert_eq!(disks.has_files_of("0b", "t-0"), expected == "aB");
    }
    node.cluster.delete_topics(&["t".into()]).await.unwrap();
    eventually("the copy is gone", async || (!disks.has_files_of("0b", "t-0")).then_some(())).await;
}

#[tokio::test]
async fn a_replica_that_is_yet_to_come_starts_in_the_folder_that_was_asked_for() {
    use alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
    let disks = Disks::start(&[BOTH, "broker"]).await;
    disks.cluster.create_topic_on("t", &[&[0]], &[]).await;
    disks.cluster.leader_of("t", 0).await;
    let node = disks.cluster.client(1).await;
    assert_eq!(move_to(&node, "t", &disks.folder("1b")).await, Some(ReplicaNotAvailable));
    let partition = ReassignablePartition::default().with_replicas(Some(vec![BrokerId(1)]));
    let topic =
        ReassignableTopic::default().with_name(topic_name("t")).with_partitions(vec![partition]);
    node.send(&AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]), 0).await;
    wait_for_places(&node, "t", "b").await;
}

#[tokio::test]
async fn a_cordoned_folder_takes_no_new_log_and_a_broker_with_no_other_takes_no_replica() {
    let disks = Disks::start(&[BOTH, "broker"]).await;
    let (node, [a, b]) = (disks.cluster.client(1).await, ["1a", "1b"].map(|it| disks.folder(it)));
    let (first, both) = (a.display().to_string(), format!("{},{}", a.display(), b.display()));
    for (id, value) in [("1", "/nowhere"), ("1", &format!("{first},{first}/")), ("", "*")] {
        assert_eq!(
            alter(&node, (BROKER, id), CORDONED, Some(value), 1).await,
            InvalidRequest.code()
        );
    }
    set(&node, "1", CORDONED, &first).await;
    for topic in ["one", "two"] {
        disks.cluster.create_topic(topic, 1).await;
        wait_for_places(&node, topic, "b").await;
    }
    assert_eq!(move_to(&node, "one", &a).await, Some(InvalidReplicaAssignment));

    for (topic, all) in [("three", &*both), ("four", "*")] {
        set(&node, "1", CORDONED, all).await;
        let refused = node.cluster.create_topics(&[NewTopic::new(topic, 1, 2)]).await.unwrap_err();
        assert!(refused.to_string().contains(CORDONED), "{refused}");
        node.create_topic(topic, 2, &[]).await;
        for index in 0..2 {
            assert_eq!(disks.cluster.leader_of(topic, index).await, 0);
        }
    }
}

#[tokio::test]
async fn a_node_that_has_lost_sight_of_its_metadata_founds_no_empty_cluster() {
    let mut disks = Disks::start(&[BOTH]).await;
    let (node, [a, b]) = (disks.cluster.client(0).await, ["0a", "0b"].map(|it| disks.folder(it)));
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["kept"]).await;
    assert_eq!(move_to(&node, "t", &b).await, None);
    wait_for_places(&node, "t", "b").await;
    disks.cluster.stop_node(0).await;

    let (cluster, [a, b]) = (&mut disks.cluster, [a, b].map(|it| it.display().to_string()));
    for (log_dirs, words) in
        [(format!("{b},{a}"), "set metadata.log.dir"), (b.clone(), "no metadata")]
    {
        cluster.configure("log.dirs", &log_dirs);
        let started = ferry_broker::Broker::start(cluster.config(0, &cluster.id())).await;
        assert!(started.is_err_and(|error| error.to_string().contains(words)), "{log_dirs}");
    }
    assert!(!std::path::Path::new(&b).join("__cluster_metadata-0").exists());
    cluster.configure("metadata.log.dir", &a);
    cluster.start_node(0).await;
    assert_eq!(cluster.client(0).await.read("t", 0, 0).await, ["kept"]);
}

#[tokio::test]
async fn a_log_that_was_set_aside_is_taken_back_once_the_metadata_knows_it() {
    let mut disks = Disks::start(&[BOTH]).await;
    let node = disks.cluster.client(0).await;
    node.create_topic("t", 1, &[]).await;
    node.write("t", 0, &["kept"]).await;
    disks.cluster.stop_node(0).await;
    ferry_storage::move_aside(&disks.folder("0a/t-0")).unwrap();
    disks.cluster.start_node(0).await;
    assert_eq!(disks.cluster.client(0).await.read("t", 0, 0).await, ["kept"]);
}

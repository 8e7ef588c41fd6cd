//! One bad replica never costs what the others hold, and becomes sound again by itself.

use std::fs;
use std::path::{Path, PathBuf};

use ferry_client::Isolation;
use ferry_wire::batch::batches;
use ferry_wire::{Offset, TopicPartition};

use super::*;
use crate::support::{Client, fetch_request, values};

const RECORDS: usize = 40;
const SCRUB_AT_ONCE: [(&str, &str); 2] =
    [("log.initial.task.delay.ms", "0"), ("log.scrubber.interval.ms", "50")];

fn value(index: usize) -> String {
    format!("{index:010}").repeat(10_000)
}

/// Brokers 0 to 2 hold four segments each. The controller outlives them.
async fn filled(min_isr: &str, settings: &[(&str, &str)]) -> TestCluster {
    let cluster =
        TestCluster::with_roles(&["broker", "broker", "broker", "controller"], settings).await;
    let configs = [("min.insync.replicas", min_isr), ("segment.bytes", "1048576")];
    cluster.create_topic_on(TOPIC, &[&[0, 1, 2]], &configs).await;
    for index in 0..RECORDS {
        assert_eq!(write(&cluster, &value(index)).await, index as i64);
    }
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    cluster
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join(format!("{TOPIC}-0"))).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == extension));
    paths.sort();
    paths
}

pub fn flip(segment: &Path, position: u64) {
    use std::os::unix::fs::FileExt;
    let file = fs::File::options().read(true).write(true).open(segment).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[byte[0] ^ 1], position).unwrap();
}

/// Waits until each replica is in sync, and has every record on its disk.
async fn wait_until_sound(cluster: &TestCluster) {
    let expected = Vec::from_iter((0..RECORDS).map(value));
    let is_sound = |id| {
        let segments = files(&cluster.folder(id), "log").into_iter().map(fs::read);
        let bytes = segments.collect::<Result<Vec<_>, _>>().unwrap_or_default().concat();
        batches(&bytes).all(|it| it.is_ok_and(|it| it.verify_crc().is_ok()))
            && values(&bytes) == expected
    };
    eventually("every replica is sound", async || (0..3).all(is_sound).then_some(())).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    assert!(consume(cluster).await == expected);
}

/// Reads as a consumer would, and fails if an offset is passed over.
async fn consume(cluster: &TestCluster) -> Vec<String> {
    let (admin, partition, mut read) = (cluster.admin(), TopicPartition::new(TOPIC, 0), Vec::new());
    while read.len() < RECORDS {
        let offset = Offset(read.len() as i64);
        let fetch = async || {
            admin.fetch(&partition, offset, 1 << 20, Isolation::ReadUncommitted).await.ok()
        };
        let records = eventually("a fetch", fetch).await.records;
        assert!(
            batches(&records).flatten().next().is_none_or(|first| first.base_offset() == offset)
        );
        read.extend(values(&records));
    }
    read
}

/// The last to go is the one that leads next, unless it is found wanting.
async fn crash_all(cluster: &mut TestCluster) {
    cluster.crash_node(1).await;
    cluster.crash_node(2).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0]).await;
    cluster.crash_node(0).await;
}

#[tokio::test]
async fn a_flipped_bit_in_the_next_leaders_newest_segment_loses_nothing() {
    let mut cluster = filled("2", &[]).await;
    crash_all(&mut cluster).await;
    flip(files(&cluster.folder(0), "log").last().unwrap(), 150_000);
    cluster.start_node(0).await;
    cluster.wait_for(TOPIC, 0, |now| now.leader.is_none()).await;
    cluster.start_nodes(&[1, 2]).await;
    wait_until_sound(&cluster).await;
    assert_eq!(files(&cluster.folder(0), "damaged").len(), 1);
}

#[tokio::test]
async fn the_only_replica_known_to_be_whole_yields_to_one_that_has_more() {
    let mut cluster = filled("1", &[]).await;
    let harms: [fn(&Path); 3] = [
        |segment| fs::File::options().write(true).open(segment).unwrap().set_len(150_000).unwrap(),
        |segment| fs::remove_file(segment).unwrap(),
        |segment| fs::remove_dir_all(segment.parent().unwrap()).unwrap(),
    ];
    for harm in harms {
        crash_all(&mut cluster).await;
        harm(files(&cluster.folder(0), "log").last().unwrap());
        cluster.start_node(0).await;
        let refusal = cluster.client(0).await.produce(TOPIC, 0, batch(&["too soon"])).await;
        assert_eq!(refusal.error_code, ResponseError::NotLeaderOrFollower.code());
        cluster.start_nodes(&[1, 2]).await;
        wait_until_sound(&cluster).await;
    }
}

#[tokio::test]
async fn an_older_segment_that_is_moved_away_is_fetched_before_the_replica_is_in_sync() {
    let mut cluster = filled("2", &[]).await;
    cluster.stop_node(2).await;
    let gone = files(&cluster.folder(2), "log").remove(1);
    for extension in ["log", "index", "timeindex", "snapshot"] {
        fs::remove_file(gone.with_extension(extension)).unwrap();
    }
    cluster.start_node(2).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    cluster.stop_node(0).await;
    cluster.stop_node(1).await;
    assert_eq!(cluster.leader_of(TOPIC, 0).await, 2);
    assert!(consume(&cluster).await == Vec::from_iter((0..RECORDS).map(value)));
}

#[tokio::test]
async fn a_replica_whose_visible_files_are_all_removed_is_copied_anew() {
    let mut cluster = filled("2", &[]).await;
    cluster.stop_node(2).await;
    for entry in fs::read_dir(cluster.folder(2).join("orders-0")).unwrap().flatten() {
        if !entry.file_name().to_string_lossy().starts_with('.') {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    cluster.start_node(2).await;
    wait_until_sound(&cluster).await;
}

#[tokio::test]
async fn a_read_that_meets_damage_moves_the_leader_and_sets_off_the_repair() {
    let cluster =
        filled("2", &[("log.scrubber.enable", "false"), ("log.flush.scheduler.interval.ms", "1")])
            .await;
    flip(&files(&cluster.folder(0), "log")[1], 250_000);
    assert!(consume(&cluster).await == Vec::from_iter((0..RECORDS).map(value)));
    wait_until_sound(&cluster).await;
}

#[tokio::test]
async fn the_scrubber_finds_damage_on_every_replica_and_they_mend_each_other() {
    let cluster = filled("2", &SCRUB_AT_ONCE).await;
    for id in 0..3 {
        flip(&files(&cluster.folder(id), "log")[1], 150_000 + 200_000 * id as u64);
    }
    wait_until_sound(&cluster).await;
}

#[tokio::test]
async fn a_follower_keeps_the_committed_records_that_an_unclean_leader_lacks() {
    let settings = [("unclean.leader.election.enable", "true")];
    let mut cluster = TestCluster::with_roles(&["broker", "broker", "controller"], &settings).await;
    cluster.create_topic_on(TOPIC, &[&[0, 1]], &[]).await;
    write(&cluster, "shared").await;
    cluster.stop_node(1).await;
    write(&cluster, "lost").await;
    cluster.stop_node(0).await;
    cluster.start_node(1).await;
    write(&cluster, "new").await;
    cluster.start_node(0).await;
    wait_for_equal_logs(&cluster, &[0, 1]).await;
    let mut kept = fs::read_dir(cluster.folder(0).join("orders-0/truncated")).unwrap();
    assert_eq!(values(&fs::read(kept.next().unwrap().unwrap().path()).unwrap()), ["lost"]);
}

async fn error_at(client: &Client, offset: i64) -> i16 {
    client.send(&fetch_request(TOPIC, &[(0, offset)]), 12).await.responses[0].partitions[0]
        .error_code
}

#[tokio::test]
async fn with_no_sound_copy_a_hole_is_an_error_until_it_is_given_up() {
    let mut node = crate::support::TestNode::with(&SCRUB_AT_ONCE).await;
    node.create_topic(TOPIC, 1, &[]).await;
    for value in ["a", "b", "c"] {
        node.write(TOPIC, 0, &[value]).await;
    }
    flip(&files(node.data.path(), "log")[0], 140);
    for _ in 0..2 {
        let corrupt = ResponseError::CorruptMessage.code();
        eventually("the hole is reported", async || {
            (error_at(&node, 1).await == corrupt).then_some(())
        })
        .await;
        assert_eq!([node.read(TOPIC, 0, 0).await, node.read(TOPIC, 0, 2).await], [["a"], ["c"]]);
        node = node.restart().await;
    }
    assert_eq!(node.write(TOPIC, 0, &["d"]).await, 3);
    fs::write(node.data.path().join("orders-0/accept-loss"), "").unwrap();
    eventually("the hole is given up", async || (error_at(&node, 1).await == 0).then_some(()))
        .await;
    assert_eq!(node.read(TOPIC, 0, 1).await, ["c"]);
}

#[tokio::test]
async fn no_damaged_file_of_a_partition_or_a_folder_stops_the_start() {
    let mut cluster = filled("2", &[]).await;
    cluster.stop_node(2).await;
    let folder = cluster.folder(2);
    for file in [
        "replication-offset-checkpoint",
        "recovery-point-offset-checkpoint",
        "orders-0/partition.metadata",
        "orders-0/leader-epoch-checkpoint",
        "orders-0/00000000000000000000.log",
        "__cluster_metadata-0/quorum-state",
    ] {
        fs::write(folder.join(file), "rubbish").unwrap();
    }
    cluster.start_node(2).await;
    wait_until_sound(&cluster).await;
}

#[tokio::test]
async fn a_voter_with_a_damaged_metadata_log_copies_it_from_the_others() {
    let mut cluster = TestCluster::start(&[]).await;
    cluster.create_topic(TOPIC, 1).await;
    write(&cluster, "kept").await;
    cluster.stop_node(1).await;
    flip(&cluster.metadata_folder(1).join("00000000000000000000.log"), 100);
    cluster.start_node(1).await;
    cluster.wait_until_all_vote().await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    wait_for_equal_logs(&cluster, &[0, 1, 2]).await;
}

#[tokio::test]
async fn a_last_leader_that_lost_power_yields_to_a_replica_that_has_more() {
    let mut cluster = filled("1", &[]).await;
    crash_all(&mut cluster).await;
    // Nothing on its disk shows that it ever had more.
    let folder = cluster.folder(0);
    fs::write(files(&folder, "log").last().unwrap(), "").unwrap();
    for file in [".ferry_boot", "replication-offset-checkpoint"] {
        fs::remove_file(folder.join(file)).unwrap();
    }
    cluster.start_nodes(&[0, 1, 2]).await;
    wait_until_sound(&cluster).await;
}

#[tokio::test]
async fn a_majority_of_damaged_voters_goes_on_from_a_copy_of_the_sound_log() {
    let mut cluster = TestCluster::with_roles(&["controller"; 3], &[]).await;
    let logs = [0, 1, 2].map(|id| cluster.metadata_folder(id).join("00000000000000000000.log"));
    let count = |id: usize| batches(&fs::read(&logs[id]).unwrap()).count();
    eventually("each has a log", async || (0..3).all(|id| count(id) > 1).then_some(())).await;
    for id in 0..3 {
        cluster.crash_node(id).await;
    }
    logs[1..].iter().for_each(|log| flip(log, 30));
    cluster.start_nodes(&[1, 2]).await;
    for id in [1, 2] {
        cluster.crash_node(id).await;
        let folder = cluster.metadata_folder(id);
        assert_eq!(count(id), 0);
        fs::remove_dir_all(&folder).unwrap();
        fs::create_dir(&folder).unwrap();
        for entry in fs::read_dir(cluster.metadata_folder(0)).unwrap().flatten() {
            fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
        }
    }
    let before = count(1);
    cluster.start_nodes(&[0, 1, 2]).await;
    eventually("a new leader writes", async || (count(1) > before).then_some(())).await;
}

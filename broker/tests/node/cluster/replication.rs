//! Followers, the ISR, and who may lead.

use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::ResponseError::{NotEnoughReplicas, NotLeaderOrFollower};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::configs::{BROKER, alter};
use crate::support::{produce_request, reserve_port};

/// Brokers 0 to 2, and a controller that outlives them.
async fn three_brokers(topic_configs: &[(&str, &str)]) -> TestCluster {
    let cluster = TestCluster::with_roles(&["broker", "broker", "broker", "controller"], &[]).await;
    cluster.create_topic_on(TOPIC, &[&[0, 1, 2]], topic_configs).await;
    cluster
}

#[tokio::test]
async fn a_follower_refuses_writes_and_names_the_leader() {
    let cluster = three_brokers(&[]).await;
    write(&cluster, "a").await;
    wait_for_equal_logs(&cluster, &[0, 1, 2]).await;
    let leader = cluster.leader_of(TOPIC, 0).await;
    let follower = cluster.client((leader + 1) % 3).await;
    let response = follower.send(&produce_request(TOPIC, 0, batch(&["b"])), 10).await;
    let answer = &response.responses[0].partition_responses[0];
    assert_eq!(answer.error_code, NotLeaderOrFollower.code());
    assert_eq!(answer.current_leader.leader_id.0, leader as i32);
    assert!(cluster.address(leader).ends_with(&format!(":{}", response.node_endpoints[0].port)));
}

#[tokio::test]
async fn leadership_outlives_a_stop_a_crash_and_a_lost_disk() {
    let mut cluster = TestCluster::start(&[("min.insync.replicas", "2")]).await;
    cluster.create_topic(TOPIC, 1).await;
    let values = ["first", "after a stop", "after a crash", "after a lost disk"];
    write(&cluster, values[0]).await;
    for (round, value) in values.iter().enumerate().skip(1) {
        let leader = cluster.leader_of(TOPIC, 0).await;
        match round {
            1 => cluster.stop_node(leader).await,
            _ => cluster.crash_node(leader).await,
        }
        if round == 3 {
            std::fs::remove_dir_all(cluster.folder(leader)).unwrap();
        }
        write(&cluster, value).await;
        cluster.start_node(leader).await;
        cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    }
    wait_for_values(&cluster, &values).await;
    wait_for_equal_logs(&cluster, &[0, 1, 2]).await;
}

#[tokio::test]
async fn too_few_replicas_refuse_acks_all_and_commit_nothing() {
    let mut cluster = three_brokers(&[("min.insync.replicas", "2")]).await;
    write(&cluster, "committed").await;
    cluster.stop_node(1).await;
    cluster.stop_node(2).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0]).await;
    let leader = cluster.client(0).await;
    let refused = leader.produce(TOPIC, 0, batch(&["refused"])).await;
    assert_eq!(refused.error_code, NotEnoughReplicas.code());
    let response =
        leader.send(&produce_request(TOPIC, 0, batch(&["hidden"])).with_acks(1), 9).await;
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    assert_eq!(leader.read(TOPIC, 0, 0).await, ["committed"]);

    // The last of the ISR has lost nothing if only its process died.
    if cfg!(target_os = "linux") {
        cluster.crash_node(0).await;
        cluster.start_node(0).await;
        assert_eq!(cluster.leader_of(TOPIC, 0).await, 0);
    }
    // After a power cut, it must yield to the one that stopped cleanly.
    cluster.crash_node(0).await;
    std::fs::write(cluster.folder(0).join(".ferry_boot"), "0 an-earlier-boot").unwrap();
    cluster.start_node(0).await;
    cluster.wait_for(TOPIC, 0, |now| now.leader.is_none()).await;
    cluster.start_node(2).await;
    assert_eq!(cluster.leader_of(TOPIC, 0).await, 2);
    write(&cluster, "next").await;
    wait_for_values(&cluster, &["committed", "next"]).await;
    wait_for_equal_logs(&cluster, &[0, 2]).await;
}

#[tokio::test]
async fn deleted_records_stay_deleted_under_the_next_leader() {
    let mut cluster = three_brokers(&[]).await;
    write(&cluster, "deleted").await;
    let kept = write(&cluster, "kept").await;
    let partition = TopicPartition::new(TOPIC, 0);
    let cut = [(partition.clone(), Offset(kept))].into();
    cluster.admin().delete_records(&cut).await.all().unwrap();
    cluster.crash_node(cluster.leader_of(TOPIC, 0).await).await;
    cluster.leader_of(TOPIC, 0).await;
    let (admin, partitions) = (cluster.admin(), [partition]);
    let starts = admin.list_offsets(&partitions, ferry_client::OffsetSpec::Earliest).await;
    assert_eq!(starts.all().unwrap()[&partitions[0]], Offset(kept));
}

#[tokio::test]
async fn a_follower_behind_the_log_start_begins_again_there() {
    let mut cluster = three_brokers(&[]).await;
    write(&cluster, "seen").await;
    cluster.stop_node(2).await;
    write(&cluster, "missed").await;
    let kept = write(&cluster, "kept").await;
    let cut = [(TopicPartition::new(TOPIC, 0), Offset(kept))].into();
    cluster.admin().delete_records(&cut).await.all().unwrap();
    cluster.start_node(2).await;
    cluster.wait_for(TOPIC, 0, |now| now.isr == [0, 1, 2]).await;
    cluster.stop_node(0).await;
    cluster.stop_node(1).await;
    assert_eq!(cluster.leader_of(TOPIC, 0).await, 2);
    assert_eq!(cluster.client(2).await.read(TOPIC, 0, kept).await, ["kept"]);
}

#[tokio::test]
async fn a_new_number_of_fetchers_takes_effect_at_once_and_the_copy_goes_on() {
    let (mut cluster, port) =
        (TestCluster::stopped(&["broker", "broker", "controller"], &[]), reserve_port());
    let metrics = port.local_addr().unwrap();
    cluster.start_nodes(&[1, 2]).await;
    cluster.configure("metrics.listener", &metrics.to_string());
    cluster.start_node(0).await;
    cluster.create_topic_on(TOPIC, &[&[0, 1][..]; 12], &[]).await;
    let connections = async || {
        let (mut stream, mut page) =
            (tokio::net::TcpStream::connect(metrics).await.unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        stream.read_to_string(&mut page).await.unwrap();
        page.lines().find_map(|line| line.strip_prefix("ferry_connections ")?.parse::<u32>().ok())
    };
    for (fetchers, expected) in [("12", 12..20), ("2", 2..10)] {
        let follower = cluster.client(1).await;
        let change = alter(&follower, (BROKER, ""), "num.replica.fetchers", Some(fetchers), 1);
        assert_eq!(tokio::join!(change, write(&cluster, fetchers)).0, 0);
        let has_them = async || connections().await.filter(|open| expected.contains(open));
        eventually("the leader has that many fetchers", has_them).await;
        write(&cluster, fetchers).await;
        wait_for_equal_logs(&cluster, &[0, 1]).await;
    }
}

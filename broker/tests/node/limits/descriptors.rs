//! Connections against logs, peers and monitoring.

use ferry_client::{ClientConfig, Connection};
use ferry_wire::topic_name;
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpStream;

use super::send;
use crate::process::Process;
use crate::support::*;

async fn idle_connections(address: &str, count: usize) -> Vec<TcpStream> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let mut idle = Vec::new();
    for _ in 0..count {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    idle
}

#[tokio::test]
async fn idle_connections_on_every_port_leave_logs_clients_and_monitoring_their_descriptors() {
    const PARTITIONS: i32 = 60;
    let data = tempfile::tempdir().unwrap();
    let ports = [reserve_port(), reserve_port()];
    let [metrics, controller] = ports.each_ref().map(|it| it.local_addr().unwrap().to_string());
    let settings = [
        &*format!("listeners=PLAINTEXT://127.0.0.1:0,CONTROLLER://{controller}"),
        &format!("metrics.listener={metrics}"),
        "log.initial.task.delay.ms=0",
        "log.retention.check.interval.ms=50",
    ];
    let broker = Process::start(data.path(), "ulimit -n 400", &settings).await;
    let client = &broker.client;
    client.create_topic("t", PARTITIONS, &[("segment.ms", "1"), ("retention.ms", "1")]).await;
    client.write("t", 0, &["a"]).await;

    let mut idle = idle_connections(&client.address, 450).await;
    for stream in &mut idle[..50] {
        send(stream, &ApiVersionsRequest::default(), 0).await;
    }
    idle.extend(idle_connections(&controller, 250).await);
    idle.extend(idle_connections(&metrics, 250).await);
    for round in 1..=3 {
        for partition in 1..PARTITIONS {
            assert_eq!(client.write("t", partition, &["a"]).await, round - 1);
        }
        eventually("the segments expire", async || {
            let from_before = fetch_request("t", &[(PARTITIONS - 1, round - 1)]);
            (client.send(&from_before, 12).await.responses[0].partitions[0].error_code != 0)
                .then_some(())
        })
        .await;
    }
    let config = ClientConfig::new(&client.address).unwrap();
    let newcomer = eventually("a new client is served", async || {
        let connection = Connection::connect(&client.address, &config).await.ok()?;
        connection.send(&MetadataRequest::default()).await.ok()
    });
    assert_eq!(newcomer.await.brokers.len(), 1);
    assert_eq!(broker.metric("ferry_max_client_connections").await, 100);
    assert!(broker.metric("ferry_refused_connections_total{limit=\"ulimit -n\"}").await > 200);
    assert_eq!(broker.metric("ferry_offline_partitions").await, 0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn logs_give_up_idle_files_when_descriptors_run_out_anyway() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "ulimit -n 400", &[]).await;
    broker.client.create_topic("t", 150, &[]).await;
    // The broker still counts on 400, and fills the descriptors below 60 with log files.
    for (offset, limit) in [(0, 400), (1, 60), (2, 400)] {
        let limit = Rlimit { current: Some(limit), maximum: Some(400) };
        rustix::process::prlimit(Some(broker.id()), Resource::Nofile, limit).unwrap();
        for partition in 0..150 {
            assert_eq!(broker.client.write("t", partition, &["a"]).await, offset);
        }
    }
}

#[tokio::test]
async fn the_soft_limit_is_raised_to_the_hard_one() {
    let data = tempfile::tempdir().unwrap();
    let limits = "ulimit -Sn 128; ulimit -Hn 1024";
    let broker = Process::start(data.path(), limits, &["metrics.listener=127.0.0.1:0"]).await;
    assert_eq!(broker.metric("ferry_max_client_connections").await, 352);
}

#[tokio::test]
async fn a_follower_gets_in_when_clients_hold_every_place() {
    for limit in ["max.connections", "max.connections.per.ip"] {
        let roles = ["broker", "broker", "controller"];
        let mut cluster = TestCluster::with_roles(&roles, &[(limit, "20")]).await;
        cluster.create_topic_on("t", &[&[0, 1]], &[("min.insync.replicas", "2")]).await;
        cluster.stop_node(1).await;
        cluster.wait_for("t", 0, |now| now.isr == [0]).await;
        let (client, address) = (cluster.client(0).await, cluster.address(0));
        let (config, mut held) = (ClientConfig::new(&address).unwrap(), Vec::new());
        while let Ok(connection) = Connection::connect(&address, &config).await {
            held.push(connection);
            assert!(held.len() < 20);
        }
        let _silent = idle_connections(&address, 100).await;

        cluster.start_node(1).await;
        eventually("the follower is back in sync", async || {
            let topics =
                client.send(&MetadataRequest::default().with_topics(None), 12).await.topics;
            let topic = topics.iter().find(|topic| topic.name == Some(topic_name("t")))?;
            (topic.partitions[0].isr_nodes.len() == 2).then_some(())
        })
        .await;
        client.write("t", 0, &["a"]).await;
        assert!(held.iter().all(|connection| !connection.is_closed()));
    }
}

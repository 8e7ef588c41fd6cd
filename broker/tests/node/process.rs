//! The `ferry-broker` program: its command line, signals, limits and HTTP endpoints.

use std::path::Path;
use std::process::Stdio;

use ferry_client::{ClientConfig, Connection};
use ferry_wire::{parse_uuid, random_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::BrokerHeartbeatRequest;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::log_offsets::delete_records;
use crate::support::*;

const PROGRAM: &str = env!("CARGO_BIN_EXE_ferry-broker");

pub struct Process {
    child: Child,
    pub client: Client,
    /// The JSON lines logged up to and including "ready".
    start_log: Vec<serde_json::Value>,
}

/// `limits` is a line of shell that runs first.
fn start_command(data: &Path, limits: &str, overrides: &[&str]) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{limits}\nexec \"$0\" \"$@\""), PROGRAM, "start"]);
    for setting in
        ["listeners=PLAINTEXT://127.0.0.1:0", "logging.format=json"].iter().chain(overrides)
    {
        command.args(["--override", setting]);
    }
    command.env("KAFKA_LOG_DIRS", data).env_remove("RUST_LOG").kill_on_drop(true);
    command
}

impl Process {
    pub async fn start(data: &Path, limits: &str, overrides: &[&str]) -> Self {
        let mut child =
            start_command(data, limits, overrides).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let mut start_log: Vec<serde_json::Value> = Vec::new();
        while start_log.last().is_none_or(|line| line["fields"]["message"] != "ready") {
            let line = lines.next_line().await.unwrap().unwrap();
            start_log.push(serde_json::from_str(&line).unwrap_or_else(|_| panic!("{line}")));
        }
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        let address = start_log.last().unwrap()["fields"]["address"].as_str().unwrap();
        Self { client: Client::connect(address).await, child, start_log }
    }

    /// From its `metrics.listener`.
    pub async fn get(&self, path: &str) -> String {
        let address = self.start_log.iter().find_map(|line| line["fields"]["metrics"].as_str());
        let mut stream = tokio::net::TcpStream::connect(address.unwrap()).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        assert!(response.starts_with("HTTP/1.0 200"), "{response}");
        response
    }

    /// The value of one series of its metrics.
    pub async fn metric(&self, series: &str) -> usize {
        let metrics = self.get("/metrics").await;
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("{series} is not in {metrics}")).parse().unwrap()
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    /// Resident memory in MiB.
    pub async fn memory(&self) -> usize {
        let id = self.child.id().unwrap().to_string();
        let (_, kibibytes) = run(Command::new("ps").args(["-o", "rss=", "-p", &id])).await;
        kibibytes.trim().parse::<usize>().unwrap() / 1024
    }

    pub async fn end(mut self, signal: Signal) -> Option<i32> {
        kill_process(self.id(), signal).unwrap();
        self.child.wait().await.unwrap().code()
    }
}

/// The exit code, and all that was printed.
pub async fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().await.unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[tokio::test]
async fn acknowledged_writes_survive_a_kill_and_torn_tails() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "", &[]).await;
    broker.client.create_topic("t", 1, &[]).await;
    broker.client.write("t", 0, &["a", "b", "c"]).await;
    assert_eq!(delete_records(&broker.client, "t", 1, 0).await, (0, 1));
    broker.end(Signal::KILL).await;
    for folder in ["t-0", "__cluster_metadata-0"] {
        let segment = data.path().join(folder).join("00000000000000000000.log");
        let whole = std::fs::read(&segment).unwrap();
        std::fs::write(&segment, [&whole, &whole[..70]].concat()).unwrap();
    }

    let broker = Process::start(data.path(), "", &[]).await;
    assert_eq!(broker.client.write("t", 0, &["d"]).await, 3);
    assert_eq!(broker.client.read("t", 0, 1).await, ["a", "b", "c", "d"]);
    assert_eq!(delete_records(&broker.client, "t", 0, 0).await, (0, 1));
    assert_eq!(broker.end(Signal::TERM).await, Some(0));
    assert!(data.path().join(".kafka_cleanshutdown").exists());
}

#[tokio::test]
async fn damage_inside_the_metadata_log_stops_the_start_and_changes_nothing() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "", &[]).await;
    broker.client.create_topic("first", 1, &[]).await;
    broker.client.create_topic("second", 1, &[]).await;
    broker.end(Signal::KILL).await;
    let segment = data.path().join("__cluster_metadata-0/00000000000000000000.log");
    let mut bytes = std::fs::read(&segment).unwrap();
    let place = bytes.windows(5).position(|window| window == b"first").unwrap();
    bytes[place] ^= 1;
    std::fs::write(&segment, &bytes).unwrap();

    let (code, printed) = run(&mut start_command(data.path(), "", &[])).await;
    assert!(code == 1 && printed.contains("restore"), "{printed}");
    assert!(std::fs::read(&segment).unwrap() == bytes && data.path().join("second-0").exists());
}

#[tokio::test]
async fn a_folder_serves_one_process_one_node_and_one_cluster() {
    let data = tempfile::tempdir().unwrap();
    let refusal = async |overrides| run(&mut start_command(data.path(), "", overrides)).await;
    let first = Process::start(data.path(), "", &["cluster.id=one"]).await;
    assert!(
        matches!(refusal(&[]).await, (1, text) if text.contains("another process is using it"))
    );
    first.end(Signal::TERM).await;
    assert!(
        matches!(refusal(&["cluster.id=two"]).await, (1, text) if text.contains("belongs to cluster one"))
    );
    assert!(
        matches!(refusal(&["node.id=2"]).await, (1, text) if text.contains("belongs to node 1"))
    );
    assert!(matches!(refusal(&["node.id=x"]).await, (2, text) if text.contains("whole number")));
    std::fs::remove_file(data.path().join("meta.properties")).unwrap();
    assert!(matches!(refusal(&[]).await, (1, text) if text.contains("but no meta.properties")));
}

#[tokio::test]
async fn a_new_folder_beside_old_ones_must_be_formatted() {
    let root = tempfile::tempdir().unwrap();
    let (old, new) = (root.path().join("old"), root.path().join("new"));
    Process::start(&old, "", &["cluster.id=one"]).await.end(Signal::TERM).await;
    let both = format!("log.dirs={},{}", old.display(), new.display());
    let (code, printed) = run(&mut start_command(&old, "", &[&both])).await;
    assert!(code == 1 && printed.contains("format --config FILE --cluster-id one"), "{printed}");

    let file = root.path().join("server.properties");
    std::fs::write(&file, format!("\u{feff}{both} \r\n")).unwrap();
    let mut format = Command::new(PROGRAM);
    format.args(["format", "--cluster-id", "one", "--config"]).arg(file);
    assert_eq!(run(&mut format).await, (0, "Formatted 1 folder(s) for cluster one.\n".into()));
    assert_eq!(Process::start(&old, "", &[&both]).await.end(Signal::TERM).await, Some(0));
}

#[tokio::test]
async fn monitoring_sees_the_node_and_idle_keys_are_named_without_their_values() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(
        data.path(),
        "",
        &["metrics.listener=127.0.0.1:0", "password.encoder.secret=hunter2"],
    )
    .await;
    let log = format!("{:?}", broker.start_log);
    assert!(
        log.matches("password.encoder.secret has no effect").count() == 1
            && !log.contains("hunter2"),
        "{log}"
    );

    broker.client.create_topic("t", 3, &[]).await;
    broker.client.write("t", 0, &["a", "b"]).await;
    assert!(broker.get("/health").await.ends_with("alive\n"));
    assert!(broker.get("/ready").await.ends_with("ready\n"));
    let metrics = broker.get("/metrics").await;
    for line in [
        "ferry_partitions 3",
        "ferry_fenced_brokers 0",
        "ferry_leaderless_partitions 0",
        "ferry_refused_writes_total{error=\"KafkaStorageError\"} 0",
        "ferry_produced_records_total 2",
        "ferry_request_duration_seconds_count{api=\"Produce\"} 1",
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line} is not in {metrics}");
    }
}

/// A limit on file size makes writes fail part-way, as a full disk does, and needs no privileges.
#[tokio::test]
async fn a_full_disk_gives_a_storage_error_and_loses_nothing() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "trap '' XFSZ; ulimit -f 1000", &[]).await;
    broker.client.create_topic("t", 1, &[]).await;
    let mut acknowledged = Vec::new();
    let refusal = loop {
        let value = format!("{:050000}", acknowledged.len());
        match broker.client.produce("t", 0, batch(&[&value])).await.error_code {
            0 if acknowledged.len() < 100 => acknowledged.push(value),
            code => break code,
        }
    };
    assert_eq!(refusal, kafka_protocol::ResponseError::KafkaStorageError.code());
    assert!(!acknowledged.is_empty() && broker.client.read("t", 0, 0).await == acknowledged);
    broker.end(Signal::KILL).await;

    let broker = Process::start(data.path(), "", &[]).await;
    assert!(broker.client.read("t", 0, 0).await == acknowledged);
    assert_eq!(broker.client.write("t", 0, &["more"]).await, acknowledged.len() as i64);
}

#[tokio::test]
async fn ten_thousand_partitions_work_with_1024_open_files() {
    const PARTITIONS: i32 = 10_000;
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "ulimit -n 1024", &[]).await;
    broker.client.create_topic("t", PARTITIONS, &[]).await;
    for partition in 0..PARTITIONS {
        broker.client.write("t", partition, &[&partition.to_string()]).await;
    }
    broker.end(Signal::KILL).await;

    let broker = Process::start(data.path(), "ulimit -n 1024", &[]).await;
    let positions: Vec<_> = (0..PARTITIONS).map(|partition| (partition, 0)).collect();
    let response = broker.client.send(&fetch_request("t", &positions), 12).await;
    let read = response.responses[0]
        .partitions
        .iter()
        .flat_map(|one| values(one.records.as_ref().unwrap()));
    assert!(read.eq((0..PARTITIONS).map(|partition| partition.to_string())));
}

#[tokio::test]
async fn a_late_registration_of_the_last_process_restarts_the_node_but_only_once() {
    let (data, port) = (tempfile::tempdir().unwrap(), reserve_port());
    let address = port.local_addr().unwrap().to_string();
    let listeners = format!("listeners=PLAINTEXT://127.0.0.1:0,CONTROLLER://{address}");
    let settings = [&listeners, "node.id=1", "cluster.id=c", "broker.heartbeat.interval.ms=100"];
    let mut broker = Process::start(data.path(), "", &settings).await;
    let meta = ferry_client::read_properties(data.path().join("meta.properties")).unwrap();
    let late = registration(1)
        .with_cluster_id(text("c"))
        .with_log_dirs(vec![parse_uuid(&meta["directory.id"]).unwrap()]);
    let register = async || {
        let request = late.clone().with_incarnation_id(random_uuid());
        let response = Client::connect(&address).await.send(&request, 4).await;
        assert_eq!(response.error_code, 0);
        response.broker_epoch
    };

    let config = ClientConfig::new(&address).unwrap();
    let beat = BrokerHeartbeatRequest::default()
        .with_broker_id(1.into())
        .with_broker_epoch(register().await)
        .with_want_fence(true);
    eventually("the node has registered again", async || {
        let controller = Connection::connect(&address, &config).await.ok()?;
        let code = controller.send(&beat).await.ok()?.error_code;
        (code == ResponseError::StaleBrokerEpoch.code()).then_some(())
    })
    .await;

    register().await;
    assert_eq!(broker.child.wait().await.unwrap().code(), Some(1));
}

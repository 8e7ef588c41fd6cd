//! What `handover` asks of a config. The tests against real Kafka do the rest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ferry_broker::{Broker, BrokerConfig};
use ferry_client::ConfigResource;
use ferry_wire::handover::CheckHandoverRequest;
use ferry_wire::security::{Acl, Operation, ResourceType};

use crate::support::Client;

const AUTHORIZER: &str =
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";

/// A node's folder, with a file that names little more than that.
struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        let data = home.0.path().join("data");
        let text = format!("log.dirs={}\nlisteners=PLAINTEXT://127.0.0.1:0", data.display());
        std::fs::write(home.file(), text).unwrap();
        home
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("server.properties")
    }

    async fn start(&self, overrides: &[&str]) -> (Broker, Client) {
        let overrides = Vec::from_iter(overrides.iter().map(|it| it.to_string()));
        let config = BrokerConfig::load(Some(&self.file()), &overrides).unwrap();
        let broker = Broker::start(config).await.unwrap();
        let client = Client::connect(broker.bootstrap_servers()).await;
        (broker, client)
    }

    fn handover(&self, arguments: &[&str], variables: &[(&str, &str)]) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferry-broker"));
        command.args(["handover", "--config"]).arg(self.file()).args(arguments);
        let Output { status, stdout, stderr } =
            command.envs(variables.iter().copied()).output().unwrap();
        (
            status.code().unwrap(),
            String::from_utf8(stdout).unwrap(),
            String::from_utf8(stderr).unwrap(),
        )
    }

    fn add(&self, lines: &str) {
        let text = std::fs::read_to_string(self.file()).unwrap();
        std::fs::write(self.file(), format!("{text}\n{lines}")).unwrap();
    }
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, (std::time::SystemTime, Vec<u8>)> {
    let mut files = BTreeMap::new();
    for path in std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
        if path.is_dir() {
            files.extend(contents(&path));
        }
        let changed = path.metadata().unwrap().modified().unwrap();
        files.insert(path.clone(), (changed, std::fs::read(&path).unwrap_or_default()));
    }
    files
}

#[tokio::test]
async fn the_printed_lines_make_a_running_node_ready_and_a_refusal_changes_nothing() {
    let home = Home::new();
    let (broker, client) = home.start(&["num.partitions=7", "log.scrubber.enable=false"]).await;
    client.create_topic("t", 1, &[]).await;
    let obstacles = async || {
        let reply = client.send(&CheckHandoverRequest::default(), 0).await;
        assert!(reply.is_checked);
        reply.findings.iter().filter(|it| it.is_obstacle()).count()
    };
    let (code, lines, verdict) = home.handover(&["--check"], &[]);
    assert!(
        code == 1 && verdict.contains(&format!("Not ready: {}", obstacles().await)),
        "{verdict}"
    );
    for line in ["num.partitions=7", "node.id=1", "controller.quorum.voters=1@localhost:9093"] {
        assert!(lines.lines().any(|it| it == line), "{lines}");
    }
    assert!(!lines.contains("log.scrubber.enable="), "{lines}");
    let original = std::fs::read(home.file()).unwrap();
    home.add(&lines);
    assert_eq!((home.handover(&["--check"], &[]).0, obstacles().await), (0, 0));
    broker.shutdown().await.unwrap();

    std::fs::write(home.file(), original).unwrap();
    let before = contents(home.0.path());
    assert_eq!(home.handover(&["--check"], &[]).1, lines);
    let (code, _, refusal) = home.handover(&[], &[]);
    assert!(code == 1 && refusal.contains(&lines), "{refusal}");
    assert!(contents(home.0.path()) == before);
    home.add(&lines);
    assert_eq!(home.handover(&[], &[]).0, 0);
    home.add("num.partitions=none");
    assert_eq!(home.handover(&["--check"], &[]).0, 2);
}

#[tokio::test]
async fn a_secret_from_outside_the_file_is_neither_printed_nor_stored() {
    let home = Home::new();
    let (broker, _) = home.start(&["ssl.key.password=hunter2"]).await;
    broker.shutdown().await.unwrap();
    let stored = contents(home.0.path()).into_values().flat_map(|it| it.1);
    assert!(!String::from_utf8_lossy(&Vec::from_iter(stored)).contains("hunter2"));
    let (code, lines, _) = home.handover(&["--check"], &[]);
    assert!(code == 1 && lines.contains("ssl.key.password from --override"), "{lines}");

    home.add("ssl.key.password=hunter2");
    let variables = [("KAFKA_SSL_KEYSTORE_PASSWORD", "hunter2"), ("KAFKA_BROKER_RACK", "é\\")];
    let (_, lines, _) = home.handover(&["--check"], &variables);
    assert!(lines.contains("ssl.keystore.password=${variables:KAFKA_SSL_KEYSTORE_PASSWORD}"));
    assert!(lines.contains(r"broker.rack=\u00e9\\") && !lines.contains("hunter2"), "{lines}");
    home.add(&lines);
    let (code, lines, verdict) = home.handover(&["--check"], &variables);
    assert_eq!(code, 0, "{lines}{verdict}");
}

#[tokio::test]
async fn what_the_metadata_holds_is_judged_for_the_release_that_takes_over() {
    let home = Home::new();
    home.add(&format!("{AUTHORIZER}\nsuper.users=User:ANONYMOUS"));
    // The check must also read a snapshot, and the log after it.
    home.add("metadata.log.max.record.bytes.between.snapshots=1");
    let (_broker, client) = home.start(&[]).await;
    home.add(&home.handover(&["--check"], &[]).1);
    client.create_topic("t", 1, &[("max.decompressed.message.bytes", "1000")]).await;
    let acl = Acl::allow("User:a", Operation::Read, ResourceType::Topic, "t");
    client.cluster.create_acls(&[Acl { host: "10.0.0.0/8".into(), ..acl }]).await.unwrap();
    let (code, lines, _) = home.handover(&["--check"], &[]);
    assert!(
        code == 1 && lines.contains("1 topic(s) (t)") && lines.contains("range of hosts"),
        "{lines}"
    );
    let for_4_4 = ["--check", "--kafka-version", "4.4.0"];
    assert_eq!(home.handover(&for_4_4, &[]).0, 0);
    assert_eq!(home.handover(&["--check", "--kafka-version", "3.9"], &[]).0, 2);

    client.create_topic("timed", 1, &[("flush.ms", "500")]).await;
    let change = [("log.retention.ms".to_owned(), Some("0".to_owned()))].into();
    client
        .cluster
        .alter_configs(&[(ConfigResource::BrokerDefaults, change)].into())
        .await
        .all()
        .unwrap();
    let (code, lines, _) = home.handover(&for_4_4, &[]);
    assert!(code == 1 && lines.contains("a dynamic config of all brokers"), "{lines}");
    assert!(lines.contains("log.flush.scheduler.interval.ms=1000"), "{lines}");
}

#[tokio::test]
async fn a_byte_order_mark_hides_the_first_key_from_kafka_and_the_printed_line_mends_that() {
    let home = Home::new();
    let text = std::fs::read_to_string(home.file()).unwrap();
    std::fs::write(home.file(), format!("\u{feff}{text}")).unwrap();
    let _running = home.start(&[]).await;
    let (code, lines, _) = home.handover(&["--check"], &[]);
    assert!(code == 1 && lines.contains("Java reads log.dirs otherwise"), "{lines}");
    home.add(&lines);
    assert_eq!(home.handover(&["--check"], &[]).0, 0);
}

#[tokio::test]
async fn a_folder_that_kafka_would_misread_keeps_a_node_from_being_ready() {
    let home = Home::new();
    home.start(&[]).await.0.shutdown().await.unwrap();
    home.add(&home.handover(&["--check"], &[]).1);
    for (name, code) in [("t-0.1-stray", 0), (".hidden", 0), ("lost+found", 1), ("t-0.1-future", 1)]
    {
        let folder = home.0.path().join("data").join(name);
        std::fs::create_dir(&folder).unwrap();
        assert_eq!(home.handover(&["--check"], &[]).0, code, "{name}");
        std::fs::remove_dir(folder).unwrap();
    }
}

//! The `kafka-cluster-mirrors` program.

use ferry_client::ConfigResource;
use serde_json::{Value, json};
use tokio::process::Command;

use super::old_source::{Log, OldSource};
use super::*;
use crate::process::run;

pub(super) async fn tool(node: &Client, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kafka-cluster-mirrors"));
    run(command.args(["--bootstrap-server", &node.address]).args(arguments.split(' '))).await
}

#[tokio::test]
async fn a_mirror_goes_from_create_to_delete() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    source.create_topic("tmp", 1, &[]).await;
    source.write("t", 0, &["a", "b"]).await;
    let file = mirror.data.path().join("mirror.properties");
    let text =
        format!("\u{feff}bootstrap.servers = {} \r\nssl.key.password=hunter2\r\n", source.address);
    std::fs::write(&file, text).unwrap();
    let says = async |arguments: &str| {
        let (code, printed) = tool(&mirror, arguments).await;
        assert!(code == 0 && !printed.contains("hunter2"), "{arguments}: {printed}");
        printed
    };
    let create = format!("--create --mirror m --mirror-config {}", file.display());
    assert_eq!(says(&create).await, "Created mirror m.\n");
    assert!(says(&create).await.contains("exists already"));
    assert_eq!(says("--start --mirror m --topics t.* --exclude tmp").await, "Started: t\n");
    mirror.copied_up_to("t", 2).await;

    let expected = json!([{
        "mirror": "m", "topic": "t", "partition": 0, "sourceOffset": 2, "destinationOffset": 2,
        "lag": 0, "state": "MIRRORING", "forwarded": false, "retryAttempt": 0, "errorMessage": null,
        "synchronous": false,
    }]);
    assert_eq!(serde_json::from_str::<Value>(&says("--describe --json").await).unwrap(), expected);
    assert_eq!(
        says("--describe --mirror m").await,
        "MIRROR  TOPIC  PARTITION  SOURCE-OFFSET  DESTINATION-OFFSET  LAG  STATE\n\
         m       t      0          2              2                   0    MIRRORING\n"
    );
    assert_eq!(says("--describe --failed --json").await, "[]\n");
    assert!(says("--list").await.contains(&source.address));

    assert!(
        matches!(tool(&mirror, "--delete --mirror m").await, (1, text) if text.contains("stop it first"))
    );
    assert_eq!(says("--stop --mirror m").await, "Stopped and writable: t\n");
    assert_eq!(mirror.write("t", 0, &["c"]).await, 2);
    says("--delete --mirror m").await;
    assert!(
        matches!(tool(&mirror, "--stop --mirror m").await, (1, text) if text.contains("No mirror is named"))
    );
    assert_eq!(mirror.read("t", 0, 0).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn an_option_that_would_do_nothing_is_refused() {
    let node = TestNode::start().await;
    let lines = [
        "--mirror m",
        "--list --describe",
        "--start --mirror m",
        "--stop --mirror m --exclude a",
        "--delete --mirror m --topics a",
        "--list --json",
        "--pause --mirror m --force",
    ];
    for arguments in lines {
        assert_eq!(tool(&node, arguments).await.0, 2, "{arguments}");
    }
}

/// The copy of "t" is a few seconds behind its source, which ends at offset 40.
async fn throttled() -> (TestNode, TestNode) {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    for _ in 0..40 {
        source.write("t", 0, &[&"x".repeat(10_000)]).await;
    }
    let rate = [("mirror.replication.throttled.rate".into(), Some("80000".into()))].into();
    mirror
        .cluster
        .alter_configs(&[(ConfigResource::BrokerDefaults, rate)].into())
        .await
        .all()
        .unwrap();
    mirror.mirror(&source.address, "t", &[]).await;
    (source, mirror)
}

#[tokio::test]
async fn a_stop_first_copies_what_the_source_has() {
    let (_source, mirror) = throttled().await;
    let (code, printed) = tool(&mirror, "--stop --mirror m").await;
    assert!(code == 0 && !printed.contains("warning"), "{printed}");
    assert_eq!(mirror.write("t", 0, &["new"]).await, 40);
}

#[tokio::test]
async fn a_source_that_is_still_written_to_is_left_only_by_force() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    let stops = async {
        let (code, printed) = tool(&mirror, "--stop --mirror m").await;
        assert!(code == 1 && printed.contains("still taking records for t-0"), "{printed}");
        mirror.until("t", |each| each.state == MirrorState::Mirroring).await;
        tool(&mirror, "--stop --force --mirror m").await
    };
    let writes = eventually("the end of the test", async || {
        source.write("t", 0, &["more"]).await;
        None
    });
    let (code, printed) = tokio::select! { stopped = stops => stopped, never = writes => never };
    assert!(code == 0 && printed.contains("Stopped and writable: t"), "{printed}");
}

#[tokio::test]
async fn a_paused_topic_or_one_without_its_source_stops_as_it_is() {
    let (source, mirror) = two_nodes().await;
    source.create_topic("t", 1, &[]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.pause().await;
    source.write("t", 0, &["a", "b"]).await;
    let (code, printed) = tool(&mirror, "--stop --mirror m --topics t").await;
    let left = "t-0 stopped at offset 0, but the source had reached 2";
    assert!(code == 0 && printed.contains(left), "{printed}");

    let (source, mirror) = tokio::join!(OldSource::start(Log::default()), destination());
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 0).await;
    source.change(|script| script.down = true);
    let (code, printed) = tool(&mirror, "--stop --mirror m").await;
    assert!(code == 0 && printed.contains("may have more records for 1 partition"), "{printed}");
}

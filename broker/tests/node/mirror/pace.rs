//! The throttle, the memory budget, and what the metrics say of a copy that is behind.

use ferry_client::ConfigResource;
use ferry_wire::security::{EntityName, QuotaEntity};
use rustix::process::Signal;

use super::*;
use crate::process::Process;

async fn set(node: &Client, resource: ConfigResource, key: &str, value: Option<&str>) {
    let change = [(key.into(), value.map(Into::into))].into();
    node.cluster.alter_configs(&[(resource, change)].into()).await.all().unwrap();
}

#[tokio::test]
async fn a_throttle_holds_the_listed_replicas_back_until_it_is_lifted() {
    const RATE: &str = "mirror.replication.throttled.rate";
    let (source, data) = (TestNode::start().await, tempfile::tempdir().unwrap());
    let settings = ["metrics.listener=127.0.0.1:0", "mirror.state.topic.num.partitions=1"];
    let broker = Process::start(data.path(), "", &settings).await;
    let mirror = &broker.client;
    for topic in ["held", "free"] {
        source.create_topic(topic, 1, &[]).await;
    }
    mirror.mirror(&source.address, "free", &[]).await;
    set(
        mirror,
        ConfigResource::Topic("free".into()),
        "mirror.replication.throttled.replicas",
        Some(""),
    )
    .await;
    // One batch is a debt of days.
    set(mirror, ConfigResource::BrokerDefaults, RATE, Some("1")).await;
    let value = "x".repeat(200_000);
    let write_three = async |topic| {
        for _ in 0..3 {
            source.write(topic, 0, &[&value]).await;
        }
    };
    write_three("held").await;
    mirror.cluster.start_mirror("m", "held", "").await.unwrap();
    let has_begun = async || mirror.until("held", |each| each.destination_offset > Offset(0)).await;
    has_begun().await;
    write_three("free").await;
    mirror.copied_up_to("free", 3).await;
    let held = has_begun().await.remove(0);
    assert_eq!(held.destination_offset, Offset(1));

    set(mirror, ConfigResource::BrokerDefaults, RATE, None).await;
    mirror.copied_up_to("held", 3).await;
    let (metrics, labels) =
        (broker.get("/metrics").await, r#"mirror="m",topic="held",partition="0""#);
    for line in [
        format!("ferry_mirror_state{{{labels},state=\"MIRRORING\"}} 1"),
        format!("ferry_mirror_lag_records{{{labels}}} 0.0"),
        format!("ferry_mirror_lag_seconds{{{labels}}} 0.0"),
        format!("ferry_mirror_errors{{{labels}}} 0.0"),
        format!("ferry_mirror_copied_bytes_total{{{labels}}} {}.0", 3 * batch(&[&value]).len()),
        "ferry_mirror_sync_age_seconds{mirror=\"m\"} ".into(),
    ] {
        assert!(metrics.lines().any(|it| it.starts_with(&line)), "{line} is not in {metrics}");
    }
    broker.end(Signal::TERM).await;
}

#[tokio::test]
async fn a_budget_smaller_than_a_batch_still_copies() {
    let source = TestNode::with(&[("message.max.bytes", "4000000")]).await;
    let mirror = TestNode::with(&[("mirror.fetch.memory.bytes", "1048576")]).await;
    source.create_topic("t", 2, &[]).await;
    for index in 0..6 {
        source.write("t", index % 2, &[&"x".repeat(2_000_000)]).await;
    }
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 3).await;
}

/// Fetchers share one account, so each may be given nothing several times in a row.
#[tokio::test]
async fn records_that_a_quota_holds_back_are_not_taken_for_a_gap() {
    let source = TestNode::with(&[("quota.window.num", "1")]).await;
    let mirror = destination().await;
    source.create_topic("t", 8, &[]).await;
    for index in 0..80 {
        source.write("t", index % 8, &[&"x".repeat(50_000)]).await;
    }
    let client_id = Some(EntityName::Named("ferry-mirror-m".into()));
    let limit = [("consumer_byte_rate".to_owned(), 1e6)].into();
    let quota = [(QuotaEntity { client_id, ..QuotaEntity::default() }, limit)].into();
    source.cluster.set_quotas(&quota).await.unwrap();
    mirror.mirror(&source.address, "t", &[("fetch.max.bytes", "60000")]).await;
    mirror.copied_up_to("t", 10).await;
    for partition in 0..8 {
        assert!(mirror.log("t", partition, 10).await == source.log("t", partition, 10).await);
    }
}

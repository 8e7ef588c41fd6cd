//! A playbook moves three Kafka 2.1 brokers onto three Ferry nodes, while brokers die on both sides.

use anyhow::{Result, ensure};
use ferry_compat_tests::{FerryCluster, Isolation, KAFKA_2_1, Kafka, Playbook};
use ferry_wire::mirror::MirrorState;
use ferry_wire::{Offset, TopicPartition};

use crate::equality::{check_equal, check_same_bytes};

const TOPICS: &[&str] = &["bulk", "strict"];
const MAY_STOP: &str = "may-stop";

#[tokio::test(flavor = "multi_thread")]
async fn a_broker_dies_on_each_side_during_the_copy_and_during_the_stop() -> Result<()> {
    let kafka = Kafka::builder(KAFKA_2_1)
        .brokers(3)
        .set("zookeeper.session.timeout.ms", "6000")
        .set("offsets.topic.replication.factor", "3")
        .set("transaction.state.log.replication.factor", "3")
        .start();
    let (kafka, mut ferry) = tokio::try_join!(kafka, FerryCluster::start())?;
    let (old, new) = (kafka.client(), ferry.client());
    old.create_replicated_topic("bulk", 6, 3, &[]).await?;
    // With a node down, its stop cannot finish. That holds the stop open for the second round.
    old.create_replicated_topic("strict", 3, 3, &[("min.insync.replicas", "3")]).await?;
    let (writer, till) = (old.writer(&[("batch.size", "16384")])?, old.transactor("till").await?);
    till.begin()?;
    for partition in old.partitions(TOPICS).await? {
        writer.write(&partition, (0..1_000).map(|n| format!("{n:01000}"))).await?;
        till.write(&partition, ["in a transaction"]).await?;
        old.commit("billing", &partition, Offset(333)).await?;
    }
    till.commit().await?;

    let valve = kafka.valve();
    let steps = [
        "create_mirror: { config: { fetch.max.bytes: '65536' } }",
        "discover_topics",
        "wait_for_zero_lag",
        "run: touch copied",
        &Playbook::wait_for_file(MAY_STOP),
        "stop_mirror",
        "verify_offsets",
        "verify_groups",
        "verify_data",
    ];
    let playbook = Playbook::new(&valve.bootstrap(), &ferry.bootstrap(), &steps)?;
    valve.limit_each_connection(200_000);
    let mut migrate = playbook.spawn_migrate(&["run"])?;
    let bulk = TopicPartition::new("bulk", 0);
    let is_under_way = async || {
        let end = new.copied_end(&bulk).await?;
        ensure!(end > Offset(0), "nothing is copied");
        Ok(end)
    };
    assert!(migrate.until("the copy to begin", is_under_way).await? < Offset(1_000));
    let (theirs, ours) = (old.leader(&bulk).await?, new.leader(&bulk).await?);
    kafka.broker(theirs)?.kill().await?;
    ferry.nodes[ours].kill().await?;
    valve.open();
    let copied = playbook.folder().path().join("copied");
    migrate.until("the copy", async || Ok(std::fs::metadata(&copied)?)).await?;
    kafka.broker(theirs)?.restart().await?;
    kafka.wait_until_serving().await?;

    playbook.folder().write(MAY_STOP, "")?;
    let (next, last) = ((ours + 1) % 3, (ours + 2) % 3);
    ferry.nodes[last].mirrored("strict", |it| it.cut_offset.known().is_some()).await?;
    ferry.nodes[last].mirrored("strict", |it| it.state == MirrorState::Stopping).await?;
    kafka.broker((theirs + 1) % 3)?.kill().await?;
    ferry.nodes[next].kill().await?;
    for node in [ours, next] {
        ferry.nodes[node].restart_in_background()?;
    }
    migrate.wait().await?.success()?;

    ferry.wait_until_whole().await?;
    check_same_bytes(&old, &new, TOPICS).await?;
    let partitions = new.partitions(TOPICS).await?;
    ferry.wait_until_equal(&partitions).await?;
    let expected = old.read(TOPICS, Isolation::ReadCommitted).await?;
    check_equal(&expected, &new.read(TOPICS, Isolation::ReadCommitted).await?)?;
    let writer = new.writer(&[("enable.idempotence", "true")])?;
    for partition in &partitions {
        assert_eq!(new.committed("billing", partition).await?, Some(Offset(333)));
        assert_eq!(writer.write(partition, ["new"]).await?, [Offset(1_002)]);
    }
    Ok(())
}

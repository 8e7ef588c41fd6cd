//! The playbooks in `playbooks/` that start from Apache Kafka.

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Isolation, KAFKA_2_1, Kafka, Output, Scratch, eventually};
use ferry_wire::mirror_back::StopMirrorBackRequest;
use ferry_wire::{Offset, TopicPartition};

use super::{assert_proven, spawn};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../playbooks");
const TOPICS: [&str; 2] = ["logs", "orders"];

/// The source, and a destination of its own.
struct Pair<'a>(&'a Kafka, Ferry);

async fn run(Pair(kafka, ferry): &Pair<'_>, name: &str) -> Result<Output> {
    let (folder, playbook) = (Scratch::new()?, format!("{FOLDER}/{name}.yaml"));
    let (source, zookeeper, destination) =
        (kafka.bootstrap(), kafka.metadata_address(), ferry.bootstrap());
    let variables =
        [("SOURCE", &*source), ("ZOOKEEPER", &zookeeper), ("DESTINATION", &destination)];
    let arguments = ["run", &playbook, "--yes", "--state-dir", "state"];
    spawn(&folder, &arguments, &variables)?.wait().await?.success()
}

/// The records and the group are there, and so is a record written after the stop.
async fn assert_moved(Pair(_, ferry): &Pair<'_>) -> Result<()> {
    for topic in TOPICS {
        let (client, partition) = (ferry.client(), TopicPartition::new(topic, 0));
        assert_eq!(client.committed("billing", &partition).await?, Some(Offset(20)));
        assert_eq!(client.writer(&[])?.write(&partition, ["new"]).await?, [Offset(50)]);
    }
    Ok(())
}

#[tokio::test]
async fn each_shipped_migration_moves_kafka_2_1() -> Result<()> {
    let kafka = Kafka::start(KAFKA_2_1).await?;
    for topic in TOPICS {
        let (client, partition) = (kafka.client(), TopicPartition::new(topic, 0));
        client.create_topic(topic, 1, &[]).await?;
        client.writer(&[])?.write(&partition, (0..50).map(|n| n.to_string())).await?;
        client.commit("billing", &partition, Offset(20)).await?;
    }
    let pair = async || Ok::<_, anyhow::Error>(Pair(&kafka, Ferry::start().await?));
    let (minimal, live, whole, waves, standby) =
        tokio::try_join!(pair(), pair(), pair(), pair(), pair())?;

    let outputs = tokio::try_join!(
        run(&minimal, "minimal"),
        run(&live, "live-cutover"),
        run(&whole, "zookeeper-to-kraft"),
        run(&waves, "waves"),
        run(&standby, "standby"),
    )?;
    assert_proven(&outputs.0, "2 partitions copied up to the cut");
    assert_proven(&outputs.1, "100 records in 2 partitions equal up to the cut");
    assert_proven(&outputs.2, "configs of 2 topics equal");
    assert_proven(&outputs.3, "wave orders: 50 records in 1 partition equal up to the cut");
    assert_proven(&outputs.3, "wave rest: 50 records in 1 partition equal up to the cut");
    run(&standby, "failover").await?;
    // Only one of the destinations can keep this source up to date.
    let request = StopMirrorBackRequest { mirror: "live-cutover".into(), topics: None };
    live.1.client().cluster()?.stop_mirror_back(&request).await?;
    eventually("its end", async || {
        let mirrors = live.1.client().cluster()?.describe_mirrors(None).await?;
        ensure!(mirrors[0].mirrored_back.is_empty());
        Ok(())
    })
    .await?;
    for pair in [&minimal, &live, &whole, &waves, &standby] {
        assert_moved(pair).await?;
    }
    eventually("the new records to be mirrored back", async || {
        ensure!(kafka.client().read(&TOPICS, Isolation::ReadCommitted).await?.len() == 102);
        Ok(())
    })
    .await?;
    Ok(())
}

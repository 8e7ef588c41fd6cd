//! Three nodes switch one wave after another, and at each stage of a switch something dies.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_client::Cluster;
use ferry_compat_tests::{
    Client, FerryCluster, Isolation, KAFKA_2_1, KAFKA_3_9, Kafka, LongLink, PATIENCE, Playbook,
    Process, Version, eventually,
};
use ferry_wire::TopicPartition;
use ferry_wire::forwarding::{DescribeForwardingRequest, SwitchPhase};
use ferry_wire::mirror::ForwardingState;
use tokio::time::{sleep, timeout};

use crate::equality::check_equal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Draining,
    Holding,
    Decided,
}

#[derive(Debug, Clone, Copy)]
enum Victim {
    Migrate,
    Leader,
    Controller,
    Source,
    Link,
    /// The link stays cut until the switch has ended one way or the other.
    LinkForLong,
}

/// Makes each stage last long enough to be seen.
const LINK: LongLink = LongLink { round_trip: Duration::from_millis(20), window: 1 << 20 };

#[tokio::test(flavor = "multi_thread")]
async fn ferry_or_migrate_dies_at_each_stage() -> Result<()> {
    switch_waves(KAFKA_3_9, &[Victim::Migrate, Victim::Leader, Victim::Controller]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_2_1_dies_or_is_cut_off_at_each_stage() -> Result<()> {
    switch_waves(KAFKA_2_1, &[Victim::Source, Victim::Link, Victim::LinkForLong]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_3_9_dies_or_is_cut_off_at_each_stage() -> Result<()> {
    switch_waves(KAFKA_3_9, &[Victim::Source, Victim::Link]).await
}

async fn switch_waves(version: Version, victims: &[Victim]) -> Result<()> {
    let kafka = Kafka::builder(version).set("zookeeper.session.timeout.ms", "4000").start();
    let (kafka, mut ferry) = tokio::try_join!(kafka, FerryCluster::start())?;
    let stages = [Stage::Draining, Stage::Holding, Stage::Decided];
    let rounds = victims.iter().flat_map(|victim| stages.map(|stage| (*victim, stage)));
    let rounds = rounds.map(|(victim, stage)| (victim, stage, format!("{victim:?}-{stage:?}")));
    let rounds = Vec::from_iter(rounds);
    let mut steps = vec![
        "create_mirror: { config: { replication.factor: 3 } }".into(),
        "discover_topics".to_owned(),
    ];
    for (_, _, name) in &rounds {
        kafka.client().create_topic(name, 1, &[]).await?;
        steps.push(format!(
            "wave: {{ name: {name}, topics: [{name}], steps: [forward_clients, \
             run: 'test -e {name} || ! touch {name}', switch_over, verify_offsets, verify_data] }}"
        ));
    }
    kafka.valve().lengthen(LINK);
    let steps = Vec::from_iter(steps.iter().map(String::as_str));
    let playbook = Playbook::new(&kafka.valve().bootstrap(), &ferry.bootstrap(), &steps)?;
    for (victim, stage, name) in rounds {
        let (client, run) = (ferry.client(), ["run", "--wave", &name]);
        playbook.migrate(&run).await?.exited(1)?;
        let is_over = Cell::new(false);
        let switch = async {
            let partition = TopicPartition::new(&*name, 0);
            let leader = eventually("a leader", async || client.leader(&partition).await).await?;
            let controller =
                eventually("a controller", async || client.active_controller().await).await?;
            let mut migrate = playbook.spawn_migrate(&run)?;
            await_stage(&client, &name, stage, &mut migrate).await?;
            match victim {
                Victim::Migrate => migrate.kill().await?,
                Victim::Leader => bounce(&mut ferry, leader).await?,
                Victim::Controller => bounce(&mut ferry, controller).await?,
                Victim::Source => {
                    kafka.broker(0)?.kill().await?;
                    // It exits again until ZooKeeper has ended the session of its last process.
                    eventually("the source", async || {
                        kafka.broker(0)?.restart().await?;
                        kafka.wait_until_serving().await
                    })
                    .await?;
                }
                Victim::Link => kafka.valve().break_connections(),
                Victim::LinkForLong => {
                    kafka.valve().cut();
                    eventually("the switch to end", async || {
                        let stage = stage_of(&client.cluster()?, &name).await?;
                        ensure!(matches!(stage, None | Some(Stage::Decided)));
                        Ok(())
                    })
                    .await?;
                    kafka.valve().break_connections();
                }
            }
            let ended = migrate.wait().await?;
            if ended.code != 0 {
                ensure!(matches!(victim, Victim::Migrate), "{}", ended.text());
                playbook.migrate(&run).await?.success()?;
            }
            is_over.set(true);
            Ok(())
        };
        let done = tokio::try_join!(write_and_check(&client, &name, &is_over), switch);
        // A producer that still waits would hold the error back.
        done.with_context(|| name.clone()).inspect_err(|error| eprintln!("{error:#}"))?;
    }
    Ok(())
}

async fn bounce(ferry: &mut FerryCluster, node: usize) -> Result<()> {
    ferry.nodes[node].kill().await?;
    ferry.nodes[node].restart().await?;
    ferry.wait_until_whole().await
}

async fn stage_of(cluster: &Cluster, topic: &str) -> Result<Option<Stage>> {
    let (mirror, topics) = (Playbook::NAME.into(), Some(topic.into()));
    let request = DescribeForwardingRequest { mirror, topics, ..Default::default() };
    let topic = cluster.describe_forwarding(&request).await?.topics.remove(0);
    Ok(match topic.switch {
        _ if topic.state == ForwardingState::Switched => Some(Stage::Decided),
        SwitchPhase::Holding => Some(Stage::Holding),
        SwitchPhase::Draining => Some(Stage::Draining),
        _ => None,
    })
}

async fn await_stage(
    client: &Client,
    topic: &str,
    wanted: Stage,
    migrate: &mut Process,
) -> Result<()> {
    let cluster = client.cluster()?;
    let look = async {
        loop {
            ensure!(migrate.is_running()?, "{}", migrate.stderr());
            if stage_of(&cluster, topic).await? >= Some(wanted) {
                return Ok(());
            }
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(PATIENCE, look).await.context("the switch never came so far")?
}

/// An idempotent producer and a transactional one share the partition.
async fn write_and_check(client: &Client, topic: &str, is_over: &Cell<bool>) -> Result<()> {
    let partition = TopicPartition::new(topic, 0);
    let brisk = [("enable.idempotence", "true"), ("reconnect.backoff.max.ms", "500")];
    let (writer, till) = (client.writer(&brisk)?, client.transactor_with(topic, &brisk).await?);
    let mut written = Vec::new();
    while !is_over.get() {
        let values = ["in a transaction", "outside it"].map(|it| format!("{it} {}", written.len()));
        till.begin()?;
        let (inside, outside) = tokio::try_join!(
            till.write(&partition, &values[..1]),
            writer.write(&partition, &values[1..])
        )?;
        till.commit().await?;
        written.extend([inside[0], outside[0]].into_iter().zip(values));
        sleep(Duration::from_millis(10)).await;
    }
    written.sort();
    eventually("every write, once", async || {
        let stored = client.read(&[topic], Isolation::ReadCommitted).await?.into_iter();
        check_equal(
            &written,
            &Vec::from_iter(stored.map(|it| (it.offset, it.value.unwrap_or_default()))),
        )
    })
    .await
}

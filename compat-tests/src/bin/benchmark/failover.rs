//! How long `acks=all` writes pause when their leader ends.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, FerryCluster, KAFKA_4_4, Kafka, eventually};
use ferry_wire::TopicPartition;
use tokio::time::sleep;

use crate::backlog::BROKER_JVM;

/// Apache Kafka's defaults, for both.
const SETTINGS: [(&str, &str); 4] = [
    ("broker.heartbeat.interval.ms", "2000"),
    ("broker.session.timeout.ms", "9000"),
    ("replica.lag.time.max.ms", "30000"),
    ("min.insync.replicas", "2"),
];
/// So that the pause is the cluster's, and not the client's.
const EAGER_CLIENT: [(&str, &str); 6] = [
    ("enable.idempotence", "true"),
    ("linger.ms", "0"),
    ("retry.backoff.ms", "10"),
    ("retry.backoff.max.ms", "20"),
    ("topic.metadata.refresh.interval.ms", "50"),
    ("log_level", "0"),
];
const WRITE_INTERVAL: Duration = Duration::from_millis(2);
/// The writer warms up for this long before the signal, and goes on as long after the exit.
const MARGIN: Duration = Duration::from_secs(1);

enum Contestant {
    Ferry(FerryCluster),
    Kafka(Box<Kafka>),
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    kill: bool,
    /// The leader is the active controller too.
    controller: bool,
}

const CASES: [Case; 4] = [
    Case { name: "`kill -9` of a leader", kill: true, controller: false },
    Case { name: "`kill -9` of a leader and controller", kill: true, controller: true },
    Case { name: "SIGTERM to a leader", kill: false, controller: false },
    Case { name: "SIGTERM to a leader and controller", kill: false, controller: true },
];

pub async fn run(rounds: u32) -> Result<()> {
    let ferry =
        SETTINGS.iter().fold(FerryCluster::builder(), |it, (key, value)| it.set(key, value));
    let ours = measure(Contestant::Ferry(ferry.start().await?), rounds).await?;
    let kafka = Kafka::builder(KAFKA_4_4).brokers(3).controllers(3).jvm_options(BROKER_JVM);
    let kafka = SETTINGS.iter().fold(kafka, |it, (key, value)| it.set(key, value));
    let theirs = measure(Contestant::Kafka(Box::new(kafka.start().await?)), rounds).await?;

    println!("| Longest pause, in ms | Ferry | Kafka 4.4 | Ratio of medians |\n|---|--:|--:|--:|");
    let median = |pauses: &[Duration]| pauses[pauses.len() / 2];
    let show = |pauses: &[Duration]| {
        let [least, most] = [pauses[0], pauses[pauses.len() - 1]].map(|pause| pause.as_millis());
        format!("{} ({least}–{most})", median(pauses).as_millis())
    };
    for (case, (ours, theirs)) in CASES.iter().zip(ours.iter().zip(&theirs)) {
        let ratio = median(ours).div_duration_f64(median(theirs));
        println!("| {} | {} | {} | {ratio:.2} |", case.name, show(ours), show(theirs));
    }
    Ok(())
}

/// Each case's pauses, the shortest first.
async fn measure(mut cluster: Contestant, rounds: u32) -> Result<Vec<Vec<Duration>>> {
    let mut all = Vec::new();
    for (number, case) in CASES.into_iter().enumerate() {
        let mut pauses = Vec::new();
        for round in 0..rounds {
            let topic = format!("case-{number}-{round}");
            pauses.push(pause(&mut cluster, case, &topic).await.context(case.name)?);
        }
        pauses.sort();
        eprintln!("{}: {pauses:.0?}", case.name);
        all.push(pauses);
    }
    Ok(all)
}

async fn pause(cluster: &mut Contestant, case: Case, topic: &str) -> Result<Duration> {
    let (client, partition) = (cluster.client(), TopicPartition::new(topic, 0));
    let controller = eventually("a controller", async || client.active_controller().await).await?;
    let victim = (controller + usize::from(!case.controller)) % 3;
    let replicas = [0, 1, 2].map(|step| (victim as i32 + step) % 3);
    client.create_topic_on(topic, &[&replicas], &[]).await?;
    let writer = client.writer(&EAGER_CLIENT)?;
    writer.write(&partition, ["first"]).await?;
    ensure!(client.leader(&partition).await? == victim, "another broker leads");

    let (signalled, ended) = (Cell::new(false), Cell::new(false));
    let fault = async {
        sleep(MARGIN).await;
        signalled.set(true);
        cluster.end(victim, case.kill).await?;
        sleep(MARGIN).await;
        ended.set(true);
        anyhow::Ok(())
    };
    let writes = async {
        let (mut longest, mut count) = (Duration::ZERO, 1);
        while !ended.get() {
            let sent = Instant::now();
            let offsets = writer.write(&partition, ["next"]).await?;
            ensure!(offsets[0].0 == count, "a write was lost or repeated");
            (longest, count) = (longest.max(sent.elapsed()) * signalled.get().into(), count + 1);
            sleep(WRITE_INTERVAL).await;
        }
        Ok(longest)
    };
    let ((), longest) = tokio::try_join!(fault, writes)?;
    cluster.restart(victim).await?;
    eventually("a whole ISR", async || {
        let metadata = client.cluster()?.metadata_for(&[topic.into()]).await?;
        ensure!(metadata.partition(&partition).is_some_and(|it| it.isr.len() == 3));
        Ok(())
    })
    .await?;
    Ok(longest)
}

impl Contestant {
    fn client(&self) -> Client {
        match self {
            Self::Ferry(ferry) => ferry.client(),
            Self::Kafka(kafka) => kafka.client(),
        }
    }

    async fn end(&mut self, node: usize, kill: bool) -> Result<()> {
        match self {
            Self::Ferry(ferry) if kill => ferry.nodes[node].kill().await,
            Self::Ferry(ferry) => ferry.nodes[node].stop().await,
            Self::Kafka(kafka) if kill => kafka.broker(node)?.kill().await,
            Self::Kafka(kafka) => kafka.broker(node)?.stop().await,
        }
    }

    async fn restart(&mut self, node: usize) -> Result<()> {
        match self {
            Self::Ferry(ferry) => ferry.nodes[node].restart().await,
            Self::Kafka(kafka) => {
                kafka.broker(node)?.restart().await?;
                kafka.wait_until_serving().await
            }
        }
    }
}

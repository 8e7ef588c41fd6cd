//! How long `acks=all` writes pause when their leader ends.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, eventually};
use ferry_wire::TopicPartition;
use tokio::time::sleep;

use crate::Options;
use crate::brokers::{Brokers, KAFKA, Nodes};
use crate::score::{Figure, Score, Target, percentile};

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

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let measure = async |cluster| measure(cluster, options.rounds).await;
    let (ours, theirs) =
        Brokers::compare(Nodes::Three, options, measure).await?.unwrap_or_default();
    let score = |(case, (ours, theirs)): (&Case, _)| {
        Score::new(format!("Pause after {}", case.name), ours, (KAFKA, theirs), Target::None)
    };
    Ok(CASES.iter().zip(ours.into_iter().zip(theirs)).map(score).collect())
}

/// Each case's median pause.
async fn measure(mut cluster: Brokers, rounds: u32) -> Result<Vec<Figure>> {
    let mut all = Vec::new();
    for (number, case) in CASES.into_iter().enumerate() {
        let mut pauses = Vec::new();
        for round in 0..rounds {
            let topic = format!("case-{number}-{round}");
            pauses.push(pause(&mut cluster, case, &topic).await.context(case.name)?);
        }
        eprintln!("{}: {pauses:.0?}", case.name);
        all.push(Figure::millis(percentile(&mut pauses, 0.5)));
    }
    Ok(all)
}

async fn pause(cluster: &mut Brokers, case: Case, topic: &str) -> Result<Duration> {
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
        for node in client.bootstrap().split(',') {
            let metadata = Client::new(node.into()).metadata().await?;
            let mut partitions = metadata.topics.iter().flat_map(|topic| &topic.partitions);
            ensure!(metadata.brokers.len() == 3 && partitions.all(|it| it.isr_nodes.len() == 3));
        }
        Ok(())
    })
    .await?;
    Ok(longest)
}

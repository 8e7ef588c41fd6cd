//! How closely one running copy keeps to each limit that it is given in turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_client::{Cluster, ConfigResource};
use ferry_compat_tests::{Ferry, Java, KAFKA_2_1};
use tokio::time::sleep;

use crate::backlog::{Backlog, TOPIC};

pub async fn run(backlog: &Backlog, window: Duration) -> Result<()> {
    let ferry = Ferry::start().await?;
    let cluster = ferry.client().cluster()?;
    // All the stretches together then take about two thirds of the backlog.
    let slow = backlog.bytes() as u64 / (10 * window.as_secs().max(10));
    let (fast, quota) = (slow * 5 / 2, slow / 2);
    println!("| Limit | Set, MB/s | Measured | Off by | Slowest and fastest partition |");
    println!("|---|--:|--:|--:|--:|");

    throttle(&cluster, Some(slow)).await?;
    ferry.create_mirror("benchmark", &backlog.kafka.bootstrap(), &[("client.id", "copy")]).await?;
    ferry.mirrors(&["--start", "--mirror", "benchmark", "--topics", TOPIC]).await?.success()?;
    measure(&cluster, "The throttle", slow, window / 10, window).await?;
    throttle(&cluster, Some(fast)).await?;
    measure(&cluster, "The throttle, changed while running", fast, window / 10, window).await?;

    throttle(&cluster, Some(quota)).await?;
    let arguments = format!(
        "--zookeeper {} --alter --entity-type clients --entity-name copy --add-config \
         consumer_byte_rate={quota}",
        backlog.kafka.zookeeper_address()
    );
    Java::new(KAFKA_2_1, "kafka.admin.ConfigCommand")
        .args(arguments.split(' '))
        .run()
        .await?
        .success()?;
    throttle(&cluster, None).await?;
    // Kafka averages over ten seconds, and lets a client begin with that much at once.
    measure(&cluster, "A quota of the source", quota, window * 3 / 2, window * 3).await
}

async fn throttle(cluster: &Cluster, rate: Option<u64>) -> Result<()> {
    let change = [("mirror.replication.throttled.rate".into(), rate.map(|it| it.to_string()))];
    cluster.alter_configs(&[(ConfigResource::BrokerDefaults, change.into())].into()).await.all()?;
    Ok(())
}

/// Each partition's bytes so far.
async fn copied(cluster: &Cluster) -> Result<Vec<i64>> {
    let topics = cluster.describe_mirrors(None).await?.into_iter().flat_map(|it| it.topics);
    let partitions = Vec::from_iter(topics.flat_map(|topic| topic.partitions));
    ensure!(partitions.iter().all(|it| it.error_message.is_none()), "{partitions:?}");
    Ok(partitions.iter().map(|partition| partition.bytes_copied).collect())
}

async fn measure(
    cluster: &Cluster,
    name: &str,
    limit: u64,
    settling: Duration,
    window: Duration,
) -> Result<()> {
    sleep(settling).await;
    let (before, start) = (copied(cluster).await?, Instant::now());
    sleep(window).await;
    let (after, seconds) = (copied(cluster).await?, start.elapsed().as_secs_f64());
    let rates = after.iter().zip(before).map(|(now, then)| (now - then) as f64 / seconds / 1e6);
    let (total, limit) = (rates.clone().sum::<f64>(), limit as f64 / 1e6);
    let (slowest, fastest) = (rates.clone().fold(total, f64::min), rates.fold(0.0, f64::max));
    let off = (total / limit - 1.0) * 100.0;
    println!("| {name} | {limit:.1} | {total:.1} | {off:+.1} % | {slowest:.2}, {fastest:.2} |");
    Ok(())
}

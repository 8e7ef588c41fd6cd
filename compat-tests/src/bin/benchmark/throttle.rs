//! How closely one running copy keeps to each limit that it is given in turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_client::{Cluster, ConfigResource};
use ferry_compat_tests::{Ferry, Java, KAFKA_2_1};
use tokio::time::sleep;

use crate::Options;
use crate::backlog::{Backlog, Batching, TOPIC, old_kafka};
use crate::score::{Figure, Score, Target};

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::ZSTD, options.bytes() * 2 / 5).await?;
    let window = options.window();
    let ferry = Ferry::start().await?;
    let cluster = ferry.client().cluster()?;
    // All the stretches together then take about two thirds of the backlog.
    let slow = backlog.bytes() as u64 / (10 * window.as_secs().max(10));
    let (fast, quota) = (slow * 5 / 2, slow / 2);

    throttle(&cluster, Some(slow)).await?;
    ferry.create_mirror("benchmark", &backlog.kafka.bootstrap(), &[("client.id", "copy")]).await?;
    ferry.mirrors(&["--start", "--mirror", "benchmark", "--topics", TOPIC]).await?.success()?;
    let first = measure(&cluster, "Throttle", slow, window / 10, window).await?;
    throttle(&cluster, Some(fast)).await?;
    let changed =
        measure(&cluster, "Throttle, changed while running", fast, window / 10, window).await?;

    throttle(&cluster, Some(quota)).await?;
    let arguments = format!(
        "--zookeeper {} --alter --entity-type clients --entity-name copy --add-config \
         consumer_byte_rate={quota}",
        backlog.kafka.metadata_address()
    );
    Java::new(KAFKA_2_1, "kafka.admin.ConfigCommand")
        .args(arguments.split(' '))
        .run()
        .await?
        .success()?;
    throttle(&cluster, None).await?;
    // Kafka averages over ten seconds, and lets a client begin with that much at once.
    let limited =
        measure(&cluster, "Quota of the source", quota, window * 3 / 2, window * 3).await?;
    Ok(vec![first, changed, limited])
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
) -> Result<Score> {
    sleep(settling).await;
    let (before, start) = (copied(cluster).await?, Instant::now());
    sleep(window).await;
    let (after, seconds) = (copied(cluster).await?, start.elapsed().as_secs_f64());
    let rates = after.iter().zip(before).map(|(now, then)| (now - then) as f64 / seconds / 1e6);
    let (total, limit) = (rates.clone().sum::<f64>(), limit as f64 / 1e6);
    let (slowest, fastest) = (rates.clone().fold(total, f64::min), rates.fold(0.0, f64::max));
    eprintln!("{name}: the partitions got {slowest:.2} to {fastest:.2} MB/s");
    let [total, limit] = [total, limit].map(|rate| Figure::new(rate, "MB/s"));
    Ok(Score::new(name, total, ("the limit", limit), Target::None))
}

//! How long a broker takes from its start to serving, after a clean stop.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::Options;
use crate::brokers::{Brokers, KAFKA, Nodes};
use crate::contestants::{eager_client, wait_for_records};
use crate::estate::Estate;
use crate::score::{Figure, Score, Target};

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let many = options.partitions * 10;
    let measure = async |mut broker: Brokers| {
        let mut estate = Estate::new(broker.client());
        let empty = quickest_start(&mut broker, &estate, options).await?;
        estate.grow_to(many).await?;
        Ok([empty, quickest_start(&mut broker, &estate, options).await?].map(Figure::seconds))
    };
    let works = ["Start, empty".to_owned(), format!("Start, {many} partitions")];
    let Some((ours, theirs)) = Brokers::compare(Nodes::One, options, measure).await? else {
        return Ok(Vec::new());
    };
    let score = |(at, work)| Score::new(work, ours[at], (KAFKA, theirs[at]), Target::AtMost(0.1));
    Ok(works.into_iter().enumerate().map(score).collect())
}

/// Until the broker lists itself, and gives the end of every partition.
async fn quickest_start(
    broker: &mut Brokers,
    estate: &Estate,
    options: &Options,
) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..options.rounds {
        broker.end(0, false).await?;
        let cluster = eager_client(estate.client.bootstrap())?;
        // A container's own start is no part of Kafka's.
        broker.restart(0).await?;
        let start = Instant::now();
        while cluster.metadata_for(&[]).await?.brokers.is_empty() {
            tokio::time::sleep(start.elapsed() / 100).await;
        }
        wait_for_records(estate.client.bootstrap(), &estate.partitions, estate.records).await?;
        times.push(start.elapsed());
    }
    eprintln!("{} with {} partitions: {times:.2?}", broker.name(), estate.partitions.len());
    Ok(times.into_iter().min().unwrap_or_default())
}

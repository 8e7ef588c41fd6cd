//! What it costs a producer to write through Ferry, and not to the source itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, Playbook};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::producer::{DeliveryResult, ProducerContext};
use tokio::task::block_in_place;

use crate::Options;
use crate::backlog::{PARTITIONS, TOPIC, old_kafka};
use crate::contestants::{mirror, way_to};
use crate::delay::{delay_of, records_in, write};
use crate::load::{speed, write_at_full_speed};
use crate::score::{Figure, Score, Target, percentile};

const DIRECT: &str = "a direct write";

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let (kafka, ferry) = tokio::try_join!(old_kafka().start(), Ferry::start())?;
    let ways = [kafka.client(), ferry.client()];
    ways[0].create_topic(TOPIC, PARTITIONS, &[]).await?;
    mirror(&ferry, &way_to(&kafka.bootstrap()), &ways[0].partitions(&[TOPIC]).await?, 0).await?;
    ferry.mirrors(&["--forward", "--mirror", Playbook::NAME]).await?.success()?;

    // A JVM needs this long to compile what it runs.
    block_in_place(|| p99(&ways[1], options.window() * 2))?;
    let mut p99s = [Vec::new(), Vec::new()];
    for _ in 0..options.rounds {
        for (way, p99s) in ways.iter().zip(&mut p99s) {
            p99s.push(block_in_place(|| p99(way, options.window()))?);
        }
    }
    eprintln!("p99 of direct and of forwarded writes: {p99s:.2?}");
    let [direct, forwarded] = p99s.map(|mut it| Figure::millis(percentile(&mut it, 0.5)));
    let work = "Forwarded write at 10,000 records/s, p99";
    let latency = Score::new(work, forwarded, (DIRECT, direct), Target::AtMost(3.0));

    let mut best = [0.0_f64; 2];
    for _ in 0..options.rounds {
        for (way, best) in ways.iter().zip(&mut best) {
            let rate = write_at_full_speed(way, TOPIC, options).await?;
            eprintln!("Writing to {}: {}", way.bootstrap(), speed(rate));
            *best = best.max(rate);
        }
    }
    let [direct, forwarded] = best.map(speed);
    Ok(vec![
        Score::new("Forwarded writing", forwarded, (DIRECT, direct), Target::AtLeast(0.8)),
        latency,
    ])
}

struct Acknowledgements {
    start: Instant,
    delays: Arc<Mutex<Vec<Duration>>>,
}

impl ClientContext for Acknowledgements {}

impl ProducerContext for Acknowledgements {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.delays.lock().extend(result.as_ref().ok().and_then(|it| delay_of(it, self.start)));
    }
}

fn p99(client: &Client, time: Duration) -> Result<Duration> {
    Ok(percentile(&mut steady_writes(client, time)?, 0.99))
}

/// How long each write took. The first second, in which the producer connects, does not count.
/// Blocks.
pub fn steady_writes(client: &Client, time: Duration) -> Result<Vec<Duration>> {
    let (start, delays, skipped) =
        (Instant::now(), Arc::default(), records_in(Duration::from_secs(1)));
    let count = skipped + records_in(time);
    write(client, start, count, Acknowledgements { start, delays: Arc::clone(&delays) })?;
    let mut delays = delays.lock();
    ensure!(delays.len() == count, "only {} of {count} writes succeeded", delays.len());
    Ok(delays.split_off(skipped))
}

//! What the scrubber costs producers, at its default rate.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use ferry_compat_tests::{Ferry, Port, eventually};
use ferry_wire::Now;
use ferry_wire::batch::BatchBuilder;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::Options;
use crate::backlog::PARTITIONS;
use crate::produce::{event, produce};
use crate::score::{Figure, Score, Target, percentile};

const SCRUBBED: &str = "ferry_scrubbed_bytes_total";
const OLD: &str = "old";
const NEW: &str = "new";
const EVENTS_IN_A_BATCH: usize = 128;
/// Enough to keep the broker busy.
const CONNECTIONS: u64 = 4;
/// One write is short and noisy beside a difference of 5 %, so each round has several.
const WRITES_IN_A_ROUND: u32 = 5;

/// A broker that holds old segments. It runs only while it is measured.
struct Contestant {
    ferry: Ferry,
    scrubs: bool,
    times: Vec<Duration>,
    scrubbed_bytes: f64,
    _metrics: Port,
}

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let mut random = SmallRng::seed_from_u64(0);
    let mut batch = BatchBuilder::new(Now::read().wall);
    for _ in 0..EVENTS_IN_A_BATCH {
        batch.push(None, Some(event(&mut random).as_bytes()));
    }
    let load = Load::new(batch.finish().into(), options.bytes());

    let mut with = Contestant::prepare(true, &load).await?;
    let mut without = Contestant::prepare(false, &load).await?;
    for turn in 0..options.rounds * WRITES_IN_A_ROUND {
        let mut order = [&mut with, &mut without];
        order.rotate_left(turn as usize % 2);
        for contestant in order {
            contestant.measure(&load).await?;
        }
    }
    ensure!(with.scrubbed_bytes > 0.0, "the scrubber read nothing meanwhile; raise --megabytes");
    let rate = Figure::speed(with.scrubbed_bytes as usize, with.times.iter().sum());
    let speed = |it: &mut Contestant| Figure::speed(load.bytes(), percentile(&mut it.times, 0.5));
    Ok(vec![Score::new(
        format!("Writing, while the scrubber reads {rate}"),
        speed(&mut with),
        ("no scrubber", speed(&mut without)),
        Target::AtLeast(0.95),
    )])
}

impl Contestant {
    async fn prepare(scrubs: bool, load: &Load) -> Result<Self> {
        let metrics = Port::claim()?;
        let mut ferry = Ferry::start_with(&[
            ("metrics.listener", &metrics.address()),
            ("log.scrubber.enable", &scrubs.to_string()),
            ("log.initial.task.delay.ms", "0"),
            // One pass follows another, so that it never rests.
            ("log.scrubber.interval.ms", "1"),
        ])
        .await?;
        let segment_bytes = (load.bytes() / PARTITIONS as usize / 4).clamp(1 << 20, 1 << 30);
        let configs = [("segment.bytes", &*segment_bytes.to_string())];
        ferry.client().create_topic(OLD, PARTITIONS, &configs).await?;
        load.write(&ferry, OLD).await?;
        ferry.stop().await?;
        Ok(Self { ferry, scrubs, times: Vec::new(), scrubbed_bytes: 0.0, _metrics: metrics })
    }

    async fn measure(&mut self, load: &Load) -> Result<()> {
        self.ferry.restart().await?;
        let client = self.ferry.client();
        client.create_topic(NEW, PARTITIONS, &[]).await?;
        let before = eventually("the scrubber to begin", async || {
            let scrubbed = self.ferry.metric(SCRUBBED).await?;
            ensure!(scrubbed > 0.0 || !self.scrubs, "it has read nothing");
            Ok(scrubbed)
        })
        .await?;
        let took = load.write(&self.ferry, NEW).await?;
        let scrubbed = self.ferry.metric(SCRUBBED).await? - before;
        ensure!(self.scrubs || scrubbed == 0.0, "the scrubber ran although it is turned off");
        eprintln!("{}, with {scrubbed} bytes scrubbed", Figure::speed(load.bytes(), took));
        self.times.push(took);
        self.scrubbed_bytes += scrubbed;

        client.cluster()?.delete_topics(&[NEW.to_owned()]).await?;
        self.ferry.stop().await
    }
}

/// Each connection writes the same batch to every partition, again and again.
struct Load {
    batch: Bytes,
    requests_each: u64,
}

impl Load {
    fn new(batch: Bytes, bytes: u64) -> Self {
        let requests_each = bytes.div_ceil(batch.len() as u64 * PARTITIONS as u64 * CONNECTIONS);
        Self { batch, requests_each }
    }

    fn bytes(&self) -> usize {
        self.batch.len() * PARTITIONS as usize * (CONNECTIONS * self.requests_each) as usize
    }

    async fn write(&self, ferry: &Ferry, topic: &str) -> Result<Duration> {
        let client = ferry.client();
        let partitions = client.partitions(&[topic]).await?;
        let batches = Vec::from_iter(partitions.iter().map(|name| (name, self.batch.clone())));
        let began = Instant::now();
        let writers = (0..CONNECTIONS).map(async |_| {
            let leader = client.connect().await?;
            for _ in 0..self.requests_each {
                produce(&leader, &batches).await?;
            }
            anyhow::Ok(())
        });
        futures::future::try_join_all(writers).await.context("a writer failed")?;
        Ok(began.elapsed())
    }
}

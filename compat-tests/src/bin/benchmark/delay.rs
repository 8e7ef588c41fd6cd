//! How long a record takes from its write on the source to its read on the destination.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ferry_compat_tests::{Client, Ferry, PATIENCE};
use rdkafka::consumer::Consumer;
use rdkafka::producer::{
    BaseRecord, DefaultProducerContext, Producer, ProducerContext, ThreadedProducer,
};
use rdkafka::{Message, TopicPartitionList};
use tokio::task::block_in_place;

use crate::Options;
use crate::backlog::{PARTITIONS, TOPIC, old_kafka};
use crate::contestants::{mirror, wait_for_records, way_to};
use crate::mirror_maker::{self, MirrorMaker};
use crate::score::{Figure, Score, Target, percentile};

const TICK: Duration = Duration::from_millis(1);
const RECORDS_PER_TICK: u32 = 10;
const RECORD_BYTES: usize = 500;

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let kafka = old_kafka().start().await?;
    let (source, way) = (kafka.client(), way_to(&kafka.bootstrap()));
    source.create_topic(TOPIC, PARTITIONS, &[]).await?;
    let names = source.partitions(&[TOPIC]).await?;
    let mut written = 0;
    let mut p99 = async |name: &str, destination: Client| {
        wait_for_records(destination.bootstrap(), &names, written).await?;
        // A JVM needs this long to compile what it runs.
        let (warm_up, window) = (options.window() * 3, options.window());
        let mut delays =
            block_in_place(|| measure(&source, &destination, warm_up + window * options.rounds))?;
        written += delays.len() as i64;
        let rounds = delays.chunks_mut(records_in(window)).skip(3);
        let mut p99s = Vec::from_iter(rounds.map(|round| percentile(round, 0.99)));
        eprintln!("Delay with {name}: p99 of {p99s:.2?}");
        anyhow::Ok(Figure::millis(percentile(&mut p99s, 0.5)))
    };

    let floor = p99("no copy", kafka.client()).await?;
    let ferry = Ferry::start().await?;
    mirror(&ferry, &way, &names, 0).await?;
    let (work, ours) = ("Delay at 10,000 records/s, p99", p99("Ferry", ferry.client()).await?);
    drop(ferry);
    let mut scores =
        vec![Score::new(work, ours, ("reading the source", floor), Target::AtMost(2.0))];
    if !options.alone {
        let copier = MirrorMaker::start(&way, &mirror_maker::FOR_LATENCY, 1).await?;
        let theirs = p99(mirror_maker::NAME, copier.destination.client()).await?;
        scores.push(Score::new(work, ours, (mirror_maker::NAME, theirs), Target::AtMost(0.5)));
    }
    Ok(scores)
}

pub fn records_in(time: Duration) -> usize {
    time.div_duration_f64(TICK).round() as usize * RECORDS_PER_TICK as usize
}

/// Each record's delay, from the moment at which it was due to be written. Blocks.
fn measure(source: &Client, destination: &Client, time: Duration) -> Result<Vec<Duration>> {
    let settings = [("fetch.wait.max.ms", "500"), ("enable.partition.eof", "false")];
    let consumer = destination.consumer("unused", &settings)?;
    let mut ends = TopicPartitionList::new();
    for partition in 0..PARTITIONS {
        let (_, end) = consumer.fetch_watermarks(TOPIC, partition, PATIENCE)?;
        ends.add_partition_offset(TOPIC, partition, rdkafka::Offset::Offset(end))?;
    }
    consumer.assign(&ends)?;
    let (start, count) = (Instant::now(), records_in(time));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| write(source, start, count, DefaultProducerContext));
        let mut delays = Vec::with_capacity(count);
        while delays.len() < count {
            let Some(record) = consumer.poll(PATIENCE) else { bail!("no more records came") };
            delays.push(delay_of(&record?, start).context("a foreign record")?);
        }
        ensure!(matches!(writing.join(), Ok(Ok(()))), "the writer failed");
        Ok(delays)
    })
}

/// The time since the record was due to be written.
pub fn delay_of(record: &impl Message, start: Instant) -> Option<Duration> {
    let tick = u32::from_be_bytes(*record.payload()?.first_chunk()?);
    Some(start.elapsed().saturating_sub(TICK * tick))
}

/// Each tick's records go to one partition, as a sticky partitioner has it.
pub fn write(
    source: &Client,
    start: Instant,
    count: usize,
    context: impl ProducerContext<DeliveryOpaque = ()> + 'static,
) -> Result<()> {
    let settings = [("linger.ms", "0"), ("socket.nagle.disable", "true")];
    let producer: ThreadedProducer<_> =
        source.librdkafka(&settings).create_with_context(context)?;
    let mut value = [b'x'; RECORD_BYTES];
    for tick in 0..u32::try_from(count)? / RECORDS_PER_TICK {
        std::thread::sleep((TICK * tick).saturating_sub(start.elapsed()));
        value[..4].copy_from_slice(&tick.to_be_bytes());
        for _ in 0..RECORDS_PER_TICK {
            let record = BaseRecord::<(), _>::to(TOPIC).partition(tick as i32 % PARTITIONS);
            producer.send(record.payload(&value[..])).map_err(|(error, _)| error)?;
        }
    }
    Ok(producer.flush(PATIENCE)?)
}

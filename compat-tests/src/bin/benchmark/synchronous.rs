//! What `mode=sync` costs a producer, when the mirror is 10 ms away.

use std::time::{Duration, Instant};

use anyhow::Result;
use ferry_compat_tests::{Client, Ferry, LongLink, PATIENCE};
use ferry_wire::TopicPartition;
use kafka_protocol::messages::ApiVersionsRequest;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use tokio::task::block_in_place;

use crate::Options;
use crate::backlog::{PARTITIONS, TOPIC};
use crate::contestants::{mirror, wait_for_records, way_to};
use crate::copy::TUNED_WINDOW;
use crate::forwarded::steady_writes;
use crate::produce::{batch_of_one, produce};
use crate::score::{Figure, Score, Target, percentile};

const ROUND_TRIP: Duration = Duration::from_millis(10);
const RECORD_BYTES: usize = 500;
const ROUND_TRIP_PROBES: usize = 50;

/// What one pair of fresh nodes has shown. The times of writes are medians.
#[derive(Debug, Clone, Copy)]
struct Round {
    /// The link's timers make it a little longer than it is asked to be.
    round_trip: Duration,
    lone_write: Duration,
    steady_write: Duration,
    /// From the first record of a backlog until the mirror has the last.
    backlog: Duration,
}

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..options.rounds {
        for (mode, rounds) in ["sync", "async"].into_iter().zip(&mut rounds) {
            let round = round(mode, options).await?;
            eprintln!("mode={mode}: {round:.2?}");
            rounds.push(round);
        }
    }
    let medians = |figure: fn(&Round) -> Duration| {
        rounds
            .each_ref()
            .map(|rounds| percentile(&mut Vec::from_iter(rounds.iter().map(figure)), 0.5))
    };
    let link = ("the link's round trip", Figure::millis(medians(|it| it.round_trip)[0]));
    let extra = |work: &str, [with, without]: [Duration; 2]| {
        Score::new(work, Figure::millis(with.saturating_sub(without)), link, Target::AtMost(1.5))
    };
    let [with, without] =
        medians(|it| it.backlog).map(|time| Figure::speed(options.bytes() as usize, time));
    Ok(vec![
        extra("Added to a write by mode=sync, one at a time, p50", medians(|it| it.lone_write)),
        extra(
            "Added to a write by mode=sync, 10,000 records/s, p50",
            medians(|it| it.steady_write),
        ),
        Score::new(
            "Writing with mode=sync over 10 ms",
            with,
            ("mode=async", without),
            Target::AtLeast(0.8),
        ),
    ])
}

async fn round(mode: &str, options: &Options) -> Result<Round> {
    let ((source, valve), standby) = tokio::try_join!(Ferry::start_with_valve(), Ferry::start())?;
    valve.lengthen(LongLink { round_trip: ROUND_TRIP, window: TUNED_WINDOW });
    let client = source.client();
    client.create_topic(TOPIC, PARTITIONS, &[]).await?;
    let (names, mut way) = (client.partitions(&[TOPIC]).await?, way_to(&valve.bootstrap()));
    way.insert("mode".into(), mode.into());
    mirror(&standby, &way, &names, 0).await?;
    if mode == "sync" {
        standby.synchronous().await?;
    }
    let round_trip = measure_link(&Client::new(valve.bootstrap())).await?;

    let (records, start) = (options.bytes() as usize / RECORD_BYTES, Instant::now());
    block_in_place(|| write_backlog(&client, records))?;
    wait_for_records(&standby.bootstrap(), &names, records as i64).await?;
    let backlog = start.elapsed();

    let lone_write = lone_writes(&client, &names[0], options.window()).await?;
    let steady_write =
        percentile(&mut block_in_place(|| steady_writes(&client, options.window()))?, 0.5);
    Ok(Round { round_trip, lone_write, steady_write, backlog })
}

async fn measure_link(far: &Client) -> Result<Duration> {
    let (connection, mut times) = (far.connect().await?, Vec::new());
    for _ in 0..ROUND_TRIP_PROBES {
        let asked = Instant::now();
        connection.send_at(&ApiVersionsRequest::default(), 0).await?;
        times.push(asked.elapsed());
    }
    Ok(percentile(&mut times, 0.5))
}

async fn lone_writes(source: &Client, name: &TopicPartition, time: Duration) -> Result<Duration> {
    let (connection, start, mut times) = (source.connect().await?, Instant::now(), Vec::new());
    while start.elapsed() < time {
        let (batch, asked) = (batch_of_one(&"x".repeat(RECORD_BYTES)), Instant::now());
        produce(&connection, &[(name, batch)]).await?;
        times.push(asked.elapsed());
    }
    Ok(percentile(&mut times, 0.5))
}

/// Writes as fast as librdkafka can with its default batching, and `acks=all`. Blocks.
fn write_backlog(source: &Client, records: usize) -> Result<()> {
    let producer: ThreadedProducer<DefaultProducerContext> =
        source.librdkafka(&[("acks", "all")]).create()?;
    let value = [b'x'; RECORD_BYTES];
    for _ in 0..records {
        while let Err((error, _)) =
            producer.send(BaseRecord::<(), _>::to(TOPIC).payload(&value[..]))
        {
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(producer.flush(PATIENCE)?)
}

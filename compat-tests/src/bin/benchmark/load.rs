//! Kafka's own load tools, on Ferry and on Kafka 4.4.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Java};

use crate::Options;
use crate::backlog::PARTITIONS;
use crate::brokers::{Brokers, KAFKA, Nodes};
use crate::score::{Figure, Score, Target};

const RECORD_BYTES: u64 = 500;
/// Records a second that both carry with ease. At full speed, latency only measures a queue.
const STEADY_RATE: u64 = 20_000;
const TOOL_JVM: &str = "-Xms512m -Xmx512m -XX:+UseParallelGC";

#[derive(Debug, Clone, Copy)]
struct Round {
    written_per_second: f64,
    read_per_second: f64,
    /// The brokers', for writing and reading.
    cpu: Duration,
    p99_millis: f64,
    peak_memory: u64,
}

impl Round {
    fn best_of(self, other: Self) -> Self {
        Self {
            written_per_second: self.written_per_second.max(other.written_per_second),
            read_per_second: self.read_per_second.max(other.read_per_second),
            cpu: self.cpu.min(other.cpu),
            p99_millis: self.p99_millis.min(other.p99_millis),
            peak_memory: self.peak_memory.max(other.peak_memory),
        }
    }
}

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    for nodes in [Nodes::One, Nodes::Three] {
        let measure = async |brokers: Brokers| {
            let mut rounds = Vec::new();
            for number in 1..=options.rounds {
                let round = round(&brokers, nodes, &format!("load-{number}"), options).await?;
                eprintln!("{}, {}: {round:?}", brokers.name(), nodes.name());
                rounds.push(round);
            }
            rounds.into_iter().reduce(Round::best_of).context("nothing was measured")
        };
        let Some((ours, theirs)) = Brokers::compare(nodes, options, measure).await? else {
            continue;
        };
        let score = |what: &str, figure: fn(Round) -> Figure, target| {
            let work = format!("Load tools, {}: {what}", nodes.name());
            Score::new(work, figure(ours), (KAFKA, figure(theirs)), target)
        };
        scores.extend([
            score("writing", |it| speed(it.written_per_second), Target::AtLeast(1.0)),
            score("reading", |it| speed(it.read_per_second), Target::AtLeast(1.0)),
            score("broker CPU", |it| Figure::seconds(it.cpu), Target::AtMost(0.5)),
            score("memory", |it| Figure::memory(it.peak_memory), Target::AtMost(0.025)),
            score("p99 of a write", |it| Figure::new(it.p99_millis, "ms"), Target::AtMost(1.0)),
        ]);
    }
    Ok(scores)
}

pub fn speed(records_per_second: f64) -> Figure {
    Figure::new(records_per_second * RECORD_BYTES as f64 / 1e6, "MB/s")
}

async fn round(brokers: &Brokers, nodes: Nodes, topic: &str, options: &Options) -> Result<Round> {
    let (client, records) = (brokers.client(), options.bytes() / RECORD_BYTES);
    client.create_replicated_topic(topic, PARTITIONS, nodes as i32, &[]).await?;

    let before = brokers.usage().await?;
    let written_per_second = write_at_full_speed(&client, topic, options).await?;
    let read =
        tool(&client, topic, "ConsumerPerformance", &format!("--num-records {records}")).await?;
    let cpu = brokers.usage().await?.since(before).cpu;
    // Its columns: start, end, MB, MB/s, records, records/s, time to join, time to fetch, MB/s, records/s.
    let read = Vec::from_iter(read.split(", "));
    ensure!(read.len() == 10 && read[4] == records.to_string(), "it read {read:?}");

    let steady = STEADY_RATE * options.seconds;
    let (all, warm_up) = (steady * 3 / 2, steady / 2);
    let pace = format!("--num-records {all} --warmup-records {warm_up} --throughput {STEADY_RATE}");
    let paced = write(&client, topic, &pace).await?;
    client.cluster()?.delete_topics(&[topic.to_owned()]).await?;
    Ok(Round {
        written_per_second,
        read_per_second: read[9].parse()?,
        cpu,
        p99_millis: number_before(&paced, " ms 99th")?,
        peak_memory: brokers.usage().await?.peak_memory,
    })
}

/// Returns the last line that the tool prints.
async fn tool(client: &Client, topic: &str, name: &str, arguments: &str) -> Result<String> {
    let common = ["--bootstrap-server", client.bootstrap(), "--topic", topic];
    let tool = Java::tool(name).args(common).args(arguments.split(' ')).jvm_options(TOOL_JVM);
    let output = tool.run().await?.success()?;
    Ok(output.stdout.lines().last().unwrap_or_default().to_owned())
}

async fn write(client: &Client, topic: &str, how: &str) -> Result<String> {
    let settings = "--command-property acks=all batch.size=65536";
    let arguments = format!("--record-size {RECORD_BYTES} {how} {settings}");
    tool(client, topic, "ProducerPerformance", &arguments).await
}

/// Returns the records a second.
pub async fn write_at_full_speed(client: &Client, topic: &str, options: &Options) -> Result<f64> {
    let how = format!("--num-records {} --throughput -1", options.bytes() / RECORD_BYTES);
    number_before(&write(client, topic, &how).await?, " records/sec")
}

fn number_before(line: &str, unit: &str) -> Result<f64> {
    let number = line.split_once(unit).and_then(|(before, _)| before.rsplit(' ').next());
    Ok(number.with_context(|| format!("no{unit} in {line:?}"))?.parse()?)
}

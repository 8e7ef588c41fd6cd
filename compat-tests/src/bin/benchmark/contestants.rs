//! The three ways to copy a backlog. Each starts afresh, is checked, and deletes its copy.

use std::fs::{self, File};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_client::{ClientConfig, Cluster, Isolation, OffsetSpec, Properties};
use ferry_compat_tests::stores::properties;
use ferry_compat_tests::{Ferry, PATIENCE, Playbook, Scratch, Usage};
use ferry_wire::batch::batches;
use ferry_wire::{Offset, TopicPartition};
use tokio::task::JoinSet;

use crate::backlog::{Backlog, Partition};
use crate::mirror_maker::{self, MirrorMaker};

/// Kafka's default, and what Ferry asks for. The bare fetch tries both, and the quicker counts.
pub const BARE_FETCH_BYTES: [i32; 2] = [1 << 20, 4 << 20];
/// No more could be filled again before it is given back.
const MAX_WARMED_BYTES: usize = 2 << 30;
const SHORTEST_POLL: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Contestant {
    BareFetch,
    Ferry,
    MirrorMaker { tasks: usize },
}

/// What one copy cost, leaving out the source's share.
#[derive(Clone, Copy)]
pub struct Run {
    pub time: Duration,
    pub usage: Usage,
}

impl Contestant {
    pub fn name(self) -> &'static str {
        match self {
            Self::BareFetch => "a bare fetch",
            Self::Ferry => "Ferry",
            Self::MirrorMaker { .. } => mirror_maker::NAME,
        }
    }

    /// `way` holds the client settings that lead to the source.
    pub async fn copy(self, backlog: &Backlog, way: &Properties) -> Result<Run> {
        match self {
            Self::BareFetch => {
                let small = bare_fetch(backlog, way, BARE_FETCH_BYTES[0]).await?;
                let large = bare_fetch(backlog, way, BARE_FETCH_BYTES[1]).await?;
                Ok(std::cmp::min_by_key(small, large, |run| run.time))
            }
            Self::Ferry => {
                let ferry = Ferry::start().await?;
                warm_page_cache(backlog)?;
                let run = mirror(&ferry, way, &backlog.names(), backlog.records()).await?;
                check_same_bytes(&ferry, backlog).await.map(|()| run)
            }
            Self::MirrorMaker { tasks } => mirror_maker(backlog, way, tasks).await,
        }
    }
}

/// A virtual machine gives free memory back to its host within seconds, and such pages then take
/// several times as long to fill. So each quick copy follows a file of its size that was just deleted.
pub fn warm_page_cache(backlog: &Backlog) -> Result<()> {
    let (folder, block) = (Scratch::new()?, vec![1; 1 << 20]);
    let mut file = File::create(folder.file("ballast"))?;
    let size = (backlog.bytes() + backlog.bytes() / 4).min(MAX_WARMED_BYTES);
    Ok((0..size / block.len()).try_for_each(|_| file.write_all(&block))?)
}

pub fn way_to(bootstrap: &str) -> Properties {
    properties(&[("bootstrap.servers", bootstrap)])
}

/// The floor: no checksum, no index, no broker.
async fn bare_fetch(backlog: &Backlog, way: &Properties, max_bytes: i32) -> Result<Run> {
    let folder = Scratch::new()?;
    warm_page_cache(backlog)?;
    let (before, start) = (Usage::of_process(std::process::id())?, Instant::now());
    let file = |name: &TopicPartition| File::create(folder.file(&name.to_string()));
    fetch_all(backlog, way, max_bytes, file).await?;
    let (time, usage) = (start.elapsed(), Usage::of_process(std::process::id())?);

    for partition in &backlog.partitions {
        partition.check_same_bytes(&fs::read(folder.file(&partition.name.to_string()))?)?;
    }
    // This process's peak comes from the checks.
    Ok(Run { time, usage: Usage { peak_memory: 0, ..usage.since(before) } })
}

/// Fetches each partition over a connection of its own, and writes it to what `open` gives.
pub async fn fetch_all<W: Write + Send + 'static>(
    backlog: &Backlog,
    way: &Properties,
    max_bytes: i32,
    open: impl Fn(&TopicPartition) -> io::Result<W>,
) -> Result<()> {
    let config = ClientConfig::from_properties(way)?;
    let mut fetches = JoinSet::new();
    for Partition { name, end, .. } in &backlog.partitions {
        let source = Cluster::new(config.clone());
        fetches.spawn(fetch_to(source, name.clone(), *end, max_bytes, open(name)?));
    }
    fetches.join_all().await.into_iter().collect()
}

async fn fetch_to(
    source: Cluster,
    partition: TopicPartition,
    end: Offset,
    max_bytes: i32,
    mut file: impl Write,
) -> Result<()> {
    let mut next = Offset(0);
    while next < end {
        let fetch = source.fetch(&partition, next, max_bytes, Isolation::ReadUncommitted);
        let records = fetch.await?.records;
        let mut whole = 0;
        for batch in batches(&records).map_while(Result::ok) {
            (whole, next) = (whole + batch.size(), batch.next_offset());
        }
        ensure!(whole > 0, "{partition} gave nothing at offset {next}");
        file.write_all(&records[..whole])?;
    }
    Ok(())
}

/// Mirrors every topic with default settings. The clock runs from the command that starts it.
pub async fn mirror(
    ferry: &Ferry,
    way: &Properties,
    partitions: &[TopicPartition],
    records: i64,
) -> Result<Run> {
    let settings = Vec::from_iter(way.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    ferry.create_mirror(Playbook::NAME, &way["bootstrap.servers"], &settings).await?;
    let (before, start) = (ferry.usage()?, Instant::now());
    ferry.mirrors(&["--start", "--mirror", Playbook::NAME, "--topics", ".*"]).await?.success()?;
    wait_for_records(&ferry.bootstrap(), partitions, records).await?;
    Ok(Run { time: start.elapsed(), usage: ferry.usage()?.since(before) })
}

pub async fn check_same_bytes(ferry: &Ferry, backlog: &Backlog) -> Result<()> {
    for partition in &backlog.partitions {
        partition.check_same_bytes(ferry.client().raw_log(&partition.name).await?.bytes())?;
    }
    Ok(())
}

/// The clock runs from the first record's arrival, so that its slow start does not count.
async fn mirror_maker(backlog: &Backlog, way: &Properties, tasks: usize) -> Result<Run> {
    let copier = MirrorMaker::start(way, &mirror_maker::FOR_THROUGHPUT, tasks).await?;
    let (destination, names) = (copier.destination.client(), backlog.names());
    wait_for_records(destination.bootstrap(), &names, 1).await?;
    let (start, before) = (Instant::now(), copier.usage().await?);
    wait_for_records(destination.bootstrap(), &names, backlog.records()).await?;
    let (time, usage) = (start.elapsed(), copier.usage().await?.since(before));

    for partition in &backlog.partitions {
        partition.check_same_records(destination.raw_log(&partition.name).await?.bytes())?;
    }
    Ok(Run { time, usage })
}

/// A client that adds next to nothing to the time that it waits for.
pub fn eager_client(bootstrap: &str) -> Result<Cluster> {
    let mut config = ClientConfig::new(bootstrap)?;
    (config.retry_backoff, config.max_retry_backoff) = (SHORTEST_POLL, SHORTEST_POLL * 10);
    (config.api_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    Ok(Cluster::new(config))
}

/// Returns once every partition is served, and consumers could read `wanted` records in all.
pub async fn wait_for_records(
    bootstrap: &str,
    partitions: &[TopicPartition],
    wanted: i64,
) -> Result<()> {
    let (cluster, start) = (eager_client(bootstrap)?, Instant::now());
    let (mut copied, mut advanced) = (0, start);
    loop {
        let asked = Instant::now();
        let ends = cluster.list_offsets(partitions, OffsetSpec::Latest).await.all();
        let now: i64 = ends.as_ref().map_or(-1, |ends| ends.values().map(|end| end.0).sum());
        if now >= wanted {
            return Ok(());
        }
        if now > copied {
            (copied, advanced) = (now, Instant::now());
        }
        let stalled = advanced.elapsed() > PATIENCE;
        ensure!(!stalled, "stalled at {copied} of {wanted} records: {:?}", ends.err());
        // Often enough for an error of 1 %, and seldom enough to cost the work little.
        let busy = asked.elapsed().min(SHORTEST_POLL * 10);
        tokio::time::sleep(SHORTEST_POLL.max(start.elapsed() / 100).max(busy)).await;
    }
}

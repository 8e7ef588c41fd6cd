//! How long a switch keeps writes waiting, and how much memory they take meanwhile.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Playbook, eventually};
use ferry_wire::Offset;
use ferry_wire::forwarding::{DescribeForwardingRequest, SwitchPhase};
use ferry_wire::mirror::ForwardingState;
use futures::future::try_join_all;
use rdkafka::consumer::Consumer;
use tokio::time::sleep;

use crate::Options;
use crate::contestants::{mirror, way_to};
use crate::cutover::{SECURED, lift_fence, round_trip, source};
use crate::estate::Estate;
use crate::produce::{batch_of_one, produce};
use crate::score::{Figure, Score, Target, percentile};

const ALLOWED: Duration = Duration::from_secs(1);
const MEMBER: [(&str, &str); 3] =
    [("fetch.wait.max.ms", "500"), ("queued.min.messages", "1"), ("session.timeout.ms", "10000")];
const WRITE_INTERVAL: Duration = Duration::from_millis(50);
/// All producers' requests together are twice the budget.
const LARGE_WRITE: usize = 512 << 10;
/// The default of `queued.max.request.bytes`.
const REQUEST_BUDGET: u64 = 256 << 20;
/// A request up to this size is outside that budget.
const PER_CONNECTION: u64 = 64 << 10;

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let (_kafka, estate) = source(options.partitions).await?;
    estate.commit(options.partitions as usize / 10, Offset(0)).await?;
    let mut slowest = Vec::new();
    for _ in 0..options.rounds {
        slowest.push(slowest_write(&estate).await?);
    }
    eprintln!("The slowest write across a switch: {slowest:.2?}");
    let (work, slowest) =
        ("Slowest write across a switch", Figure::millis(percentile(&mut slowest, 0.5)));
    let round_trip = ("one ListOffsets", Figure::millis(round_trip(&estate).await?));
    let budget = REQUEST_BUDGET + PER_CONNECTION * u64::from(options.partitions);
    let memory = Figure::memory(memory_for_held_writes(&estate).await?);
    Ok(vec![
        Score::new(work, slowest, ("the budget", Figure::millis(ALLOWED)), Target::AtMost(1.0)),
        Score::new(work, slowest, round_trip, Target::None),
        Score::new(
            "Memory for held writes",
            memory,
            ("the budget", Figure::memory(budget)),
            Target::AtMost(1.0),
        ),
    ])
}

async fn forwarding(estate: &Estate) -> Result<Ferry> {
    let ferry = Ferry::start_with(&SECURED).await?;
    mirror(&ferry, &way_to(estate.client.bootstrap()), &estate.partitions, estate.records).await?;
    ferry.mirrors(&["--forward", "--mirror", Playbook::NAME]).await?.success()?;
    Ok(ferry)
}

async fn promote(ferry: &Ferry, estate: &Estate, is_over: &Cell<bool>) -> Result<()> {
    ferry.mirrors(&["--promote", "--mirror", Playbook::NAME]).await?.success()?;
    is_over.set(true);
    lift_fence(estate).await
}

/// Each topic has a group with a member, and each write goes to all partitions.
async fn slowest_write(estate: &Estate) -> Result<Duration> {
    let ferry = forwarding(estate).await?;
    let (client, is_over) = (ferry.client(), Cell::new(false));
    let mut members = Vec::new();
    for (number, topic) in estate.partitions.chunk_by(|a, b| a.topic == b.topic).enumerate() {
        // A member that is no longer polled holds its partitions all the same.
        let member = client.consumer(&format!("group-{number}"), &MEMBER)?;
        member.subscribe(&[&topic[0].topic])?;
        members.push(member);
    }
    eventually("the groups to be stable", async || {
        members.iter().for_each(|member| drop(member.poll(Duration::ZERO)));
        ensure!(members.iter().all(|it| it.assignment().is_ok_and(|it| it.count() > 0)));
        Ok(())
    })
    .await?;
    let write = async {
        let (connection, batch) = (client.connect().await?, batch_of_one(&"x".repeat(100)));
        let batches = Vec::from_iter(estate.partitions.iter().map(|name| (name, batch.clone())));
        let mut times = Vec::new();
        while !is_over.get() {
            let sent = Instant::now();
            produce(&connection, &batches).await?;
            times.push(sent.elapsed());
            sleep(WRITE_INTERVAL).await;
        }
        eprintln!("A write to all partitions usually takes {:.2?}", percentile(&mut times, 0.5));
        Ok(percentile(&mut times, 1.0))
    };
    let (slowest, ()) = tokio::try_join!(write, promote(&ferry, estate, &is_over))?;
    drop(members);
    // The members have left on Ferry, so the source would have them until their sessions end.
    let cluster = estate.client.cluster()?;
    eventually("the source's groups to be empty", async || {
        let groups = cluster.describe_groups(&Vec::from_iter(cluster.list_groups().await?)).await;
        ensure!(groups.all()?.values().all(|group| group.members.is_empty()));
        Ok(slowest)
    })
    .await
}

/// Each partition has a producer, and all send a large write as soon as the switch holds writes.
async fn memory_for_held_writes(estate: &Estate) -> Result<u64> {
    let ferry = forwarding(estate).await?;
    let (client, batch) = (ferry.client(), batch_of_one(&"x".repeat(LARGE_WRITE)));
    let mut connections = Vec::new();
    for name in &estate.partitions {
        let connection = client.connect().await?;
        produce(&connection, &[(name, batch_of_one("a first write"))]).await?;
        connections.push((connection, name));
    }
    let before = ferry.usage()?.peak_memory;
    let write = async {
        let request =
            DescribeForwardingRequest { mirror: Playbook::NAME.into(), ..Default::default() };
        let cluster = client.cluster()?;
        loop {
            let topic = cluster.describe_forwarding(&request).await?.topics.remove(0);
            ensure!(topic.state == ForwardingState::Forwarded, "the hold was too short to be seen");
            if topic.switch == SwitchPhase::Holding {
                break;
            }
            sleep(Duration::from_millis(1)).await;
        }
        let each = connections
            .iter()
            .map(async |(connection, name)| produce(connection, &[(name, batch.clone())]).await);
        try_join_all(each).await
    };
    let is_over = Cell::new(false);
    tokio::try_join!(write, promote(&ferry, estate, &is_over))?;
    Ok(ferry.usage()?.peak_memory - before)
}

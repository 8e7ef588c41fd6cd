//! The same work at the usual size and at ten times it.

use std::convert::Infallible;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferry_client::{ConfigResource, Properties};
use ferry_compat_tests::{Ferry, Playbook, Scratch};
use ferry_wire::{Offset, TopicPartition};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::context::TokioContext;

use crate::backlog::{Backlog, Batching, PARTITIONS, old_kafka};
use crate::brokers::Nodes;
use crate::contestants::{
    BARE_FETCH_BYTES, Contestant, check_same_bytes, fetch_all, mirror, way_to,
};
use crate::copy::Race;
use crate::estate::Estate;
use crate::produce::{batch_of_one, produce};
use crate::score::{Figure, Score, Target, percentile};
use crate::verify::{verify, within_budget};
use crate::{Options, cutover};

const USUAL_CONNECTIONS: usize = 100;
const WRITES_PER_CONNECTION: usize = 200;
const BYSTANDER_PAUSE: Duration = Duration::from_millis(10);

pub fn tenfold(work: &str, [usual, larger]: [Duration; 2]) -> Score {
    let usual = ("the usual size", Figure::seconds(usual));
    Score::new(work, Figure::seconds(larger), usual, Target::AtMost(10.0))
}

pub async fn partitions_and_groups(options: &Options) -> Result<Vec<Score>> {
    let groups = options.partitions as usize / 10;
    let pause = async |estate: &mut Estate, groups| {
        cutover::median_pause(estate, groups, Nodes::One, options).await
    };
    let (kafka, mut estate) = cutover::source(options.partitions).await?;
    estate.commit(groups, Offset(0)).await?;
    let (usual_start, _) = start_mirroring(&estate, options).await?;
    let usual_pause = pause(&mut estate, groups).await?;
    drop(kafka);
    let (_kafka, mut estate) = cutover::source(options.partitions * 10).await?;
    estate.commit(groups, Offset(0)).await?;
    let (wide_start, ferry) = start_mirroring(&estate, options).await?;

    // Long enough to hold one refresh of topics, configs and groups.
    let (before, idle) = (ferry.usage()?, options.window() * 6);
    sleep(idle).await;
    let cpu = Figure::seconds(ferry.usage()?.since(before).cpu);
    let steps = ["create_mirror", "discover_topics"];
    let playbook = Playbook::new(estate.client.bootstrap(), &ferry.bootstrap(), &steps)?;
    let proof = format!("{} records in", estate.records);
    let (_, memory) = verify(&playbook, &["verify"], &proof).await?;
    drop(ferry);

    let larger_pause = pause(&mut estate, groups * 10).await?;
    Ok(vec![
        tenfold("10× partitions: first copy", [usual_start, wide_start]),
        within_budget("10× partitions: memory of `migrate verify`", memory),
        Score::new(
            "10× partitions: CPU when idle",
            cpu,
            ("one core", Figure::seconds(idle)),
            Target::AtMost(0.05),
        ),
        tenfold("10× partitions, groups and records: the pause", [usual_pause, larger_pause]),
    ])
}

/// The best time, and the last round's broker.
async fn start_mirroring(estate: &Estate, options: &Options) -> Result<(Duration, Ferry)> {
    let (way, mut best, mut last) = (way_to(estate.client.bootstrap()), Duration::MAX, None);
    for _ in 0..options.rounds {
        drop(last.take());
        let ferry = last.insert(Ferry::start_with(&cutover::SECURED).await?);
        let run = mirror(ferry, &way, &estate.partitions, estate.records).await?;
        eprintln!(
            "Mirrored {} partitions in {:.2?}; {:?}",
            estate.partitions.len(),
            run.time,
            run.usage
        );
        best = best.min(run.time);
    }
    Ok((best, last.context("nothing was measured")?))
}

pub async fn backlog(options: &Options) -> Result<Vec<Score>> {
    let mut backlog = Backlog::write(old_kafka(), Batching::UNCOMPRESSED, options.bytes()).await?;
    let (way, peers) = (way_to(&backlog.kafka.bootstrap()), [Contestant::BareFetch]);
    let usual = Race::run("Usual backlog", &backlog, &way, &peers, options).await?;
    backlog.grow_to(options.bytes() * 10).await?;
    let larger = Race::run("10× backlog", &backlog, &way, &peers, options).await?;
    let best = |race: &Race| race.best(Contestant::Ferry).context("nothing was measured");
    let runs = [best(&usual)?, best(&larger)?];
    let memory = runs.map(|run| Figure::memory(run.usage.peak_memory));
    let mut scores = vec![
        tenfold("10× backlog: time", runs.map(|run| run.time)),
        // The margin is for the allocator's luck.
        Score::new(
            "10× backlog: memory",
            memory[1],
            ("the usual size", memory[0]),
            Target::AtMost(1.25),
        ),
    ];
    scores.extend(larger.speed(Contestant::BareFetch, Target::AtLeast(0.8)));

    let (mut rounds, mut last) = (Vec::new(), None);
    for _ in 0..options.rounds {
        drop(last.take());
        let ferry = last.insert(Ferry::start().await?);
        ferry.client().create_topic("other", 1, &[]).await?;
        let idle = bystander(ferry, sleep(options.window()).map(Ok)).await?;
        // The node does nothing for this one, so it shows what sharing the machine costs.
        let crowded = bystander(ferry, fetch_apart(&backlog, &way)).await?;
        let names = backlog.names();
        let busy = bystander(ferry, mirror(ferry, &way, &names, backlog.records())).await?;
        rounds.push([idle, crowded, busy]);
    }
    let ferry = last.context("nothing was measured")?;
    check_same_bytes(&ferry, &backlog).await?;
    let median = |case: usize, call: usize| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[case][call]));
        Figure::millis(percentile(&mut times, 0.5))
    };
    for (what, call, peer, target) in [
        ("a client's write", 0, ("no copy", 0), Target::AtMost(3.0)),
        ("a client's write", 0, ("a bare fetch beside the node", 1), Target::None),
        ("a commit of the quorum", 1, ("no copy", 0), Target::None),
    ] {
        let work = format!("During that copy: p99 of {what}");
        scores.push(Score::new(work, median(2, call), (peer.0, median(peer.1, call)), target));
    }
    let steps = ["create_mirror", "discover_topics"];
    let playbook = Playbook::new(&backlog.kafka.bootstrap(), &ferry.bootstrap(), &steps)?;
    let proof = format!("{} records in", backlog.records());
    let (time, memory) = verify(&playbook, &["verify"], &proof).await?;
    eprintln!("Verified in {time:.2?}");
    scores.push(within_budget("10× backlog: memory of `migrate verify`", memory));
    Ok(scores)
}

/// A bare fetch on threads of its own, so that its writes do not hold the bystander's task up.
async fn fetch_apart(backlog: &Backlog, way: &Properties) -> Result<()> {
    let (runtime, folder) = (Runtime::new()?, Scratch::new()?);
    let file = |name: &TopicPartition| File::create(folder.file(&name.to_string()));
    let fetch = fetch_all(backlog, way, BARE_FETCH_BYTES[1], file);
    let fetched = TokioContext::new(fetch, runtime.handle().clone()).await;
    runtime.shutdown_background();
    spawn_blocking(move || drop(folder)).await?;
    fetched
}

/// The p99 of a write, and of a change of config, while `work` runs.
async fn bystander<T>(
    ferry: &Ferry,
    work: impl Future<Output = Result<T>>,
) -> Result<[Duration; 2]> {
    let (leader, cluster) = (ferry.client().connect().await?, ferry.client().cluster()?);
    let (partition, topic) =
        (TopicPartition::new("other", 0), ConfigResource::Topic("other".into()));
    let (mut writes, mut commits) = (Vec::new(), Vec::new());
    let write =
        repeat(&mut writes, async |_| produce(&leader, &[(&partition, batch_of_one("x"))]).await);
    let commit = repeat(&mut commits, async |number| {
        let change = [("retention.ms".into(), Some((1_000_000_000 + number).to_string()))];
        Ok(cluster.alter_configs(&[(topic.clone(), change.into())].into()).await.all().map(drop)?)
    });
    tokio::select! {
        done = work => drop(done?),
        Err(error) = write => return Err(error),
        Err(error) = commit => return Err(error),
    }
    let slowest = [&writes, &commits].map(|times| times.iter().max().copied());
    let p99 = [writes, commits].map(|mut times| percentile(&mut times, 0.99));
    eprintln!("Writes and commits: p99 {p99:.2?}, slowest {slowest:.1?}");
    Ok(p99)
}

async fn repeat(
    times: &mut Vec<Duration>,
    call: impl AsyncFn(usize) -> Result<()>,
) -> Result<Infallible> {
    loop {
        let asked = Instant::now();
        call(times.len()).await?;
        times.push(asked.elapsed());
        sleep(BYSTANDER_PAUSE).await;
    }
}

pub async fn connections(options: &Options) -> Result<Vec<Score>> {
    let ferry = Ferry::start().await?;
    let client = ferry.client();
    client.create_topic("shared", PARTITIONS, &[]).await?;
    let (partitions, batch) =
        (client.partitions(&["shared"]).await?, batch_of_one(&"x".repeat(500)));
    let write = async |partition| {
        let leader = client.connect().await?;
        for _ in 0..WRITES_PER_CONNECTION {
            produce(&leader, &[(partition, batch.clone())]).await?;
        }
        anyhow::Ok(())
    };
    let mut best = [Duration::MAX; 2];
    for (best, count) in best.iter_mut().zip([USUAL_CONNECTIONS, USUAL_CONNECTIONS * 10]) {
        for _ in 0..options.rounds {
            let start = Instant::now();
            try_join_all(partitions.iter().cycle().take(count).map(write)).await?;
            eprintln!("{count} connections: {:.2?}; {:?}", start.elapsed(), ferry.usage()?);
            *best = start.elapsed().min(*best);
        }
    }
    Ok(vec![tenfold("10× connections: time", best)])
}

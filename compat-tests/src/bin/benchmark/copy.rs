//! Copies backlogs from Kafka 2.1, in turns, and compares each copier's best round.

use std::time::Duration;

use anyhow::{Context, Result};
use ferry_client::Properties;
use ferry_compat_tests::stores::{PASSWORD, Stores};
use ferry_compat_tests::{LongLink, Port};

use crate::Options;
use crate::backlog::{Backlog, Batching, PARTITIONS, old_kafka};
use crate::contestants::{Contestant, Run, way_to};
use crate::score::{Figure, Score, Target};

const ROUND_TRIP: Duration = Duration::from_millis(50);
/// The most that Linux gives a sender by itself.
pub const TUNED_WINDOW: usize = 4 << 20;
/// What Linux makes of Kafka's default `socket.send.buffer.bytes`: twice 100 KiB.
const KAFKAS_WINDOW: usize = 200 << 10;

pub struct Race<'a> {
    work: &'a str,
    bytes: usize,
    runs: Vec<(Contestant, Run)>,
}

impl<'a> Race<'a> {
    pub async fn run(
        work: &'a str,
        backlog: &Backlog,
        way: &Properties,
        peers: &[Contestant],
        options: &Options,
    ) -> Result<Self> {
        let peers = peers.iter().filter(|it| !options.alone || **it == Contestant::BareFetch);
        let mut runs = Vec::new();
        for round in 1..=options.rounds {
            for &who in peers.clone().chain([&Contestant::Ferry]) {
                let run = who.copy(backlog, way).await.with_context(|| who.name())?;
                eprintln!(
                    "{work}, round {round}: {} made a complete copy of {} records in {:.2?}; {:?}",
                    who.name(),
                    backlog.records(),
                    run.time,
                    run.usage
                );
                runs.push((who, run));
            }
        }
        Ok(Self { work, bytes: backlog.bytes(), runs })
    }

    /// The fastest round, with the highest peak of memory of any.
    pub fn best(&self, who: Contestant) -> Option<Run> {
        let runs = self.runs.iter().filter(|(whose, _)| *whose == who).map(|(_, run)| *run);
        let mut best = runs.clone().min_by_key(|run| run.time)?;
        best.usage.peak_memory = runs.map(|run| run.usage.peak_memory).max()?;
        Some(best)
    }

    fn score(
        &self,
        what: &str,
        peer: Contestant,
        figure: impl Fn(Run) -> Figure,
        target: Target,
    ) -> Option<Score> {
        let (ours, theirs) = (figure(self.best(Contestant::Ferry)?), figure(self.best(peer)?));
        Some(Score::new(format!("{}{what}", self.work), ours, (peer.name(), theirs), target))
    }

    pub fn speed(&self, peer: Contestant, target: Target) -> Option<Score> {
        self.score("", peer, |run| Figure::speed(self.bytes, run.time), target)
    }
}

pub fn mirror_maker() -> Result<Contestant> {
    Ok(Contestant::MirrorMaker { tasks: std::thread::available_parallelism()?.into() })
}

pub async fn compressed(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::ZSTD, options.bytes()).await?;
    let (way, rival) = (way_to(&backlog.kafka.bootstrap()), mirror_maker()?);
    let peers = [rival, Contestant::BareFetch];
    let race = Race::run("Copy, zstd", &backlog, &way, &peers, options).await?;
    let scores = [
        race.speed(rival, Target::AtLeast(25.0)),
        race.score(": CPU", rival, |it| Figure::seconds(it.usage.cpu), Target::AtMost(0.025)),
        race.score(
            ": memory",
            rival,
            |it| Figure::memory(it.usage.peak_memory),
            Target::AtMost(0.05),
        ),
        race.speed(Contestant::BareFetch, Target::AtLeast(0.8)),
    ];
    Ok(scores.into_iter().flatten().collect())
}

pub async fn other_batches(options: &Options) -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    for (work, batching, least) in [
        ("Copy, uncompressed", Batching::UNCOMPRESSED, 0.9),
        ("Copy, one record a batch", Batching::ONE_RECORD, 0.8),
    ] {
        let backlog = Backlog::write(old_kafka(), batching, options.bytes()).await?;
        let way = way_to(&backlog.kafka.bootstrap());
        let race = Race::run(work, &backlog, &way, &[Contestant::BareFetch], options).await?;
        scores.extend(race.speed(Contestant::BareFetch, Target::AtLeast(least)));
    }
    Ok(scores)
}

pub async fn other_links(options: &Options) -> Result<Vec<Score>> {
    let (stores, port) = (Stores::make().await?, Port::claim()?);
    let source = old_kafka()
        .listener("SSL", &port.address())
        .set("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,VALVE:PLAINTEXT,SSL:SSL")
        .set("ssl.keystore.location", &stores.file("broker.jks"))
        .set("ssl.keystore.password", PASSWORD)
        .set("ssl.key.password", PASSWORD);
    let backlog = Backlog::write(source, Batching::ZSTD, options.bytes()).await?;
    let secured = [stores.mutual(), way_to(&port.address())].into_iter().flatten().collect();
    let far = way_to(&backlog.kafka.valve().bootstrap());
    // A narrow window limits each connection, so there MirrorMaker gets as many as it can use.
    let many_tasks = Contestant::MirrorMaker { tasks: PARTITIONS.try_into()? };
    let bare = Contestant::BareFetch;
    let race = Race::run("Copy over TLS", &backlog, &secured, &[bare], options).await?;
    let mut scores = Vec::from_iter(race.speed(bare, Target::AtLeast(0.9)));
    for (work, window, rival, least) in [
        ("Copy over 50 ms", TUNED_WINDOW, mirror_maker()?, 3.0),
        ("Copy over 50 ms, 200 KiB window", KAFKAS_WINDOW, many_tasks, 5.0),
    ] {
        backlog.kafka.valve().lengthen(LongLink { round_trip: ROUND_TRIP, window });
        let race = Race::run(work, &backlog, &far, &[rival], options).await?;
        scores.extend(race.speed(rival, Target::AtLeast(least)));
    }
    Ok(scores)
}

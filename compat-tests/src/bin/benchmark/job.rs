//! The whole job, copy and proof, as a user waits for it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, Output, Playbook};
use serde_json::Value;

use crate::Options;
use crate::backlog::{Backlog, Batching, old_kafka};
use crate::contestants::{warm_page_cache, way_to};
use crate::copy::mirror_maker;
use crate::cutover::QUIET_TIME;
use crate::mirror_maker::NAME;
use crate::score::{Figure, Score, Target, percentile};

/// `mirror_back` waits this long before it first writes.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// The real migration is so many times the rehearsal's sample.
const SAMPLES: u64 = 4;
pub const COPY_AND_PROOF: [&str; 4] =
    ["create_mirror", "discover_topics", "wait_for_lag: { below: 1 }", "verify_data"];

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let backlog = Backlog::write(old_kafka(), Batching::ZSTD, options.bytes()).await?;
    let source = backlog.kafka.bootstrap();
    let (mut ours, mut theirs) = (Duration::MAX, Duration::MAX);
    for round in 1..=options.rounds {
        let ferry = Ferry::start().await?;
        let playbook = Playbook::init(&source, &ferry.bootstrap(), str::to_owned).await?;
        warm_page_cache(&backlog)?;
        let start = Instant::now();
        let output = playbook.migrate(&["run", "--yes"]).await?.success()?;
        ours = ours.min(start.elapsed());
        eprintln!("Round {round}: proven in {:.2?}", start.elapsed());
        show_steps(&output);
        let proof = format!("{} records in 12 partitions equal up to the cut", backlog.records());
        ensure!(output.text().replace(',', "").contains(&proof), "{output}");
        drop(ferry);
        if !options.alone {
            theirs = theirs.min(mirror_maker()?.copy(&backlog, &way_to(&source)).await?.time);
        }
    }
    if options.alone {
        return Ok(Vec::new());
    }
    let speed = |time| Figure::speed(backlog.bytes(), time);
    let peer = (NAME, speed(theirs));
    let busy = speed(ours.saturating_sub(QUIET_TIME + SETTLING_TIME));
    Ok(vec![
        Score::new("`init`'s playbook, without its fixed waits", busy, peer, Target::AtLeast(10.0)),
        Score::new("`init`'s playbook, start to end", speed(ours), peer, Target::AtLeast(10.0)),
    ])
}

pub fn show_steps(output: &Output) {
    let text = output.text();
    text.lines().filter(|line| line.contains("done:")).for_each(|line| eprintln!("{line}"));
}

/// The estimate of `rehearse`, beside the run that it is about.
pub async fn rehearsal(options: &Options) -> Result<Vec<Score>> {
    let size = options.bytes() * SAMPLES;
    let backlog = Backlog::write(old_kafka(), Batching::UNCOMPRESSED, size).await?;
    let sample = format!("{}MB", options.megabytes);
    let (mut estimates, mut times) = (Vec::new(), Vec::new());
    for round in 1..=options.rounds {
        let ferry = Ferry::start().await?;
        let playbook =
            Playbook::new(&backlog.kafka.bootstrap(), &ferry.bootstrap(), &COPY_AND_PROOF)?;
        let output = playbook.migrate(&["--json", "rehearse", "--sample", &sample]).await?;
        let output = output.success()?;
        let mut events =
            output.stdout.lines().filter_map(|it| serde_json::from_str::<Value>(it).ok());
        let estimate = events.find(|it| it["event"] == "estimate").context("no estimate")?;
        let seconds = estimate["total_seconds"].as_f64().context("no total")?;
        estimates.push(Duration::from_secs_f64(seconds));
        let start = Instant::now();
        playbook.migrate(&["run"]).await?.success()?;
        times.push(start.elapsed());
        eprintln!("Round {round}: it took {:.2?}. {}", start.elapsed(), estimate["message"]);
    }
    let [estimate, time] =
        [estimates, times].map(|mut it| Figure::seconds(percentile(&mut it, 0.5)));
    Ok(vec![Score::new(
        "The estimate of `rehearse`",
        estimate,
        ("the run", time),
        Target::Within(0.25),
    )])
}

//! `migrate status` and `migrate clients`, on an estate and on ten times that estate.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_compat_tests::{Ferry, Playbook};
use ferry_wire::Offset;

use crate::Options;
use crate::backlog::old_kafka;
use crate::estate::{Estate, TOPIC_PREFIX};
use crate::growth::tenfold;
use crate::score::Score;

const TOPICS_PER_WAVE: usize = 10;
/// Each command, and the event that it writes for every wave or client.
const COMMANDS: [(&[&str], &str); 2] = [
    (&["status", "--json"], "wave_status"),
    (&["clients", "--json", "--interval", "100ms"], "client"),
];

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let kafka = old_kafka().start().await?;
    let mut estate = Estate::new(kafka.client());
    estate.grow_to(options.partitions).await?;
    let usual = measure(&estate, options).await?;
    estate.grow_to(options.partitions * 10).await?;
    let larger = measure(&estate, options).await?;
    let rows = COMMANDS.iter().zip(usual.into_iter().zip(larger));
    Ok(rows
        .map(|((words, _), times)| tenfold(&format!("10× estate: `{}`", words[0]), times.into()))
        .collect())
}

/// The best time of each command, with a group for every topic and a wave for every ten.
async fn measure(estate: &Estate, options: &Options) -> Result<Vec<Duration>> {
    let topics = estate.partitions.iter().filter(|it| it.partition == 0).count();
    estate.commit(topics, Offset(0)).await?;
    let waves = topics.div_ceil(TOPICS_PER_WAVE);
    let mut steps = Vec::from(
        ["create_mirror", "discover_topics", "wait_for_lag: { below: 1 }", "run: touch copied"]
            .map(String::from),
    );
    steps.extend((0..waves).map(|wave| {
        format!("wave: {{ name: w{wave}, topics: ['{TOPIC_PREFIX}{wave:03}.'], steps: [confirm: Go?, stop_mirror] }}")
    }));
    let ferry = Ferry::start().await?;
    let steps = Vec::from_iter(steps.iter().map(String::as_str));
    let playbook = Playbook::new(estate.client.bootstrap(), &ferry.bootstrap(), &steps)?;
    let mut run = playbook.spawn_migrate(&["run", "--wait-for-approval"])?;
    let copied = playbook.folder().file("copied");
    run.until("the copy", async || Ok(std::fs::metadata(&copied)?)).await?;

    let mut best = Vec::new();
    for (words, event) in COMMANDS {
        let mut times = Vec::new();
        for _ in 0..options.rounds {
            let began = Instant::now();
            let output = playbook.migrate(words).await?.success()?;
            times.push(began.elapsed());
            let lines = output.stdout.matches(&format!(r#""event":"{event}""#)).count();
            ensure!(
                lines >= waves && !output.stdout.contains(r#""clients_moved":null"#),
                "{output}"
            );
        }
        eprintln!("{} of {topics} topics in {waves} waves: {times:.2?}", words[0]);
        best.extend(times.into_iter().min());
    }
    Ok(best)
}

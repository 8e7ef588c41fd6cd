//! How long a cutover keeps the applications waiting.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_client::OffsetSpec;
use ferry_compat_tests::{KAFKA_4_4, Kafka, Playbook};
use ferry_wire::Offset;
use ferry_wire::security::{Acl, AclFilter, Operation, ResourceType};

use crate::Options;
use crate::backlog::old_kafka;
use crate::brokers::{Brokers, Nodes};
use crate::estate::{Estate, TOPIC_PREFIX};
use crate::score::{Figure, Score, Target, percentile};

const ALLOWED: Duration = Duration::from_secs(2);
/// The default `quiet_for` of `fence_source`, and that of `wait_for_zero_lag`.
pub const QUIET_TIME: Duration = Duration::from_secs(4);
const NEW_RECORDS_EACH: usize = 20;
/// The destination of a [`source`] must be no more open than that is.
pub const SECURED: [(&str, &str); 2] =
    [("authorizer.class.name", KAFKA_4_4.authorizer()), ("super.users", "User:ANONYMOUS")];

pub async fn run(options: &Options) -> Result<Vec<Score>> {
    let (_kafka, mut estate) = source(options.partitions).await?;
    let (groups, mut scores) = (options.partitions as usize / 10, Vec::new());
    for nodes in [Nodes::One, Nodes::Three] {
        let pause = Figure::millis(median_pause(&mut estate, groups, nodes, options).await?);
        let work = format!("The pause, {}", nodes.name());
        let round_trip = ("one ListOffsets", Figure::millis(round_trip(&estate).await?));
        let target = if nodes == Nodes::One { Target::AtMost(1.0) } else { Target::None };
        scores.push(Score::new(&work, pause, ("the budget", Figure::millis(ALLOWED)), target));
        scores.push(Score::new(work, pause, round_trip, Target::None));
    }
    Ok(scores)
}

/// Kafka 2.1 with an authorizer, so that it can be fenced.
pub async fn source(partitions: u32) -> Result<(Kafka, Estate)> {
    let kafka = old_kafka()
        .set("authorizer.class.name", "kafka.security.auth.SimpleAclAuthorizer")
        .set("super.users", "User:ANONYMOUS");
    let kafka = kafka.start().await?;
    let grant = Acl::allow("User:app", Operation::All, ResourceType::Topic, TOPIC_PREFIX);
    kafka.client().cluster()?.create_acls(&[grant.prefixed()]).await?;
    let mut estate = Estate::new(kafka.client());
    estate.grow_to(partitions).await?;
    Ok((kafka, estate))
}

pub async fn median_pause(
    estate: &mut Estate,
    groups: usize,
    nodes: Nodes,
    options: &Options,
) -> Result<Duration> {
    let mut pauses = Vec::new();
    for _ in 0..options.rounds {
        pauses.push(pause(estate, groups, nodes).await?);
    }
    let partitions = estate.partitions.len();
    eprintln!("Cutover of {partitions} partitions, {groups} groups, {nodes:?}: {pauses:.2?}");
    Ok(percentile(&mut pauses, 0.5))
}

async fn pause(estate: &mut Estate, groups: usize, nodes: Nodes) -> Result<Duration> {
    estate.commit(groups, Offset(0)).await?;
    let ferry = Brokers::ferry(nodes, &SECURED).await?;
    // As the playbook's own comment says, scripts take the place of the questions.
    let scripted = |text: &str| {
        let replicas = nodes as usize;
        let mut lines = Vec::new();
        for line in text.lines() {
            let steps = match line.trim_start().strip_prefix("- ").unwrap_or_default() {
                "create_mirror" => {
                    vec![format!(
                        "create_mirror: {{ config: {{ replication.factor: {replicas} }} }}"
                    )]
                }
                step if step.starts_with("confirm: The copy") => vec![],
                step if step.starts_with("confirm: Stop") => vec![
                    "run: touch copied".to_owned(),
                    Playbook::wait_for_file("written"),
                    "run: touch began".to_owned(),
                ],
                step if step.starts_with("confirm: Start") => break,
                _ => {
                    lines.push(line.to_owned());
                    continue;
                }
            };
            lines.extend(steps.iter().map(|step| format!("  - {step}")));
        }
        lines.join("\n") + "\n  - run: touch ended\n"
    };
    let playbook =
        Playbook::init(estate.client.bootstrap(), ferry.client().bootstrap(), scripted).await?;
    let touched = |name| anyhow::Ok(std::fs::metadata(playbook.folder().file(name))?.modified()?);
    let mut migrate = playbook.spawn_migrate(&["run"])?;
    migrate.until("the copy", async || touched("copied")).await?;
    // So that the stop has something to sync for every group, and the proof something to read in
    // every partition. The records come last, which leaves them all to the pause.
    estate.commit(groups, Offset(1)).await?;
    estate.write_each(NEW_RECORDS_EACH).await?;
    playbook.folder().write("written", "")?;
    let output = migrate.wait().await?.success()?;
    ensure!(output.text().contains("denied all but super users"), "no fence: {output}");
    let log = output.text();
    let proof = format!("{} records in", estate.records);
    ensure!(log.replace(',', "").contains(&proof), "{output}");
    let timed = log.lines().skip_while(|line| !line.ends_with("fence_source"));
    timed.filter(|line| line.contains("done:")).for_each(|line| eprintln!("{line}"));

    lift_fence(estate).await?;
    Ok(touched("ended")?.duration_since(touched("began")?)?.saturating_sub(QUIET_TIME))
}

pub async fn lift_fence(estate: &Estate) -> Result<()> {
    let cluster = estate.client.cluster()?;
    let acls = cluster.describe_acls(&AclFilter::ALL).await?.into_iter();
    let denials = Vec::from_iter(acls.filter(|acl| acl.operation == Operation::Write));
    Ok(cluster.delete_acls(&denials).await.map(drop)?)
}

/// Of one ListOffsets for all partitions of the source.
pub async fn round_trip(estate: &Estate) -> Result<Duration> {
    let (cluster, mut times) = (estate.client.cluster()?, Vec::new());
    for _ in 0..200 {
        let asked = Instant::now();
        cluster.list_offsets(&estate.partitions, OffsetSpec::Latest).await.all()?;
        times.push(asked.elapsed());
    }
    Ok(percentile(&mut times, 0.5))
}

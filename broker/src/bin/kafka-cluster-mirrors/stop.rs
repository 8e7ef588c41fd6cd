//! `--stop`: drains the copy, begins the stop, waits for its end, and says what it left behind.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};
use ferry_client::Cluster;
use ferry_mirror::Choice;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::{
    ChangedTopic, ForwardingState, GroupSync, MirrorDescription, MirrorState, OffsetOutcome,
};
use tokio::time::{Instant, sleep};

use crate::describe::{notes, partitions};
use crate::drain::{can_drain, drain, look, source_ends};
use crate::synchronous::Verdict;
use crate::{POLL_INTERVAL, summary, warn};

const STOP_TIMEOUT: Duration = Duration::from_secs(300);
/// A stop that takes longer says what it waits for.
const SILENCE: Duration = Duration::from_secs(10);

pub(crate) async fn stop(
    cluster: &Cluster,
    mirror: &str,
    topics: Option<&str>,
    force: bool,
) -> Result<String> {
    let choice = Choice::parse(topics.map(Into::into))?;
    let before = if force {
        look(cluster, mirror, &choice).await?
    } else {
        refuse_forwarded(cluster, mirror, &choice).await?;
        drain(cluster, mirror, &choice, topics.is_none()).await?
    };
    let reply = cluster.stop_mirror(mirror, topics).await?;
    let stopped: HashSet<_> = reply.topics.iter().map(|topic| topic.name.as_str()).collect();
    let after = await_stopped(cluster, mirror, &reply.topics).await;
    let described = after.iter().flatten().flat_map(|mirror| &mirror.topics);
    // Topics that an earlier call has stopped belong to another failover.
    let is_repeat = reply.topics.iter().all(|topic| !topic.changed);
    let judged = reply.topics.iter().filter(|topic| topic.changed || is_repeat);
    let judged: HashSet<_> = judged.map(|topic| &topic.name).collect();
    let judged = Vec::from_iter(described.filter(|topic| judged.contains(&topic.name)));
    let verdict = Verdict::of(mirror, &judged, &reply.withdrawal);
    if !verdict.as_ref().is_some_and(|verdict| verdict.has_commits) {
        if let Err(error) = reply.group_sync.result() {
            warn(&[format!("groups keep the offsets of their last sync: {}", error.message)]);
        }
        warn(&reply.groups.iter().filter_map(group_warning).collect::<Vec<_>>());
    }
    let after = after?;

    // A source that did not answer a moment ago must not hold up a failover again.
    let answered = before.iter().filter(|(_, each)| each.source_offset.known().is_some());
    let ends = source_ends(cluster, answered.map(|(name, _)| name)).await;
    let (mut warnings, mut unknown, mut overtaken) = (Vec::new(), 0, 0);
    for (_, topic, each) in partitions(&after).filter(|(_, topic, _)| stopped.contains(topic)) {
        warnings.extend(notes(topic, each));
        let name = TopicPartition::new(topic, each.partition);
        let Some(earlier) = before.get(&name) else { continue };
        match ends.get(&name).copied().or(earlier.source_offset.known()) {
            Some(end) if end > each.cut_offset => {
                overtaken += usize::from(!force && can_drain(earlier));
                let cut = each.cut_offset;
                warnings.push(format!(
                    "{name} stopped at offset {cut}, but the source had reached {end}"
                ));
            }
            // What a failed partition's source has may be another log, however short.
            Some(_) if earlier.state != MirrorState::Failed => {}
            _ => unknown += 1,
        }
    }
    if unknown > 0 && !verdict.as_ref().is_some_and(|verdict| verdict.has_records) {
        warnings.push(format!(
            "the source may have more records for {unknown} partition(s) whose lag was unknown"
        ));
    }
    warnings.extend(verdict.iter().flat_map(|verdict| verdict.warnings.clone()));
    warn(&warnings);
    if overtaken > 0 {
        bail!(
            "the topics are stopped and writable, but the source took records for {overtaken} \
             partition(s) after the copy had drained. Stop its producers. Then, before anything is \
             written here, --start the topics again and repeat --stop."
        );
    }
    let assurance = verdict.map(|verdict| verdict.assurance).unwrap_or_default();
    Ok(summary(&reply.topics, "Stopped and writable", "Already stopped") + &assurance)
}

/// A stop fences nothing, and moves no group or transaction.
async fn refuse_forwarded(cluster: &Cluster, mirror: &str, choice: &Choice) -> Result<()> {
    let described = cluster.describe_mirrors(Some(mirror)).await?;
    let mut topics = described.iter().flat_map(|mirror| &mirror.topics);
    match topics.find(|it| it.forwarding == ForwardingState::Forwarded && choice.takes(&it.name)) {
        None => Ok(()),
        Some(topic) => bail!(
            "topic '{}' is forwarded, and after a stop its clients here would write to this \
             cluster alone. To switch them, use --promote. Otherwise run --unforward first, or \
             pass --force if the source is lost. Nothing was stopped.",
            topic.name
        ),
    }
}

/// Returns the mirror as it is once every partition of these topics is writable.
pub(crate) async fn await_stopped(
    cluster: &Cluster,
    mirror: &str,
    topics: &[ChangedTopic],
) -> Result<Vec<MirrorDescription>> {
    let stopped: HashSet<_> = topics.iter().map(|topic| topic.name.as_str()).collect();
    let (began, mut has_told) = (Instant::now(), false);
    loop {
        let now = cluster.describe_mirrors(Some(mirror)).await?;
        let waiting: Vec<_> = partitions(&now)
            .filter(|(_, topic, each)| {
                stopped.contains(topic) && each.state != MirrorState::Stopped
            })
            .collect();
        let stuck = waiting.iter().find(|(_, _, each)| each.needs_operator);
        match stuck.or(waiting.first()) {
            None => return Ok(now),
            Some((_, topic, each)) if each.needs_operator || began.elapsed() > STOP_TIMEOUT => {
                bail!(
                    "{} partition(s) are not writable yet; {topic}-{} is {}. {}",
                    waiting.len(),
                    each.partition,
                    each.state,
                    each.error_message.as_deref().unwrap_or("The stop goes on; see --describe.")
                )
            }
            Some((_, topic, each)) if !has_told && began.elapsed() > SILENCE => {
                has_told = true;
                let (count, partition, state) = (waiting.len(), each.partition, each.state);
                eprintln!("Waiting for {count} partition(s); {topic}-{partition} is {state}.");
                warn(&Vec::from_iter(now.iter().flat_map(|it| it.refresh_errors.clone())));
            }
            Some(_) => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Names the first of a group's offsets that is not the source's.
fn group_warning(sync: &GroupSync) -> Option<String> {
    if let Err(error) = sync.status.result() {
        return Some(format!("group {} was not synced: {}", sync.group, error.message));
    }
    let mut differing = sync.offsets.iter().filter(|each| each.outcome != OffsetOutcome::Synced);
    let first = differing.next()?;
    Some(format!(
        "group {} does not have the source's offset on {} partition(s), such as {} on {}-{}: {}",
        sync.group,
        differing.count() + 1,
        first.source_offset,
        first.topic,
        first.partition,
        first.outcome
    ))
}

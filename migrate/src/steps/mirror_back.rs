//! `mirror_back`, and its end: by `verify_retired`, or by a rollback.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_client::ClientError;
use ferry_mirror::fence::denied_writes;
use ferry_mirror::replay::VERIFICATION;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::MirrorListing;
use ferry_wire::mirror_back::{StartMirrorBackRequest, StopMirrorBackRequest};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::forwarding::refusal;
use crate::clusters::{Migration, fence};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Fence, History, Journal, Outcome, Span};
use crate::judge::is_accepted;
use crate::judge::rollback::TopicLimits;
use crate::playbook::{FenceMethod, FenceOptions, Playbook};
use crate::words::{self, count, some_of};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A rollback waits for the end, so it is looked for often.
const ENDING_POLL_INTERVAL: Duration = Duration::from_millis(10);
const FENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// The topics that stand promoted in this wave, or in all, and their fences on the source.
fn promoted(history: &History, wave: Option<&String>) -> (BTreeSet<String>, Fence) {
    let (mut topics, mut fence) = (BTreeSet::new(), Fence::default());
    for (_, cutover) in history.parts_in(wave).filter(|(_, it)| it.destination_fence.is_none()) {
        let Some(stop) = cutover.promotion() else { continue };
        topics.extend(stop.cuts.keys().map(|partition| partition.topic.to_string()));
        fence.extend(cutover.source_fence.by_topic());
    }
    (topics, fence)
}

pub(super) async fn start(
    migration: &Migration<'_>,
    journal: &mut Journal,
    required: bool,
    timeout: Duration,
) -> Result<Outcome> {
    let Playbook { name, wave, .. } = migration.playbook;
    let (mut topics, fence) = promoted(journal.history(), wave.as_ref());
    if topics.is_empty() {
        return Err(Failure::found("this playbook has promoted no topic")
            .remedy("Run `stop_mirror` or `switch_over` first, or give the --state-dir of the run that did."));
    }
    let mut unfit = unfit_topics(migration, &topics).await?;
    // A forgotten producer's records would be acknowledged there, and never reach the destination.
    let fenced =
        BTreeSet::from_iter(fence.limited.keys().filter(|it| topics.contains(*it)).cloned());
    if !required && !fenced.is_empty() {
        let why = "that would lift the source's size limit, which takes `required: true`";
        unfit.insert(why.to_owned(), fenced);
    }
    let mut warnings = Vec::from_iter(
        unfit
            .iter()
            .map(|(why, names)| format!("not mirrored back, since {why}: {}", some_of(names))),
    );
    topics.retain(|topic| !unfit.values().any(|names| names.contains(topic)));
    if topics.is_empty() {
        return Ok(Outcome::new("no topic can be mirrored back").warnings(warnings));
    }
    if let Some(refusal) = missing_rights(migration, &topics, &fence).await? {
        if required {
            return Err(refusal);
        }
        let lacks = refusal.findings.iter();
        warnings.extend(lacks.map(|it| format!("nothing is mirrored back, since {}", it.message)));
        return Ok(Outcome::new("skipped for want of a right").warnings(warnings));
    }

    let takes_new_topics = wave.is_none();
    journal.record(Entry::MirrorBackAsked { topics: topics.clone(), takes_new_topics })?;
    if migration.source.suspend_verification(journal).await? {
        warnings.push(format!(
            "the source has {VERIFICATION}=false for as long as it is mirrored back"
        ));
    }
    let limited = Vec::from_iter(
        fence.by_topic().into_iter().filter(|it| it.is_limited && topics.contains(&it.topic)),
    );
    if !limited.is_empty() {
        warnings.push("a topic's size limit on the source is lifted once it has a record to mirror back; a stray write then gets in, and is reported".into());
    }
    let history = journal.history();
    let baselines =
        history.cutovers().filter_map(|it| Some((it.stopped_at?, it.baseline.as_ref()?)));
    let first =
        baselines.min_by_key(|(time, _)| *time).map(|it| it.1).or(history.baseline.as_ref());
    let later = Some(&migration.whole.topics).filter(|_| takes_new_topics && first.is_some());
    let request = StartMirrorBackRequest {
        mirror: name.clone(),
        topics: Vec::from_iter(topics.iter().cloned()),
        fence: limited,
        later_include: later.map(|it| it.include.to_string()).unwrap_or_default(),
        later_exclude: later.map(|it| it.exclude.to_string()).unwrap_or_default(),
        passed_over: first.iter().flat_map(|it| &it.own_topics).cloned().collect(),
    };
    let started = migration.destination.patient().start_mirror_back(&request).await;
    started.map_err(|error| refusal(migration, error))?;
    let partitions = await_first_writes(migration, &topics, timeout).await?;
    let (topics, partitions) = (count(topics.len(), "topic"), count(partitions, "partition"));
    Ok(Outcome::new(format!(
        "the brokers now write {topics} ({partitions}) back to the source, at the same offsets"
    ))
    .warnings(warnings))
}

/// The topics that no replay can write as the playbook wants them, by the reason.
async fn unfit_topics(
    migration: &Migration<'_>,
    topics: &BTreeSet<String>,
) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let metadata = migration.source.metadata().await?;
    let (present, gone): (Vec<_>, Vec<_>) =
        topics.iter().partition(|it| metadata.topics.contains_key(*it));
    let mut reasons = Vec::from_iter(
        gone.into_iter().map(|it| (it.clone(), "the source no longer has the topic".to_owned())),
    );
    for (topic, configs) in migration.source.topic_configs(present).await? {
        let limits = TopicLimits::of(std::iter::once(&configs));
        let replicas = metadata.topics[&topic].partitions.iter().map(|it| it.replicas.len()).min();
        let stamps = Finding::of_topic(&topic, "").coded(Code::TimestampsChanged);
        let stamped =
            (!limits.keeps_times && !is_accepted(&migration.whole.accept, &stamps)).then(|| {
                format!(
                    "the source would stamp the records anew, and `accept` has no `{}`",
                    Code::TimestampsChanged
                )
            });
        reasons.extend(
            limits.against_replay(replicas.unwrap_or(0)).or(stamped).map(|why| (topic, why)),
        );
    }
    let mut unfit = BTreeMap::<_, BTreeSet<_>>::new();
    reasons.into_iter().for_each(|(topic, why)| _ = unfit.entry(why).or_default().insert(topic));
    Ok(unfit)
}

async fn missing_rights(
    migration: &Migration<'_>,
    topics: &BTreeSet<String>,
    fence: &Fence,
) -> Result<Option<Failure>> {
    let source = &migration.source;
    let mut lacks =
        Vec::from_iter(source.abilities().await?.lacks().map(|(lack, _)| Finding::new(lack)));
    let denied = denied_writes(&source.client, &Vec::from_iter(topics.iter().cloned())).await;
    let denied = denied.map_err(|error| source.failure(error))?;
    let (fenced, closed): (Vec<_>, Vec<_>) =
        denied.iter().partition(|it| fence.denied.contains(*it));
    if !closed.is_empty() {
        lacks.push(Finding::new(format!(
            "this client lacks Write on the source's {}",
            some_of(closed)
        )));
    }
    let mut remedy =
        "Grant those rights, or remove the step. The cutover itself is done.".to_owned();
    if !fenced.is_empty() {
        lacks.push(Finding::new(format!(
            "only a super user passes the fence on {}",
            some_of(fenced)
        )));
        remedy = "Log in to the source as a super user. Or put `unfence_source` before this step, which lets every producer in again. Or remove the step: the cutover itself is done.".into();
    }
    let refusal = Failure::found("the source cannot be mirrored back").remedy(remedy);
    Ok((!lacks.is_empty()).then(|| refusal.findings(lacks)))
}

/// Waits until each partition has caught up, or has at least made progress. Returns how many there are.
async fn await_first_writes(
    migration: &Migration<'_>,
    topics: &BTreeSet<String>,
    timeout: Duration,
) -> Result<usize> {
    let (began, mut first_seen, mut meter) =
        (Instant::now(), BTreeMap::new(), migration.reporter.meter());
    loop {
        let back =
            migration.mirror_of(|topic| topics.contains(topic)).await?.unwrap_or_default().back;
        let mut waiting = Vec::new();
        for (partition, it) in &back {
            if let Some((offset, what)) = it.diverged_at.known().zip(it.error_message.as_ref()) {
                let finding =
                    Finding::at(partition, offset, what).coded(Code::WrittenAfterCut).acceptable();
                if !is_accepted(&migration.whole.accept, &finding) {
                    return Err(Failure::open(
                        "the source cannot have the same offsets",
                        vec![finding],
                    ));
                }
                continue;
            }
            let first = it
                .source_offset
                .known()
                .map(|now| *first_seen.entry(partition.clone()).or_insert(now));
            let has_moved = first.is_some_and(|first| first < it.source_offset);
            if it.error_message.is_some() || !(has_moved || it.lag() == Some(0)) {
                let why = it.error_message.as_deref().unwrap_or("has not begun");
                waiting.push(Finding::of_partition(partition, why));
            }
        }
        let listed: BTreeSet<_> = back.keys().map(|partition| &*partition.topic).collect();
        let unlisted = topics.iter().filter(|topic| !listed.contains(topic.as_str()));
        waiting.extend(unlisted.map(|topic| Finding::of_topic(topic, "is not mirrored back")));
        if waiting.is_empty() {
            return Ok(back.len());
        }
        if began.elapsed() > timeout {
            let message =
                format!("not every partition is mirrored back after {}", words::duration(timeout));
            return Err(Failure::found(message)
                .findings(waiting)
                .remedy("The brokers keep trying. Mend the cause, and run again."));
        }
        let all = back.len().max(waiting.len()) as i64;
        meter.update(all - waiting.len() as i64, all, waiting.first().map(|it| it.message.clone()));
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns once no broker writes these topics to the source. Without `only`, that is all topics.
pub(super) async fn stop(
    migration: &Migration<'_>,
    journal: &mut Journal,
    only: Option<BTreeSet<String>>,
) -> Result<()> {
    let is_chosen = |topic: &str| only.as_ref().is_none_or(|only| only.contains(topic));
    let ending: BTreeSet<_> =
        journal.history().mirrored_back.running().filter(|it| is_chosen(it)).cloned().collect();
    if ending.is_empty() {
        return Ok(());
    }
    let (destination, began) = (&migration.destination, Instant::now());
    if destination.can_mirror().await? {
        let topics = only.clone().map(Vec::from_iter);
        let request = StopMirrorBackRequest { mirror: migration.playbook.name.clone(), topics };
        let is_gone = |error: &ClientError| error.kind() == Some(ResponseError::ResourceNotFound);
        match destination.client.stop_mirror_back(&request).await {
            Err(error) if !is_gone(&error) => return Err(destination.failure(error)),
            _ => {}
        }
        while let Some(partition) =
            migration.mirror_of(is_chosen).await?.unwrap_or_default().back.keys().next()
        {
            if began.elapsed() > migration.playbook.patience.max(FENCE_TIMEOUT) {
                return Err(Failure::unfinished(format!(
                    "a broker still writes {partition} to the source"
                )));
            }
            sleep(ENDING_POLL_INTERVAL).await;
        }
    }
    note_gaps(migration, journal).await?;
    journal.record(Entry::MirrorBackEnded(ending))
}

/// Keeps what the brokers know of records that the source has missed, since the mirror may be deleted.
pub(super) async fn note_gaps(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let known = &journal.history().mirrored_back;
    if known.running().next().is_none() || !migration.destination.can_mirror().await? {
        return Ok(());
    }
    let (mut trimmed, mut compacted) = (known.trimmed.clone(), known.compacted.clone());
    for gap in migration.mirror_of(|_| true).await?.unwrap_or_default().gaps_back {
        let span = Span { from: gap.offsets.start, to: gap.offsets.end };
        let spans = if gap.is_trimmed { &mut trimmed } else { &mut compacted };
        spans.0.insert(TopicPartition::new(gap.topic, gap.partition), span);
    }
    if (&trimmed, &compacted) == (&known.trimmed, &known.compacted) {
        return Ok(());
    }
    journal.record(Entry::GapsMirroredBack { trimmed, compacted })
}

/// Has the source verify transactions again, unless another migration still mirrors back to it.
pub(super) async fn restore_verification(
    migration: &Migration<'_>,
    journal: &mut Journal,
) -> Result<()> {
    let Migration { source, destination, playbook, .. } = migration;
    if journal.history().suspension.is_some() && destination.can_mirror().await? {
        let (client, source_id) = (&destination.client, source.cluster_id().await?);
        let both = tokio::try_join!(client.list_mirrors(), client.describe_mirrors(None));
        let (listed, described) = both.map_err(|error| destination.failure(error))?;
        let needs_it = |other: &&MirrorListing| {
            other.name != playbook.name
                && other.source_cluster_id.as_ref() == Some(&source_id)
                && described.iter().any(|it| it.name == other.name && !it.mirrored_back.is_empty())
        };
        if let Some(other) = listed.iter().find(needs_it) {
            migration.reporter.warn(format!(
                "the source keeps {VERIFICATION}=false for the mirror {}; delete that dynamic config once it has ended",
                other.name
            ));
            return Ok(());
        }
    }
    source.restore_verification(journal).await
}

/// Ends it for a source that is no longer needed, and closes what it had opened there.
pub(super) async fn retire(
    migration: &Migration<'_>,
    journal: &mut Journal,
    mut outcome: Outcome,
) -> Result<Outcome> {
    let wave = migration.playbook.wave.as_ref();
    let (mut topics, mut fence) = promoted(journal.history(), wave);
    topics.retain(|topic| journal.history().mirrored_back.topics.contains_key(topic));
    if topics.is_empty() {
        return Ok(outcome);
    }
    stop(migration, journal, wave.map(|_| topics.clone())).await?;
    let source = &migration.source;
    restore_verification(migration, journal).await?;
    let gaps = fence::gaps(source, &fence).await?;
    fence.limited.retain(|topic, _| topics.contains(topic) && gaps.contains(topic));
    // It is planned anew, since the followers must be in sync and the topics' configs may have changed.
    let opened = fence.limited.into_keys().map(|topic| (topic, 0)).collect();
    let options = FenceOptions {
        method: FenceMethod::SizeLimit,
        allow_everyone: None,
        quiet_for: Duration::ZERO,
        timeout: FENCE_TIMEOUT,
    };
    let mut again = Fence::default();
    fence::plan(source, &opened, &options, &mut again).await?;
    fence::raise(source, &again, FENCE_TIMEOUT).await?;
    outcome.message += "; it is no longer mirrored back";
    Ok(outcome)
}

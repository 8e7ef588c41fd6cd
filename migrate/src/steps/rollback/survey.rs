//! Reads all that must go back, holds it against what the source takes, and chooses each
//! partition's way. That is done before anything is fenced, while a refusal costs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use ferry_client::{Isolation, Metadata};
use ferry_mirror::replay::{Logs, RemoteLog, Replay, ReplayError, Stretch};
use ferry_wire::{Offset, TopicPartition};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::deleted_keys;
use super::look::{AT_ONCE, Look};
use crate::clusters::log::{LogReader, SAMPLE, sample};
use crate::clusters::observe::rollback;
use crate::clusters::replay::failure;
use crate::clusters::{Cluster, Migration};
use crate::code::Code;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::{Bounds, History, Origin, Return};
use crate::judge::rollback::{Backlog, SourceAbilities, TopicLimits, Way, choose_way};
use crate::words::count;

/// Records go on ageing while they wait for their turn.
const COPY_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Survey {
    pub findings: Vec<Finding>,
    pub ways: BTreeMap<TopicPartition, Way>,
    /// Some replay has aborted records to write.
    pub has_aborted: bool,
    /// Their backlogs have empty offsets.
    with_gaps: BTreeSet<TopicPartition>,
}

struct Surveyor<'a> {
    migration: &'a Migration<'a>,
    look: &'a Look,
    history: &'a History,
    metadata: Metadata,
    abilities: SourceAbilities,
    /// A mirror fills these topics on the source.
    read_only: BTreeSet<String>,
}

/// One partition that goes back.
struct Subject<'a> {
    partition: &'a TopicPartition,
    back: &'a Return,
    old: Bounds,
    new: Bounds,
    limits: TopicLimits,
    /// The source's end before an earlier attempt wrote to it, if there was one.
    base: Option<Offset>,
}

pub async fn survey(migration: &Migration<'_>, look: &Look, history: &History) -> Result<Survey> {
    let source = &migration.source;
    let ((metadata, _), abilities, read_only) = tokio::try_join!(
        source.metadata_with_errors(),
        source.abilities(),
        rollback::read_only(source)
    )?;
    let surveyor = Surveyor { migration, look, history, metadata, abilities, read_only };
    let each = stream::iter(look.partitions()).map(async |(partition, back, old, new)| {
        let cutover = history.cutover_of(back.wave.as_ref());
        let base = cutover.and_then(|it| it.copy_back_from.as_ref()?.get(partition)).map(|it| it.0);
        let limits = look.limits(&partition.topic);
        surveyor.partition(&Subject { partition, back, old, new, limits, base }).await
    });
    let join = async |mut all: Survey, one: Survey| {
        all.findings.extend(one.findings);
        all.ways.extend(one.ways);
        all.has_aborted |= one.has_aborted;
        all.with_gaps.extend(one.with_gaps);
        Ok(all)
    };
    let mut survey = each.buffered(AT_ONCE).try_fold(Survey::default(), join).await?;
    survey.findings.extend(deleted_keys::find(migration, look, history, &survey.with_gaps).await?);
    Ok(survey)
}

impl Surveyor<'_> {
    async fn partition(&self, subject: &Subject<'_>) -> Result<Survey> {
        let &Subject { partition, back, old, new, ref limits, base } = subject;
        let mut found = Vec::new();
        let replicas =
            self.metadata.partition(partition).map(|it| (it.isr.len(), it.replicas.len()));
        let all = replicas.map_or(usize::MAX, |it| it.1);
        let can_replay = limits.against_replay(all).or(self.abilities.against_records()).is_none();
        let has_backlog = back.scanned.min(back.next) < new.written && back.next <= new.written;
        let resumed =
            if can_replay && has_backlog { self.resume(subject).await? } else { Ok(back.next) };

        let is_written_back =
            resumed.is_ok() && self.history.may_be_mirrored_back(&partition.topic);
        let is_unknown = self.look.assessment.work.fresh.contains(partition) && base.is_none();
        if is_unknown && !(is_written_back && back.origin == Origin::New) {
            found.extend(mistaken_log(self.migration, subject).await?);
        }
        // What the destination takes until it is fenced goes the same way.
        let unhindered = if can_replay { Way::Replay } else { Way::Produce { may_shift: false } };
        if !has_backlog {
            return Ok(Survey {
                findings: found,
                ways: [(partition.clone(), unhindered)].into(),
                ..Survey::default()
            });
        }

        if self.read_only.contains(&*partition.topic) {
            let what = "a mirror fills it on the source, so it takes no write; stop that mirror";
            found.push(Finding::of_partition(partition, what).coded(Code::NotReturned));
        }
        if let Some((in_sync, all)) = replicas.filter(|it| it.0 < it.1.min(limits.min_in_sync)) {
            let what = format!(
                "the source has {in_sync} of {all} replicas in sync, and min.insync.replicas is {}",
                limits.min_in_sync
            );
            found.push(Finding::of_partition(partition, what).coded(Code::TooFewReplicas));
        }
        let destination = &self.migration.destination;
        let from = *resumed.as_ref().unwrap_or(&back.next);
        let backlog = backlog(destination, subject, from).await?;
        let is_level = base.unwrap_or(old.written) == back.next && !back.has_shifted();
        let choose = |_| {
            choose_way(&self.abilities, limits, all, &backlog, is_level).map_err(|why| (from, why))
        };
        let mut way = resumed.and_then(choose);
        if backlog.is_suspect {
            let objections = objections(destination, subject, from, false).await?;
            let mut stays_behind = objections.iter().any(|it| it.code != Some(Code::HeadersLost));
            if backlog.has_aborted && way == Ok(Way::Replay) {
                stays_behind |=
                    !self::objections(destination, subject, from, true).await?.is_empty();
            }
            if stays_behind && way.is_ok() {
                way = Err((from, "the source would refuse some of its records".into()));
            }
            found.extend(objections);
        }
        if backlog.has_committed && !limits.keeps_times {
            let what =
                "the source would stamp these records anew, by LogAppendTime or an old format";
            found.push(Finding::at(partition, from, what).coded(Code::TimestampsChanged));
        }
        let way = way.unwrap_or_else(|(offset, why)| {
            // The stop's markers alone need not go back: the source's coordinator writes its own.
            let only_the_seal =
                !backlog.has_committed && backlog.longest_gap == 0 && old.stable < back.cut;
            if !only_the_seal {
                let what = format!("cannot go back at the same offsets: {why}");
                found.push(Finding::at(partition, offset, what).coded(Code::OffsetsShifted));
            }
            Way::Produce { may_shift: !only_the_seal }
        });
        if way != Way::Replay && base.is_some_and(|base| base < old.start) {
            let what = "the source has deleted what an earlier rollback may have copied, so records could go back twice";
            found.push(Finding::at(partition, old.start, what).coded(Code::CopiedTwice));
        }
        let has_aborted = backlog.has_aborted && way == Way::Replay;
        let with_gaps = BTreeSet::from_iter((backlog.longest_gap > 0).then(|| partition.clone()));
        Ok(Survey {
            findings: found,
            ways: [(partition.clone(), way)].into(),
            has_aborted,
            with_gaps,
        })
    }

    /// Gives the offset at which a replay would go on, or where and why none can.
    async fn resume(
        &self,
        subject: &Subject<'_>,
    ) -> Result<std::result::Result<Offset, (Offset, String)>> {
        let &Subject { partition, back, old, .. } = subject;
        if let Some(span) = back.foreign.first() {
            return Ok(Err((
                span.from,
                "the source has taken records of its own from here".into(),
            )));
        }
        if back.has_shifted() || back.scanned > back.next {
            return Ok(Err((back.next, "the source has other records at these offsets".into())));
        }
        let Migration { source, destination, .. } = self.migration;
        let destination = &RemoteLog(&destination.client, partition);
        let logs = Logs { source: &source.client, partition, destination, cut: back.scanned };
        match Replay::resume_at(&logs, old.start..old.written, old.stable, Instant::now()).await {
            Ok(replay) => Ok(Ok(replay.next())),
            Err(ReplayError::Diverged(it)) => Ok(Err((it.offset, it.what))),
            Err(error @ ReplayError::OpenTransaction(offset)) => {
                Ok(Err((offset, format!("{error}; wait until it has timed out"))))
            }
            Err(error) => Err(failure(partition, error)),
        }
    }
}

/// Reads only the batches' headers.
async fn backlog(cluster: &Cluster, subject: &Subject<'_>, mut next: Offset) -> Result<Backlog> {
    let &Subject { partition, new, ref limits, .. } = subject;
    // A transaction that is open may end either way.
    let is_open = new.stable < new.end;
    let mut backlog = Backlog {
        has_committed: is_open,
        has_aborted: is_open,
        has_markers: is_open,
        longest_gap: 0,
        is_suspect: is_open,
    };
    let mut covered = next;
    while next < new.stable {
        let stretch = Stretch::read(&RemoteLog(&cluster.client, partition), next).await;
        let stretch = stretch.map_err(|error| failure(partition, error))?;
        for stored in &stretch.batches {
            let batch = stored.batch();
            let inside =
                batch.next_offset() - batch.base_offset() - i64::from(batch.record_count());
            backlog.longest_gap =
                backlog.longest_gap.max(batch.base_offset() - covered).max(inside);
            covered = batch.next_offset();
            backlog.has_markers |= batch.is_control();
            backlog.has_aborted |= stored.is_aborted;
            backlog.has_committed |= !batch.is_control() && !stored.is_aborted;
            backlog.is_suspect |=
                !batch.is_control() && limits.may_object(&batch, SystemTime::now());
        }
        if stretch.end == next {
            break;
        }
        next = stretch.end;
    }
    backlog.longest_gap = backlog.longest_gap.max(next - covered);
    Ok(backlog)
}

async fn objections(
    cluster: &Cluster,
    subject: &Subject<'_>,
    from: Offset,
    with_aborted: bool,
) -> Result<Vec<Finding>> {
    let &Subject { partition, new: bounds, ref limits, .. } = subject;
    let from = from.max(bounds.start);
    let by = SystemTime::now() + COPY_TIME;
    let mut found = BTreeMap::new();
    // A transaction that is open may yet commit.
    let undecided = if with_aborted { from } else { from.max(bounds.stable) };
    for mut log in [
        LogReader::new(cluster, partition, Isolation::ReadCommitted, from, undecided),
        LogReader::new(cluster, partition, Isolation::ReadUncommitted, undecided, bounds.end),
    ] {
        while let Some(chunk) = log.chunk().await? {
            for record in chunk.records().iter().flatten() {
                if let Some((code, what)) = limits.objection(&record, SystemTime::now(), by) {
                    found.entry(code).or_insert((record.offset, what, 0)).2 += 1;
                }
            }
        }
    }
    let findings = found.into_iter().map(|(code, (offset, what, all))| {
        let all = count(all, "such record");
        Finding::at(partition, offset, format!("this record {what} ({all})")).coded(code)
    });
    Ok(findings.collect())
}

/// Ids do not always show that a topic was made again, or that it was once mirrored. Records do.
async fn mistaken_log(migration: &Migration<'_>, subject: &Subject<'_>) -> Result<Option<Finding>> {
    let &Subject { partition, back, old, new, .. } = subject;
    let start = old.start.max(new.start);
    let end = old.end.min(new.end);
    let (from, to) = match back.origin {
        Origin::Promoted => (start.max(end.min(back.cut) + -SAMPLE), end.min(back.cut)),
        Origin::New => (start, end.min(start + SAMPLE)),
        Origin::Replaced => return Ok(None),
    };
    let sample = |cluster| sample(cluster, partition, from, to);
    let (old, new) = tokio::try_join!(sample(&migration.source), sample(&migration.destination))?;
    let mut shared = old.values().filter_map(|it| Some((it, new.get(&it.offset)?)));
    Ok(if back.origin == Origin::Promoted {
        let what = "the two clusters differ here, before the cut, so one has made the topic again";
        let differing = shared.find(|(old, new)| old != new);
        differing.map(|(it, _)| Finding::at(partition, it.offset, what).coded(Code::TopicReplaced))
    } else {
        let what = "both clusters have this record, but nothing says where the copy ended, so \
                    records would go back twice";
        let equal = shared.next().filter(|(old, new)| old == new);
        equal.map(|(it, _)| Finding::at(partition, it.offset, what).coded(Code::CopiedTwice))
    })
}

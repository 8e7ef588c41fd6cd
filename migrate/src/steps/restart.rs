//! Mirrors a wave again after its rollback.
//!
//! The rollback wrote the destination's records to the source at other offsets. So each log on the
//! destination is cut back to where the two were the same, and copied on from there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_client::Metadata;
use ferry_wire::mirror::{VouchedLog, VouchedTopic};
use ferry_wire::{Offset, TopicId, TopicPartition};
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;

use super::fence::freeze;
use super::{mirror, verify, wait};
use crate::clusters::log::{SAMPLE, sample};
use crate::clusters::{Migration, fence};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{
    Bounds, ByPartition, Entry, History, Journal, OffsetRun, Origin, Position, Positions, Return,
    Turn, position,
};
use crate::judge::is_accepted;
use crate::playbook::{Action, Filter, Step, VERIFY_DATA_TIMEOUT};
use crate::words::count;

const LIFT_TIMEOUT: Duration = Duration::from_secs(60);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const SAMPLES_AT_ONCE: usize = 16;

/// Takes the journal's current wave from rolled back to as it was before its first step.
pub async fn restart(whole: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let wave = journal.history().wave.clone();
    let topics = journal.history().topics_of(&wave).into_iter().map(str::to_owned).collect();
    let logs = RestartedLogs::look(whole, journal.history(), topics).await?;
    if !logs.topics.is_empty() {
        logs.refuse_losses(whole, journal.history()).await?;
        if journal.history().cutover().restart.is_none() {
            let positions = logs.stray_positions(whole, journal.history()).await?;
            journal.record(Entry::RestartDecided { positions })?;
        }
        if let Some(positions) = &journal.history().cutover().restart {
            whole.destination.commit(positions).await?;
        }
        provide_mirror(whole, journal).await?;
        let _turn = journal.turn(Turn::Mirror).await?;
        logs.start(whole, journal.history()).await?;
        let topics = count(logs.topics.len(), "topic");
        whole.reporter.note(format!("mirroring {topics} again, from where the clusters parted"));
    }

    // The mirror keeps writers out from here on, and has given each topic the source's size limit.
    let in_place = journal.history().cutover().destination_fence.clone().unwrap_or_default();

    fence::lift(&whole.destination, &in_place, LIFT_TIMEOUT).await?;
    let to = journal.history().steps_kept(wave.as_ref(), whole.playbook);
    journal.record(Entry::Restarted { to })
}

/// Brings the copy of this part up to date, where the steps before the waves no longer vouch for
/// it.
pub async fn catch_up(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    let history = journal.history();
    let playbook = migration.playbook;
    let restarted = history.restarted.iter().filter(|topic| playbook.topics.matches(topic));
    let restarted: BTreeSet<_> = restarted.cloned().collect();
    // A wave that was added for late topics may find the mirror stopped, or deleted.
    let is_late = playbook.wave.is_some()
        && playbook.steps_of(playbook.wave.as_deref()).any(|step| step.action.needs_a_copy())
        && history.part(None).progress.last("discover_topics").is_some()
        && !history.cutover().progress.has_begun()
        && migration.mirror_if_any().await?.is_none_or(|it| it.partitions.is_empty());
    if restarted.is_empty() && !is_late {
        return Ok(());
    }
    if !restarted.is_empty() || history.has_done("delete_mirror") {
        provide_mirror(&migration.for_part(migration.whole), journal).await?;
    }
    wait::until_caught_up(migration, CATCH_UP_TIMEOUT).await?;
    migration.refresh_mirror(None).await?;
    // A wave's own comparison may be in its pause, and counts on this one.
    let deep_of = |step: &Step| match step.action {
        Action::VerifyData { deep, .. } => Some(deep),
        _ => None,
    };
    let deep = playbook.leading_steps().iter().filter_map(deep_of).max();
    if let Some(deep) = deep.filter(|_| playbook.wave.is_some()) {
        let compared = verify::data(migration, journal, deep, VERIFY_DATA_TIMEOUT).await?;
        migration.reporter.note(compared.message);
    }
    journal.record(Entry::CaughtUp(restarted))
}

/// Makes the mirror again if it has been deleted, and keeps it from copying other waves' fences.
async fn provide_mirror(whole: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    if whole.listing().await?.is_none() {
        whole.reporter.note(mirror::create_mirror(whole, journal.history()).await?.message);
        whole.mirror().await?;
    }
    freeze(whole, journal).await
}

/// The logs that are to be cut back, on both sides.
struct RestartedLogs {
    /// The destination has these topics of the wave, and does not mirror them yet.
    topics: BTreeSet<String>,
    source: Metadata,
    destination: Metadata,
    old: ByPartition<Bounds>,
    new: ByPartition<Bounds>,
    /// Where the source has other records than the rollback left there.
    rewritten: BTreeSet<TopicPartition>,
}

impl RestartedLogs {
    async fn look(
        migration: &Migration<'_>,
        history: &History,
        mut topics: BTreeSet<String>,
    ) -> Result<Self> {
        let mirror = migration.mirror_of(|_| false).await?.unwrap_or_default();
        let mirrored: BTreeSet<_> = mirror.other_topics.iter().collect();
        let (source, destination) =
            tokio::try_join!(migration.source.metadata(), migration.destination.metadata())?;
        topics.retain(|it| destination.topics.contains_key(it) && !mirrored.contains(it));
        let partitions = |side: &Metadata| -> Vec<_> {
            topics.iter().flat_map(|topic| side.partitions_of(topic)).collect()
        };
        let old = migration.source.bounds(&partitions(&source)).await?;
        let new = migration.destination.bounds(&partitions(&destination)).await?;
        let logs = Self { topics, source, destination, old, new, rewritten: BTreeSet::new() };
        let each = stream::iter(logs.new.keys()).map(async |partition| {
            let is_rewritten = logs.is_rewritten(migration, partition, history).await?;
            Ok::<_, Failure>(Vec::from_iter(is_rewritten.then(|| partition.clone())))
        });
        let rewritten = each.buffered(SAMPLES_AT_ONCE).try_concat().await?;
        Ok(Self { rewritten: rewritten.into_iter().collect(), ..logs })
    }

    /// An old source has no topic ids, and a topic that was made again may have grown as long. So
    /// this compares the last records before the cut, and the last that went back.
    async fn is_rewritten(
        &self,
        migration: &Migration<'_>,
        partition: &TopicPartition,
        history: &History,
    ) -> Result<bool> {
        let (Some(back), Some(old)) = (self.returned(partition, history), self.old.get(partition))
        else {
            return Ok(false);
        };
        let copied = OffsetRun { destination: Offset(0), source: Offset(0), count: back.cut.0 };
        let copied = (back.origin == Origin::Promoted).then_some((copied, true));
        // A record that went back may have been given a new time.
        let returned = back.runs.last().map(|run| (*run, false));
        for (run, has_same_times) in copied.into_iter().chain(returned) {
            let new = self.new[partition];
            let shift = run.source - run.destination;
            let to = (run.destination + run.count).min(new.end).min(old.end + -shift);
            let from = (to + -SAMPLE).max(run.destination).max(new.start).max(old.start + -shift);
            let (ours, theirs) = tokio::try_join!(
                sample(&migration.destination, partition, from, to),
                sample(&migration.source, partition, from + shift, to + shift)
            )?;
            let mut pairs =
                ours.values().filter_map(|it| Some((it, theirs.get(&(it.offset + shift))?)));
            if pairs.any(|(a, b)| a.content != b.content || (has_same_times && a.time != b.time)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fails unless the source has every record that the restart removes, and nobody reads them.
    async fn refuse_losses(&self, migration: &Migration<'_>, history: &History) -> Result<()> {
        let (gone, shared): (Vec<_>, Vec<_>) =
            self.topics.iter().partition(|topic| !self.source.topics.contains_key(*topic));
        let what = "the source no longer shows it, and the destination still has its copy";
        let vanished = gone.iter().map(|it| Finding::of_topic(it, what).coded(Code::TopicVanished));
        let mut found: Vec<_> = vanished.collect();

        let names = shared.iter().map(|topic| topic.as_str()).collect();
        let readers = migration.destination.readers_of(&names).await?;
        let readers = readers.iter().map(|it| it.finding(&migration.destination));
        let mut waivable: Vec<_> = readers.map(|it| it.coded(Code::StillConsumed)).collect();
        for (partition, new) in
            self.new.iter().filter(|(partition, _)| names.contains(&*partition.topic))
        {
            let back = self.returned(partition, history);
            let next = back.map_or(new.start, |it| it.next.max(new.start));
            if next < new.written {
                let size = count(new.written - next, "offset");
                let what =
                    format!("the destination has {size} from here that no rollback has taken back");
                found.push(Finding::at(partition, next, what).coded(Code::NotReturned));
            } else if let Some((offset, what)) =
                back.and_then(|it| self.lacking(partition, it, history))
            {
                waivable.push(Finding::at(partition, offset, what).coded(Code::OnlyOnDestination));
            }
        }
        waivable.retain(|finding| !is_accepted(&migration.playbook.accept, finding));
        found.extend(waivable.into_iter().map(Finding::acceptable));
        if found.is_empty() {
            return Ok(());
        }
        Err(Failure::open("it is not safe to mirror these topics again", found))
    }

    /// How the log that the destination has now was copied back.
    fn returned<'a>(&self, partition: &TopicPartition, history: &'a History) -> Option<&'a Return> {
        let id = self.destination.topics[&*partition.topic].id.map(|id| id.to_string());
        history.returned.partitions.get(partition).filter(|it| it.topic_id == id)
    }

    /// Where the destination has records that the source lacks, though the rollback has ended.
    fn lacking(
        &self,
        partition: &TopicPartition,
        back: &Return,
        history: &History,
    ) -> Option<(Offset, String)> {
        let new = self.new[partition];
        if new.start >= new.written {
            return None;
        }
        let given_up: i64 = back.given_up.values().sum();
        if given_up > 0 {
            let records = count(given_up, "record");
            return Some((back.cut, format!("{records} after here did not go back as they were")));
        }
        let then = history.cutover().agreed.topic_ids.get(&*partition.topic);
        let now = self.source.topics[&*partition.topic].id.map(|id| id.to_string());
        let ids = then.and_then(|it| it.source.as_ref()).zip(now);
        let is_replaced =
            back.origin == Origin::Promoted && ids.is_some_and(|(then, now)| *then != now);
        let reached = back.runs.last().map_or(back.cut, |run| run.source + run.count);
        let is_short = self.old.get(partition).is_none_or(|old| old.written < reached);
        let what = "the source was made again or cut short, and lacks records from here";
        (is_replaced || is_short || self.rewritten.contains(partition))
            .then(|| (new.start, what.to_owned()))
    }

    /// The destination's positions past the cut that the mirror will not replace with the source's.
    async fn stray_positions(
        &self,
        migration: &Migration<'_>,
        history: &History,
    ) -> Result<Positions> {
        let topics = Filter::of_names(self.topics.iter().map(String::as_str))
            .map_err(Failure::unfinished)?;
        let (synced, all) = tokio::try_join!(
            migration.source.positions(&migration.playbook.groups, &topics),
            migration.destination.all_positions(&topics)
        )?;
        let mut stray = Positions::new();
        for (group, positions) in all {
            let shifted = positions.iter().filter_map(|(partition, Position(offset))| {
                let shifted = history.returned.partitions.get(partition)?.position(*offset);
                let is_stray = shifted != *offset && position(&synced, &group, partition).is_none();
                is_stray.then(|| (partition.clone(), Position(shifted)))
            });
            let shifted = ByPartition(BTreeMap::from_iter(shifted));
            if !shifted.is_empty() {
                stray.insert(group, shifted);
            }
        }
        Ok(stray)
    }

    fn vouch(&self, partition: &TopicPartition, history: &History) -> VouchedLog {
        let back = self.returned(partition, history);
        let end = self.new[partition].written;
        let lacking = back.and_then(|it| self.lacking(partition, it, history));
        let cut = back.filter(|it| it.origin == Origin::Promoted).map_or(Offset(0), |it| it.cut);
        let cut = lacking.as_ref().map_or(cut, |(from, _)| cut.min(*from));
        VouchedLog { cut: cut.min(end), end, is_on_source: lacking.is_none() }
    }

    /// The destination refuses if a log has changed since [`Self::look`], so that only what
    /// [`Self::refuse_losses`] has judged is cut.
    async fn start(&self, migration: &Migration<'_>, history: &History) -> Result<()> {
        let topics = self.topics.iter().map(|name| {
            let partitions = self.destination.partitions_of(name).into_iter();
            VouchedTopic {
                name: name.clone(),
                topic_id: self.destination.topics[name].id.unwrap_or(TopicId::NONE),
                logs: partitions.map(|partition| self.vouch(&partition, history)).collect(),
            }
        });
        let destination = &migration.destination;
        let mirror = &migration.playbook.name;
        let started = destination.patient().restart_mirror(mirror, topics.collect()).await;
        let started = started.map_err(|error| match error.kind() {
            Some(ResponseError::TopicAlreadyExists) => Failure::found(error)
                .remedy("Stop whatever uses these topics on the destination, and run this again."),
            _ => destination.failure(error),
        })?;
        started.warnings.iter().for_each(|warning| migration.reporter.warn(warning));
        Ok(())
    }
}

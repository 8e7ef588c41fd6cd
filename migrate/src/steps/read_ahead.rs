//! Compares records while a step waits, so that the next `verify_data` has only the tail.
//!
//! It passes only what is equal as bytes, and reports nothing. Whatever else it meets, an error
//! too, is still there for `verify_data` to find.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use ferry_wire::{Offset, TopicPartition};
use tokio::time::{Instant, sleep};

use super::{evidence, workers};
use crate::clusters::Migration;
use crate::clusters::records::{Comparison, Fetchers, Method, pause_after_look};
use crate::clusters::workers::Results;
use crate::failure::Result;
use crate::journal::{ByPartition, Compared, Entry, Journal};
use crate::judge::Pair;
use crate::playbook::{Action, Step};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
/// The pause grows to this as the wait goes on.
const USUAL_PAUSE: Duration = Duration::from_secs(3);
/// Then the copy's lag is looked at again.
const LONGEST_PASS: Duration = Duration::from_secs(10);
/// A partition that needs more than bytes is tried again after this long.
const REST_TIME: Duration = Duration::from_secs(60);
/// A wait may last weeks, so entries in the journal come at intervals that double between these.
const KEEP_INTERVALS: [Duration; 2] = [Duration::from_secs(10), Duration::from_hours(6)];

/// Dropping it writes its progress to the journal.
pub struct ReadAhead<'a> {
    migration: &'a Migration<'a>,
    folder: PathBuf,
    /// The step holds the run's handle, so this is a second one.
    journal: Option<Journal>,
    fetchers: Fetchers,
    results: Option<Results>,
    /// What the journal lacks, with the marks of the copies that were read.
    unkept: BTreeMap<TopicPartition, (String, Compared)>,
    resting: BTreeMap<TopicPartition, Instant>,
    /// The source's ends at the last look.
    source_ends: BTreeMap<TopicPartition, Offset>,
    lag_at_last_pass: i64,
}

impl<'a> ReadAhead<'a> {
    /// Returns `None` unless `step` waits, and a `verify_data` among `steps` gains by a head start.
    pub fn beside<'s>(
        step: &Step,
        steps: impl Iterator<Item = &'s Step>,
        migration: &'a Migration<'a>,
        journal: &Journal,
    ) -> Option<Self> {
        use Action::{VerifyData, WaitForClients, WaitForLag, WaitForZeroLag};
        let waits = step.action.hands_over()
            || matches!(
                step.action,
                WaitForLag { .. } | WaitForZeroLag { .. } | WaitForClients { .. }
            );
        let shares_topics =
            |it: &&Step| it.wave == step.wave || it.wave.is_none() || step.wave.is_none();
        let coming =
            Vec::from_iter(steps.filter(|it| it.number >= step.number).filter(shares_topics));
        let next = coming.iter().position(|it| matches!(it.action, VerifyData { .. }))?;
        // A first comparison that follows a question or a hook is meant to see what that has done.
        let history = journal.history();
        let is_allowed = history.has_done("verify_data")
            || !coming[..next].iter().any(|it| it.action.hands_over());
        (waits && is_allowed && history.stop().is_none()).then(|| Self {
            migration,
            folder: journal.folder().to_owned(),
            journal: None,
            fetchers: Fetchers::new(migration),
            results: None,
            unkept: BTreeMap::new(),
            resting: BTreeMap::new(),
            source_ends: BTreeMap::new(),
            lag_at_last_pass: i64::MAX,
        })
    }

    pub async fn follow(&mut self) -> Infallible {
        let began = Instant::now();
        let [first_keep, longest_keep] = KEEP_INTERVALS;
        let mut keep_at = began + first_keep;
        let mut pause = SHORTEST_PAUSE;
        loop {
            sleep(pause).await;
            pause = self.pass().await.unwrap_or(USUAL_PAUSE);
            if !pause.is_zero() {
                pause = pause.max((began.elapsed() / 10).clamp(SHORTEST_PAUSE, USUAL_PAUSE));
            }
            if Instant::now() > keep_at {
                self.keep();
                keep_at = Instant::now() + began.elapsed().min(longest_keep);
            }
        }
    }

    /// Returns the least pause before the next pass, which is zero if this one was cut short.
    async fn pass(&mut self) -> Result<Duration> {
        let migration = self.migration;
        let began = Instant::now();
        let mut marks = migration.mirror_if_any().await?.unwrap_or_default().marks;
        if marks.is_empty() || self.has_workers().await? {
            return Ok(pause_after_look(began.elapsed()));
        }
        let journal = match &mut self.journal {
            Some(journal) => journal,
            none => none.insert(Journal::open(&self.folder, &migration.playbook.name)?),
        };
        journal.enter(&migration.playbook.wave);
        journal.refresh()?;
        migration.identify(journal.history(), true).await?;
        evidence::remember_copies(&marks, journal)?;

        let history = journal.history();
        self.resting.retain(|_, since| since.elapsed() < REST_TIME);
        self.unkept.retain(|partition, (mark, _)| history.copies.get(partition) == Some(mark));
        marks.retain(|it, _| {
            !history.differences.contains_key(it) && !self.resting.contains_key(it)
        });
        let mut progress = history.compared.clone();
        if let Some(results) = &mut self.results {
            results.refresh().await?;
            progress.0.extend(workers::news_of(results, history, |_| true).0);
        }
        let own = self.unkept.iter().map(|(partition, (_, own))| (partition.clone(), *own));
        progress.0.extend(own);
        let pairs = migration.mirrored_pairs(&Vec::from_iter(marks.keys().cloned())).await;
        if !self.copy_has_room(&pairs) {
            return Ok(pause_after_look(began.elapsed()));
        }
        let method = Method { decodes: false, trails: true, ..Method::WHOLE };
        let mut comparison =
            Comparison::plan(migration, &self.fetchers, &pairs, &progress, method).await?;
        let look = began.elapsed();
        loop {
            let has_ended = comparison.advance().await?;
            self.take_in(&mut comparison, &marks);
            if has_ended {
                return Ok(pause_after_look(look));
            }
            if began.elapsed() > look + LONGEST_PASS.max(pause_after_look(look)) {
                return Ok(Duration::ZERO);
            }
        }
    }

    async fn has_workers(&mut self) -> Result<bool> {
        let Migration { destination, playbook, .. } = self.migration;
        if self.results.is_none() {
            self.results = Results::open(destination, &playbook.name).await?;
        }
        Ok(self.results.is_some() && self.migration.count_workers().await? > 0)
    }

    /// The proof shares the source's link and its quota with the copy, and must not starve that.
    /// So it reads only while the copy keeps up or gains.
    fn copy_has_room(&mut self, pairs: &BTreeMap<TopicPartition, Pair>) -> bool {
        let ends = pairs.iter().map(|(partition, pair)| (partition.clone(), pair.source.end));
        let before = std::mem::replace(&mut self.source_ends, ends.collect());
        let keeps_up = (pairs.iter()).all(|(partition, pair)| {
            before.get(partition).is_none_or(|it| pair.destination.end >= *it)
        });
        let lags = pairs.values().map(|pair| pair.source.end - pair.destination.end);
        let lag = lags.fold(0, i64::saturating_add);
        let has_room = keeps_up || lag <= self.lag_at_last_pass;
        if has_room {
            self.lag_at_last_pass = lag;
        }
        has_room
    }

    fn take_in(&mut self, comparison: &mut Comparison, marks: &BTreeMap<TopicPartition, String>) {
        for (partition, compared) in comparison.take_progress().0 {
            self.unkept.insert(partition.clone(), (marks[&partition].clone(), compared));
        }
        let differing = comparison.differences.drain(..).filter_map(|it| it.topic_partition());
        let left = differing.chain(comparison.left.drain(..));
        self.resting.extend(left.map(|partition| (partition, Instant::now())));
    }

    /// If this fails, only time is lost, and the step's own next entry fails as well.
    fn keep(&mut self) {
        let Some(journal) = self.journal.as_mut().filter(|_| !self.unkept.is_empty()) else {
            return;
        };
        let unkept = std::mem::take(&mut self.unkept);
        drop(journal.decide(|history| {
            let current =
                unkept.into_iter().filter(|(at, (mark, _))| history.copies.get(at) == Some(mark));
            let progress =
                ByPartition::from_iter(current.map(|(at, (_, compared))| (at, compared)));
            Ok(Some(Entry::DataCompared(progress)))
        }));
    }
}

impl Drop for ReadAhead<'_> {
    fn drop(&mut self) {
        self.keep();
    }
}

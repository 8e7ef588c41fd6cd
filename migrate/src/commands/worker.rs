//! `migrate worker`: compares a share of the mirrored partitions, for a run on any machine.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::job::Job;
use super::signals::interruption;
use crate::clusters::Migration;
use crate::clusters::records::{Comparison, Fetchers, Method, Witness, pause_after_look};
use crate::clusters::workers::{Membership, Results, SHARES, WorkerResult, share_of};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{ByPartition, Compared, History};
use crate::judge::differences_found;
use crate::report::Reporter;
use crate::steps::Outages;
use crate::words::count;

/// A worker that dies loses no more than this.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const NOTE_INTERVAL: Duration = Duration::from_secs(60);

type Marks = BTreeMap<TopicPartition, String>;

pub async fn worker(job: &Job, reporter: &Reporter) -> Result<()> {
    let migration = Migration::new(&job.playbook, reporter);
    migration.announce();
    let mut started = None;
    let work = async {
        let prepare = async || {
            migration.refuse_other_clusters(&History::default()).await?;
            Results::create(&migration.destination, &job.playbook.name).await
        };
        let results = Outages::new(job.playbook.patience, reporter).repeat(prepare).await?;
        started.insert(Worker::new(&migration, results)?).work().await
    };
    let ended = tokio::select! {
        biased;
        caught = interruption() => caught,
        ended = work => ended,
    };
    let Some(Worker { membership, records, differences, .. }) = started else { return ended };
    membership.leave().await;
    ended?;
    reporter.note(format!(
        "this worker has ended, and found {} equal; only `migrate run` speaks for the whole",
        count(records, "record")
    ));
    if differences.is_empty() {
        return Ok(());
    }
    let failure = differences_found(differences.into_values().map(|(_, it)| it).collect());
    Err(Failure { findings: Vec::new(), ..failure })
}

struct Worker<'a> {
    migration: &'a Migration<'a>,
    membership: Membership,
    results: Results,
    fetchers: Fetchers,
    /// The shares that it has last said it has.
    shares: BTreeSet<i32>,
    has_seen_mirror: bool,
    /// How many records it has found equal, and how many when it last said so.
    records: u64,
    noted: Option<(u64, Instant)>,
    /// It does not read these again, unless their copies get other marks.
    differences: BTreeMap<TopicPartition, (String, Finding)>,
}

impl<'a> Worker<'a> {
    fn new(migration: &'a Migration<'a>, results: Results) -> Result<Self> {
        Ok(Self {
            migration,
            membership: Membership::join(migration)?,
            results,
            fetchers: Fetchers::new(migration),
            shares: BTreeSet::new(),
            has_seen_mirror: false,
            records: 0,
            noted: None,
            differences: BTreeMap::new(),
        })
    }

    /// Returns once the mirror has been stopped or deleted.
    async fn work(&mut self) -> Result<()> {
        let Migration { playbook, reporter, .. } = self.migration;
        if self.migration.listing().await?.is_none() {
            reporter.note(format!("waiting for `migrate run` to make mirror `{}`", playbook.name));
        }
        loop {
            let pass = async || self.pass().await;
            match Outages::new(playbook.patience, reporter).repeat(pass).await? {
                Some(look) => sleep(pause_after_look(look).max(SHORTEST_PAUSE)).await,
                None => break,
            }
        }
        reporter.note("the mirror copies nothing any more");
        Ok(())
    }

    /// Compares what the copy has now. Returns how long it took to find out what that is, or `None`
    /// if there will be no more.
    async fn pass(&mut self) -> Result<Option<Duration>> {
        let migration = self.migration;
        let began = Instant::now();
        let shares = self.take_shares()?;
        let Some(mirror) = migration.mirror_if_any().await? else {
            return Ok((!self.has_seen_mirror).then(|| began.elapsed()));
        };
        self.has_seen_mirror = true;
        if mirror.is_stopping {
            return Ok(None);
        }
        let mut marks = mirror.marks;
        marks.retain(|partition, mark| {
            shares.contains(&share_of(partition))
                && self.differences.get(partition).is_none_or(|(then, _)| then != mark)
        });
        if marks.is_empty() {
            return Ok(Some(began.elapsed()));
        }
        migration.refuse_other_clusters(&History::default()).await?;
        // The results are read first, so that none is ahead of the logs' ends.
        self.results.refresh().await?;
        let known = marks.iter().filter_map(|(partition, mark)| {
            Some((partition.clone(), self.results.get(partition, mark)?.compared))
        });
        let progress = ByPartition::from_iter(known);
        let pairs = migration.mirrored_pairs(&Vec::from_iter(marks.keys().cloned())).await;
        let witness = if migration.playbook.is_deep() { Witness::All } else { Witness::None };
        let method = Method { trails: true, witness, ..Method::WHOLE };
        let comparison =
            Comparison::plan(migration, &self.fetchers, &pairs, &progress, method).await?;
        let look = began.elapsed();
        self.compare(comparison, progress, &marks).await?;
        self.note_count();
        Ok(Some(look))
    }

    fn take_shares(&mut self) -> Result<BTreeSet<i32>> {
        let shares = self.membership.shares()?;
        if !shares.is_empty() && shares != self.shares {
            let number = shares.len();
            self.migration.reporter.note(format!("taking {number} of the {SHARES} shares"));
            self.shares.clone_from(&shares);
        }
        Ok(shares)
    }

    /// Ends early if the group shares the work out anew.
    async fn compare(
        &mut self,
        mut comparison: Comparison,
        mut progress: ByPartition<Compared>,
        marks: &Marks,
    ) -> Result<()> {
        let reporter = self.migration.reporter;
        let mut meter = reporter.meter();
        let mut unpublished = BTreeMap::new();
        let mut published_at = Instant::now();
        loop {
            let has_ended = comparison.advance().await? || self.membership.shares()? != self.shares;
            for (partition, compared) in comparison.take_progress().0 {
                let before = progress.0.insert(partition.clone(), compared).unwrap_or_default();
                self.records += compared.equal.saturating_sub(before.equal);
                let mark = marks[&partition].clone();
                unpublished.insert(partition, WorkerResult { mark, compared, differs: false });
            }
            for finding in comparison.differences.drain(..) {
                let Some(partition) = finding.topic_partition() else { continue };
                let finding = finding.coded(Code::RecordsDiffer);
                reporter.findings(std::slice::from_ref(&finding));
                let mark = marks[&partition].clone();
                self.differences.insert(partition.clone(), (mark.clone(), finding));
                let compared = progress.get(&partition).copied().unwrap_or_default();
                unpublished.insert(partition, WorkerResult { mark, compared, differs: true });
            }
            if has_ended || published_at.elapsed() > PUBLISH_INTERVAL {
                self.results.publish(std::mem::take(&mut unpublished)).await?;
                published_at = Instant::now();
            }
            if has_ended {
                return Ok(());
            }
            let (done, total) = comparison.extent(&progress);
            meter.update(done, total, None);
        }
    }

    fn note_count(&mut self) {
        let is_due = match self.noted {
            Some((records, at)) => self.records > records && at.elapsed() > NOTE_INTERVAL,
            None => self.records > 0,
        };
        if is_due {
            self.noted = Some((self.records, Instant::now()));
            let records = count(self.records, "record");
            self.migration.reporter.note(format!("has found {records} equal so far"));
        }
    }
}

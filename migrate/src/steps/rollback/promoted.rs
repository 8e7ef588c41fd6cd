//! Undoes promotions: fences the destination, and brings its records and positions back.

use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::look::{Look, Rollback};
use super::survey::{Survey, survey};
use super::{obstacles, offset_map};
use crate::clusters::fence;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Entry, Fence, Journal};
use crate::judge::{Topics, partitions_of};
use crate::playbook::{FenceMethod, FenceOptions, Side};
use crate::steps::fence::unfence_source;
use crate::steps::mirror_back;

const QUIET_FOR: Duration = Duration::from_secs(1);
const FENCE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Rollback<'_> {
    /// `begin` is called before each change that is made ahead of the fence, and before the fence.
    pub async fn undo_promotions(
        &mut self,
        journal: &mut Journal,
        state_dir: &Path,
        begin: &impl Fn(&mut Journal),
    ) -> Result<()> {
        let (look, survey) = self.clear_the_way(journal, begin).await?;
        self.swap_fences(&look, journal, begin).await?;

        let look = self.look(journal.history()).await?;
        self.refuse(&look, look.assessment.work.obstacles.clone())?;
        let source = &self.migration.source;
        let copied = async {
            if survey.has_aborted {
                source.suspend_verification(journal).await?;
            }
            for wave in look.assessment.work.topics.keys() {
                journal.enter(wave);
                self.copy_records(&look, &survey, wave, journal).await?;
                let returned = journal.history().returned.partitions.iter();
                let returned = returned.filter(|(_, back)| back.wave == *wave);
                let path = offset_map::write(state_dir, wave.as_deref(), returned.clone())?;
                if returned.into_iter().any(|(_, back)| back.has_shifted()) {
                    self.migration
                        .reporter
                        .note(format!("the map of offsets is {}", path.display()));
                }
            }
            Ok(())
        };
        copied.await.and(mirror_back::restore_verification(self.migration, journal).await)?;
        let look = self.look(journal.history()).await?;
        self.commit(&look).await?;
        self.alter(&look, journal, false).await
    }

    fn refuse(&self, look: &Look, found: Vec<Finding>) -> Result<()> {
        let may_pass = look.assessment.account.may_pass
            && found.iter().all(|finding| finding.code == Some(Code::Unseen));
        obstacles::refuse(self.migration, found).map_err(|failure| failure.passing(may_pass))
    }

    /// Gives the source what the records need, and fails if something would still stop them.
    async fn clear_the_way(
        &mut self,
        journal: &mut Journal,
        begin: &impl Fn(&mut Journal),
    ) -> Result<(Look, Survey)> {
        mirror_back::note_gaps(self.migration, journal).await?;
        let mut look = self.look(journal.history()).await?;
        let work = &look.assessment.work;
        let mut found = obstacles::readers(&look, journal.history());
        found
            .extend(work.obstacles.iter().filter(|it| it.code != Some(Code::NotReturned)).cloned());
        found.extend(obstacles::group_rights(&self.migration.source, &work.groups).await?);
        self.refuse(&look, found)?;
        if !work.missing.is_empty() || !work.configs.is_empty() {
            begin(journal);
            self.grow(&look).await?;
            self.alter(&look, journal, true).await?;
            look = self.look_after_changes(journal, true).await?;
        }
        let mut found = look.assessment.work.obstacles.clone();
        let mut survey = survey(self.migration, &look, journal.history()).await?;
        found.append(&mut survey.findings);
        self.refuse(&look, found)?;
        Ok((look, survey))
    }

    /// The source opens before the destination closes, so no failure leaves both closed.
    async fn swap_fences(
        &self,
        look: &Look,
        journal: &mut Journal,
        begin: &impl Fn(&mut Journal),
    ) -> Result<()> {
        let source = &self.migration.source;
        let destination = &self.migration.destination;
        let work = &look.assessment.work;
        let none = Topics::new();
        let has_acls = destination.acls().await?.is_some();
        let options = FenceOptions {
            method: if has_acls { FenceMethod::Acls } else { FenceMethod::SizeLimit },
            allow_everyone: None,
            quiet_for: QUIET_FOR,
            timeout: FENCE_TIMEOUT,
        };
        let mut plans = Vec::new();
        for wave in &work.promoted {
            let topics = work.topics.get(wave).unwrap_or(&none);
            let cutover = journal.history().cutover_of(wave.as_ref());
            let earlier = cutover.and_then(|it| it.destination_fence.clone());
            let mut fence = earlier.clone().unwrap_or_default();
            // What has lost its fence is planned anew, from how it is now.
            let gaps = fence::gaps(destination, &fence).await?;
            fence.limited.retain(|topic, _| topics.contains_key(topic) && !gaps.contains(topic));
            let in_place = fence.clone();
            fence::plan(destination, topics, &options, &mut fence).await?;
            let mut missing = fence.clone();
            missing.limited.retain(|topic, _| !in_place.limited.contains_key(topic));
            let old = cutover.map(|it| it.source_fence.clone()).unwrap_or_default();
            plans.push(FenceSwap {
                wave,
                topics,
                old,
                is_new: earlier.as_ref() != Some(&fence),
                fence,
                missing,
            });
        }

        begin(journal);
        let only =
            self.wave.map(|_| work.topics.values().flat_map(|it| it.keys().cloned()).collect());
        mirror_back::stop(self.migration, journal, only).await?;
        let opened = async {
            for plan in &plans {
                fence::lift(source, &plan.old, FENCE_TIMEOUT).await?;
            }
            let denied = obstacles::write_rights(source, look).await?;
            if denied.is_empty() {
                return Ok(());
            }
            Err(Failure::open("it is not safe to roll back yet", denied))
        };
        if let Err(failure) = opened.await {
            for plan in plans.iter().filter(|plan| plan.is_new) {
                if let Err(second) = fence::raise(source, &plan.old, FENCE_TIMEOUT).await {
                    self.migration
                        .reporter
                        .warn(format!("could not put the source's fence back: {second}"));
                }
            }
            return Err(failure);
        }

        self.migration.reporter.note("fencing the destination");
        for plan in &plans {
            journal.enter(plan.wave);
            if plan.is_new {
                journal.record(Entry::FenceDecided {
                    side: Side::Destination,
                    fence: plan.fence.clone(),
                })?;
            }
            fence::raise(destination, &plan.missing, FENCE_TIMEOUT).await?;
            self.migration.reporter.note(unfence_source(self.migration, journal).await?.message);
        }
        let topics: Topics = plans.iter().flat_map(|plan| plan.topics.clone()).collect();
        if let Some(plan) = plans.iter().find(|plan| !plan.topics.is_empty()) {
            fence::await_stillness(destination, &topics, &plan.fence, &options).await?;
        }
        self.await_transactions(&topics).await
    }

    async fn await_transactions(&self, topics: &Topics) -> Result<()> {
        let migration = self.migration;
        let partitions = Vec::from_iter(partitions_of(topics));
        let deadline = Instant::now() + migration.playbook.patience;
        let mut meter = migration.reporter.meter();
        loop {
            let bounds = migration.destination.bounds(&partitions).await?;
            let open = bounds.iter().filter(|(_, it)| it.stable < it.written);
            let what = "a transaction is open on the destination, or its followers are behind";
            let open: Vec<_> =
                open.map(|(partition, it)| Finding::at(partition, it.stable, what)).collect();
            let Some(first) = open.first() else { return Ok(()) };
            if Instant::now() > deadline {
                return Err(Failure::found("not every record on the destination is settled")
                    .findings(open)
                    .remedy("Let the transactions end or time out."));
            }
            let all = partitions.len() as i64;
            let reason = Some(first.message.clone());
            meter.update(all - open.len() as i64, all, reason);
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// One wave's fences.
struct FenceSwap<'a> {
    wave: &'a Option<String>,
    topics: &'a Topics,
    /// This is the source's fence.
    old: Fence,
    fence: Fence,
    /// The journal does not have `fence` yet.
    is_new: bool,
    /// The part of `fence` to raise now.
    missing: Fence,
}

//! What each entry does to the history.

use std::collections::BTreeSet;
use std::time::SystemTime;

use super::entry::{Agreed, Entry};
use super::fence::Fence;
use super::history::{Approved, Cutover, FormerBaseline, History, WaveAccount};
use super::stored::ByPartition;
use crate::playbook::Side;

impl History {
    /// `wave` is the one that the entry is about.
    pub fn apply(&mut self, wave: &Option<String>, entry: Entry, time: SystemTime) {
        let cutover = self.cutovers.entry(wave.clone()).or_default();
        match entry {
            Entry::Pinned { side, cluster_id } => drop(self.cluster_ids.insert(side, cluster_id)),
            Entry::StepStarted { step } => {
                cutover.progress.start(step, time);
                self.is_all_rolled_back = false;
            }
            Entry::StepFailed { message } => cutover.progress.fail(message),
            Entry::StepFinished(entry) => {
                cutover.progress.finish(entry, self.sequence, time);
                self.sequence += 1;
            }
            Entry::Fingerprints(new) => cutover.progress.replace_fingerprints(new),
            Entry::Asked { question } => {
                if let Some(attempt) = &mut cutover.progress.attempt {
                    attempt.asked = Some((question, time));
                }
            }
            Entry::Approved(approval) => {
                if let Some(attempt) = &mut cutover.progress.attempt {
                    attempt.approval = approval.step.map(|_| approval.clone());
                }
                self.approvals.push(Approved { wave: wave.clone(), approval, time });
            }
            Entry::StopDecided { source, warnings } => {
                cutover.measured_for_stop = source;
                cutover.stop_warnings = warnings;
                cutover.is_stop_decided = true;
            }
            Entry::Agreed(agreed) => cutover.agreed = agreed,
            Entry::Stopped(stop) => {
                cutover.stop = Some(stop);
                cutover.stopped_at = Some(time);
            }
            Entry::RecordsDiffer(found) => {
                self.differences.0.retain(|partition, _| !found.contains_key(partition));
                let found =
                    found.0.into_iter().filter_map(|(partition, it)| Some((partition, it?)));
                self.differences.0.extend(found);
            }
            Entry::UsersCopied { copied, kept } => {
                self.users = copied;
                self.kept_users = kept;
            }
            Entry::TakenLate { writes, commits } => {
                self.late_writes.0.extend(writes.0);
                for (group, positions) in commits {
                    self.late_commits.entry(group).or_default().0.extend(positions.0);
                }
            }
            Entry::CopiesSeen(marks) => {
                for (partition, mark) in marks.0 {
                    let earlier = self.copies.0.insert(partition.clone(), mark.clone());
                    if earlier.is_some_and(|it| it != mark) {
                        self.compared.0.remove(&partition);
                    }
                }
            }
            Entry::QuotasCopied(copied) => self.quotas = copied,
            Entry::Accounted { is_closed } => self.is_in_doubt = !is_closed,
            Entry::WaveAccounted { is_closed, proven } => {
                cutover.account = Some(WaveAccount { is_closed, proven, time });
                self.is_in_doubt |= !is_closed;
            }
            Entry::Assigned(topics) => self.assigned.extend(topics),
            Entry::DataCompared(partitions) => self.compared.0.extend(partitions.0),
            // The reader of the file keeps track of that.
            Entry::Entered { .. } => {}
            Entry::FenceDecided { side: Side::Source, fence } => cutover.source_fence = fence,
            Entry::FenceDecided { fence, .. } => cutover.destination_fence = Some(fence),
            Entry::Unfenced => cutover.source_fence = Fence::default(),
            Entry::GroupsMoved(positions) => cutover.moved_groups.extend(positions),
            Entry::ConfigsCompared(topics) => self.configs.extend(topics),
            Entry::AclsCompared(acls) => self.acls = acls,
            Entry::WaveRewound { to } => cutover.rewind(to),
            Entry::Rewound { to } => self.rewind_all(wave, to),
            Entry::CopyBackDecided(ends) => cutover.copy_back_from = Some(ends),
            Entry::CopyBaseline(baseline) => self.baseline = Some(baseline),
            Entry::PromotionBaseline(baseline) => cutover.baseline = Some(baseline),
            Entry::ReturnBegun(partitions) => self.returned.begin(partitions),
            Entry::Returned(partitions) => {
                if let Some(bases) = &mut cutover.copy_back_from {
                    bases.0.retain(|partition, _| !partitions.contains_key(partition));
                }
                self.returned.partitions.0.extend(partitions.0);
            }
            Entry::Settled { positions, configs } => self.returned.settle(positions, configs),
            Entry::RolledBack(outcome) => cutover.rolled_back = Some(outcome),
            Entry::CalledOff { positions } => {
                cutover.moved_groups.clear();
                cutover.returned_groups.extend(positions);
                cutover.progress.call_off();
            }
            Entry::AllRolledBack => self.is_all_rolled_back = true,
            Entry::RestartDecided { positions } => cutover.restart = Some(positions),
            Entry::Restarted { to } => self.restart(wave, to),
            Entry::CaughtUp(topics) => self.restarted.retain(|topic| !topics.contains(topic)),
            Entry::Forwarded => cutover.is_forwarded = true,
            Entry::Unforwarded => (cutover.is_forwarded, cutover.switch) = (false, None),
            Entry::SwitchCalledOff => cutover.switch = None,
            Entry::MirrorBackAsked { topics, takes_new_topics } => {
                self.mirrored_back.topics.extend(topics.into_iter().map(|topic| (topic, true)));
                self.mirrored_back.took_new_topics |= takes_new_topics;
            }
            Entry::MirrorBackEnded(topics) => {
                let known = self.mirrored_back.topics.iter_mut();
                known.for_each(|(topic, is_running)| *is_running &= !topics.contains(topic));
            }
            Entry::GapsMirroredBack { trimmed, compacted } => {
                self.mirrored_back.trimmed.0.extend(trimmed.0);
                self.mirrored_back.compacted.0.extend(compacted.0);
            }
            Entry::VerificationSuspended(suspension) => self.suspension = Some(suspension),
            Entry::VerificationRestored => self.suspension = None,
            Entry::SwitchAsked { running_groups } => {
                cutover.switch.get_or_insert_default().extend(running_groups);
            }
        }
    }

    /// Keeps the first `to` steps of all waves together.
    fn rewind_all(&mut self, wave: &Option<String>, to: usize) {
        let all = self.cutovers().flat_map(|it| &it.progress.finished).map(|done| done.sequence);
        let end = BTreeSet::from_iter(all).into_iter().nth(to).unwrap_or(usize::MAX);
        for (name, cutover) in &mut self.cutovers {
            let kept = cutover.progress.finished.partition_point(|done| done.sequence < end);
            if name == wave {
                cutover.rewind(kept);
            } else {
                cutover.progress.rewind(kept);
            }
        }
    }

    /// Forgets a cutover that was rolled back. All that it knew of offsets is about another log.
    fn restart(&mut self, wave: &Option<String>, to: usize) {
        let topics: BTreeSet<_> = self.topics_of(wave).into_iter().map(str::to_owned).collect();
        fn forget<T>(values: &mut ByPartition<T>, topics: &BTreeSet<String>) {
            values.0.retain(|partition, _| !topics.contains(&*partition.topic));
        }
        forget(&mut self.compared, &topics);
        forget(&mut self.late_writes, &topics);
        forget(&mut self.returned.partitions, &topics);
        self.late_commits.values_mut().for_each(|it| forget(it, &topics));
        self.returned.positions.values_mut().for_each(|it| forget(it, &topics));
        self.returned.configs.retain(|topic, _| !topics.contains(topic));
        forget(&mut self.mirrored_back.trimmed, &topics);
        forget(&mut self.mirrored_back.compacted, &topics);
        self.mirrored_back.topics.retain(|topic, _| !topics.contains(topic));
        self.mirrored_back.took_new_topics &= !self.mirrored_back.topics.is_empty();
        self.restarted.extend(topics);
        self.is_all_rolled_back = false;
        self.is_in_doubt = true;

        let Cutover { mut progress, restarts, baseline, stopped_at, .. } =
            self.cutovers.remove(wave).unwrap_or_default();
        // What its applications made on the destination has not become the destination's own.
        if let Some((baseline, stopped_at)) = baseline.zip(stopped_at) {
            self.former_baselines.push(FormerBaseline { wave: wave.clone(), stopped_at, baseline });
        }
        progress.rewind(to);
        progress.failed = None;
        let restarts = restarts.saturating_add(1);
        self.cutovers.insert(wave.clone(), Cutover { progress, restarts, ..Cutover::default() });
    }
}

impl Cutover {
    fn rewind(&mut self, to: usize) {
        self.progress.rewind(to);
        self.is_stop_decided = false;
        self.measured_for_stop = None;
        self.stop_warnings.clear();
        self.agreed = Agreed::default();
    }
}

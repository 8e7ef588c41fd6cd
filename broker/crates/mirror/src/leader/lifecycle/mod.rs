//! One partition's life in a mirror, as its leader runs it.
//!
//! The leader stores a state and then acts on it. All that it keeps only in memory may be lost at
//! any moment: the next leader loads the state and repeats its action, so each is idempotent.
//!
//! | State | From |
//! |---|---|
//! | LOG_ALIGNMENT | new, FAILED; a restart after STOPPED is a new run |
//! | EPOCH_FENCING | LOG_ALIGNMENT, MIRRORING, FAILED |
//! | MIRRORING | LOG_ALIGNMENT, EPOCH_FENCING, ULE_RECOVERY, PAUSED, FAILED |
//! | ULE_RECOVERY | MIRRORING, FAILED |
//! | PAUSING | MIRRORING |
//! | PAUSED | PAUSING |
//! | STOPPING | any but STOPPED |
//! | STOPPED | STOPPING |
//! | FAILED | LOG_ALIGNMENT, EPOCH_FENCING, MIRRORING, ULE_RECOVERY, STOPPING |
//!
//! Any state may also be stored again. A new leader does that first, to fence the one before it.

mod failures;
pub(crate) mod steps;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use ferry_wire::mirror::{
    DesiredState, FailureKind, MirrorCut, MirrorState, MirroredPartition, OffsetRange,
};
use ferry_wire::{LeaderEpoch, Offset, Timestamp};

use self::failures::{diverged, missed_tombstone, trimmed};
use self::steps::{Event, Facts, Step};
use super::rewind::Rewind;
use crate::protocol::config::OnTrim;
use crate::protocol::failure::{Failure, Halt, MAX_SOURCE_EPOCH, fence_epoch};
use crate::protocol::state::StoredState;

/// A partition pauses this long after a step that the controller or the coordinator could not
/// serve.
const PAUSE_AFTER_INTERRUPTION: Duration = Duration::from_millis(250);
/// Past this many ranges, the two oldest lost or truncated ranges are joined.
const MAX_RANGES: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Lifecycle {
    /// The state as the coordinator has it. It is `None` until it is loaded, and whenever it is in
    /// doubt.
    stored: Option<Loaded>,
    fetching: bool,
    /// The highest leader epoch that the source's metadata or batches have shown.
    source_epoch: LeaderEpoch,
    /// The epoch that this leader last asked for. Reaching it is no change of leader.
    raised_to: Option<LeaderEpoch>,
    /// What the steps of the present state have found out. A store clears it.
    found: StepResults,
    wake_at: Option<Instant>,
}

#[derive(Debug)]
enum Loaded {
    Nothing,
    State(StoredState),
}

#[derive(Debug, Default)]
struct StepResults {
    halt: Option<Halt>,
    source_start: Option<Offset>,
    rewind: Option<Rewind>,
    /// The source was asked where its log parts from the copy.
    searched: bool,
    common_end: Option<Offset>,
    /// The leader epoch under which the log was truncated.
    truncated_at: Option<LeaderEpoch>,
    replicated: bool,
    fetched: bool,
    audited: bool,
    synchronous: Option<(Offset, Timestamp)>,
    measuring: bool,
    cut: Option<(Offset, LeaderEpoch)>,
    sealed: bool,
    retry_at: Option<Instant>,
}

impl Lifecycle {
    /// Returns when to ask for a step again, if no event and no new fact comes first.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    pub fn on(&mut self, event: Event, now: Instant) {
        match event {
            Event::Loaded(state) => {
                self.stored = Some(state.map_or(Loaded::Nothing, Loaded::State));
                self.found = StepResults::default();
            }
            Event::Stored(state) => {
                let before = std::mem::take(&mut self.found);
                // A fetcher that ran through the write may have reported meanwhile.
                if self.fetching {
                    self.found.halt = before.halt;
                    self.found.fetched = before.fetched;
                    self.found.audited = before.audited;
                    self.found.synchronous = before.synchronous;
                }
                self.found.cut = before.cut.filter(|_| state.state == MirrorState::Stopping);
                self.stored = Some(Loaded::State(state));
            }
            Event::Aligned { source_start, source_epoch, rewind } => {
                self.found.source_start = Some(source_start);
                self.found.rewind = rewind;
                self.on(Event::Halted(Halt::SourceEpoch(source_epoch)), now);
            }
            Event::Located(common_end) => self.found.common_end = common_end,
            Event::Truncated(epoch) => self.found.truncated_at = Some(epoch),
            Event::Replicated => self.found.replicated = true,
            Event::FetchingStarted => self.fetching = true,
            Event::FetchingStopped => self.fetching = false,
            Event::CutMeasured { offset, epoch } => self.found.cut = Some((offset, epoch)),
            Event::Sealed => self.found.sealed = true,
            Event::Decided | Event::Waiting => {}
            Event::Interrupted => {
                self.stored = None;
                self.raised_to = None;
                self.wake_at = Some(now + PAUSE_AFTER_INTERRUPTION);
            }
            Event::Fetched => self.found.fetched = true,
            Event::Audited => self.found.audited = true,
            Event::Synchronous(term, since) => self.found.synchronous = Some((term, since)),
            Event::Halted(Halt::SourceEpoch(epoch)) if epoch > MAX_SOURCE_EPOCH => {
                let message = format!("The source sent the impossible leader epoch {epoch}.");
                self.found.halt = Some(Halt::failed(FailureKind::CorruptData, message));
            }
            Event::Halted(Halt::SourceEpoch(epoch)) => {
                self.source_epoch = self.source_epoch.max(epoch);
                if self.fetching {
                    self.found.halt.get_or_insert(Halt::SourceEpoch(epoch));
                }
            }
            Event::Halted(halt) => self.found.halt = Some(halt),
        }
    }

    /// Returns the next step, or `None` to wait. `chance`, from 0 to 1, is the jitter of a retry.
    pub fn next(&mut self, facts: &Facts, now: Instant, chance: f64) -> Option<Step> {
        let paused_until = self.wake_at.take().filter(|until| *until > now);
        let current = match &self.stored {
            None if self.fetching => return Some(Step::StopFetching),
            None => {
                self.wake_at = paused_until;
                return paused_until.is_none().then_some(Step::Load);
            }
            Some(_) => self.current(facts),
        };
        let is_claimed = current.state == MirrorState::Unknown
            || current.leader_epoch == facts.leader_epoch
            || self.raised_to == Some(facts.leader_epoch);
        if self.fetching {
            if self.found.halt.is_some() || facts.desired != DesiredState::Mirroring {
                return Some(Step::StopFetching);
            }
            let mut next = current.clone();
            if self.found.fetched {
                next.failures = 0;
            }
            if self.found.audited {
                next.keys_in_doubt = false;
                next.may_recopy = false;
            }
            if let Some((term, since)) = self.found.synchronous {
                next.sync_term = term;
                next.synchronous_since = since;
            }
            return (next != current || !is_claimed).then(|| store(next, facts));
        }
        match current.state {
            _ if !facts.held => None,
            _ if self.found.halt == Some(Halt::NotSynchronous) => {
                Some(store(not_synchronous(current), facts))
            }
            _ if !is_claimed => Some(store(current, facts)),
            _ if facts.awaits_conclusion => None,
            MirrorState::Stopped => Some(release(&current, facts)),
            MirrorState::Failed if !is_stop_due(&current, facts) => {
                self.after_failure(current, facts, now, chance)
            }
            _ if facts.desired == DesiredState::Stopped => Some(self.toward_stop(current, facts)),
            _ => self.toward_copy(current, facts),
        }
    }

    fn current(&self, facts: &Facts) -> StoredState {
        match &self.stored {
            Some(Loaded::State(state)) if state.run == facts.run => state.clone(),
            _ => StoredState {
                run: facts.run,
                origin: Offset::NONE,
                truncate_to: Offset::NONE,
                stop_epoch: LeaderEpoch::NONE,
                cut_offset: Offset::NONE,
                cut_epoch: LeaderEpoch::NONE,
                ..StoredState::default()
            },
        }
    }

    fn toward_copy(&mut self, current: StoredState, facts: &Facts) -> Option<Step> {
        use MirrorState::{EpochFencing, LogAlignment, Mirroring, Paused, Pausing};
        let is_another_log = matches!(
            &self.found.halt,
            Some(Halt::Failed(Failure {
                kind: FailureKind::Diverged | FailureKind::SourceTopicRecreated,
                ..
            }))
        );
        if is_another_log && current.state == Mirroring {
            if !std::mem::replace(&mut self.found.searched, true) {
                return Some(Step::Locate);
            }
            if let Some(end) = self.found.common_end.filter(|end| *end < facts.log_end) {
                return Some(self.after_divergence(current, end, facts));
            }
        }
        match self.found.halt.take() {
            Some(Halt::Failed(failure)) => return Some(self.fail(current, failure, facts)),
            Some(Halt::Trimmed(start)) if facts.on_trim == OnTrim::Follow => {
                return Some(store(resume_at(current, start, facts), facts));
            }
            Some(Halt::Trimmed(start)) => {
                let failure = trimmed(position(&current, facts), start);
                return Some(self.fail(current, failure, facts));
            }
            Some(Halt::KeysInDoubt) => {
                return Some(store(StoredState { keys_in_doubt: true, ..current }, facts));
            }
            Some(Halt::StaleKey(offset)) => {
                return Some(self.after_stale_key(current, offset, facts));
            }
            Some(Halt::SourceEpoch(_) | Halt::NotSynchronous) | None => {}
        }
        let fence = fence_epoch(self.source_epoch, facts.leader_epoch);
        if let Some(to) = current.truncate_to.known() {
            return Some(self.toward_truncation(current, to, fence, facts));
        }
        let paused = facts.desired == DesiredState::Paused;
        let enter = |state, from| Some(store(StoredState { state, ..from }, facts));
        match (current.state, fence) {
            (LogAlignment, _) => match (self.found.source_start, self.found.rewind) {
                (None, _) => Some(Step::Align { first: !current.aligned }),
                (Some(_), Some(rewind)) => {
                    // An earlier run may have ended in doubt, and its state is gone.
                    let keys_in_doubt = facts.is_compacted && rewind.to > Offset(0);
                    let may_recopy = keys_in_doubt && rewind.may_recopy;
                    let rewinding = rewinding(current, rewind);
                    enter(LogAlignment, StoredState { keys_in_doubt, may_recopy, ..rewinding })
                }
                (Some(start), None) => {
                    let state = if fence.is_some() { EpochFencing } else { Mirroring };
                    enter(state, StoredState { aligned: true, ..resume_at(current, start, facts) })
                }
            },
            (EpochFencing, Some(epoch)) => Some(self.raise(epoch)),
            (EpochFencing, None) => enter(Mirroring, current),
            (Mirroring, _) if paused => enter(Pausing, current),
            (Mirroring, Some(_)) => enter(EpochFencing, current),
            (Mirroring, None) => Some(Step::StartFetching { origin: current.origin }),
            (Pausing, _) => enter(Paused, current),
            (Paused, _) if paused => None,
            (Paused, _) => enter(Mirroring, current),
            _ => enter(LogAlignment, current),
        }
    }

    fn raise(&mut self, epoch: LeaderEpoch) -> Step {
        self.raised_to = Some(epoch);
        Step::RaiseEpoch(epoch)
    }

    /// The source has lost what the copy holds from `common_end` on.
    fn after_divergence(&self, current: StoredState, common_end: Offset, facts: &Facts) -> Step {
        let discarded = OffsetRange { start: common_end, end: facts.log_end };
        if !facts.follow_unclean {
            return self.fail(current, diverged(discarded), facts);
        }
        let rewind = Rewind {
            to: common_end,
            discarded: Some(discarded),
            all_replicas: true,
            may_recopy: false,
        };
        store(StoredState { state: MirrorState::UleRecovery, ..rewinding(current, rewind) }, facts)
    }

    /// Until it has caught up again, a copy that is made anew lacks records that it had. A standby
    /// must not be weakened so unasked.
    fn after_stale_key(&self, current: StoredState, from: Offset, facts: &Facts) -> Step {
        if !current.may_recopy && !facts.follow_unclean {
            return self.fail(current, missed_tombstone(from), facts);
        }
        let rewind = Rewind { to: from, discarded: None, all_replicas: true, may_recopy: false };
        let state = MirrorState::UleRecovery;
        store(StoredState { state, may_recopy: false, ..rewinding(current, rewind) }, facts)
    }

    /// Nothing is appended before the followers have truncated too: the epochs that come next may
    /// be ones under which they hold other records.
    fn toward_truncation(
        &mut self,
        current: StoredState,
        to: Offset,
        fence: Option<LeaderEpoch>,
        facts: &Facts,
    ) -> Step {
        assert!(!self.fetching, "a log is never truncated while it is fetched into");
        match self.found.truncated_at {
            None => Step::Truncate { to, first: !current.aligned },
            // Only a new term makes the leader forget how far its followers had come.
            Some(epoch) if facts.leader_epoch <= epoch => self.raise(fence.unwrap_or(epoch + 1)),
            Some(_) if !self.found.replicated => Step::AwaitReplicas { all: current.await_all },
            Some(_) => {
                let state = match current.state {
                    MirrorState::UleRecovery => MirrorState::Mirroring,
                    aligning => aligning,
                };
                let (origin, truncate_to) = (current.origin.min(to), Offset::NONE);
                store(StoredState { state, origin, truncate_to, aligned: true, ..current }, facts)
            }
        }
    }

    fn toward_stop(&mut self, current: StoredState, facts: &Facts) -> Step {
        assert!(!self.fetching, "a log is never sealed while it is fetched into");
        let stopping = current.state == MirrorState::Stopping;
        match self.found.halt.take() {
            Some(Halt::Failed(failure)) if stopping => return self.fail(current, failure, facts),
            // Only a stop that has begun can fail, and so wait before it tries a broken log again.
            Some(_) if self.found.measuring => {
                return store(
                    StoredState { state: MirrorState::Stopping, failures: 0, ..current },
                    facts,
                );
            }
            _ => {}
        }
        // Each leader measures for itself: its copy may be shorter or longer than the last one's.
        let stop_epoch = current.stop_epoch.known().unwrap_or(facts.leader_epoch);
        let Some((cut_offset, cut_epoch)) = self.found.cut else {
            self.found.measuring = true;
            return Step::MeasureCut { stop_epoch, origin: current.origin };
        };
        if !stopping || (cut_offset, cut_epoch) != (current.cut_offset, current.cut_epoch) {
            let state = MirrorState::Stopping;
            let measured = StoredState { state, stop_epoch, cut_offset, cut_epoch, ..current };
            return store(StoredState { failures: 0, ..measured }, facts);
        }
        let last = stop_epoch.max(self.source_epoch);
        let own_epoch = if facts.is_switched { last.after_switch() } else { last.after_stop() };
        if facts.leader_epoch < own_epoch {
            self.raise(own_epoch)
        } else if !self.found.sealed {
            Step::Seal { is_synchronous: self.synchronous_since(facts).is_some() }
        } else if !self.found.replicated {
            Step::AwaitReplicas { all: false }
        } else {
            store(StoredState { state: MirrorState::Stopped, failures: 0, ..current }, facts)
        }
    }

    fn fail(&self, current: StoredState, failure: Failure, facts: &Facts) -> Step {
        let earlier = if self.found.fetched { 0 } else { current.failures };
        // A topic that takes the name is another one, whose writes wait for nothing.
        let is_gone = matches!(
            failure.kind,
            FailureKind::SourceTopicDeleted | FailureKind::SourceTopicRecreated
        );
        let current = if is_gone { not_synchronous(current) } else { current };
        let failed = StoredState {
            state: MirrorState::Failed,
            previous: current.state,
            failure: failure.kind,
            error: Some(failure.message),
            failures: earlier.saturating_add(1),
            recoveries: facts.recoveries,
            ..current
        };
        store(failed, facts)
    }

    fn after_failure(
        &mut self,
        failed: StoredState,
        facts: &Facts,
        now: Instant,
        chance: f64,
    ) -> Option<Step> {
        if failed.recoveries != facts.recoveries {
            // Only an alignment may pass over records, since the source's start keeps moving.
            let trimmed = failed.failure == FailureKind::SourceTrimmed;
            let state = if trimmed { MirrorState::LogAlignment } else { failed.previous };
            let may_recopy = failed.may_recopy || failed.failure == FailureKind::MissedTombstone;
            return Some(store(StoredState { state, failures: 0, may_recopy, ..failed }, facts));
        }
        if !facts.retry.retries(failed.failure, failed.failures) {
            return None;
        }
        let backoff = facts.retry.backoff(failed.failures, chance);
        let retry_at = *self.found.retry_at.get_or_insert(now + backoff);
        if retry_at > now {
            self.wake_at = Some(retry_at);
            return None;
        }
        Some(store(StoredState { state: failed.previous, ..failed }, facts))
    }

    /// Returns whether the log holds only what the source had, and so the same records at the same
    /// offsets.
    pub fn is_aligned(&self, facts: &Facts) -> bool {
        let current = self.current(facts);
        current.aligned && current.truncate_to.known().is_none()
    }

    /// Since when the log has held all that the source acknowledges, if it does.
    pub fn synchronous_since(&self, facts: &Facts) -> Option<Timestamp> {
        let current = self.current(facts);
        (facts.sync_term == Some(current.sync_term)).then_some(current.synchronous_since)
    }

    /// Returns whether the copy needs an audit.
    pub fn has_keys_in_doubt(&self) -> bool {
        matches!(&self.stored, Some(Loaded::State(state)) if state.keys_in_doubt)
    }

    /// While the partition waits for followers, returns whether it waits for those outside the ISR
    /// too.
    pub fn awaited_replicas(&self, facts: &Facts) -> Option<bool> {
        let all = !self.found.sealed && self.current(facts).await_all;
        let waits = self.found.sealed || self.found.truncated_at.is_some();
        (waits && !self.found.replicated).then_some(all)
    }

    /// All that the lifecycle knows of the partition. Offsets and bytes are the driver's to add.
    pub fn describe(&self, partition: i32, facts: &Facts) -> MirroredPartition {
        if self.stored.is_none() {
            return MirroredPartition::unknown(partition);
        }
        let current = self.current(facts);
        let state = match current.state {
            _ if !facts.held => MirrorState::Stopped,
            MirrorState::Failed if !is_stop_due(&current, facts) => MirrorState::Failed,
            _ if facts.desired == DesiredState::Stopped => MirrorState::Stopping,
            MirrorState::Unknown => MirrorState::LogAlignment,
            state => state,
        };
        let failed = state == MirrorState::Failed;
        let needs_operator = failed
            && current.recoveries == facts.recoveries
            && !facts.retry.retries(current.failure, current.failures);
        let mut error_message = current.error.filter(|_| failed || current.failures > 0);
        if let Some(message) = &mut error_message
            && needs_operator
            && facts.retry.retries(current.failure, 0)
        {
            *message +=
                " No retry is left: mend the cause, then run kafka-cluster-mirrors --recover.";
        }
        MirroredPartition {
            state,
            retry_attempt: current.failures,
            failure: current.failure,
            needs_operator,
            error_message,
            may_miss_tombstones: current.keys_in_doubt,
            lost_ranges: current.lost,
            truncated_ranges: current.truncated,
            cut_offset: current.cut_offset,
            cut_epoch: current.cut_epoch,
            synchronous_since: self.synchronous_since(facts).unwrap_or_default(),
            ..MirroredPartition::unknown(partition)
        }
    }
}

/// A stop overrides any failure but its own.
fn is_stop_due(failed: &StoredState, facts: &Facts) -> bool {
    facts.desired == DesiredState::Stopped && failed.previous != MirrorState::Stopping
}

fn store(mut state: StoredState, facts: &Facts) -> Step {
    state.leader_epoch = facts.leader_epoch;
    state.state_epoch = state.state_epoch.wrapping_add(1);
    if state.failures == 0 {
        state.failure = FailureKind::Unknown;
        state.error = None;
    }
    Step::Store(state)
}

fn release(stopped: &StoredState, facts: &Facts) -> Step {
    let cut = MirrorCut {
        partition: -1,
        offset: stopped.cut_offset,
        epoch: stopped.cut_epoch,
        sealed_end: facts.log_end,
        stop_epoch: stopped.stop_epoch,
    };
    // A log that was never aligned says nothing of the source's. Any other must record its cut,
    // even one that has diverged, or an older record would let a failback cut what is written next.
    Step::Release { cut: stopped.aligned.then_some(cut) }
}

fn rewinding(mut state: StoredState, rewind: Rewind) -> StoredState {
    if let Some(discarded) = rewind.discarded {
        note(&mut state.truncated, discarded);
    }
    StoredState { truncate_to: rewind.to, await_all: rewind.all_replicas, ..not_synchronous(state) }
}

fn not_synchronous(state: StoredState) -> StoredState {
    StoredState { sync_term: Offset(0), synchronous_since: Timestamp(0), ..state }
}

fn note(ranges: &mut Vec<OffsetRange>, range: OffsetRange) {
    ranges.push(range);
    if ranges.len() > MAX_RANGES {
        let OffsetRange { start, end } = ranges.remove(0);
        ranges[0] = OffsetRange { start: start.min(ranges[0].start), end: end.max(ranges[0].end) };
    }
}

/// The next offset to copy.
fn position(state: &StoredState, facts: &Facts) -> Offset {
    facts.log_end.max(state.origin)
}

/// Goes on from the source's log start. What lies before it is lost, unless the copy begins there.
fn resume_at(mut state: StoredState, source_start: Offset, facts: &Facts) -> StoredState {
    let start = position(&state, facts);
    if source_start > start && (state.origin.known().is_some() || start > Offset(0)) {
        match state.lost.last_mut() {
            Some(last) if last.end == start => last.end = source_start,
            _ => note(&mut state.lost, OffsetRange { start, end: source_start }),
        }
    }
    StoredState { origin: state.origin.max(source_start), ..state }
}

//! One partition's life in a mirror, as its leader runs it.
//!
//! The leader stores a state and then acts on it. All that it keeps only in memory may be lost at
//! any moment: the next leader loads the state and repeats its action, so each is idempotent.
//!
//! | State | From |
//! |---|---|
//! | LOG_ALIGNMENT | new, FAILED |
//! | EPOCH_FENCING | LOG_ALIGNMENT, MIRRORING, FAILED |
//! | MIRRORING | LOG_ALIGNMENT, EPOCH_FENCING, PAUSED, FAILED |
//! | PAUSING | MIRRORING |
//! | PAUSED | PAUSING |
//! | STOPPING | any but STOPPED |
//! | STOPPED | STOPPING |
//! | FAILED | LOG_ALIGNMENT, EPOCH_FENCING, MIRRORING, STOPPING |

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use ferry_wire::mirror::{DesiredState, FailureKind, MirrorState, MirroredPartition, OffsetRange};
use ferry_wire::{LeaderEpoch, Offset};

use crate::{Failure, Halt, OnTrim, RetryPolicy, StoredState, fence_epoch};

/// After a step that the controller or the coordinator could not serve.
const PAUSE_AFTER_INTERRUPTION: Duration = Duration::from_millis(250);
/// Past this many, the two oldest lost ranges are joined.
const MAX_LOST_RANGES: usize = 16;
/// No cluster holds this many elections, and ours would have no room to stay ahead.
const MAX_SOURCE_EPOCH: LeaderEpoch = LeaderEpoch(i32::MAX / 2);

/// What the metadata and the local log say of a partition now.
#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub run: Offset,
    pub desired: DesiredState,
    /// False once the partition is writable.
    pub held: bool,
    pub recoveries: i32,
    pub leader_epoch: LeaderEpoch,
    pub log_end: Offset,
    pub on_trim: OnTrim,
    pub retry: RetryPolicy,
}

/// What the driver must do next. It reports one [`Event`] before it asks again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Load,
    Store(StoredState),
    /// Ask the source where its log starts, and for its leader epoch.
    Align,
    /// Have the controller raise the leader epoch to this, and wait to see it.
    RaiseEpoch(LeaderEpoch),
    /// Move the log up to `origin` if it ends below, and fetch from its end.
    StartFetching {
        origin: Offset,
    },
    /// Take the partition from its fetcher, and wait for any write that is under way.
    StopFetching,
    /// Find where the copy ends.
    MeasureCut,
    /// Abort the open transactions and reset the producers, unless the log has that after `cut`
    /// already. Wait for it to replicate, and sync it to disk.
    Seal {
        cut: Offset,
    },
    /// Have the controller move the producer ids past the mirrored ones, and allow writes.
    Release,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Loaded(Option<StoredState>),
    Stored(StoredState),
    Aligned {
        source_start: Offset,
        source_epoch: LeaderEpoch,
    },
    FetchingStarted,
    FetchingStopped,
    CutMeasured {
        offset: Offset,
        epoch: LeaderEpoch,
    },
    Sealed,
    /// The controller did as asked; the facts show it.
    Decided,
    /// The step may or may not have taken effect.
    Interrupted,
    /// A fetch went well, and what it brought is in the log.
    Fetched,
    Halted(Halt),
}

#[derive(Debug, Default)]
pub struct Lifecycle {
    /// `None` until loaded, and whenever it is in doubt.
    stored: Option<Loaded>,
    fetching: bool,
    /// The highest that the source's metadata or batches have shown.
    source_epoch: LeaderEpoch,
    /// What the steps of the present state have found out. A store clears it.
    found: Findings,
    wake_at: Option<Instant>,
}

#[derive(Debug)]
enum Loaded {
    Nothing,
    State(StoredState),
}

#[derive(Debug, Default)]
struct Findings {
    halt: Option<Halt>,
    source_start: Option<Offset>,
    fetched: bool,
    cut: Option<(Offset, LeaderEpoch)>,
    sealed: bool,
    retry_at: Option<Instant>,
}

impl Lifecycle {
    /// When to ask for a step again, if no event and no new fact comes first.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    pub fn on(&mut self, event: Event, now: Instant) {
        match event {
            Event::Loaded(state) => {
                self.stored = Some(state.map_or(Loaded::Nothing, Loaded::State));
                self.found = Findings::default();
            }
            Event::Stored(state) => {
                self.stored = Some(Loaded::State(state));
                // A fetcher that ran through the write may have given up meanwhile.
                let halt = self.found.halt.take().filter(|_| self.fetching);
                self.found = Findings { halt, ..Findings::default() };
            }
            Event::Aligned { source_start, source_epoch } => {
                self.found.source_start = Some(source_start);
                self.on(Event::Halted(Halt::SourceEpoch(source_epoch)), now);
            }
            Event::FetchingStarted => self.fetching = true,
            Event::FetchingStopped => self.fetching = false,
            Event::CutMeasured { offset, epoch } => self.found.cut = Some((offset, epoch)),
            Event::Sealed => self.found.sealed = true,
            Event::Decided => {}
            Event::Interrupted => {
                self.stored = None;
                self.wake_at = Some(now + PAUSE_AFTER_INTERRUPTION);
            }
            Event::Fetched => self.found.fetched = true,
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

    /// The next step, or `None` to wait. `chance`, from 0 to 1, is the jitter of a retry.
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
        if self.fetching {
            let undisturbed = self.found.halt.is_none() && facts.desired == DesiredState::Mirroring;
            return match undisturbed {
                false => Some(Step::StopFetching),
                true => (self.found.fetched && current.failures > 0)
                    .then(|| store(StoredState { failures: 0, ..current }, facts)),
            };
        }
        match current.state {
            _ if !facts.held => None,
            MirrorState::Stopped => Some(Step::Release),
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
                cut_offset: Offset::NONE,
                cut_epoch: LeaderEpoch::NONE,
                ..StoredState::default()
            },
        }
    }

    fn toward_copy(&mut self, current: StoredState, facts: &Facts) -> Option<Step> {
        use MirrorState::{EpochFencing, LogAlignment, Mirroring, Paused, Pausing};
        match self.found.halt.take() {
            Some(Halt::Failed(failure)) => return Some(self.fail(current, failure, facts)),
            Some(Halt::Trimmed(start)) if facts.on_trim == OnTrim::Follow => {
                return Some(store(resume_at(current, start, facts), facts));
            }
            Some(Halt::Trimmed(start)) => {
                let failure = trimmed(position(&current, facts), start);
                return Some(self.fail(current, failure, facts));
            }
            Some(Halt::SourceEpoch(_)) | None => {}
        }
        let fence = fence_epoch(self.source_epoch, facts.leader_epoch);
        let paused = facts.desired == DesiredState::Paused;
        let enter = |state, from| Some(store(StoredState { state, ..from }, facts));
        match (current.state, fence) {
            (LogAlignment, _) => match self.found.source_start {
                None => Some(Step::Align),
                Some(start) => {
                    let state = if fence.is_some() { EpochFencing } else { Mirroring };
                    enter(state, resume_at(current, start, facts))
                }
            },
            (EpochFencing, Some(epoch)) => Some(Step::RaiseEpoch(epoch)),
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

    fn toward_stop(&mut self, current: StoredState, facts: &Facts) -> Step {
        let stopping = current.state == MirrorState::Stopping;
        if let (true, Some(Halt::Failed(failure))) = (stopping, self.found.halt.take()) {
            return self.fail(current, failure, facts);
        }
        // The log ends below the cut if a crash, or a change of leader, cost it its tail.
        if !stopping || facts.log_end < current.cut_offset {
            let Some((cut_offset, cut_epoch)) = self.found.cut else { return Step::MeasureCut };
            let state = MirrorState::Stopping;
            return store(
                StoredState { state, cut_offset, cut_epoch, failures: 0, ..current },
                facts,
            );
        }
        let newest = current.leader_epoch.max(current.cut_epoch).max(self.source_epoch);
        if facts.leader_epoch <= newest {
            Step::RaiseEpoch(newest + 1)
        } else if !self.found.sealed {
            Step::Seal { cut: current.cut_offset }
        } else {
            store(StoredState { state: MirrorState::Stopped, failures: 0, ..current }, facts)
        }
    }

    fn fail(&self, current: StoredState, failure: Failure, facts: &Facts) -> Step {
        let earlier = if self.found.fetched { 0 } else { current.failures };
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
            return Some(store(StoredState { state, failures: 0, ..failed }, facts));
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
            lost_ranges: current.lost,
            cut_offset: current.cut_offset,
            cut_epoch: current.cut_epoch,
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
        (state.failure, state.error) = (FailureKind::Unknown, None);
    }
    Step::Store(state)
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
            _ => state.lost.push(OffsetRange { start, end: source_start }),
        }
        if state.lost.len() > MAX_LOST_RANGES {
            let oldest = state.lost.remove(0);
            state.lost[0].start = oldest.start;
        }
    }
    StoredState { origin: state.origin.max(source_start), ..state }
}

fn trimmed(start: Offset, end: Offset) -> Failure {
    let message = format!(
        "The source deleted offsets {} before they were copied. To go on without them, run \
         kafka-cluster-mirrors --recover; on.source.trim=follow does so unasked.",
        OffsetRange { start, end }
    );
    Failure::new(FailureKind::SourceTrimmed, message)
}

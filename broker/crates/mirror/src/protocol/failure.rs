//! Why a copy ends, and when it is tried again.

use std::time::Duration;

use ferry_wire::mirror::FailureKind;
use ferry_wire::{ApiError, LeaderEpoch, Offset};

/// A message is stored with its partition's state, and may quote the source.
const MAX_MESSAGE_BYTES: usize = 600;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub(crate) kind: FailureKind,
    pub(crate) message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { kind, message }
    }

    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }
}

/// Why a fetcher gave a partition up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Halt {
    /// The source's leader epoch has come too close to ours.
    SourceEpoch(LeaderEpoch),
    /// The source's log now starts here, past the end of the copy.
    Trimmed(Offset),
    /// What comes next may hide a tombstone. That must be stored before the copy goes on.
    KeysInDoubt,
    /// From this offset on, the copy holds a key or a transaction that the source has ended.
    StaleKey(Offset),
    /// The source may have acknowledged what the copy lacks. That must be stored before the copy
    /// goes on.
    NotSynchronous,
    Failed(Failure),
}

impl Halt {
    pub fn failed(kind: FailureKind, message: impl Into<String>) -> Self {
        Self::Failed(Failure::new(kind, message))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RetryPolicy {
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub max_attempts: i32,
}

impl RetryPolicy {
    /// With forwarding or `mode=sync`, writes wait for the next try. So that comes soon, and always.
    pub(crate) fn for_waiting_writes(self) -> Self {
        let max_backoff = self.max_backoff.min(Duration::from_secs(1));
        Self { max_backoff, max_attempts: i32::MAX, ..self }
    }

    /// Returns whether a partition that has failed `failures` times in a row, last with `kind`,
    /// tries again.
    pub(crate) fn retries(&self, kind: FailureKind, failures: i32) -> bool {
        use FailureKind::{CorruptData, Destination, SourceUnavailable};
        matches!(kind, SourceUnavailable | CorruptData | Destination)
            && failures <= self.max_attempts
    }

    /// `chance`, from 0 to 1, moves the wait by up to a fifth either way.
    pub(crate) fn backoff(&self, failures: i32, chance: f64) -> Duration {
        let doublings = failures.saturating_sub(1).clamp(0, 31);
        let wait = self.initial_backoff.saturating_mul(1 << doublings).min(self.max_backoff);
        wait.mul_f64(0.8 + 0.4 * chance)
    }
}

/// Returns the epoch that the destination must move to, if the source's has come within three of
/// it.
///
/// A consumer refuses a leader whose epoch is older than one it has seen, so ours must stay ahead.
/// The lead of ten saves a bump for each of the source's elections.
pub(crate) fn fence_epoch(source: LeaderEpoch, destination: LeaderEpoch) -> Option<LeaderEpoch> {
    let source = source.max(LeaderEpoch(0));
    (source + 3 > destination).then(|| source + 10)
}

/// A failure that leaves the copy as it is, with what the operator can do about it.
pub(crate) fn cannot_follow(kind: FailureKind, found: String) -> Halt {
    let remedy = "The copy is untouched. Stop the topic to keep it; then start it with --force to \
                  copy the source anew.";
    Halt::failed(kind, format!("{found}. {remedy}"))
}

/// A failure that is retried.
pub(crate) fn corrupt(offset: Offset, fault: impl std::fmt::Display) -> Halt {
    let message = format!("The source sent bad data at offset {offset}: {fault}.");
    Halt::failed(FailureKind::CorruptData, message)
}

pub(crate) fn failed_here(error: &ApiError) -> Halt {
    Halt::failed(FailureKind::Destination, format!("The local log failed: {error}."))
}

/// No cluster holds this many elections, and ours would have no room to stay ahead.
pub(crate) const MAX_SOURCE_EPOCH: LeaderEpoch = LeaderEpoch(i32::MAX / 2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_limit() {
        let policy = RetryPolicy {
            initial_backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(300),
            max_attempts: 20,
        };
        let millis = |failures, chance| policy.backoff(failures, chance).as_secs_f64() * 1e3;
        let waits = [millis(1, 0.5), millis(4, 0.0), millis(4, 1.0), millis(i32::MAX, 0.5)];
        assert_eq!(waits.map(f64::round), [100.0, 640.0, 960.0, 300_000.0]);
    }

    #[test]
    fn the_epoch_moves_once_the_source_is_within_three() {
        let fence = |s, d| fence_epoch(LeaderEpoch(s), LeaderEpoch(d)).map(|epoch| epoch.0);
        assert_eq!([fence(-1, 0), fence(7, 10), fence(8, 10)], [Some(10), None, Some(18)]);
    }
}

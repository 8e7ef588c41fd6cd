//! How a follower gets back in step with its leader.

use std::ops::Range;

use ferry_wire::Offset;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Realignment {
    TruncateTo(Offset),
    /// The leader no longer has what comes next: empty the log and go on from here.
    RestartAt(Offset),
}

/// The leader named the newest epoch that both logs may share, and where it ends there. The logs
/// agree at most until it ends in either. The next fetch checks again.
pub fn after_divergence(
    leader_epoch_end: Offset,
    own_epoch_end: Option<Offset>,
    own_end: Offset,
) -> Realignment {
    Realignment::TruncateTo(leader_epoch_end.min(own_epoch_end.unwrap_or(own_end)))
}

/// Returns `None` if the leader's log has since come to hold the follower's end.
pub fn after_out_of_range(leader: Range<Offset>, own_end: Offset) -> Option<Realignment> {
    if own_end < leader.start {
        Some(Realignment::RestartAt(leader.start))
    } else {
        (own_end > leader.end).then_some(Realignment::TruncateTo(leader.end))
    }
}

/// Returns what must precede an append that begins at `first_base`. A leader that has deleted up to
/// the middle of a batch no longer knows the epochs before it, and so lets a diverged log end
/// there.
pub fn after_overlap(
    first_base: Offset,
    leader_start: Offset,
    own_end: Offset,
) -> Option<Realignment> {
    (first_base < own_end && own_end == leader_start)
        .then_some(Realignment::RestartAt(leader_start))
}

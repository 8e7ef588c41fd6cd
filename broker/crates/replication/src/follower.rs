//! How a follower gets back in step with its leader.

use std::ops::Range;

use ferry_wire::Offset;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    TruncateTo(Offset),
    /// The leader no longer has what comes next: empty the log and go on from here.
    RestartAt(Offset),
}

/// The leader named the newest epoch that both logs may share, and where it ends there. The logs
/// agree at most until it ends in either. The next fetch checks again.
pub fn repair_divergence(
    leader_epoch_end: Offset,
    own_epoch_end: Option<Offset>,
    own_end: Offset,
) -> Repair {
    Repair::TruncateTo(leader_epoch_end.min(own_epoch_end.unwrap_or(own_end)))
}

/// `None` if the leader's log has since come to hold the follower's end.
pub fn repair_out_of_range(leader: Range<Offset>, own_end: Offset) -> Option<Repair> {
    if own_end < leader.start {
        Some(Repair::RestartAt(leader.start))
    } else {
        (own_end > leader.end).then_some(Repair::TruncateTo(leader.end))
    }
}

/// What must precede an append that begins at `first_base`. A leader that has deleted up to the
/// middle of a batch no longer knows the epochs before it, and so lets a diverged log end there.
pub fn repair_overlap(first_base: Offset, leader_start: Offset, own_end: Offset) -> Option<Repair> {
    (first_base < own_end && own_end == leader_start).then_some(Repair::RestartAt(leader_start))
}

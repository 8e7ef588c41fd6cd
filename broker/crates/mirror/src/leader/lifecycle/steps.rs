//! What the lifecycle and its driver say to each other.

use ferry_wire::mirror::{DesiredState, MirrorCut};
use ferry_wire::{LeaderEpoch, Offset, Timestamp};

use crate::leader::rewind::Rewind;
use crate::protocol::config::OnTrim;
use crate::protocol::failure::{Halt, RetryPolicy};
use crate::protocol::state::StoredState;

/// What the metadata and the local log say of a partition now.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    pub run: Offset,
    pub desired: DesiredState,
    /// It is false once the partition is writable.
    pub held: bool,
    /// A switch has ended the copy, so the producers must be kept.
    pub is_switched: bool,
    /// The topic's term, with `mode=sync`.
    pub sync_term: Option<Offset>,
    /// The stop has yet to learn which open transactions to commit.
    pub awaits_conclusion: bool,
    pub recoveries: i32,
    pub leader_epoch: LeaderEpoch,
    pub log_end: Offset,
    pub is_compacted: bool,
    pub on_trim: OnTrim,
    /// What the source has lost may be cut from the copy.
    pub follow_unclean: bool,
    pub retry: RetryPolicy,
}

/// What the driver must do next. It reports one [`Event`] before it asks again.
///
/// The driver drops the lifecycle when the broker stops leading, and when a new run begins.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Step {
    Load,
    Store(StoredState),
    /// Ask the source where its log starts, and for its leader epoch. The `first` time, also refuse
    /// a loop, and find how much of a log that was here before can stay.
    Align {
        first: bool,
    },
    /// Find the offset up to which the source still has what was copied.
    Locate,
    /// Remove every batch that reaches `to`. The `first` time, the log is as it was before the start.
    Truncate {
        to: Offset,
        first: bool,
    },
    /// Have the controller raise the leader epoch to this, unless it has changed, and wait to see it.
    RaiseEpoch(LeaderEpoch),
    /// See whether enough replicas are in sync, or `all`, and each has fetched at the log's end in
    /// this epoch.
    AwaitReplicas {
        all: bool,
    },
    /// Move the log up to `origin` if it ends below, and fetch from its end.
    StartFetching {
        origin: Offset,
    },
    /// Take the partition from its fetcher, and wait for any write that is under way.
    StopFetching,
    /// Move an empty log up to `origin`, and find the end of the epochs up to `stop_epoch`.
    MeasureCut {
        stop_epoch: LeaderEpoch,
        origin: Offset,
    },
    /// End the transactions that are still open, and sync the log to disk. They are aborted, but
    /// for those that the source had decided to commit, if the log is synchronous.
    Seal {
        is_synchronous: bool,
    },
    /// Have the controller move the producer ids past the mirrored ones, keep the cut for a
    /// failback, and allow writes. The cut's partition is the driver's to fill in.
    Release {
        cut: Option<MirrorCut>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event {
    Loaded(Option<StoredState>),
    Stored(StoredState),
    Aligned {
        source_start: Offset,
        source_epoch: LeaderEpoch,
        rewind: Option<Rewind>,
    },
    /// The source has the copy's records up to this offset. It is `None` if the source cannot tell.
    Located(Option<Offset>),
    /// The log was truncated under this leader epoch.
    Truncated(LeaderEpoch),
    Replicated,
    /// The replicas are not there yet.
    Waiting,
    FetchingStarted,
    FetchingStopped,
    CutMeasured {
        offset: Offset,
        epoch: LeaderEpoch,
    },
    Sealed,
    /// The controller has decided; the facts show it.
    Decided,
    /// The step may or may not have taken effect.
    Interrupted,
    /// A fetch went well, and what it brought is in the log.
    Fetched,
    /// An audit has found the copy's keys to be the source's.
    Audited,
    /// The copy has been synchronous in this term since then.
    Synchronous(Offset, Timestamp),
    Halted(Halt),
}

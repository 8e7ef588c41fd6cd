//! What must hold at every moment, and what the runs must come to at least once.

mod partitions;
mod quorum;

use std::cell::RefCell;
use std::collections::BTreeSet;

use ferry_wire::mirror::MirrorState;

pub use self::partitions::{PartitionChecks, copying, taking_a_write};
pub use self::quorum::QuorumChecks;

pub type Transition = (MirrorState, MirrorState);

/// The table in `ferry_mirror`'s lifecycle, less those between EPOCH_FENCING and FAILED: no
/// simulated step fails there.
const TRANSITIONS: &[(MirrorState, &[MirrorState])] = {
    use MirrorState::*;
    &[
        (Unknown, &[LogAlignment, Stopping]),
        (LogAlignment, &[EpochFencing, Mirroring, Stopping, Failed]),
        (EpochFencing, &[Mirroring, Stopping]),
        (Mirroring, &[EpochFencing, UleRecovery, Pausing, Stopping, Failed]),
        (UleRecovery, &[Mirroring, Stopping, Failed]),
        (Pausing, &[Paused, Stopping]),
        (Paused, &[Mirroring, Stopping]),
        (Stopping, &[Stopped, Failed]),
        (Failed, &[LogAlignment, Mirroring, UleRecovery, Stopping]),
    ]
};

/// Something that shows that the faults went deep.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sight {
    QuorumTruncation,
    QuorumSnapshotInstalled,
    QuorumBatchLost,
    WipedDisk,
    Acknowledgement,
    BatchLost,
    CleanShutdown,
    FollowerTruncation,
    FollowerRestart,
    HoleFilled,
    EndLost,
    LastResortLeader,
    Failback,
    Restart,
    StartFromScratch,
    SkippedGap,
    CrashAt(Transition),
    NewLeaderAt(Transition),
}

impl Sight {
    pub fn all() -> impl Iterator<Item = Self> {
        use Sight::*;
        let transitions =
            TRANSITIONS.iter().flat_map(|(from, to)| to.iter().map(|to| (*from, *to)));
        [QuorumTruncation, QuorumSnapshotInstalled, QuorumBatchLost, WipedDisk]
            .into_iter()
            .chain([Acknowledgement, BatchLost, CleanShutdown, FollowerTruncation, FollowerRestart])
            .chain([HoleFilled, EndLost, LastResortLeader])
            .chain([Failback, Restart, StartFromScratch, SkippedGap])
            .chain(transitions.flat_map(|at| [CrashAt(at), NewLeaderAt(at)]))
    }
}

#[derive(Default)]
pub struct Sights(pub RefCell<BTreeSet<Sight>>);

impl Sights {
    pub fn note(&self, sight: Sight) {
        assert!(Sight::all().any(|known| known == sight), "{sight:?} should never happen");
        self.0.borrow_mut().insert(sight);
    }
}

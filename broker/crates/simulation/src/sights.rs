//! What the runs must come to at least once. Otherwise they could pass because nothing happens.

use std::collections::BTreeSet;
use std::fmt;

use ferry_wire::forwarding::SwitchPhase;
use ferry_wire::mirror::MirrorState;
use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sight {
    CleanShutdown,
    CrashInTheMiddleOfATurn,
    UnsyncedBytesLost,
    WipedDisk,
    FullDisk,
    FlippedBit,
    EndLost,
    MetadataLogTruncated,
    MetadataSnapshot,
    VoterRemovedAndAdded,
    ReplicaTruncated,
    Reassignment,
    TransactionInDoubt,
    TransactionAborted,
    SourceCompacted,
    SourceRecreated,
    Failback,
    ForcedStart,
    WriteAfterPromotion,
    CrashAt(MirrorState),
    FaultAt(SwitchPhase),
    SwitchUnderFaults,
    DirectWriteFenced,
    FailoverUnderFaults,
    CommitDecidedByStop,
    SynchronousAfterDetach,
    LossAdmitted,
}

static SEEN: Mutex<BTreeSet<Sight>> = Mutex::new(BTreeSet::new());

impl Sight {
    pub fn all() -> impl Iterator<Item = Self> {
        use MirrorState::*;
        use Sight::*;
        let states = [
            LogAlignment,
            EpochFencing,
            Mirroring,
            UleRecovery,
            Pausing,
            Paused,
            Stopping,
            Stopped,
            Failed,
        ];
        [
            CleanShutdown,
            CrashInTheMiddleOfATurn,
            UnsyncedBytesLost,
            WipedDisk,
            FullDisk,
            FlippedBit,
            EndLost,
        ]
        .into_iter()
        .chain([MetadataLogTruncated, MetadataSnapshot, ReplicaTruncated, Reassignment])
        .chain([VoterRemovedAndAdded, TransactionInDoubt, TransactionAborted])
        .chain([SourceCompacted, SourceRecreated, Failback, ForcedStart, WriteAfterPromotion])
        .chain(states.map(CrashAt))
        .chain([SwitchUnderFaults, DirectWriteFenced])
        .chain([FailoverUnderFaults, CommitDecidedByStop, SynchronousAfterDetach, LossAdmitted])
        .chain([SwitchPhase::Draining, SwitchPhase::Holding, SwitchPhase::Lifting].map(FaultAt))
    }

    pub fn note(self) {
        tracing::info!("sight: {self}");
        SEEN.lock().insert(self);
    }

    pub fn seen() -> BTreeSet<Self> {
        SEEN.lock().clone()
    }
}

impl fmt::Display for Sight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

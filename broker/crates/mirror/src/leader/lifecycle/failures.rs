//! What an operator is told of the failures that the lifecycle finds, each with its remedy.

use ferry_wire::Offset;
use ferry_wire::mirror::{FailureKind, OffsetRange};

use crate::protocol::failure::Failure;

pub(super) fn trimmed(start: Offset, end: Offset) -> Failure {
    let message = format!(
        "The source deleted offsets {} before they were copied. To go on without them, run \
         kafka-cluster-mirrors --recover; on.source.trim=follow does so unasked.",
        OffsetRange { start, end }
    );
    Failure::new(FailureKind::SourceTrimmed, message)
}

pub(super) fn missed_tombstone(from: Offset) -> Failure {
    let message = format!(
        "The copy's keys differ from the source's from offset {from} on: it was behind for so long \
         that the source dropped a tombstone, or a transaction's marker, before it was copied. Run \
         kafka-cluster-mirrors --recover to cut the copy there and fetch the rest anew."
    );
    Failure::new(FailureKind::MissedTombstone, message)
}

pub(super) fn diverged(lost: OffsetRange) -> Failure {
    let message = format!(
        "The source has lost offsets {lost}, as after an unclean election. The copy is untouched. \
         Stop the topic to keep it, or set mirror.unclean.leader.election.enable=true and run \
         kafka-cluster-mirrors --recover to cut them here too."
    );
    Failure::new(FailureKind::Diverged, message)
}

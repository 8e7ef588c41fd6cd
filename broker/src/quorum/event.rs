//! What the quorum's driver is asked, and told.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use ferry_cluster::LoadedMetadata;
use ferry_raft::{Description, Input, Position, QuorumId, Request, Response, VoterChange};
use ferry_wire::{ApiError, LeaderEpoch, Offset};
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use super::images::Images;

pub(super) type ImageSubscription = (LoadedMetadata, Arc<Images>);

pub(super) type AppendOutcome = oneshot::Sender<Result<(), ApiError>>;

pub(super) type Answer = oneshot::Sender<Result<Response, ResponseError>>;

pub(super) enum QuorumEvent {
    Input(Input),
    /// Another node's request, and the quorum that it names as its own.
    Request(Request, Option<QuorumId>, Answer),
    Describe(oneshot::Sender<Option<Description>>),
    /// Records that were decided in `epoch`, on the image that ends at `base`.
    Append {
        epoch: LeaderEpoch,
        base: Offset,
        values: Vec<Bytes>,
        outcome: AppendOutcome,
    },
    ChangeVoters(VoterChange, AppendOutcome),
    Subscribe(oneshot::Sender<ImageSubscription>),
    SnapshotWritten(io::Result<(Position, u64)>),
}

//! Where the fetching of one partition stands.

use std::sync::Arc;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::{LeaderEpoch, Offset, TopicId};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::DropGuard;

use super::append::PartitionCopy;
use super::ranges::Backlog;
use super::read_replica::ReadFrom;
use super::validation::Cursor;
use crate::copy::MirrorLeader;
use crate::protocol::failure::Halt;
use crate::source::unavailable;

/// A source's election is no failure, unless the partition has no working leader for this long.
const MAX_TROUBLE: Duration = Duration::from_secs(10);

/// A partition is in at most one such queue, so their length is bounded by the partition count.
pub(crate) type FetchQueue = mpsc::UnboundedSender<Vec<MirrorFetchState>>;

/// A partition to fetch. The manager or one fetcher owns it.
pub(crate) struct MirrorFetchState {
    pub copy: Arc<PartitionCopy>,
    pub cursor: Cursor,
    /// The topic's id on the source, once it is known to have one.
    pub source_id: Option<TopicId>,
    /// Whether the source's leader knows the topic by that id now.
    pub fetch_by_id: bool,
    /// The source leader that it was last sent to.
    pub source_leader: Option<SourceLeader>,
    /// It is `None` until the manager has routed the partition.
    pub read_from: Option<ReadFrom>,
    /// The source has denied having the topic, and has not shown since that it is the same one.
    pub was_missing: bool,
    /// The last reply had no records, though the source has some for it.
    pub is_withheld: bool,
    /// The leader epoch by which the source fences our fetches, or [`LeaderEpoch::NONE`].
    pub source_epoch: LeaderEpoch,
    /// Whether that leader has been asked if its epochs fit the copy's.
    pub epochs_checked: bool,
    /// The source's high watermark, if its last word on the partition left nothing to do.
    pub caught_up_at: Option<Offset>,
    /// It has had an answer since the last request, so a session must be told where it stands now.
    pub was_answered: bool,
    pub lead: FollowerLead,
    /// It is known only over a long link.
    pub backlog: Option<Backlog>,
    /// With `mode=sync`, the partition is confirmed to its source leader until this is dropped.
    pub confirming: Option<DropGuard>,
    pub troubled_since: Option<Instant>,
    pub missing_since: Option<Instant>,
    pub not_before: Instant,
}

pub(crate) struct SourceLeader {
    pub address: String,
    /// The leader epoch in the source's metadata.
    pub epoch: LeaderEpoch,
}

impl MirrorFetchState {
    pub fn new(copy: Arc<PartitionCopy>, cursor: Cursor, source_id: Option<TopicId>) -> Self {
        Self {
            copy,
            cursor,
            source_id,
            fetch_by_id: false,
            source_leader: None,
            read_from: None,
            was_missing: false,
            is_withheld: false,
            source_epoch: LeaderEpoch::NONE,
            epochs_checked: false,
            caught_up_at: None,
            was_answered: false,
            lead: FollowerLead::default(),
            backlog: None,
            confirming: None,
            troubled_since: None,
            missing_since: None,
            not_before: Instant::now(),
        }
    }

    /// Readies the partition for another search after `backoff`, unless it has failed by now.
    pub fn troubled(mut self, cause: &ClientError, backoff: Duration) -> Option<Self> {
        let now = Instant::now();
        if self.read_from.and_then(ReadFrom::follower).is_some() {
            self.read_from = Some(ReadFrom::Leader);
            return Some(self);
        }
        self.copy.lose_sight_of_source();
        if !cause.is_retriable() || now > *self.troubled_since.get_or_insert(now) + MAX_TROUBLE {
            self.copy.halt(Halt::Failed(unavailable(cause)));
            return None;
        }
        self.not_before = now + backoff;
        Some(self)
    }
}

/// How far a copy may run ahead of its followers, give or take as much again.
const MAX_LEAD_BYTES: usize = 8 << 20;

/// Keeps a copy from outrunning its followers, which would drop them from the ISR.
#[derive(Default)]
pub(crate) struct FollowerLead {
    mark: Offset,
    bytes_past_mark: usize,
}

impl FollowerLead {
    pub fn add(&mut self, bytes: usize) {
        self.bytes_past_mark += bytes;
    }

    pub fn is_too_long(&mut self, leader: &MirrorLeader) -> bool {
        if self.bytes_past_mark <= MAX_LEAD_BYTES {
            return false;
        }
        let offsets = leader.reader().offsets();
        // With too few replicas nothing commits, and the records are still safer here than nowhere.
        if offsets.high_watermark < self.mark && leader.partition.check_enough_replicas().is_ok() {
            return true;
        }
        *self = Self { mark: offsets.end, bytes_past_mark: 0 };
        false
    }
}

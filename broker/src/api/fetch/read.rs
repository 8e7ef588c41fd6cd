//! Finds the records for a fetch.

use std::sync::Arc;

use ferry_log::{AbortedTransaction, EpochEnd, FileSlice, Isolation, LogError, LogOffsets};
use ferry_replica::Partition;
use ferry_replica::replication::{FetchPosition, check_epoch};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;

use super::old_clients::{Screened, screen};
use super::read_ahead::{CheckedAhead, NextRead};
use super::session::Wanted;
use crate::request::Part;

/// Small slices are read at once until a response has this much. The rest stays in its files.
const MAX_COPIED_BYTES: usize = 32 * 1024;

pub(super) struct Query {
    pub targets: Vec<FetchTarget>,
    pub follower: Option<NodeId>,
    pub isolation: Isolation,
    /// The client reads what waits for it, above the high watermark.
    pub is_sync_mirror: bool,
    pub max_bytes: usize,
    pub zstd_allowed: bool,
    /// The client takes a MIRROR_PID_RESET for data and fails on an empty batch, so it gets neither.
    pub is_simple_client: bool,
}

pub(super) struct FetchTarget {
    pub partition: Result<Arc<Partition>, ResponseError>,
    pub wanted: Wanted,
    /// What is sent counts toward a reassignment's throttle.
    pub is_throttled: bool,
    /// The records are held back in this request, by that throttle or by the client's quota.
    pub held_back: bool,
    /// Where the leader's last batch before the fetch ends. See [`FetchPosition::held_end`].
    pub held_end: Option<Offset>,
    /// The follower from which the consumer is to read instead.
    pub read_replica: Option<NodeId>,
    /// The consumer reads from this broker as a follower.
    pub is_followed: bool,
    /// Its offset is past the end of a copy, but the source may have it.
    pub awaits_copy: bool,
    pub checked: Option<CheckedAhead>,
}

impl FetchTarget {
    fn position(&self) -> FetchPosition {
        FetchPosition {
            leader_epoch: self.wanted.current_leader_epoch,
            offset: self.wanted.offset,
            last_epoch: self.wanted.last_fetched_epoch,
            is_doubted: false,
            held_end: self.held_end,
        }
    }

    /// The epoch in which this broker may serve it now.
    fn serving_epoch(&self, partition: &Partition) -> Result<LeaderEpoch, ResponseError> {
        let epoch = if self.is_followed {
            let following = partition.matched_leader().filter(|it| !it.mirrored);
            following.ok_or(ResponseError::NotLeaderOrFollower)?.epoch
        } else {
            partition.leadership().map_err(|error| error.kind)?.epoch
        };
        check_epoch(self.wanted.current_leader_epoch, epoch).map(|()| epoch)
    }

    /// The next read fills the same room with other batches, so it may be somewhat larger.
    pub fn read_after(&self, found: &FetchedPartition) -> Option<NextRead> {
        let (offset, max_bytes) = (found.next_offset?, self.wanted.max_bytes.min(2 * found.size()));
        Some(NextRead { partition: self.partition.clone().ok()?, offset, max_bytes })
    }

    /// Returns its partition, if that is mirrored and has yet to reach its offset.
    pub fn trailing_copy(&self) -> Option<&Partition> {
        let partition = self.partition.as_deref().ok()?;
        let is_mirrored = partition.leadership().ok()?.topic.is_mirrored(self.wanted.index);
        (is_mirrored && self.position().is_ahead_of(partition.reader())).then_some(partition)
    }
}

/// The answer for one partition.
#[derive(Default)]
pub(super) struct FetchedPartition {
    pub error: Option<ResponseError>,
    pub offsets: Option<LogOffsets>,
    pub diverging: Option<EpochEnd>,
    pub read_replica: Option<NodeId>,
    /// A mirrored partition's follower is told that the log ends here, with no batch left to fetch.
    pub gap_end: Option<Offset>,
    /// A synchronous mirror is told the term in which the partition waits for it.
    pub sync_term: Option<Offset>,
    pub aborted: Option<Vec<AbortedTransaction>>,
    pub records: Vec<Part>,
    /// More is ready than was taken, as at a segment's end.
    pub has_more: bool,
    /// Where the records end, if more are ready.
    pub next_offset: Option<Offset>,
}

impl FetchedPartition {
    pub fn size(&self) -> usize {
        self.records.iter().map(Part::len).sum()
    }

    /// Returns whether the client must hear of this at once.
    pub fn is_final(&self) -> bool {
        self.error.is_some()
            || self.diverging.is_some()
            || self.gap_end.is_some()
            || self.read_replica.is_some()
    }
}

impl Query {
    /// With `may_block` false, gives up if any partition has something to read.
    pub fn read(&self, may_block: bool) -> Option<Vec<FetchedPartition>> {
        let mut taken = 0;
        let read_one = |target: &FetchTarget| {
            let found = match self.look(target) {
                Ok((_, found)) if found.has_more && !may_block => return None,
                Ok((partition, found)) if found.has_more => self.take(partition, target, taken),
                looked => looked.map(|(_, found)| found),
            };
            let found = found.unwrap_or_else(|error| FetchedPartition {
                error: Some(error),
                // As in Kafka, the list is empty if there is no such partition, and otherwise null.
                aborted: target.partition.is_err().then(Vec::new),
                ..FetchedPartition::default()
            });
            taken += found.size();
            Some(found)
        };
        self.targets.iter().map(read_one).collect()
    }

    /// How far the client may read, and the term to tell it.
    fn view_of(&self, partition: &Partition) -> (Isolation, Option<Offset>) {
        if self.is_sync_mirror { partition.view_of_mirror() } else { (self.isolation, None) }
    }

    /// Returns all that can be said without the disk.
    pub fn look<'a>(
        &self,
        target: &'a FetchTarget,
    ) -> Result<(&'a Partition, FetchedPartition), ResponseError> {
        let (partition, wanted) =
            (target.partition.as_deref().map_err(|error| *error)?, &target.wanted);
        if target.is_followed {
            return Ok((partition, self.look_as_follower(partition, target)?));
        }
        let leadership = partition.leadership().map_err(|error| error.kind)?;
        let is_doubted =
            self.follower.filter(|_| wanted.last_fetched_epoch.is_none()).is_some_and(|id| {
                let log = partition.reader().past_trailing_gap(wanted.log_start)..wanted.offset;
                partition.with_followers(|leader, _| leader.doubts(id, log)) != Ok(false)
            });
        let diverging = if target.awaits_copy && target.trailing_copy().is_some() {
            leadership.check_epoch(wanted.current_leader_epoch).map_err(|error| error.kind)?;
            None
        } else {
            let position = FetchPosition { is_doubted, ..target.position() };
            position.divergence(partition.reader(), leadership.epoch)?
        };
        let (isolation, sync_term) = self.view_of(partition);
        let offsets = as_shown(partition.reader().offsets(), isolation);
        let mut found =
            FetchedPartition { offsets: Some(offsets), diverging, sync_term, ..Default::default() };
        if diverging.is_some() {
            return Ok((partition, found));
        }
        found.aborted = (self.isolation == Isolation::Committed).then(Vec::new);
        if self.follower.is_some() && leadership.topic.is_mirrored(wanted.index) {
            let end = partition.reader().past_trailing_gap(wanted.offset);
            found.gap_end = Some(end).filter(|end| *end > wanted.offset);
        }
        found.read_replica = target.read_replica;
        found.has_more =
            !target.held_back && !found.is_final() && wanted.offset < offsets.limit(isolation);
        Ok((partition, found))
    }

    /// Only the leader may say that a position is wrong, so the consumer is sent back to it.
    fn look_as_follower(
        &self,
        partition: &Partition,
        target: &FetchTarget,
    ) -> Result<FetchedPartition, ResponseError> {
        let epoch = target.serving_epoch(partition)?;
        if target.position().divergence(partition.reader(), epoch) != Ok(None) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let offsets = partition.reader().offsets();
        Ok(FetchedPartition {
            offsets: Some(offsets),
            aborted: (self.isolation == Isolation::Committed).then(Vec::new),
            has_more: !target.held_back && target.wanted.offset < offsets.limit(self.isolation),
            ..FetchedPartition::default()
        })
    }

    fn take(
        &self,
        partition: &Partition,
        target @ FetchTarget { wanted, checked, .. }: &FetchTarget,
        taken: usize,
    ) -> Result<FetchedPartition, ResponseError> {
        let failed = |error: LogError| {
            if target.is_followed {
                return ResponseError::NotLeaderOrFollower;
            }
            // The repair has logged it. Clients retry one of these codes, and report the other.
            if matches!(error, LogError::Missing { .. }) && partition.is_beyond_repair() {
                return ResponseError::CorruptMessage;
            } else if matches!(error, LogError::Missing { .. }) {
                return ResponseError::KafkaStorageError;
            }
            let error = ApiError::from(error);
            if error.kind == ResponseError::KafkaStorageError {
                tracing::error!("cannot read {}: {}", partition.name(), error.message);
            }
            error.kind
        };
        let room = wanted.max_bytes.min(self.max_bytes.saturating_sub(taken));
        let checked = checked.as_ref().and_then(CheckedAhead::if_recent);
        let (isolation, sync_term) = self.view_of(partition);
        let mut offset = wanted.offset;
        let (read, screened) = loop {
            // The first batch comes whole, or a consumer with a small limit would be stuck on it.
            let read =
                partition.reader().read_trusting(checked, offset, room, isolation, taken == 0);
            let mut read = read.map_err(failed)?;
            let screened = read.slice.take().map(|slice| self.screen(slice)).transpose();
            match screened.map_err(|error| failed(error.into()))? {
                Some(hidden) if hidden.shown.is_empty() => offset = read.next_offset,
                screened => break (read, screened.unwrap_or_default()),
            }
        };
        let records = parts(screened.shown, taken).map_err(|error| failed(error.into()))?;
        // Had this broker begun to follow meanwhile, these could be another leader's records.
        target.serving_epoch(partition)?;
        if screened.has_zstd && !self.zstd_allowed {
            return Err(ResponseError::UnsupportedCompressionType);
        }
        let has_more = !records.is_empty()
            && (screened.is_cut || read.next_offset < read.offsets.limit(isolation));
        Ok(FetchedPartition {
            offsets: Some(as_shown(read.offsets, isolation)),
            // The partition may have gone on alone during the read.
            sync_term: sync_term.filter(|_| self.view_of(partition).1 == sync_term),
            aborted: (self.isolation == Isolation::Committed).then_some(read.aborted),
            has_more,
            next_offset: (has_more && !screened.is_cut).then_some(read.next_offset),
            records,
            ..FetchedPartition::default()
        })
    }

    fn screen(&self, slice: FileSlice) -> std::io::Result<Screened> {
        if self.is_simple_client || !self.zstd_allowed {
            return screen(&slice, self.is_simple_client);
        }
        Ok(Screened { shown: vec![slice], ..Screened::default() })
    }
}

/// To a synchronous mirror, the high watermark is the end of what it may read.
fn as_shown(offsets: LogOffsets, isolation: Isolation) -> LogOffsets {
    match isolation {
        Isolation::Replicated(_) => {
            LogOffsets { high_watermark: offsets.limit(isolation), ..offsets }
        }
        _ => offsets,
    }
}

/// `taken` is what the response has already.
fn parts(slices: Vec<FileSlice>, mut taken: usize) -> std::io::Result<Vec<Part>> {
    let part = |slice: FileSlice| {
        taken += slice.length;
        if slice.length < Part::MIN_ZERO_COPY_BYTES && taken <= MAX_COPIED_BYTES {
            return slice.read().map(Part::Bytes);
        }
        Ok(Part::File(slice))
    };
    slices.into_iter().map(part).collect()
}

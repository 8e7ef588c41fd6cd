//! Answering fetches.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferry_wire::{LeaderEpoch, Offset};
use kafka_protocol::ResponseError;

use super::{Quorum, Role};
use crate::ready::Read;
use crate::{Body, Fetch, FetchSnapshot, LogView, Position, ReplyTo};

pub(super) const MAX_FETCH_BYTES: usize = 8 << 20;
/// This allows one held fetch for each node of the cluster. Further fetches are answered at once.
const MAX_HELD: usize = 10_000;
const MAX_WAIT: Duration = Duration::from_secs(30);

/// A fetch that waits for records, or for more of them to commit.
#[derive(Debug)]
pub(super) struct HeldFetch {
    reply_to: ReplyTo,
    fetch: Fetch,
    pub until: Instant,
}

impl Quorum {
    pub(super) fn on_fetch(&mut self, reply_to: ReplyTo, mut fetch: Fetch, log: &impl LogView) {
        if let Err(error) = self.check_leads(fetch.epoch) {
            return self.reply(reply_to, Body::Refused(error));
        }
        if let Some(correction) = correction(fetch.log_end, log) {
            self.hear(fetch.replica, None, log);
            return self.reply(reply_to, correction);
        }
        // A replica that does not say what it knows is told of each change from here on.
        fetch.high_watermark = fetch.high_watermark.min(self.announced_high_watermark());
        self.hear(fetch.replica, Some(fetch.log_end.offset), log);
        let wait = if self.held.len() < MAX_HELD { fetch.max_wait } else { Duration::ZERO };
        self.held.push(HeldFetch { reply_to, fetch, until: self.now.instant + wait.min(MAX_WAIT) });
    }

    pub(super) fn release_fetches(&mut self, log: &impl LogView) {
        for held in std::mem::take(&mut self.held) {
            let HeldFetch { reply_to, fetch, until } = held;
            let has_news = fetch.log_end.offset < log.end().offset
                || fetch.high_watermark < self.announced_high_watermark();
            if let Err(error) = self.check_leads(fetch.epoch) {
                self.reply(reply_to, Body::Refused(error));
            } else if !has_news && self.now.instant < until {
                self.held.push(held);
            } else if let Some(correction) = correction(fetch.log_end, log) {
                self.reply(reply_to, correction);
            } else {
                let response = self.response(Body::Records {
                    batches: Bytes::new(),
                    log_start: log.start().offset,
                    high_watermark: self.leaders_high_watermark,
                });
                let (from, max_bytes) =
                    (fetch.log_end.offset, fetch.max_bytes.min(MAX_FETCH_BYTES));
                self.ready.reads.push((reply_to, response, Read::Log { from, max_bytes }));
            }
        }
    }

    pub(super) fn on_fetch_snapshot(
        &mut self,
        reply_to: ReplyTo,
        fetch: FetchSnapshot,
        log: &impl LogView,
    ) {
        let FetchSnapshot { replica, epoch, snapshot, position, max_bytes } = fetch;
        let size = self.check_leads(epoch).and_then(|()| match log.snapshot_size(snapshot) {
            None => Err(ResponseError::SnapshotNotFound),
            Some(size) if position >= size => Err(ResponseError::PositionOutOfRange),
            Some(size) => Ok(size),
        });
        let size = match size {
            Ok(size) => size,
            Err(error) => return self.reply(reply_to, Body::Refused(error)),
        };
        self.hear(replica, None, log);
        let length = (size - position).min(max_bytes.min(MAX_FETCH_BYTES) as u64) as usize;
        let response = self.response(Body::Chunk { snapshot, size, position, bytes: Bytes::new() });
        let read = Read::Snapshot { id: snapshot, from: position, length };
        self.ready.reads.push((reply_to, response, read));
    }

    fn announced_high_watermark(&self) -> Offset {
        self.leaders_high_watermark.unwrap_or(Offset::NONE)
    }

    pub(super) fn check_leads(&self, epoch: LeaderEpoch) -> Result<(), ResponseError> {
        match (epoch.cmp(&self.epoch()), &self.role) {
            (Ordering::Less, _) => Err(ResponseError::FencedLeaderEpoch),
            (Ordering::Greater, _) => Err(ResponseError::UnknownLeaderEpoch),
            (Ordering::Equal, Role::Leader(_)) => Ok(()),
            (Ordering::Equal, _) => Err(ResponseError::NotLeaderOrFollower),
        }
    }
}

/// Returns what a replica must do first, unless its log is a prefix of this one.
fn correction(theirs: Position, log: &impl LogView) -> Option<Body> {
    let start = log.start();
    let out_of_reach = theirs.offset < start.offset
        || theirs.epoch < start.epoch
        || (theirs.offset == start.offset && theirs.epoch != start.epoch);
    if let Some(snapshot) = log.latest_snapshot().filter(|_| out_of_reach) {
        return Some(Body::Snapshot(snapshot));
    }
    let ours = log.end_of_epoch(theirs.epoch);
    (ours.epoch != theirs.epoch || ours.offset < theirs.offset).then_some(Body::Diverging(ours))
}

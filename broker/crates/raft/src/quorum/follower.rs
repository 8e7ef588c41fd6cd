//! Finding the leader, and copying its log or its snapshot.

use std::time::Duration;

use bytes::Bytes;
use ferry_wire::batch::batches;
use ferry_wire::{LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;

use super::serve::MAX_FETCH_BYTES;
use super::{CommittedLogDiffers, Quorum, Role};
use crate::ready::Write;
use crate::{
    Body, Fetch, FetchSnapshot, LogView, Position, QuorumConfig, Request, RequestClass,
    VoterHistory, VoterSet, snapshot,
};

/// Kafka cannot serve a larger snapshot either.
const MAX_SNAPSHOT_BYTES: u64 = i32::MAX as u64;

#[derive(Debug, Default)]
pub(super) struct Follower {
    /// The last fetch succeeded, so the node helps nobody to unseat the leader.
    pub in_touch: bool,
    pub leader_resigned: bool,
    /// The last fetch from the leader failed, so another voter may know of a new one.
    searching: bool,
    /// It has gone a whole time-out with no leader, so the voters that it knows may all be gone.
    pub is_astray: bool,
    /// A static leader has heard this voter's directory id.
    pub is_introduced: bool,
    download: Option<(Position, Vec<u8>)>,
}

impl Follower {
    pub fn lose_touch(&mut self) {
        self.in_touch = false;
        self.searching = true;
    }
}

impl Quorum {
    pub(super) fn fetch(&mut self, log: &impl LogView) {
        if self.requests.is_fetching() {
            return;
        }
        let Some(source) = self.choose_source() else { return };
        let (replica, epoch) = (self.may_acknowledge().then_some(self.local.key), self.epoch());
        let max_bytes = MAX_FETCH_BYTES;
        let request = if let Role::Follower(Follower { download: Some((id, bytes)), .. }) =
            &self.role
        {
            let (snapshot, position) = (*id, bytes.len() as u64);
            Request::FetchSnapshot(FetchSnapshot { replica, epoch, snapshot, position, max_bytes })
        } else {
            // Only an empty answer shows that it has caught up, so that is not worth waiting for.
            let hurried = self.is_catching_up() && (self.may_acknowledge() || !self.is_voter());
            Request::Fetch(Fetch {
                replica,
                epoch,
                log_end: log.end(),
                high_watermark: self.leaders_high_watermark.unwrap_or(Offset::NONE),
                max_wait: if hurried { Duration::ZERO } else { self.timeouts.fetch_wait() },
                max_bytes,
            })
        };
        self.send(source, request);
    }

    fn choose_source(&mut self) -> Option<NodeId> {
        // A new leader makes itself known to voters, but observers must ask around.
        if let Role::Follower(follower) = &self.role
            && (!follower.searching || self.is_voter() && !follower.is_astray)
        {
            return self.election.leader;
        }
        let mut sources = self.other_voters();
        sources.extend(self.leader().filter(|leader| !sources.contains(leader)));
        sources.extend((0..self.bootstrap_servers).map(QuorumConfig::bootstrap_id));
        self.searches = self.searches.wrapping_add(1);
        sources.get(self.searches.checked_rem(sources.len())?).copied()
    }

    /// `body` is `None` unless the answer is of this epoch.
    pub(super) fn on_fetched(
        &mut self,
        from: NodeId,
        body: Option<Body>,
        log: &impl LogView,
    ) -> Result<(), CommittedLogDiffers> {
        let Role::Follower(follower) = &mut self.role else { return Ok(()) };
        if self.election.leader != Some(from) {
            return Ok(());
        }
        let download = follower.download.take();
        let progressed = match body {
            Some(Body::Records { batches, high_watermark, .. }) => {
                self.on_records(batches, high_watermark, log)
            }
            Some(Body::Diverging(theirs)) => {
                let end = log.end_of_epoch(theirs.epoch).offset.min(theirs.offset);
                self.check_keeps_committed(from, end)?;
                self.ready.write = Some(Write::Truncate(end));
                end < log.end().offset
            }
            Some(Body::Snapshot(id)) => {
                self.check_keeps_committed(from, id.offset)?;
                self.set_download(Some((id, Vec::new())));
                true
            }
            Some(Body::Chunk { snapshot, size, position, bytes }) => download
                .filter(|(id, so_far)| (*id, so_far.len() as u64) == (snapshot, position))
                .is_some_and(|(id, so_far)| self.on_chunk(id, so_far, &bytes, size)),
            // The leader has a newer one by now, and the next fetch will name it.
            Some(Body::Refused(ResponseError::SnapshotNotFound)) => true,
            _ => {
                self.set_download(download);
                false
            }
        };
        let deadline = self.fetch_deadline();
        let Role::Follower(follower) = &mut self.role else { return Ok(()) };
        if progressed && !follower.leader_resigned {
            follower.in_touch = true;
            follower.searching = false;
            follower.is_astray = false;
            self.role_ends = deadline;
            self.requests.pause(from, RequestClass::Fetch, self.now.instant);
        } else {
            follower.lose_touch();
        }
        Ok(())
    }

    fn on_records(&mut self, bytes: Bytes, committed: Option<Offset>, log: &impl LogView) -> bool {
        let (length, end) = continuation(&bytes, log.end(), self.epoch());
        if length > 0 {
            self.ready.write = Some(Write::Append(bytes.slice(..length)));
        } else if bytes.is_empty() {
            self.on_reached_leaders_end();
        } else {
            return false;
        }
        if let Some(committed) = committed {
            self.high_watermark = self.high_watermark.max(committed.min(end.offset));
        }
        self.leaders_high_watermark = self.leaders_high_watermark.max(committed);
        true
    }

    fn on_chunk(&mut self, id: Position, mut file: Vec<u8>, chunk: &[u8], size: u64) -> bool {
        if chunk.is_empty() || size > MAX_SNAPSHOT_BYTES {
            return false;
        }
        file.extend_from_slice(chunk);
        if (file.len() as u64) < size {
            self.set_download(Some((id, file)));
            return true;
        }
        let sound =
            snapshot::decode(&file).is_ok() && VoterHistory::of_snapshot(id.offset, &file).is_ok();
        if sound {
            self.high_watermark = id.offset;
            self.ready.write = Some(Write::Snapshot(id, file));
        }
        sound
    }

    fn set_download(&mut self, download: Option<(Position, Vec<u8>)>) {
        if let Role::Follower(follower) = &mut self.role {
            follower.download = download;
        }
    }

    fn check_keeps_committed(
        &self,
        leader: NodeId,
        end: Offset,
    ) -> Result<(), CommittedLogDiffers> {
        if end < self.high_watermark {
            Err(CommittedLogDiffers { leader, offset: end })
        } else {
            Ok(())
        }
    }
}

/// Returns how many of the bytes are sound batches that continue the log, and where it then ends.
/// Kafka may cut the last batch short.
fn continuation(bytes: &[u8], mut end: Position, epoch: LeaderEpoch) -> (usize, Position) {
    let mut length = 0;
    for batch in batches(bytes).map_while(Result::ok) {
        let fits = batch.base_offset() == end.offset
            && batch.next_offset() > end.offset
            && (end.epoch..=epoch).contains(&batch.leader_epoch());
        if !fits || batch.verify_crc().is_err() || VoterSet::named_in(&batch).is_err() {
            break;
        }
        length += batch.size();
        end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
    }
    (length, end)
}

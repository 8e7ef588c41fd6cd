//! The ids and epochs of fetch sessions (KIP-227), for this broker's side and for its fetchers'.

use kafka_protocol::messages::{FetchRequest, FetchResponse};

pub const NO_SESSION: i32 = 0;
/// These two epochs ask for a new session, and for none. Both close the one that the request names.
pub const OPENING: i32 = 0;
pub const WITHOUT: i32 = -1;

pub fn epoch_after(epoch: i32) -> i32 {
    epoch.checked_add(1).unwrap_or(1)
}

/// Returns whether the request, and its reply, name only the partitions that have changed.
pub fn is_incremental(request: &FetchRequest) -> bool {
    request.session_epoch > OPENING
}

/// Where a fetcher stands in its session.
#[derive(Default)]
pub struct SessionPosition {
    id: i32,
    next_epoch: i32,
}

impl SessionPosition {
    /// Until [`Self::answered`] follows, the session counts as broken, so a request may be abandoned.
    pub fn request(&mut self) -> FetchRequest {
        let epoch = std::mem::replace(&mut self.next_epoch, OPENING);
        FetchRequest::default().with_session_id(self.id).with_session_epoch(epoch)
    }

    pub fn answered(&mut self, request: &FetchRequest, response: &FetchResponse) {
        self.id = response.session_id;
        // A quota's answer says nothing of what the session holds.
        if self.id != NO_SESSION && response.error_code == 0 && response.throttle_time_ms == 0 {
            self.next_epoch = epoch_after(request.session_epoch);
        }
    }
}

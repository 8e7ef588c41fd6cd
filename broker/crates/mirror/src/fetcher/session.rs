//! A fetch session (KIP-227) with the source, so that partitions with nothing new cost neither
//! side anything.
//!
//! In a session the source chooses the order of partitions, and a cursor that is behind or in
//! doubt depends on that order. So one is kept only while every partition has caught up.

use ferry_cluster::fetch_session::{OPENING, SessionPosition, WITHOUT, is_incremental};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

/// Fewer partitions are not worth one of the source's session slots.
const MIN_PARTITIONS: usize = 16;

#[derive(Default)]
pub(crate) struct MirrorFetchSession {
    position: SessionPosition,
    partitions: usize,
}

impl MirrorFetchSession {
    /// Starts a request for so many partitions. One that has joined since the last request must not
    /// count as caught up.
    pub fn request(&mut self, partitions: usize, all_caught_up: bool) -> FetchRequest {
        let request = self.position.request();
        let before = std::mem::replace(&mut self.partitions, partitions);
        if !all_caught_up || partitions < MIN_PARTITIONS {
            request.with_session_epoch(WITHOUT)
        } else if partitions == before {
            request
        } else {
            request.with_session_epoch(OPENING)
        }
    }

    /// Returns false if the source has lost the session, and so has answered nothing.
    pub fn answered(&mut self, request: &FetchRequest, response: &FetchResponse) -> bool {
        use ResponseError::{
            FetchSessionIdNotFound, FetchSessionTopicIdError, InvalidFetchSessionEpoch,
        };
        self.position.answered(request, response);
        let is_lost = matches!(
            response.error_code.err(),
            Some(FetchSessionIdNotFound | FetchSessionTopicIdError | InvalidFetchSessionEpoch)
        );
        !(is_lost && is_incremental(request))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_goes_on_only_while_nothing_casts_doubt_on_what_it_holds() {
        let open = FetchResponse::default().with_session_id(7);
        let lost =
            FetchResponse::default().with_error_code(ResponseError::FetchSessionIdNotFound.code());
        let (none, throttled) = (FetchResponse::default(), open.clone().with_throttle_time_ms(5));
        let mut session = MirrorFetchSession::default();
        let mut fetch = |partitions, all_caught_up, response: &FetchResponse| {
            let request = session.request(partitions, all_caught_up);
            (request.session_id, request.session_epoch, session.answered(&request, response))
        };
        assert_eq!(fetch(3, true, &none), (0, WITHOUT, true));
        assert_eq!(fetch(20, true, &none), (0, OPENING, true), "the source has no slot");
        assert_eq!(fetch(20, true, &open), (0, OPENING, true));
        assert_eq!(fetch(20, true, &open), (7, 1, true));
        assert_eq!(fetch(19, true, &open), (7, OPENING, true), "a partition has left");
        assert_eq!(fetch(19, true, &throttled), (7, 1, true));
        assert_eq!(fetch(19, true, &open), (7, OPENING, true));
        assert_eq!(fetch(19, true, &lost), (7, 1, false));
        assert_eq!(fetch(19, true, &open), (0, OPENING, true));
        assert_eq!(fetch(19, false, &none), (7, WITHOUT, true));
    }
}

//! Whether one copy is synchronous. Its fetcher and its confirmer both hear of that, in any order.

use ferry_wire::Offset;
use ferry_wire::fields::Reader;
use ferry_wire::synchronous::SYNC_TERM_TAG;
use kafka_protocol::messages::fetch_response::PartitionData;
use parking_lot::Mutex;

use crate::protocol::failure::Halt;

pub(crate) struct Synchrony {
    pub term: Offset,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    /// It is set before the partition's state can say so, and never cleared.
    is_synchronous: bool,
    /// How many replies have brought records for which the source did not wait.
    unawaited_replies: u64,
}

/// Returns whether a fetch reply has records for which the source does not wait in this term.
pub(crate) fn has_unawaited_records(data: &PartitionData, term: Offset) -> bool {
    let tag = data.unknown_tagged_fields.get(&(SYNC_TERM_TAG as i32));
    let awaited_in = tag.and_then(|bytes| Reader::new(bytes, true).get::<Offset>().ok());
    awaited_in != Some(term) && data.records.as_ref().is_some_and(|it| !it.is_empty())
}

impl Synchrony {
    pub fn new(term: Offset, is_synchronous: bool) -> Self {
        Self { term, state: Mutex::new(State { is_synchronous, unawaited_replies: 0 }) }
    }

    pub fn is_synchronous(&self) -> bool {
        self.state.lock().is_synchronous
    }

    /// A synchronous copy takes no such records. A stop could mistake them for those of an earlier
    /// transaction, and commit them.
    pub fn admit(&self, data: &PartitionData) -> Result<(), Halt> {
        if !has_unawaited_records(data, self.term) {
            return Ok(());
        }
        let mut state = self.state.lock();
        state.unawaited_replies += 1;
        if state.is_synchronous { Err(Halt::NotSynchronous) } else { Ok(()) }
    }

    pub fn unawaited_replies(&self) -> u64 {
        self.state.lock().unawaited_replies
    }

    /// The source has found the copy caught up, when it had had so many unawaited replies. Returns
    /// whether that makes it synchronous.
    pub fn catch_up(&self, unawaited_replies: u64) -> bool {
        let mut state = self.state.lock();
        state.unawaited_replies == unawaited_replies
            && !std::mem::replace(&mut state.is_synchronous, true)
    }
}

//! "Persist this before you send that", as a type.

use bytes::Bytes;
use ferry_wire::Offset;

use crate::{Body, ElectionState, Message, Position, ReplyTo, Response, Storage};

/// The outcome of one step. It must be [persisted](Self::persist) before the next.
#[derive(Debug, Default)]
#[must_use]
pub struct Ready {
    pub(crate) election: Option<ElectionState>,
    pub(crate) write: Option<Write>,
    pub(crate) messages: Vec<Message>,
    /// Responses that still lack their bytes.
    pub(crate) reads: Vec<(ReplyTo, Response, Read)>,
}

#[derive(Debug)]
pub(crate) enum Write {
    Append(Bytes),
    Truncate(Offset),
    Snapshot(Position, Vec<u8>),
}

#[derive(Debug)]
pub(crate) enum Read {
    Log { from: Offset, max_bytes: usize },
    Snapshot { id: Position, from: u64, length: usize },
}

impl Ready {
    pub fn is_empty(&self) -> bool {
        let writes = self.election.is_some() || self.write.is_some();
        !writes && self.messages.is_empty() && self.reads.is_empty()
    }

    /// Makes the step durable, and returns what may then be sent.
    pub fn persist<S: Storage>(self, storage: &mut S) -> Result<Vec<Message>, S::Error> {
        let Self { election, write, mut messages, reads } = self;
        // The election is stored first, so that the log never holds an epoch that the node could
        // forget.
        if let Some(election) = election {
            storage.store_election(&election)?;
        }
        match write {
            Some(Write::Append(batches)) => {
                storage.append(&batches)?;
                storage.sync()?;
            }
            Some(Write::Truncate(end)) => storage.truncate(end)?,
            Some(Write::Snapshot(id, bytes)) => storage.install_snapshot(id, &bytes)?,
            None => {}
        }
        for (reply_to, mut response, read) in reads {
            if let Body::Records { batches: bytes, .. } | Body::Chunk { bytes, .. } =
                &mut response.body
            {
                *bytes = match read {
                    Read::Log { from, max_bytes } => storage.read(from, max_bytes)?,
                    Read::Snapshot { id, from, length } => {
                        storage.read_snapshot(id, from, length)?
                    }
                };
            }
            messages.push(Message::Response(reply_to, response));
        }
        Ok(messages)
    }
}

//! The requests under way: at most one for each peer and class.

use std::collections::BTreeMap;
use std::time::Instant;

use ferry_wire::NodeId;

use crate::{Request, RequestClass, RequestId};

#[derive(Debug)]
pub(super) struct Requests {
    next_id: u64,
    busy: BTreeMap<(NodeId, RequestClass), Busy>,
}

#[derive(Debug)]
struct Busy {
    until: Instant,
    /// The request that awaits its response. It is `None` during a pause between requests.
    awaited: Option<(RequestId, Request)>,
}

impl Requests {
    pub fn starting_at(next_id: u64) -> Self {
        Self { next_id, busy: BTreeMap::new() }
    }

    pub fn begin(&mut self, to: NodeId, request: &Request, until: Instant) -> Option<RequestId> {
        let key = (to, request.class());
        if self.busy.contains_key(&key) {
            return None;
        }
        let id = RequestId(self.next_id);
        self.next_id = self.next_id.wrapping_add(1);
        self.busy.insert(key, Busy { until, awaited: Some((id, request.clone())) });
        Some(id)
    }

    /// Returns the request if it was still awaited, and rests its class until `retry_at`.
    pub fn finish(&mut self, id: RequestId, retry_at: Instant) -> Option<(NodeId, Request)> {
        self.busy.iter_mut().find_map(|(&(peer, _), busy)| {
            let (_, request) = busy.awaited.take_if(|(awaited, _)| *awaited == id)?;
            busy.until = retry_at;
            Some((peer, request))
        })
    }

    /// Moves the end of a pause.
    pub fn pause(&mut self, peer: NodeId, class: RequestClass, until: Instant) {
        let busy = self.busy.entry((peer, class)).or_insert(Busy { until, awaited: None });
        if busy.awaited.is_none() {
            busy.until = until;
        }
    }

    pub fn is_fetching(&self) -> bool {
        self.busy.keys().any(|(_, class)| *class == RequestClass::Fetch)
    }

    pub fn expire(&mut self, now: Instant) {
        self.busy.retain(|_, busy| busy.until > now);
    }

    pub fn forget_all(&mut self) {
        self.busy.clear();
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.busy.values().map(|busy| busy.until)
    }
}

//! One run of a node: it steps the state machine, and digests what commits.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use ferry_raft::{
    Input, LogView, Message, Position, Quorum, ReplyTo, Request, RequestId, Response, Storage,
    VoterChange, snapshot,
};
use ferry_wire::batch::{Batch, DECOMPRESSION_CEILING};
use ferry_wire::{NodeId, Now, Timestamp};

use crate::checks::{QuorumChecks, State};
use crate::disk::{Disk, PowerCut};
use crate::network::Packet;

#[derive(Clone)]
pub enum Payload {
    Request(RequestId, Request),
    /// It is `None` if the connection was refused.
    Response(RequestId, Option<Response>),
}

/// The machine, for the length of one turn.
pub struct Turn<'a> {
    pub now: Now,
    pub disk: &'a mut Disk,
    pub outbox: &'a mut Vec<Packet<Payload>>,
    pub checks: &'a mut QuorumChecks,
    pub fetch_bytes: usize,
}

pub struct Process {
    id: NodeId,
    pub quorum: Quorum,
    pub state: State,
    pub wakes_at: Duration,
    askers: BTreeMap<ReplyTo, (NodeId, RequestId, Request)>,
    requests_seen: u64,
}

impl Process {
    pub fn new(id: NodeId, quorum: Quorum) -> Self {
        let (state, wakes_at, askers) = Default::default();
        Self { id, quorum, state, wakes_at, askers, requests_seen: 0 }
    }

    pub fn accept(&mut self, from: NodeId, id: RequestId, request: Request) -> Input {
        self.requests_seen += 1;
        let reply_to = ReplyTo(self.requests_seen);
        self.askers.insert(reply_to, (from, id, request.clone()));
        Input::Request(reply_to, request)
    }

    pub fn append(&mut self, records: usize, turn: &mut Turn) -> Result<(), PowerCut> {
        let basis = (self.quorum.epoch(), turn.disk.end().offset);
        let values = vec![Bytes::from_static(b"record"); records];
        if let Some(ready) = self.quorum.append(basis, values, turn.disk, turn.now) {
            ready.persist(turn.disk)?;
        }
        self.step(Input::Tick, turn)
    }

    /// A change that the leader refuses is left undone.
    pub fn change(&mut self, change: VoterChange, turn: &mut Turn) -> Result<(), PowerCut> {
        if let Ok(ready) = self.quorum.change_voters(change, turn.disk, turn.now) {
            ready.persist(turn.disk)?;
        }
        self.step(Input::Tick, turn)
    }

    /// What was put in the outbox has left the machine, even if its power then fails.
    pub fn step(&mut self, mut input: Input, turn: &mut Turn) -> Result<(), PowerCut> {
        for _ in 0..100 {
            let was_tick = matches!(input, Input::Tick);
            let ready = self.quorum.step(input, turn.disk, turn.now).unwrap();
            if was_tick && ready.is_empty() {
                self.replay(turn.disk, turn.checks);

                return Ok(());
            }
            for message in ready.persist(turn.disk)? {
                self.send(message, turn);
            }
            input = Input::Tick;
        }
        panic!("node {} never comes to rest", self.id);
    }

    fn send(&mut self, message: Message, turn: &mut Turn) {
        let (to, payload) = match message {
            Message::Request { to, id, request } => {
                turn.checks.request_sent(&request);
                // Every node is a bootstrap server, and a node's id is its place among them.
                let to = to.known().unwrap_or(NodeId(-2 - to.0));
                (to, Payload::Request(id, limited(request, turn.fetch_bytes)))
            }
            Message::Response(reply_to, response) => {
                let (to, id, request) = self.askers.remove(&reply_to).unwrap();
                turn.checks.response_sent(self.id, &request, &response);
                (to, Payload::Response(id, Some(response)))
            }
        };
        turn.outbox.push(Packet { from: self.id, to, payload });
    }

    pub fn take_snapshot(&self, disk: &mut Disk, keep_previous: bool) {
        let State { end, digest } = self.state;
        if end > disk.latest_snapshot().unwrap_or_default() {
            let digest = Bytes::copy_from_slice(&digest.to_be_bytes());
            // The padding makes a snapshot arrive in pieces.
            let values = [digest, vec![0; 200].into()];
            let (voters, quorum_id) = (disk.voters.at(end.offset), disk.voters.quorum_id());
            let file = snapshot::encode(end, Timestamp(0), voters, quorum_id, values);
            disk.add_snapshot(end, file, keep_previous);
        }
    }

    fn replay(&mut self, disk: &Disk, checks: &mut QuorumChecks) {
        if let Some(end) = disk.latest_snapshot().filter(|id| id.offset > self.state.end.offset) {
            self.load_snapshot(end, disk);
            checks.replayed(self.state, self.quorum.epoch());
        }
        while self.state.end.offset < self.quorum.high_watermark() {
            let bytes = disk.read(self.state.end.offset, 0).unwrap();
            let batch = Batch::parse(&bytes).expect("what is committed is in the log");
            let mut hasher = DefaultHasher::new();
            (self.state.digest, batch.crc()).hash(&mut hasher);
            let end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
            self.state = State { end, digest: hasher.finish() };

            checks.replayed(self.state, self.quorum.epoch());
        }
    }

    fn load_snapshot(&mut self, end: Position, disk: &Disk) {
        let data = snapshot::decode(disk.snapshot(end)).unwrap();
        let records = data[0].records(DECOMPRESSION_CEILING).unwrap();
        let mut values = records.iter().map(|record| record.unwrap().value.unwrap());
        let digest = u64::from_be_bytes(values.next().unwrap().try_into().unwrap());
        self.state = State { end, digest };
    }
}

fn limited(mut request: Request, bytes: usize) -> Request {
    match &mut request {
        Request::Fetch(fetch) => fetch.max_bytes = bytes,
        Request::FetchSnapshot(fetch) => fetch.max_bytes = bytes,
        _ => {}
    }
    request
}

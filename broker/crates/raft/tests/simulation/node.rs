//! One machine, and the process that drives the quorum on it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use ferry_raft::{
    Input, LogView, Message, Position, Quorum, QuorumConfig, ReplyTo, Request, RequestId, Response,
    Storage, snapshot,
};
use ferry_wire::batch::{DECOMPRESSION_CEILING, batches};
use ferry_wire::{NodeId, Timestamp};

use crate::checks::Checks;
use crate::clock::Clock;
use crate::disk::{Disk, PowerCut};
use crate::network::Packet;

#[derive(Clone)]
pub enum Payload {
    Request(RequestId, Request),
    /// None if the connection was refused.
    Response(RequestId, Option<Response>),
}

/// What a process is woken for.
pub enum Stimulus {
    Input(Input),
    Packet(Packet<Payload>),
    /// A client's write, which only a leader takes.
    Write(Vec<[u8; 8]>),
}

/// What the committed log builds. It stands in for the cluster's image.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub end: Position,
    digest: u64,
}

pub struct Node {
    pub config: QuorumConfig,
    pub clock: Clock,
    pub disk: Disk,
    pub process: Option<Process>,
    /// Small, so that logs and snapshots arrive in pieces.
    pub fetch_bytes: usize,
}

pub struct Process {
    pub quorum: Quorum,
    pub state: State,
    pub wakes_at: Duration,
    askers: BTreeMap<ReplyTo, (NodeId, RequestId, Request)>,
    requests_seen: u64,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.config.id
    }

    pub fn leads(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.quorum.leader() == Some(self.id()))
    }

    pub fn boot(&mut self, seed: u64, time: Duration) {
        let (config, stored) = (self.config.clone(), self.disk.election.clone());
        self.process = Some(Process {
            quorum: Quorum::new(config, stored, &self.disk, seed, self.clock.read(time)),
            state: State::default(),
            wakes_at: time,
            askers: BTreeMap::new(),
            requests_seen: 0,
        });
    }

    /// What was put in `outbox` has left the machine, even if its power then fails.
    pub fn wake(
        &mut self,
        stimulus: Stimulus,
        time: Duration,
        outbox: &mut Vec<Packet<Payload>>,
        checks: &mut Checks,
    ) -> Result<(), PowerCut> {
        let (from, now) = (self.id(), self.clock.read(time));
        let Some(process) = &mut self.process else { return Ok(()) };
        let mut input = match stimulus {
            Stimulus::Input(input) => input,
            Stimulus::Packet(packet) => process.accept(packet),
            Stimulus::Write(values) => {
                let basis = (process.quorum.epoch(), self.disk.end().offset);
                if let Some(ready) = process.quorum.append(basis, values, &self.disk, now) {
                    ready.persist(&mut self.disk)?;
                }
                Input::Tick
            }
        };
        for _ in 0..100 {
            let was_tick = matches!(input, Input::Tick);
            let ready = process.quorum.step(input, &self.disk, now).unwrap();
            if was_tick && ready.is_empty() {
                process.wakes_at = self.clock.time_of(process.quorum.next_deadline());
                process.replay(&self.disk, checks);
                return Ok(());
            }
            for message in ready.persist(&mut self.disk)? {
                let (to, payload) = match message {
                    Message::Request { to, id, request } => {
                        checks.request_sent(&request);
                        (to, Payload::Request(id, limited(request, self.fetch_bytes)))
                    }
                    Message::Response(reply_to, response) => {
                        let (to, id, request) = process.askers.remove(&reply_to).unwrap();
                        checks.response_sent(from, &request, &response);
                        (to, Payload::Response(id, Some(response)))
                    }
                };
                outbox.push(Packet { from, to, payload });
            }
            input = Input::Tick;
        }
        panic!("node {from} never comes to rest");
    }

    pub fn take_snapshot(&mut self, keep_previous: bool) {
        let Some(Process { state, .. }) = &self.process else { return };
        if state.end > self.disk.latest_snapshot().unwrap_or_default() {
            let file = snapshot::encode(state.end, Timestamp(0), [state.digest.to_be_bytes()]);
            self.disk.add_snapshot(state.end, file, keep_previous);
        }
    }
}

impl Process {
    fn accept(&mut self, packet: Packet<Payload>) -> Input {
        match packet.payload {
            Payload::Response(id, response) => Input::Response(id, response),
            Payload::Request(id, request) => {
                self.requests_seen += 1;
                let reply_to = ReplyTo(self.requests_seen);
                self.askers.insert(reply_to, (packet.from, id, request.clone()));
                Input::Request(reply_to, request)
            }
        }
    }

    fn replay(&mut self, disk: &Disk, checks: &mut Checks) {
        if let Some(end) = disk.latest_snapshot().filter(|id| id.offset > self.state.end.offset) {
            let data = snapshot::decode(disk.snapshot(end)).unwrap();
            let records = data[0].records(DECOMPRESSION_CEILING).unwrap();
            let value = records.iter().next().unwrap().unwrap().value.unwrap();
            self.state = State { end, digest: u64::from_be_bytes(value.try_into().unwrap()) };
            checks.replayed(self.state, self.quorum.epoch());
        }
        while self.state.end.offset < self.quorum.high_watermark() {
            let bytes = disk.read(self.state.end.offset, 0).unwrap();
            let batch = batches(&bytes).next().expect("what is committed is in the log").unwrap();
            let mut hasher = DefaultHasher::new();
            (self.state.digest, batch.crc()).hash(&mut hasher);
            let end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
            self.state = State { end, digest: hasher.finish() };
            checks.replayed(self.state, self.quorum.epoch());
        }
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

//! Steps the quorum and replays what commits, like `broker/src/quorum`.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use ferry_metadata::{ClusterImage, Record};
use ferry_raft::{
    Input, LogView, Message, Position, Quorum, ReplyTo, Request, RequestId, Storage, snapshot,
};
use ferry_wire::batch::{Batch, DECOMPRESSION_CEILING};
use ferry_wire::{LeaderEpoch, NodeId, Now, Offset, Timestamp};

use crate::checks::QuorumChecks;
use crate::machine::{Disk, Payload, PowerCut};
use crate::network::Packet;

/// Stands for all of a committed prefix of the log.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub end: Position,
    digest: u64,
}

/// What the rest of a node knows of the quorum.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Standing {
    pub leader: Option<NodeId>,
    pub epoch: LeaderEpoch,
    /// This node leads, and has replayed all that earlier leaders wrote.
    pub active: bool,
    pub caught_up: bool,
}

/// Records, and the epoch and log end on which they were decided.
pub type Append = ((LeaderEpoch, Offset), Vec<Record>);

/// The machine, for the length of one turn.
pub struct Turn<'a> {
    pub now: Now,
    pub disk: &'a mut Disk,
    pub outbox: &'a mut Vec<Packet<Payload>>,
    pub checks: &'a mut QuorumChecks,
    pub fetch_bytes: usize,
}

pub struct Member {
    id: NodeId,
    pub quorum: Quorum,
    pub state: State,
    pub image: ClusterImage,
    pub standing: Standing,
    askers: BTreeMap<ReplyTo, (NodeId, RequestId, Request)>,
    requests_seen: u64,
}

impl Member {
    pub fn new(id: NodeId, quorum: Quorum) -> Self {
        let (state, image, standing, askers) = Default::default();
        Self { id, quorum, state, image, standing, askers, requests_seen: 0 }
    }

    pub fn accept(&mut self, from: NodeId, id: RequestId, request: Request) -> Input {
        self.requests_seen += 1;
        let reply_to = ReplyTo(self.requests_seen);
        self.askers.insert(reply_to, (from, id, request.clone()));
        Input::Request(reply_to, request)
    }

    pub fn append(&mut self, (basis, records): Append, turn: &mut Turn) -> Result<(), PowerCut> {
        let values = records.iter().map(Record::encode);
        if let Some(ready) = self.quorum.append(basis, values, turn.disk, turn.now) {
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
                self.update_standing(turn.disk);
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

    fn update_standing(&mut self, disk: &Disk) {
        let (known, replayed) = (self.standing, self.state.end.offset);
        let (leader, epoch) = (self.quorum.leader(), self.quorum.epoch());
        let caught_up = self.quorum.leaders_high_watermark().is_some_and(|end| replayed >= end);
        let has_whole_log =
            (known.active && known.epoch == epoch) || (caught_up && replayed == disk.end().offset);
        let active = leader == Some(self.id) && has_whole_log;
        self.standing = Standing { leader, epoch, active, caught_up: known.caught_up || caught_up };
    }

    pub fn take_snapshot(&self, disk: &mut Disk, keep_previous: bool) {
        let State { end, digest } = self.state;
        if end > disk.latest_snapshot().unwrap_or_default() {
            let records = self.image.to_records();
            let digest = Bytes::copy_from_slice(&digest.to_be_bytes());
            let values = [digest].into_iter().chain(records.iter().map(Record::encode));
            disk.add_snapshot(end, snapshot::encode(end, Timestamp(0), values), keep_previous);
        }
    }

    fn replay(&mut self, disk: &Disk, checks: &mut QuorumChecks) {
        if let Some(end) = disk.latest_snapshot().filter(|id| id.offset > self.state.end.offset) {
            self.load_snapshot(end, disk);
            checks.replayed(self.state, &self.image, self.quorum.epoch());
        }
        while self.state.end.offset < self.quorum.high_watermark() {
            let bytes = disk.read(self.state.end.offset, 0).unwrap();
            let batch = Batch::parse(&bytes).expect("what is committed is in the log");
            if !batch.is_control() {
                for record in &batch.records(DECOMPRESSION_CEILING).unwrap() {
                    self.replay_value(record.unwrap().value.unwrap());
                }
            }
            let mut hasher = DefaultHasher::new();
            (self.state.digest, batch.crc()).hash(&mut hasher);
            let end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
            self.state = State { end, digest: hasher.finish() };
            self.image.skip_to(end.offset);
            checks.replayed(self.state, &self.image, self.quorum.epoch());
        }
    }

    fn load_snapshot(&mut self, end: Position, disk: &Disk) {
        let data = snapshot::decode(disk.snapshot(end)).unwrap();
        let records = data[0].records(DECOMPRESSION_CEILING).unwrap();
        let mut values = records.iter().map(|record| record.unwrap().value.unwrap());
        let digest = u64::from_be_bytes(values.next().unwrap().try_into().unwrap());
        (self.state, self.image) = (State { end, digest }, ClusterImage::default());
        values.for_each(|value| self.replay_value(value));
        self.image.skip_to(end.offset);
    }

    fn replay_value(&mut self, value: &[u8]) {
        self.image.replay(&Record::decode(value).unwrap()).unwrap();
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

//! The machines, the network between them, and the passing of time.

use std::time::Duration;

use ferry_raft::{
    Endpoint, Input, KRAFT_VERSIONS, LogView, Quorum, QuorumConfig, ReplicaKey, Timeouts, Voter,
    VoterChange, VoterSet,
};
use ferry_wire::NodeId;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use uuid::Uuid;

use crate::checks::{QuorumChecks, check_cannot_be_undone};
use crate::clock::Clock;
use crate::disk::Disk;
use crate::network::{Network, Packet};
use crate::process::{Payload, Process, Turn};

pub const TIMEOUTS: Timeouts = Timeouts {
    election: Duration::from_millis(500),
    election_backoff_max: Duration::from_millis(500),
    fetch: Duration::from_secs(1),
    request: Duration::from_millis(500),
    retry_backoff: Duration::from_millis(100),
};
const PATIENCE: Duration = Duration::from_secs(120);

/// What a process is woken for.
pub enum Stimulus {
    Alarm,
    Retire,
    Packet(Packet<Payload>),
    /// Only the quorum's leader takes this many records.
    Write(usize),
    Change(VoterChange),
}

pub struct Node {
    pub config: QuorumConfig,
    pub clock: Clock,
    pub disk: Disk,
    pub process: Option<Process>,
    /// It is small, so that logs and snapshots arrive in pieces.
    pub fetch_bytes: usize,
    /// Its clock runs on meanwhile, as after SIGSTOP.
    pub frozen_until: Duration,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.config.local.key.id
    }

    pub fn leads(&self) -> bool {
        self.running().is_some_and(|process| process.quorum.leader() == Some(self.id()))
    }

    pub fn running(&self) -> Option<&Process> {
        self.process.as_ref()
    }
}

pub struct World {
    pub time: Duration,
    pub random: SmallRng,
    /// The first voters, and then the observers. A node's id is its index.
    pub nodes: Vec<Node>,
    pub voters: usize,
    pub network: Network<Payload>,
    pub checks: QuorumChecks,
}

fn voter(id: NodeId, directory: Uuid) -> Voter {
    let endpoint = Endpoint { listener: "CONTROLLER".into(), host: id.to_string(), port: 9093 };
    Voter { key: ReplicaKey { id, directory }, endpoints: vec![endpoint], versions: KRAFT_VERSIONS }
}

impl World {
    /// No node runs yet.
    pub fn new(seed: u64, voters: usize, observers: usize) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let ids = |count| (0..count as i32).map(NodeId);
        let static_voters = VoterSet::from_iter(ids(voters).map(|id| voter(id, Uuid::nil())));
        let nodes = ids(voters + observers).map(|id| Node {
            config: QuorumConfig {
                local: voter(id, Uuid::from_u128(random.random())),
                static_voters: static_voters.clone(),
                bootstrap_servers: 0,
                timeouts: TIMEOUTS,
            },
            clock: Clock::new(&mut random),
            disk: Disk::default(),

            frozen_until: Duration::ZERO,
            process: None,
            fetch_bytes: [100, 100, 400, 1 << 20][random.random_range(0..4)],
        });
        let (nodes, network) = (nodes.collect(), Network::new());
        let (time, checks) = Default::default();
        Self { time, random, nodes, voters, network, checks }
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.iter().map(Node::id).collect()
    }

    pub fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    pub fn leaders(&self) -> Vec<NodeId> {
        self.nodes.iter().filter(|node| node.leads()).map(Node::id).collect()
    }

    pub fn boot(&mut self, id: NodeId) {
        let (seed, time) = (self.random.random(), self.time);
        let Node { config, clock, disk, process, .. } = self.node(id);
        process.get_or_insert_with(|| {
            let stored = disk.election.clone();
            Process::new(id, Quorum::new(config.clone(), stored, disk, seed, clock.read(time)))
        });
    }

    pub fn crash(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        node.process = None;
        node.frozen_until = Duration::ZERO;
        node.disk.crash(&mut self.random);
        self.checks.crashed(id, &node.disk);
    }

    pub fn wipe(&mut self, id: NodeId) {
        self.crash(id);
        self.node(id).disk.wipe();
        self.checks.wiped(id);
    }

    pub fn isolate(&mut self, side: &[NodeId]) {
        self.network.split(side, &self.ids());
    }

    /// Offers a batch to each node that believes that it leads.
    pub fn write(&mut self) {
        for leader in self.leaders() {
            let records = self.random.random_range(1..4);
            self.wake(leader, Stimulus::Write(records));
        }
    }

    pub fn wake(&mut self, id: NodeId, stimulus: Stimulus) {
        let Node { clock, disk, process, fetch_bytes, .. } = &mut self.nodes[id.0 as usize];
        let Some(process) = process else { return };
        let (now, fetch_bytes, mut outbox) = (clock.read(self.time), *fetch_bytes, Vec::new());
        let turn =
            &mut Turn { now, disk, outbox: &mut outbox, checks: &mut self.checks, fetch_bytes };
        let stepped = match stimulus {
            Stimulus::Alarm => process.step(Input::Tick, turn),
            Stimulus::Retire => process.step(Input::Retire, turn),
            Stimulus::Write(records) => process.append(records, turn),
            Stimulus::Change(change) => process.change(change, turn),
            Stimulus::Packet(Packet { from, payload: Payload::Request(id, request), .. }) => {
                let input = process.accept(from, id, request);
                process.step(input, turn)
            }
            Stimulus::Packet(Packet { payload: Payload::Response(id, answer), .. }) => {
                process.step(Input::Response(id, answer), turn)
            }
        };
        process.wakes_at = clock.time_of(process.quorum.next_deadline());
        if stepped.is_err() {
            self.crash(id);
        } else if process.quorum.leader() == Some(id) {
            self.checks.leads(id, process.quorum.epoch(), disk);
        }
        if let Some(end) = self.checks.take_commit() {
            // Only a leader is the first to see a commit, and it has counted the set that it has now.
            let node = &self.nodes[id.0 as usize];
            let voters =
                node.disk.voters.at(node.disk.end().offset).unwrap_or(&node.config.static_voters);
            let disks = voters.iter().map(|voter| &self.nodes[voter.key.id.0 as usize].disk);
            check_cannot_be_undone(end, &Vec::from_iter(disks));
        }
        for packet in outbox {
            self.network.send(packet, self.time, &mut self.random);
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_while(duration, |_| true);
    }

    /// Returns how long it took.
    pub fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> Duration {
        let started = self.time;
        self.run_while(PATIENCE, |world| !holds(world));
        assert!(holds(self), "gave up waiting until {what}");
        self.time - started
    }

    /// Runs until a new record has reached every running node, and each such voter votes.
    pub fn settle(&mut self) -> NodeId {
        let (before, started) = (self.checks.committed_end(), self.time);
        loop {
            self.write();
            self.run_for(TIMEOUTS.fetch);
            let mut members = self.nodes.iter().filter_map(Node::running);
            let end = self.checks.committed_end();
            let all_there = members.all(|it| it.state.end == end && !it.quorum.is_catching_up());
            if let ([leader], true) = (&self.leaders()[..], end > before && all_there) {
                return *leader;
            }
            assert!(self.time < started + PATIENCE, "the quorum makes no progress");
        }
    }

    pub fn run_while(&mut self, at_most: Duration, go_on: impl Fn(&Self) -> bool) {
        let end = self.time + at_most;
        while go_on(self) {
            let alarm = |node: &Node| {
                Some((node.process.as_ref()?.wakes_at.max(node.frozen_until), Some(node.id())))
            };
            let arrival = self.network.next_arrival().map(|time| (time, None));
            let next = self.nodes.iter().filter_map(alarm).chain(arrival).min();
            let Some((time, sleeper)) = next.filter(|(time, _)| *time <= end) else {
                self.time = end;
                return;
            };
            self.time = self.time.max(time);
            match sleeper {
                Some(id) => self.wake(id, Stimulus::Alarm),
                None => self.deliver(),
            }
        }
    }

    fn deliver(&mut self) {
        let packet = self.network.receive().unwrap();
        let thaw = self.node(packet.to).frozen_until;
        if thaw > self.time {
            self.network.hold(packet, thaw);
        } else if self.node(packet.to).process.is_some() {
            self.wake(packet.to, Stimulus::Packet(packet));
        } else if let Payload::Request(id, _) = packet.payload {
            let refusal =
                Packet { from: packet.to, to: packet.from, payload: Payload::Response(id, None) };
            self.network.send(refusal, self.time, &mut self.random);
        }
    }
}

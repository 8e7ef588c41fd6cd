//! The machines, the network between them, and the passing of time.

use std::time::Duration;

use ferry_raft::{Input, QuorumConfig, Timeouts};
use ferry_wire::NodeId;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::checks::Checks;
use crate::clock::Clock;
use crate::disk::Disk;
use crate::network::{Network, Packet};
use crate::node::{Node, Payload, Stimulus};

pub const TIMEOUTS: Timeouts = Timeouts {
    election: Duration::from_millis(500),
    election_backoff_max: Duration::from_millis(500),
    fetch: Duration::from_secs(1),
    request: Duration::from_millis(500),
    retry_backoff: Duration::from_millis(100),
};
const PATIENCE: Duration = Duration::from_secs(120);

pub struct World {
    pub time: Duration,
    pub random: SmallRng,
    /// The voters, and then the observers. A node's id is its index.
    pub nodes: Vec<Node>,
    pub voters: usize,
    pub network: Network<Payload>,
    pub checks: Checks,
}

impl World {
    /// No node runs yet.
    pub fn new(seed: u64, voters: usize, observers: usize) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let ids = |count| (0..count as i32).map(NodeId);
        let nodes = ids(voters + observers).map(|id| Node {
            config: QuorumConfig { id, voters: ids(voters).collect(), timeouts: TIMEOUTS },
            clock: Clock::new(&mut random),
            disk: Disk::default(),
            process: None,
            fetch_bytes: [100, 100, 400, 1 << 20][random.random_range(0..4)],
        });
        let (nodes, network, checks) = (nodes.collect(), Network::new(), Checks::default());
        Self { time: Duration::ZERO, random, nodes, voters, network, checks }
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
        if self.node(id).process.is_none() {
            self.node(id).boot(seed, time);
        }
    }

    pub fn crash(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0 as usize];
        node.process = None;
        node.disk.crash(&mut self.random);
        self.checks.crashed(node);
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
            let values =
                (0..self.random.random_range(1..4)).map(|_| self.random.random()).collect();
            self.wake(leader, Stimulus::Write(values));
        }
    }

    pub fn wake(&mut self, id: NodeId, stimulus: Stimulus) {
        let (node, mut outbox) = (&mut self.nodes[id.0 as usize], Vec::new());
        if node.wake(stimulus, self.time, &mut outbox, &mut self.checks).is_err() {
            self.crash(id);
        }
        self.checks.after_turn(&self.nodes[id.0 as usize], &self.nodes[..self.voters]);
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
            let mut processes = self.nodes.iter().filter_map(|node| node.process.as_ref());
            let end = self.checks.committed_end();
            let all_there = processes.all(|p| p.state.end == end && !p.quorum.is_catching_up());
            if let ([leader], true) = (&self.leaders()[..], end > before && all_there) {
                return *leader;
            }
            assert!(self.time < started + PATIENCE, "the quorum makes no progress");
        }
    }

    pub fn run_while(&mut self, at_most: Duration, go_on: impl Fn(&Self) -> bool) {
        let end = self.time + at_most;
        while go_on(self) {
            let alarm = |node: &Node| Some((node.process.as_ref()?.wakes_at, Some(node.id())));
            let arrival = self.network.next_arrival().map(|time| (time, None));
            let next = self.nodes.iter().filter_map(alarm).chain(arrival).min();
            let Some((time, sleeper)) = next.filter(|(time, _)| *time <= end) else {
                self.time = end;
                return;
            };
            self.time = self.time.max(time);
            match sleeper {
                Some(id) => self.wake(id, Stimulus::Input(Input::Tick)),
                None => self.deliver(),
            }
        }
    }

    fn deliver(&mut self) {
        let packet = self.network.receive().unwrap();
        if self.node(packet.to).process.is_some() {
            self.wake(packet.to, Stimulus::Packet(packet));
        } else if let Payload::Request(id, _) = packet.payload {
            let refusal =
                Packet { from: packet.to, to: packet.from, payload: Payload::Response(id, None) };
            self.network.send(refusal, self.time, &mut self.random);
        }
    }
}

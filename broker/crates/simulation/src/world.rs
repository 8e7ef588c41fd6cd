//! The machines, the network between them, and the passing of time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ferry_metadata::records::NoOp;
use ferry_metadata::{ClusterImage, Record};
use ferry_raft::{QuorumConfig, Timeouts};
use ferry_wire::NodeId;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use uuid::Uuid;

use crate::checks::{QuorumChecks, Sight};
use crate::drivers::{Host, Outside};
use crate::faults::{self, Doubt};
use crate::machine::{Clock, Disk, Node, Payload, Stimulus};
use crate::network::{Network, Packet};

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
    pub checks: QuorumChecks,
    /// Absent where the quorum runs alone.
    pub outside: Option<Rc<Outside>>,
    /// The brokers that stopped uncleanly, and have not rejoined every ISR since.
    pub doubts: BTreeMap<NodeId, Doubt>,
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
            folder: Rc::default(),
            frozen_until: Duration::ZERO,
            process: None,
            fetch_bytes: [100, 100, 400, 1 << 20][random.random_range(0..4)],
        });
        let (nodes, network) = (nodes.collect(), Network::new());
        let (time, checks, outside, doubts) = Default::default();
        Self { time, random, nodes, voters, network, checks, outside, doubts }
    }

    pub fn outside(&self) -> Rc<Outside> {
        self.outside.clone().expect("the nodes are brokers")
    }

    /// All that is committed, which no node need know yet.
    pub fn image(&self) -> &ClusterImage {
        &self.checks.image
    }

    pub fn sights(&self) -> BTreeSet<Sight> {
        let mut sights = self.outside.as_ref().map_or(BTreeSet::new(), |it| it.sights.0.take());
        for counts in self.nodes.iter().map(|node| node.disk.counts) {
            let seen = [
                (Sight::QuorumTruncation, counts.truncations),
                (Sight::QuorumSnapshotInstalled, counts.installed_snapshots),
                (Sight::QuorumBatchLost, counts.lost_batches),
                (Sight::WipedDisk, counts.wipes),
            ];
            sights.extend(seen.iter().filter(|(_, count)| *count > 0).map(|(sight, _)| sight));
        }
        sights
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
            trace!("{time:?}: {id} boots");
            self.nodes[id.0 as usize].boot(seed, time, self.outside.as_ref());
        }
    }

    /// Ends the process. Of the partitions' logs it loses nothing.
    pub fn crash(&mut self, id: NodeId) {
        trace!("{:?}: {id} ends", self.time);
        let node = &mut self.nodes[id.0 as usize];
        node.host().inspect(|host| host.tasks.drop_unstarted());
        (node.process, node.frozen_until) = (None, Duration::ZERO);
        node.folder.replicas.iter().for_each(|replica| replica.borrow_mut().give_up_role());
        node.disk.crash(&mut self.random);
        self.checks.crashed(node);
    }

    pub fn wipe(&mut self, id: NodeId) {
        self.crash(id);
        self.node(id).disk.wipe();
        self.checks.wiped(id);
        let folder = &self.nodes[id.0 as usize].folder;
        folder.replicas.iter().for_each(|replica| drop(replica.take()));
        folder.clean_epoch.take();
        folder.boot_epoch.take();
        folder.id.set(Uuid::from_u128(self.random.random()));
    }

    pub fn isolate(&mut self, side: &[NodeId]) {
        self.network.split(side, &self.ids());
    }

    /// Offers a batch to each node that believes that it leads.
    pub fn write(&mut self) {
        for leader in self.leaders() {
            let records = vec![Record::NoOp(NoOp::default()); self.random.random_range(1..4)];
            self.wake(leader, Stimulus::Write(records));
        }
    }

    /// Hands a running broker a task, as a client's request would.
    pub fn spawn<F: Future<Output = ()> + 'static>(
        &mut self,
        id: NodeId,
        task: impl FnOnce(Rc<Host>) -> F,
    ) {
        let time = self.time;
        if let Some(process) = &mut self.node(id).process {
            let host = process.host.as_ref().expect("the nodes are brokers");
            host.tasks.spawn(task(host.clone()));
            process.wakes_at = time;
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
        if let Some(sight) = self.node(id).host().and_then(|host| host.crash_point.take()) {
            faults::crash_at_step(self, id, sight);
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
            let mut members = self.nodes.iter().filter_map(Node::member);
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

impl Drop for World {
    fn drop(&mut self) {
        self.nodes.iter().filter_map(Node::host).for_each(|host| host.tasks.drop_unstarted());
    }
}

//! One node's part in the quorum. Each role has a file; this one passes inputs to them.

mod catch_up;
mod config;
mod elections;
mod follower;
mod leader;
mod membership;
mod requests;
mod serve;

use std::time::Instant;

use ferry_wire::{LeaderEpoch, NodeId, Now, Offset};
use kafka_protocol::ResponseError;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub use config::{QuorumConfig, Timeouts};
pub use leader::{Description, ReplicaState};
pub use membership::VoterChange;

use crate::{
    Body, ElectionState, Endpoint, Input, LogView, Message, Ready, ReplicaKey, ReplyTo, Request,
    RequestId, Response, Voter, VoterSet,
};
use catch_up::Census;
use elections::{Ballot, Resigned};
use follower::Follower;
use leader::Leader;
use requests::Requests;
use serve::HeldFetch;

/// ```text
/// Unattached  → Prospective
/// Follower    → Prospective
/// Prospective → Candidate, or back to Follower or Unattached
/// Candidate   → Leader, Prospective
/// Leader      → Resigned
/// Resigned    → Unattached, in the next epoch
/// ```
/// News of a later epoch, or of this epoch's leader, leads from any to Unattached or Follower.
/// An observer has only those two, unless it was a voter a moment ago.
#[derive(Debug)]
enum Role {
    Unattached,
    Follower(Follower),
    Prospective(Ballot),
    Candidate(Ballot),
    Leader(Leader),
    Resigned(Resigned),
}

/// The node cannot go on: it has applied records that the leader does not have.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "node {leader} leads with a metadata log that differs from this node's at offset {offset}, \
     which was committed; did most controllers lose their disks?"
)]
pub struct CommittedLogDiffers {
    leader: NodeId,
    offset: Offset,
}

#[derive(Debug)]
pub struct Quorum {
    id: NodeId,
    local: Voter,
    /// The last set that the log names, or else the static one.
    voters: VoterSet,
    static_voters: VoterSet,
    bootstrap_servers: usize,
    /// What a leader was last said to listen on. This node's log may be too old to know it.
    announced: Option<(NodeId, Vec<Endpoint>)>,
    timeouts: Timeouts,
    random: SmallRng,
    election: ElectionState,
    stored: Option<ElectionState>,
    role: Role,
    /// When the role runs out. A leader's is renewed by the fetches of a majority.
    role_ends: Instant,
    /// The end of what this node holds and knows to be committed. It only rises.
    high_watermark: Offset,
    /// The last high watermark that a leader made known. It may lie beyond this node's log.
    leaders_high_watermark: Option<Offset>,
    /// It is present exactly while `election.catching_up` is true.
    census: Option<Census>,
    retiring: bool,
    requests: Requests,
    held: Vec<HeldFetch>,
    /// It counts the voters asked in search of the leader.
    searches: usize,
    ready: Ready,
    /// The time of the step in progress, or of the last.
    now: Now,
}

impl Quorum {
    pub fn new(
        config: QuorumConfig,
        stored: Option<ElectionState>,
        log: &impl LogView,
        seed: u64,
        now: Now,
    ) -> Self {
        let QuorumConfig { local, static_voters, bootstrap_servers, timeouts } = config;
        let (id, end) = (local.key.id, log.end());
        let voters = log.voters().at(end.offset).unwrap_or(&static_voters).clone();
        // A node that knows no voters may yet find itself among them.
        let may_have_voted = voters.is_empty()
            || voters.find(local.key).is_some() && (voters.len() > 1 || bootstrap_servers > 0);
        let catching_up = stored
            .as_ref()
            .map_or(may_have_voted && end.offset == Offset(0), |stored| stored.catching_up);
        let known = (stored.clone().filter(|stored| stored.epoch >= end.epoch))
            .unwrap_or(ElectionState { epoch: end.epoch, ..ElectionState::default() });
        let leader =
            known.leader.filter(|leader| *leader == id || voters.with_id(*leader).is_some());
        let mut random = SmallRng::seed_from_u64(seed);
        let mut quorum = Self {
            id,
            local,
            voters,
            static_voters,
            bootstrap_servers,
            announced: None,
            timeouts,
            election: ElectionState { catching_up, leader, ..known },
            stored,
            role: Role::Unattached,
            role_ends: now.instant,
            high_watermark: log.latest_snapshot().unwrap_or_default().offset,
            leaders_high_watermark: None,
            census: catching_up.then(|| Census::new(now.instant + timeouts.election)),
            retiring: false,
            // The ids start at random, so that a response to an earlier process matches nothing.
            requests: Requests::starting_at(random.random()),
            held: Vec::new(),
            searches: 0,
            ready: Ready::default(),
            random,
            now,
        };
        match leader {
            _ if quorum.is_sole_voter() && !catching_up => {}
            Some(leader) if leader == id => quorum.become_resigned(quorum.other_voters()),
            _ => quorum.follow_or_wait(),
        }
        quorum
    }

    pub fn step(
        &mut self,
        input: Input,
        log: &impl LogView,
        now: Now,
    ) -> Result<Ready, CommittedLogDiffers> {
        self.now = now;
        self.read_voters(log);
        let committed_before = self.high_watermark;
        match input {
            Input::Tick => self.tick(log),
            Input::Request(reply_to, request) => self.on_request(reply_to, request, log),
            Input::Response(id, response) => self.on_response(id, response, log)?,
            Input::Retire => {
                self.retiring = true;
                self.resign();
            }
        }
        assert!(self.high_watermark >= committed_before, "what has committed stays committed");
        if self.stored.as_ref() != Some(&self.election) {
            let this_epoch = self.stored.as_ref().filter(|stored| stored.epoch == self.epoch());
            if let Some(vote) = this_epoch.and_then(|stored| stored.voted_for) {
                assert_eq!(self.election.voted_for, Some(vote), "a voter has one vote in an epoch");
            }
            self.stored = Some(self.election.clone());
            self.ready.election = self.stored.clone();
        }
        Ok(std::mem::take(&mut self.ready))
    }

    /// Returns when the next [`Input::Tick`] is due, if no other input comes first.
    pub fn next_deadline(&self) -> Instant {
        let timers = (self.requests.deadlines())
            .chain(self.held.iter().map(|held| held.until))
            .chain(self.census.as_ref().map(|census| census.patience_ends));
        timers.filter(|at| *at > self.now.instant).fold(self.role_ends, Instant::min)
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.election.epoch
    }

    /// The node that leads, as far as this one knows.
    pub fn leader(&self) -> Option<NodeId> {
        match &self.role {
            Role::Leader(_) => Some(self.id),
            Role::Follower(follower) if !follower.leader_resigned => self.election.leader,
            _ => None,
        }
    }

    pub fn voters(&self) -> &VoterSet {
        &self.voters
    }

    pub fn is_sole_voter(&self) -> bool {
        self.voters.len() == 1 && self.is_voter()
    }

    /// Returns where a voter or the leader is reached.
    pub fn endpoints(&self, id: NodeId) -> &[Endpoint] {
        let listed = self.voters.with_id(id).map(|voter| &voter.endpoints[..]);
        let announced = match &self.announced {
            _ if id == self.id => Some(&self.local.endpoints[..]),
            Some((leader, endpoints)) if *leader == id && self.election.leader == Some(id) => {
                Some(&endpoints[..])
            }
            _ => None,
        };
        // A static list is this node's own view of the network, and so goes first.
        let known =
            if self.voters.is_dynamic() { announced.or(listed) } else { listed.or(announced) };
        known.unwrap_or_default()
    }

    /// The end of what this node holds and knows to be committed.
    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The end of what the quorum has committed, once the present leader has made it known.
    pub fn leaders_high_watermark(&self) -> Option<Offset> {
        self.leaders_high_watermark
    }

    /// Returns whether this voter started empty and takes no part in elections yet.
    pub fn is_catching_up(&self) -> bool {
        self.election.catching_up
    }

    fn tick(&mut self, log: &impl LogView) {
        self.requests.expire(self.now.instant);
        self.take_census(log);
        self.count_acknowledgements(log);
        if self.now.instant >= self.role_ends {
            self.on_timeout(log);
        }
        // What follows speaks of the log, which must first be as this step leaves it.
        if self.ready.write.is_some() {
            return;
        }
        self.release_fetches(log);
        match self.role {
            Role::Unattached | Role::Follower(_) => {
                self.fetch(log);
                self.introduce_to_leader();
            }
            Role::Prospective(_) | Role::Candidate(_) => self.ask_for_votes(log),
            Role::Leader(_) => self.announce_epoch(),
            Role::Resigned(_) => self.announce_resignation(),
        }
    }

    fn on_request(&mut self, reply_to: ReplyTo, request: Request, log: &impl LogView) {
        let body = match request {
            Request::Vote(vote) => self.on_vote(vote, log),
            Request::BeginEpoch { leader, epoch, endpoints, voter } => {
                self.on_begin_epoch((leader, epoch), endpoints, voter)
            }
            Request::EndEpoch { leader, epoch, endpoints, successors } => {
                self.on_end_epoch((leader, epoch), endpoints, &successors)
            }
            Request::UpdateVoter { epoch, voter } => self.on_update_voter(epoch, voter),
            Request::Fetch(fetch) => return self.on_fetch(reply_to, fetch, log),
            Request::FetchSnapshot(fetch) => return self.on_fetch_snapshot(reply_to, fetch, log),
        };
        self.reply(reply_to, body.unwrap_or_else(Body::Refused));
    }

    fn on_response(
        &mut self,
        id: RequestId,
        response: Option<Response>,
        log: &impl LogView,
    ) -> Result<(), CommittedLogDiffers> {
        let retry_at = self.now.instant + self.timeouts.retry_backoff;
        let Some((from, request)) = self.requests.finish(id, retry_at) else { return Ok(()) };
        let body = response.and_then(|response| {
            let asked_in = self.epoch();
            self.observe(response.epoch, response.leader, response.endpoints);
            (response.epoch == asked_in).then_some(response.body)
        });
        match (request, body) {
            (Request::Fetch(_) | Request::FetchSnapshot(_), body) => {
                self.on_fetched(from, body, log)?;
            }
            (Request::Vote(_), Some(Body::Vote { granted })) if self.is_catching_up() => {
                self.on_census_answer(from, granted);
            }
            (Request::Vote(_), Some(Body::Vote { granted })) => self.on_ballot(from, granted, log),
            (Request::BeginEpoch { .. }, Some(Body::Acknowledged)) => {
                self.postpone_announcement(from)
            }
            (Request::EndEpoch { .. }, Some(Body::Acknowledged)) => self.on_resignation_heard(from),
            (Request::UpdateVoter { .. }, body) => self.on_introduced(from, body),
            _ => {}
        }
        Ok(())
    }

    /// Takes in what another node knows of the leader.
    fn observe(&mut self, epoch: LeaderEpoch, leader: Option<NodeId>, endpoints: Vec<Endpoint>) {
        let is_in_reach = |leader| !endpoints.is_empty() || self.voters.with_id(leader).is_some();
        // A node that is told that it leads, and does not know it, has lost its disk since.
        let leader = leader.filter(|leader| *leader != self.id && is_in_reach(*leader));
        if let Some(leader) = leader.filter(|_| epoch >= self.epoch() && !endpoints.is_empty()) {
            self.announced = Some((leader, endpoints));
        }
        if epoch > self.epoch() {
            let waiting_until = matches!(self.role, Role::Unattached).then_some(self.role_ends);
            self.enter_epoch(epoch);
            self.election.leader = leader;
            self.follow_or_wait();
            // The deadline stays, or a candidate that cannot win would keep the others from ever
            // standing.
            if let (Some(deadline), None) = (waiting_until, leader) {
                self.role_ends = deadline;
            }
        } else if epoch == self.epoch() && self.election.leader.is_none() && leader.is_some() {
            self.election.leader = leader;
            self.follow_or_wait();
        }
    }

    fn enter_epoch(&mut self, epoch: LeaderEpoch) {
        assert!(epoch > self.epoch(), "the quorum's epoch only rises");
        self.election.epoch = epoch;
        self.election.leader = None;
        self.election.voted_for = None;
        self.leaders_high_watermark = None;
    }

    fn follow_or_wait(&mut self) {
        if self.election.leader.is_some_and(|leader| leader != self.id) {
            let deadline = self.fetch_deadline();
            self.assume(Role::Follower(Follower::default()), deadline);
        } else {
            let deadline = self.election_deadline();
            self.assume(Role::Unattached, deadline);
        }
    }

    /// Answers to what an earlier role asked mean nothing to the new one.
    fn assume(&mut self, role: Role, ends: Instant) {
        self.role = role;
        self.role_ends = ends;
        self.requests.forget_all();
    }

    /// The checks on a request that only a voter may send, to `addressee`. Where the voters can
    /// change, the sender may know them better than this node does, so only static ones are compared.
    fn check_sender(
        &self,
        sender: NodeId,
        epoch: LeaderEpoch,
        addressee: ReplicaKey,
    ) -> Result<(), ResponseError> {
        let is_expected = self.voters.is_dynamic()
            || !addressee.directory.is_nil()
            || self.election.leader == Some(sender)
            || self.is_voter() && self.voters.with_id(sender).is_some();
        if epoch < self.epoch() {
            Err(ResponseError::FencedLeaderEpoch)
        } else if !addressee.admits(self.local.key) {
            // Two voters' addresses may lead to one node, or this node may have a new disk.
            Err(ResponseError::InvalidVoterKey)
        } else if sender == self.id || !is_expected {
            Err(ResponseError::InconsistentVoterSet)
        } else {
            Ok(())
        }
    }

    /// Does nothing while an earlier request is under way or has just failed.
    fn send(&mut self, to: NodeId, request: Request) {
        let timeout = self.timeouts.request + self.timeouts.fetch_wait();
        if let Some(id) = self.requests.begin(to, &request, self.now.instant + timeout) {
            self.ready.messages.push(Message::Request { to, id, request });
        }
    }

    fn response(&self, body: Body) -> Response {
        let leader = self.election.leader;
        let endpoints = leader.map_or(Vec::new(), |leader| self.endpoints(leader).into());
        Response { epoch: self.epoch(), leader, endpoints, body }
    }

    fn reply(&mut self, reply_to: ReplyTo, body: Body) {
        self.ready.messages.push(Message::Response(reply_to, self.response(body)));
    }

    pub fn is_voter(&self) -> bool {
        self.voters.find(self.local.key).is_some()
    }

    /// It leaves out a voter that had this node's id and another disk, since that one is gone.
    fn other_voters(&self) -> Vec<NodeId> {
        self.voters.iter().map(|voter| voter.key.id).filter(|id| *id != self.id).collect()
    }

    fn key_of(&self, id: NodeId) -> ReplicaKey {
        self.voters.with_id(id).map_or(ReplicaKey::with_any_directory(id), |voter| voter.key)
    }

    fn majority(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    fn election_deadline(&mut self) -> Instant {
        self.now.instant + self.timeouts.election.mul_f64(self.random.random_range(1.0..2.0))
    }

    /// Followers hear from a leader together. If they also gave up together, they would split the vote.
    fn fetch_deadline(&mut self) -> Instant {
        self.now.instant + self.timeouts.fetch.mul_f64(self.random.random_range(0.85..1.0))
    }
}

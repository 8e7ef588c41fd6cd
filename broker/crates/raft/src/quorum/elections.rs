//! Standing for election, voting, and handing leadership over.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_wire::{LeaderEpoch, NodeId};
use kafka_protocol::ResponseError;

use super::{Quorum, Role};
use crate::{Body, Endpoint, LogView, ReplicaKey, Request, Vote};

/// Each voter's answer so far, this node's own included if it is a voter.
pub(super) type Ballot = BTreeMap<NodeId, bool>;

#[derive(Debug)]
pub(super) struct Resigned {
    /// The voters that may take over, the most up to date first.
    successors: Vec<NodeId>,
    untold: Vec<NodeId>,
}

impl Quorum {
    pub(super) fn on_timeout(&mut self, log: &impl LogView) {
        let has_next_epoch = self.epoch().0 < i32::MAX;
        let is_eligible = self.is_voter() || self.is_being_removed(log);
        let may_stand = is_eligible && !self.is_catching_up() && !self.retiring && has_next_epoch;
        let is_dynamic = self.voters.is_dynamic();
        match &mut self.role {
            Role::Leader(_) => self.resign(),
            Role::Resigned(_) if may_stand => {
                self.enter_epoch(self.epoch() + 1);
                self.follow_or_wait();
            }
            Role::Resigned(_) if !is_eligible => self.follow_or_wait(),
            Role::Prospective(_) => self.give_up_standing(),
            Role::Candidate(_) if !may_stand => self.follow_or_wait(),
            _ if may_stand => {
                let deadline = self.election_deadline();
                self.assume(Role::Prospective(Ballot::new()), deadline);
                self.on_ballot(self.id, true, log);
            }
            Role::Follower(follower) => {
                follower.lose_touch();
                follower.is_astray = is_dynamic;
                self.requests.forget_all();
                self.role_ends = self.fetch_deadline();
            }
            _ => self.role_ends = self.election_deadline(),
        }
    }

    fn give_up_standing(&mut self) {
        self.follow_or_wait();
        if let (Role::Follower(follower), true) = (&mut self.role, self.voters.is_dynamic()) {
            follower.lose_touch();
            follower.is_astray = true;
        }
    }

    pub(super) fn ask_for_votes(&mut self, log: &impl LogView) {
        let (Role::Prospective(ballot) | Role::Candidate(ballot)) = &self.role else { return };
        let mut silent = self.other_voters();
        silent.retain(|voter| !ballot.contains_key(voter));
        let pre_vote = matches!(self.role, Role::Prospective(_));
        for voter in silent {
            self.ask_for_vote(voter, pre_vote, log);
        }
    }

    pub(super) fn ask_for_vote(&mut self, voter: NodeId, pre_vote: bool, log: &impl LogView) {
        let vote = Vote {
            candidate: self.local.key,
            voter: self.key_of(voter),
            epoch: self.epoch(),
            log_end: log.end(),
            pre_vote,
        };
        self.send(voter, Request::Vote(vote));
    }

    pub(super) fn on_ballot(&mut self, voter: NodeId, granted: bool, log: &impl LogView) {
        let (majority, voters) = (self.majority(), self.voters.len());
        let counts = voter != self.id || self.is_voter();
        let pre_vote = matches!(self.role, Role::Prospective(_));
        let (Role::Prospective(ballot) | Role::Candidate(ballot)) = &mut self.role else { return };
        if counts {
            ballot.insert(voter, granted);
        }
        let granting: Vec<_> = ballot.iter().filter(|(_, yes)| **yes).map(|(id, _)| *id).collect();
        let lost = voters - (ballot.len() - granting.len()) < majority;
        let won = granting.len() >= majority && !self.retiring;
        if won && pre_vote {
            self.become_candidate(log);
        } else if won {
            self.become_leader(&granting, log);
        } else if lost && pre_vote {
            self.give_up_standing();
        }
    }

    fn become_candidate(&mut self, log: &impl LogView) {
        self.enter_epoch(self.epoch() + 1);
        self.election.voted_for = Some(self.local.key);
        let deadline = self.election_deadline();
        self.assume(Role::Candidate(Ballot::new()), deadline);
        self.on_ballot(self.id, true, log);
    }

    pub(super) fn on_vote(
        &mut self,
        vote: Vote,
        log: &impl LogView,
    ) -> Result<Body, ResponseError> {
        self.check_sender(vote.candidate.id, vote.epoch, vote.voter)?;
        self.observe(vote.epoch, None, Vec::new());
        let up_to_date = vote.log_end >= log.end();
        let granted = if let Some(census) = &mut self.census {
            census.on_vote(vote, log)
        } else if vote.pre_vote {
            up_to_date && !self.has_live_leader()
        } else if let Some(chosen) = self.election.voted_for {
            chosen.admits(vote.candidate)
        } else {
            up_to_date && self.election.leader.is_none()
        };
        if granted && !vote.pre_vote && self.election.voted_for.is_none() {
            self.election.voted_for = Some(vote.candidate);
            self.follow_or_wait();
        }
        Ok(Body::Vote { granted })
    }

    fn has_live_leader(&self) -> bool {
        match &self.role {
            Role::Leader(_) => true,
            Role::Follower(follower) => follower.in_touch,
            _ => false,
        }
    }

    pub(super) fn on_begin_epoch(
        &mut self,
        (leader, epoch): (NodeId, LeaderEpoch),
        endpoints: Vec<Endpoint>,
        addressee: ReplicaKey,
    ) -> Result<Body, ResponseError> {
        self.check_sender(leader, epoch, addressee)?;
        self.observe(epoch, Some(leader), endpoints);
        Ok(Body::Acknowledged)
    }

    pub(super) fn on_end_epoch(
        &mut self,
        (leader, epoch): (NodeId, LeaderEpoch),
        endpoints: Vec<Endpoint>,
        successors: &[NodeId],
    ) -> Result<Body, ResponseError> {
        self.on_begin_epoch((leader, epoch), endpoints, ReplicaKey::with_any_directory(self.id))?;
        let turn = self.now.instant + self.wait_among(successors);
        if let Role::Follower(follower) = &mut self.role {
            follower.lose_touch();
            follower.leader_resigned = true;
            self.role_ends = self.role_ends.min(turn);
        }
        Ok(Body::Acknowledged)
    }

    /// The first successor stands at once, and each further one waits twice as long as the last.
    fn wait_among(&self, successors: &[NodeId]) -> Duration {
        let longest = self.timeouts.election_backoff_max;
        match successors.iter().position(|id| *id == self.id) {
            Some(0) => Duration::ZERO,
            Some(place) => longest / (1 << (successors.len() - place).min(16)),
            None => longest,
        }
    }

    pub(super) fn resign(&mut self) {
        if let Role::Leader(leader) = &self.role {
            self.become_resigned(leader.successors());
        }
    }

    pub(super) fn become_resigned(&mut self, successors: Vec<NodeId>) {
        let deadline = self.election_deadline();
        self.assume(Role::Resigned(Resigned { untold: successors.clone(), successors }), deadline);
    }

    pub(super) fn announce_resignation(&mut self) {
        let Role::Resigned(Resigned { successors, untold }) = &self.role else { return };
        let (leader, epoch, successors) = (self.id, self.epoch(), successors.clone());
        for voter in untold.clone() {
            let (endpoints, successors) = (self.endpoints(leader).into(), successors.clone());
            self.send(voter, Request::EndEpoch { leader, epoch, endpoints, successors });
        }
    }

    pub(super) fn on_resignation_heard(&mut self, voter: NodeId) {
        if let Role::Resigned(resigned) = &mut self.role {
            resigned.untold.retain(|id| *id != voter);
        }
    }
}

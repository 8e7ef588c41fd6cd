//! Changing the voters, one at a time (KIP-853, and section 4.1 of Ongaro's thesis on Raft).
//!
//! Any majority of one set shares a voter with any majority of the next. That holds only between
//! neighbours, so a change waits until the last one, and a record of this epoch, have committed.

use ferry_wire::{ApiError, LeaderEpoch, NodeId, Now};
use kafka_protocol::ResponseError::{self, *};

use super::leader::Leader;
use super::{Quorum, Role};
use crate::ready::Write;
use crate::{Body, LogView, Ready, ReplicaKey, Request, RequestClass, Voter, VoterSet};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VoterChange {
    Add(Voter),
    Remove(ReplicaKey),
    /// Stores the addresses that the voters have told the leader.
    Refresh,
    /// Moves static voters into the log, which is `kraft.version` 1.
    Upgrade {
        validate_only: bool,
    },
}

impl Quorum {
    /// Returns the write that makes the change. It is empty if there is nothing to change. An error
    /// of `RequestTimedOut` may pass by itself.
    pub fn change_voters(
        &mut self,
        change: VoterChange,
        log: &impl LogView,
        now: Now,
    ) -> Result<Ready, ApiError> {
        self.read_voters(log);
        let Role::Leader(leader) = &self.role else {
            return Err(ApiError::new(NotController, "This node does not lead the quorum."));
        };
        let last = log.voters().before(log.end().offset).next();
        let is_settled = |committed| last.is_none_or(|(end, _)| *end <= committed);
        if !self.leaders_high_watermark.is_some_and(is_settled) {
            return Err(ApiError::new(RequestTimedOut, "An earlier change has not committed yet."));
        }
        let is_keeping_up = |key: ReplicaKey| {
            key == self.local.key
                || now
                    .instant
                    .checked_sub(self.timeouts.fetch)
                    .is_some_and(|since| leader.is_keeping_up(key, since))
        };
        let validate_only = change == VoterChange::Upgrade { validate_only: true };
        let voters = match (change, self.voters.is_dynamic()) {
            (VoterChange::Upgrade { .. }, true) | (VoterChange::Refresh, false) => {
                return Ok(Ready::default());
            }
            (VoterChange::Upgrade { .. }, false) => self.upgraded(leader)?,
            (VoterChange::Refresh, true) => self.refreshed(leader),
            (_, false) => {
                let message = "The voters are static. First run: kafka-features.sh upgrade --feature kraft.version=1";
                return Err(ApiError::new(UnsupportedVersion, message));
            }
            (VoterChange::Add(voter), true) => self.with_voter(voter, is_keeping_up)?,
            (VoterChange::Remove(key), true) => self.without_voter(key)?,
        };
        if voters == self.voters || validate_only {
            return Ok(Ready::default());
        }
        // A set whose majority is down could commit nothing, not even the change back.
        let absent = voters.iter().filter(|voter| !is_keeping_up(voter.key));
        let absent = Vec::from_iter(absent.map(|voter| voter.key.id.to_string()));
        if absent.len() * 2 >= voters.len() {
            let message = format!(
                "The quorum would lose its majority, since these voters are not keeping up: {}. Start or remove them first.",
                absent.join(", ")
            );
            return Err(ApiError::new(RequestTimedOut, message));
        }
        let mut batch = self.next_batch(log, now).control();
        voters.push_to(&mut batch, None);
        Ok(Ready { write: Some(Write::Append(batch.finish().into())), ..Ready::default() })
    }

    fn with_voter(
        &self,
        voter: Voter,
        is_keeping_up: impl Fn(ReplicaKey) -> bool,
    ) -> Result<VoterSet, ApiError> {
        let key = voter.key;
        if let Some(listed) = self.voters.with_id(key.id) {
            let remedy = if listed.key == key { "" } else { " Remove that one first." };
            let message = format!("Node {} is a voter already.{remedy}", listed.key);
            return Err(ApiError::new(DuplicateVoter, message));
        }
        if key.directory.is_nil() || !is_keeping_up(key) {
            let message =
                format!("Node {key} has not caught up with the leader. Start it, and try again.");
            return Err(ApiError::new(RequestTimedOut, message));
        }
        Ok(self.voters.with([voter]))
    }

    fn without_voter(&self, key: ReplicaKey) -> Result<VoterSet, ApiError> {
        let rest = VoterSet::from_iter(self.voters.iter().filter(|it| it.key != key).cloned());
        let message = if rest.len() == self.voters.len() {
            let listed = Vec::from_iter(self.voters.iter().map(|voter| voter.key.to_string()));
            format!("Node {key} is no voter. The voters are {}.", listed.join(", "))
        } else if rest.is_empty() {
            "The last voter cannot be removed. Add another first.".into()
        } else {
            return Ok(rest);
        };
        Err(ApiError::new(VoterNotFound, message))
    }

    fn refreshed(&self, leader: &Leader) -> VoterSet {
        let has_moved =
            |told: &&Voter| self.voters.find(told.key).is_some_and(|it| !it.is_same_as(told));
        self.voters.with(leader.introductions.values().filter(has_moved).cloned())
    }

    fn upgraded(&self, leader: &Leader) -> Result<VoterSet, ApiError> {
        let introduced = |id| {
            let told =
                if id == self.id { Some(&self.local) } else { leader.introductions.get(&id) };
            let fit = told.filter(|it| it.versions.1 >= 1 && !it.endpoints.is_empty());
            fit.cloned().ok_or_else(|| {
                let message = format!(
                    "Controller {id} has not said that it supports kraft.version 1. It must be running, up to date, and have a controller listener."
                );
                ApiError::new(InvalidUpdateVersion, message)
            })
        };
        self.voters.ids().into_iter().map(introduced).collect()
    }

    /// Takes up the last set that the log names.
    pub(super) fn read_voters(&mut self, log: &impl LogView) {
        let voters = log.voters().at(log.end().offset).unwrap_or(&self.static_voters);
        if *voters != self.voters {
            self.voters = voters.clone();
            if let Role::Leader(leader) = &mut self.role {
                leader.regroup(&self.voters, self.local.key, self.now.instant);
            }
        }
        self.election.voters =
            if self.voters.is_dynamic() { Vec::new() } else { self.voters.ids() };
    }

    /// Until its removal has committed, a node may be the only one with the log to win an election.
    pub(super) fn is_being_removed(&self, log: &impl LogView) -> bool {
        let mut sets = log.voters().before(log.end().offset);
        let is_open = sets.next().is_some_and(|(end, _)| *end > self.high_watermark);
        is_open && sets.next().is_some_and(|(_, voters)| voters.find(self.local.key).is_some())
    }

    /// Tells the leader what the set of voters does not have right about this node.
    pub(super) fn introduce_to_leader(&mut self) {
        let (Role::Follower(follower), Some(leader)) = (&self.role, self.election.leader) else {
            return;
        };
        let Some(listed) = self.voters.find(self.local.key) else { return };
        let is_known = if self.voters.is_dynamic() {
            listed.is_same_as(&self.local)
        } else {
            follower.is_introduced
        };
        if follower.in_touch && !is_known && !self.is_catching_up() {
            self.send(
                leader,
                Request::UpdateVoter { epoch: self.epoch(), voter: self.local.clone() },
            );
        }
    }

    pub(super) fn on_introduced(&mut self, leader: NodeId, answer: Option<Body>) {
        if let Role::Follower(follower) = &mut self.role {
            follower.is_introduced = answer == Some(Body::Acknowledged);
            self.requests.pause(
                leader,
                RequestClass::Election,
                self.now.instant + self.timeouts.fetch,
            );
        }
    }

    pub(super) fn on_update_voter(
        &mut self,
        epoch: LeaderEpoch,
        voter: Voter,
    ) -> Result<Body, ResponseError> {
        self.check_leads(epoch)?;
        self.voters.find(voter.key).ok_or(VoterNotFound)?;
        if let Role::Leader(leader) = &mut self.role {
            leader.introductions.insert(voter.key.id, voter);
        }
        Ok(Body::Acknowledged)
    }
}

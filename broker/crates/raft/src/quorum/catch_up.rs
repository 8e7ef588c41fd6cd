//! A voter that starts with nothing. It may be new, or it may have lost a disk that held votes and
//! acknowledged records, so it neither votes nor acknowledges until it has found out.
//!
//! It asks every other voter for a pre-vote. That binds nobody, and tells two things:
//! - Only an empty voter grants one to an empty log. If a majority does, and none of those in reach
//!   refuses, the quorum is new.
//! - Each answer brings its sender's epoch. Any vote that this node forgot went to a candidate that
//!   remembers it, so once all have answered, the node is past every promise that it made. Its
//!   fetches count again, and it votes again once it holds the leader's whole log.
//!
//! Where the voters can change, a new disk usually makes a new replica, which has promised nothing.
//! So a node that is not a voter at the end of the leader's log has nothing to make up for.

use std::collections::BTreeSet;
use std::time::Instant;

use ferry_wire::{LeaderEpoch, NodeId, Offset};

use super::Quorum;
use crate::{LogView, Vote};

#[derive(Debug)]
pub(super) struct Census {
    answered: BTreeSet<NodeId>,
    /// Whether anything has shown that the quorum once had a leader.
    has_history: bool,
    /// Until then, a majority of empty voters waits for the rest.
    pub patience_ends: Instant,
}

impl Census {
    pub fn new(patience_ends: Instant) -> Self {
        Self { answered: BTreeSet::new(), has_history: false, patience_ends }
    }

    /// Grants only what lets other empty voters see that the quorum is new.
    pub fn on_vote(&mut self, vote: Vote, log: &impl LogView) -> bool {
        self.has_history |= vote.log_end.offset.max(log.end().offset) > Offset(0);
        vote.pre_vote && !self.has_history
    }
}

impl Quorum {
    /// This must be called on a voter that has set a damaged log aside. However many others are
    /// empty too, it must not found the quorum anew.
    pub fn remember_history(&mut self) {
        if let Some(census) = &mut self.census {
            census.has_history = true;
        }
    }

    pub(super) fn take_census(&mut self, log: &impl LogView) {
        let (mut silent, majority) = (self.other_voters(), self.majority());
        let (is_voter, is_alone) = (self.is_voter(), self.is_sole_voter());
        let Some(census) = self.census.as_mut().filter(|_| is_voter) else { return };
        census.has_history |= self.election.leader.is_some() || log.end().offset > Offset(0);
        // A voter that was formatted alone can learn of an epoch only from a quorum that exists.
        census.has_history |= is_alone && self.election.epoch > LeaderEpoch(0);
        silent.retain(|voter| !census.answered.contains(voter));
        let waited = silent.is_empty() && !is_alone || self.now.instant >= census.patience_ends;
        if !census.has_history && waited && census.answered.len() + 1 >= majority {
            if is_alone {
                self.role_ends = self.now.instant;
            }
            return self.finish_catching_up();
        }
        for voter in silent {
            self.ask_for_vote(voter, true, log);
        }
    }

    pub(super) fn on_census_answer(&mut self, voter: NodeId, granted: bool) {
        if let Some(census) = &mut self.census {
            census.answered.insert(voter);
            census.has_history |= !granted;
        }
    }

    /// Returns whether this node's fetches may count. Before that it might follow a deposed leader,
    /// and help it commit.
    pub(super) fn may_acknowledge(&self) -> bool {
        self.census.as_ref().is_none_or(|census| {
            self.is_voter() && self.other_voters().iter().all(|id| census.answered.contains(id))
        })
    }

    pub(super) fn on_reached_leaders_end(&mut self) {
        if self.may_acknowledge() || !self.is_voter() {
            self.finish_catching_up();
        }
    }

    fn finish_catching_up(&mut self) {
        self.census = None;
        self.election.catching_up = false;
    }
}

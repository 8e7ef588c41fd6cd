//! One voter's view of elections and of what is committed.

use std::collections::BTreeMap;

use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::fields::Writer;
use ferry_wire::{LeaderEpoch, NodeId, Offset, Timestamp};

use crate::ElectionState;

const LEADER_CHANGE: Control = Control::Other(2);

/// Unattached → Candidate → Leader. A restart always leads back to Unattached.
#[derive(Debug)]
enum Role {
    Unattached,
    Candidate,
    Leader { epoch_start: Offset, synced: BTreeMap<NodeId, Offset> },
}

/// What the driver must do, in the order of the fields.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Ready {
    /// To be synced to disk before anything else happens.
    pub persist: ElectionState,
    /// The first record of a new leader's epoch.
    pub append: Option<LeaderChange>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct LeaderChange {
    leader: NodeId,
    voters: Vec<NodeId>,
    granting_voters: Vec<NodeId>,
}

impl LeaderChange {
    pub fn to_batch(&self, timestamp: Timestamp) -> Vec<u8> {
        let mut value = Writer::new(true);
        value.put(&0i16).put(&self.leader);
        for voters in [&self.voters, &self.granting_voters] {
            value.array(voters, |out, id| {
                out.put(id).no_tags();
            });
        }
        let value = value.no_tags().take();
        BatchBuilder::new(timestamp)
            .control()
            .push(Some(&LEADER_CHANGE.key()), Some(&value))
            .finish()
    }
}

#[derive(Debug)]
pub struct Quorum {
    id: NodeId,
    election: ElectionState,
    role: Role,
    high_watermark: Option<Offset>,
}

impl Quorum {
    /// `last_log_epoch` guards against an election state that was lost or is behind the log.
    pub fn new(
        id: NodeId,
        voters: Vec<NodeId>,
        stored: ElectionState,
        last_log_epoch: LeaderEpoch,
    ) -> Self {
        let known = if stored.epoch >= last_log_epoch {
            stored
        } else {
            ElectionState { epoch: last_log_epoch, ..ElectionState::default() }
        };
        Self {
            id,
            election: ElectionState { voters, ..known },
            role: Role::Unattached,
            high_watermark: None,
        }
    }

    /// Stands for election in a new epoch. A sole voter wins at once.
    pub fn campaign(&mut self, log_end: Offset) -> Ready {
        self.election.epoch = self.election.epoch + 1;
        self.election.voted_for = Some(self.id);
        self.election.leader = None;
        self.role = Role::Candidate;
        let append = (self.majority() == 1).then(|| self.become_leader(vec![self.id], log_end));
        Ready { persist: self.election.clone(), append }
    }

    fn become_leader(&mut self, granting_voters: Vec<NodeId>, log_end: Offset) -> LeaderChange {
        self.election.leader = Some(self.id);
        self.role = Role::Leader { epoch_start: log_end, synced: BTreeMap::new() };
        LeaderChange { leader: self.id, voters: self.election.voters.clone(), granting_voters }
    }

    /// The epoch in which this node may append, if it leads.
    pub fn leader_epoch(&self) -> Option<LeaderEpoch> {
        matches!(self.role, Role::Leader { .. }).then_some(self.election.epoch)
    }

    /// Notes that `voter` has the log up to `end` on its disk.
    pub fn synced(&mut self, voter: NodeId, end: Offset) {
        let majority = self.majority();
        let Role::Leader { epoch_start, synced } = &mut self.role else { return };
        synced.insert(voter, end);
        let mut ends: Vec<_> =
            self.election.voters.iter().filter_map(|id| synced.get(id)).collect();
        ends.sort_unstable_by(|a, b| b.cmp(a));
        // Records of earlier epochs commit only together with one of this epoch.
        let committed = ends.get(majority - 1).map(|end| **end).filter(|end| end > epoch_start);
        self.high_watermark = self.high_watermark.max(committed);
    }

    /// The end of what is committed; unknown until a record of the current leader commits.
    pub fn high_watermark(&self) -> Option<Offset> {
        self.high_watermark
    }

    fn majority(&self) -> usize {
        self.election.voters.len() / 2 + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ME: NodeId = NodeId(1);

    fn at_epoch(epoch: i32) -> ElectionState {
        ElectionState { epoch: LeaderEpoch(epoch), ..ElectionState::default() }
    }

    #[test]
    fn a_sole_voter_leads_in_an_epoch_above_its_state_and_its_log() {
        for (stored, in_log, expected) in [(0, 0, 1), (5, 4, 6), (0, 7, 8)] {
            let mut quorum = Quorum::new(ME, vec![ME], at_epoch(stored), LeaderEpoch(in_log));
            let ready = quorum.campaign(Offset(0));
            assert_eq!(ready.persist.epoch, LeaderEpoch(expected));
            assert_eq!(quorum.leader_epoch(), Some(LeaderEpoch(expected)));
            assert!(ready.append.is_some());
        }
    }

    #[test]
    fn one_vote_of_three_wins_nothing() {
        let mut quorum =
            Quorum::new(ME, vec![ME, NodeId(2), NodeId(3)], at_epoch(0), LeaderEpoch(0));
        assert_eq!(quorum.campaign(Offset(0)).append, None);
        assert_eq!(quorum.leader_epoch(), None);
    }

    #[test]
    fn old_records_commit_only_with_one_of_the_new_epoch() {
        let mut quorum = Quorum::new(ME, vec![ME], at_epoch(1), LeaderEpoch(1));
        let _ = quorum.campaign(Offset(10));
        quorum.synced(ME, Offset(10));
        assert_eq!(quorum.high_watermark(), None);
        quorum.synced(ME, Offset(11));
        assert_eq!(quorum.high_watermark(), Some(Offset(11)));
    }
}

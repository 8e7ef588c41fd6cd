//! What must hold of the quorum, judged from what nodes send, store and replay.

use std::collections::BTreeMap;

use ferry_raft::{Body, LogView, Position, ReplicaKey, Request, Response, Vote};
use ferry_wire::{LeaderEpoch, NodeId, Offset};

use crate::disk::Disk;

/// Stands for all of a committed prefix of the log.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct State {
    pub end: Position,
    pub digest: u64,
}

#[derive(Default)]
pub struct QuorumChecks {
    leaders: BTreeMap<LeaderEpoch, NodeId>,
    /// By voter and epoch.
    votes: BTreeMap<(NodeId, LeaderEpoch), ReplicaKey>,
    /// By offset, each with the epoch in which it was first seen to be committed.
    committed: BTreeMap<Offset, (State, LeaderEpoch)>,
    unchecked_commit: Option<Position>,
}

impl QuorumChecks {
    pub fn committed_end(&self) -> Position {
        self.committed.values().next_back().map(|(state, _)| state.end).unwrap_or_default()
    }

    /// Whether the disk holds any committed record.
    pub fn has_committed(&self, disk: &Disk) -> bool {
        self.committed.values().next().is_some_and(|(first, _)| disk.holds(first.end))
    }

    pub fn request_sent(&mut self, request: &Request) {
        if let Request::Vote(vote) = request {
            self.voted(vote.candidate.id, vote);
        }
    }

    pub fn response_sent(&mut self, sender: NodeId, request: &Request, response: &Response) {
        if let (Request::Vote(vote), Body::Vote { granted: true }) = (request, &response.body) {
            self.voted(sender, vote);
        }
    }

    fn voted(&mut self, voter: NodeId, vote: &Vote) {
        if !vote.pre_vote {
            let first = *self.votes.entry((voter, vote.epoch)).or_insert(vote.candidate);
            assert_eq!(first, vote.candidate, "node {voter} voted twice in epoch {}", vote.epoch);
        }
    }

    pub fn replayed(&mut self, state: State, epoch: LeaderEpoch) {
        if state.end.offset > self.committed_end().offset {
            self.committed.insert(state.end.offset, (state, epoch));
            self.unchecked_commit = Some(state.end);
        }
        let first = self.committed.get(&state.end.offset).map(|(first, _)| *first);
        assert_eq!(first, Some(state), "a committed prefix changed");
    }

    pub fn crashed(&self, id: NodeId, disk: &Disk) {
        let stored = disk.election.clone().unwrap_or_default();
        let last = self.votes.range((id, LeaderEpoch(0))..(id + 1, LeaderEpoch(0))).next_back();
        if let Some(((_, epoch), candidate)) = last.filter(|_| disk.counts.wipes == 0) {
            let kept = (stored.epoch, stored.voted_for) == (*epoch, Some(*candidate));
            assert!(kept || stored.epoch > *epoch, "node {id} forgot its vote in epoch {epoch}");
        }
    }

    /// A candidate that loses its disk can no longer use the votes that it was given.
    pub fn wiped(&mut self, id: NodeId) {
        self.votes.retain(|_, candidate| candidate.id != id);
    }

    /// A new replica has promised nothing.
    pub fn replaced(&mut self, id: NodeId) {
        self.votes.retain(|(voter, _), _| *voter != id);
    }

    pub fn leads(&mut self, id: NodeId, epoch: LeaderEpoch, disk: &Disk) {
        let first = *self.leaders.entry(epoch).or_insert(id);
        assert_eq!(first, id, "epoch {epoch} has two leaders");
        if let Some((state, _)) = self.committed.values().rfind(|(_, seen_in)| *seen_in < epoch) {
            assert!(disk.holds(state.end), "leader {id} lacks the committed {:?}", state.end);
        }
    }

    /// Returns the end of what has newly committed.
    pub fn take_commit(&mut self) -> Option<Position> {
        self.unchecked_commit.take()
    }
}

/// Finds a commit that is too early, without waiting for the faults that would undo it.
pub fn check_cannot_be_undone(end: Position, voters: &[&Disk]) {
    let disks = || voters.iter();
    // A wiped voter may have acknowledged it before.
    let holders = disks().filter(|disk| disk.holds(end) || disk.counts.wipes > 0).count();
    assert!(holders > voters.len() / 2, "{end:?} committed, but no majority has it on disk");
    for lacking in disks().filter(|disk| !disk.holds(end)) {
        let votes = disks().filter(|disk| disk.may_vote() && disk.end() <= lacking.end()).count();
        assert!(votes <= voters.len() / 2, "{end:?} committed, but a voter without it can win");
    }
}

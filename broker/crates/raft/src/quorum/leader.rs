//! Leading: appending, counting acknowledgements, and checking that a majority still follows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::fields::Writer;
use ferry_wire::{LeaderEpoch, NodeId, Now, Offset, Timestamp};

use super::{Quorum, Role};
use crate::ready::Write;
use crate::{LogView, Ready, Request, RequestClass};

const LEADER_CHANGE: Control = Control::Other(2);
const OBSERVER_EXPIRY: Duration = Duration::from_secs(300);
/// Further observers are served, but not described.
const MAX_OBSERVERS: usize = 10_000;

#[derive(Debug)]
pub(super) struct Leader {
    epoch_start: Offset,
    /// The other voters.
    voters: BTreeMap<NodeId, Progress>,
    observers: BTreeMap<NodeId, Progress>,
}

#[derive(Debug)]
struct Progress {
    state: ReplicaState,
    heard: Instant,
    leaders_end_at_last_fetch: Offset,
}

/// What the leader knows of a replica, with −1 for what it does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplicaState {
    pub id: NodeId,
    pub log_end: Offset,
    pub last_fetch: Timestamp,
    pub last_caught_up: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Description {
    pub leader: NodeId,
    pub epoch: LeaderEpoch,
    pub high_watermark: Option<Offset>,
    pub voters: Vec<ReplicaState>,
    pub observers: Vec<ReplicaState>,
}

impl Progress {
    fn new(id: NodeId, heard: Instant) -> Self {
        let never = Timestamp::NONE;
        let state =
            ReplicaState { id, log_end: Offset::NONE, last_fetch: never, last_caught_up: never };
        Self { state, heard, leaders_end_at_last_fetch: Offset(i64::MAX) }
    }

    fn is_recent(&self, now: Now) -> bool {
        now.instant < self.heard + OBSERVER_EXPIRY
    }
}

impl Leader {
    pub fn successors(&self) -> Vec<NodeId> {
        let mut voters: Vec<_> = self.voters.values().collect();
        voters.sort_by_key(|voter| Reverse((voter.state.log_end, voter.heard)));
        voters.iter().map(|voter| voter.state.id).collect()
    }

    fn progress(&mut self, id: NodeId, now: Now) -> Option<&mut Progress> {
        if self.voters.contains_key(&id) {
            return self.voters.get_mut(&id);
        }
        if !self.observers.contains_key(&id) {
            self.observers.retain(|_, observer| observer.is_recent(now));
            if self.observers.len() < MAX_OBSERVERS {
                self.observers.insert(id, Progress::new(id, now.instant));
            }
        }
        self.observers.get_mut(&id)
    }
}

impl Quorum {
    /// Adds, as one batch, values that were decided in `epoch` on the log that ends at `base`.
    /// Returns `None` unless there are some, this node leads in that epoch, and its log still ends
    /// there. If the write fails and leaves the log as it was, the quorum can go on.
    pub fn append(
        &self,
        (epoch, base): (LeaderEpoch, Offset),
        values: impl IntoIterator<Item = impl AsRef<[u8]>>,
        log: &impl LogView,
        now: Now,
    ) -> Option<Ready> {
        let Role::Leader(_) = self.role else { return None };
        if (epoch, base) != (self.epoch(), log.end().offset) {
            return None;
        }
        let mut batch = self.next_batch(log, now);
        for value in values {
            batch.push(None, Some(value.as_ref()));
        }
        let write = Some(Write::Append(batch.finish().into()));
        (!batch.is_empty()).then(|| Ready { write, ..Ready::default() })
    }

    /// Returns `None` unless this node leads.
    pub fn describe(&self, log: &impl LogView, now: Now) -> Option<Description> {
        let Role::Leader(leader) = &self.role else { return None };
        let own = ReplicaState {
            id: self.id,
            log_end: log.end().offset,
            last_fetch: now.wall,
            last_caught_up: now.wall,
        };
        let state_of = |id| leader.voters.get(id).map_or(own, |voter| voter.state);
        let observers = leader.observers.values().filter(|observer| observer.is_recent(now));
        Some(Description {
            leader: self.id,
            epoch: self.epoch(),
            high_watermark: self.leaders_high_watermark,
            voters: self.election.voters.iter().map(state_of).collect(),
            observers: observers.map(|observer| observer.state).collect(),
        })
    }

    fn next_batch(&self, log: &impl LogView, now: Now) -> BatchBuilder {
        BatchBuilder::new(now.wall).base_offset(log.end().offset).leader_epoch(self.epoch())
    }

    pub(super) fn become_leader(&mut self, granting: &[NodeId], log: &impl LogView) {
        assert!(granting.len() >= self.majority(), "a leader needs the votes of a majority");
        assert_eq!(self.election.voted_for, Some(self.id), "a leader has voted for itself");
        let now = self.now.instant;
        let voters = self.other_voters().into_iter().map(|id| (id, Progress::new(id, now)));
        let (epoch_start, observers) = (log.end().offset, BTreeMap::new());
        let leader = Leader { epoch_start, voters: voters.collect(), observers };
        self.election.leader = Some(self.id);
        self.assume(Role::Leader(leader), now + self.timeouts.check_quorum());

        let mut change = Writer::new(true);
        change.put(&0i16).put(&self.id);
        for voters in [&self.election.voters[..], granting] {
            change.array(voters, |out, id| {
                out.put(id).no_tags();
            });
        }
        let mut batch = self.next_batch(log, self.now).control();
        batch.push(Some(&LEADER_CHANGE.key()), Some(&change.no_tags().take()));
        self.ready.write = Some(Write::Append(batch.finish().into()));
    }

    pub(super) fn announce_epoch(&mut self) {
        for voter in self.other_voters() {
            self.send(voter, Request::BeginEpoch { leader: self.id, epoch: self.epoch() });
        }
    }

    /// A voter is told again only if it stops fetching.
    pub(super) fn postpone_announcement(&mut self, voter: NodeId) {
        self.requests.pause(
            voter,
            RequestClass::Election,
            self.now.instant + self.timeouts.fetch / 2,
        );
    }

    /// Notes a sign of life, and with `matched` that the replica has this log up to there on disk.
    pub(super) fn hear(&mut self, id: Option<NodeId>, matched: Option<Offset>, log: &impl LogView) {
        let (Role::Leader(leader), now) = (&mut self.role, self.now) else { return };
        let Some(id) = id.filter(|id| *id != self.id) else { return };
        let Some(progress) = leader.progress(id, now) else { return };
        progress.heard = now.instant;
        if let Some(matched) = matched {
            let (state, end) = (&mut progress.state, log.end().offset);
            if matched >= end {
                state.last_caught_up = now.wall;
            } else if matched >= progress.leaders_end_at_last_fetch {
                state.last_caught_up = state.last_fetch;
            }
            state.log_end = matched;
            state.last_fetch = now.wall;
            progress.leaders_end_at_last_fetch = end;
        }
        if self.is_voter(id) {
            self.postpone_announcement(id);
            self.count_acknowledgements(log);
        }
    }

    pub(super) fn count_acknowledgements(&mut self, log: &impl LogView) {
        let Role::Leader(leader) = &self.role else { return };
        let (others, majority) = (leader.voters.values(), self.majority());
        let ends = others.clone().map(|voter| voter.state.log_end);
        let acknowledged = reached_by(majority, log.end().offset, ends);
        // Records of earlier epochs commit only together with one of this epoch.
        if acknowledged > leader.epoch_start {
            self.high_watermark = self.high_watermark.max(acknowledged);
            self.leaders_high_watermark = Some(self.high_watermark);
        }
        let heard = reached_by(majority, self.now.instant, others.map(|voter| voter.heard));
        self.role_ends = heard + self.timeouts.check_quorum();
    }
}

/// The greatest value that a majority of the voters has reached.
fn reached_by<T: Ord + Copy>(majority: usize, own: T, others: impl Iterator<Item = T>) -> T {
    let mut values: Vec<_> = others.chain([own]).collect();
    values.sort_unstable();
    values[values.len() - majority]
}

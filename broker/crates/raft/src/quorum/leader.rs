//! Leading: appending, counting acknowledgements, and checking that a majority still follows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_wire::batch::{BatchBuilder, Control};
use ferry_wire::fields::Writer;
use ferry_wire::{LeaderEpoch, NodeId, Now, Offset, Timestamp};

use super::{Quorum, Role};
use crate::ready::Write;
use crate::{LogView, Ready, ReplicaKey, Request, RequestClass, Voter, VoterSet};

const LEADER_CHANGE: Control = Control::Other(2);
const OBSERVER_EXPIRY: Duration = Duration::from_secs(300);
/// Further observers are served, but not described.
const MAX_OBSERVERS: usize = 10_000;

#[derive(Debug)]
pub(super) struct Leader {
    epoch_start: Offset,
    /// The other voters, under the keys that the set of voters has for them.
    voters: BTreeMap<ReplicaKey, Progress>,
    observers: BTreeMap<ReplicaKey, Progress>,
    /// What each voter has last said of itself.
    pub introductions: BTreeMap<NodeId, Voter>,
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
    pub key: ReplicaKey,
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
    fn new(key: ReplicaKey, heard: Instant) -> Self {
        let never = Timestamp::NONE;
        let state =
            ReplicaState { key, log_end: Offset::NONE, last_fetch: never, last_caught_up: never };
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
        voters.iter().map(|voter| voter.state.key.id).collect()
    }

    /// Moves replicas between the voters and the observers, with what is known of each.
    pub fn regroup(&mut self, voters: &VoterSet, own: ReplicaKey, now: Instant) {
        self.observers.append(&mut self.voters);
        for key in voters.iter().map(|voter| voter.key).filter(|key| !key.admits(own)) {
            let known = (self.observers.remove(&key))
                .or_else(|| self.observers.remove(&ReplicaKey::with_any_directory(key.id)));
            let mut progress = known.unwrap_or_else(|| Progress::new(key, now));
            progress.state.key = key;
            self.voters.insert(key, progress);
        }
    }

    /// Returns whether the replica has had the whole log, and has fetched since `since`.
    pub fn is_keeping_up(&self, replica: ReplicaKey, since: Instant) -> bool {
        let mut all = self.voters.iter().chain(&self.observers);
        all.any(|(key, it)| {
            key.admits(replica) && it.heard >= since && it.state.last_caught_up != Timestamp::NONE
        })
    }

    fn progress(&mut self, replica: ReplicaKey, now: Now) -> Option<&mut Progress> {
        if let Some(key) = self.voters.keys().copied().find(|key| key.admits(replica)) {
            return self.voters.get_mut(&key);
        }
        if !self.observers.contains_key(&replica) {
            self.observers.retain(|_, observer| observer.is_recent(now));
            if self.observers.len() < MAX_OBSERVERS {
                self.observers.insert(replica, Progress::new(replica, now.instant));
            }
        }
        self.observers.get_mut(&replica)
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
            key: self.key_of(self.id),
            log_end: log.end().offset,
            last_fetch: now.wall,
            last_caught_up: now.wall,
        };
        let state_of =
            |voter: &Voter| leader.voters.get(&voter.key).map_or(own, |voter| voter.state);
        let observers = leader.observers.values().filter(|observer| observer.is_recent(now));
        Some(Description {
            leader: self.id,
            epoch: self.epoch(),
            high_watermark: self.leaders_high_watermark,
            voters: self.voters.iter().map(state_of).collect(),
            observers: observers.map(|observer| observer.state).collect(),
        })
    }

    pub(super) fn next_batch(&self, log: &impl LogView, now: Now) -> BatchBuilder {
        BatchBuilder::new(now.wall).base_offset(log.end().offset).leader_epoch(self.epoch())
    }

    pub(super) fn become_leader(&mut self, granting: &[NodeId], log: &impl LogView) {
        assert!(granting.len() >= self.majority(), "a leader needs the votes of a majority");
        assert_eq!(self.election.voted_for, Some(self.local.key), "a leader has voted for itself");
        let now = self.now.instant;
        let (voters, observers, introductions) = Default::default();
        let mut leader = Leader { epoch_start: log.end().offset, voters, observers, introductions };
        leader.regroup(&self.voters, self.local.key, now);
        self.election.leader = Some(self.id);
        self.assume(Role::Leader(leader), now + self.timeouts.check_quorum());

        let mut change = Writer::new(true);
        change.put(&0i16).put(&self.id);
        for voters in [&self.voters.ids()[..], granting] {
            change.array(voters, |out, id| {
                out.put(id).no_tags();
            });
        }
        let mut batch = self.next_batch(log, self.now).control();
        batch.push(Some(&LEADER_CHANGE.key()), Some(&change.no_tags().take()));
        // The others learn the first voters only from the log.
        let listed = self.voters.find(self.local.key).filter(|_| self.voters.is_dynamic());
        if listed.is_some_and(|it| log.end().offset == Offset(0) || !it.is_same_as(&self.local)) {
            self.voters.with([self.local.clone()]).push_to(&mut batch, None);
        }
        self.ready.write = Some(Write::Append(batch.finish().into()));
    }

    pub(super) fn announce_epoch(&mut self) {
        for voter in self.other_voters() {
            let (leader, epoch, endpoints) =
                (self.id, self.epoch(), self.endpoints(self.id).into());
            self.send(
                voter,
                Request::BeginEpoch { leader, epoch, endpoints, voter: self.key_of(voter) },
            );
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
    pub(super) fn hear(
        &mut self,
        replica: Option<ReplicaKey>,
        matched: Option<Offset>,
        log: &impl LogView,
    ) {
        let (Role::Leader(leader), now) = (&mut self.role, self.now) else { return };
        let Some(replica) = replica.filter(|it| it.id != self.id) else { return };
        let Some(progress) = leader.progress(replica, now) else { return };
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
        if self.voters.find(replica).is_some() {
            self.postpone_announcement(replica.id);
            self.count_acknowledgements(log);
        }
    }

    pub(super) fn count_acknowledgements(&mut self, log: &impl LogView) {
        let Role::Leader(leader) = &self.role else { return };
        let (others, majority) = (leader.voters.values(), self.majority());
        // A leader that has removed itself no longer counts.
        let counts = self.is_voter();
        let ends = others.clone().map(|voter| voter.state.log_end);
        let acknowledged = reached_by(majority, ends.chain(counts.then(|| log.end().offset)));
        // Records of earlier epochs commit only together with one of this epoch.
        if acknowledged > leader.epoch_start {
            self.high_watermark = self.high_watermark.max(acknowledged);
            self.leaders_high_watermark = Some(self.high_watermark);
        }
        let heard = others.map(|voter| voter.heard).chain(counts.then_some(self.now.instant));
        self.role_ends = reached_by(majority, heard) + self.timeouts.check_quorum();
        if !counts && !self.is_being_removed(log) {
            self.resign();
        }
    }
}

/// The greatest value that a majority of the voters has reached.
fn reached_by<T: Ord + Copy>(majority: usize, values: impl Iterator<Item = T>) -> T {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values[values.len() - majority]
}

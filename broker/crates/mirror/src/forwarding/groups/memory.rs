//! What this broker has seen of the groups that it relays. The source tells nobody else a group's
//! generation, its leader or its members' time-outs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use ferry_wire::{LeaderEpoch, Offset, Timestamp, TopicPartition};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::protocol::calls::TransactionName;

/// This is Kafka's default for the longest session.
const MAX_IDLE: Duration = Duration::from_mins(30);

#[derive(Default)]
pub(in crate::forwarding) struct RelayedGroups(Mutex<HashMap<String, RelayedGroup>>);

#[derive(Clone)]
pub(in crate::forwarding) struct RelayedGroup {
    /// In another epoch, another broker may have relayed the group's calls.
    epoch: LeaderEpoch,
    used: Instant,
    /// The topics that its calls have named.
    pub topics: BTreeSet<String>,
    pub leader: Option<String>,
    pub members: HashMap<String, RelayedMember>,
    pub commits: i64,
    /// The offsets that a transaction has sent, until the source has shown them or it has ended.
    pub pending: BTreeMap<TopicPartition, PendingOffset>,
}

#[derive(Clone)]
pub(in crate::forwarding) struct RelayedMember {
    pub generation: i32,
    /// Those of the session and of a rebalance, in milliseconds. Only a join tells them.
    pub timeouts: Option<(i32, i32)>,
    seen: Instant,
}

#[derive(Clone, PartialEq)]
pub(in crate::forwarding) struct PendingOffset {
    pub offset: Offset,
    pub transaction: TransactionName,
    pub started: Timestamp,
    /// When the transaction was first found to have ended.
    pub ended: Option<Instant>,
}

impl RelayedGroup {
    /// Notes that the source has accepted the member in this generation.
    pub fn note_member(&mut self, id: &str, generation: i32) -> &mut RelayedMember {
        let seen = Instant::now();
        let new = RelayedMember { generation, timeouts: None, seen };
        let member = self.members.entry(id.into()).or_insert(new);
        member.generation = generation;
        member.seen = seen;
        member
    }
}

impl RelayedGroups {
    pub fn change<T>(
        &self,
        group: &str,
        epoch: LeaderEpoch,
        change: impl FnOnce(&mut RelayedGroup) -> T,
    ) -> T {
        let new = || RelayedGroup {
            epoch,
            used: Instant::now(),
            topics: BTreeSet::new(),
            leader: None,
            members: HashMap::new(),
            commits: 0,
            pending: BTreeMap::new(),
        };
        let mut groups = self.0.lock();
        let known = groups.entry(group.into()).or_insert_with(new);
        if known.epoch != epoch {
            *known = new();
        }
        known.used = Instant::now();
        change(known)
    }

    pub fn note_topics(&self, group: &str, epoch: LeaderEpoch, topics: &[String]) {
        self.change(group, epoch, |known| known.topics.extend(topics.iter().cloned()));
    }

    pub fn get(&self, group: &str, epoch: LeaderEpoch) -> Option<RelayedGroup> {
        self.0.lock().get(group).filter(|known| known.epoch == epoch).cloned()
    }

    /// Returns the groups that `is_wanted` takes, of those with a call since `since`.
    pub fn used_since(
        &self,
        since: Duration,
        is_wanted: impl Fn(&str, &RelayedGroup) -> bool,
    ) -> Vec<String> {
        let groups = self.0.lock();
        let used = groups.iter().filter(|(id, it)| it.used.elapsed() < since && is_wanted(id, it));
        used.map(|(id, _)| id.clone()).collect()
    }

    pub fn forget_idle(&self) {
        self.0.lock().retain(|_, group| {
            group.members.retain(|_, member| member.seen.elapsed() < MAX_IDLE);
            group.used.elapsed() < MAX_IDLE
        });
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

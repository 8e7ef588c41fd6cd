//! Fetch sessions (KIP-227): a client names its partitions once, and hears only of those that changed.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use ferry_cluster::fetch_session::{NO_SESSION, OPENING, WITHOUT, epoch_after};
use ferry_env::clock;
use ferry_log::LogOffsets;
use ferry_wire::{LeaderEpoch, Offset, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use parking_lot::Mutex;

use super::read_ahead::ReadAhead;

/// A full cache gives up a session only after it has been unused for this long.
const EVICT_AFTER: Duration = Duration::from_secs(120);
/// This bounds all sessions together. Clients past it fetch without one.
const MAX_CACHED_PARTITIONS: usize = 1_000_000;

/// Requests name topics up to version 12, and give ids from then on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum TopicKey {
    Name(std::sync::Arc<str>),
    Id(TopicId),
}

/// One partition of a fetch.
#[derive(Debug, Clone)]
pub(super) struct Wanted {
    pub topic: TopicKey,
    pub index: i32,
    pub offset: Offset,
    /// The log start of the follower that asks.
    pub log_start: Offset,
    pub max_bytes: usize,
    pub current_leader_epoch: Option<LeaderEpoch>,
    pub last_fetched_epoch: Option<LeaderEpoch>,
    /// What the client heard last in this session.
    pub reported: Option<LogOffsets>,
}

/// A request's partitions, in the order in which to serve them.
pub(super) struct FetchPlan {
    pub session_id: i32,
    next_epoch: i32,
    pub wanted: Vec<Wanted>,
    /// Only a session says which request comes next.
    pub read_ahead: Option<ReadAhead>,
}

struct FetchSession {
    next_epoch: i32,
    by_id: bool,
    wanted: Vec<Wanted>,
    /// The length of `wanted`, also while a request has taken it.
    size: usize,
    used: Instant,
    read_ahead: Option<ReadAhead>,
}

#[derive(Default)]
pub(crate) struct FetchSessions(Mutex<HashMap<i32, FetchSession>>);

impl FetchSessions {
    pub(super) fn plan(
        &self,
        request: &FetchRequest,
        by_id: bool,
        slots: usize,
    ) -> Result<FetchPlan, ResponseError> {
        let (id, epoch) = (request.session_id, request.session_epoch);
        if [OPENING, WITHOUT].contains(&epoch) {
            let wanted = merge(Vec::new(), request, by_id);
            let mut sessions = self.0.lock();
            sessions.remove(&id);
            let opens = epoch == OPENING
                && !wanted.is_empty()
                && make_room(&mut sessions, slots, wanted.len());
            let session_id =
                if opens { open(&mut sessions, by_id, wanted.len()) } else { NO_SESSION };
            let read_ahead = opens.then(ReadAhead::default);
            return Ok(FetchPlan { session_id, next_epoch: 1, wanted, read_ahead });
        }
        let next_epoch = epoch_after(epoch);
        let (cached, read_ahead) = match self.0.lock().get_mut(&id) {
            None => return Err(ResponseError::FetchSessionIdNotFound),
            Some(session) if session.next_epoch != epoch => {
                return Err(ResponseError::InvalidFetchSessionEpoch);
            }
            Some(session) if session.by_id != by_id => {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            Some(session) => {
                // The session is unusable until `keep` puts its partitions back.
                session.next_epoch = OPENING;
                session.used = clock::instant();
                (std::mem::take(&mut session.wanted), session.read_ahead.take())
            }
        };
        let size_before = cached.len();
        let wanted = merge(cached, request, by_id);
        let closes = wanted.is_empty()
            || wanted.len() > MAX_CACHED_PARTITIONS / 10
            || (wanted.len() != size_before && !self.resize(id, wanted.len()));
        if closes {
            self.0.lock().remove(&id);
        }
        let session_id = if closes { NO_SESSION } else { id };
        Ok(FetchPlan { session_id, next_epoch, wanted, read_ahead })
    }

    /// Returns false, with the session gone, if there is no room for its new size.
    fn resize(&self, id: i32, size: usize) -> bool {
        let mut sessions = self.0.lock();
        let Some(session) = sessions.remove(&id) else { return false };
        let fits = make_room(&mut sessions, usize::MAX, size);
        if fits {
            sessions.insert(id, FetchSession { size, ..session });
        }
        fits
    }

    /// Stores a served plan for the session's next request.
    pub(super) fn keep(&self, plan: FetchPlan) {
        if let Some(session) = self.0.lock().get_mut(&plan.session_id) {
            session.next_epoch = plan.next_epoch;
            session.wanted = plan.wanted;
            session.read_ahead = plan.read_ahead;
            session.used = clock::instant();
        }
    }
}

fn make_room(sessions: &mut HashMap<i32, FetchSession>, slots: usize, partitions: usize) -> bool {
    let fits = |sessions: &HashMap<i32, FetchSession>| {
        let cached: usize = sessions.values().map(|session| session.size).sum();
        sessions.len() < slots && cached + partitions <= MAX_CACHED_PARTITIONS
    };
    if !fits(sessions) {
        sessions.retain(|_, session| clock::since(session.used) < EVICT_AFTER);
    }
    fits(sessions)
}

fn open(sessions: &mut HashMap<i32, FetchSession>, by_id: bool, size: usize) -> i32 {
    loop {
        let id = rand::random_range(1..=i32::MAX);
        if let std::collections::hash_map::Entry::Vacant(slot) = sessions.entry(id) {
            slot.insert(FetchSession {
                next_epoch: OPENING,
                by_id,
                wanted: Vec::new(),
                size,
                used: clock::instant(),
                read_ahead: None,
            });
            return id;
        }
    }
}

/// Applies a request's additions, updates and removals.
fn merge(mut wanted: Vec<Wanted>, request: &FetchRequest, by_id: bool) -> Vec<Wanted> {
    let key = |name: &str, id| {
        if by_id { TopicKey::Id(TopicId(id)) } else { TopicKey::Name(name.into()) }
    };
    if !request.topics.is_empty() {
        let mut places: HashMap<_, _> = wanted
            .iter()
            .enumerate()
            .map(|(place, one)| ((one.topic.clone(), one.index), place))
            .collect();
        for topic in &request.topics {
            let key = key(&topic.topic, topic.topic_id);
            for partition in &topic.partitions {
                let place =
                    *places.entry((key.clone(), partition.partition)).or_insert(wanted.len());
                let new = Wanted {
                    topic: key.clone(),
                    index: partition.partition,
                    offset: Offset(partition.fetch_offset),
                    log_start: Offset(partition.log_start_offset),
                    max_bytes: partition.partition_max_bytes.max(0) as usize,
                    current_leader_epoch: LeaderEpoch(partition.current_leader_epoch).known(),
                    last_fetched_epoch: LeaderEpoch(partition.last_fetched_epoch).known(),
                    reported: wanted.get(place).and_then(|old| old.reported),
                };
                match wanted.get_mut(place) {
                    Some(old) => *old = new,
                    None => wanted.push(new),
                }
            }
        }
    }
    let mut forgotten = HashSet::new();
    for topic in &request.forgotten_topics_data {
        let key = key(&topic.topic, topic.topic_id);
        forgotten.extend(topic.partitions.iter().map(|index| (key.clone(), *index)));
    }
    if !forgotten.is_empty() {
        wanted.retain(|one| !forgotten.contains(&(one.topic.clone(), one.index)));
    }
    wanted
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

    use super::*;

    #[test]
    fn a_session_cannot_grow_past_the_limit_of_all() {
        let sessions = FetchSessions::default();
        open(&mut sessions.0.lock(), false, MAX_CACHED_PARTITIONS - 2);
        let add = |id, epoch, index| {
            let partition = FetchPartition::default().with_partition(index);
            let request = FetchRequest::default()
                .with_session_id(id)
                .with_session_epoch(epoch)
                .with_topics(vec![FetchTopic::default().with_partitions(vec![partition])]);
            let plan = sessions.plan(&request, false, 10).unwrap();
            let served = (plan.session_id, plan.wanted.len());
            sessions.keep(plan);
            served
        };

        let (id, _) = add(NO_SESSION, OPENING, 0);
        assert_ne!(id, NO_SESSION);
        assert_eq!(add(id, 1, 1), (id, 2));
        assert_eq!(add(NO_SESSION, OPENING, 0), (NO_SESSION, 1));
        assert_eq!(add(id, 2, 2), (NO_SESSION, 3));
        assert_ne!(add(NO_SESSION, OPENING, 0).0, NO_SESSION, "its room is free again");
    }
}

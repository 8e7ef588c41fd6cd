//! Which clients have moved, by what each cluster has seen of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use ferry_wire::Timestamp;
use serde::Serialize;

use super::describe;
use super::facts::{Gap, Observation};
use super::list::{Client, Detail, Place, Placement, Route, list};
use super::routes::Routes;
use crate::playbook::{Action, Side};

/// A job that runs once a week is still alive.
const IDLE_AFTER: Duration = Duration::from_secs(8 * 24 * 60 * 60);
/// A client that has used the source after the cut may have instances on both clusters, so it has
/// moved only once it has left the source alone for this long.
const STRAGGLING_TIME: Duration = Duration::from_secs(10 * 60);

pub struct Census {
    pub time: Timestamp,
    /// The time over which rates were measured. It is `None` at the first look.
    pub watched: Option<Duration>,
    /// These are the clients of both clusters.
    pub clients: Vec<Client>,
    /// There is one for each client and wave, for the topics that the playbook selects.
    pub moving: Vec<MovingClient>,
    pub gaps: Vec<Gap>,
    /// The clusters that did not answer at all.
    pub unreached: Vec<Side>,
    /// The topics that did not answer in full, on a cluster that did.
    unseen_topics: BTreeMap<Side, BTreeSet<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct MovingClient {
    pub wave: Option<String>,
    pub kind: ClientKind,
    pub name: String,
    pub topics: BTreeSet<String>,
    pub state: MoveState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientKind {
    Group,
    /// It stands for all producers of one topic, since they have no name that outlasts a move.
    Writers,
    TransactionalId,
    /// A client id that reads without a group. Only Ferry shows these.
    Reader,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveState {
    /// It still uses the source, or has not shown up on the destination.
    NotMoved,
    /// The cluster that could tell did not answer.
    Unknown,
    Moved,
    /// It has done nothing for more than a week, or the playbook lists it in `idle_groups`.
    Idle,
}

impl fmt::Display for MovingClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ClientKind::Group => "group",
            ClientKind::Writers => "writers of",
            ClientKind::TransactionalId => "transactional id",
            ClientKind::Reader => "reader",
        };
        write!(f, "{kind} {}", describe::name(&self.name))
    }
}

impl Census {
    /// There are no `routes` if nothing is forwarded, or the destination could not tell them.
    pub fn of(seen: [Observation; 2], routes: Option<&Routes>, placement: Placement<'_>) -> Self {
        let [source, _] = &seen;
        let mut census = Self {
            time: source.time,
            watched: seen.iter().find_map(|it| it.watched.filter(|_| it.is_reached)),
            clients: seen.iter().flat_map(|it| list(it, placement)).collect(),
            moving: Vec::new(),
            unreached: seen.iter().filter(|it| !it.is_reached).map(|it| it.side).collect(),
            unseen_topics: seen.iter().map(|it| (it.side, it.unseen_topics.clone())).collect(),
            gaps: seen.into_iter().flat_map(|it| it.gaps).collect(),
        };
        for client in census.clients.iter_mut().filter(|it| it.cluster == Side::Source) {
            let cutover = placement.cutover(&client.place);
            let routes = routes.filter(|_| cutover.is_some_and(|it| it.is_forwarding()));
            client.route = routes.and_then(|it| it.of(&client.name, &client.detail, client.active));
        }
        let mut alike = BTreeMap::<_, Vec<&Client>>::new();
        for client in census.clients.iter().filter(|it| it.place.selected) {
            let kind = match &client.detail {
                Detail::Group { .. } => ClientKind::Group,
                Detail::Writers { .. } => ClientKind::Writers,
                Detail::TransactionalId { .. } => ClientKind::TransactionalId,
                Detail::Connection(it) if it.groups.is_empty() && !it.reads.is_empty() => {
                    ClientKind::Reader
                }
                Detail::Connection(_) | Detail::Logged(_) => continue,
            };
            alike.entry((&client.place, kind, &client.name)).or_default().push(client);
        }
        let idle_lists = placement.playbook.actions().filter_map(|action| match action {
            Action::VerifyRetired(options) => options.idle_groups.as_ref(),
            _ => None,
        });
        let idle_lists: Vec<_> = idle_lists.collect();
        let moving = alike.into_iter().map(|((place, kind, name), clients)| {
            let is_listed_idle =
                kind == ClientKind::Group && idle_lists.iter().any(|it| it.matches(name));
            let route = clients.iter().find_map(|it| it.route);
            MovingClient {
                wave: place.wave.clone(),
                kind,
                name: name.clone(),
                topics: clients.iter().flat_map(|it| it.topics.clone()).collect(),
                state: match route {
                    Some(Route::Direct) => MoveState::NotMoved,
                    Some(Route::Moved) => MoveState::Moved,
                    None => census.judge(&clients, place, placement, is_listed_idle),
                },
                route,
            }
        });
        census.moving = moving.collect();
        census
    }

    pub fn moving_in(&self, wave: Option<&str>) -> impl Iterator<Item = &MovingClient> {
        self.moving.iter().filter(move |it| it.wave.as_deref() == wave)
    }

    fn judge(
        &self,
        clients: &[&Client],
        place: &Place,
        placement: Placement<'_>,
        is_listed_idle: bool,
    ) -> MoveState {
        let on = |side| clients.iter().filter(move |it| it.cluster == side);
        let is_within =
            |it: &Client, limit| it.last_active.is_none_or(|at| self.time.since(at) < limit);
        if on(Side::Source).any(|it| it.active) {
            return MoveState::NotMoved;
        }
        let cutover = placement.history.part(place.wave.as_ref());
        let has_arrived = |it: &&&Client| {
            let is_early = matches!(it.detail, Detail::Group { .. })
                && cutover.moved_groups.contains_key(&it.name);
            it.active || it.after_cut || (is_early && cutover.rolled_back.is_none())
        };
        let arrived = on(Side::Destination).filter(has_arrived).map(|it| it.last_active).max();
        let may_have_left = cutover.promotion().is_some() || !cutover.moved_groups.is_empty();
        let is_blind = |side| {
            let mut topics = clients.iter().flat_map(|it| &it.topics);
            self.unreached.contains(&side)
                || topics.any(|it| self.unseen_topics[&side].contains(it))
        };
        if is_blind(Side::Source) || (may_have_left && is_blind(Side::Destination)) {
            return MoveState::Unknown;
        }
        if let Some(arrived) = arrived {
            let straggles = |it: &&Client| {
                it.after_cut && (is_within(it, STRAGGLING_TIME) || it.last_active > arrived)
            };
            // Before the cut, only a group that `move_groups` has let go can have left the source.
            let is_trial = !may_have_left && on(Side::Source).any(|it| is_within(it, IDLE_AFTER));
            if is_trial || on(Side::Source).any(straggles) {
                return MoveState::NotMoved;
            }
            return MoveState::Moved;
        }
        let is_alive = |it: &&Client| {
            !matches!(it.detail, Detail::Writers { emptied: true, .. } if it.last_active.is_none())
                && is_within(it, IDLE_AFTER)
        };
        if !is_listed_idle && clients.iter().any(is_alive) {
            MoveState::NotMoved
        } else {
            MoveState::Idle
        }
    }
}

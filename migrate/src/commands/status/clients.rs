//! The census of clients, as `status` shows it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::files::Files;
use crate::clusters::clients::Watcher;
use crate::failure::{Failure, Result};
use crate::judge::clients::{
    Cause, Census, Client, ClientKind, Detail, MoveState, Placement, Route,
};
use crate::playbook::{Action, Side};

/// One client, as far as one wave is concerned.
pub struct ClientStatus {
    /// The name begins with the kind, as in "group billing".
    pub name: String,
    id: String,
    kind: ClientKind,
    pub state: MoveState,
    route: Option<Route>,
    pub topics: BTreeSet<String>,
    /// What each cluster has seen of it.
    pub detail: String,
    is_active_on_source: bool,
    /// It has used the source since its wave was cut over.
    pub is_late: bool,
}

impl ClientStatus {
    pub fn state_word(&self) -> &'static str {
        match self.state {
            MoveState::NotMoved if self.route == Some(Route::Direct) => "direct",
            MoveState::NotMoved => "not moved",
            MoveState::Unknown => "unknown",
            MoveState::Moved => "moved",
            MoveState::Idle => "idle",
        }
    }

    /// Only the timestamps of its records, which it chooses, say that it is idle.
    pub fn may_be_at_work(&self) -> bool {
        self.kind == ClientKind::Writers && self.state == MoveState::Idle
    }

    /// Whether this step cannot end while the client goes on as it does.
    pub fn holds_up(&self, action: &Action) -> bool {
        let writes = matches!(self.kind, ClientKind::Writers | ClientKind::TransactionalId);
        let reads = self.kind == ClientKind::Group;
        let waits_for_it = match action {
            Action::WaitForClients { .. } | Action::SwitchOver { .. } => {
                self.route == Some(Route::Direct)
            }
            _ if writes => waits_for_writers(action),
            Action::StopMirror(it) => reads && !it.force && !it.allow_active_groups,
            Action::MoveGroups { groups, .. } => {
                reads && groups.as_ref().is_none_or(|it| it.matches(&self.id))
            }
            _ => matches!(action, Action::VerifyRetired(_)),
        };
        self.is_active_on_source && waits_for_it
    }
}

pub fn waits_for_writers(action: &Action) -> bool {
    match action {
        Action::FenceSource(_) | Action::WaitForZeroLag { .. } | Action::VerifyRetired(_) => true,
        Action::StopMirror(it) => !it.force,
        _ => false,
    }
}

pub struct Clients {
    /// Those that have not moved come first.
    pub all: Vec<ClientStatus>,
    /// It has each group with its topics, whether or not the playbook selects them.
    pub groups: BTreeMap<String, BTreeSet<String>>,
    /// What no census of these clusters can show.
    pub limits: Vec<String>,
    /// What this one was denied, or failed to see.
    pub failures: Vec<String>,
}

impl Clients {
    /// With a cluster down, any count would be too low.
    pub async fn look(watcher: &mut Watcher, files: &Files) -> Result<Self> {
        let placement = Placement { playbook: &files.settled, history: &files.history };
        let census = watcher.census(placement, files.job.wave.as_deref()).await;
        match census.unreached.first() {
            Some(side) => Err(Failure::unfinished(format!("the {side} does not answer"))),
            None => Ok(Self::of(&census)),
        }
    }

    fn of(census: &Census) -> Self {
        let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
        let mut observations = HashMap::<_, Vec<&Client>>::new();
        for client in &census.clients {
            let kind = match client.detail {
                Detail::Group { .. } => ClientKind::Group,
                Detail::Writers { .. } => ClientKind::Writers,
                Detail::TransactionalId { .. } => ClientKind::TransactionalId,
                Detail::Connection(_) => ClientKind::Reader,
                Detail::Logged(_) => continue,
            };
            if kind == ClientKind::Group {
                groups.entry(client.name.clone()).or_default().extend(client.topics.clone());
            }
            if client.place.selected {
                observations
                    .entry((&client.place.wave, kind as u8, &client.name))
                    .or_default()
                    .push(client);
            }
        }
        let all = census.moving.iter().map(|moving_client| {
            let seen = observations
                .remove(&(&moving_client.wave, moving_client.kind as u8, &moving_client.name))
                .unwrap_or_default();
            let on_source = || seen.iter().filter(|it| it.cluster == Side::Source);
            let details = seen
                .iter()
                .map(|it| format!("On the {}: {}.", it.cluster, it.describe(census.time)));
            ClientStatus {
                name: moving_client.to_string(),
                id: moving_client.name.clone(),
                kind: moving_client.kind,
                state: moving_client.state,
                route: moving_client.route,
                topics: moving_client.topics.clone(),
                detail: Vec::from_iter(details).join(" "),
                is_active_on_source: on_source().any(|it| it.active),
                is_late: moving_client.state == MoveState::NotMoved
                    && on_source().any(|it| it.after_cut),
            }
        });
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|it| (it.state, !it.is_active_on_source));
        let gaps = |is_limit: bool| {
            let alike = census.gaps.iter().filter(|it| (it.cause == Cause::Limit) == is_limit);
            alike.map(|it| it.message.clone()).collect()
        };
        Self { all, groups, limits: gaps(true), failures: gaps(false) }
    }
}

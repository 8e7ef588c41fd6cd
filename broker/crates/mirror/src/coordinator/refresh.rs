//! What a mirror coordinator does: brings its topics, ACLs and groups up to date, at intervals and on demand.

use std::sync::Arc;
use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::config::keys;
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Timestamp};
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::acls::AclSync;
use super::commits::CommitStatus;
use super::groups::GroupScope;
use super::topics::Reach;
use super::{ClusterMirrorCoordinator, topics};
use crate::channel::not_coordinator;
use crate::protocol::calls::{RefreshMirrorRequest, RefreshMirrorResponse};
use crate::protocol::choice::Choice;
use crate::source::SourceCluster;

/// How many errors of one refresh are kept for `--describe`.
const MAX_ERRORS: usize = 20;
/// A refresh that fails as a whole, or is cut short, is repeated this soon.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Refresher {
    acls: AclSync,
    /// It is held from reading the source to storing what was read, so that old offsets never
    /// overwrite newer ones.
    turn: Mutex<()>,
    give_way: Notify,
    latest: parking_lot::Mutex<LastRefresh>,
    commits: Arc<CommitStatus>,
}

#[derive(Clone, Default)]
pub(crate) struct LastRefresh {
    pub succeeded: Option<Timestamp>,
    pub errors: Vec<String>,
}

impl Refresher {
    async fn wait_for_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    /// Cuts the periodic refresh short: a stop must not wait for a source that hangs.
    async fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.give_way.notify_waiters();
        self.wait_for_turn().await
    }

    /// Keeps every sync out while the guards live, so that none can read a fence and store it later.
    pub async fn suspend(&self) -> (MutexGuard<'_, ()>, MutexGuard<'_, ()>) {
        (self.take_turn().await, self.acls.turn.lock().await)
    }

    fn record(&self, source: &SourceCluster, mut errors: Vec<String>) {
        let (mirror, has_succeeded) = (&source.mirror, errors.is_empty());
        errors.splice(..0, source.config.flaws().map(|(_, message)| message));
        errors.dedup();
        errors.truncate(MAX_ERRORS);
        let mut latest = self.latest.lock();
        for error in errors.iter().filter(|error| !latest.errors.contains(error)) {
            tracing::warn!(mirror, "cannot refresh: {error}");
        }
        if has_succeeded {
            latest.succeeded = Some(clock::wall());
        }
        latest.errors = errors;
    }
}

impl ClusterMirrorCoordinator {
    pub(crate) fn last_refresh(&self, source: &Arc<SourceCluster>) -> Option<LastRefresh> {
        self.refreshers.get(source).map(|refresher| refresher.latest.lock().clone())
    }

    pub(crate) fn commit_status(&self, source: &Arc<SourceCluster>) -> Option<Arc<CommitStatus>> {
        self.refreshers.get(source).map(|refresher| refresher.commits.clone())
    }

    /// Starts the source's periodic syncs, unless they run already.
    pub(crate) fn refresher(self: &Arc<Self>, source: &Arc<SourceCluster>) -> Arc<Refresher> {
        self.refreshers.get_or_start(source, || {
            let (turn, give_way, latest, commits) = Default::default();
            let refresher = Arc::new(Refresher {
                acls: AclSync::new(self.has_authorizer),
                turn,
                give_way,
                latest,
                commits,
            });
            let (this, own, shared) = (self.clone(), source.clone(), refresher.clone());
            source.spawn(&self.lifetime, "refreshing a mirror", async move {
                tokio::join!(
                    this.keep_refreshing(&own, &shared),
                    shared.acls.follow_starts(&own),
                    shared.acls.follow_while_forwarding(&own)
                );
            });
            let follow = self.clone().follow_commits(source.clone(), refresher.commits.clone());
            source.spawn(&self.lifetime, "following a source's commits", follow);
            refresher
        })
    }

    pub async fn refresh(
        self: &Arc<Self>,
        request: RefreshMirrorRequest,
    ) -> Result<RefreshMirrorResponse, ApiError> {
        let RefreshMirrorRequest { mirror, metadata_end, groups, topics, last, discover } = request;
        if !self.channel.is_coordinator(&*self.channel.image_at(metadata_end).await?, &mirror) {
            return Err(not_coordinator(self.channel.identity.id, &mirror));
        }
        let source = self.sources.get(&mirror)?;
        let refresher = self.refresher(&source);
        let (groups, topics) = (Choice::parse(groups)?, Choice::parse(topics)?);
        let _turn =
            if last { refresher.take_turn().await } else { refresher.wait_for_turn().await };
        let scope = GroupScope { groups, topics, durable: last };
        // The futures are boxed, or the three together would swell the future of every call that
        // may sync.
        let follow = |reach| Box::pin(topics::refresh(&source, reach));
        let sync_groups = || Box::pin(self.sync_groups(&source, &scope));
        let sync_acls = || Box::pin(refresher.acls.sync(&source));
        let topics_and_groups = async {
            if last {
                return tokio::join!(follow(Reach::Configs), sync_groups());
            }
            // A group may have an offset on a new partition.
            let reach = if discover { Reach::NewTopics } else { Reach::NewPartitions };
            (follow(reach).await, sync_groups().await)
        };
        // No part waits for another's failure, so a source that is down holds a stop up only once.
        let ((errors, groups), acl_errors) = tokio::join!(topics_and_groups, sync_acls());
        for error in errors.unwrap_or_else(|error| vec![error.message]).iter().chain(&acl_errors) {
            tracing::warn!(mirror, "cannot refresh: {error}");
        }
        Ok(RefreshMirrorResponse { groups: groups?, ..Default::default() })
    }

    /// Copies configs and ACLs one last time before a switch. The caller has suspended the syncs.
    pub(crate) async fn refresh_for_switch(&self, source: &SourceCluster) -> Vec<String> {
        let configs = Box::pin(topics::refresh(source, Reach::NewTopics)).await;
        let mut errors = Vec::from_iter(configs.err().map(|error| error.message));
        errors.extend(AclSync::new(self.has_authorizer).sync(source).await);
        errors
    }

    async fn keep_refreshing(&self, source: &SourceCluster, refresher: &Refresher) {
        let interval = self.channel.settings.get(keys::MIRROR_METADATA_REFRESH_INTERVAL_MS);

        let is_coordinator = |image: &Arc<_>| self.channel.is_coordinator(image, &source.mirror);
        let mut images = self.channel.metadata.subscribe();
        while images.wait_for(is_coordinator).await.is_ok() {
            let outcome = tokio::select! {
                outcome = self.refresh_all(source, refresher) => Some(outcome),
                () = refresher.give_way.notified() => None,
            };
            let pause = if matches!(outcome, Some(Ok(_))) { interval } else { RETRY_INTERVAL };
            if let Some(outcome) = outcome {
                refresher.record(source, outcome.unwrap_or_else(|error| vec![error.message]));
            }
            tokio::time::sleep(pause.min(interval)).await;
        }
    }

    /// Returns what went wrong for single topics and groups.
    async fn refresh_all(
        &self,
        source: &SourceCluster,
        refresher: &Refresher,
    ) -> Result<Vec<String>, ApiError> {
        let _turn = refresher.wait_for_turn().await;
        let image = self.channel.metadata.image();
        let any =
            |desired| image.topics_of_mirror(&source.mirror).any(|(_, t)| t.desired == desired);
        // A mirror whose topics are all paused finds no new ones either.
        let is_idle =
            any(DesiredState::Paused) || image.mirror(&source.mirror)?.selections.is_empty();
        if is_idle && !any(DesiredState::Mirroring) {
            return Ok(Vec::new());
        }
        source.lift_late_fence(None).await?;
        let mut errors = topics::refresh(source, Reach::NewTopics).await?;
        errors.extend(refresher.acls.sync(source).await);
        for group in self.sync_groups(source, &GroupScope::default()).await? {
            let failure = group.status.result().err();
            errors.extend(failure.map(|error| format!("Group {}: {}", group.group, error.message)));
        }
        Ok(errors)
    }
}

//! What a mirror's coordinator does. That is the broker which leads the mirror's partition of
//! `__mirror_state`.
//!
//! | Part | Job |
//! |---|---|
//! | [`shard`], [`states`], [`keys`] | Keep each partition's state |
//! | [`refresh`] | Runs the syncs below, at intervals and on demand |
//! | [`topics`], [`reuse`] | Follow the source's topics, partitions and configs |
//! | [`groups`], [`group_offsets`], [`group_removal`], [`group_store`] | Follow its groups' offsets |
//! | [`commits`], [`commit_copy`] | With `mode=sync`, follows its group commits and transactions as they happen |
//! | [`acls`] | Follows its ACLs |
//! | [`log_status`] | Asks the leaders whether their logs are still the source's |

mod acls;
mod commit_copy;
pub(crate) mod commits;
pub(crate) mod failback;
mod group_offsets;
mod group_removal;
mod group_store;
mod groups;
mod keys;
pub(crate) mod log_status;
pub(crate) mod refresh;
pub(crate) mod shard;
mod states;
pub(crate) mod topics;

use std::sync::Arc;

use ferry_cluster::AutoTopicCreator;
use ferry_coordinator_runtime::{CoordinatorRuntime, GroupCoordinator, ShardHooks};
use ferry_env::Lifetime;
use ferry_metadata::names::MIRROR_STATE_TOPIC;
use ferry_metadata::{ClusterImage, TopicChange};
use ferry_replica::ReplicaManager;

use self::refresh::Refresher;
use self::shard::StateShard;
use crate::channel::MirrorChannel;
use crate::source::registry::{PerSource, Sources};

pub struct ClusterMirrorCoordinator {
    channel: MirrorChannel,
    sources: Arc<Sources>,
    replicas: Arc<ReplicaManager>,
    groups: GroupCoordinator,
    pub(crate) auto_topics: AutoTopicCreator,
    lifetime: Arc<Lifetime>,
    /// Without an authorizer, ACLs mean nothing here and are not synced.
    has_authorizer: bool,
    states: CoordinatorRuntime<StateShard>,
    refreshers: PerSource<Arc<Refresher>>,
}

impl ClusterMirrorCoordinator {
    pub(crate) fn new(
        sources: Arc<Sources>,
        replicas: Arc<ReplicaManager>,
        groups: GroupCoordinator,
        auto_topics: AutoTopicCreator,
        lifetime: Arc<Lifetime>,
        has_authorizer: bool,
    ) -> Self {
        let hooks = ShardHooks {
            new_shard: Box::new(StateShard::default),
            refresh: Box::new(|_, _| {}),
            on_action: Box::new(|_, _, never| match never {}),
        };
        Self {
            channel: sources.channel.clone(),
            states: CoordinatorRuntime::new(
                MIRROR_STATE_TOPIC,
                hooks,
                replicas.clone(),
                lifetime.clone(),
            ),
            refreshers: PerSource::default(),
            sources,
            replicas,
            groups,
            auto_topics,
            lifetime,
            has_authorizer,
        }
    }

    /// Keeps a refresher ready for each mirror, since its coordination may come here at any time.
    pub(crate) async fn run(self: Arc<Self>) {
        self.states.start();
        let mut images = self.channel.metadata.subscribe();
        let mut seen = None::<Arc<ClusterImage>>;
        loop {
            let image = images.borrow_and_update().clone();
            for source in image.mirrors().filter_map(|mirror| self.sources.get(&mirror.name).ok()) {
                self.refresher(&source);
            }
            self.refreshers.forget_retired();
            if seen.replace(image.clone()).is_none_or(|seen| has_a_run_ended(&seen, &image)) {
                self.lifetime.spawn(self.clone().forget_obsolete());
            }
            if images.changed().await.is_err() {
                return;
            }
        }
    }
}

fn has_a_run_ended(old: &ClusterImage, new: &ClusterImage) -> bool {
    new.topic_changes_since(old).any(|change| {
        let (TopicChange::Updated(topic) | TopicChange::Removed(topic)) = change;
        let run_in = |image: &ClusterImage| Some(image.topic_by_id(topic.id)?.mirror.as_ref()?.run);
        run_in(old).is_some() && run_in(old) != run_in(new)
    })
}

//! The group coordinator: a [`GroupShard`] for each partition of `__consumer_offsets` led here.

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::{MetadataCache, Settings};
use ferry_coordinator::group::{
    Assignor, GroupConfig, GroupReply, GroupShard, MigrationPolicy, TopicInfo, Topics,
};
use ferry_coordinator::{Decision, Ticket, Transaction};
use ferry_env::Lifetime;
use ferry_log::Origin;
use ferry_metadata::config::{GroupTimes, Layers, keys, list_items};
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_metadata::{ClusterImage, Topic};
use ferry_replica::ReplicaManager;
use ferry_wire::{ApiError, Now, Offset, ProducerEpoch, ProducerId, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::runtime::{CoordinatorRuntime, ShardHooks};

#[derive(Clone)]
pub struct GroupCoordinator {
    runtime: CoordinatorRuntime<GroupShard>,
    topics: Arc<TopicsCache>,
}

impl GroupCoordinator {
    pub fn new(replicas: Arc<ReplicaManager>, lifetime: Arc<Lifetime>) -> Self {
        let config = Arc::new(ConfigCache::new(&replicas));
        let config_at_refresh = config.clone();
        let topics = Arc::new(TopicsCache::new(replicas.metadata.subscribe()));
        let (at_load, at_refresh) = (topics.clone(), topics.clone());
        let hooks = ShardHooks {
            new_shard: Box::new(move || {
                GroupShard::new(config.current(), at_load.current(), uuid::Uuid::new_v4())
            }),
            refresh: Box::new(move |shard, now| {
                shard.set_config(config_at_refresh.current());
                shard.set_topics(at_refresh.current(), now);
            }),
            on_action: Box::new(|_, _, never| match never {}),
        };
        Self { runtime: CoordinatorRuntime::new(OFFSETS_TOPIC, hooks, replicas, lifetime), topics }
    }

    pub fn start(&self, lifetime: &Arc<Lifetime>) {
        self.runtime.start();
        lifetime.spawn_vital("telling groups of topics", self.clone().follow_topics());
    }

    /// The partition that holds a group's offsets.
    pub fn partition_of(&self, group_id: &str) -> Result<TopicPartition, ApiError> {
        Ok(TopicPartition::new(OFFSETS_TOPIC, self.runtime.partition_for(group_id)?))
    }

    /// Runs a decision on the shard that holds a group.
    pub async fn decide<T: Send + 'static>(
        &self,
        group_id: &str,
        decide: impl FnOnce(&mut GroupShard, Now) -> Decision<GroupShard, T> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.runtime.decide(self.runtime.partition_for(group_id)?, decide).await
    }

    /// Runs a heartbeat on the shard that holds a group. See [`CoordinatorRuntime::consult`].
    pub async fn consult<T: Send + 'static>(
        &self,
        group_id: &str,
        decide: impl FnOnce(&mut GroupShard, Now) -> Decision<GroupShard, T> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.runtime.consult(self.runtime.partition_for(group_id)?, group_id, decide).await
    }

    /// Like [`Self::decide`], for a request that may have to wait for other members.
    pub async fn park(
        &self,
        group_id: &str,
        decide: impl FnOnce(&mut GroupShard, Ticket, Now) -> Decision<GroupShard> + Send + 'static,
    ) -> Result<GroupReply, ApiError> {
        self.runtime.park(self.runtime.partition_for(group_id)?, decide).await
    }

    /// Reads the shard that holds a group. See [`CoordinatorRuntime::read`].
    pub async fn read<T: PartialEq + Send + 'static>(
        &self,
        group_id: &str,
        read: impl Fn(&GroupShard, &GroupShard) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        self.runtime.read(self.runtime.partition_for(group_id)?, read).await
    }

    pub async fn read_all<T: PartialEq + Send + 'static>(
        &self,
        read: impl Fn(&GroupShard) -> T + Send + Sync + 'static,
    ) -> Vec<Result<T, ApiError>> {
        self.runtime.read_all(read).await
    }

    /// Commits or aborts the offsets that a producer sent to a partition of `__consumer_offsets`.
    pub(crate) async fn write_marker(
        &self,
        partition: i32,
        producer: ProducerId,
        epoch: ProducerEpoch,
        commit: bool,
        coordinator_epoch: i32,
        origin: Origin,
    ) -> Result<(), ApiError> {
        let transaction = Transaction { producer, epoch };
        self.runtime.write_marker(partition, transaction, commit, coordinator_epoch, origin).await
    }

    /// Wakes the shards when topics change, so that an idle one removes offsets too.
    async fn follow_topics(self) {
        let mut images = self.topics.images.clone();
        let mut told = self.topics.current();
        while images.changed().await.is_ok() {
            let topics = self.topics.current();
            if !Arc::ptr_eq(&topics, &told) {
                told = topics;
                // A shard that misses this catches up at its next decision.
                self.read_all(|_| ()).await;
            }
        }
    }
}

/// The cluster's topics in the shards' form. It stays the same object until they differ.
struct TopicsCache {
    images: watch::Receiver<Arc<ClusterImage>>,
    /// The topics, with the end offset of the image that they were last compared with.
    latest: Mutex<(Offset, Arc<Topics>)>,
}

impl TopicsCache {
    fn new(images: watch::Receiver<Arc<ClusterImage>>) -> Self {
        Self { images, latest: Mutex::new((Offset::NONE, Arc::default())) }
    }

    fn current(&self) -> Arc<Topics> {
        let info = |topic: &Topic| TopicInfo {
            id: topic.id,
            partitions: i32::try_from(topic.partitions.len()).unwrap_or(i32::MAX),
        };
        let (compared_at, topics) = &mut *self.latest.lock();
        let image = self.images.borrow().clone();
        if std::mem::replace(compared_at, image.end_offset()) != image.end_offset()
            && !topics.same_as(image.topics().map(|topic| (&*topic.name, info(topic))))
        {
            let all = image.topics().map(|topic| (topic.name.clone(), info(topic)));
            *topics = Arc::new(Topics::new(image.end_offset().0 - 1, all));
        }
        topics.clone()
    }
}

/// The broker's settings, with the groups' own as of one image.
struct ConfigCache {
    settings: Settings,
    metadata: MetadataCache,
    latest: Mutex<(Arc<ClusterImage>, Arc<GroupConfig>)>,
}

impl ConfigCache {
    fn new(replicas: &ReplicaManager) -> Self {
        let (settings, metadata) = (replicas.settings.clone(), replicas.metadata.clone());
        let latest = Mutex::new((Arc::default(), Arc::new(read_config(&settings.at_start()))));
        Self { settings, metadata, latest }
    }

    fn current(&self) -> Arc<GroupConfig> {
        let ((seen, config), image) = (&mut *self.latest.lock(), self.metadata.image());
        if !Arc::ptr_eq(seen, &image) && image.broker_configs_changed_since(seen) {
            let own = image.group_configs().map(|(group, configs)| {
                let times = GroupTimes::new(configs, &self.settings.at_start());
                (group.to_owned(), (times.session_timeout, times.heartbeat_interval))
            });
            Arc::make_mut(config).own_times = own.collect();
        }
        *seen = image;
        config.clone()
    }
}

fn read_config(settings: &Layers<'_>) -> GroupConfig {
    let defaults = GroupConfig::default();
    let assignors = settings.get(keys::GROUP_CONSUMER_ASSIGNORS);
    let policy = settings.get(keys::GROUP_CONSUMER_MIGRATION_POLICY);
    GroupConfig {
        classic_session_timeouts: settings.get(keys::GROUP_MIN_SESSION_TIMEOUT_MS)
            ..=settings.get(keys::GROUP_MAX_SESSION_TIMEOUT_MS),
        initial_rebalance_delay: settings.get(keys::GROUP_INITIAL_REBALANCE_DELAY_MS),
        classic_max_size: settings.get(keys::GROUP_MAX_SIZE),
        consumer_session_timeout: settings.get(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS),
        consumer_heartbeat_interval: settings.get(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS),
        own_times: defaults.own_times,
        consumer_max_size: settings.get(keys::GROUP_CONSUMER_MAX_SIZE),
        assignors: list_items(&assignors).filter_map(Assignor::parse).collect(),
        migration_policy: MigrationPolicy::parse(&policy).unwrap_or(defaults.migration_policy),
        max_metadata_size: settings.get(keys::OFFSET_METADATA_MAX_BYTES),
        offsets_retention: Duration::from_mins(settings.get(keys::OFFSETS_RETENTION_MINUTES)),
        // A deadline further away than this could overflow the clock.
        retention_check_interval: (settings.get(keys::OFFSETS_RETENTION_CHECK_INTERVAL_MS))
            .min(Duration::from_hours(100 * 365 * 24)),
    }
}

#[cfg(test)]
mod tests {
    use ferry_metadata::config::Overrides;

    use super::*;

    #[test]
    fn the_table_of_configs_and_the_shard_agree_on_defaults() {
        assert_eq!(read_config(&Layers::of_file(&Overrides::new())), GroupConfig::default());
    }
}

//! Keeps a source up to date after the promotion. Each leader replays its own partitions. It stores
//! no progress, since the source's log says where to go on.

mod local_log;
mod scope;
mod target;
mod task;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::OffsetSpec;
use ferry_env::Lifetime;
use ferry_metadata::ClusterImage;
use ferry_replica::ReplicaManager;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::PartitionMirroredBack;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::local_log::LocalLog;
use self::target::Target;
use self::task::PartitionTask;
use crate::source::registry::{PerSource, Sources};

pub use self::target::{DECISIVE_CONFIGS, first_configs, replicas_for};

/// An idle partition's end on the source is looked at this often, to notice a stray write.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Replayer {
    sources: Arc<Sources>,
    replicas: Arc<ReplicaManager>,
    lifetime: Arc<Lifetime>,
    targets: PerSource<Arc<Target>>,
    /// A task stays here until its last request is answered, so that no partition ever has two.
    tasks: Mutex<BTreeMap<TopicPartition, Arc<PartitionTask>>>,
    has_ended: Notify,
    has_begun: Notify,
}

impl Replayer {
    pub fn new(
        sources: Arc<Sources>,
        replicas: Arc<ReplicaManager>,
        lifetime: Arc<Lifetime>,
    ) -> Self {
        let (targets, tasks, has_ended, has_begun) = Default::default();
        Self { sources, replicas, lifetime, targets, tasks, has_ended, has_begun }
    }

    pub async fn run(self: Arc<Self>) {
        let follow = async {
            let mut images = self.sources.channel.metadata.subscribe();
            loop {
                let image = images.borrow_and_update().clone();
                self.follow(&image);
                tokio::select! {
                    biased;
                    Ok(()) = images.changed() => {}
                    () = self.has_ended.notified() => {}
                }
            }
        };
        tokio::join!(follow, self.watch_sources());
    }

    /// Gives each partition that this broker should replay a task, and ends all others.
    fn follow(self: &Arc<Self>, image: &ClusterImage) {
        let mut wanted = BTreeMap::new();
        for mirror in image.mirrors().filter(|mirror| !mirror.back.topics.is_empty()) {
            let Ok(source) = self.sources.get(&mirror.name) else { continue };
            let target =
                self.targets.get_or_start(&source, || Arc::new(Target::new(source.clone())));
            for topic in scope::topics(image, mirror) {
                for state in topic
                    .partitions
                    .iter()
                    .filter(|it| it.leader == self.sources.channel.identity.id)
                {
                    let name = TopicPartition::new(topic.name.clone(), state.index);
                    wanted.insert(name, (target.clone(), topic, state.leader_epoch));
                }
            }
        }
        self.targets.forget_retired();
        let mut tasks = self.tasks.lock();
        for (name, task) in &*tasks {
            let is_current = wanted.remove(name).is_some_and(|(target, topic, epoch)| {
                Arc::ptr_eq(&target, &task.target)
                    && (topic.id, epoch) == (task.log.topic_id, task.log.epoch)
            });
            if !is_current {
                task.end();
            }
        }
        for (name, (target, topic, epoch)) in wanted {
            let log = LocalLog::new(
                self.replicas.clone(),
                target.source.clone(),
                name.clone(),
                topic.id,
                epoch,
            );
            let task = Arc::new(PartitionTask::new(target, log, scope::cut(topic, name.partition)));
            tasks.insert(name.clone(), task.clone());
            let this = self.clone();
            self.lifetime.spawn_vital(
                "mirroring a partition back",
                Box::pin(async move {
                    task.run().await;
                    this.tasks.lock().remove(&name);
                    this.has_ended.notify_one();
                }),
            );
            self.has_begun.notify_one();
        }
    }

    async fn watch_sources(&self) {
        loop {
            if self.tasks.lock().is_empty() {
                self.has_begun.notified().await;
            }
            sleep(WATCH_INTERVAL).await;
            let idle = Vec::from_iter(
                self.tasks
                    .lock()
                    .values()
                    .filter_map(|task| Some((task.clone(), task.resting_at()?))),
            );
            let mut by_mirror = BTreeMap::<_, Vec<_>>::new();
            idle.iter()
                .for_each(|it| by_mirror.entry(&it.0.target.source.mirror).or_default().push(it));
            for tasks in by_mirror.into_values() {
                let names = Vec::from_iter(tasks.iter().map(|(task, _)| task.log.name.clone()));
                let ends =
                    tasks[0].0.target.source.cluster.list_offsets(&names, OffsetSpec::LogEnd).await;
                for ((task, expected), (_, end)) in tasks.into_iter().zip(ends) {
                    if end.ok() != Some(*expected) && task.resting_at() == Some(*expected) {
                        task.doubt();
                    }
                }
            }
        }
    }

    /// Lists every partition that the mirror writes back, and those that have yet to stop here.
    pub fn describe(&self, image: &ClusterImage, mirror: &str) -> Vec<PartitionMirroredBack> {
        let mut all = BTreeMap::new();
        for topic in image.mirror(mirror).map(|it| scope::topics(image, it)).unwrap_or_default() {
            for state in &topic.partitions {
                let name = TopicPartition::new(topic.name.clone(), state.index);
                all.insert(name, PartitionMirroredBack::unknown(&topic.name, state.index));
            }
        }
        let tasks = self.tasks.lock();
        let own = tasks.iter().filter(|(_, task)| task.target.source.mirror == mirror);
        all.extend(own.map(|(name, task)| (name.clone(), task.describe())));
        all.into_values().collect()
    }
}

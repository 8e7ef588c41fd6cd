//! Runs one [`Shard`] for each partition of an internal topic that this broker leads.
//!
//! Each shard has a task of its own, which sleeps until a request or a deadline comes. No answer,
//! reply or action leaves it before the records that it rests on are committed.
//!
//! While too few replicas are in sync, or a write has outwaited `offsets.commit.timeout.ms`, writes
//! get COORDINATOR_NOT_AVAILABLE as in Kafka, and reads see what is committed.

mod backlog;
mod deferred;
mod driver;
mod load;
mod task;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::{Decision, Shard, Ticket, Transaction, partition_for};
use ferry_env::Lifetime;
use ferry_log::Origin;
use ferry_metadata::config::keys;
use ferry_replica::ReplicaManager;
use ferry_wire::{ApiError, LeaderEpoch, Now, TopicPartition};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

pub use self::backlog::ShardChange;
pub use self::load::change_in;
pub use self::task::ShardHooks;

use self::deferred::AnswerSender;
use self::driver::{Job, ShardDriver, ShardLeadership};

/// This many requests may wait for one shard. Further ones hold up their connections.
const QUEUE_LENGTH: usize = 4096;
/// This many reads of one shard may be under way at once, since each may hold a large answer.
const MAX_READS: usize = 16;
/// How long a request waits for a shard to load before it is told to come back.
const LOAD_PATIENCE: Duration = Duration::from_secs(5);

pub struct CoordinatorRuntime<S: Shard>(Arc<Shared<S>>);

impl<S: Shard> Clone for CoordinatorRuntime<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

struct Shared<S: Shard> {
    replicas: Arc<ReplicaManager>,
    lifetime: Arc<Lifetime>,
    topic: Arc<str>,
    commit_timeout: Duration,
    hooks: Arc<ShardHooks<S>>,
    shards: Mutex<HashMap<i32, Arc<Handle<S>>>>,
}

/// The way to a shard's task, which ends when this is dropped.
struct Handle<S: Shard> {
    epoch: LeaderEpoch,
    jobs: mpsc::Sender<Job<S>>,
    serving: watch::Receiver<bool>,
    reads: Arc<Semaphore>,
}

impl<S: Shard> CoordinatorRuntime<S> {
    /// The topic need not exist yet.
    pub fn new(
        topic: &'static str,
        hooks: ShardHooks<S>,
        replicas: Arc<ReplicaManager>,
        lifetime: Arc<Lifetime>,
    ) -> Self {
        Self(Arc::new(Shared {
            commit_timeout: replicas.settings.get(keys::OFFSETS_COMMIT_TIMEOUT_MS),
            replicas,
            lifetime,
            topic: topic.into(),
            hooks: Arc::new(hooks),
            shards: Mutex::default(),
        }))
    }

    /// Loads shards from now on, as their partitions come to this broker.
    pub fn start(&self) {
        let (runtime, mut images) = (self.clone(), self.0.replicas.metadata.subscribe());
        self.0.lifetime.spawn_vital("following an internal topic's leaders", async move {
            loop {
                runtime.led_partitions();
                if images.changed().await.is_err() {
                    return;
                }
            }
        });
    }

    /// The partition that holds a group id, a transactional id or the like.
    pub fn partition_for(&self, key: &str) -> Result<i32, ApiError> {
        match self.partition_count() {
            0 => Err(ApiError::new(
                ResponseError::NotCoordinator,
                format!("{} does not exist yet. Find the coordinator first.", self.0.topic),
            )),
            count => Ok(partition_for(key, count)),
        }
    }

    /// Runs a decision, and returns its answer once it is committed.
    ///
    /// After an error, or if the future is dropped, the decision may still have taken effect.
    pub async fn decide<T: Send + 'static>(
        &self,
        partition: i32,
        decide: impl FnOnce(&mut S, Now) -> Decision<S, T> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.submit(partition, |driver, caller| driver.decide(decide, caller)).await
    }

    /// Like [`Self::decide`], for a decision that seldom writes. If it does not, it waits only for
    /// the records of its [subject](Shard::subject), and so goes on while writes are refused.
    ///
    /// Its records may be dropped, so it must leave the shard sound without them.
    pub async fn consult<T: Send + 'static>(
        &self,
        partition: i32,
        subject: &str,
        decide: impl FnOnce(&mut S, Now) -> Decision<S, T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let subject = subject.to_owned();
        self.submit(partition, move |driver, caller| driver.consult(&subject, decide, caller)).await
    }

    /// Returns what `read` finds in committed state, which is its first argument. The second also
    /// has the writes that have yet to commit, and must not be shown.
    pub async fn read<T: PartialEq + Send + 'static>(
        &self,
        partition: i32,
        read: impl Fn(&S, &S) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let reads = self.loaded(partition).await?.reads.clone();
        let _turn = reads.acquire().await;
        self.submit(partition, |driver, caller| {
            driver.read(read, caller);
            Ok(())
        })
        .await
    }

    /// Reads every shard of this broker.
    pub async fn read_all<T: PartialEq + Send + 'static>(
        &self,
        read: impl Fn(&S) -> T + Send + Sync + 'static,
    ) -> Vec<Result<T, ApiError>> {
        let read = Arc::new(read);
        let reads = self.led_partitions().into_iter().map(|partition| {
            let read = read.clone();
            self.read(partition, move |shard, _| read(shard))
        });
        join_all(reads).await
    }

    /// Runs a decision that gets a ticket, and returns the reply that it or a later one makes.
    pub async fn park(
        &self,
        partition: i32,
        decide: impl FnOnce(&mut S, Ticket, Now) -> Decision<S> + Send + 'static,
    ) -> Result<S::Reply, ApiError> {
        self.submit(partition, |driver, caller| driver.park(decide, caller)).await
    }

    /// Runs a decision on every shard of this broker.
    pub async fn decide_on_all<T: Send + 'static>(
        &self,
        decide: impl Fn(&mut S, Now) -> Decision<S, T> + Send + Sync + 'static,
    ) -> Vec<Result<T, ApiError>> {
        let decide = Arc::new(decide);
        let decisions = self.led_partitions().into_iter().map(|partition| {
            let decide = decide.clone();
            self.decide(partition, move |shard, now| decide(shard, now))
        });
        join_all(decisions).await
    }

    /// Ends a transaction in one partition, in order with the shard's own records.
    pub(crate) async fn write_marker(
        &self,
        partition: i32,
        transaction: Transaction,
        commit: bool,
        coordinator_epoch: i32,
        origin: Origin,
    ) -> Result<(), ApiError> {
        self.submit(partition, move |driver, caller| {
            driver.write_marker(transaction, commit, coordinator_epoch, origin, caller)
        })
        .await
    }

    async fn submit<T: Send + 'static>(
        &self,
        partition: i32,
        job: impl FnOnce(&mut ShardDriver<S>, AnswerSender<T>) -> Result<(), ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (caller, answer) = oneshot::channel();
        let job = Box::new(|driver: &mut ShardDriver<S>| job(driver, caller));
        self.loaded(partition).await?.jobs.send(job).await.map_err(|_| self.not_here(partition))?;
        // A shard that is thrown away drops its callers.
        answer.await.unwrap_or_else(|_| Err(self.not_here(partition)))
    }

    async fn loaded(&self, partition: i32) -> Result<Arc<Handle<S>>, ApiError> {
        let handle = self.handle(partition).ok_or_else(|| self.not_here(partition))?;
        let mut serving = handle.serving.clone();
        if tokio::time::timeout(LOAD_PATIENCE, serving.wait_for(|it| *it)).await.is_err() {
            let message = format!("{}-{partition} is being loaded. Try again.", self.0.topic);
            return Err(ApiError::new(ResponseError::CoordinatorLoadInProgress, message));
        }
        Ok(handle)
    }

    fn not_here(&self, partition: i32) -> ApiError {
        let message = format!(
            "This broker does not lead {}-{partition}, or could not write to it.",
            self.0.topic
        );
        ApiError::new(ResponseError::NotCoordinator, message)
    }

    fn partition_count(&self) -> i32 {
        let image = self.0.replicas.metadata.image();
        let topic = image.topic(&self.0.topic);
        topic.map_or(0, |topic| i32::try_from(topic.partitions.len()).unwrap_or(i32::MAX))
    }

    /// Returns the partitions that this broker leads, and starts and ends shards to match.
    fn led_partitions(&self) -> Vec<i32> {
        (0..self.partition_count()).filter(|partition| self.handle(*partition).is_some()).collect()
    }

    /// The shard for the partition's present leadership, started if need be.
    fn handle(&self, index: i32) -> Option<Arc<Handle<S>>> {
        let mut shards = self.0.shards.lock();
        let partition = self.0.replicas.get(&TopicPartition::new(self.0.topic.clone(), index));
        let leadership = partition.and_then(|partition| {
            let (epoch, commit_timeout) =
                (partition.leadership().ok()?.epoch, self.0.commit_timeout);
            Some(ShardLeadership { partition, epoch, commit_timeout })
        });
        let Some(leadership) = leadership else {
            shards.remove(&index);
            return None;
        };
        if shards.get(&index).is_none_or(|handle| handle.epoch != leadership.epoch) {
            let (jobs, queue) = mpsc::channel(QUEUE_LENGTH);
            let (announce, serving) = watch::channel(false);
            let reads = Arc::new(Semaphore::new(MAX_READS));
            shards
                .insert(index, Arc::new(Handle { epoch: leadership.epoch, jobs, serving, reads }));
            self.0.lifetime.spawn_vital(
                "a coordinator",
                task::run(leadership, self.0.hooks.clone(), queue, announce),
            );
        }
        shards.get(&index).cloned()
    }
}

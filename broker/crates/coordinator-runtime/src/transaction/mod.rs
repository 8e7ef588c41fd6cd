//! The driver of the transaction coordinator.

mod markers;
mod producer_ids;
mod remote;
mod verification;

use std::sync::{Arc, Weak};
use std::time::Duration;

use ferry_cluster::Peers;
use ferry_coordinator::Decision;
use ferry_coordinator::transaction::{
    Decided, Outcome, Producer, Protocol, Refusal, TransactionConfig, TransactionMetadata,
    TransactionShard, check_id,
};
use ferry_env::Lifetime;
use ferry_metadata::config::keys;
use ferry_metadata::names::TRANSACTIONS_TOPIC;
use ferry_replica::ReplicaManager;
use ferry_wire::{ApiError, Now, ProducerId, TopicPartition};
use kafka_protocol::ResponseError;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use self::producer_ids::ProducerIdAllocator;
pub use self::verification::{SupportedOperation, VerificationGuard, opens_transaction};

use self::markers::DeliveryLocks;
use self::verification::VerificationGuards;
use crate::group::GroupCoordinator;
use crate::runtime::{CoordinatorRuntime, ShardHooks};

/// How long a request waits for the markers of the transaction before it. They take a moment, so
/// this spares a busy producer its back-off after CONCURRENT_TRANSACTIONS.
const ENDING_PATIENCE: Duration = Duration::from_millis(500);

/// Shards share this many signals, so that one completion wakes few requests.
const COMPLETION_SIGNALS: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Marker {
    pub producer: Producer,
    pub outcome: Outcome,
    pub coordinator_epoch: i32,
    pub protocol: Protocol,
}

impl Marker {
    /// Version 1 of WriteTxnMarkers has no field for the protocol, so a tag marks that of KIP-890.
    pub const BUMPING_TAG: i32 = 12790;
}

pub struct TransactionCoordinator {
    replicas: Arc<ReplicaManager>,
    groups: GroupCoordinator,
    peers: Peers,
    pub producer_ids: ProducerIdAllocator,
    runtime: CoordinatorRuntime<TransactionShard>,
    completions: [Notify; COMPLETION_SIGNALS],
    guards: VerificationGuards,
    delivery_locks: DeliveryLocks,
}

impl TransactionCoordinator {
    pub fn new(
        replicas: Arc<ReplicaManager>,
        groups: GroupCoordinator,
        peers: Peers,
        producer_ids: ProducerIdAllocator,
        lifetime: Arc<Lifetime>,
    ) -> Arc<Self> {
        let config = TransactionConfig {
            max_timeout: replicas.settings.get(keys::TRANSACTION_MAX_TIMEOUT_MS),
            id_expiration: replicas.settings.get(keys::TRANSACTIONAL_ID_EXPIRATION_MS),
        };
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (this, tasks) = (this.clone(), lifetime.clone());
            let hooks = ShardHooks {
                new_shard: Box::new(move || TransactionShard::new(config)),
                refresh: Box::new(|_, _| {}),
                on_action: Box::new(move |shard, epoch, markers| {
                    if let Some(this) = this.upgrade() {
                        tasks.spawn(markers::deliver(this, shard, epoch, markers));
                    }
                }),
            };
            Self {
                runtime: CoordinatorRuntime::new(
                    TRANSACTIONS_TOPIC,
                    hooks,
                    replicas.clone(),
                    lifetime,
                ),
                replicas,
                groups,
                peers,
                producer_ids,
                completions: std::array::from_fn(|_| Notify::new()),
                guards: VerificationGuards::default(),
                delivery_locks: DeliveryLocks::default(),
            }
        })
    }

    pub fn start(&self) {
        self.runtime.start();
    }

    pub async fn init_producer(
        &self,
        id: &str,
        timeout_ms: i32,
        current: Option<Producer>,
    ) -> Result<Producer, ApiError> {
        let init = move |shard: &mut TransactionShard, id: &str, unused, now| {
            shard.init_producer(id, timeout_ms, current, unused, now)
        };
        self.patiently(id, || async { self.decide(id, init).await? }).await
    }

    pub async fn add_partitions(
        &self,
        id: &str,
        producer: Producer,
        partitions: Arc<[TopicPartition]>,
        protocol: Protocol,
    ) -> Result<(), ApiError> {
        self.patiently(id, || self.try_to_add(id, producer, partitions.clone(), protocol)).await
    }

    /// Makes one attempt. A partition's leader repeats its own, since the marker that the attempt
    /// would wait for also voids the write's guard there.
    pub async fn try_to_add(
        &self,
        id: &str,
        producer: Producer,
        partitions: Arc<[TopicPartition]>,
        protocol: Protocol,
    ) -> Result<(), ApiError> {
        let add = move |shard: &mut TransactionShard, id: &str, _, now| {
            shard.add_partitions(id, producer, &partitions, protocol, now)
        };
        self.decide(id, add).await
    }

    /// Says of each partition whether it belongs to the producer's open transaction.
    pub async fn verify_partitions(
        &self,
        id: &str,
        producer: Producer,
        partitions: Arc<[TopicPartition]>,
    ) -> Result<Vec<Result<(), ApiError>>, ApiError> {
        let own_id = id.to_owned();
        let verify = move |shard: &mut TransactionShard, _| {
            let verdicts =
                partitions.iter().map(|it| shard.verify_partition(&own_id, producer, it));
            Decision::new(verdicts.collect())
        };
        self.runtime.consult(self.shard_of(id)?, id, verify).await
    }

    /// Returns once the outcome is durable. The markers follow.
    pub async fn end_transaction(
        &self,
        id: &str,
        producer: Producer,
        outcome: Outcome,
        protocol: Protocol,
    ) -> Result<Producer, ApiError> {
        let end = move |shard: &mut TransactionShard, id: &str, unused, now| {
            shard.end_transaction(id, producer, outcome, protocol, unused, now)
        };
        self.patiently(id, || self.decide(id, end)).await
    }

    pub async fn describe(&self, id: &str) -> Result<Option<TransactionMetadata>, ApiError> {
        let (shard, id) = (self.shard_of(id)?, id.to_owned());
        self.runtime.read(shard, move |shard, _| shard.get(&id).cloned()).await
    }

    /// Returns what `select` makes of every id that this broker coordinates.
    pub async fn list<T: PartialEq + Send + 'static>(
        &self,
        select: impl Fn(&str, &TransactionMetadata) -> Option<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>, ApiError> {
        let shards = self.runtime.read_all(move |shard| {
            shard.entries().filter_map(|(id, entry)| select(id, entry)).collect()
        });
        let shards: Result<Vec<Vec<T>>, _> = shards.await.into_iter().collect();
        Ok(shards?.into_iter().flatten().collect())
    }

    fn shard_of(&self, id: &str) -> Result<i32, ApiError> {
        check_id(id)?;
        self.runtime.partition_for(id)
    }

    /// Runs a decision, a second time with an unused producer id if it asks for one.
    pub async fn decide<T: Send + 'static>(
        &self,
        id: &str,
        decide: impl Fn(&mut TransactionShard, &str, Option<ProducerId>, Now) -> Decided<T>
        + Clone
        + Send
        + 'static,
    ) -> Result<T, ApiError> {
        let shard = self.shard_of(id)?;
        let mut unused = None;
        loop {
            let (decide, id) = (decide.clone(), id.to_owned());
            let decided = self
                .runtime
                .decide(shard, move |shard, now| decide(shard, &id, unused, now).into());
            match decided.await? {
                Ok(answer) => return Ok(answer),
                Err(Refusal::Error(error)) => return Err(error),
                Err(Refusal::NeedsProducerId) => unused = Some(self.producer_ids.next().await?),
            }
        }
    }

    /// Repeats an attempt that met an ending transaction, whenever one completes.
    async fn patiently<T, F>(&self, id: &str, attempt: impl Fn() -> F) -> Result<T, ApiError>
    where
        F: Future<Output = Result<T, ApiError>>,
    {
        let deadline = Instant::now() + ENDING_PATIENCE;
        let completions = self.completions_of(self.shard_of(id)?);
        loop {
            let completion = completions.notified();
            match attempt().await {
                Err(error) if error.kind == ResponseError::ConcurrentTransactions => {
                    if Instant::now() >= deadline || timeout_at(deadline, completion).await.is_err()
                    {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    fn completions_of(&self, shard: i32) -> &Notify {
        &self.completions[shard.unsigned_abs() as usize % COMPLETION_SIGNALS]
    }
}

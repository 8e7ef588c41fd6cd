//! Writes the markers that end transactions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::Decision;
use ferry_coordinator::transaction::{Markers, Outcome, Protocol};
use ferry_env::{blocking, clock};
use ferry_log::Origin;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC, is_internal};
use ferry_replica::Partition;
use ferry_wire::batch::end_txn_marker;
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset, TopicPartition};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;

use super::{Marker, TransactionCoordinator, remote};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// What is left to do once the data partitions have their marker appended.
enum Rest {
    Nothing,
    Replicate(Arc<Partition>, LeaderEpoch, Offset),
    /// The group coordinator must see the marker in order with its records.
    TellGroups(i32),
}

impl TransactionCoordinator {
    /// Writes a marker to partitions that this broker leads. Answers for each, in their order, once
    /// it has committed.
    pub async fn write_markers(
        self: &Arc<Self>,
        marker: Marker,
        partitions: Vec<TopicPartition>,
    ) -> Vec<Result<(), ApiError>> {
        let owner = self.clone();
        let appended: Vec<_> =
            blocking(move || partitions.iter().map(|name| append(&owner, name, marker)).collect())
                .await;
        let Marker { producer, outcome, coordinator_epoch, .. } = marker;
        let mut results = Vec::with_capacity(appended.len());
        for rest in appended {
            results.push(match rest {
                Ok(Rest::Nothing) => Ok(()),
                Ok(Rest::Replicate(partition, epoch, end)) => {
                    partition.wait_for_commit(epoch, end).await
                }
                Ok(Rest::TellGroups(index)) => {
                    let commit = outcome == Outcome::Commit;
                    self.groups
                        .write_marker(
                            index,
                            producer.id,
                            producer.epoch,
                            commit,
                            coordinator_epoch,
                            origin(marker),
                        )
                        .await
                        .map_err(as_leader)
                }
                Err(error) => Err(error),
            });
        }
        results
    }
}

fn origin(marker: Marker) -> Origin {
    match marker.protocol {
        Protocol::Classic => Origin::Coordinator,
        Protocol::EpochPerTransaction => Origin::BumpingMarker,
    }
}

/// Returns the error as a partition's leader would give it. Kafka's transaction coordinator
/// retries no others.
fn as_leader(error: ApiError) -> ApiError {
    use ResponseError::{CoordinatorLoadInProgress, CoordinatorNotAvailable, NotCoordinator};
    match error.kind {
        CoordinatorLoadInProgress | CoordinatorNotAvailable | NotCoordinator => {
            ApiError { kind: ResponseError::NotLeaderOrFollower, ..error }
        }
        _ => error,
    }
}

fn append(
    transactions: &TransactionCoordinator,
    name: &TopicPartition,
    marker: Marker,
) -> Result<Rest, ApiError> {
    let Marker { producer, outcome, coordinator_epoch, .. } = marker;
    if producer.id.known().and(producer.epoch.known()).is_none() {
        return Err(ApiError::new(
            ResponseError::InvalidRequest,
            "A marker needs a producer id and epoch.",
        ));
    }
    let partition = transactions.replicas.leader(name)?;
    transactions.guards.revoke(producer.id, name);
    if &*name.topic == OFFSETS_TOPIC {
        return Ok(Rest::TellGroups(name.partition));
    }
    // No transaction writes to the other coordinators' topics, and their logs are theirs alone.
    if is_internal(&name.topic) {
        return Ok(Rest::Nothing);
    }
    partition.check_enough_replicas()?;
    let now = clock::wall();
    let batch = end_txn_marker(
        producer.id,
        producer.epoch,
        outcome == Outcome::Commit,
        coordinator_epoch,
        now,
    );
    partition.lead(|log, leadership| {
        // A mirrored partition holds only its source's transactions, and its source's offsets.
        if leadership.topic.is_mirrored(name.partition) {
            return Ok(Rest::Nothing);
        }
        let appended = log.append_as_leader(&batch, leadership.epoch, origin(marker), now)?;
        Ok(Rest::Replicate(partition.clone(), leadership.epoch, appended.last_offset + 1))
    })
}

/// Writes a transaction's markers and completes it, trying for as long as that is this broker's job.
pub(super) async fn deliver(
    transactions: Arc<TransactionCoordinator>,
    shard: i32,
    epoch: LeaderEpoch,
    markers: Markers,
) {
    let delivery_locks = &transactions.delivery_locks;
    let id = markers.transactional_id.clone();
    let lock = delivery_locks.join(&id);
    let delivery =
        Delivery { shard, epoch, missing: markers.partitions.clone(), markers: Arc::new(markers) };
    let held = lock.lock().await;
    delivery.persist(&transactions).await;
    drop(held);
    delivery_locks.leave(&id, lock);
}

struct Delivery {
    shard: i32,
    epoch: LeaderEpoch,
    markers: Arc<Markers>,
    missing: Vec<TopicPartition>,
}

impl Delivery {
    async fn persist(mut self, transactions: &Arc<TransactionCoordinator>) {
        let mut backoff = FIRST_BACKOFF;
        // Whoever loads the shard next sends the markers again.
        while self.still_leads(transactions) {
            let mut images = transactions.replicas.metadata.subscribe();
            match self.attempt(transactions).await {
                Ok(()) => return,
                Err(error) if error.kind == ResponseError::NotCoordinator => return,
                // The first failures are those of any change of leader.
                Err(error) if backoff < MAX_BACKOFF && backoff * 2 >= MAX_BACKOFF => {
                    let transactional_id = &*self.markers.transactional_id;
                    tracing::warn!(
                        transactional_id,
                        "cannot end a transaction yet, and will keep trying: {error}"
                    );
                }
                Err(_) => {}
            }
            let _either = tokio::time::timeout(backoff, images.changed()).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    fn still_leads(&self, transactions: &TransactionCoordinator) -> bool {
        let partition =
            transactions.replicas.leader(&TopicPartition::new(TRANSACTIONS_TOPIC, self.shard));
        partition
            .and_then(|partition| partition.leadership())
            .is_ok_and(|led| led.epoch == self.epoch)
    }

    async fn attempt(
        &mut self,
        transactions: &Arc<TransactionCoordinator>,
    ) -> Result<(), ApiError> {
        let markers = self.markers.clone();
        let id = &self.markers.transactional_id;
        let wanted = transactions
            .runtime
            .consult(self.shard, id, move |shard, _| Decision::new(shard.awaits(&markers)));
        if !wanted.await? {
            return Ok(());
        }
        self.write_missing(transactions).await?;
        let markers = self.markers.clone();
        transactions
            .runtime
            .decide(self.shard, move |shard, now| shard.markers_written(&markers, now))
            .await?;
        transactions.completions_of(self.shard).notify_waiters();
        Ok(())
    }

    async fn write_missing(
        &mut self,
        transactions: &Arc<TransactionCoordinator>,
    ) -> Result<(), ApiError> {
        let Markers { producer, outcome, protocol, .. } = *self.markers;
        let marker = Marker { producer, outcome, coordinator_epoch: self.epoch.0, protocol };
        let image = transactions.replicas.metadata.image();
        let mut by_leader = BTreeMap::<NodeId, Vec<TopicPartition>>::new();
        for name in std::mem::take(&mut self.missing) {
            // A partition that is absent here was deleted. A leader that lacks one may only be behind.
            if let Some(state) = image.partition(&name) {
                by_leader.entry(state.leader).or_default().push(name);
            }
        }
        let writes = by_leader.into_iter().map(async |(leader, partitions)| {
            let results = if leader == transactions.peers.own_id() {
                transactions.write_markers(marker, partitions.clone()).await
            } else {
                remote::write_markers(&transactions.peers, leader, marker, &partitions).await
            };
            partitions.into_iter().zip(results)
        });
        let mut failure = Ok(());
        for (partition, result) in join_all(writes).await.into_iter().flatten() {
            let Err(error) = result else { continue };
            match error.kind {
                // No try could succeed: a marker from elsewhere has moved the producer on.
                ResponseError::InvalidProducerEpoch => {
                    tracing::warn!(%partition, "skipped a marker: {error}")
                }
                _ => {
                    // The error gets another code, since another broker's NOT_COORDINATOR is no
                    // reason to give up.
                    let message = format!("{partition} refuses its marker: {error}");
                    failure = Err(ApiError::new(ResponseError::ConcurrentTransactions, message));
                    self.missing.push(partition);
                }
            }
        }
        failure
    }
}

/// Lets one delivery of an id work at a time. A reloaded shard asks for its markers again, and
/// the slower of two deliveries must not mark the producer's next transaction.
#[derive(Debug, Default)]
pub(super) struct DeliveryLocks(Mutex<HashMap<Arc<str>, DeliveryLock>>);

type DeliveryLock = Arc<tokio::sync::Mutex<()>>;

impl DeliveryLocks {
    fn join(&self, id: &Arc<str>) -> DeliveryLock {
        self.0.lock().entry(id.clone()).or_default().clone()
    }

    fn leave(&self, id: &str, lock: DeliveryLock) {
        let mut delivery_locks = self.0.lock();
        drop(lock);
        if delivery_locks.get(id).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            delivery_locks.remove(id);
        }
    }
}

//! Lets a producer's first write to a partition in only if a marker will follow it (KIP-890).
//!
//! The transaction could end between the coordinator's answer and the append. The write would then
//! land behind the marker, in a transaction that nothing ends. So a write registers before it asks,
//! a marker revokes the registrations before it is appended, and the write looks at its own while
//! it holds the partition.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferry_cluster::Settings;
use ferry_coordinator::transaction::{Producer, Protocol};
use ferry_log::{Log, LogError};
use ferry_metadata::config::keys;
use ferry_metadata::names::TRANSACTIONS_TOPIC;
use ferry_replica::Partition;
use ferry_wire::batch::BatchHeader;
use ferry_wire::{ApiError, LeaderEpoch, ProducerId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{ENDING_PATIENCE, TransactionCoordinator, remote};

/// The pause between questions to another broker's coordinator, whose last transaction is still
/// ending.
const REMOTE_PAUSE: Duration = Duration::from_millis(5);

/// How a write gets into its transaction, which its request's version decides. Kafka calls this
/// `TransactionSupportedOperation`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SupportedOperation {
    /// The client has added the partition, and does not know TRANSACTION_ABORTABLE.
    DefaultError,
    /// The client has added the partition.
    GenericError,
    /// The write itself adds the partition.
    AddPartition,
}

impl SupportedOperation {
    /// `first_versions` are those of the API that know TRANSACTION_ABORTABLE, and that add.
    pub fn of_version(version: i16, first_versions: (i16, i16)) -> Self {
        match first_versions {
            (_, implicit) if version >= implicit => Self::AddPartition,
            (abortable, _) if version >= abortable => Self::GenericError,
            _ => Self::DefaultError,
        }
    }

    /// Returns whether the coordinator has to be asked.
    pub fn is_guarded(self, settings: &Settings) -> bool {
        self == Self::AddPartition || settings.get(keys::TRANSACTION_PARTITION_VERIFICATION_ENABLE)
    }

    /// A producer retries only the errors that it expects from a partition's leader.
    pub fn refusal_of_produce(self, error: &ApiError) -> ApiError {
        use ResponseError::*;
        let kind = match error.kind {
            ConcurrentTransactions if self == Self::AddPartition => ConcurrentTransactions,
            ConcurrentTransactions
            | NotCoordinator
            | CoordinatorNotAvailable
            | CoordinatorLoadInProgress => NotEnoughReplicas,
            kind => kind,
        };
        ApiError::new(kind, &error.message)
    }

    /// With an epoch per transaction, sequences start at 0. A later batch must not overtake a
    /// first one that was refused and will come again.
    pub fn check_first_sequence(self, log: &Log, batch: &BatchHeader<'_>) -> Result<(), ApiError> {
        let (producer, found) = (batch.producer_id(), batch.base_sequence());
        if self == Self::AddPartition && found != 0 && log.producer(producer).is_none() {
            return Err(LogError::OutOfOrderSequence { producer, found, expected: 0 }.into());
        }
        Ok(())
    }

    /// The coordinator's refusal, as a writer knows it.
    fn translate(self, error: ApiError) -> ApiError {
        let kind = match error.kind {
            ResponseError::ProducerFenced => ResponseError::InvalidProducerEpoch,
            ResponseError::TransactionAbortable if self == Self::DefaultError => {
                ResponseError::InvalidTxnState
            }
            kind => kind,
        };
        ApiError { kind, ..error }
    }
}

/// The batch's producer, if the batch would open a transaction on this log.
pub fn opens_transaction(log: &Log, batch: &BatchHeader<'_>) -> Option<Producer> {
    let producer = Producer { id: batch.producer_id(), epoch: batch.producer_epoch() };
    let continues = |known: &ferry_log::Producer| {
        known.epoch == producer.epoch && known.transaction_start.is_some()
    };
    (batch.is_transactional() && !log.producer(producer.id).is_some_and(continues))
        .then_some(producer)
}

/// The number tells apart writes of one producer to one partition.
type GuardKey = (ProducerId, TopicPartition, u64);

/// Holds one key for each write that is under way, so it is as bounded as requests are.
#[derive(Debug, Default)]
pub(super) struct VerificationGuards {
    valid: Arc<Mutex<BTreeSet<GuardKey>>>,
    next_number: AtomicU64,
}

impl VerificationGuards {
    fn register(&self, producer: ProducerId, partition: &Arc<Partition>) -> VerificationGuard {
        let key =
            (producer, partition.name().clone(), self.next_number.fetch_add(1, Ordering::Relaxed));
        self.valid.lock().insert(key.clone());
        let leader_epoch = partition.leadership().ok().map(|leadership| leadership.epoch);
        VerificationGuard {
            key,
            valid: self.valid.clone(),
            partition: partition.clone(),
            leader_epoch,
        }
    }

    pub fn revoke(&self, producer: ProducerId, partition: &TopicPartition) {
        let keys = (producer, partition.clone(), 0)..=(producer, partition.clone(), u64::MAX);
        self.valid.lock().extract_if(keys, |_| true).for_each(drop);
    }
}

/// The coordinator's leave for one write.
#[derive(Debug)]
pub struct VerificationGuard {
    key: GuardKey,
    valid: Arc<Mutex<BTreeSet<GuardKey>>>,
    partition: Arc<Partition>,
    leader_epoch: Option<LeaderEpoch>,
}

impl VerificationGuard {
    /// Call this in the step that appends, where no marker can come between.
    pub fn check(&self) -> Result<(), ApiError> {
        // Another leader could have taken the marker meanwhile.
        if Some(self.partition.leadership()?.epoch) != self.leader_epoch {
            let message = format!("The leader of {} changed; try again.", self.partition.name());
            return Err(ApiError::new(ResponseError::NotLeaderOrFollower, message));
        }
        if !self.valid.lock().contains(&self.key) {
            // The marker may have been a repeat of an earlier transaction's. A retry asks afresh.
            let message = "A transaction ended before this write could be stored; try again.";
            return Err(ApiError::new(ResponseError::NotLeaderOrFollower, message));
        }
        Ok(())
    }
}

impl Drop for VerificationGuard {
    fn drop(&mut self) {
        self.valid.lock().remove(&self.key);
    }
}

impl TransactionCoordinator {
    /// Asks once for all the partitions, and answers for each in their order.
    pub async fn admit(
        &self,
        id: &str,
        producer: Producer,
        partitions: &[Arc<Partition>],
        operation: SupportedOperation,
    ) -> Vec<Result<VerificationGuard, ApiError>> {
        let names: Arc<[_]> = partitions.iter().map(|partition| partition.name().clone()).collect();
        let deadline = Instant::now() + ENDING_PATIENCE;
        let completions = self.completions_of(self.shard_of(id).unwrap_or_default());
        loop {
            let completion = completions.notified();
            let register = |partition| self.guards.register(producer.id, partition);
            let guards: Vec<_> = partitions.iter().map(register).collect();
            let verdicts = self.ask(id, producer, names.clone(), operation).await;
            let verdicts = verdicts.unwrap_or_else(|error| vec![Err(error); names.len()]);
            let is_ending = |error: &ApiError| error.kind == ResponseError::ConcurrentTransactions;
            let must_wait = verdicts.iter().any(|verdict| verdict.as_ref().is_err_and(is_ending));
            if !must_wait || Instant::now() >= deadline {
                let answer = |(verdict, guard): (Result<(), ApiError>, VerificationGuard)| {
                    verdict.map(|()| guard).map_err(|error| operation.translate(error))
                };
                return verdicts.into_iter().zip(guards).map(answer).collect();
            }
            let _either = timeout(REMOTE_PAUSE, completion).await;
        }
    }

    async fn ask(
        &self,
        id: &str,
        producer: Producer,
        names: Arc<[TopicPartition]>,
        operation: SupportedOperation,
    ) -> Result<Vec<Result<(), ApiError>>, ApiError> {
        let shard = TopicPartition::new(TRANSACTIONS_TOPIC, self.shard_of(id)?);
        let coordinator =
            self.replicas.metadata.image().partition(&shard).and_then(|it| it.leader.known());
        let verify_only = operation != SupportedOperation::AddPartition;
        if let Some(other) = coordinator.filter(|coordinator| *coordinator != self.peers.own_id()) {
            return remote::ask_coordinator(
                &self.peers,
                other,
                (id, producer),
                &names,
                verify_only,
            )
            .await;
        }
        if verify_only {
            return self.verify_partitions(id, producer, names).await;
        }
        let count = names.len();
        self.try_to_add(id, producer, names, Protocol::EpochPerTransaction).await?;
        Ok(vec![Ok(()); count])
    }
}

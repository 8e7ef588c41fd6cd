//! Checks a client's batches, and appends them to the logs here.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ferry_coordinator::transaction::Producer;
use ferry_coordinator_runtime::{SupportedOperation, opens_transaction};
use ferry_env::{blocking, clock};
use ferry_log::{Log, LogError, Origin};
use ferry_replica::Partition;
use ferry_wire::batch::{BatchHeader, ProduceRules, Rejected, Validated, validate_produced};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp};
use kafka_protocol::ResponseError;

use crate::api::Context;

pub(super) const FIRST_WITH_ZSTD: i16 = 7;
/// The first version that knows TRANSACTION_ABORTABLE, and the first that adds its partitions.
const FIRST_TRANSACTION_VERSIONS: (i16, i16) = (11, 12);

/// One partition's part of a request.
pub(super) struct PartitionWrite {
    pub partition: Arc<Partition>,
    pub records: Bytes,
}

pub(super) struct Valid {
    pub partition: Arc<Partition>,
    pub batch: Validated,
}

pub(super) struct Written {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
    pub base_offset: Offset,
    pub end: Offset,
    pub log_append_time: Option<Timestamp>,
}

/// A write that opens a transaction on its partition takes a second step, after the transaction
/// coordinator has admitted it. All others are appended at once.
pub(super) async fn write_all(
    Context { services, version, .. }: &Context,
    writes: Vec<Result<PartitionWrite, ApiError>>,
    transactional_id: Option<&str>,
) -> Vec<Result<Written, Rejected>> {
    let operation = SupportedOperation::of_version(*version, FIRST_TRANSACTION_VERSIONS);
    let owner = services.clone();
    let zstd_allowed = *version >= FIRST_WITH_ZSTD;
    let (mut results, openers) = blocking(move || {
        let mut openers = BTreeMap::<Producer, Vec<(usize, Valid)>>::new();
        let first_step = |(place, write): (usize, Result<PartitionWrite, ApiError>)| {
            let write = validate(write?, zstd_allowed)?;
            let mut opener = None;
            let written = append(&write, |log, batch| {
                opener =
                    opens_transaction(log, batch).filter(|_| operation.is_guarded(&owner.settings));
                // This stands only if the request has no id to ask the coordinator with.
                opener.map_or(Ok(()), |_| Err(no_transactional_id()))
            });
            if let Some(producer) = opener {
                openers.entry(producer).or_default().push((place, write));
            }
            written
        };
        (writes.into_iter().enumerate().map(first_step).collect::<Vec<_>>(), openers)
    })
    .await;

    let Some(id) = transactional_id else { return results };
    for (producer, writes) in openers {
        let partitions: Vec<_> = writes.iter().map(|(_, write)| write.partition.clone()).collect();
        let guards = services.broker.transactions.admit(id, producer, &partitions, operation).await;
        results = blocking(move || {
            for ((place, write), guard) in writes.into_iter().zip(guards) {
                results[place] = append(&write, |log, batch| {
                    guard.as_ref().map_err(|error| operation.refusal_of_produce(error))?.check()?;
                    operation.check_first_sequence(log, batch)
                });
            }
            results
        })
        .await;
    }
    results
}

pub(super) fn no_transactional_id() -> ApiError {
    let message = "A transactional batch needs a transactional id in its request.";
    ApiError::new(ResponseError::TransactionalIdAuthorizationFailed, message)
}

pub(super) fn validate(
    PartitionWrite { partition, records }: PartitionWrite,
    zstd_allowed: bool,
) -> Result<Valid, Rejected> {
    let rules = ProduceRules { zstd_allowed, ..(*partition.leadership()?.rules).clone() };
    Ok(Valid { batch: validate_produced(records, &rules, clock::wall())?, partition })
}

/// `allow` has the last word, while the partition is held.
fn append(
    Valid { partition, batch }: &Valid,
    allow: impl FnOnce(&Log, &BatchHeader<'_>) -> Result<(), ApiError>,
) -> Result<Written, Rejected> {
    let appended = partition.lead(|log, leadership| {
        leadership.check_writable(partition.name().partition)?;
        allow(log, &BatchHeader::parse(&batch.bytes).map_err(LogError::from)?)?;
        Ok((
            log.append_as_leader(&batch.bytes, leadership.epoch, Origin::Client, clock::wall())?,
            leadership.epoch,
        ))
    });
    let (appended, epoch) = appended.inspect_err(|error| {
        if error.kind == ResponseError::KafkaStorageError {
            tracing::error!("cannot write to {}: {}", partition.name(), error.message);
        }
    })?;
    Ok(Written {
        partition: partition.clone(),
        epoch,
        base_offset: appended.base_offset,
        end: appended.last_offset + 1,
        log_append_time: batch.log_append_time.map(|now| appended.first_stored.unwrap_or(now)),
    })
}

//! Asks a source what it would let a replay do. Each probe is about a topic that does not exist,
//! and a broker checks the right first, so nothing is written.

use ferry_client::{ClientError, Cluster};
use ferry_env::clock;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::producer::Producer;
use super::requests::{produce, write_markers};
use crate::fence::{PROBE, with_wrong_checksum};

/// Aborted records are written under it. No coordinator ever hears of it.
pub const TRANSACTIONAL_ID: &str = "ferry-replay";
/// From Kafka 3.6 on, this makes a broker refuse a transaction that its coordinator does not know.
pub const VERIFICATION: &str = "transaction.partition.verification.enable";

#[derive(Debug, Clone, Copy)]
pub struct Rights {
    /// IdempotentWrite on the cluster, which Kafka asks for before 2.8.
    pub idempotence: bool,
    /// ClusterAction on the cluster.
    pub markers: bool,
    /// Write on [`TRANSACTIONAL_ID`].
    pub transactions: bool,
}

impl Rights {
    pub async fn probe(source: &Cluster) -> Result<Self, ClientError> {
        use ResponseError::{ClusterAuthorizationFailed, TransactionalIdAuthorizationFailed};
        let nowhere = &TopicPartition::new(PROBE, 0);
        let producer = Producer::starting_at(Offset(0), false);
        let batch = BatchBuilder::new(clock::wall()).producer(producer.id, producer.epoch, 0);
        let sealed = |mut batch: BatchBuilder| with_wrong_checksum(batch.push(None, None).finish());
        let (plain, transactional) = (&sealed(batch.clone()), &sealed(batch.transactional()));
        let ask = || async {
            let broker = &source.any_connection().await?;
            let id = Some(TRANSACTIONAL_ID);
            Ok(Self {
                idempotence: passes(
                    produce(broker, nowhere, plain.clone(), None).await,
                    ClusterAuthorizationFailed,
                )?,
                markers: passes(
                    write_markers(broker, nowhere, producer, false, 1).await,
                    ClusterAuthorizationFailed,
                )?,
                transactions: passes(
                    produce(broker, nowhere, transactional.clone(), id).await,
                    TransactionalIdAuthorizationFailed,
                )?,
            })
        };
        source.retrying(ask).await
    }
}

fn passes<T>(answer: Result<T, ClientError>, denial: ResponseError) -> Result<bool, ClientError> {
    match answer {
        Err(ClientError::Refused { kind, .. }) => Ok(kind != denial),
        // A hosted source may not serve the request to clients at all.
        Err(ClientError::Unsupported { .. }) => Ok(false),
        answer => answer.map(|_| true),
    }
}

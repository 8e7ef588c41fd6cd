//! The other copies of a log: how to ask one for batches, and how a replica answers.

use bytes::Bytes;
use ferry_cluster::Peers;
use ferry_env::blocking;
use ferry_log::{Isolation, LogError};
use ferry_wire::{ApiError, NodeId, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::Repairer;
use crate::manager::ReplicaManager;
use crate::partition::Partition;
use crate::replication::{LogEnd, OffsetAndEpoch, ReadReplicaRequest, ReadReplicaResponse};

const READ_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Donor {
    Replica(NodeId),
    /// The cluster that the partition is mirrored from.
    Source,
}

impl Donor {
    /// Returns batches from `offset` on, and the offset before which the donor has no others. `end`
    /// is where the asker's own batches go on.
    pub async fn read(
        self,
        repairer: &Repairer,
        partition: &Partition,
        offset: Offset,
        end: Offset,
    ) -> Result<(Bytes, Offset), ApiError> {
        let Self::Replica(id) = self else {
            return repairer.mirror_source.read(partition.name(), offset).await;
        };
        let must_have = match partition.matched_leader().filter(|it| it.leader == id) {
            Some(following) => OffsetAndEpoch { offset: Offset::NONE, epoch: following.epoch },
            None => OffsetAndEpoch::of(partition.reader(), end),
        };
        let request = ReadReplicaRequest { offset, must_have, ..about(partition) };
        let response = repairer.peers.send_to_broker(id, &request).await?;
        response.status.result()?;
        Ok((response.records, response.next_offset))
    }
}

fn about(partition: &Partition) -> ReadReplicaRequest {
    let (topic_id, partition) = (partition.topic_id(), partition.name().partition);
    ReadReplicaRequest { topic_id, partition, offset: Offset::NONE, ..Default::default() }
}

pub(crate) async fn ask_end(
    peers: &Peers,
    partition: &Partition,
    replica: NodeId,
) -> Option<LogEnd> {
    let response = peers.send_to_broker(replica, &about(partition)).await.ok()?;
    response.status.result().ok()?;
    Some(LogEnd { last_epoch: response.last_epoch, offset: response.log_end })
}

pub async fn read_replica(
    replicas: &ReplicaManager,
    request: ReadReplicaRequest,
) -> Result<ReadReplicaResponse, ApiError> {
    let image = replicas.metadata.image();
    let name = image
        .topic_by_id(request.topic_id)
        .map(|it| TopicPartition::new(it.name.clone(), request.partition));
    let partition = name.and_then(|name| replicas.get(&name));
    let partition = partition.filter(|it| it.topic_id() == request.topic_id).ok_or_else(|| {
        ApiError::new(ResponseError::ReplicaNotAvailable, "It has no open log of the partition.")
    })?;
    let LogEnd { last_epoch, offset: log_end } = LogEnd::of(partition.reader());
    let response = ReadReplicaResponse { last_epoch, log_end, ..Default::default() };
    if request.offset.known().is_none() {
        return Ok(response);
    }
    blocking(move || {
        let reader = partition.reader();
        let read = match reader.read(request.offset, READ_BYTES, Isolation::LogEnd, true) {
            Err(error @ LogError::Missing { .. }) => {
                return Err(ApiError::new(ResponseError::CorruptMessage, error.to_string()));
            }
            read => read?,
        };
        let records = read.slice.map(|slice| slice.read()).transpose().map_err(LogError::from)?;
        // This is checked afterwards, so that a truncation in between cannot pass.
        let is_same_log = match request.must_have.offset.known() {
            Some(_) => request.must_have.is_in(reader),
            None => partition.leadership().is_ok_and(|it| it.epoch == request.must_have.epoch),
        };
        if !is_same_log {
            let message = "Its log does not reach as far, or has other records there.";
            return Err(ApiError::new(ResponseError::OffsetOutOfRange, message));
        }
        Ok(ReadReplicaResponse {
            records: records.unwrap_or_default(),
            next_offset: read.next_offset,
            ..response
        })
    })
    .await
}

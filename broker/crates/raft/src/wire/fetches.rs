//! Fetch and FetchSnapshot.

use std::time::Duration;

use ferry_wire::{LeaderEpoch, Offset, text};
use kafka_protocol::ResponseError::{self, InvalidRequest};
use kafka_protocol::messages::*;

use super::{
    Identity, METADATA_TOPIC_ID, QuorumApi, check_code, check_partition, only, replica, require,
    topic, wire_id,
};
use crate::{Body, Endpoint, Fetch, FetchSnapshot, Position, Request, Response};

fn position(epoch: i32, offset: i64) -> Option<Position> {
    Some(Position { epoch: LeaderEpoch(epoch).known()?, offset: Offset(offset).known()? })
}

fn clamped(number: impl TryInto<i32>) -> i32 {
    number.try_into().unwrap_or(i32::MAX)
}

/// Makes a request for version 15 and later.
pub fn fetch_request(fetch: Fetch, me: &Identity) -> FetchRequest {
    let partition = fetch_request::FetchPartition::default()
        .with_current_leader_epoch(fetch.epoch.0)
        .with_replica_directory_id(fetch.replica.map(|it| it.directory).unwrap_or_default())
        .with_fetch_offset(fetch.log_end.offset.0)
        .with_last_fetched_epoch(fetch.log_end.epoch.0)
        .with_high_watermark(fetch.high_watermark.0);
    let topic = fetch_request::FetchTopic::default().with_topic_id(METADATA_TOPIC_ID.0);
    let replica = fetch_request::ReplicaState::default()
        .with_replica_id(wire_id(fetch.replica.map(|it| it.id)));
    FetchRequest::default()
        .with_cluster_id(me.cluster())
        .with_replica_state(replica)
        .with_max_wait_ms(clamped(fetch.max_wait.as_millis()))
        .with_max_bytes(clamped(fetch.max_bytes))
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

impl QuorumApi for FetchRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let topic = only(&self.topics)?;
        let partition = only(&topic.partitions)?;
        require(topic.topic_id == METADATA_TOPIC_ID.0 && partition.partition == 0, InvalidRequest)?;
        let epoch = LeaderEpoch(partition.current_leader_epoch);
        let log_end = position(partition.last_fetched_epoch, partition.fetch_offset);
        Ok(Request::Fetch(Fetch {
            // The id moved in version 15.
            replica: replica(
                self.replica_state.replica_id.0.max(self.replica_id.0),
                partition.replica_directory_id,
            ),
            epoch,
            log_end: log_end.filter(|end| end.epoch <= epoch).ok_or(InvalidRequest)?,
            high_watermark: Offset(partition.high_watermark),
            max_wait: Duration::from_millis(self.max_wait_ms.try_into().or(Err(InvalidRequest))?),
            max_bytes: self.max_bytes.try_into().or(Err(InvalidRequest))?,
        }))
    }

    fn write_response(response: Result<Response, ResponseError>, listener: &str) -> FetchResponse {
        use fetch_response::*;
        let response = match response {
            Ok(response) => response,
            Err(error) => return FetchResponse::default().with_error_code(error.code()),
        };
        let mut partition = PartitionData::default().with_high_watermark(Offset::NONE.0);
        partition.error_code = response.error_code();
        partition.current_leader.leader_id = response.leader_id();
        partition.current_leader.leader_epoch = response.epoch.0;
        match response.body {
            Body::Records { batches, log_start, high_watermark } => {
                partition.records = Some(batches);
                partition.log_start_offset = log_start.0;
                partition.high_watermark = high_watermark.unwrap_or(Offset::NONE).0;
            }
            Body::Diverging(end) => {
                partition.diverging_epoch =
                    EpochEndOffset::default().with_epoch(end.epoch.0).with_end_offset(end.offset.0);
            }
            Body::Snapshot(id) => {
                partition.snapshot_id =
                    SnapshotId::default().with_epoch(id.epoch.0).with_end_offset(id.offset.0);
            }
            _ => {}
        }
        let leader = Endpoint::find(&response.endpoints, listener).map(|leader| {
            NodeEndpoint::default()
                .with_node_id(partition.current_leader.leader_id)
                .with_host(text(&leader.host))
                .with_port(leader.port.into())
        });
        let topic = FetchableTopicResponse::default().with_topic_id(METADATA_TOPIC_ID.0);
        FetchResponse::default()
            .with_responses(vec![topic.with_partitions(vec![partition])])
            .with_node_endpoints(leader.into_iter().collect())
    }

    fn read_response(response: FetchResponse, listener: &str) -> Result<Response, ResponseError> {
        check_code(response.error_code)?;
        let partition = only(&only(&response.responses)?.partitions)?;
        let (diverging, snapshot) = (&partition.diverging_epoch, &partition.snapshot_id);
        let body = (position(diverging.epoch, diverging.end_offset).map(Body::Diverging))
            .or(position(snapshot.epoch, snapshot.end_offset).map(Body::Snapshot))
            .unwrap_or_else(|| Body::Records {
                batches: partition.records.clone().unwrap_or_default(),
                log_start: Offset(partition.log_start_offset),
                high_watermark: Offset(partition.high_watermark).known(),
            });
        let leader = &partition.current_leader;
        let nodes = response.node_endpoints.iter().map(|it| (it.node_id, &it.host, it.port));
        let read =
            Response::from_wire(leader.leader_epoch, leader.leader_id, partition.error_code, body);
        Ok(read.reached_at(listener, nodes))
    }
}

pub fn fetch_snapshot_request(fetch: FetchSnapshot, me: &Identity) -> FetchSnapshotRequest {
    use fetch_snapshot_request::*;
    let Position { epoch, offset } = fetch.snapshot;
    let partition = PartitionSnapshot::default()
        .with_current_leader_epoch(fetch.epoch.0)
        .with_replica_directory_id(fetch.replica.map(|it| it.directory).unwrap_or_default())
        .with_snapshot_id(SnapshotId::default().with_epoch(epoch.0).with_end_offset(offset.0))
        .with_position(fetch.position.cast_signed());
    let topic = TopicSnapshot::default().with_name(topic());
    FetchSnapshotRequest::default()
        .with_cluster_id(me.cluster())
        .with_replica_id(wire_id(fetch.replica.map(|it| it.id)))
        .with_max_bytes(clamped(fetch.max_bytes))
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

impl QuorumApi for FetchSnapshotRequest {
    fn read(&self, me: &Identity) -> Result<Request, ResponseError> {
        me.check_cluster(self.cluster_id.as_ref())?;
        let topic = only(&self.topics)?;
        let partition = only(&topic.partitions)?;
        check_partition(&topic.name, partition.partition)?;
        let id = &partition.snapshot_id;
        Ok(Request::FetchSnapshot(FetchSnapshot {
            replica: replica(self.replica_id.0, partition.replica_directory_id),
            epoch: LeaderEpoch(partition.current_leader_epoch),
            snapshot: Position { epoch: LeaderEpoch(id.epoch), offset: Offset(id.end_offset) },
            // A negative position becomes one that is out of range.
            position: partition.position.cast_unsigned(),
            max_bytes: self.max_bytes.try_into().or(Err(InvalidRequest))?,
        }))
    }

    fn write_response(response: Result<Response, ResponseError>, listener: &str) -> Self::Response {
        use fetch_snapshot_response::*;
        let response = match response {
            Ok(response) => response,
            Err(error) => return FetchSnapshotResponse::default().with_error_code(error.code()),
        };
        let mut partition = PartitionSnapshot::default().with_error_code(response.error_code());
        partition.current_leader.leader_id = response.leader_id();
        partition.current_leader.leader_epoch = response.epoch.0;
        if let Body::Chunk { snapshot, size, position, bytes } = response.body {
            partition.snapshot_id.epoch = snapshot.epoch.0;
            partition.snapshot_id.end_offset = snapshot.offset.0;
            partition.size = size.cast_signed();
            partition.position = position.cast_signed();
            partition.unaligned_records = bytes;
        }
        let leader = Endpoint::find(&response.endpoints, listener).map(|leader| {
            NodeEndpoint::default()
                .with_node_id(partition.current_leader.leader_id)
                .with_host(text(&leader.host))
                .with_port(leader.port)
        });
        let topic = TopicSnapshot::default().with_name(topic());
        FetchSnapshotResponse::default()
            .with_topics(vec![topic.with_partitions(vec![partition])])
            .with_node_endpoints(leader.into_iter().collect())
    }

    fn read_response(response: Self::Response, listener: &str) -> Result<Response, ResponseError> {
        check_code(response.error_code)?;
        let partition = only(&only(&response.topics)?.partitions)?;
        let (id, leader) = (&partition.snapshot_id, &partition.current_leader);
        let body = Body::Chunk {
            snapshot: Position { epoch: LeaderEpoch(id.epoch), offset: Offset(id.end_offset) },
            size: partition.size.cast_unsigned(),
            position: partition.position.cast_unsigned(),
            bytes: partition.unaligned_records.clone(),
        };
        let nodes = response.node_endpoints.iter().map(|it| (it.node_id, &it.host, it.port.into()));
        let read =
            Response::from_wire(leader.leader_epoch, leader.leader_id, partition.error_code, body);
        Ok(read.reached_at(listener, nodes))
    }
}

//! How a broker reaches the active controller, be it in this process or in another.

use std::time::Duration;

use ferry_metadata::names::METADATA_TOPIC;
use ferry_wire::{ApiError, LeaderEpoch, NodeId, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use kafka_protocol::protocol::Request;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::metadata_cache::MetadataCache;
use crate::peers::Peers;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The quorum's leader, as far as this node knows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct QuorumLeader {
    pub id: Option<NodeId>,
    /// The address of its controller listener. A node that is alone may have none.
    pub address: Option<String>,
    pub epoch: LeaderEpoch,
    /// This node leads and has replayed its whole log, so it is the active controller.
    pub active: bool,
    /// This node has at some time replayed all that a leader had committed.
    pub caught_up: bool,
}

pub fn not_controller() -> ApiError {
    ApiError::new(ResponseError::NotController, "This node is not the active controller.")
}

#[derive(Clone)]
pub struct ControllerChannel {
    leader: watch::Receiver<QuorumLeader>,
    peers: Peers,
    metadata: MetadataCache,
    request_timeout: Duration,
}

impl ControllerChannel {
    pub fn new(
        leader: watch::Receiver<QuorumLeader>,
        peers: Peers,
        metadata: MetadataCache,
        request_timeout: Duration,
    ) -> Self {
        Self { leader, peers, metadata, request_timeout }
    }

    /// Makes one attempt. After an error, the request may or may not have run.
    pub async fn send<R: Request>(&self, request: &R) -> Result<R::Response, ApiError> {
        let mut leaders = self.leader.clone();
        let leader = leaders.borrow_and_update().clone();
        if leader.active {
            return self.peers.send_to_self(request).await;
        }
        if leader.id == Some(self.peers.own_id()) {
            return Err(not_controller());
        }
        let address = leader.address.ok_or_else(|| {
            ApiError::new(ResponseError::NotController, "The quorum has no leader.")
        })?;
        tokio::select! {
            response = self.peers.send_to_controller(&address, request) => response,
            _ = leaders.wait_for(|now| now.epoch > leader.epoch) => Err(not_controller()),
        }
    }

    /// Tries for `request.timeout.ms`, until the answer's error code is not NOT_CONTROLLER. The
    /// request may run more than once.
    pub async fn send_with_retries<R: Request>(
        &self,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ApiError> {
        let deadline = Instant::now() + self.request_timeout;
        loop {
            let cause = match self.send(request).await {
                Ok(response) if error_code(&response) == ResponseError::NotController.code() => {
                    not_controller()
                }
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            sleep_until(deadline.min(Instant::now() + RETRY_PAUSE)).await;
            if Instant::now() >= deadline {
                let message = format!("No controller answered. {}", cause.message);
                return Err(ApiError::new(ResponseError::RequestTimedOut, message));
            }
        }
    }

    /// Passes a client's request on, unless this node is the active controller itself.
    pub async fn forward<R: Request>(
        &self,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Option<R::Response> {
        if self.leader.borrow().active {
            return None;
        }
        let _permit = self.peers.permit_to_call(None).await.ok()?;
        let response = self.send_with_retries(request, error_code).await.ok()?;
        // The client's next request to this broker must find the change.
        self.catch_up().await;
        Some(response)
    }

    /// Waits, briefly, until this broker has applied all that the controller has committed by now.
    /// Returns whether it has.
    pub async fn catch_up(&self) -> bool {
        let topic = TopicData::default()
            .with_topic_name(topic_name(METADATA_TOPIC))
            .with_partitions(vec![PartitionData::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let Ok(response) = self.send(&request).await else { return false };
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        let partitions = partitions.filter(|partition| partition.error_code == 0);
        let committed = partitions.map(|partition| partition.high_watermark).max();
        self.metadata.wait_briefly_for(|image| Some(image.end_offset().0) >= committed).await;
        committed.is_some_and(|it| self.metadata.image().end_offset().0 >= it)
    }
}

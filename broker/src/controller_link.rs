//! How a broker reaches the active controller, be it in this process or in another.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_wire::ApiError;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeQuorumRequest;
use kafka_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use tokio::time::{Instant, timeout, timeout_at};

use crate::api::{Handler, call_locally};
use crate::config::ListenerKind;
use crate::node::Node;
use crate::quorum::not_controller;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A broker whose metadata trails further than this answers all the same, as Kafka's always do.
const MAX_CATCH_UP: Duration = Duration::from_secs(5);

impl Node {
    /// One attempt. After an error, the request may or may not have run.
    pub async fn try_controller<R: Handler + Sync>(
        self: &Arc<Self>,
        request: R,
    ) -> Result<R::Response, ApiError> {
        let mut leaders = self.quorum.leader();
        let leader = leaders.borrow_and_update().clone();
        if leader.id == Some(self.id()) {
            return if leader.active {
                Ok(call_locally(self, request).await)
            } else {
                Err(not_controller())
            };
        }
        let address = leader
            .address
            .ok_or_else(|| {
                ApiError::new(ResponseError::NotController, "The quorum has no leader.")
            })?
            .to_string();
        tokio::select! {
            response = self.send_to(ListenerKind::Controller, &address, &request) => response,
            _ = leaders.wait_for(|now| now.epoch > leader.epoch) => Err(not_controller()),
        }
    }

    /// Tries for `request.timeout.ms`, until none of the answer's error codes is NOT_CONTROLLER.
    /// The request may run more than once.
    pub async fn ask_controller<R: Handler + Clone + Sync, C: IntoIterator<Item = i16>>(
        self: &Arc<Self>,
        request: R,
        error_codes: impl Fn(&R::Response) -> C,
    ) -> Result<R::Response, ApiError> {
        let deadline = Instant::now() + self.config.settings().millis("request.timeout.ms");
        loop {
            let cause = match self.try_controller(request.clone()).await {
                Ok(response)
                    if error_codes(&response)
                        .into_iter()
                        .all(|code| code != ResponseError::NotController.code()) =>
                {
                    return Ok(response);
                }
                Ok(_) => not_controller(),
                Err(error) => error,
            };
            if timeout_at(deadline, tokio::time::sleep(RETRY_PAUSE)).await.is_err()
                || Instant::now() >= deadline
            {
                return Err(ApiError::new(
                    ResponseError::RequestTimedOut,
                    format!("No controller answered. {}", cause.message),
                ));
            }
        }
    }

    /// Waits, briefly, until this broker has applied all that the controller has committed by now.
    pub async fn catch_up_with_controller(self: &Arc<Self>) {
        let topic = TopicData::default()
            .with_topic_name(ferry_wire::topic_name(ferry_metadata::names::METADATA_TOPIC));
        let request = DescribeQuorumRequest::default()
            .with_topics(vec![topic.with_partitions(vec![PartitionData::default()])]);
        let Ok(response) = self.try_controller(request).await else { return };
        let committed = response
            .topics
            .iter()
            .flat_map(|topic| &topic.partitions)
            .map(|one| one.high_watermark)
            .max();
        self.metadata_when(|image| Some(image.end_offset().0) >= committed).await;
    }

    /// The first image that satisfies `shown`, or the newest one after a short wait.
    pub async fn metadata_when(&self, shown: impl Fn(&ClusterImage) -> bool) -> Arc<ClusterImage> {
        let _ =
            timeout(MAX_CATCH_UP, self.metadata.subscribe().wait_for(|image| shown(image))).await;
        self.metadata.image()
    }
}

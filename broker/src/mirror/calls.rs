//! Reaches the nodes that run parts of a mirror. See [`ferry_mirror::calls`] for who does what.

use std::sync::Arc;
use std::time::Duration;

use ferry_coordinator::partition_for;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::MIRROR_STATE_TOPIC;
use ferry_mirror::calls::{Answer, Change, ChangeMirrorRequest, ChangeMirrorResponse};
use ferry_wire::{ApiError, NodeId, Offset};
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use crate::api::{Handler, call_locally};
use crate::node::Node;

/// Between two tries of a call whose receiver is moving.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The controller's side of [`change`].
pub(crate) async fn decide(
    node: &Arc<Node>,
    ChangeMirrorRequest { mirror, change }: ChangeMirrorRequest,
) -> Result<ChangeMirrorResponse, ApiError> {
    node.controller.commit(move |controller| change.decide(controller, &mirror)).await
}

/// Has the controller decide, and returns once this broker shows the result.
pub(super) async fn change(
    node: &Arc<Node>,
    mirror: &str,
    change: Change,
) -> Result<ChangeMirrorResponse, ApiError> {
    let request = ChangeMirrorRequest { mirror: mirror.into(), change };
    let response = node.ask_controller(request, |reply| [reply.status.error_code]).await?;
    response.status.result()?;
    image_at(node, response.metadata_end).await.map(|_| response)
}

/// An image that has at least what another node had seen.
pub(super) async fn image_at(node: &Node, end: Offset) -> Result<Arc<ClusterImage>, ApiError> {
    let (mut images, patience) =
        (node.metadata.subscribe(), node.config.settings().millis("request.timeout.ms"));
    match timeout(patience, images.wait_for(|image| image.end_offset() >= end)).await {
        Ok(Ok(image)) => Ok(image.clone()),
        _ => Err(ApiError::new(
            ResponseError::RequestTimedOut,
            format!("Broker {} has not caught up with the metadata log. Try again.", node.id()),
        )),
    }
}

/// The broker that leads `key`'s partition of an internal topic.
pub(super) fn coordinator(
    image: &ClusterImage,
    topic: &str,
    key: &str,
) -> Result<NodeId, ApiError> {
    let partition = image
        .topic(topic)
        .and_then(|topic| topic.partition(partition_for(key, topic.partitions.len() as i32)));
    partition.and_then(|partition| partition.leader.known()).ok_or_else(|| {
        let message = format!("The partition of {topic} for '{key}' has no leader.");
        ApiError::new(ResponseError::CoordinatorNotAvailable, message)
    })
}

pub(super) fn home(image: &ClusterImage, mirror: &str) -> Result<NodeId, ApiError> {
    coordinator(image, MIRROR_STATE_TOPIC, mirror)
}

pub(super) fn is_home(node: &Node, image: &ClusterImage, mirror: &str) -> bool {
    home(image, mirror) == Ok(node.id())
}

pub(super) fn not_home(broker: NodeId, mirror: &str) -> ApiError {
    let message = format!("Broker {broker} does not coordinate mirror '{mirror}' any more.");
    ApiError::new(ResponseError::NotCoordinator, message)
}

/// One attempt, which may have run even if it fails.
pub(super) async fn ask<R>(
    node: &Arc<Node>,
    broker: NodeId,
    request: R,
) -> Result<R::Response, ApiError>
where
    R: Handler<Response: Answer> + Sync,
{
    let response = match broker == node.id() {
        true => call_locally(node, request).await,
        false => node.send_to_broker(broker, &request).await?,
    };
    response.status().result().map(|()| response)
}

/// Whether the receiver has moved or is moving, so that another try may find it.
pub(super) fn has_moved(error: &ApiError) -> bool {
    use ResponseError::{
        CoordinatorLoadInProgress, CoordinatorNotAvailable, NetworkException, NotCoordinator,
    };
    matches!(
        error.kind,
        CoordinatorLoadInProgress | CoordinatorNotAvailable | NetworkException | NotCoordinator
    )
}

//! The way to the controller, to a mirror's coordinator and to other brokers.
//! [`calls`](crate::protocol::calls) says who does what.

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::{ControllerChannel, MetadataCache, NodeIdentity, Peers, Settings};
use ferry_coordinator::partition_for;
use ferry_metadata::ClusterImage;
use ferry_metadata::config::keys;
use ferry_metadata::names::MIRROR_STATE_TOPIC;
use ferry_wire::mirror::GroupSync;
use ferry_wire::{ApiError, NodeId, Offset, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Request;
use tokio::time::timeout;

use crate::protocol::calls::{
    Answer, ChangeMirrorRequest, ChangeMirrorResponse, MirrorChange, ProducerIdRange,
    RefreshMirrorRequest,
};
use crate::protocol::choice::try_again;

/// The pause between two tries of a call whose receiver is moving.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A source that answers but never finishes must not keep the topics read-only.
const SYNC_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct MirrorChannel {
    pub identity: NodeIdentity,
    pub metadata: MetadataCache,
    pub settings: Settings,
    pub controller: ControllerChannel,
    pub peers: Peers,
}

impl MirrorChannel {
    /// Has the controller decide, and returns once this broker shows the result.
    pub(crate) async fn change(
        &self,
        mirror: &str,
        change: MirrorChange,
    ) -> Result<ChangeMirrorResponse, ApiError> {
        let request = ChangeMirrorRequest { mirror: mirror.into(), change };
        let response =
            self.controller.send_with_retries(&request, |it| it.status.error_code).await?;
        response.status.result()?;
        self.image_at(response.metadata_end).await.map(|_| response)
    }

    /// An image that has at least what another node had seen.
    pub(crate) async fn image_at(&self, end: Offset) -> Result<Arc<ClusterImage>, ApiError> {
        let mut images = self.metadata.subscribe();
        let caught_up = images.wait_for(|image| image.end_offset() >= end);
        match timeout(self.settings.get(keys::REQUEST_TIMEOUT_MS), caught_up).await {
            Ok(Ok(image)) => Ok(image.clone()),
            _ => Err(ApiError::new(
                ResponseError::RequestTimedOut,
                format!(
                    "Broker {} has not caught up with the metadata log. Try again.",
                    self.identity.id
                ),
            )),
        }
    }

    /// An image that shows the operator's last call, which may have gone through another broker.
    pub(crate) async fn current_image(&self) -> Arc<ClusterImage> {
        self.controller.catch_up().await;
        self.metadata.image()
    }

    /// The same, for what must not be done on an old image. It fails if no controller answers.
    pub(crate) async fn confirmed_image(&self) -> Result<Arc<ClusterImage>, ApiError> {
        if !self.controller.catch_up().await {
            return Err(try_again("No controller has confirmed this broker's metadata."));
        }
        Ok(self.metadata.image())
    }

    pub(crate) fn is_coordinator(&self, image: &ClusterImage, mirror: &str) -> bool {
        mirror_coordinator(image, mirror) == Ok(self.identity.id)
    }

    /// Makes one attempt, which may have run even if it fails.
    pub(crate) async fn ask<R: Request<Response: Answer>>(
        &self,
        broker: NodeId,
        request: R,
    ) -> Result<R::Response, ApiError> {
        let response = self.peers.send_to_broker(broker, &request).await?;
        response.status().result().map(|()| response)
    }

    pub(crate) async fn ask_coordinator<R: Request<Response: Answer>>(
        &self,
        mirror: &str,
        request: R,
    ) -> Result<R::Response, ApiError> {
        self.ask(mirror_coordinator(&self.metadata.image(), mirror)?, request).await
    }

    /// Makes this cluster give out only producer ids that no other cluster does.
    pub(crate) async fn move_producer_ids(&self, mirror: &str) -> Result<(), ApiError> {
        let first = ProducerId::range_of_cluster(&self.identity.cluster_id);
        let range = ProducerIdRange { broker: self.identity.id, first };
        self.change(mirror, MirrorChange::MoveProducerIds(range)).await.map(drop)
    }

    /// Asks the mirror coordinator, wherever that moves.
    pub(crate) async fn sync_now(
        &self,
        request: RefreshMirrorRequest,
    ) -> Result<Vec<GroupSync>, ApiError> {
        let mut cause = ApiError::new(ResponseError::RequestTimedOut, "The source was too slow.");
        let attempts = async {
            loop {
                let image = self.metadata.image();
                let request =
                    RefreshMirrorRequest { metadata_end: image.end_offset(), ..request.clone() };
                let ask =
                    async { self.ask(mirror_coordinator(&image, &request.mirror)?, request).await };
                match ask.await {
                    Err(error) if has_moved(&error) => cause = error,
                    reply => return reply.map(|reply| reply.groups),
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        let synced = timeout(SYNC_TIMEOUT, attempts).await;
        synced.unwrap_or(Err(cause))
    }
}

/// The broker that leads `key`'s partition of an internal topic.
pub(crate) fn coordinator_of(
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

pub(crate) fn mirror_coordinator(image: &ClusterImage, mirror: &str) -> Result<NodeId, ApiError> {
    coordinator_of(image, MIRROR_STATE_TOPIC, mirror)
}

pub(crate) fn not_coordinator(broker: NodeId, mirror: &str) -> ApiError {
    let message = format!("Broker {broker} does not coordinate mirror '{mirror}' any more.");
    ApiError::new(ResponseError::NotCoordinator, message)
}

/// Returns whether the receiver has moved or is moving, so that another try may find it.
pub(crate) fn has_moved(error: &ApiError) -> bool {
    use ResponseError::{
        CoordinatorLoadInProgress, CoordinatorNotAvailable, NetworkException, NotCoordinator,
    };
    matches!(
        error.kind,
        CoordinatorLoadInProgress | CoordinatorNotAvailable | NetworkException | NotCoordinator
    )
}

//! Asks a source to wait for a synchronous mirror, or to wait no more.

use std::time::Duration;

use ferry_client::{ClientError, Cluster};
use ferry_wire::synchronous::{AttachMirrorRequest, Attachment, PartitionId};
use ferry_wire::{ApiError, Offset};
use kafka_protocol::ResponseError;

use super::{SourceCluster, refusal, unavailable};
use crate::protocol::calls::MirrorChange;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

impl SourceCluster {
    /// Makes the partitions wait for the mirror. If the source has gone on alone in this term, a
    /// new term begins here instead.
    pub async fn attach(&self, term: Offset, partitions: Vec<PartitionId>) -> Result<(), ApiError> {
        let request = AttachMirrorRequest { term, partitions, ..self.attach_request()? };
        if send_attach(&self.cluster, &request).await? == Attachment::Detached {
            tracing::warn!(
                mirror = self.mirror,
                "the source has gone on alone; nothing is synchronous until it has caught up again"
            );
            self.channel.change(&self.mirror, MirrorChange::RenewTerm(term)).await?;
        }
        Ok(())
    }

    /// Ends all of the mirror's terms on the source, and returns what had become of the last.
    pub async fn withdraw(&self) -> Result<Attachment, ApiError> {
        let image = self.channel.metadata.image();
        let topics = || image.topics_of_mirror(&self.mirror).map(|(_, topic_mirror)| topic_mirror);
        // A partition that is still fetching could take in a transaction that the others abort.
        if topics().any(|it| it.sync_term().is_some() && !it.is_stopped()) {
            let message = "Some of the mirror's partitions are not STOPPED.";
            return Err(ApiError::new(ResponseError::OperationNotAttempted, message));
        }
        let term = topics().map(|it| it.term).max().unwrap_or_default();
        let withdraws_through = image.end_offset() + -1;
        let request = AttachMirrorRequest { term, withdraws_through, ..self.attach_request()? };
        send_attach(&self.cluster, &request).await
    }

    fn attach_request(&self) -> Result<AttachMirrorRequest, ApiError> {
        let pinned = self.channel.metadata.image().mirror(&self.mirror)?.source_cluster_id.clone();
        Ok(AttachMirrorRequest {
            mirror: self.mirror.clone(),
            cluster_id: self.channel.identity.cluster_id.to_string(),
            source_cluster_id: pinned.unwrap_or_default(),
            ..AttachMirrorRequest::default()
        })
    }
}

pub(crate) async fn send_attach(
    source: &Cluster,
    request: &AttachMirrorRequest,
) -> Result<Attachment, ApiError> {
    let reply = match source.with_timeout(CALL_TIMEOUT).send(request).await {
        Ok(reply) => reply,
        Err(ClientError::Unsupported { address, .. }) => {
            let message = format!(
                "{address} cannot wait for a mirror: mode=sync needs a Ferry cluster of this \
                 release as the source. To get the same safety from another source, keep \
                 mode=async and let the clients write through this cluster, with \
                 kafka-cluster-mirrors --forward."
            );
            return Err(ApiError::new(ResponseError::InvalidConfig, message));
        }
        Err(error) => return Err(refusal(unavailable(&error))),
    };
    // The source's code would pass for this cluster's, and a client may replace its message.
    let refused = |error: ApiError| {
        let message = format!("The source refuses: {}", error.message);
        ApiError::new(ResponseError::PolicyViolation, message)
    };
    reply.status.result().map_err(refused).map(|()| reply.attachment)
}

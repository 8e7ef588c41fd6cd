//! What a broker answers as the source of a synchronous mirror.

use ferry_env::{blocking, clock};
use ferry_metadata::ClusterImage;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_metadata::records::SyncMirror;
use ferry_wire::synchronous::{
    AttachMirrorRequest, AttachMirrorResponse, ConfirmMirrorRequest, ConfirmMirrorResponse,
    ConfirmedLog, DetachMirrorRequest, DetachMirrorResponse, SyncMirrorListing,
};
use ferry_wire::{ApiError, Offset, Timestamp};
use kafka_protocol::ResponseError;

use super::MirrorAdmin;
use crate::protocol::calls::{Detachment, MirrorChange};

impl MirrorAdmin {
    pub async fn attach(
        &self,
        request: AttachMirrorRequest,
    ) -> Result<AttachMirrorResponse, ApiError> {
        let own_id = &*self.channel.identity.cluster_id;
        if request.source_cluster_id != own_id {
            let message = format!("This is cluster {own_id}, and not the mirror's source.");
            return Err(ApiError::new(ResponseError::InconsistentClusterId, message));
        }
        // The first commit must wait for the mirror too, so its log cannot be left to come later.
        if request.withdraws_through <= Offset(0) && !request.validate_only {
            for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
                self.coordinator.auto_topics.ensure_internal_topic(topic).await?;
            }
        }
        let mirror = request.mirror.clone();
        let attachment =
            self.channel.change(&mirror, MirrorChange::Attach(request)).await?.attachment;
        Ok(AttachMirrorResponse { attachment, ..Default::default() })
    }

    pub async fn confirm(
        &self,
        ConfirmMirrorRequest { cluster_id, term, partitions }: ConfirmMirrorRequest,
    ) -> Result<ConfirmMirrorResponse, ApiError> {
        let mut advancing = Vec::new();
        let confirm = |log: ConfirmedLog| {
            let partition = self.replicas.leader_by_id(log.id.topic_id, log.id.partition).ok()?;
            let result = partition.confirm(&cluster_id, term, log).ok()?;
            advancing.extend(partition.newly_committed().map(|_| partition));
            Some(result)
        };
        let partitions =
            partitions.into_iter().map(confirm).map(Option::unwrap_or_default).collect();
        if !advancing.is_empty() {
            blocking(move || advancing.iter().for_each(|partition| partition.with_log(|_| ())))
                .await;
        }
        Ok(ConfirmMirrorResponse { partitions, ..Default::default() })
    }

    pub async fn detach(
        &self,
        DetachMirrorRequest { mirror, only_coordinators }: DetachMirrorRequest,
    ) -> Result<DetachMirrorResponse, ApiError> {
        let detachment = Detachment { time: clock::wall(), only_coordinators };
        let reply = self.channel.change(&mirror, MirrorChange::Detach(detachment)).await?;
        tracing::warn!(mirror, "going on without the synchronous mirror, as an operator has asked");
        Ok(DetachMirrorResponse { partition_count: reply.detached_count, ..Default::default() })
    }
}

/// Leaves out a mirror that has withdrawn by itself.
pub(super) fn awaited_mirror(image: &ClusterImage) -> Option<SyncMirrorListing> {
    let SyncMirror { mirror, cluster_id, is_attached, detached_at, .. } =
        image.sync_mirror()?.clone();
    let partition_count = image.awaiting_partition_count() as i32;
    (is_attached || detached_at != Timestamp::NONE).then_some(SyncMirrorListing {
        mirror,
        cluster_id,
        partition_count,
        detached_at,
    })
}

//! The block of producer ids that this broker hands out.

use std::ops::Range;

use ferry_cluster::{ControllerChannel, MetadataCache, NodeIdentity};
use ferry_wire::{ApiError, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::AllocateProducerIdsRequest;
use tokio::sync::Mutex;

pub struct ProducerIdAllocator {
    identity: NodeIdentity,
    controller: ControllerChannel,
    metadata: MetadataCache,
    block: Mutex<Range<i64>>,
}

impl ProducerIdAllocator {
    pub fn new(
        identity: NodeIdentity,
        controller: ControllerChannel,
        metadata: MetadataCache,
    ) -> Self {
        Self { identity, controller, metadata, block: Mutex::default() }
    }

    pub async fn next(&self) -> Result<ProducerId, ApiError> {
        let mut block = self.block.lock().await;
        loop {
            let floor = self.metadata.image().producer_id_floor();
            if let Some(id) = block.next().map(ProducerId).filter(|id| *id >= floor) {
                return Ok(id);
            }
            let request = AllocateProducerIdsRequest::default()
                .with_broker_id(self.identity.id.0.into())
                .with_broker_epoch(self.identity.broker_epoch());
            let granted = self
                .controller
                .send(&request)
                .await
                .ok()
                .filter(|response| response.error_code == 0);
            // Of the errors that fit, clients retry this one.
            let granted = granted.ok_or_else(|| {
                ApiError::new(
                    ResponseError::CoordinatorLoadInProgress,
                    "The controller gave no producer ids.",
                )
            })?;
            let first = granted.producer_id_start.0;
            *block = first..first.saturating_add(granted.producer_id_len.into());
        }
    }
}

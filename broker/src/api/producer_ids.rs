//! InitProducerId, and the block of ids that this broker hands out.

use std::ops::Range;
use std::sync::Arc;

use ferry_coordinator::transaction::Producer;
use ferry_wire::{ApiError, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AllocateProducerIdsRequest, InitProducerIdRequest, InitProducerIdResponse,
};
use tokio::sync::Mutex;

use super::transactions::fencing_code;
use super::{Context, Handler, invalid};
use crate::node::Node;

const FIRST_WITH_PRODUCER_FENCED: i16 = 4;

#[derive(Debug, Default)]
pub(crate) struct ProducerIdAllocator {
    block: Mutex<Range<i64>>,
}

impl Node {
    pub async fn new_producer_id(self: &Arc<Self>) -> Result<ProducerId, ApiError> {
        let mut block = self.producer_ids.block.lock().await;
        loop {
            let floor = self.metadata.image().producer_id_floor();
            if let Some(id) = block.next().map(ProducerId).filter(|id| *id >= floor) {
                return Ok(id);
            }
            let request = AllocateProducerIdsRequest::default()
                .with_broker_id(self.id().0.into())
                .with_broker_epoch(self.broker_epoch());
            let granted =
                self.try_controller(request).await.ok().filter(|response| response.error_code == 0);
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

impl Handler for InitProducerIdRequest {
    async fn handle(self, context: &Context) -> InitProducerIdResponse {
        let granted = grant(&context.node, &self).await;
        let code = fencing_code(&granted, context.version >= FIRST_WITH_PRODUCER_FENCED);
        let Producer { id, epoch } = granted.unwrap_or(Producer::new(-1, -1));
        InitProducerIdResponse::default()
            .with_error_code(code)
            .with_producer_id(id.0.into())
            .with_producer_epoch(epoch.0)
    }
}

async fn grant(node: &Arc<Node>, request: &InitProducerIdRequest) -> Result<Producer, ApiError> {
    let current = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => {
            let message = "Give both a producer id and its epoch, or neither.";
            return Err(invalid(message));
        }
        (id, epoch) => Some(Producer::new(id, epoch)),
    };
    match &request.transactional_id {
        Some(id) => {
            node.transactions()
                .init_producer(node, id, request.transaction_timeout_ms, current)
                .await
        }
        None => Ok(Producer::new(node.new_producer_id().await?.0, 0)),
    }
}

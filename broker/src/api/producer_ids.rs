//! InitProducerId, and the block of ids that this broker hands out.

use std::ops::Range;

use ferry_wire::{ApiError, ProducerId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use tokio::sync::Mutex;

use super::{Context, Handler};
use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct ProducerIdAllocator {
    block: Mutex<Range<i64>>,
}

impl Node {
    pub async fn new_producer_id(&self) -> Result<ProducerId, ApiError> {
        let mut block = self.producer_ids.block.lock().await;
        loop {
            let floor = self.metadata.image().producer_id_floor();
            if let Some(id) = block.next().map(ProducerId).filter(|id| *id >= floor) {
                return Ok(id);
            }
            let broker = self.id();
            *block = self
                .controller
                .decide(move |controller| controller.allocate_producer_ids(broker))
                .await?;
        }
    }
}

impl Handler for InitProducerIdRequest {
    async fn handle(self, context: &Context) -> InitProducerIdResponse {
        let failed = |error: ResponseError| {
            InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(-1)
        };
        if self.transactional_id.is_some() {
            return failed(ResponseError::CoordinatorNotAvailable);
        }
        match context.node.new_producer_id().await {
            Ok(id) => InitProducerIdResponse::default().with_producer_id(id.0.into()),
            // Of the errors that fit, clients retry this one.
            Err(_) => failed(ResponseError::CoordinatorLoadInProgress),
        }
    }
}

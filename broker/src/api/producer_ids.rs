//! InitProducerId, and the block of ids that this broker hands out.

use ferry_coordinator::transaction::Producer;
use ferry_wire::ApiError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::transactions::fencing_code;
use super::{Context, Handler, invalid};

const FIRST_WITH_PRODUCER_FENCED: i16 = 4;

impl Handler for InitProducerIdRequest {
    async fn handle(self, context: &Context) -> InitProducerIdResponse {
        let granted = grant(context, &self).await;
        let code = fencing_code(&granted, context.version >= FIRST_WITH_PRODUCER_FENCED);
        let Producer { id, epoch } = granted.unwrap_or(Producer::new(-1, -1));
        InitProducerIdResponse::default()
            .with_error_code(code)
            .with_producer_id(id.0.into())
            .with_producer_epoch(epoch.0)
    }
}

async fn grant(context: &Context, request: &InitProducerIdRequest) -> Result<Producer, ApiError> {
    let current = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => {
            let message = "Give both a producer id and its epoch, or neither.";
            return Err(invalid(message));
        }
        (id, epoch) => Some(Producer::new(id, epoch)),
    };
    let transactions = &context.services.broker.transactions;
    let Some(id) = &request.transactional_id else {
        return Ok(Producer::new(transactions.producer_ids.next().await?.0, 0));
    };
    let (client, timeout_ms) = (context.moved_client(), request.transaction_timeout_ms);
    match context.forwarder().init_producer(client, id, timeout_ms, current).await? {
        Some(from_source) => Ok(from_source),
        None => transactions.init_producer(id, timeout_ms, current).await,
    }
}

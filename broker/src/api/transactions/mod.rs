//! The requests of transactional producers, and of those who watch over them.

mod admin;
mod partitions;

use ferry_coordinator::transaction::{Outcome, Producer, Protocol};
use ferry_wire::ApiError;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{Context, Handler};

/// This is the first version of AddPartitionsToTxn, AddOffsetsToTxn and EndTxn that knows
/// PRODUCER_FENCED.
const FIRST_WITH_PRODUCER_FENCED: i16 = 2;
const FIRST_END_WITH_EPOCH_BUMP: i16 = 5;

/// The error code of a result, for a client that may be too old to know PRODUCER_FENCED.
pub(super) fn fencing_code<T>(result: &Result<T, ApiError>, knows_fenced: bool) -> i16 {
    match result.as_ref().map_err(|error| error.kind) {
        Ok(_) => 0,
        Err(ResponseError::ProducerFenced) if !knows_fenced => {
            ResponseError::InvalidProducerEpoch.code()
        }
        Err(kind) => kind.code(),
    }
}

fn outcome_of(committed: bool) -> Outcome {
    if committed { Outcome::Commit } else { Outcome::Abort }
}

/// A restored Flink job commits its savepoint's last transaction once more. It goes on if that is
/// over, and fails for good if its producer is unknown. A promotion leaves none open.
fn ended_before_the_move(id: &str) -> ApiError {
    let message = format!("the transaction of {id:?} ended before its topics moved here");
    ApiError::new(ResponseError::InvalidTxnState, message)
}

impl Handler for EndTxnRequest {
    async fn handle(self, context @ Context { services, version, .. }: &Context) -> EndTxnResponse {
        let protocol = match *version {
            FIRST_END_WITH_EPOCH_BUMP.. => Protocol::EpochPerTransaction,
            _ => Protocol::Classic,
        };
        let (id, producer) =
            (&self.transactional_id, Producer::new(self.producer_id.0, self.producer_epoch));
        let (client, outcome) = (context.moved_client(), outcome_of(self.committed));
        let ended = async {
            if context.forwarder().end_transaction(client, id, producer, outcome).await? {
                return Ok(Producer::new(-1, -1));
            }
            services.broker.transactions.end_transaction(id, producer, outcome, protocol).await
        };
        let is_migrated = producer.id < services.metadata.image().producer_id_floor();
        let ended = ended.await.map_err(|error| match error.kind {
            ResponseError::InvalidProducerIdMapping if is_migrated && self.committed => {
                ended_before_the_move(id)
            }
            _ => error,
        });
        let response = EndTxnResponse::default()
            .with_error_code(fencing_code(&ended, *version >= FIRST_WITH_PRODUCER_FENCED));
        match ended {
            Ok(next) => {
                response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch.0)
            }
            Err(_) => response,
        }
    }
}

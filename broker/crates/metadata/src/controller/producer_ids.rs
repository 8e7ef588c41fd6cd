use std::ops::Range;

use ferry_wire::{ApiError, NodeId, ProducerId};
use kafka_protocol::ResponseError;

use super::Controller;
use crate::Record;
use crate::records::ProducerIds;

pub const PRODUCER_ID_BLOCK: i64 = 1000;

/// The source's other topics, and its producers that have not written yet, hold higher ids than
/// any that was mirrored.
const MARGIN_PAST_MIRRORED_IDS: i64 = 1_000_000;

impl Controller {
    pub fn allocate_producer_ids(&mut self, broker: NodeId) -> Result<Range<i64>, ApiError> {
        let first = self.image.next_producer_id();
        self.take_producer_ids(broker, first, PRODUCER_ID_BLOCK)?;
        Ok(first.0..first.0 + PRODUCER_ID_BLOCK)
    }

    /// Makes sure that no broker hands out `mirrored` or any lower id from now on.
    pub fn move_producer_ids_past(
        &mut self,
        broker: NodeId,
        mirrored: ProducerId,
    ) -> Result<(), ApiError> {
        if mirrored < self.image.producer_id_floor() {
            return Ok(());
        }
        let from = mirrored.max(self.image.next_producer_id());
        self.take_producer_ids(broker, from, MARGIN_PAST_MIRRORED_IDS)
    }

    fn take_producer_ids(
        &mut self,
        broker: NodeId,
        from: ProducerId,
        count: i64,
    ) -> Result<(), ApiError> {
        let broker_epoch =
            self.image.broker(broker).map(|broker| broker.epoch).ok_or_else(|| {
                ApiError::new(
                    ResponseError::BrokerIdNotRegistered,
                    format!("Broker {broker} is unknown."),
                )
            })?;
        let next = from.0.checked_add(count).map(ProducerId).ok_or_else(|| {
            ApiError::new(
                ResponseError::UnknownServerError,
                format!("No producer ids follow {from}."),
            )
        })?;
        self.emit(Record::ProducerIds(ProducerIds { broker, broker_epoch, next }));
        Ok(())
    }
}

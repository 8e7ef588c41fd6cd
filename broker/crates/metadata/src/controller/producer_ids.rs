use std::ops::Range;

use ferry_wire::{ApiError, NodeId, ProducerId};
use kafka_protocol::ResponseError;

use super::Controller;
use crate::Record;
use crate::records::ProducerIds;

const BLOCK: i64 = 1000;

/// The source's other topics, and its producers that have not written yet, hold higher ids than
/// any that was mirrored.
const MARGIN_PAST_MIRRORED_IDS: i64 = 1_000_000;

impl Controller {
    pub fn allocate_producer_ids(&mut self, broker: NodeId) -> Result<Range<i64>, ApiError> {
        let first = self.image.next_producer_id();
        let next = after(first, BLOCK)?;
        self.emit_producer_ids(broker, next, None);
        Ok(first.0..next.0)
    }

    /// Makes sure that no broker hands out `mirrored` or any lower id from now on.
    pub fn move_producer_ids_past(
        &mut self,
        broker: NodeId,
        mirrored: ProducerId,
    ) -> Result<(), ApiError> {
        let floor = self.image.producer_id_floor();
        // This cluster's own range holds no other cluster's ids, and must not be left for one.
        if mirrored >= floor && floor.range().is_none() {
            let floor =
                after(mirrored.max(self.image.next_producer_id()), MARGIN_PAST_MIRRORED_IDS)?;
            self.emit_producer_ids(broker, floor, Some(floor));
        }
        Ok(())
    }

    /// Makes every broker hand out ids from the range that begins at `first`, from now on.
    pub fn move_producer_ids_to_range(&mut self, broker: NodeId, first: ProducerId) {
        if self.image.next_producer_id() < first {
            self.emit_producer_ids(broker, first, Some(first));
        }
    }

    fn emit_producer_ids(&mut self, broker: NodeId, next: ProducerId, floor: Option<ProducerId>) {
        let broker_epoch = self.image.broker(broker).map_or(-1, |broker| broker.epoch);
        self.emit(Record::ProducerIds(ProducerIds { broker, broker_epoch, next, floor }));
    }
}

fn after(id: ProducerId, count: i64) -> Result<ProducerId, ApiError> {
    let exhausted = || {
        ApiError::new(ResponseError::UnknownServerError, format!("No producer ids follow {id}."))
    };
    id.0.checked_add(count).map(ProducerId).ok_or_else(exhausted)
}

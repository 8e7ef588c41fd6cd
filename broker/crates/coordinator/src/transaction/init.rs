//! InitProducerId: a producer takes over a transactional id, or bumps its own epoch (KIP-360).

use std::time::Duration;

use ferry_wire::{ApiError, Now, ProducerId};
use kafka_protocol::ResponseError;

use super::{
    Decided, Producer, Refusal, State, TransactionMetadata, TransactionShard, check_id, fenced,
    still_ending,
};

impl TransactionShard {
    /// `current` is what a running producer says it is. If a transaction is open, this aborts it
    /// and answers CONCURRENT_TRANSACTIONS; the same call succeeds once the markers are written.
    pub fn init_producer(
        &mut self,
        id: &str,
        timeout_ms: i32,
        current: Option<Producer>,
        unused_id: Option<ProducerId>,
        now: Now,
    ) -> Decided<Result<Producer, ApiError>> {
        check_id(id)?;
        let timeout = self.check_timeout(timeout_ms)?;
        let unused_id = unused_id.ok_or(Refusal::NeedsProducerId);
        let next = match self.get(id) {
            None => TransactionMetadata::empty(Producer::first(unused_id?), timeout),
            Some(entry) => {
                let behind = current.is_some_and(|current| current != entry.producer);
                let known = [entry.before_bump(), self.self_bumped.get(id).copied()];
                if behind && !known.contains(&current) {
                    return Err(fenced(id).into());
                }
                match entry.state {
                    State::Prepare(_) => return Err(still_ending(id).into()),
                    State::Ongoing => {
                        return Ok(self
                            .write(id, entry.fenced(), now)
                            .map(|()| Err(still_ending(id))));
                    }
                    State::Empty | State::Complete(_) => {}
                }
                // A producer that missed a bump is told its result, and is not bumped again.
                let producer = if behind { entry.producer } else { entry.producer.bumped() };
                let next = TransactionMetadata {
                    previous_id: entry.previous_id,
                    ..TransactionMetadata::empty(producer, timeout)
                };
                if producer.is_usable() { next } else { next.rotated(unused_id?) }
            }
        };
        let producer = next.producer;
        let decision = self.write(id, next, now);
        self.self_bumped.extend(current.map(|current| (id.into(), current)));
        Ok(decision.map(|()| Ok(producer)))
    }

    fn check_timeout(&self, timeout_ms: i32) -> Result<Duration, ApiError> {
        let timeout = Duration::from_millis(timeout_ms.max(0).unsigned_abs().into());
        if !timeout.is_zero() && timeout <= self.config.max_timeout {
            return Ok(timeout);
        }
        let message = format!(
            "transaction.timeout.ms must be from 1 to the broker's transaction.max.timeout.ms, {}",
            self.config.max_timeout.as_millis()
        );
        Err(ApiError::new(ResponseError::InvalidTransactionTimeout, message))
    }
}

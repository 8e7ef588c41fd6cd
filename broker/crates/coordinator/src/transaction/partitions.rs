//! Which partitions belong to a transaction.

use ferry_wire::{ApiError, Now, TopicPartition};
use kafka_protocol::ResponseError;

use super::{
    Decided, Producer, Protocol, State, TransactionMetadata, TransactionShard, fenced,
    still_ending, wrong_producer,
};
use crate::Decision;

impl TransactionShard {
    /// Opens a transaction if none is open. Its time-out runs from then.
    pub fn add_partitions(
        &mut self,
        id: &str,
        producer: Producer,
        partitions: &[TopicPartition],
        protocol: Protocol,
        now: Now,
    ) -> Decided<()> {
        let entry = self.writable(id, producer)?;
        let open = entry.state == State::Ongoing;
        if open && partitions.iter().all(|partition| entry.partitions.contains(partition)) {
            return Ok(Decision::default());
        }
        let started = if open { entry.started } else { now.wall };
        let mut next = TransactionMetadata {
            state: State::Ongoing,
            started,
            protocol,
            relayed: None,
            // A group's partition says nothing of where the producer's topics live.
            last_topic: partitions
                .iter()
                .find(|it| !it.topic.starts_with("__"))
                .map(|it| it.topic.to_string()),
            ..entry.clone()
        };
        next.partitions.extend(partitions.iter().cloned());
        Ok(self.write(id, next, now))
    }

    /// Returns whether a write to the partition would be followed by a marker. Without one, it
    /// would hold back `read_committed` consumers for ever.
    pub fn verify_partition(
        &self,
        id: &str,
        producer: Producer,
        partition: &TopicPartition,
    ) -> Result<(), ApiError> {
        if self.writable(id, producer)?.partitions.contains(partition) {
            return Ok(());
        }
        let message = format!("{partition} was not added to the transaction of {id}; abort it");
        Err(ApiError::new(ResponseError::TransactionAbortable, message))
    }

    fn writable(&self, id: &str, producer: Producer) -> Result<&TransactionMetadata, ApiError> {
        let entry = self.claimed(id)?;
        // A producer that got its new id early must wait for the old id's markers.
        if entry.next_id.map(Producer::first) == Some(producer) {
            Err(still_ending(id))
        } else if entry.producer.id != producer.id {
            Err(wrong_producer(id))
        } else if entry.producer != producer || !producer.is_usable() {
            Err(fenced(id))
        } else if matches!(entry.state, State::Prepare(_)) {
            Err(still_ending(id))
        } else if entry.relayed.as_ref().is_some_and(|relayed| relayed.is_open) {
            let message = format!("the transaction of {id} is open on a mirror's source");
            Err(ApiError::new(ResponseError::InvalidTxnState, message))
        } else {
            Ok(entry)
        }
    }
}

//! EndTxn, and the completion that follows its markers.

use ferry_wire::{ApiError, Now, ProducerId};
use kafka_protocol::ResponseError;

use super::{
    Decided, Markers, Outcome, Producer, Protocol, Refusal, State, TransactionMetadata,
    TransactionShard, fenced, still_ending, wrong_producer,
};
use crate::Decision;

/// What an EndTxn amounts to.
enum EndTxnEffect {
    Prepare,
    /// It has happened already, and the producer did not hear.
    Repeat,
}

impl TransactionShard {
    /// Answers with the id and epoch for the producer's next transaction.
    pub fn end_transaction(
        &mut self,
        id: &str,
        producer: Producer,
        outcome: Outcome,
        protocol: Protocol,
        unused_id: Option<ProducerId>,
        now: Now,
    ) -> Decided<Producer> {
        let entry = self.claimed(id)?;
        let unused_id = unused_id.ok_or(Refusal::NeedsProducerId);
        let next = match step(id, entry, producer, outcome, protocol)? {
            EndTxnEffect::Repeat if entry.producer.is_usable() => {
                return Ok(Decision::new(entry.producer));
            }
            // A time-out used up the last epoch.
            EndTxnEffect::Repeat => entry.rotated(unused_id?),
            EndTxnEffect::Prepare => {
                let mut next = TransactionMetadata {
                    state: State::Prepare(outcome),
                    protocol,
                    relayed: None,
                    ..entry.clone()
                };
                if entry.state != State::Ongoing {
                    next.started = now.wall;
                }
                if protocol == Protocol::EpochPerTransaction {
                    next.producer = producer.bumped();
                    next.next_id = (!next.producer.is_usable()).then_some(unused_id).transpose()?;
                }
                next
            }
        };
        let successor = next.next_id.map_or(next.producer, Producer::first);
        Ok(self.write(id, next, now).map(|()| successor))
    }

    /// Returns whether these are the markers of the transaction that is ending now.
    pub fn awaits(&self, markers: &Markers) -> bool {
        let id = &markers.transactional_id;
        self.get(id).and_then(|entry| entry.markers(id)).as_ref() == Some(markers)
    }

    /// Completes the transaction, if it still awaits these markers.
    pub fn markers_written(&mut self, markers: &Markers, now: Now) -> Decision<Self> {
        let id = &markers.transactional_id;
        let Some(entry) = self.get(id).filter(|_| self.awaits(markers)) else {
            return Decision::default();
        };
        let mut next = entry.next_id.map_or_else(|| entry.clone(), |id| entry.rotated(id));
        next.state = State::Complete(markers.outcome);
        next.partitions.clear();
        self.write(id, next, now)
    }
}

fn step(
    id: &str,
    entry: &TransactionMetadata,
    producer: Producer,
    outcome: Outcome,
    protocol: Protocol,
) -> Result<EndTxnEffect, ApiError> {
    let current = producer == entry.producer && producer.is_usable();
    let bumps = protocol == Protocol::EpochPerTransaction;
    // Whether the request speaks of the transaction that ended last, rather than of a new one.
    let about_last = if bumps { entry.before_bump() == Some(producer) } else { current };
    let successor = entry.next_id.map(Producer::first) == Some(producer);
    match entry.state {
        State::Ongoing if current => Ok(EndTxnEffect::Prepare),
        State::Prepare(decided) if about_last && decided == outcome => Err(still_ending(id)),
        State::Complete(decided) if about_last && decided == outcome => Ok(EndTxnEffect::Repeat),
        State::Prepare(_) if bumps && (current || successor) => Err(still_ending(id)),
        // The producer cannot know whether a failed write opened a transaction.
        State::Empty | State::Complete(_) if bumps && current && outcome == Outcome::Abort => {
            Ok(EndTxnEffect::Prepare)
        }
        state if current || about_last => {
            let message =
                format!("cannot {outcome:?} the transaction of {id}: it is {}", state.name());
            Err(ApiError::new(ResponseError::InvalidTxnState, message))
        }
        _ if producer.id == entry.producer.id => Err(fenced(id)),
        _ => Err(wrong_producer(id)),
    }
}

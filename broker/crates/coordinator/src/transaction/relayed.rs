//! Notes what a mirror's source has told a producer through this cluster.
//!
//! So when the forwarding ends, this coordinator has the producer's id, epoch and last outcome, and
//! goes on as after a failover. It needs nothing more from the source.

use std::time::Duration;

use ferry_wire::{Now, ProducerEpoch};

use super::{
    Decided, Outcome, Producer, Relayed, State, TransactionMetadata, TransactionShard, fenced,
    still_ending, wrong_producer,
};
use crate::Decision;

/// No client has this epoch, and the next producer that starts gets a new id.
const SHUT_OUT: ProducerEpoch = ProducerEpoch(i16::MAX);

/// What the source has said of a producer's transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RelayedEnd {
    Ended(Outcome),
    NoneOpen,
    /// The id has a later epoch there, which this cluster does not know.
    Fenced,
}

impl TransactionMetadata {
    /// Returns whether it lives here, and has no transaction that must end here first.
    pub fn can_leave(&self) -> bool {
        self.relayed.is_none() && matches!(self.state, State::Empty | State::Complete(_))
    }
}

impl TransactionShard {
    /// Notes that the source has given the id to this producer. With `has_lived_here`, the id is
    /// meant to leave this cluster.
    pub fn note_relayed_init(
        &mut self,
        id: &str,
        producer: Producer,
        timeout: Duration,
        has_lived_here: bool,
        now: Now,
    ) -> Decided<()> {
        let mut relayed = Relayed::default();
        let is_leaving = |entry: &&TransactionMetadata| has_lived_here && entry.can_leave();
        if let Some(entry) = self.get(id).filter(|entry| !is_leaving(entry)) {
            // It has begun a transaction here meanwhile, so the producer must ask again.
            let earlier = entry.relayed.clone().ok_or_else(|| still_ending(id))?;
            let known = entry.producer;
            if known.id == producer.id && known.epoch > producer.epoch && known.is_usable() {
                return Err(fenced(id).into());
            }
            relayed = Relayed { is_open: false, ..earlier };
        }
        let relayed = Some(relayed);
        let entry =
            TransactionMetadata { relayed, ..TransactionMetadata::empty(producer, timeout) };
        Ok(self.write(id, entry, now))
    }

    /// Notes that an id which lives here was refused this forwarded topic.
    pub fn note_wanted_topic(&mut self, id: &str, topic: &str, now: Now) -> Decision<Self> {
        let entry =
            self.get(id).filter(|it| it.can_leave() && it.last_topic.as_deref() != Some(topic));
        let Some(entry) = entry else { return Decision::default() };
        let next = TransactionMetadata { last_topic: Some(topic.to_owned()), ..entry.clone() };
        self.write(id, next, now)
    }

    /// Notes that the source is about to be asked to add these to the producer's transaction.
    pub fn open_relayed(
        &mut self,
        id: &str,
        producer: Producer,
        topics: &[String],
        groups: &[String],
        now: Now,
    ) -> Decided<()> {
        let entry = self.claimed(id)?;
        let Some(before) = entry.relayed.as_ref().filter(|_| entry.producer.id == producer.id)
        else {
            return Err(wrong_producer(id).into());
        };
        if entry.producer != producer {
            return Err(fenced(id).into());
        }
        let mut relayed = Relayed { is_open: true, ..before.clone() };
        for (known, added) in [(&mut relayed.topics, topics), (&mut relayed.groups, groups)] {
            known.extend_from_slice(added);
            known.sort_unstable();
            known.dedup();
        }
        if relayed == *before {
            return Ok(Decision::default());
        }
        let started = if before.is_open { entry.started } else { now.wall };
        // The last outcome goes, so that no EndTxn here can pass for a repeat of it.
        let (state, relayed) = (State::Empty, Some(relayed));
        let next = TransactionMetadata { state, started, relayed, ..entry.clone() };
        Ok(self.write(id, next, now))
    }

    /// It does nothing if the id has another producer by now.
    pub fn close_relayed(
        &mut self,
        id: &str,
        producer: Producer,
        end: RelayedEnd,
        now: Now,
    ) -> Decision<Self> {
        let Some(mut next) = self.get(id).filter(|it| it.producer == producer).cloned() else {
            return Decision::default();
        };
        let Some(relayed) = &mut next.relayed else { return Decision::default() };
        relayed.is_open = false;
        match end {
            RelayedEnd::Ended(outcome) => next.state = State::Complete(outcome),
            RelayedEnd::NoneOpen => {}
            RelayedEnd::Fenced => next.producer.epoch = SHUT_OUT,
        }
        self.write(id, next, now)
    }
}

//! The producers that the source has just said it does not know.
//!
//! Before Kafka 2.5 a broker forgets a producer with its records. The producer then repeats its
//! batch as sequence 0. The copy still knows it, and would take that for a repeat of an older
//! batch. So no switch may come between the two.

use std::collections::HashMap;
use std::time::Duration;

use ferry_wire::{ProducerId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A producer that has not tried again by then has ended, or has taken another id.
const RETRY_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ForgottenProducers(Mutex<HashMap<(TopicPartition, ProducerId), Instant>>);

impl ForgottenProducers {
    /// Takes note of the source's answer to a write.
    pub fn note(
        &self,
        name: &TopicPartition,
        producer: ProducerId,
        refusal: Option<ResponseError>,
    ) {
        let mut all = self.0.lock();
        match refusal {
            None if !all.is_empty() => _ = all.remove(&(name.clone(), producer)),
            Some(ResponseError::UnknownProducerId) => {
                all.retain(|_, at| at.elapsed() < RETRY_TIME);
                all.insert((name.clone(), producer), Instant::now());
            }
            _ => {}
        }
    }

    /// Returns a partition of such a topic in which a producer is about to begin again.
    pub fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<TopicPartition> {
        let all = self.0.lock();
        let found =
            all.iter().find(|(key, at)| is_wanted(&key.0.topic) && at.elapsed() < RETRY_TIME);
        found.map(|((name, _), _)| name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_producer_counts_until_one_of_its_writes_is_stored() {
        let (forgotten, name) = (ForgottenProducers::default(), TopicPartition::new("t", 0));
        forgotten.note(&name, ProducerId(1), Some(ResponseError::UnknownProducerId));
        forgotten.note(&name, ProducerId(1), Some(ResponseError::NotEnoughReplicas));
        forgotten.note(&name, ProducerId(2), None);
        assert_eq!([true, false].map(|it| forgotten.find(|_| it)), [Some(name.clone()), None]);
        forgotten.note(&name, ProducerId(1), None);
        assert_eq!(forgotten.find(|_| true), None);
    }
}

//! Since when the source has been seen to stand still, so that a stop need not wait again for a
//! quiet time that an earlier step has waited for.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::journal::{Bounds, ByPartition, Positions};

#[derive(PartialEq)]
struct SourceState {
    written: BTreeMap<TopicPartition, Offset>,
    positions: Positions,
}

/// The source as it was last seen, and since when it has been so. It is kept only in memory, so a
/// run that starts again waits again.
#[derive(Clone, Default)]
pub struct LastObservation(Arc<Mutex<Option<(SourceState, Instant)>>>);

impl LastObservation {
    /// Takes note of what has just been read, and returns when that was first seen.
    pub fn unchanged_since(&self, source: &ByPartition<Bounds>, positions: &Positions) -> Instant {
        let written = source.iter().map(|(partition, bounds)| (partition.clone(), bounds.written));
        let state = SourceState { written: written.collect(), positions: positions.clone() };
        let mut last = self.0.lock();
        last.take_if(|(earlier, _)| *earlier != state);
        last.get_or_insert((state, Instant::now())).1
    }

    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::journal::Position;

    #[test]
    fn a_write_or_a_commit_starts_the_quiet_time_anew() {
        let last = LastObservation::default();
        let partition = TopicPartition::new("orders", 0);
        let is_new = |written, committed| {
            let end = Offset(0);
            let written = Offset(written);
            let source = [(partition.clone(), Bounds { start: end, stable: end, end, written })];
            let position = [(partition.clone(), Position(Offset(committed)))];
            let positions = [("billing".to_owned(), position.into_iter().collect())].into();
            // Makes the earlier observation old, without waiting.
            last.0.lock().iter_mut().for_each(|(_, at)| *at -= Duration::from_millis(1));
            Instant::now() <= last.unchanged_since(&source.into_iter().collect(), &positions)
        };
        let seen = [(5, 1), (5, 1), (6, 1), (6, 2), (6, 2)].map(|(end, at)| is_new(end, at));
        assert_eq!(seen, [true, false, true, true, false]);
    }
}

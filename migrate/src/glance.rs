//! Since when the source has been seen to stand still, so that a stop need not wait again for a
//! quiet time that an earlier step has waited for.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::failure::Result;
use crate::journal::{Bounds, ByPartition, Positions};
use crate::migration::Migration;
use crate::site::partitions_of;

#[derive(PartialEq)]
struct Glance {
    written: BTreeMap<TopicPartition, Offset>,
    positions: Positions,
}

/// Kept in memory only: a run that starts again waits again.
#[derive(Clone, Default)]
pub struct LastGlance(Arc<Mutex<Option<(Glance, Instant)>>>);

impl LastGlance {
    /// Takes note of what has just been read, and returns when that was first seen.
    pub fn unchanged_since(&self, source: &ByPartition<Bounds>, positions: &Positions) -> Instant {
        let written = source.iter().map(|(place, bounds)| (place.clone(), bounds.written));
        let glance = Glance { written: written.collect(), positions: positions.clone() };
        let mut last = self.0.lock();
        last.take_if(|(earlier, _)| *earlier != glance);
        last.get_or_insert((glance, Instant::now())).1
    }

    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

impl Migration<'_> {
    /// Glances at the source beside a wait. If that fails or comes late, only time is lost.
    pub async fn glancing<T>(&self, wait: impl Future<Output = T>) -> T {
        let glance = async {
            let _: Result<_> = self.glance().await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = wait => outcome,
            never = glance => never,
        }
    }

    async fn glance(&self) -> Result<()> {
        let (groups, topics) = (&self.whole.groups, &self.playbook.topics);
        let selected = self.selected_topics().await?;
        let (places, names) = (
            Vec::from_iter(partitions_of(&selected)),
            selected.keys().map(String::as_str).collect(),
        );
        let (bounds, positions, readers) = tokio::try_join!(
            self.source.bounds(&places),
            self.source.positions(groups, topics),
            self.source.readers_of(&names)
        )?;
        match readers.is_empty() {
            true => _ = self.last_glance.unchanged_since(&bounds, &positions),
            false => self.last_glance.forget(),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::journal::Position;

    #[test]
    fn a_write_or_a_commit_starts_the_quiet_time_anew() {
        let (last, place) = (LastGlance::default(), TopicPartition::new("orders", 0));
        let is_new = |written, committed| {
            let (end, written) = (Offset(0), Offset(written));
            let source = [(place.clone(), Bounds { start: end, stable: end, end, written })];
            let position = [(place.clone(), Position(Offset(committed)))];
            let positions = [("billing".to_owned(), position.into_iter().collect())].into();
            // Makes the earlier glance old, without waiting.
            last.0.lock().iter_mut().for_each(|(_, at)| *at -= Duration::from_millis(1));
            Instant::now() <= last.unchanged_since(&source.into_iter().collect(), &positions)
        };
        let seen = [(5, 1), (5, 1), (6, 1), (6, 2), (6, 2)].map(|(end, at)| is_new(end, at));
        assert_eq!(seen, [true, false, true, true, false]);
    }
}

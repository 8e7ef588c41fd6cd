//! Follows a coordinator's topic: what is new first, and then further and further back.

use std::collections::BTreeMap;

use ferry_client::ClientError;
use ferry_wire::batch::{DECOMPRESSION_CEILING, Record};
use ferry_wire::{Offset, TopicPartition};

use super::Round;
use super::reader::{self, Unread};
use crate::clusters::cluster::is_denied;

/// The newest stretch of a partition. Each older one is four times as long.
const FIRST_STRETCH: i64 = 1024;

#[derive(Default)]
pub struct TopicFollower {
    /// Where each partition ended at the last look.
    ends: BTreeMap<TopicPartition, Offset>,
    unread: Unread,
    /// The last look found no such topic, so all that it holds now is new.
    was_absent: bool,
}

pub enum Coverage {
    Whole,
    /// Older records are left for later looks.
    Partial,
    /// The cluster has no such topic, or hides it.
    Absent,
    Denied,
    Failed(ClientError),
}

impl TopicFollower {
    /// `visit` also learns whether the record was written since the last look. Records come in no
    /// particular order.
    pub async fn follow(
        &mut self,
        round: &Round<'_>,
        topic: &str,
        mut visit: impl FnMut(&Record<'_>, bool) + Send,
    ) -> Coverage {
        if !round.metadata.topics.contains_key(topic) {
            self.was_absent = true;
            return Coverage::Absent;
        }
        let was_absent = std::mem::take(&mut self.was_absent);
        let (extents, errors) = round.extents(vec![topic]).await;
        let mut new_from = BTreeMap::new();
        for (partition, extent) in extents {
            let known =
                self.ends.insert(partition.clone(), extent.end).filter(|it| *it <= extent.end);
            let known = known.or(was_absent.then_some(extent.start));
            new_from.insert(partition.clone(), known.unwrap_or(extent.end));
            let ranges = self.unread.entry(partition).or_default();
            if known.is_none() {
                ranges.clear();
            }
            let from = known.unwrap_or(extent.start);
            let older = ranges.len();
            let mut end = extent.end;
            let mut length = FIRST_STRETCH;
            while end > from {
                let start = from.max(end + -length);
                ranges.insert(older, start..end);
                end = start;
                length = length.saturating_mul(4);
            }
            // A log that grows faster than it is read must not pile up stretches for weeks.
            if ranges.len() > 64 {
                ranges.drain(1..ranges.len() - 32);
                ranges[0].end = ranges[1].start;
            }
            ranges.iter_mut().for_each(|range| range.start = range.start.max(extent.start));
        }
        let read = reader::read(round, &mut self.unread, |partition, batch| {
            let Ok(records) = batch.records(DECOMPRESSION_CEILING) else { return };
            for record in records.iter().map_while(Result::ok).filter(|_| !batch.is_control()) {
                visit(&record, new_from.get(partition).is_some_and(|from| record.offset >= *from));
            }
        });
        match read.await.into_values().chain(errors.into_values()).next() {
            Some(error) if is_denied(&error) => Coverage::Denied,
            Some(error) => Coverage::Failed(error),
            None if self.unread.is_empty() => Coverage::Whole,
            None => Coverage::Partial,
        }
    }
}

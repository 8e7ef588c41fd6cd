//! The fate of transactional batches, for one who reads a log in order.

use std::collections::{BTreeMap, HashMap, HashSet};

use ferry_wire::batch::BatchHeader;
use ferry_wire::{Offset, ProducerId};

use crate::index::AbortedTransaction;

#[derive(Debug, Default)]
pub(super) struct Transactions {
    /// The aborted transactions that overlap the segment in hand, by producer and marker.
    aborted: HashMap<ProducerId, BTreeMap<Offset, AbortedTransaction>>,
    /// The producers whose current transaction has shown a batch.
    with_data: HashSet<ProducerId>,
}

impl Transactions {
    pub fn enter_segment(&mut self, aborted: Vec<AbortedTransaction>) {
        self.aborted.clear();
        for transaction in aborted {
            let by_marker = self.aborted.entry(transaction.producer_id).or_default();
            by_marker.insert(transaction.last_offset, transaction);
        }
    }

    /// The aborted transaction that this batch is the data or the marker of.
    pub fn aborted(&self, batch: &BatchHeader<'_>) -> Option<AbortedTransaction> {
        let offset = batch.last_offset();
        let (_, next) = self.aborted.get(&batch.producer_id())?.range(offset..).next()?;
        (batch.is_transactional() && next.first_offset <= offset).then_some(*next)
    }

    pub fn note_data(&mut self, batch: &BatchHeader<'_>) {
        if batch.is_transactional() {
            self.with_data.insert(batch.producer_id());
        }
    }

    /// Returns whether any batch of the transaction that this marker ends is left.
    pub fn note_marker(&mut self, marker: &BatchHeader<'_>) -> bool {
        self.with_data.remove(&marker.producer_id())
    }
}

//! Tells a damaged leader epoch from its neighbours.

use ferry_wire::LeaderEpoch;
use ferry_wire::batch::BatchHeader;

use crate::epochs::Epochs;

/// No checksum covers a batch's leader epoch. A mirror's source may have had epochs that fall, and
/// old messages have none, so only a batch that agrees with neither neighbour is taken for damage.
#[derive(Debug, Default)]
pub(crate) struct EpochOrder {
    before_last: Option<LeaderEpoch>,
    last: Option<LeaderEpoch>,
    /// The epoch that `leader-epoch-checkpoint` gives the last batch.
    noted: Option<LeaderEpoch>,
}

impl EpochOrder {
    /// Returns whether the batch before this one had a wrong epoch.
    pub fn refutes_last(&mut self, batch: &BatchHeader<'_>, notes: &Epochs) -> bool {
        let is_wrong = self.is_last_wrong(Some(batch.leader_epoch()));
        self.before_last = self.last;
        self.last = Some(batch.leader_epoch());
        self.noted = notes.at(batch.base_offset());
        is_wrong
    }

    /// `next` is `None` at a segment's end.
    pub fn is_last_wrong(&self, next: Option<LeaderEpoch>) -> bool {
        let is_alone = |last: &LeaderEpoch| {
            ![self.before_last, next, Some(LeaderEpoch::NONE)].contains(&Some(*last))
        };
        let Some(last) = self.last.filter(is_alone) else { return false };
        let interrupts = next == self.before_last && next.is_some_and(|it| it != LeaderEpoch::NONE);
        interrupts || self.noted.is_some_and(|noted| (noted.0 ^ last.0).count_ones() == 1)
    }
}

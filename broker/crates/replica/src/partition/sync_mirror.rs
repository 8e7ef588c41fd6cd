//! A leader's dealings with the synchronous mirror that it waits for.

use ferry_log::Isolation;
use ferry_wire::synchronous::{ConfirmResult, Confirmation, ConfirmedLog};
use ferry_wire::{ApiError, Offset};

use super::{Partition, not_leader};

impl Partition {
    /// How far a synchronous mirror may read, and the term in which the partition waits for one.
    pub fn view_of_mirror(&self) -> (Isolation, Option<Offset>) {
        let mirror = self.with_followers(|leader, _| leader.mirror).unwrap_or_default();
        (Isolation::Replicated(mirror.replicated()), mirror.term())
    }

    /// How many offsets wait for nothing but the mirror. It is `None` if none ever would.
    pub fn unconfirmed_count(&self) -> Option<i64> {
        let count = self.with_followers(|leader, offsets| {
            let mirror = leader.mirror;
            mirror.term().map(|_| (mirror.replicated() - offsets.high_watermark).max(0))
        });
        count.ok()?
    }

    /// Notes how much the mirror has. [`Self::newly_committed`] then says what follows from it.
    pub fn confirm(
        &self,
        cluster_id: &str,
        term: Offset,
        copy: ConfirmedLog,
    ) -> Result<ConfirmResult, ApiError> {
        let leadership = self.leadership()?;
        let awaited = leadership.topic.awaited_by(self.name.partition);
        let is_awaited = awaited.is_some_and(|it| it.cluster_id == cluster_id);
        // After an unclean election the mirror may have other records at the same offsets.
        let epoch_end = copy.last_epoch.known().and_then(|epoch| self.reader.end_of_epoch(epoch));
        let epoch_end = epoch_end.filter(|end| end.epoch == copy.last_epoch);
        let shared = epoch_end.map_or(self.reader.offsets().start, |end| end.end_offset);
        let shared = self.reader.past_trailing_gap(shared.min(copy.end));
        self.with_followers(|leader, offsets| {
            if leader.partition().leader_epoch != leadership.epoch {
                return Err(not_leader(&self.name));
            }
            // An earlier leader may have acknowledged all that this one began with.
            let acknowledged = offsets.high_watermark.max(leader.epoch_start());
            let confirmation = if !is_awaited || leader.mirror.term() != Some(term) {
                Confirmation::NotAwaited
            } else if leader.mirror.confirm(shared) && shared >= acknowledged {
                Confirmation::CaughtUp
            } else {
                Confirmation::Behind
            };
            Ok(ConfirmResult { confirmation, high_watermark: offsets.high_watermark })
        })?
    }
}

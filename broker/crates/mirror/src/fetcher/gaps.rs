//! Notices when a compacted copy may have missed a tombstone.
//!
//! A source drops a tombstone after `delete.retention.ms`. A copy that has the key's value, and
//! comes later than that, finds only a gap. So a copy that passes a gap late is in doubt until an
//! audit has held it against the source once more, record by record.

use std::time::{Duration, Instant};

use ferry_wire::Offset;

use crate::protocol::failure::Halt;

/// Tells when a gap may hide a tombstone, and when an audit's result still holds.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct GapWatch {
    /// The doubt is in the partition's stored state, so it outlasts this leader.
    in_doubt: bool,
    /// No tombstone that the copy needs began to expire before this.
    whole_at: Option<Instant>,
    /// The source's high watermark when the copy last reached it.
    reached: Option<Offset>,
    /// A new doubt has come since the audit began.
    is_disturbed: bool,
}

impl GapWatch {
    pub fn new(in_doubt: bool) -> Self {
        Self { in_doubt, ..Self::default() }
    }

    pub fn reached(&self) -> Option<Offset> {
        self.reached
    }

    /// The copy has all that the source had, up to `end`, when it was asked.
    pub fn caught_up(&mut self, end: Offset, asked_at: Instant) {
        self.reached = Some(end);
        self.whole_at = Some(asked_at);
    }

    /// The copy holds nothing yet. From Kafka 3.1 on, that is enough: a tombstone's time runs from
    /// when the values before it go. Before, it ran from its writing, which may be long ago.
    pub fn starts_empty(&mut self, asked_at: Instant) {
        self.whole_at = Some(asked_at);
    }

    /// This must be asked before the log passes a gap. Half of a tombstone's `life` is the margin.
    pub fn pass_gap(&mut self, life: Duration, now: Instant) -> Result<(), Halt> {
        if self.whole_at.is_some_and(|at| now.saturating_duration_since(at) < life / 2) {
            return Ok(());
        }
        self.doubt()
    }

    /// Halts the copy, unless the doubt is stored already.
    pub fn doubt(&mut self) -> Result<(), Halt> {
        self.is_disturbed = true;
        if self.in_doubt { Ok(()) } else { Err(Halt::KeysInDoubt) }
    }

    pub fn begin_audit(&mut self) {
        self.is_disturbed = false;
    }

    /// An audit has found nothing. Returns whether that ends the doubt.
    pub fn end_audit(&mut self) -> bool {
        self.in_doubt = self.is_disturbed;
        !self.in_doubt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_gap_is_stored_as_a_doubt_and_voids_a_running_audit() {
        let (start, life) = (Instant::now(), Duration::from_secs(100));
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut watch = GapWatch::new(false);
        assert_eq!(watch.pass_gap(life, start), Err(Halt::KeysInDoubt), "a new leader");
        watch.caught_up(Offset(5), start);
        assert_eq!(watch.pass_gap(life, at(49)), Ok(()));
        assert_eq!(watch.pass_gap(life, at(50)), Err(Halt::KeysInDoubt));

        let mut watch = GapWatch::new(true);
        watch.begin_audit();
        assert_eq!((watch.pass_gap(life, start), watch.end_audit()), (Ok(()), false));
        watch.begin_audit();
        assert_eq!((watch.end_audit(), watch.doubt()), (true, Err(Halt::KeysInDoubt)));
    }
}

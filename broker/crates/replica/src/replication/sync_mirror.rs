//! Holds a leader's high watermark back until a synchronous mirror has the records too.
//!
//! The mirror is no replica. It can never be elected here, and so cannot be told to truncate: it
//! may read only what the whole ISR has, which every clean election keeps.

use ferry_wire::Offset;

/// What one leader epoch knows. A new one starts from nothing, and waits to be told again.
#[derive(Debug, Clone, Copy, Default)]
pub struct MirrorProgress {
    /// The mirror's term, while the partition waits for it.
    term: Option<Offset>,
    /// The mirror's in-sync replicas have this log up to here.
    confirmed: Offset,
    /// The mirror may have read up to here. It never falls, and no replica with less may join the
    /// ISR.
    replicated: Offset,
}

impl MirrorProgress {
    pub fn term(&self) -> Option<Offset> {
        self.term
    }

    pub fn replicated(&self) -> Offset {
        self.replicated
    }

    pub(crate) fn set_term(&mut self, term: Option<Offset>) {
        if term != self.term {
            *self = Self { term, confirmed: Offset(0), ..*self };
        }
    }

    /// Takes the end of what the ISR has, and returns the end of what is committed.
    pub(crate) fn hold_back(&mut self, replicated: Offset) -> Offset {
        if self.term.is_none() {
            return replicated;
        }
        self.replicated = self.replicated.max(replicated);
        replicated.min(self.confirmed)
    }

    /// Returns whether `end` is all that was ever confirmed.
    pub(crate) fn confirm(&mut self, end: Offset) -> bool {
        self.confirmed = self.confirmed.max(end);
        end == self.confirmed
    }
}

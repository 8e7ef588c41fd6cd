//! How much of a log can stay when it has to match the source's.

use std::ops::Range;

use ferry_wire::batch::Control;
use ferry_wire::mirror::{FailureKind, MirrorCut, OffsetRange, VouchedLog};
use ferry_wire::{LeaderEpoch, Offset};

use crate::protocol::failure::Failure;

/// A truncation that was decided on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rewind {
    pub to: Offset,
    /// The offsets that go, unless that is nothing, or only a stop's markers.
    pub discarded: Option<OffsetRange>,
    /// A replica that missed it could not tell later, by the epochs, that its records differ.
    pub all_replicas: bool,
    /// Keys that turn out to differ from the source's are copied anew unasked.
    pub may_recopy: bool,
}

impl Rewind {
    /// Decides for a log that the caller of a restart has vouched for. `seen` is absent if it has
    /// no cut.
    pub fn vouched(
        vouched: VouchedLog,
        seen: Option<&Comparison>,
        log: LocalLog,
        force: bool,
    ) -> Result<Self, Failure> {
        let has_grown = log.end > vouched.end;
        if has_grown && !force {
            let range = OffsetRange { start: vouched.end, end: log.end };
            let message = format!(
                "Offsets {range} were written here just as the topic was restarted. This log is \
                 untouched. Stop the topic to keep them, or start it with --force to give them up."
            );
            return Err(Failure::new(FailureKind::NeedsForce, message));
        }
        // A log that starts later than the source's lacks records, and none can be put before it.
        let holds = |seen: &&Comparison| {
            !seen.refutes() && seen.has_overlap(log) && log.start <= seen.source.start
        };
        let to = seen.filter(holds).map_or(Offset(0), |seen| seen.common_end);
        let to = to.min(vouched.cut).min(log.end);
        let end = if vouched.is_on_source && !has_grown { vouched.cut } else { log.end };
        let range = OffsetRange { start: to.max(log.start), end: end.min(log.end) };
        let discarded = Some(range).filter(|range| range.start < range.end);
        // The cleaner may have removed records below the cut for the sake of those that go now.
        Ok(Self { to, discarded, all_replicas: log.end > Offset(0), may_recopy: true })
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct LocalLog {
    pub start: Offset,
    pub end: Offset,
    pub leader_epoch: LeaderEpoch,
}

/// What the source shows of the place where, by their epochs, two logs part.
#[derive(Debug, Clone)]
pub(crate) struct Comparison {
    pub common_end: Offset,
    /// The source's offsets, from its log start to its high watermark.
    pub source: Range<Offset>,
    /// The source's batch before `common_end` is not ours.
    pub differs: bool,
}

impl Comparison {
    fn refutes(&self) -> bool {
        self.differs || self.common_end > self.source.end
    }

    /// Returns whether both logs still hold an offset that they share.
    fn has_overlap(&self, log: LocalLog) -> bool {
        self.source.start.max(log.start) < self.common_end
    }
}

/// What is known of how a log that was here before relates to the source's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Basis {
    /// The source copied it from here, up to the cut, and took over.
    Failback(MirrorCut),
    /// It was copied from the source, up to the cut.
    Restart(MirrorCut),
    Scratch,
}

impl Basis {
    /// Chooses the newest of both sides' records. Each copy's epochs run ahead of its source's, so
    /// that is the one with the later epoch.
    pub fn choose(partition: i32, ours: &[MirrorCut], theirs: &[MirrorCut]) -> Self {
        let find = |cuts: &[MirrorCut]| {
            cuts.binary_search_by_key(&partition, |cut| cut.partition).ok().map(|at| cuts[at])
        };
        match (find(ours), find(theirs)) {
            (Some(ours), Some(theirs)) if theirs.stop_epoch < ours.stop_epoch => {
                Self::Restart(ours)
            }
            (_, Some(theirs)) => Self::Failback(theirs),
            (Some(ours), None) => Self::Restart(ours),
            (None, None) => Self::Scratch,
        }
    }

    pub fn cut(&self) -> Option<MirrorCut> {
        match *self {
            Self::Failback(cut) | Self::Restart(cut) => Some(cut),
            Self::Scratch => None,
        }
    }

    /// Drops a cut that no longer describes the log. `epoch` is that of the log's last batch, and
    /// `marker` its control batch just before the cut's `sealed_end`, if it has one there.
    pub fn unless_spent(
        self,
        log_start: Offset,
        epoch: LeaderEpoch,
        marker: Option<Control>,
    ) -> Self {
        let Some(cut) = self.cut() else { return self };
        let is_trimmed = log_start >= cut.sealed_end;
        let is_spent = match self {
            // If that failback has happened and its mirror was deleted, what follows the cut was
            // written here since. Only a log that has mirrored the source can have reached its
            // epochs. A stop that wrote a reset raised the epoch by one, which elections may too.
            Self::Failback(_) => {
                let may_have_reset = is_trimmed || marker == Some(Control::MirrorPidReset);
                epoch >= cut.stop_epoch.after_switch()
                    || (epoch > cut.stop_epoch + 1 && may_have_reset)
            }
            // A later start may have cut the stop's markers, and been stopped before it had a cut
            // to record. Their offsets may then hold records.
            _ => cut.sealed_end > cut.offset && marker.is_none() && !is_trimmed,
        };
        if is_spent { Self::Scratch } else { self }
    }

    /// Epochs cannot tell a re-created topic from the one that was copied, and what a start kept
    /// of another log would fail it again.
    pub fn held_against(self, seen: &Comparison, log: LocalLog, force: bool) -> Self {
        // No record that both hold is left to compare, so a fresh copy gives nothing up.
        let is_unproven = force && !seen.has_overlap(log);
        if seen.refutes() || is_unproven { Self::Scratch } else { self }
    }

    /// The two logs are equal below `common_end`.
    pub fn rewind(self, common_end: Offset, log: LocalLog, force: bool) -> Result<Rewind, Failure> {
        let to = self
            .cut()
            .map_or(Offset(0), |cut| common_end.clamp(Offset(0), cut.offset.max(Offset(0))));
        let to = to.min(log.end);
        let range = OffsetRange { start: to.max(log.start), end: log.end };
        let mut discarded = Some(range).filter(|range| range.start < range.end);
        let (all_replicas, objection) = match self {
            // Past the cut, the source has only epochs that are later than the stop's.
            Self::Failback(cut) => (log.leader_epoch > cut.stop_epoch, None),
            Self::Restart(cut) if to >= cut.offset && log.end <= cut.sealed_end => {
                discarded = None;
                (true, None)
            }
            Self::Restart(_) => (true, Some("the source does not have them")),
            Self::Scratch => {
                (log.end > Offset(0), Some("nothing shows that they match the source's"))
            }
        };
        if let (Some(range), Some(objection), false) = (discarded, objection, force) {
            let message = format!(
                "The start would destroy offsets {range} here: {objection}. To give them up, start \
                 the topic with --force."
            );
            return Err(Failure::new(FailureKind::NeedsForce, message));
        }
        Ok(Rewind { to, discarded, all_replicas, may_recopy: false })
    }
}

/// Finds by leader epochs where two logs part: at `limit` or before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Search {
    pub limit: Offset,
    /// The epoch to ask the source about.
    pub epoch: LeaderEpoch,
}

impl Search {
    /// Takes the source's answer: its newest epoch that is no later, and where that ends. `ours`
    /// answers the same of the local log. Returns whether to ask again, about an earlier epoch.
    pub fn narrow(
        &mut self,
        (epoch, end): (LeaderEpoch, Offset),
        ours: impl FnOnce(LeaderEpoch) -> (LeaderEpoch, Offset),
    ) -> bool {
        let epoch = epoch.min(self.epoch);
        let (own_epoch, own_end) = ours(epoch);
        self.limit = self.limit.min(end).min(own_end);
        self.epoch = own_epoch;
        own_epoch < epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(offset: i64, stop_epoch: i32) -> MirrorCut {
        MirrorCut {
            offset: Offset(offset),
            sealed_end: Offset(offset + 2),
            stop_epoch: LeaderEpoch(stop_epoch),
            ..MirrorCut::default()
        }
    }

    /// Returns where it cuts, how many offsets it reports, and whether it waits for all replicas.
    fn rewind(basis: Basis, common: i64, end: i64, force: bool) -> Option<(i64, i64, bool)> {
        let log = LocalLog { start: Offset(0), end: Offset(end), leader_epoch: LeaderEpoch(12) };
        let rewind = basis.rewind(Offset(common), log, force).ok()?;
        let count = rewind.discarded.map_or(0, |range| range.end - range.start);
        Some((rewind.to.0, count, rewind.all_replicas))
    }

    #[test]
    fn the_newest_record_wins() {
        let (old, new) = (cut(5, 10), cut(9, 21));
        assert_eq!(Basis::choose(0, &[old], &[new]), Basis::Failback(new));
        assert_eq!(Basis::choose(0, &[new], &[old]), Basis::Restart(new));
        assert_eq!(Basis::choose(1, &[new], &[old]), Basis::Scratch);
    }

    #[test]
    fn a_cut_counts_only_while_it_describes_the_log() {
        let counts = |basis: Basis, start, epoch, has_reset: bool| {
            let marker = has_reset.then_some(Control::MirrorPidReset);
            basis.unless_spent(Offset(start), LeaderEpoch(epoch), marker) == basis
        };
        let (failback, restart) = (Basis::Failback(cut(10, 20)), Basis::Restart(cut(10, 20)));
        assert!(counts(failback, 0, 21, true) && counts(failback, 0, 30, false));
        assert!(!counts(failback, 0, 30, true) && !counts(failback, 12, 30, false));
        assert!(counts(restart, 0, 21, true) && counts(restart, 12, 21, false));
        assert!(!counts(restart, 0, 21, false));

        let unmarked = MirrorCut { sealed_end: Offset(10), ..cut(10, 20) };
        assert!(counts(Basis::Restart(unmarked), 0, 50_020, false));
        assert!(counts(Basis::Failback(unmarked), 0, 50_019, false));
        assert!(!counts(Basis::Failback(unmarked), 0, 100_020, false));
    }

    #[test]
    fn only_a_failback_cuts_records_unasked() {
        assert_eq!(rewind(Basis::Failback(cut(10, 20)), 99, 15, false), Some((10, 5, false)));
        assert_eq!(rewind(Basis::Failback(cut(10, 11)), 8, 15, false), Some((8, 7, true)));
        let restart = Basis::Restart(cut(10, 11));
        assert_eq!(rewind(restart, 10, 12, false), Some((10, 0, true)));
        assert_eq!([rewind(restart, 10, 13, false), rewind(restart, 9, 12, false)], [None; 2]);
        assert_eq!(rewind(restart, 10, 13, true), Some((10, 3, true)));
        assert_eq!(rewind(Basis::Scratch, 5, 5, false), None);
        assert_eq!(rewind(Basis::Scratch, 5, 5, true), Some((0, 5, true)));
        assert_eq!(rewind(Basis::Scratch, 0, 0, false), Some((0, 0, false)));
    }

    #[test]
    fn nothing_is_kept_of_a_log_that_the_source_refutes() {
        let log = LocalLog { start: Offset(0), end: Offset(12), leader_epoch: LeaderEpoch(12) };
        let keeps = |start, end, differs, force| {
            let source = Offset(start)..Offset(end);
            let seen = Comparison { common_end: Offset(10), source, differs };
            Basis::Restart(cut(10, 11)).held_against(&seen, log, force) != Basis::Scratch
        };
        assert!(keeps(0, 10, false, true) && keeps(10, 20, false, false));
        assert!(!keeps(0, 20, true, false), "another batch");
        assert!(!keeps(0, 9, false, false), "a shorter log");
        assert!(!keeps(10, 20, false, true), "nothing to compare");
    }

    #[test]
    fn a_record_that_comes_after_the_callers_look_is_cut_only_by_force() {
        let vouched = VouchedLog { cut: Offset(10), end: Offset(15), is_on_source: true };
        let source = Offset(0)..Offset(20);
        let seen = Comparison { common_end: Offset(10), source, differs: false };
        let rewind = |end, force| {
            let log = LocalLog { start: Offset(0), end: Offset(end), leader_epoch: LeaderEpoch(9) };
            let rewind = Rewind::vouched(vouched, Some(&seen), log, force).ok()?;
            Some((rewind.to.0, rewind.discarded.map(|range| (range.start.0, range.end.0))))
        };
        assert_eq!(rewind(15, false), Some((10, None)));
        assert_eq!(rewind(16, false), None);
        assert_eq!(rewind(16, true), Some((10, Some((10, 16)))));
    }

    #[test]
    fn a_search_goes_on_while_the_sources_epoch_is_unknown_here() {
        // Each epoch is listed with its end. Both sides won an election that the other never heard
        // of.
        let (ours, theirs) = ([(1, 10), (3, 20), (5, 30)], [(1, 7), (2, 15), (4, 25), (6, 40)]);
        let end_of = |log: &[(i32, i64)], asked: LeaderEpoch| {
            let (epoch, end) = log.iter().rfind(|(epoch, _)| *epoch <= asked.0).unwrap();
            (LeaderEpoch(*epoch), Offset(*end))
        };
        let mut search = Search { limit: Offset(30), epoch: LeaderEpoch(5) };
        let mut asked = vec![search.epoch.0];
        while search.narrow(end_of(&theirs, search.epoch), |epoch| end_of(&ours, epoch)) {
            asked.push(search.epoch.0);
        }
        assert_eq!((search.limit, asked), (Offset(7), vec![5, 3, 1]));
    }
}

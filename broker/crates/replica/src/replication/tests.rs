use std::time::{Duration, Instant};

use ferry_metadata::IsrChange;
use ferry_metadata::records::Partition;
use ferry_wire::{LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;

use super::*;

const MAX_LAG: Duration = Duration::from_secs(30);

/// Broker 1 leads replicas 1, 2 and 3 from offset 10, with a minimum ISR of two.
struct Term {
    leader: Leader,
    now: Instant,
    end: Offset,
}

impl Term {
    fn with_isr(isr: &[i32]) -> Self {
        let (replicas, isr) =
            ([1, 2, 3].map(NodeId).into(), isr.iter().copied().map(NodeId).collect());
        let (now, end) = (Instant::now(), Offset(10));
        Self {
            leader: Leader::new(
                Partition { replicas, isr, leader: NodeId(1), ..Partition::default() },
                2,
                MAX_LAG,
                end,
                now,
            ),
            now,
            end,
        }
    }

    fn fetch(&mut self, id: i32, offset: i64) {
        let fetch = FollowerFetch {
            follower: NodeId(id),
            broker_epoch: Some(5),
            is_active: true,
            offset: Offset(offset),
        };
        self.leader.fetched(fetch, self.end, self.now).unwrap();
    }

    fn committed(&self) -> Option<i64> {
        self.leader.committed(self.end, self.now).map(|offset| offset.0)
    }

    fn propose(&mut self) -> Option<IsrChange> {
        self.leader.propose(Offset(self.committed().unwrap_or(0)), self.end, self.now)
    }

    fn accept(&mut self, change: &IsrChange) {
        let (isr, partition_epoch) =
            (change.isr.iter().map(|(id, _)| *id).collect(), change.partition_epoch + 1);
        let partition = Partition { isr, partition_epoch, ..self.leader.partition().clone() };
        self.leader.update(partition, 2, self.end, self.now);
    }
}

fn members(change: &IsrChange) -> Vec<i32> {
    change.isr.iter().map(|(id, _)| id.0).collect()
}

#[test]
fn a_laggard_holds_the_watermark_until_the_controller_agrees_to_drop_it() {
    let mut term = Term::with_isr(&[1, 2, 3]);
    term.fetch(2, 10);
    assert_eq!(term.committed(), None);
    term.fetch(3, 4);
    term.now += 2 * MAX_LAG;
    let change = term.propose().unwrap();
    assert_eq!((members(&change), term.committed(), term.propose()), (vec![1, 2], Some(4), None));
    term.accept(&change);
    assert_eq!(term.committed(), Some(10));
}

#[test]
fn nothing_commits_below_the_minimum() {
    let term = Term::with_isr(&[1]);
    assert_eq!((term.leader.has_enough_replicas(), term.committed()), (false, None));
}

#[test]
fn a_follower_that_keeps_pace_is_in_sync_though_never_level() {
    let mut term = Term::with_isr(&[1, 2]);
    for offset in 10..100 {
        term.end = Offset(offset + 1);
        term.now += Duration::from_secs(5);
        term.fetch(2, offset);
        assert_eq!(term.propose(), None);
    }
}

#[test]
fn a_replica_joins_only_from_the_start_of_the_epoch() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(2, 5);
    term.fetch(3, 9);
    assert_eq!(term.propose(), None, "the last leader may have committed offset 9");
    term.fetch(3, 10);
    assert_eq!(members(&term.propose().unwrap()), [1, 2, 3]);
}

#[test]
fn a_join_of_unknown_outcome_counts_until_it_is_voided() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(2, 10);
    term.fetch(3, 10);
    let join = term.propose().unwrap();
    term.end = Offset(20);
    term.now += Duration::from_secs(5);
    term.fetch(2, 20);
    term.leader.failed(&join, None);
    assert_eq!((term.committed(), term.propose()), (Some(10), Some(join.clone())));
    term.leader.failed(&join, Some(ResponseError::IneligibleReplica));
    let void = term.propose().unwrap();
    assert_eq!((members(&void), term.committed()), (vec![1, 2], None));
    term.accept(&void);
    assert_eq!(term.committed(), Some(20));
}

#[test]
fn a_refused_join_counts_too_since_a_copy_of_it_may_follow() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(2, 10);
    term.fetch(3, 10);
    let join = term.propose().unwrap();
    term.leader.failed(&join, Some(ResponseError::IneligibleReplica));
    term.end = Offset(20);
    term.fetch(2, 20);
    assert_eq!((term.committed(), members(&term.propose().unwrap())), (None, vec![1, 2]));
}

#[test]
fn a_new_epoch_forgets_the_followers_but_not_the_writes_that_wait() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(2, 10);
    let later = Partition { leader_epoch: LeaderEpoch(2), ..term.leader.partition().clone() };
    term.leader.update(later.clone(), 2, term.end, term.now);
    assert_eq!((term.committed(), term.leader.has_led_since(LeaderEpoch(0))), (None, true));
    let after_following = Leader::new(later, 2, MAX_LAG, term.end, term.now);
    assert!(!after_following.has_led_since(LeaderEpoch(0)));
}

#[test]
fn a_late_fetch_from_before_a_restart_is_refused() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(3, 0);
    let late = FollowerFetch {
        follower: NodeId(3),
        broker_epoch: Some(4),
        is_active: true,
        offset: Offset(10),
    };
    assert_eq!(
        term.leader.fetched(late, term.end, term.now),
        Err(ResponseError::NotLeaderOrFollower)
    );
}

#[test]
fn a_follower_cuts_to_the_shorter_end_of_the_shared_epoch() {
    assert_eq!(
        after_divergence(Offset(7), Some(Offset(5)), Offset(9)),
        Realignment::TruncateTo(Offset(5))
    );
    assert_eq!(after_divergence(Offset(7), None, Offset(9)), Realignment::TruncateTo(Offset(7)));
    assert_eq!(
        after_out_of_range(Offset(4)..Offset(8), Offset(2)),
        Some(Realignment::RestartAt(Offset(4)))
    );
    assert_eq!(after_out_of_range(Offset(4)..Offset(8), Offset(6)), None);
}

#[test]
fn a_log_is_not_replicated_while_a_replica_could_join_without_its_end() {
    let mut term = Term::with_isr(&[1, 2]);
    term.fetch(3, 10);
    term.end = Offset(12);
    term.fetch(2, 12);
    let is_replicated = |term: &Term| {
        term.leader.has_replicated(Offset(term.committed().unwrap()), term.end, false)
    };
    assert!(term.leader.has_joiner(Offset(10), term.now) && !is_replicated(&term));
    term.fetch(3, 12);
    assert!(is_replicated(&term));
}

#[test]
fn only_an_empty_log_that_may_lead_needs_no_epoch() {
    let leader = Term::with_isr(&[1, 2]).leader;
    let doubts = |id, start| leader.doubts(NodeId(id), Offset(start)..Offset(8));
    assert_eq!([doubts(2, 8), doubts(2, 7), doubts(3, 8)], [false, true, true]);

    let (mut leader, end) = (leader.clone(), Offset(8));
    let fetch =
        FollowerFetch { follower: NodeId(3), broker_epoch: None, is_active: true, offset: end };
    leader.fetched(fetch, end, Instant::now()).unwrap();
    assert!(!leader.doubts(NodeId(3), end..end), "it may be joining the ISR by now");
}

#[test]
fn a_mirrors_truncation_voids_the_writes_that_still_wait() {
    let Term { mut leader, now, end } = Term::with_isr(&[1, 2]);
    assert!(leader.keeps_writes_of(LeaderEpoch(0)));
    leader.about_to_truncate();
    leader.update(
        Partition { leader_epoch: LeaderEpoch(1), ..leader.partition().clone() },
        2,
        end,
        now,
    );
    assert_eq!([0, 1].map(|epoch| leader.keeps_writes_of(LeaderEpoch(epoch))), [false, true]);
}

#[test]
fn a_follower_that_ends_inside_the_leaders_first_batch_starts_again_there() {
    let repair = |base, start| after_overlap(Offset(base), Offset(start), Offset(17));
    assert_eq!(repair(16, 17), Some(Realignment::RestartAt(Offset(17))));
    assert_eq!([repair(17, 17), repair(16, 0)], [None; 2]);
}

use proptest::prelude::*;

use super::*;
use crate::coordinator::shard::StateShard;
use crate::protocol::failure::RetryPolicy;
use crate::protocol::state::StateKey;

const RETRY: RetryPolicy = RetryPolicy {
    initial_backoff: Duration::from_millis(100),
    max_backoff: Duration::from_secs(1),
    max_attempts: 3,
};

/// A partition's surroundings, with a driver that does each step at once.
struct World {
    lifecycle: Lifecycle,
    facts: Facts,
    shard: StateShard,
    now: Instant,
    source_start: Offset,
    source_epoch: LeaderEpoch,
    /// What the first alignment, and a search for a divergence, will find.
    rewind: Option<Rewind>,
    common_end: Option<Offset>,
    /// A replica outside the ISR has not truncated yet.
    straggler: bool,
    copied_epoch: LeaderEpoch,
    is_log_broken: bool,
    released: Option<MirrorCut>,
    fetching: bool,
    /// The offset and epoch of each ABORT marker of a stop in the log.
    aborts: Vec<(Offset, LeaderEpoch)>,
    states: Vec<MirrorState>,
}

impl World {
    fn new(on_trim: OnTrim) -> Self {
        let facts = Facts {
            sync_term: None,
            awaits_conclusion: false,
            run: Offset(1),
            desired: DesiredState::Mirroring,
            held: true,
            is_switched: false,
            recoveries: 0,
            leader_epoch: LeaderEpoch(0),
            log_end: Offset(0),
            is_compacted: false,
            on_trim,
            follow_unclean: false,
            retry: RETRY,
        };
        Self {
            lifecycle: Lifecycle::default(),
            facts,
            shard: StateShard::default(),
            now: Instant::now(),
            source_start: Offset(0),
            source_epoch: LeaderEpoch(25),
            rewind: None,
            common_end: None,
            straggler: false,
            copied_epoch: LeaderEpoch::NONE,
            is_log_broken: false,
            released: None,
            fetching: false,
            aborts: Vec::new(),
            states: Vec::new(),
        }
    }

    fn copying(on_trim: OnTrim) -> Self {
        let mut world = Self::new(on_trim);
        world.settle();
        world.facts.log_end = Offset(50);
        world
    }

    fn step(&mut self) -> bool {
        let Some(step) = self.lifecycle.next(&self.facts, self.now, 0.5) else { return false };
        let event = self.perform(step);
        let moved = event != Event::Waiting;
        self.lifecycle.on(event, self.now);
        assert!(self.facts.held || !self.fetching, "writable and fetching at once");
        moved
    }

    fn perform(&mut self, step: Step) -> Event {
        match step {
            Step::Load => Event::Loaded(self.shard.read(&StateKey::default()).cloned()),
            Step::Store(state) => {
                assert_legal(self.states.last().copied().unwrap_or_default(), state.state);
                let decision = self.shard.write(&[(StateKey::default(), state.clone())]);
                assert_eq!(decision.answer, [true]);
                decision.replay_into(&mut self.shard).unwrap();
                self.states.push(state.state);
                Event::Stored(state)
            }
            Step::Align { first } => Event::Aligned {
                source_start: self.source_start,
                source_epoch: self.source_epoch,
                rewind: self.rewind.filter(|_| first),
            },
            Step::Locate => Event::Located(self.common_end),
            Step::Truncate { to, .. } => {
                assert!(self.facts.held && !self.fetching);
                self.facts.log_end = self.facts.log_end.min(to);
                Event::Truncated(self.facts.leader_epoch)
            }
            Step::AwaitReplicas { all } if all && self.straggler => Event::Waiting,
            Step::AwaitReplicas { .. } => Event::Replicated,
            Step::RaiseEpoch(epoch) => {
                self.facts.leader_epoch = epoch;
                Event::Decided
            }
            Step::StartFetching { origin } => {
                assert!(self.aborts.is_empty(), "fetching into a sealed log");
                self.facts.log_end = self.facts.log_end.max(origin);
                self.fetching = true;
                Event::FetchingStarted
            }
            Step::StopFetching => {
                self.fetching = false;
                Event::FetchingStopped
            }
            Step::MeasureCut { .. } if self.is_log_broken => {
                Event::Halted(Halt::failed(FailureKind::Destination, "full"))
            }
            Step::MeasureCut { stop_epoch, .. } => {
                assert!(!self.fetching);
                let marker = self.aborts.iter().find(|(_, epoch)| *epoch > stop_epoch);
                let offset = marker.map_or(self.facts.log_end, |(offset, _)| *offset);
                Event::CutMeasured { offset, epoch: self.copied_epoch }
            }
            Step::Seal { .. } => {
                assert!(self.facts.held && !self.fetching);
                let cut = self.facts.log_end;
                if self.aborts.last().is_none_or(|(offset, _)| *offset + 1 != cut) {
                    self.aborts.push((cut, self.facts.leader_epoch));
                    self.facts.log_end = cut + 1;
                }
                Event::Sealed
            }
            Step::Release { cut } => {
                self.released = cut;
                self.facts.held = false;
                Event::Decided
            }
        }
    }

    fn settle(&mut self) {
        assert!((0..50).any(|_| !self.step()), "the lifecycle never comes to rest");
    }

    fn report(&mut self, event: Event) {
        self.lifecycle.on(event, self.now);
        self.settle();
    }

    fn fail(&mut self, kind: FailureKind) {
        self.report(Event::Halted(Halt::failed(kind, "cause")));
    }

    fn crash(&mut self) {
        self.lifecycle = Lifecycle::default();
        self.fetching = false;
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.settle();
    }

    fn want(&mut self, desired: DesiredState) {
        self.facts.desired = desired;
        self.settle();
    }

    fn describe(&self) -> MirroredPartition {
        self.lifecycle.describe(0, &self.facts)
    }
}

fn assert_legal(from: MirrorState, to: MirrorState) {
    use MirrorState::*;
    let sources: &[_] = match to {
        _ if from == to => return,
        LogAlignment => &[Unknown, Failed],
        EpochFencing => &[LogAlignment, Mirroring, Failed],
        Mirroring => &[LogAlignment, EpochFencing, UleRecovery, Paused, Failed],
        UleRecovery => &[Mirroring, Failed],
        Pausing => &[Mirroring],
        Paused => &[Pausing],
        Stopping => return assert_ne!(from, Stopped),
        Stopped => &[Stopping],
        Failed => &[LogAlignment, EpochFencing, Mirroring, UleRecovery, Stopping],
        Unknown => &[],
    };
    assert!(sources.contains(&from), "{from} to {to}");
}

fn range(start: i64, end: i64) -> OffsetRange {
    OffsetRange { start: Offset(start), end: Offset(end) }
}

#[test]
fn a_copy_aligns_fences_fetches_and_stops() {
    use MirrorState::*;
    let mut world = World::copying(OnTrim::Fail);
    assert!(world.fetching);
    assert_eq!(world.facts.leader_epoch, LeaderEpoch(35));
    world.want(DesiredState::Stopped);
    assert_eq!(world.states, [LogAlignment, EpochFencing, Mirroring, Stopping, Stopped]);
    assert_eq!(world.aborts, [(Offset(50), LeaderEpoch(35).after_stop())]);
    assert_eq!((world.describe().state, world.describe().cut_offset), (Stopped, Offset(50)));
}

#[test]
fn a_source_election_moves_the_epoch_before_fetching_goes_on() {
    let mut world = World::copying(OnTrim::Fail);
    world.report(Event::Halted(Halt::SourceEpoch(LeaderEpoch(33))));
    assert_eq!((world.facts.leader_epoch, world.fetching), (LeaderEpoch(43), true));
    world.report(Event::Halted(Halt::SourceEpoch(LeaderEpoch(i32::MAX))));
    assert_eq!(world.describe().failure, FailureKind::CorruptData);
}

#[test]
fn retries_back_off_until_the_limit_and_a_good_fetch_aborts_them() {
    let mut world = World::copying(OnTrim::Fail);
    world.fail(FailureKind::SourceUnavailable);
    world.wait(101);
    world.report(Event::Fetched);
    assert_eq!((world.describe().retry_attempt, world.describe().error_message), (0, None));
    for backoff in [100, 200, 400] {
        world.fail(FailureKind::SourceUnavailable);
        world.wait(backoff - 1);
        assert!(!world.fetching && !world.describe().needs_operator);
        world.wait(2);
        assert!(world.fetching);
    }
    world.fail(FailureKind::SourceUnavailable);
    world.wait(60_000);
    assert!(!world.fetching && world.describe().needs_operator);
    assert!(world.describe().error_message.unwrap().contains("--recover"));
}

#[test]
fn a_lasting_failure_survives_a_restart_and_yields_to_a_stop() {
    let mut world = World::copying(OnTrim::Fail);
    world.fail(FailureKind::Diverged);
    world.crash();
    world.wait(60_000);
    assert!(!world.fetching && world.describe().needs_operator);
    world.facts.desired = DesiredState::Stopped;
    assert_eq!(world.describe().state, MirrorState::Stopping);
    world.settle();
    assert_eq!(world.describe().state, MirrorState::Stopped);
}

#[test]
fn a_source_trimmed_before_the_start_loses_nothing() {
    let mut world = World::new(OnTrim::Fail);
    world.source_start = Offset(70);
    world.settle();
    assert_eq!((world.facts.log_end, world.describe().lost_ranges), (Offset(70), vec![]));
}

#[test]
fn a_trim_fails_with_the_log_untouched_until_a_recovery() {
    let mut world = World::copying(OnTrim::Fail);
    world.report(Event::Halted(Halt::Trimmed(Offset(80))));
    assert!(world.describe().error_message.unwrap().contains("offsets 50 to 79"));
    assert_eq!(world.facts.log_end, Offset(50));
    world.source_start = Offset(90);
    world.facts.recoveries = 1;
    world.settle();
    assert_eq!((world.fetching, world.describe().lost_ranges), (true, vec![range(50, 90)]));
}

#[test]
fn followed_trims_are_all_accounted_for_in_bounded_room() {
    let mut world = World::copying(OnTrim::Follow);
    for round in 1..=40 {
        world.report(Event::Halted(Halt::Trimmed(Offset(round * 100))));
        world.facts.log_end = Offset(round * 100 + 50);
    }
    let lost = world.describe().lost_ranges;
    assert_eq!((lost.len(), lost[0], lost[15]), (16, range(50, 2500), range(3950, 4000)));
}

#[test]
fn a_pause_keeps_the_partition_held_and_a_resume_needs_no_alignment() {
    use MirrorState::*;
    let mut world = World::copying(OnTrim::Fail);
    world.want(DesiredState::Paused);
    assert!(!world.fetching && world.facts.held);
    world.want(DesiredState::Mirroring);
    assert_eq!(world.states[3..], [Pausing, Paused, Mirroring]);
}

#[test]
fn each_leader_of_a_stop_measures_its_own_cut() {
    for log_end in [Offset(40), Offset(60)] {
        let mut world = World::copying(OnTrim::Fail);
        world.facts.desired = DesiredState::Stopped;
        while world.states.last() != Some(&MirrorState::Stopping) {
            world.step();
        }
        world.crash();
        world.facts.log_end = log_end;
        world.facts.leader_epoch = LeaderEpoch(36);
        world.settle();
        assert_eq!((world.describe().cut_offset, world.aborts[0].0), (log_end, log_end));
        assert_eq!(world.released.unwrap().sealed_end, log_end + 1);
    }
}

#[test]
fn a_new_leader_fences_the_old_one_before_it_fetches() {
    let mut world = World::copying(OnTrim::Fail);
    let mut late = world.shard.read(&StateKey::default()).cloned().unwrap();
    world.crash();
    world.facts.leader_epoch = world.facts.leader_epoch + 1;
    world.settle();
    assert!(world.fetching);
    late.state_epoch += 1;
    assert_eq!(world.shard.write(&[(StateKey::default(), late)]).answer, [false]);
}

#[test]
fn a_divergence_fails_untouched_until_it_may_be_followed_by_every_replica() {
    let mut world = World::copying(OnTrim::Fail);
    world.common_end = Some(Offset(30));
    world.straggler = true;
    world.fail(FailureKind::Diverged);
    assert!(world.describe().error_message.unwrap().contains("lost offsets 30 to 49"));
    assert_eq!(world.facts.log_end, Offset(50));

    world.facts.follow_unclean = true;
    world.facts.recoveries = 1;
    world.settle();
    world.fail(FailureKind::Diverged);
    // The next leader has not truncated yet.
    world.crash();
    world.facts.log_end = Offset(50);
    world.settle();
    assert_eq!((world.describe().state, world.fetching), (MirrorState::UleRecovery, false));
    assert_eq!(world.facts.log_end, Offset(30));
    world.straggler = false;
    world.settle();
    assert_eq!((world.fetching, world.describe().truncated_ranges), (true, vec![range(30, 50)]));
}

#[test]
fn a_stop_in_the_middle_of_a_recovery_records_its_cut() {
    let mut world = World::copying(OnTrim::Fail);
    world.common_end = Some(Offset(30));
    world.straggler = true;
    world.facts.follow_unclean = true;
    world.fail(FailureKind::Diverged);
    world.want(DesiredState::Stopped);
    assert_eq!(world.released.map(|cut| cut.offset), Some(Offset(30)));
}

#[test]
fn a_stop_that_cannot_measure_its_cut_fails_and_waits() {
    let mut world = World::copying(OnTrim::Fail);
    world.is_log_broken = true;
    world.facts.desired = DesiredState::Stopped;
    world.settle();
    assert_eq!((world.describe().state, world.facts.held), (MirrorState::Failed, true));
    world.is_log_broken = false;
    world.wait(200);
    assert_eq!(world.released.map(|cut| cut.offset), Some(Offset(50)));
}

#[test]
fn a_failback_cuts_once_and_a_stop_before_it_leaves_no_record() {
    let rewind = Rewind {
        to: Offset(30),
        discarded: Some(range(30, 50)),
        all_replicas: false,
        may_recopy: false,
    };
    let start = || {
        let mut world = World::new(OnTrim::Fail);
        world.rewind = Some(rewind);
        world.facts.log_end = Offset(50);
        world.straggler = true;
        world
    };
    let mut world = start();
    world.settle();
    assert_eq!((world.fetching, world.facts.log_end), (true, Offset(30)));
    world.facts.log_end = Offset(70);
    world.crash();
    world.settle();
    assert_eq!((world.facts.log_end, world.describe().truncated_ranges.len()), (Offset(70), 1));

    let mut world = start();
    world.want(DesiredState::Stopped);
    assert_eq!((world.facts.held, world.released), (false, None));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1279),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_history_ends_in_one_reset_at_the_cut(
        history in proptest::collection::vec(0..16u8, 0..120),
        stop_at in 0..120usize,
    ) {
        let mut world = World::new(OnTrim::Follow);
        for (index, happening) in history.into_iter().enumerate() {
            let halt = |world: &mut World, halt| world.lifecycle.on(Event::Halted(halt), world.now);
            let end = world.facts.log_end;
            match happening {
                _ if index == stop_at => world.facts.desired = DesiredState::Stopped,
                0 => world.crash(),
                1 if index < stop_at => world.facts.desired = DesiredState::Paused,
                2 if index < stop_at => world.facts.desired = DesiredState::Mirroring,
                // As a cursor does, since a new leader has not heard of the source's epoch.
                3 if world.fetching && world.facts.leader_epoch <= world.source_epoch => {
                    halt(&mut world, Halt::SourceEpoch(LeaderEpoch(25)));
                }
                3 if world.fetching => {
                    world.facts.log_end = end + 10;
                    world.copied_epoch = world.source_epoch;
                }
                4 if world.fetching => halt(&mut world, Halt::Trimmed(end + 5)),
                5 if world.fetching => {
                    halt(&mut world, Halt::failed(FailureKind::SourceUnavailable, "down"));
                }
                6 => world.lifecycle.on(Event::Interrupted, world.now),
                7 => world.now += Duration::from_secs(2),
                _ => drop(world.step()),
            }
        }
        world.facts.desired = DesiredState::Stopped;
        world.wait(2_000);
        let described = world.describe();
        prop_assert_eq!(described.state, MirrorState::Stopped);
        prop_assert_eq!(world.aborts.len(), 1);
        prop_assert_eq!(world.aborts[0].0, described.cut_offset);
        prop_assert!(world.aborts[0].1 >= described.cut_epoch.after_stop());
    }
}

use ferry_wire::{ProducerEpoch, Timestamp};

use super::Outcome::{Abort, Commit};
use super::Protocol::{Classic, EpochPerTransaction as Bumping};
use super::entry::LAST_EPOCH;
use super::*;
use ResponseError::*;

const ID: &str = "payments";
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
pub(super) const CONFIG: TransactionConfig = TransactionConfig {
    max_timeout: Duration::from_secs(900),
    id_expiration: Duration::from_secs(7 * 24 * 3600),
};

/// Drives a shard as the broker does, with a log in memory.
pub(super) struct Driver {
    pub shard: TransactionShard,
    pub log: Vec<Record>,
    pub markers: Vec<Markers>,
    pub now: Now,
    next_id: i64,
}

impl Driver {
    pub fn new() -> Self {
        let shard = TransactionShard::new(CONFIG);
        Self { shard, log: Vec::new(), markers: Vec::new(), now: Now::read(), next_id: 100 }
    }

    /// Starts with an id that is already at an epoch.
    pub fn at_epoch(id: &str, epoch: ProducerEpoch) -> (Self, Producer) {
        let mut driver = Self::new();
        let producer = Producer { id: ProducerId(7), epoch };
        let decision =
            driver.shard.write(id, TransactionMetadata::empty(producer, TIMEOUT), driver.now);
        driver.apply(decision);
        (driver, producer)
    }

    pub fn apply<T>(&mut self, decision: Decision<TransactionShard, T>) -> T {
        decision.replay_into(&mut self.shard).unwrap();
        self.log.extend(decision.records);
        self.markers.extend(decision.actions);
        decision.answer
    }

    fn decide<T>(
        &mut self,
        decide: impl Fn(&mut TransactionShard, Option<ProducerId>, Now) -> Decided<T>,
    ) -> Result<T, ResponseError> {
        let mut decided = decide(&mut self.shard, None, self.now);
        if matches!(decided, Err(Refusal::NeedsProducerId)) {
            self.next_id += 1;
            decided = decide(&mut self.shard, Some(ProducerId(self.next_id)), self.now);
        }
        match decided {
            Ok(decision) => Ok(self.apply(decision)),
            Err(Refusal::Error(error)) => Err(error.kind),
            Err(Refusal::NeedsProducerId) => panic!("it was given one"),
        }
    }

    pub fn init(&mut self, current: Option<Producer>) -> Result<Producer, ResponseError> {
        let timeout = TIMEOUT.as_millis() as i32;
        self.decide(|shard, id, now| shard.init_producer(ID, timeout, current, id, now))?
            .map_err(|error| error.kind)
    }

    pub fn add(&mut self, producer: Producer, index: i32) -> Result<(), ResponseError> {
        self.decide(|shard, _, now| {
            shard.add_partitions(ID, producer, &[partition(index)], Classic, now)
        })
    }

    pub fn verify(&self, producer: Producer, index: i32) -> Result<(), ResponseError> {
        self.shard.verify_partition(ID, producer, &partition(index)).map_err(|error| error.kind)
    }

    pub fn end(
        &mut self,
        producer: Producer,
        outcome: Outcome,
        protocol: Protocol,
    ) -> Result<Producer, ResponseError> {
        self.decide(|shard, id, now| {
            shard.end_transaction(ID, producer, outcome, protocol, id, now)
        })
    }

    /// Reports the one outstanding set of markers as written.
    pub fn complete(&mut self) -> Markers {
        let [markers] = std::mem::take(&mut self.markers).try_into().unwrap();
        let decision = self.shard.markers_written(&markers, self.now);
        self.apply(decision);
        markers
    }

    pub fn advance(&mut self, by: Duration) {
        self.now = self.now + by;
        while self.shard.next_deadline().is_some_and(|at| at <= self.now.instant) {
            let decision = self.shard.tick(self.now);
            self.apply(decision);
        }
    }

    pub fn restart(&mut self) {
        self.shard = TransactionShard::new(CONFIG);
        self.markers.clear();
        self.log.iter().for_each(|record| self.shard.replay(record, None).unwrap());
        let decision = self.shard.loaded(self.now);
        self.apply(decision);
    }

    pub fn entry(&self) -> Option<&TransactionMetadata> {
        self.shard.get(ID)
    }

    fn state(&self) -> State {
        self.entry().unwrap().state
    }
}

pub(super) fn partition(index: i32) -> TopicPartition {
    TopicPartition::new("orders", index)
}

pub(super) fn started_at(epoch: ProducerEpoch) -> (Driver, Producer) {
    Driver::at_epoch(ID, epoch)
}

fn open_at(epoch: ProducerEpoch) -> (Driver, Producer) {
    let (mut driver, producer) = started_at(epoch);
    driver.add(producer, 0).unwrap();
    (driver, producer)
}

fn open() -> (Driver, Producer) {
    open_at(ProducerEpoch(5))
}

#[test]
fn a_classic_commit_keeps_the_epoch_and_may_be_repeated() {
    let (mut driver, producer) = open();
    driver.add(producer, 1).unwrap();
    assert_eq!(driver.end(producer, Commit, Classic), Ok(producer));
    assert_eq!(driver.end(producer, Commit, Classic), Err(ConcurrentTransactions));
    assert_eq!(driver.end(producer, Abort, Classic), Err(InvalidTxnState));
    assert_eq!(driver.add(producer, 2), Err(ConcurrentTransactions));
    assert_eq!(driver.init(None), Err(ConcurrentTransactions));
    let markers = driver.complete();
    assert_eq!((markers.producer, markers.outcome), (producer, Commit));
    assert_eq!(markers.partitions, [partition(0), partition(1)]);
    assert_eq!(driver.end(producer, Commit, Classic), Ok(producer));
    assert_eq!(driver.end(producer, Abort, Classic), Err(InvalidTxnState));
    assert!(driver.markers.is_empty());
}

#[test]
fn a_bumping_commit_marks_with_the_next_epoch_and_may_be_repeated() {
    let (mut driver, producer) = open();
    let next = driver.end(producer, Commit, Bumping).unwrap();
    assert_eq!(next, producer.bumped());
    assert_eq!(driver.add(next, 0), Err(ConcurrentTransactions));
    assert_eq!(driver.end(next, Abort, Bumping), Err(ConcurrentTransactions));
    assert_eq!(driver.complete().producer, next);
    driver.restart();
    assert_eq!(driver.end(producer, Commit, Bumping), Ok(next));
    assert_eq!(driver.end(producer, Abort, Bumping), Err(InvalidTxnState));
    assert_eq!(driver.add(producer, 0), Err(ProducerFenced));
    driver.add(next, 0).unwrap();
    assert_eq!(driver.end(producer, Commit, Bumping), Err(ProducerFenced));
}

#[test]
fn with_nothing_open_only_a_bumping_abort_succeeds() {
    let (mut driver, producer) = started_at(ProducerEpoch(0));
    for (outcome, protocol) in [(Commit, Classic), (Abort, Classic), (Commit, Bumping)] {
        assert_eq!(driver.end(producer, outcome, protocol), Err(InvalidTxnState));
    }
    assert_eq!(driver.end(producer, Abort, Bumping), Ok(producer.bumped()));
    assert_eq!(driver.complete().partitions, []);
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one() {
    let (mut driver, old) = open();
    assert_eq!(driver.init(None), Err(ConcurrentTransactions));
    let markers = driver.complete();
    assert_eq!((markers.producer, markers.outcome), (old.bumped(), Abort));
    let new = driver.init(None).unwrap();
    assert_eq!(new, old.bumped().bumped());
    driver.add(new, 1).unwrap();
    for zombie in [old, old.bumped()] {
        assert_eq!(driver.add(zombie, 0), Err(ProducerFenced));
        assert_eq!(driver.end(zombie, Commit, Classic), Err(ProducerFenced));
        assert_eq!(driver.end(zombie, Abort, Bumping), Err(ProducerFenced));
        assert_eq!(driver.init(Some(zombie)), Err(ProducerFenced));
    }
    assert_eq!(driver.state(), State::Ongoing);
}

#[test]
fn a_producer_bumps_its_own_epoch_once_however_often_it_asks() {
    let (mut driver, producer) = started_at(ProducerEpoch(3));
    for _ in 0..3 {
        assert_eq!(driver.init(Some(producer)), Ok(producer.bumped()));
    }
    driver.init(None).unwrap();
    assert_eq!(driver.init(Some(producer)), Err(ProducerFenced));
    assert_eq!(driver.init(Some(producer.bumped())), Err(ProducerFenced));
}

#[test]
fn a_producer_from_another_cluster_gets_a_fresh_id() {
    let mut driver = Driver::new();
    let migrated = Producer::new(4000, 12);
    assert_eq!(driver.add(migrated, 0), Err(InvalidProducerIdMapping));
    assert_eq!(driver.init(Some(migrated)), Ok(Producer::new(101, 0)));
    assert_eq!(driver.add(migrated, 0), Err(InvalidProducerIdMapping));
}

#[test]
fn init_moves_to_a_new_id_when_epochs_run_out() {
    let (mut driver, last) = started_at(LAST_EPOCH);
    assert_eq!(driver.init(Some(last)), Ok(Producer::new(101, 0)));
    assert_eq!(driver.init(Some(last)), Ok(Producer::new(101, 0)));

    let (mut driver, last) = open_at(LAST_EPOCH);
    assert_eq!(driver.init(None), Err(ConcurrentTransactions));
    assert_eq!(driver.complete().producer.epoch, ProducerEpoch(i16::MAX));
    assert_eq!(driver.add(last.bumped(), 0), Err(ProducerFenced));
    assert_eq!(driver.init(None), Ok(Producer::new(101, 0)));
    assert_eq!(driver.init(Some(last)), Err(ProducerFenced));
}

#[test]
fn a_commit_at_the_last_epoch_marks_with_the_old_id_and_answers_with_a_new_one() {
    let (mut driver, last) = open_at(LAST_EPOCH);
    let next = driver.end(last, Commit, Bumping).unwrap();
    assert_eq!(next, Producer::new(101, 0));
    assert_eq!(driver.add(next, 0), Err(ConcurrentTransactions));
    driver.restart();
    assert_eq!(driver.complete().producer, last.bumped());
    assert_eq!(driver.end(last, Commit, Bumping), Ok(next));
    assert_eq!(driver.add(next, 0), Ok(()));
}

#[test]
fn a_time_out_at_the_last_epoch_never_hands_out_the_fencing_epoch() {
    let (mut driver, last) = open_at(LAST_EPOCH);
    driver.advance(TIMEOUT);
    driver.complete();
    for _ in 0..2 {
        assert_eq!(driver.end(last, Abort, Bumping), Ok(Producer::new(101, 0)));
    }
}

#[test]
fn the_time_out_runs_from_the_first_partition_and_across_a_restart() {
    let (mut driver, producer) = open();
    driver.advance(TIMEOUT / 2);
    driver.add(producer, 1).unwrap();
    driver.restart();
    driver.advance(TIMEOUT / 2 - Duration::from_millis(1));
    assert_eq!(driver.state(), State::Ongoing);
    driver.advance(Duration::from_millis(1));
    assert_eq!(driver.complete().outcome, Abort);
    assert_eq!(driver.end(producer, Commit, Classic), Err(ProducerFenced));
    assert_eq!(driver.end(producer, Commit, Bumping), Err(InvalidTxnState));
    assert_eq!(driver.init(Some(producer)), Ok(producer.bumped()));
}

#[test]
fn a_jump_of_the_wall_clock_aborts_nothing() {
    let (mut driver, producer) = open();
    driver.now.wall = Timestamp(driver.now.wall.0 + 3_600_000);
    driver.add(producer, 1).unwrap();
    driver.advance(TIMEOUT / 2);
    assert_eq!(driver.state(), State::Ongoing);
}

#[test]
fn an_idle_id_expires_but_an_ending_one_does_not() {
    let (mut driver, producer) = open();
    driver.end(producer, Commit, Classic).unwrap();
    driver.advance(CONFIG.id_expiration * 2);
    driver.complete();
    driver.advance(CONFIG.id_expiration - Duration::from_millis(1));
    assert_eq!(driver.state(), State::Complete(Commit));
    driver.advance(Duration::from_millis(1));
    driver.restart();
    assert_eq!((driver.entry(), driver.shard.next_deadline()), (None, None));
    assert_eq!(driver.add(producer, 0), Err(InvalidProducerIdMapping));
}

#[test]
fn many_expiries_are_spread_over_batches() {
    let mut driver = Driver::new();
    for index in 0..100 {
        let id = format!("{index:032000}");
        driver
            .decide(|shard, unused, now| shard.init_producer(&id, 1, None, unused, now))
            .unwrap()
            .unwrap();
    }
    let first = driver.shard.tick(driver.now + CONFIG.id_expiration);
    assert_eq!(first.records.len(), 9);
    driver.apply(first);
    driver.advance(CONFIG.id_expiration);
    assert_eq!(driver.shard.entries().count(), 0);
}

#[test]
fn only_added_partitions_verify_and_adding_twice_writes_once() {
    let (mut driver, producer) = open();
    let written = driver.log.len();
    driver.add(producer, 0).unwrap();
    assert_eq!(driver.log.len(), written);
    assert_eq!(driver.verify(producer, 0), Ok(()));
    assert_eq!(driver.verify(producer, 1), Err(TransactionAbortable));
    driver.end(producer, Abort, Classic).unwrap();
    assert_eq!(driver.verify(producer, 0), Err(ConcurrentTransactions));
    driver.complete();
    assert_eq!(driver.verify(producer, 0), Err(TransactionAbortable));
}

#[test]
fn bad_ids_and_time_outs_are_refused() {
    let mut driver = Driver::new();
    let long = "x".repeat(32768);
    for (id, timeout, error) in [
        ("", 1000, InvalidRequest),
        (&long, 1000, InvalidRequest),
        (ID, 0, InvalidTransactionTimeout),
        (ID, -1, InvalidTransactionTimeout),
        (ID, 900_001, InvalidTransactionTimeout),
    ] {
        assert_eq!(
            driver.decide(|shard, unused, now| shard.init_producer(id, timeout, None, unused, now)),
            Err(error)
        );
    }
    assert!(driver.log.is_empty());
}

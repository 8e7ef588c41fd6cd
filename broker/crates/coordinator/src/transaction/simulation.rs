//! Rival producers, lost replies, late requests, time-outs and crashes, from seeds.
//!
//! Whatever happens, each transaction must end wholly committed or wholly aborted, as its producer
//! was told, and no partition may be left with an open one.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::{ProducerEpoch, ProducerId};
use kafka_protocol::ResponseError::ConcurrentTransactions;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::entry::LAST_EPOCH;
use super::tests::{Driver, TIMEOUT, started_at};
use super::{Outcome, Producer, Protocol};

const PARTITIONS: i32 = 3;

/// One application-level transaction.
type Work = u32;

#[derive(Default)]
struct Partition {
    epochs: BTreeMap<ProducerId, ProducerEpoch>,
    open: BTreeMap<ProducerId, BTreeSet<Work>>,
}

#[derive(Clone, Copy)]
struct Client {
    producer: Option<Producer>,
    work: Work,
    wrote: bool,
    /// An EndTxn that got no final answer must be repeated before anything else.
    ending: Option<Outcome>,
}

struct World {
    random: StdRng,
    protocol: Protocol,
    driver: Driver,
    partitions: BTreeMap<i32, Partition>,
    clients: [Client; 2],
    /// Copies of earlier states of clients, whose requests are still in the network.
    delayed: Vec<Client>,
    next_work: Work,
    /// How many partitions of the ending transaction have their marker.
    marked: usize,
    outcomes: BTreeMap<Work, Outcome>,
    told: BTreeMap<Work, Outcome>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let client = |work| Client { producer: None, work, wrote: false, ending: None };
        Self {
            protocol: [Protocol::Classic, Protocol::EpochPerTransaction][seed as usize % 2],
            driver: started_at(LAST_EPOCH + -random.random_range(0..12)).0,
            random,
            partitions: BTreeMap::new(),
            clients: [client(0), client(1)],
            delayed: Vec::new(),
            next_work: 2,
            marked: 0,
            outcomes: BTreeMap::new(),
            told: BTreeMap::new(),
        }
    }

    fn step(&mut self) {
        match self.random.random_range(0..100) {
            0..50 => self.client_acts(0),
            50..53 => self.client_acts(1),
            53..85 => self.write_one_marker(),
            85..92 => self.late_request(),
            92..96 => self.driver.advance(TIMEOUT / 3),
            _ => self.crash(self.driver.log.len()),
        }
    }

    fn client_acts(&mut self, index: usize) {
        let mut client = self.clients[index];
        let before = self.driver.log.len();
        if client.producer.is_some()
            && client.ending.is_none()
            && client.wrote
            && self.random.random_bool(0.4)
        {
            client.ending =
                Some(if self.random.random_bool(0.7) { Outcome::Commit } else { Outcome::Abort });
        }
        self.delayed.push(client);
        let reply = match (client.producer, client.ending) {
            (None, _) => self.driver.init(None),
            (Some(producer), Some(outcome)) => self.driver.end(producer, outcome, self.protocol),
            (Some(producer), None) if !client.wrote && self.random.random_bool(0.1) => {
                self.driver.init(Some(producer))
            }
            (Some(producer), None) => {
                // Kafka's clients give up on a producer whose write is fenced.
                match self.write(producer, client.work) {
                    Some(true) => client.wrote = true,
                    Some(false) => client = self.with_new_work(None),
                    None => {}
                }
                self.clients[index] = client;
                return;
            }
        };
        match self.random.random_range(0..10) {
            0 => self.crash(before),
            1 => {} // The reply is lost.
            _ if reply == Err(ConcurrentTransactions) => {}
            _ => {
                assert!(reply.iter().all(|producer| producer.is_usable()));
                self.told.extend(
                    client.ending.filter(|_| reply.is_ok()).map(|outcome| (client.work, outcome)),
                );
                client = self.with_new_work(reply.ok());
            }
        }
        self.clients[index] = client;
    }

    fn with_new_work(&mut self, producer: Option<Producer>) -> Client {
        self.next_work += 1;
        Client { producer, work: self.next_work, wrote: false, ending: None }
    }

    /// Returns whether the write was stored; `None` if it should be tried again.
    fn write(&mut self, producer: Producer, work: Work) -> Option<bool> {
        let index = self.random.random_range(0..PARTITIONS);
        match self.driver.add(producer, index) {
            Ok(()) => assert_eq!(self.driver.verify(producer, index), Ok(())),
            Err(ConcurrentTransactions) => return None,
            Err(_) => return Some(false),
        }
        let partition = self.partitions.entry(index).or_default();
        let epoch = partition.epochs.insert(producer.id, producer.epoch);
        assert!(epoch <= Some(producer.epoch), "the coordinator admitted a fenced producer");
        partition.open.entry(producer.id).or_default().insert(work);
        Some(true)
    }

    /// Only the newer protocol promises that a late EndTxn cannot end a later transaction.
    fn late_request(&mut self) {
        if self.protocol == Protocol::Classic || self.delayed.is_empty() {
            return;
        }
        let recent = self.delayed.len().saturating_sub(8)..self.delayed.len();
        let client = self.delayed[self.random.random_range(recent)];
        if let (Some(producer), Some(outcome)) = (client.producer, client.ending) {
            // Nobody waits for the answer.
            let _ = self.driver.end(producer, outcome, self.protocol);
        }
    }

    fn write_one_marker(&mut self) {
        let Some(markers) = self.driver.markers.first().cloned() else { return };
        let Some(target) = markers.partitions.get(self.marked) else {
            self.marked = 0;
            self.driver.complete();
            return;
        };
        self.marked += 1;
        let partition = self.partitions.entry(target.partition).or_default();
        let epoch = partition.epochs.insert(markers.producer.id, markers.producer.epoch);
        assert!(epoch <= Some(markers.producer.epoch), "a partition would refuse the marker");
        for work in partition.open.remove(&markers.producer.id).unwrap_or_default() {
            let outcome = self.outcomes.entry(work).or_insert(markers.outcome);
            assert_eq!(*outcome, markers.outcome, "a transaction was torn");
        }
    }

    /// Keeps only the first `committed` records.
    fn crash(&mut self, committed: usize) {
        let before = (committed == self.driver.log.len()).then(|| self.driver.entry().cloned());
        self.driver.log.truncate(committed);
        self.driver.restart();
        self.marked = 0;
        assert!(before.is_none_or(|before| before.as_ref() == self.driver.entry()));
    }

    fn finish(&mut self) {
        self.driver.advance(TIMEOUT);
        while !self.driver.markers.is_empty() {
            self.write_one_marker();
        }
        assert!(self.partitions.values().all(|partition| partition.open.is_empty()), "one hangs");
        for (work, told) in &self.told {
            assert_eq!(self.outcomes.get(work), Some(told), "a producer was told a falsehood");
        }
    }
}

#[test]
fn transactions_stay_atomic_through_crashes_and_rivals() {
    let (mut commits, mut new_ids) = (0, 0);
    for seed in 0..100 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..600).for_each(|_| world.step());
        world.finish();
        commits += world.told.values().filter(|outcome| **outcome == Outcome::Commit).count();
        new_ids += usize::from(world.driver.entry().unwrap().previous_id.is_some());
    }
    assert!(commits > 600 && new_ids > 60, "too tame: {commits} commits, {new_ids} new ids");
}

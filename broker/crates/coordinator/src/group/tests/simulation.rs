//! Consumers of every kind share a group while answers get lost, consumers crash, the broker
//! restarts and the topic grows. No partition may ever have two readers.

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::group::embedded::{Assignment, Subscription};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    /// A classic consumer that gives up everything before it joins.
    Eager,
    /// A classic consumer that keeps reading, and joins again after it has given something up.
    Cooperative,
    /// The consumer protocol.
    Modern,
}

#[derive(Debug, Default)]
enum Phase {
    #[default]
    Outside,
    Joining(Ticket),
    Syncing(Ticket),
    Inside,
}

/// A consumer of topic "a".
#[derive(Debug)]
struct Consumer {
    kind: Kind,
    instance: Option<String>,
    phase: Phase,
    /// Its member id and its generation or epoch.
    identity: JoinGroupResponse,
    reading: BTreeSet<i32>,
}

impl Consumer {
    fn new(kind: Kind, instance: Option<String>) -> Self {
        let identity = JoinGroupResponse::default();
        Self { kind, instance, phase: Phase::Outside, identity, reading: BTreeSet::new() }
    }

    fn act(&mut self, bench: &mut Bench, answer_is_lost: bool) {
        if self.kind == Kind::Modern {
            return self.beat(bench, answer_is_lost);
        }
        let outcome = match self.phase {
            Phase::Outside => Ok(Phase::Joining(self.join(bench))),
            Phase::Inside => bench.heartbeat(&self.identity).map(|()| Phase::Inside),
            Phase::Joining(ticket) | Phase::Syncing(ticket) => {
                match bench.replies.remove(&ticket) {
                    None => return,
                    Some(_) if answer_is_lost => Ok(Phase::Outside),
                    Some(GroupReply::Join(response)) => self.take_generation(response, bench),
                    Some(GroupReply::Sync(response)) => self.take_assignment(&response),
                }
            }
        };
        self.phase = outcome.unwrap_or_else(|error| {
            match error {
                ResponseError::RebalanceInProgress => {}
                ResponseError::IllegalGeneration => self.reading.clear(),
                ResponseError::UnknownMemberId | ResponseError::FencedInstanceId => self.crash(),
                other => panic!("unexpected {other}"),
            }
            Phase::Outside
        });
    }

    fn crash(&mut self) {
        *self = Self::new(self.kind, self.instance.take());
    }

    fn join(&mut self, bench: &mut Bench) -> Ticket {
        if self.kind == Kind::Eager {
            self.reading.clear();
        }
        let owned = vec![("a".to_owned(), self.reading.iter().copied().collect())];
        let request = join_request(&self.identity.member_id)
            .with_group_instance_id(self.instance.as_ref().map(text))
            .with_protocols(vec![protocol("spread", &["a"], &owned)]);
        bench.join_at(&request, 9)
    }

    fn take_generation(
        &mut self,
        response: JoinGroupResponse,
        bench: &mut Bench,
    ) -> Result<Phase, ResponseError> {
        match error_of(response.error_code) {
            Some(ResponseError::MemberIdRequired) => {
                self.identity = response;
                return Ok(Phase::Outside);
            }
            Some(error) => return Err(error),
            None => {}
        }
        // As a leader: deal the partitions round, holding back those that another member owns.
        let owned = response.members.iter().map(|member| {
            let owned = Subscription::decode(&member.metadata).unwrap().owned;
            owned.into_iter().flat_map(|(_, partitions)| partitions).collect::<BTreeSet<_>>()
        });
        let owned: Vec<_> = owned.collect();
        let shares = response.members.iter().enumerate().map(|(index, member)| {
            let dealt = (0..bench.topics["a"].partitions).skip(index).step_by(owned.len());
            let free = dealt.filter(|it| {
                owned[index].contains(it) || !owned.iter().any(|other| other.contains(it))
            });
            (&*member.member_id, assignment(&free.collect::<Vec<_>>()))
        });
        let ticket = bench.sync(&response, &shares.collect::<Vec<_>>());
        self.identity = response;
        Ok(Phase::Syncing(ticket))
    }

    fn take_assignment(&mut self, response: &SyncGroupResponse) -> Result<Phase, ResponseError> {
        error_of(response.error_code).map_or(Ok(()), Err)?;
        let assigned = Assignment::decode(&response.assignment).unwrap().partitions;
        let assigned: BTreeSet<_> = assigned.into_iter().flat_map(|(_, it)| it).collect();
        let gave_up = !self.reading.is_subset(&assigned);
        self.reading = assigned;
        Ok(if gave_up { Phase::Outside } else { Phase::Inside })
    }

    /// Sends everything each time, as a client does after a lost answer.
    fn beat(&mut self, bench: &mut Bench, answer_is_lost: bool) {
        if self.identity.member_id.is_empty() {
            self.identity.member_id = text(format!("modern-{}", bench.ticket().0));
            self.identity.generation_id = 0;
        }
        let topic = TopicPartitions::default()
            .with_topic_id(bench.topics["a"].id.0)
            .with_partitions(self.reading.iter().copied().collect());
        let request = first_beat(&self.identity.member_id)
            .with_member_epoch(self.identity.generation_id)
            .with_instance_id(self.instance.as_ref().map(text))
            .with_topic_partitions(Some(
                (!self.reading.is_empty()).then_some(topic).into_iter().collect(),
            ));
        match bench.beat(&request) {
            _ if answer_is_lost => {}
            Ok(response) => {
                self.identity.generation_id = response.member_epoch;
                let topics = response.assignment.unwrap().topic_partitions;
                self.reading = topics.into_iter().flat_map(|topic| topic.partitions).collect();
            }
            Err(error) if error.kind == ResponseError::FencedMemberEpoch => {
                self.identity.generation_id = 0;
                self.reading.clear();
            }
            Err(_) => self.crash(),
        }
    }

    fn leave(&mut self, bench: &mut Bench) {
        let member_id = &*self.identity.member_id;
        match (self.kind, &self.instance) {
            (Kind::Modern, Some(instance)) => {
                _ = bench.beat(&beat(member_id, -2).with_instance_id(Some(text(instance))));
            }
            (Kind::Modern, None) => _ = bench.beat(&beat(member_id, -1)),
            (_, Some(_)) => {}
            (_, None) => _ = bench.leave(member_id, None),
        }
        self.crash();
    }
}

fn members(bench: &Bench) -> BTreeSet<String> {
    let classic = bench.shard.describe_classic(GROUP).into_iter().flat_map(|it| it.members);
    let modern = bench.shard.describe_consumer(GROUP).into_iter().flat_map(|it| it.members);
    let ids = classic.map(|it| it.member_id).chain(modern.map(|it| it.member_id));
    ids.map(|id| id.to_string()).collect()
}

/// A consumer that was thrown out may not know it yet. Its commits are refused, so it does not count.
fn partitions_being_read(bench: &Bench, consumers: &[Consumer]) -> Vec<i32> {
    let members = members(bench);
    let inside = consumers.iter().filter(|it| members.contains(&*it.identity.member_id));
    let mut partitions: Vec<_> = inside.flat_map(|it| it.reading.iter().copied()).collect();
    partitions.sort_unstable();
    partitions
}

fn assert_replay_gives_the_same(bench: &Bench, seed: u64) {
    let (live, replayed) = (&bench.shard, bench.replayed());
    let offsets = |shard: &GroupShard| shard.fetch_offsets(GROUP, None, None, false);
    assert_eq!(offsets(live), offsets(&replayed), "seed {seed}");
    assert_eq!(
        live.describe_consumer(GROUP).ok(),
        replayed.describe_consumer(GROUP).ok(),
        "seed {seed}"
    );
    if bench.listed().as_deref() == Some("classic Stable") {
        assert_eq!(live.describe_classic(GROUP), replayed.describe_classic(GROUP), "seed {seed}");
    }
}

fn simulate(seed: u64, kinds: &[Kind]) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut bench =
        Bench::with(|config| config.initial_rebalance_delay = SECOND * (seed % 2) as u32);
    let instance = |index| (index == 0).then(|| "host-0".to_owned());
    let mut consumers: Vec<_> =
        (0..4).map(|index| Consumer::new(kinds[0], instance(index))).collect();
    for step in 0..500 {
        let consumer = &mut consumers[rng.random_range(0..4)];
        match rng.random_range(0..200) {
            0 => consumer.crash(),
            1..=5 => {
                consumer.leave(&mut bench);
                consumer.kind = *kinds.choose(&mut rng).unwrap();
            }
            6 | 7 => {
                if rng.random() {
                    bench.compact();
                }
                assert_replay_gives_the_same(&bench, seed);
                bench.restart();
                let parked = consumers.iter_mut().filter(|it| !matches!(it.phase, Phase::Inside));
                parked.for_each(|consumer| consumer.phase = Phase::Outside);
            }
            8 => {
                bench.topics.get_mut("a").unwrap().partitions += 1;
                bench.publish_topics();
            }
            9..=13 => {
                let identity = &consumer.identity;
                _ = bench.commit(commit_by(&identity.member_id, identity.generation_id, step));
            }
            14..=39 => bench.wait(SECOND),
            roll => consumer.act(&mut bench, roll < 45),
        }
        let read = partitions_being_read(&bench, &consumers);
        assert!(read.is_sorted_by(|a, b| a < b), "seed {seed}, step {step}: {consumers:?}");
    }

    // Left in peace, the group comes to read everything. A real leader would notice a grown topic;
    // here a newcomer causes the rebalance.
    consumers.push(Consumer::new(kinds[0], None));
    for _ in 0..150 {
        consumers.iter_mut().for_each(|consumer| consumer.act(&mut bench, false));
        bench.wait(SECOND);
    }
    let all: Vec<_> = (0..bench.topics["a"].partitions).collect();
    assert_eq!(partitions_being_read(&bench, &consumers), all, "seed {seed}: {consumers:?}");
    assert_eq!(members(&bench).len(), consumers.len(), "seed {seed}");
    assert_replay_gives_the_same(&bench, seed);
}

const SEEDS: u64 = 25;

#[test]
fn classic_consumers() {
    (0..SEEDS).for_each(|seed| simulate(seed, &[Kind::Eager, Kind::Cooperative]));
}

#[test]
fn modern_consumers() {
    (0..SEEDS).for_each(|seed| simulate(seed, &[Kind::Modern]));
}

#[test]
fn consumers_that_change_protocol_back_and_forth() {
    (0..SEEDS).for_each(|seed| simulate(seed, &[Kind::Cooperative, Kind::Eager, Kind::Modern]));
}

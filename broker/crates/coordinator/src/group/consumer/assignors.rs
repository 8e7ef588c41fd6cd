//! Sharing out partitions among the members that subscribe to their topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferry_wire::TopicId;

use super::partitions::{Partition, Partitions};
use crate::group::Assignor;

/// How many topics, and how many partitions of each, one move looks at. It keeps huge groups quick.
const MAX_COUNTED: usize = 32;

#[derive(Debug, Clone)]
pub(super) struct Subscriber {
    /// The topics that the member subscribes to, with their partition counts.
    pub topics: BTreeMap<TopicId, i32>,
    pub previous: Arc<Partitions>,
}

/// For each topic and its size, the indexes of its subscribers.
type Audiences = BTreeMap<(TopicId, i32), Vec<usize>>;

/// Gives each partition of a subscribed topic to one subscriber, and answers for each in turn.
pub(super) fn assign(assignor: Assignor, subscribers: &[Subscriber]) -> Vec<Partitions> {
    let mut audiences = Audiences::new();
    for (member, subscriber) in subscribers.iter().enumerate() {
        for (topic, size) in &subscriber.topics {
            audiences.entry((*topic, *size)).or_default().push(member);
        }
    }
    match assignor {
        Assignor::Range => ranges(subscribers.len(), audiences),
        Assignor::Uniform => Uniform::keeping_previous(subscribers).complete(audiences),
    }
}

fn ranges(members: usize, audiences: Audiences) -> Vec<Partitions> {
    let mut shares = vec![Partitions::default(); members];
    for ((topic, size), audience) in audiences {
        let mut unassigned = (0..size).map(|partition| (topic, partition));
        for (served, member) in audience.iter().enumerate() {
            let quota = unassigned.len().div_ceil(audience.len() - served);
            shares[*member].0.extend(unassigned.by_ref().take(quota));
        }
    }
    shares
}

/// Members are indexes into `subscribers`.
struct Uniform<'a> {
    subscribers: &'a [Subscriber],
    shares: Vec<BTreeSet<Partition>>,
    /// Each member's share size, and the member.
    by_load: BTreeSet<(usize, usize)>,
    kept: BTreeSet<Partition>,
}

impl<'a> Uniform<'a> {
    fn keeping_previous(subscribers: &'a [Subscriber]) -> Self {
        let mut kept = BTreeSet::new();
        let shares = subscribers.iter().map(|subscriber| {
            let previous = subscriber.previous.0.iter().copied();
            let valid = previous.filter(|(topic, partition)| {
                subscriber.topics.get(topic).is_some_and(|size| (0..*size).contains(partition))
            });
            valid.filter(|partition| kept.insert(*partition)).collect::<BTreeSet<_>>()
        });
        let shares: Vec<_> = shares.collect();
        let by_load = shares.iter().map(BTreeSet::len).zip(0..).collect();
        Self { subscribers, shares, by_load, kept }
    }

    fn complete(mut self, audiences: Audiences) -> Vec<Partitions> {
        // Topics with few takers go first, while those still have room.
        let mut audiences: Vec<_> = audiences.into_iter().collect();
        audiences.sort_by_key(|(_, audience)| audience.len());
        for ((topic, size), _) in audiences {
            for partition in (0..size).map(|partition| (topic, partition)) {
                let mut lightest_first = self.by_load.iter().map(|(_, member)| *member);
                if !self.kept.contains(&partition)
                    && let Some(member) = lightest_first.find(|it| self.wants(*it, topic))
                {
                    self.edit(member, |share| share.insert(partition));
                }
            }
        }
        // Each move lowers the sum of the squared loads, so this ends.
        while self.level() {}
        self.shares.into_iter().map(Partitions).collect()
    }

    /// Moves partitions, always from the heaviest member that can give one away, to members
    /// lighter by two or more. Returns whether it moved any.
    fn level(&mut self) -> bool {
        let mut stuck = vec![false; self.shares.len()];
        let mut moved = false;
        while let Some(&(load, giver)) = self.by_load.iter().rfind(|(_, member)| !stuck[*member]) {
            let mut lighter = self.by_load.iter().take_while(|(other, _)| other + 2 <= load);
            match lighter.find_map(|&(_, taker)| Some((taker, self.gift(giver, taker)?))) {
                Some((taker, partition)) => {
                    self.edit(giver, |share| share.remove(&partition));
                    self.edit(taker, |share| share.insert(partition));
                    moved = true;
                }
                None => stuck[giver] = true,
            }
        }
        moved
    }

    /// Returns a partition of `giver` that `taker` subscribes to, from the topic of which the giver
    /// has the most to spare, so that no member ends up with all of one busy topic.
    fn gift(&self, giver: usize, taker: usize) -> Option<Partition> {
        let share = &self.shares[giver];
        let last_of_each_topic = std::iter::successors(share.last(), |(topic, _)| {
            share.range(..(*topic, i32::MIN)).next_back()
        });
        let count = |member: usize, topic| {
            let held = self.shares[member].range((topic, 0)..=(topic, i32::MAX));
            held.take(MAX_COUNTED).count().cast_signed()
        };
        (last_of_each_topic.copied().filter(|(topic, _)| self.wants(taker, *topic)))
            .take(MAX_COUNTED)
            .max_by_key(|(topic, _)| count(giver, *topic) - count(taker, *topic))
    }

    fn wants(&self, member: usize, topic: TopicId) -> bool {
        self.subscribers[member].topics.contains_key(&topic)
    }

    fn edit(&mut self, member: usize, change: impl FnOnce(&mut BTreeSet<Partition>) -> bool) {
        let share = &mut self.shares[member];
        self.by_load.remove(&(share.len(), member));
        change(share);
        self.by_load.insert((share.len(), member));
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};
    use uuid::Uuid;

    use super::*;

    fn topic(number: u128) -> TopicId {
        TopicId(Uuid::from_u128(number))
    }

    fn subscriber(topics: impl IntoIterator<Item = (TopicId, i32)>) -> Subscriber {
        Subscriber { topics: topics.into_iter().collect(), previous: Arc::default() }
    }

    fn remember(subscribers: &mut [Subscriber], shares: Vec<Partitions>) {
        for (subscriber, share) in subscribers.iter_mut().zip(shares) {
            subscriber.previous = Arc::new(share);
        }
    }

    fn assert_one_subscribed_owner_each(all: &[Subscriber], shares: &[Partitions]) {
        let topics: BTreeMap<_, _> = all.iter().flat_map(|it| it.topics.clone()).collect();
        let expected = topics.into_iter().flat_map(|(id, size)| (0..size).map(move |it| (id, it)));
        let mut assigned: Vec<_> = shares.iter().flat_map(|it| it.0.iter().copied()).collect();
        assigned.sort();
        assert_eq!(assigned, expected.collect::<Vec<_>>());
        for (subscriber, share) in all.iter().zip(shares) {
            assert!(share.0.iter().all(|(topic, _)| subscriber.topics.contains_key(topic)));
        }
    }

    #[test]
    fn range_keeps_co_partitioned_topics_together() {
        let subscribers = vec![subscriber([(topic(1), 5), (topic(2), 5)]); 3];
        let shares = assign(Assignor::Range, &subscribers);
        for (share, run) in shares.iter().zip([vec![0, 1], vec![2, 3], vec![4]]) {
            assert_eq!(share.by_topic(), [(topic(1), run.clone()), (topic(2), run)].into());
        }
    }

    #[test]
    fn any_subscriptions_are_served_and_uniform_cannot_be_improved_by_a_move() {
        for seed in 0..200 {
            let mut rng = StdRng::seed_from_u64(seed);
            let topics: Vec<_> = (1..6).map(|id| (topic(id), rng.random_range(1..12))).collect();
            let mut all = Vec::new();
            for _ in 0..6 {
                all.push(subscriber(topics.iter().copied().filter(|_| rng.random())));
                if rng.random_ratio(1, 4) {
                    all.remove(rng.random_range(0..all.len()));
                }
                assert_one_subscribed_owner_each(&all, &assign(Assignor::Range, &all));
                let shares = assign(Assignor::Uniform, &all);
                assert_one_subscribed_owner_each(&all, &shares);
                for (light, light_share) in all.iter().zip(&shares) {
                    let heavier = shares.iter().filter(|it| it.0.len() >= light_share.0.len() + 2);
                    let mut held = heavier.flat_map(|share| &share.0);
                    assert!(!held.any(|(id, _)| light.topics.contains_key(id)), "seed {seed}");
                }
                remember(&mut all, shares.clone());
                assert_eq!(assign(Assignor::Uniform, &all), shares, "seed {seed}");
            }
        }
    }

    #[test]
    fn uniform_moves_only_what_a_newcomer_gets() {
        let mut all = Vec::new();
        for members in 1..20 {
            all.push(subscriber([(topic(1), 10), (topic(2), 6), (topic(3), 31)]));
            let shares = assign(Assignor::Uniform, &all);
            for (subscriber, share) in all.iter().zip(&shares).take(members - 1) {
                assert!(share.0.is_subset(&subscriber.previous.0));
            }
            assert!(shares.iter().all(|share| matches!(share.0.len() - 47 / members, 0 | 1)));
            remember(&mut all, shares);
        }
    }

    #[test]
    fn uniform_gives_a_newcomer_some_of_each_topic() {
        let mut all = vec![subscriber([(topic(1), 6), (topic(2), 6)]); 2];
        let alone = assign(Assignor::Uniform, &all[..1]);
        remember(&mut all, alone);
        for share in assign(Assignor::Uniform, &all) {
            assert_eq!(share.by_topic().values().map(Vec::len).collect::<Vec<_>>(), [3, 3]);
        }
    }
}

//! Asks every broker for its metadata, and keeps the newest of what they say.
//!
//! One broker's word is not enough. A broker that is cut off from ZooKeeper or the controller goes
//! on answering from its last view, and as the leader it serves a high watermark that stands still.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::Cluster;
use super::metadata::{Metadata, Survey, TopicMetadata};
use crate::ClientError;

/// How long the other brokers are waited for once one has answered.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the broker at one address says.
struct View {
    address: String,
    survey: Survey,
}

impl Cluster {
    /// Makes one attempt, with one request for each broker. One topic's error does not hide the
    /// other topics. Each partition has the leader of the newest epoch that any broker reports.
    ///
    /// A silent broker holds up one call for two seconds, and no other until it answers again.
    pub async fn survey(&self, topics: Option<&[String]>) -> Result<Survey, ClientError> {
        let survey = merge(Box::pin(self.views(topics)).await?);
        self.remember(&survey.0);
        Ok(survey)
    }

    /// Returns at least one view, in the order of asking. A broker that fails to answer is left
    /// out.
    async fn views(&self, topics: Option<&[String]>) -> Result<Vec<View>, ClientError> {
        let first = self.any_connection().await?.address().to_owned();
        let mut to_ask = vec![first.clone()];
        to_ask.extend(self.cache.lock().brokers.values().cloned());
        let (mut asked, mut awaited) = (Vec::new(), BTreeSet::new());
        let (mut views, mut failure, mut deadline) = (Vec::new(), None, None);
        let mut answers = FuturesUnordered::new();
        loop {
            for address in to_ask.drain(..) {
                if asked.contains(&address) {
                    continue;
                }
                asked.push(address.clone());
                if self.is_awaited(&address) {
                    awaited.insert(address.clone());
                } else if !self.is_worth_a_try(&address) && address != first {
                    continue;
                }
                // A task of its own lets a late answer still show that the broker is back.
                let topics = topics.map(<[String]>::to_vec);
                answers.push(ferry_env::spawn(self.clone().ask_for_view(address, topics)));
            }
            let answer = match deadline {
                None => answers.next().await,
                Some(_) if awaited.is_empty() => None,
                Some(deadline) => timeout_at(deadline, answers.next()).await.unwrap_or(None),
            };
            let Some(Ok((address, outcome))) = answer else { break };
            awaited.remove(&address);
            match outcome {
                Ok(survey) => {
                    to_ask.extend(survey.0.brokers.values().map(|it| it.address.clone()));
                    // A stale view may lack every broker that knows better.
                    to_ask.extend(self.config.bootstrap_servers.iter().cloned());
                    views.push(View { address, survey });
                    let patience = PATIENCE.min(self.config.api_timeout / 2);
                    deadline.get_or_insert(Instant::now() + patience);
                }
                Err(error) if address == first => failure = Some(error),
                Err(_) => {}
            }
        }
        self.cache.lock().silent.extend(awaited.into_iter().map(|it| (it, Instant::now())));
        if views.is_empty() {
            return Err(failure.unwrap_or_else(|| self.timed_out(Some(&first))));
        }
        views.sort_by_key(|view| asked.iter().position(|address| *address == view.address));
        Ok(views)
    }

    fn is_awaited(&self, address: &str) -> bool {
        !self.cache.lock().silent.contains_key(address)
    }

    /// Keeps requests and attempts to connect from piling up before a silent broker.
    fn is_worth_a_try(&self, address: &str) -> bool {
        let cache = &mut *self.cache.lock();
        let tried_at = cache.silent.get_mut(address).filter(|at| at.elapsed() >= PATIENCE);
        tried_at.map(|at| *at = Instant::now()).is_some()
    }

    async fn ask_for_view(
        self,
        address: String,
        topics: Option<Vec<String>>,
    ) -> (String, Result<Survey, ClientError>) {
        let ask = async {
            let connection = self.connection(&address).await?;
            self.metadata_from(&connection, topics.as_deref()).await
        };
        let outcome = ask.await;
        if outcome.is_ok() {
            self.cache.lock().silent.remove(&address);
        }
        (address, outcome)
    }
}

impl View {
    fn lists(&self, address: &str) -> bool {
        self.survey.0.brokers.values().any(|broker| broker.address == address)
    }
}

/// The first view decides which cluster this is.
fn merge(mut views: Vec<View>) -> Survey {
    let cluster_id = views[0].survey.0.cluster_id.clone();
    views.retain(|view| view.survey.0.cluster_id == cluster_id);
    // A broker has been cut off if one that it counts as a member no longer counts it as one. Its
    // epochs may be those of a topic that was deleted since, so they must not compete.
    let is_cut_off = |view: &&View| {
        let is_omitted = |other: &View| view.lists(&other.address) && !other.lists(&view.address);
        view.lists(&view.address) && views.iter().any(is_omitted)
    };
    let cut_off: Vec<_> = views.iter().filter(is_cut_off).map(|it| it.address.clone()).collect();
    // A bootstrap address may be another name for such a broker.
    let is_stale = |view: &View| {
        let is_alias = !view.lists(&view.address) && cut_off.iter().any(|it| view.lists(it));
        is_alias || cut_off.contains(&view.address)
    };
    if !views.iter().all(is_stale) {
        views.retain(|view| !is_stale(view));
    }
    let (mut metadata, mut errors) = views.remove(0).survey;
    for View { survey: (other, other_errors), .. } in views {
        absorb(&mut metadata, other);
        for (topic, error) in other_errors {
            errors.entry(topic).or_insert(error);
        }
    }
    errors.retain(|topic, _| !metadata.topics.contains_key(topic));
    (metadata, errors)
}

/// A broker, a topic or a partition exists if either view has it.
fn absorb(metadata: &mut Metadata, other: Metadata) {
    metadata.controller = metadata.controller.or(other.controller);
    metadata.reliable_epochs &= other.reliable_epochs;
    for (id, broker) in other.brokers {
        metadata.brokers.entry(id).or_insert(broker);
    }
    for (name, topic) in other.topics {
        match metadata.topics.entry(name) {
            Entry::Vacant(new) => drop(new.insert(topic)),
            Entry::Occupied(known) => absorb_topic(known.into_mut(), topic),
        }
    }
}

fn absorb_topic(topic: &mut TopicMetadata, other: TopicMetadata) {
    // The epochs of two topics say nothing of which is newer.
    if topic.id.zip(other.id).is_some_and(|(ours, theirs)| ours != theirs) {
        return;
    }
    for (index, partition) in other.partitions.into_iter().enumerate() {
        match topic.partitions.get_mut(index) {
            Some(known) if partition.leader_epoch > known.leader_epoch => *known = partition,
            Some(_) => {}
            None => topic.partitions.push(partition),
        }
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::{LeaderEpoch, NodeId};

    use super::*;
    use crate::{BrokerMetadata, PartitionMetadata};

    /// Broker N has the address "N". Topic "t" has one partition, with this leader and epoch.
    fn view(address: &str, brokers: &[i32], partition: Option<(i32, i32)>) -> View {
        let broker = |id: &i32| (NodeId(*id), BrokerMetadata { address: id.to_string() });
        let topic = partition.map(|(leader, epoch)| {
            let (leader, leader_epoch) = (Some(NodeId(leader)), Some(LeaderEpoch(epoch)));
            let partitions = vec![PartitionMetadata { leader, leader_epoch, ..Default::default() }];
            ("t".to_owned(), TopicMetadata { partitions, ..Default::default() })
        });
        let metadata = Metadata {
            brokers: brokers.iter().map(broker).collect(),
            topics: topic.into_iter().collect(),
            ..Metadata::default()
        };
        View { address: address.into(), survey: (metadata, Default::default()) }
    }

    fn leader<const N: usize>(views: [View; N]) -> Option<i32> {
        Some(merge(views.into()).0.topics.get("t")?.partitions[0].leader?.0)
    }

    #[test]
    fn the_newest_epoch_wins_in_any_order() {
        let (old, new) = (|| view("0", &[0, 1], Some((0, 4))), || view("1", &[0, 1], Some((1, 5))));
        assert_eq!([leader([old(), new()]), leader([new(), old()])], [Some(1); 2]);
        assert_eq!(leader([view("0", &[0, 1], None), new()]), Some(1), "a new topic");
        let (alone, other) = (view("0", &[0], Some((0, 4))), view("1", &[1], Some((1, 5))));
        assert_eq!(leader([alone, other]), Some(1), "neither knows the other");
    }

    #[test]
    fn a_broker_that_was_cut_off_has_no_say_under_any_name() {
        let stale = |address| view(address, &[0, 1], Some((0, 4)));
        let recreated = view("1", &[1], Some((1, 0)));
        assert_eq!(leader([stale("alias"), stale("0"), recreated]), Some(1));
        assert_eq!(leader([stale("0"), view("1", &[1], None)]), None, "a deleted topic");
    }

    #[test]
    fn another_cluster_has_no_say() {
        let mut foreign = view("1", &[1], Some((1, 9)));
        foreign.survey.0.cluster_id = "other".into();
        assert_eq!(leader([view("0", &[0, 1], Some((0, 4))), foreign]), Some(0));
    }
}

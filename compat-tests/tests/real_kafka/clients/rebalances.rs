//! Members come and go, and the group reads and commits each record once.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use ferry_client::Cluster;
use ferry_compat_tests::Client;
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::messages::ListGroupsRequest;

use super::driver::{Driver, Protocol};
use super::history::History;

const PARTITIONS: i32 = 4;
const ALL: usize = PARTITIONS as usize;
const HALF: usize = ALL / 2;
/// Records for each partition in one round.
const ROUND: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    Dynamic,
    Static,
}

pub async fn check(
    client: &Client,
    driver: &mut Driver,
    protocol: Protocol,
    membership: Membership,
) -> Result<()> {
    let name = format!("{protocol}-{membership:?}");
    client.create_topic(&name, PARTITIONS, &[]).await?;
    let cluster = client.cluster()?;
    let mut group = Group { cluster, driver, name, protocol, membership, written: BTreeMap::new() };

    group.write_round().await?;
    group.join("a", "a").await?;
    group.settle(&[("a", ALL)]).await?;

    group.join("b", "b").await?;
    group.settle(&[("a", HALF), ("b", HALF)]).await?;
    let history = group.history();
    let revoked = BTreeSet::from_iter(history.revoked_from("a"));
    match protocol {
        Protocol::Eager => assert_eq!(revoked.len(), ALL, "{history:?}"),
        Protocol::Cooperative | Protocol::Consumer => assert_eq!(revoked, history.owned_by("b")),
    }
    group.write_round().await?;
    group.settle(&[("a", HALF), ("b", HALF)]).await?;

    match membership {
        Membership::Dynamic => hand_over(&mut group).await,
        Membership::Static => roll(&mut group).await,
    }
}

/// The leader leaves and the other takes over. Then a newcomer resumes the empty group.
async fn hand_over(group: &mut Group<'_>) -> Result<()> {
    group.leave("a").await?;
    group.settle(&[("b", ALL)]).await?;
    group.write_round().await?;
    group.settle(&[("b", ALL)]).await?;

    group.leave("b").await?;
    group.driver.until("an empty group", async || group.check_listed_as("Empty").await).await?;
    group.write_round().await?;
    group.join("c", "c").await?;
    group.settle(&[("c", ALL)]).await?;
    group.leave("c").await
}

/// Each instance in turn goes away and comes back to its partitions, and the other never notices.
async fn roll(group: &mut Group<'_>) -> Result<()> {
    for (instance, successor, other) in [("b", "b2", "a"), ("a", "a2", "b2")] {
        let before = group.history();
        group.leave(instance).await?;
        group.write_round().await?;
        group.join(successor, instance).await?;
        group.settle(&[(successor, HALF), (other, HALF)]).await?;

        let after = group.history();
        assert_eq!(after.owned_by(successor), before.owned_by(instance), "{}", group.name);
        assert_eq!(after.revoked_from(other), before.revoked_from(other), "{}", group.name);
    }
    group.leave("a2").await?;
    group.leave("b2").await
}

struct Group<'a> {
    cluster: Cluster,
    driver: &'a mut Driver,
    /// Its topic's too.
    name: String,
    protocol: Protocol,
    membership: Membership,
    written: BTreeMap<i32, Vec<String>>,
}

impl Group<'_> {
    async fn join(&mut self, member: &str, instance: &str) -> Result<()> {
        let instance = if self.membership == Membership::Static { instance } else { "-" };
        let Self { name, protocol, .. } = &self;
        let command = format!("join {name}/{member} {name} {name} {protocol} {instance}");
        self.driver.command(&command).await.map(drop)
    }

    async fn leave(&mut self, member: &str) -> Result<()> {
        self.driver.command(&format!("leave {}/{member}", self.name)).await.map(drop)
    }

    async fn write_round(&mut self) -> Result<()> {
        for number in 0..PARTITIONS {
            let written = self.written.entry(number).or_default();
            let places = written.len()..written.len() + ROUND;
            let values: Vec<_> = places.clone().map(|place| format!("{number}-{place}")).collect();
            let partition = TopicPartition::new(self.name.as_str(), number);
            let offsets = self.driver.send(&partition, &values).await?;
            assert_eq!(offsets, Vec::from_iter(places.map(|place| Offset(place as i64))));
            written.extend(values);
        }
        Ok(())
    }

    fn history(&self) -> History {
        History::replay(&self.name, &self.driver.events())
    }

    /// Waits until each member has its share of the partitions and all that was written is
    /// committed, by when each record must have been read once.
    async fn settle(&self, shares: &[(&str, usize)]) -> Result<()> {
        let settled = async || {
            let history = self.history();
            for &(member, share) in shares {
                ensure!(history.owned_by(member).len() == share, "{history:?}");
            }
            self.check_listed_as("Stable").await?;
            self.check_all_committed().await
        };
        self.driver.until(&format!("{} to settle at {shares:?}", self.name), settled).await?;
        assert_eq!(self.history().read, self.written, "{}", self.name);
        Ok(())
    }

    async fn check_listed_as(&self, state: &str) -> Result<()> {
        let groups = self.cluster.send(&ListGroupsRequest::default()).await?.groups;
        let listed = groups.iter().find(|group| group.group_id.as_str() == self.name);
        let listed = listed.context("the group is not listed")?;
        // A client that falls back to the classic protocol does so silently.
        let kind = if self.protocol == Protocol::Consumer { "consumer" } else { "classic" };
        assert_eq!(listed.group_type.as_str(), kind, "{}", self.name);
        ensure!(listed.group_state.as_str() == state, "the group is {}", listed.group_state);
        Ok(())
    }

    async fn check_all_committed(&self) -> Result<()> {
        let groups =
            self.cluster.committed_offsets(std::slice::from_ref(&self.name)).await.all()?;
        let committed = groups.values().flatten().map(|(of, at)| (of.partition, at.offset.0));
        let ends = self.written.iter().map(|(&number, values)| (number, values.len() as i64));
        ensure!(committed.eq(ends), "{groups:?}");
        Ok(())
    }
}

//! Gathers the account's facts, at a fixed number of requests for each broker. It changes nothing.

mod access;
mod contents;
mod identity;
mod mirror_back;
pub mod preflight;
mod progress;
pub mod rollback;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use ferry_wire::TopicPartition;

use super::cluster::Cluster;
use super::migration::Migration;
use super::records;
use crate::failure::Result;
use crate::journal::History;
use crate::judge::{
    self, Account, Aspects, ClusterFacts, Facts, Mirror, Occasion, Pair, Query, Seen, Unseen,
};

pub use identity::{QuotaPairs, UserPairs};
pub use progress::transactions;

/// A failover does not wait long for a source that is probably gone.
pub const FORCED_SOURCE_TIMEOUT: Duration = Duration::from_secs(5);

impl Migration<'_> {
    /// The query of this occasion, about this migration's wave.
    pub fn query<'h>(&self, history: &'h History, occasion: Occasion) -> Query<'h> {
        let mut query = Query::new(self.whole, history, occasion);
        query.wave.clone_from(&self.playbook.wave);
        query.focus.clone_from(&self.focus);
        query
    }

    /// Draws the account of everything.
    pub async fn account(&self, history: &History, occasion: Occasion) -> Result<Account> {
        self.account_of(history, occasion, Aspects::ALL).await
    }

    /// Draws the account of the topics and these aspects.
    pub async fn account_of(
        &self,
        history: &History,
        occasion: Occasion,
        aspects: Aspects,
    ) -> Result<Account> {
        let mut query = self.query(history, occasion);
        query.aspects = aspects;
        Ok(judge::draw(&query, &facts(self, &query).await?))
    }
}

/// Fails only if a cluster is not the journal's. Any other failure is a fact.
pub async fn facts(migration: &Migration<'_>, query: &Query<'_>) -> Result<Facts> {
    let time = SystemTime::now();
    let mut whole = migration.for_part(migration.whole);
    if query.is_forced(None) {
        whole.source = whole.source.impatient(FORCED_SOURCE_TIMEOUT);
    }
    let reach = async |cluster: &Cluster| or_unseen(cluster.pinned_id(query.history).await);
    let (source, destination) = tokio::try_join!(reach(&whole.source), reach(&whole.destination))?;
    let mirror = match destination {
        Ok(_) => mirror(&whole, query).await.map_err(Unseen::from),
        Err(unseen) => Err(unseen),
    };
    let destination = match &mirror {
        Ok(mirror) => contents::look(&whole.destination, query, mirror).await,
        Err(unseen) => Err(unseen.clone()),
    };
    let mirror = mirror.unwrap_or_default();
    let source = match source {
        Ok(_) => contents::look(&whole.source, query, &mirror).await,
        Err(unseen) => Err(unseen),
    };

    let mut facts = Facts {
        time,
        source,
        destination,
        mirror,
        only_aborted: BTreeSet::new(),
        replayed: BTreeMap::new(),
        users: None,
        quotas: None,
    };
    if let (Ok(source), Ok(destination)) = (&facts.source, &facts.destination) {
        facts.only_aborted = only_aborted(&whole, query, &facts.mirror, source, destination).await;
        facts.replayed =
            mirror_back::tails(&whole, query, &facts.mirror, source, destination).await;
        if query.aspects.identity {
            let (users, quotas) = identity::look(&whole, query.history).await;
            facts.users = users;
            facts.quotas = quotas;
        }
    }
    Ok(facts)
}

async fn mirror(whole: &Migration<'_>, query: &Query<'_>) -> Result<Mirror> {
    // Once the journal has every cut, Apache Kafka may have taken the destination over.
    if query.is_over() && !whole.destination.can_mirror().await? {
        return Ok(Mirror::default());
    }
    Ok(whole.mirror_of(|_| true).await?.unwrap_or_default())
}

/// Another cluster at the same address ends the command, since the journal says nothing about it.
fn or_unseen<T>(looked: Result<T>) -> Result<Seen<T>> {
    match looked {
        Err(failure) if failure.is_other_cluster => Err(failure),
        looked => Ok(looked.map_err(Unseen::from)),
    }
}

/// A transaction that was open at the cut ends on the source later, with a marker.
async fn only_aborted(
    whole: &Migration<'_>,
    query: &Query<'_>,
    mirror: &Mirror,
    source: &ClusterFacts,
    destination: &ClusterFacts,
) -> BTreeSet<TopicPartition> {
    let mut found = BTreeSet::new();
    for (partition, now) in
        source.bounds.iter().filter_map(|(at, it)| Some((at, *it.as_ref().ok()?)))
    {
        let cut = query.cut(partition, mirror);
        if let Some(at_cut) = cut.and_then(|cut| cut.source).filter(|it| it.stable < it.end)
            && at_cut.written < now.written
            && now.written == now.end
            && let Some(Ok(copy)) = destination.bounds.get(partition)
        {
            let pair = Pair { source: now, destination: *copy, cut };
            // What cannot be read counts as a write.
            if records::only_aborts_follow(whole, partition, pair, at_cut).await.unwrap_or(false) {
                found.insert(partition.clone());
            }
        }
    }
    found
}

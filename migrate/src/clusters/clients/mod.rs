//! Finds out who uses each cluster. `observe` asks one cluster, `logs` adds what only a broker's
//! log files show, and `blocking` names the clients that hold a step up.

mod blocking;
mod logs;
mod observe;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_wire::Offset;
use ferry_wire::forwarding::{DirectUse, Elections};
use tokio::time::sleep;

use super::cluster::Cluster;
use super::forwarding::Reach;
use super::migration::Migration;
use crate::failure::Result;
use crate::journal::{Cutover, History};
use crate::judge::clients::{Cause, Census, Extents, Gap, Observation, Placement, Routes};
use crate::playbook::{Side, covers};

pub use blocking::BlockingClients;
pub use logs::{BrokerLogs, RequestLog};
pub use observe::{Depth, Observer, Selection};

const FIRST_INTERVAL: Duration = Duration::from_secs(1);

/// Takes a census of both clusters, again and again. A later one reads only what is new, and has
/// rates.
pub struct Watcher {
    source: Observer,
    destination: Observer,
    forwarder: Cluster,
    /// The look before this one at the source's direct clients.
    direct_use: Option<DirectUse>,
}

impl Watcher {
    /// Each call to a cluster waits as long as the migration allows for that cluster.
    pub fn new(migration: &Migration<'_>, depth: Depth) -> Self {
        Self {
            source: Observer::new(migration.source.clone(), depth),
            destination: Observer::new(migration.destination.clone(), depth),
            forwarder: migration.destination.clone(),
            direct_use: None,
        }
    }

    /// With a `wave`, it has only that wave's clients.
    pub async fn census(&mut self, placement: Placement<'_>, wave: Option<&str>) -> Census {
        let playbook = placement.playbook;
        let topics = wave.and_then(|wave| playbook.wave_named(wave)).map(|wave| &wave.topics);
        let is_wanted = |topic: &str| topics.is_none_or(|it| it.matches(topic));
        let scope =
            |side| Selection { is_wanted: &is_wanted, copied: copied(placement.history, side) };
        let scopes = [Side::Source, Side::Destination].map(scope);
        let seen = tokio::join!(self.source.look(&scopes[0]), self.destination.look(&scopes[1]));
        let routes = self.routes(placement, &seen.0).await;
        let mut census =
            Census::of(seen.into(), routes.as_ref().ok().and_then(Option::as_ref), placement);
        census.gaps.extend(routes.err().map(|error| Gap {
            cluster: Side::Destination,
            cause: Cause::Failed,
            message: format!("the destination cannot tell direct clients from moved ones: {error}"),
        }));
        census.clients.retain(|it| covers(wave, it.place.wave.as_ref()));
        census.moving.retain(|it| covers(wave, it.wave.as_ref()));
        census
    }

    /// Writes and commits show only between two looks, so the first time it takes both.
    async fn routes(
        &mut self,
        placement: Placement<'_>,
        source: &Observation,
    ) -> Result<Option<Routes>> {
        let earlier = self.direct_use.take();
        if !placement.history.cutovers().any(Cutover::is_forwarding) {
            return Ok(None);
        }
        let electing = source.groups.iter().filter(|(_, group)| group.runs_without_topics());
        let own = electing.map(|(name, _)| name.clone()).collect();
        let elections = Elections { own, others: Vec::new() };
        let look = || {
            self.forwarder.forwarding(placement.playbook, None, Reach::DirectClients(&elections))
        };
        let earlier = match earlier {
            Some(earlier) => earlier,
            None => {
                let first = look().await?.direct_use;
                sleep(FIRST_INTERVAL).await;
                first
            }
        };
        let now = look().await?;
        let routes = Some(Routes::new(now.direct_use.since(&earlier), now.clients));
        self.direct_use = Some(now.direct_use);
        Ok(routes)
    }
}

/// What the mirror has written to the destination, or a rollback to the source.
pub fn copied(history: &History, side: Side) -> Extents {
    if side == Side::Destination {
        let cuts = history.stops().flat_map(|stop| stop.cuts.iter());
        return cuts.map(|(partition, cut)| (partition.clone(), Offset(0)..cut.copied)).collect();
    }
    let returned = history.returned.partitions.iter().filter_map(|(partition, back)| {
        let (first, last) = back.runs.first().zip(back.runs.last())?;
        Some((partition.clone(), first.source..last.source + last.count))
    });
    returned.collect()
}

/// Each transactional id of a cluster with the topics that it is known to write, and what could not
/// be seen of them.
pub async fn transactional_topics(
    cluster: &Cluster,
) -> (BTreeMap<String, BTreeSet<String>>, Vec<Gap>) {
    Observer::new(cluster.clone(), Depth::FULL).transactional_topics().await
}

//! Finds out who uses each cluster. `observe` asks one cluster, `logs` adds what only a broker's
//! log files show, and `blocking` names the clients that hold a step up.

mod blocking;
mod logs;
mod observe;

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::Offset;

use super::cluster::Cluster;
use super::migration::Migration;
use crate::journal::History;
use crate::judge::clients::{Census, Extents, Gap, Placement};
use crate::playbook::{Side, covers};

pub use blocking::BlockingClients;
pub use logs::{BrokerLogs, RequestLog};
pub use observe::{Depth, Observer, Selection};

/// Takes a census of both clusters, again and again. A later one reads only what is new, and has
/// rates.
pub struct Watcher {
    source: Observer,
    destination: Observer,
}

impl Watcher {
    /// Each call to a cluster waits as long as the migration allows for that cluster.
    pub fn new(migration: &Migration<'_>, depth: Depth) -> Self {
        Self {
            source: Observer::new(migration.source.clone(), depth),
            destination: Observer::new(migration.destination.clone(), depth),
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
        let mut census = Census::of(seen.into(), placement);
        census.clients.retain(|it| covers(wave, it.place.wave.as_ref()));
        census.moving.retain(|it| covers(wave, it.wave.as_ref()));
        census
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

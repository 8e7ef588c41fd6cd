//! Who uses each cluster.
//!
//! `observe` asks one cluster and returns `facts`. `list` makes clients of those and puts each in
//! its wave, and `census` says which have moved. Neither of the two touches a cluster. `logs` adds
//! what only a broker's log files show, and `holders` names the clients that hold a step up.

mod census;
pub mod describe;
mod facts;
mod holders;
mod list;
mod logs;
mod observe;

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::Offset;

use crate::journal::History;
use crate::migration::Migration;
use crate::playbook::Side;
use crate::site::Site;
pub use census::{Census, Kind, MoveState, Mover};
use facts::Extents;
pub use facts::{Cause, Gap};
pub use holders::Holders;
pub use list::{Client, Detail, Placement, list};
pub use logs::{Logs, RequestLog};
pub use observe::{Depth, Observer, Scope};

/// Takes a census of both clusters, again and again. A later one reads only what is new, and has rates.
pub struct Watcher {
    source: Observer,
    destination: Observer,
}

impl Watcher {
    /// Each call to a cluster waits as long as the migration's sites allow.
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
        let scope = |side| Scope { is_wanted: &is_wanted, copied: copied(placement.history, side) };
        let scopes = [Side::Source, Side::Destination].map(scope);
        let seen = tokio::join!(self.source.look(&scopes[0]), self.destination.look(&scopes[1]));
        let mut census = Census::of(seen.into(), placement);
        if wave.is_some() {
            census.clients.retain(|it| it.place.wave.as_deref() == wave);
            census.movers.retain(|it| it.wave.as_deref() == wave);
        }
        census
    }
}

/// What the mirror has written to the destination, or a rollback to the source.
pub fn copied(history: &History, side: Side) -> Extents {
    if side == Side::Destination {
        let cuts = history.stops().flat_map(|stop| stop.cuts.iter());
        return cuts.map(|(place, cut)| (place.clone(), Offset(0)..cut.copied)).collect();
    }
    let returned = history.returned.partitions.iter().filter_map(|(place, back)| {
        let (first, last) = back.runs.first().zip(back.runs.last())?;
        Some((place.clone(), first.source..last.source + last.count))
    });
    returned.collect()
}

/// Each transactional id of a cluster with the topics that it is known to write, and what could not
/// be seen of them.
pub async fn transactional_topics(site: &Site) -> (BTreeMap<String, BTreeSet<String>>, Vec<Gap>) {
    Observer::new(site.clone(), Depth::FULL).transactional_topics().await
}

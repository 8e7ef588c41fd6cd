//! Turns an observation into a list of clients, each in the waves whose topics it uses.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ferry_client::GroupMember;
use ferry_wire::clients::{ClientIdentity, UseKind};
use ferry_wire::{Timestamp, TopicPartition};
use serde::{Serialize, Serializer};

use super::facts::{Connections, GroupActivity, LastUse, Observation, Writes};
use crate::journal::{Cutover, History, Positions, position};
use crate::playbook::{Playbook, Side};
use crate::words;

/// One client of one cluster, as far as one wave is concerned. These names are the JSON format.
#[derive(Debug, Clone, Serialize)]
pub struct Client {
    pub cluster: Side,
    #[serde(flatten)]
    pub place: Place,
    /// That of the group, the written topic, the transactional id, or the client id.
    pub name: String,
    /// These are the topics that it uses in this wave.
    pub topics: Vec<String>,
    /// It was at work during the look.
    pub active: bool,
    #[serde(serialize_with = "as_time")]
    pub last_active: Option<Timestamp>,
    /// It has used these topics on this cluster since their wave's cut.
    pub after_cut: bool,
    /// How it reaches the source, while its wave is forwarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
    #[serde(flatten)]
    pub detail: Detail,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// At least one of its instances has used the source by itself.
    Direct,
    Moved,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    pub wave: Option<String>,
    /// The playbook moves its topics. It is false too if no topic of the client is known.
    pub selected: bool,
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Detail {
    Group { state: String, lag: Option<i64>, members: Vec<Member> },
    Writers { per_second: Option<f64>, emptied: bool, producers: Vec<Producer> },
    TransactionalId { producer_id: i64, open: bool },
    Connection(Box<Caller>),
    Logged(Box<Logged>),
}

#[derive(Debug, Clone, Serialize)]
pub struct Member {
    pub client_id: String,
    pub host: String,
    /// The lag is summed over the partitions that the member holds.
    pub lag: Option<i64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Producer {
    pub producer_id: Option<i64>,
    pub transactional_id: Option<String>,
    pub per_second: Option<f64>,
    pub active: bool,
    #[serde(serialize_with = "as_time")]
    pub last_active: Option<Timestamp>,
}

/// A client as a broker sees it.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Caller {
    pub principal: String,
    pub host: String,
    pub software: Option<String>,
    pub version: Option<String>,
    pub open_connections: Option<i32>,
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    /// The topics on which it was refused.
    pub refused: Vec<String>,
    pub groups: Vec<String>,
    pub transactional_ids: Vec<String>,
}

/// A client as a broker's log file shows it.
#[derive(Debug, Clone, Serialize)]
pub struct Logged {
    #[serde(flatten)]
    pub caller: Caller,
    /// It is false for an entry of an authorizer log, which stands for a principal at a host.
    pub has_client_id: bool,
    pub lines: u64,
    /// The time of its last line, in the broker's time zone.
    pub last_line: Option<String>,
    /// The time of its last fetch on a connection whose topics were named before the log began.
    pub last_unnamed_read: Option<String>,
    /// It is a member of a group now, so the cluster shows it too.
    pub is_member: bool,
    /// These are its requests that Kafka 4 and Ferry refuse.
    pub too_old: Vec<String>,
}

fn as_time<S: Serializer>(time: &Option<Timestamp>, out: S) -> Result<S::Ok, S::Error> {
    time.map(words::timestamp).serialize(out)
}

/// What says where a client belongs.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    /// The whole playbook, settled by the journal.
    pub playbook: &'a Playbook,
    pub history: &'a History,
}

impl Placement<'_> {
    pub fn of(&self, topic: &str) -> Place {
        let wave = self.playbook.wave_of(topic).map(|wave| wave.name.clone());
        Place { selected: wave.is_some() || self.playbook.topics.matches(topic), wave }
    }

    /// A client with no topic has one entry, which is in no wave.
    pub fn split<'t>(
        &self,
        topics: impl IntoIterator<Item = &'t String>,
    ) -> BTreeMap<Place, BTreeSet<&'t str>> {
        let mut places = BTreeMap::<_, BTreeSet<_>>::new();
        for topic in topics {
            places.entry(self.of(topic)).or_default().insert(topic.as_str());
        }
        if places.is_empty() {
            places.insert(Place::default(), BTreeSet::new());
        }
        places
    }

    /// One that runs without topics, as a schema registry's does, is in the one wave that lists it.
    fn of_group<'t>(
        &self,
        name: &str,
        group: &'t GroupActivity,
    ) -> BTreeMap<Place, BTreeSet<&'t str>> {
        match Vec::from_iter(self.playbook.waves_listing(name))[..] {
            [wave] if group.runs_without_topics() => {
                [(Place { wave: Some(wave.name.clone()), selected: true }, BTreeSet::new())].into()
            }
            _ => self.split(group.topics()),
        }
    }

    pub(super) fn cutover(&self, place: &Place) -> Option<&Cutover> {
        place.selected.then(|| self.history.part(place.wave.as_ref()))
    }

    /// Whether it is `migrate` or the playbook's mirror. A client id that the user chose for them
    /// may be an application's too, so it counts only if no other software is named.
    pub fn is_own(&self, side: Side, client_id: &str, software: &str) -> bool {
        let Playbook { name, source, destination, .. } = self.playbook;
        let chosen = match side {
            Side::Source => {
                [Some(&*source.client.client_id), self.playbook.mirror_setting("client.id")]
            }
            Side::Destination => [Some(&*destination.client.client_id), None],
        };
        client_id == "ferry-migrate"
            || (side == Side::Source && client_id.strip_prefix("ferry-mirror-") == Some(name))
            || (software == "ferry" && chosen.contains(&Some(client_id)))
    }
}

pub fn list(seen: &Observation, placement: Placement<'_>) -> Vec<Client> {
    let mut lister = Lister { seen, placement, clients: Vec::new() };
    seen.groups.iter().for_each(|(name, group)| lister.add_group(name, group));
    let names = transactional_ids_by_producer(seen);
    seen.writes.iter().for_each(|(topic, writes)| lister.add_writers(topic, writes, &names));
    lister.add_transactional_ids();
    for (identity, connections) in &seen.connections {
        if !placement.is_own(seen.side, &identity.client_id, &identity.software_name) {
            lister.add_connections(identity, connections);
        }
    }
    lister.clients
}

pub fn transactional_ids_by_producer(seen: &Observation) -> HashMap<i64, &String> {
    seen.transactional_ids.iter().map(|(name, it)| (it.producer_id.0, name)).collect()
}

/// The busiest comes first, and then the latest.
pub fn producers(writes: &Writes, names: &HashMap<i64, &String>) -> Vec<Producer> {
    let producers = writes.producers.iter().map(|(id, it)| Producer {
        producer_id: id.map(|id| id.0),
        transactional_id: id.and_then(|id| names.get(&id.0)).map(|name| (*name).clone()),
        per_second: it.per_second.map(rounded),
        active: it.last.is_current,
        last_active: it.last.time,
    });
    let mut producers: Vec<_> = producers.collect();
    producers.sort_by(|a, b| {
        let rates = b.per_second.unwrap_or(0.0).total_cmp(&a.per_second.unwrap_or(0.0));
        rates.then(b.last_active.cmp(&a.last_active))
    });
    producers
}

fn rounded(rate: f64) -> f64 {
    (rate * 1000.0).round() / 1000.0
}

struct Lister<'a> {
    seen: &'a Observation,
    placement: Placement<'a>,
    clients: Vec<Client>,
}

impl Lister<'_> {
    fn client(
        &self,
        place: Place,
        name: &str,
        topics: &BTreeSet<&str>,
        last: LastUse,
        detail: Detail,
    ) -> Client {
        let cutover = self.placement.cutover(&place).filter(|it| it.promotion().is_some());
        let cut_at = cutover.and_then(|it| it.stopped_at).map(Timestamp::from);
        Client {
            cluster: self.seen.side,
            place,
            name: name.to_owned(),
            topics: topics.iter().map(|it| (*it).to_owned()).collect(),
            active: last.is_current,
            last_active: last.time,
            after_cut: cut_at.is_some() && last.time > cut_at,
            route: None,
            detail,
        }
    }

    fn lag<'p>(
        &self,
        group: &GroupActivity,
        partitions: impl Iterator<Item = &'p TopicPartition>,
    ) -> Option<i64> {
        let lags = partitions.filter_map(|partition| {
            let extent = self.seen.extents.get(partition)?;
            let position = group.positions.get(partition)?;
            Some((extent.end - extent.start.max(*position)).max(0))
        });
        lags.reduce(i64::saturating_add)
    }

    fn add_group(&mut self, name: &str, group: &GroupActivity) {
        for (place, topics) in self.placement.of_group(name, group) {
            let is_here = |at: &&TopicPartition| topics.contains(&*at.topic);
            let reads_here = |member: &&GroupMember| {
                let is_read =
                    |read: &BTreeSet<String>| read.iter().any(|it| topics.contains(&**it));
                topics.is_empty() || member.topics.as_ref().is_none_or(is_read)
            };
            let members = group.members.iter().filter(reads_here).map(|member| Member {
                client_id: member.client_id.clone(),
                host: member.client_host.trim_start_matches('/').to_owned(),
                lag: self.lag(group, member.assignment.iter().filter(is_here)),
            });
            let members: Vec<_> = members.collect();
            let mut last =
                LastUse::latest(topics.iter().filter_map(|it| group.commits.get(*it).copied()));
            if !members.is_empty() {
                last = LastUse::current(self.seen.time);
            }
            let positions = || group.positions.iter().filter(|(at, _)| is_here(at));
            let differs = |then: &Positions| {
                positions().any(|(at, now)| position(then, name, at) != Some(*now))
            };
            let cutover = self.placement.cutover(&place);
            let at_cut =
                cutover.and_then(Cutover::promotion).and_then(|stop| match self.seen.side {
                    Side::Source => {
                        stop.source_positions.as_ref().filter(|it| it.contains_key(name))
                    }
                    Side::Destination => Some(&stop.destination_positions),
                });
            let has_left_cut = at_cut.is_some_and(differs);
            // The mirror copies positions, and so does the return to mirroring after a rollback.
            let is_restarted = cutover.is_some_and(|it| it.restart.is_some() || it.restarts > 0);
            let lag = self.lag(group, positions().map(|it| it.0));
            let detail = Detail::Group { state: group.state.clone(), lag, members };
            let mut client = self.client(place, name, &topics, last, detail);
            client.after_cut |= has_left_cut;
            let is_own_commit = last.time.is_none() || is_restarted;
            let is_copy = self.seen.side == Side::Destination && is_own_commit && !client.after_cut;
            if client.active || !(is_copy || topics.is_empty()) {
                self.clients.push(client);
            }
        }
    }

    fn add_writers(&mut self, topic: &str, writes: &Writes, names: &HashMap<i64, &String>) {
        let is_seen = writes.last.time.is_some() || !writes.producers.is_empty();
        // All that follows a cut may be the stop's own markers.
        if self.seen.side == Side::Destination && !is_seen {
            return;
        }
        let place = self.placement.of(topic);
        let stop = self.placement.cutover(&place).and_then(Cutover::promotion);
        // Offsets decide, since a producer's timestamps may be anything.
        let extents = self.seen.extents.range(TopicPartition::new(topic, 0)..);
        let after_cut = extents.take_while(|(at, _)| *at.topic == *topic).any(|(at, extent)| {
            stop.and_then(|stop| stop.cuts.get(at)).is_some_and(|cut| match self.seen.side {
                Side::Source => writes.end_of_records(at.partition, extent.end) > cut.offset(),
                Side::Destination => extent.end > cut.copied,
            })
        });
        let detail = Detail::Writers {
            per_second: writes.per_second.map(rounded),
            emptied: writes.is_emptied,
            producers: producers(writes, names),
        };
        let client = self.client(place, topic, &[topic].into(), writes.last, detail);
        // A replay takes offsets too, and the account tells it from a client exactly.
        let is_replayed =
            self.seen.side == Side::Source && self.placement.history.may_be_mirrored_back(topic);
        let after_cut = if is_replayed { client.after_cut } else { after_cut };
        self.clients.push(Client { after_cut, ..client });
    }

    fn add_transactional_ids(&mut self) {
        for (name, id) in &self.seen.transactional_ids {
            for (place, topics) in self.placement.split(id.topics.keys()) {
                let of_topics = LastUse::latest(topics.iter().map(|it| id.topics[*it]));
                let last = if topics.is_empty() { id.last } else { of_topics };
                let open = id.is_open && last.is_current;
                let detail = Detail::TransactionalId { producer_id: id.producer_id.0, open };
                self.clients.push(self.client(place, name, &topics, last, detail));
            }
        }
    }

    fn add_connections(&mut self, identity: &ClientIdentity, connections: &Connections) {
        let of_topics = [UseKind::Fetch, UseKind::Produce, UseKind::RefusedProduce];
        let used = || of_topics.into_iter().flat_map(|kind| connections.used(kind));
        let mut all: BTreeSet<_> = used().map(|it| it.0).collect();
        let has_topics = !all.is_empty();
        if !has_topics {
            let groups =
                connections.used(UseKind::Group).filter_map(|it| self.seen.groups.get(it.0));
            all.extend(groups.flat_map(GroupActivity::topics));
        }
        let told = |text: &String| (!text.is_empty()).then(|| text.clone());
        for (place, topics) in self.placement.split(all) {
            let names = |kind| connections.used(kind).map(|it| it.0.clone());
            let here = |kind| names(kind).filter(|it| topics.contains(&**it)).collect();
            let uses_here = used().filter(|it| topics.contains(&**it.0)).map(|it| it.1);
            let last = if has_topics { LastUse::latest(uses_here) } else { connections.last };
            // A write that was refused and later taken is no refusal any more.
            let refused = connections.used(UseKind::RefusedProduce).filter(|(topic, refusal)| {
                let taken = connections.uses.get(&(UseKind::Produce, (*topic).clone()));
                topics.contains(&***topic) && taken.is_none_or(|it| it.time < refusal.time)
            });
            let is_of_wave = |used: BTreeSet<&String>| {
                used.is_empty() || used.into_iter().any(|it| topics.contains(&**it))
            };
            let groups = names(UseKind::Group)
                .filter(|name| self.seen.groups.get(name).is_none_or(|it| is_of_wave(it.topics())));
            let transactional_ids = names(UseKind::Transaction).filter(|name| {
                let id = self.seen.transactional_ids.get(name);
                id.is_none_or(|it| is_of_wave(it.topics.keys().collect()))
            });
            let caller = Caller {
                principal: identity.principal.clone(),
                host: identity.host.clone(),
                software: told(&identity.software_name),
                version: told(&identity.software_version),
                open_connections: Some(connections.open),
                reads: here(UseKind::Fetch),
                writes: here(UseKind::Produce),
                refused: refused.map(|it| it.0.clone()).collect(),
                groups: groups.collect(),
                transactional_ids: transactional_ids.collect(),
            };
            let detail = Detail::Connection(Box::new(caller));
            self.clients.push(self.client(place, &identity.client_id, &topics, last, detail));
        }
    }
}

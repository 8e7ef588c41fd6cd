//! Gathers the facts of the account of a rollback, and the baseline that it measures against.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use ferry_client::{ClientError, ConfigEntry, ConfigSource, Isolation, Metadata};
use ferry_wire::batch::Batch;
use ferry_wire::mirror::{DesiredState, MirrorDescription, MirrorState};
use ferry_wire::{LeaderEpoch, Offset, TopicPartition};
use kafka_protocol::ResponseError;

use super::identity::{QuotaPairs, UserPairs, each_quota, user_names};
use super::{access, contents, or_unseen};
use crate::clusters::cluster::Cluster;
use crate::clusters::migration::Migration;
use crate::failure::Result;
use crate::journal::{Baseline, History};
use crate::judge::fence::{LIMIT, LIMIT_CONFIG};
use crate::judge::rollback::{IdentityFacts, Mirroring, RollbackFacts, RollbackQuery};
use crate::judge::{ClusterFacts, Group, Seen, overrides, value};
use crate::playbook::Side;

/// Only a failure to list the topics is an error. A rollback names whatever else is missing.
pub async fn baseline(migration: &Migration<'_>) -> Result<Baseline> {
    let cluster = &migration.destination;
    let whole = migration.whole;
    let (metadata, errors) = cluster.metadata_with_errors().await?;
    let mirror = migration.mirror_of(|_| true).await?.unwrap_or_default();
    let copies: Vec<_> = metadata.topics.keys().filter(|it| mirror.has(it)).cloned().collect();
    let positions = async {
        let mut names = Vec::from_iter(cluster.client.list_groups().await.ok()?);
        names.retain(|name| !whole.groups.matches(name));
        cluster.positions_of(&names, &whole.topics).await.ok()
    };
    let (configs, positions, acls, users, quotas) = tokio::join!(
        cluster.topic_configs(copies.iter().filter(|it| migration.playbook.topics.matches(it))),
        positions,
        cluster.acls(),
        users(cluster),
        quotas(cluster)
    );
    let mut own_topics: BTreeSet<_> =
        metadata.topics.keys().chain(errors.keys()).cloned().collect();
    if let Ok(Some(acls)) = &acls {
        own_topics.extend(access::hidden(cluster, &metadata, acls).await.unwrap_or_default());
    }
    own_topics.retain(|topic| !mirror.has(topic));
    let id = |topic: &String| metadata.topics[topic].id.map(|id| id.to_string());
    Ok(Baseline {
        own_topics,
        copies: copies.iter().map(|topic| (topic.clone(), id(topic))).collect(),
        configs: configs.iter().flatten().map(|(at, it)| (at.clone(), overrides(it))).collect(),
        positions: positions.unwrap_or_default(),
        acls: acls.ok().map(|acls| acls.iter().flatten().map(ToString::to_string).collect()),
        users: users.ok(),
        quotas: quotas.ok(),
    })
}

async fn users(cluster: &Cluster) -> Seen<BTreeSet<String>> {
    Ok(user_names(cluster).await.map_err(|error| cluster.unseen(error))?.into_keys().collect())
}

async fn quotas(cluster: &Cluster) -> Seen<BTreeMap<String, String>> {
    let quotas = cluster.client.describe_quotas().await.map_err(|error| cluster.unseen(error))?;
    Ok(each_quota(&quotas).map(|(subject, _, _, limit)| (subject, limit.to_string())).collect())
}

/// Fails only if a cluster is not the journal's. Any other failure is a fact.
pub async fn facts(migration: &Migration<'_>, query: &RollbackQuery<'_>) -> Result<RollbackFacts> {
    let time = SystemTime::now();
    let Migration { source, destination, .. } = migration;
    let mut mirroring = Mirroring::default();
    let mut writable = BTreeSet::new();
    let mut is_used = false;
    let looked = async {
        destination.pinned_id(query.history).await?;
        mirroring = self::mirroring(&mirrors(destination).await?, &query.playbook.name);
        let mut names =
            destination.metadata_with_errors().await?.0.topics.into_keys().collect::<BTreeSet<_>>();
        names.retain(|it| query.covers(it) && !mirroring.read_only.contains(it));
        let is_listed = |it: &str| mirroring.cuts.contains_key(&TopicPartition::new(it, 0));
        names.retain(|it| query.is_own(it) != Some(true) || is_listed(it));
        let mut copies = query.baseline().into_iter().flat_map(|it| it.copies.keys());
        is_used = !names.is_empty()
            || copies.any(|it| !mirroring.read_only.contains(it))
            || query.history.stops().next().is_some()
            || query.history.rollbacks().next().is_some();
        writable = names;
        look(destination, query, &writable, is_used).await
    };
    let mut new = or_unseen(looked.await)?;
    let old = async {
        source.pinned_id(query.history).await?;
        look(source, query, &writable, is_used).await
    };
    let old = or_unseen(old.await)?.map(|(seen, _)| seen);
    if let (Ok(old), Ok((_, metadata))) = (&old, &new) {
        writable.retain(|topic| old.topics.contains_key(topic));
        if let Err(failure) =
            find_cuts(destination, query.history, metadata, &writable, &mut mirroring).await
        {
            new = Err(failure.into());
        }
    }
    let is_seen = old.is_ok() && new.is_ok();
    let identity = if is_used && is_seen { Some(identity(migration, query).await) } else { None };
    let destination = new.map(|(seen, _)| seen);
    Ok(RollbackFacts { time, source: old, destination, mirroring, identity })
}

/// Lists the topics alone, for an account in which the other cluster cannot be seen.
pub async fn topics_only(cluster: &Cluster, query: &RollbackQuery<'_>) -> Seen<ClusterFacts> {
    Ok(look(cluster, query, &BTreeSet::new(), false).await?.0)
}

/// The topics that a mirror fills. The source has some if it is Ferry, and a failback has begun.
pub async fn read_only(cluster: &Cluster) -> Result<BTreeSet<String>> {
    Ok(mirroring(&mirrors(cluster).await?, "").read_only)
}

async fn mirrors(cluster: &Cluster) -> Result<Vec<MirrorDescription>> {
    // Apache Kafka may have taken the destination over.
    if !cluster.can_mirror().await? {
        return Ok(Vec::new());
    }
    cluster.client.describe_mirrors(None).await.map_err(|error| cluster.failure(error))
}

fn mirroring(mirrors: &[MirrorDescription], ours: &str) -> Mirroring {
    let mut found = Mirroring::default();
    for (mirror, topic) in mirrors.iter().flat_map(|it| it.topics.iter().map(move |t| (it, t))) {
        if topic.desired_state != DesiredState::Stopped {
            found.read_only.insert(topic.name.clone());
        } else if mirror.name == ours {
            for copy in &topic.partitions {
                let partition = TopicPartition::new(topic.name.as_str(), copy.partition);
                match (copy.state, copy.cut_offset.known()) {
                    (MirrorState::Stopped, Some(cut)) => _ = found.cuts.insert(partition, cut),
                    // A partition that was added after the stop has no state.
                    (MirrorState::Stopped | MirrorState::Unknown, _) if copy.partition > 0 => {}
                    _ => _ = found.stopping.insert(partition),
                }
            }
        }
    }
    found
}

/// A deleted mirror takes its cuts with it, but the leap of a stop's leader epoch stays in the log.
async fn find_cuts(
    cluster: &Cluster,
    history: &History,
    metadata: &Metadata,
    topics: &BTreeSet<String>,
    mirroring: &mut Mirroring,
) -> Result<()> {
    // A switch leaps half as far as a stop, so the epoch that is asked for lies within either.
    let leap = LeaderEpoch(0).after_switch().0;
    let partitions = topics.iter().flat_map(|topic| metadata.partitions_of(topic));
    let unknown = partitions.filter(|it| !mirroring.cuts.contains_key(it));
    let within_leap =
        unknown.filter(|it| !mirroring.stopping.contains(it)).filter_map(|partition| {
            let epoch = metadata.partition(&partition)?.leader_epoch.filter(|it| it.0 >= leap)?;
            Some((partition, LeaderEpoch(epoch.0 - leap / 2)))
        });
    let ends = cluster.client.offsets_for_leader_epochs(&within_leap.collect()).await.all();
    for (partition, end) in ends.map_err(|error| cluster.failure(error))? {
        let Some(mut cut) = end.map(|it| it.end_offset) else { continue };
        let is_known = history.returned.partitions.contains_key(&partition)
            || history.stops().any(|stop| stop.cuts.contains_key(&partition));
        // The markers with which the stop aborted transactions lie before the leap.
        while !is_known && cut.0 > 0 && is_abort_marker(cluster, &partition, cut + -1).await? {
            cut = cut + -1;
        }
        mirroring.leaps.insert(partition, cut);
    }
    Ok(())
}

async fn is_abort_marker(
    cluster: &Cluster,
    partition: &TopicPartition,
    offset: Offset,
) -> Result<bool> {
    let records = match cluster.client.fetch(partition, offset, 1, Isolation::ReadUncommitted).await
    {
        Err(error) if error.kind() == Some(ResponseError::OffsetOutOfRange) => return Ok(false),
        fetched => fetched.map_err(|error| cluster.failure(error))?.records,
    };
    let batch = Batch::parse(&records).ok().filter(|it| it.base_offset() == offset);
    Ok(batch.and_then(|it| it.marker()).is_some_and(|marker| !marker.commit))
}

/// Beyond the list of topics, it asks only what a promotion or a moved group can have changed.
async fn look(
    cluster: &Cluster,
    query: &RollbackQuery<'_>,
    writable: &BTreeSet<String>,
    is_used: bool,
) -> Result<(ClusterFacts, Metadata)> {
    let (metadata, errors) = cluster.metadata_with_errors().await?;
    let topics: Vec<_> =
        writable.iter().filter(|it| metadata.topics.contains_key(*it)).cloned().collect();
    let partitions: Vec<_> =
        topics.iter().flat_map(|topic| metadata.partitions_of(topic)).collect();
    let mut groups = Ok(BTreeMap::new());
    let mut acls = Ok(None);
    if is_used || query.has_moved_groups() {
        groups = contents::groups(cluster).await;
    }
    if let Some(groups) = groups.as_mut().ok().filter(|_| cluster.side == Side::Destination) {
        doubt_pending(cluster, groups, &partitions).await;
    }
    if is_used {
        acls = cluster.client.acls_if_any().await.map_err(|error| cluster.unseen(error));
    }
    let hidden = match &acls {
        Ok(Some(acls)) => access::hidden(cluster, &metadata, acls).await,
        Ok(None) => Ok(BTreeSet::new()),
        Err(unseen) => Err(unseen.clone()),
    };
    // These are read after the positions, so that no consumer can seem to be past the end.
    let (bounds, configs) = tokio::join!(
        contents::bounds(cluster, &partitions),
        contents::configs(cluster, &metadata, &topics)
    );
    let mut seen = ClusterFacts {
        topics: contents::topics(cluster, &metadata, errors),
        hidden,
        bounds,
        first_since_cut: BTreeMap::new(),
        first_records: BTreeMap::new(),
        configs,
        groups,
        acls,
        is_open_to_all: None,
        brokers: if topics.is_empty() { Vec::new() } else { cluster.all_broker_configs().await? },
    };
    look_behind_fences(&mut seen, cluster.side, query);
    Ok((seen, metadata))
}

/// An open transaction may hold a group's next position, though it writes to none of these topics.
async fn doubt_pending(
    cluster: &Cluster,
    groups: &mut BTreeMap<String, Seen<Group>>,
    partitions: &[TopicPartition],
) {
    let names: Vec<_> = groups.iter().filter(|it| it.1.is_ok()).map(|it| it.0.clone()).collect();
    for (name, pending) in cluster.client.pending_offsets(&names, partitions).await {
        let error = match pending {
            Ok(pending) if pending.is_empty() => continue,
            Ok(_) => ClientError::refused("its position", ResponseError::UnstableOffsetCommit),
            Err(error) => error,
        };
        groups.insert(name, Err(cluster.unseen(error)));
    }
}

/// Puts back the size limit that each fenced topic has without its fence.
fn look_behind_fences(seen: &mut ClusterFacts, side: Side, query: &RollbackQuery<'_>) {
    let fences = query.history.cutovers().filter_map(|cutover| match side {
        Side::Source => Some(&cutover.source_fence),
        Side::Destination => cutover.destination_fence.as_ref(),
    });
    let of_brokers = seen.brokers.iter().filter_map(|it| value(it, "message.max.bytes"));
    let default = of_brokers.min_by_key(|limit| limit.parse::<i64>().ok());
    for (topic, before) in fences.flat_map(|fence| &fence.limited) {
        let agreed = query.cutover_of(topic).and_then(|it| it.agreed.configs.get(topic));
        let agreed = agreed.and_then(|it| it.get(LIMIT_CONFIG)).map(String::as_str);
        let entry = match before.get(LIMIT_CONFIG) {
            Some(own) => ConfigEntry { value: Some(own.clone()), source: ConfigSource::Topic },
            None => ConfigEntry {
                value: default.or(agreed).map(str::to_owned),
                source: ConfigSource::Default,
            },
        };
        let leaders = seen.configs.get_mut(topic).into_iter().flatten().flatten();
        for (_, configs) in leaders.filter(|(_, it)| value(it, LIMIT_CONFIG) == Some(LIMIT)) {
            configs.insert(LIMIT_CONFIG.to_owned(), entry.clone());
        }
    }
}

async fn identity(migration: &Migration<'_>, query: &RollbackQuery<'_>) -> IdentityFacts {
    let cluster = &migration.destination;
    let history = query.history;
    let (users, quotas) = tokio::join!(users(cluster), quotas(cluster));
    let before = query.baseline();
    let mut identity = IdentityFacts { users, quotas, user_pairs: None, quota_pairs: None };
    // A source that does not show its own leaves each change on the destination open.
    if identity.users.as_ref().is_ok_and(|it| !it.is_empty())
        || before.and_then(|it| it.users.as_ref()).is_some_and(|it| !it.is_empty())
        || !history.users.is_empty()
    {
        identity.user_pairs = UserPairs::read(migration).await.ok().map(|it| it.copies);
    }
    if identity.quotas.as_ref().is_ok_and(|it| !it.is_empty())
        || before.and_then(|it| it.quotas.as_ref()).is_some_and(|it| !it.is_empty())
        || !history.quotas.is_empty()
    {
        identity.quota_pairs = QuotaPairs::read(migration).await.ok().map(|it| it.copies);
    }
    identity
}

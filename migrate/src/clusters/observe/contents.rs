//! One cluster's topics, offsets, configs and groups.

use std::collections::BTreeMap;

use ferry_client::{Answers, ClientError, Configs, Metadata};
use ferry_wire::{NodeId, Offset, Timestamp, TopicPartition};

use super::access;
use crate::clusters::cluster::Cluster;
use crate::failure::Result;
use crate::journal::{Bounds, Position};
use crate::judge::{ClusterFacts, Group, Mirror, Query, Seen, Topic};
use crate::playbook::Side;

pub(super) async fn look(
    cluster: &Cluster,
    query: &Query<'_>,
    mirror: &Mirror,
) -> Seen<ClusterFacts> {
    let (metadata, errors) = cluster.metadata_with_errors().await?;
    let is_compared = |topic: &&String| query.stage(topic, mirror).is_compared();
    let compared: Vec<_> = metadata.topics.keys().filter(is_compared).cloned().collect();
    let partitions: Vec<_> =
        compared.iter().flat_map(|topic| metadata.partitions_of(topic)).collect();

    let logs = async {
        let groups = if query.aspects.groups { groups(cluster).await } else { Ok(BTreeMap::new()) };
        // These are read after the positions, so that no consumer can seem to be past the end.
        (groups, bounds(cluster, &partitions).await)
    };
    let configs = configs(cluster, &metadata, if query.aspects.configs { &compared } else { &[] });
    let rights = access::look(cluster, &metadata, query);
    let cut: Vec<_> =
        partitions.iter().filter(|it| query.cut(it, mirror).is_some()).cloned().collect();
    let times = async {
        let first = timed(cluster, cluster.client.first_records(&cut).await)?.into_iter();
        let first = first.filter_map(|(partition, record)| Some((partition, record?))).collect();
        Result::Ok((first, first_since_cut(cluster, query, &partitions).await?))
    };
    let ((groups, bounds), configs, rights, times) = tokio::join!(logs, configs, rights, times);
    let (first_records, first_since_cut) = times?;

    Ok(ClusterFacts {
        topics: topics(cluster, &metadata, errors),
        hidden: rights.hidden,
        bounds,
        first_since_cut,
        first_records,
        configs,
        groups,
        acls: rights.acls,
        is_open_to_all: rights.is_open_to_all,
        brokers: rights.brokers,
    })
}

/// `errors` has the topics that are missing from `metadata`.
pub(super) fn topics(
    cluster: &Cluster,
    metadata: &Metadata,
    errors: BTreeMap<String, ClientError>,
) -> BTreeMap<String, Seen<Topic>> {
    let listed = metadata.topics.iter().map(|(name, topic)| {
        let replicas = topic.partitions.iter().map(|it| it.replicas.len()).min().unwrap_or(0);
        (name.clone(), Ok(Topic { id: topic.id, partitions: topic.partitions.len(), replicas }))
    });
    let broken = errors.into_iter().map(|(name, error)| (name, Err(cluster.unseen(error))));
    listed.chain(broken).collect()
}

pub(super) async fn bounds(
    cluster: &Cluster,
    partitions: &[TopicPartition],
) -> BTreeMap<TopicPartition, Seen<Bounds>> {
    let answers = cluster.bounds_of_each(partitions).await.into_iter();
    answers
        .map(|(partition, answer)| (partition, answer.map_err(|error| cluster.unseen(error))))
        .collect()
}

pub(super) async fn configs(
    cluster: &Cluster,
    metadata: &Metadata,
    topics: &[String],
) -> BTreeMap<String, Seen<BTreeMap<NodeId, Configs>>> {
    let answers =
        cluster.client.describe_topic_configs_by_leader(metadata, topics).await.into_iter();
    answers.map(|(topic, answer)| (topic, answer.map_err(|error| cluster.unseen(error)))).collect()
}

pub(super) async fn groups(cluster: &Cluster) -> Seen<BTreeMap<String, Seen<Group>>> {
    let listed = cluster.client.list_groups().await.map_err(|error| cluster.unseen(error))?;
    let names = Vec::from_iter(listed);
    let (described, committed) = tokio::join!(
        cluster.client.describe_groups(&names),
        cluster.client.committed_offsets(&names)
    );
    let groups = described.into_iter().zip(committed).map(|((name, description), (_, offsets))| {
        let group = description.and_then(|description| {
            let positions =
                offsets?.into_iter().map(|(partition, it)| (partition, Position(it.offset)));
            Ok(Group { description, positions: positions.collect() })
        });
        (name, group.map_err(|error| cluster.unseen(error)))
    });
    Ok(groups.collect())
}

/// It asks once for each wave whose source had no topic ids.
async fn first_since_cut(
    cluster: &Cluster,
    query: &Query<'_>,
    partitions: &[TopicPartition],
) -> Result<BTreeMap<TopicPartition, Option<Offset>>> {
    let mut by_time = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions {
        let Some(cutover) = query.cutover_of(&partition.topic) else { continue };
        let ids = cutover.agreed.topic_ids.get(&*partition.topic);
        if let Some(time) = cutover.stopped_at.filter(|_| ids.is_none_or(|it| it.source.is_none()))
        {
            by_time.entry(Timestamp::from(time)).or_default().push(partition.clone());
        }
    }
    let mut found = BTreeMap::new();
    for (time, partitions) in by_time {
        found.extend(timed(cluster, cluster.client.offsets_at(&partitions, time).await)?);
    }
    Ok(found)
}

/// The answers to a search by time.
fn timed<T>(
    cluster: &Cluster,
    answers: Answers<TopicPartition, T>,
) -> Result<Vec<(TopicPartition, T)>> {
    let mut found = Vec::new();
    for (partition, answer) in answers {
        match answer {
            Ok(answer) => found.push((partition, answer)),
            // Logs in the oldest format have no times to ask for.
            Err(error) if cluster.side == Side::Source && !error.is_retriable() => {}
            Err(error) => return Err(cluster.failure(error)),
        }
    }
    Ok(found)
}

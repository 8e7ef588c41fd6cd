//! One cluster's topics, offsets, configs and groups.

use std::collections::BTreeMap;

use ferry_client::{Answers, ClientError, Configs, Metadata};
use ferry_wire::{NodeId, Offset, Timestamp, TopicPartition};

use super::access;
use crate::account::{Cluster, Group, Question, Seen, Topic};
use crate::failure::Result;
use crate::journal::{Bounds, Position};
use crate::migration::Mirror;
use crate::playbook::Side;
use crate::site::Site;

pub(super) async fn look(site: &Site, question: &Question<'_>, mirror: &Mirror) -> Seen<Cluster> {
    let (metadata, errors) = site.survey().await?;
    let is_compared = |topic: &&String| question.stage(topic, mirror).is_compared();
    let compared: Vec<_> = metadata.topics.keys().filter(is_compared).cloned().collect();
    let places: Vec<_> = compared.iter().flat_map(|topic| metadata.partitions_of(topic)).collect();

    let logs = async {
        let groups = if question.aspects.groups { groups(site).await } else { Ok(BTreeMap::new()) };
        // These are read after the positions, so that no consumer can seem to be past the end.
        (groups, bounds(site, &places).await)
    };
    let configs = configs(site, &metadata, if question.aspects.configs { &compared } else { &[] });
    let rights = access::look(site, &metadata, question);
    let cut: Vec<_> =
        places.iter().filter(|it| question.cut(it, mirror).is_some()).cloned().collect();
    let times = async {
        let first = timed(site, site.cluster.first_records(&cut).await)?.into_iter();
        let first = first.filter_map(|(place, record)| Some((place, record?))).collect();
        Result::Ok((first, first_since_cut(site, question, &places).await?))
    };
    let ((groups, bounds), configs, rights, times) = tokio::join!(logs, configs, rights, times);
    let (first_records, first_since_cut) = times?;

    Ok(Cluster {
        topics: topics(site, &metadata, errors),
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
    site: &Site,
    metadata: &Metadata,
    errors: BTreeMap<String, ClientError>,
) -> BTreeMap<String, Seen<Topic>> {
    let listed = metadata.topics.iter().map(|(name, topic)| {
        let replicas = topic.partitions.iter().map(|it| it.replicas.len()).min().unwrap_or(0);
        (name.clone(), Ok(Topic { id: topic.id, partitions: topic.partitions.len(), replicas }))
    });
    let broken = errors.into_iter().map(|(name, error)| (name, Err(site.unseen(error))));
    listed.chain(broken).collect()
}

pub(super) async fn bounds(
    site: &Site,
    places: &[TopicPartition],
) -> BTreeMap<TopicPartition, Seen<Bounds>> {
    let answers = site.bounds_of_each(places).await.into_iter();
    answers.map(|(place, answer)| (place, answer.map_err(|error| site.unseen(error)))).collect()
}

pub(super) async fn configs(
    site: &Site,
    metadata: &Metadata,
    topics: &[String],
) -> BTreeMap<String, Seen<BTreeMap<NodeId, Configs>>> {
    let answers = site.cluster.describe_topic_configs_by_leader(metadata, topics).await.into_iter();
    answers.map(|(topic, answer)| (topic, answer.map_err(|error| site.unseen(error)))).collect()
}

pub(super) async fn groups(site: &Site) -> Seen<BTreeMap<String, Seen<Group>>> {
    let listed = site.cluster.list_groups().await.map_err(|error| site.unseen(error))?;
    let names = Vec::from_iter(listed);
    let (described, committed) =
        tokio::join!(site.cluster.describe_groups(&names), site.cluster.committed_offsets(&names));
    let groups = described.into_iter().zip(committed).map(|((name, description), (_, offsets))| {
        let group = description.and_then(|description| {
            let positions = offsets?.into_iter().map(|(place, it)| (place, Position(it.offset)));
            Ok(Group { description, positions: positions.collect() })
        });
        (name, group.map_err(|error| site.unseen(error)))
    });
    Ok(groups.collect())
}

/// It asks once for each wave whose source had no topic ids.
async fn first_since_cut(
    site: &Site,
    question: &Question<'_>,
    places: &[TopicPartition],
) -> Result<BTreeMap<TopicPartition, Option<Offset>>> {
    let mut by_time = BTreeMap::<_, Vec<_>>::new();
    for place in places {
        let Some(cutover) = question.cutover_of(&place.topic) else { continue };
        let ids = cutover.agreed.topic_ids.get(&*place.topic);
        if let Some(time) = cutover.stopped_at.filter(|_| ids.is_none_or(|it| it.source.is_none()))
        {
            by_time.entry(Timestamp::from(time)).or_default().push(place.clone());
        }
    }
    let mut found = BTreeMap::new();
    for (time, places) in by_time {
        found.extend(timed(site, site.cluster.offsets_at(&places, time).await)?);
    }
    Ok(found)
}

/// The answers to a search by time.
fn timed<T>(site: &Site, answers: Answers<TopicPartition, T>) -> Result<Vec<(TopicPartition, T)>> {
    let mut found = Vec::new();
    for (place, answer) in answers {
        match answer {
            Ok(answer) => found.push((place, answer)),
            // Logs in the oldest format have no times to ask for.
            Err(error) if site.side == Side::Source && !error.is_retriable() => {}
            Err(error) => return Err(site.failure(error)),
        }
    }
    Ok(found)
}

//! Follows the source's topics: new ones, their partition counts and their configs.

use std::collections::BTreeMap;

use ferry_client::{ConfigSource, Configs, TopicMetadata};
use ferry_env::clock;
use ferry_metadata::ClusterImage;
use ferry_metadata::config::Overrides;
use ferry_metadata::records::TopicSelection;
use ferry_wire::mirror::{
    DesiredState, MirrorSetting, RestartMirrorResponse, StartMirrorRequest, StartMirrorResponse,
    VouchedTopic,
};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, TopicId, random_uuid};

use super::log_status::Patience;
use super::{failback, log_status};
use crate::protocol::calls::{Follow, FoundTopic, MirrorChange, Restart, RestartedTopic, Start};
use crate::protocol::choice::{invalid, refuse_all};
use crate::protocol::topic_configs::{CopiedConfigs, SourceConfigs, copy_configs};
use crate::source::{SourceCluster, refusal, unavailable};

/// What the source has of the topics that were asked for.
#[derive(Default)]
struct FoundTopics {
    topics: Vec<FoundTopic>,
    /// Why each topic cannot be mirrored, by the topic's name.
    errors: BTreeMap<String, ApiError>,
    warnings: BTreeMap<String, Vec<String>>,
    /// A sentence for each topic whose leaders have different configs.
    disagreements: Vec<String>,
}

/// How far a refresh follows the source, beyond the configs of running topics.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Configs,
    NewPartitions,
    NewTopics,
}

/// Starts every topic that the request takes, or none, and keeps its patterns for later topics.
pub(crate) async fn start(
    source: &SourceCluster,
    request: StartMirrorRequest,
) -> Result<StartMirrorResponse, ApiError> {
    let filter = source.config.topic_filter(&request.include, &request.exclude)?;
    let before = source.channel.metadata.image();
    let FoundTopics { topics, errors, warnings, disagreements } =
        read(source, |it| filter.matches(it)).await?;
    refuse_all(errors.into_values().collect())?;
    let absent = filter.include().names().filter(|name| !warnings.contains_key(*name));
    let absent = absent.map(|name| match filter.verdict(name) {
        verdict if !verdict.is_included() => format!("Topic '{name}' {verdict}."),
        _ => format!("The source has no topic '{name}' yet, or does not let the mirror see it."),
    });
    let mut all_warnings: Vec<_> = absent.collect();
    all_warnings.sort();
    all_warnings.extend(warnings.into_values().flatten().chain(disagreements));

    let mut reused = failback::admit(source, &request, &topics).await?;
    // A slow start must not undo a stop that has overtaken it. The controller refuses those topics.
    let run_of = |image: &ClusterImage, name: &str| {
        image.topic(name)?.mirror.as_ref().map(|it| (it.run, it.is_stopped()))
    };
    let after = source.channel.metadata.image();
    reused.retain(|name| run_of(&before, name) == run_of(&after, name));
    let StartMirrorRequest { include, exclude, force, .. } = request;
    let (selection, now) = (TopicSelection { include, exclude }, clock::wall());
    let start = Start { selection, force, now, topics, reused: reused.clone() };
    let topics = source.channel.change(&source.mirror, MirrorChange::Start(start)).await?.topics;
    Ok(StartMirrorResponse { topics, reused, warnings: all_warnings, ..Default::default() })
}

/// Restarts all of the topics that the caller vouches for, or none. They are keyed by name.
pub(crate) async fn restart(
    source: &SourceCluster,
    mut vouched: BTreeMap<String, VouchedTopic>,
) -> Result<RestartMirrorResponse, ApiError> {
    let names = Vec::from_iter(vouched.keys().map(|name| name.replace('.', r"\.")));
    let filter = source.config.topic_filter(&names.join(","), "")?;
    let FoundTopics { topics, errors, warnings, disagreements } =
        read(source, |it| vouched.contains_key(it) && filter.matches(it)).await?;
    refuse_all(errors.into_values().collect())?;
    let pair =
        |found: FoundTopic| Some(RestartedTopic { vouched: vouched.remove(&found.name)?, found });
    let topics = Vec::from_iter(topics.into_iter().filter_map(pair));
    let absent = vouched.keys().map(|name| match filter.verdict(name) {
        verdict if !verdict.is_included() => format!("Topic '{name}' {verdict}."),
        _ => format!("The source has no topic '{name}', or does not let the mirror see it."),
    });
    refuse_all(absent.map(invalid).collect())?;

    failback::admit_vouched(source, &topics).await?;
    let restart = Restart { now: clock::wall(), topics };
    let topics =
        source.channel.change(&source.mirror, MirrorChange::Restart(restart)).await?.topics;
    let warnings = warnings.into_values().flatten().chain(disagreements).collect();
    Ok(RestartMirrorResponse { topics, warnings, ..Default::default() })
}

/// Brings the mirror's running topics up to date and, if asked, starts new ones that it selects.
/// Returns what went wrong for single topics.
pub(crate) async fn refresh(source: &SourceCluster, reach: Reach) -> Result<Vec<String>, ApiError> {
    let discover = reach == Reach::NewTopics;
    let (image, mirror) = (source.channel.metadata.image(), &source.mirror);
    let selections = if discover { image.mirror(mirror)?.selections.clone() } else { Vec::new() };
    let filters = (selections.iter())
        .map(|selection| source.config.topic_filter(&selection.include, &selection.exclude))
        .collect::<Result<Vec<_>, _>>()?;
    let wanted = |name: &str| {
        let topic_mirror = image.topic(name).and_then(|topic| topic.mirror.as_ref());
        match topic_mirror.filter(|topic_mirror| topic_mirror.mirror == *mirror) {
            Some(topic_mirror) => topic_mirror.desired == DesiredState::Mirroring,
            None => filters.iter().any(|filter| filter.matches(name)),
        }
    };
    let FoundTopics { mut topics, errors, warnings, disagreements } = read(source, wanted).await?;
    for found in topics.iter_mut().filter(|_| reach == Reach::Configs) {
        // A partition added at the stop would be sealed empty, and pass for copied.
        let count = image.topic(&found.name).map_or(0, |local| local.partitions.len());
        found.leader_epochs.truncate(count);
    }
    let follow = Follow { selections, now: clock::wall(), topics };
    let reply = source.channel.change(mirror, MirrorChange::Follow(follow)).await?;
    for topic in &reply.topics {
        tracing::info!(mirror, topic = topic.name, "found a new topic");
        warnings.get(&topic.name).into_iter().flatten().for_each(|it| tracing::warn!("{it}"));
    }
    Ok(errors
        .into_values()
        .map(|error| error.message)
        .chain(reply.errors)
        .chain(disagreements)
        .collect())
}

async fn read(
    source: &SourceCluster,
    wanted: impl Fn(&str) -> bool,
) -> Result<FoundTopics, ApiError> {
    let (metadata, errors) = source.survey(None).await.map_err(refusal)?;
    let names: Vec<_> = metadata.topics.keys().filter(|name| wanted(name)).cloned().collect();
    let described = source.cluster.describe_topic_configs_by_leader(&metadata, &names).await;

    let failed = |error| refusal(unavailable(&error));
    let errors = errors.into_iter().filter(|(name, _)| wanted(name));
    let errors = errors.map(|(name, error)| (name, failed(error))).collect();
    let mut findings = FoundTopics { errors, ..FoundTopics::default() };
    let image = source.channel.metadata.image();
    let mut unproven = BTreeMap::new();
    for (topic, topic_mirror) in image.topics_of_mirror(&source.mirror) {
        let theirs = metadata.topics.get(&*topic.name).filter(|_| wanted(&topic.name));
        let ours = topic_mirror.source_topic_id.known();
        if !topic_mirror.is_stopped()
            && theirs.is_some_and(|theirs| ours.is_none() || ours != theirs.id)
        {
            unproven.insert(&*topic.name, topic);
        }
    }
    let partitions = unproven.values().flat_map(|it| it.partitions.iter().map(|p| it.name_of(p)));
    let statuses =
        log_status::gather(&source.channel, partitions.collect(), Patience::ForSource).await;
    for (name, leaders) in described {
        let copied = match leaders {
            Ok(leaders) => configs_to_copy(&image, source, &name, leaders),
            Err(error) => {
                findings.errors.insert(name, failed(error));
                continue;
            }
        };
        let disagreement = copied.disagreement.as_ref();
        findings.disagreements.extend(disagreement.map(|it| format!("Topic '{name}': {it}")));
        let (mut topic, warnings) = found(&image, source, &name, &metadata.topics[&name], copied);
        let local = unproven.get(name.as_str());
        topic.in_doubt = local.is_some_and(|local| !log_status::is_same_topic(local, &statuses));
        findings.topics.push(topic);
        findings.warnings.insert(name, warnings);
    }
    withhold_epochs(source, &image, &mut findings.topics).await;
    Ok(findings)
}

/// A log that was here before its start must keep its leader epoch until it is aligned: the
/// alignment tells by that epoch whether the log has mirrored the source before.
async fn withhold_epochs(source: &SourceCluster, image: &ClusterImage, topics: &mut [FoundTopic]) {
    let was_here = |found: &FoundTopic| {
        let topic = image.topic(&found.name)?;
        topic
            .mirror
            .as_ref()
            .is_none_or(|topic_mirror| topic_mirror.reused || topic_mirror.is_stopped())
            .then_some(topic)
    };
    let running = topics.iter().filter_map(was_here).filter(|topic| topic.is_mirrored(0));
    let partitions = running.flat_map(|it| it.partitions.iter().map(|p| it.name_of(p)));
    let logs = log_status::gather(&source.channel, partitions.collect(), Patience::None).await;
    for found in topics {
        let Some(topic) = was_here(found) else { continue };
        for (partition, epoch) in topic.partitions.iter().zip(&mut found.leader_epochs) {
            if !logs.get(&topic.name_of(partition)).is_some_and(|log| log.carries_over) {
                *epoch = LeaderEpoch::NONE;
            }
        }
    }
}

fn configs_to_copy(
    image: &ClusterImage,
    source: &SourceCluster,
    name: &str,
    leaders: BTreeMap<NodeId, Configs>,
) -> CopiedConfigs {
    let mut described = BTreeMap::<NodeId, SourceConfigs>::new();
    for (leader, configs) in leaders {
        let theirs = described.entry(leader).or_default();
        for (key, entry) in configs {
            let Some(value) = entry.value else { continue };
            if entry.source == ConfigSource::Topic {
                theirs.overrides.insert(key.clone(), value.clone());
            }
            theirs.effective.insert(key, value);
        }
    }
    let (excluded, broker) =
        (&source.config.excluded_topic_configs, source.channel.settings.layers(image));
    let mut copied = copy_configs(&described, excluded, broker.for_topic(&Overrides::new()));
    // An override that was made here must yield to the source's behaviour, as our defaults do.
    let mut local = image.topic(name).map(|topic| topic.configs.clone()).unwrap_or_default();
    if let Some(topic_mirror) = image.topic(name).and_then(|topic| topic.mirror.as_ref())
        && !topic_mirror.is_stopped()
    {
        local.retain(|key, _| !topic_mirror.copied_configs.contains(key));
    }
    if !local.is_empty() {
        let over_local = copy_configs(&described, excluded, broker.for_topic(&local));
        copied.overrides.extend(over_local.overrides);
        copied.min_insync_replicas = copied.min_insync_replicas.or(over_local.min_insync_replicas);
    }
    copied
}

fn found(
    image: &ClusterImage,
    source: &SourceCluster,
    name: &str,
    topic: &TopicMetadata,
    copied: CopiedConfigs,
) -> (FoundTopic, Vec<String>) {
    let mut warnings: Vec<_> =
        copied.warnings.iter().map(|warning| format!("Topic '{name}': {warning}")).collect();
    // A reassignment adds replicas for a while, so the fewest is the factor.
    let theirs = topic.partitions.iter().map(|partition| partition.replicas.len()).min();
    let wanted = source.config.replication_factor.map(|factor| factor as usize).or(theirs);
    // A broker that is down counts, or a restart would cost new topics a replica for good.
    let (wanted, brokers) = (wanted.unwrap_or(1).max(1), image.brokers().count());
    if wanted > brokers {
        warnings.push(format!(
            "Topic '{name}' gets {brokers} replica(s), not {wanted}: there are no more brokers."
        ));
    }
    let epochs = topic.partitions.iter().map(|it| it.leader_epoch.unwrap_or(LeaderEpoch::NONE));
    let configs = copied.overrides.into_iter().map(|(key, value)| MirrorSetting { key, value });
    let topic = FoundTopic {
        name: name.into(),
        id: topic.id.unwrap_or(TopicId::NONE),
        spare_id: TopicId(random_uuid()),
        leader_epochs: epochs.collect(),
        replication_factor: wanted.min(brokers) as i16,
        configs: configs.collect(),
        min_insync_replicas: copied.min_insync_replicas.unwrap_or(-1),
        in_doubt: false,
    };
    (topic, warnings)
}

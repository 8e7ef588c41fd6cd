//! Follows the source's topics: new ones, their partition counts and their configs.

use std::collections::BTreeMap;

use ferry_client::{ConfigResource, ConfigSource, Metadata, TopicMetadata};
use ferry_metadata::records::{Mirror, TopicSelection};
use ferry_metadata::{ClusterImage, Controller, SourceTopic};
use ferry_mirror::{SourceConfig, copy_configs, fence_epoch};
use ferry_wire::mirror::{ChangedTopic, DesiredState};
use ferry_wire::{ApiError, LeaderEpoch, Now, TopicId, random_uuid};
use kafka_protocol::ResponseError;

use super::source::{Source, refusal, unavailable};
use super::standing;
use super::supervisor::Report;
use crate::node::Node;

/// One start is one batch of the metadata log.
const MAX_PARTITIONS_PER_START: usize = 50_000;
/// How many refusals one error spells out.
const MAX_REFUSALS_SHOWN: usize = 10;

/// A topic of the source, ready for the controller.
struct Found {
    topic: SourceTopic,
    replication_factor: i16,
    warnings: Vec<String>,
    /// A running topic of this name may be a copy of an earlier one, so it must not follow.
    in_doubt: bool,
}

type Findings = BTreeMap<String, Result<Found, ApiError>>;

/// Starts every topic that the selection takes, or none, and keeps the selection for later topics.
pub(super) async fn start(
    node: &Node,
    source: &Source,
    selection: TopicSelection,
) -> Result<(Vec<ChangedTopic>, Vec<String>), ApiError> {
    let filter = source.config.topic_filter(&selection.include, &selection.exclude)?;
    let (_, findings) = read(node, source, |name| filter.matches(name)).await?;
    let absent = filter.include().names().filter(|name| !findings.contains_key(*name));
    let mut warnings: Vec<_> = absent
        .map(|name| match filter.verdict(name) {
            verdict if !verdict.is_included() => format!("Topic '{name}' {verdict}."),
            _ => {
                format!("The source has no topic '{name}' yet, or does not let the mirror see it.")
            }
        })
        .collect();
    warnings.sort();
    let mirror = source.mirror.clone();
    let decided = node.controller.decide(move |controller| {
        let (mut started, mut refusals, mut partitions) = (Vec::new(), Vec::new(), 0);
        for (name, found) in findings {
            let outcome = found.and_then(|found| {
                let changed = take_up(controller, &mirror, &found, &mut partitions)?;
                warnings.extend(found.warnings);
                Ok(ChangedTopic { name, partition_count: found.topic.partitions, changed })
            });
            match outcome {
                Ok(topic) => started.push(topic),
                Err(error) => refusals.push(error),
            }
        }
        refuse_all(refusals)?;
        controller.change_mirror(&mirror, |mirror| {
            if !mirror.selections.contains(&selection) {
                mirror.selections.push(selection);
            }
            Ok((started, warnings))
        })
    });
    decided.await
}

fn refuse_all(mut refusals: Vec<ApiError>) -> Result<(), ApiError> {
    let Some(kind) = refusals.first().map(|first| first.kind) else { return Ok(()) };
    refusals.dedup();
    let shown = refusals.iter().take(MAX_REFUSALS_SHOWN).map(|each| each.message.as_str());
    let mut message = format!("Nothing was started. {}", shown.collect::<Vec<_>>().join("\n"));
    if let Some(more @ 1..) = refusals.len().checked_sub(MAX_REFUSALS_SHOWN) {
        message += &format!("\n{more} more topics were refused.");
    }
    Err(ApiError::new(kind, message))
}

/// Brings the mirror's running topics up to date and, if asked, starts new ones that it selects.
/// Returns what went wrong for single topics.
pub(super) async fn refresh(
    node: &Node,
    source: &Source,
    discover: bool,
) -> Result<Vec<String>, ApiError> {
    let image = node.metadata.image();
    let mirror = image.mirror(&source.mirror)?.clone();
    let filters = (mirror.selections.iter().filter(|_| discover))
        .map(|selection| source.config.topic_filter(&selection.include, &selection.exclude))
        .collect::<Result<Vec<_>, _>>()?;
    let wanted = |name: &str| match desired_state(&image, &mirror.name, name) {
        Some(desired) => desired == DesiredState::Mirroring,
        None => filters.iter().any(|filter| filter.matches(name)),
    };
    let (metadata, mut findings) = read(node, source, wanted).await?;
    if !discover {
        // A partition added at the stop would be sealed empty, and pass for copied.
        for (name, found) in &mut findings {
            if let (Ok(found), Some(local)) = (found, image.topic(name)) {
                found.topic.partitions = found.topic.partitions.min(local.partitions.len() as i32);
            }
        }
    }
    report_epochs(node, &image, &mirror, &metadata);
    let decided = node.controller.decide(move |controller| {
        let (mut errors, mut partitions) = (Vec::new(), 0);
        // A stop since the survey may have taken a selection back.
        let still_selected =
            controller.image().mirror(&mirror.name)?.selections == mirror.selections;
        for (name, found) in findings {
            let outcome = found.and_then(|found| {
                match desired_state(controller.image(), &mirror.name, &name) {
                    Some(_) if found.in_doubt => {}
                    Some(_) => controller.follow_source_topic(&mirror.name, &found.topic)?,
                    None if still_selected => {
                        take_up(controller, &mirror.name, &found, &mut partitions)?;
                        tracing::info!(mirror = mirror.name, topic = name, "found a new topic");
                        found.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                    }
                    None => {}
                }
                Ok(())
            });
            errors.extend(outcome.err().map(|error| error.message));
        }
        Ok(errors)
    });
    decided.await
}

/// `None` if the topic is not this mirror's.
fn desired_state(image: &ClusterImage, mirror: &str, topic: &str) -> Option<DesiredState> {
    image.topic(topic)?.mirror.as_ref().filter(|tie| tie.mirror == mirror).map(|tie| tie.desired)
}

/// Starts the topic, or follows it if it has started. Returns whether it is new.
fn take_up(
    controller: &mut Controller,
    mirror: &str,
    Found { topic, replication_factor, in_doubt, .. }: &Found,
    new_partitions: &mut usize,
) -> Result<bool, ApiError> {
    if let Some(DesiredState::Mirroring | DesiredState::Paused) =
        desired_state(controller.image(), mirror, &topic.name)
    {
        if !in_doubt {
            controller.follow_source_topic(mirror, topic)?;
        }
        return Ok(false);
    }
    if *new_partitions + topic.partitions as usize > MAX_PARTITIONS_PER_START {
        let message = format!("Start up to {MAX_PARTITIONS_PER_START} partitions at a time.");
        return Err(ApiError::new(ResponseError::PolicyViolation, message));
    }
    let (spare_id, now) = (TopicId(random_uuid()), Now::read().wall);
    controller.start_mirror_topic(mirror, topic, spare_id, *replication_factor, now)?;
    *new_partitions += topic.partitions as usize;
    Ok(true)
}

/// An election on an idle partition of the source shows in no batch.
fn report_epochs(node: &Node, image: &ClusterImage, mirror: &Mirror, metadata: &Metadata) {
    for (topic, tie) in image.topics_of_mirror(&mirror.name) {
        for local in topic.partitions.iter().filter(|_| tie.desired == DesiredState::Mirroring) {
            let name = topic.name_of(local);
            let theirs = metadata.partition(&name).and_then(|partition| partition.leader_epoch);
            let too_close = |epoch: &LeaderEpoch| fence_epoch(*epoch, local.leader_epoch).is_some();
            if let Some(epoch) = theirs.filter(too_close) {
                node.mirrors().supervisor.reports.send(Report::SourceEpoch(name, epoch));
            }
        }
    }
}

/// The source's topics that are `wanted`, each with its configs or with why it cannot be mirrored.
async fn read(
    node: &Node,
    source: &Source,
    wanted: impl Fn(&str) -> bool,
) -> Result<(Metadata, Findings), ApiError> {
    let (metadata, errors) = source.survey(node, None).await.map_err(refusal)?;
    let names = metadata.topics.keys().filter(|name| wanted(name));
    let resources: Vec<_> = names.cloned().map(ConfigResource::Topic).collect();
    let described = source.cluster.describe_configs(&resources).await;

    let failed = |error| refusal(unavailable(&error));
    let errors = errors.into_iter().filter(|(name, _)| wanted(name));
    let mut findings: Findings = errors.map(|(name, error)| (name, Err(failed(error)))).collect();
    let image = node.metadata.image();
    let without_ids = image
        .topics_of_mirror(&source.mirror)
        .filter(|(topic, tie)| tie.source_topic_id.known().is_none() && wanted(&topic.name));
    let partitions =
        without_ids.flat_map(|(topic, _)| topic.partitions.iter().map(|p| topic.name_of(p)));
    let partitions = partitions.collect();
    standing::settle(node, partitions).await;
    for (resource, configs) in described {
        let ConfigResource::Topic(name) = resource else { continue };
        let found = configs.map_err(failed).map(|configs| {
            let configs = configs.iter().filter_map(|(name, entry)| {
                let is_override = entry.source == ConfigSource::Topic;
                Some(SourceConfig { name, value: entry.value.as_deref()?, is_override })
            });
            found(node, &image, source, &name, &metadata.topics[&name], configs)
        });
        findings.insert(name, found);
    }
    Ok((metadata, findings))
}

fn found<'a>(
    node: &Node,
    image: &ClusterImage,
    source: &Source,
    name: &str,
    topic: &TopicMetadata,
    configs: impl Iterator<Item = SourceConfig<'a>>,
) -> Found {
    let copied = copy_configs(configs, &source.config.excluded_topic_configs, node.settings(image));
    let mut warnings: Vec<_> =
        copied.dropped.iter().map(|dropped| format!("Topic '{name}': {dropped}")).collect();
    // A reassignment adds replicas for a while, so the fewest is the factor.
    let theirs = topic.partitions.iter().map(|partition| partition.replicas.len()).min();
    let wanted = source.config.replication_factor.map(|factor| factor as usize).or(theirs);
    let (wanted, brokers) = (wanted.unwrap_or(1).max(1), image.live_brokers().count());
    if wanted > brokers {
        warnings.push(format!(
            "Topic '{name}' gets {brokers} replica(s), not {wanted}: there are no more brokers."
        ));
    }
    let in_doubt = image.topic(name).is_some_and(|local| {
        let ours = local.mirror.as_ref().and_then(|tie| tie.source_topic_id.known());
        (ours.is_none() || ours != topic.id) && !standing::is_same_topic(node, local)
    });
    let topic = SourceTopic {
        name: name.into(),
        id: topic.id.unwrap_or(TopicId::NONE),
        partitions: topic.partitions.len() as i32,
        configs: copied.overrides,
        min_insync_replicas: copied.min_insync_replicas,
    };
    Found { topic, replication_factor: wanted.min(brokers) as i16, warnings, in_doubt }
}

//! What an operator asks of a mirror. Each call ends in one decision of the controller; the
//! partitions follow by themselves, across crashes too.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::Cluster;
use ferry_metadata::Controller;
use ferry_metadata::names::{MIRROR_STATE_TOPIC, OFFSETS_TOPIC};
use ferry_metadata::records::{Mirror, TopicSelection};
use ferry_mirror::{MirrorConfig, Patterns, withdraw};
use ferry_wire::ApiError;
use ferry_wire::mirror::{
    AlterMirrorRequest, AlterMirrorResponse, ChangedTopic, CreateMirrorRequest,
    CreateMirrorResponse, DeleteMirrorRequest, DeleteMirrorResponse, DesiredState, GroupSync,
    StartMirrorRequest, StartMirrorResponse, SteerAction, SteerMirrorRequest, SteerMirrorResponse,
    StopMirrorRequest, StopMirrorResponse, SyncMirrorGroupsRequest, SyncMirrorGroupsResponse,
};
use kafka_protocol::ResponseError;

use super::source::{Source, check_cluster, client_config, refusal, survey};
use super::{groups, source, steps, topics};
use crate::node::{Node, blocking};

/// A source that answers but never finishes must not keep the topics read-only.
const LAST_SYNC_TIMEOUT: Duration = Duration::from_secs(45);

pub(crate) async fn create(
    node: &Arc<Node>,
    request: CreateMirrorRequest,
) -> Result<CreateMirrorResponse, ApiError> {
    let CreateMirrorRequest { mirror: name, settings, validate_only } = request;
    let config = MirrorConfig::parse(&settings)?;
    let mut warnings = config.warnings();
    let include = config.topics_include().to_owned();
    let selection = (!include.is_empty()).then(|| TopicSelection { include, ..Default::default() });
    let mut mirror = Mirror {
        name: name.clone(),
        settings: config.settings(),
        source_cluster_id: config.source_cluster_id().map(Into::into),
        selections: selection.into_iter().collect(),
    };
    // What the controller would refuse, or has already, needs no word with the source.
    if Controller::new(&node.metadata.image()).create_mirror(mirror.clone())? {
        let pinned = mirror.source_cluster_id.take();
        mirror.source_cluster_id = contact(node, &name, &config, pinned, &mut warnings).await?;
    }
    if !validate_only {
        node.ensure_internal_topic(MIRROR_STATE_TOPIC).await?;
    }
    let decided = node.controller.decide(move |controller| {
        let existed = !controller.create_mirror(mirror)?;
        let source_cluster_id = controller.image().mirror(&name)?.source_cluster_id.clone();
        if validate_only {
            controller.discard_records();
        }
        Ok(CreateMirrorResponse { existed, source_cluster_id, warnings, ..Default::default() })
    });
    decided.await
}

/// The cluster id to pin. A source that is down is no reason to refuse settings; a wrong one is.
async fn contact(
    node: &Node,
    name: &str,
    config: &MirrorConfig,
    pinned: Option<String>,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, ApiError> {
    match survey(&Cluster::new(client_config(name, config)?), Some(&[])).await {
        Ok((metadata, _)) => {
            check_cluster(node, config, pinned.as_deref(), &metadata.cluster_id)
                .map_err(refusal)?;
            Ok(Some(metadata.cluster_id))
        }
        Err(error) => {
            warnings.push(format!("The source did not answer: {error}."));
            Ok(pinned)
        }
    }
}

pub(crate) async fn alter(
    node: &Arc<Node>,
    request: AlterMirrorRequest,
) -> Result<AlterMirrorResponse, ApiError> {
    let before = node.metadata.image().mirror(&request.mirror)?.clone();
    let old = MirrorConfig::parse(&before.settings)?;
    let new = old.altered(&request.settings)?;
    let mut warnings = new.warnings();
    let repinned = new.source_cluster_id().filter(|id| Some(*id) != old.source_cluster_id());
    let pinned = repinned.map(Into::into).or(before.source_cluster_id.clone());
    let pinned = contact(node, &before.name, &new, pinned, &mut warnings).await?;
    let decided = node.controller.decide(move |controller| {
        controller.change_mirror(&before.name, |mirror| {
            if mirror.settings != before.settings {
                return Err(invalid("The mirror was altered meanwhile; try again."));
            }
            if new.topics_include() != old.topics_include() {
                mirror.selections.retain(|selection| selection.include != old.topics_include());
                let include = new.topics_include().to_owned();
                let added = (!include.is_empty()).then_some(include);
                let selection = |include| TopicSelection { include, ..Default::default() };
                mirror.selections.extend(added.map(selection));
            }
            mirror.settings = new.settings();
            mirror.source_cluster_id = pinned.or(mirror.source_cluster_id.take());
            Ok(AlterMirrorResponse { warnings, ..Default::default() })
        })
    });
    decided.await
}

pub(crate) async fn start(
    node: &Arc<Node>,
    request: StartMirrorRequest,
) -> Result<StartMirrorResponse, ApiError> {
    let StartMirrorRequest { mirror, include, exclude, force } = request;
    let source = source(node, &mirror)?;
    if force {
        return Err(invalid(
            "Ferry cannot force a start yet. Delete the topics in the way instead.",
        ));
    }
    if Patterns::parse(&include)?.is_empty() {
        return Err(invalid("Name the topics to start; `.*` takes all of them."));
    }
    let (topics, warnings) =
        topics::start(node, &source, TopicSelection { include, exclude }).await?;
    Ok(StartMirrorResponse { topics, warnings, ..Default::default() })
}

pub(crate) async fn stop(
    node: &Arc<Node>,
    request: StopMirrorRequest,
) -> Result<StopMirrorResponse, ApiError> {
    let source = source(node, &request.mirror)?;
    let choice = Choice::parse(request.topics)?;
    let _turn = source.refresher.take_turn().await;
    let mut response = StopMirrorResponse::default();
    // The sync comes first, so that a stop that has begun is never owed one.
    let chosen = choice.topics(&Controller::new(&node.metadata.image()), &source.mirror)?;
    if chosen.iter().any(|(_, desired)| *desired == DesiredState::Mirroring) {
        let synced =
            tokio::time::timeout(LAST_SYNC_TIMEOUT, last_sync(node, &source, &choice)).await;
        let timed_out = ApiError::new(ResponseError::RequestTimedOut, "The source was too slow.");
        match synced.unwrap_or(Err(timed_out)) {
            Ok(groups) => response.groups = groups,
            Err(error) => response.group_sync = error.into(),
        }
    } else if chosen.iter().any(|(_, desired)| *desired == DesiredState::Paused) {
        response.group_sync = invalid("A paused topic is not synced.").into();
    }
    // A failure shows again when the logs are sealed.
    let _ = steps::checkpoint_log_starts(node).await;
    let name = source.mirror.clone();
    let decided = node.controller.decide(move |controller| {
        for (mut topic, _) in choice.topics(controller, &name)? {
            topic.changed =
                controller.set_desired_state(&name, &topic.name, DesiredState::Stopped)?;
            response.topics.push(topic);
        }
        controller.change_mirror(&name, |mirror| {
            match &choice.0 {
                None => mirror.selections.clear(),
                Some((list, _)) => mirror.selections.retain_mut(|each| withdraw(each, list)),
            }
            Ok(response)
        })
    });
    decided.await
}

async fn last_sync(
    node: &Arc<Node>,
    source: &Source,
    choice: &Choice,
) -> Result<Vec<GroupSync>, ApiError> {
    let synced = groups::sync(node, source, |_| true, |topic| choice.takes(topic)).await?;
    // The source may be switched off next, so these offsets must outlive a power cut here.
    let partitions = node.replicas.all();
    blocking(move || {
        let mut offsets = partitions.iter().filter(|each| &*each.name().topic == OFFSETS_TOPIC);
        offsets.try_for_each(|partition| {
            partition.with_log(|log| match log.recovery_point() < log.offsets().end {
                true => log.sync(),
                false => Ok(()),
            })
        })
    })
    .await?;
    let errors =
        topics::refresh(node, source, false).await.unwrap_or_else(|error| vec![error.message]);
    for error in errors {
        tracing::warn!(
            mirror = source.mirror,
            "stopping with the configs of the last refresh: {error}"
        );
    }
    Ok(synced)
}

pub(crate) async fn steer(
    node: &Arc<Node>,
    request: SteerMirrorRequest,
) -> Result<SteerMirrorResponse, ApiError> {
    let SteerMirrorRequest { mirror, action, topics } = request;
    let choice = Choice::parse(topics)?;
    let decided = node.controller.decide(move |controller| {
        let mut response = SteerMirrorResponse::default();
        for (mut topic, desired) in choice.topics(controller, &mirror)? {
            let name = &topic.name;
            topic.changed = match action {
                SteerAction::Unknown => return Err(invalid("This broker knows no such action.")),
                SteerAction::Recover => controller.recover_mirror_topic(&mirror, name)?,
                _ if desired == DesiredState::Stopped => false,
                SteerAction::Pause => {
                    controller.set_desired_state(&mirror, name, DesiredState::Paused)?
                }
                SteerAction::Resume => {
                    controller.set_desired_state(&mirror, name, DesiredState::Mirroring)?
                }
            };
            response.topics.push(topic);
        }
        Ok(response)
    });
    decided.await
}

pub(crate) async fn delete(
    node: &Arc<Node>,
    request: DeleteMirrorRequest,
) -> Result<DeleteMirrorResponse, ApiError> {
    node.controller.decide(move |controller| controller.delete_mirror(&request.mirror)).await?;
    Ok(DeleteMirrorResponse::default())
}

pub(crate) async fn sync_groups(
    node: &Arc<Node>,
    request: SyncMirrorGroupsRequest,
) -> Result<SyncMirrorGroupsResponse, ApiError> {
    let source = source(node, &request.mirror)?;
    let choice = Choice::parse(request.groups)?;
    let _turn = source.refresher.wait_for_turn().await;
    let groups = groups::sync(node, &source, |group| choice.takes(group), |_| true).await?;
    Ok(SyncMirrorGroupsResponse { groups, ..Default::default() })
}

/// A request's patterns, as given and parsed. Without any, it takes everything.
struct Choice(Option<(String, Patterns)>);

impl Choice {
    fn parse(list: Option<String>) -> Result<Self, ApiError> {
        let patterns = list.as_deref().map(Patterns::parse).transpose()?;
        Ok(Self(list.zip(patterns)))
    }

    fn takes(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|(_, patterns)| patterns.find(name).is_some())
    }

    /// The mirror's topics that it takes. A mistyped name is refused, so that it cannot pass for done.
    fn topics(
        &self,
        controller: &Controller,
        mirror: &str,
    ) -> Result<Vec<(ChangedTopic, DesiredState)>, ApiError> {
        controller.image().mirror(mirror)?;
        let mut chosen = Vec::new();
        for (topic, tie) in controller.image().topics_of_mirror(mirror) {
            if self.takes(&topic.name) {
                let (name, partition_count) = (topic.name.to_string(), tie.partition_count);
                chosen.push((ChangedTopic { name, partition_count, changed: false }, tie.desired));
            }
        }
        let Some((_, patterns)) = &self.0 else { return Ok(chosen) };
        let used: HashSet<_> =
            chosen.iter().filter_map(|(topic, _)| patterns.find(&topic.name)).collect();
        let message = match patterns.names().find(|name| !used.contains(name)) {
            Some(name) => format!("Mirror '{mirror}' has no topic '{name}'; nothing was changed."),
            None if chosen.is_empty() => format!("No topic of mirror '{mirror}' matches."),
            None => return Ok(chosen),
        };
        Err(ApiError::new(ResponseError::UnknownTopicOrPartition, message))
    }
}

fn invalid(message: &str) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

//! What an operator asks of a mirror. Each call ends in one decision of the controller; the
//! partitions follow by themselves, across crashes too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Cluster};
use ferry_metadata::names::{MIRROR_STATE_TOPIC, check_topic_name};
use ferry_metadata::records::Mirror;
use ferry_metadata::{ClusterImage, Controller};
use ferry_mirror::calls::{Alteration, Change, RefreshMirrorRequest, Steer};
use ferry_mirror::{Choice, MirrorConfig, Patterns};
use ferry_wire::mirror::{
    AlterMirrorRequest, AlterMirrorResponse, CreateMirrorRequest, CreateMirrorResponse,
    DeleteMirrorRequest, DeleteMirrorResponse, DesiredState, GroupSync, RestartMirrorRequest,
    RestartMirrorResponse, StartMirrorRequest, StartMirrorResponse, SteerMirrorRequest,
    SteerMirrorResponse, StopMirrorRequest, StopMirrorResponse, SyncMirrorGroupsRequest,
    SyncMirrorGroupsResponse,
};
use ferry_wire::{ApiError, Offset};
use kafka_protocol::ResponseError;

use super::source::{check_cluster, client_config, refusal, survey};
use super::{calls, source, topics};
use crate::api::invalid;
use crate::node::Node;

/// A source that answers but never finishes must not keep the topics read-only.
const SYNC_TIMEOUT: Duration = Duration::from_secs(45);

/// The operator's last call may have gone through another broker.
pub(super) async fn current_image(node: &Arc<Node>) -> Arc<ClusterImage> {
    node.catch_up_with_controller().await;
    node.metadata.image()
}

pub(crate) async fn create(
    node: &Arc<Node>,
    request: CreateMirrorRequest,
) -> Result<CreateMirrorResponse, ApiError> {
    let CreateMirrorRequest { mirror: name, settings, validate_only } = request;
    let config = MirrorConfig::parse_new(&settings)?;
    let mut warnings = config.warnings();
    let mut mirror = Mirror {
        name: name.clone(),
        settings: config.settings(),
        source_cluster_id: config.source_cluster_id().map(Into::into),
        selections: config.selection().into_iter().collect(),
    };
    // What the controller would refuse, or has already, needs no word with the source.
    let image = current_image(node).await;
    let mut existed = !Controller::new(&image).create_mirror(mirror.clone())?;
    mirror.source_cluster_id = match existed {
        true => image.mirror(&name)?.source_cluster_id.clone(),
        false => contact(node, &name, &config, mirror.source_cluster_id, &mut warnings).await?,
    };
    let mut source_cluster_id = mirror.source_cluster_id.clone();
    if !validate_only {
        node.ensure_internal_topic(MIRROR_STATE_TOPIC).await?;
        let reply = calls::change(node, &name, Change::Create(mirror)).await?;
        (existed, source_cluster_id) = (reply.existed, reply.source_cluster_id);
    }
    Ok(CreateMirrorResponse { existed, source_cluster_id, warnings, ..Default::default() })
}

/// The cluster id to pin. A source that is down is no reason to refuse settings; a wrong one is.
async fn contact(
    node: &Node,
    name: &str,
    config: &MirrorConfig,
    pinned: Option<String>,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, ApiError> {
    match survey(&Cluster::new(client_config(node, name, config)?), Some(&[])).await {
        Ok((metadata, _)) => {
            check_cluster(node, config, pinned.as_deref(), &metadata.cluster_id)
                .map_err(refusal)?;
            Ok(Some(metadata.cluster_id))
        }
        Err(error @ ClientError::Rejected { .. }) => {
            Err(ApiError::new(ResponseError::InvalidConfig, format!("The mirror has {error}.")))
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
    let before = current_image(node).await.mirror(&request.mirror)?.clone();
    let old = MirrorConfig::parse(&before.settings)?;
    let new = old.altered(&request.settings)?;
    let mut warnings = new.warnings();
    let repinned = new.source_cluster_id().filter(|id| Some(*id) != old.source_cluster_id());
    let pinned = repinned.map(Into::into).or(before.source_cluster_id.clone());
    let source_cluster_id = contact(node, &before.name, &new, pinned, &mut warnings).await?;
    let alteration =
        Alteration { before: before.settings.clone(), after: new.settings(), source_cluster_id };
    calls::change(node, &before.name, Change::Alter(alteration)).await?;
    Ok(AlterMirrorResponse { warnings, ..Default::default() })
}

pub(crate) async fn start(
    node: &Arc<Node>,
    request: StartMirrorRequest,
) -> Result<StartMirrorResponse, ApiError> {
    node.catch_up_with_controller().await;
    let source = source(node, &request.mirror)?;
    if Patterns::parse(&request.include)?.is_empty() {
        return Err(invalid("Name the topics to start; `.*` takes all of them."));
    }
    topics::start(node, &source, request).await
}

pub(crate) async fn restart(
    node: &Arc<Node>,
    RestartMirrorRequest { mirror, topics }: RestartMirrorRequest,
) -> Result<RestartMirrorResponse, ApiError> {
    node.catch_up_with_controller().await;
    let source = source(node, &mirror)?;
    let mut vouched = BTreeMap::new();
    for topic in topics {
        let name = topic.name.clone();
        check_topic_name(&name)?;
        if topic.logs.iter().any(|log| log.cut < Offset(0) || log.cut > log.end) {
            return Err(invalid(format!("A cut of '{name}' is negative, or past its log's end.")));
        }
        if vouched.insert(name.clone(), topic).is_some() {
            return Err(invalid(format!("Topic '{name}' is named twice.")));
        }
    }
    if vouched.is_empty() {
        return Err(invalid("Name the topics to restart."));
    }
    topics::restart(node, &source, vouched).await
}

pub(crate) async fn stop(
    node: &Arc<Node>,
    StopMirrorRequest { mirror, topics }: StopMirrorRequest,
) -> Result<StopMirrorResponse, ApiError> {
    let chosen = Choice::parse(topics.clone())?.topics(&*current_image(node).await, &mirror)?;
    let any = |wanted| chosen.iter().any(|(_, desired)| *desired == wanted);
    let mut response = StopMirrorResponse::default();
    // The sync comes first, so that a stop that has begun is never owed one.
    if any(DesiredState::Mirroring) {
        let (mirror, topics) = (mirror.clone(), topics.clone());
        let last = RefreshMirrorRequest { mirror, topics, last: true, ..Default::default() };
        match sync_now(node, last).await {
            Ok(groups) => response.groups = groups,
            Err(error) => response.group_sync = error.into(),
        }
    }
    if any(DesiredState::Paused) && response.group_sync.result().is_ok() {
        response.group_sync = invalid("A paused topic is not synced.").into();
    }
    response.topics = calls::change(node, &mirror, Change::Stop(topics)).await?.topics;
    Ok(response)
}

/// Asks the mirror's home, wherever that moves.
async fn sync_now(
    node: &Arc<Node>,
    request: RefreshMirrorRequest,
) -> Result<Vec<GroupSync>, ApiError> {
    let mut cause = ApiError::new(ResponseError::RequestTimedOut, "The source was too slow.");
    let attempts = async {
        loop {
            let image = node.metadata.image();
            let request =
                RefreshMirrorRequest { metadata_end: image.end_offset(), ..request.clone() };
            let ask =
                async { calls::ask(node, calls::home(&image, &request.mirror)?, request).await };
            match ask.await {
                Err(error) if calls::has_moved(&error) => cause = error,
                reply => return reply.map(|reply| reply.groups),
            }
            tokio::time::sleep(calls::RETRY_PAUSE).await;
        }
    };
    let synced = tokio::time::timeout(SYNC_TIMEOUT, attempts).await;
    synced.unwrap_or(Err(cause))
}

pub(crate) async fn steer(
    node: &Arc<Node>,
    SteerMirrorRequest { mirror, action, topics }: SteerMirrorRequest,
) -> Result<SteerMirrorResponse, ApiError> {
    let reply = calls::change(node, &mirror, Change::Steer(Steer { action, topics })).await?;
    Ok(SteerMirrorResponse { topics: reply.topics, ..Default::default() })
}

pub(crate) async fn delete(
    node: &Arc<Node>,
    request: DeleteMirrorRequest,
) -> Result<DeleteMirrorResponse, ApiError> {
    calls::change(node, &request.mirror, Change::Delete).await?;
    Ok(DeleteMirrorResponse::default())
}

pub(crate) async fn sync_groups(
    node: &Arc<Node>,
    SyncMirrorGroupsRequest { mirror, groups }: SyncMirrorGroupsRequest,
) -> Result<SyncMirrorGroupsResponse, ApiError> {
    current_image(node).await.mirror(&mirror)?;
    let groups = sync_now(node, RefreshMirrorRequest { mirror, groups, ..Default::default() });
    Ok(SyncMirrorGroupsResponse { groups: groups.await?, ..Default::default() })
}

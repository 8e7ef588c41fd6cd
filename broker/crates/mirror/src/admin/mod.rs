//! What an operator asks of a mirror. Each call ends in one decision of the controller; the
//! partitions follow by themselves, across crashes too.

mod describe;
mod forwarding;
mod sync_mode;
mod sync_source;

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_client::{ClientError, Cluster};
use ferry_metadata::Controller;
use ferry_metadata::names::{MIRROR_STATE_TOPIC, check_topic_name};
use ferry_metadata::records::Mirror;
use ferry_replica::ReplicaManager;
use ferry_wire::mirror::{
    AlterMirrorRequest, AlterMirrorResponse, CreateMirrorRequest, CreateMirrorResponse,
    DeleteMirrorRequest, DeleteMirrorResponse, DesiredState, RestartMirrorRequest,
    RestartMirrorResponse, StartMirrorRequest, StartMirrorResponse, SteerMirrorRequest,
    SteerMirrorResponse, StopMirrorRequest, StopMirrorResponse, SyncMirrorGroupsRequest,
    SyncMirrorGroupsResponse,
};
use ferry_wire::mirror_back::{
    StartMirrorBackRequest, StartMirrorBackResponse, StopMirrorBackRequest, StopMirrorBackResponse,
};
use ferry_wire::{ApiError, Offset};
use kafka_protocol::ResponseError;

use crate::channel::MirrorChannel;
use crate::coordinator::{ClusterMirrorCoordinator, topics};
use crate::leader::manager::MirrorMetadataManager;
use crate::mirror_back::Replayer;
use crate::protocol::calls::{Alteration, MirrorChange, RefreshMirrorRequest, Steer};
use crate::protocol::choice::{Choice, invalid};
use crate::protocol::config::MirrorConfig;
use crate::protocol::filter::Patterns;
use crate::source::registry::Sources;
use crate::source::{check_cluster, refusal, survey};

/// Any broker takes the operator's calls.
#[derive(Clone)]
pub struct MirrorAdmin {
    pub(crate) channel: MirrorChannel,
    pub(crate) sources: Arc<Sources>,
    pub(crate) replicas: Arc<ReplicaManager>,
    pub(crate) leader: Arc<MirrorMetadataManager>,
    pub(crate) coordinator: Arc<ClusterMirrorCoordinator>,
    pub(crate) replayer: Arc<Replayer>,
}

impl MirrorAdmin {
    pub async fn create(
        &self,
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
            ..Mirror::default()
        };
        // What the controller would refuse, or has already, needs no word with the source.
        let image = self.channel.current_image().await;
        let mut existed = !Controller::new(&image).create_mirror(mirror.clone())?;
        mirror.source_cluster_id = if existed {
            image.mirror(&name)?.source_cluster_id.clone()
        } else {
            self.contact(&name, &config, mirror.source_cluster_id, &mut warnings).await?
        };
        let mut source_cluster_id = mirror.source_cluster_id.clone();
        if config.is_sync && !existed {
            self.check_source_can_wait(&name, &config, source_cluster_id.as_deref()).await?;
        }
        if !validate_only {
            self.coordinator.auto_topics.ensure_internal_topic(MIRROR_STATE_TOPIC).await?;
            let reply = self.channel.change(&name, MirrorChange::Create(mirror)).await?;
            // Producers keep their ids for long, and those that start from now on can be forwarded.
            self.channel.move_producer_ids(&name).await?;
            existed = reply.existed;
            source_cluster_id = reply.source_cluster_id;
        }
        Ok(CreateMirrorResponse { existed, source_cluster_id, warnings, ..Default::default() })
    }

    pub async fn alter(
        &self,
        request: AlterMirrorRequest,
    ) -> Result<AlterMirrorResponse, ApiError> {
        let before = self.channel.current_image().await.mirror(&request.mirror)?.clone();
        let old = MirrorConfig::parse(&before.settings)?;
        let new = old.altered(&request.settings)?;
        let mut warnings = new.warnings();
        let repinned = new.source_cluster_id().filter(|id| Some(*id) != old.source_cluster_id());
        let pinned = repinned.map(Into::into).or(before.source_cluster_id.clone());
        let source_cluster_id = self.contact(&before.name, &new, pinned, &mut warnings).await?;
        if new.is_sync && !old.is_sync {
            self.check_source_can_wait(&before.name, &new, source_cluster_id.as_deref()).await?;
        }
        let image = self.channel.metadata.image();
        if !new.is_sync && image.topics_of_mirror(&before.name).any(|it| it.1.awaits_conclusion()) {
            warnings.push(
                "the stop now goes on as an asynchronous one, so the failover may lose \
                 transactions and group commits"
                    .into(),
            );
        }
        let alteration = Alteration {
            before: before.settings.clone(),
            after: new.settings(),
            source_cluster_id,
        };
        self.channel.change(&before.name, MirrorChange::Alter(alteration)).await?;
        // A repeat of the call must tell the source too, so the old mode does not count.
        if !new.is_sync && MirrorConfig::names_mode(&request.settings) {
            let unfinished = |cause| invalid(format!("The mirror has mode=async now. {cause}"));
            self.withdraw(&before.name).await.map_err(unfinished)?;
        }
        Ok(AlterMirrorResponse { warnings, ..Default::default() })
    }

    pub async fn start(
        &self,
        request: StartMirrorRequest,
    ) -> Result<StartMirrorResponse, ApiError> {
        self.channel.controller.catch_up().await;
        let source = self.sources.get(&request.mirror)?;
        if Patterns::parse(&request.include)?.is_empty() {
            return Err(invalid("Name the topics to start; `.*` takes all of them."));
        }
        self.release_coordinators(&source).await?;
        topics::start(&source, request).await
    }

    pub async fn restart(
        &self,
        RestartMirrorRequest { mirror, topics }: RestartMirrorRequest,
    ) -> Result<RestartMirrorResponse, ApiError> {
        self.channel.controller.catch_up().await;
        let source = self.sources.get(&mirror)?;
        let mut vouched = BTreeMap::new();
        for topic in topics {
            let name = topic.name.clone();
            check_topic_name(&name)?;
            if topic.logs.iter().any(|log| log.cut < Offset(0) || log.cut > log.end) {
                return Err(invalid(format!(
                    "A cut of '{name}' is negative, or past its log's end."
                )));
            }
            if vouched.insert(name.clone(), topic).is_some() {
                return Err(invalid(format!("Topic '{name}' is named twice.")));
            }
        }
        if vouched.is_empty() {
            return Err(invalid("Name the topics to restart."));
        }
        // The ids under which a rollback has written must not draw this cluster's own after them.
        self.channel.move_producer_ids(&mirror).await?;
        self.release_coordinators(&source).await?;
        topics::restart(&source, vouched).await
    }

    pub async fn stop(
        &self,
        StopMirrorRequest { mirror, topics }: StopMirrorRequest,
    ) -> Result<StopMirrorResponse, ApiError> {
        let chosen =
            Choice::parse(topics.clone())?.topics(&*self.channel.current_image().await, &mirror)?;
        let any = |wanted| chosen.iter().any(|(_, desired)| *desired == wanted);
        let mut response = StopMirrorResponse::default();
        let contact = self.hear_from_source(&mirror).await;
        // The sync comes first, so that a stop that has begun is never owed one.
        if let Some(Err(error)) = &contact {
            response.group_sync = error.clone().into();
        } else if any(DesiredState::Mirroring) {
            let (mirror, topics) = (mirror.clone(), topics.clone());
            let last = RefreshMirrorRequest { mirror, topics, last: true, ..Default::default() };
            match self.channel.sync_now(last).await {
                Ok(groups) => response.groups = groups,
                Err(error) => response.group_sync = error.into(),
            }
        }
        if any(DesiredState::Paused) && response.group_sync.result().is_ok() {
            response.group_sync = invalid("A paused topic is not synced.").into();
        }
        response.topics = self.channel.change(&mirror, MirrorChange::Stop(topics)).await?.topics;
        // A source that is lost goes on waiting, so that it acknowledges nothing if it returns.
        if contact == Some(Ok(())) {
            response.withdrawal = self.withdraw_after_stop(&mirror).await;
        }
        Ok(response)
    }

    pub async fn steer(
        &self,
        SteerMirrorRequest { mirror, action, topics }: SteerMirrorRequest,
    ) -> Result<SteerMirrorResponse, ApiError> {
        let reply =
            self.channel.change(&mirror, MirrorChange::Steer(Steer { action, topics })).await?;
        Ok(SteerMirrorResponse { topics: reply.topics, ..Default::default() })
    }

    pub async fn start_back(
        &self,
        request: StartMirrorBackRequest,
    ) -> Result<StartMirrorBackResponse, ApiError> {
        self.channel.change(&request.mirror.clone(), MirrorChange::StartBack(request)).await?;
        Ok(StartMirrorBackResponse::default())
    }

    pub async fn stop_back(
        &self,
        request: StopMirrorBackRequest,
    ) -> Result<StopMirrorBackResponse, ApiError> {
        self.channel.change(&request.mirror.clone(), MirrorChange::StopBack(request)).await?;
        Ok(StopMirrorBackResponse::default())
    }

    pub async fn delete(
        &self,
        request: DeleteMirrorRequest,
    ) -> Result<DeleteMirrorResponse, ApiError> {
        // Afterwards the way to the source is gone. A mirror that must stay must not free it.
        Controller::new(&*self.channel.current_image().await).delete_mirror(&request.mirror)?;
        let warnings = Vec::from_iter(self.withdraw(&request.mirror).await.err());
        self.channel.change(&request.mirror, MirrorChange::Delete).await?;
        Ok(DeleteMirrorResponse { warnings, ..Default::default() })
    }

    pub async fn sync_groups(
        &self,
        SyncMirrorGroupsRequest { mirror, groups, discover }: SyncMirrorGroupsRequest,
    ) -> Result<SyncMirrorGroupsResponse, ApiError> {
        self.channel.current_image().await.mirror(&mirror)?;
        let groups = self.channel.sync_now(RefreshMirrorRequest {
            mirror,
            groups,
            discover,
            ..Default::default()
        });
        Ok(SyncMirrorGroupsResponse { groups: groups.await?, ..Default::default() })
    }

    /// The cluster id to pin. A source that is down is no reason to refuse settings; a wrong one is.
    async fn contact(
        &self,
        name: &str,
        config: &MirrorConfig,
        pinned: Option<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<String>, ApiError> {
        match survey(&Cluster::new(self.sources.client_config(name, config)?), Some(&[])).await {
            Ok((metadata, _)) => {
                check_cluster(
                    &self.channel.identity,
                    config,
                    pinned.as_deref(),
                    &metadata.cluster_id,
                )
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
}

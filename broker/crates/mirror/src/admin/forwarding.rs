//! The operator's calls that turn forwarding on and off, describe it, and end it by a switch.

use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_metadata::records::TopicSelection;
use ferry_wire::forwarding::*;
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, ProducerId};
use kafka_protocol::ResponseError;

use super::MirrorAdmin;
use crate::fence;
use crate::forwarding::census::{Census, Reports, is_all_that_is_forwarded};
use crate::protocol::calls::{Forward, MirrorChange, RefreshMirrorRequest, RunSwitchRequest};
use crate::protocol::choice::{Choice, invalid};
use crate::source::{SourceCluster, refusal, unavailable};
use crate::switch::may_pass;

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A reply names this many obstacles, and counts the rest.
const MAX_OBSTACLES: usize = 100;

/// An error that may pass becomes an obstacle.
macro_rules! or_obstacle {
    ($attempt:expr => $response:ident) => {{
        let mut response = match $attempt {
            Err(error) if may_pass(&error) => {
                $response { obstacles: vec![error.message], ..Default::default() }
            }
            response => response?,
        };
        if let Some(more @ 1..) = response.obstacles.len().checked_sub(MAX_OBSTACLES) {
            response.obstacles.truncate(MAX_OBSTACLES);
            response.obstacles.push(format!("There are {more} more."));
        }
        Ok(response)
    }};
}

/// The chosen topics that are not stopped, in the order of their names.
fn unstopped(
    image: &ClusterImage,
    mirror: &str,
    topics: Option<String>,
) -> Result<Vec<(String, DesiredState)>, ApiError> {
    let chosen = Choice::parse(topics)?.topics(image, mirror)?.into_iter();
    Ok(chosen.filter(|it| it.1 != DesiredState::Stopped).map(|it| (it.0.name, it.1)).collect())
}

impl MirrorAdmin {
    pub async fn forward(
        &self,
        request: ForwardMirrorRequest,
    ) -> Result<ForwardMirrorResponse, ApiError> {
        or_obstacle!(self.try_to_forward(request).await => ForwardMirrorResponse)
    }

    async fn try_to_forward(
        &self,
        ForwardMirrorRequest { mirror, topics, later_include, later_exclude, elections }: ForwardMirrorRequest,
    ) -> Result<ForwardMirrorResponse, ApiError> {
        let chosen = unstopped(&*self.channel.current_image().await, &mirror, topics)?;
        if let Some((name, _)) = chosen.iter().find(|it| it.1 == DesiredState::Paused) {
            return Err(invalid(format!("Topic '{name}' is paused. Run --resume first.")));
        }
        let topics = Vec::from_iter(chosen.into_iter().map(|(name, _)| name));
        if topics.is_empty() {
            return Err(invalid(format!(
                "Mirror '{mirror}' runs no such topic. Run --start first."
            )));
        }
        let source = self.sources.get(&mirror)?;
        source.config.topic_filter(&later_include, &later_exclude)?;
        self.coordinator.auto_topics.ensure_internal_topic(OFFSETS_TOPIC).await?;
        // The first clients must find the source's ACLs and configs here.
        self.channel.sync_now(RefreshMirrorRequest::of_topics(&mirror)).await?;
        let census = Census::take(&source, &topics, &elections, false).await?;
        let is_source_open = check_rights(&source, &topics, census.reports.has_authorizer).await?;
        let mut obstacles = census.unfit_groups();
        let early =
            census.reports.early_groups.iter().filter(|it| source.config.groups.matches(it));
        obstacles.extend(early.map(|group| {
            format!(
                "Group {group:?} has begun to read here, and would not be one group with the \
                 source's. Stop its consumers here and delete it here, or exclude the group."
            )
        }));
        let leads_here = |group: &&String| {
            source.config.groups.matches(group) && census.reports.groups[*group].is_in_use
        };
        obstacles.extend(elections.own.iter().filter(leads_here).map(|group| {
            format!(
                "Group {group:?} has elected a leader here, and one that starts on the source would \
                 be a second. Stop its members here until the forwarding has begun."
            )
        }));
        // Its topics may be among these, if the playbook has listed it in the wrong wave.
        obstacles.extend(census.left_behind.iter().map(|group| {
            format!(
                "Group {group:?} has switched, but has a leader on the source, and one that starts \
                 here would be a second. Stop its members on the source for good."
            )
        }));
        obstacles.extend(census.reports.lagging);
        if !obstacles.is_empty() {
            return Ok(ForwardMirrorResponse { obstacles, ..Default::default() });
        }
        self.channel.move_producer_ids(&mirror).await?;
        let selection = TopicSelection { include: later_include, exclude: later_exclude };
        let forward = MirrorChange::Forward(Forward { topics, selection, is_source_open });
        let topics = self.channel.change(&mirror, forward).await?.topics;
        // No broker may still refuse a write once the operator has been told.
        Reports::gather(&self.channel, &[], Vec::new()).await?;
        Ok(ForwardMirrorResponse { topics, ..Default::default() })
    }

    pub async fn unforward(
        &self,
        request: UnforwardMirrorRequest,
    ) -> Result<UnforwardMirrorResponse, ApiError> {
        or_obstacle!(self.try_to_unforward(request).await => UnforwardMirrorResponse)
    }

    async fn try_to_unforward(
        &self,
        UnforwardMirrorRequest { mirror, topics, force }: UnforwardMirrorRequest,
    ) -> Result<UnforwardMirrorResponse, ApiError> {
        let chosen = unstopped(&*self.channel.current_image().await, &mirror, topics.clone())?;
        let names = Vec::from_iter(chosen.into_iter().map(|(name, _)| name));
        if !force {
            let clients = Reports::gather(&self.channel, &names, Vec::new()).await?.clients;
            if !clients.is_empty() {
                let obstacles = clients.iter().map(|it| format!("The client {it}.")).collect();
                return Ok(UnforwardMirrorResponse { obstacles, ..Default::default() });
            }
        }
        let topics = self.channel.change(&mirror, MirrorChange::Unforward(topics)).await?.topics;
        Ok(UnforwardMirrorResponse { topics, ..Default::default() })
    }

    pub async fn promote(
        &self,
        call: PromoteMirrorRequest,
    ) -> Result<PromoteMirrorResponse, ApiError> {
        let (image, mirror) = (self.channel.current_image().await, call.mirror.clone());
        image.mirror(&mirror)?;
        let request = RunSwitchRequest { metadata_end: image.end_offset(), call };
        let switched = self.channel.ask_coordinator(&mirror, request).await.map(|reply| {
            let (obstacles, topics) = (reply.obstacles, reply.topics);
            PromoteMirrorResponse { obstacles, topics, ..Default::default() }
        });
        or_obstacle!(switched => PromoteMirrorResponse)
    }

    pub async fn describe_forwarding(
        &self,
        DescribeForwardingRequest {
            mirror,
            topics,
            with_clients,
            with_direct_use,
            elections,
        }: DescribeForwardingRequest,
    ) -> Result<DescribeForwardingResponse, ApiError> {
        let image = self.channel.current_image().await;
        let switch = &image.mirror(&mirror)?.forwarding.switch;
        let (choice, mut response) =
            (Choice::parse(topics)?, DescribeForwardingResponse::default());
        for (topic, topic_mirror) in image.topics_of_mirror(&mirror) {
            if choice.takes(&topic.name) {
                let is_switching = switch.has_topic(&topic.name);
                response.topics.push(TopicForwarding {
                    name: topic.name.to_string(),
                    state: topic_mirror.forwarding,
                    switch: if is_switching { switch.phase } else { SwitchPhase::Unknown },
                    fence: topic_mirror.fence.clone(),
                });
            }
        }
        let names = response.topics.iter().map(|topic| topic.name.clone());
        let names = Vec::from_iter(names.filter(|name| image.is_forwarded(name)));
        if with_direct_use && !names.is_empty() {
            let source = self.sources.get(&mirror)?;
            let is_last = is_all_that_is_forwarded(&source, &names);
            let census = Census::take(&source, &names, &elections, is_last).await?;
            response.direct_use = census.direct_use();
            response.clients = census.reports.clients;
        } else if with_clients && !names.is_empty() {
            response.clients = Reports::gather(&self.channel, &names, Vec::new()).await?.clients;
        }
        Ok(response)
    }
}

/// Refuses where forwarding would open a door, or would not work. Returns whether the source lets
/// everyone use what has no ACL.
async fn check_rights(
    source: &SourceCluster,
    topics: &[String],
    has_authorizer: bool,
) -> Result<bool, ApiError> {
    let cluster = &source.cluster;
    let acls = cluster.acls_if_any().await.map_err(|error| match error.kind() {
        Some(ResponseError::ClusterAuthorizationFailed) => invalid(
            "The mirror may not read the source's ACLs, so it cannot refuse whom the source \
             would. Grant its user Describe on the source cluster.",
        ),
        _ => refusal(unavailable(&error)),
    })?;
    if acls.is_some() && !has_authorizer {
        return Err(invalid(
            "The source has an authorizer and a broker here has none, so anyone could write to \
             the source as the mirror's user. Set authorizer.class.name on every broker here.",
        ));
    }
    let own = ProducerId::range_of_cluster(&source.channel.identity.cluster_id);
    let answers = fence::offer_bad_batch(cluster, topics, own).await;
    for answer in answers.map_err(|error| refusal(unavailable(&error)))? {
        let remedy = match answer.refusal {
            Some(ResponseError::TopicAuthorizationFailed) => {
                "Grant the mirror's user Write on it, and lift any fence."
            }
            Some(ResponseError::ClusterAuthorizationFailed) => {
                "Grant the mirror's user IdempotentWrite on the source cluster."
            }
            Some(ResponseError::MessageTooLarge) => {
                "Lift its fence, which is its max.message.bytes."
            }
            _ => continue,
        };
        let topic = answer.topic;
        return Err(invalid(format!("The source would refuse writes to '{topic}'. {remedy}")));
    }
    if acls.is_none() {
        return Ok(false);
    }
    // If it cannot be found out, nobody gets a right by it unless the operator says so.
    let is_open = fence::is_open_by_default(cluster, &topics[0], PROBE_TIMEOUT).await;
    Ok(is_open.ok().flatten().unwrap_or(source.config.source_allows_everyone))
}

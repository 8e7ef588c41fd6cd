//! Relays the calls about a group that lives on the source. Its direct and its moved members are
//! then one group.
//!
//! A group lives here once it has members or commits here, or a switch has named it. Any other
//! lives on the source if it uses a forwarded topic, or has members that use no topic at all, as
//! Kafka Connect's do.

mod membership;
mod memory;
mod offsets;
mod staging;

use std::collections::BTreeSet;
use std::sync::Arc;

use ferry_client::{CoordinatorKind, GroupDescription, GroupOffsets};
use ferry_coordinator::group::GroupShard;
use ferry_metadata::ClusterImage;
use ferry_metadata::records::{Switch, SwitchedGroup};
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::SwitchPhase;
use ferry_wire::mirror::{ForwardingState, LEASE_PROTOCOL_TYPE};
use ferry_wire::security::{Operation, ResourceType};
use ferry_wire::{ApiError, LeaderEpoch, Timestamp};
use kafka_protocol::ResponseError;
use tokio::time::Instant;

pub(crate) use self::membership::release_members;
pub(super) use self::memory::RelayedGroups;
use super::in_flight::Call;
use super::relay::{Relay, TRY_AGAIN, as_coordinator};
use super::session::MovedClient;
use super::{Forwarder, MAX_HOLD};
use crate::source::{SourceCluster, refusal, unavailable};

/// What a call says about where its group lives.
#[derive(Clone, Copy)]
pub enum GroupCall<'a> {
    /// It has the topics that the member subscribes to.
    Join(&'a [String]),
    Heartbeat,
    /// Any other call of a member: a sync or a leave.
    Member,
    /// It has the topics of the offsets, and whether they come from a member.
    Commit(&'a [String], bool),
    /// It has the topics that it asks about, if it names any.
    Read(&'a [String]),
    Delete,
}

impl GroupCall<'_> {
    fn topics(&self) -> &[String] {
        match self {
            Self::Join(topics) | Self::Commit(topics, _) | Self::Read(topics) => topics,
            _ => &[],
        }
    }

    /// Heartbeats go on during a switch, so that no session ends if it is called off.
    fn changes_group(self) -> bool {
        !matches!(self, Self::Heartbeat | Self::Read(_))
    }

    fn operation(self) -> Operation {
        match self {
            Self::Read(_) => Operation::Describe,
            Self::Delete => Operation::Delete,
            _ => Operation::Read,
        }
    }
}

/// The way to one group on the source, for one call.
pub struct GroupRelay<'a> {
    forwarder: &'a Forwarder,
    client: MovedClient<'a>,
    relay: Relay<'a>,
    /// The epoch in which this broker coordinates the group here.
    epoch: LeaderEpoch,
    _call: Option<Call>,
}

/// A group as the source has it.
pub(crate) struct SourceGroup {
    pub description: GroupDescription,
    pub offsets: GroupOffsets,
}

impl SourceGroup {
    /// The topics that it has offsets on, or that its members are known to read.
    pub fn topics(&self) -> BTreeSet<&str> {
        let read = self.description.members.iter().flat_map(|it| it.topics.iter().flatten());
        self.offsets.keys().map(|it| &*it.topic).chain(read.map(String::as_str)).collect()
    }

    /// Returns whether it has members that are no consumers, such as Kafka Connect's workers.
    pub fn elects(&self) -> bool {
        let GroupDescription { members, protocol_type, .. } = &self.description;
        !members.is_empty() && !["consumer", LEASE_PROTOCOL_TYPE].contains(&&**protocol_type)
    }

    /// Returns whether it has members that say nothing of their topics.
    pub fn may_use_any_topic(&self) -> bool {
        self.elects() || self.description.members.iter().any(|member| member.topics.is_none())
    }
}

impl Forwarder {
    /// Returns `None` if the group lives here. It waits while a switch holds the call.
    pub async fn route_group<'a>(
        &'a self,
        client: MovedClient<'a>,
        group: &str,
        call: GroupCall<'_>,
    ) -> Result<Option<GroupRelay<'a>>, ResponseError> {
        if self.image().forwarding_mirror().is_none() {
            return Ok(None);
        }
        let deadline = Instant::now() + MAX_HOLD;
        let (source, counted) = loop {
            let counted = call.changes_group().then(|| self.group_calls.enter(group.into()));
            let image = self.image();
            let source = self.source_of_group(&image, group, call).await.map_err(as_coordinator)?;
            let Some(source) = source else { return Ok(None) };
            let right = (call.operation(), ResourceType::Group, group);
            match self.rights.check(&source, client, right).await.map_err(as_coordinator) {
                // Whom only this cluster lets look at the group sees the mirror's copy of it.
                Err(ResponseError::GroupAuthorizationFailed)
                    if matches!(call, GroupCall::Read(_)) =>
                {
                    return Ok(None);
                }
                checked => checked?,
            }
            // A switch does not wait for a group that it has not heard of, so one may have begun
            // meanwhile.
            if switch_of(&self.image()) != switch_of(&image) {
                continue;
            }
            if !(call.changes_group() && is_held(&image, group, call.topics())) {
                break (source, counted);
            }
            drop(counted);
            self.hold(&image, deadline).await.then_some(()).ok_or(TRY_AGAIN)?;
        };
        let epoch = self.coordinator_epoch(group).ok_or(TRY_AGAIN)?;
        if !matches!(call, GroupCall::Read(_) | GroupCall::Delete) {
            self.sessions.note_use(client, UseKind::Group, group);
            self.relayed_groups.note_topics(group, epoch, call.topics());
        }
        let (kind, key) = (CoordinatorKind::Group, group.to_owned());
        let relay = Relay { source, client: Some((&self.sessions, client)), kind, key };
        Ok(Some(GroupRelay { forwarder: self, client, relay, epoch, _call: counted }))
    }

    /// Returns the source if the group lives there.
    pub(super) async fn source_of_group(
        &self,
        image: &Arc<ClusterImage>,
        group: &str,
        call: GroupCall<'_>,
    ) -> Result<Option<Arc<SourceCluster>>, ApiError> {
        let source = self.source_in(image)?.filter(|source| source.config.groups.matches(group));
        let source = source.filter(|_| !group.starts_with(LEASE_PROTOCOL_TYPE));
        let Some(source) = source else { return Ok(None) };
        if self.is_group_in_use(image, group).await? || has_switched(image, group) {
            return Ok(None);
        }
        let topics = call.topics();
        let is_plain = match call {
            GroupCall::Heartbeat | GroupCall::Member | GroupCall::Commit(_, true) => true,
            GroupCall::Join(topics) => topics.is_empty(),
            _ => false,
        };
        let is_forwarded = |topic: &str| image.is_forwarded(topic);
        if is_plain || is_staged(image, group) || topics.iter().any(|it| is_forwarded(it)) {
            return Ok(Some(source));
        }
        let is_copied = |topic: &String| image.topic(topic).is_some_and(|it| it.is_mirrored(0));
        let theirs = match source_group(&source, group).await {
            Ok(theirs) => theirs,
            // This cluster's own applications must not depend on the source.
            Err(_) if !topics.is_empty() && !topics.iter().any(is_copied) => return Ok(None),
            Err(error) => return Err(error),
        };
        let lives_there = theirs
            .is_some_and(|it| it.may_use_any_topic() || it.topics().into_iter().any(is_forwarded));
        Ok(lives_there.then_some(source))
    }

    /// It fails unless this broker is the group's coordinator.
    pub(super) async fn is_group_in_use(
        &self,
        image: &Arc<ClusterImage>,
        group: &str,
    ) -> Result<bool, ApiError> {
        let (seen, id) = (image.clone(), group.to_owned());
        let is_in_use = move |committed: &GroupShard, latest: &GroupShard| {
            let copied_since = |topic: &str| copied_since(&seen, topic);
            committed.is_in_use(&id, copied_since) || latest.is_in_use(&id, copied_since)
        };
        let is_in_use = self.groups.read(group, is_in_use).await?;
        // A switch may have begun, and staged the group, since `image`.
        Ok(is_in_use && !is_staged(image, group) && !is_staged(&self.image(), group))
    }

    /// The groups that have begun to live here, and that use only mirrored topics, one of these
    /// among them. Each would be a second group beside the source's.
    pub(super) async fn early_groups(
        &self,
        image: &Arc<ClusterImage>,
        topics: &[String],
    ) -> Result<Vec<String>, ApiError> {
        let waiting = BTreeSet::from_iter(topics.iter().filter(|it| !image.is_forwarded(it)));
        if waiting.is_empty() {
            return Ok(Vec::new());
        }
        let seen = image.clone();
        let in_use = move |shard: &GroupShard| shard.groups_in_use(|it| copied_since(&seen, it));
        let shards =
            self.groups.read_all(in_use).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let lives_here = |topic: &String| image.topic(topic).is_some_and(|it| !it.is_mirrored(0));
        let early = shards.into_iter().flatten().filter(|(_, used)| {
            used.iter().any(|it| waiting.contains(it)) && !used.iter().any(lives_here)
        });
        Ok(early.map(|(group, _)| group).collect())
    }

    pub(super) fn coordinator_epoch(&self, group: &str) -> Option<LeaderEpoch> {
        let partition = self.replicas.leader(&self.groups.partition_of(group).ok()?).ok()?;
        Some(partition.leadership().ok()?.epoch)
    }
}

fn copied_since(image: &ClusterImage, topic: &str) -> Timestamp {
    let mirror = image.topic(topic).and_then(|topic| topic.mirror.as_ref());
    mirror.map_or(Timestamp::NONE, |mirror| mirror.started)
}

pub(super) fn has_switched(image: &ClusterImage, group: &str) -> bool {
    let mut switched = image.mirrors().flat_map(|mirror| &mirror.switched_groups);
    let topic_of = |it: &SwitchedGroup| image.topic(&it.topic).map(|topic| topic.forwarding());
    switched.any(|it| it.group == group && topic_of(it) == Some(ForwardingState::Switched))
}

fn switch_of(image: &ClusterImage) -> Option<&Switch> {
    image.forwarding_mirror().map(|mirror| &mirror.forwarding.switch)
}

fn is_staged(image: &ClusterImage, group: &str) -> bool {
    switch_of(image).is_some_and(|switch| switch.has_group(group))
}

fn is_held(image: &ClusterImage, group: &str, topics: &[String]) -> bool {
    switch_of(image).is_some_and(|switch| {
        let is_involved = switch.is_last
            || switch.has_group(group)
            || topics.iter().any(|topic| switch.has_topic(topic));
        switch.phase == SwitchPhase::Holding && is_involved
    })
}

/// Returns `None` if the source hides the group from the mirror, which then cannot relay it.
async fn source_group(
    source: &SourceCluster,
    group: &str,
) -> Result<Option<SourceGroup>, ApiError> {
    let (cluster, names) = (source.cluster.with_timeout(MAX_HOLD / 5), [group.to_owned()]);
    let (described, offsets) =
        tokio::join!(cluster.describe_groups(&names), cluster.committed_offsets(&names));
    let found = described.all().and_then(|described| Ok((described, offsets.all()?)));
    match found {
        Ok((described, offsets)) => {
            let mut both = described.into_values().zip(offsets.into_values());
            Ok(both.next().map(|(description, offsets)| SourceGroup { description, offsets }))
        }
        Err(error) if error.kind() == Some(ResponseError::GroupAuthorizationFailed) => Ok(None),
        Err(error) => Err(refusal(unavailable(&error))),
    }
}

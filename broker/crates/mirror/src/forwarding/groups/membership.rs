//! Relays the calls of a group's members, and those about the group as a whole.
//!
//! The client speaks this broker's versions, which may be newer than the source's. So what the
//! source cannot be told is left out where that is harmless, and refused where it is not.

use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, CoordinatorKind};
use ferry_coordinator::group::Caller;
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, GroupId, HeartbeatRequest, JoinGroupRequest,
    JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest, SyncGroupResponse,
};

use super::GroupRelay;
use super::memory::RelayedGroup;
use crate::forwarding::relay::{Relay, RelayCall, TRY_AGAIN};
use crate::protocol::calls::RefreshMirrorRequest;
use crate::source::SourceCluster;

const FIRST_JOIN_WITH_INSTANCE: i16 = 5;
/// This holds for SyncGroup, Heartbeat and LeaveGroup.
const FIRST_WITH_INSTANCE: i16 = 3;
const FIRST_SYNC_WITH_PROTOCOL: i16 = 5;
/// A rebalance lasts as long as its slowest member allows, which is this by default.
const REBALANCE_TIME: Duration = Duration::from_mins(5);

/// A static member must not silently become a dynamic one.
pub(super) fn check_instance<T>(instance: &Option<T>, is_known: bool) -> Result<(), ResponseError> {
    if instance.is_some() && !is_known { Err(ResponseError::UnsupportedVersion) } else { Ok(()) }
}

impl GroupRelay<'_> {
    pub(super) fn id(&self) -> GroupId {
        GroupId(text(&self.relay.key))
    }

    pub(super) fn remember<T>(&self, change: impl FnOnce(&mut RelayedGroup) -> T) -> T {
        self.forwarder.relayed_groups.change(&self.relay.key, self.epoch, change)
    }

    /// `version` is the client's, and `topics` are those that it subscribes to.
    pub async fn join(
        &self,
        request: &JoinGroupRequest,
        version: i16,
        topics: &[String],
    ) -> Result<JoinGroupResponse, ResponseError> {
        self.require_copies(topics).await?;
        let rebalance_timeout_ms = match request.rebalance_timeout_ms {
            -1 => request.session_timeout_ms,
            given => given,
        };
        let build = |version| {
            check_instance(&request.group_instance_id, version >= FIRST_JOIN_WITH_INSTANCE)?;
            Ok(request.clone().with_reason(None))
        };
        let own = Duration::from_millis(rebalance_timeout_ms.max(0).unsigned_abs().into());
        let call = RelayCall::up_to(version, build, |it: &JoinGroupResponse| it.error_code);
        let response = self.relay.call(RelayCall { wait: own.max(REBALANCE_TIME), ..call }).await?;
        if response.error_code != 0 {
            return Ok(response);
        }
        self.remember(|group| {
            group.leader = Some(response.leader.to_string());
            let member = group.note_member(&response.member_id, response.generation_id);
            member.timeouts = Some((request.session_timeout_ms, rebalance_timeout_ms));
        });
        // As the leader, it assigns the other members' topics too.
        let mut others = Vec::new();
        for member in &response.members {
            let (kind, metadata) = (&request.protocol_type, &member.metadata);
            others.extend(ferry_coordinator::group::subscribed_topics(kind, metadata));
        }
        self.require_copies(&others).await?;
        Ok(response.with_protocol_type(Some(request.protocol_type.clone())))
    }

    /// A member that cannot see a topic would leave its partitions unread.
    async fn require_copies(&self, topics: &[String]) -> Result<(), ResponseError> {
        let (forwarder, source) = (self.forwarder, &self.relay.source);
        let absent = |topics: &[String]| {
            let image = forwarder.image();
            Vec::from_iter(topics.iter().filter(|it| image.topic(it).is_none()).cloned())
        };
        let missing = absent(topics);
        if missing.is_empty() {
            return Ok(());
        }
        let found = source.survey(Some(&missing)).await.map_err(|_| TRY_AGAIN)?.0.topics;
        let found = Vec::from_iter(found.into_keys());
        if !found.is_empty() {
            _ = forwarder.channel.sync_now(RefreshMirrorRequest::of_topics(&source.mirror)).await;
            forwarder.channel.controller.catch_up().await;
        }
        let Some(topic) = absent(&found).pop() else { return Ok(()) };
        let (mirror, group) = (&source.mirror, &self.relay.key);
        tracing::warn!(mirror, "group {group:?} cannot be joined here: start its topic {topic:?}");
        Err(ResponseError::PolicyViolation)
    }

    pub async fn sync(
        &self,
        request: &SyncGroupRequest,
    ) -> Result<SyncGroupResponse, ResponseError> {
        let build = |version| {
            check_instance(&request.group_instance_id, version >= FIRST_WITH_INSTANCE)?;
            Ok(match version {
                FIRST_SYNC_WITH_PROTOCOL.. => request.clone(),
                _ => request.clone().with_protocol_type(None).with_protocol_name(None),
            })
        };
        // From that version on, Kafka refuses a sync that names no protocol.
        let newest =
            request.protocol_type.as_ref().map_or(FIRST_SYNC_WITH_PROTOCOL - 1, |_| i16::MAX);
        let call = RelayCall::up_to(newest, build, |it: &SyncGroupResponse| it.error_code);
        let mut response = self.relay.call(RelayCall { wait: REBALANCE_TIME, ..call }).await?;
        if response.error_code == 0 && response.protocol_type.is_none() {
            response.protocol_type.clone_from(&request.protocol_type);
            response.protocol_name.clone_from(&request.protocol_name);
        }
        Ok(response)
    }

    pub async fn heartbeat(&self, member: &Caller) -> Result<(), ResponseError> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.id())
            .with_member_id(text(&member.member_id))
            .with_group_instance_id(member.instance_id.as_ref().map(text))
            .with_generation_id(member.generation);
        let build = |version| {
            check_instance(&member.instance_id, version >= FIRST_WITH_INSTANCE)?;
            Ok(request.clone())
        };
        let call = RelayCall::<HeartbeatRequest, _>::up_to(i16::MAX, build, |it| it.error_code);
        result(self.relay.call(call).await?.error_code)?;
        self.remember(|group| _ = group.note_member(&member.member_id, member.generation));
        Ok(())
    }

    /// Answers for each member in turn.
    pub async fn leave(
        &self,
        members: &[MemberIdentity],
    ) -> Result<Vec<MemberResponse>, ResponseError> {
        let mut answers = Vec::new();
        for member in members {
            let build = |version| {
                check_instance(&member.group_instance_id, version >= FIRST_WITH_INSTANCE)?;
                let request = LeaveGroupRequest::default().with_group_id(self.id());
                Ok(match version {
                    FIRST_WITH_INSTANCE.. => {
                        request.with_members(vec![member.clone().with_reason(None)])
                    }
                    _ => request.with_member_id(member.member_id.clone()),
                })
            };
            let call =
                RelayCall::<LeaveGroupRequest, _>::up_to(i16::MAX, build, |it| it.error_code);
            let response = self.relay.call(call).await?;
            let code = response.members.first().map_or(response.error_code, |it| it.error_code);
            self.remember(|group| group.members.remove(member.member_id.as_str()));
            let answer = MemberResponse::default().with_member_id(member.member_id.clone());
            let answer = answer.with_group_instance_id(member.group_instance_id.clone());
            answers.push(answer.with_error_code(code));
        }
        Ok(answers)
    }

    pub async fn describe(&self) -> Result<DescribedGroup, ResponseError> {
        let names = [self.relay.key.clone()];
        let described = self.relay.source.cluster.describe_classic_groups(&names).await.all();
        let lasting = |error: ClientError| error.kind().filter(|_| !error.is_retriable());
        let described = described.map_err(|error| lasting(error).unwrap_or(TRY_AGAIN))?;
        let group = described.into_values().next().filter(|it| &*it.group_state != "Dead");
        group.ok_or(ResponseError::GroupIdNotFound)
    }

    pub async fn delete(&self) -> Result<(), ResponseError> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.id()]);
        let code = |it: &DeleteGroupsResponse| it.results.first().map_or(0, |it| it.error_code);
        let call = RelayCall::up_to(i16::MAX, |_| Ok(request.clone()), code);
        result(code(&self.relay.call(call).await?))
    }
}

pub(super) fn result(code: i16) -> Result<(), ResponseError> {
    ResponseError::try_from_code(code).map_or(Ok(()), Err)
}

/// Takes the members of groups that have moved out of the source's, where they would look like
/// stragglers until their sessions end. Nothing depends on its success.
pub(crate) async fn release_members(source: Arc<SourceCluster>, groups: Vec<String>) {
    for (key, described) in source.cluster.describe_classic_groups(&groups).await {
        let request = LeaveGroupRequest::default().with_group_id(GroupId(text(&key)));
        let relay =
            Relay { source: source.clone(), client: None, kind: CoordinatorKind::Group, key };
        for member in described.into_iter().flat_map(|group| group.members) {
            let build = |_| Ok(request.clone().with_member_id(member.member_id.clone()));
            let newest = FIRST_WITH_INSTANCE - 1;
            let call = RelayCall::<LeaveGroupRequest, _>::up_to(newest, build, |it| it.error_code);
            _ = relay.call(call).await;
        }
    }
}

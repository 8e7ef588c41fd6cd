//! ConsumerGroupHeartbeat.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferry_wire::{ApiError, TopicId, format_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::subscriptions::compile;
use super::{AWAY_EPOCH, ConsumerGroup, Current, Member, MemberState, Partitions};
use crate::group::key::MAX_NAME_BYTES;
use crate::group::operation::{GroupOperation, Timer};
use crate::group::{Client, GroupConfig};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;

/// A request that passed the checks that need no group. A field that it leaves out is unchanged.
pub(in crate::group) struct Heartbeat<'a> {
    request: &'a ConsumerGroupHeartbeatRequest,
    client: Client,
    member_id: String,
    owned: Option<Partitions>,
}

impl<'a> Heartbeat<'a> {
    pub fn new(
        request: &'a ConsumerGroupHeartbeatRequest,
        client: Client,
        operation: &mut GroupOperation<'_>,
    ) -> Result<Self, ApiError> {
        let member_id = match &*request.member_id {
            // Since version 1 a client makes up its own id.
            "" if client.version == 0 && request.member_epoch == JOIN_EPOCH => {
                format_uuid(operation.new_id())
            }
            given => given.to_owned(),
        };
        if let Some(fault) = find_fault(request, &member_id) {
            return Err(ApiError::new(ResponseError::InvalidRequest, fault));
        }
        let known = || operation.config.assignors.iter().map(|assignor| assignor.name());
        if let Some(name) = request.server_assignor.as_deref()
            && !known().any(|known| known == name)
        {
            let known = known().collect::<Vec<_>>().join(", ");
            let message = format!("Set group.remote.assignor to one of: {known}.");
            return Err(ApiError::new(ResponseError::UnsupportedAssignor, message));
        }
        let owned = request.topic_partitions.as_ref().map(|topics| {
            let partitions = topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|partition| (TopicId(topic.topic_id), *partition))
            });
            partitions.collect()
        });
        Ok(Self { request, client, member_id, owned })
    }

    pub fn is_join(&self) -> bool {
        self.request.member_epoch == JOIN_EPOCH
    }

    pub fn is_leave(&self) -> bool {
        self.request.member_epoch < JOIN_EPOCH
    }

    /// A client sends everything when it may have missed an answer.
    fn is_full(&self) -> bool {
        self.request.rebalance_timeout_ms != -1 && subscribes(self.request) && self.owned.is_some()
    }

    fn apply_to(&self, mut member: Member) -> Result<Member, ApiError> {
        let request = self.request;
        let given = |value: &Option<StrBytes>| value.as_ref().map(ToString::to_string);
        member.instance_id = given(&request.instance_id).or(member.instance_id);
        member.rack_id = given(&request.rack_id).or(member.rack_id);
        member.assignor = given(&request.server_assignor).or(member.assignor);
        member.client_id.clone_from(&self.client.id);
        member.client_host.clone_from(&self.client.host);
        member.classic = None;
        if request.rebalance_timeout_ms != -1 {
            member.rebalance_timeout_ms = request.rebalance_timeout_ms;
        }
        // A join says all there is, so what it leaves out must not be inherited.
        if self.is_join() {
            member.topics.clear();
        }
        if let Some(names) = &request.subscribed_topic_names {
            let names: BTreeSet<_> = names.iter().map(|name| name.to_string()).collect();
            member.topics = names.into_iter().collect();
        }
        let regex = given(&request.subscribed_topic_regex).or(self.is_join().then(String::new));
        if let Some(pattern) = regex.filter(|pattern| *pattern != member.regex) {
            compile(&pattern).map_err(|error| {
                let message = format!("The subscription is not an RE2 pattern: {error}");
                ApiError::new(ResponseError::InvalidRegularExpression, message)
            })?;
            member.regex = pattern;
        }
        Ok(member)
    }

    fn refusal(&self, kind: ResponseError) -> ApiError {
        let (member, group) = (&self.member_id, &*self.request.group_id);
        let instance = self.request.instance_id.as_deref().unwrap_or_default();
        let message = match kind {
            ResponseError::FencedInstanceId => {
                format!("Another member has taken over the instance id {instance}.")
            }
            ResponseError::UnreleasedInstanceId => {
                format!("A member with the instance id {instance} is still in group {group}.")
            }
            ResponseError::FencedMemberEpoch => format!(
                "Epoch {} is not that of member {member}. Give up all partitions and join again.",
                self.request.member_epoch
            ),
            ResponseError::GroupMaxSizeReached => {
                format!("Group {group} is as large as group.consumer.max.size allows.")
            }
            _ => format!("Member {member} is not in group {group}."),
        };
        ApiError::new(kind, message)
    }
}

fn subscribes(request: &ConsumerGroupHeartbeatRequest) -> bool {
    request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some()
}

fn find_fault(request: &ConsumerGroupHeartbeatRequest, member_id: &str) -> Option<String> {
    let names = [
        ("GroupId", Some(&**request.group_id)),
        ("MemberId", Some(member_id)),
        ("InstanceId", request.instance_id.as_deref()),
        ("RackId", request.rack_id.as_deref()),
    ];
    let is_bad = |name: &str| name.trim().is_empty() || name.len() > MAX_NAME_BYTES;
    if let Some((field, _)) = names.iter().find(|(_, name)| name.is_some_and(is_bad)) {
        return Some(format!("{field} must have from 1 to {MAX_NAME_BYTES} bytes."));
    }
    let regex = request.subscribed_topic_regex.as_deref();
    let topics = request.subscribed_topic_names.iter().flatten().map(|name| &***name);
    if topics.chain(regex).any(|name| name.len() > MAX_NAME_BYTES) {
        return Some(format!("A subscribed name or pattern has over {MAX_NAME_BYTES} bytes."));
    }
    let fault = match request.member_epoch {
        JOIN_EPOCH if request.rebalance_timeout_ms == -1 => "A join needs RebalanceTimeoutMs.",
        JOIN_EPOCH if request.topic_partitions.as_ref().is_none_or(|it| !it.is_empty()) => {
            "A join needs an empty list of TopicPartitions."
        }
        JOIN_EPOCH if !subscribes(request) => {
            "A join needs SubscribedTopicNames or SubscribedTopicRegex."
        }
        AWAY_EPOCH if request.instance_id.is_none() => "MemberEpoch -2 needs an InstanceId.",
        ..AWAY_EPOCH => "MemberEpoch cannot be below -2.",
        _ => return None,
    };
    Some(fault.to_owned())
}

impl ConsumerGroup {
    /// Returns a draft of the group after the heartbeat. A refusal changes no timer.
    pub fn heartbeat(
        &self,
        heartbeat: Heartbeat<'_>,
        topics_changed: bool,
        operation: &mut GroupOperation<'_>,
    ) -> Result<(Self, ConsumerGroupHeartbeatResponse), ApiError> {
        let member_id = &heartbeat.member_id;
        let known_as =
            self.identify(&heartbeat, operation.config).map_err(|kind| heartbeat.refusal(kind))?;
        let mut draft = self.clone();
        let mut response =
            ConsumerGroupHeartbeatResponse::default().with_member_id(Some(text(member_id)));
        if heartbeat.is_leave() {
            response.member_epoch = heartbeat.request.member_epoch;
            draft.leave(member_id, response.member_epoch, operation);
            return Ok((draft, response));
        }
        let member = self.members.get(known_as).map(|it| (**it).clone()).unwrap_or_default();
        let member = heartbeat.apply_to(member)?;
        if known_as != member_id || self.current_of(member_id).epoch == AWAY_EPOCH {
            draft.replace_static_member(known_as, member_id, operation);
        }
        let before = draft.current_of(member_id);
        draft.update_member(member_id, member.clone(), topics_changed, operation);
        draft.reconcile(member_id, heartbeat.owned.as_ref());
        let after = draft.current_of(member_id);

        member.keep_alive(member_id, operation);
        if after != before || heartbeat.is_join() {
            operation.cancel(Timer::Rebalance(member_id.clone()));
        }
        if after.state == MemberState::UnrevokedPartitions {
            member.expect_progress(member_id, operation);
        }
        response.member_epoch = after.epoch;
        response.heartbeat_interval_ms =
            i32::try_from(operation.config.heartbeat_interval_of(operation.group_id).as_millis())
                .unwrap_or(i32::MAX);
        let is_behind = heartbeat.request.member_epoch != before.epoch;
        if heartbeat.is_full() || is_behind || after.assigned != before.assigned {
            let topics = after.assigned.by_topic().into_iter().map(|(topic, partitions)| {
                TopicPartitions::default().with_topic_id(topic.0).with_partitions(partitions)
            });
            response.assignment =
                Some(Assignment::default().with_topic_partitions(topics.collect()));
        }
        Ok((draft, response))
    }

    /// Checks that the sender may speak, and returns the id that the group knows it by: its own,
    /// unless it takes the place of a static member.
    fn identify<'a>(
        &'a self,
        heartbeat: &'a Heartbeat<'_>,
        config: &GroupConfig,
    ) -> Result<&'a String, ResponseError> {
        let member_id = &heartbeat.member_id;
        let instance_id = heartbeat.request.instance_id.as_deref();
        if heartbeat.is_join() {
            if !self.has_room_for(member_id, instance_id, config.consumer_max_size) {
                return Err(ResponseError::GroupMaxSizeReached);
            }
            let Some((holder_id, holder)) = instance_id.and_then(|id| self.static_member(id))
            else {
                return Ok(member_id);
            };
            // A classic member never says that it is away.
            let released = holder_id == member_id
                || holder.classic.is_some()
                || self.current_of(holder_id).epoch == AWAY_EPOCH;
            return if released { Ok(holder_id) } else { Err(ResponseError::UnreleasedInstanceId) };
        }
        self.check_member(member_id, instance_id)?;
        let (epoch, current) = (heartbeat.request.member_epoch, self.current_of(member_id));
        // The answer that raised its epoch may have been lost.
        let missed_an_answer = epoch == current.previous_epoch
            && epoch < current.epoch
            && heartbeat.owned.as_ref().is_some_and(|it| it.0.is_subset(&current.assigned.0));
        if heartbeat.is_leave() || epoch == current.epoch || missed_an_answer {
            Ok(member_id)
        } else {
            Err(ResponseError::FencedMemberEpoch)
        }
    }

    fn leave(&mut self, member_id: &str, epoch: i32, operation: &mut GroupOperation<'_>) {
        if epoch == LEAVE_EPOCH {
            tracing::info!(group = operation.group_id, "{member_id} left");
            return self.expel(&[member_id.to_owned()], operation);
        }
        // Its session runs on. Until that ends, its partitions wait for it.
        let before = (*self.current_of(member_id)).clone();
        let away = Current { epoch: AWAY_EPOCH, revoking: Partitions::default(), ..before };
        self.current.insert(member_id.to_owned(), Arc::new(away));
        operation.cancel(Timer::Rebalance(member_id.to_owned()));
    }
}

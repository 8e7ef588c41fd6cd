//! Finding, listing and describing groups.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::fields::Reader;
use ferry_wire::{WireError, text};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, try_join_all};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, FindCoordinatorRequest, GroupId,
    ListGroupsRequest, consumer_group_describe_response, describe_groups_response,
};

use super::fan_out::{Replies, Routed};
use super::metadata::MAX_CACHED_ROUTES;
use super::{Answers, Cluster, Metadata, host_and_port};
use crate::{ClientError, Connection};

const OFFSETS_TOPIC: &str = "__consumer_offsets";
const CONSUMER: &str = "consumer";
const DEAD: &str = "Dead";

/// From this version one FindCoordinator can ask about many groups.
const BATCHED_LOOKUP_SINCE: i16 = 4;
const LOOKUPS_AT_ONCE: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupDescription {
    /// As Kafka names it. A group that does not exist is `Dead`.
    pub state: String,
    pub protocol_type: String,
    /// Consumers that assign their own partitions never appear here, even while they run.
    pub members: Vec<GroupMember>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupMember {
    pub client_id: String,
    pub client_host: String,
    /// What it subscribes to or is assigned. `None` if the coordinator does not say, as during a
    /// rebalance.
    pub topics: Option<BTreeSet<String>>,
}

impl GroupDescription {
    /// Whether some member reads the topic, or cannot be shown not to.
    pub fn may_consume(&self, topic: &str) -> bool {
        let reads = |member: &GroupMember| member.topics.as_ref().is_none_or(|t| t.contains(topic));
        self.members.iter().any(reads)
    }
}

impl Cluster {
    /// Every group that this client may describe. Fails rather than miss those of a coordinator
    /// that is down, loading or moving.
    pub async fn list_groups(&self) -> Result<BTreeSet<String>, ClientError> {
        self.retrying(|| async {
            let before = self.coordinators().await?;
            let asked: Vec<_> =
                before.brokers.values().map(|b| self.groups_at(&b.address)).collect();
            let groups = try_join_all(asked).await?;
            if self.coordinators().await? != before {
                return Err(ClientError::refused(
                    "the list of groups",
                    ResponseError::NotCoordinator,
                ));
            }
            Ok(groups.into_iter().flatten().collect())
        })
        .await
    }

    /// The brokers, and the leaders of the offsets topic if this client may see them.
    async fn coordinators(&self) -> Result<Metadata, ClientError> {
        let (mut metadata, errors) = self.survey(Some(&[OFFSETS_TOPIC.to_owned()])).await?;
        let starting = Some(ResponseError::LeaderNotAvailable);
        let mut ready = errors.values().all(|error| error.kind() != starting);
        for partition in metadata.topics.values_mut().flat_map(|topic| &mut topic.partitions) {
            ready &= partition.leader.is_some_and(|id| metadata.brokers.contains_key(&id));
            partition.isr.clear();
        }
        // KRaft brokers name a random broker here.
        metadata.controller = None;
        let refusal =
            || ClientError::refused("the list of groups", ResponseError::CoordinatorNotAvailable);
        ready.then_some(metadata).ok_or_else(refusal)
    }

    async fn groups_at(&self, address: &str) -> Result<Vec<String>, ClientError> {
        let reply = self.connection(address).await?.send(&ListGroupsRequest::default()).await?;
        ClientError::check(format_args!("the groups of {address}"), reply.error_code, None)?;
        let mut groups = Vec::new();
        for group in reply.groups {
            self.remember_coordinator(&group.group_id, address);
            groups.push(group.group_id.to_string());
        }
        Ok(groups)
    }

    fn remember_coordinator(&self, group: &str, address: &str) {
        let coordinators = &mut self.cache.lock().coordinators;
        if coordinators.len() > MAX_CACHED_ROUTES {
            coordinators.clear();
        }
        coordinators.insert(group.to_owned(), address.to_owned());
    }

    /// Describes groups of the classic protocol and of KIP-848 alike.
    pub async fn describe_groups(&self, groups: &[String]) -> Answers<String, GroupDescription> {
        self.fan_out(groups.to_vec(), |_| 200, describe).await
    }
}

async fn describe(
    connection: Connection,
    groups: Vec<String>,
) -> Replies<String, GroupDescription> {
    let not_found = ResponseError::GroupIdNotFound.code();
    let request =
        DescribeGroupsRequest::default().with_groups(groups.iter().map(|g| group_id(g)).collect());
    let mut replies = BTreeMap::new();
    let mut not_classic = Vec::new();
    for group in connection.send(&request).await?.groups {
        let name = group.group_id.to_string();
        let missing =
            group.error_code == not_found || (group.error_code == 0 && &*group.group_state == DEAD);
        let described = if missing {
            not_classic.push(group.group_id);
            Ok(GroupDescription { state: DEAD.to_owned(), ..GroupDescription::default() })
        } else {
            check_group(&name, group.error_code).map(|()| classic_group(&group))
        };
        replies.insert(name, described);
    }
    if !not_classic.is_empty() && connection.version_of::<ConsumerGroupDescribeRequest>().is_ok() {
        // Until the second reply speaks of a group, nothing is known about it.
        let mut absent: BTreeMap<_, _> =
            not_classic.iter().filter_map(|id| replies.remove_entry(id.as_str())).collect();
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(not_classic);
        for group in connection.send(&request).await?.groups {
            let Some((name, dead)) = absent.remove_entry(group.group_id.as_str()) else { continue };
            // Kafka 3.7 to 3.9 advertise the call even with the protocol switched off.
            let described = if [not_found, ResponseError::UnsupportedVersion.code()]
                .contains(&group.error_code)
            {
                dead
            } else {
                check_group(&name, group.error_code).map(|()| consumer_group(&group))
            };
            replies.insert(name, described);
        }
    }
    Ok(replies.into_iter().collect())
}

fn classic_group(group: &describe_groups_response::DescribedGroup) -> GroupDescription {
    let members = group.members.iter().map(|member| GroupMember {
        client_id: member.client_id.to_string(),
        client_host: member.client_host.to_string(),
        topics: match group.protocol_type.as_str() {
            CONSUMER => classic_topics(&member.member_metadata, &member.member_assignment).ok(),
            _ => Some(BTreeSet::new()),
        },
    });
    GroupDescription {
        state: group.group_state.to_string(),
        protocol_type: group.protocol_type.to_string(),
        members: members.collect(),
    }
}

/// Every version of the consumer's subscription and assignment starts with a version and topics.
fn classic_topics(subscription: &[u8], assignment: &[u8]) -> Result<BTreeSet<String>, WireError> {
    let mut input = Reader::new(subscription, false);
    input.get::<i16>()?;
    let mut topics = BTreeSet::from_iter(input.get::<Vec<String>>()?);
    if !assignment.is_empty() {
        let mut input = Reader::new(assignment, false);
        input.get::<i16>()?;
        topics.extend(input.array(|input| {
            let topic = input.get::<String>()?;
            input.get::<Vec<i32>>().map(|_| topic)
        })?);
    }
    Ok(topics)
}

fn consumer_group(group: &consumer_group_describe_response::DescribedGroup) -> GroupDescription {
    let members = group.members.iter().map(|member| {
        let assigned = [&member.assignment, &member.target_assignment]
            .into_iter()
            .flat_map(|assignment| &assignment.topic_partitions)
            .map(|topic| &topic.topic_name);
        let named = member.subscribed_topic_names.iter().chain(assigned);
        // What a pattern matches shows only in assignments, and only once they have settled.
        let by_pattern = member.subscribed_topic_regex.as_ref().is_some_and(|p| !p.is_empty());
        let known = !by_pattern || &*group.group_state == "Stable";
        GroupMember {
            client_id: member.client_id.to_string(),
            client_host: member.client_host.to_string(),
            topics: known.then(|| named.map(|name| name.to_string()).collect()),
        }
    });
    GroupDescription {
        state: group.group_state.to_string(),
        protocol_type: CONSUMER.to_owned(),
        members: members.collect(),
    }
}

pub(super) fn group_id(group: &str) -> GroupId {
    GroupId(text(group))
}

pub(super) fn check_group(group: &str, code: i16) -> Result<(), ClientError> {
    ClientError::check(format_args!("group {group}"), code, None)
}

/// A bare string is a group's id, which its coordinator answers for.
impl Routed for String {
    fn locate<'a>(
        cluster: &'a Cluster,
        groups: &'a [Self],
        fresh: bool,
    ) -> BoxFuture<'a, Replies<Self, String>> {
        async move {
            let mut located = Vec::new();
            let mut unknown = Vec::new();
            for group in groups {
                match cluster.cache.lock().coordinators.get(group).filter(|_| !fresh) {
                    Some(address) => located.push((group.clone(), Ok(address.clone()))),
                    None => unknown.push(group.clone()),
                }
            }
            for groups in unknown.chunks(LOOKUPS_AT_ONCE) {
                let found = find_coordinators(&cluster.any_connection().await?, groups).await?;
                for (group, address) in &found {
                    if let Ok(address) = address {
                        cluster.remember_coordinator(group, address);
                    }
                }
                located.extend(found);
            }
            Ok(located)
        }
        .boxed()
    }
}

async fn find_coordinators(connection: &Connection, groups: &[String]) -> Replies<String, String> {
    if connection.version_of::<FindCoordinatorRequest>()? >= BATCHED_LOOKUP_SINCE {
        let request = FindCoordinatorRequest::default()
            .with_coordinator_keys(groups.iter().map(text).collect());
        let found = connection.send(&request).await?.coordinators.into_iter().map(|found| {
            let checked = check_group(&found.key, found.error_code);
            (found.key.to_string(), checked.map(|()| host_and_port(&found.host, found.port)))
        });
        return Ok(found.collect());
    }
    let mut lookups = Vec::new();
    for group in groups {
        lookups.push(async move {
            let found =
                connection.send(&FindCoordinatorRequest::default().with_key(text(group))).await?;
            check_group(group, found.error_code).map(|()| host_and_port(&found.host, found.port))
        });
    }
    Ok(groups.iter().cloned().zip(join_all(lookups).await).collect())
}

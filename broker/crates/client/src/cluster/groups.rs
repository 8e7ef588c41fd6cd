//! Finding and describing groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferry_env::net::host_and_port;
use ferry_wire::fields::Reader;
use ferry_wire::{TopicPartition, WireError, text};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, DescribeShareGroupOffsetsRequest,
    FindCoordinatorRequest, GroupId, ShareGroupDescribeRequest, consumer_group_describe_response,
    describe_groups_response, share_group_describe_response,
};

use super::fan_out::{Replies, Routed, left_out};
use super::metadata::MAX_CACHED_ROUTES;
use super::streams_groups::{self, StreamsGroupDescribeRequest};
use super::{Answers, Cluster};
use crate::{ClientError, Connection};

const CONSUMER: &str = "consumer";
const DEAD: &str = "Dead";

/// From this version one FindCoordinator can ask about many groups.
const BATCHED_LOOKUP_SINCE: i16 = 4;
const LOOKUPS_AT_ONCE: usize = 1000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum GroupType {
    #[default]
    Classic,
    /// A group of KIP-848's protocol.
    Consumer,
    /// A group of KIP-932. Its positions are not committed offsets, and no other type of group can
    /// take them.
    Share,
    /// A group of KIP-1071. It commits offsets as a consumer group does.
    Streams,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupDescription {
    pub group_type: GroupType,
    /// The state has Kafka's name for it. A group that does not exist is `Dead`.
    pub state: String,
    pub protocol_type: String,
    /// Consumers that assign their own partitions never appear here, even while they run.
    pub members: Vec<GroupMember>,
    /// The topics on which a share group has positions, with or without members.
    pub share_topics: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupMember {
    pub id: String,
    pub client_id: String,
    pub client_host: String,
    /// The topics that the member subscribes to or is assigned. It is `None` if the coordinator
    /// does not say, as during a rebalance.
    pub topics: Option<BTreeSet<String>>,
    /// The partitions that it holds now, in a classic or a consumer group.
    pub assignment: Vec<TopicPartition>,
}

impl GroupDescription {
    /// Whether some member reads the topic, or cannot be shown not to.
    pub fn may_consume(&self, topic: &str) -> bool {
        let reads = |member: &GroupMember| member.topics.as_ref().is_none_or(|t| t.contains(topic));
        self.members.iter().any(reads)
    }
}

impl Cluster {
    pub(super) fn remember_coordinator(&self, group: &str, address: &str) {
        let coordinators = &mut self.cache.lock().coordinators;
        if coordinators.len() > MAX_CACHED_ROUTES {
            coordinators.clear();
        }
        coordinators.insert(group.to_owned(), address.to_owned());
    }

    /// Describes groups of every type alike.
    pub async fn describe_groups(&self, groups: &[String]) -> Answers<String, GroupDescription> {
        self.fan_out(groups.to_vec(), |_| 200, describe).await
    }

    /// Describes classic groups with the very bytes of their members. Any other group is `Dead`.
    pub async fn describe_classic_groups(
        &self,
        groups: &[String],
    ) -> Answers<String, describe_groups_response::DescribedGroup> {
        /// Later versions answer with an error where this one says `Dead`.
        const LAST_WITH_DEAD_GROUPS: i16 = 5;
        let ask = |connection: Connection, groups: Vec<String>| async move {
            let ids = groups.iter().map(|group| group_id(group)).collect();
            let request = DescribeGroupsRequest::default().with_groups(ids);
            let version =
                connection.version_up_to::<DescribeGroupsRequest>(LAST_WITH_DEAD_GROUPS)?;
            let groups = connection.send_at(&request, version).await?.groups.into_iter();
            let checked = groups.map(|group| {
                let name = group.group_id.to_string();
                let answer = check_group(&name, group.error_code).map(|()| group);
                (name, answer)
            });
            Ok(checked.collect())
        };
        self.fan_out(groups.to_vec(), |_| 200, ask).await
    }
}

/// What one of the calls that describe groups says of each: `None` if it is not of that type.
type Descriptions = BTreeMap<String, Result<Option<GroupDescription>, ClientError>>;

async fn describe(
    connection: Connection,
    groups: Vec<String>,
) -> Replies<String, GroupDescription> {
    let not_found = ResponseError::GroupIdNotFound.code();
    let request =
        DescribeGroupsRequest::default().with_groups(groups.iter().map(|g| group_id(g)).collect());
    let (mut replies, mut not_classic) = (Vec::new(), Vec::new());
    for group in connection.send(&request).await?.groups {
        let name = group.group_id.to_string();
        if group.error_code == not_found || (group.error_code == 0 && &*group.group_state == DEAD) {
            not_classic.push(group.group_id);
        } else {
            let described = check_group(&name, group.error_code).map(|()| classic_group(&group));
            replies.push((name, described));
        }
    }
    if not_classic.is_empty() {
        return Ok(replies);
    }
    let (consumer, share, streams) = futures::try_join!(
        describe_consumer_groups(&connection, &not_classic),
        describe_share_groups(&connection, &not_classic),
        describe_streams_groups(&connection, &not_classic),
    )?;
    let mut calls: Vec<_> = [consumer, share, streams].into_iter().flatten().collect();
    for name in not_classic.iter().map(|id| id.to_string()) {
        // A group is dead only if every call says that it is not of its type.
        let mut described = Ok(GroupDescription { state: DEAD.to_owned(), ..Default::default() });
        for found in &mut calls {
            match found.remove(&name).unwrap_or_else(|| Err(left_out(connection.address(), &name)))
            {
                Ok(None) => {}
                Ok(Some(group)) => {
                    described = Ok(group);
                    break;
                }
                Err(error) => described = Err(error),
            }
        }
        replies.push((name, described));
    }
    Ok(replies)
}

fn found(
    group: &str,
    code: i16,
    description: GroupDescription,
) -> (String, Result<Option<GroupDescription>, ClientError>) {
    // A broker advertises these calls even with their protocol switched off.
    let absent = [ResponseError::GroupIdNotFound.code(), ResponseError::UnsupportedVersion.code()];
    if absent.contains(&code) {
        return (group.to_owned(), Ok(None));
    }
    (group.to_owned(), check_group(group, code).map(|()| Some(description)))
}

/// This and the next two return `None` if the broker does not know the type.
async fn describe_consumer_groups(
    connection: &Connection,
    groups: &[GroupId],
) -> Result<Option<Descriptions>, ClientError> {
    if connection.version_of::<ConsumerGroupDescribeRequest>().is_err() {
        return Ok(None);
    }
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(groups.to_vec());
    let groups = connection.send(&request).await?.groups;
    Ok(Some(
        groups.iter().map(|it| found(&it.group_id, it.error_code, consumer_group(it))).collect(),
    ))
}

async fn describe_share_groups(
    connection: &Connection,
    groups: &[GroupId],
) -> Result<Option<Descriptions>, ClientError> {
    if connection.version_of::<ShareGroupDescribeRequest>().is_err() {
        return Ok(None);
    }
    let request = ShareGroupDescribeRequest::default().with_group_ids(groups.to_vec());
    let groups = connection.send(&request).await?.groups;
    let mut all: Descriptions =
        groups.iter().map(|it| found(&it.group_id, it.error_code, share_group(it))).collect();
    let mut request = DescribeShareGroupOffsetsRequest::default();
    for group in groups.into_iter().filter(|group| group.error_code == 0) {
        let entry = DescribeShareGroupOffsetsRequestGroup::default().with_topics(None);
        request.groups.push(entry.with_group_id(group.group_id));
    }
    if request.groups.is_empty() {
        return Ok(Some(all));
    }
    // Until the second reply speaks of a share group, its topics are not known.
    let mut waiting: Descriptions =
        request.groups.iter().filter_map(|it| all.remove_entry(it.group_id.as_str())).collect();
    for group in connection.send(&request).await?.groups {
        if let Some((name, Ok(Some(mut description)))) = waiting.remove_entry(&**group.group_id) {
            description.share_topics =
                group.topics.iter().map(|topic| topic.topic_name.to_string()).collect();
            let described = check_group(&name, group.error_code).map(|()| Some(description));
            all.insert(name, described);
        }
    }
    Ok(Some(all))
}

async fn describe_streams_groups(
    connection: &Connection,
    groups: &[GroupId],
) -> Result<Option<Descriptions>, ClientError> {
    if connection.version_of::<StreamsGroupDescribeRequest>().is_err() {
        return Ok(None);
    }
    let group_ids = groups.iter().map(|id| id.to_string()).collect();
    let request = StreamsGroupDescribeRequest { group_ids, ..Default::default() };
    let groups = connection.send(&request).await?.groups;
    Ok(Some(
        groups.iter().map(|it| found(&it.group_id, it.error_code, streams_group(it))).collect(),
    ))
}

fn classic_group(group: &describe_groups_response::DescribedGroup) -> GroupDescription {
    let members = group.members.iter().map(|member| GroupMember {
        id: member.member_id.to_string(),
        client_id: member.client_id.to_string(),
        client_host: member.client_host.to_string(),
        topics: match group.protocol_type.as_str() {
            CONSUMER => classic_topics(&member.member_metadata, &member.member_assignment).ok(),
            _ => Some(BTreeSet::new()),
        },
        assignment: match group.protocol_type.as_str() {
            CONSUMER => classic_assignment(&member.member_assignment).unwrap_or_default(),
            _ => Vec::new(),
        },
    });
    GroupDescription {
        state: group.group_state.to_string(),
        protocol_type: group.protocol_type.to_string(),
        members: members.collect(),
        ..Default::default()
    }
}

/// Every version of the consumer's subscription and assignment starts with a version and topics.
fn classic_topics(subscription: &[u8], assignment: &[u8]) -> Result<BTreeSet<String>, WireError> {
    let mut input = Reader::new(subscription, false);
    input.get::<i16>()?;
    let mut topics = BTreeSet::from_iter(input.get::<Vec<String>>()?);
    topics.extend(classic_assignment(assignment)?.iter().map(|it| it.topic.to_string()));
    Ok(topics)
}

fn classic_assignment(assignment: &[u8]) -> Result<Vec<TopicPartition>, WireError> {
    if assignment.is_empty() {
        return Ok(Vec::new());
    }
    let mut input = Reader::new(assignment, false);
    input.get::<i16>()?;
    let topics = input.array(|input| Ok((input.get::<String>()?, input.get::<Vec<i32>>()?)))?;
    Ok(topics.iter().flat_map(|(topic, indexes)| partitions(topic, indexes)).collect())
}

fn partitions(topic: &str, indexes: &[i32]) -> impl Iterator<Item = TopicPartition> {
    let topic = Arc::<str>::from(topic);
    indexes.iter().map(move |index| TopicPartition::new(topic.clone(), *index))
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
            id: member.member_id.to_string(),
            client_id: member.client_id.to_string(),
            client_host: member.client_host.to_string(),
            topics: known.then(|| named.map(|name| name.to_string()).collect()),
            assignment: (member.assignment.topic_partitions.iter())
                .flat_map(|it| partitions(&it.topic_name, &it.partitions))
                .collect(),
        }
    });
    GroupDescription {
        state: group.group_state.to_string(),
        protocol_type: CONSUMER.to_owned(),
        members: members.collect(),
        group_type: GroupType::Consumer,
        ..Default::default()
    }
}

fn share_group(group: &share_group_describe_response::DescribedGroup) -> GroupDescription {
    let members = group.members.iter().map(|member| {
        let assigned = member.assignment.topic_partitions.iter().map(|topic| &topic.topic_name);
        let named = member.subscribed_topic_names.iter().chain(assigned);
        GroupMember {
            id: member.member_id.to_string(),
            client_id: member.client_id.to_string(),
            client_host: member.client_host.to_string(),
            topics: Some(named.map(|name| name.to_string()).collect()),
            assignment: Vec::new(),
        }
    });
    GroupDescription {
        state: group.group_state.to_string(),
        protocol_type: "share".to_owned(),
        members: members.collect(),
        group_type: GroupType::Share,
        ..Default::default()
    }
}

fn streams_group(group: &streams_groups::DescribedGroup) -> GroupDescription {
    let members = group.members.iter().map(|member| GroupMember {
        id: member.member_id.clone(),
        client_id: member.client_id.clone(),
        client_host: member.client_host.clone(),
        topics: group.topics(),
        assignment: Vec::new(),
    });
    GroupDescription {
        state: group.group_state.clone(),
        protocol_type: "streams".to_owned(),
        members: members.collect(),
        group_type: GroupType::Streams,
        ..Default::default()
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

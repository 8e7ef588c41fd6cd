//! Reading and changing the configs of topics and brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ferry_wire::{NodeId, text};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
    alter_configs_request as whole, incremental_alter_configs_request as incremental,
};
use kafka_protocol::protocol::StrBytes;

use super::fan_out::{Replies, Retry, Routed};
use super::{Answers, Cluster, Metadata};
use crate::{ClientError, Connection};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const SET: i8 = 0;
const DELETE: i8 = 1;

/// Keeps a reply to a few megabytes.
const RESOURCES_PER_REQUEST: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ConfigResource {
    Topic(String),
    Broker(NodeId),
    /// The dynamic defaults of all brokers.
    BrokerDefaults,
}

/// Where a value comes from, strongest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConfigSource {
    Topic,
    DynamicBroker,
    DynamicBrokerDefault,
    StaticBroker,
    Default,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigEntry {
    /// It is always `None` for a sensitive entry.
    pub value: Option<String>,
    pub source: ConfigSource,
}

/// Every effective value of a resource, by name.
pub type Configs = BTreeMap<String, ConfigEntry>;

/// Values to set, by name. `None` removes an override.
pub type ConfigChanges = BTreeMap<String, Option<String>>;

impl ConfigResource {
    fn to_wire(&self) -> (i8, StrBytes) {
        match self {
            Self::Topic(name) => (TOPIC, text(name)),
            Self::Broker(id) => (BROKER, text(id.to_string())),
            Self::BrokerDefaults => (BROKER, StrBytes::default()),
        }
    }

    fn from_wire(kind: i8, name: &str) -> Self {
        match kind {
            TOPIC => Self::Topic(name.to_owned()),
            _ => name.parse().map_or(Self::BrokerDefaults, |id| Self::Broker(NodeId(id))),
        }
    }

    /// The source of the values that are set on this very resource.
    fn own_source(&self) -> ConfigSource {
        match self {
            Self::Topic(_) => ConfigSource::Topic,
            Self::Broker(_) => ConfigSource::DynamicBroker,
            Self::BrokerDefaults => ConfigSource::DynamicBrokerDefault,
        }
    }
}

impl fmt::Display for ConfigResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name}"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::BrokerDefaults => f.write_str("the brokers' defaults"),
        }
    }
}

impl Cluster {
    pub async fn describe_configs(
        &self,
        resources: &[ConfigResource],
    ) -> Answers<ConfigResource, Configs> {
        self.fan_out(resources.to_vec(), |_| RESOURCES_PER_REQUEST, describe).await
    }

    /// Each topic's configs as each of its partitions' leaders has them, since brokers' defaults
    /// can differ. A topic with no leader at all is described by one running broker. The leaders
    /// are those in `metadata`; after a failure they are looked up anew.
    pub async fn describe_topic_configs_by_leader(
        &self,
        metadata: &Metadata,
        topics: &[String],
    ) -> Answers<String, BTreeMap<NodeId, Configs>> {
        let mut retry = Retry::new(&self.config);
        let mut answers = self.ask_leaders(metadata, topics, &retry).await;
        loop {
            let failed = answers
                .iter()
                .filter(|(_, answer)| answer.as_ref().is_err_and(|it| retry.is_worthwhile(it)));
            let open: Vec<_> = failed.map(|(topic, _)| topic.clone()).collect();
            if open.is_empty() || !retry.pause().await {
                return Answers(answers);
            }
            if let Some(Ok((metadata, mut errors))) = retry.within(self.survey(Some(&open))).await {
                for (topic, answer) in self.ask_leaders(&metadata, &open, &retry).await {
                    let answer = errors.remove(&topic).map_or(answer, Err);
                    answers.insert(topic, answer);
                }
            }
        }
    }

    async fn ask_leaders(
        &self,
        metadata: &Metadata,
        topics: &[String],
        retry: &Retry,
    ) -> BTreeMap<String, Result<BTreeMap<NodeId, Configs>, ClientError>> {
        let mut answers = BTreeMap::new();
        let mut by_leader = BTreeMap::<NodeId, Vec<ConfigResource>>::new();
        for topic in BTreeSet::from_iter(topics) {
            let resource = ConfigResource::Topic(topic.clone());
            let leaders = leaders_of(metadata, topic);
            let mut answer = Ok(BTreeMap::new());
            if leaders.is_empty() {
                answer =
                    Err(ClientError::refused(&resource, ResponseError::UnknownTopicOrPartition));
            }
            answers.insert(topic.clone(), answer);
            for leader in leaders {
                by_leader.entry(leader).or_default().push(resource.clone());
            }
        }
        let mut asked = Vec::new();
        for (leader, resources) in by_leader {
            let address = metadata.brokers[&leader].address.clone();
            let size = |_: &Connection| RESOURCES_PER_REQUEST;
            let replies = self.ask_broker(address, resources, size, &describe, retry);
            asked.push(replies.map(move |replies| (leader, replies)).boxed());
        }
        for (leader, replies) in join_all(asked).await {
            for (resource, reply) in replies {
                let ConfigResource::Topic(topic) = resource else { continue };
                match (answers.get_mut(&topic), reply) {
                    (Some(Ok(found)), Ok(configs)) => drop(found.insert(leader, configs)),
                    (Some(answer), Err(error)) => *answer = Err(error),
                    _ => {}
                }
            }
        }
        answers
    }

    /// Changes the named values and keeps the rest. Before Kafka 2.3 that takes a read and a
    /// write, so a change that someone else makes between the two is lost.
    pub async fn alter_configs(
        &self,
        changes: &BTreeMap<ConfigResource, ConfigChanges>,
    ) -> Answers<ConfigResource, ()> {
        let ask = |connection: Connection, resources| async move {
            match connection.version_of::<IncrementalAlterConfigsRequest>() {
                Ok(_) => alter_incrementally(connection, resources, changes).await,
                Err(_) => rewrite(connection, resources, changes).await,
            }
        };
        self.fan_out(changes.keys().cloned(), |_| RESOURCES_PER_REQUEST, ask).await
    }
}

/// Returns running brokers only, and none for a topic that is not in `metadata`.
fn leaders_of(metadata: &Metadata, topic: &str) -> BTreeSet<NodeId> {
    let Some(topic) = metadata.topics.get(topic) else { return BTreeSet::new() };
    let is_running = |id: &NodeId| metadata.brokers.contains_key(id);
    let mut leaders: BTreeSet<_> =
        topic.partitions.iter().filter_map(|it| it.leader.filter(is_running)).collect();
    if leaders.is_empty() {
        let replicas = topic.partitions.iter().flat_map(|partition| &partition.replicas);
        leaders.extend(replicas.chain(metadata.brokers.keys()).copied().find(is_running));
    }
    leaders
}

async fn describe(
    connection: Connection,
    resources: Vec<ConfigResource>,
) -> Replies<ConfigResource, Configs> {
    let entries = resources.iter().map(ConfigResource::to_wire).map(|(kind, name)| {
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configuration_keys(None)
    });
    let request = DescribeConfigsRequest::default().with_resources(entries.collect());
    let replies = connection.send(&request).await?.results.into_iter().map(|found| {
        let (resource, checked) = outcome(
            found.resource_type,
            &found.resource_name,
            found.error_code,
            &found.error_message,
        );
        (resource, checked.map(|()| found.configs.iter().map(config_entry).collect()))
    });
    Ok(replies.collect())
}

fn config_entry(found: &DescribeConfigsResourceResult) -> (String, ConfigEntry) {
    let entry = ConfigEntry {
        value: found.value.as_deref().filter(|_| !found.is_sensitive).map(str::to_owned),
        source: match found.config_source {
            1 => ConfigSource::Topic,
            2 => ConfigSource::DynamicBroker,
            3 => ConfigSource::DynamicBrokerDefault,
            4 => ConfigSource::StaticBroker,
            5 => ConfigSource::Default,
            _ => ConfigSource::Other,
        },
    };
    (found.name.to_string(), entry)
}

fn outcome(
    kind: i8,
    name: &str,
    code: i16,
    message: &Option<StrBytes>,
) -> (ConfigResource, Result<(), ClientError>) {
    let resource = ConfigResource::from_wire(kind, name);
    let checked = ClientError::check(&resource, code, message.as_ref());
    (resource, checked)
}

async fn alter_incrementally(
    connection: Connection,
    resources: Vec<ConfigResource>,
    changes: &BTreeMap<ConfigResource, ConfigChanges>,
) -> Replies<ConfigResource, ()> {
    let mut request = IncrementalAlterConfigsRequest::default();
    for resource in &resources {
        let configs = changes[resource].iter().map(|(name, value)| {
            incremental::AlterableConfig::default()
                .with_name(text(name))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_ref().map(text))
        });
        let (kind, name) = resource.to_wire();
        let entry = incremental::AlterConfigsResource::default().with_resource_type(kind);
        request.resources.push(entry.with_resource_name(name).with_configs(configs.collect()));
    }
    let replies = connection.send(&request).await?.responses.into_iter();
    Ok(replies
        .map(|r| outcome(r.resource_type, &r.resource_name, r.error_code, &r.error_message))
        .collect())
}

/// The old call replaces all of a resource's overrides, so those that stay are sent back too.
async fn rewrite(
    connection: Connection,
    resources: Vec<ConfigResource>,
    changes: &BTreeMap<ConfigResource, ConfigChanges>,
) -> Replies<ConfigResource, ()> {
    let mut request = AlterConfigsRequest::default();
    let mut replies = Vec::new();
    for (resource, current) in describe(connection.clone(), resources).await? {
        let Some(changes) = changes.get(&resource) else { continue };
        match current.and_then(|current| merge(&resource, &current, changes)) {
            Ok(configs) => {
                let (kind, name) = resource.to_wire();
                let entry = whole::AlterConfigsResource::default().with_resource_type(kind);
                request.resources.push(entry.with_resource_name(name).with_configs(configs));
            }
            Err(error) => replies.push((resource, Err(error))),
        }
    }
    if !request.resources.is_empty() {
        let altered = connection.send(&request).await?.responses.into_iter();
        replies.extend(
            altered.map(|r| {
                outcome(r.resource_type, &r.resource_name, r.error_code, &r.error_message)
            }),
        );
    }
    Ok(replies)
}

fn merge(
    resource: &ConfigResource,
    current: &Configs,
    changes: &ConfigChanges,
) -> Result<Vec<whole::AlterableConfig>, ClientError> {
    let mut values: Vec<_> =
        changes.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))).collect();
    for (name, entry) in current {
        if entry.source == resource.own_source() && !changes.contains_key(name) {
            let value = entry.value.as_ref().ok_or_else(|| {
                let message = format!("this broker can only replace all overrides, which would lose the hidden value of {name}; set that too");
                ClientError::refused_with(resource, ResponseError::InvalidRequest, &message)
            })?;
            values.push((name, value));
        }
    }
    let entry = |(name, value)| {
        whole::AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    Ok(values.into_iter().map(entry).collect())
}

impl Routed for ConfigResource {
    fn locate<'a>(
        cluster: &'a Cluster,
        resources: &'a [Self],
        _fresh: bool,
    ) -> BoxFuture<'a, Replies<Self, String>> {
        async move {
            let brokers = cluster.complete_metadata(Some(&[])).await?.brokers;
            let any = cluster.any_connection().await?;
            let address_of = |resource: &Self| match resource {
                Self::Broker(id) => (brokers.get(id).map(|broker| broker.address.clone()))
                    .ok_or_else(|| {
                        ClientError::refused(resource, ResponseError::BrokerNotAvailable)
                    }),
                _ => Ok(any.address().to_owned()),
            };
            Ok(resources.iter().map(|resource| (resource.clone(), address_of(resource))).collect())
        }
        .boxed()
    }
}

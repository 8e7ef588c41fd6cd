//! Creating and deleting topics.

use std::collections::BTreeMap;
use std::fmt;

use ferry_wire::{text, topic_name};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use kafka_protocol::protocol::StrBytes;

use super::Cluster;
use super::fan_out::{Replies, Routed};
use crate::{ClientError, Connection};

/// A KRaft controller refuses a request that makes more than 10,000 partitions.
const TOPICS_PER_REQUEST: usize = 50;

/// From this version DeleteTopics takes names or ids, in a new field.
const DELETE_BY_STATE_SINCE: i16 = 6;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewTopic {
    pub name: String,
    pub partitions: i32,
    pub replication_factor: i16,
    pub configs: BTreeMap<String, String>,
}

impl NewTopic {
    pub fn new(name: impl Into<String>, partitions: i32, replication_factor: i16) -> Self {
        Self { name: name.into(), partitions, replication_factor, configs: BTreeMap::new() }
    }

    pub fn with_config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.configs.insert(name.into(), value.into());
        self
    }

    fn to_wire(&self) -> CreatableTopic {
        let configs = self.configs.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        CreatableTopic::default()
            .with_name(topic_name(&self.name))
            .with_num_partitions(self.partitions)
            .with_replication_factor(self.replication_factor)
            .with_configs(configs.collect())
    }
}

impl Cluster {
    /// Returns once every partition has a leader. After an error, some of the topics may exist.
    pub async fn create_topics(&self, topics: &[NewTopic]) -> Result<(), ClientError> {
        let by_name: &BTreeMap<_, _> = &topics.iter().map(|t| (Topic(t.name.clone()), t)).collect();
        let ask = |connection: Connection, keys: Vec<Topic>| async move {
            let request = CreateTopicsRequest::default()
                .with_timeout_ms(self.broker_timeout_ms())
                .with_topics(keys.iter().map(|key| by_name[key].to_wire()).collect());
            let replies = connection.send(&request).await?.topics.into_iter();
            Ok(replies.map(|r| outcome(&r.name, r.error_code, &r.error_message)).collect())
        };
        self.fan_out(by_name.keys().cloned(), |_| TOPICS_PER_REQUEST, ask).await.all()?;
        let names: Vec<String> = topics.iter().map(|topic| topic.name.clone()).collect();
        self.retrying(|| self.check_leaders(&names)).await
    }

    /// Raises the topic's number of partitions to `count`. It is tried once.
    pub async fn add_partitions(&self, name: &str, count: i32) -> Result<(), ClientError> {
        let topic = CreatePartitionsTopic::default().with_name(topic_name(name)).with_count(count);
        let request = CreatePartitionsRequest::default()
            .with_timeout_ms(self.broker_timeout_ms())
            .with_topics(vec![topic.with_assignments(None)]);
        let controller = self.connection(&self.controller_address().await?).await?;
        let results = controller.send(&request).await?.results;
        results.iter().try_for_each(|it| outcome(name, it.error_code, &it.error_message).1)
    }

    async fn check_leaders(&self, names: &[String]) -> Result<(), ClientError> {
        let metadata = self.complete_metadata(Some(names)).await?;
        for name in names {
            let topic = metadata.topics.get(name);
            if !topic.is_some_and(|topic| topic.partitions.iter().all(|p| p.leader.is_some())) {
                let subject = format_args!("new topic {name}");
                return Err(ClientError::refused(subject, ResponseError::LeaderNotAvailable));
            }
        }
        Ok(())
    }

    /// After an error, some of the topics may be gone.
    pub async fn delete_topics(&self, names: &[String]) -> Result<(), ClientError> {
        let ask = |connection: Connection, keys: Vec<Topic>| async move {
            let mut request =
                DeleteTopicsRequest::default().with_timeout_ms(self.broker_timeout_ms());
            let names = keys.iter().map(|key| topic_name(&key.0));
            if connection.version_of::<DeleteTopicsRequest>()? >= DELETE_BY_STATE_SINCE {
                request.topics =
                    names.map(|n| DeleteTopicState::default().with_name(Some(n))).collect();
            } else {
                request.topic_names = names.collect();
            }
            let replies = connection.send(&request).await?.responses.into_iter();
            Ok(replies
                .map(|r| outcome(&r.name.unwrap_or_default(), r.error_code, &r.error_message))
                .collect())
        };
        self.fan_out(names.iter().cloned().map(Topic), |_| TOPICS_PER_REQUEST, ask)
            .await
            .all()
            .map(drop)
    }
}

fn outcome(name: &str, code: i16, message: &Option<StrBytes>) -> (Topic, Result<(), ClientError>) {
    let topic = Topic(name.to_owned());
    let checked = ClientError::check(&topic, code, message.as_ref());
    (topic, checked)
}

/// A topic as a whole, which the controller answers for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Topic(String);

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "topic {}", self.0)
    }
}

impl Routed for Topic {
    fn locate<'a>(
        cluster: &'a Cluster,
        topics: &'a [Self],
        _fresh: bool,
    ) -> BoxFuture<'a, Replies<Self, String>> {
        async move {
            let controller = cluster.controller_address().await?;
            Ok(topics.iter().map(|topic| (topic.clone(), Ok(controller.clone()))).collect())
        }
        .boxed()
    }
}

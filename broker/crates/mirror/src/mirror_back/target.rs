//! What the replays toward one source share: its connections, and the changes to its topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Cluster, ConfigResource, Configs, Metadata, NewTopic};
use ferry_metadata::Topic;
use ferry_metadata::config::{Overrides, topic_definition};
use kafka_protocol::ResponseError;
use tokio::sync::{Mutex, MutexGuard};

use crate::fence::{self, FenceError, LIMIT_CONFIG};
use crate::replay::CONNECTIONS;
use crate::source::SourceCluster;

const LIFT_TIMEOUT: Duration = Duration::from_secs(20);
/// A new topic gets these even where they are only the destination's defaults.
pub const DECISIVE_CONFIGS: [&str; 5] =
    ["cleanup.policy", LIMIT_CONFIG, "message.timestamp.type", "retention.bytes", "retention.ms"];

pub(super) struct Target {
    pub source: Arc<SourceCluster>,
    clients: Vec<Mutex<Cluster>>,
    /// The topics whose fence this broker has lifted. Changes to topics take turns under it.
    opened: Mutex<BTreeSet<String>>,
}

impl Target {
    pub fn new(source: Arc<SourceCluster>) -> Self {
        let clients =
            (0..CONNECTIONS).map(|_| Mutex::new(Cluster::new(source.fetch_client.clone())));
        Self { clients: clients.collect(), source, opened: Mutex::default() }
    }

    /// Waits for a turn with one of the clients. That also bounds the memory of all replays.
    pub async fn client(&self) -> MutexGuard<'_, Cluster> {
        let idle = self.clients.iter().find_map(|client| client.try_lock().ok());
        match idle {
            Some(client) => client,
            None => self.clients[rand::random_range(0..self.clients.len())].lock().await,
        }
    }

    /// Lifts the topic's size limit, which would keep the replay out too.
    pub async fn open(&self, topic: &str) -> Result<(), ClientError> {
        let image = self.source.channel.metadata.image();
        let fences =
            image.mirror(&self.source.mirror).map(|it| &it.back.fence[..]).unwrap_or_default();
        let Some(fence) = fences.iter().find(|it| it.topic == topic) else { return Ok(()) };
        let mut opened = self.opened.lock().await;
        if !opened.contains(topic) {
            let lifted =
                fence::lift(&self.source.cluster, std::slice::from_ref(fence), LIFT_TIMEOUT).await;
            lifted.map_err(|error| match error {
                FenceError::Client(error) => error,
                error => ClientError::refused_with(
                    topic,
                    ResponseError::RequestTimedOut,
                    &error.to_string(),
                ),
            })?;
            opened.insert(topic.to_owned());
        }
        Ok(())
    }

    /// Gives the source a topic or a partition that was made here after the stop.
    pub async fn grow(&self, topic: &Topic, partition: i32) -> Result<(), ClientError> {
        let (cluster, name) = (&self.source.cluster, topic.name.to_string());
        let _turn = self.opened.lock().await;
        let count = topic.partitions.len() as i32;
        match cluster.metadata_for(std::slice::from_ref(&name)).await?.topics.get(&name) {
            Some(theirs) if theirs.partitions.len() as i32 > partition => Ok(()),
            Some(_) => cluster.add_partitions(&name, count).await,
            // Whoever has deleted a moved topic on the source does not want it back.
            None if topic.mirror.is_some() => Ok(()),
            None => {
                let metadata = cluster.survey(None).await?.0;
                let ours = topic.partitions.iter().map(|it| it.replicas.len()).min().unwrap_or(1);
                let new = NewTopic::new(&name, count, replicas_for(&metadata, ours));
                let configs =
                    first_configs(self.configs_of(topic), self.known_configs().await?.as_ref());
                cluster.create_topics(&[NewTopic { configs, ..new }]).await
            }
        }
    }

    fn configs_of(&self, topic: &Topic) -> Overrides {
        let channel = &self.source.channel;
        let image = channel.metadata.image();
        let layers = channel.settings.layers(&image).for_topic(&topic.configs);
        let value =
            |key: &&str| Some((key.to_string(), layers.text_of(topic_definition(key)?)?.into()));
        DECISIVE_CONFIGS.iter().filter_map(value).chain(topic.configs.clone()).collect()
    }

    /// The configs of some topic of the source, which show the keys that it knows.
    async fn known_configs(&self) -> Result<Option<Configs>, ClientError> {
        let image = self.source.channel.metadata.image();
        let first = image.mirror(&self.source.mirror).ok().and_then(|it| it.back.topics.first());
        let resource = Vec::from_iter(first.cloned().map(ConfigResource::Topic));
        Ok(self.source.cluster.describe_configs(&resource).await.all()?.into_values().next())
    }
}

/// A new topic gets as many replicas as its neighbours have, since the destination may be smaller.
pub fn replicas_for(source: &Metadata, on_destination: usize) -> i16 {
    let topics = source.topics.values().filter(|it| !it.internal);
    let usual = topics.flat_map(|it| &it.partitions).map(|it| it.replicas.len()).max();
    usual.unwrap_or(0).max(on_destination).min(source.brokers.len()) as i16
}

/// The destination's configs of a new topic, as far as the source knows their keys.
pub fn first_configs(mut configs: Overrides, known: Option<&Configs>) -> BTreeMap<String, String> {
    configs.retain(|key, _| {
        !key.starts_with("mirror.") && known.is_none_or(|it| it.contains_key(key))
    });
    configs
}

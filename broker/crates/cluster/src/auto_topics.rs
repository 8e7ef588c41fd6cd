//! Topics that the broker creates unasked: the coordinators' own, and those that clients mention.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_metadata::Topic;
use ferry_metadata::config::{ConfigKey, ConfigValue, keys, topic_keys};
use ferry_metadata::names::{MIRROR_STATE_TOPIC, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_wire::{ApiError, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};

use crate::controller_channel::ControllerChannel;
use crate::metadata_cache::MetadataCache;
use crate::settings::Settings;

/// The most partitions that one request may create, as in Kafka.
pub const MAX_NEW_PARTITIONS: usize = 10_000;

/// An internal topic, and the broker configs that shape it.
struct InternalTopic {
    name: &'static str,
    partitions: ConfigKey<i32>,
    replication_factor: ConfigKey<i16>,
    segment_bytes: ConfigKey<usize>,
}

const INTERNAL_TOPICS: [InternalTopic; 3] = [
    InternalTopic {
        name: OFFSETS_TOPIC,
        partitions: keys::OFFSETS_TOPIC_NUM_PARTITIONS,
        replication_factor: keys::OFFSETS_TOPIC_REPLICATION_FACTOR,
        segment_bytes: keys::OFFSETS_TOPIC_SEGMENT_BYTES,
    },
    InternalTopic {
        name: TRANSACTIONS_TOPIC,
        partitions: keys::TRANSACTION_STATE_LOG_NUM_PARTITIONS,
        replication_factor: keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR,
        segment_bytes: keys::TRANSACTION_STATE_LOG_SEGMENT_BYTES,
    },
    InternalTopic {
        name: MIRROR_STATE_TOPIC,
        partitions: keys::MIRROR_STATE_TOPIC_NUM_PARTITIONS,
        replication_factor: keys::MIRROR_STATE_TOPIC_REPLICATION_FACTOR,
        segment_bytes: keys::MIRROR_STATE_TOPIC_SEGMENT_BYTES,
    },
];

#[derive(Clone)]
pub struct AutoTopicCreator {
    pub controller: ControllerChannel,
    pub metadata: MetadataCache,
    pub settings: Settings,
    pub is_sole_voter: bool,
}

impl AutoTopicCreator {
    /// Creates a coordinator's topic on its first use. Fails while brokers are fewer than its replicas.
    pub async fn ensure_internal_topic(&self, name: &'static str) -> Result<Arc<Topic>, ApiError> {
        let refusal = self.create_missing_topics(&[name]).await.remove(name);
        self.metadata.image().topic(name).cloned().ok_or_else(|| {
            let cause =
                refusal.map_or("The controller has not answered.".into(), |error| error.message);
            tracing::warn!("cannot create {name} yet: {cause}");
            ApiError::new(
                ResponseError::CoordinatorNotAvailable,
                format!("Cannot create {name}: {cause}"),
            )
        })
    }

    /// Returns why each topic that the controller refused is still missing. Those past the limit of
    /// one request are left for the client's next.
    pub async fn create_missing_topics(&self, names: &[&str]) -> BTreeMap<String, ApiError> {
        let image = self.metadata.image();
        let mut room = MAX_NEW_PARTITIONS as i64;
        let fits = |topic: &CreatableTopic| {
            let is_first = room == MAX_NEW_PARTITIONS as i64;
            room -= i64::from(topic.num_partitions);
            is_first || room >= 0
        };
        let missing = names.iter().filter(|name| image.topic(name).is_none());
        let topics: Vec<_> =
            missing.map(|name| self.default_topic(name)).take_while(fits).collect();
        let mut refusals = BTreeMap::new();
        if topics.is_empty() {
            return refusals;
        }
        let Ok(response) =
            self.controller.send(&CreateTopicsRequest::default().with_topics(topics)).await
        else {
            return refusals;
        };
        let mut created = Vec::new();
        for topic in response.topics {
            match topic.error_code.err() {
                None | Some(ResponseError::TopicAlreadyExists) => created.push(topic.name),
                Some(ResponseError::NotController) => {}
                Some(kind) => drop(refusals.insert(
                    topic.name.to_string(),
                    ApiError::new(kind, topic.error_message.as_deref().unwrap_or_default()),
                )),
            }
        }
        self.metadata
            .wait_briefly_for(|image| created.iter().all(|name| image.topic(name).is_some()))
            .await;
        refusals
    }

    fn default_topic(&self, name: &str) -> CreatableTopic {
        let topic = CreatableTopic::default().with_name(topic_name(name));
        let Some(internal) = INTERNAL_TOPICS.iter().find(|internal| internal.name == name) else {
            return topic
                .with_num_partitions(self.settings.get(keys::NUM_PARTITIONS))
                .with_replication_factor(self.settings.get(keys::DEFAULT_REPLICATION_FACTOR));
        };
        let segment_bytes = self.settings.get(internal.segment_bytes);
        let mut configs = vec![
            (topic_keys::CLEANUP_POLICY.name(), "compact".to_owned()),
            (topic_keys::COMPRESSION_TYPE.name(), "producer".to_owned()),
            (topic_keys::SEGMENT_BYTES.name(), segment_bytes.to_string()),
        ];
        if name == TRANSACTIONS_TOPIC {
            let min_isr = self.replica_count(keys::TRANSACTION_STATE_LOG_MIN_ISR);
            configs.push((topic_keys::MIN_INSYNC_REPLICAS.name(), min_isr.to_string()));
        }
        let configs = configs.into_iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        topic
            .with_num_partitions(self.settings.get(internal.partitions))
            .with_replication_factor(self.replica_count(internal.replication_factor))
            .with_configs(configs.collect())
    }

    /// Kafka's defaults assume three brokers, and would keep a node that is alone from ever serving.
    fn replica_count<T: ConfigValue + From<u8>>(&self, key: ConfigKey<T>) -> T {
        let is_alone = self.is_sole_voter && self.metadata.image().brokers().count() == 1;
        if is_alone && !self.settings.is_in_file(key) { 1.into() } else { self.settings.get(key) }
    }
}

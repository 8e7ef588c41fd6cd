//! Topics that the broker creates unasked: the coordinators' own, and those that clients mention.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_metadata::Topic;
use ferry_metadata::names::{MIRROR_STATE_TOPIC, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_wire::{ApiError, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};

use crate::node::Node;

/// The most partitions that one request may create, as in Kafka.
pub(crate) const MAX_NEW_PARTITIONS: usize = 10_000;

/// Each internal topic, with the prefix of the broker configs that shape it.
const INTERNAL_TOPICS: [(&str, &str); 3] = [
    (OFFSETS_TOPIC, "offsets.topic"),
    (TRANSACTIONS_TOPIC, "transaction.state.log"),
    (MIRROR_STATE_TOPIC, "mirror.state.topic"),
];

impl Node {
    /// Creates a coordinator's topic on its first use. Fails while brokers are fewer than its replicas.
    pub async fn ensure_internal_topic(
        self: &Arc<Self>,
        name: &'static str,
    ) -> Result<Arc<Topic>, ApiError> {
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
    pub async fn create_missing_topics(
        self: &Arc<Self>,
        names: &[&str],
    ) -> BTreeMap<String, ApiError> {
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
            self.try_controller(CreateTopicsRequest::default().with_topics(topics)).await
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
        self.metadata_when(|image| created.iter().all(|name| image.topic(name).is_some())).await;
        refusals
    }

    fn default_topic(&self, name: &str) -> CreatableTopic {
        let (settings, topic) =
            (self.config.settings(), CreatableTopic::default().with_name(topic_name(name)));
        let Some((_, prefix)) = INTERNAL_TOPICS.iter().find(|(internal, _)| *internal == name)
        else {
            return topic
                .with_num_partitions(settings.get("num.partitions"))
                .with_replication_factor(settings.get("default.replication.factor"));
        };
        let mut configs = vec![
            ("cleanup.policy", "compact".to_owned()),
            ("compression.type", "producer".to_owned()),
            ("segment.bytes", settings.get(&format!("{prefix}.segment.bytes"))),
        ];
        if name == TRANSACTIONS_TOPIC {
            configs.push((
                "min.insync.replicas",
                self.replica_setting("transaction.state.log.min.isr").to_string(),
            ));
        }
        let configs = configs.into_iter().map(|(key, value)| {
            CreatableTopicConfig::default().with_name(text(key)).with_value(Some(text(value)))
        });
        topic
            .with_num_partitions(settings.get(&format!("{prefix}.num.partitions")))
            .with_replication_factor(self.replica_setting(&format!("{prefix}.replication.factor")))
            .with_configs(configs.collect())
    }

    /// Kafka's defaults assume three brokers, and would keep a node that is alone from ever serving.
    fn replica_setting(&self, key: &str) -> i16 {
        let is_alone = self.config.quorum.is_sole_voter(self.id())
            && self.metadata.image().brokers().count() == 1;
        if is_alone && !self.config.file.contains_key(key) {
            1
        } else {
            self.config.settings().get(key)
        }
    }
}

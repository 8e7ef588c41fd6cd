//! Topics that the broker creates unasked: the coordinators' own, and those that clients mention.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_metadata::config::Overrides;
use ferry_metadata::names::{MIRROR_STATE_TOPIC, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_metadata::{NewTopic, Placement, Topic};
use ferry_wire::{ApiError, TopicId, random_uuid};
use kafka_protocol::ResponseError;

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
    /// Creates a coordinator's topic on its first use.
    pub async fn ensure_internal_topic(&self, name: &'static str) -> Result<Arc<Topic>, ApiError> {
        if let Some(topic) = self.metadata.image().topic(name) {
            return Ok(topic.clone());
        }
        let topic = self.default_topic(name);
        let created = self.controller.decide(move |controller| {
            controller
                .topic(name)
                .or_else(|_| controller.create_topic(&topic).and_then(|()| controller.topic(name)))
        });
        created.await.map_err(|error| {
            tracing::warn!(topic = name, "cannot create an internal topic: {}", error.message);
            ApiError::new(
                ResponseError::CoordinatorNotAvailable,
                format!("Cannot create {name}: {}", error.message),
            )
        })
    }

    /// Returns why each topic that is still missing was refused. Those past the limit of one request
    /// are left for the client's next.
    pub async fn create_missing_topics(&self, names: &[&str]) -> BTreeMap<String, ResponseError> {
        let image = self.metadata.image();
        let per_request =
            (MAX_NEW_PARTITIONS / self.config.settings().get::<usize>("num.partitions")).max(1);
        let missing = names.iter().filter(|name| image.topic(name).is_none()).take(per_request);
        let topics: Vec<_> = missing.clone().map(|name| self.default_topic(name)).collect();
        if topics.is_empty() {
            return BTreeMap::new();
        }
        let results = self
            .controller
            .decide_each(topics, false, |controller, topic| controller.create_topic(&topic));
        let refusals = missing
            .zip(results.await)
            .filter_map(|(name, result)| Some((name.to_string(), result.err()?.kind)));
        refusals.collect()
    }

    fn default_topic(&self, name: &str) -> NewTopic {
        let settings = self.config.settings();
        let mut configs = Overrides::new();
        let placement = match INTERNAL_TOPICS.iter().find(|(internal, _)| *internal == name) {
            None => Placement::Spread {
                partitions: settings.get("num.partitions"),
                replication_factor: settings.get("default.replication.factor"),
            },
            Some((_, prefix)) => {
                configs.insert("cleanup.policy".into(), "compact".into());
                configs.insert("compression.type".into(), "producer".into());
                configs.insert(
                    "segment.bytes".into(),
                    settings.get(&format!("{prefix}.segment.bytes")),
                );
                if name == TRANSACTIONS_TOPIC {
                    let min_isr = self.replica_setting("transaction.state.log.min.isr");
                    configs.insert("min.insync.replicas".into(), min_isr.to_string());
                }
                Placement::Spread {
                    partitions: settings.get(&format!("{prefix}.num.partitions")),
                    replication_factor: self
                        .replica_setting(&format!("{prefix}.replication.factor")),
                }
            }
        };
        NewTopic { name: name.into(), id: TopicId(random_uuid()), placement, configs }
    }

    /// Kafka's defaults assume three brokers, and would keep a cluster of one from ever serving.
    fn replica_setting(&self, key: &str) -> i16 {
        if self.config.file.contains_key(key) { self.config.settings().get(key) } else { 1 }
    }
}

//! Makes librdkafka consumers that reach a cluster as `migrate` itself does.

use ferry_client::Cluster as ClusterClient;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, ClientContext};

/// Keeps librdkafka's own account of its latest trouble, which names the address.
#[derive(Default)]
pub struct LastError(pub Mutex<String>);

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, reason: &str) {
        reason.clone_into(&mut self.0.lock());
    }
}

impl ConsumerContext for LastError {}

/// It never commits, and never makes a topic.
pub fn consumer(
    client: &ClusterClient,
    settings: &[(&str, &str)],
) -> Result<BaseConsumer<LastError>, String> {
    let passive = [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("allow.auto.create.topics", "false"),
        ("enable.metrics.push", "false"),
    ];
    let mut config = ClientConfig::new();
    for (key, value) in passive.iter().chain(settings) {
        config.set(*key, *value);
    }
    for (key, value) in client.librdkafka_settings().map_err(|error| error.to_string())? {
        config.set(key, value);
    }
    config.create_with_context(LastError::default()).map_err(|error| match error {
        // Its own words would quote the value, which may be a secret.
        KafkaError::ClientConfig(_, _, key, _) => format!("librdkafka refuses its {key}"),
        error => error.to_string(),
    })
}

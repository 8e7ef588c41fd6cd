//! The versions of requests that Kafka 4 has removed (KIP-896).

use std::collections::HashMap;
use std::sync::LazyLock;

use kafka_protocol::messages::ApiKey;

/// `kafka-protocol` is generated from Kafka 4's schemas, so it knows which versions are left.
static APIS: LazyLock<HashMap<String, ApiKey>> =
    LazyLock::new(|| ApiKey::iter().map(|key| (format!("{key:?}").to_uppercase(), key)).collect());

/// The API that a log calls `OFFSET_COMMIT`, say.
pub fn api_named(name: &str) -> Option<ApiKey> {
    APIS.get(&name.replace('_', "")).copied()
}

/// The request's name and version, if Kafka 4 refuses it.
pub fn removed(api: ApiKey, version: i16) -> Option<String> {
    (version < api.valid_versions().min).then(|| format!("{api:?} v{version}"))
}

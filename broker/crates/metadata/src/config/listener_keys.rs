//! The keys of TLS and logins that may change while a node runs. Only that node can judge their
//! values, since they name its files.

use super::definition::{Definition, Kind, optional};

const PREFIX: &str = "listener.name.";

/// As in Kafka, these change only for one listener at a time.
const STORES: [&str; 10] = [
    "ssl.key.password",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.keystore.type",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
    "ssl.truststore.password",
    "ssl.truststore.type",
];

const OTHERS: [&str; 13] = [
    "principal.builder.class",
    "sasl.enabled.mechanisms",
    "sasl.jaas.config",
    "sasl.kerberos.principal.to.local.rules",
    "sasl.kerberos.service.name",
    "ssl.cipher.suites",
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.endpoint.identification.algorithm",
    "ssl.engine.factory.class",
    "ssl.keymanager.algorithm",
    "ssl.provider",
    "ssl.trustmanager.algorithm",
];

/// Any text fits, so no message quotes a secret.
pub(super) const DEFINITION: Definition =
    Definition { dynamic: true, ..optional("a key of TLS or logins", Kind::Text) };

/// Returns whether it is one of them, with or without a listener's name in front.
pub fn is_dynamic_listener_key(name: &str) -> bool {
    let fits = |key: &str| match name.strip_suffix(key) {
        Some(front) => front.is_empty() || front.starts_with(PREFIX) && front.ends_with('.'),
        None => false,
    };
    STORES.into_iter().chain(OTHERS).any(fits)
}

pub(super) fn lacks_listener(name: &str) -> bool {
    STORES.contains(&name)
}

//! Keys that Ferry does not read. One that may ask for protection is refused, whether it is
//! misspelt or belongs to another program. The rest get a warning.

use ferry_metadata::config::{BROKER_CONFIGS, keys};
use ferry_security::{IDLE_KEYS, OBEYED_KEYS, TokenSecret, misspelling_of, shown_key};

use super::ConfigError;
use super::security::{LISTENER_PREFIX, is_listener_key};

/// With one of these misspelt, a node would serve in the open or found a cluster of its own.
const GUARDED_KEYS: [&str; 23] = [
    keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND.name(),
    "alter.config.policy.class.name",
    keys::AUTHORIZER_CLASS_NAME.name(),
    "connections.max.reauth.ms",
    keys::CONTROLLER_LISTENER_NAMES.name(),
    keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name(),
    keys::CONTROLLER_QUORUM_VOTERS.name(),
    "create.topic.policy.class.name",
    TokenSecret::KEY,
    keys::DELETE_TOPIC_ENABLE.name(),
    keys::INTER_BROKER_LISTENER_NAME.name(),
    keys::LISTENER_SECURITY_PROTOCOL_MAP.name(),
    keys::LISTENERS.name(),
    keys::MAX_CONNECTIONS_PER_IP.name(),
    keys::MAX_CONNECTIONS_PER_IP_OVERRIDES.name(),
    keys::MIRROR_ALLOWED_PATHS.name(),
    keys::MIRROR_ALLOWED_URLS.name(),
    "principal.builder.class",
    keys::PROCESS_ROLES.name(),
    keys::SASL_MECHANISM_CONTROLLER_PROTOCOL.name(),
    keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name(),
    keys::SECURITY_INTER_BROKER_PROTOCOL.name(),
    keys::SUPER_USERS.name(),
];

/// An unknown key with a word that begins like one of these is taken to ask for protection.
const TELLING_WORDS: [&str; 25] = [
    "acl",
    "auth",
    "cert",
    "credential",
    "crl",
    "encrypt",
    "jaas",
    "kerberos",
    "keystore",
    "ldap",
    "login",
    "mtls",
    "oauth",
    "ocsp",
    "password",
    "principal",
    "reauth",
    "sasl",
    "scram",
    "secur",
    "ssl",
    "superuser",
    "tls",
    "truststore",
    "user",
];
const QUORUM_WORDS: [&str; 3] = ["controllers", "quorum", "voter"];
/// A key is also taken to ask for protection if its value holds a secured listener or a class that
/// guards something.
const TELLING_VALUES: [&str; 7] = [
    "ssl://",
    "sasl_plaintext://",
    ":ssl",
    ":sasl_",
    "loginmodule",
    "aclauthorizer",
    "standardauthorizer",
];

/// These guard things that Ferry does not have, such as ZooKeeper and tiered storage.
const IDLE_PREFIXES: [&str; 10] = [
    "authorizer.zookeeper.",
    "controller.quorum.append.",
    "controller.quorum.fetch.",
    "delegation.token.expiry.check.",
    "log4j.",
    "password.encoder.",
    "remote.log.",
    "rlmm.config.",
    "rsm.config.",
    "zookeeper.",
];

/// These tune a listener, whose name may well be a telling word.
const LISTENER_TUNING: [&str; 4] = [
    ".connections.max.idle.ms",
    ".max.connection.creation.rate",
    ".max.connections",
    ".num.network.threads",
];

const NO_CLASSES: &str = "Ferry runs no Java classes; remove it, and use ACLs or quotas";
const PLAIN_USERS: &str = "list users as user_NAME=\"password\" in \
    listener.name.LISTENER.plain.sasl.jaas.config, or make them with format --add-scram";
const NODE_LOGIN: &str = "give the nodes' username and password in sasl.jaas.config";
const QUORUM_KEYS: &str =
    "list every controller in controller.quorum.bootstrap.servers or controller.quorum.voters";
const NO_AUTO_JOIN: &str = "add each controller with kafka-metadata-quorum.sh add-controller";
const FIRST_VOTERS: &str = "give them to ferry-broker format --initial-controllers";

/// Remedies for the keys of Kafka's plug-ins, of its clients, and of Bitnami's image.
const REMEDIES: [(&str, &str); 16] = [
    ("alter.config.policy.class.name", NO_CLASSES),
    ("certificate.password", "use ssl.keystore.password and ssl.truststore.password"),
    ("client.passwords", PLAIN_USERS),
    ("client.quota.callback.class", NO_CLASSES),
    ("client.users", PLAIN_USERS),
    ("controller.password", NODE_LOGIN),
    ("controller.quorum.auto.join.enable", NO_AUTO_JOIN),
    ("controller.user", NODE_LOGIN),
    ("create.topic.policy.class.name", NO_CLASSES),
    ("initial.controllers", FIRST_VOTERS),
    ("inter.broker.password", NODE_LOGIN),
    ("inter.broker.user", NODE_LOGIN),
    ("sasl.mechanism", "it is a client's key; a listener takes sasl.enabled.mechanisms"),
    ("security.protocol", "it is a client's key; a listener takes listener.security.protocol.map"),
    ("tls.client.auth", "use ssl.client.auth"),
    ("tls.type", "use ssl.keystore.type and ssl.truststore.type"),
];

/// Refuses a key that Ferry does not read, if it may ask for protection.
pub(super) fn check(key: &str, value: &str) -> Result<(), ConfigError> {
    remedy(key, value.trim()).map_or(Ok(()), |remedy| {
        let key = shown_key(key);
        Err(ConfigError(format!("{key}: Ferry would ignore it, which may be unsafe; {remedy}")))
    })
}

pub(super) fn is_guarded(key: &str) -> bool {
    GUARDED_KEYS.contains(&key) || is_listener_key(key) || key.starts_with(LISTENER_PREFIX)
}

pub(super) fn remedy(key: &str, value: &str) -> Option<String> {
    let is_per_listener = |idle: &str| key.starts_with(LISTENER_PREFIX) && key.ends_with(idle);
    let lower_value = value.to_ascii_lowercase();
    let is_idle = value.is_empty()
        || IDLE_KEYS.iter().any(|idle| key == *idle || is_per_listener(idle))
        || LISTENER_TUNING.into_iter().any(is_per_listener)
        || IDLE_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        // These are a metrics reporter's own client settings.
        || key.contains(".reporter.")
        || matches!(
            (key, &*lower_value),
            ("security.protocol", "plaintext") | ("controller.quorum.auto.join.enable", "false")
        );
    if is_idle {
        return None;
    }
    if let Some((_, remedy)) = REMEDIES.iter().find(|(other, _)| *other == key) {
        return Some((*remedy).into());
    }
    let guarded = || GUARDED_KEYS.into_iter().chain(OBEYED_KEYS.iter().copied());
    // A prefix, such as a listener's, may stand before the misspelt part.
    let tails = key.match_indices('.').map(|(place, _)| &key[place + 1..]);
    let mut tails = tails.filter(|tail| tail.matches('.').count() > 1);
    let is_harmless_slip = || {
        let others = BROKER_CONFIGS.iter().map(|it| it.name).chain(GUARDED_KEYS);
        misspelling_of(key, others).is_some_and(|it| !guarded().any(|guarded| guarded == it))
    };
    if let Some(meant) = misspelling_of(key, guarded()).filter(|_| !is_harmless_slip()) {
        return Some(format!("write {meant}"));
    }
    if let Some(meant) = tails.find_map(|tail| misspelling_of(tail, guarded())) {
        return Some(if is_listener_key(meant) {
            format!("write {meant}, alone or after {LISTENER_PREFIX}NAME.")
        } else {
            format!("write {meant}")
        });
    }
    let lower_key = key.to_ascii_lowercase();
    let has_word = |starts: &[&str]| {
        let mut words = lower_key.split(|it: char| !it.is_ascii_alphabetic());
        words.any(|word| starts.iter().any(|start| word.starts_with(start)))
    };
    // This catches `export ssl.client.auth=required`, where the first word is taken for the key.
    let holds_a_setting = value.split_once('=').is_some_and(|(key, _)| is_guarded(key.trim()));
    if has_word(&QUORUM_WORDS) {
        Some(QUORUM_KEYS.into())
    } else if has_word(&TELLING_WORDS)
        || holds_a_setting
        || TELLING_VALUES.iter().any(|telling| lower_value.contains(telling))
    {
        Some("use Kafka's key for this, or remove it".into())
    } else {
        None
    }
}

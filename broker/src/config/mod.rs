//! A node's settings, as it was started.

mod convert;
mod dynamic;
mod image;
mod in_force;
mod java_options;
mod last_start;
mod listeners;
mod origin;
mod quorum;
mod roles;
mod security;
mod sources;
#[cfg(test)]
mod tests;
mod unread;

use std::fmt;
use std::path::{Path, PathBuf};

use ferry_metadata::config::{ConfigKey, Layers, Overrides, broker_definition, keys, list_items};
use ferry_storage::StorageConfig;
use ferry_wire::NodeId;

pub use convert::{Conversion, convert_config};
pub(crate) use dynamic::{bears_on_rules, rule_overrides};
pub(crate) use listeners::{Address, Listener, ListenerKind, protocol_of};
pub(crate) use origin::may_show;
pub(crate) use quorum::{QuorumSettings, parse_voter};
pub(crate) use roles::Roles;
pub(crate) use security::{
    ConnectionRules, Gate, Offer, Security, is_listener_key, listener_keys, view,
};

use origin::ConfigOrigin;

/// Settings that cannot be used. The message names the key and the remedy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// Older names of a key.
const ALIASES: [(&str, &str); 2] =
    [("broker.id", keys::NODE_ID.name()), ("log.dir", keys::LOG_DIRS.name())];

/// Keys that would leave an operator believing in something false if they were only warned of.
const REFUSED: [(&str, &str); 1] = [(
    "zookeeper.connect",
    "Ferry does not use ZooKeeper; it copies such a cluster through a mirror",
)];

/// Checked settings for one node, with Apache Kafka's keys.
#[derive(Clone)]
pub struct BrokerConfig {
    pub(crate) node_id: NodeId,

    pub(crate) roles: Roles,
    pub(crate) quorum: QuorumSettings,
    pub(crate) listeners: Vec<Listener>,
    /// The listener on which the other brokers are reached.
    pub(crate) inter_broker_listener: String,
    pub(crate) authorizer: Option<ferry_security::Authorizer>,
    pub(crate) security: Security,
    pub(crate) metrics_listener: Option<Address>,
    pub(crate) storage: StorageConfig,
    /// The keys that were set and have an effect, less those that may hold secrets.
    pub(crate) file: Overrides,
    pub(crate) ignored_keys: Vec<String>,
    pub(crate) origin: ConfigOrigin,
}

impl BrokerConfig {
    /// One node on a free loopback port, with its data in `data_dir`.
    pub fn standalone<K: Into<String>, V: Into<String>>(
        data_dir: impl AsRef<Path>,
        settings: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ConfigError> {
        let defaults = [
            (keys::LISTENERS.name().into(), "PLAINTEXT://127.0.0.1:0".into()),
            (keys::LOG_DIRS.name().into(), data_dir.as_ref().display().to_string()),
        ];
        let settings = settings.into_iter().map(|(key, value)| (key.into(), value.into()));
        Self::from_settings(defaults.into_iter().chain(settings))
    }

    /// The last value of a key wins.
    pub(crate) fn from_settings(
        settings: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let mut settings: Overrides = settings.into_iter().collect();
        let origin = ConfigOrigin {
            file: settings.clone(),
            merged: settings.clone(),
            ..ConfigOrigin::default()
        };
        let providers = ferry_client::Providers::declared_in(&settings).map_err(ConfigError)?;
        providers.resolve(&mut settings).map_err(ConfigError)?;
        let secure_keys = security::take_keys(&mut settings);
        let clients_protocol = settings.remove_entry("security.protocol");
        let (file, mut ignored_keys) = sort_keys(settings)?;
        let layers = Layers::of_file(&file);
        let optional =
            |key: ConfigKey<Option<String>>| layers.get(key).filter(|value| !value.is_empty());
        let node_id = NodeId(layers.get(keys::NODE_ID));
        let roles = Roles::parse(&layers)?;
        let quorum = QuorumSettings::parse(&layers, node_id, roles)?;
        check_groups(&layers)?;

        let log_dirs: Vec<_> = list_items(&layers.get(keys::LOG_DIRS)).map(PathBuf::from).collect();
        let first_dir = (log_dirs.first().cloned())
            .ok_or_else(|| ConfigError("log.dirs is empty: name a folder for the data".into()))?;
        check_cordoned(&layers, &log_dirs)?;
        let alone = quorum.is_alone;
        let listeners = listeners::parse(&layers, roles, alone)?;
        // Kafka's own examples give brokers this key of clients. It misleads nobody where it is true.
        if let Some((key, value)) = clients_protocol {
            let mut served =
                listeners.iter().filter(|it| it.kind == ListenerKind::Broker || !roles.broker);
            if !served.all(|it| it.protocol.to_string().eq_ignore_ascii_case(value.trim())) {
                unread::check(&key, &value)?;
            }
            ignored_keys.push(key);
        }
        in_force::check(&layers, &secure_keys, &file, (roles, &listeners))?;
        let inter_broker_listener = listeners::inter_broker(&layers, &listeners)?;
        let between_nodes = (&*inter_broker_listener, &*quorum.listener);
        let rules = ConnectionRules::new(&layers, &secure_keys, &listeners, between_nodes, alone)?;
        Ok(Self {
            node_id,
            security: Security::new(&layers, secure_keys, rules)?,
            inter_broker_listener,
            authorizer: security::authorizer(&layers)?,

            listeners,
            roles,
            quorum,
            metrics_listener: (optional(keys::METRICS_LISTENER))
                .map(|address| Address::parse(keys::METRICS_LISTENER.name(), &address))
                .transpose()?,
            storage: StorageConfig {
                node_id,
                cluster_id: optional(keys::CLUSTER_ID),
                is_sole_voter: alone,
                log_dirs,
                metadata_dir: optional(keys::METADATA_LOG_DIR).map_or(first_dir, PathBuf::from),
                failure_timeout: layers.get(keys::LOG_DIR_FAILURE_TIMEOUT_MS),
            },
            ignored_keys,
            origin,
            file,
        })
    }

    /// Returns whether `logging.format` asks for JSON lines.
    pub fn logs_as_json(&self) -> bool {
        self.settings().get(keys::LOGGING_FORMAT) == "json"
    }

    /// Returns the configs as they were at the start, for keys that cannot change while the node
    /// runs.
    pub(crate) fn settings(&self) -> Layers<'_> {
        Layers::of_file(&self.file)
    }
}

/// Leaves values out, as some will be secrets.
impl fmt::Debug for BrokerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BrokerConfig").field("node_id", &self.node_id).finish_non_exhaustive()
    }
}

/// Splits settings into checked ones and the names of those with no effect.
fn sort_keys(mut settings: Overrides) -> Result<(Overrides, Vec<String>), ConfigError> {
    // A node that took another's id could be taken for the sole voter, and found a second cluster.
    if let (Some(old), Some(new)) = (settings.get("broker.id"), settings.get(keys::NODE_ID.name()))
        && old.trim() != new.trim()
    {
        return Err(ConfigError("broker.id differs from node.id: keep one".into()));
    }
    for (old, new) in ALIASES {
        if let Some(value) = settings.remove(old) {
            settings.entry(new.into()).or_insert(value);
        }
    }
    for (key, reason) in REFUSED {
        if settings.get(key).is_some_and(|value| !value.trim().is_empty()) {
            return Err(ConfigError(format!(
                "{key} is set, but {reason}. Remove the key, or run ferry-broker convert-config."
            )));
        }
    }
    let (mut known, mut ignored) = (Overrides::new(), Vec::new());
    for (key, value) in settings {
        let is_other_selector =
            key == keys::REPLICA_SELECTOR_CLASS.name() && value.trim() != keys::RACK_AWARE_SELECTOR;
        match broker_definition(&key).filter(|_| !is_other_selector) {
            Some(definition) => {
                definition.check(&value).map_err(ConfigError)?;
                known.insert(key, value.trim_ascii().into());
            }
            None => ignored.push((key, value)),
        }
    }
    for (key, value) in &ignored {
        unread::check(key, value)?;
    }
    Ok((known, ignored.iter().map(|(key, _)| ferry_security::shown_key(key)).collect()))
}

fn check_cordoned(layers: &Layers<'_>, log_dirs: &[PathBuf]) -> Result<(), ConfigError> {
    let cordoned = layers.get(keys::CORDONED_LOG_DIRS);
    let is_known = |item: &str| item == "*" || log_dirs.iter().any(|it| it == Path::new(item));
    match list_items(&cordoned).find(|item| !is_known(item)) {
        Some(item) => Err(ConfigError(format!(
            "cordoned.log.dirs names {item}: write each folder as it is in log.dirs, or * for all"
        ))),
        None => Ok(()),
    }
}

/// Refuses settings that are legal one by one, but would let no consumer stay in a group.
fn check_groups(layers: &Layers<'_>) -> Result<(), ConfigError> {
    let remedy = if layers.get(keys::GROUP_MIN_SESSION_TIMEOUT_MS)
        > layers.get(keys::GROUP_MAX_SESSION_TIMEOUT_MS)
    {
        "set group.min.session.timeout.ms to at most group.max.session.timeout.ms"
    } else if layers.get(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS)
        >= layers.get(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS)
    {
        "set group.consumer.heartbeat.interval.ms below group.consumer.session.timeout.ms"
    } else if list_items(&layers.get(keys::GROUP_CONSUMER_ASSIGNORS)).next().is_none() {
        "let group.consumer.assignors name uniform, range or both"
    } else {
        return Ok(());
    };
    Err(ConfigError(format!("Consumer groups cannot work with these settings: {remedy}")))
}

//! What each config of a topic, a group or a broker may be, and which value is in force.

mod definition;
mod group_keys;
mod idle_keys;
mod key;
pub mod keys;
mod layers;
mod listener_keys;
pub mod topic_keys;

use std::collections::BTreeMap;
use std::fmt;

use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;

pub use definition::{Definition, Kind, list_items};
pub use group_keys::{GROUP_CONFIGS, GroupTimes};
pub use idle_keys::{IDLE_CONFIGS, idle_definition};
pub use key::{ConfigKey, ConfigValue};
pub use keys::{BROKER_CONFIGS, broker_definition};
pub use layers::{Layers, Setting, Source};
pub use listener_keys::is_dynamic_listener_key;
pub use topic_keys::{TOPIC_CONFIGS, topic_definition};

pub const MIN_INSYNC_REPLICAS: &str = topic_keys::MIN_INSYNC_REPLICAS.name();

/// Besides the keys of TLS and logins, these cannot be set for all brokers at once.
const FOR_ONE_BROKER: [&str; 4] = [
    keys::CORDONED_LOG_DIRS.name(),
    keys::LISTENERS.name(),
    keys::LISTENER_SECURITY_PROTOCOL_MAP.name(),
    keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name(),
];

/// Configs that someone set, by name.
pub type Overrides = BTreeMap<String, String>;

/// What a config belongs to. Groups sort last, since there may be many.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Topic(String),
    Broker(NodeId),
    AllBrokers,
    Group(String),
}

impl Resource {
    pub const TOPIC_TYPE: i8 = 2;
    pub const BROKER_TYPE: i8 = 4;
    pub const GROUP_TYPE: i8 = 32;

    pub fn from_wire(resource_type: i8, name: &str) -> Result<Self, ApiError> {
        let invalid = |message| ApiError::new(ResponseError::InvalidRequest, message);
        match resource_type {
            Self::TOPIC_TYPE => Ok(Self::Topic(name.into())),
            Self::BROKER_TYPE if name.is_empty() => Ok(Self::AllBrokers),
            Self::BROKER_TYPE => (name.parse().map(|id| Self::Broker(NodeId(id))))
                .map_err(|_| invalid(format!("A broker is named by its number, not by {name:?}."))),
            Self::GROUP_TYPE if name.is_empty() => Err(invalid("Name the group.".into())),
            Self::GROUP_TYPE => Ok(Self::Group(name.into())),
            _ => Err(invalid(format!(
                "Config resource type {resource_type} is not supported: topics, groups and brokers have configs."
            ))),
        }
    }

    pub fn to_wire(&self) -> (i8, String) {
        match self {
            Self::Topic(name) => (Self::TOPIC_TYPE, name.clone()),
            Self::Broker(id) => (Self::BROKER_TYPE, id.to_string()),
            Self::AllBrokers => (Self::BROKER_TYPE, String::new()),
            Self::Group(name) => (Self::GROUP_TYPE, name.clone()),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic '{name}'"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::AllBrokers => write!(f, "all brokers"),
            Self::Group(name) => write!(f, "group '{name}'"),
        }
    }
}

/// Checks the overrides that a resource would have in the metadata log, each and together.
pub fn check(resource: &Resource, configs: &Overrides) -> Result<(), ApiError> {
    // Kafka answers differently for the two kinds of resource.
    let (kind, min_lag, max_lag) = match resource {
        Resource::Topic(_) | Resource::Group(_) => (
            ResponseError::InvalidConfig,
            topic_keys::MIN_COMPACTION_LAG_MS.name(),
            topic_keys::MAX_COMPACTION_LAG_MS.name(),
        ),
        _ => (
            ResponseError::InvalidRequest,
            "log.cleaner.min.compaction.lag.ms",
            "log.cleaner.max.compaction.lag.ms",
        ),
    };
    for (name, value) in configs {
        let checked = alterable_definition(resource, name)?.check(value);
        checked.map_err(|message| ApiError::new(kind, message))?;
    }
    let number = |name| configs.get(name).and_then(|value| value.trim().parse::<i64>().ok());
    match (number(min_lag), number(max_lag)) {
        (Some(min), Some(max)) if min > max => Err(ApiError::new(
            kind,
            format!("{min_lag} ({min}) must not exceed {max_lag} ({max})."),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn alterable_definition(
    resource: &Resource,
    name: &str,
) -> Result<&'static Definition, ApiError> {
    if let Resource::Topic(_) = resource {
        return topic_definition(name).ok_or_else(|| {
            let distance = |known: &&Definition| strsim::levenshtein(known.name, name);
            let nearest = (name.len() < 100).then(|| TOPIC_CONFIGS.iter().min_by_key(distance));
            let hint = (nearest.flatten().filter(|known| distance(known) <= 3))
                .map_or(String::new(), |known| format!(" Did you mean {}?", known.name));
            ApiError::new(
                ResponseError::InvalidConfig,
                format!("Unknown topic config name: {name}.{hint}"),
            )
        });
    }
    if let Resource::Group(_) = resource {
        return GROUP_CONFIGS.iter().find(|it| it.name == name).ok_or_else(|| {
            let known = Vec::from_iter(GROUP_CONFIGS.iter().map(|it| it.name)).join(" and ");
            let message = format!("{name} is not a group config of Ferry, which has {known}.");
            ApiError::new(ResponseError::InvalidConfig, message)
        });
    }
    let is_for_one_broker = is_dynamic_listener_key(name) || FOR_ONE_BROKER.contains(&name);
    let message = match broker_definition(name).or_else(|| idle_definition(name)) {
        _ if is_for_one_broker && *resource == Resource::AllBrokers => {
            format!("{name} changes for one broker at a time: give its id with --entity-name.")
        }
        Some(definition) if definition.dynamic => return Ok(definition),
        Some(_) => {
            format!("{name} cannot change while running: set it in server.properties and restart.")
        }
        None if listener_keys::lacks_listener(name) => {
            format!("{name} changes for one listener at a time: write listener.name.NAME.{name}.")
        }
        None if is_for_one_broker => return Ok(&listener_keys::DEFINITION),
        None => format!("{name} is not a broker config that Ferry can change while running."),
    };
    Err(ApiError::new(ResponseError::InvalidRequest, message))
}

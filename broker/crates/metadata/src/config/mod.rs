//! What each config of a topic or a broker may be, and which value is in force.

mod definition;
mod key;
pub mod keys;
mod layers;
pub mod topic_keys;

use std::collections::BTreeMap;
use std::fmt;

use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;

pub use definition::{Definition, Kind, list_items};
pub use key::{ConfigKey, ConfigValue};
pub use keys::{BROKER_CONFIGS, broker_definition};
pub use layers::{Layers, Setting, Source};
pub use topic_keys::{TOPIC_CONFIGS, topic_definition};

pub const MIN_INSYNC_REPLICAS: &str = topic_keys::MIN_INSYNC_REPLICAS.name();

/// Configs that someone set, by name.
pub type Overrides = BTreeMap<String, String>;

/// What a config belongs to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Topic(String),
    Broker(NodeId),
    AllBrokers,
}

impl Resource {
    pub const TOPIC_TYPE: i8 = 2;
    pub const BROKER_TYPE: i8 = 4;

    pub fn from_wire(resource_type: i8, name: &str) -> Result<Self, ApiError> {
        let invalid = |message| ApiError::new(ResponseError::InvalidRequest, message);
        match resource_type {
            Self::TOPIC_TYPE => Ok(Self::Topic(name.into())),
            Self::BROKER_TYPE if name.is_empty() => Ok(Self::AllBrokers),
            Self::BROKER_TYPE => (name.parse().map(|id| Self::Broker(NodeId(id))))
                .map_err(|_| invalid(format!("A broker is named by its number, not by {name:?}."))),
            _ => Err(invalid(format!(
                "Config resource type {resource_type} is not supported: only topics and brokers have configs."
            ))),
        }
    }

    pub fn to_wire(&self) -> (i8, String) {
        match self {
            Self::Topic(name) => (Self::TOPIC_TYPE, name.clone()),
            Self::Broker(id) => (Self::BROKER_TYPE, id.to_string()),
            Self::AllBrokers => (Self::BROKER_TYPE, String::new()),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic '{name}'"),
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::AllBrokers => write!(f, "all brokers"),
        }
    }
}

/// Checks the overrides that a resource would have in the metadata log, each and together.
pub fn check(resource: &Resource, configs: &Overrides) -> Result<(), ApiError> {
    // Kafka answers differently for the two kinds of resource.
    let (kind, min_lag, max_lag) = match resource {
        Resource::Topic(_) => (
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
    let message = match broker_definition(name) {
        Some(definition) if definition.dynamic => return Ok(definition),
        Some(_) => {
            format!("{name} cannot change while running: set it in server.properties and restart.")
        }
        None => format!("{name} is not a broker config that Ferry can change while running."),
    };
    Err(ApiError::new(ResponseError::InvalidRequest, message))
}

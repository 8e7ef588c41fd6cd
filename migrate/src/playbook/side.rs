//! The `source` and `destination` of a playbook.

use std::fmt;
use std::path::Path;

use ferry_client::{ClientConfig, Properties};
use serde::{Deserialize, Serialize};

use super::field::Field;
use super::mistake::Mistake;
use super::properties::{read_named, setting_mistake};
use super::zookeeper::ZooKeeperEndpoint;

/// Rides out a broker's restart, yet reports a dead cluster within half a minute.
const DEFAULT_API_TIMEOUT_MS: &str = "20000";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Source,
    Destination,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Destination => "destination",
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How to reach a cluster. It has no `Debug`, since its properties may be secrets.
#[derive(Clone)]
pub struct Endpoint {
    /// The addresses are joined by commas.
    pub bootstrap: String,
    /// The `config` file's content.
    pub properties: Properties,
    pub client: ClientConfig,
    /// Only a source can have one.
    pub zookeeper: Option<ZooKeeperEndpoint>,
    line: usize,
}

impl Endpoint {
    pub(super) fn read(field: Field<'_>, folder: &Path) -> Result<Self, Mistake> {
        let keys = match field.name {
            "source" => field.keys(&["bootstrap", "config", "zookeeper", "zookeeper_config"])?,
            _ => field.keys(&["bootstrap", "config"])?,
        };
        let zookeeper = ZooKeeperEndpoint::read(&keys, folder)?;
        let addresses = keys.required("bootstrap", "host:9092")?;
        let list: Result<Vec<_>, _> = addresses.items()?.into_iter().map(Field::text).collect();
        let list = list?.join(",");
        let bootstrap = ClientConfig::new(&list)
            .map_err(|error| setting_mistake(addresses, "`bootstrap`", &error.problem))?
            .bootstrap_servers
            .join(",");

        let file = keys.get("config");
        let named = file.map(|file| read_named(file, folder)).transpose()?;
        let (path, mut properties) = named.unwrap_or_default();
        let file = file.unwrap_or(field);

        let mut settings = properties.clone();
        settings.insert("bootstrap.servers".into(), list);
        settings.entry("client.id".into()).or_insert("ferry-migrate".into());
        settings.entry("default.api.timeout.ms".into()).or_insert(DEFAULT_API_TIMEOUT_MS.into());
        let client = ClientConfig::from_properties(&settings).map_err(|error| {
            let subject = format!("{}: {}", path.display(), error.key);
            match settings.get(&error.key) {
                Some(value) if value.starts_with(['"', '\'']) => {
                    setting_mistake(file, &subject, "quotes are part of a value here; remove them")
                }
                _ => setting_mistake(file, &subject, &error.problem),
            }
        })?;
        // The mirror gets these, and runs on other machines.
        ferry_client::embed_files(&mut properties)
            .map_err(|error| setting_mistake(file, &error.key, &error.problem))?;
        Ok(Self { bootstrap, properties, client, zookeeper, line: addresses.line() })
    }

    /// Reaches an embedded broker.
    pub fn plain(client: ClientConfig) -> Self {
        let bootstrap = client.bootstrap_servers.join(",");
        Self { bootstrap, properties: Properties::new(), client, zookeeper: None, line: 1 }
    }

    /// Refuses an address that both sides name. A run also compares the two cluster ids.
    pub(super) fn refuse_overlap_with(&self, source: &Self) -> Result<(), Mistake> {
        let normal = |address: &str| address.to_lowercase().replace("localhost:", "127.0.0.1:");
        let is_source =
            |address: &&str| source.bootstrap.split(',').any(|a| normal(a) == normal(address));
        match self.bootstrap.split(',').find(is_source) {
            Some(address) => Err(Mistake::new(
                self.line,
                format!("{address} is both the source and the destination"),
                "Give the new cluster's address here.",
            )),
            None => Ok(()),
        }
    }
}

//! The `source` and `destination` of a playbook.

use std::fmt;
use std::path::Path;

use ferry_client::{ClientConfig, Properties, read_properties};
use serde::{Deserialize, Serialize};

use super::field::Field;
use super::mistake::Mistake;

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
    /// Addresses joined by commas.
    pub bootstrap: String,
    /// The `config` file's content.
    pub properties: Properties,
    pub client: ClientConfig,
    /// As in `zookeeper.connect`. Only a source has one.
    pub zookeeper: Option<String>,
    line: usize,
}

impl Endpoint {
    pub(super) fn read(field: Field<'_>, folder: &Path) -> Result<Self, Mistake> {
        let keys = match field.name {
            "source" => field.keys(&["bootstrap", "config", "zookeeper"])?,
            _ => field.keys(&["bootstrap", "config"])?,
        };
        let zookeeper = keys.get("zookeeper").map(read_zookeeper).transpose()?;
        let addresses = keys.required("bootstrap", "host:9092")?;
        let list: Result<Vec<_>, _> = addresses.items()?.into_iter().map(Field::text).collect();
        let list = list?.join(",");
        let bootstrap = ClientConfig::new(&list)
            .map_err(|error| mistake(addresses, "`bootstrap`", &error.problem))?
            .bootstrap_servers
            .join(",");

        let file = keys.get("config");
        let path = file.map(Field::text).transpose()?.map(|name| folder.join(name));
        let file = file.unwrap_or(field);
        let properties = path.as_ref().map(read_properties).transpose().map_err(|error| {
            let remedy = "Name a Java properties file; its path starts at the playbook's folder.";
            file.mistake(error.to_string(), remedy)
        })?;
        let mut properties = properties.unwrap_or_default();
        let resolved = ferry_client::Providers::declared_in(&properties)
            .and_then(|it| it.resolve(&mut properties));
        resolved.map_err(|problem| mistake(file, "`config`", &problem))?;

        let mut settings = properties.clone();
        settings.insert("bootstrap.servers".into(), list);
        settings.entry("client.id".into()).or_insert("ferry-migrate".into());
        settings.entry("default.api.timeout.ms".into()).or_insert(DEFAULT_API_TIMEOUT_MS.into());
        let client = ClientConfig::from_properties(&settings).map_err(|error| {
            let subject = format!("{}: {}", path.unwrap_or_default().display(), error.key);
            match settings.get(&error.key) {
                Some(value) if value.starts_with(['"', '\'']) => {
                    mistake(file, &subject, "quotes are part of a value here; remove them")
                }
                _ => mistake(file, &subject, &error.problem),
            }
        })?;
        // The mirror gets these, and runs on other machines.
        ferry_client::embed_files(&mut properties)
            .map_err(|error| mistake(file, &error.key, &error.problem))?;
        Ok(Self { bootstrap, properties, client, zookeeper, line: addresses.line() })
    }

    /// An embedded broker.
    pub fn plain(client: ClientConfig) -> Self {
        let bootstrap = client.bootstrap_servers.join(",");
        Self { bootstrap, properties: Properties::new(), client, zookeeper: None, line: 1 }
    }

    /// Only what the text shows. A run also compares the two cluster ids.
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

fn read_zookeeper(field: Field<'_>) -> Result<String, Mistake> {
    let list: Result<Vec<_>, _> = field.items()?.into_iter().map(Field::text).collect();
    let text = list?.join(",");
    let (servers, root) = text.split_at(text.find('/').unwrap_or(text.len()));
    match ClientConfig::new(servers) {
        Ok(checked) => Ok(checked.bootstrap_servers.join(",") + root.trim_end_matches('/')),
        Err(_) => Err(field.mistake(
            "`zookeeper` is not a list of host:port",
            "Copy the brokers' zookeeper.connect, like zk-1:2181,zk-2:2181/kafka.",
        )),
    }
}

/// The client words a fault as "cause; remedy".
fn mistake(field: Field<'_>, subject: &str, problem: &str) -> Mistake {
    let (cause, remedy) = problem.split_once("; ").unwrap_or((problem, "correct it"));
    let (first, rest) = remedy.split_at_checked(1).unwrap_or(("", remedy));
    field.mistake(format!("{subject}: {cause}"), format!("{}{rest}.", first.to_uppercase()))
}

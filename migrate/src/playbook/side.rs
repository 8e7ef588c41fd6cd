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
pub struct Endpoint {
    /// Addresses joined by commas.
    pub bootstrap: String,
    /// The `config` file's content.
    pub properties: Properties,
    pub client: ClientConfig,
    line: usize,
}

impl Endpoint {
    pub(super) fn read(field: Field<'_>, folder: &Path) -> Result<Self, Mistake> {
        let keys = field.keys(&["bootstrap", "config", "zookeeper"])?;
        if let Some(zookeeper) = keys.get("zookeeper") {
            return Err(zookeeper.mistake("`zookeeper` is not available yet", "Remove it."));
        }
        let addresses = keys.required("bootstrap", "host:9092")?;
        let list: Result<Vec<_>, _> = addresses.items()?.into_iter().map(Field::text).collect();
        let bootstrap = ClientConfig::new(&list?.join(","))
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
        let properties = properties.unwrap_or_default();

        let mut settings = properties.clone();
        settings.insert("bootstrap.servers".into(), bootstrap.clone());
        settings.entry("client.id".into()).or_insert("ferry-migrate".into());
        settings.entry("default.api.timeout.ms".into()).or_insert(DEFAULT_API_TIMEOUT_MS.into());
        let client = ClientConfig::from_properties(&settings).map_err(|error| {
            let subject = format!("{}: {}", path.unwrap_or_default().display(), error.key);
            match settings.get(error.key) {
                Some(value) if value.starts_with(['"', '\'']) => {
                    mistake(file, &subject, "quotes are part of a value here; remove them")
                }
                _ => mistake(file, &subject, &error.problem),
            }
        })?;
        Ok(Self { bootstrap, properties, client, line: addresses.line() })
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

/// The client words a fault as "cause; remedy".
fn mistake(field: Field<'_>, subject: &str, problem: &str) -> Mistake {
    let (cause, remedy) = problem.split_once("; ").unwrap_or((problem, "correct it"));
    let (first, rest) = remedy.split_at_checked(1).unwrap_or(("", remedy));
    field.mistake(format!("{subject}: {cause}"), format!("{}{rest}.", first.to_uppercase()))
}

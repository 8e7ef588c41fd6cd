//! Which settings came from the file, and which from elsewhere. Apache Kafka reads only the file.
//!
//! A node notes the others in its folder at each start, since `handover` runs in another shell.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use ferry_metadata::config::{broker_definition, list_items};
use ferry_security::Settings;
use serde::{Deserialize, Serialize};

use super::security::take_keys;
use super::sources::{key_of_variable, read_file};
use super::{BrokerConfig, ConfigError};

const NOTED_FILE: &str = ".ferry_settings";

/// The last words of the keys whose values are never shown or stored.
const SECRET_ENDINGS: [&str; 5] =
    ["password", "passphrase", "secret", "sasl.jaas.config", "keystore.key"];

/// Values are as they were written, with references to config providers. They may be secrets.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// False for a node that a program has set up without a command line.
    pub is_loaded: bool,
    pub path: Option<PathBuf>,
    pub overrides: Vec<String>,
    pub file: Settings,
    /// Those that Ferry obeys, by their keys.
    pub outside: BTreeMap<String, Outside>,
    /// The file's settings with all others over them.
    pub merged: Settings,
}

/// A setting from a variable or from `--override`. It holds no secret.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outside {
    /// Absent for `--override`.
    pub variable: Option<String>,
    /// Absent for a secret.
    pub value: Option<String>,
    /// What the file had in its place, or an empty text if that is a secret.
    pub replaced: Option<String>,
}

/// Whether the value may be printed: it is no secret, or only says where one is kept.
pub(crate) fn may_show(key: &str, value: &str) -> bool {
    let inside = value.strip_prefix("${").and_then(|it| it.strip_suffix('}'));
    let is_reference = inside.is_some_and(|it| it.contains(':') && !it.contains('}'));
    let has_login = key.ends_with(".url") && value.contains(['@', '?']);
    is_reference || !has_login && !SECRET_ENDINGS.iter().any(|end| key.ends_with(end))
}

fn is_obeyed(key: &str) -> bool {
    let is_secure = || !take_keys(&mut [(key.to_owned(), String::new())].into()).is_empty();
    broker_definition(key).is_some() || super::ALIASES.iter().any(|it| it.0 == key) || is_secure()
}

impl Outside {
    /// `None` if it changes nothing.
    pub(super) fn new(
        key: &str,
        value: &str,
        variable: Option<String>,
        file: &Settings,
    ) -> Option<Self> {
        let value = value.trim();
        let is_idle = file.get(key).map_or("", String::as_str) == value || !is_obeyed(key);
        (!is_idle).then(|| Self {
            variable,
            value: may_show(key, value).then(|| value.into()),
            replaced: shown(key, file),
        })
    }

    /// Whoever has since given the key a value in the file means that one for Kafka.
    fn is_superseded(&self, key: &str, file: &Settings) -> bool {
        file.contains_key(key) && shown(key, file) != self.replaced
    }
}

fn shown(key: &str, file: &Settings) -> Option<String> {
    file.get(key).map(|value| if may_show(key, value) { value.clone() } else { String::new() })
}

impl BrokerConfig {
    /// As [`Self::load`], with the variables and overrides that the node was last started with.
    pub fn load_for_handover(
        file: Option<&Path>,
        overrides: &[String],
    ) -> Result<Self, ConfigError> {
        let settings = read_file(file)?;
        let mut environment = BTreeMap::<OsString, OsString>::from_iter(std::env::vars_os());
        let (merged, _) = Self::merge(settings.clone(), &environment, overrides)?;
        let mut noted = read_noted(&metadata_dir(merged)?)?;
        let is_superseded =
            |key: &str| noted.get(key).is_some_and(|it| it.is_superseded(key, &settings));
        environment.retain(|name, _| {
            !key_of_variable(&name.to_string_lossy()).is_some_and(|key| is_superseded(&key))
        });
        let mut given = overrides.to_vec();
        given.retain(|it| !it.split_once('=').is_some_and(|(key, _)| is_superseded(key.trim())));
        noted.retain(|key, it| !it.is_superseded(key, &settings));
        let earlier =
            noted.iter().filter_map(|(key, it)| Some(format!("{key}={}", it.value.as_ref()?)));
        let all = Vec::from_iter(earlier.chain(given));
        let loaded = Self::from_sources(settings, environment, &all);
        let secrets = noted.iter().filter(|(_, it)| it.value.is_none()).map(|(key, _)| &**key);
        let mut config = loaded.map_err(|ConfigError(error)| match &*Vec::from_iter(secrets).join(", ") {
            "" => ConfigError(error),
            keys => ConfigError(format!(
                "{error}. The node was started with {keys} from outside its file; put that into the file"
            )),
        })?;
        config.origin.path = file.map(Into::into);
        config.origin.outside.extend(noted);
        Ok(config)
    }

    /// Notes, for a later `handover`, what this start takes from outside the file. Blocks.
    pub(crate) fn note_origin(&self) -> io::Result<()> {
        let (path, outside) = (self.storage.metadata_dir.join(NOTED_FILE), &self.origin.outside);
        if read_noted(&self.storage.metadata_dir).is_ok_and(|noted| noted == *outside) {
            return Ok(());
        }
        ferry_log::write_atomically(&path, &serde_json::to_vec(outside)?)
    }
}

/// Found without checking the other settings, which may lack what is noted there.
fn metadata_dir(settings: Settings) -> Result<PathBuf, ConfigError> {
    let providers = ferry_client::Providers::declared_in(&settings).map_err(ConfigError)?;
    let keys = ["metadata.log.dir", "log.dirs", "log.dir"].into_iter();
    let value = keys.filter_map(|key| settings.get(key)).find(|it| !it.trim().is_empty());
    let default = broker_definition("log.dirs").and_then(|it| it.default).unwrap_or_default();
    let value =
        providers.resolve_text(value.map_or(default, String::as_str)).map_err(ConfigError)?;
    Ok(list_items(&value).next().unwrap_or_default().into())
}

fn read_noted(folder: &Path) -> Result<BTreeMap<String, Outside>, ConfigError> {
    let path = folder.join(NOTED_FILE);
    let read = match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)),
    };
    read.map_err(|error| {
        let path = path.display();
        ConfigError(format!(
            "cannot read {path}: {error}; run this as the node's user, or start the node again"
        ))
    })
}

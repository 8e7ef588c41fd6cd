//! The settings that the last start took from outside the file.
//!
//! A node notes them in its folder at each start, since `handover` runs in another shell.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use ferry_metadata::config::{broker_definition, keys, list_items};
use ferry_security::Settings;

use super::origin::Outside;
use super::sources::{key_of_variable, read_file};
use super::{BrokerConfig, ConfigError};

const NOTED_FILE: &str = ".ferry_settings";

impl BrokerConfig {
    /// Like [`Self::load`], with the variables and overrides that the node was last started with.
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

    /// Notes, for a later `handover`, what this start takes from outside the file. It blocks the
    /// thread.
    pub(crate) fn note_origin(&self) -> io::Result<()> {
        let (path, outside) = (self.storage.metadata_dir.join(NOTED_FILE), &self.origin.outside);
        if read_noted(&self.storage.metadata_dir).is_ok_and(|noted| noted == *outside) {
            return Ok(());
        }
        ferry_log::write_atomically(&path, &serde_json::to_vec(outside)?)
    }
}

/// Finds the folder without checking the other settings, which may lack what is noted there.
fn metadata_dir(settings: Settings) -> Result<PathBuf, ConfigError> {
    let providers = ferry_client::Providers::declared_in(&settings).map_err(ConfigError)?;
    let keys = [keys::METADATA_LOG_DIR.name(), keys::LOG_DIRS.name(), "log.dir"].into_iter();
    let value = keys.filter_map(|key| settings.get(key)).find(|it| !it.trim().is_empty());
    let default =
        broker_definition(keys::LOG_DIRS.name()).and_then(|it| it.default).unwrap_or_default();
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

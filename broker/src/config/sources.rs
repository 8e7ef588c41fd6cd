//! Where a command line's settings come from.

use std::path::Path;

use super::{BrokerConfig, ConfigError};

/// `KAFKA_*` variables that Kafka's start scripts read, and that are no config keys.
const SCRIPT_VARIABLES: [&str; 3] = ["HOME", "VERSION", "DEBUG"];

impl BrokerConfig {
    /// Reads a properties file, then `KAFKA_*` variables, then `key=value` overrides. Later ones win.
    pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Self, ConfigError> {
        let mut settings = Vec::new();
        if let Some(file) = file {
            let read = ferry_client::read_properties(file);
            settings.extend(read.map_err(|error| ConfigError(error.to_string()))?);
        }
        settings.extend(std::env::vars_os().filter_map(|(name, value)| {
            Some((key_of_variable(name.to_str()?)?, value.into_string().ok()?))
        }));
        for setting in overrides {
            let (key, value) = (setting.split_once('='))
                .ok_or_else(|| ConfigError("write each --override as key=value".into()))?;
            settings.push((key.trim().into(), value.into()));
        }
        Self::from_settings(settings)
    }
}

/// As in Kafka's images: `_` stands for `.`, `__` for `_` and `___` for `-`.
pub(super) fn key_of_variable(name: &str) -> Option<String> {
    let name = name.strip_prefix("KAFKA_")?;
    if name.ends_with("OPTS") || SCRIPT_VARIABLES.contains(&name) {
        return None;
    }
    Some(name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
}

//! Where a command line's settings come from.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use ferry_metadata::config::keys;
use ferry_security::Settings;

use super::origin::{ConfigOrigin, Outside};
use super::unread::is_guarded;
use super::{BrokerConfig, ConfigError, image, java_options};

/// `KAFKA_*` variables that start scripts and images read, and that are no config keys.
const SCRIPT_VARIABLES: [&str; 5] = ["HOME", "VERSION", "DEBUG", "USER", "DAEMON_USER"];

/// Kafka's image has stores and their passwords in files here, which variables name.
const SECRETS_FOLDER: &str = "/etc/kafka/secrets";
const SECRET_FILES: [(&str, &str); 5] = [
    ("KAFKA_SSL_KEYSTORE_CREDENTIALS", "ssl.keystore.password"),
    ("KAFKA_SSL_KEYSTORE_FILENAME", "ssl.keystore.location"),
    ("KAFKA_SSL_KEY_CREDENTIALS", "ssl.key.password"),
    ("KAFKA_SSL_TRUSTSTORE_CREDENTIALS", "ssl.truststore.password"),
    ("KAFKA_SSL_TRUSTSTORE_FILENAME", "ssl.truststore.location"),
];
const CLUSTER_ID: &str = "CLUSTER_ID";

/// A variable that stands for a key.
pub(super) struct Variable {
    name: String,
    value: String,
    /// The value is not the variable's own, but comes from a file that it names.
    is_indirect: bool,
}

impl BrokerConfig {
    /// Reads a properties file, then `KAFKA_*` variables, then `key=value` overrides. Later ones win.
    pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Self, ConfigError> {
        let environment = BTreeMap::from_iter(std::env::vars_os());
        let path = match environment.get(OsStr::new(image::VARIABLE)) {
            Some(root) if file.is_none() => {
                let variables = read_variables(&environment)?;
                let has_variables = variables.keys().any(|key| key != keys::CLUSTER_ID.name());
                image::config_file(root.as_ref(), has_variables)?
            }
            _ => file.map(Into::into),
        };
        let mut config = Self::from_sources(read_file(path.as_deref())?, environment, overrides)?;
        config.origin.path = path;
        Ok(config)
    }

    /// Merges the sources, and also returns the variables that are in force, by their keys.
    pub(super) fn merge(
        mut settings: Settings,
        environment: &BTreeMap<OsString, OsString>,
        overrides: &[String],
    ) -> Result<(Settings, BTreeMap<String, Variable>), ConfigError> {
        let mut variables = read_variables(environment)?;
        // A Compose file gives a variable that is not set as an empty one.
        let erases = |(key, it): &(&String, &Variable)| {
            let is_set = settings.get(*key).is_some_and(|value| !value.trim().is_empty());
            it.value.trim().is_empty() && is_set && is_guarded(key)
        };
        if let Some((key, Variable { name, .. })) = variables.iter().find(erases) {
            return Err(ConfigError(format!(
                "{name} is empty, and would erase the file's {key}; give it a value, or remove it"
            )));
        }
        let stated =
            settings.get(keys::CLUSTER_ID.name()).map(|it| it.trim()).filter(|it| !it.is_empty());
        let given = variables.get(keys::CLUSTER_ID.name()).filter(|it| it.name == CLUSTER_ID);
        if stated.zip(given).is_some_and(|(stated, given)| stated != given.value.trim()) {
            return Err(ConfigError(format!(
                "{CLUSTER_ID} differs from the file's cluster.id; keep one"
            )));
        }
        settings.extend(variables.iter().map(|(key, it)| (key.clone(), it.value.clone())));
        for setting in overrides {
            let (key, value) = (setting.split_once('='))
                .ok_or_else(|| ConfigError("write each --override as key=value".into()))?;
            variables.remove(key.trim());
            settings.insert(key.trim().into(), value.into());
        }
        if let Some(root) = environment.get(OsStr::new(image::VARIABLE)) {
            for (key, value) in image::defaults(root.as_ref(), &settings)? {
                settings.insert(key.clone(), value.clone());
                let name = image::VARIABLE.into();
                variables.insert(key, Variable { name, value, is_indirect: true });
            }
        }
        for (key, (name, value)) in java_options::settings(environment, &settings)? {
            if !settings.contains_key(&key) {
                settings.insert(key.clone(), value.clone());
                variables.insert(key, Variable { name, value, is_indirect: true });
            }
        }
        Ok((settings, variables))
    }

    pub(super) fn from_sources(
        file: Settings,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
        overrides: &[String],
    ) -> Result<Self, ConfigError> {
        let environment = BTreeMap::from_iter(environment);
        let (settings, variables) = Self::merge(file.clone(), &environment, overrides)?;
        let outside = settings.iter().filter_map(|(key, value)| {
            let variable = variables.get(key);
            let outside = Outside::new(key, value, variable.map(|it| it.name.clone()), &file)?;
            Some((
                key.clone(),
                Outside { is_indirect: variable.is_some_and(|it| it.is_indirect), ..outside },
            ))
        });
        let outside = outside.collect();
        let mut config = Self::from_settings(settings).map_err(|ConfigError(error)| {
            let key = error.split([':', ' ']).next().unwrap_or_default();
            match variables.get(key).filter(|variable| variable.name != image::VARIABLE) {
                Some(variable) if error[key.len()..].starts_with(':') => {
                    ConfigError(format!("{} sets {error}", variable.name))
                }
                Some(variable) => ConfigError(format!("{}: {error}", variable.name)),
                None => ConfigError(error),
            }
        })?;
        // This is Bitnami's way to insist that every listener is secured.
        let allows_plaintext = environment.get(&OsString::from("ALLOW_PLAINTEXT_LISTENER"));
        if allows_plaintext
            .is_some_and(|it| ["no", "false", "0"].iter().any(|no| it.eq_ignore_ascii_case(no)))
            && let Some(open) = config.listeners.iter().find(|it| it.protocol == Default::default())
        {
            return Err(ConfigError(format!(
                "ALLOW_PLAINTEXT_LISTENER forbids the listener {}; secure it in listener.security.protocol.map",
                open.name
            )));
        }
        let overrides = overrides.to_vec();
        config.origin = ConfigOrigin { is_loaded: true, overrides, file, outside, ..config.origin };
        Ok(config)
    }
}

pub(super) fn read_file(path: Option<&Path>) -> Result<Settings, ConfigError> {
    let settings = path.map(ferry_client::read_properties).transpose();
    Ok(settings.map_err(|error| ConfigError(error.to_string()))?.unwrap_or_default())
}

/// Returns the variables that stand for keys, by their keys.
fn read_variables(
    environment: &BTreeMap<OsString, OsString>,
) -> Result<BTreeMap<String, Variable>, ConfigError> {
    let mut variables = BTreeMap::<String, Variable>::new();
    for (name, value) in environment {
        let (name, text) = (name.to_string_lossy().into_owned(), value.to_string_lossy());
        let Some(key) = key_of_variable(&name).filter(|_| !is_service_link(&name, &text)) else {
            continue;
        };
        if value.to_str().is_none() {
            return Err(ConfigError(format!("{name} is not UTF-8; write it so")));
        }
        let is_indirect = SECRET_FILES.iter().any(|it| it.0 == name);
        if text.trim().is_empty() && (is_indirect || name == CLUSTER_ID) {
            continue;
        }
        // Kafka's image writes each variable into a properties file.
        let has_escapes =
            text.contains('\\') && environment.contains_key(OsStr::new(image::VARIABLE));
        let text = if is_indirect {
            from_secrets(&name, &text)?
        } else if has_escapes {
            ferry_client::unescape_property(&text).ok_or_else(|| {
                ConfigError(format!(
                    r"{name} is read as in a properties file; write \\ for a backslash"
                ))
            })?
        } else {
            text.into_owned()
        };
        let is_indirect = is_indirect || has_escapes;
        match variables.get(&key) {
            None => drop(variables.insert(key, Variable { name, value: text, is_indirect })),
            Some(other) if other.value == text => {}
            Some(other) => {
                return Err(ConfigError(format!(
                    "{} and {name} give {key} different values; keep one",
                    other.name
                )));
            }
        }
    }
    Ok(variables)
}

/// Returns a store's path, or the password that a file holds.
fn from_secrets(variable: &str, file: &str) -> Result<String, ConfigError> {
    let path = Path::new(SECRETS_FOLDER).join(file);
    if variable.ends_with("_FILENAME") {
        return Ok(path.display().to_string());
    }
    let text = std::fs::read_to_string(path).map_err(|error| {
        // The variable is often given the password itself, so its value is not shown.
        ConfigError(format!(
            "{variable} names a file that cannot be read: {error}; put it into {SECRETS_FOLDER}"
        ))
    })?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

/// As in Kafka's images: `_` stands for `.`, `__` for `_` and `___` for `-`. Bitnami's image has
/// `CFG_` before the key.
pub(super) fn key_of_variable(name: &str) -> Option<String> {
    let mut special = SECRET_FILES.into_iter().chain([(CLUSTER_ID, keys::CLUSTER_ID.name())]);
    if let Some((_, key)) = special.find(|it| it.0 == name) {
        return Some(key.into());
    }
    let name = name.strip_prefix("KAFKA_")?;
    if name.ends_with("OPTS") || SCRIPT_VARIABLES.contains(&name) {
        return None;
    }
    let name = name.strip_prefix("CFG_").unwrap_or(name);
    Some(name.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
}

/// Kubernetes sets these for each service whose name begins with `kafka`, such as `kafka-tls`.
fn is_service_link(name: &str, value: &str) -> bool {
    let ends = ["_SERVICE_HOST", "_TCP_ADDR", "_TCP_PORT", "_TCP_PROTO"];
    name.contains("_SERVICE_PORT")
        || ends.iter().any(|end| name.ends_with(end))
        || name.contains("_PORT") && value.starts_with("tcp://")
}

//! Where a command line's settings come from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use ferry_security::Settings;

use super::origin::{ConfigOrigin, Outside};
use super::unread::is_guarded;
use super::{BrokerConfig, ConfigError};

/// `KAFKA_*` variables that start scripts and images read, and that are no config keys.
const SCRIPT_VARIABLES: [&str; 5] = ["HOME", "VERSION", "DEBUG", "USER", "DAEMON_USER"];

/// What Ferry's image sets. Bitnami's spelling of the same key may replace it.
const IMAGE_DEFAULT: (&str, &str) = ("KAFKA_LISTENERS", "PLAINTEXT://:9092");

/// Every Java program on the machine reads these, so only a JAAS file in them is meant for a broker.
const JVM_VARIABLES: [&str; 5] =
    ["EXTRA_ARGS", "JAVA_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"];
const JAAS_FILE: &str = "java.security.auth.login.config";

/// The beginnings of Java's system properties that ask for protection, each with what to do instead.
const JAVA_PROPERTIES: [(&str, &str); 10] = [
    (JAAS_FILE, "put its entry into listener.name.LISTENER.MECHANISM.sasl.jaas.config"),
    ("com.sun.net.ssl.checkRevocation", "trust only the certificates that are still good"),
    ("java.security.properties", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("javax.net.ssl.", "use ssl.keystore.location and ssl.truststore.location"),
    ("jdk.certpath.", "trust only the authorities that you want"),
    ("jdk.tls.client.", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.disabledAlgorithms", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.namedGroups", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.server.", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("org.apache.kafka.automatic.config.providers", "use config.providers"),
];

/// A variable that stands for a key.
pub(super) struct Variable {
    name: String,
    value: String,
}

impl BrokerConfig {
    /// Reads a properties file, then `KAFKA_*` variables, then `key=value` overrides. Later ones win.
    pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Self, ConfigError> {
        let mut config = Self::from_sources(read_file(file)?, std::env::vars_os(), overrides)?;
        config.origin.path = file.map(Into::into);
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
        settings.extend(variables.iter().map(|(key, it)| (key.clone(), it.value.clone())));
        for setting in overrides {
            let (key, value) = (setting.split_once('='))
                .ok_or_else(|| ConfigError("write each --override as key=value".into()))?;
            variables.remove(key.trim());
            settings.insert(key.trim().into(), value.into());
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
            let variable = variables.get(key).map(|it| it.name.clone());
            Some((key.clone(), Outside::new(key, value, variable, &file)?))
        });
        let outside = outside.collect();
        let mut config =
            Self::from_settings(settings).map_err(|ConfigError(error)| {
                match variables.get(error.split([':', ' ']).next().unwrap_or_default()) {
                    Some(variable) => ConfigError(format!("{} sets {error}", variable.name)),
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
        check_java_options(&name, &text)?;
        let Some(key) = key_of_variable(&name).filter(|_| !is_service_link(&name, &text)) else {
            continue;
        };
        if value.to_str().is_none() {
            return Err(ConfigError(format!("{name} is not UTF-8; write it so")));
        }
        match variables.get(&key) {
            None => drop(variables.insert(key, Variable { name, value: text.into() })),
            Some(other) if other.value == text || (&*name, &*text) == IMAGE_DEFAULT => {}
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

/// As in Kafka's images: `_` stands for `.`, `__` for `_` and `___` for `-`. Bitnami's image has
/// `CFG_` before the key.
pub(super) fn key_of_variable(name: &str) -> Option<String> {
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

fn check_java_options(name: &str, options: &str) -> Result<(), ConfigError> {
    if name == "KAFKA_OPTS_FILE" {
        return Err(ConfigError(format!("{name}: Ferry reads no Java options; remove it")));
    }
    // Those for JMX guard a port that Ferry does not open.
    let is_for_broker =
        name.starts_with("KAFKA_") && name.ends_with("OPTS") && name != "KAFKA_JMX_OPTS";
    for (property, remedy) in JAVA_PROPERTIES {
        let counts = is_for_broker || property == JAAS_FILE && JVM_VARIABLES.contains(&name);
        if counts && options.contains(&format!("-D{property}")) {
            return Err(ConfigError(format!(
                "{name} sets {}, which Ferry would ignore; {remedy}, and remove the option",
                property.trim_end_matches('.')
            )));
        }
    }
    Ok(())
}

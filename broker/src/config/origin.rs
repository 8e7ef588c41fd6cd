//! Which settings came from the file, and which from elsewhere. Apache Kafka reads only the file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ferry_metadata::config::broker_definition;
use ferry_security::Settings;
use serde::{Deserialize, Serialize};

use super::security::take_keys;

/// The last words of the keys whose values are never shown or stored.
const SECRET_ENDINGS: [&str; 6] =
    ["password", "passphrase", "secret", "secret.key", "sasl.jaas.config", "keystore.key"];

/// Values are as they were written, with references to config providers. They may be secrets.
#[derive(Clone, Default)]
pub(crate) struct ConfigOrigin {
    /// It is false for a node that a program has set up without a command line.
    pub is_loaded: bool,
    pub path: Option<PathBuf>,
    pub overrides: Vec<String>,
    pub file: Settings,
    /// The settings from outside the file that Ferry obeys, by their keys.
    pub outside: BTreeMap<String, Outside>,
    /// The file's settings with all others over them.
    pub merged: Settings,
}

/// A setting from a variable or from `--override`. It holds no secret.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outside {
    /// The variable's name. It is absent for `--override`.
    pub variable: Option<String>,
    /// The variable only leads to the value, as by naming a file.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_indirect: bool,
    /// The value. It is absent for a secret.
    pub value: Option<String>,
    /// What the file had in its place, or an empty text if that is a secret.
    pub replaced: Option<String>,
}

/// Returns whether the value may be printed: it is no secret, or only says where one is kept.
pub(crate) fn may_show(key: &str, value: &str) -> bool {
    let inside = value.strip_prefix("${").and_then(|it| it.strip_suffix('}'));
    let is_reference = inside.is_some_and(|it| it.contains(':') && !it.contains('}'));
    let has_login = key.ends_with(".url") && value.contains(['@', '?']);
    is_reference || !has_login && !SECRET_ENDINGS.iter().any(|end| key.ends_with(end))
}

pub(super) fn is_obeyed(key: &str) -> bool {
    let is_secure = || !take_keys(&mut [(key.to_owned(), String::new())].into()).is_empty();
    broker_definition(key).is_some() || super::ALIASES.iter().any(|it| it.0 == key) || is_secure()
}

impl Outside {
    /// Returns `None` if it changes nothing.
    pub(super) fn new(
        key: &str,
        value: &str,
        variable: Option<String>,
        file: &Settings,
    ) -> Option<Self> {
        let value = value.trim_ascii();
        let is_idle = file.get(key).map_or("", String::as_str) == value || !is_obeyed(key);
        (!is_idle).then(|| Self {
            variable,
            is_indirect: false,
            value: may_show(key, value).then(|| value.into()),
            replaced: shown(key, file),
        })
    }

    /// Whoever has since given the key a value in the file means that one for Kafka.
    pub(super) fn is_superseded(&self, key: &str, file: &Settings) -> bool {
        file.contains_key(key) && shown(key, file) != self.replaced
    }
}

fn shown(key: &str, file: &Settings) -> Option<String> {
    file.get(key).map(|value| if may_show(key, value) { value.clone() } else { String::new() })
}

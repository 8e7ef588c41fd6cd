//! `process.roles`.

use ferry_metadata::config::{Layers, keys, list_items};

use super::ConfigError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Roles {
    pub broker: bool,
    pub controller: bool,
}

impl Roles {
    pub(super) fn parse(layers: &Layers<'_>) -> Result<Self, ConfigError> {
        let text = layers.text(keys::PROCESS_ROLES).unwrap_or_default();
        let mut roles: Vec<_> = list_items(&text).collect();
        roles.sort_unstable();
        match roles[..] {
            ["broker"] => Ok(Self { broker: true, controller: false }),
            ["controller"] => Ok(Self { broker: false, controller: true }),
            ["broker", "controller"] => Ok(Self { broker: true, controller: true }),
            _ => Err(ConfigError(format!(
                "process.roles is {text:?}: set it to broker, controller or broker,controller"
            ))),
        }
    }
}

//! The keys that say who may connect, and what they may do.

use ferry_metadata::config::Layers;
use ferry_security::Authorizer;

use super::ConfigError;

const STANDARD_AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";

pub(super) fn authorizer(layers: &Layers<'_>) -> Result<Option<Authorizer>, ConfigError> {
    match layers.text("authorizer.class.name").as_deref() {
        None | Some("") => Ok(None),
        Some(STANDARD_AUTHORIZER) => {
            let super_users = layers.text("super.users").unwrap_or_default();
            let is_open = layers.flag("allow.everyone.if.no.acl.found");
            Authorizer::new(&super_users, is_open).map(Some).map_err(ConfigError)
        }
        Some(_) => Err(ConfigError(format!(
            "authorizer.class.name: Ferry runs no Java classes; use {STANDARD_AUTHORIZER}"
        ))),
    }
}

//! The SASL mechanisms of a listener, and the keys under which Apache Kafka looks for their logins.

use ferry_metadata::config::keys;
use ferry_security::{Jaas, Mechanism};

use super::review::{Review, own_key};
use crate::config::view;

pub(super) const JAAS: &str = "sasl.jaas.config";
pub(super) const PACKAGE: &str = "org.apache.kafka.common.security";

pub(super) fn mechanism_key(listener: &str, mechanism: Mechanism, key: &str) -> String {
    own_key(listener, &format!("{}.{key}", mechanism.name().to_lowercase()))
}

pub(super) fn enabled(review: &Review<'_>, listener: &str) -> Vec<Mechanism> {
    let names = review.list(&review.key_for(listener, "sasl.enabled.mechanisms"));
    if names.is_empty() {
        return vec![Mechanism::Gssapi];
    }
    names.iter().filter_map(|name| Mechanism::from_name(name)).collect()
}

/// The key that names the mechanism of the node's own login on a listener, if it connects there.
pub(super) fn mechanism_setting(review: &Review<'_>, listener: &str) -> Option<&'static str> {
    let config = review.config;
    if listener == config.quorum.listener {
        return Some(keys::SASL_MECHANISM_CONTROLLER_PROTOCOL.name());
    }
    let is_between_brokers = config.roles.broker && listener == config.inter_broker_listener;
    is_between_brokers.then_some(keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name())
}

/// Returns the mechanism that the file names, or else one that the listener takes, preferably one
/// with a user.
pub(super) fn mechanism_toward(review: &Review<'_>, listener: &str) -> Option<Mechanism> {
    let named = review
        .get(mechanism_setting(review, listener)?)
        .map_or(Some(Mechanism::Gssapi), Mechanism::from_name);
    let enabled = enabled(review, listener);
    let has_user = |mechanism: &Mechanism| {
        let jaas = login(review, listener, *mechanism);
        jaas.module == mechanism.login_module() && jaas.options.contains_key("username")
    };
    let best = || enabled.iter().copied().find(has_user).or(enabled.first().copied());
    let is_own = review.config.security.in_force().gates.contains_key(listener);
    let has_keytab = login(review, listener, Mechanism::Gssapi).options.contains_key("keyTab");
    let is_usable = |it: &Mechanism| {
        (*it != Mechanism::Gssapi || has_keytab) && (!is_own || enabled.contains(it))
    };
    named.filter(is_usable).or_else(|| best().filter(is_usable))
}

pub(super) fn login(review: &Review<'_>, listener: &str, mechanism: Mechanism) -> Jaas {
    Jaas::of(&view(&review.values, listener, mechanism.name())).unwrap_or_default()
}

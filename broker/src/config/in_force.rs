//! Security keys that are spelt right, but have no listener or authorizer to act on. Kafka passes
//! over most of them, and serves everyone. Ferry refuses them.

use std::collections::BTreeSet;

use ferry_metadata::config::{Layers, Overrides, keys, list_items};
use ferry_security::{Mechanism, SecurityProtocol, Settings, shown_key};

use super::security::{LISTENER_PREFIX, STANDARD_AUTHORIZER, is_listener_key};
use super::{ConfigError, Listener, ListenerKind, Roles, listeners};

const SUPER_USERS: &str = keys::SUPER_USERS.name();
const ALLOW_EVERYONE: &str = keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND.name();
const CONTROLLER_MECHANISM: &str = keys::SASL_MECHANISM_CONTROLLER_PROTOCOL.name();
const INTER_BROKER_MECHANISM: &str = keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name();

/// `keys` are those that may hold secrets, and `file` has the others.
pub(super) fn check(
    layers: &Layers<'_>,
    keys: &Settings,
    file: &Overrides,
    (roles, own): (Roles, &[Listener]),
) -> Result<(), ConfigError> {
    let reach = reachable_listeners(layers, roles, own);
    for (key, value) in keys.iter().chain(file).filter(|(_, value)| !value.trim().is_empty()) {
        let problem = match key.strip_prefix(LISTENER_PREFIX) {
            Some(rest) => listener_key_problem(rest, value, &reach),
            None => general_key_problem(key, value, &reach, keys),
        };
        if let Some(problem) = problem {
            return Err(ConfigError(format!("{}: {problem}", shown_key(key))));
        }
    }
    let needs_authorizer = |(key, value): &(&String, &String)| match key.as_str() {
        SUPER_USERS => !value.is_empty(),
        ALLOW_EVERYONE => value.eq_ignore_ascii_case("false"),
        _ => false,
    };
    match file.iter().find(needs_authorizer) {
        Some((key, _)) if !file.contains_key(keys::AUTHORIZER_CLASS_NAME.name()) => {
            Err(ConfigError(format!(
                "{key}: without an authorizer everyone may do everything; set authorizer.class.name to {STANDARD_AUTHORIZER}, or remove this key"
            )))
        }
        _ => Ok(()),
    }
}

/// A listener that this node has or connects to, with its name in lower case.
struct Reachable {
    name: String,
    protocol: SecurityProtocol,
}

/// A controller's file often has the brokers' keys too, so there the brokers' listeners count.
fn reachable_listeners(layers: &Layers<'_>, roles: Roles, own: &[Listener]) -> Vec<Reachable> {
    let mut names = Vec::from_iter(own.iter().map(|it| (it.name.clone(), it.kind)));
    let controllers = layers.text(keys::CONTROLLER_LISTENER_NAMES).unwrap_or_default();
    if !roles.controller {
        names.extend(
            list_items(&controllers).map(|it| (it.to_uppercase(), ListenerKind::Controller)),
        );
    }
    if !roles.broker {
        let mut mapped = listeners::protocol_map(layers).unwrap_or_default();
        // The stock map has SSL:SSL and the like, whether or not any broker has such a listener.
        let keys = [keys::INTER_BROKER_LISTENER_NAME, keys::SECURITY_INTER_BROKER_PROTOCOL];
        let inter_broker = keys.into_iter().find_map(|key| layers.text(key)).unwrap_or_default();
        mapped.retain(|name, protocol| {
            *name != protocol.to_string() || name.eq_ignore_ascii_case(&inter_broker)
        });
        names.extend(mapped.into_keys().map(|name| (name, ListenerKind::Broker)));
    }
    let reachable = names.into_iter().filter_map(|(name, kind)| {
        let protocol = listeners::protocol_of(layers, &name, kind).ok()?;
        Some(Reachable { name: name.to_lowercase(), protocol })
    });
    reachable.collect()
}

/// The protocols that have a layer, in words and as a test.
type Layer = (&'static str, fn(SecurityProtocol) -> bool);

/// What a listener must speak for this setting to protect anything.
fn needs(key: &str, value: &str) -> Option<Layer> {
    match key {
        "ssl.client.auth" if value.trim().eq_ignore_ascii_case("none") => None,
        "ssl.principal.mapping.rules" if value.trim() == "DEFAULT" => None,
        "ssl.client.auth"
        | "ssl.keystore.key"
        | "ssl.keystore.location"
        | "ssl.principal.mapping.rules"
        | "ssl.truststore.certificates"
        | "ssl.truststore.location" => Some(("SSL or SASL_SSL", SecurityProtocol::has_tls)),
        // Kafka's default, which files that list every key spell out.
        CONTROLLER_MECHANISM | INTER_BROKER_MECHANISM | "sasl.enabled.mechanisms"
            if value == "GSSAPI" =>
        {
            None
        }
        CONTROLLER_MECHANISM
        | INTER_BROKER_MECHANISM
        | "sasl.enabled.mechanisms"
        | "sasl.jaas.config"
        | "sasl.oauthbearer.jwks.endpoint.url" => {
            Some(("SASL_SSL or SASL_PLAINTEXT", SecurityProtocol::has_sasl))
        }
        _ => None,
    }
}

fn general_key_problem(
    key: &str,
    value: &str,
    reach: &[Reachable],
    keys: &Settings,
) -> Option<String> {
    let (protocols, speaks) = needs(key, value)?;
    if !reach.iter().any(|it| speaks(it.protocol)) {
        return Some(format!(
            "no listener is {protocols}, so it protects nothing; make one so in listeners or listener.security.protocol.map, or remove this key"
        ));
    }
    if key != "ssl.client.auth" || !value.trim().eq_ignore_ascii_case("required") {
        return None;
    }
    let own_key = |listener: &Reachable| format!("{LISTENER_PREFIX}{}.{key}", listener.name);
    let passed_over =
        reach.iter().find(|it| it.protocol.has_tls() && !keys.contains_key(&own_key(it)))?;
    reach.iter().all(|it| it.protocol != SecurityProtocol::Ssl).then(|| {
        format!(
            "as in Kafka, it does not apply to SASL_SSL, so nobody would be asked for a certificate; set {}, or remove this key",
            own_key(passed_over)
        )
    })
}

/// `rest` is what follows `listener.name.`.
fn listener_key_problem(rest: &str, value: &str, reach: &[Reachable]) -> Option<String> {
    let found = reach.iter().find_map(|listener| {
        let key = rest.strip_prefix(&listener.name)?.strip_prefix('.')?;
        let of_mechanism = key.split_once('.').filter(|(mechanism, key)| {
            Mechanism::from_name(&mechanism.to_uppercase()).is_some()
                && **mechanism == mechanism.to_lowercase()
                && (key.starts_with("sasl.") || key.starts_with("connections."))
                && *key != "sasl.enabled.mechanisms"
        });
        let key = of_mechanism.map_or(key, |(_, key)| key);
        is_listener_key(key).then_some((listener, key))
    });
    let Some((listener, key)) = found else {
        let names =
            Vec::from_iter(BTreeSet::from_iter(reach.iter().map(|it| &*it.name))).join(", ");
        return Some(format!(
            "it fits no listener; remove it, or after {LISTENER_PREFIX} write one of {names} in lower case, and a mechanism only before a sasl key (in a variable, __ is _ and ___ is -)"
        ));
    };
    let (protocols, speaks) = needs(key, value)?;
    (!speaks(listener.protocol)).then(|| {
        format!(
            "that listener is {}, so it protects nothing; make it {protocols} in listener.security.protocol.map, or remove this key",
            listener.protocol
        )
    })
}

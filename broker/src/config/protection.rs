//! No setting that asks for protection is ever ignored. What Ferry would not obey is refused here:
//! a key that is misspelt or belongs to another program, and one that reaches no listener.

use ferry_metadata::config::{BROKER_CONFIGS, Layers, Overrides, list_items};
use ferry_security::{
    IDLE_KEYS, Mechanism, OBEYED_KEYS, SecurityProtocol, Settings, misspelling_of, shown_key,
};

use super::security::{LISTENER_PREFIX, is_listener_key};
use super::{ConfigError, Listener, ListenerKind, Roles, listeners};

/// With one of these misspelt, a node would serve in the open or found a cluster of its own.
const GUARDED_KEYS: [&str; 21] = [
    "allow.everyone.if.no.acl.found",
    "alter.config.policy.class.name",
    "authorizer.class.name",
    "connections.max.reauth.ms",
    "controller.listener.names",
    "controller.quorum.bootstrap.servers",
    "controller.quorum.voters",
    "create.topic.policy.class.name",
    "inter.broker.listener.name",
    "listener.security.protocol.map",
    "listeners",
    "max.connections.per.ip",
    "max.connections.per.ip.overrides",
    "mirror.allowed.paths",
    "mirror.allowed.urls",
    "principal.builder.class",
    "process.roles",
    "sasl.mechanism.controller.protocol",
    "sasl.mechanism.inter.broker.protocol",
    "security.inter.broker.protocol",
    "super.users",
];

/// An unknown key with a word that begins like one of these is taken to ask for protection.
const TELLING_WORDS: [&str; 25] = [
    "acl",
    "auth",
    "cert",
    "credential",
    "crl",
    "encrypt",
    "jaas",
    "kerberos",
    "keystore",
    "ldap",
    "login",
    "mtls",
    "oauth",
    "ocsp",
    "password",
    "principal",
    "reauth",
    "sasl",
    "scram",
    "secur",
    "ssl",
    "superuser",
    "tls",
    "truststore",
    "user",
];
const QUORUM_WORDS: [&str; 3] = ["controllers", "quorum", "voter"];
/// So is one whose value holds a secured listener or a class that guards something.
const TELLING_VALUES: [&str; 7] = [
    "ssl://",
    "sasl_plaintext://",
    ":ssl",
    ":sasl_",
    "loginmodule",
    "aclauthorizer",
    "standardauthorizer",
];

/// These guard things that Ferry does not have, such as ZooKeeper and delegation tokens.
const IDLE_PREFIXES: [&str; 10] = [
    "authorizer.zookeeper.",
    "controller.quorum.append.",
    "controller.quorum.fetch.",
    "delegation.token.",
    "log4j.",
    "password.encoder.",
    "remote.log.",
    "rlmm.config.",
    "rsm.config.",
    "zookeeper.",
];

const NO_CLASSES: &str = "Ferry runs no Java classes; remove it, and use ACLs or quotas";
const PLAIN_USERS: &str = "list users as user_NAME=\"password\" in \
    listener.name.LISTENER.plain.sasl.jaas.config, or make them with format --add-scram";
const NODE_LOGIN: &str = "give the nodes' username and password in sasl.jaas.config";
const STATIC_VOTERS: &str = "list every controller in controller.quorum.voters, as id@host:port";

/// Remedies for the keys of Kafka's plug-ins, of its clients, and of Bitnami's image.
const REMEDIES: [(&str, &str); 16] = [
    ("alter.config.policy.class.name", NO_CLASSES),
    ("certificate.password", "use ssl.keystore.password and ssl.truststore.password"),
    ("client.passwords", PLAIN_USERS),
    ("client.quota.callback.class", NO_CLASSES),
    ("client.users", PLAIN_USERS),
    ("controller.password", NODE_LOGIN),
    ("controller.quorum.auto.join.enable", STATIC_VOTERS),
    ("controller.user", NODE_LOGIN),
    ("create.topic.policy.class.name", NO_CLASSES),
    ("initial.controllers", STATIC_VOTERS),
    ("inter.broker.password", NODE_LOGIN),
    ("inter.broker.user", NODE_LOGIN),
    ("sasl.mechanism", "it is a client's key; a listener takes sasl.enabled.mechanisms"),
    ("security.protocol", "it is a client's key; a listener takes listener.security.protocol.map"),
    ("tls.client.auth", "use ssl.client.auth"),
    ("tls.type", "use ssl.keystore.type and ssl.truststore.type"),
];

/// Refuses a key that Ferry does not read, if it may ask for protection. `known` has the others.
pub(super) fn check_unread(key: &str, value: &str, known: &Overrides) -> Result<(), ConfigError> {
    unread_remedy(key, value.trim(), known).map_or(Ok(()), |remedy| {
        let key = shown_key(key);
        Err(ConfigError(format!("{key}: Ferry would ignore it, which may be unsafe; {remedy}")))
    })
}

/// Whether two different values for this key may differ in the protection that they ask for.
pub(super) fn is_guarded(key: &str) -> bool {
    GUARDED_KEYS.contains(&key) || is_listener_key(key) || key.starts_with(LISTENER_PREFIX)
}

fn unread_remedy(key: &str, value: &str, known: &Overrides) -> Option<String> {
    let is_per_listener = |idle: &str| key.starts_with(LISTENER_PREFIX) && key.ends_with(idle);
    let lower_value = value.to_ascii_lowercase();
    let is_idle = value.is_empty()
        || IDLE_KEYS.iter().any(|idle| key == *idle || is_per_listener(idle))
        || IDLE_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        // A metrics reporter's own client settings.
        || key.contains(".reporter.")
        || matches!(
            (key, &*lower_value),
            ("security.protocol", "plaintext") | ("controller.quorum.auto.join.enable", "false")
        );
    if is_idle {
        return None;
    }
    if key == "max.connections.per.ip.overrides" {
        let general: i64 = Layers::of_file(known).get("max.connections.per.ip");
        let is_wider = |item: &str| {
            item.rsplit_once(':')
                .is_some_and(|(_, it)| it.trim().parse().is_ok_and(|it: i64| it >= general))
        };
        let remedy = "remove it, and keep those addresses out by ACLs or a firewall";
        return (!list_items(value).all(is_wider)).then(|| remedy.into());
    }
    if let Some((_, remedy)) = REMEDIES.iter().find(|(other, _)| *other == key) {
        return Some((*remedy).into());
    }
    let guarded = || GUARDED_KEYS.into_iter().chain(OBEYED_KEYS.iter().copied());
    // A prefix, such as a listener's, may stand before the misspelt part.
    let tails = key.match_indices('.').map(|(place, _)| &key[place + 1..]);
    let tails = tails.filter(|tail| tail.matches('.').count() > 1);
    let is_harmless_slip = || {
        let others = BROKER_CONFIGS.iter().map(|it| it.name).chain(GUARDED_KEYS);
        misspelling_of(key, others).is_some_and(|it| !guarded().any(|guarded| guarded == it))
    };
    if let Some(meant) = misspelling_of(key, guarded()).filter(|_| !is_harmless_slip()) {
        return Some(format!("write {meant}"));
    }
    if let Some(meant) = tails.into_iter().find_map(|tail| misspelling_of(tail, guarded())) {
        return Some(if is_listener_key(meant) {
            format!("write {meant}, alone or after {LISTENER_PREFIX}NAME.")
        } else {
            format!("write {meant}")
        });
    }
    let lower_key = key.to_ascii_lowercase();
    let has_word = |starts: &[&str]| {
        let mut words = lower_key.split(|it: char| !it.is_ascii_alphabetic());
        words.any(|word| starts.iter().any(|start| word.starts_with(start)))
    };
    // As in `export ssl.client.auth=required`, where the first word is taken for the key.
    let holds_a_setting = value.split_once('=').is_some_and(|(key, _)| is_guarded(key.trim()));
    if has_word(&QUORUM_WORDS) {
        Some(STATIC_VOTERS.into())
    } else if has_word(&TELLING_WORDS)
        || holds_a_setting
        || TELLING_VALUES.iter().any(|telling| lower_value.contains(telling))
    {
        Some("use Kafka's key for this, or remove it".into())
    } else {
        None
    }
}

/// Refuses keys that are spelt right, but have no listener or authorizer to act on. Kafka passes
/// over most of them, and serves everyone.
pub(super) fn check_in_force(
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
        "super.users" => !value.is_empty(),
        "allow.everyone.if.no.acl.found" => value.eq_ignore_ascii_case("false"),
        _ => false,
    };
    match file.iter().find(needs_authorizer) {
        Some((key, _)) if !file.contains_key("authorizer.class.name") => Err(ConfigError(format!(
            "{key}: without an authorizer everyone may do everything; set authorizer.class.name to {}, or remove this key",
            super::security::STANDARD_AUTHORIZER
        ))),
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
    let controllers = layers.text("controller.listener.names").unwrap_or_default();
    if !roles.controller {
        names.extend(
            list_items(&controllers).map(|it| (it.to_uppercase(), ListenerKind::Controller)),
        );
    }
    if !roles.broker {
        let mut mapped = listeners::protocol_map(layers).unwrap_or_default();
        // The stock map has SSL:SSL and the like, whether or not any broker has such a listener.
        let keys = ["inter.broker.listener.name", "security.inter.broker.protocol"];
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
        "sasl.mechanism.controller.protocol" | "sasl.mechanism.inter.broker.protocol"
            if value == "GSSAPI" =>
        {
            None
        }
        "sasl.mechanism.controller.protocol"
        | "sasl.mechanism.inter.broker.protocol"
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
        let names = Vec::from_iter(reach.iter().map(|it| &*it.name)).join(", ");
        return Some(format!(
            "it fits no listener; after {LISTENER_PREFIX} write one of {names} in lower case, and a mechanism only before a sasl key (in a variable, __ is _ and ___ is -)"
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

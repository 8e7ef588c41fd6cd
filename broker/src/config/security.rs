//! The keys that say who may connect, and what they may do.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{AllowedPaths, Providers};
use ferry_metadata::config::{Layers, broker_definition, keys, list_items};
use ferry_security::{
    AWS_CREDENTIALS, Authorizer, ClientSecurity, Jaas, Mechanism, OBEYED_KEYS, SecurityProtocol,
    ServerTls, SettingError, Settings, TokenSecret, Verifier,
};
use tokio::sync::{Notify, watch};

use super::{ConfigError, Listener, ListenerKind, listeners};

pub(super) const STANDARD_AUTHORIZER: &str =
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const DEFAULT_PRINCIPAL_BUILDER: &str =
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder";
const SERVER_HANDLER: &str = "sasl.server.callback.handler.class";
const MAX_REAUTH: &str = "connections.max.reauth.ms";

pub(super) const LISTENER_PREFIX: &str = "listener.name.";

/// Each may also follow `listener.name.NAME.`, and some then a mechanism's name too.
pub(crate) fn listener_keys() -> impl Iterator<Item = &'static str> {
    OBEYED_KEYS.iter().copied().chain([MAX_REAUTH, "principal.builder.class"])
}

pub(crate) fn is_listener_key(key: &str) -> bool {
    listener_keys().any(|known| known == key)
}

/// Takes out the keys that may hold secrets.
pub(super) fn take_keys(settings: &mut Settings) -> Settings {
    let is_ours = |key: &String, _: &mut String| {
        let is_per_listener =
            |known: &str| key.starts_with(LISTENER_PREFIX) && key.ends_with(&format!(".{known}"));
        broker_definition(key).is_none()
            && (key.starts_with("config.providers")
                || key == TokenSecret::KEY
                || listener_keys().any(|known| key == known || is_per_listener(known)))
    };
    settings.extract_if(.., is_ours).collect()
}

/// What one listener asks of its peers.
pub(crate) struct Gate {
    pub protocol: SecurityProtocol,
    pub tls: Option<ServerTls>,
    /// The SASL mechanisms. The list is empty if the listener takes no login.
    pub mechanisms: Vec<Offer>,
}

pub(crate) struct Offer {
    pub mechanism: Mechanism,
    pub verifier: Verifier,
    /// `connections.max.reauth.ms`
    pub max_session: Option<Duration>,
}

/// All that dynamic configs can change about a node's connections. A change makes it anew.
pub(crate) struct ConnectionRules {
    /// The gates, by the listener's name.
    pub gates: BTreeMap<String, Arc<Gate>>,
    /// The listeners that only a dynamic config names.
    pub added: Vec<Listener>,
    pub connections_by_address: BTreeMap<IpAddr, usize>,
    to_brokers: Result<ClientSecurity, ConfigError>,
    to_controllers: Result<ClientSecurity, ConfigError>,
}

/// Clones share the rules in force.
#[derive(Clone)]
pub(crate) struct Security {
    in_force: watch::Sender<Arc<ConnectionRules>>,
    /// It is notified when the files that the rules name are to be read again.
    pub reload: Arc<Notify>,
    /// The keys that the node was started with.
    pub(super) keys: Arc<Settings>,
    pub token_secret: Option<TokenSecret>,
    pub providers: Providers,
    mirror_paths: AllowedPaths,
    mirror_urls: Vec<String>,
}

impl ConnectionRules {
    /// A node that is `alone` connects to no other, and so needs no credentials until one joins.
    pub(super) fn new(
        layers: &Layers<'_>,
        keys: &Settings,
        listeners: &[Listener],
        (inter_broker, controller): (&str, &str),
        alone: bool,
    ) -> Result<Self, ConfigError> {
        let gates = listeners.iter().map(|listener| {
            let gate = gate(keys, listener)
                .map_err(|error| ConfigError(format!("listener {}: {error}", listener.name)));
            Ok((listener.name.clone(), Arc::new(gate?)))
        });
        let toward = |name: &str, kind, mechanism_key| {
            let protocol = match name {
                "" => SecurityProtocol::Plaintext,
                _ => listeners::protocol_of(layers, name, kind)?,
            };
            let mechanism: String = layers.get(mechanism_key);
            let cause = |problem| {
                ConfigError(format!("to connect to other nodes' listener {name}: {problem}"))
            };
            let mut settings = view(keys, name, &mechanism);
            let has_keytab = Jaas::of(&settings).is_ok_and(|it| it.options.contains_key("keyTab"));
            if protocol.has_sasl() && mechanism == "GSSAPI" && !has_keytab {
                return Err(cause(format!(
                    "set {mechanism_key} to a mechanism that it has enabled, or give GSSAPI a keytab"
                )));
            }
            settings.insert("security.protocol".into(), protocol.to_string());
            settings.insert("sasl.mechanism".into(), mechanism);
            ClientSecurity::new(&settings).map_err(|error| cause(error.to_string()))
        };
        let rules = Self {
            gates: gates.collect::<Result<_, _>>()?,
            added: Vec::new(),
            connections_by_address: listeners::connections_by_address(layers)?,
            to_brokers: toward(
                inter_broker,
                ListenerKind::Broker,
                keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL,
            ),
            to_controllers: toward(
                controller,
                ListenerKind::Controller,
                keys::SASL_MECHANISM_CONTROLLER_PROTOCOL,
            ),
        };
        if alone {
            return Ok(rules);
        }
        rules.to_brokers.clone().and(rules.to_controllers.clone())?;
        for (listener, key) in [
            (inter_broker, keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL),
            (controller, keys::SASL_MECHANISM_CONTROLLER_PROTOCOL),
        ] {
            let offers = rules.gates.get(listener).map_or(&[][..], |it| &it.mechanisms);
            let used = layers.get(key);
            if !offers.is_empty() && offers.iter().all(|offer| offer.mechanism.name() != used) {
                return Err(ConfigError(format!(
                    "listener {listener} would not take {used}, with which the nodes log in; \
                     keep it in sasl.enabled.mechanisms until every node has another {key}"
                )));
            }
        }
        Ok(rules)
    }
}

impl Security {
    pub(super) fn new(
        layers: &Layers<'_>,
        keys: Settings,
        rules: ConnectionRules,
    ) -> Result<Self, ConfigError> {
        let list = |key| layers.text(key).unwrap_or_default();
        Ok(Self {
            in_force: watch::Sender::new(Arc::new(rules)),
            reload: Arc::default(),
            token_secret: TokenSecret::of(&keys),
            providers: Providers::declared_in(&keys).map_err(ConfigError)?,
            keys: Arc::new(keys),
            mirror_paths: AllowedPaths::new(&list(keys::MIRROR_ALLOWED_PATHS)),
            mirror_urls: list_items(&list(keys::MIRROR_ALLOWED_URLS)).map(String::from).collect(),
        })
    }

    pub fn in_force(&self) -> Arc<ConnectionRules> {
        self.in_force.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ConnectionRules>> {
        self.in_force.subscribe()
    }

    /// Connections that are open keep the rules under which they were made.
    pub fn put_in_force(&self, rules: ConnectionRules) {
        self.in_force.send_replace(Arc::new(rules));
    }

    /// Returns the security for this node's connections to the other nodes.
    pub fn toward(&self, kind: ListenerKind) -> Result<ClientSecurity, ConfigError> {
        match kind {
            ListenerKind::Broker => self.in_force().to_brokers.clone(),
            ListenerKind::Controller => self.in_force().to_controllers.clone(),
        }
    }

    /// Resolves a mirror's client settings. The right to create a mirror is no right to the
    /// broker's files, variables or network, so they may name only what its own config allows.
    pub fn resolve_for_mirror(&self, settings: &mut Settings) -> Result<(), String> {
        self.providers.clone().for_others().resolve(settings)?;
        for (key, resource) in ferry_security::outside_resources(settings) {
            let (is_allowed, list) = match resource.strip_prefix("file:") {
                None if key.ends_with(".url")
                    || (key, &*resource) == ("sasl.mechanism", AWS_CREDENTIALS) =>
                {
                    (self.mirror_urls.contains(&resource), "urls")
                }
                Some(path) if key.ends_with(".url") => {
                    (self.mirror_paths.contain(path.as_ref()), "paths")
                }
                _ => (self.mirror_paths.contain(resource.as_ref()), "paths"),
            };
            if !is_allowed {
                return Err(format!(
                    "{key}: a mirror may not open {resource}; add it to every broker's mirror.allowed.{list}"
                ));
            }
        }
        Ok(())
    }
}

/// The keys as one listener and mechanism see them: the most specific wins.
pub(crate) fn view(keys: &Settings, listener: &str, mechanism: &str) -> Settings {
    let of_listener = format!("listener.name.{}.", listener.to_lowercase());
    let of_mechanism = format!("{of_listener}{}.", mechanism.to_lowercase());
    let under = |prefix| {
        keys.iter().filter_map(move |(key, value)| {
            Some((key.strip_prefix(prefix)?.to_owned(), value.clone()))
        })
    };
    ["", &of_listener, &of_mechanism].into_iter().flat_map(under).collect()
}

fn gate(keys: &Settings, Listener { name, protocol, .. }: &Listener) -> Result<Gate, SettingError> {
    let fault =
        |key: &str, problem: &str| SettingError { key: key.into(), problem: problem.into() };
    let mut settings = view(keys, name, "");
    if settings
        .get("principal.builder.class")
        .is_some_and(|it| ![DEFAULT_PRINCIPAL_BUILDER, ""].contains(&it.trim()))
    {
        return Err(fault(
            "principal.builder.class",
            "Ferry runs no Java classes; use ssl.principal.mapping.rules",
        ));
    }
    // As in Kafka, a SASL listener asks for certificates only by a key of its own.
    if protocol.has_sasl()
        && !keys.contains_key(&format!("listener.name.{}.ssl.client.auth", name.to_lowercase()))
    {
        settings.remove("ssl.client.auth");
    }
    let offer = |mechanism: &str| {
        let settings = view(keys, name, mechanism);
        let family = mechanism.split('-').next().unwrap_or_default().to_lowercase();
        let handler =
            format!("{LISTENER_PREFIX}{name}.{mechanism}.{SERVER_HANDLER}").to_lowercase();
        if keys
            .get(&handler)
            .is_some_and(|it| it.starts_with("org.apache.kafka.") && !it.contains(&family))
        {
            return Err(fault(&handler, "it is for another mechanism; remove it"));
        }
        let mechanism = Mechanism::from_name(mechanism).ok_or_else(|| {
            fault(
                "sasl.enabled.mechanisms",
                "one is unknown; use PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or GSSAPI",
            )
        })?;
        let millis = settings.get(MAX_REAUTH).map_or(Ok(0), |it| it.trim().parse::<u32>());
        let millis = millis
            .map_err(|_| fault(MAX_REAUTH, "not a time; write milliseconds up to 4294967295"))?;
        let max_session = (millis > 0).then(|| Duration::from_millis(millis.into()));
        Ok(Offer { mechanism, verifier: Verifier::new(mechanism, &settings)?, max_session })
    };
    let enabled =
        settings.get("sasl.enabled.mechanisms").filter(|it| list_items(it).next().is_some());
    let enabled =
        list_items(enabled.map_or("GSSAPI", String::as_str)).filter(|_| protocol.has_sasl());
    Ok(Gate {
        protocol: *protocol,
        mechanisms: enabled.map(offer).collect::<Result<_, _>>()?,
        tls: protocol.has_tls().then(|| ServerTls::new(&settings)).transpose()?,
    })
}

pub(super) fn authorizer(layers: &Layers<'_>) -> Result<Option<Authorizer>, ConfigError> {
    match layers.text(keys::AUTHORIZER_CLASS_NAME).as_deref() {
        None | Some("") => Ok(None),
        Some(STANDARD_AUTHORIZER) => {
            let super_users = layers.text(keys::SUPER_USERS).unwrap_or_default();
            let is_open = layers.get(keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND);
            Authorizer::new(&super_users, is_open).map(Some).map_err(ConfigError)
        }
        Some(_) => Err(ConfigError(format!(
            "authorizer.class.name: Ferry runs no Java classes; use {STANDARD_AUTHORIZER}"
        ))),
    }
}

//! `listeners` and the keys that go with it.

use std::fmt;
use std::net::IpAddr;

use ferry_metadata::config::{Layers, list_items};
use ferry_security::SecurityProtocol;

use super::{ConfigError, Roles};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    /// Empty for every interface.
    pub host: String,
    /// 0 for any free one.
    pub port: u16,
}

impl Address {
    pub(super) fn parse(key: &str, text: &str) -> Result<Self, ConfigError> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            Some(Self { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
        });
        parsed.ok_or_else(|| ConfigError(format!("{key}: write {text:?} as host:port")))
    }

    fn is_wildcard(&self) -> bool {
        self.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Each kind serves its own APIs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListenerKind {
    Broker,
    Controller,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Listener {
    pub name: String,
    pub kind: ListenerKind,
    pub protocol: SecurityProtocol,
    pub bind: Address,
    /// An empty host stands for the machine's name, and port 0 for the port that was bound.
    pub advertised: Address,
}

/// A broker that is `alone`, as its own only voter, can do without a controller listener.
pub(super) fn parse(
    layers: &Layers<'_>,
    roles: Roles,
    alone: bool,
) -> Result<Vec<Listener>, ConfigError> {
    let upper = |key| layers.text(key).unwrap_or_default().to_uppercase();
    let controllers = upper("controller.listener.names");
    let kind_of = |name: &str| match list_items(&controllers).any(|other| other == name) {
        true => ListenerKind::Controller,
        false => ListenerKind::Broker,
    };
    let bound = parse_list(layers, "listeners")?;
    let mut advertised = parse_list(layers, "advertised.listeners")?;
    advertised.retain(|(name, _)| kind_of(name) == ListenerKind::Broker);

    let first = |kind| bound.iter().map(|(name, _)| name).find(|name| kind_of(name) == kind);
    let controller = list_items(&controllers).next().unwrap_or("CONTROLLER");
    let problem = match (first(ListenerKind::Broker), first(ListenerKind::Controller)) {
        (None, _) if roles.broker => Some("none for clients: add PLAINTEXT://:9092".into()),
        (_, None) if roles.controller && !(alone && roles.broker) => {
            Some(format!("none for the controller: add {controller}://:9093"))
        }
        (Some(name), _) if !roles.broker => {
            Some(format!("{name}, but this node is no broker: remove it, or change process.roles"))
        }
        (_, Some(name)) if !roles.controller => Some(format!(
            "{name}, but this node is no controller: remove it, or change process.roles"
        )),
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(ConfigError(format!("listeners has {problem}")));
    }
    if let Some((name, _)) = advertised.iter().find(|(name, _)| find(&bound, name).is_none()) {
        return Err(ConfigError(format!(
            "advertised.listeners names {name}: add it to listeners too"
        )));
    }
    let listener = |(name, bind): &(String, Address)| {
        let kind = kind_of(name);
        let protocol = protocol_of(layers, name, kind)?;
        let advertised = find(&advertised, name).unwrap_or(bind).clone();
        // Controllers are reached at the addresses in controller.quorum.voters.
        if kind == ListenerKind::Broker && advertised.is_wildcard() {
            return Err(ConfigError(format!(
                "clients cannot connect to {advertised}: give {name} this machine's name in advertised.listeners"
            )));
        }
        Ok(Listener { name: name.clone(), kind, protocol, bind: bind.clone(), advertised })
    };
    bound.iter().map(listener).collect()
}

fn find<'a>(list: &'a [(String, Address)], name: &str) -> Option<&'a Address> {
    list.iter().find(|(other, _)| other == name).map(|(_, address)| address)
}

fn parse_list(layers: &Layers<'_>, key: &str) -> Result<Vec<(String, Address)>, ConfigError> {
    let mut list = Vec::new();
    for item in list_items(&layers.text(key).unwrap_or_default()) {
        let (name, address) = (item.split_once("://"))
            .ok_or_else(|| ConfigError(format!("{key}: write {item:?} as NAME://host:port")))?;
        let name = name.to_uppercase();
        if find(&list, &name).is_some() {
            return Err(ConfigError(format!(
                "{key} names {name} twice: give each listener its own name"
            )));
        }
        list.push((name, Address::parse(key, address)?));
    }
    Ok(list)
}

pub(super) fn protocol_of(
    layers: &Layers<'_>,
    name: &str,
    kind: ListenerKind,
) -> Result<SecurityProtocol, ConfigError> {
    let map = layers.text("listener.security.protocol.map").unwrap_or_default();
    let mapped = (list_items(&map).filter_map(|pair| pair.split_once(':'))).find_map(
        |(listener, protocol)| {
            listener.trim().eq_ignore_ascii_case(name).then_some(protocol.trim())
        },
    );
    match SecurityProtocol::from_name(mapped.unwrap_or(name)) {
        Some(protocol) => Ok(protocol),
        None if mapped.is_none() && kind == ListenerKind::Controller => {
            Ok(SecurityProtocol::Plaintext)
        }
        None => Err(ConfigError(format!(
            "listener {name} has no protocol: add {name}:PLAINTEXT to listener.security.protocol.map, \
             or SSL, SASL_PLAINTEXT or SASL_SSL"
        ))),
    }
}

/// The one that a key names, or else PLAINTEXT as in Kafka, or else the first for clients.
pub(super) fn inter_broker(
    layers: &Layers<'_>,
    listeners: &[Listener],
) -> Result<String, ConfigError> {
    let names = || {
        listeners.iter().filter(|one| one.kind == ListenerKind::Broker).map(|one| one.name.clone())
    };
    let keys = ["inter.broker.listener.name", "security.inter.broker.protocol"];
    match keys.into_iter().find_map(|key| Some((key, layers.text(key)?.to_uppercase()))) {
        Some((key, name)) if names().next().is_some() && names().all(|other| other != name) => {
            Err(ConfigError(format!("{key} is {name}: add it to listeners")))
        }
        named => Ok((named.map(|(_, name)| name))
            .or(names().find(|name| name == "PLAINTEXT"))
            .or(names().next())
            .unwrap_or_default()),
    }
}

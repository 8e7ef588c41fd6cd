//! `listeners` and the keys that go with it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};

use ferry_metadata::config::{ConfigKey, Layers, keys, list_items};
use ferry_security::SecurityProtocol;

use super::{ConfigError, Roles};

const PROTOCOL_MAP: ConfigKey<Option<String>> = keys::LISTENER_SECURITY_PROTOCOL_MAP;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    /// The host. An empty one stands for every interface.
    pub host: String,
    /// The port. Zero stands for any free one.
    pub port: u16,
}

impl Address {
    pub fn parse(key: &str, text: &str) -> Result<Self, ConfigError> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            Some(Self { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
        });
        parsed.ok_or_else(|| ConfigError(format!("{key}: write {text:?} as host:port")))
    }

    pub fn is_wildcard(&self) -> bool {
        self.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ferry_env::net::host_and_port(&self.host, self.port))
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
    let listeners = read(layers, roles, alone)?;
    // The quorum keeps the addresses of controllers.
    match listeners.iter().find(|it| it.kind == ListenerKind::Broker && it.advertised.is_wildcard())
    {
        Some(Listener { name, advertised, .. }) => Err(ConfigError(format!(
            "clients cannot connect to {advertised}: give {name} this machine's name in advertised.listeners"
        ))),
        None => Ok(listeners),
    }
}

/// Returns the listeners that dynamic configs make of the file's. As in Kafka, they may add any for
/// clients, and remove one that is not advertised.
pub(super) fn parse_changed(
    file: &Layers<'_>,
    now: &Layers<'_>,
    roles: Roles,
    alone: bool,
) -> Result<Vec<Listener>, ConfigError> {
    let (before, mut after) = (read(file, roles, alone)?, read(now, roles, alone)?);
    let is_fixed = |name: &str| {
        let is_advertised_by_default =
            file.text(keys::ADVERTISED_LISTENERS).is_none_or(|it| it.is_empty());
        is_advertised_by_default || inter_broker(file, &before).is_ok_and(|it| it == name)
    };
    for old in &before {
        let problem = match after.iter().find(|new| new.name == old.name) {
            Some(new) if new != old => "keep its address and its protocol",
            None if old.kind == ListenerKind::Controller || is_fixed(&old.name) => "stay",
            _ => continue,
        };
        return Err(ConfigError(format!(
            "listeners: {}://{} is {} in the node's file, and must {problem}; change it there, or add a listener with another name",
            old.name, old.bind, old.protocol
        )));
    }
    for new in after.iter_mut().filter(|new| before.iter().all(|old| old.name != new.name)) {
        if new.kind == ListenerKind::Controller {
            let name = &new.name;
            return Err(ConfigError(format!(
                "listeners: add {name} in the file, as it is a controller's"
            )));
        }
        if new.advertised.is_wildcard() {
            new.advertised.host.clear();
        }
    }
    Ok(after)
}

fn read(layers: &Layers<'_>, roles: Roles, alone: bool) -> Result<Vec<Listener>, ConfigError> {
    let controllers = layers.get(keys::CONTROLLER_LISTENER_NAMES).to_uppercase();
    let kind_of = |name: &str| {
        if list_items(&controllers).any(|other| other == name) {
            ListenerKind::Controller
        } else {
            ListenerKind::Broker
        }
    };
    let bound = parse_list(layers, keys::LISTENERS)?;
    let mut advertised = parse_list(layers, keys::ADVERTISED_LISTENERS)?;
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
        Ok(Listener { name: name.clone(), kind, protocol, bind: bind.clone(), advertised })
    };
    bound.iter().map(listener).collect()
}

fn find<'a>(list: &'a [(String, Address)], name: &str) -> Option<&'a Address> {
    list.iter().find(|(other, _)| other == name).map(|(_, address)| address)
}

pub(super) fn parse_list<T>(
    layers: &Layers<'_>,
    key: ConfigKey<T>,
) -> Result<Vec<(String, Address)>, ConfigError> {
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
        list.push((name, Address::parse(key.name(), address)?));
    }
    Ok(list)
}

/// Returns the protocols by the listeners' names, in upper case. The map is empty if the key is not
/// set.
pub(super) fn protocol_map(
    layers: &Layers<'_>,
) -> Result<BTreeMap<String, SecurityProtocol>, ConfigError> {
    let mut map = BTreeMap::new();
    for item in list_items(&layers.text(PROTOCOL_MAP).unwrap_or_default()) {
        let pair = item.rsplit_once(':').and_then(|(name, protocol)| {
            Some((name.trim().to_uppercase(), SecurityProtocol::from_name(protocol.trim())?))
        });
        let (name, protocol) = pair.ok_or_else(|| {
            ConfigError(format!(
                "{PROTOCOL_MAP}: write {item:?} as NAME:PLAINTEXT, NAME:SSL, NAME:SASL_PLAINTEXT or NAME:SASL_SSL"
            ))
        })?;
        if map.insert(name.clone(), protocol).is_some_and(|other| other != protocol) {
            return Err(ConfigError(format!(
                "{PROTOCOL_MAP} gives {name} two protocols: keep one"
            )));
        }
    }
    Ok(map)
}

/// As in Kafka, a map that is set must name every listener. Without one, a listener is named after
/// its protocol, and the controller's is PLAINTEXT unless some listener is secured.
pub(crate) fn protocol_of(
    layers: &Layers<'_>,
    name: &str,
    kind: ListenerKind,
) -> Result<SecurityProtocol, ConfigError> {
    let protocol = if layers.text(PROTOCOL_MAP).is_some() {
        protocol_map(layers)?.get(name).copied()
    } else {
        let is_open = kind == ListenerKind::Controller && !names_a_secure_protocol(layers)?;
        SecurityProtocol::from_name(name).or(is_open.then_some(SecurityProtocol::Plaintext))
    };
    protocol.ok_or_else(|| {
        ConfigError(format!(
            "listener {name} has no protocol: add {name}:SASL_SSL, {name}:SSL, {name}:SASL_PLAINTEXT \
             or {name}:PLAINTEXT to {PROTOCOL_MAP}, which must name every listener"
        ))
    })
}

fn names_a_secure_protocol(layers: &Layers<'_>) -> Result<bool, ConfigError> {
    let bound = parse_list(layers, keys::LISTENERS)?;
    let controllers = layers.text(keys::CONTROLLER_LISTENER_NAMES).unwrap_or_default();
    let names = bound.iter().map(|(name, _)| name.as_str()).chain(list_items(&controllers));
    Ok(names.filter_map(SecurityProtocol::from_name).any(|it| it != SecurityProtocol::Plaintext))
}

/// Returns the listener that a key names, or else PLAINTEXT as in Kafka, or else the first for
/// clients.
pub(super) fn inter_broker(
    layers: &Layers<'_>,
    listeners: &[Listener],
) -> Result<String, ConfigError> {
    let names = || {
        listeners.iter().filter(|one| one.kind == ListenerKind::Broker).map(|one| one.name.clone())
    };
    let keys = [keys::INTER_BROKER_LISTENER_NAME, keys::SECURITY_INTER_BROKER_PROTOCOL];
    if let Some(protocol) = layers.text(keys[1]) {
        check_inter_broker_protocol(layers, &protocol.to_uppercase(), listeners)
            .map_err(|problem| ConfigError(format!("{}: {problem}", keys[1])))?;
    }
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

/// The key names a protocol, and with it the listener of that name.
fn check_inter_broker_protocol(
    layers: &Layers<'_>,
    name: &str,
    listeners: &[Listener],
) -> Result<(), String> {
    if layers.text(keys::INTER_BROKER_LISTENER_NAME).is_some() {
        return Err("inter.broker.listener.name is set too; keep one".into());
    }
    let protocol = SecurityProtocol::from_name(name)
        .ok_or("not a protocol; name a listener in inter.broker.listener.name instead")?;
    match listeners.iter().find(|it| it.name == name && it.protocol != protocol) {
        Some(other) => Err(format!(
            "{PROTOCOL_MAP} makes the listener {name} {}; use inter.broker.listener.name instead",
            other.protocol
        )),
        None => Ok(()),
    }
}

/// Reads `max.connections.per.ip.overrides`. As in Kafka, a name is looked up only when the key is set.
pub(super) fn connections_by_address(
    layers: &Layers<'_>,
) -> Result<BTreeMap<IpAddr, usize>, ConfigError> {
    const KEY: ConfigKey<Option<String>> = keys::MAX_CONNECTIONS_PER_IP_OVERRIDES;
    let mut limits = BTreeMap::new();
    for item in list_items(&layers.text(KEY).unwrap_or_default()) {
        let parsed = item
            .rsplit_once(':')
            .and_then(|(host, count)| Some((host.trim(), count.trim().parse().ok()?)));
        let (host, count) =
            parsed.ok_or_else(|| ConfigError(format!("{KEY}: write {item:?} as host:count")))?;
        let addresses = (host.trim_matches(['[', ']']), 0).to_socket_addrs();
        let addresses = addresses.map_err(|_| {
            ConfigError(format!("{KEY}: no host is named {host:?}; give its address"))
        })?;
        limits.extend(addresses.map(|address| (address.ip().to_canonical(), count)));
    }
    Ok(limits)
}

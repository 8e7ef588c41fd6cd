//! `listeners` and the keys that go with it.

use std::fmt;
use std::net::IpAddr;

use ferry_metadata::config::{Layers, list_items};

use super::ConfigError;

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

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Listener {
    pub name: String,
    pub bind: Address,
    /// An empty host stands for the machine's name, and port 0 for the port that was bound.
    pub advertised: Address,
}

/// Every listener but the controller's, which has nobody to serve in a cluster of one.
pub(super) fn client_listeners(layers: &Layers<'_>) -> Result<Vec<Listener>, ConfigError> {
    let upper = |key| layers.text(key).unwrap_or_default().to_uppercase();
    let (controllers, protocols) =
        (upper("controller.listener.names"), upper("listener.security.protocol.map"));
    let for_clients =
        |(name, _): &(String, Address)| list_items(&controllers).all(|other| other != name);
    let bound: Vec<_> = parse_list(layers, "listeners")?.into_iter().filter(for_clients).collect();
    let advertised: Vec<_> =
        parse_list(layers, "advertised.listeners")?.into_iter().filter(for_clients).collect();

    if bound.is_empty() {
        return Err(ConfigError("listeners has none for clients: add PLAINTEXT://:9092".into()));
    }
    if let Some((name, _)) = advertised.iter().find(|(name, _)| find(&bound, name).is_none()) {
        return Err(ConfigError(format!(
            "advertised.listeners names {name}: add it to listeners too"
        )));
    }
    let listener = |(name, bind): &(String, Address)| {
        check_is_plaintext(name, &protocols)?;
        let advertised = find(&advertised, name).unwrap_or(bind).clone();
        if advertised.is_wildcard() {
            return Err(ConfigError(format!(
                "clients cannot connect to {advertised}: give {name} this machine's name in advertised.listeners"
            )));
        }
        Ok(Listener { name: name.clone(), bind: bind.clone(), advertised })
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

fn check_is_plaintext(name: &str, protocols: &str) -> Result<(), ConfigError> {
    let mapped = (list_items(protocols).filter_map(|pair| pair.split_once(':')))
        .find_map(|(listener, protocol)| (listener.trim() == name).then_some(protocol.trim()));
    match mapped.unwrap_or(name) {
        "PLAINTEXT" => Ok(()),
        protocol @ ("SSL" | "SASL_SSL" | "SASL_PLAINTEXT") => Err(ConfigError(format!(
            "listener {name} uses {protocol}, but Ferry serves only PLAINTEXT so far: remove it from listeners"
        ))),
        _ => Err(ConfigError(format!(
            "listener {name} has no protocol: add {name}:PLAINTEXT to listener.security.protocol.map"
        ))),
    }
}

//! Apache Kafka's rules for listeners and voters, where they are stricter than Ferry's.

use std::net::IpAddr;

use ferry_metadata::config::keys;
use ferry_raft::Endpoint;
use ferry_security::SecurityProtocol;
use ferry_wire::handover::Consequence::{Differs, Fails};

use super::review::Review;
use crate::config::{Address, Listener, ListenerKind, protocol_of};

const ADVERTISED: &str = keys::ADVERTISED_LISTENERS.name();
const CONTROLLER_NAMES: &str = keys::CONTROLLER_LISTENER_NAMES.name();
const INTER_BROKER: &str = keys::INTER_BROKER_LISTENER_NAME.name();
const PROTOCOL_MAP: &str = keys::LISTENER_SECURITY_PROTOCOL_MAP.name();
const BOOTSTRAP_SERVERS: &str = keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name();
const VOTERS: &str = keys::CONTROLLER_QUORUM_VOTERS.name();
/// Where Kafka's stock config has its controller.
const CONTROLLER_PORT: u16 = 9093;

/// A listener that the node has, or reaches its controllers on.
pub(super) struct Used {
    pub name: String,
    pub protocol: SecurityProtocol,
    pub is_own: bool,
}

pub(super) fn used(review: &Review<'_>) -> Vec<Used> {
    let config = review.config;
    let own = |it: &Listener| Used { name: it.name.clone(), protocol: it.protocol, is_own: true };
    let mut used = Vec::from_iter(config.listeners.iter().map(own));
    let name = config.quorum.listener.clone();
    if used.iter().all(|it| it.name != name) {
        let protocol = protocol_of(&config.settings(), &name, ListenerKind::Controller);
        used.push(Used {
            name,
            protocol: protocol.unwrap_or_default(),
            is_own: config.roles.controller,
        });
    }
    used
}

/// Returns where the node's controller is reached, or is to be.
pub(super) fn controller_address(review: &Review<'_>) -> Address {
    let config = review.config;
    let voter =
        review.dynamic_voters.unwrap_or(&config.quorum.static_voters).with_id(config.node_id);
    if let Some(endpoint) =
        voter.and_then(|it| Endpoint::find(&it.endpoints, &config.quorum.listener))
    {
        return endpoint.into();
    }
    let stated = |(name, _): &(String, Address)| *name == config.quorum.listener;
    let mut listed =
        [ADVERTISED, keys::LISTENERS.name()].into_iter().flat_map(|key| parsed(review, key));
    let is_free = |port: &u16| config.listeners.iter().all(|it| it.bind.port != *port);
    let port = (CONTROLLER_PORT..).find(is_free).unwrap_or(CONTROLLER_PORT);
    let mut address = listed.find(stated).map_or(Address { host: String::new(), port }, |it| it.1);
    if address.host.is_empty() || address.is_wildcard() {
        address.host = "localhost".into();
    }
    address
}

/// Returns whether only this machine can reach the listener.
pub(super) fn is_on_loopback(review: &Review<'_>, listener: &str) -> bool {
    let is_loopback =
        |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    parsed(review, keys::LISTENERS.name())
        .iter()
        .any(|(name, at)| name == listener && is_loopback(&at.host))
}

fn parsed(review: &Review<'_>, key: &str) -> Vec<(String, Address)> {
    let parse = |item: &String| {
        let (name, address) = item.split_once("://")?;
        Some((name.to_uppercase(), Address::parse(key, address).ok()?))
    };
    review.list(key).iter().filter_map(parse).collect()
}

pub(super) fn check(review: &mut Review<'_>) {
    check_controller(review);
    check_advertised(review);
    check_inter_broker(review);
    let bound = parsed(review, keys::LISTENERS.name());
    for (place, (name, address)) in bound.iter().enumerate() {
        let family = |it: &Address| it.host.parse::<IpAddr>().ok().map(|ip| ip.is_ipv4());
        let clashes = |(_, other): &&(String, Address)| {
            let differ = family(address).zip(family(other)).is_some_and(|(a, b)| a != b);
            other.port == address.port && address.port != 0 && !differ
        };
        if let Some((other, _)) = bound[..place].iter().find(clashes) {
            review.find(
                Fails,
                format!(
                    "Kafka refuses the listeners {other} and {name} on one port. Give each its own."
                ),
            );
        }
    }
    for (name, address) in bound.into_iter().chain(parsed(review, ADVERTISED)) {
        if !address.host.chars().all(|it| it.is_ascii_alphanumeric() || "-%._:".contains(it)) {
            review.find(Fails, format!("Kafka cannot read the host of the listener {name}. Write it in letters, digits, dots and hyphens."));
        }
    }
}

fn check_controller(review: &mut Review<'_>) {
    let config = review.config;
    let (name, address) = (&config.quorum.listener, controller_address(review));
    let lacks_voters = config.quorum.is_alone && config.quorum.static_voters.is_empty();
    if lacks_voters && review.dynamic_voters.is_some() {
        if review.list(BOOTSTRAP_SERVERS).is_empty() {
            review.find(
                Fails,
                format!("Kafka needs {BOOTSTRAP_SERVERS}, even on a node that is alone."),
            );
            review.set(BOOTSTRAP_SERVERS, &address.to_string());
        }
    } else if lacks_voters {
        review.find(Fails, format!("Kafka needs {VOTERS}, even on a node that is alone."));
        review.set(VOTERS, &format!("{}@{address}", config.node_id));
    }
    let is_bound = |review: &Review<'_>, name: &str| {
        parsed(review, keys::LISTENERS.name()).iter().any(|it| it.0 == name)
    };
    if config.roles.controller && !is_bound(review, name) {
        review.find(
            Fails,
            "Kafka needs a listener for the controller, even on a node that is alone.",
        );
        review.append(keys::LISTENERS.name(), ',', &format!("{name}://{address}"));
    }
    let stated = review.list(CONTROLLER_NAMES);
    let mut names = Vec::from_iter(stated.iter().map(|it| it.to_uppercase()));
    names.retain(|name| !config.roles.controller || is_bound(review, name));
    if names != stated {
        review.find(Fails, format!("Kafka wants {CONTROLLER_NAMES} in capitals, and on a controller only names from listeners."));
        review.set(CONTROLLER_NAMES, &names.join(","));
    }
    let mapped = review.list(PROTOCOL_MAP);
    let is_mapped = |name: &str| {
        mapped
            .iter()
            .any(|it| it.rsplit_once(':').is_some_and(|it| it.0.trim().eq_ignore_ascii_case(name)))
    };
    let mut wanted =
        Vec::from_iter(parsed(review, ADVERTISED).into_iter().map(|it| it.0).chain(names));
    wanted.extend(review.get(INTER_BROKER).map(String::from));
    for name in wanted {
        let has_default = SecurityProtocol::from_name(&name).is_some()
            || protocol_of(&config.settings(), &name.to_uppercase(), ListenerKind::Controller)
                .is_ok()
                && review.list(CONTROLLER_NAMES).contains(&name);
        let has_protocol = is_mapped(&name) || mapped.is_empty() && has_default;
        if has_protocol {
            continue;
        }
        if name == config.quorum.listener && is_on_loopback(review, &name) {
            let own = config.listeners.iter().filter(|_| mapped.is_empty());
            let items = own.map(|it| format!("{}:{}", it.name, it.protocol));
            let items = Vec::from_iter(items.chain([format!("{name}:PLAINTEXT")]));
            review.find(Fails, format!("Kafka needs a protocol for the listener {name}, which only this machine can reach."));
            review.append(PROTOCOL_MAP, ',', &items.join(","));
        } else {
            review.find(
                Fails,
                format!(
                    "Kafka needs a protocol for the listener {name}. Add it to {PROTOCOL_MAP}."
                ),
            );
        }
    }
}

fn check_advertised(review: &mut Review<'_>) {
    let config = review.config;
    if review.get(ADVERTISED).is_none_or(str::is_empty) {
        return;
    }
    let mut advertised = parsed(review, ADVERTISED);
    if advertised.iter().any(|(_, address)| address.is_wildcard()) {
        advertised.retain(|(_, address)| !address.is_wildcard());
        let items =
            Vec::from_iter(advertised.iter().map(|(name, address)| format!("{name}://{address}")));
        review
            .find(Fails, format!("Kafka refuses 0.0.0.0 in {ADVERTISED}, even for a controller."));
        if items.is_empty() {
            review.remove(ADVERTISED);
            return;
        }
        review.set(ADVERTISED, &items.join(","));
    }
    for Listener { name, advertised: address, .. } in
        config.listeners.iter().filter(|it| it.kind == ListenerKind::Broker)
    {
        if advertised.iter().all(|it| it.0 != *name) {
            review.find(
                Differs,
                format!("Kafka cannot serve clients on {name}, which {ADVERTISED} leaves out."),
            );
            review.append(ADVERTISED, ',', &format!("{name}://{address}"));
        }
    }
}

fn check_inter_broker(review: &mut Review<'_>) {
    const PROTOCOL: &str = keys::SECURITY_INTER_BROKER_PROTOCOL.name();
    let config = review.config;
    let name = &config.inter_broker_listener;
    match (review.get(INTER_BROKER), review.get(PROTOCOL)) {
        (None, None) if config.roles.broker && name != "PLAINTEXT" => {
            review.find(
                Fails,
                format!("Without {INTER_BROKER}, Kafka looks for a listener named PLAINTEXT."),
            );
            review.set(INTER_BROKER, name);
        }
        (Some(_), _) if review.list(CONTROLLER_NAMES).contains(name) => {
            review.find(Fails, format!("Kafka refuses a controller's listener as {INTER_BROKER}."));
            review.remove(INTER_BROKER);
        }
        (None, Some(protocol)) if protocol != name => {
            review.find(Fails, format!("Kafka wants {PROTOCOL} in capitals.")).set(PROTOCOL, name);
        }
        _ => {}
    }
}

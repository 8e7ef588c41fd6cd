//! `process.roles`, and the keys of the quorum and its log.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use ferry_metadata::config::{Layers, list_items};
use ferry_raft::Timeouts;
use ferry_raft::wire::Voter;
use ferry_wire::NodeId;

use super::{Address, ConfigError, Listener, ListenerKind, listeners};

const VOTERS: &str = "controller.quorum.voters";
const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Roles {
    pub broker: bool,
    pub controller: bool,
}

impl Roles {
    pub(super) fn parse(layers: &Layers<'_>) -> Result<Self, ConfigError> {
        let text = layers.text("process.roles").unwrap_or_default();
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

#[derive(Debug, Clone)]
pub(crate) struct QuorumSettings {
    /// In the order of their ids. Empty if none is named, and this node is the only one.
    pub voters: Vec<Voter>,
    /// The name of the listener on which the voters are reached.
    pub listener: String,
    pub timeouts: Timeouts,
    pub segment_bytes: u64,
    pub snapshot_bytes: u64,
    pub snapshot_interval: Option<Duration>,
}

impl QuorumSettings {
    pub(super) fn parse(
        layers: &Layers<'_>,
        id: NodeId,
        roles: Roles,
    ) -> Result<Self, ConfigError> {
        let list = |key| layers.text(key).unwrap_or_default();
        let mut voters =
            list_items(&list(VOTERS)).map(parse_voter).collect::<Result<Vec<_>, _>>()?;
        voters.sort_by_key(|voter| voter.id);
        check_voters(&voters, id, roles)
            .map_err(|problem| ConfigError(format!("{VOTERS} {problem}")))?;

        let number = |key| layers.get::<i64>(key).unsigned_abs();
        let millis = |key| Duration::from_millis(number(key));
        let names = list("controller.listener.names").to_uppercase();
        Ok(Self {
            voters,
            listener: list_items(&names).next().unwrap_or_default().into(),
            timeouts: Timeouts {
                election: millis("controller.quorum.election.timeout.ms"),
                election_backoff_max: millis("controller.quorum.election.backoff.max.ms"),
                fetch: millis("controller.quorum.fetch.timeout.ms"),
                request: millis("controller.quorum.request.timeout.ms"),
                retry_backoff: millis("controller.quorum.retry.backoff.ms"),
            },
            segment_bytes: number("metadata.log.segment.bytes"),
            snapshot_bytes: number("metadata.log.max.record.bytes.between.snapshots"),
            snapshot_interval: Some(millis("metadata.log.max.snapshot.interval.ms"))
                .filter(|interval| !interval.is_zero()),
        })
    }

    /// Kafka's stock file names the node itself here. A sole voter that is pointed at another node
    /// was meant to join it, and would lead a second cluster instead.
    pub(super) fn check_bootstrap_servers(
        &self,
        layers: &Layers<'_>,
        id: NodeId,
        own: &[Listener],
    ) -> Result<(), ConfigError> {
        if !self.is_sole_voter(id) {
            return Ok(());
        }
        let bound = own.iter().filter(|it| it.kind == ListenerKind::Controller);
        let bound = Vec::from_iter(bound.map(|it| &it.bind));
        let advertised = listeners::parse_list(layers, "advertised.listeners")?.into_iter();
        let advertised = advertised.filter(|(name, _)| *name == self.listener).map(|(_, it)| it);
        let stated = Vec::from_iter(advertised.chain(self.voters.iter().map(Address::from)));
        for server in list_items(&layers.text(BOOTSTRAP_SERVERS).unwrap_or_default()) {
            let server = Address::parse(BOOTSTRAP_SERVERS, server)?;
            // A name may not resolve yet, or may lead here through a proxy. But on this machine,
            // only the socket tells: a second node's file often begins as a copy of the first's.
            let found = server.resolve();
            let is_own = if !bound.is_empty() && !found.is_empty() && found.iter().all(is_local) {
                bound.iter().any(|bind| found.iter().any(|it| bind.listens_on(it)))
            } else {
                stated.contains(&server) || bound.contains(&&server)
            };
            if !is_own {
                return Err(ConfigError(format!(
                    "{BOOTSTRAP_SERVERS} names {server}, which is not this node's controller listener. \
                     Ferry's voters are static, so this node would found a second cluster: list every \
                     controller in {VOTERS} as id@host:port, or remove the key if this node is to be alone"
                )));
            }
        }
        Ok(())
    }

    pub fn voter_ids(&self, own: NodeId) -> Vec<NodeId> {
        match &self.voters[..] {
            [] => vec![own],
            voters => voters.iter().map(|voter| voter.id).collect(),
        }
    }

    pub fn is_sole_voter(&self, own: NodeId) -> bool {
        self.voter_ids(own) == [own]
    }
}

impl Address {
    pub fn as_voter(&self, id: NodeId) -> Voter {
        Voter { id, host: self.host.clone(), port: self.port }
    }

    fn resolve(&self) -> Vec<SocketAddr> {
        (&*self.host, self.port).to_socket_addrs().map(Vec::from_iter).unwrap_or_default()
    }

    /// Whether a socket that is bound to this takes connections to `local`.
    fn listens_on(&self, local: &SocketAddr) -> bool {
        let is_everywhere = self.host.is_empty() || self.is_wildcard();
        self.port == local.port() && (is_everywhere || self.resolve().contains(local))
    }
}

/// Only an address of this machine can be bound.
fn is_local(address: &SocketAddr) -> bool {
    address.ip().is_loopback() || UdpSocket::bind((address.ip(), 0)).is_ok()
}

impl From<&Voter> for Address {
    fn from(voter: &Voter) -> Self {
        Self { host: voter.host.clone(), port: voter.port }
    }
}

fn parse_voter(text: &str) -> Result<Voter, ConfigError> {
    let parsed = text.split_once('@').and_then(|(id, address)| {
        let address = Address::parse(VOTERS, address.trim()).ok()?;
        let id = NodeId(id.trim().parse().ok()?).known()?;
        (!address.host.is_empty()).then(|| address.as_voter(id))
    });
    parsed.ok_or_else(|| ConfigError(format!("{VOTERS}: write {text:?} as id@host:port")))
}

fn check_voters(voters: &[Voter], id: NodeId, roles: Roles) -> Result<(), String> {
    if let Some(twice) = voters.windows(2).find(|pair| pair[0].id == pair[1].id) {
        return Err(format!("names node {} twice: remove one", twice[0].id));
    }
    match (voters.is_empty(), voters.iter().any(|voter| voter.id == id), roles.controller) {
        (true, _, false) => {
            Err("is needed, as Ferry's voters are static: list every controller as id@host:port"
                .into())
        }
        (false, false, true) => {
            Err(format!("lacks this controller: add node {id}, or set process.roles=broker"))
        }
        (_, true, false) => {
            Err(format!("names this broker: change node.id from {id}, or add the controller role"))
        }
        _ => Ok(()),
    }
}

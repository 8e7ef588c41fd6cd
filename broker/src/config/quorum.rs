//! `process.roles`, and the keys of the quorum and its log.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use ferry_metadata::config::{ConfigKey, Layers, keys, list_items};
use ferry_raft::Timeouts;
use ferry_raft::wire::Voter;
use ferry_wire::NodeId;

use super::{Address, ConfigError, Listener, ListenerKind, Roles, listeners};

const VOTERS: ConfigKey<Option<String>> = keys::CONTROLLER_QUORUM_VOTERS;
const BOOTSTRAP_SERVERS: ConfigKey<Option<String>> = keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS;

#[derive(Debug, Clone)]
pub(crate) struct QuorumSettings {
    /// The voters, in the order of their ids. The list is empty if none is named, and this node is
    /// the only one.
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
        let mut voters = list_items(&layers.get(VOTERS).unwrap_or_default())
            .map(parse_voter)
            .collect::<Result<Vec<_>, _>>()?;
        voters.sort_by_key(|voter| voter.id);
        check_voters(&voters, id, roles)
            .map_err(|problem| ConfigError(format!("{VOTERS} {problem}")))?;

        let names = layers.get(keys::CONTROLLER_LISTENER_NAMES).to_uppercase();
        Ok(Self {
            voters,
            listener: list_items(&names).next().unwrap_or_default().into(),
            timeouts: Timeouts {
                election: layers.get(keys::CONTROLLER_QUORUM_ELECTION_TIMEOUT_MS),
                election_backoff_max: layers.get(keys::CONTROLLER_QUORUM_ELECTION_BACKOFF_MAX_MS),
                fetch: layers.get(keys::CONTROLLER_QUORUM_FETCH_TIMEOUT_MS),
                request: layers.get(keys::CONTROLLER_QUORUM_REQUEST_TIMEOUT_MS),
                retry_backoff: layers.get(keys::CONTROLLER_QUORUM_RETRY_BACKOFF_MS),
            },
            segment_bytes: layers.get(keys::METADATA_LOG_SEGMENT_BYTES),
            snapshot_bytes: layers.get(keys::METADATA_LOG_MAX_RECORD_BYTES_BETWEEN_SNAPSHOTS),
            snapshot_interval: Some(layers.get(keys::METADATA_LOG_MAX_SNAPSHOT_INTERVAL_MS))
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
        let advertised = listeners::parse_list(layers, keys::ADVERTISED_LISTENERS)?.into_iter();
        let advertised = advertised.filter(|(name, _)| *name == self.listener).map(|(_, it)| it);
        let stated = Vec::from_iter(advertised.chain(self.voters.iter().map(Address::from)));
        for server in list_items(&layers.text(BOOTSTRAP_SERVERS).unwrap_or_default()) {
            let server = Address::parse(BOOTSTRAP_SERVERS.name(), server)?;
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

    /// Returns whether a socket that is bound to this takes connections to `local`.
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
        let address = Address::parse(VOTERS.name(), address.trim()).ok()?;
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

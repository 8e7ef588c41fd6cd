//! `process.roles`, and the keys of the quorum and its log.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use ferry_metadata::config::{ConfigKey, Layers, keys, list_items};
use ferry_raft::{Endpoint, KRAFT_VERSIONS, QuorumConfig, ReplicaKey, Timeouts, Voter, VoterSet};
use ferry_wire::NodeId;
use uuid::Uuid;

use super::{Address, ConfigError, Roles, listeners};

const VOTERS: ConfigKey<Option<String>> = keys::CONTROLLER_QUORUM_VOTERS;
const BOOTSTRAP_SERVERS: ConfigKey<Option<String>> = keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS;

#[derive(Debug, Clone)]
pub(crate) struct QuorumSettings {
    /// `controller.quorum.voters`. They count only until the log names voters.
    pub static_voters: VoterSet,
    /// Where to ask for the leader, besides the voters. This node is left out.
    pub bootstrap_servers: Vec<Address>,
    /// The config names no other controller. Unless its log does, this node is the only voter.
    pub is_alone: bool,
    /// Where the other nodes reach this controller.
    pub endpoints: Vec<Endpoint>,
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
        let names = layers.get(keys::CONTROLLER_LISTENER_NAMES).to_uppercase();
        let listener = String::from(list_items(&names).next().unwrap_or_default());
        let voters = list_items(&layers.get(VOTERS).unwrap_or_default())
            .map(|text| {
                parse_voter(text, &listener)
                    .ok_or_else(|| ConfigError(format!("{VOTERS}: write {text:?} as id@host:port")))
            })
            .collect::<Result<Vec<_>, _>>()?;
        let own =
            OwnAddresses::new(layers, &names, voters.iter().find(|voter| voter.key.id == id))?;
        let servers = layers.text(BOOTSTRAP_SERVERS).unwrap_or_default();
        let servers = list_items(&servers).map(|it| Address::parse(BOOTSTRAP_SERVERS.name(), it));
        let mut bootstrap_servers = servers.collect::<Result<Vec<_>, _>>()?;
        bootstrap_servers.retain(|server| !own.contains(server));
        check_voters(&voters, &bootstrap_servers, id, roles)
            .map_err(|problem| ConfigError(format!("{VOTERS} {problem}")))?;
        if let ([_], Some(other), true) = (&voters[..], bootstrap_servers.first(), roles.controller)
        {
            return Err(ConfigError(format!(
                "{BOOTSTRAP_SERVERS} names {other}, but {VOTERS} only this node, which would found a second \
                 cluster: list every controller in {VOTERS}, or remove one of the keys"
            )));
        }
        Ok(Self {
            is_alone: bootstrap_servers.is_empty() && voters.iter().all(|voter| voter.key.id == id),
            static_voters: voters.into_iter().collect(),
            bootstrap_servers,
            endpoints: own.endpoints(&listener),
            listener,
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

    /// Gives each listener that left its port to the system the one that it got.
    pub fn note_port(&mut self, listener: &str, port: u16) {
        let open = self.endpoints.iter_mut().filter(|it| it.listener == listener && it.port == 0);
        open.for_each(|it| it.port = port);
    }

    pub fn as_voter(&self, id: NodeId, directory: Uuid) -> Voter {
        Voter {
            key: ReplicaKey { id, directory },
            endpoints: self.endpoints.clone(),
            versions: KRAFT_VERSIONS,
        }
    }

    pub fn for_node(&self, id: NodeId, directory: Uuid) -> QuorumConfig {
        let itself = (self.is_alone && self.static_voters.is_empty())
            .then(|| self.as_voter(id, Uuid::nil()));
        QuorumConfig {
            local: self.as_voter(id, directory),
            static_voters: self.static_voters.iter().cloned().chain(itself).collect(),
            bootstrap_servers: self.bootstrap_servers.len(),
            timeouts: self.timeouts,
        }
    }
}

/// What the config says of this node's controller listeners, each with its name.
struct OwnAddresses {
    bound: Vec<(String, Address)>,
    advertised: Vec<(String, Address)>,
    as_static_voter: Option<Address>,
}

impl OwnAddresses {
    fn new(layers: &Layers<'_>, names: &str, voter: Option<&Voter>) -> Result<Self, ConfigError> {
        let mut bound = listeners::parse_list(layers, keys::LISTENERS)?;
        let mut advertised = listeners::parse_list(layers, keys::ADVERTISED_LISTENERS)?;
        for list in [&mut bound, &mut advertised] {
            list.retain(|(name, _)| list_items(names).any(|it| it == name));
        }
        let as_static_voter = voter.and_then(|it| it.endpoints.first()).map(Address::from);
        Ok(Self { bound, advertised, as_static_voter })
    }

    /// Kafka's stock file names the node itself as its bootstrap server. A name may not resolve
    /// yet, or may lead here through a proxy. But on this machine, only the socket tells: a second
    /// node's file often begins as a copy of the first's.
    fn contains(&self, server: &Address) -> bool {
        if self.bound.is_empty() {
            return self
                .as_static_voter
                .iter()
                .chain(self.advertised.iter().map(|it| &it.1))
                .any(|it| it == server);
        }
        let found = server.resolve();
        if !found.is_empty() && found.iter().all(is_local) {
            return self.bound.iter().any(|(_, bind)| found.iter().any(|it| bind.listens_on(it)));
        }
        let stated = self.bound.iter().chain(&self.advertised).map(|it| &it.1);
        stated.chain(&self.as_static_voter).any(|it| it == server)
    }

    fn endpoints(&self, first_listener: &str) -> Vec<Endpoint> {
        let endpoint = |(name, bind): &(String, Address)| {
            let advertised =
                self.advertised.iter().find(|(other, it)| other == name && !it.is_wildcard());
            let listed = self.as_static_voter.as_ref().filter(|_| name == first_listener);
            let mut address = advertised.map(|it| &it.1).or(listed).unwrap_or(bind).clone();
            if address.host.is_empty() || address.is_wildcard() {
                address.host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            }
            Endpoint { listener: name.clone(), host: address.host, port: address.port }
        };
        self.bound.iter().map(endpoint).collect()
    }
}

impl Address {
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

impl From<&Endpoint> for Address {
    fn from(endpoint: &Endpoint) -> Self {
        Self { host: endpoint.host.clone(), port: endpoint.port }
    }
}

/// Reads `id@host:port`.
pub(crate) fn parse_voter(text: &str, listener: &str) -> Option<Voter> {
    let (id, address) = text.split_once('@')?;
    let Address { host, port } = Address::parse(VOTERS.name(), address.trim()).ok()?;
    let key = ReplicaKey::with_any_directory(NodeId(id.trim().parse().ok()?).known()?);
    let endpoint =
        (!host.is_empty()).then(|| Endpoint { listener: listener.into(), host, port })?;
    Some(Voter { key, endpoints: vec![endpoint], versions: KRAFT_VERSIONS })
}

fn check_voters(
    voters: &[Voter],
    servers: &[Address],
    id: NodeId,
    roles: Roles,
) -> Result<(), String> {
    let mut ids = Vec::from_iter(voters.iter().map(|voter| voter.key.id));
    ids.sort_unstable();
    if let Some(twice) = ids.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(format!("names node {} twice: remove one", twice[0]));
    }
    match (ids.is_empty(), ids.contains(&id), roles.controller) {
        (true, _, false) if servers.is_empty() => Err(format!(
            "is not set, nor is {BOOTSTRAP_SERVERS}: list every controller in one of them"
        )),
        (false, false, true) => {
            Err(format!("lacks this controller: add node {id}, or set process.roles=broker"))
        }
        (_, true, false) => {
            Err(format!("names this broker: change node.id from {id}, or add the controller role"))
        }
        _ => Ok(()),
    }
}

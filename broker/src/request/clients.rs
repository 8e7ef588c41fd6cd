//! Which clients have used this broker, and for what. A client is remembered after its connections
//! have closed, until the room is needed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ferry_env::clock;
use ferry_wire::clients::{
    ClientIdentity, ClientUse, DescribeClientsResponse, DescribedClient, UseKind,
};
use parking_lot::Mutex;

use super::Peer;

const MAX_CLIENTS: usize = 10_000;
/// This bounds the uses of all clients together.
const MAX_USES: usize = 100_000;
/// Any topic's name fits. A longer name of another kind is cut.
const MAX_NAME_BYTES: usize = 255;

const KINDS: [UseKind; 5] = [
    UseKind::Fetch,
    UseKind::Produce,
    UseKind::RefusedProduce,
    UseKind::Group,
    UseKind::Transaction,
];

/// Milliseconds since [`Clients::started`].
type Millis = i64;

/// Only a new client, a full table and a description take its lock. Other requests take those of
/// their own connection and client.
#[derive(Debug)]
pub(crate) struct Clients {
    started: Instant,
    known: Mutex<HashMap<ClientIdentity, Arc<KnownClient>>>,
    uses: AtomicUsize,
    /// The time of the newest thing that has been forgotten.
    forgotten_until: AtomicI64,
    max_clients: usize,
    max_uses: usize,
}

#[derive(Debug, Default)]
struct KnownClient {
    connections: AtomicI32,
    last_request: AtomicI64,
    /// It has left the table, so its connections must enter it again. It is set under the lock of
    /// `uses`.
    is_forgotten: AtomicBool,
    /// For each name, the time of the last use of each of [`KINDS`].
    uses: Mutex<HashMap<Box<str>, [Option<Millis>; KINDS.len()]>>,
}

/// What one connection has said of itself.
#[derive(Debug, Default)]
pub(crate) struct Introduction(Mutex<Introduced>);

#[derive(Debug, Default)]
struct Introduced {
    identity: ClientIdentity,
    /// It is `None` before the first request that is no greeting, and for another node.
    client: Option<OpenClient>,
}

/// Counts as one of the client's connections while it lives.
#[derive(Debug)]
struct OpenClient(Arc<KnownClient>);

impl Drop for OpenClient {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

impl Introduction {
    pub fn note_software(&self, name: &str, version: &str) {
        let mut introduced = self.0.lock();
        introduced.identity.software_name = shortened(name).into();
        introduced.identity.software_version = shortened(version).into();
        introduced.client = None;
    }
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            started: clock::instant(),
            known: Mutex::default(),
            uses: AtomicUsize::new(0),
            forgotten_until: AtomicI64::new(0),
            max_clients: MAX_CLIENTS,
            max_uses: MAX_USES,
        }
    }
}

impl Clients {
    fn now(&self) -> Millis {
        clock::since(self.started).as_millis() as Millis
    }

    pub fn note_request(&self, peer: &Peer, client_id: &str) {
        let (now, client_id) = (self.now(), shortened(client_id));
        let Introduced { identity, client } = &mut *peer.introduction.0.lock();
        if let Some(OpenClient(client)) = client
            && identity.client_id == client_id
            && !client.is_forgotten.load(Relaxed)
        {
            client.last_request.store(now, Relaxed);
            return;
        }
        identity.client_id = client_id.into();
        identity.principal = shortened(&peer.principal).into();
        identity.host = peer.address.to_string();
        let mut known = self.known.lock();
        if known.len() >= self.max_clients && !known.contains_key(identity) {
            self.forget_clients(&mut known);
        }
        let entered = known.entry(identity.clone()).or_default();
        entered.connections.fetch_add(1, Relaxed);
        entered.last_request.store(now, Relaxed);
        *client = Some(OpenClient(entered.clone()));
    }

    /// The uses count as made at the start of the connection's latest request.
    pub fn note_uses(
        &self,
        peer: &Peer,
        kind: UseKind,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) {
        let Some(place) = KINDS.iter().position(|it| *it == kind) else { return };
        let Some(client) = peer.introduction.0.lock().client.as_ref().map(|it| it.0.clone()) else {
            return;
        };
        let now = client.last_request.load(Relaxed);
        for name in names {
            let (name, mut uses) = (shortened(name.as_ref()), client.uses.lock());
            if let Some(times) = uses.get_mut(name) {
                times[place] = Some(now);
                continue;
            }
            if client.is_forgotten.load(Relaxed) {
                self.forgotten_until.fetch_max(now, Relaxed);
                return;
            }
            uses.entry(name.into()).or_default()[place] = Some(now);
            let is_full = self.uses.fetch_add(1, Relaxed) >= self.max_uses;
            drop(uses);
            if is_full {
                self.forget_uses();
            }
        }
    }

    /// A quarter goes at once, so that the search is rare. Those with no connection go first.
    fn forget_clients(&self, known: &mut HashMap<ClientIdentity, Arc<KnownClient>>) {
        let rank =
            |it: &KnownClient| (it.connections.load(Relaxed) > 0, it.last_request.load(Relaxed));
        let mut ranks: Vec<_> = known.values().map(|it| rank(it)).collect();
        let mut left = ranks.len().div_ceil(4);
        let limit = *ranks.select_nth_unstable(left - 1).1;
        known.retain(|_, client| {
            if left == 0 || rank(client) > limit {
                return true;
            }
            left -= 1;
            let mut uses = client.uses.lock();
            client.is_forgotten.store(true, Relaxed);
            self.uses.fetch_sub(std::mem::take(&mut *uses).len(), Relaxed);
            self.forgotten_until.fetch_max(client.last_request.load(Relaxed), Relaxed);
            false
        });
    }

    /// Drops the quarter of the uses that are oldest.
    fn forget_uses(&self) {
        let known = self.known.lock();
        if self.uses.load(Relaxed) <= self.max_uses {
            return;
        }
        let last = |times: &[Option<Millis>]| times.iter().flatten().copied().max().unwrap_or(0);
        let mut times = Vec::new();
        for client in known.values() {
            times.extend(client.uses.lock().values().map(|it| last(it)));
        }
        let quarter = times.len() / 4;
        let limit = *times.select_nth_unstable(quarter).1;
        self.forgotten_until.fetch_max(limit, Relaxed);
        for client in known.values() {
            let mut uses = client.uses.lock();
            let before = uses.len();
            uses.retain(|_, times| last(times) > limit);
            uses.shrink_to_fit();
            self.uses.fetch_sub(before - uses.len(), Relaxed);
        }
    }

    pub fn describe(&self) -> DescribeClientsResponse {
        let known = self.known.lock().clone();
        let now = self.now();
        let clients = known.into_iter().map(|(identity, client)| {
            let mut uses = Vec::new();
            for (name, times) in client.uses.lock().iter() {
                let made =
                    KINDS.into_iter().zip(times).filter_map(|(kind, at)| Some((kind, (*at)?)));
                uses.extend(made.map(|(kind, at)| ClientUse {
                    kind,
                    name: name.to_string(),
                    idle_ms: (now - at).max(0),
                }));
            }
            DescribedClient {
                identity,
                open_connections: client.connections.load(Relaxed),
                idle_ms: (now - client.last_request.load(Relaxed)).max(0),
                uses,
            }
        });
        let clients = clients.collect();
        let complete_for_ms = (now - self.forgotten_until.load(Relaxed)).max(0);
        DescribeClientsResponse { clients, complete_for_ms, ..Default::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::Duration;

    use super::*;
    use crate::config::ListenerKind;

    fn connect(clients: &Clients, client_id: &str) -> Peer {
        let peer = Peer::anonymous(Ipv4Addr::LOCALHOST.into(), "".into(), ListenerKind::Broker);
        clients.note_request(&peer, client_id);
        peer
    }

    #[test]
    fn connections_of_one_client_count_together_and_are_remembered_once_closed() {
        let clients = Clients::default();
        let peers = [connect(&clients, "shop"), connect(&clients, "shop")];
        clients.note_uses(&peers[0], UseKind::Fetch, ["orders"]);
        assert_eq!(clients.describe().clients[0].open_connections, 2);
        drop(peers);
        let [client] = &clients.describe().clients[..] else { panic!("not one client") };
        assert_eq!((client.open_connections, &*client.uses[0].name), (0, "orders"));
    }

    #[test]
    fn a_full_table_forgets_and_says_since_when_it_is_complete() {
        let started = Instant::now() - Duration::from_secs(600);
        let clients = Clients { max_clients: 8, max_uses: 20, started, ..Clients::default() };
        let steady = connect(&clients, "steady");
        assert!(clients.describe().complete_for_ms >= 600_000);
        for number in 0..100 {
            let peer = connect(&clients, &format!("{number}{}", "é".repeat(1000)));
            clients.note_uses(&peer, UseKind::Group, (0..number).map(|it| it.to_string()));
            let described = clients.describe().clients;
            assert!(described.len() <= 8);
            assert!(described.iter().map(|it| it.uses.len()).sum::<usize>() <= 20);
            assert!(described.iter().all(|it| it.identity.client_id.len() <= MAX_NAME_BYTES));
            assert!(described.iter().any(|it| it.identity.client_id == "steady"));
        }
        assert!(clients.describe().complete_for_ms < 600_000);

        let _crowd: Vec<_> = (0..50).map(|it| connect(&clients, &it.to_string())).collect();
        clients.note_request(&steady, "steady");
        assert!(clients.describe().clients.iter().any(|it| it.identity.client_id == "steady"));
    }
}

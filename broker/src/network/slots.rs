//! Which connections may be open.
//!
//! Nodes and clients may share a listener, and only a request tells them apart. So a connection
//! that finds the clients' places taken is let in as a newcomer, for long enough to say who it is.
//! A node always gets a place, if need be that of the idlest client, as on Kafka's inter-broker
//! listener.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::Settings;
use ferry_metadata::config::keys;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::descriptors::Descriptors;

/// How long a newcomer may take to say who it is.
const NEWCOMER_LIFETIME: Duration = Duration::from_secs(10);
/// While others wait to be accepted, a newcomer may be silent for this long before its first byte.
const FIRST_BYTE_PATIENCE: Duration = Duration::from_millis(100);
/// A newcomer may be silent for this long between the steps of its handshake and login.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(1);
/// When descriptors are short, a client that has been idle for this long yields to a new one.
const IDLE_ENOUGH: Duration = Duration::from_secs(30);

const OF_DESCRIPTORS: &str = "ulimit -n";
const IN_ALL: &str = keys::MAX_CONNECTIONS.name();
const PER_ADDRESS: &str = keys::MAX_CONNECTIONS_PER_IP.name();

/// The limits that an operator has set on clients. They may change while the broker runs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Caps {
    pub in_all: usize,
    pub per_address: usize,
}

impl Caps {
    pub const NONE: Self = Self { in_all: usize::MAX, per_address: usize::MAX };

    /// `own` is the address's entry in `max.connections.per.ip.overrides`.
    pub fn of(settings: &Settings, own: Option<usize>) -> Self {
        let per_address = own.unwrap_or_else(|| settings.get(keys::MAX_CONNECTIONS_PER_IP));
        Self { in_all: settings.get(keys::MAX_CONNECTIONS), per_address }
    }
}

#[derive(Debug)]
pub(crate) struct Slots {
    descriptors: Descriptors,
    /// Each listener has its own, so that a flood on one does not hold up another.
    max_newcomers: usize,
    table: Mutex<SlotTable>,
    newcomer_left: Notify,
    /// Connections that were closed for want of a place, by the limit that was reached.
    pub refused: Family<[(&'static str, &'static str); 1], Counter>,
    /// Idle connections that were closed to make room.
    pub evicted: Counter,
}

#[derive(Debug, Default)]
struct SlotTable {
    next_id: u64,
    clients: Pool,
    clients_by_address: HashMap<IpAddr, usize>,
    nodes: Pool,
    newcomers: HashMap<Arc<str>, Pool>,
}

/// Connections by their ids, and so oldest first.
type Pool = BTreeMap<u64, Arc<Occupant>>;

#[derive(Debug)]
struct Occupant {
    address: IpAddr,
    activity: Mutex<Activity>,
    eviction: CancellationToken,
}

/// What a connection has done. The one that would be missed least comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Silent {
        since: Instant,
    },
    /// It has sent no more than it takes to connect and to log in.
    Greeted {
        at: Instant,
    },
    Idle {
        since: Instant,
    },
    Busy {
        since: Instant,
    },
}

impl Activity {
    fn newcomer_yields_at(self) -> Instant {
        match self {
            Self::Silent { since } => since + FIRST_BYTE_PATIENCE,
            Self::Greeted { at } | Self::Idle { since: at } | Self::Busy { since: at } => {
                at + HANDSHAKE_PATIENCE
            }
        }
    }

    fn client_yields(self) -> bool {
        match self {
            Self::Silent { .. } | Self::Greeted { .. } => {
                self.newcomer_yields_at() <= Instant::now()
            }
            Self::Idle { since } => since.elapsed() >= IDLE_ENOUGH,
            Self::Busy { .. } => false,
        }
    }
}

fn idlest(pool: &Pool) -> Option<(Activity, u64)> {
    pool.iter().map(|(id, occupant)| (*occupant.activity.lock(), *id)).min()
}

impl SlotTable {
    fn add_client(&mut self, id: u64, occupant: Arc<Occupant>) {
        *self.clients_by_address.entry(occupant.address).or_default() += 1;
        self.clients.insert(id, occupant);
    }

    fn remove(&mut self, id: u64) -> Option<Arc<Occupant>> {
        let Some(client) = self.clients.remove(&id) else {
            let mut pools = self.newcomers.values_mut().chain([&mut self.nodes]);
            return pools.find_map(|pool| pool.remove(&id));
        };
        if let Some(count @ 2..) = self.clients_by_address.remove(&client.address) {
            self.clients_by_address.insert(client.address, count - 1);
        }
        Some(client)
    }

    fn evict(&mut self, id: u64) {
        if let Some(occupant) = self.remove(id) {
            occupant.eviction.cancel();
        }
    }
}

impl Slots {
    pub(super) fn new(descriptors: Descriptors, listeners: usize) -> Arc<Self> {
        let slots = Self {
            descriptors,
            max_newcomers: (descriptors.newcomers / listeners.max(1)).max(1),
            table: Mutex::default(),
            newcomer_left: Notify::new(),
            refused: Family::default(),
            evicted: Counter::default(),
        };
        // A counter that first appears above zero shows no rate.
        for limit in [OF_DESCRIPTORS, IN_ALL, PER_ADDRESS] {
            drop(slots.refused.get_or_create(&[("limit", limit)]));
        }
        Arc::new(slots)
    }

    /// Returns how many connections of clients and of nodes are open.
    pub fn open(&self) -> usize {
        let table = self.table.lock();
        table.clients.len() + table.nodes.len()
    }

    /// Returns how many clients the descriptors allow.
    pub fn max_clients(&self) -> usize {
        self.descriptors.clients
    }

    pub(super) fn note_ban(&self) {
        self.refused.get_or_create(&[("limit", PER_ADDRESS)]).inc();
    }

    /// Finds a new connection a place among the clients, or else waits for one among the newcomers.
    pub(super) async fn admit(
        self: &Arc<Self>,
        listener: &Arc<str>,
        address: IpAddr,
        caps: Caps,
    ) -> Slot {
        loop {
            let newcomer_left = self.newcomer_left.notified();
            match self.try_admit(listener, address, caps) {
                Ok(slot) => return slot,
                Err(retry_at) => drop(timeout_at(retry_at, newcomer_left).await),
            }
        }
    }

    fn try_admit(
        self: &Arc<Self>,
        listener: &Arc<str>,
        address: IpAddr,
        caps: Caps,
    ) -> Result<Slot, Instant> {
        let (mut table, now) = (self.table.lock(), Instant::now());
        table.next_id += 1;
        let id = table.next_id;
        let activity = Mutex::new(Activity::Silent { since: now });
        let occupant = Arc::new(Occupant { address, activity, eviction: CancellationToken::new() });
        let Some(limit) = self.limit_reached(&table, address, caps) else {
            table.add_client(id, occupant.clone());
            return Ok(Slot { slots: self.clone(), id, occupant, role: SlotKind::Client.into() });
        };
        let newcomers = table.newcomers.entry(listener.clone()).or_default();
        if newcomers.len() >= self.max_newcomers {
            let yields =
                newcomers.iter().map(|(id, it)| (it.activity.lock().newcomer_yields_at(), *id));
            let (at, first) = yields.min().unwrap_or((now, id));
            if at > now {
                return Err(at);
            }
            newcomers.remove(&first).inspect(|occupant| occupant.eviction.cancel());
        }
        newcomers.insert(id, occupant.clone());
        let role = SlotKind::Newcomer { limit, until: now + NEWCOMER_LIFETIME };
        Ok(Slot { slots: self.clone(), id, occupant, role: role.into() })
    }

    fn limit_reached(
        &self,
        table: &SlotTable,
        address: IpAddr,
        caps: Caps,
    ) -> Option<&'static str> {
        let from_address = table.clients_by_address.get(&address).copied().unwrap_or(0);
        let taken_by_nodes = table.nodes.len().saturating_sub(self.descriptors.nodes);
        let limits = [
            (PER_ADDRESS, from_address, caps.per_address),
            (IN_ALL, table.clients.len(), caps.in_all),
            (OF_DESCRIPTORS, table.clients.len() + taken_by_nodes, self.descriptors.clients),
        ];
        limits.into_iter().find(|(_, count, most)| count >= most).map(|(limit, ..)| limit)
    }

    fn evict(&self, table: &mut SlotTable, id: u64) {
        table.evict(id);
        self.evicted.inc();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SlotKind {
    /// `limit` is what kept it from a client's place.
    Newcomer {
        limit: &'static str,
        until: Instant,
    },
    Client,
    Node,
}

/// A connection's place, which is free again when this is dropped.
#[derive(Debug)]
pub(super) struct Slot {
    slots: Arc<Slots>,
    id: u64,
    occupant: Arc<Occupant>,
    role: Mutex<SlotKind>,
}

impl Slot {
    pub fn is_node(&self) -> bool {
        *self.role.lock() == SlotKind::Node
    }

    pub fn is_newcomer(&self) -> bool {
        matches!(*self.role.lock(), SlotKind::Newcomer { .. })
    }

    /// Notes a step of the handshake or of the login.
    pub fn note_greeting(&self) {
        let mut activity = self.occupant.activity.lock();
        if matches!(*activity, Activity::Silent { .. } | Activity::Greeted { .. }) {
            *activity = Activity::Greeted { at: Instant::now() };
        }
    }

    pub fn note_busy(&self) {
        *self.occupant.activity.lock() = Activity::Busy { since: Instant::now() };
    }

    pub fn note_idle(&self) {
        let mut activity = self.occupant.activity.lock();
        if matches!(*activity, Activity::Busy { .. }) {
            *activity = Activity::Idle { since: Instant::now() };
        }
    }

    /// Gives a newcomer a client's place. The error is the limit that leaves none.
    pub fn become_client(&self, caps: Caps) -> Result<(), &'static str> {
        let (slots, mut table) = (&self.slots, self.slots.table.lock());
        if let Some(limit) = slots.limit_reached(&table, self.occupant.address, caps) {
            // The limits that an operator has set cost no client its connection, as in Kafka.
            let idlest = (limit == OF_DESCRIPTORS).then(|| idlest(&table.clients)).flatten();
            let Some((_, id)) = idlest.filter(|(activity, _)| activity.client_yields()) else {
                *self.role.lock() = SlotKind::Newcomer { limit, until: Instant::now() };
                return Err(limit);
            };
            slots.evict(&mut table, id);
        }
        if let Some(occupant) = table.remove(self.id) {
            table.add_client(self.id, occupant);
            *self.role.lock() = SlotKind::Client;
        }
        slots.newcomer_left.notify_waiters();
        Ok(())
    }

    pub fn become_node(&self) {
        let (slots, mut table) = (&self.slots, self.slots.table.lock());
        let Some(occupant) = table.remove(self.id) else { return };
        let Descriptors { clients, nodes, .. } = slots.descriptors;
        if table.clients.len() + table.nodes.len() >= clients + nodes
            && let Some((_, id)) = idlest(&table.clients).or_else(|| idlest(&table.nodes))
        {
            slots.evict(&mut table, id);
        }
        table.nodes.insert(self.id, occupant);
        *self.role.lock() = SlotKind::Node;
        slots.newcomer_left.notify_waiters();
    }

    /// Returns when the connection has to close, with the limit that was reached.
    pub async fn lost(&self) -> &'static str {
        let outstayed = async {
            let role = *self.role.lock();
            if let SlotKind::Newcomer { until, .. } = role {
                sleep_until(until).await;
            }
            if !self.is_newcomer() {
                std::future::pending().await
            }
        };
        self.occupant.eviction.run_until_cancelled(outstayed).await;
        match *self.role.lock() {
            SlotKind::Newcomer { limit, .. } => limit,
            SlotKind::Client | SlotKind::Node => OF_DESCRIPTORS,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.table.lock().remove(self.id);
        if let SlotKind::Newcomer { limit, .. } = *self.role.get_mut() {
            self.slots.refused.get_or_create(&[("limit", limit)]).inc();
            self.slots.newcomer_left.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn slots(clients: usize, nodes: usize) -> Arc<Slots> {
        let shares = Descriptors { clients, nodes, newcomers: 1, ..Descriptors::of_this_process() };
        Slots::new(shares, 1)
    }

    async fn admit(slots: &Arc<Slots>) -> Slot {
        slots.admit(&"listener".into(), Ipv4Addr::LOCALHOST.into(), Caps::NONE).await
    }

    fn is_evicted(slot: &Slot) -> bool {
        slot.occupant.eviction.is_cancelled()
    }

    #[tokio::test]
    async fn a_new_client_replaces_one_that_never_asked_and_none_that_works() {
        let slots = slots(2, 1);
        let (working, silent) = (admit(&slots).await, admit(&slots).await);
        working.note_busy();
        working.note_idle();
        let (first, second) = (admit(&slots).await, admit(&slots).await);
        assert!(is_evicted(&first) && second.is_newcomer());
        assert_eq!(second.become_client(Caps::NONE), Ok(()));
        second.note_busy();
        assert!(is_evicted(&silent) && !is_evicted(&working));
        assert_eq!(admit(&slots).await.become_client(Caps::NONE), Err(OF_DESCRIPTORS));
        assert_eq!(slots.open(), 2);
    }

    #[tokio::test]
    async fn nodes_fill_their_own_places_and_then_those_of_the_idlest_clients() {
        let slots = slots(2, 1);
        let (busy, idle) = (admit(&slots).await, admit(&slots).await);
        busy.note_busy();
        idle.note_busy();
        idle.note_idle();
        let mut nodes = Vec::new();
        for evicted in [[false, false], [false, true], [true, true]] {
            let node = admit(&slots).await;
            node.become_node();
            nodes.push(node);
            assert_eq!(([&busy, &idle].map(is_evicted), slots.open()), (evicted, 3));
        }
        assert_eq!(admit(&slots).await.become_client(Caps::NONE), Err(OF_DESCRIPTORS));
    }
}

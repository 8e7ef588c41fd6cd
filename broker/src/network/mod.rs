//! Listeners and connections: they turn bytes into frames for `routing`, and its replies into
//! bytes.

mod caller;
mod client_listeners;
mod closed;
mod connection;
mod incoming;
mod limits;
mod listener;
mod login;
mod memory;
mod output;
mod slots;
mod transfer;

use std::sync::Arc;

use ferry_cluster::Settings;
use ferry_env::Lifetime;
use tokio_util::sync::CancellationToken;

pub(crate) use self::client_listeners::ClientListeners;
pub(crate) use self::limits::NetworkLimits;
pub(crate) use self::listener::{BoundListener, accept, bind};
use self::slots::Caps;
use crate::config::{BrokerConfig, ListenerKind};
use crate::request::{Clients, Peer, RequestMetrics};
use crate::routing::Router;

/// What all the connections of a node share.
pub(crate) struct SocketServer {
    pub config: Arc<BrokerConfig>,
    pub settings: Settings,
    pub limits: Arc<NetworkLimits>,
    pub clients: Arc<Clients>,
    pub metrics: Arc<RequestMetrics>,
    pub router: Arc<Router>,
    pub lifetime: Arc<Lifetime>,
}

impl SocketServer {
    pub fn serve(self: &Arc<Self>, listeners: Vec<BoundListener>) {
        for listener in listeners {
            self.lifetime
                .spawn_vital("a listener", listener.serve(self.clone(), CancellationToken::new()));
        }
    }

    /// `max.connections` and its like hold only on a broker's listeners.
    fn caps(&self, peer: &Peer) -> Caps {
        let own =
            self.config.security.in_force().connections_by_address.get(&peer.address).copied();
        match peer.kind {
            ListenerKind::Broker => Caps::of(&self.settings, own),
            ListenerKind::Controller => Caps::NONE,
        }
    }
}

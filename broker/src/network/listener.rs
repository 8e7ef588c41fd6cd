//! Binding ports and accepting connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ferry_metadata::records::Endpoint;
use ferry_security::SecurityProtocol;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use super::connection;
use super::slots::Caps;
use crate::api::Peer;
use crate::config::{Address, Listener, ListenerKind};
use crate::node::Node;

const BACKLOG: u32 = 1024;
/// Accepting fails when the process is out of file descriptors, and would fail again at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub(crate) async fn bind(address: &Address) -> anyhow::Result<TcpListener> {
    let attempt = async {
        if address.host.is_empty() {
            let both_families = listen((Ipv6Addr::UNSPECIFIED, address.port).into());
            return both_families.or_else(|_| listen((Ipv4Addr::UNSPECIFIED, address.port).into()));
        }
        // Like Java, prefer IPv4 where a name has both.
        let resolved = lookup_host((address.host.as_str(), address.port)).await?;
        listen(resolved.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?)
    };
    attempt.await.with_context(|| {
        format!("cannot listen on {address}; choose another address, or stop what uses this one")
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub(crate) async fn accept(socket: &TcpListener, name: &str) -> (TcpStream, SocketAddr) {
    let mut has_warned = false;
    loop {
        match socket.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(listener = name, %error, "cannot accept a connection");
            }
            Err(_) => {}
        }
        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
    }
}

/// `max.connections` and its like hold only on a broker's listeners.
pub(super) fn caps(node: &Node, peer: &Peer) -> Caps {
    let own = node.config.connections_by_address.get(&peer.address).copied();
    match peer.kind {
        ListenerKind::Broker => Caps::of(&node.settings(&node.metadata.image()), own),
        ListenerKind::Controller => Caps::NONE,
    }
}

pub(crate) struct BoundListener {
    name: Arc<str>,
    pub kind: ListenerKind,
    pub advertised: Address,
    /// The one that is bound.
    pub port: u16,
    protocol: SecurityProtocol,
    socket: TcpListener,
}

impl BoundListener {
    pub async fn bind(listener: &Listener) -> anyhow::Result<Self> {
        let socket = bind(&listener.bind).await?;
        let (mut advertised, port) = (listener.advertised.clone(), socket.local_addr()?.port());
        if advertised.port == 0 {
            advertised.port = port;
        }
        if advertised.host.is_empty() {
            advertised.host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        }
        Ok(Self {
            name: listener.name.as_str().into(),
            kind: listener.kind,
            protocol: listener.protocol,
            advertised,
            port,
            socket,
        })
    }

    pub fn endpoint(&self) -> Endpoint {
        let Address { host, port } = self.advertised.clone();
        Endpoint {
            listener: self.name.to_string(),
            host,
            port,
            security_protocol: self.protocol as i16,
        }
    }

    pub async fn serve(self, node: Arc<Node>) {
        let gate = &node.config.security.gates[&*self.name];
        loop {
            let (stream, address) = accept(&self.socket, &self.name).await;
            let peer = Peer::anonymous(address.ip().to_canonical(), self.name.clone(), self.kind);
            let caps = caps(&node, &peer);
            // A limit of zero keeps an address out, whatever it would say of itself.
            if caps.per_address == 0 {
                node.network.slots.note_ban();
                continue;
            }
            let slot = node.network.slots.admit(&self.name, peer.address, caps).await;
            node.spawn(connection::serve(node.clone(), gate.clone(), stream, peer, slot));
            // A connection that has lost its place closes before the next is accepted.
            tokio::task::yield_now().await;
        }
    }
}

//! Binding ports and accepting connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ferry_metadata::records::Endpoint;
use ferry_security::SecurityProtocol;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use super::connection;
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

pub(crate) struct BoundListener {
    name: Arc<str>,
    pub kind: ListenerKind,
    pub advertised: Address,
    protocol: SecurityProtocol,
    socket: TcpListener,
}

impl BoundListener {
    pub async fn bind(listener: &Listener) -> anyhow::Result<Self> {
        let socket = bind(&listener.bind).await?;
        let mut advertised = listener.advertised.clone();
        if advertised.port == 0 {
            advertised.port = socket.local_addr()?.port();
        }
        if advertised.host.is_empty() {
            advertised.host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        }
        Ok(Self {
            name: listener.name.as_str().into(),
            kind: listener.kind,
            protocol: listener.protocol,
            advertised,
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
            let (stream, address) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(listener = &*self.name, %error, "cannot accept a connection");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let (listener, kind) = (self.name.clone(), self.kind);
            let peer = Peer::anonymous(address.ip().to_canonical(), listener, kind);
            let seat = match kind {
                ListenerKind::Broker => node
                    .network
                    .admit(peer.address, &node.settings(&node.metadata.image()))
                    .map(Some),
                // However many clients come, the quorum must go on.
                ListenerKind::Controller => Ok(None),
            };
            match seat {
                Ok(seat) => {
                    node.spawn(connection::serve(node.clone(), gate.clone(), stream, peer, seat))
                }
                Err(limit) => {
                    tracing::warn!(peer = %address, "refused a connection: {limit} is reached")
                }
            }
        }
    }
}

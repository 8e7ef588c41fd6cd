//! Binding ports and accepting connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ferry_env::net::{self, Socket};
use ferry_metadata::records::Endpoint;
use ferry_security::SecurityProtocol;
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::{SocketServer, connection};
use crate::config::{Address, Listener, ListenerKind};
use crate::request::Peer;

/// Accepting fails when the process is out of file descriptors, and would fail again at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub(crate) async fn bind(address: &Address) -> anyhow::Result<net::Listener> {
    net::Listener::bind(&address.host, address.port).await.with_context(|| {
        format!("cannot listen on {address}; choose another address, or stop what uses this one")
    })
}

pub(crate) async fn accept(socket: &mut net::Listener, name: &str) -> (Socket, SocketAddr) {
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

pub(crate) struct BoundListener {
    pub name: Arc<str>,
    pub kind: ListenerKind,
    pub advertised: Address,
    /// The port that is bound.
    pub port: u16,
    protocol: SecurityProtocol,
    socket: net::Listener,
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

    /// Its connections end once `closed` is cancelled.
    pub async fn serve(mut self, server: Arc<SocketServer>, closed: CancellationToken) {
        let (config, services) = (&server.config, &server.router.services);
        // As in Kafka, the brokers' own listener is not held up, unless it is the only one.
        let for_brokers = config.listeners.iter().filter(|it| it.kind == ListenerKind::Broker);
        let is_paced = self.kind == ListenerKind::Broker
            && (*self.name != config.inter_broker_listener || for_brokers.count() == 1);
        loop {
            let (stream, address) = accept(&mut self.socket, &self.name).await;
            let peer = Peer::anonymous(address.ip().to_canonical(), self.name.clone(), self.kind);
            let caps = server.caps(&peer);
            // A limit of zero keeps an address out, whatever it would say of itself.
            if caps.per_address == 0 {
                server.limits.slots.note_ban();
                continue;
            }
            let delay = match self.kind {
                ListenerKind::Broker => services.admit_connection(peer.address),
                ListenerKind::Controller => Some(Duration::ZERO),
            };
            let Some(delay) = delay else { continue };
            let slot = server.limits.slots.admit(&self.name, peer.address, caps).await;
            let gate = config.security.in_force().gates.get(&*self.name).cloned();
            // A listener that has just been removed has no gate.
            let Some(gate) = gate.filter(|gate| gate.protocol == self.protocol) else { continue };
            let serve = connection::serve(server.clone(), gate, stream, peer, slot);
            server.lifetime.spawn(
                closed
                    .clone()
                    .run_until_cancelled_owned(async move {
                        pause(delay).await;
                        serve.await;
                    })
                    .map(drop),
            );
            if is_paced {
                pause(services.pace_connections()).await;
            }
            // A connection that has lost its place closes before the next is accepted.
            tokio::task::yield_now().await;
        }
    }
}

/// A timer would round even no time at all up to its next tick.
async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}

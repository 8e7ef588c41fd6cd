//! What the network, the routing and the handlers all know of a request: who sent it, and how it
//! is answered.

mod clients;
mod metrics;
mod outgoing;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use ferry_mirror::forwarding::ClientSession;
use ferry_wire::{ApiError, WireError};
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub(crate) use self::clients::Clients;
use self::clients::Introduction;
pub(crate) use self::metrics::RequestMetrics;
pub(crate) use self::outgoing::{Outgoing, Part};
use crate::config::ListenerKind;

/// Who is at the other end of a connection.
#[derive(Debug, Clone)]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub listener: Arc<str>,
    pub kind: ListenerKind,
    /// The principal with its type, as in `User:alice`.
    pub principal: Arc<str>,
    /// It has logged in with a delegation token.
    pub is_by_token: bool,
    /// The request came by no connection, and needs no rights.
    pub is_this_node: bool,
    pub pause: Arc<Pause>,
    pub introduction: Arc<Introduction>,
    /// Its own connections to a mirror's source.
    pub session: Arc<ClientSession>,
}

impl Peer {
    /// Makes a peer for one who has not logged in.
    pub fn anonymous(address: IpAddr, listener: Arc<str>, kind: ListenerKind) -> Self {
        let principal = ferry_security::ANONYMOUS.into();
        Self {
            address,
            listener,
            kind,
            principal,
            is_by_token: false,
            is_this_node: false,
            pause: Arc::default(),
            introduction: Arc::default(),
            session: Arc::default(),
        }
    }
}

/// Until when a connection's next request must wait.
#[derive(Debug, Default)]
pub(crate) struct Pause(Mutex<Option<Instant>>);

impl Pause {
    pub fn extend_to(&self, end: Instant) {
        let mut until = self.0.lock();
        *until = until.max(Some(end));
    }

    pub async fn wait(&self) {
        let until = self.0.lock().take();
        if let Some(until) = until {
            tokio::time::sleep_until(until.into()).await;
        }
    }
}

pub(crate) enum Reply {
    Now(Outgoing),
    /// The work is done, and the answer waits for replication. An empty one is not sent.
    Later(BoxFuture<'static, Result<Outgoing, RequestError>>),
    Silence,
}

/// Why a connection must close: the protocol has no other way to say these.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("{0}")]
    Wire(#[from] WireError),
    #[error("API key {0} is not served on this listener")]
    UnknownApi(i16),
    #[error("{api} is not served at version {version}; is the client older than Kafka 2.1?")]
    UnsupportedVersion { api: &'static str, version: i16 },
    #[error("a write with acks=0 failed: {0}")]
    UnacknowledgedWrite(ApiError),
    #[error("this broker cannot reach a controller, so another may have newer metadata")]
    CutOff,
    #[error("a switch has held a write for longer than its time-out")]
    HeldTooLong,
}

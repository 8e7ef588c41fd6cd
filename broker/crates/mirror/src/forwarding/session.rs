//! A client connection's own connections to the source.
//!
//! A Kafka broker serves one request of a connection at a time, and keeps order only within one.
//! So clients share none.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ferry_client::{ClientError, Connection};
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::ForwardedClient;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::MetadataRequest;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::source::SourceCluster;

/// One connection is known by this many of the names that it uses. Any of them shows that it
/// depends on the forwarding.
const MAX_USES: usize = 10_000;

/// Who a call is from.
#[derive(Clone, Copy)]
pub struct MovedClient<'a> {
    pub session: &'a Arc<ClientSession>,
    pub client_id: &'a str,
    pub principal: &'a str,
    pub address: IpAddr,
    pub is_super_user: bool,
}

/// It lives as long as the client's connection.
#[derive(Default)]
pub struct ClientSession(Mutex<SessionState>);

#[derive(Default)]
struct SessionState {
    /// It is set while the session is among the [`Sessions`].
    identity: Option<ForwardedClient>,
    uses: HashMap<UseKind, BTreeSet<String>>,
    connections: HashMap<String, (Connection, OwnedSemaphorePermit)>,
}

impl fmt::Debug for ClientSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientSession").finish_non_exhaustive()
    }
}

/// The sessions that have used the source.
pub(super) struct Sessions {
    all: Mutex<Vec<Weak<ClientSession>>>,
    descriptors: Arc<Semaphore>,
}

impl Sessions {
    pub fn new(max_connections: usize) -> Self {
        Self { all: Mutex::default(), descriptors: Arc::new(Semaphore::new(max_connections)) }
    }

    pub fn note_use(&self, client: MovedClient<'_>, kind: UseKind, name: &str) {
        let mut state = client.session.0.lock();
        let names = state.uses.entry(kind).or_default();
        if !names.contains(name) && names.len() < MAX_USES {
            names.insert(name.into());
        }
        if state.identity.is_some() {
            return;
        }
        state.identity = Some(ForwardedClient {
            client_id: client.client_id.into(),
            host: client.address.to_string(),
            principal: client.principal.into(),
            ..ForwardedClient::default()
        });
        drop(state);
        let mut all = self.all.lock();
        if all.len() == all.capacity() {
            all.retain(|session| session.strong_count() > 0);
        }
        all.push(Arc::downgrade(client.session));
    }

    /// Returns the uses of open connections that `is_wanted` takes.
    pub fn uses(&self, is_wanted: impl Fn(UseKind, &str) -> bool) -> Vec<ForwardedClient> {
        let mut found = BTreeSet::new();
        for session in self.all.lock().iter().filter_map(Weak::upgrade) {
            let state = session.0.lock();
            let Some(identity) = &state.identity else { continue };
            for (&kind, names) in &state.uses {
                let names = names.iter().filter(|name| is_wanted(kind, name)).cloned();
                found.extend(names.map(|name| ForwardedClient { kind, name, ..identity.clone() }));
            }
        }
        found.into_iter().collect()
    }

    pub fn disconnect_all(&self) {
        let all = std::mem::take(&mut *self.all.lock());
        for session in all.iter().filter_map(Weak::upgrade) {
            *session.0.lock() = SessionState::default();
        }
    }

    /// Returns the client's connection to a broker of the source, which logs in as the mirror.
    pub async fn connection(
        &self,
        source: &SourceCluster,
        client: MovedClient<'_>,
        address: &str,
    ) -> Result<Connection, ClientError> {
        {
            let connections = &mut client.session.0.lock().connections;
            connections.retain(|_, (connection, _)| !connection.is_closed());
            if let Some((connection, _)) = connections.get(address) {
                return Ok(connection.clone());
            }
        }
        let refused = |message: &str| {
            tracing::warn!(mirror = source.mirror, "cannot forward a client: {message}");
            ClientError::refused_with(address, ResponseError::NetworkException, message)
        };
        let descriptor = self.descriptors.clone().try_acquire_owned();
        let descriptor = descriptor
            .map_err(|_| refused("too many connections to the source are open; raise ulimit -n"))?;
        // The source's quotas and logs go by the client's own id.
        let mut config = source.cluster.config().clone();
        client.client_id.clone_into(&mut config.client_id);
        let connection = Connection::connect(address, &config).await?;
        let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
        let cluster_id = connection.send(&no_topics).await?.cluster_id.unwrap_or_default();
        source.check_identity(&cluster_id).await.map_err(|failure| refused(failure.message()))?;
        let connections = &mut client.session.0.lock().connections;
        connections.insert(address.into(), (connection.clone(), descriptor));
        Ok(connection)
    }
}

//! librdkafka needs system libraries for Kerberos and for OAuth's token endpoint, and does not take
//! Java's limits on TLS protocols and ciphers. So for those it connects to a loopback port for each
//! broker, and its requests go on over a connection that this client has logged in. Record batches
//! pass untouched.

use std::collections::HashMap;
use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_security::{Mechanism, ServerLogin, Settings, Verifier};
use ferry_wire::frame::{RequestPrefix, decode_request, encode_response};
use ferry_wire::{random_uuid, text};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::{ClientConfig, ConfigError, Connection};

pub(super) const USER: &str = "librdkafka";
/// Room for a producer's largest batch.
const MAX_REQUEST_BYTES: u32 = 128 << 20;
const MAX_LOGIN_BYTES: u32 = 4096;
/// Later versions name brokers in more places than are rewritten here.
const NEWEST: [(i16, i16); 4] = [
    (FetchRequest::KEY, 12),
    (ProduceRequest::KEY, 9),
    (MetadataRequest::KEY, 12),
    (FindCoordinatorRequest::KEY, 2),
];

type Failure = Box<dyn Error + Send + Sync>;

/// Dropping it closes its ports.
pub(crate) struct Relay {
    shared: Arc<Shared>,
    _open: watch::Sender<()>,
}

struct Shared {
    config: ClientConfig,
    /// Keeps the machine's other users out.
    password: String,
    doors: Mutex<HashMap<String, SocketAddr>>,
    closed: watch::Receiver<()>,
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}

impl Relay {
    pub fn new(config: ClientConfig) -> Self {
        let ((_open, closed), password) = (watch::channel(()), random_uuid().simple().to_string());
        Self {
            shared: Arc::new(Shared { config, password, doors: Mutex::default(), closed }),
            _open,
        }
    }

    pub(super) fn password(&self) -> &str {
        &self.shared.password
    }

    pub(super) fn door_to(&self, broker: &str) -> Result<String, ConfigError> {
        self.shared.door_to(broker).map(|door| door.to_string()).map_err(|error| ConfigError {
            key: "sasl.mechanism".into(),
            problem: format!("it needs a loopback port for librdkafka ({error}); allow one"),
        })
    }
}

impl Shared {
    fn door_to(self: &Arc<Self>, broker: &str) -> Result<SocketAddr, Failure> {
        let mut doors = self.doors.lock();
        if let Some(door) = doors.get(broker) {
            return Ok(*door);
        }
        tokio::runtime::Handle::try_current()?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (door, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        doors.insert(broker.into(), door);
        let (shared, broker) = (self.clone(), broker.to_owned());
        self.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((socket, _)) => shared.spawn(shared.clone().serve(socket, broker.clone())),
                    Err(_) => tokio::time::sleep(shared.config.retry_backoff).await,
                }
            }
        });
        Ok(door)
    }

    fn spawn(&self, task: impl Future<Output = Result<(), Failure>> + Send + 'static) {
        let mut closed = self.closed.clone();
        tokio::spawn(async move {
            tokio::select! {
                Err(error) = task => tracing::debug!(%error, "librdkafka's connection ended"),
                _ = closed.changed() => {}
            }
        });
    }

    async fn serve(self: Arc<Self>, mut socket: TcpStream, broker: String) -> Result<(), Failure> {
        socket.set_nodelay(true)?;
        let line = format!("relay required user_{USER}=\"{}\";", self.password);
        let verifier =
            Verifier::new(Mechanism::Plain, &Settings::from([("sasl.jaas.config".into(), line)]))?;
        let upstream = Connection::connect(&broker, &self.config).await?;
        let mut link = Link { shared: self, upstream, login: Some(verifier.begin()) };
        loop {
            let length = socket.read_u32().await?;
            if length > if link.login.is_some() { MAX_LOGIN_BYTES } else { MAX_REQUEST_BYTES } {
                return Err("a request is too large".into());
            }
            let mut frame = vec![0; length as usize];
            socket.read_exact(&mut frame).await?;
            socket.write_all(&link.answer(frame.into()).await?).await?;
        }
    }

    fn redirect(self: &Arc<Self>, host: &mut StrBytes, port: &mut i32) -> Result<(), Failure> {
        let door = self.door_to(&crate::cluster::host_and_port(host, *port))?;
        (*host, *port) = (text(door.ip().to_string()), door.port().into());
        Ok(())
    }
}

struct Link {
    shared: Arc<Shared>,
    upstream: Connection,
    /// `None` once librdkafka has given the password.
    login: Option<ServerLogin>,
}

impl Link {
    async fn answer(&mut self, frame: Bytes) -> Result<Bytes, Failure> {
        let RequestPrefix { api_key, version, correlation_id } = RequestPrefix::peek(&frame)?;
        macro_rules! pass {
            ($request:ty $(, |$response:ident| $rewrite:expr)?) => {{
                let (_, request) = decode_request::<$request>(frame, version)?;
                #[allow(unused_mut, reason = "most are not rewritten")]
                let mut response = self.upstream.send_waiting(&request, version, Duration::from_secs(1)).await?;
                $(let $response = &mut response; $rewrite;)?
                encode_response(&response, version, correlation_id)?
            }};
        }
        Ok(match (api_key, &mut self.login) {
            (ApiVersionsRequest::KEY, _) => {
                let mut response = self.upstream.send_at(&ApiVersionsRequest::default(), 0).await?;
                for api in &mut response.api_keys {
                    let ours =
                        ApiKey::try_from(api.api_key).map_or(0, |key| key.valid_versions().max);
                    let newest =
                        NEWEST.iter().find(|(key, _)| *key == api.api_key).map_or(ours, |it| it.1);
                    api.max_version = api.max_version.min(newest);
                }
                encode_response(&response, version, correlation_id)?
            }
            (SaslHandshakeRequest::KEY, _) => {
                encode_response(&SaslHandshakeResponse::default(), version, correlation_id)?
            }
            (SaslAuthenticateRequest::KEY, Some(login)) => {
                let (_, request) = decode_request::<SaslAuthenticateRequest>(frame, version)?;
                login.step(&request.auth_bytes, |_, _| None).await?;
                self.login = None;
                encode_response(&SaslAuthenticateResponse::default(), version, correlation_id)?
            }
            (_, Some(_)) => return Err("a request came before the login".into()),
            (FetchRequest::KEY, _) => pass!(FetchRequest),
            (ListOffsetsRequest::KEY, _) => pass!(ListOffsetsRequest),
            (OffsetForLeaderEpochRequest::KEY, _) => pass!(OffsetForLeaderEpochRequest),
            (ProduceRequest::KEY, _) => pass!(ProduceRequest),
            (InitProducerIdRequest::KEY, _) => pass!(InitProducerIdRequest),
            (MetadataRequest::KEY, _) => {
                pass!(MetadataRequest, |response| for broker in &mut response.brokers {
                    self.shared.redirect(&mut broker.host, &mut broker.port)?;
                })
            }
            (FindCoordinatorRequest::KEY, _) => {
                pass!(FindCoordinatorRequest, |response| if response.error_code == 0 {
                    self.shared.redirect(&mut response.host, &mut response.port)?;
                })
            }
            _ => return Err(format!("API key {api_key} is not relayed").into()),
        })
    }
}

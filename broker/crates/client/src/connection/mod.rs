//! One connection to one broker.
//!
//! The body of an `async fn` is compiled anew in every crate that awaits it, and for every type of
//! request. So connecting and sending return boxed futures, whose code is compiled once, here.

mod login;
mod pipeline;
mod transport;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferry_wire::frame::decode_response;
use ferry_wire::text;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::{Request, VersionRange};

use self::login::Session;
use self::pipeline::{EncodedRequest, Pipeline};
use crate::{ClientConfig, ClientError, SecurityProtocol};

/// This is far above any ApiVersions reply, and far below what TLS or HTTP look like as a length.
const MAX_GREETING_BYTES: usize = 1 << 20;

/// This is Kafka 2.1's newest version, and every later release accepts it too.
const FALLBACK_API_VERSIONS: i16 = 2;

/// Clones share the connection, which closes with the last of them.
///
/// Requests that are awaited together travel together, in the order of their first poll. Dropping
/// a call's future loses only that reply. A time-out or a broken stream fails every request in
/// flight and closes the connection for good.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    pipeline: Pipeline,
    versions: BTreeMap<i16, VersionRange>,
    request_timeout: Duration,
    max_reply_bytes: usize,
    session: Option<Session>,
    has_answered: AtomicBool,
}

impl Connection {
    /// Connects to `host:port`, learns which versions the broker speaks, and logs in.
    pub fn connect<'a>(
        address: &'a str,
        config: &'a ClientConfig,
    ) -> BoxFuture<'a, Result<Self, ClientError>> {
        let unreachable =
            move |cause| ClientError::Unreachable { address: address.to_owned(), cause };
        let open = async move {
            let stream = transport::open(address, config).await?;
            let pipeline = Pipeline::start(stream, address, config);
            let versions =
                negotiate(&pipeline, config.security.protocol, config.connect_timeout).await?;
            let connection = Self(Arc::new(Shared {
                pipeline,
                versions,
                request_timeout: config.request_timeout,
                max_reply_bytes: config.max_reply_bytes,
                session: config.security.credentials.clone().map(Session::new),
                has_answered: AtomicBool::new(false),
            }));
            drop(connection.logged_in().await?);
            Ok(connection)
        };
        Box::pin(async move {
            let limit = config.connect_timeout;
            let opened = tokio::time::timeout(limit, open).await;
            opened.map_err(|_| unreachable(format!("no answer in {limit:.1?}")))?
        })
    }

    pub fn address(&self) -> &str {
        self.0.pipeline.address()
    }

    pub fn is_closed(&self) -> bool {
        self.0.pipeline.is_closed()
    }

    /// The versions that the broker speaks, by API key.
    pub(crate) fn api_versions(&self) -> &BTreeMap<i16, VersionRange> {
        &self.0.versions
    }

    /// The newest version of a request that both sides speak.
    pub fn version_of<R: Request>(&self) -> Result<i16, ClientError> {
        self.version_up_to::<R>(i16::MAX)
    }

    /// The newest version that both sides speak, but at most `newest`.
    pub fn version_up_to<R: Request>(&self, newest: i16) -> Result<i16, ClientError> {
        let ours = VersionRange { min: R::VERSIONS.min, max: R::VERSIONS.max.min(newest) };
        let shared = self.0.versions.get(&R::KEY).map(|theirs| theirs.intersect(&ours));
        shared.filter(|range| !range.is_empty()).map(|range| range.max).ok_or_else(|| {
            let (api, remedy) = match ApiKey::try_from(R::KEY) {
                Ok(key) => (format!("{key:?} v{}-{}", ours.min, ours.max), "check its version"),
                Err(_) => (format!("API key {}", R::KEY), "check that it is a Ferry broker"),
            };
            ClientError::Unsupported { address: self.address().to_owned(), api, remedy }
        })
    }

    /// Sends at the newest shared version. Error codes inside the reply are the caller's to read.
    pub async fn send<R: Request>(&self, request: &R) -> Result<R::Response, ClientError> {
        self.send_at(request, self.version_of::<R>()?).await
    }

    pub async fn send_at<R: Request>(
        &self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, ClientError> {
        self.send_waiting(request, version, Duration::ZERO).await
    }

    /// Sends a request that the broker may hold for `wait`, on top of the usual time-out.
    pub async fn send_waiting<R: Request>(
        &self,
        request: &R,
        version: i16,
        wait: Duration,
    ) -> Result<R::Response, ClientError> {
        self.decode::<R>(self.send_undecoded(request, version, wait).await?, version)
    }

    /// Returns once the request has been written, and so takes no more memory. After an error it
    /// has not been sent. After an error of the returned future, it may have been.
    pub async fn dispatch<R: Request>(
        &self,
        request: &R,
        version: i16,
        wait: Duration,
    ) -> Result<BoxFuture<'static, Result<R::Response, ClientError>>, ClientError> {
        let Shared { pipeline, request_timeout, max_reply_bytes, .. } = &*self.0;
        let session = self.logged_in().await?;
        let (request, patience) = (pipeline.encode(request, version)?, *request_timeout + wait);
        let (unwritten, written) = tokio::sync::oneshot::channel();
        let reply = pipeline.enqueue(request, patience, *max_reply_bytes, Some(unwritten)).await?;
        let _either = written.await;
        drop(session);
        let this = self.clone();
        Ok(Box::pin(async move { this.decode::<R>(reply.frame().await?, version) }))
    }

    /// Returns the reply's frame, which begins with its correlation id.
    pub(crate) async fn send_undecoded<R: Request>(
        &self,
        request: &R,
        version: i16,
        wait: Duration,
    ) -> Result<Bytes, ClientError> {
        self.send_encoded(self.0.pipeline.encode(request, version)?, wait).await
    }

    fn send_encoded(
        &self,
        request: EncodedRequest,
        wait: Duration,
    ) -> BoxFuture<'_, Result<Bytes, ClientError>> {
        Box::pin(async move {
            let session = self.logged_in().await?;
            let reply = self.exchange(request, wait).await;
            if self.0.has_answered.fetch_or(reply.is_ok(), Ordering::Relaxed) || session.is_some() {
                return reply;
            }
            let hint = "if this listener needs a login, set security.protocol and sasl.*";
            reply.map_err(|error| error.hinting(hint))
        })
    }

    /// Sends without looking at the session, as the requests of a login must.
    async fn exchange(
        &self,
        request: EncodedRequest,
        wait: Duration,
    ) -> Result<Bytes, ClientError> {
        let Shared { pipeline, request_timeout, max_reply_bytes, .. } = &*self.0;
        pipeline.exchange(request, request_timeout.saturating_add(wait), *max_reply_bytes).await
    }

    fn decode<R: Request>(&self, frame: Bytes, version: i16) -> Result<R::Response, ClientError> {
        let decoded = decode_response::<R>(frame, version);
        Ok(decoded.map_err(|error| ClientError::protocol(self.address(), error))?.1)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.address()).finish()
    }
}

async fn negotiate(
    pipeline: &Pipeline,
    protocol: SecurityProtocol,
    patience: Duration,
) -> Result<BTreeMap<i16, VersionRange>, ClientError> {
    let hint = format!("check that this is a {protocol} listener of Kafka 2.1 or later");
    let address = pipeline.address();
    let not_kafka =
        |cause: &dyn fmt::Display| ClientError::protocol(address, format!("{cause}; {hint}"));
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("ferry"))
        .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
    for version in [3, FALLBACK_API_VERSIONS] {
        let request = pipeline.encode(&request, version)?;
        let frame = match pipeline.exchange(request, patience, MAX_GREETING_BYTES).await {
            Ok(frame) => frame,
            Err(ClientError::Protocol { .. }) => {
                return Err(not_kafka(&"its answer is not Kafka's"));
            }
            // This is worth retrying, since a proxy before a stopped broker hangs up too.
            Err(error) => return Err(error.hinting(&hint)),
        };
        // This refusal is laid out as v0 whatever was asked, so only its code can be relied on.
        if frame.get(4..6) == Some(&ResponseError::UnsupportedVersion.code().to_be_bytes()) {
            continue;
        }
        let (_, reply) =
            decode_response::<ApiVersionsRequest>(frame, version).map_err(|e| not_kafka(&e))?;
        ClientError::check(address, reply.error_code, None)?;
        let ranges = reply.api_keys.iter();
        return Ok(ranges
            .map(|api| (api.api_key, VersionRange { min: api.min_version, max: api.max_version }))
            .collect());
    }
    Err(not_kafka(&"the broker is too old"))
}

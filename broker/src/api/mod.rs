//! The Kafka protocol's requests: one file for each family, and [`table`] to list them.

mod access;
mod clients;
mod cluster;
mod configs;
mod controller;
mod delete_records;
mod describe_configs;
mod epoch_ends;
mod fetch;
mod find_coordinator;
mod groups;
mod handover;
mod log_dirs;
mod log_offsets;
mod mirrors;
mod produce;
mod producer_ids;
mod quorum;
mod security;
mod table;
mod topic_metadata;
mod topics;
mod transactions;
mod versions;

use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use access::{Guarded, timed};
pub(crate) use access::{Pause, Quotas};
use bytes::Bytes;
use ferry_wire::frame::{self, RequestPrefix};
use ferry_wire::{ApiError, TopicPartition, WireError, text};
pub(crate) use fetch::FetchSessions;
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};
pub(crate) use producer_ids::ProducerIdAllocator;

use crate::config::ListenerKind;
use crate::network::{Introduction, Outgoing};
use crate::node::Node;

/// Who is at the other end of a connection.
#[derive(Debug, Clone)]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub listener: Arc<str>,
    pub kind: ListenerKind,
    /// With its type, as in `User:alice`.
    pub principal: Arc<str>,
    /// The request came by no connection, and needs no rights.
    pub is_this_node: bool,
    pub pause: Arc<Pause>,
    pub introduction: Arc<Introduction>,
}

impl Peer {
    /// One who has not logged in.
    pub fn anonymous(address: IpAddr, listener: Arc<str>, kind: ListenerKind) -> Self {
        let principal = ferry_security::ANONYMOUS.into();
        Self {
            address,
            listener,
            kind,
            principal,
            is_this_node: false,
            pause: Arc::default(),
            introduction: Arc::default(),
        }
    }
}

/// What a handler knows besides the request.
#[derive(Clone)]
pub(crate) struct Context {
    pub node: Arc<Node>,
    pub peer: Peer,
    pub version: i16,
    pub client_id: String,
    correlation_id: i32,
}

impl Context {
    fn encode(
        &self,
        response: &(impl Encodable + HeaderVersion),
    ) -> Result<Outgoing, RequestError> {
        Ok(frame::encode_response(response, self.version, self.correlation_id)?.into())
    }
}

/// An API that answers with one message. The connection's next request waits for it.
///
/// The future is dropped if the node stops or the connection breaks.
pub(crate) trait Handler: Request + Send {
    fn handle(self, context: &Context) -> impl Future<Output = Self::Response> + Send;
}

/// An API that decides for itself how and when it answers.
trait RawHandler: Guarded + Send {
    fn reply(self, context: Context) -> impl Future<Output = Result<Reply, RequestError>> + Send;
}

impl<R: Handler + Guarded> RawHandler for R {
    async fn reply(self, context: Context) -> Result<Reply, RequestError> {
        let (mut response, busy) = timed(pin!(self.handle(&context))).await;
        if let Some(throttle) = R::THROTTLE {
            throttle(&mut response, context.charge_time(busy));
        }
        context.encode(&response).map(Reply::Now)
    }
}

pub(crate) enum Reply {
    Now(Outgoing),
    /// The work is done, and the answer waits for replication.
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
}

pub(crate) async fn dispatch(
    node: &Arc<Node>,
    peer: &Peer,
    frame: Bytes,
) -> Result<Reply, RequestError> {
    let RequestPrefix { api_key, version, correlation_id } = RequestPrefix::peek(&frame)?;
    let api = table::find(api_key, peer.kind).ok_or(RequestError::UnknownApi(api_key))?;
    if !api.versions.contains(&version) {
        return match api_key {
            ApiVersionsRequest::KEY => versions::refuse_version(api, correlation_id),
            _ => Err(RequestError::UnsupportedVersion { api: api.name(), version }),
        };
    }
    if api_key == MetadataRequest::KEY && node.sends_client_elsewhere() {
        return Err(RequestError::CutOff);
    }
    let started = Instant::now();
    let forwards = peer.kind == ListenerKind::Broker && table::forwarded(api_key).is_some();
    let reply = if forwards && let Some(response) = controller::forward(node, peer, &frame).await {
        Ok(Reply::Now(response.into()))
    } else {
        (api.run)(node.clone(), peer.clone(), version, frame).await
    };
    node.metrics.observe_request(api.name(), started.elapsed());
    reply
}

/// Whether the request may be run again with no harm.
pub(crate) fn only_reads(frame: &[u8], peer: &Peer) -> bool {
    let api = RequestPrefix::peek(frame).ok().and_then(|it| table::find(it.api_key, peer.kind));
    api.is_some_and(table::Api::only_reads)
}

/// Answers a request of this node's own, as its controller listener would.
pub(crate) async fn call_locally<R: Handler>(node: &Arc<Node>, request: R) -> R::Response {
    let peer = Peer::anonymous(Ipv4Addr::LOCALHOST.into(), "".into(), ListenerKind::Controller);
    let peer = Peer { is_this_node: true, ..peer };
    let context = Context {
        node: node.clone(),
        peer,
        version: R::VERSIONS.max,
        client_id: String::new(),
        correlation_id: 0,
    };
    request.handle(&context).await
}

type Running = BoxFuture<'static, Result<Reply, RequestError>>;

fn run<R: RawHandler + 'static>(
    node: Arc<Node>,
    peer: Peer,
    version: i16,
    frame: Bytes,
) -> Running {
    run_with(node, peer, version, frame, R::reply)
}

fn run_with<R: Guarded + Send, F: Future<Output = Result<Reply, RequestError>> + Send>(
    node: Arc<Node>,
    peer: Peer,
    version: i16,
    frame: Bytes,
    reply: impl FnOnce(R, Context) -> F + Send + 'static,
) -> Running {
    Box::pin(async move {
        let (header, request) = frame::decode_request::<R>(frame, version)?;
        let client_id = header.client_id.as_deref().unwrap_or_default().to_owned();
        let correlation_id = header.correlation_id;
        let context = Context { node, peer, version, client_id, correlation_id };
        if let Some(refusal) = request.refusal(&context) {
            return context.encode(&refusal).map(Reply::Now);
        }
        reply(request, context).await
    })
}

/// The error code and message that stand for a result in a response.
fn outcome<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    /// Messages quote their input, and a classic string holds 32,767 bytes.
    const MAX_MESSAGE_BYTES: usize = 4096;
    match result {
        Ok(_) => (0, None),
        Err(error) => {
            let message = &error.message[..error.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
            (error.code(), Some(text(message)))
        }
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

/// They share one copy of the topic's name.
fn partitions_of<I: Iterator<Item = i32>>(
    topic: &str,
    indexes: I,
) -> impl Iterator<Item = TopicPartition> + use<I> {
    let topic = Arc::<str>::from(topic);
    indexes.map(move |index| TopicPartition::new(topic.clone(), index))
}

/// A time-out as a request gives it; a negative one counts as zero.
fn millis(value: i32) -> Duration {
    Duration::from_millis(value.max(0).unsigned_abs().into())
}

/// The keys that occur more than once.
fn duplicates<K: Ord>(keys: impl IntoIterator<Item = K>) -> std::collections::BTreeSet<K> {
    let mut seen = std::collections::BTreeSet::new();
    keys.into_iter().filter_map(|key| seen.replace(key)).collect()
}

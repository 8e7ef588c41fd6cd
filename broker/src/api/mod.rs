//! The Kafka protocol's requests: one file for each family, and [`table`] to list them.

mod access;
mod clients;
mod cluster;
mod configs;
mod controller;
mod delete_records;
mod fetch;
mod find_coordinator;
mod groups;
mod handover;
mod list_offsets;
mod log_dirs;
mod mirrors;
mod offset_for_leader_epoch;
mod produce;
mod producer_ids;
mod quorum;
mod security;
pub(crate) mod source_topics;
pub(crate) mod table;
mod topic_metadata;
mod topics;
mod transactions;
mod versions;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferry_cluster::{AutoTopicCreator, ControllerChannel, MetadataCache, Settings};
use ferry_coordinator_runtime::{GroupCoordinator, TransactionCoordinator};
use ferry_mirror::Mirroring;
use ferry_mirror::forwarding::Forwarder;
use ferry_replica::ReplicaManager;
use ferry_wire::{ApiError, NodeId, TopicPartition, frame, text};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};

pub(crate) use self::access::Quotas;
pub(crate) use self::controller::envelope;
pub(crate) use self::table::Api;
pub(crate) use self::versions::refuse_version;

use self::access::{Guarded, timed};
use self::fetch::FetchSessions;
use crate::config::BrokerConfig;
use crate::controller::ControllerHandle;
use crate::quorum::QuorumHandle;
use crate::request::{Clients, Outgoing, Peer, Reply, RequestError, RequestMetrics};

/// The parts of a node that handlers call. Nothing below the handlers is given this.
pub(crate) struct Services {
    pub config: Arc<BrokerConfig>,
    pub settings: Settings,
    pub metadata: MetadataCache,
    pub quorum: QuorumHandle,
    pub controller: Arc<ControllerHandle>,
    pub controller_channel: ControllerChannel,
    pub broker: BrokerServices,
    pub quotas: Quotas,
    pub clients: Arc<Clients>,
    pub metrics: Arc<RequestMetrics>,
}

/// The parts that only the handlers of a broker's listeners call.
pub(crate) struct BrokerServices {
    pub replicas: Arc<ReplicaManager>,
    pub auto_topics: AutoTopicCreator,
    pub groups: GroupCoordinator,
    pub transactions: Arc<TransactionCoordinator>,
    pub mirroring: Mirroring,
    pub fetch_sessions: FetchSessions,
}

impl Services {
    fn id(&self) -> NodeId {
        self.config.node_id
    }

    fn cluster_id(&self) -> &str {
        &self.quorum.identity.cluster_id
    }
}

/// What a handler knows besides the request.
#[derive(Clone)]
pub(crate) struct Context {
    pub services: Arc<Services>,
    pub peer: Peer,
    pub version: i16,
    pub client_id: String,
    correlation_id: i32,
}

impl Context {
    fn forwarder(&self) -> &Forwarder {
        &self.services.broker.mirroring.forwarder
    }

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
            let is_mutation = topics::MUTATIONS.contains(&R::KEY);
            let owed = if is_mutation { context.charge_mutations(0) } else { 0 };
            throttle(&mut response, owed.max(context.charge_time(busy)));
        }
        context.encode(&response).map(Reply::Now)
    }
}

/// The frame of a reply that is ready and in memory, without its length.
pub(crate) fn plain_answer(reply: Result<Reply, RequestError>) -> Result<Bytes, ApiError> {
    let frame = match reply.map_err(|error| invalid(error.to_string()))? {
        Reply::Now(frame) => frame.into_bytes(),
        Reply::Later(_) | Reply::Silence => None,
    };
    let length_prefix = 4;
    Ok(frame.ok_or_else(|| invalid("That API has no plain answer."))?.slice(length_prefix..))
}

pub(crate) type Running = BoxFuture<'static, Result<Reply, RequestError>>;

fn run<R: RawHandler + 'static>(
    services: Arc<Services>,
    peer: Peer,
    version: i16,
    frame: Bytes,
) -> Running {
    run_with(services, peer, version, frame, R::reply)
}

fn run_with<R: Guarded + Send, F: Future<Output = Result<Reply, RequestError>> + Send>(
    services: Arc<Services>,
    peer: Peer,
    version: i16,
    frame: Bytes,
    reply: impl FnOnce(R, Context) -> F + Send + 'static,
) -> Running {
    Box::pin(async move {
        let (header, request) = frame::decode_request::<R>(frame, version)?;
        let client_id = header.client_id.as_deref().unwrap_or_default().to_owned();
        let correlation_id = header.correlation_id;
        let context = Context { services, peer, version, client_id, correlation_id };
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

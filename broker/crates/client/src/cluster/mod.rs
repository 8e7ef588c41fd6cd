//! Typed calls on a whole cluster.

mod acls;
mod configs;
mod fan_out;
mod fetch;
mod gaps;
mod group_list;
mod group_offsets;
mod groups;
mod librdkafka;
mod metadata;
mod partitions;
mod routes;
mod sample;
mod streams_groups;
mod survey;
mod topics;
mod users;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferry_wire::{NodeId, TopicPartition, topic_name};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::configs::{ConfigChanges, ConfigEntry, ConfigResource, ConfigSource, Configs};
pub use self::fan_out::Answers;
use self::fan_out::Retry;
pub use self::fetch::{AbortedTransaction, Fetched, Isolation};
pub use self::gaps::EmptyReply;
pub use self::group_list::GroupListing;
pub use self::group_offsets::{CommittedOffset, GroupOffsets};
pub use self::groups::{GroupDescription, GroupMember, GroupType};
pub use self::metadata::{BrokerMetadata, Metadata, PartitionMetadata, TopicMetadata};
pub use self::partitions::{ActiveProducer, EpochEnd, OffsetSpec};
pub use self::routes::CoordinatorKind;
pub use self::topics::NewTopic;
pub use self::users::ScramUsers;
use crate::relay::Relay;
use crate::{ClientConfig, ClientError, Connection};

/// A mistyped address should be reported soon, whatever the time-out of later calls.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(15);

/// How long one address is tried alone, before the next joins the race.
const CONNECT_STAGGER: Duration = Duration::from_millis(200);

/// Clones share connections and cached routes.
///
/// Every call retries what is retriable for `default.api.timeout.ms`, and then reports the last
/// cause. Calls about many things send one request per broker and return [`Answers`].
#[derive(Debug, Clone)]
pub struct Cluster {
    config: Arc<ClientConfig>,
    cache: Arc<Mutex<Cache>>,
    relay: Arc<OnceLock<Relay>>,
}

/// An entry is only a hint. A broker that is asked the wrong thing refuses, and the entry is
/// dropped.
#[derive(Debug, Default)]
struct Cache {
    connections: HashMap<String, Connection>,
    brokers: BTreeMap<NodeId, String>,
    leaders: HashMap<TopicPartition, NodeId>,
    coordinators: HashMap<String, String>,
    transaction_coordinators: HashMap<String, String>,
    /// The addresses that left a survey waiting and have not answered since, with the last try.
    silent: HashMap<String, Instant>,
}

impl Cluster {
    /// Connects only when a call needs it.
    pub fn new(config: ClientConfig) -> Self {
        Self { config: Arc::new(config), cache: Arc::default(), relay: Arc::default() }
    }

    /// Makes a client, and makes sure within 15 seconds that a broker answers.
    pub async fn connect(config: ClientConfig) -> Result<Self, ClientError> {
        let cluster = Self::new(config);
        let impatient = cluster.with_timeout(cluster.config.api_timeout.min(FIRST_CONTACT_TIMEOUT));
        impatient.metadata_for(&[]).await?;
        Ok(cluster)
    }

    /// The same cluster, with another limit on how long each call may take.
    pub fn with_timeout(&self, api_timeout: Duration) -> Self {
        let config = ClientConfig { api_timeout, ..(*self.config).clone() };
        Self { config: Arc::new(config), ..self.clone() }
    }

    pub fn config(&self) -> &ClientConfig {
        &self.config
    }

    /// The shared connection to an address. A long poll would hold up every other call on it, so
    /// open a [`Connection`] of your own for that.
    pub async fn connection(&self, address: &str) -> Result<Connection, ClientError> {
        let cached = self.cache.lock().connections.get(address).cloned();
        if let Some(connection) = cached.filter(|connection| !connection.is_closed()) {
            return Ok(connection);
        }
        let connection = Connection::connect(address, &self.config).await?;
        let connections = &mut self.cache.lock().connections;
        connections.retain(|_, connection| !connection.is_closed());
        connections.insert(address.to_owned(), connection.clone());
        Ok(connection)
    }

    /// An open connection if there is one, or else the first broker to answer.
    pub async fn any_connection(&self) -> Result<Connection, ClientError> {
        let mut addresses = self.config.bootstrap_servers.clone();
        {
            let cache = self.cache.lock();
            // The same broker serves call after call, unless it has fallen silent or has left.
            let is_member = |address: &String| cache.brokers.values().any(|it| it == address);
            let open = cache.connections.iter().filter(|(_, open)| !open.is_closed());
            let best = open.min_by_key(|&(address, _)| {
                let is_bootstrap = addresses.contains(address);
                (cache.silent.contains_key(address), !is_member(address), !is_bootstrap, address)
            });
            if let Some((_, open)) = best {
                return Ok(open.clone());
            }
            let bootstrap = &self.config.bootstrap_servers;
            addresses.extend(cache.brokers.values().filter(|a| !bootstrap.contains(a)).cloned());
        }
        let mut attempts = FuturesUnordered::new();
        for (place, address) in (0..).zip(addresses) {
            attempts.push(async move {
                tokio::time::sleep(CONNECT_STAGGER * u32::min(place, 10)).await;
                self.connection(&address).await
            });
        }
        let mut failure: Option<ClientError> = None;
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(connection) => return Ok(connection),
                // One broker that may yet come up makes the whole attempt worth repeating.
                Err(_) if failure.as_ref().is_some_and(ClientError::is_retriable) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| ClientError::protocol("the cluster", "it has no address")))
    }

    /// Sends a request that any broker can answer and that is safe to repeat. Only failures to
    /// get a reply are retried: error codes inside it are the caller's to read.
    pub async fn send<R: Request>(&self, request: &R) -> Result<R::Response, ClientError> {
        self.retrying(|| async { self.any_connection().await?.send(request).await }).await
    }

    /// Repeats `attempt` while it fails retriably and time is left.
    pub async fn retrying<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let mut retry = Retry::new(&self.config);
        let mut last_failure = None;
        loop {
            match retry.within(attempt()).await {
                Some(Err(error)) if retry.is_worthwhile(&error) => last_failure = Some(error),
                Some(outcome) => return outcome,
                None => break,
            }
            if !retry.pause().await {
                break;
            }
        }
        Err(last_failure.unwrap_or_else(|| self.timed_out(None)))
    }

    fn timed_out(&self, address: Option<&str>) -> ClientError {
        let address =
            address.map_or_else(|| self.config.bootstrap_servers.join(","), str::to_owned);
        ClientError::TimedOut { address, waited: self.config.api_timeout }
    }

    /// How long a broker may work on a request: short enough that its own answer arrives first.
    fn broker_timeout_ms(&self) -> i32 {
        let limit = self.config.request_timeout.min(self.config.api_timeout);
        i32::try_from(limit.as_millis() * 4 / 5).unwrap_or(i32::MAX)
    }
}

/// Nests per-partition entries under their topics, as requests do.
fn by_topic<'a, P, T>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
    entry: impl Fn(&TopicPartition) -> P,
    topic: impl Fn(TopicName, Vec<P>) -> T,
) -> Vec<T> {
    let mut topics = BTreeMap::<&str, Vec<P>>::new();
    for partition in partitions {
        topics.entry(&partition.topic).or_default().push(entry(partition));
    }
    topics.into_iter().map(|(name, entries)| topic(topic_name(name), entries)).collect()
}

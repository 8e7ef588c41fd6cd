//! One mirror's way to its source cluster.

pub(crate) mod attachment;
pub(crate) mod history;
mod late_fence;
pub(crate) mod limits;
pub(crate) mod old_format;
pub(crate) mod registry;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{
    ClientConfig, ClientError, Cluster, Connection, Fetched, Isolation, Metadata, Properties,
    ReplyBuffers,
};
use ferry_cluster::NodeIdentity;
use ferry_env::thread::DedicatedThread;
use ferry_env::{Lifetime, blocking, clock};
use ferry_metadata::config::list_items;
use ferry_metadata::records::Mirror;
use ferry_wire::mirror::{FailureKind, MirrorSetting};
use ferry_wire::{ApiError, Offset, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::MetadataRequest;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::limits::{FetchLimits, MirrorThrottle};
use self::old_format::{convert_old_formats, has_old_format};
use crate::channel::MirrorChannel;
use crate::protocol::calls::MirrorChange;
use crate::protocol::config::MirrorConfig;
use crate::protocol::failure::{Failure, Halt, cannot_follow};

/// How long a source that refuses connections is tried, so that a failover is not kept waiting.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(2);
/// How long a silent source is waited for after that.
const SILENCE_PATIENCE: Duration = Duration::from_secs(10);
/// Each call to a source that has answered may take this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const FROZEN_TOPICS: &str = "frozen.topics";
const ROUND_TRIP_PROBES: usize = 3;
/// A source is this near if no further probe could change anything.
const NEARBY: Duration = Duration::from_millis(1);
/// The largest batch that a Kafka broker takes by default: `socket.request.max.bytes`.
const MAX_BATCH_BYTES: usize = 100 << 20;

/// The source's metadata, and the errors of the topics that are missing from it.
pub(crate) type Survey = (Metadata, BTreeMap<String, ClientError>);

/// Fills in the `${...}` of a mirror's client settings, and refuses those that it may not have.
pub type ResolveSettings = dyn Fn(&mut Properties) -> Result<(), String> + Send + Sync;

pub(crate) struct SourceCluster {
    pub mirror: String,
    settings: Vec<MirrorSetting>,
    frozen: Mutex<BTreeSet<String>>,
    /// The mirror's settings, without its frozen topics: see [`Self::follow`].
    pub config: MirrorConfig,
    /// The client for all calls but fetches, whose long polls need connections of their own.
    pub cluster: Cluster,
    pub fetch_client: ClientConfig,
    /// The client that reads records a second time. A quota that this runs into must not hold up
    /// `cluster`.
    reader: Cluster,
    /// The way to this cluster's own nodes.
    pub channel: MirrorChannel,
    pub limits: Arc<FetchLimits>,
    retired: CancellationToken,
}

impl SourceCluster {
    fn new(
        mirror: &Mirror,
        resolve: &ResolveSettings,
        channel: MirrorChannel,
        limits: Arc<FetchLimits>,
    ) -> Result<Self, ApiError> {
        let settings: Vec<_> = lasting_settings(mirror).cloned().collect();
        let config = MirrorConfig::parse(&settings)?;
        let client = client_config(resolve, &mirror.name, &config)?;
        let mut fetch_client = client.clone();
        fetch_client.request_timeout = config.fetch.timeout;
        fetch_client.max_reply_bytes = config.fetch.response_max_bytes as usize + MAX_BATCH_BYTES;
        fetch_client.reply_buffers = Some(ReplyBuffers::default());
        Ok(Self {
            mirror: mirror.name.clone(),
            settings,
            frozen: frozen_topics(mirror).into(),
            config,
            cluster: Cluster::new(client),
            reader: Cluster::new(fetch_client.clone()),
            fetch_client,
            channel,
            limits,
            retired: CancellationToken::new(),
        })
    }

    /// Returns whether it can go on under the mirror's present settings. A cutover freezes topics
    /// just when the copy must not be interrupted. But a thaw must end any refresh that is under
    /// way, which may have read the fence.
    fn follow(&self, mirror: &Mirror) -> bool {
        let (mut before, now) = (self.frozen.lock(), frozen_topics(mirror));
        let can_go_on = before.is_subset(&now) && self.settings.iter().eq(lasting_settings(mirror));
        if can_go_on {
            *before = now;
        }
        can_go_on
    }

    /// Runs a task until other settings, or the mirror's deletion, retire this source.
    pub fn spawn(
        &self,
        lifetime: &Arc<Lifetime>,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        // It is boxed because each layer of a spawn copies the future on the stack.
        let task = self.retired.clone().run_until_cancelled_owned(Box::pin(task));
        lifetime.spawn_vital(name, async move { _ = task.await });
    }

    /// The throttle for one of a source broker's `fetchers`. It is `None` while there is no limit.
    pub fn throttle(&self, fetchers: i32) -> Option<MirrorThrottle> {
        MirrorThrottle::read(&self.channel, &self.limits, fetchers)
    }

    /// Returns fresh metadata of some topics or all, from the right cluster.
    pub async fn survey(&self, topics: Option<&[String]>) -> Result<Survey, Failure> {
        let survey = survey(&self.cluster, topics).await.map_err(|error| unavailable(&error))?;
        self.check_identity(&survey.0.cluster_id).await.map(|()| survey)
    }

    /// Reads outside the copy, with old messages converted as they are there. Returns `None` if the
    /// offset is outside the source's log.
    pub async fn read(
        &self,
        name: &TopicPartition,
        offset: Offset,
        max_bytes: i32,
        isolation: Isolation,
    ) -> Result<Option<Fetched>, Halt> {
        let fetched = self.reader.fetch(name, offset, max_bytes, isolation).await;
        match fetched {
            Ok(fetched) if has_old_format(&fetched.records) => {
                let old = fetched.records.clone();
                let (records, _) = blocking(move || convert_old_formats(&old)).await?;
                Ok(Some(Fetched { records, ..fetched }))
            }
            Ok(fetched) => Ok(Some(fetched)),
            Err(error) if error.kind() == Some(ResponseError::OffsetOutOfRange) => Ok(None),
            Err(error) => Err(Halt::Failed(unavailable(&error))),
        }
    }

    /// The quickest of a few small calls, since a busy source can seem far away.
    pub async fn round_trip(&self) -> Option<Duration> {
        let connection = self.cluster.any_connection().await.ok()?;
        let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
        let mut quickest = Duration::MAX;
        for _ in 0..ROUND_TRIP_PROBES {
            let asked = clock::instant();
            connection.send(&no_topics).await.ok()?;
            quickest = quickest.min(clock::since(asked));
            if quickest < NEARBY {
                break;
            }
        }
        Some(quickest)
    }

    /// A copy that has caught up has no use for the memory that its backlog took.
    pub fn release_reply_buffers(&self) {
        self.fetch_client.reply_buffers.iter().for_each(ReplyBuffers::release);
    }

    /// Opens a connection that belongs to `thread`. The inner error says that the address now
    /// belongs to another cluster.
    pub async fn connect_to_fetch(
        &self,
        thread: &DedicatedThread,
        address: &str,
    ) -> Result<Result<Connection, Failure>, ClientError> {
        let connection = thread.adopt(Connection::connect(address, &self.fetch_client)).await?;
        let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
        let cluster_id = connection.send(&no_topics).await?.cluster_id.unwrap_or_default();
        Ok(self.check_identity(&cluster_id).await.map(|()| connection))
    }

    /// Pins the first cluster that answers, and refuses any other.
    pub async fn check_identity(&self, found: &str) -> Result<(), Failure> {
        let local = |error: ApiError| Failure::new(FailureKind::Destination, error.message);
        let mut pinned = self
            .channel
            .metadata
            .image()
            .mirror(&self.mirror)
            .map_err(local)?
            .source_cluster_id
            .clone();
        check_cluster(&self.channel.identity, &self.config, pinned.as_deref(), found)?;
        if pinned.is_none() {
            let pin = self.channel.change(&self.mirror, MirrorChange::Pin(found.into()));
            pinned = pin.await.map_err(local)?.source_cluster_id;
        }
        check_cluster(&self.channel.identity, &self.config, pinned.as_deref(), found)
    }
}

fn frozen_topics(mirror: &Mirror) -> BTreeSet<String> {
    let lists = mirror.settings.iter().filter(|setting| setting.key == FROZEN_TOPICS);
    lists.flat_map(|setting| list_items(&setting.value)).map(str::to_owned).collect()
}

fn lasting_settings(mirror: &Mirror) -> impl Iterator<Item = &MirrorSetting> {
    mirror.settings.iter().filter(|setting| setting.key != FROZEN_TOPICS)
}

fn client_config(
    resolve: &ResolveSettings,
    mirror: &str,
    config: &MirrorConfig,
) -> Result<ClientConfig, ApiError> {
    let mut properties: Properties =
        config.client_settings().map(|(key, value)| (key.into(), value.into())).collect();
    properties.entry("client.id".into()).or_insert_with(|| format!("ferry-mirror-{mirror}"));
    let invalid = |problem| ApiError::new(ResponseError::InvalidConfig, format!("{problem}."));
    resolve(&mut properties).map_err(invalid)?;
    let mut client =
        ClientConfig::from_properties(&properties).map_err(|error| invalid(error.to_string()))?;
    client.api_timeout = CALL_TIMEOUT;
    Ok(client)
}

pub(crate) async fn survey(
    cluster: &Cluster,
    topics: Option<&[String]>,
) -> Result<Survey, ClientError> {
    let ask = || cluster.survey(topics);
    match cluster.with_timeout(REFUSAL_PATIENCE).retrying(ask).await {
        Err(ClientError::TimedOut { .. }) => {
            cluster.with_timeout(SILENCE_PATIENCE).retrying(ask).await
        }
        answer => answer,
    }
}

/// Refuses a cluster other than the pinned one, and this cluster itself.
pub(crate) fn check_cluster(
    own: &NodeIdentity,
    config: &MirrorConfig,
    pinned: Option<&str>,
    found: &str,
) -> Result<(), Failure> {
    let address = config.bootstrap_servers();
    let message = match pinned {
        _ if found.is_empty() => {
            let message = format!("{address} has not told its cluster id; is it still starting?");
            return Err(Failure::new(FailureKind::SourceUnavailable, message));
        }
        _ if found == &*own.cluster_id => format!(
            "{address} leads to this very cluster ({found}). Set bootstrap.servers to the source, \
             and check the source's advertised.listeners."
        ),
        Some(pinned) if pinned != found => format!(
            "{address} leads to cluster {found}, but the mirror's source is cluster {pinned}. \
             Bring that one back or alter bootstrap.servers, then recover the mirror."
        ),
        _ => return Ok(()),
    };
    Err(Failure::new(FailureKind::SourceClusterChanged, message))
}

pub(crate) fn unavailable(error: &ClientError) -> Failure {
    Failure::new(FailureKind::SourceUnavailable, format!("The source failed: {error}."))
}

/// A failure as an admin call reports it.
pub(crate) fn refusal(failure: Failure) -> ApiError {
    let kind = match failure.kind() {
        FailureKind::SourceClusterChanged => ResponseError::InconsistentClusterId,
        _ => ResponseError::BrokerNotAvailable,
    };
    ApiError::new(kind, failure.message())
}

/// Refuses a topic that has the name of the one we copied, but another id.
pub(crate) fn check_topic_id(
    ours: Option<TopicId>,
    metadata: &Metadata,
    name: &TopicPartition,
) -> Result<(), Halt> {
    match ours.zip(metadata.topics.get(&*name.topic).and_then(|topic| topic.id)) {
        Some((ours, theirs)) if ours != theirs => Err(cannot_follow(
            FailureKind::SourceTopicRecreated,
            format!("The source's topic was re-created: its id is {theirs}, not {ours}"),
        )),
        _ => Ok(()),
    }
}

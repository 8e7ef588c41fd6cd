//! One mirror's way to its source cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_client::{ClientConfig, ClientError, Cluster, Fetched, Isolation, Metadata, Properties};
use ferry_metadata::config::list_items;
use ferry_metadata::records::Mirror;
use ferry_mirror::calls::Change;
use ferry_mirror::{Failure, Halt, MirrorConfig, convert_old_formats, has_old_format};
use ferry_wire::mirror::{FailureKind, MirrorSetting};
use ferry_wire::{ApiError, Offset, TopicPartition};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::MetadataRequest;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::barrier::Barrier;
use super::calls;
use super::refresh::{self, Refresher};
use super::router::{Assignment, Queue, Router};
use crate::node::{Node, blocking};

/// How long a source that refuses connections is tried, so that a failover is not kept waiting.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(2);
/// How long a silent source is waited for after that.
const SILENCE_PATIENCE: Duration = Duration::from_secs(10);
/// For each call to a source that has answered.
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const FROZEN_TOPICS: &str = "frozen.topics";
const ROUND_TRIP_PROBES: usize = 3;
/// No further probe could change anything.
const NEARBY: Duration = Duration::from_millis(1);
/// The largest batch that a Kafka broker takes by default: `socket.request.max.bytes`.
const MAX_BATCH_BYTES: usize = 100 << 20;

/// The source's metadata, and the errors of the topics that are missing from it.
pub(super) type Survey = (Metadata, BTreeMap<String, ClientError>);

pub(super) struct Source {
    pub mirror: String,
    settings: Vec<MirrorSetting>,
    frozen: Mutex<BTreeSet<String>>,
    /// Has no frozen topics: see [`Self::follow`].
    pub config: MirrorConfig,
    /// For all but fetches, whose long polls need connections of their own.
    pub cluster: Cluster,
    pub fetch_client: ClientConfig,
    /// For reading records a second time. A quota that this runs into must not hold up `cluster`.
    reader: Cluster,
    /// The latest word of the source's brokers on the partitions that are fetched here.
    pub leaders: watch::Sender<Arc<Survey>>,
    pub refresher: Refresher,
    pub barrier: Barrier,
    /// Held from reading the source's ACLs to storing them, so that old ones never come back.
    pub acl_turn: tokio::sync::Mutex<()>,
    router: Queue,
    retired: CancellationToken,
}

impl Source {
    pub fn start(node: &Arc<Node>, mirror: &Mirror) -> Result<Arc<Self>, ApiError> {
        let settings: Vec<_> = lasting_settings(mirror).cloned().collect();
        let config = MirrorConfig::parse(&settings)?;
        let client = client_config(node, &mirror.name, &config)?;
        let mut fetch_client = client.clone();
        fetch_client.request_timeout = config.fetch.timeout;
        fetch_client.max_reply_bytes = config.fetch.response_max_bytes as usize + MAX_BATCH_BYTES;
        let (router, queue) = mpsc::unbounded_channel();
        let source = Arc::new(Self {
            mirror: mirror.name.clone(),
            settings,
            frozen: frozen_topics(mirror).into(),
            config,
            cluster: Cluster::new(client),
            reader: Cluster::new(fetch_client.clone()),
            fetch_client,
            leaders: watch::Sender::default(),
            refresher: Refresher::default(),
            barrier: Barrier::default(),
            acl_turn: Default::default(),
            router,
            retired: CancellationToken::new(),
        });
        let tasks = futures::future::join4(
            super::leaders::watch(node.clone(), source.clone()),
            super::acls::follow_starts(node.clone(), source.clone()),
            Router::run(node.clone(), source.clone(), queue),
            refresh::run(node.clone(), source.clone()),
        );
        // Boxed, since each layer of a spawn copies the future on the stack.
        let tasks = source.retired.clone().run_until_cancelled_owned(Box::pin(tasks));
        node.spawn_vital("a mirror", async move { _ = tasks.await });
        Ok(source)
    }

    /// Returns whether it can go on under the mirror's present settings. A cutover freezes topics
    /// just when the copy must not be interrupted. But a thaw must end any refresh that is under
    /// way, which may have read the fence.
    pub fn follow(&self, mirror: &Mirror) -> bool {
        let (mut before, now) = (self.frozen.lock(), frozen_topics(mirror));
        let can_go_on = before.is_subset(&now) && self.settings.iter().eq(lasting_settings(mirror));
        if can_go_on {
            *before = now;
        }
        can_go_on
    }

    /// Ends its tasks. The supervisor hands their partitions to the source that replaces it.
    pub fn retire(&self) {
        self.retired.cancel();
    }

    /// Has the partitions fetched from their leaders, wherever those are.
    pub fn fetch(&self, assignments: Vec<Assignment>) {
        // The queue closes only when the source is retired.
        let _ = self.router.send(assignments);
    }

    /// Fresh metadata of some topics or all, from the right cluster.
    pub async fn survey(
        &self,
        node: &Arc<Node>,
        topics: Option<&[String]>,
    ) -> Result<Survey, Failure> {
        let survey = survey(&self.cluster, topics).await.map_err(|error| unavailable(&error))?;
        self.check_identity(node, &survey.0.cluster_id).await.map(|()| survey)
    }

    /// Reads outside the copy, with old messages converted as they are there. `None` if the offset
    /// is outside the source's log.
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
            let asked = Instant::now();
            connection.send(&no_topics).await.ok()?;
            quickest = quickest.min(asked.elapsed());
            if quickest < NEARBY {
                break;
            }
        }
        Some(quickest)
    }

    /// Pins the first cluster that answers, and refuses any other.
    pub async fn check_identity(&self, node: &Arc<Node>, found: &str) -> Result<(), Failure> {
        let local = |error: ApiError| Failure::new(FailureKind::Destination, error.message);
        let mut pinned =
            node.metadata.image().mirror(&self.mirror).map_err(local)?.source_cluster_id.clone();
        check_cluster(node, &self.config, pinned.as_deref(), found)?;
        if pinned.is_none() {
            let pin = calls::change(node, &self.mirror, Change::Pin(found.into()));
            pinned = pin.await.map_err(local)?.source_cluster_id;
        }
        check_cluster(node, &self.config, pinned.as_deref(), found)
    }
}

fn frozen_topics(mirror: &Mirror) -> BTreeSet<String> {
    let lists = mirror.settings.iter().filter(|setting| setting.key == FROZEN_TOPICS);
    lists.flat_map(|setting| list_items(&setting.value)).map(str::to_owned).collect()
}

fn lasting_settings(mirror: &Mirror) -> impl Iterator<Item = &MirrorSetting> {
    mirror.settings.iter().filter(|setting| setting.key != FROZEN_TOPICS)
}

pub(super) fn client_config(
    node: &Node,
    mirror: &str,
    config: &MirrorConfig,
) -> Result<ClientConfig, ApiError> {
    let mut properties: Properties =
        config.client_settings().map(|(key, value)| (key.into(), value.into())).collect();
    properties.entry("client.id".into()).or_insert_with(|| format!("ferry-mirror-{mirror}"));
    let invalid = |problem| ApiError::new(ResponseError::InvalidConfig, format!("{problem}."));
    node.config.security.resolve_for_mirror(&mut properties).map_err(invalid)?;
    let mut client =
        ClientConfig::from_properties(&properties).map_err(|error| invalid(error.to_string()))?;
    client.api_timeout = CALL_TIMEOUT;
    Ok(client)
}

pub(super) async fn survey(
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
pub(super) fn check_cluster(
    node: &Node,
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
        _ if found == node.cluster_id => format!(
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

pub(super) fn unavailable(error: &ClientError) -> Failure {
    Failure::new(FailureKind::SourceUnavailable, format!("The source failed: {error}."))
}

/// A failure as an admin call reports it.
pub(super) fn refusal(failure: Failure) -> ApiError {
    let kind = match failure.kind() {
        FailureKind::SourceClusterChanged => ResponseError::InconsistentClusterId,
        _ => ResponseError::BrokerNotAvailable,
    };
    ApiError::new(kind, failure.message())
}

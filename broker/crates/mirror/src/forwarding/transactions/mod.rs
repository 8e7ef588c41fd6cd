//! Relays transactions to the source's coordinator.
//!
//! While a mirror forwards, the source gives out the producer id of every transactional id that is
//! new here, since an id may pass between a direct and a moved instance. This cluster's coordinator
//! notes each answer. A transaction then runs where its first topic or group lives, and an id that
//! has run one here stays here until its topic is forwarded.

mod calls;

use std::sync::Arc;
use std::time::Duration;

use ferry_client::CoordinatorKind;
use ferry_coordinator::Decision;
use ferry_coordinator::transaction::{
    Decided, Outcome, Producer, Relayed, RelayedEnd, TransactionMetadata, TransactionShard,
};
use ferry_env::clock;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_metadata::records::Switch;
use ferry_wire::clients::UseKind;
use ferry_wire::forwarding::SwitchPhase;
use ferry_wire::security::{Operation, ResourceType};
use ferry_wire::{ApiError, Now};
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

pub use self::calls::Addition;
use self::calls::{add_on_source, end_on_source, init_on_source, is_current, is_fenced};
use super::relay::{Relay, TRY_AGAIN, as_coordinator};
use super::session::MovedClient;
use super::{Forwarder, MAX_HOLD};
use crate::protocol::calls::ForwardingTask;
use crate::protocol::choice::{invalid, try_again};
use crate::source::SourceCluster;

const ENDING_PAUSE: Duration = Duration::from_millis(5);
const CHECKS_AT_ONCE: usize = 64;

/// The topics and groups of an addition, and whether they live on the source.
#[derive(Clone)]
struct Targets {
    topics: Vec<String>,
    groups: Vec<String>,
    is_group_on_source: bool,
}

enum AddRoute {
    Local,
    Source,
    /// The id lives here, and can go to the source only with its next producer.
    TooEarly,
    /// The call waits for an image that is newer than this.
    Hold(Arc<ClusterImage>),
}

fn is_involved(switch: &Switch, topics: &[String], groups: &[String]) -> bool {
    switch.is_last
        || topics.iter().any(|topic| switch.has_topic(topic))
        || groups.iter().any(|group| switch.has_group(group))
}

/// This runs on the id's shard, with the newest image. So a switch either holds the call, or finds
/// the transaction open.
fn route_addition(
    shard: &mut TransactionShard,
    image: Arc<ClusterImage>,
    (id, producer): (&str, Producer),
    Targets { topics, groups, is_group_on_source }: &Targets,
    now: Now,
) -> Decided<AddRoute> {
    let (Some(mirror), Some(entry)) = (image.forwarding_mirror(), shard.get(id)) else {
        return Ok(Decision::new(AddRoute::Local));
    };
    let forwarded = topics.iter().filter(|topic| image.is_forwarded(topic)).count();
    let needs_source = forwarded > 0 || *is_group_on_source;
    let Some(relayed) = &entry.relayed else {
        return Ok(match topics.iter().find(|topic| image.is_forwarded(topic)) {
            Some(topic) => shard.note_wanted_topic(id, topic, now).map(|()| AddRoute::TooEarly),
            None if needs_source => Decision::new(AddRoute::TooEarly),
            None => Decision::new(AddRoute::Local),
        });
    };
    let switch = &mirror.forwarding.switch;
    let has_used = is_involved(switch, &relayed.topics, &relayed.groups);
    let is_awaited = relayed.is_open && has_used;
    let is_holding = matches!(switch.phase, SwitchPhase::Draining | SwitchPhase::Holding);
    if is_holding && !is_awaited && (has_used || is_involved(switch, topics, groups)) {
        return Ok(Decision::new(AddRoute::Hold(image.clone())));
    }
    if !needs_source && !relayed.is_open {
        return Ok(Decision::new(AddRoute::Local));
    }
    if forwarded < topics.len() {
        return Err(refusal(
            id,
            "one transaction cannot span both clusters. Forward all of its topics.",
        )
        .into());
    }
    Ok(shard.open_relayed(id, producer, topics, groups, now)?.map(|()| AddRoute::Source))
}

fn refusal(id: &str, why: &str) -> ApiError {
    let message = format!("Transactional id {id:?} cannot go on: {why}");
    tracing::warn!("{message}");
    ApiError::new(ResponseError::PolicyViolation, message)
}

fn from_source(kind: ResponseError) -> ApiError {
    ApiError::new(kind, "The mirror's source refused, or did not answer.")
}

impl Forwarder {
    async fn transaction_relay<'a>(
        &'a self,
        source: Arc<SourceCluster>,
        client: MovedClient<'a>,
        id: &str,
    ) -> Result<Relay<'a>, ApiError> {
        let right = (Operation::Write, ResourceType::TransactionalId, id);
        let allowed = self.rights.check(&source, client, right).await;
        allowed.map_err(|error| ApiError { kind: as_coordinator(error.clone()), ..error })?;
        self.sessions.note_use(client, UseKind::Transaction, id);
        let (kind, key) = (CoordinatorKind::Transaction, id.to_owned());
        Ok(Relay { source, client: Some((&self.sessions, client)), kind, key })
    }

    /// Returns `None` if this cluster's coordinator is to answer. `current` is what a running
    /// producer says that it is.
    pub async fn init_producer(
        &self,
        client: MovedClient<'_>,
        id: &str,
        timeout_ms: i32,
        current: Option<Producer>,
    ) -> Result<Option<Producer>, ApiError> {
        let Some(source) = self.source_in(&self.image())? else { return Ok(None) };
        let known = self.transactions.describe(id).await?;
        let lives_here = known.as_ref().is_some_and(|entry| entry.relayed.is_none());
        let follows_its_topic = |entry: &TransactionMetadata| {
            entry.can_leave()
                && entry.last_topic.as_ref().is_some_and(|it| self.image().is_forwarded(it))
        };
        if lives_here && !(current.is_none() && known.as_ref().is_some_and(follows_its_topic)) {
            return Ok(None);
        }
        let relayed = async {
            let relay = self.transaction_relay(source, client, id).await?;
            init_on_source(&relay, timeout_ms, current, known.as_ref()).await.map_err(from_source)
        };
        let producer = match relayed.await {
            // It can still write to the topics that live here.
            Err(error)
                if error.kind == ResponseError::TransactionalIdAuthorizationFailed
                    && known.is_none() =>
            {
                return Ok(None);
            }
            relayed => relayed?,
        };
        let timeout = Duration::from_millis(timeout_ms.max(0).unsigned_abs().into());
        let note = move |shard: &mut TransactionShard, id: &str, _, now| {
            shard.note_relayed_init(id, producer, timeout, lives_here, now)
        };
        self.transactions.decide(id, note).await.map(|()| Some(producer))
    }

    /// Returns false if this cluster's coordinator is to answer. It waits while a switch holds the
    /// call.
    pub async fn add_to_transaction(
        &self,
        client: MovedClient<'_>,
        id: &str,
        producer: Producer,
        addition: Addition<'_>,
    ) -> Result<bool, ApiError> {
        let deadline = Instant::now() + MAX_HOLD;
        let source = loop {
            let image = self.image();
            let Some(source) = self.source_in(&image)? else { return Ok(false) };
            let (targets, metadata) =
                (self.targets(addition).await?, self.channel.metadata.clone());
            let route = move |shard: &mut TransactionShard, id: &str, _, now| {
                // The group may have moved since it was asked about.
                if metadata.image().end_offset() != image.end_offset() {
                    return Ok(Decision::new(AddRoute::Hold(image.clone())));
                }
                route_addition(shard, image.clone(), (id, producer), &targets, now)
            };
            match self.transactions.decide(id, route).await? {
                AddRoute::Local => return Ok(false),
                AddRoute::Source => break source,
                AddRoute::TooEarly => {
                    let why = "it lives here, and its topic or group on the source. Restart its producer.";
                    return Err(refusal(id, why));
                }
                AddRoute::Hold(image) if self.hold(&image, deadline).await => {}
                AddRoute::Hold(_) => return Err(from_source(TRY_AGAIN)),
            }
        };
        let relay = self.transaction_relay(source, client, id).await?;
        let added = add_on_source(&relay, producer, addition).await;
        if added.is_err_and(is_fenced) {
            self.close(id, producer, RelayedEnd::Fenced).await?;
        }
        added.map(|()| true).map_err(from_source)
    }

    async fn targets(&self, addition: Addition<'_>) -> Result<Targets, ApiError> {
        let mut targets =
            Targets { topics: Vec::new(), groups: Vec::new(), is_group_on_source: false };
        match addition {
            Addition::Partitions(partitions) => {
                targets.topics.extend(partitions.iter().map(|it| it.topic.to_string()));
                targets.topics.dedup();
            }
            Addition::Group(group) => {
                let task = ForwardingTask::LocateGroup(group.into());
                let located = self.ask_coordinator(OFFSETS_TOPIC, group, task).await;
                let located = located.map_err(|error| ApiError { kind: TRY_AGAIN, ..error })?;
                targets.is_group_on_source = located.is_on_source;
                targets.groups.push(group.into());
            }
        }
        Ok(targets)
    }

    /// Returns false if this cluster's coordinator is to answer.
    pub async fn end_transaction(
        &self,
        client: MovedClient<'_>,
        id: &str,
        producer: Producer,
        outcome: Outcome,
    ) -> Result<bool, ApiError> {
        let Some(source) = self.source_in(&self.image())? else { return Ok(false) };
        let Some(known) = self.transactions.describe(id).await? else {
            // A direct instance began it, and has handed it on, as Flink does in a savepoint.
            let relay = self.transaction_relay(source, client, id).await?;
            let ended = end_on_source(&relay, producer, outcome).await;
            return ended.map(|()| true).map_err(from_source);
        };
        if known.producer != producer || !known.relayed.is_some_and(|relayed| relayed.is_open) {
            return Ok(false);
        }
        let relay = self.transaction_relay(source, client, id).await?;
        let ended = end_on_source(&relay, producer, outcome).await;
        match ended {
            Ok(()) => self.close(id, producer, RelayedEnd::Ended(outcome)).await?,
            Err(ResponseError::InvalidTxnState) => {
                self.close(id, producer, RelayedEnd::NoneOpen).await?;
            }
            Err(error) if is_fenced(error) => self.close(id, producer, RelayedEnd::Fenced).await?,
            Err(_) => {}
        }
        ended.map(|()| true).map_err(from_source)
    }

    async fn close(&self, id: &str, producer: Producer, end: RelayedEnd) -> Result<(), ApiError> {
        let close = move |shard: &mut TransactionShard, id: &str, _, now| {
            Ok(shard.close_relayed(id, producer, end, now))
        };
        self.transactions.decide(id, close).await
    }

    /// Waits until each of the switch's ids that this broker coordinates has no transaction and no
    /// unwritten marker on the source, and finds out which of them have been fenced there.
    pub(super) async fn end_transactions(
        &self,
        source: &Arc<SourceCluster>,
        switch: &Switch,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        let (image, owned) = (self.image(), switch.clone());
        let involved = move |id: &str, entry: &TransactionMetadata| {
            let relayed = entry.relayed.as_ref()?;
            is_involved(&owned, &relayed.topics, &relayed.groups)
                .then(|| (id.to_owned(), relayed.clone()))
        };
        // A read passes through the shard after every call that has missed the switch.
        let ids = self.transactions.list(involved).await?;
        for (id, Relayed { topics, groups, .. }) in ids.iter().filter(|_| !switch.is_last) {
            let topic = topics.iter().find(|it| image.is_forwarded(it) && !switch.has_topic(it));
            if let Some(left) = topic.or(groups.iter().find(|it| !switch.has_group(it))) {
                return Err(invalid(format!(
                    "Transactional id {id:?} also uses {left:?}, which would stay on the source. \
                     Switch all its topics, and those that its groups read, at once: give them \
                     to kafka-cluster-mirrors --promote --topics, and then run each of their waves."
                )));
            }
        }
        let settling = Vec::from_iter(ids.iter().map(|(id, _)| self.settle(source, id, deadline)));
        stream::iter(settling).buffer_unordered(CHECKS_AT_ONCE).try_collect().await
    }

    async fn settle(
        &self,
        source: &Arc<SourceCluster>,
        id: &str,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        let (source, kind) = (source.clone(), CoordinatorKind::Transaction);
        let relay = Relay { source, client: None, kind, key: id.to_owned() };
        loop {
            let Some(entry) = self.transactions.describe(id).await? else { return Ok(()) };
            let Some(relayed) = &entry.relayed else { return Ok(()) };
            // The source would abort such a transaction too, and its producer may be gone.
            let is_overdue = relayed.is_open && clock::wall().since(entry.started) > entry.timeout;
            if !relayed.is_open || is_overdue {
                match is_current(&relay, &entry).await {
                    Ok(true) if !is_overdue => return Ok(()),
                    Ok(true) => self.close(id, entry.producer, RelayedEnd::Fenced).await?,
                    Ok(false) => return self.close(id, entry.producer, RelayedEnd::Fenced).await,
                    Err(ResponseError::ConcurrentTransactions) => {}
                    Err(error) => return Err(try_again(from_source(error).to_string())),
                }
            }
            if Instant::now() > deadline {
                return Err(try_again(format!("The transaction of {id:?} has not ended.")));
            }
            sleep(ENDING_PAUSE).await;
        }
    }
}

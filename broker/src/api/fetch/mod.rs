//! Fetch.

mod follower;
mod old_clients;
mod read;
mod read_ahead;
mod read_replica;
mod response;
mod session;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::blocking;
use ferry_log::Isolation;
use ferry_metadata::config::keys;
use ferry_replica::{ReplicaManager, ThrottleSide};
use ferry_wire::TopicPartition;
use ferry_wire::clients::UseKind;
use ferry_wire::security::{Operation, QuotaKind};
use ferry_wire::synchronous::SYNC_FETCH_TAG;
use futures::future::select_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use tokio::time::{Instant, timeout_at};

pub(crate) use session::FetchSessions;

use super::{Context, RawHandler, Reply, RequestError, Services, millis, timed};
use crate::api::access::On;
use follower::Follower;
use read::{FetchTarget, FetchedPartition, Query};
use response::Response;
use session::{TopicKey, Wanted};

const FIRST_WITH_TOPIC_IDS: i16 = 13;
const FIRST_WITH_ZSTD: i16 = 10;
/// A client that has gone away is noticed only when its answer is sent.
const MAX_WAIT: Duration = Duration::from_secs(300);

/// The isolation level of a client's request.
pub(super) fn isolation(level: i8) -> Isolation {
    if level == 1 { Isolation::Committed } else { Isolation::HighWatermark }
}

impl RawHandler for FetchRequest {
    async fn reply(self, context: Context) -> Result<Reply, RequestError> {
        let is_consumer = Follower::of(&self).is_none();
        let (response, busy) = timed(pin!(fetch(&context, self))).await;
        let mut response = response
            .unwrap_or_else(|error| Response { error_code: error.code(), ..Response::default() });
        if is_consumer {
            let bytes: usize = response.partitions.iter().map(|(_, _, found)| found.size()).sum();
            let owed =
                context.charge(QuotaKind::Fetch, bytes as f64).max(context.charge_time(busy));
            response.throttle_time_ms = response.throttle_time_ms.max(owed);
        }
        Ok(Reply::Now(response.encode(context.version, context.correlation_id)?))
    }
}

async fn fetch(context: &Context, request: FetchRequest) -> Result<Response, ResponseError> {
    let (services, settings) = (&context.services, &context.services.settings);
    let slots = settings.get(keys::MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS);
    let mut plan = services.broker.fetch_sessions.plan(
        &request,
        context.version >= FIRST_WITH_TOPIC_IDS,
        slots,
    )?;
    let follower = Follower::of(&request);
    let may_follow = follower.map(|_| context.check(Operation::ClusterAction, On::Cluster).is_ok());
    // A client that is over its quota must gain nothing by connecting anew.
    let is_in_debt = follower.is_none() && context.charge(QuotaKind::Fetch, 0.0) > 0;
    let reads_nearby = follower.is_none() && read_replica::is_on(context, &request.rack_id);
    let targets = plan.wanted.iter().map(|wanted| {
        let mut target = target(&services.broker.replicas, wanted, follower);
        target.held_back |= is_in_debt;
        if reads_nearby {
            read_replica::select(context, &request.rack_id, &mut target);
        }
        let allowed = match may_follow {
            Some(true) => Ok(()),
            Some(false) => Err(ResponseError::TopicAuthorizationFailed),
            None => check_topic(context, &wanted.topic),
        };
        FetchTarget { partition: allowed.and(target.partition), ..target }
    });
    let mut query = Query {
        targets: targets.collect(),
        follower: follower.map(|follower| follower.id),
        isolation: follower.map_or(isolation(request.isolation_level), |_| Isolation::LogEnd),
        is_sync_mirror: follower.is_none()
            && request.unknown_tagged_fields.contains_key(&SYNC_FETCH_TAG)
            && context.allows(Operation::Alter, On::Cluster),
        max_bytes: request.max_bytes.clamp(0, settings.get(keys::FETCH_MAX_BYTES)) as usize,
        zstd_allowed: context.version >= FIRST_WITH_ZSTD,
        is_simple_client: follower.is_none() && may_be_simple_client(&request, context.version),
    };
    if let Some(follower) = follower {
        follower.report(&services.broker.replicas, &mut query).await;
    } else {
        note_uses(context, &query.targets);
        await_copies(services, &mut query.targets).await;
    }
    if let Some(read_ahead) = &plan.read_ahead {
        let targets = query.targets.iter_mut();
        let slots = targets.filter_map(|it| Some((it.partition.as_ref().ok()?, &mut it.checked)));
        read_ahead.hand_out(slots).await;
    }
    let query = Arc::new(query);
    let min_bytes =
        if is_in_debt { 0 } else { query.max_bytes.min(request.min_bytes.max(0) as usize) };
    let found = wait_for_data(
        query.clone(),
        min_bytes,
        Instant::now() + millis(request.max_wait_ms).min(MAX_WAIT),
    )
    .await;
    if let Some(read_ahead) = &plan.read_ahead {
        let served = query.targets.iter().zip(&found);
        read_ahead
            .start(served.filter_map(|(target, found)| target.read_after(found)), query.isolation);
    }
    for (target, found) in query.targets.iter().zip(&found) {
        if target.is_throttled {
            services.broker.replicas.throttles.record(ThrottleSide::Leader, found.size());
        }
    }

    // The reply shows a throttle even if the debt is paid by now, since a mirror must not take
    // records held back for a gap.
    let throttle_time_ms = is_in_debt.into();
    let mut response =
        Response { session_id: plan.session_id, throttle_time_ms, ..Response::default() };
    let mut served = Vec::new();
    for (mut wanted, found) in std::mem::take(&mut plan.wanted).into_iter().zip(found) {
        let has_records = found.size() > 0;
        let unchanged = wanted.reported.is_some() && wanted.reported == found.offsets;
        wanted.reported = found.offsets.filter(|_| found.error.is_none());
        if has_records || found.is_final() || !unchanged {
            response.partitions.push((wanted.topic.clone(), wanted.index, found));
        }
        // Those that got data go last, so that the others come first when the response is full.
        if has_records { &mut served } else { &mut plan.wanted }.push(wanted);
    }
    plan.wanted.append(&mut served);
    services.broker.fetch_sessions.keep(plan);
    Ok(response)
}

fn note_uses(context: &Context, targets: &[FetchTarget]) {
    let served = targets.iter().filter_map(|target| target.partition.as_ref().ok());
    let mut previous = "";
    let topics = served.map(|partition| &*partition.name().topic);
    let topics = topics.filter(|topic| std::mem::replace(&mut previous, topic) != *topic);
    context.services.clients.note_uses(&context.peer, UseKind::Fetch, topics);
}

/// Returns whether the client may be one that cannot step over empty or unknown batches, such as
/// kafka-python up to 2.0 and kafka-go's `Reader`. They stop at version 10 and use no session.
/// Other clients get every batch, because they reach a log's end only by stepping over its last.
fn may_be_simple_client(request: &FetchRequest, version: i16) -> bool {
    version <= FIRST_WITH_ZSTD && request.session_epoch < 0
}

/// Makes an empty poll of each fetch that has come from a mirror's source ahead of the copy.
async fn await_copies(services: &Arc<Services>, targets: &mut [FetchTarget]) {
    let ahead = targets.iter_mut().filter_map(|target| {
        let fetch = (target.trailing_copy()?.name().clone(), target.wanted.offset);
        Some((target, fetch))
    });
    let (targets, fetches): (Vec<_>, Vec<_>) = ahead.unzip();
    if fetches.is_empty() {
        return;
    }
    for (target, may_come) in
        targets.into_iter().zip(services.broker.mirroring.barrier.may_come(&fetches).await)
    {
        target.awaits_copy = may_come;
    }
}

fn check_topic(context: &Context, topic: &TopicKey) -> Result<(), ResponseError> {
    let check =
        |name: &str| context.check(Operation::Read, On::Topic(name)).map_err(|error| error.kind);
    let image = context.services.metadata.image();
    match topic {
        TopicKey::Name(name) => check(name),
        TopicKey::Id(id) => {
            check(&image.topic_by_id(*id).ok_or(ResponseError::UnknownTopicId)?.name)
        }
    }
}

fn target(replicas: &ReplicaManager, wanted: &Wanted, follower: Option<Follower>) -> FetchTarget {
    let partition = match &wanted.topic {
        TopicKey::Name(name) => replicas.leader(&TopicPartition::new(name.clone(), wanted.index)),
        TopicKey::Id(id) => replicas.leader_by_id(*id, wanted.index),
    };
    let throttles = &replicas.throttles;
    let is_throttled =
        follower.zip(partition.as_ref().ok()).is_some_and(|(follower, partition)| {
            throttles.applies(ThrottleSide::Leader, partition.name(), follower.id)
        });
    FetchTarget {
        partition: partition.map_err(|error| error.kind),
        wanted: wanted.clone(),
        is_throttled,
        held_back: is_throttled && throttles.is_exceeded(ThrottleSide::Leader),
        read_replica: None,
        is_followed: false,
        awaits_copy: false,
        held_end: None,
        checked: None,
    }
}

async fn wait_for_data(
    query: Arc<Query>,
    min_bytes: usize,
    deadline: Instant,
) -> Vec<FetchedPartition> {
    loop {
        let partitions = query.targets.iter().filter_map(|target| target.partition.as_ref().ok());
        let changes: Vec<_> = partitions.map(|partition| Box::pin(partition.changed())).collect();
        let found = match query.read(false) {
            Some(found) => found,
            None => {
                let query = query.clone();
                blocking(move || query.read(true).unwrap_or_default()).await
            }
        };
        let enough = found.iter().map(FetchedPartition::size).sum::<usize>() >= min_bytes
            || found.iter().any(|found| found.is_final() || found.has_more);
        if enough || changes.is_empty() || timeout_at(deadline, select_all(changes)).await.is_err()
        {
            return found;
        }
    }
}

//! Follows all of the source's coordinators through one term.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferry_client::Metadata;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_wire::synchronous::PartitionId;
use ferry_wire::{ApiError, LeaderEpoch, Offset};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::CommitStatus;
use super::reader::{Ending, LogReader, Shared, SourceLog};
use super::store::CommitStore;
use crate::coordinator::ClusterMirrorCoordinator;
use crate::source::{SourceCluster, refusal, unavailable};

/// The source is asked this often whether the term is still on, and who leads its logs.
const INTERVAL: Duration = Duration::from_secs(1);
/// A copy that has not become synchronous in this time is begun again, well before the source drops
/// the tombstones and markers that it has yet to read.
const MAX_CATCH_UP_TIME: Duration = Duration::from_hours(6);

/// The logs that have a leader, by its address.
type Routes = BTreeMap<String, Vec<SourceLog>>;

/// Returns only if this cluster cannot store what it reads.
pub(super) async fn follow(
    coordinator: &ClusterMirrorCoordinator,
    source: &SourceCluster,
    term: Offset,
    status: &CommitStatus,
) -> Result<(), ApiError> {
    let keep_attached = async {
        loop {
            let is_attached = status.note("attach", source.attach(term, Vec::new()).await);
            sleep(if is_attached.is_some() { INTERVAL } else { source.config.fetch.backoff }).await;
        }
    };
    let keep_copying = async {
        let mut may_keep = true;
        loop {
            *status.synchronous.lock() = None;
            let mut store = CommitStore::new(&coordinator.states, &source.mirror, term);
            let since = store.open(may_keep).await?;
            *status.synchronous.lock() = since.map(|since| (term, since));
            status.note("store commits", Ok(()));
            let (progress, trouble) = Default::default();
            match copy(&Shared { source, status, store, progress: Arc::new(progress), trouble })
                .await
            {
                Ending::Unstored(error) => return Err(error),
                Ending::Outdated => may_keep = false,
            }
        }
    };
    tokio::select! {
        failed = keep_copying => failed,
        never = keep_attached => never,
    }
}

async fn copy(shared: &Shared<'_>) -> Ending {
    let (sender, mut routes) = watch::channel(Routes::new());
    let keep_reading = async {
        loop {
            let current = routes.borrow_and_update().clone();
            let read = |(address, logs)| LogReader::run(shared, address, logs);
            let mut readers = FuturesUnordered::from_iter(current.into_iter().map(read));
            tokio::select! {
                Some(ending) = readers.next() => return ending,
                _ = routes.changed() => {}
            }
            shared.status.errors.lock().retain(|task, _| !task.starts_with(LogReader::TASK));
        }
    };
    let keep_routing = async {
        loop {
            if let Some(new) = shared.status.note("find the coordinators", route(shared).await) {
                sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
            } else {
                shared.trouble.notify_one();
            }
            sleep(shared.source.config.fetch.backoff).await;
            let _either = timeout(INTERVAL, shared.trouble.notified()).await;
        }
    };
    let too_slow = async {
        sleep(MAX_CATCH_UP_TIME).await;
        while shared.status.synchronous_since(shared.store.term).is_some() {
            sleep(MAX_CATCH_UP_TIME).await;
        }
        Ending::Outdated
    };
    tokio::select! {
        ending = keep_reading => ending,
        ending = too_slow => ending,
        never = keep_routing => never,
    }
}

async fn route(shared: &Shared<'_>) -> Result<Routes, ApiError> {
    let topics = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].map(String::from);
    let (metadata, errors) = shared.source.survey(Some(&topics)).await.map_err(refusal)?;
    errors.values().try_for_each(|error| Err(refusal(unavailable(error))))?;
    let names = Vec::from_iter(topics.iter().flat_map(|topic| metadata.partitions_of(topic)));
    shared.progress.lock().log_count = names.len();
    let Metadata { brokers, topics, .. } = &metadata;
    let mut routes = Routes::new();
    for name in names {
        let found = metadata.partition(&name).and_then(|partition| {
            let id = PartitionId { topic_id: topics[&*name.topic].id?, partition: name.partition };
            let epoch = partition.leader_epoch.unwrap_or(LeaderEpoch::NONE);
            Some((brokers.get(&partition.leader?)?, SourceLog { name: name.clone(), id, epoch }))
        });
        match found {
            Some((leader, log)) => routes.entry(leader.address.clone()).or_default().push(log),
            None => shared.trouble.notify_one(),
        }
    }
    Ok(routes)
}

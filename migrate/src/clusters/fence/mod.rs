//! Stops writes to a cluster's topics in a way that can be undone exactly.
//!
//! The order is always: [`plan`], write the plan in the journal, [`raise`], [`await_stillness`].

mod acls;
mod size_limit;
mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::clients::BlockingClients;
use super::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Fence};
use crate::judge::fence::no_authorizer;
use crate::judge::{Topics, partitions_of};
use crate::playbook::{FenceMethod, FenceOptions};
use crate::words;

pub use status::{ExpectedFences, Fences, Gaps, of};

const RECENT_WRITES: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Adds to `fence` what it takes to cover `topics`, and says which method that is.
pub async fn plan(
    cluster: &Cluster,
    topics: &Topics,
    options: &FenceOptions,
    fence: &mut Fence,
) -> Result<FenceMethod> {
    match options.method {
        FenceMethod::Watch => Ok(FenceMethod::Watch),
        FenceMethod::SizeLimit => {
            size_limit::plan(cluster, topics, fence).await.map(|()| FenceMethod::SizeLimit)
        }
        FenceMethod::Auto | FenceMethod::Acls => match cluster.acls().await? {
            Some(existing) => {
                acls::plan(cluster, topics, &existing, options, fence).await?;
                Ok(FenceMethod::Acls)
            }
            None if options.method == FenceMethod::Auto => Ok(FenceMethod::Watch),
            None => Err(no_authorizer(cluster.side)),
        },
    }
}

/// Returns once every broker applies the fence.
pub async fn raise(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    acls::raise(cluster, fence, timeout).await?;
    size_limit::raise(cluster, fence, timeout).await
}

/// Returns once no broker applies the fence.
pub async fn lift(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    acls::lift(cluster, fence, timeout).await?;
    size_limit::lift(cluster, fence, timeout).await
}

/// The topics of `fence` that it does not cover now, since it was never raised or has been lifted.
pub async fn gaps(cluster: &Cluster, fence: &Fence) -> Result<Vec<String>> {
    let existing = cluster.topics().await?;
    let mut gaps = acls::gaps(cluster, fence).await?;
    gaps.extend(size_limit::gaps(cluster, fence, &existing).await?);
    Ok(gaps)
}

/// Waits until no partition has grown for `quiet_for`, and returns how many there are.
pub async fn await_stillness(
    cluster: &Cluster,
    topics: &Topics,
    fence: &Fence,
    options: &FenceOptions,
) -> Result<usize> {
    let partitions: Vec<_> = partitions_of(topics).collect();
    let mut earlier = cluster.bounds(&partitions).await?;
    let began = Instant::now();
    let mut quiet_since = Instant::now();
    // A slow writer is missing from most single looks.
    let mut writes = BTreeMap::new();
    let mut blocking = BlockingClients::new(cluster);
    loop {
        sleep(options.quiet_for.saturating_sub(quiet_since.elapsed()).min(POLL_INTERVAL)).await;
        let asked = Instant::now();
        let now = cluster.bounds(&partitions).await?;
        let grown = growth(&earlier, &now, "is still being written");
        if !grown.is_empty() {
            blocking.note(&grown);
            earlier = now;
            writes.retain(|_, (_, then)| asked - *then < RECENT_WRITES);
            writes.extend(grown.into_iter().map(|it| (it.topic_partition(), (it, asked))));
            quiet_since = Instant::now();
        } else if asked - quiet_since >= options.quiet_for {
            size_limit::await_replication(cluster, fence, options.timeout).await?;
            return Ok(partitions.len());
        }
        if began.elapsed() > options.timeout && !writes.is_empty() {
            let side = cluster.side;
            let waited = words::duration(options.timeout);
            let message = format!("the {side} still takes writes after {waited}");
            let remedy = if fence.is_empty() {
                "Nothing fences it, so stop its producers."
            } else {
                "Stop its producers. Super users pass any ACL, and the smallest records pass a \
                 size limit."
            };
            return Err(Failure::found(message)
                .findings(blocking.named(writes.into_values().map(|it| it.0).collect()).await)
                .remedy(remedy));
        }
    }
}

/// Says `what` of each partition that has taken a write, at where it ended before.
pub fn growth(then: &ByPartition<Bounds>, now: &ByPartition<Bounds>, what: &str) -> Vec<Finding> {
    let grown = now.iter().filter(|(partition, it)| it.written != then[*partition].written);
    grown.map(|(partition, _)| Finding::at(partition, then[partition].written, what)).collect()
}

/// Repeats `look` until it finds nothing, and otherwise fails with what it last found.
async fn until_none(
    goal: &str,
    timeout: Duration,
    look: impl AsyncFn() -> Result<Vec<Finding>>,
) -> Result<()> {
    let deadline = Instant::now() + timeout;
    loop {
        let found = look().await?;
        if found.is_empty() {
            return Ok(());
        }
        if Instant::now() > deadline {
            let message = format!("timed out after {} waiting {goal}", words::duration(timeout));
            return Err(Failure::unfinished(message).findings(found));
        }
        sleep(POLL_INTERVAL).await;
    }
}

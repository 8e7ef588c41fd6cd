//! Stops writes to a cluster's topics in a way that can be undone exactly.
//!
//! The order is always: [`plan`], write the plan in the journal, [`raise`], [`await_stillness`].

mod planning;
mod status;

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_mirror::fence::{self, FenceError, LIMIT, LIMIT_CONFIG, Laggard, denial};
use tokio::time::{Instant, sleep};

use super::clients::BlockingClients;
use super::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, Fence};
use crate::judge::{Topics, partitions_of, value};
use crate::playbook::FenceOptions;
use crate::words;

pub use planning::plan;
pub use status::{ExpectedFences, Fences, Gaps, of};

const RECENT_WRITES: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns once every broker applies the fence.
pub async fn raise(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    let raised = fence::raise(&cluster.client, &fence.by_topic(), timeout).await;
    raised.map_err(|error| failure(cluster, error, timeout))
}

/// Returns once no broker applies the fence.
pub async fn lift(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    let lifted = fence::lift(&cluster.client, &fence.by_topic(), timeout).await;
    lifted.map_err(|error| failure(cluster, error, timeout))
}

/// The topics of `fence` that it does not cover now, since it was never raised or has been lifted.
pub async fn gaps(cluster: &Cluster, fence: &Fence) -> Result<Vec<String>> {
    let existing = cluster.topics().await?;
    let mut gaps = Vec::new();
    if !fence.denied.is_empty() {
        let acls = cluster.acls().await?.unwrap_or_default();
        gaps.extend(fence.denied.iter().filter(|topic| !acls.contains(&denial(topic))).cloned());
    }
    let limited = fence.limited.keys().filter(|topic| existing.contains_key(*topic));
    let configs = cluster.topic_configs(limited).await?.into_iter();
    gaps.extend(configs.filter(|(_, it)| value(it, LIMIT_CONFIG) != Some(LIMIT)).map(|it| it.0));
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
            await_replication(cluster, fence, options.timeout).await?;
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

/// A follower obeys a size limit too, so one that was behind when it came is stuck.
async fn await_replication(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    while !fence.limited.is_empty() {
        let behind = planning::lagging_followers(cluster, fence.limited.keys()).await?;
        if behind.is_empty() {
            break;
        }
        if Instant::now() > deadline {
            return Err(timed_out("for followers to catch up under the size limit", timeout)
                .findings(behind)
                .remedy("Lift the fence, then restart those followers' brokers."));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

fn timed_out(goal: &str, timeout: Duration) -> Failure {
    Failure::unfinished(format!("timed out after {} waiting {goal}", words::duration(timeout)))
}

pub fn failure(cluster: &Cluster, error: FenceError, timeout: Duration) -> Failure {
    match error {
        FenceError::Client(error) => cluster.failure(error),
        FenceError::OthersFence(_) => Failure::found(error)
            .remedy(format!("Roll that run back, or restore its {LIMIT_CONFIG} by hand.")),
        FenceError::TimedOut { goal, laggards } => {
            let findings = laggards.into_iter().map(|Laggard { topic, what }| match topic {
                Some(topic) => Finding::of_topic(&topic, what),
                None => Finding::new(what),
            });
            timed_out(goal, timeout).findings(findings.collect())
        }
    }
}

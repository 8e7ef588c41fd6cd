//! Stops writes to a cluster's topics in a way that can be undone exactly.
//!
//! The order is always: [`plan`], write the plan in the journal, [`raise`], [`await_stillness`].

mod acls;
mod size_limit;

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::clients::Holders;
use crate::failure::{Failure, Finding, Result};
use crate::journal::{Bounds, ByPartition, Fence};
use crate::playbook::{FenceMethod, FenceOptions};
use crate::report::words;
use crate::site::{Site, Topics, partitions_of};
pub use acls::{
    OPEN_BY_DEFAULT, PROBE, acls_of, is_fence, is_grant, is_open_to_all, is_probe,
    of_other_migrations, unprotected,
};
pub use size_limit::{LIMIT, LIMIT_CONFIG, RISKS as SIZE_LIMIT_RISKS};

const RECENT_WRITES: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Adds to `fence` what it takes to cover `topics`, and says which method that is.
pub async fn plan(
    site: &Site,
    topics: &Topics,
    options: &FenceOptions,
    fence: &mut Fence,
) -> Result<FenceMethod> {
    match options.method {
        FenceMethod::Watch => Ok(FenceMethod::Watch),
        FenceMethod::SizeLimit => {
            size_limit::plan(site, topics, fence).await.map(|()| FenceMethod::SizeLimit)
        }
        FenceMethod::Auto | FenceMethod::Acls => match site.acls().await? {
            Some(existing) => {
                acls::plan(site, topics, &existing, options, fence).await?;
                Ok(FenceMethod::Acls)
            }
            None if options.method == FenceMethod::Auto => Ok(FenceMethod::Watch),
            None => Err(no_authorizer(site)),
        },
    }
}

pub fn no_authorizer(site: &Site) -> Failure {
    Failure::found(format!("the {} has no authorizer, so ACLs cannot fence it", site.side))
        .remedy("Use `method: watch` or `method: size_limit`.")
}

/// Returns once every broker applies the fence.
pub async fn raise(site: &Site, fence: &Fence, timeout: Duration) -> Result<()> {
    acls::raise(site, fence, timeout).await?;
    size_limit::raise(site, fence, timeout).await
}

/// Returns once no broker applies the fence.
pub async fn lift(site: &Site, fence: &Fence, timeout: Duration) -> Result<()> {
    acls::lift(site, fence, timeout).await?;
    size_limit::lift(site, fence, timeout).await
}

/// The topics of `fence` that it does not cover now, since it was never raised or has been lifted.
pub async fn gaps(site: &Site, fence: &Fence) -> Result<Vec<String>> {
    let existing = site.topics().await?;
    let mut gaps = acls::gaps(site, fence).await?;
    gaps.extend(size_limit::gaps(site, fence, &existing).await?);
    Ok(gaps)
}

/// Waits until no partition has grown for `quiet_for`, and returns how many there are.
pub async fn await_stillness(
    site: &Site,
    topics: &Topics,
    fence: &Fence,
    options: &FenceOptions,
) -> Result<usize> {
    let places: Vec<_> = partitions_of(topics).collect();
    let mut earlier = site.bounds(&places).await?;
    let (began, mut quiet_since) = (Instant::now(), Instant::now());
    // A slow writer is missing from most single looks.
    let mut writes = BTreeMap::new();
    let mut holders = Holders::new(site);
    loop {
        sleep(options.quiet_for.saturating_sub(quiet_since.elapsed()).min(POLL_INTERVAL)).await;
        let asked = Instant::now();
        let now = site.bounds(&places).await?;
        let grown = growth(&earlier, &now, "is still being written");
        if !grown.is_empty() {
            holders.note(&grown);
            earlier = now;
            writes.retain(|_, (_, then)| asked - *then < RECENT_WRITES);
            writes.extend(grown.into_iter().map(|it| (it.place(), (it, asked))));
            quiet_since = Instant::now();
        } else if asked - quiet_since >= options.quiet_for {
            size_limit::await_replication(site, fence, options.timeout).await?;
            return Ok(places.len());
        }
        if began.elapsed() > options.timeout && !writes.is_empty() {
            let (side, waited) = (site.side, words::duration(options.timeout));
            let message = format!("the {side} still takes writes after {waited}");
            let remedy = if fence.is_empty() {
                "Nothing fences it, so stop its producers."
            } else {
                "Stop its producers. Super users pass any ACL, and the smallest records pass a \
                 size limit."
            };
            return Err(Failure::found(message)
                .findings(holders.named(writes.into_values().map(|it| it.0).collect()).await)
                .remedy(remedy));
        }
    }
}

/// Says `what` of each partition that has taken a write, at where it ended before.
pub fn growth(then: &ByPartition<Bounds>, now: &ByPartition<Bounds>, what: &str) -> Vec<Finding> {
    let grown = now.iter().filter(|(place, it)| it.written != then[*place].written);
    grown.map(|(place, _)| Finding::at(place, then[place].written, what)).collect()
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

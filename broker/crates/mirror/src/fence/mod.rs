//! Stops writes to a cluster's topics in a way that can be undone exactly. A switch fences its
//! source with this, and so does `migrate`.
//!
//! The order is always: plan, store the plan, [`raise`].

mod acls;
mod size_limit;
mod waiting;

use std::time::Duration;

use ferry_client::Cluster;
use ferry_wire::forwarding::TopicFence;

pub use self::acls::{
    OPEN_BY_DEFAULT, PROBE, Trial, acls_of, denial, is_fence, is_grant, is_open_by_default,
    is_open_to_all, is_probe, plan_acls, try_denial, unprotected,
};
pub(crate) use self::size_limit::offer_bad_batch;
pub use self::size_limit::{
    LAST_PRODUCE_BY_NAME, LIMIT, LIMIT_CONFIG, denied_writes, out_of_sync, overrides,
    plan_size_limit, with_wrong_checksum,
};
pub use self::waiting::{FenceError, Laggard};

/// Returns once every broker applies the fence.
pub async fn raise(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    acls::raise(cluster, fence, timeout).await?;
    size_limit::raise(cluster, fence, timeout).await
}

/// Returns once no broker applies the fence.
pub async fn lift(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    acls::lift(cluster, fence, timeout).await?;
    size_limit::lift(cluster, fence, timeout).await
}

/// The parts of `fence` that keep writes out now.
pub(crate) async fn standing(
    cluster: &Cluster,
    mut fence: Vec<TopicFence>,
) -> Result<Vec<TopicFence>, FenceError> {
    let limited = size_limit::limited(cluster, &fence).await?;
    let mut acls = None;
    if fence.iter().any(|it| it.is_denied) {
        acls = cluster.acls_if_any().await?;
    }
    let is_denied = |topic| acls.as_ref().is_some_and(|acls| acls.contains(&topic));
    fence.retain(|it| limited.contains(&it.topic) || it.is_denied && is_denied(denial(&it.topic)));
    Ok(fence)
}

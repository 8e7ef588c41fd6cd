//! A fence of ACLs: everyone is denied Write, and whoever could read still can.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_wire::security::Acl;

use super::until_none;
use crate::clusters::cluster::Cluster;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::Fence;
use crate::judge::Topics;
use crate::judge::fence::{acls_of, denial, is_open_to_all, probe, unprotected};
use crate::playbook::FenceOptions;

pub(super) async fn plan(
    cluster: &Cluster,
    topics: &Topics,
    existing: &BTreeSet<Acl>,
    options: &FenceOptions,
    fence: &mut Fence,
) -> Result<()> {
    let unprotected = unprotected(topics, existing);
    if let Some(first) = unprotected.first()
        && were_open(cluster, probe(first), existing, options).await?
    {
        fence.kept_open.extend(unprotected.into_iter().cloned());
    }
    // An equal ACL that someone else made is not ours to remove.
    fence.denied.extend(topics.keys().filter(|topic| !existing.contains(&denial(topic))).cloned());
    Ok(())
}

/// Whether the brokers let everyone use a topic that has no ACL. If that cannot be found out and
/// the playbook does not say, the answer is no: a fence must never grant.
async fn were_open(
    cluster: &Cluster,
    probe: Acl,
    existing: &BTreeSet<Acl>,
    options: &FenceOptions,
) -> Result<bool> {
    let brokers = cluster.all_broker_configs().await?;
    let shown: Vec<_> = brokers.iter().map(is_open_to_all).collect();
    if shown.contains(&Some(false)) {
        return Ok(false);
    }
    if !shown.is_empty() && !shown.contains(&None) {
        return Ok(true);
    }
    // This client sees topics that have no ACL. Unless it is a super user, everyone may.
    let probe = [probe];
    if !existing.contains(&probe[0]) {
        cluster.client.create_acls(&probe).await.map_err(|error| cluster.failure(error))?;
    }
    await_brokers(cluster, &probe, true, options.timeout).await?;
    let is_plain_user = cluster.is_denied_topic(&probe[0].resource_name).await;
    cluster.client.delete_acls(&probe).await.map_err(|error| cluster.failure(error))?;
    Ok(is_plain_user? || options.allow_everyone == Some(true))
}

pub(super) async fn gaps(cluster: &Cluster, fence: &Fence) -> Result<Vec<String>> {
    if fence.denied.is_empty() {
        return Ok(Vec::new());
    }
    let existing = cluster.acls().await?.unwrap_or_default();
    Ok(fence.denied.iter().filter(|topic| !existing.contains(&denial(topic))).cloned().collect())
}

pub(super) async fn raise(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    let acls = acls_of(fence);
    for step in [&acls[..fence.kept_open.len()], &acls[fence.kept_open.len()..]] {
        cluster.client.create_acls(step).await.map_err(|error| cluster.failure(error))?;
        await_brokers(cluster, step, true, timeout).await?;
    }
    Ok(())
}

pub(super) async fn lift(cluster: &Cluster, fence: &Fence, timeout: Duration) -> Result<()> {
    let acls = acls_of(fence);
    for step in [&acls[fence.kept_open.len()..], &acls[..fence.kept_open.len()]] {
        cluster.client.delete_acls(step).await.map_err(|error| cluster.failure(error))?;
        await_brokers(cluster, step, false, timeout).await?;
    }
    Ok(())
}

/// Each broker decides by its own copy of the ACLs.
async fn await_brokers(
    cluster: &Cluster,
    acls: &[Acl],
    present: bool,
    timeout: Duration,
) -> Result<()> {
    if acls.is_empty() {
        return Ok(());
    }
    until_none("for every broker to learn of the change in ACLs", timeout, async || {
        let mut behind = Vec::new();
        for broker in cluster.metadata().await?.brokers.into_values() {
            let known = cluster.through(&broker.address).acls().await?.unwrap_or_default();
            let wrong = acls.iter().find(|acl| known.contains(acl) != present);
            let verb = if present { "lacks" } else { "still has" };
            behind
                .extend(wrong.map(|acl| Finding::new(format!("{} {verb} {acl}", broker.address))));
        }
        Ok(behind)
    })
    .await
}

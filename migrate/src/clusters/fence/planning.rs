//! Decides what a fence must change on a cluster.

use std::collections::BTreeSet;

use ferry_mirror::fence::{
    is_open_by_default, out_of_sync, plan_acls, plan_size_limit, unprotected,
};
use ferry_wire::forwarding::TopicFence;
use ferry_wire::security::Acl;

use super::failure;
use crate::clusters::cluster::Cluster;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Fence;
use crate::judge::Topics;
use crate::judge::fence::no_authorizer;
use crate::playbook::{FenceMethod, FenceOptions, Side};

/// Adds to `fence` what it takes to cover `topics`, and says which method that is.
pub async fn plan(
    cluster: &Cluster,
    topics: &Topics,
    options: &FenceOptions,
    fence: &mut Fence,
) -> Result<FenceMethod> {
    let mut names = Vec::from_iter(topics.keys().cloned());
    match options.method {
        FenceMethod::Watch => Ok(FenceMethod::Watch),
        FenceMethod::SizeLimit => {
            let behind = lagging_followers(cluster, &names).await?;
            if !behind.is_empty() {
                let message = "a size limit could stop followers that are behind for good";
                let remedy = "Wait until every replica is in sync.";
                return Err(Failure::found(message).findings(behind).remedy(remedy));
            }
            names.retain(|topic| !fence.limited.contains_key(topic));
            let planned = plan_size_limit(&cluster.client, &names).await;
            fence.extend(planned.map_err(|error| failure(cluster, error, options.timeout))?);
            Ok(FenceMethod::SizeLimit)
        }
        FenceMethod::Auto | FenceMethod::Acls => match cluster.acls().await? {
            Some(existing) => {
                fence.extend(acls(cluster, &names, &existing, options).await?);
                Ok(FenceMethod::Acls)
            }
            None if options.method == FenceMethod::Auto => Ok(FenceMethod::Watch),
            None => Err(no_authorizer(cluster.side)),
        },
    }
}

async fn acls(
    cluster: &Cluster,
    topics: &[String],
    existing: &BTreeSet<Acl>,
    options: &FenceOptions,
) -> Result<Vec<TopicFence>> {
    let mut is_open = None;
    if let Some(first) = unprotected(topics, existing).first() {
        let found = is_open_by_default(&cluster.client, first, options.timeout).await;
        is_open = found.map_err(|error| failure(cluster, error, options.timeout))?;
    }
    // If neither the cluster nor the playbook says, the answer is no: a fence must never grant.
    Ok(plan_acls(topics, existing, is_open.or(options.allow_everyone) == Some(true)))
}

pub(super) async fn lagging_followers<'a>(
    cluster: &Cluster,
    topics: impl IntoIterator<Item = &'a String>,
) -> Result<Vec<Finding>> {
    // Ferry's followers take whatever their leader has.
    if cluster.side == Side::Destination {
        return Ok(Vec::new());
    }
    let short = out_of_sync(&cluster.metadata().await?, topics).into_iter();
    Ok(short.map(|(partition, what)| Finding::of_partition(&partition, what)).collect())
}

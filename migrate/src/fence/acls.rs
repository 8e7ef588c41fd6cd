//! A fence of ACLs: everyone is denied Write, and whoever could read still can.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_client::Configs;
use ferry_wire::security::{ANY_USER, Acl, Operation, ResourceType};
use xxhash_rust::xxh3::xxh3_64;

use super::until_none;
use crate::failure::{Finding, Result};
use crate::journal::Fence;
use crate::observe::is_denied_topic;
use crate::playbook::{FenceOptions, Filter};
use crate::site::{Site, Topics};

pub const OPEN_BY_DEFAULT: &str = "allow.everyone.if.no.acl.found";
/// A name that nothing has, by which to see what a cluster allows. Mirrors copy no ACL of it.
pub const PROBE: &str = "__ferry-probe";

fn denial(topic: &str) -> Acl {
    Acl::deny(ANY_USER, Operation::Write, ResourceType::Topic, topic)
}

fn grant(topic: &str) -> Acl {
    Acl::allow(ANY_USER, Operation::All, ResourceType::Topic, topic)
}

pub fn is_grant(acl: &Acl) -> bool {
    *acl == grant(&acl.resource_name)
}

pub fn is_fence(acl: &Acl) -> bool {
    *acl == denial(&acl.resource_name)
}

/// The topics that are fenced, though this migration does not select them.
pub fn of_other_migrations<'a>(acls: &'a BTreeSet<Acl>, ours: &Filter) -> BTreeSet<&'a str> {
    let fenced = acls.iter().filter(|acl| is_fence(acl)).map(|acl| acl.resource_name.as_str());
    let is_topic =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    fenced.filter(|name| is_topic(name) && !ours.matches(name)).collect()
}

/// Grants come first, so that no reader is locked out even for a moment.
pub fn acls_of(fence: &Fence) -> Vec<Acl> {
    let grants = fence.kept_open.iter().map(|topic| grant(topic));
    grants.chain(fence.denied.iter().map(|topic| denial(topic))).collect()
}

/// The topics that no ACL covers. Their first ACL ends the brokers' default for them.
pub fn unprotected<'a>(topics: &'a Topics, existing: &BTreeSet<Acl>) -> Vec<&'a String> {
    let on_topics = || existing.iter().filter(|acl| acl.resource_type == ResourceType::Topic);
    topics.keys().filter(|topic| !on_topics().any(|acl| acl.covers(topic))).collect()
}

/// `None` if the broker does not say. Kafka lists this key only if it is set, and hides its value.
pub fn is_open_to_all(broker: &Configs) -> Option<bool> {
    match broker.get(OPEN_BY_DEFAULT) {
        Some(entry) => Some(entry.value.as_ref()?.trim().eq_ignore_ascii_case("true")),
        None => (!broker.is_empty()).then_some(false),
    }
}

pub(super) async fn plan(
    site: &Site,
    topics: &Topics,
    existing: &BTreeSet<Acl>,
    options: &FenceOptions,
    fence: &mut Fence,
) -> Result<()> {
    let unprotected = unprotected(topics, existing);
    if let Some(first) = unprotected.first()
        && were_open(site, probe(first), existing, options).await?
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
    site: &Site,
    probe: Acl,
    existing: &BTreeSet<Acl>,
    options: &FenceOptions,
) -> Result<bool> {
    let brokers = site.all_broker_configs().await?;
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
        site.cluster.create_acls(&probe).await.map_err(|error| site.failure(error))?;
    }
    await_brokers(site, &probe, true, options.timeout).await?;
    let is_plain_user = is_denied_topic(site, &probe[0].resource_name).await;
    site.cluster.delete_acls(&probe).await.map_err(|error| site.failure(error))?;
    Ok(is_plain_user? || options.allow_everyone == Some(true))
}

/// It denies a name that no topic has, which only a super user can then still ask about. The name
/// comes from a topic of the fence, so that fences raised at once do not remove each other's probe.
fn probe(topic: &str) -> Acl {
    let name = format!("{PROBE}-denied-{:x}", xxh3_64(topic.as_bytes()));
    Acl::deny(ANY_USER, Operation::Describe, ResourceType::Topic, &name)
}

pub fn is_probe(acl: &Acl) -> bool {
    acl.resource_name.starts_with(PROBE)
        && *acl == Acl { resource_name: acl.resource_name.clone(), ..probe("") }
}

pub(super) async fn gaps(site: &Site, fence: &Fence) -> Result<Vec<String>> {
    if fence.denied.is_empty() {
        return Ok(Vec::new());
    }
    let existing = site.acls().await?.unwrap_or_default();
    Ok(fence.denied.iter().filter(|topic| !existing.contains(&denial(topic))).cloned().collect())
}

pub(super) async fn raise(site: &Site, fence: &Fence, timeout: Duration) -> Result<()> {
    let acls = acls_of(fence);
    for step in [&acls[..fence.kept_open.len()], &acls[fence.kept_open.len()..]] {
        site.cluster.create_acls(step).await.map_err(|error| site.failure(error))?;
        await_brokers(site, step, true, timeout).await?;
    }
    Ok(())
}

pub(super) async fn lift(site: &Site, fence: &Fence, timeout: Duration) -> Result<()> {
    let acls = acls_of(fence);
    for step in [&acls[fence.kept_open.len()..], &acls[..fence.kept_open.len()]] {
        site.cluster.delete_acls(step).await.map_err(|error| site.failure(error))?;
        await_brokers(site, step, false, timeout).await?;
    }
    Ok(())
}

/// Each broker decides by its own copy of the ACLs.
async fn await_brokers(site: &Site, acls: &[Acl], present: bool, timeout: Duration) -> Result<()> {
    if acls.is_empty() {
        return Ok(());
    }
    until_none("for every broker to learn of the change in ACLs", timeout, async || {
        let mut behind = Vec::new();
        for broker in site.metadata().await?.brokers.into_values() {
            let known = site.through(&broker.address).acls().await?.unwrap_or_default();
            let wrong = acls.iter().find(|acl| known.contains(acl) != present);
            let verb = if present { "lacks" } else { "still has" };
            behind
                .extend(wrong.map(|acl| Finding::new(format!("{} {verb} {acl}", broker.address))));
        }
        Ok(behind)
    })
    .await
}

//! A fence of ACLs: everyone is denied Write, and whoever could read still can.

use std::collections::BTreeSet;
use std::time::Duration;

use ferry_client::{ClientError, Cluster, ConfigResource, Configs};
use ferry_wire::forwarding::TopicFence;
use ferry_wire::security::{ANY_USER, Acl, Operation, ResourceType};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use twox_hash::XxHash3_64;

use super::waiting::{FenceError, Laggard, until_none};

pub const OPEN_BY_DEFAULT: &str = "allow.everyone.if.no.acl.found";
/// A name that nothing has, by which to see what a cluster allows. Mirrors copy no ACL of it.
pub const PROBE: &str = "__ferry-probe";

pub fn denial(topic: &str) -> Acl {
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

/// Returns the grants, and then the denials. They are made in that order, so that no reader is
/// locked out even for a moment.
pub fn acls_of(fence: &[TopicFence]) -> [Vec<Acl>; 2] {
    let grants = fence.iter().filter(|it| it.is_kept_open).map(|it| grant(&it.topic));
    let denials = fence.iter().filter(|it| it.is_denied).map(|it| denial(&it.topic));
    [grants.collect(), denials.collect()]
}

/// The topics that no ACL covers. Their first ACL ends the brokers' default for them.
pub fn unprotected<'a>(
    topics: impl IntoIterator<Item = &'a String>,
    existing: &BTreeSet<Acl>,
) -> Vec<&'a String> {
    let on_topics = || existing.iter().filter(|acl| acl.resource_type == ResourceType::Topic);
    topics.into_iter().filter(|topic| !on_topics().any(|acl| acl.covers(topic))).collect()
}

/// Whether the broker lets everyone use what has no ACL. It is `None` if the broker does not say.
/// Kafka lists this key only if it is set, and hides its value.
pub fn is_open_to_all(broker: &Configs) -> Option<bool> {
    match broker.get(OPEN_BY_DEFAULT) {
        Some(entry) => Some(entry.value.as_ref()?.trim().eq_ignore_ascii_case("true")),
        None => (!broker.is_empty()).then_some(false),
    }
}

/// It denies a name that no topic has, which only a super user can then still ask about. The name
/// comes from a topic of the fence, so that fences raised at once do not remove each other's probe.
fn probe(topic: &str) -> Acl {
    let name = format!("{PROBE}-denied-{:x}", XxHash3_64::oneshot(topic.as_bytes()));
    Acl::deny(ANY_USER, Operation::Describe, ResourceType::Topic, &name)
}

pub fn is_probe(acl: &Acl) -> bool {
    acl.resource_name.starts_with(PROBE)
        && *acl == Acl { resource_name: acl.resource_name.clone(), ..probe("") }
}

/// `is_open` says whether the cluster lets everyone use a topic that has no ACL.
pub fn plan_acls(topics: &[String], existing: &BTreeSet<Acl>, is_open: bool) -> Vec<TopicFence> {
    let unprotected = BTreeSet::from_iter(unprotected(topics, existing));
    let plan = |topic: &String| TopicFence {
        topic: topic.clone(),
        // An equal ACL that someone else made is not ours to remove.
        is_denied: !existing.contains(&denial(topic)),
        is_kept_open: is_open && unprotected.contains(topic),
        ..TopicFence::default()
    };
    topics.iter().map(plan).collect()
}

/// Returns whether the brokers let everyone use what has no ACL, or `None` if that cannot be found
/// out. It may have to try with an ACL, whose name comes from `topic`.
pub async fn is_open_by_default(
    cluster: &Cluster,
    topic: &str,
    timeout: Duration,
) -> Result<Option<bool>, FenceError> {
    let brokers = cluster.metadata_for(&[]).await?.brokers.into_keys().map(ConfigResource::Broker);
    let shown = match cluster.describe_configs(&Vec::from_iter(brokers)).await.all() {
        Err(error) if error.kind() == Some(ResponseError::ClusterAuthorizationFailed) => vec![None],
        configs => configs?.values().map(is_open_to_all).collect(),
    };
    if shown.contains(&Some(false)) || !shown.contains(&None) {
        return Ok(Some(!shown.contains(&Some(false))));
    }
    Ok(try_denial(cluster, topic, timeout).await?.is_open)
}

/// What a denial of a name that no topic has has shown.
pub struct Trial {
    /// This client passes every denial, and so every fence of ACLs.
    pub is_super_user: bool,
    is_open: Option<bool>,
}

/// Adds such a denial for a moment. Its name comes from `topic`.
pub async fn try_denial(
    cluster: &Cluster,
    topic: &str,
    timeout: Duration,
) -> Result<Trial, FenceError> {
    // A super user sees both of these names. Anyone else sees the second only by the default.
    let probe = [probe(topic)];
    cluster.create_acls(&probe).await?;
    let names = [probe[0].resource_name.clone(), format!("{PROBE}-unprotected")];
    let look = async {
        await_brokers(cluster, &probe, true, timeout).await?;
        let surveyed = cluster.retrying(|| cluster.survey(Some(&names))).await?;
        Ok::<_, FenceError>((surveyed.1, cluster.acls_if_any().await?.unwrap_or_default()))
    };
    let looked = look.await;
    cluster.delete_acls(&probe).await?;
    let (errors, existing) = looked?;
    let is_denied = |name: &String| {
        errors.get(name).and_then(ClientError::kind)
            == Some(ResponseError::TopicAuthorizationFailed)
    };
    let can_tell = is_denied(&names[0]) && !unprotected([&names[1]], &existing).is_empty();
    Ok(Trial {
        is_super_user: !is_denied(&names[0]),
        is_open: can_tell.then(|| !is_denied(&names[1])),
    })
}

pub(super) async fn raise(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    for step in acls_of(fence) {
        cluster.create_acls(&step).await?;
        await_brokers(cluster, &step, true, timeout).await?;
    }
    Ok(())
}

pub(super) async fn lift(
    cluster: &Cluster,
    fence: &[TopicFence],
    timeout: Duration,
) -> Result<(), FenceError> {
    for step in acls_of(fence).iter().rev() {
        cluster.delete_acls(step).await?;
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
) -> Result<(), FenceError> {
    if acls.is_empty() {
        return Ok(());
    }
    let laggard = |address: String| async move {
        let known = cluster.acls_known_to(&address).await?;
        let wrong = acls.iter().find(|acl| known.contains(acl) != present);
        let verb = if present { "lacks" } else { "still has" };
        let what = wrong.map(|acl| format!("{address} {verb} {acl}"));
        Ok::<_, ClientError>(what.map(|what| Laggard { topic: None, what }))
    };
    let look = || async {
        let brokers = cluster.metadata_for(&[]).await?.brokers.into_values();
        let asked = Vec::from_iter(brokers.map(|broker| laggard(broker.address)));
        Ok(try_join_all(asked).await?.into_iter().flatten().collect())
    };
    until_none("for every broker to learn of the change in ACLs", timeout, look).await
}

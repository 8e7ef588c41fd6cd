//! How a fence shows on a cluster: as ACLs, or as a size limit.

use std::collections::BTreeSet;

use ferry_client::Configs;
use ferry_wire::security::{ANY_USER, Acl, Operation, ResourceType};
use twox_hash::XxHash3_64;

use super::facts::Topics;
use crate::failure::Failure;
use crate::journal::Fence;
use crate::playbook::{Filter, Side};

pub const OPEN_BY_DEFAULT: &str = "allow.everyone.if.no.acl.found";
/// A name that nothing has, by which to see what a cluster allows. Mirrors copy no ACL of it.
pub const PROBE: &str = "__ferry-probe";
pub const LIMIT_CONFIG: &str = "max.message.bytes";
/// This is the size of a transaction marker. Below it, a commit reports success and never becomes
/// visible.
pub const LIMIT: &str = "78";

pub const SIZE_LIMIT_RISKS: &str = "the size limit lets records of up to 10 bytes through; \
    producers drop what it refuses, without retrying; and on Kafka 2.1 a follower that falls \
    behind under it stops until its broker restarts";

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
pub fn probe(topic: &str) -> Acl {
    let name = format!("{PROBE}-denied-{:x}", XxHash3_64::oneshot(topic.as_bytes()));
    Acl::deny(ANY_USER, Operation::Describe, ResourceType::Topic, &name)
}

pub fn is_probe(acl: &Acl) -> bool {
    acl.resource_name.starts_with(PROBE)
        && *acl == Acl { resource_name: acl.resource_name.clone(), ..probe("") }
}

pub fn no_authorizer(side: Side) -> Failure {
    Failure::found(format!("the {side} has no authorizer, so ACLs cannot fence it"))
        .remedy("Use `method: watch` or `method: size_limit`.")
}

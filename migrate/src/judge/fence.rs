//! How a fence shows on a cluster: as ACLs, or as a size limit.

use std::collections::BTreeSet;

pub use ferry_mirror::fence::{
    LIMIT, LIMIT_CONFIG, OPEN_BY_DEFAULT, PROBE, is_fence, is_grant, is_open_to_all, is_probe,
    unprotected,
};
use ferry_wire::security::Acl;

use crate::failure::Failure;
use crate::journal::Fence;
use crate::playbook::{Filter, Side};

pub const SIZE_LIMIT_RISKS: &str = "the size limit lets records of up to 10 bytes through; \
    producers drop what it refuses, without retrying; and on Kafka 2.1 a follower that falls \
    behind under it stops until its broker restarts";

/// The topics that are fenced, though this migration does not select them.
pub fn of_other_migrations<'a>(acls: &'a BTreeSet<Acl>, ours: &Filter) -> BTreeSet<&'a str> {
    let fenced = acls.iter().filter(|acl| is_fence(acl)).map(|acl| acl.resource_name.as_str());
    let is_topic =
        |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    fenced.filter(|name| is_topic(name) && !ours.matches(name)).collect()
}

pub fn acls_of(fence: &Fence) -> Vec<Acl> {
    ferry_mirror::fence::acls_of(&fence.by_topic()).concat()
}

pub fn no_authorizer(side: Side) -> Failure {
    Failure::found(format!("the {side} has no authorizer, so ACLs cannot fence it"))
        .remedy("Use `method: watch` or `method: size_limit`.")
}

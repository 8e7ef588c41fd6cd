//! Which ACLs a mirror copies, and which of its copies it takes back.

use std::collections::BTreeSet;

use ferry_metadata::{ClusterImage, Controller};
use ferry_wire::ApiError;
use ferry_wire::mirror::DesiredState;
use ferry_wire::security::{
    ANY_USER, Acl, Operation, PatternType, Permission, ResourceType, WILDCARD,
};

use crate::fence::PROBE;
use crate::protocol::calls::AclChange;
use crate::protocol::config::MirrorConfig;

/// The ACLs that the source has a say in just now.
struct AclScope<'a> {
    mirror: &'a str,
    config: &'a MirrorConfig,
    /// The topics that are neither stopped nor paused.
    running: BTreeSet<String>,
    /// It is false once no topic runs any more: the source may then be taken apart.
    is_following: bool,
}

impl<'a> AclScope<'a> {
    fn new(image: &ClusterImage, mirror: &'a str, config: &'a MirrorConfig) -> Self {
        let (running, at_rest): (Vec<_>, Vec<_>) = image
            .topics_of_mirror(mirror)
            .partition(|(_, it)| it.desired == DesiredState::Mirroring);
        let is_following = !running.is_empty() || at_rest.is_empty();
        let running = running.iter().map(|(topic, _)| topic.name.to_string()).collect();
        Self { mirror, config, running, is_following }
    }

    fn may_remove(&self, acl: &Acl) -> bool {
        self.is_following && self.config.copies_acl(acl)
    }

    fn may_add(&self, image: &ClusterImage, acl: &Acl) -> bool {
        self.may_remove(acl)
            && !self.is_of_a_fence(image, acl)
            && !image.is_revoked_here(self.mirror, acl)
    }

    fn is_of_a_fence(&self, image: &ClusterImage, acl: &Acl) -> bool {
        let name = &acl.resource_name;
        let is_on_one_topic = acl.resource_type == ResourceType::Topic
            && acl.pattern == PatternType::Literal
            && name != WILDCARD;
        let is_for_everybody = acl.principal == ANY_USER && acl.host == WILDCARD;
        let is_fence = matches!(
            (acl.permission, acl.operation),
            (Permission::Deny, Operation::Write) | (Permission::Allow, Operation::All)
        );
        // A topic that is here, and that this mirror does not fill, may be another migration's.
        let may_be_fenced = || {
            (image.topic(name).is_some() && !self.running.contains(name))
                || self.config.frozen_topics.find(name).is_some()
                || image.mirror(self.mirror).is_ok_and(|it| it.forwarding.switch.has_topic(name))
        };
        is_on_one_topic
            && (name.starts_with(PROBE) || is_for_everybody && is_fence && may_be_fenced())
    }
}

/// Returns the changes that make the destination follow `source`. If they are made in this order,
/// nobody has more rights in between than before or after.
pub(crate) fn acl_changes(
    image: &ClusterImage,
    mirror: &str,
    config: &MirrorConfig,
    source: &BTreeSet<Acl>,
) -> Vec<(bool, Acl)> {
    let scope = AclScope::new(image, mirror, config);
    let added = source.iter().filter(|acl| !image.has_acl(acl) && scope.may_add(image, acl));
    let removed =
        image.acls_of_mirror(mirror).filter(|acl| !source.contains(acl) && scope.may_remove(acl));
    let changes =
        added.map(|acl| (true, acl.clone())).chain(removed.map(|acl| (false, acl.clone())));
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by_key(|(exists, acl)| *exists == (acl.permission == Permission::Allow));
    changes
}

/// The scope is checked once more here, so that a sync which began before a stop or a freeze cannot
/// get past it. Returns what went wrong for single ACLs.
pub(crate) fn apply(
    controller: &mut Controller,
    mirror: &str,
    changes: Vec<AclChange>,
) -> Result<Vec<String>, ApiError> {
    let config = MirrorConfig::parse(&controller.image().mirror(mirror)?.settings)?;
    let scope = AclScope::new(controller.image(), mirror, &config);
    let mut errors = Vec::new();
    for AclChange { new_id, acl } in changes {
        if new_id.is_nil() {
            if scope.may_remove(&acl) {
                controller.remove_mirrored_acl(mirror, &acl);
            }
        } else if scope.may_add(controller.image(), &acl)
            && let Err(error) = controller.create_mirrored_acl(mirror, new_id, &acl)
        {
            errors.push(format!("ACL {acl}: {}", error.message));
        }
    }
    Ok(errors)
}

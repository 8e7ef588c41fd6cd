//! Which ACLs a mirror copies, and which of its copies it takes back.

use std::collections::BTreeSet;

use ferry_metadata::{ClusterImage, Controller};
use ferry_wire::ApiError;
use ferry_wire::mirror::DesiredState;
use ferry_wire::security::{Acl, PatternType, Permission, ResourceType, WILDCARD};
use regex::{Regex, RegexBuilder};

use crate::MirrorConfig;
use crate::calls::AclChange;

const MAX_RULES: usize = 200;
const MAX_COMPILED_BYTES: usize = 1 << 18;
/// Type, operation and permission are Kafka's words, in either case.
const IGNORES_CASE: [bool; 6] = [true, false, true, true, false, false];

/// Rules of the form `type;name;operation;permission;principal;host`, joined by `||`. Each field is
/// a regular expression for the whole value. One that is empty, missing or `*` takes every value.
#[derive(Debug, Clone)]
pub struct AclRules(Vec<Vec<Option<Regex>>>);

impl AclRules {
    pub fn parse(text: &str) -> Result<Self, String> {
        let rules: Vec<_> =
            text.split("||").map(str::trim).filter(|rule| !rule.is_empty()).collect();
        if rules.len() > MAX_RULES {
            return Err(format!("there are over {MAX_RULES} rules; use wider ones"));
        }
        rules.into_iter().map(parse_rule).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        let (kind, operation, permission) =
            (acl.resource_type.name(), acl.operation.name(), acl.permission.name());
        let values = [kind, &acl.resource_name, operation, permission, &acl.principal, &acl.host];
        let takes = |(field, value): (&Option<Regex>, &str)| {
            field.as_ref().is_none_or(|it| it.is_match(value))
        };
        self.0.iter().any(|rule| rule.iter().zip(values).all(takes))
    }
}

fn parse_rule(rule: &str) -> Result<Vec<Option<Regex>>, String> {
    if rule.split(';').count() > IGNORES_CASE.len() {
        return Err(format!(
            "`{rule}` has too many fields; write type;name;operation;permission;principal;host"
        ));
    }
    let field = |(pattern, ignores_case): (&str, bool)| {
        let build = |it: &str| {
            RegexBuilder::new(it)
                .case_insensitive(ignores_case)
                .size_limit(MAX_COMPILED_BYTES)
                .build()
        };
        if ["", "*", ".*"].contains(&pattern) {
            return Ok(None);
        }
        // Alone first: `a)|(b` would pass once wrapped.
        let whole = build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
        whole.map(Some).map_err(|_| {
            format!("`{pattern}` is not a regular expression; to match any text, write `.*`")
        })
    };
    rule.split(';').map(str::trim).zip(IGNORES_CASE).map(field).collect()
}

/// The ACLs that the source has a say in just now.
struct Scope<'a> {
    config: &'a MirrorConfig,
    /// The topics that are stopped, paused or frozen.
    left_alone: BTreeSet<String>,
}

impl<'a> Scope<'a> {
    fn new(image: &ClusterImage, mirror: &str, config: &'a MirrorConfig) -> Self {
        let left_alone = image.topics_of_mirror(mirror).filter(|(topic, tie)| {
            tie.desired != DesiredState::Mirroring
                || config.frozen_topics.find(&topic.name).is_some()
        });
        Self { config, left_alone: left_alone.map(|(topic, _)| topic.name.to_string()).collect() }
    }

    fn has(&self, acl: &Acl) -> bool {
        let (name, is_literal) = (&acl.resource_name, acl.pattern == PatternType::Literal);
        let nearest = match is_literal && name == WILDCARD {
            true => self.left_alone.first(),
            false => self.left_alone.range(name.clone()..).next(),
        };
        let is_left_alone = acl.resource_type == ResourceType::Topic
            && (nearest.is_some_and(|topic| acl.covers(topic))
                || is_literal && self.config.frozen_topics.find(name).is_some());
        !is_left_alone
            && self.config.acls_include.matches(acl)
            && !self.config.acls_exclude.matches(acl)
    }
}

/// What would make the destination follow `source`. Done in this order, nobody has more rights in
/// between than before or after.
pub fn acl_changes(
    image: &ClusterImage,
    mirror: &str,
    config: &MirrorConfig,
    source: &BTreeSet<Acl>,
) -> Vec<(bool, Acl)> {
    let scope = Scope::new(image, mirror, config);
    let added = source.iter().filter(|acl| !image.has_acl(acl)).map(|acl| (true, acl));
    let removed =
        image.acls_of_mirror(mirror).filter(|acl| !source.contains(acl)).map(|acl| (false, acl));
    let in_scope = added.chain(removed).filter(|(_, acl)| scope.has(acl));
    let mut changes: Vec<_> = in_scope.map(|(exists, acl)| (exists, acl.clone())).collect();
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
    let scope = Scope::new(controller.image(), mirror, &config);
    let mut errors = Vec::new();
    for AclChange { new_id, acl } in changes.into_iter().filter(|change| scope.has(&change.acl)) {
        if new_id.is_nil() {
            controller.remove_mirrored_acl(mirror, &acl);
        } else if let Err(error) = controller.create_mirrored_acl(mirror, new_id, &acl) {
            errors.push(format!("ACL {acl}: {}", error.message));
        }
    }
    Ok(errors)
}

#[cfg(test)]
mod tests {
    use ferry_wire::security::Operation;

    use super::*;

    #[test]
    fn each_field_of_a_rule_matches_a_whole_value() {
        let acl = Acl::allow("User:CN=a,O=b", Operation::Read, ResourceType::Topic, "orders");
        let takes = |rules| AclRules::parse(rules).unwrap().matches(&acl);
        assert!(
            [".*", "topic", "GROUP || *;ord.*;read|write", r";;;ALLOW;User:CN=a,O=b;\*"]
                .into_iter()
                .all(takes)
        );
        assert!(!["", "GROUP", "TOPIC;ord", "TOPIC;ORDERS", ";;;DENY"].into_iter().any(takes));
        assert!(AclRules::parse("a;b;c;d;e;f;g").is_err() && AclRules::parse(";a)|(b").is_err());
    }
}

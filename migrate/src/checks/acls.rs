//! `verify_acls`: everyone may do on the destination what they might on the source.

use std::collections::BTreeSet;

use ferry_mirror::AclRules;
use ferry_wire::security::{ANY_USER, Acl, ResourceType};

use super::Verdict;
use crate::failure::{Finding, Result};
use crate::fence;
use crate::journal::{History, Outcome};
use crate::migration::Migration;
use crate::playbook::Playbook;
use crate::report::words::{count, some_of};

/// Also returns the ACLs that both sides have.
pub async fn verify(
    migration: &Migration<'_>,
    history: &History,
) -> Result<(Verdict, Vec<String>)> {
    let verdict = |differences, outcome| Verdict { differences, outcome };
    let Some(mut wanted) = migration.source.acls().await? else {
        return Ok((verdict(Vec::new(), Outcome::new("the source has no authorizer")), Vec::new()));
    };
    let Some(copied) = migration.destination.acls().await? else {
        let what = "the source has an authorizer, but the destination lets anyone do anything";
        return Ok((verdict(vec![Finding::new(what)], Outcome::default()), Vec::new()));
    };
    let mut differences = Vec::new();
    for acl in history.cutovers().flat_map(|cutover| fence::acls_of(&cutover.source_fence)) {
        wanted.remove(&acl);
        if copied.contains(&acl) {
            differences.push(Finding::new(format!("the source's fence was copied: {acl}")));
        }
    }
    let mut warnings = set_aside(migration.playbook, &mut wanted, &copied);
    let missing = wanted.difference(&copied);
    differences.extend(missing.map(|acl| Finding::new(format!("the destination lacks {acl}"))));

    let extra: Vec<_> = copied.difference(&wanted).collect();
    if !extra.is_empty() {
        let amount = count(extra.len(), "ACL");
        warnings.push(format!("only the destination has {amount}: {}", some_of(extra)));
    }
    let outcome = match wanted.len() {
        0 => Outcome::new("the source has no ACL"),
        all => Outcome::proof(format!("the destination has the source's {}", count(all, "ACL"))),
    };
    let shared = wanted.intersection(&copied).map(ToString::to_string).collect();
    Ok((verdict(differences, outcome.warnings(warnings)), shared))
}

/// Takes from `wanted` what the mirror was told not to copy, and says so.
fn set_aside(
    playbook: &Playbook,
    wanted: &mut BTreeSet<Acl>,
    copied: &BTreeSet<Acl>,
) -> Vec<String> {
    let all = wanted.clone();
    let fenced = fence::of_other_migrations(&all, &playbook.topics);
    let is_old_fence = |acl: &Acl| {
        acl.resource_type == ResourceType::Topic
            && acl.principal == ANY_USER
            && fenced.contains(&*acl.resource_name)
    };
    let rules = |key| AclRules::parse(playbook.mirror_setting(key)?).ok();
    let (include, exclude) = (rules("acls.include"), rules("acls.exclude"));
    let is_filtered = |acl: &Acl| {
        include.as_ref().is_some_and(|it| !it.matches(acl))
            || exclude.as_ref().is_some_and(|it| it.matches(acl))
    };
    let mut take = |why: &str, applies: &dyn Fn(&Acl) -> bool| {
        let aside: Vec<_> =
            wanted.extract_if(.., |acl| !copied.contains(acl) && applies(acl)).collect();
        (!aside.is_empty()).then(|| format!("not copied, and {why}: {}", some_of(aside)))
    };
    let warnings = [
        take("taken for the fence of an earlier migration", &is_old_fence),
        take("left out by the mirror's `acls.include` or `acls.exclude`", &is_filtered),
    ];
    warnings.into_iter().flatten().collect()
}

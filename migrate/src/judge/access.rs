//! ACLs and brokers' settings: nobody may do more on the destination than on the source, or less.

use std::collections::BTreeSet;

use ferry_client::Configs;
use ferry_mirror::AclRules;
use ferry_wire::security::{ANY_USER, Acl, PatternType, ResourceType, WILDCARD};

use super::facts::{ClusterFacts, value};
use super::query::{Occasion, Query, Stage};
use super::{Draft, Kind, fence};
use crate::code::Code;
use crate::finding::Finding;
use crate::playbook::Action;

/// Ranks a setting's values: the higher, the more is kept.
type Keeps = fn(&str) -> Option<i64>;

/// These are each setting that decides what is kept, with the effect of a destination that keeps
/// less.
const SETTINGS: [(&str, Keeps, &str); 2] = [
    ("offsets.retention.minutes", |it| it.parse().ok(), "idle groups lose their positions sooner"),
    ("delete.topic.enable", |it| Some(i64::from(it == "false")), "topics can be deleted"),
];

pub(super) fn judge(draft: &mut Draft<'_>, source: &ClusterFacts, destination: &ClusterFacts) {
    if !draft.query.is_about_a_copy() {
        return;
    }
    settings(draft, &source.brokers, &destination.brokers);
    for (side, cluster) in [("source", source), ("destination", destination)] {
        if let Err(unseen) = &cluster.acls {
            let subject = format!("the {side}'s ACLs");
            return draft.unseen(Kind::Acl, unseen, |why| {
                Finding::new(format!("{subject} {why}")).about(&subject)
            });
        }
    }
    let (Ok(originals), Ok(copies)) = (&source.acls, &destination.acls) else { return };
    let fences = draft.query.history.cutovers().flat_map(|it| fence::acls_of(&it.source_fence));
    let fences: BTreeSet<_> = fences.collect();
    let query = draft.query;
    let is_judged = |acl: &&Acl| !fence::is_probe(acl) && !is_of_another_wave(query, acl);
    let is_own = |acl: &&Acl| !fences.contains(acl) && is_judged(acl);
    let wanted: BTreeSet<_> = originals.iter().flatten().filter(is_own).cloned().collect();
    let Some(copies) = copies else {
        if originals.is_some() {
            let what = "the source has an authorizer, but the destination lets anyone do anything";
            draft.open(Kind::Acl, Code::Authorizer, Finding::new(what).about("destination"));
        }
        return;
    };
    // A rollback's fence stands until its wave is mirrored again.
    let closed = query.history.cutovers().flat_map(|it| &it.destination_fence);
    let closed: BTreeSet<_> = closed.flat_map(fence::acls_of).collect();
    let counts = |acl: &&Acl| is_judged(acl) && (wanted.contains(acl) || !closed.contains(acl));
    let copies = &copies.iter().filter(counts).cloned().collect::<BTreeSet<_>>();
    for acl in copies.difference(&wanted) {
        let topic = &acl.resource_name;
        let stage = draft.stage(&acl.resource_name);
        if !source.topics.contains_key(topic) || !stage.is_selected() {
            continue;
        }
        if fence::is_fence(acl) {
            let what = "the destination denies everyone to write to it";
            draft.open(Kind::Acl, Code::DestinationFenced, Finding::of_topic(topic, what));
        } else if fence::is_grant(acl) && originals.is_some() && stage != Stage::Cut {
            let what = format!("only the destination has {acl}, as an old fence leaves it");
            draft.open(Kind::Acl, Code::AclRevoked, Finding::new(what).about(acl));
        }
    }
    if originals.is_none() {
        return;
    }
    default_rights(draft, source, destination);
    if draft.query.occasion != Occasion::Start {
        compare(draft, &wanted, copies, &fences);
        // The journal must go on knowing which of the other waves' ACLs both sides had.
        let all = originals.iter().chain(destination.acls.iter().flatten()).flatten();
        let others = all.filter(|acl| is_of_another_wave(query, acl)).map(ToString::to_string);
        let others: BTreeSet<_> = others.collect();
        let kept = query.history.acls.iter().filter(|name| others.contains(*name));
        if let Some(shared) = &mut draft.account.shared_acls {
            shared.extend(kept.cloned());
            shared.sort();
        }
    }
}

fn settings(draft: &mut Draft<'_>, source: &[Configs], destination: &[Configs]) {
    if source.is_empty() || destination.is_empty() {
        let what = "brokers' settings: that takes DescribeConfigs on both clusters";
        return draft.account.not_checked.push(what.to_owned());
    }
    for (key, keeps, effect) in SETTINGS {
        let old = source.iter().filter_map(|it| value(it, key)).max_by_key(|it| keeps(it));
        let new = destination.iter().filter_map(|it| value(it, key)).min_by_key(|it| keeps(it));
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| keeps(new) < keeps(old)) {
            let what =
                format!("{key} is {old} on the source, but {new} on the destination: {effect}");
            draft.open(Kind::Config, Code::BrokerSetting, Finding::new(what).about(key));
        }
    }
}

fn default_rights(draft: &mut Draft<'_>, source: &ClusterFacts, destination: &ClusterFacts) {
    let stated = draft.query.playbook.actions().find_map(|action| match action {
        Action::FenceSource(options) => options.allow_everyone,
        _ => None,
    });
    let what = match (source.is_open_to_all.or(stated), destination.is_open_to_all) {
        (Some(false), Some(true)) => {
            "the destination lets everyone use what has no ACL, but the source does not"
        }
        (None, Some(true)) => {
            let what = format!("the source's {}, which it hides", fence::OPEN_BY_DEFAULT);
            return draft.account.not_checked.push(format!("{what}; the destination's is true"));
        }
        (Some(true), Some(false)) => {
            let what = "the source lets everyone use what has no ACL; the destination does not";
            return draft.warn(what.to_owned());
        }
        _ => return,
    };
    draft.open(Kind::Acl, Code::Authorizer, Finding::new(what).about(fence::OPEN_BY_DEFAULT));
}

fn compare(
    draft: &mut Draft<'_>,
    wanted: &BTreeSet<Acl>,
    copies: &BTreeSet<Acl>,
    fences: &BTreeSet<Acl>,
) {
    let query = draft.query;
    let were_shared: BTreeSet<_> = query.history.acls.iter().collect();
    let has_promoted = query.history.stops().next().is_some();
    let fenced = fence::of_other_migrations(wanted, &query.playbook.topics);
    let rules = |key| AclRules::parse(query.playbook.mirror_setting(key)?).ok();
    let include = rules("acls.include");
    let exclude = rules("acls.exclude");
    let mut shared = Vec::new();
    for acl in wanted.union(copies) {
        let name = acl.to_string();
        let finding = |what: String| Finding::new(what).about(&name);
        let was_shared = were_shared.contains(&name);
        let is_filtered = include.as_ref().is_some_and(|it| !it.matches(acl))
            || exclude.as_ref().is_some_and(|it| it.matches(acl));
        let is_old_fence = acl.resource_type == ResourceType::Topic
            && acl.principal == ANY_USER
            && fenced.contains(&*acl.resource_name);
        let mut leave_out = |why: &str| {
            draft.account.remark(format!("not copied, and {why}"), &name);
            draft.left_out(Kind::Acl, Code::Excluded, finding(format!("{acl} is {why}")));
        };
        let lacks = finding(format!("the destination lacks {acl}"));
        match (wanted.contains(acl), copies.contains(acl)) {
            (true, true) => {
                draft.moved(Kind::Acl, Code::Equal, finding(format!("both sides have {acl}")))
            }
            (true, false) if is_old_fence => {
                leave_out("taken for the fence of an earlier migration")
            }
            (true, false) if is_filtered => {
                leave_out("left out by the mirror's `acls.include` or `acls.exclude`");
            }
            (true, false) if was_shared && has_promoted => {
                draft.changed_on_destination(Kind::Acl, Code::AclMissing, lacks);
            }
            (true, false) => _ = draft.open(Kind::Acl, Code::AclMissing, lacks),
            _ if fences.contains(acl) && !fence::is_fence(acl) => {
                let what = format!("the source's fence was copied: {acl}");
                draft.open(Kind::Acl, Code::AclRevoked, finding(what));
            }
            _ if was_shared && !is_filtered => {
                let what =
                    format!("the source has deleted {acl}, but the destination still has it");
                draft.open(Kind::Acl, Code::AclRevoked, finding(what));
            }
            _ => draft.account.remark("only the destination has some ACLs", &name),
        }
        if was_shared || (wanted.contains(acl) && copies.contains(acl)) {
            shared.push(name);
        }
    }
    draft.account.shared_acls = Some(shared);
}

fn is_of_another_wave(query: &Query<'_>, acl: &Acl) -> bool {
    single_topic(acl).is_some_and(|topic| query.is_of_another_wave(topic))
}

/// The topic of an ACL that is about just one.
pub(super) fn single_topic(acl: &Acl) -> Option<&str> {
    let is_literal =
        acl.resource_type == ResourceType::Topic && acl.pattern == PatternType::Literal;
    (is_literal && acl.resource_name != WILDCARD).then_some(&acl.resource_name)
}

//! ACLs, users and quotas. None is carried back: who may use the source is its owner's decision.

use std::collections::BTreeSet;

use ferry_wire::security::Acl;

use super::{BothClusters, IdentityFacts, RollbackDraft};
use crate::code::Code;
use crate::finding::Finding;
use crate::judge::access::single_topic;
use crate::judge::facts::{Comparison, Counterparts, Unseen};
use crate::judge::{Kind, fence};

pub(super) fn judge(
    draft: &mut RollbackDraft<'_>,
    sides: BothClusters<'_>,
    identity: Option<&IdentityFacts>,
) {
    match (&sides.source.acls, &sides.destination.acls) {
        (Ok(originals), Ok(copies)) => {
            let none = BTreeSet::new();
            acls(draft, originals.as_ref().unwrap_or(&none), copies.as_ref().unwrap_or(&none));
        }
        (Err(unseen), _) => unseen_list(draft, Kind::Acl, "the source's ACLs", unseen),
        (_, Err(unseen)) => unseen_list(draft, Kind::Acl, "the destination's ACLs", unseen),
    }
    if let Some(identity) = identity {
        users(draft, identity);
        quotas(draft, identity);
    }
}

fn unseen_list(draft: &mut RollbackDraft<'_>, kind: Kind, subject: &str, unseen: &Unseen) {
    draft.unseen(kind, unseen, |why| Finding::new(format!("{subject} {why}")).about(subject));
}

/// What to say of something that the destination has and did not, or may not, have at the cut.
fn novelty(is_known: bool) -> &'static str {
    if is_known { "was made on the destination after the cut" } else { "may be new since the cut" }
}

fn acls(draft: &mut RollbackDraft<'_>, originals: &BTreeSet<Acl>, copies: &BTreeSet<Acl>) {
    let query = draft.query;
    let history = draft.query.history;
    let before = query.baseline().and_then(|it| it.acls.as_ref());
    let had: BTreeSet<_> = before.into_iter().flatten().chain(&history.acls).collect();
    let fences =
        history.cutovers().flat_map(|it| it.destination_fence.iter().chain([&it.source_fence]));
    let fences: BTreeSet<_> = fences.flat_map(fence::acls_of).collect();
    for acl in originals.union(copies).filter(|it| !fences.contains(it) && !fence::is_probe(it)) {
        let name = acl.to_string();
        let finding = |what: &str| Finding::new(format!("{acl} {what}")).about(&name);
        let is_elsewhere = single_topic(acl).is_some_and(|topic| !query.covers(topic));
        match (originals.contains(acl), copies.contains(acl), had.contains(&name)) {
            (true, true, _) => draft.moved(Kind::Acl, Code::Equal, finding("is on both sides")),
            (true, false, false) => {}
            (false, _, true) => draft.left_out(Kind::Acl, finding("is from before the cut")),
            _ if is_elsewhere => {
                draft.left_out(Kind::Acl, finding("is about a topic outside this rollback"));
            }
            (true, ..) => {
                let what = "was deleted on the destination, but the source still has it";
                draft.open(Kind::Acl, Code::AclNotReturned, finding(what));
            }
            _ => {
                let what = format!("{}, and the source lacks it", novelty(before.is_some()));
                draft.open(Kind::Acl, Code::AclNotReturned, finding(&what));
            }
        }
    }
}

/// Whether the source has it, and how the two compare. It is `None` if the source does not say.
fn on_source(pairs: Option<&Counterparts>, subject: &str) -> Option<Option<Comparison>> {
    Some(pairs?.get(subject).filter(|it| it.version.is_some()).map(|it| it.destination))
}

fn users(draft: &mut RollbackDraft<'_>, identity: &IdentityFacts) {
    let now = match &identity.users {
        Ok(now) => now,
        Err(unseen) => return unseen_list(draft, Kind::User, "the destination's users", unseen),
    };
    let history = draft.query.history;
    let pairs = identity.user_pairs.as_ref();
    let before = draft.query.baseline().and_then(|it| it.users.as_ref());
    let had: BTreeSet<_> = before.into_iter().flatten().chain(history.users.keys()).collect();
    for subject in now.iter().chain(had.iter().copied()).collect::<BTreeSet<_>>() {
        let finding = |what: &str| Finding::new(format!("{subject} {what}")).about(subject);
        let version = pairs.and_then(|it| it.get(subject)).map(|it| &it.version);
        let copied = history.users.get(subject);
        let (code, what) = match (now.contains(subject), on_source(pairs, subject)) {
            (_, Some(Some(Comparison::Equal))) | (false, Some(None)) => {
                draft.moved(Kind::User, Code::Equal, finding("is the same on both sides"));
                continue;
            }
            (false, _) => (Code::UserNotReturned, "was deleted on the destination alone".into()),
            (true, Some(Some(_))) if !had.contains(subject) => {
                (Code::UserNotReturned, "was set on the destination, and may differ".into())
            }
            (true, _) if !had.contains(subject) => {
                (Code::UserNotReturned, novelty(before.is_some()).to_owned())
            }
            (true, Some(Some(Comparison::Different))) if copied.is_some() && copied == version => {
                (Code::UserNotReturned, "was changed on the destination".into())
            }
            (true, None | Some(Some(Comparison::Present))) if copied.is_some() => {
                (Code::PasswordUnseen, "was copied, but cannot be compared now".into())
            }
            _ => {
                let unchecked =
                    "passwords changed on the destination that `copy_users` did not set";
                if copied.is_none() && !draft.account.not_checked.iter().any(|it| it == unchecked) {
                    draft.account.not_checked.push(unchecked.to_owned());
                }
                draft.left_out(Kind::User, finding("is from before the cut"));
                continue;
            }
        };
        draft.open(Kind::User, code, finding(&what));
    }
}

fn quotas(draft: &mut RollbackDraft<'_>, identity: &IdentityFacts) {
    let history = draft.query.history;
    let now = match &identity.quotas {
        Ok(now) => now,
        // A playbook that leaves quotas alone need not have the right to see them.
        Err(unseen) if unseen.is_denied && !history.has_done("copy_quotas") => {
            let what = "quotas: that takes DescribeConfigs on the destination cluster";
            return draft.account.not_checked.push(what.to_owned());
        }
        Err(unseen) => return unseen_list(draft, Kind::Quota, "the destination's quotas", unseen),
    };
    let before = draft.query.baseline().and_then(|it| it.quotas.as_ref());
    let had = before.into_iter().flat_map(|it| it.keys()).chain(history.quotas.keys());
    for subject in now.keys().chain(had).collect::<BTreeSet<_>>() {
        let finding = |what: &str| Finding::new(format!("{subject} {what}")).about(subject);
        let copied = history.quotas.get(subject).and_then(Option::as_ref);
        let then = copied.or(before.and_then(|it| it.get(subject)));
        let what = match (now.get(subject), on_source(identity.quota_pairs.as_ref(), subject)) {
            (_, Some(Some(Comparison::Equal))) | (None, Some(None)) => {
                draft.moved(Kind::Quota, Code::Equal, finding("is the same on both sides"));
                continue;
            }
            (now, _) if now == then => {
                draft.left_out(Kind::Quota, finding("is as it was before the cut"));
                continue;
            }
            (None, _) => "was deleted on the destination alone".to_owned(),
            (Some(now), _) if then.is_some() => format!("became {now} on the destination alone"),
            (Some(_), _) => novelty(before.is_some()).to_owned(),
        };
        draft.open(Kind::Quota, Code::QuotaNotReturned, finding(&what));
    }
}

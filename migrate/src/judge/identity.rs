//! SCRAM users and quotas: the destination has the source's, and none that the source has deleted.

use super::facts::{Comparison, Counterpart, Counterparts, Facts, Seen};
use super::{Draft, Kind};
use crate::code::Code;
use crate::failure::Failure;
use crate::finding::Finding;
use crate::journal::Ledger;

pub(super) fn judge(draft: &mut Draft<'_>, facts: &Facts) {
    let history = draft.query.history;
    let users = Category {
        kind: Kind::User,
        name: "users",
        step: "copy_users",
        differs: Code::UserDiffers,
        ledger: &history.users,
    };
    users.judge(draft, facts.users.as_ref());
    let quotas = Category {
        kind: Kind::Quota,
        name: "quotas",
        step: "copy_quotas",
        differs: Code::QuotaDiffers,
        ledger: &history.quotas,
    };
    quotas.judge(draft, facts.quotas.as_ref());
}

struct Category<'a> {
    kind: Kind,
    name: &'a str,
    /// The step that has them follow the source.
    step: &'a str,
    differs: Code,
    ledger: &'a Ledger,
}

impl Category<'_> {
    fn judge(&self, draft: &mut Draft<'_>, copies: Option<&Seen<Counterparts>>) {
        if !draft.query.history.has_done(self.step) {
            let why = format!("the playbook has run no {}", self.step);
            draft.account.not_checked.push(format!("{}: {why}", self.name));
            let known = copies.into_iter().flatten().flatten();
            for (subject, _) in known.filter(|(_, copy)| copy.version.is_some()) {
                let finding = Finding::new(format!("{subject}: {why}")).about(subject);
                draft.left_out(self.kind, Code::Excluded, finding);
            }
            return;
        }
        match copies {
            Some(Ok(copies)) => copies.iter().for_each(|(it, copy)| self.compare(draft, it, copy)),
            Some(Err(unseen)) => draft.unseen(self.kind, unseen, |why| {
                Finding::new(format!("the {} {why}", self.name)).about(self.name)
            }),
            None => {}
        }
    }

    fn compare(&self, draft: &mut Draft<'_>, subject: &str, copy: &Counterpart) {
        let finding = |what: &str| Finding::new(format!("{subject} {what}")).about(subject);
        let copied = self.ledger.get(subject);
        if copy.version.is_none() {
            if copied.is_some() {
                let what = "was deleted on the source, but the destination still has it";
                draft.open(self.kind, self.differs, finding(what));
            }
            return;
        }
        let is_as_copied = copied == Some(&copy.version);
        let is_owners_change = is_as_copied && draft.query.history.stops().next().is_some();
        let (code, what) = match copy.destination {
            Comparison::Equal => {
                return draft.moved(self.kind, Code::Equal, finding("is equal on both sides"));
            }
            Comparison::Present if is_as_copied => {
                return draft.moved(self.kind, Code::Copied, finding("is still as it was copied"));
            }
            Comparison::Different if self.keeps_its_own(draft, subject) => {
                let what = "stays as the destination had it; `replace: true` overwrites it";
                draft.warn(finding(what).message);
                return draft.left_out(self.kind, Code::Excluded, finding(what));
            }
            Comparison::Present if copied.is_none() => (
                Code::PasswordUnseen,
                "was neither copied nor compared: that takes `source.zookeeper`",
            ),
            Comparison::Unsupported => {
                (Code::Unsupported, "is not copied: Ferry has no such quota")
            }
            Comparison::Absent => (self.differs, "is missing on the destination"),
            Comparison::Different | Comparison::Present => {
                (self.differs, "differs between the clusters")
            }
        };
        if is_owners_change {
            draft.changed_on_destination(self.kind, code, finding(what));
        } else if code != self.differs && !draft.query.promotes() {
            // No application moves, so nobody can miss it yet.
            draft.warn(finding(what).message);
            draft.left_out(self.kind, Code::Waiting, finding(what));
        } else {
            draft.open(self.kind, code, finding(what));
        }
    }

    fn keeps_its_own(&self, draft: &Draft<'_>, subject: &str) -> bool {
        self.kind == Kind::User && draft.query.history.kept_users.contains(subject)
    }
}

pub fn needs_zookeeper(what: &str) -> Failure {
    Failure::found(format!("this source gives its {what} only through ZooKeeper"))
        .remedy("Add `zookeeper: host:2181` under `source`, or remove the step.")
}

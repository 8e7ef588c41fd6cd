//! SCRAM users and quotas: the destination has the source's, and none that the source has deleted.

use super::{Books, Copies, Copy, Facts, Kind, Likeness, Seen};
use crate::code::Code;
use crate::failure::Finding;
use crate::journal::Ledger;

pub(super) fn judge(books: &mut Books<'_>, facts: &Facts) {
    let history = books.question.history;
    let users = Sort {
        kind: Kind::User,
        name: "users",
        step: "copy_users",
        differs: Code::UserDiffers,
        ledger: &history.users,
    };
    users.judge(books, facts.users.as_ref());
    let quotas = Sort {
        kind: Kind::Quota,
        name: "quotas",
        step: "copy_quotas",
        differs: Code::QuotaDiffers,
        ledger: &history.quotas,
    };
    quotas.judge(books, facts.quotas.as_ref());
}

struct Sort<'a> {
    kind: Kind,
    name: &'a str,
    /// The step that has them follow the source.
    step: &'a str,
    differs: Code,
    ledger: &'a Ledger,
}

impl Sort<'_> {
    fn judge(&self, books: &mut Books<'_>, copies: Option<&Seen<Copies>>) {
        if !books.question.history.has_done(self.step) {
            let why = format!("the playbook has run no {}", self.step);
            books.account.not_checked.push(format!("{}: {why}", self.name));
            let known = copies.into_iter().flatten().flatten();
            for (subject, _) in known.filter(|(_, copy)| copy.version.is_some()) {
                let finding = Finding::new(format!("{subject}: {why}")).about(subject);
                books.left_out(self.kind, Code::Excluded, finding);
            }
            return;
        }
        match copies {
            Some(Ok(copies)) => copies.iter().for_each(|(it, copy)| self.compare(books, it, copy)),
            Some(Err(unseen)) => books.unseen(self.kind, unseen, |why| {
                Finding::new(format!("the {} {why}", self.name)).about(self.name)
            }),
            None => {}
        }
    }

    fn compare(&self, books: &mut Books<'_>, subject: &str, copy: &Copy) {
        let finding = |what: &str| Finding::new(format!("{subject} {what}")).about(subject);
        let copied = self.ledger.get(subject);
        if copy.version.is_none() {
            if copied.is_some() {
                let what = "was deleted on the source, but the destination still has it";
                books.open(self.kind, self.differs, finding(what));
            }
            return;
        }
        let is_as_copied = copied == Some(&copy.version);
        let is_owners_change = is_as_copied && books.question.history.stops().next().is_some();
        let (code, what) = match copy.destination {
            Likeness::Equal => {
                return books.moved(self.kind, Code::Equal, finding("is equal on both sides"));
            }
            Likeness::Present if is_as_copied => {
                return books.moved(self.kind, Code::Copied, finding("is still as it was copied"));
            }
            Likeness::Different if self.keeps_its_own(books, subject) => {
                let what = "stays as the destination had it; `replace: true` overwrites it";
                books.warn(finding(what).message);
                return books.left_out(self.kind, Code::Excluded, finding(what));
            }
            Likeness::Present if copied.is_none() => (
                Code::PasswordUnseen,
                "was neither copied nor compared: that takes `source.zookeeper`",
            ),
            Likeness::Unsupported => (Code::Unsupported, "is not copied: Ferry has no such quota"),
            Likeness::Absent => (self.differs, "is missing on the destination"),
            Likeness::Different | Likeness::Present => {
                (self.differs, "differs between the clusters")
            }
        };
        if is_owners_change {
            books.changed_on_destination(self.kind, code, finding(what));
        } else if code != self.differs && !books.question.promotes() {
            // No application moves, so nobody can miss it yet.
            books.warn(finding(what).message);
            books.left_out(self.kind, Code::Waiting, finding(what));
        } else {
            books.open(self.kind, code, finding(what));
        }
    }

    fn keeps_its_own(&self, books: &Books<'_>, subject: &str) -> bool {
        self.kind == Kind::User && books.question.history.kept_users.contains(subject)
    }
}

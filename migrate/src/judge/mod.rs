//! One account of everything: what has become of each topic, partition, group, config, ACL, user
//! and quota. It is a pure function of the two clusters' facts, the journal and the playbook.

mod access;
mod claims;
mod cleanup;
pub mod clients;
mod configs;
mod facts;
pub mod fence;
mod groups;
mod identity;
mod mirror;
mod mirror_back;
pub mod preflight;
pub mod progress;
mod query;
mod records;
mod retirement;
pub mod rollback;
mod selection;
mod summary;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::time::SystemTime;

use ferry_wire::TopicPartition;
use serde::Serialize;

use crate::code::Code;
use crate::failure::Failure;
use crate::finding::Finding;
use crate::journal::{Agreed, Bounds, Cut, Overrides};
use crate::playbook::Accept;
use crate::words::{self, count, some_of};
use query::Stage;

pub use claims::differences_found;
pub use cleanup::Cleanup;
pub use facts::{
    ClusterFacts, Comparison, Counterpart, Counterparts, Disks, Facts, Group, LEASE_PROTOCOL_TYPE,
    Seen, Topic, Topics, Unseen, is_own_group, overrides, partitions_of, value, workers_group,
};
pub use identity::needs_zookeeper;
pub use mirror::Mirror;
pub use query::{Aspects, Focus, Occasion, Query};
pub use records::records_claim;
pub use retirement::{
    has_unnamed_reads, positions_at_stops, quiet_claim, retirement_claim, still_in_use,
};
pub use selection::{is_application_topic, nothing_selected, refuse_missing, unmatched_patterns};
pub use summary::{PauseTaken, Summary};
pub use topics::short_of_cut;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cluster,
    Topic,
    Partition,
    Group,
    Config,
    Acl,
    User,
    Quota,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Open,
    Accepted,
    LeftOut,
    Moved,
}

/// One line of the account. The names and fields here are the JSON format.
#[derive(Debug, Clone, Serialize)]
pub struct Item {
    pub kind: Kind,
    pub status: Status,
    pub wave: Option<String>,
    /// Its message is the evidence, or the reason.
    #[serde(flatten)]
    pub finding: Finding,
    pub seen: String,
}

/// One partition on both sides.
#[derive(Debug, Clone, Copy)]
pub struct Pair {
    pub source: Bounds,
    pub destination: Bounds,
    /// It is `None` while the partition is mirrored.
    pub cut: Option<Cut>,
}

#[derive(Debug, Clone)]
pub struct Account {
    pub time: SystemTime,
    pub items: Vec<Item>,
    pub pairs: BTreeMap<TopicPartition, Pair>,
    /// What the two sides agree on in the topics that are being promoted.
    pub agreed: Agreed,
    /// The destination's overrides of each topic that was compared.
    pub configs: BTreeMap<String, Overrides>,
    /// The ACLs that both sides have, and those that both had and one still has.
    pub shared_acls: Option<Vec<String>>,
    /// The mirror's mark of each copy.
    pub marks: BTreeMap<TopicPartition, String>,
    /// Something could not be seen for a reason that may pass by itself.
    pub may_pass: bool,
    /// These groups still have members on the source, in topics that have been cut.
    pub stragglers: BTreeSet<String>,
    /// Some waves were not looked at.
    pub is_partial: bool,
    warnings: Vec<String>,
    /// It maps each remark to the names that it applies to.
    remarks: BTreeMap<String, BTreeSet<String>>,
    not_checked: Vec<String>,
}

/// The account's totals, for JSON.
#[derive(Debug, Clone, Serialize)]
pub struct Totals {
    pub time: String,
    pub moved: usize,
    pub left_out: usize,
    pub accepted: usize,
    pub open: usize,
}

impl Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [moved, left_out, accepted, open] =
            [self.moved, self.left_out, self.accepted, self.open].map(words::number);
        let time = &self.time;
        write!(
            f,
            "The account of {time}: {moved} moved, {left_out} left out, {accepted} accepted, {open} open."
        )
    }
}

pub fn draw(query: &Query<'_>, facts: &Facts) -> Account {
    let mut account = Account::new(facts.time);
    if query.focus.is_partial() {
        account.is_partial = true;
        account.not_checked.push("other waves".to_owned());
    }
    let mut draft = Draft { query, mirror: &facts.mirror, account };
    for (side, cluster) in [("source", &facts.source), ("destination", &facts.destination)] {
        if let Err(unseen) = cluster {
            draft.unseen(Kind::Cluster, unseen, |why| {
                Finding::new(format!("the {side} {why}")).about(side)
            });
        }
    }
    if let (Ok(source), Ok(destination)) = (&facts.source, &facts.destination) {
        topics::judge(&mut draft, source, destination, facts);
        if query.aspects.groups {
            groups::judge(&mut draft, source, destination);
        }
        if query.aspects.configs {
            configs::judge(&mut draft, source, destination);
        }
        if query.aspects.access {
            access::judge(&mut draft, source, destination);
        }
        if query.aspects.identity {
            identity::judge(&mut draft, facts);
        }
    }
    Account { marks: facts.mirror.marks.clone(), ..draft.account }
}

/// Whether the playbook accepts this finding. A topic's name stands for all its partitions.
pub fn is_accepted(accept: &Accept, finding: &Finding) -> bool {
    let whole_topic = finding.topic.as_ref().filter(|_| finding.group.is_none());
    let mut subjects = finding.subject.iter().chain(whole_topic);
    finding.code.is_some_and(|code| subjects.any(|subject| accept.has(code.name(), subject)))
}

/// The account while it is being drawn.
struct Draft<'a> {
    query: &'a Query<'a>,
    mirror: &'a Mirror,
    account: Account,
}

impl Draft<'_> {
    fn stage(&self, topic: &str) -> Stage {
        self.query.stage(topic, self.mirror)
    }

    fn is_paused(&self, topic: &str) -> bool {
        self.query.is_paused(self.query.wave_of(topic))
    }

    fn enter(&mut self, kind: Kind, status: Status, finding: Finding) {
        let wave = finding.topic.as_ref().and_then(|topic| self.query.wave_of(topic)).cloned();
        self.account.enter(kind, status, wave, finding);
    }

    fn moved(&mut self, kind: Kind, code: Code, finding: Finding) {
        assert!(!code.is_open(), "{code} cannot count as moved");
        self.enter(kind, Status::Moved, finding.coded(code));
    }

    fn left_out(&mut self, kind: Kind, code: Code, finding: Finding) {
        self.enter(kind, Status::LeftOut, finding.coded(code));
    }

    /// Leaves the finding open, unless the playbook has an answer to it. Returns whether it is.
    fn open(&mut self, kind: Kind, code: Code, finding: Finding) -> bool {
        assert!(code.is_open(), "{code} has no remedy, and cannot be accepted");
        let finding = finding.coded(code);
        let playbook = &self.query.playbook;
        let (status, why) = if is_accepted(&playbook.accept, &finding) {
            (Status::Accepted, "accepted")
        } else if playbook.ignores(code.name()) {
            (Status::LeftOut, "ignored by `preflight`")
        } else if self.query.is_forced(finding.topic.as_deref()) {
            (Status::LeftOut, "given up by `force`")
        } else {
            self.enter(kind, Status::Open, finding.acceptable());
            return true;
        };
        self.warn(format!("{why}: {}", finding.message));
        self.enter(kind, status, finding);
        false
    }

    fn unseen(&mut self, kind: Kind, unseen: &Unseen, finding: impl FnOnce(String) -> Finding) {
        let code = unseen.code();
        let is_open = self.open(kind, code, finding(format!("could not be seen: {}", unseen.why)));
        self.account.may_pass |= is_open && unseen.is_passing;
    }

    /// Enters what was equal at the cut, and has since been changed on the destination alone. That
    /// is its new owner's right, so only a check that was asked for by name takes it for a
    /// difference.
    fn changed_on_destination(&mut self, kind: Kind, code: Code, finding: Finding) {
        if self.query.occasion == Occasion::Check {
            self.open(kind, code, finding);
        } else {
            self.warn(format!("changed on the destination since the cut: {}", finding.message));
            self.moved(kind, Code::ChangedOnDestination, finding);
        }
    }

    fn warn(&mut self, warning: String) {
        self.account.warnings.push(warning);
    }
}

impl Account {
    fn new(time: SystemTime) -> Self {
        Self {
            time,
            items: Vec::new(),
            pairs: BTreeMap::new(),
            agreed: Agreed::default(),
            configs: BTreeMap::new(),
            shared_acls: None,
            marks: BTreeMap::new(),
            may_pass: false,
            stragglers: BTreeSet::new(),
            is_partial: false,
            warnings: Vec::new(),
            remarks: BTreeMap::new(),
            not_checked: Vec::new(),
        }
    }

    fn enter(&mut self, kind: Kind, status: Status, wave: Option<String>, finding: Finding) {
        assert!(finding.code.is_some(), "each item of an account has a code");
        let seen = words::time(self.time);
        self.items.push(Item { kind, status, wave, finding, seen });
    }

    /// Adds `name` to those of which `what` is said, in one warning for all of them.
    fn remark(&mut self, what: impl Display, name: impl Display) {
        self.remarks.entry(what.to_string()).or_default().insert(name.to_string());
    }

    pub fn open_items(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|item| item.status == Status::Open)
    }

    pub fn open(&self) -> Vec<Finding> {
        self.open_items().map(|item| item.finding.clone()).collect()
    }

    /// The open findings of these kinds, and of a cluster that could not be seen at all.
    pub fn open_in(&self, kinds: &[Kind]) -> Vec<Finding> {
        let counts = |item: &&Item| item.kind == Kind::Cluster || kinds.contains(&item.kind);
        self.open_items().filter(counts).map(|item| item.finding.clone()).collect()
    }

    /// One of the clusters could not be seen at all.
    pub fn is_blind(&self) -> bool {
        self.open_items().any(|item| item.kind == Kind::Cluster)
    }

    pub fn warnings(&self) -> Vec<String> {
        let remarks =
            self.remarks.iter().map(|(what, names)| format!("{what} ({})", some_of(names)));
        self.warnings.iter().cloned().chain(remarks).collect()
    }

    pub fn totals(&self) -> Totals {
        let all = |status| self.items.iter().filter(|item| item.status == status).count();
        Totals {
            time: words::time(self.time),
            moved: all(Status::Moved),
            left_out: all(Status::LeftOut),
            accepted: all(Status::Accepted),
            open: all(Status::Open),
        }
    }

    /// Fails with exit code 3 if anything is open. `what` says what that stands in the way of.
    pub fn require_closed(&self, what: &str) -> Result<(), Failure> {
        let open = self.open();
        if open.is_empty() {
            return Ok(());
        }
        let message = format!("{what}: the account has {}", count(open.len(), "open finding"));
        Err(Failure::open(message, open))
    }
}

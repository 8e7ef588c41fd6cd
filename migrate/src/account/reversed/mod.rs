//! The account, reversed: what has become of all that was made or changed on the destination since
//! the cut. It is a pure function too, and also lists what a rollback can still carry back.

mod access;
mod configs;
mod positions;
mod question;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use ferry_wire::{Offset, TopicPartition};

use super::{Account, Cluster, Copies, Item, Kind, Seen, Status, Unseen, is_accepted};
use crate::code::Code;
use crate::failure::Finding;
use crate::journal::{Overrides, Positions, Return, SettledPositions};
use crate::report::Summary;
use crate::report::words::{self, count};
pub use configs::is_lenient;
pub use question::Question;

pub struct Facts {
    pub time: SystemTime,
    /// A fence's size limit is left out of each side's configs.
    pub source: Seen<Cluster>,
    pub destination: Seen<Cluster>,
    pub mirroring: Mirroring,
    /// Absent if no topic of the destination can have been used.
    pub identity: Option<Identity>,
}

/// The destination's own word on what it has let applications write to.
#[derive(Default)]
pub struct Mirroring {
    pub read_only: BTreeSet<String>,
    /// Partitions that are on their way to being writable.
    pub stopping: BTreeSet<TopicPartition>,
    /// Where the mirror says that a stop has ended its copy, whoever asked for it.
    pub cuts: BTreeMap<TopicPartition, Offset>,
    /// Where the logs say so, of partitions that the mirror does not list.
    pub leaps: BTreeMap<TopicPartition, Offset>,
}

impl Mirroring {
    fn cut(&self, place: &TopicPartition) -> Option<Offset> {
        self.cuts.get(place).or(self.leaps.get(place)).copied()
    }
}

pub struct Identity {
    /// The destination's, by subject.
    pub users: Seen<BTreeSet<String>>,
    pub quotas: Seen<BTreeMap<String, String>>,
    /// Both sides, if the source shows its own.
    pub user_pairs: Option<Copies>,
    pub quota_pairs: Option<Copies>,
}

/// What a rollback can do about the open findings, and what stands in its way.
#[derive(Default)]
pub struct Work {
    /// The waves that have made something writable.
    pub promoted: BTreeSet<Option<String>>,
    /// The destination's writable topics, by wave, with their partition counts.
    pub topics: BTreeMap<Option<String>, BTreeMap<String, usize>>,
    /// Topics that the source lacks, or has fewer partitions of.
    pub missing: BTreeSet<String>,
    pub partitions: BTreeMap<TopicPartition, Return>,
    /// Those of `partitions` that the journal does not have yet.
    pub fresh: BTreeSet<TopicPartition>,
    /// Each value to set on the source, with the one that it has now.
    pub configs: BTreeMap<String, BTreeMap<String, (String, String)>>,
    pub commits: Positions,
    /// The groups that need a commit on the source, now or once their records are there.
    pub groups: BTreeSet<String>,
    /// What the journal should remember as done.
    pub settled_positions: SettledPositions,
    pub settled_configs: BTreeMap<String, Overrides>,
    /// Groups that were moved early, where the two sides now agree on a later position.
    pub moved_on: Positions,
    /// The open findings that forbid a fence.
    pub obstacles: Vec<Finding>,
}

pub struct Reversed {
    pub account: Account,
    pub work: Work,
}

pub fn draw(question: &Question<'_>, facts: &Facts) -> Reversed {
    let mut work = Work::default();
    work.promoted.extend(question.cutovers().filter_map(|(wave, cutover)| {
        (cutover.stop.is_some() || cutover.destination_fence.is_some()).then_some(wave)
    }));
    let mut books = Books { question, account: Account::new(facts.time), work };
    for (side, cluster) in [("source", &facts.source), ("destination", &facts.destination)] {
        if let Err(unseen) = cluster {
            books.unseen(Kind::Cluster, unseen, |why| {
                Finding::new(format!("the {side} {why}")).about(side)
            });
        }
    }
    if let (Ok(source), Ok(destination)) = (&facts.source, &facts.destination) {
        let sides = Sides { source, destination, mirroring: &facts.mirroring };
        topics::judge(&mut books, sides);
        positions::judge(&mut books, sides);
        configs::judge(&mut books, sides);
        if !books.work.promoted.is_empty() {
            access::judge(&mut books, sides, facts.identity.as_ref());
        }
    }
    Reversed { account: books.account, work: books.work }
}

#[derive(Clone, Copy)]
struct Sides<'a> {
    source: &'a Cluster,
    destination: &'a Cluster,
    mirroring: &'a Mirroring,
}

/// The account while it is being drawn.
struct Books<'a> {
    question: &'a Question<'a>,
    account: Account,
    work: Work,
}

impl Books<'_> {
    fn enter(&mut self, kind: Kind, status: Status, finding: Finding) {
        let wave = finding.topic.as_ref().and_then(|topic| self.question.wave_of(topic));
        let seen = words::time(self.account.time);
        self.account.items.push(Item { kind, status, wave, finding, seen });
    }

    fn moved(&mut self, kind: Kind, code: Code, finding: Finding) {
        self.enter(kind, Status::Moved, finding.coded(code));
    }

    fn left_out(&mut self, kind: Kind, finding: Finding) {
        self.enter(kind, Status::LeftOut, finding.coded(Code::Excluded));
    }

    /// Leaves the finding open, unless the playbook accepts it. Returns it if it is open.
    fn open(&mut self, kind: Kind, code: Code, finding: Finding) -> Option<Finding> {
        let mut finding = finding.coded(code);
        if is_accepted(&self.question.playbook.accept, &finding) {
            self.account.warnings.push(format!("accepted: {}", finding.message));
            self.enter(kind, Status::Accepted, finding);
            return None;
        }
        let owner = finding.group.as_ref().or(finding.topic.as_ref());
        if let Some(why) = owner.and_then(|it| self.question.refusals.get(&(code, it.clone()))) {
            finding.message += &format!("; {why}");
        }
        let finding = finding.acceptable();
        self.enter(kind, Status::Open, finding.clone());
        Some(finding)
    }

    /// For a finding that must be settled before anything is fenced.
    fn obstacle(&mut self, kind: Kind, code: Code, finding: Finding) {
        let open = self.open(kind, code, finding);
        self.work.obstacles.extend(open);
    }

    fn unseen(&mut self, kind: Kind, unseen: &Unseen, finding: impl FnOnce(String) -> Finding) {
        let code = if unseen.is_denied { Code::Permission } else { Code::Unseen };
        let open = self.open(kind, code, finding(format!("could not be seen: {}", unseen.why)));
        self.account.may_pass |= open.is_some() && unseen.is_passing;
        // Records and positions can go back without a sight of these.
        if !matches!(kind, Kind::Acl | Kind::User | Kind::Quota) {
            self.work.obstacles.extend(open);
        }
    }

    fn remark(&mut self, what: &str, name: impl ToString) {
        self.account.remarks.entry(what.to_owned()).or_default().insert(name.to_string());
    }
}

impl Reversed {
    /// The items of this wave and kind that a rollback has carried back.
    fn returned(&self, wave: &Option<String>, kind: Kind) -> impl Iterator<Item = &Finding> {
        let counts = move |item: &&Item| {
            (item.kind, item.status, &item.wave) == (kind, Status::Moved, wave)
                && matches!(item.finding.code, Some(Code::Returned | Code::Equal))
        };
        self.account.items.iter().filter(counts).map(|item| &item.finding)
    }

    /// What has gone back in one wave, in words.
    pub fn claim(&self, wave: &Option<String>, question: &Question<'_>) -> String {
        let partitions = question.history.returned.partitions.values();
        let records: i64 = partitions.filter(|it| it.wave == *wave).map(Return::records).sum();
        let groups: BTreeSet<_> = self.returned(wave, Kind::Group).map(|it| &it.group).collect();
        let mut claim = format!(
            "{} copied back and read equal on the source; positions of {} moved back",
            count(records, "record"),
            count(groups.len(), "group")
        );
        if let configs @ 1.. = self.returned(wave, Kind::Config).count() {
            claim += &format!("; {} carried back", count(configs, "changed config"));
        }
        claim
    }

    /// It has no message yet.
    pub fn summary(&self, question: &Question<'_>) -> Summary {
        let mut summary = Summary {
            account: Some(self.account.totals()),
            warnings: self.account.warnings(),
            not_checked: self.account.not_checked.clone(),
            ..Summary::default()
        };
        let waves = question.cutovers().map(|(wave, _)| wave);
        let mut waves = BTreeSet::from_iter(waves.chain(self.work.promoted.iter().cloned()));
        waves.retain(|wave| question.wave.is_none() || wave.as_deref() == question.wave);
        for wave in waves {
            let early = self.returned(&wave, Kind::Group).count();
            let claim = if self.work.promoted.contains(&wave) {
                Some(self.claim(&wave, question))
            } else {
                let positions = count(early, "position");
                (early > 0).then(|| format!("{positions} of moved groups equal on both sides"))
            };
            let found = Summary { proven: Vec::from_iter(claim), ..Summary::default() };
            summary.add_part(wave.as_ref(), found);
        }
        summary
    }
}

//! The account of a rollback: what has become of all that was made or changed on the destination
//! since the cut. It is a pure function too, and also lists what a rollback can still carry back.

mod access;
mod configs;
mod limits;
mod positions;
mod query;
mod topics;
mod way;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use ferry_wire::{Offset, TopicPartition};

use super::facts::{ClusterFacts, Counterparts, Seen, Unseen};
use super::summary::Summary;
use super::{Account, Item, Kind, Status, is_accepted};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::{Overrides, Positions, Return, SettledPositions};
use crate::words::count;

pub use configs::is_lenient;
pub use limits::TopicLimits;
pub use query::RollbackQuery;
pub use way::{Backlog, SourceAbilities, Way, choose_way};

pub struct RollbackFacts {
    pub time: SystemTime,
    /// A fence's size limit is left out of each side's configs.
    pub source: Seen<ClusterFacts>,
    pub destination: Seen<ClusterFacts>,
    pub mirroring: Mirroring,
    /// It is `None` if no topic of the destination can have been used.
    pub identity: Option<IdentityFacts>,
}

/// The destination's own word on what it has let applications write to.
#[derive(Default)]
pub struct Mirroring {
    pub read_only: BTreeSet<String>,
    /// These partitions are on their way to being writable.
    pub stopping: BTreeSet<TopicPartition>,
    /// Where the mirror says that a stop has ended its copy, whoever asked for it.
    pub cuts: BTreeMap<TopicPartition, Offset>,
    /// Where the logs say so, of partitions that the mirror does not list.
    pub leaps: BTreeMap<TopicPartition, Offset>,
}

impl Mirroring {
    fn cut(&self, partition: &TopicPartition) -> Option<Offset> {
        self.cuts.get(partition).or(self.leaps.get(partition)).copied()
    }
}

pub struct IdentityFacts {
    /// These are the destination's users, by subject.
    pub users: Seen<BTreeSet<String>>,
    pub quotas: Seen<BTreeMap<String, String>>,
    /// Both sides, if the source shows its own.
    pub user_pairs: Option<Counterparts>,
    pub quota_pairs: Option<Counterparts>,
}

/// What a rollback can do about the open findings, and what stands in its way.
#[derive(Default)]
pub struct Work {
    /// The waves that have made something writable.
    pub promoted: BTreeSet<Option<String>>,
    /// The destination's writable topics, by wave, with their partition counts.
    pub topics: BTreeMap<Option<String>, BTreeMap<String, usize>>,
    /// The source lacks these topics, or has fewer partitions of them.
    pub missing: BTreeSet<String>,
    pub partitions: BTreeMap<TopicPartition, Return>,
    /// The journal does not have these of `partitions` yet.
    pub fresh: BTreeSet<TopicPartition>,
    /// It has each value to set on the source, with the one that it has now.
    pub configs: BTreeMap<String, BTreeMap<String, (String, String)>>,
    pub commits: Positions,
    /// The groups that need a commit on the source, now or once their records are there.
    pub groups: BTreeSet<String>,
    /// What the journal should remember as done.
    pub settled_positions: SettledPositions,
    pub settled_configs: BTreeMap<String, Overrides>,
    /// These groups were moved early, and the two sides now agree on a later position.
    pub moved_on: Positions,
    /// The open findings that forbid a fence.
    pub obstacles: Vec<Finding>,
}

pub struct Assessment {
    pub account: Account,
    pub work: Work,
}

pub fn draw(query: &RollbackQuery<'_>, facts: &RollbackFacts) -> Assessment {
    let mut work = Work::default();
    work.promoted.extend(query.cutovers().filter_map(|(wave, cutover)| {
        (cutover.stop.is_some() || cutover.destination_fence.is_some()).then_some(wave)
    }));
    let mut draft = RollbackDraft { query, account: Account::new(facts.time), work };
    for (side, cluster) in [("source", &facts.source), ("destination", &facts.destination)] {
        if let Err(unseen) = cluster {
            draft.unseen(Kind::Cluster, unseen, |why| {
                Finding::new(format!("the {side} {why}")).about(side)
            });
        }
    }
    if let (Ok(source), Ok(destination)) = (&facts.source, &facts.destination) {
        let sides = BothClusters { source, destination, mirroring: &facts.mirroring };
        topics::judge(&mut draft, sides);
        positions::judge(&mut draft, sides);
        configs::judge(&mut draft, sides);
        if !draft.work.promoted.is_empty() {
            access::judge(&mut draft, sides, facts.identity.as_ref());
        }
    }
    Assessment { account: draft.account, work: draft.work }
}

#[derive(Clone, Copy)]
struct BothClusters<'a> {
    source: &'a ClusterFacts,
    destination: &'a ClusterFacts,
    mirroring: &'a Mirroring,
}

/// The account while it is being drawn.
struct RollbackDraft<'a> {
    query: &'a RollbackQuery<'a>,
    account: Account,
    work: Work,
}

impl RollbackDraft<'_> {
    fn enter(&mut self, kind: Kind, status: Status, finding: Finding) {
        let wave = finding.topic.as_ref().and_then(|topic| self.query.wave_of(topic));
        self.account.enter(kind, status, wave, finding);
    }

    fn moved(&mut self, kind: Kind, code: Code, finding: Finding) {
        assert!(!code.is_open(), "{code} cannot count as moved");
        self.enter(kind, Status::Moved, finding.coded(code));
    }

    fn left_out(&mut self, kind: Kind, finding: Finding) {
        self.enter(kind, Status::LeftOut, finding.coded(Code::Excluded));
    }

    /// Leaves the finding open, unless the playbook accepts it. Returns it if it is open.
    fn open(&mut self, kind: Kind, code: Code, finding: Finding) -> Option<Finding> {
        assert!(code.is_open(), "{code} has no remedy, and cannot be accepted");
        let mut finding = finding.coded(code);
        if is_accepted(&self.query.playbook.accept, &finding) {
            self.account.warnings.push(format!("accepted: {}", finding.message));
            self.enter(kind, Status::Accepted, finding);
            return None;
        }
        let owner = finding.group.as_ref().or(finding.topic.as_ref());
        if let Some(why) = owner.and_then(|it| self.query.refusals.get(&(code, it.clone()))) {
            finding.message += &format!("; {why}");
        }
        let finding = finding.acceptable();
        self.enter(kind, Status::Open, finding.clone());
        Some(finding)
    }

    /// Enters a finding that must be settled before anything is fenced.
    fn obstacle(&mut self, kind: Kind, code: Code, finding: Finding) {
        let open = self.open(kind, code, finding);
        self.work.obstacles.extend(open);
    }

    fn unseen(&mut self, kind: Kind, unseen: &Unseen, finding: impl FnOnce(String) -> Finding) {
        let code = unseen.code();
        let open = self.open(kind, code, finding(format!("could not be seen: {}", unseen.why)));
        self.account.may_pass |= open.is_some() && unseen.is_passing;
        // Records and positions can go back without a sight of these.
        if !matches!(kind, Kind::Acl | Kind::User | Kind::Quota) {
            self.work.obstacles.extend(open);
        }
    }
}

impl Assessment {
    /// The items of this wave and kind that a rollback has carried back.
    fn returned(&self, wave: &Option<String>, kind: Kind) -> impl Iterator<Item = &Finding> {
        let counts = move |item: &&Item| {
            (item.kind, item.status, &item.wave) == (kind, Status::Moved, wave)
                && matches!(item.finding.code, Some(Code::Returned | Code::Equal))
        };
        self.account.items.iter().filter(counts).map(|item| &item.finding)
    }

    /// What has gone back in one wave, in words.
    pub fn claim(&self, wave: &Option<String>, query: &RollbackQuery<'_>) -> String {
        let partitions = query.history.returned.partitions.values();
        let partitions = Vec::from_iter(partitions.filter(|it| it.wave == *wave));
        let records: i64 = partitions.iter().map(|it| it.records()).sum();
        let is_shifted = partitions.iter().any(|it| it.has_shifted());
        let groups: BTreeSet<_> = self.returned(wave, Kind::Group).map(|it| &it.group).collect();
        let mut claim = format!(
            "{} copied back{} and read equal on the source{}; positions of {} moved back",
            count(records, "record"),
            if is_shifted { "" } else { " at the same offsets" },
            unread(partitions.iter().map(|it| it.unread).sum()),
            count(groups.len(), "group")
        );
        if let configs @ 1.. = self.returned(wave, Kind::Config).count() {
            claim += &format!("; {} carried back", count(configs, "changed config"));
        }
        claim
    }

    /// It has no message yet.
    pub fn summary(&self, query: &RollbackQuery<'_>) -> Summary {
        let mut summary = Summary {
            account: Some(self.account.totals()),
            warnings: self.account.warnings(),
            not_checked: self.account.not_checked.clone(),
            ..Summary::default()
        };
        let waves = query.cutovers().map(|(wave, _)| wave);
        let mut waves = BTreeSet::from_iter(waves.chain(self.work.promoted.iter().cloned()));
        waves.retain(|wave| query.goes_back(wave));
        for wave in waves {
            let early = self.returned(&wave, Kind::Group).count();
            let claim = if self.work.promoted.contains(&wave) {
                Some(self.claim(&wave, query))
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

/// A rollback's pause must not grow with what `mirror_back` has written, so it reads only its end.
fn unread(offsets: i64) -> String {
    let offsets = (offsets > 0).then(|| count(offsets, "offset"));
    offsets.map(|it| format!(", after {it} that the brokers had mirrored back")).unwrap_or_default()
}

//! What an account allows `migrate` to claim, in sentences.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::{Offset, TopicPartition};

use super::summary::Summary;
use super::{Account, Item, Kind, Pair, Status, records};
use crate::code::Code;
use crate::failure::Failure;
use crate::finding::Finding;
use crate::journal::{Compared, History, Outcome};
use crate::playbook::{Playbook, covers};
use crate::words::{count, number, some_of};

/// Takes the items of one wave, or all.
type ChosenWave<'a> = Option<&'a String>;

impl Pair {
    /// How many offsets no `verify_data` has reached, up to the cut or the source's end.
    pub fn unread(&self, compared: Option<&Compared>) -> u64 {
        let start = self.cut.and_then(|cut| cut.source).unwrap_or(self.source).start;
        let end = self.cut.map_or(self.source.end, |cut| cut.offset());
        Self::unread_up_to(start, end, compared)
    }

    pub fn unread_up_to(start: Offset, end: Offset, compared: Option<&Compared>) -> u64 {
        (end - compared.map_or(start, |it| it.next.max(start))).max(0).unsigned_abs()
    }
}

impl Account {
    fn moved(&self, part: ChosenWave<'_>, kind: Kind, codes: &[Code]) -> Vec<&Item> {
        let counts = |item: &&Item| {
            (item.kind, item.status) == (kind, Status::Moved)
                && item.finding.code.is_some_and(|code| codes.contains(&code))
                && covers(part, item.wave.as_ref())
        };
        self.items.iter().filter(counts).collect()
    }

    pub fn offsets_claim(&self, part: ChosenWave<'_>) -> Outcome {
        let partitions = |code| self.moved(part, Kind::Partition, &[code]).len();
        match (partitions(Code::Copied), partitions(Code::Mirrored)) {
            (0, 0) => Outcome::new("no partition was compared"),
            (0, all) => {
                Outcome::proof(format!("{} mirrored, and not stopped", count(all, "partition")))
            }
            (all, _) => Outcome::proof(format!(
                "{} copied up to the cut; the source took no record after it",
                count(all, "partition")
            )),
        }
    }

    pub fn groups_claim(&self, part: ChosenWave<'_>) -> Outcome {
        let equal = self.moved(part, Kind::Group, &[Code::Equal, Code::MovedOn]);
        if equal.is_empty() {
            let has_any =
                !self.moved(part, Kind::Group, &[Code::Clamped, Code::Mirrored]).is_empty();
            return Outcome::new(if has_any {
                "no position could be proven equal"
            } else {
                "no position in these topics was compared"
            });
        }
        let groups: BTreeSet<_> = equal.iter().map(|item| &item.finding.group).collect();
        let subject =
            format!("{} of {}", count(equal.len(), "position"), count(groups.len(), "group"));
        if self.moved(part, Kind::Partition, &[Code::Copied]).is_empty() {
            return Outcome::proof(format!("{subject} equal on both sides"));
        }
        let is_late = |item: &Item| item.finding.code == Some(Code::CommittedAfterCut);
        let quiet = if self.items.iter().any(is_late) {
            ""
        } else {
            "; the source took no commit after it"
        };
        Outcome::proof(match self.moved(part, Kind::Group, &[Code::MovedOn]).len() {
            0 => format!("{subject} equal at the cut{quiet}"),
            moved => {
                format!(
                    "{subject} equal at the cut{quiet}; consumers have since moved {} on",
                    number(moved)
                )
            }
        })
    }

    pub fn configs_claim(&self, part: ChosenWave<'_>) -> Outcome {
        let equal = self.moved(part, Kind::Config, &[Code::Equal]);
        let topics: BTreeSet<_> = equal.iter().map(|item| &item.finding.topic).collect();
        match equal.len() {
            0 => Outcome::new("no config was compared"),
            all => Outcome::proof(format!(
                "{} of {} equal",
                count(all, "config"),
                count(topics.len(), "topic")
            )),
        }
    }

    pub fn acls_claim(&self) -> Outcome {
        let equal = self.moved(None, Kind::Acl, &[Code::Equal]).len();
        let all = self.items.iter().filter(|item| item.kind == Kind::Acl).count();
        match equal {
            0 if all == 0 && self.shared_acls.is_none() => {
                Outcome::new("the source has no authorizer")
            }
            0 if all == 0 && self.is_partial => Outcome::new("the source has none for this wave"),
            0 if all == 0 => Outcome::new("the source has no ACL"),
            0 => Outcome::new("no ACL is on both sides"),
            _ if equal == all && !self.is_partial => {
                Outcome::proof(format!("the destination has the source's {}", count(all, "ACL")))
            }
            _ => {
                Outcome::proof(format!("the destination has {} of the source", count(equal, "ACL")))
            }
        }
    }

    /// What the source still has that the destination does not stand in for, in words.
    pub fn left_behind(&self) -> Option<String> {
        if self.items.iter().any(|item| item.kind == Kind::Cluster) {
            return Some("what could not be seen".to_owned());
        }
        if self.is_partial {
            return Some("the other waves, which were not looked at".to_owned());
        }
        let is_left = |item: &&Item| {
            let is_data = matches!(item.kind, Kind::Topic | Kind::Partition);
            is_data && (item.status != Status::Moved || item.finding.code == Some(Code::Mirrored))
        };
        // An accepted loss is given up, but a topic that no wave took is still whole on the source.
        let is_given_up = |item: &Item| {
            item.status == Status::Accepted && item.finding.code != Some(Code::NotMoved)
        };
        let left = self.items.iter().filter(is_left).filter(|item| !is_given_up(item));
        let names = left.map(|it| it.finding.topic.as_deref().unwrap_or("those that are hidden"));
        let topics: BTreeSet<_> = names.collect();
        if !topics.is_empty() {
            return Some(format!("topics that have not moved: {}", some_of(topics)));
        }
        let groups = some_of(&self.stragglers);
        (!self.stragglers.is_empty()).then(|| format!("groups that still read there: {groups}"))
    }

    /// `playbook` is the one that the account was drawn by.
    pub fn summary(&self, playbook: &Playbook, history: &History) -> Summary {
        let mut summary = Summary { account: Some(self.totals()), ..Summary::default() };
        summary.warnings = self.warnings();
        let mut pairs = BTreeMap::<_, Vec<_>>::new();
        for (partition, pair) in &self.pairs {
            let wave = playbook.wave_of(&partition.topic);
            pairs.entry(wave.map(|wave| &wave.name)).or_default().push((partition, pair));
        }
        for (part, pairs) in pairs {
            let mut found = Summary::default();
            found.add("offsets", &self.offsets_claim(part));
            found.add("groups", &self.groups_claim(part));
            records(&mut found, &pairs, playbook, history);
            found.add("topic configs", &self.configs_claim(part));
            summary.add_part(part, found);
        }
        if !self.pairs.is_empty() {
            summary.add("ACLs", &self.acls_claim());
        }
        for (kind, noun) in [(Kind::User, "SCRAM credential"), (Kind::Quota, "quota")] {
            if let all @ 1.. = self.moved(None, kind, &[Code::Equal, Code::Copied]).len() {
                summary
                    .proven
                    .push(format!("{} copied, and equal to the source's", count(all, noun)));
            }
        }
        summary.not_checked.extend_from_slice(&self.not_checked);
        summary
    }
}

fn records(
    summary: &mut Summary,
    pairs: &[(&TopicPartition, &Pair)],
    playbook: &Playbook,
    history: &History,
) {
    let compared = |partition| history.compared.get(partition);
    let unread: u64 = pairs.iter().map(|(partition, pair)| pair.unread(compared(*partition))).sum();
    let at_cut = pairs.iter().all(|(_, pair)| pair.cut.is_some());
    let mut why = "the playbook has no verify_data";
    if pairs.iter().any(|(partition, _)| compared(*partition).is_some()) {
        let goals = pairs.iter().map(|(partition, pair)| {
            let reached = compared(*partition).map_or(Offset(0), |it| it.next);
            let is_whole = pair.unread(compared(*partition)) == 0;
            (*partition, pair.cut.filter(|_| !is_whole).map_or(reached, |cut| cut.offset()))
        });
        summary.add("records", &records::records_claim(&history.compared, goals, at_cut));
        why = "some came after the last verify_data";
    } else if playbook.steps.iter().any(|step| step.name == "verify_data") {
        why = "no verify_data has read them";
    }
    if unread > 0 {
        let unread = count(unread, "offset");
        let evidence = "on the evidence of their offsets alone";
        summary
            .not_checked
            .push(format!("records: {why}, so those in {unread} count as moved {evidence}"));
    }
}

pub fn differences_found(differences: Vec<Finding>) -> Failure {
    let message = format!("found {} between the clusters", count(differences.len(), "difference"));
    let failure = Failure::open(message, differences);
    let remedies = failure.remedy.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
    failure.remedy(format!("Keep the source until each one is put right or understood.{remedies}"))
}

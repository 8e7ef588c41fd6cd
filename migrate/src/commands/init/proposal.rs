//! Puts the topics that must move together into waves.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::security::{ANY_USER, Acl, Operation, Permission, ResourceType, WILDCARD};

use crate::judge::preflight::Application;
use crate::judge::{Disks, Topics};

/// All topics together weigh this much by their partitions, and as much again by their bytes.
const WHOLE: u128 = 1 << 40;

#[derive(Debug, Default, PartialEq)]
pub struct Proposal {
    pub name: String,
    pub owner: Option<String>,
    pub topics: Vec<String>,
    /// What its `topics` lists.
    pub patterns: Vec<String>,
    pub groups: Vec<String>,
}

/// What is on the source.
pub struct Inventory<'a> {
    pub topics: &'a Topics,
    pub applications: &'a [Application],
    pub acls: &'a BTreeSet<Acl>,
    pub disks: Option<&'a Disks>,
}

/// Topics that stay together.
type Set<'a> = Vec<&'a String>;

impl<'a> Inventory<'a> {
    /// Proposes as many waves as there can be.
    pub fn smallest_waves(&self) -> Vec<Proposal> {
        numbered(self.sets(self.by_principal()))
    }

    /// That many waves of similar size, or fewer if the applications leave fewer sets.
    pub fn even_waves(&self, count: usize) -> Vec<Proposal> {
        let weights = self.weights();
        let weigh = |set: &Set<'_>| set.iter().map(|topic| weights[&***topic]).sum::<u128>();
        // Each set in turn goes to the lightest wave, the heaviest set first.
        let share_out = |mut sets: Vec<Set<'a>>| {
            sets.sort_by_cached_key(|set| Reverse(weigh(set)));
            let mut waves = vec![(0, Set::new()); count.min(sets.len())];
            for set in sets {
                let (weight, wave) =
                    waves.iter_mut().min_by_key(|it| it.0).expect("there is a set");
                *weight += weigh(&set);
                wave.extend(set);
            }
            waves.sort();
            waves
        };
        let strict = share_out(self.sets(Vec::new()));
        let careful = share_out(self.sets(self.by_principal()));
        // Many applications may share a login, so ACLs count only where they cost little.
        let heaviest = |waves: &[(u128, Set<'_>)]| waves.last().map_or(0, |it| it.0);
        let is_cheap =
            careful.len() == strict.len() && heaviest(&careful) * 4 <= heaviest(&strict) * 5;
        numbered(if is_cheap { careful } else { strict }.into_iter().map(|it| it.1).collect())
    }

    /// Gives each wave the groups that read its topics.
    pub fn add_groups(&self, waves: &mut [Proposal]) {
        let mut indexes = BTreeMap::new();
        for (index, wave) in waves.iter().enumerate() {
            indexes.extend(wave.topics.iter().map(|topic| (topic.clone(), index)));
        }
        for application in self.applications {
            let Some(group) = application.group.as_deref().filter(|group| !group.is_empty()) else {
                continue;
            };
            for index in
                BTreeSet::from_iter(application.topics.iter().filter_map(|it| indexes.get(it)))
            {
                waves[*index].groups.push(group.to_owned());
            }
        }
        waves.iter_mut().for_each(|wave| wave.groups.sort());
    }

    fn weights(&self) -> BTreeMap<&'a str, u128> {
        let partitions = self.topics.values().sum::<usize>().max(1) as u128;
        let shares =
            self.topics.iter().map(|(name, it)| (&**name, *it as u128 * WHOLE / partitions));
        let mut weights: BTreeMap<_, _> = shares.collect();
        let Some(disks) = self.disks else { return weights };
        let bytes = u128::from(disks.size_of(|topic| self.topics.contains_key(topic)).max(1));
        for (partition, size) in &disks.sizes {
            if let Some(weight) = weights.get_mut(&*partition.topic) {
                *weight += u128::from(*size) * WHOLE / bytes;
            }
        }
        weights
    }

    /// The connected components of the applications and of `more`, in the order of their first
    /// topics.
    fn sets(&self, more: Vec<Set<'a>>) -> Vec<Set<'a>> {
        let mut links: Vec<Set<'a>> =
            self.applications.iter().map(|it| it.topics.iter().collect()).collect();
        links.extend(more);
        let mut links_of = BTreeMap::<_, Vec<_>>::new();
        for (link, topics) in links.iter().enumerate() {
            topics.iter().for_each(|topic| links_of.entry(*topic).or_default().push(link));
        }
        let mut seen = BTreeSet::new();
        let mut sets = Vec::new();
        for first in self.topics.keys() {
            let mut open = vec![first];
            let mut set = Set::new();
            while let Some(topic) = open.pop() {
                set.extend(seen.insert(topic).then_some(topic));
                for link in links_of.remove(topic).unwrap_or_default() {
                    open.append(&mut links[link]);
                }
            }
            sets.extend((!set.is_empty()).then_some(set));
        }
        sets
    }

    /// For each principal, the topics that it may write, and those that its groups read.
    fn by_principal(&self) -> Vec<Set<'a>> {
        // A grant to everyone, or on everything, says nothing of who does what.
        let is_telling = |acl: &&Acl| {
            acl.permission == Permission::Allow
                && acl.principal != ANY_USER
                && acl.resource_name != WILDCARD
        };
        let groups: BTreeMap<_, _> = self
            .applications
            .iter()
            .filter_map(|it| Some((it.group.clone()?, &it.topics)))
            .collect();
        let mut used = BTreeMap::<_, Set<'a>>::new();
        for acl in self.acls.iter().filter(is_telling) {
            let set = used.entry(&acl.principal).or_default();
            let from = acl.resource_name.clone()..;
            match (acl.resource_type, acl.operation) {
                (ResourceType::Topic, Operation::Write | Operation::All) => {
                    set.extend(
                        self.topics.range(from).map(|it| it.0).take_while(|it| acl.covers(it)),
                    );
                }
                (ResourceType::Group, Operation::Read | Operation::All) => {
                    set.extend(
                        groups.range(from).take_while(|it| acl.covers(it.0)).flat_map(|it| *it.1),
                    );
                }
                _ => {}
            }
        }
        used.into_values().collect()
    }
}

fn numbered(sets: Vec<Set<'_>>) -> Vec<Proposal> {
    let waves = (1..).zip(sets).map(|(number, mut topics)| {
        topics.sort();
        Proposal {
            name: format!("wave-{number}"),
            patterns: topics.iter().map(|topic| pattern(topic)).collect(),
            topics: topics.into_iter().cloned().collect(),
            ..Proposal::default()
        }
    });
    waves.collect()
}

/// Matches just this name.
pub fn pattern(name: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_ascii_alphanumeric() || "-_".contains(c) => c.to_string(),
        '.' => r"\.".to_owned(),
        _ => format!(r"\x{{{:x}}}", u32::from(c)),
    };
    name.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::judge::preflight::ApplicationKind;

    #[test]
    fn waves_are_even_and_keep_applications_and_where_they_can_writers_together() {
        let sizes = [("a", 1), ("b", 1), ("c", 1), ("d", 3), ("e", 2), ("f", 1)];
        let topics: Topics = sizes.map(|(name, size)| (name.to_owned(), size)).into();
        let application = |kind, name: &str, topics: [&str; 2]| {
            Application::new(kind, name.into(), topics.map(String::from).into())
        };
        let applications = [
            application(ApplicationKind::Group, "app", ["a", "b"]),
            application(ApplicationKind::TransactionalId, "t", ["b", "c"]),
        ];
        let acls = [
            Acl::allow("User:x", Operation::Write, ResourceType::Topic, "f"),
            Acl::allow("User:x", Operation::Read, ResourceType::Group, "app"),
            Acl::allow("User:x", Operation::Read, ResourceType::Topic, "d"),
            Acl::allow("User:admin", Operation::All, ResourceType::Topic, WILDCARD),
        ];
        let inventory = Inventory {
            topics: &topics,
            applications: &applications,
            acls: &acls.into(),
            disks: None,
        };
        let shown = |mut waves: Vec<Proposal>| {
            inventory.add_groups(&mut waves);
            Vec::from_iter(waves.iter().map(|it| it.topics.concat() + "/" + &it.groups.concat()))
        };
        assert_eq!(shown(inventory.smallest_waves()), ["abcf/app", "d/", "e/"]);
        assert_eq!(shown(inventory.even_waves(2)), ["abcf/app", "de/"]);
        assert_eq!(shown(inventory.even_waves(3)), ["abc/app", "ef/", "d/"]);
        assert_eq!(shown(inventory.even_waves(9)), ["f/", "e/", "abc/app", "d/"]);
    }
}

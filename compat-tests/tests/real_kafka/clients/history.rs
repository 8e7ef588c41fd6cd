//! What the members of one group say has happened to them.

use std::collections::{BTreeMap, BTreeSet};

/// Members are named `GROUP/MEMBER` in the events, and `MEMBER` here.
#[derive(Debug, Default)]
pub struct History {
    owners: BTreeMap<i32, String>,
    revocations: Vec<(String, i32)>,
    /// Each partition's values, in the order in which any member read them.
    pub read: BTreeMap<i32, Vec<String>>,
}

impl History {
    /// Panics if a partition ever had two owners, or was read by a member that did not own it.
    pub fn replay(group: &str, events: &str) -> Self {
        let mut history = Self::default();
        for line in events.lines().filter_map(|line| line.strip_prefix(&format!("{group}/"))) {
            history.apply(line);
        }
        history
    }

    pub fn owned_by(&self, member: &str) -> BTreeSet<i32> {
        let owned = self.owners.iter().filter(|(_, owner)| *owner == member);
        owned.map(|(&partition, _)| partition).collect()
    }

    /// With repeats, in order of time.
    pub fn revoked_from(&self, member: &str) -> Vec<i32> {
        let revoked = self.revocations.iter().filter(|(owner, _)| owner == member);
        revoked.map(|&(_, partition)| partition).collect()
    }

    fn apply(&mut self, line: &str) {
        let number = |word: &str| word.parse::<i32>().expect("a partition is a number");
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [member, "assigned", ref partitions @ ..] => {
                for partition in partitions {
                    let owner = self.owners.entry(number(partition)).or_insert(member.into());
                    assert_eq!(owner, member, "two owners after `{line}`");
                }
            }
            [member, "revoked", ref partitions @ ..] => {
                let revoked: Vec<_> = partitions.iter().map(|word| number(word)).collect();
                self.owners.retain(|number, owner| owner != member || !revoked.contains(number));
                self.revocations.extend(revoked.iter().map(|&number| (member.into(), number)));
            }
            [member, "left"] => self.owners.retain(|_, owner| owner != member),
            [member, "read", partition, value] => {
                let partition = number(partition);
                assert!(self.owned_by(member).contains(&partition), "`{line}` in {self:?}");
                self.read.entry(partition).or_default().push(value.into());
            }
            _ => panic!("`{line}` is no event"),
        }
    }
}

//! The groups by which applications elect a leader, in a cutover with no stop. Such a group must live
//! on the cluster that is the truth for its application's topics, or each cluster could have a leader.

use super::Examination;
use super::advice::Severity;
use super::applications::Applications;
use super::facts::PreflightFacts;
use crate::code::Code;
use crate::failure::Failure;
use crate::playbook::{Action, Playbook};
use crate::words::some_of;

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let (whole, applications) = (&facts.settled, &facts.applications);
    let forwards = |wave: Option<&str>| {
        let is_asked = facts.wave.is_none_or(|asked| wave == Some(asked));
        is_asked
            && whole.steps_of(wave).any(|it| matches!(it.action, Action::ForwardClients { .. }))
    };
    for group in applications.electing.keys().filter(|group| !whole.groups.matches(group)) {
        if applications.owner_of(group, whole).is_some_and(forwards) {
            let what = format!(
                "`groups` leaves out {group}, so its application would have a leader on each cluster"
            );
            found.add(Severity::Blocker, Code::Torn, what, "Add that group to `groups`.");
        }
    }
    if whole.waves.iter().any(|wave| forwards(Some(&wave.name)))
        && let Err(failure) = applications.require_owners(whole)
    {
        found.add_failure(Code::Torn, failure);
    }
}

impl Applications {
    /// Returns the wave that the group goes with, if that is known. Without waves it is `None`.
    pub fn owner_of<'a>(&self, group: &str, whole: &'a Playbook) -> Option<Option<&'a str>> {
        let application = self.all.iter().find(|it| it.group.as_deref() == Some(group));
        let wave_of = |topic: &String| {
            let wave = whole.wave_of(topic).map(|wave| &*wave.name);
            (whole.topics.matches(topic) && wave.is_none() == whole.waves.is_empty())
                .then_some(wave)
        };
        let mut waves = Vec::from_iter(application.iter().flat_map(|it| &it.topics).map(wave_of));
        waves.dedup();
        match (&waves[..], &Vec::from_iter(whole.waves_listing(group))[..]) {
            ([Some(wave)], _) => Some(*wave),
            (_, [listing]) => Some(Some(&listing.name)),
            _ => None,
        }
    }

    /// Fails if a running group would be relayed, and nothing says with which wave it must switch.
    pub fn require_owners(&self, whole: &Playbook) -> Result<(), Failure> {
        let running = self.electing.iter().filter(|(_, has_members)| **has_members);
        let mut unknown = Vec::from_iter(running.map(|(group, _)| group));
        unknown
            .retain(|group| whole.groups.matches(group) && self.owner_of(group, whole).is_none());
        if unknown.is_empty() || whole.waves.is_empty() {
            return Ok(());
        }
        let what =
            format!("it is unknown with which wave these groups must switch: {}", some_of(unknown));
        Err(Failure::found(what).remedy(
            "They elect leaders, as those of Kafka Connect and of a schema registry do. List each \
             under `groups` of the one wave that has its application's topics.",
        ))
    }
}

//! The groups by which applications elect a leader, in a cutover with no stop. Such a group must live
//! on the cluster that is the truth for its application's topics, or each cluster could have a leader.

use super::Examination;
use super::advice::Severity;
use super::applications::{Application, Applications};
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
    let mut parts = whole.waves.iter().map(|wave| Some(&*wave.name)).chain([None]);
    if parts.any(forwards)
        && let Err(failure) = applications.require_owners(whole)
    {
        found.add_failure(Code::Torn, failure);
    }
}

impl Applications {
    fn of_group(&self, group: &str) -> Option<&Application> {
        self.all.iter().find(|it| it.group.as_deref() == Some(group))
    }

    /// Returns the wave that the group goes with, if that is known. Without waves it is `None`.
    pub fn owner_of<'a>(&self, group: &str, whole: &'a Playbook) -> Option<Option<&'a str>> {
        let application = self.of_group(group);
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

    /// Fails if a running group may have topics that move, and nothing says with which wave.
    pub fn require_owners(&self, whole: &Playbook) -> Result<(), Failure> {
        let running = self.electing.iter().filter(|(_, has_members)| **has_members);
        let unknown = running.map(|it| it.0).filter(|group| self.owner_of(group, whole).is_none());
        let (unknown, mut left_out): (Vec<_>, Vec<_>) =
            unknown.partition(|group| whole.groups.matches(group));
        left_out.retain(|group| {
            self.of_group(group)
                .is_none_or(|it| it.topics.iter().any(|it| whole.topics.matches(it)))
        });
        if !left_out.is_empty() {
            let what = format!(
                "`groups` leaves out {}, whose applications may have topics that move, and would then \
                 have a leader on each cluster",
                some_of(left_out)
            );
            return Err(Failure::found(what).remedy(
                "Add them to `groups`, or stop their members. If all of their topics stay on the \
                 source, write `preflight: { ignore: [torn] }`.",
            ));
        }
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

//! Whether the source can be reached, understood and read in full.

use std::collections::BTreeSet;

use ferry_client::GroupMember;

use super::Examination;
use super::advice::Severity::{Blocker, Note, Warning};
use super::facts::PreflightFacts;
use crate::code::Code;
use crate::words::{count, some_of};

/// Kafka 2.1's, which brought zstd and the leader epoch.
const OLDEST_FETCH: i16 = 10;
/// The first release of Kafka with each version of Fetch, and of Metadata.
const RELEASES: [(&str, i16, i16); 9] = [
    ("2.1", 10, 7),
    ("2.3", 11, 8),
    ("2.4", 11, 9),
    ("2.7", 12, 9),
    ("2.8", 12, 11),
    ("3.1", 13, 12),
    ("3.5", 15, 12),
    ("3.9", 17, 12),
    ("4.0", 17, 13),
];

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let denied: Vec<_> =
        facts.topics.keys().filter(|it| !facts.configs.contains_key(*it)).collect();
    report_denied(found, "DescribeConfigs", "topics", &denied);
    versions(facts, found);
    blocked_addresses(facts, found);
    groups(facts, found);
}

pub(super) fn report_denied(found: &mut Examination, right: &str, what: &str, names: &[&String]) {
    if !names.is_empty() {
        let message =
            format!("this client lacks {right} on the source's {what} {}", some_of(names));
        found.add(
            Blocker,
            Code::Permission,
            message,
            format!("Grant it {right}, or exclude them."),
        );
    }
}

fn versions(facts: &PreflightFacts<'_>, found: &mut Examination) {
    for error in facts.access.versions.iter().filter_map(|it| it.as_ref().err()) {
        let remedy = "The checks read every broker from this machine; open the way.";
        found.add(Blocker, Code::Unreachable, error, remedy);
    }
    judge_versions(&facts.access.versions.iter().flatten().copied().collect(), found);
}

fn blocked_addresses(facts: &PreflightFacts<'_>, found: &mut Examination) {
    for (target, blocked) in &facts.access.blocked {
        let Some((_, cause)) = blocked.first() else { continue };
        let brokers = some_of(blocked.iter().map(|(from, _)| from));
        let what = format!("the destination ({brokers}) cannot use {target}. {cause}");
        let remedy = "The destination's brokers fetch the data themselves. Give them a way to \
                      every address that the source advertises, and its credentials.";
        found.add(Blocker, Code::Unreachable, what, remedy);
    }
}

fn judge_versions(spoken: &BTreeSet<(i16, i16)>, found: &mut Examination) {
    let Some(&(fetch, metadata)) = spoken.first() else { return };
    if fetch < OLDEST_FETCH {
        let what = "a source broker is older than Kafka 2.1";
        return found.add(
            Blocker,
            Code::Version,
            what,
            "Upgrade every broker to 2.1 or later first.",
        );
    }
    let release =
        RELEASES.iter().rfind(|it| it.1 <= fetch && it.2 <= metadata).map_or("2.1", |it| it.0);
    let what = format!("the source speaks the protocol of Kafka {release} or later");
    match spoken.len() {
        1 => found.add(Note, Code::Version, what, ""),
        _ => found.add(
            Warning,
            Code::Version,
            format!("{what}, and its brokers' versions differ"),
            "Finish the upgrade first.",
        ),
    }
}

fn groups(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let Some(groups) = &facts.access.groups else {
        let what = "this client may not list the source's groups";
        return found.add(Blocker, Code::Permission, what, "Grant it Describe on the cluster.");
    };
    let may_read = |member: &GroupMember| match &member.topics {
        Some(topics) => topics.iter().any(|topic| facts.topics.contains_key(topic)),
        None => !facts.topics.is_empty(),
    };
    let mut denied = Vec::new();
    let mut active = Vec::new();
    for (group, description) in groups {
        match description {
            None => denied.push(group),
            Some(it) if it.members.iter().any(may_read) => active.push(group),
            Some(_) => {}
        }
    }
    // A promotion looks at every group, selected or not.
    report_denied(found, "Describe", "groups", &denied);
    let (moving, staying): (Vec<_>, Vec<_>) =
        active.into_iter().partition(|group| facts.playbook.groups.matches(group));
    if !moving.is_empty() {
        let what = format!("{} reading now: {}", count(moving.len(), "group"), some_of(moving));
        let remedy =
            "Stop their consumers for a promotion, or move them for a switch with no stop.";
        found.add(Note, Code::ActiveGroups, what, remedy);
    }
    if !staying.is_empty() {
        let what = format!("groups that are not selected read these topics: {}", some_of(staying));
        found.add(
            Warning,
            Code::ActiveGroups,
            what,
            "Select them, or they start afresh on the destination.",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_broker_decides_what_is_said_of_versions() {
        for (spoken, severity, expected) in [
            (&[(8, 6), (10, 7)][..], Blocker, "older than Kafka 2.1"),
            (&[(10, 7), (12, 11)], Warning, "Kafka 2.1 or later, and its brokers' versions differ"),
            (&[(12, 11)], Note, "Kafka 2.8 or later"),
        ] {
            let mut found = Examination::default();
            judge_versions(&spoken.iter().copied().collect(), &mut found);
            assert_eq!(found.advice[0].severity, severity);
            assert!(found.advice[0].message.contains(expected), "{:?}", found.advice);
        }
    }
}

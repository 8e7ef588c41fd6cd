//! Whether the source can be reached, understood and read in full.

use std::collections::BTreeSet;

use ferry_client::{ClientError, Connection, GroupMember};
use ferry_wire::mirror::{CreateMirrorRequest, MirrorSetting};
use futures::{StreamExt, stream};
use kafka_protocol::messages::{FetchRequest, MetadataRequest};

use super::Severity::{Blocker, Note, Warning};
use super::{Examination, Facts};
use crate::failure::Result;
use crate::report::words::{count, some_of};
use crate::site::is_denied;
use crate::steps::mirror_settings;

const PROBES_AT_ONCE: usize = 32;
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

pub(super) async fn examine(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    versions(facts, found).await;
    reach_from_destination(facts, found).await?;
    groups(facts, found).await?;
    Ok(())
}

pub(super) fn report_denied(found: &mut Examination, right: &str, what: &str, names: &[&String]) {
    if !names.is_empty() {
        let message =
            format!("this client lacks {right} on the source's {what} {}", some_of(names));
        found.add(Blocker, "permission", message, format!("Grant it {right}, or exclude them."));
    }
}

async fn versions(facts: &Facts<'_>, found: &mut Examination) {
    let mut spoken = BTreeSet::new();
    for broker in facts.source.brokers.values() {
        match facts.migration.source.cluster.connection(&broker.address).await {
            Ok(connection) => drop(spoken.insert(newest_versions(&connection))),
            Err(error) => {
                let remedy = "The checks read every broker from this machine; open the way.";
                found.add(Blocker, "unreachable", error, remedy);
            }
        }
    }
    judge_versions(&spoken, found);
}

fn newest_versions(connection: &Connection) -> (i16, i16) {
    let fetch = connection.version_of::<FetchRequest>().unwrap_or(0);
    (fetch, connection.version_of::<MetadataRequest>().unwrap_or(0))
}

fn judge_versions(spoken: &BTreeSet<(i16, i16)>, found: &mut Examination) {
    let Some(&(fetch, metadata)) = spoken.first() else { return };
    if fetch < OLDEST_FETCH {
        let what = "a source broker is older than Kafka 2.1";
        return found.add(Blocker, "version", what, "Upgrade every broker to 2.1 or later first.");
    }
    let release =
        RELEASES.iter().rfind(|it| it.1 <= fetch && it.2 <= metadata).map_or("2.1", |it| it.0);
    let what = format!("the source speaks the protocol of Kafka {release} or later");
    match spoken.len() {
        1 => found.add(Note, "version", what, ""),
        _ => found.add(
            Warning,
            "version",
            format!("{what}, and its brokers' versions differ"),
            "Finish the upgrade first.",
        ),
    }
}

/// Has each destination broker try each source address, as it does before it creates a mirror.
async fn reach_from_destination(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    let migration = facts.migration;
    let advertised = facts.source.brokers.values().map(|broker| &broker.address);
    let targets: BTreeSet<_> = advertised.chain([&migration.playbook.source.bootstrap]).collect();
    let pairs = facts
        .destination
        .brokers
        .values()
        .flat_map(|from| targets.iter().map(move |to| (&from.address, *to)));
    let probes = pairs.map(async |(from, to)| (from, to, probe(facts, from, to).await));
    let answers: Vec<_> = stream::iter(probes).buffered(PROBES_AT_ONCE).collect().await;
    for target in targets {
        let mut blocked = Vec::new();
        for (from, _, answer) in answers.iter().filter(|(_, to, _)| *to == target) {
            let cause = answer.clone().map_err(|error| migration.destination.failure(error))?;
            blocked.extend(cause.map(|cause| (from, cause)));
        }
        if let Some((_, cause)) = blocked.first() {
            let brokers = some_of(blocked.iter().map(|(from, _)| from));
            let what = format!("the destination ({brokers}) cannot use {target}. {cause}");
            let remedy = "The destination's brokers fetch the data themselves. Give them a way \
                          to every address that the source advertises, and its credentials.";
            found.add(Blocker, "unreachable", what, remedy);
        }
    }
    Ok(())
}

/// Returns why `from` cannot use `to`, if it cannot.
async fn probe(
    facts: &Facts<'_>,
    from: &str,
    to: &str,
) -> std::result::Result<Option<String>, ClientError> {
    let migration = facts.migration;
    let mut settings = mirror_settings(migration.playbook, None);
    settings.insert("bootstrap.servers".into(), to.into());
    let request = CreateMirrorRequest {
        // A mirror that exists would be taken on trust.
        mirror: format!("{}.preflight", migration.playbook.name),
        settings: settings.into_iter().map(|(key, value)| MirrorSetting { key, value }).collect(),
        validate_only: true,
    };
    // A broker answers a connection's requests in order, so each probe has its own.
    let config = migration.destination.cluster.config();
    let connection = Connection::connect(from, config).await?;
    let reply = connection.send_waiting(&request, 0, config.api_timeout).await?;
    Ok(match (reply.status.result(), reply.source_cluster_id) {
        (Err(error), _) => Some(error.message),
        (Ok(()), None) => Some(reply.warnings.join(" ")),
        (Ok(()), Some(id)) => {
            (id != facts.source.cluster_id).then(|| format!("From there it is cluster {id}."))
        }
    })
}

async fn groups(facts: &Facts<'_>, found: &mut Examination) -> Result<()> {
    let (source, playbook) = (&facts.migration.source, facts.migration.playbook);
    let names: Vec<_> = match source.cluster.list_groups().await {
        Err(error) if is_denied(&error) => {
            let what = "this client may not list the source's groups";
            found.add(Blocker, "permission", what, "Grant it Describe on the cluster.");
            return Ok(());
        }
        listed => listed.map_err(|error| source.failure(error))?.into_iter().collect(),
    };
    let may_read = |member: &GroupMember| match &member.topics {
        Some(topics) => topics.iter().any(|topic| facts.topics.contains_key(topic)),
        None => !facts.topics.is_empty(),
    };
    let (mut denied, mut active) = (Vec::new(), Vec::new());
    for (group, answer) in source.cluster.describe_groups(&names).await {
        match answer {
            Err(error) if is_denied(&error) => denied.push(group),
            Err(error) => return Err(source.failure(error)),
            Ok(it) if it.members.iter().any(may_read) => active.push(group),
            Ok(_) => {}
        }
    }
    // A promotion looks at every group, selected or not.
    report_denied(found, "Describe", "groups", &denied.iter().collect::<Vec<_>>());
    let (moving, staying): (Vec<_>, Vec<_>) =
        active.iter().partition(|group| playbook.groups.matches(group));
    if !moving.is_empty() {
        let what = format!("{} reading now: {}", count(moving.len(), "group"), some_of(moving));
        found.add(Note, "active_groups", what, "Stop their consumers for the promotion.");
    }
    if !staying.is_empty() {
        let what = format!("groups that are not selected read these topics: {}", some_of(staying));
        found.add(
            Warning,
            "active_groups",
            what,
            "Select them, or they start afresh on the destination.",
        );
    }
    Ok(())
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

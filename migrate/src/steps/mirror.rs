//! `create_mirror`, `discover_topics` and `delete_mirror`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::mirror::StartMirrorRequest;
use kafka_protocol::ResponseError;

use super::wait;
use crate::code::Code;
use crate::failure::{Failure, Finding, Result};
use crate::fence;
use crate::journal::{History, Outcome};
use crate::migration::Migration;
use crate::playbook::{Action, Filter, Playbook, Side, list_of_names};
use crate::report::Event;
use crate::report::words::{count, some_of};
use crate::site::{Topics, partitions_of};

/// What a client's properties file may hold that also tells the mirror how to reach the source.
const CONNECTION_SETTINGS: [&str; 4] = ["security.protocol", "request.timeout.ms", "sasl.", "ssl."];

/// What `create_mirror` tells the mirror.
pub fn settings(playbook: &Playbook, source_id: Option<&String>) -> BTreeMap<String, String> {
    let Playbook { source, groups, .. } = playbook;
    let mut settings = source.properties.clone();
    settings.retain(|key, _| CONNECTION_SETTINGS.iter().any(|start| key.starts_with(start)));
    let ours = [
        ("bootstrap.servers", &*source.bootstrap),
        ("groups.include", &*groups.include),
        ("groups.exclude", &*groups.exclude),
        // Retention goes on during a long copy. What it takes is reported, not fatal.
        ("on.source.trim", "follow"),
    ];
    let pinned = source_id.map(|id| ("source.cluster.id", &**id));
    settings.extend(ours.into_iter().chain(pinned).map(|(key, value)| (key.into(), value.into())));
    let configs = playbook.actions().filter_map(|action| match action {
        Action::CreateMirror { config } => Some(config),
        _ => None,
    });
    for (key, value) in configs.flatten() {
        settings.remove(key.strip_prefix("mirror.").unwrap_or(key));
        settings.insert(key.clone(), value.clone());
    }

    settings
}

pub async fn create(migration: &Migration<'_>, history: &History) -> Result<Outcome> {
    let name = &migration.playbook.name;
    let mut settings = settings(migration.playbook, history.cluster_ids.get(&Side::Source));
    // A mirror copies the ACLs of all topics, also of those that have moved and are in use here.
    let acls = migration.source.acls().await.ok().flatten().unwrap_or_default();
    let fenced = fence::of_other_migrations(&acls, &migration.playbook.topics);
    if !fenced.is_empty() {
        let names = list_of_names(fenced).replace(',', "|");
        let theirs = ["acls.exclude", "mirror.acls.exclude"].map(|key| settings.remove(key));
        let rules = theirs.into_iter().flatten().chain([format!(r"TOPIC;{names};;;User:\*")]);
        settings.insert("acls.exclude".into(), rules.collect::<Vec<_>>().join("||"));
    }
    let refused = |error: ClientError| match error.kind() {
        Some(ResponseError::InvalidConfig) => Failure::bad_input(error),
        Some(ResponseError::DuplicateResource) => Failure::found(error).remedy(
            "Give this playbook another `name`, or drop `create_mirror` to use that mirror.",
        ),
        _ => migration.destination.failure(error),
    };
    let created =
        migration.destination.cluster.create_mirror(name, &settings).await.map_err(refused)?;
    let message = match created.existed {
        true => format!("the mirror {name} is there already, with these settings"),
        false => format!("created the mirror {name}"),
    };
    Ok(Outcome::new(message).warnings(created.warnings))
}

/// Says why each topic is in or out.
pub fn list_topics(migration: &Migration<'_>, topics: &Topics) {
    let filter = &migration.playbook.topics;
    for included in [true, false] {
        for (topic, &partitions) in topics {
            if filter.matches(topic) == included {
                let verdict = filter.patterns.verdict(topic);
                let reason = if verdict.is_included() == included {
                    verdict.to_string()
                } else if let Some(wave) = migration.playbook.wave_of(topic) {
                    format!("is in wave {}", wave.name)
                } else {
                    "is not in this wave".to_owned()
                };
                migration.report.emit(Event::Topic { topic, partitions, included, reason });
            }
        }
    }
}

pub async fn discover(
    migration: &Migration<'_>,
    restart: bool,
    timeout: Duration,
) -> Result<Outcome> {
    let filter = &migration.playbook.topics;
    let mirror = migration.mirror().await?;
    if !restart {
        mirror.refuse_stopped()?;
    }
    let topics = migration.source.topics().await?;
    list_topics(migration, &topics);
    refuse_missing(filter, |name| topics.contains_key(name))?;
    let mut warnings = unmatched_patterns(filter, &topics);
    if !topics.keys().any(|topic| filter.matches(topic)) {
        return Err(migration.nothing_selected());
    }
    warnings.extend(start(migration, restart).await?);
    let survey = wait::until_copying(migration, timeout).await?;
    warnings.extend(survey.mirror.losses());
    let (topics, partitions) = (survey.topics().len(), survey.source.len());
    let message =
        format!("mirroring {} in {}", count(partitions, "partition"), count(topics, "topic"));
    Ok(Outcome::new(message).warnings(warnings))
}

/// A pattern may be there for topics to come, but a plain name that is missing is a typo or a
/// missing permission, and would leave a topic behind.
pub fn refuse_missing(filter: &Filter, is_known: impl Fn(&str) -> bool) -> Result<()> {
    let mut missing: Vec<_> = filter.patterns.include().names().collect();
    missing.retain(|name| !is_known(name));
    if !missing.is_empty() {
        missing.sort_unstable();
        let what = "is named in `include`, but the source does not show it";
        return Err(Failure::found("the playbook names topics that the source does not show")
            .findings(missing.into_iter().map(|name| Finding::of_topic(name, what)).collect())
            .remedy("Correct `topics`, or let this client describe them."));
    }
    Ok(())
}

/// A warning for each pattern that matches none of the topics.
pub fn unmatched_patterns(filter: &Filter, topics: &Topics) -> Vec<String> {
    let names = || topics.keys().map(String::as_str);
    let mut unmatched = filter.patterns.include().unmatched(names());
    // An exclusion may well match nothing, but `tmp-*` was surely meant as a wildcard.
    let excluded = filter.patterns.exclude().unmatched(names()).into_iter();
    unmatched.extend(excluded.filter(|it| it.replace(".*", "").contains('*')));
    unmatched.into_iter().map(matches_nothing).collect()
}

pub fn matches_nothing(pattern: &str) -> String {
    format!("the pattern `{pattern}` matches no topic (any text is `.*`)")
}

/// Has the mirror take up every topic and partition that matches now. Returns its warnings.
pub(super) async fn start(migration: &Migration<'_>, restart: bool) -> Result<Vec<String>> {
    let Playbook { name, topics, .. } = migration.playbook;
    let (mut include, mut exclude) = (topics.include.to_string(), topics.exclude.to_string());
    // A wave's patterns may match topics of other waves too, so it names its own.
    if migration.playbook.wave.is_some() {
        let (mirror, selected) = tokio::try_join!(migration.mirror(), migration.selected_topics())?;
        let is_new = |place: &_| restart || !mirror.partitions.contains_key(place);
        let new: BTreeSet<_> = partitions_of(&selected).filter(is_new).map(|it| it.topic).collect();
        if new.is_empty() {
            return Ok(Vec::new());
        }
        include = list_of_names(new.iter().map(|topic| &**topic));
        exclude.clear();
    }
    let request =
        StartMirrorRequest { mirror: name.clone(), include, exclude, restart, force: false };
    match migration.destination.patient().start_mirror_with(&request).await {
        Ok(started) => {
            if !started.reused.is_empty() {
                let reused = some_of(started.reused);
                migration.report.note(format!("only what is new is copied for {reused}"));
            }
            Ok(started.warnings)
        }
        Err(error) if error.kind() == Some(ResponseError::TopicAlreadyExists) => {
            Err(Failure::found(error))
        }
        Err(error) => Err(migration.destination.failure(error)),
    }
}

pub async fn delete(migration: &Migration<'_>) -> Result<Outcome> {
    let name = &migration.playbook.name;
    if migration.listing().await?.is_none() {
        return Ok(Outcome::new(format!("the destination has no mirror {name} to delete")));
    }
    let running = migration.mirror_of(|_| false).await?.unwrap_or_default().other_topics;
    if !running.is_empty() {
        let what = "is still mirrored, since no `stop_mirror` has taken it";
        return Err(Failure::found("the mirror still copies topics, which are read-only")
            .findings(
                running
                    .iter()
                    .map(|it| Finding::of_topic(it, what).coded(Code::NotMoved))
                    .collect(),
            )
            .remedy("Add a wave that takes them, or remove `delete_mirror`. To leave them on the source, stop \
                 their copies with `kafka-cluster-mirrors --stop --force`, delete those copies, and accept `not_moved`."));
    }
    let deleted = migration.destination.cluster.delete_mirror(name).await;
    deleted.map_err(|error| migration.destination.failure(error))?;
    Ok(Outcome::new(format!("deleted the mirror {name}; its topics stay")))
}

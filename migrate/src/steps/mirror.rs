//! `create_mirror`, `discover_topics` and `delete_mirror`.

use std::time::Duration;

use ferry_client::ClientError;
use kafka_protocol::ResponseError;

use super::wait;
use crate::clusters::Migration;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{History, Outcome};
use crate::judge::{self, Topics, fence, refuse_missing, unmatched_patterns};
use crate::playbook::{Side, list_of_names, mirror_settings};
use crate::report::Event;
use crate::words::count;

pub async fn create_mirror(migration: &Migration<'_>, history: &History) -> Result<Outcome> {
    let name = &migration.playbook.name;
    let mut settings = mirror_settings(migration.playbook, history.cluster_ids.get(&Side::Source));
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
        migration.destination.client.create_mirror(name, &settings).await.map_err(refused)?;
    let message = if created.existed {
        format!("the mirror {name} is there already, with these settings")
    } else {
        format!("created the mirror {name}")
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
                migration.reporter.emit(Event::Topic { topic, partitions, included, reason });
            }
        }
    }
}

pub async fn discover_topics(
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
        return Err(judge::nothing_selected(migration.playbook));
    }
    warnings.extend(migration.start_mirror(restart).await?);
    let progress = wait::until_copying(migration, timeout).await?;
    warnings.extend(progress.mirror.losses());
    let topics = progress.topics().len();
    let partitions = progress.source.len();
    let message =
        format!("mirroring {} in {}", count(partitions, "partition"), count(topics, "topic"));
    Ok(Outcome::new(message).warnings(warnings))
}

pub async fn delete_mirror(migration: &Migration<'_>) -> Result<Outcome> {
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
    let deleted = migration.destination.client.delete_mirror(name).await;
    let warnings = deleted.map_err(|error| migration.destination.failure(error))?;
    Ok(Outcome::new(format!("deleted the mirror {name}; its topics stay")).warnings(warnings))
}

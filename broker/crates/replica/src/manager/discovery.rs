//! Finding out which partition each folder in one of `log.dirs` belongs to.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use ferry_cluster::LoadedMetadata;
use ferry_log::LogError;
use ferry_metadata::names::METADATA_TOPIC;
use ferry_storage::move_aside;
use ferry_wire::{NodeId, TopicId, TopicPartition};

use super::topic_incarnation;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FoundLog {
    /// The folder holds the partition's log, as far as anyone can tell.
    Assigned,
    /// The folder holds the log of a topic that was deleted, or of a replica that was moved. It has
    /// been removed.
    Outdated,
    /// The folder holds a log that the metadata does not know. It has been moved aside.
    Stray,
    /// The folder could not be examined or cleared away.
    Unusable,
}

/// Clears away the logs that are not assigned here.
pub(crate) fn find_logs(
    folder: &Path,
    loaded: &LoadedMetadata,
    node_id: NodeId,
) -> io::Result<Vec<(TopicPartition, FoundLog)>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut found = Vec::new();
    for entry in entries.map_err(|error| ferry_log::explain("list", folder, error))? {
        let (path, file_name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        let Some((topic, last)) = file_name.rsplit_once('-') else { continue };
        if last == "delete"
            && let Err(error) = fs::remove_dir_all(&path)
        {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
        if let Some(name) = ferry_log::left_by(&path) {
            tracing::error!(
                "{} is what a move of {name} left, and the new folder of that move is not in log.dirs. \
                 Put that back; if it is lost, remove this one, or rename it to {name}",
                path.display()
            );
            found.push((name, FoundLog::Unusable));
        }
        let name = last.parse().ok().map(|index| TopicPartition::new(topic, index));
        let is_log =
            |name: &TopicPartition| topic != METADATA_TOPIC && name.to_string() == file_name;
        let Some(name) = name.filter(|name| is_log(name) && !path.is_file()) else { continue };
        let verdict = examine(&path, &name, loaded, node_id).unwrap_or_else(|error| {
            tracing::error!("cannot use {}: {error}", path.display());
            FoundLog::Unusable
        });
        found.push((name, verdict));
    }
    Ok(found)
}

/// Takes back each log that was moved aside under other metadata, if this metadata has it here and
/// no folder holds it. The partition would be served empty otherwise.
pub(crate) fn restore_strays(folders: &[&Path], loaded: &LoadedMetadata, node_id: NodeId) {
    let assigned = |path: &Path| {
        let (name, _) = path.file_name()?.to_str()?.strip_suffix("-stray")?.rsplit_once('.')?;
        let topic = loaded.image.topic_by_id(ferry_log::read_topic_id(path).ok()??)?;
        let state = topic.partition(name.rsplit_once('-')?.1.parse().ok()?)?;
        let since = topic.created_at.max(loaded.deleted_topics.get(&topic.id).copied());
        let is_current = !since.is_some_and(|offset| topic_incarnation::predates(path, offset));
        (is_current && state.replicas.contains(&node_id)).then(|| topic.name_of(state).to_string())
    };
    let mut strays = BTreeMap::<_, Vec<_>>::new();
    for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
        if let Some(name) = assigned(&entry.path()) {
            strays.entry(name).or_default().push(entry.path());
        }
    }
    strays.retain(|name, _| folders.iter().all(|folder| !folder.join(name).exists()));
    // Of several, nothing says which is the newest.
    for (name, found) in strays {
        let [path] = &found[..] else { continue };
        match fs::rename(path, path.with_file_name(name)) {
            Ok(()) => tracing::warn!("took back {}, which the metadata knows", path.display()),
            Err(error) => tracing::error!("cannot take back {}: {error}", path.display()),
        }
    }
}

fn examine(
    path: &Path,
    name: &TopicPartition,
    loaded: &LoadedMetadata,
    node_id: NodeId,
) -> Result<FoundLog, LogError> {
    let present = loaded.image.partition(name);
    let id = read_topic_id(path, present.map(|state| state.topic_id))?;
    let state = present.filter(|state| state.replicas.contains(&node_id));
    let removal = id.and_then(|id| loaded.deleted_topics.get(&id)).copied();
    // A snapshot shows no removal, but it does show when the present topic was created.
    let creation = id.and_then(|id| loaded.image.topic_by_id(id)?.created_at);
    let is_of_earlier_life =
        removal.max(creation).is_some_and(|offset| topic_incarnation::predates(path, offset));
    if state.is_some_and(|state| id.is_none_or(|id| id == state.topic_id)) && !is_of_earlier_life {
        return Ok(FoundLog::Assigned);
    }
    if present.is_some_and(|state| Some(state.topic_id) == id) || removal.is_some() {
        ferry_log::remove_partition_dir(path)?;
        return Ok(FoundLog::Outdated);
    }
    // Nobody asked for this data to go, so it stays.
    let aside = move_aside(path)?;
    tracing::warn!(
        "the metadata does not know the log in {}; moved it to {}",
        path.display(),
        aside.display()
    );
    Ok(FoundLog::Stray)
}

/// Forgets an id that is damaged. Two random ones never differ in only one character.
fn read_topic_id(path: &Path, expected: Option<TopicId>) -> Result<Option<TopicId>, LogError> {
    let differences = |one: TopicId, other: TopicId| {
        one.to_string().chars().zip(other.to_string().chars()).filter(|(a, b)| a != b).count()
    };
    match ferry_log::read_topic_id(path) {
        Ok(Some(id)) if expected.is_some_and(|expected| differences(id, expected) == 1) => {}
        Err(LogError::BadFile { .. }) => {}
        read => return read,
    }
    tracing::error!("the topic id in {} is damaged, and is written anew", path.display());
    ferry_log::forget_topic_id(path)?;
    Ok(None)
}

//! The node's folders: whether Apache Kafka can serve them, and the little that readies them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ferry_log::FutureLog;
use ferry_replica::clean_shutdown_epoch;
use ferry_storage::{META_FILE, Storage, reserve};
use ferry_wire::handover::Consequence::{Differs, Fails};

use super::review::Review;
use crate::{BrokerConfig, quorum};

pub(super) fn check_owner(config: &BrokerConfig) -> anyhow::Result<()> {
    for folder in config.storage.log_dirs.iter().chain([&config.storage.metadata_dir]) {
        let (meta, shown) = (folder.join(META_FILE), folder.display());
        ensure!(meta.exists(), "{shown} holds no node; check log.dirs");
        let owner = ferry_client::read_properties(meta)?.remove("node.id").unwrap_or_default();
        ensure!(
            owner == config.node_id.to_string(),
            "{shown} belongs to node {owner}; check node.id and log.dirs"
        );
    }
    Ok(())
}

pub(super) fn check(review: &mut Review<'_>) {
    for folder in &review.config.storage.log_dirs {
        let logs = logs_in(folder).unwrap_or_else(|error| {
            review.find(Fails, format!("{error:#}."));
            Vec::new()
        });
        // Kafka would take the files of a future log for a log, and go on from there.
        for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()) {
            if let Some(name) = FutureLog::partition_of(&path).or(ferry_log::left_by(&path)) {
                review.find(Fails, format!("The log of {name} is moving between folders. Run Ferry on this node until that ends, or cancel it with kafka-reassign-partitions."));
            } else if path.is_dir() && !is_named_for_kafka(&path) {
                review.find(Fails, format!("Kafka takes {} for a log, and cannot read its name. Move it out of log.dirs.", path.display()));
            }
        }
        for log in logs.iter().filter(|log| !log.to_string_lossy().ends_with("-stray")) {
            match ferry_log::has_holes(log) {
                Ok(true) => _ = review.find(Differs, format!("{} has lost records, and Kafka would pass over them in silence. Run Ferry on this node until ferry_damaged_partitions is 0.", log.display())),
                // A running node may have deleted the replica meanwhile.
                Err(error) if log.exists() => _ = review.find(Fails, format!("Cannot list {}: {error}.", log.display())),
                _ => {}
            }
        }
    }
}

/// Kafka passes over hidden folders and its own cache. Any other must be named after a partition.
fn is_named_for_kafka(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let set_aside = name.strip_suffix("-stray").or(name.strip_suffix("-delete"));
    let partition = set_aside.and_then(|it| it.rsplit_once('.')).map_or(&*name, |it| it.0);
    let has_index = partition.rsplit_once('-').is_some_and(|it| it.1.parse::<i32>().is_ok());
    has_index || name.starts_with('.') || name == "remote-log-index-cache"
}

fn logs_in(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    Ok(entries
        .iter()
        .map(|it| it.path())
        .filter(|it| it.join("partition.metadata").exists())
        .collect())
}

pub(super) fn prepare(config: &BrokerConfig, storage: &Storage) -> anyhow::Result<()> {
    let epochs = Vec::from_iter(storage.log_dirs.iter().map(|it| clean_shutdown_epoch(&it.path)));
    ensure!(
        !config.roles.broker || epochs.iter().all(|epoch| epoch.is_some() && *epoch == epochs[0]),
        "this node was not stopped cleanly. Start Ferry, which recovers the logs, and stop it with SIGTERM"
    );
    quorum::check_stored(config).context("cannot read the metadata log")?;
    let logs = storage.folders().map(|folder| logs_in(&folder.path));
    for log in logs.collect::<anyhow::Result<Vec<_>>>()?.concat() {
        let readied = ferry_log::remove_inventory(&log).and_then(|()| add_empty_indexes(&log));
        readied.with_context(|| format!("cannot ready {}", log.display()))?;
    }
    storage.folders().for_each(|folder| _ = reserve::release(&folder.path));
    Ok(())
}

/// Ferry makes a segment's indexes with its first batch. Kafka logs an error for each that it misses.
fn add_empty_indexes(partition: &Path) -> io::Result<()> {
    for entry in fs::read_dir(partition)? {
        let path = entry?.path();
        if path.extension() == Some("log".as_ref()) && path.metadata()?.len() == 0 {
            for index in ["index", "timeindex"] {
                File::options().create(true).append(true).open(path.with_extension(index))?;
            }
        }
    }
    Ok(())
}

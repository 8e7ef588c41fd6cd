//! Readies a stopped node for Apache Kafka.
//!
//! The files are in Kafka's formats already, so nothing is converted. What can go wrong is state
//! that only Ferry understands, and defaults that only Ferry has.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use ferry_metadata::ClusterImage;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use crate::config::ListenerKind;
use crate::replicas::clean_shutdown_epoch;
use crate::storage::{Storage, reserve};
use crate::{BrokerConfig, quorum};

/// Apache Kafka has no default for these, or another one.
const NEEDED_KEYS: [&str; 5] = [
    "node.id",
    "process.roles",
    "controller.quorum.voters",
    "controller.listener.names",
    "log.dirs",
];

/// Kafka would create each topic with these settings, and its defaults need three brokers.
const NEEDED_BY_ONE_BROKER: [(&str, &str); 3] = [
    (OFFSETS_TOPIC, "offsets.topic.replication.factor"),
    (TRANSACTIONS_TOPIC, "transaction.state.log.replication.factor"),
    (TRANSACTIONS_TOPIC, "transaction.state.log.min.isr"),
];

pub(crate) fn prepare(config: &BrokerConfig) -> anyhow::Result<()> {
    let storage = Storage::open_formatted(config)?;
    let (image, election) = quorum::read_stored(config).context("cannot read the metadata log")?;
    if let Some(mirror) = image.mirrors().next() {
        bail!(
            "mirror '{0}' exists, and Apache Kafka would not know of it. Start this node, run \
             kafka-cluster-mirrors --stop and then --delete with --mirror {0}, and stop it again",
            mirror.name
        );
    }
    ensure!(
        !election.is_some_and(|it| it.catching_up) && image.features().next().is_some(),
        "this node has not caught up with the quorum yet; run Ferry on it until it has"
    );
    let epochs = Vec::from_iter(storage.log_dirs.iter().map(|it| clean_shutdown_epoch(&it.path)));
    ensure!(
        !config.roles.broker || epochs.iter().all(|epoch| epoch.is_some() && *epoch == epochs[0]),
        "this node was not stopped cleanly. Start Ferry, which recovers the logs, and stop it with SIGTERM"
    );
    check_configs(config, &image)?;
    let mut logs = Vec::new();
    for folder in storage.folders() {
        let entries = fs::read_dir(&folder.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.with_context(|| format!("cannot list {}", folder.path.display()))?;
        logs.extend(
            entries.iter().map(|it| it.path()).filter(|it| it.join("partition.metadata").exists()),
        );
    }
    for log in logs.iter().filter(|log| !log.to_string_lossy().ends_with("-stray")) {
        ensure!(
            !ferry_log::has_holes(log)?,
            "{} has lost records, and Apache Kafka would pass over them in silence. Run Ferry on this \
             node until ferry_damaged_partitions is 0",
            log.display()
        );
    }
    for log in &logs {
        let readied = ferry_log::remove_inventory(log).and_then(|()| add_empty_indexes(log));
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

fn check_configs(config: &BrokerConfig, image: &ClusterImage) -> anyhow::Result<()> {
    for topic in image.topics() {
        if let Some(key) = topic.configs.keys().find(|key| key.starts_with("mirror.")) {
            bail!(
                "topic '{}' has the config {key}, for which Apache Kafka would refuse to alter it. \
                 Start this node and remove it with kafka-configs",
                topic.name
            );
        }
    }
    let is_missing = |key: &&str| !config.file.contains_key(*key);
    let mut missing = Vec::from_iter(NEEDED_KEYS.into_iter().filter(is_missing).map(String::from));
    let is_due = |topic| image.brokers().count() == 1 && image.topic(topic).is_none();
    let for_one =
        NEEDED_BY_ONE_BROKER.iter().filter(|(topic, key)| is_due(topic) && is_missing(key));
    missing.extend(for_one.map(|(_, key)| format!("{key}=1")));
    ensure!(
        missing.is_empty(),
        "Apache Kafka does not share Ferry's defaults; add {} to the config file",
        missing.join(", ")
    );
    // Only Ferry lets a sole voter do without one.
    let has_listener = config.listeners.iter().any(|it| it.kind == ListenerKind::Controller);
    ensure!(
        has_listener || !config.roles.controller,
        "Apache Kafka needs a listener for the controller; add {}://HOST:PORT to listeners, with \
         the address in controller.quorum.voters",
        config.quorum.listener
    );
    Ok(())
}

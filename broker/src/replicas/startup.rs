//! Finding and recovering the logs that are on disk when the node starts.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use ferry_log::FileCache;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::METADATA_TOPIC;
use ferry_metadata::records::Partition;
use ferry_wire::{NodeId, TopicPartition, random_uuid};

use super::checkpoints::StoredOffsets;
use super::{Replicas, boot_mark, in_parallel, life_mark, settings};
use crate::BrokerConfig;
use crate::quorum::Loaded;
use crate::storage::{Folder, Storage};

impl Replicas {
    /// Holds no partition until [`Self::load`].
    pub fn new(config: &BrokerConfig, storage: &Storage) -> Self {
        Self {
            node_id: config.node_id,
            file_settings: config.file.clone(),
            folders: storage.log_dirs.clone(),
            files: FileCache::new(crate::network::Descriptors::of_this_process().log_files),
            partitions: Default::default(),
            missing: Default::default(),
            membership: Default::default(),
            checkpointing: Default::default(),
            maintaining: Default::default(),
            checkpoints_outdated: true.into(),
            write_behind: Default::default(),
        }
    }

    /// The broker epoch since whose end this broker has lost nothing, if there is one. `image` is
    /// from before it registers again. Blocks.
    ///
    /// A partition without a log is normal just after its creation. If a whole folder has gone too,
    /// starting it afresh would pass lost records off as an empty partition.
    pub fn whole_since(&self, image: &ClusterImage) -> anyhow::Result<Option<i64>> {
        let has_log = |name: &TopicPartition| {
            self.folders.iter().any(|folder| folder.path.join(name.to_string()).is_dir())
        };
        let mut absent = Vec::new();
        for topic in image.topics() {
            let assigned =
                topic.partitions.iter().filter(|state| state.replicas.contains(&self.node_id));
            absent.extend(
                assigned
                    .map(|state| (topic.name_of(state), state))
                    .filter(|(name, _)| !has_log(name)),
            );
        }
        let whole = self.clean_shutdown_epoch().or_else(|| boot_mark::read(&self.folders));
        let Some((name, _)) = absent.first() else { return Ok(whole) };
        // A folder that was formatted in a lost one's place is the operator's word that it is lost.
        let registered = image.broker(self.node_id).map_or(0, |broker| broker.log_dirs.len());
        ensure!(
            self.folders.len() >= registered,
            "{name} has no log, and log.dirs has lost a folder since the last start; put that folder back, \
             or format an empty one in its place to give up its records"
        );
        tracing::warn!(
            "{} assigned partitions have no log on disk and start empty, such as {name}",
            absent.len()
        );
        let is_trusted = |state: &Partition| {
            state.isr.contains(&self.node_id) || state.eligible.contains(&self.node_id)
        };
        let lost_records = absent.iter().any(|(_, state)| is_trusted(state));
        Ok(whole.filter(|_| !lost_records))
    }

    /// Opens every log that the metadata assigns to this broker. Blocks.
    pub fn load(&self, loaded: &Loaded, broker_epoch: i64) -> anyhow::Result<()> {
        let image = &loaded.image;
        let found = find_logs(&self.folders, loaded, self.node_id)?;

        let stored = self.folders.iter().map(|folder| StoredOffsets::take(&folder.path));
        let stored = stored.collect::<anyhow::Result<Vec<_>>>()?;

        in_parallel(&Vec::from_iter(found), |(name, folder)| {
            let topic = image.existing_topic(&name.topic)?;
            let config = settings::log_config(&self.topic_settings(image, topic));
            let opened =
                self.open_log(image, name, topic, &config, *folder, stored[*folder].recovery(name));
            let partition = opened.with_context(|| format!("cannot open the log of {name}"))?;
            partition.with_log(|log| {
                log.set_high_watermark(stored[*folder].high_watermark(name));
                log.resume_compaction_at(stored[*folder].compacted_to(name))
            });
            anyhow::Ok(())
        })?;
        self.apply(&Default::default(), image);
        // A full disk must not stop the start. The last mark is of another epoch, and so void.
        if let Err(error) = boot_mark::write(&self.folders, broker_epoch) {
            tracing::warn!("a crash of this process will count as a loss of data: {error}");
        }
        Ok(())
    }
}

/// The folder that holds each assigned partition. Clears away the logs that are not assigned.
fn find_logs(
    folders: &[Folder],
    loaded: &Loaded,
    node_id: NodeId,
) -> anyhow::Result<HashMap<TopicPartition, usize>> {
    let mut found = HashMap::new();
    for (index, folder) in folders.iter().enumerate() {
        let entries =
            fs::read_dir(&folder.path).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        for entry in entries.with_context(|| format!("cannot list {}", folder.path.display()))? {
            let path = entry.path();
            let assigned = claim(&path, loaded, node_id)
                .with_context(|| format!("cannot use {}", path.display()))?;
            if let Some(other) = assigned.and_then(|name| found.insert(name, index)) {
                bail!(
                    "{} is in {} too; move the wrong one away",
                    path.display(),
                    folders[other].path.display()
                );
            }
        }
    }
    Ok(found)
}

/// The partition whose log `path` is, if it is assigned here.
fn claim(path: &Path, loaded: &Loaded, node_id: NodeId) -> anyhow::Result<Option<TopicPartition>> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some((topic, last)) = file_name.rsplit_once('-').filter(|_| path.is_dir()) else {
        return Ok(None);
    };
    if last == "delete" {
        fs::remove_dir_all(path)?;
    }
    let Some(name) = last.parse().ok().map(|index| TopicPartition::new(topic, index)) else {
        return Ok(None);
    };
    if topic == METADATA_TOPIC || name.to_string() != file_name {
        return Ok(None);
    }

    let id = ferry_log::read_topic_id(path)?;
    let state = loaded.image.partition(&name).filter(|state| state.replicas.contains(&node_id));
    let removal = id.and_then(|id| loaded.deleted_topics.get(&id)).copied();
    // A snapshot shows no removal, but it does show when the present topic was created.
    let creation = id.and_then(|id| loaded.image.topic_by_id(id)?.created_at);
    let is_of_earlier_life =
        removal.max(creation).is_some_and(|offset| life_mark::predates(path, offset));
    if state.is_some_and(|state| id.is_none_or(|id| id == state.topic_id)) && !is_of_earlier_life {
        return Ok(Some(name));
    }
    let moved_away = loaded.image.partition(&name).is_some_and(|state| Some(state.topic_id) == id);
    if moved_away || removal.is_some() {
        ferry_log::remove_partition_dir(path)?;
    } else {
        // Nobody asked for this data to go, so it stays, under the name that Kafka would give it.
        let topic = &topic[..topic.floor_char_boundary(200)];
        let aside = path.with_file_name(format!("{topic}-{last}.{}-stray", random_uuid().simple()));
        fs::rename(path, &aside)?;
        tracing::warn!(
            "the metadata does not know the log in {}; moved it to {}",
            path.display(),
            aside.display()
        );
    }
    Ok(None)
}

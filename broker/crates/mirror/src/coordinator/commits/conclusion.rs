//! What a stop makes of the copy of the source's commits.
//!
//! The source writes a transaction's markers only once the copy has its decision, and lets the
//! producer begin the next only once the copy has its completion. So an open transaction in a
//! synchronous log is to commit exactly if the frozen copy has a decision for its producer.

use std::collections::{BTreeMap, HashMap};

use ferry_client::{CommittedOffset, GroupOffsets};
use ferry_coordinator::group::{LoggedOffset, PartitionOffset};
use ferry_coordinator::transaction::PreparedCommit;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_metadata::records::{Conclusion, DecidedCommit};
use ferry_wire::mirror::OffsetOutcome;
use ferry_wire::{ApiError, Offset, Timestamp, TopicPartition, WireError};
use kafka_protocol::ResponseError;

use super::store::CommitStore;
use crate::coordinator::commit_copy::CommitCopy;
use crate::coordinator::groups::{GROUPS_AT_ONCE, Purpose, fit};
use crate::coordinator::log_status::{LogStatuses, Patience};
use crate::coordinator::{ClusterMirrorCoordinator, log_status};
use crate::protocol::calls::{ConcludedTopic, GroupToStore, MirrorChange};
use crate::protocol::choice::try_again;
use crate::source::SourceCluster;

const MAX_SKIPPED_GROUPS: usize = 5;

/// What the source's coordinators would have come to, had they finished what they had decided.
#[derive(Default)]
struct Settlement {
    since: Timestamp,
    commits: Vec<PreparedCommit>,
    offsets: Vec<LoggedOffset>,
}

impl Settlement {
    fn of(copy: &CommitCopy) -> Result<Self, WireError> {
        let logs_of = |topic| copy.logs.iter().filter(move |(name, _)| &*name.topic == topic);
        let mut settlement = Self { since: copy.header.synchronous_since, ..Self::default() };
        for (key, held) in logs_of(TRANSACTIONS_TOPIC).flat_map(|(_, log)| &log.committed) {
            settlement.commits.extend(PreparedCommit::read(key, Some(&held.value))?);
        }
        for (name, log) in logs_of(OFFSETS_TOPIC) {
            let commits = settlement.commits.iter().filter(|it| it.partitions.contains(name));
            let producers = Vec::from_iter(commits.map(|commit| commit.producer.id));
            for (key, held) in log.settled(|producer| producers.contains(&producer)) {
                settlement.offsets.extend(LoggedOffset::read(key, Some(&held.value))?);
            }
        }
        Ok(settlement)
    }
}

impl ClusterMirrorCoordinator {
    /// Concludes the stopping topics whose partitions all have leaders. It fails if any is left.
    pub(super) async fn conclude(
        &self,
        source: &SourceCluster,
        term: Offset,
    ) -> Result<(), ApiError> {
        let unreadable = |error: WireError| {
            let message = format!("The copy of the source's commits is unreadable: {error}.");
            ApiError::new(ResponseError::CorruptMessage, message)
        };
        let settle = move |copy: Option<&CommitCopy>| {
            copy.map_or(Ok(Settlement::default()), Settlement::of).map_err(unreadable)
        };
        let Settlement { since, commits, offsets } =
            CommitStore::new(&self.states, &source.mirror, term).freeze(settle).await?;

        let image = self.channel.metadata.image();
        let topics = image.topics_of_mirror(&source.mirror);
        let topics = topics.filter(|(_, it)| it.awaits_conclusion() && it.term == term);
        let topics = topics.map(|(topic, _)| {
            (&*topic.name, Vec::from_iter(topic.partitions.iter().map(|it| topic.name_of(it))))
        });
        let mut topics = BTreeMap::from_iter(topics);
        let names = topics.values().flatten().cloned().collect();
        let mut logs = log_status::gather(&self.channel, names, Patience::None).await;
        logs.retain(|_, log| log.is_loaded);
        let unready = topics.values().flatten().find(|name| !logs.contains_key(name)).cloned();
        topics.retain(|_, names| names.iter().all(|name| logs.contains_key(name)));
        logs.retain(|name, _| topics.contains_key(&*name.topic));

        let conclusion =
            Conclusion { is_reached: true, commits_since: since, ..Default::default() };
        let mut conclusions =
            BTreeMap::from_iter(topics.keys().map(|it| (*it, conclusion.clone())));
        for PreparedCommit { producer, partitions } in commits {
            for TopicPartition { topic, partition } in partitions {
                let (producer_id, producer_epoch) = (producer.id, producer.epoch);
                if let Some(conclusion) = conclusions.get_mut(&*topic) {
                    conclusion.commits.push(DecidedCommit {
                        partition,
                        producer_id,
                        producer_epoch,
                    });
                }
            }
        }
        for (topic, group) in self.store_last_offsets(source, &image, offsets, logs).await? {
            let skipped = conclusions.get_mut(&*topic).map(|it| &mut it.skipped_groups);
            if let Some(skipped) = skipped.filter(|it| it.len() < MAX_SKIPPED_GROUPS) {
                skipped.extend((!skipped.contains(&group)).then_some(group));
            }
        }
        let concluded = conclusions.into_iter();
        let concluded = concluded.map(|(name, conclusion)| ConcludedTopic {
            name: name.into(),
            term,
            conclusion,
        });
        self.channel.change(&source.mirror, MirrorChange::Conclude(concluded.collect())).await?;
        unready.map_or(Ok(()), |name| {
            Err(try_again(format!("The stop of its topic waits for a leader of {name}.")))
        })
    }

    /// Returns each topic and group for which the source's offset is not the one that counts here.
    async fn store_last_offsets(
        &self,
        source: &SourceCluster,
        image: &ClusterImage,
        offsets: Vec<LoggedOffset>,
        mut logs: LogStatuses,
    ) -> Result<Vec<(String, String)>, ApiError> {
        // All of a synchronous log is kept, even while a new leader's high watermark trails.
        for log in logs.values_mut().filter(|log| log.is_synchronous) {
            log.carries_over = true;
            log.high_watermark = log.end;
        }
        let (mut started, mut groups) = (HashMap::new(), BTreeMap::<_, GroupOffsets>::new());
        for LoggedOffset { group_id, committed, topic_id } in offsets {
            let PartitionOffset { partition, offset, leader_epoch, metadata } = committed;
            let topic_mirror = image.topic(&partition.topic).and_then(|it| it.mirror.as_ref());
            let Some(topic_mirror) = topic_mirror.filter(|it| {
                topic_id.is_none_or(|id| id == it.source_topic_id) && logs.contains_key(&partition)
            }) else {
                continue;
            };
            if offset.known().is_some() && source.config.groups.matches(&group_id) {
                started.insert(partition.clone(), topic_mirror.started);
                let committed =
                    CommittedOffset { offset, leader_epoch: leader_epoch.known(), metadata };
                groups.entry(group_id).or_default().insert(partition, committed);
            }
        }
        let to_store =
            |(group, offsets)| GroupToStore { group, offsets: fit(offsets, &started, &logs) };
        let mut skipped = Vec::new();
        for groups in Vec::from_iter(groups.into_iter().map(to_store)).chunks(GROUPS_AT_ONCE) {
            for group in
                self.hand_over(&source.mirror, groups.to_vec(), Purpose::Conclusion).await?
            {
                group.status.result()?;
                let differing = group.offsets.into_iter().filter(|it| {
                    !matches!(it.outcome, OffsetOutcome::Synced | OffsetOutcome::ClampedToStart)
                });
                skipped.extend(differing.map(|offset| (offset.topic, group.group.clone())));
            }
        }
        Ok(skipped)
    }
}

//! Copies groups' committed offsets from the source: the mirror coordinator reads them, and each
//! group's coordinator stores them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use ferry_client::{ClientError, GroupListing, GroupOffsets};
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_wire::mirror::{DesiredState, GroupSync, OffsetOutcome, OffsetSync};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicPartition};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};

use super::group_offsets::SourceCommit;
use super::group_removal::{COORDINATOR_PATIENCE, HeldOffsets};
use super::group_store::not_synced;
use super::log_status::{LogStatuses, Patience};
use super::{ClusterMirrorCoordinator, group_removal, log_status};
use crate::channel::{RETRY_PAUSE, coordinator_of, has_moved, not_coordinator};
use crate::protocol::calls::{GroupToStore, OffsetToStore, StoreMirrorOffsetsRequest};
use crate::protocol::choice::Choice;
use crate::source::{SourceCluster, refusal, unavailable};

/// This bounds how many groups' offsets are in memory, and being stored, at once.
pub(super) const GROUPS_AT_ONCE: usize = 200;
/// A coordinator of the source is waited for this long, before the others' groups are synced alone.
const LISTING_PATIENCE: Duration = Duration::from_secs(10);
/// How long a stop waits for the source's open transactions that hold offsets.
const TRANSACTION_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct GroupScope {
    pub groups: Choice,
    pub topics: Choice,
    /// The source may be switched off next, so the offsets must be final, and outlive a power cut here.
    pub durable: bool,
}

/// Why offsets are stored. All but those of a refresh must outlive a power cut here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Refresh,
    LastSync,
    Conclusion,
}

impl ClusterMirrorCoordinator {
    /// Syncs the mirror's groups on its running topics. The caller holds the mirror's turn to refresh.
    pub(super) async fn sync_groups(
        &self,
        source: &SourceCluster,
        scope: &GroupScope,
    ) -> Result<Vec<GroupSync>, ApiError> {
        let image = self.channel.metadata.image();
        let mut started = HashMap::new();
        for (topic, topic_mirror) in image.topics_of_mirror(&source.mirror) {
            if topic_mirror.desired == DesiredState::Mirroring && scope.topics.takes(&topic.name) {
                started.extend(
                    topic.partitions.iter().map(|each| (topic.name_of(each), topic_mirror.started)),
                );
            }
        }
        if started.is_empty() {
            return Ok(Vec::new());
        }
        source.survey(Some(&[])).await.map_err(refusal)?;
        let GroupListing { groups: listed, gap } = list(source).await?;
        let mut groups = listed.clone();
        if gap.is_none() {
            groups.extend(group_removal::held(source, None).await?.into_keys());
        }
        let wanted =
            |group: &String| source.config.groups.matches(group) && scope.groups.takes(group);
        let groups: Vec<_> = groups.into_iter().filter(wanted).collect();
        let mut unsettled = BTreeMap::new();
        if scope.durable {
            let groups = groups.iter().filter(|group| listed.contains(*group)).cloned().collect();
            unsettled = await_transactions(source, groups, started.keys().cloned().collect()).await;
        }

        let purpose = if scope.durable { Purpose::LastSync } else { Purpose::Refresh };
        let (mut synced, mut patience) = (Vec::new(), Patience::ForSource);
        for groups in groups.chunks(GROUPS_AT_ONCE) {
            let mut held = HeldOffsets::new();
            if gap.is_none() {
                held = group_removal::held(source, Some(groups)).await?;
            }
            let committed = source.cluster.committed_offsets(groups).await;
            // The logs are read after the offsets, so that a copy that keeps up is not clamped.
            let logs =
                log_status::gather(&source.channel, started.keys().cloned().collect(), patience)
                    .await;
            patience = Patience::None;
            let (mut lines, mut missing) = (BTreeMap::new(), HeldOffsets::new());
            for (group, offsets) in committed {
                match offsets {
                    Ok(offsets) => {
                        let mut ours = held.remove(&group).unwrap_or_default();
                        ours.retain(|it| started.contains_key(it) && !offsets.contains_key(it));
                        missing.insert(group.clone(), ours);
                        lines.insert(group, fit(offsets, &started, &logs));
                    }
                    // The source hides it, so nothing is known of it and its offsets stay.
                    Err(error) if is_denied(&error) && !listed.contains(&group) => {}
                    Err(error) => synced.push(not_synced(group, failed(&error))),
                }
            }
            group_removal::keep_proven(source, &logs, &mut missing).await?;
            let mut to_store = Vec::new();
            for (group, mut offsets) in lines {
                offsets.extend(missing[&group].iter().map(removal));
                if !offsets.is_empty() {
                    to_store.push(GroupToStore { group, offsets });
                }
            }
            synced.extend(self.hand_over(&source.mirror, to_store, purpose).await?);
        }
        if let Some(gap) = gap {
            return Err(failed(&gap));
        }
        for group in &mut synced {
            if let Some(error) =
                unsettled.remove(&group.group).filter(|_| group.status.result().is_ok())
            {
                group.status = error.into();
            }
        }
        synced.extend(unsettled.into_iter().map(|(group, error)| not_synced(group, error)));
        synced.retain(|group| !group.offsets.is_empty() || group.status.result().is_err());
        synced.sort_by(|a, b| a.group.cmp(&b.group));
        Ok(synced)
    }

    /// Takes each group to its coordinator, wherever that moves.
    pub(super) async fn hand_over(
        &self,
        mirror: &str,
        mut groups: Vec<GroupToStore>,
        purpose: Purpose,
    ) -> Result<Vec<GroupSync>, ApiError> {
        let (mut synced, deadline) = (Vec::new(), Instant::now() + COORDINATOR_PATIENCE);
        while !groups.is_empty() {
            self.auto_topics.ensure_internal_topic(OFFSETS_TOPIC).await?;
            let image = self.channel.metadata.image();
            if !self.channel.is_coordinator(&image, mirror) {
                return Err(not_coordinator(self.channel.identity.id, mirror));
            }
            let mut by_coordinator = BTreeMap::<_, Vec<_>>::new();
            for group in groups.drain(..) {
                let coordinator = coordinator_of(&image, OFFSETS_TOPIC, &group.group).ok();
                by_coordinator.entry(coordinator).or_default().push(group);
            }
            let image = &image;
            let asked = by_coordinator.into_values().map(|groups| async move {
                let (mirror, metadata_end) = (mirror.into(), image.end_offset());
                let request = StoreMirrorOffsetsRequest {
                    mirror,
                    mirror_coordinator: self.channel.identity.id,
                    metadata_end,
                    durable: purpose != Purpose::Refresh,
                    is_conclusion: purpose == Purpose::Conclusion,
                    groups: groups.clone(),
                };
                let ask = async {
                    let coordinator = coordinator_of(image, OFFSETS_TOPIC, &groups[0].group)?;
                    self.channel.ask(coordinator, request).await
                };
                let answers = ask.await.map(|reply| reply.groups).unwrap_or_else(|error| {
                    groups.iter().map(|it| not_synced(it.group.clone(), error.clone())).collect()
                });
                groups.into_iter().zip(answers)
            });
            for (group, answer) in join_all(asked).await.into_iter().flatten() {
                let has_moved = answer.status.result().is_err_and(|error| has_moved(&error));
                if has_moved && Instant::now() < deadline {
                    groups.push(group);
                } else {
                    synced.push(answer);
                }
            }
            if !groups.is_empty() {
                sleep(RETRY_PAUSE).await;
            }
        }
        Ok(synced)
    }
}

/// If a coordinator of the source stays away, the groups of the others are still worth syncing.
async fn list(source: &SourceCluster) -> Result<GroupListing, ApiError> {
    let (cluster, deadline) = (&source.cluster, Instant::now() + LISTING_PATIENCE);
    let mut pause = RETRY_PAUSE;
    loop {
        let listing = cluster.retrying(|| cluster.survey_groups()).await;
        let mut listing = listing.map_err(|error| failed(&error))?;
        // Rights on single groups are enough to mirror those, though they prove no list.
        listing.gap.take_if(|gap| is_denied(gap));
        if listing.gap.is_none() || Instant::now() + pause > deadline {
            return Ok(listing);
        }
        sleep(pause).await;
        pause = (pause * 2).min(LISTING_PATIENCE / 10);
    }
}

/// Waits until each group has been seen with no offset in an open transaction on each partition.
/// Returns the groups that were not, with the reason.
async fn await_transactions(
    source: &SourceCluster,
    mut groups: Vec<String>,
    mut partitions: Vec<TopicPartition>,
) -> BTreeMap<String, ApiError> {
    let cluster = source.cluster.with_timeout(TRANSACTION_PATIENCE);
    let deadline = Instant::now() + TRANSACTION_PATIENCE;
    let mut unsettled = BTreeMap::new();
    loop {
        let (mut waiting, mut held) = (Vec::new(), HashSet::new());
        for (group, pending) in cluster.pending_offsets(&groups, &partitions).await {
            match pending {
                Ok(pending) if pending.is_empty() => {}
                Ok(pending) => {
                    waiting.push(group);
                    held.extend(pending);
                }
                Err(error) => drop(unsettled.insert(group, failed(&error))),
            }
        }
        if waiting.is_empty() || Instant::now() > deadline {
            let open = ApiError::new(
                ResponseError::UnstableOffsetCommit,
                "An open transaction on the source holds newer offsets. If it commits, the group \
                 reads those records again here.",
            );
            unsettled.extend(waiting.into_iter().map(|group| (group, open.clone())));
            return unsettled;
        }
        groups = waiting;
        partitions = held.into_iter().collect();
        sleep(RETRY_PAUSE).await;
    }
}

fn is_denied(error: &ClientError) -> bool {
    error.kind() == Some(ResponseError::GroupAuthorizationFailed)
}

fn failed(error: &ClientError) -> ApiError {
    refusal(unavailable(error))
}

fn removal(partition: &TopicPartition) -> OffsetToStore {
    let account = OffsetSync {
        topic: partition.topic.to_string(),
        partition: partition.partition,
        source_offset: Offset::NONE,
        destination_offset: Offset::NONE,
        ..Default::default()
    };
    OffsetToStore { account, ..Default::default() }
}

/// A group's offsets on mirrored partitions, clamped to the local logs.
pub(super) fn fit(
    committed: GroupOffsets,
    started: &HashMap<TopicPartition, Timestamp>,
    logs: &LogStatuses,
) -> Vec<OffsetToStore> {
    let mut fitted = Vec::new();
    for (partition, theirs) in committed {
        let Some(&mirror_started) = started.get(&partition) else { continue };
        let account = OffsetSync {
            topic: partition.topic.to_string(),
            partition: partition.partition,
            outcome: OffsetOutcome::PartitionNotReady,
            source_offset: theirs.offset,
            destination_offset: Offset::NONE,
        };
        let mut line = OffsetToStore { account, mirror_started, ..Default::default() };
        if let Some(log) = logs.get(&partition).filter(|log| log.carries_over) {
            let leader_epoch = theirs.leader_epoch.unwrap_or(LeaderEpoch::NONE);
            let commit =
                SourceCommit { offset: theirs.offset, leader_epoch, metadata: theirs.metadata };
            let (commit, outcome) = commit.clamp(log.start, log.high_watermark, log.leader_epoch);
            line.account.outcome = outcome;
            line.account.destination_offset = commit.offset;
            line.leader_epoch = commit.leader_epoch;
            line.metadata = commit.metadata;
        }
        fitted.push(line);
    }
    fitted
}

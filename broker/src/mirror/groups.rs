//! Copies groups' committed offsets from the source: the mirror's home reads them, and each
//! group's coordinator stores them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::GroupOffsets;
use ferry_coordinator::group::{MirroredOffset, SyncOutcome};
use ferry_metadata::ClusterImage;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_mirror::calls::{
    GroupToStore, OffsetToStore, StoreMirrorOffsetsRequest, StoreMirrorOffsetsResponse,
};
use ferry_mirror::{Choice, Commit};
use ferry_wire::mirror::{DesiredState, GroupSync, OffsetOutcome, OffsetSync};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicPartition};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::calls;
use super::source::{Source, refusal, unavailable};
use super::standing::{self, Patience, Standings};
use crate::node::{Node, blocking};

/// Bounds how many groups' offsets are in memory, and being stored, at once.
const GROUPS_AT_ONCE: usize = 200;
/// A coordinator that died is replaced within its session's time-out.
const COORDINATOR_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Scope {
    pub groups: Choice,
    pub topics: Choice,
    /// The source may be switched off next, so the offsets must outlive a power cut here.
    pub durable: bool,
}

/// Syncs the mirror's groups on its running topics. The caller holds the mirror's turn to refresh.
pub(super) async fn sync(
    node: &Arc<Node>,
    source: &Source,
    scope: &Scope,
) -> Result<Vec<GroupSync>, ApiError> {
    let image = node.metadata.image();
    let mut started = HashMap::new();
    for (topic, tie) in image.topics_of_mirror(&source.mirror) {
        if tie.desired == DesiredState::Mirroring && scope.topics.takes(&topic.name) {
            started.extend(topic.partitions.iter().map(|each| (topic.name_of(each), tie.started)));
        }
    }
    if started.is_empty() {
        return Ok(Vec::new());
    }
    source.survey(node, Some(&[])).await.map_err(refusal)?;
    let failed = |error| refusal(unavailable(&error));
    let listed = source.cluster.list_groups().await.map_err(failed)?;
    let wanted = |group: &String| source.config.groups.matches(group) && scope.groups.takes(group);
    let groups: Vec<_> = listed.into_iter().filter(wanted).collect();

    let (mut synced, mut patience) = (Vec::new(), Patience::ForSource);
    for groups in groups.chunks(GROUPS_AT_ONCE) {
        let committed = source.cluster.committed_offsets(groups).await;
        // Read after the offsets, so that a copy that keeps up is not clamped.
        let logs = standing::gather(node, started.keys().cloned().collect(), patience).await;
        patience = Patience::None;
        let mut to_store = Vec::new();
        for (group, offsets) in committed {
            match offsets.map(|offsets| fit(offsets, &started, &logs)) {
                Ok(offsets) if offsets.is_empty() => {}
                Ok(offsets) => to_store.push(GroupToStore { group, offsets }),
                Err(error) => synced.push(not_synced(group, failed(error))),
            }
        }
        synced.extend(hand_over(node, &source.mirror, to_store, scope.durable).await?);
    }
    synced.sort_by(|a, b| a.group.cmp(&b.group));
    Ok(synced)
}

fn not_synced(group: String, error: ApiError) -> GroupSync {
    GroupSync { group, status: error.into(), offsets: Vec::new() }
}

/// A group's offsets on mirrored partitions, clamped to the local logs.
fn fit(
    committed: GroupOffsets,
    started: &HashMap<TopicPartition, Timestamp>,
    logs: &Standings,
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
            let commit = Commit { offset: theirs.offset, leader_epoch, metadata: theirs.metadata };
            let (commit, outcome) = commit.clamp(log.start, log.high_watermark, log.leader_epoch);
            (line.account.outcome, line.account.destination_offset) = (outcome, commit.offset);
            (line.leader_epoch, line.metadata) = (commit.leader_epoch, commit.metadata);
        }
        fitted.push(line);
    }
    fitted
}

/// Takes each group to its coordinator, wherever that moves.
async fn hand_over(
    node: &Arc<Node>,
    mirror: &str,
    mut groups: Vec<GroupToStore>,
    durable: bool,
) -> Result<Vec<GroupSync>, ApiError> {
    let (mut synced, deadline) = (Vec::new(), Instant::now() + COORDINATOR_PATIENCE);
    while !groups.is_empty() {
        node.ensure_internal_topic(OFFSETS_TOPIC).await?;
        let image = node.metadata.image();
        if !calls::is_home(node, &image, mirror) {
            return Err(calls::not_home(node.id(), mirror));
        }
        let mut by_coordinator = BTreeMap::<_, Vec<_>>::new();
        for group in groups.drain(..) {
            let coordinator = calls::coordinator(&image, OFFSETS_TOPIC, &group.group).ok();
            by_coordinator.entry(coordinator).or_default().push(group);
        }
        let (image, home) = (&image, node.id());
        let asked = by_coordinator.into_values().map(|groups| async move {
            let (mirror, metadata_end) = (mirror.into(), image.end_offset());
            let request = StoreMirrorOffsetsRequest {
                mirror,
                home,
                metadata_end,
                durable,
                groups: groups.clone(),
            };
            let ask = async {
                let coordinator = calls::coordinator(image, OFFSETS_TOPIC, &groups[0].group)?;
                calls::ask(node, coordinator, request).await
            };
            let answers = ask.await.map(|reply| reply.groups).unwrap_or_else(|error| {
                groups.iter().map(|it| not_synced(it.group.clone(), error.clone())).collect()
            });
            groups.into_iter().zip(answers)
        });
        for (group, answer) in join_all(asked).await.into_iter().flatten() {
            let has_moved = answer.status.result().is_err_and(|error| calls::has_moved(&error));
            match has_moved && Instant::now() < deadline {
                true => groups.push(group),
                false => synced.push(answer),
            }
        }
        if !groups.is_empty() {
            sleep(calls::RETRY_PAUSE).await;
        }
    }
    Ok(synced)
}

/// A coordinator's side of [`sync`].
pub(crate) async fn store(
    node: &Arc<Node>,
    request: StoreMirrorOffsetsRequest,
) -> Result<StoreMirrorOffsetsResponse, ApiError> {
    let StoreMirrorOffsetsRequest { mirror, home, metadata_end, durable, groups } = request;
    let image = calls::image_at(node, metadata_end).await?;
    if calls::home(&image, &mirror) != Ok(home) {
        return Err(calls::not_home(home, &mirror));
    }
    let (image, mirror) = (&image, &mirror);
    let stored = groups.into_iter().map(|GroupToStore { group, offsets }| async move {
        match store_offsets(node, image, mirror, &group, offsets).await {
            Ok(offsets) => GroupSync { group, offsets, ..GroupSync::default() },
            Err(error) => not_synced(group, error),
        }
    });
    let groups = join_all(stored).await;
    if durable {
        let node = node.clone();
        blocking(move || node.replicas.sync_topic(OFFSETS_TOPIC)).await?;
    }
    Ok(StoreMirrorOffsetsResponse { groups, ..Default::default() })
}

async fn store_offsets(
    node: &Arc<Node>,
    image: &ClusterImage,
    mirror: &str,
    group: &str,
    offsets: Vec<OffsetToStore>,
) -> Result<Vec<OffsetSync>, ApiError> {
    // A stop may have come since the home read the source.
    let is_running = |topic: &str| {
        let tie = image.topic(topic).and_then(|topic| topic.mirror.as_ref());
        tie.is_some_and(|tie| tie.mirror == mirror && tie.desired == DesiredState::Mirroring)
    };
    let (mut account, mut to_store) = (Vec::new(), Vec::new());
    for OffsetToStore { account: mut line, leader_epoch, metadata, mirror_started } in offsets {
        match line.destination_offset.known().filter(|_| is_running(&line.topic)) {
            Some(offset) => {
                let partition = TopicPartition::new(line.topic.as_str(), line.partition);
                to_store.push(MirroredOffset {
                    partition,
                    offset,
                    leader_epoch,
                    metadata,
                    mirror_started,
                });
            }
            None => (line.outcome, line.destination_offset) = NOT_READY,
        }
        account.push(line);
    }
    if to_store.is_empty() {
        return Ok(account);
    }
    let outcomes = node.sync_offsets(group, to_store).await?;
    let stored = account.iter_mut().filter(|line| line.destination_offset.known().is_some());
    for (line, outcome) in stored.zip(outcomes) {
        (line.outcome, line.destination_offset) = match outcome {
            SyncOutcome::Stored | SyncOutcome::Unchanged => continue,
            SyncOutcome::GroupHasMembers => (OffsetOutcome::GroupActive, Offset::NONE),
            SyncOutcome::KeptLocalCommit(ours) => (OffsetOutcome::CommittedOnDestination, ours),
            SyncOutcome::UnknownPartition => NOT_READY,
        };
    }
    Ok(account)
}

const NOT_READY: (OffsetOutcome, Offset) = (OffsetOutcome::PartitionNotReady, Offset::NONE);

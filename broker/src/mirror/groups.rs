//! Copies groups' committed offsets from the source.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_client::{ClientError, GroupOffsets};
use ferry_coordinator::group::{MirroredOffset, SyncOutcome};
use ferry_mirror::Commit;
use ferry_wire::mirror::{DesiredState, GroupSync, OffsetOutcome, OffsetSync};
use ferry_wire::{ApiError, LeaderEpoch, Offset, Timestamp, TopicPartition};
use futures::{StreamExt, stream};

use super::source::{Source, refusal, unavailable};
use super::standing;
use crate::node::Node;

/// Bounds how many groups' offsets are in memory, and being stored, at once.
const GROUPS_AT_ONCE: usize = 200;

/// A mirrored partition, as far as offsets go.
struct Target {
    /// Its log start, its high watermark and its leader epoch. `None` if it is not ready.
    log: Option<(Offset, Offset, LeaderEpoch)>,
    started: Timestamp,
}

/// Syncs the mirror's groups that are `wanted_group`, on its running topics that are
/// `wanted_topic`. The caller holds the mirror's turn to refresh.
pub(super) async fn sync(
    node: &Arc<Node>,
    source: &Source,
    wanted_group: impl Fn(&str) -> bool,
    wanted_topic: impl Fn(&str) -> bool,
) -> Result<Vec<GroupSync>, ApiError> {
    let image = node.metadata.image();
    let mut partitions = Vec::new();
    for (topic, tie) in image.topics_of_mirror(&source.mirror) {
        if tie.desired == DesiredState::Mirroring && wanted_topic(&topic.name) {
            partitions
                .extend(topic.partitions.iter().map(|each| (topic.name_of(each), tie.started)));
        }
    }
    if partitions.is_empty() {
        return Ok(Vec::new());
    }
    source.survey(node, Some(&[])).await.map_err(refusal)?;
    let listed =
        source.cluster.list_groups().await.map_err(|error| refusal(unavailable(&error)))?;
    let wanted = |group: &String| source.config.groups.matches(group) && wanted_group(group);
    let groups: Vec<_> = listed.into_keys().filter(wanted).collect();
    standing::settle(node, partitions.iter().map(|(name, _)| name.clone()).collect()).await;

    let mut synced = Vec::new();
    for groups in groups.chunks(GROUPS_AT_ONCE) {
        let committed = source.cluster.committed_offsets(groups).await;
        // Read after the offsets, so that a copy that keeps up is not clamped.
        let targets = &targets(node, &partitions);
        let each =
            committed.into_iter().map(|(group, offsets)| store(node, group, offsets, targets));
        let each: Vec<_> = each.collect();
        let results: Vec<_> = stream::iter(each).buffered(GROUPS_AT_ONCE).collect().await;
        let is_relevant =
            |sync: &GroupSync| !sync.offsets.is_empty() || sync.status.error_code != 0;
        synced.extend(results.into_iter().filter(is_relevant));
    }
    Ok(synced)
}

fn targets(
    node: &Node,
    partitions: &[(TopicPartition, Timestamp)],
) -> HashMap<TopicPartition, Target> {
    let log = |name: &TopicPartition| {
        standing::offsets_carry_over(node, name).then_some(())?;
        let partition = node.leader(name).ok()?;
        let offsets = partition.reader().offsets();
        Some((offsets.start, offsets.high_watermark, partition.leadership().ok()?.epoch))
    };
    let target = |(name, started): &(_, _)| Target { log: log(name), started: *started };
    partitions.iter().map(|each| (each.0.clone(), target(each))).collect()
}

async fn store(
    node: &Arc<Node>,
    group: String,
    committed: Result<GroupOffsets, ClientError>,
    targets: &HashMap<TopicPartition, Target>,
) -> GroupSync {
    let stored = match committed {
        Ok(committed) => store_offsets(node, &group, committed, targets).await,
        Err(error) => Err(refusal(unavailable(&error))),
    };
    match stored {
        Ok(offsets) => GroupSync { group, offsets, ..GroupSync::default() },
        Err(error) => GroupSync { group, status: error.into(), offsets: Vec::new() },
    }
}

async fn store_offsets(
    node: &Arc<Node>,
    group: &str,
    committed: GroupOffsets,
    targets: &HashMap<TopicPartition, Target>,
) -> Result<Vec<OffsetSync>, ApiError> {
    let (mut account, mut to_store) = (Vec::new(), Vec::new());
    for (partition, theirs) in committed {
        let Some(target) = targets.get(&partition) else { continue };
        let mut line = OffsetSync {
            topic: partition.topic.to_string(),
            partition: partition.partition,
            outcome: OffsetOutcome::PartitionNotReady,
            source_offset: theirs.offset,
            destination_offset: Offset::NONE,
        };
        if let Some((start, end, epoch)) = target.log {
            let leader_epoch = theirs.leader_epoch.unwrap_or(LeaderEpoch::NONE);
            let commit = Commit { offset: theirs.offset, leader_epoch, metadata: theirs.metadata };
            let (Commit { offset, leader_epoch, metadata }, outcome) =
                commit.clamp(start, end, epoch);
            (line.outcome, line.destination_offset) = (outcome, offset);
            let mirror_started = target.started;
            to_store.push(MirroredOffset {
                partition,
                offset,
                leader_epoch,
                metadata,
                mirror_started,
            });
        }
        account.push(line);
    }
    if to_store.is_empty() {
        return Ok(account);
    }
    let outcomes = node.sync_offsets(group, to_store).await?;
    let stored = account.iter_mut().filter(|line| line.outcome != OffsetOutcome::PartitionNotReady);
    for (line, outcome) in stored.zip(outcomes) {
        (line.outcome, line.destination_offset) = match outcome {
            SyncOutcome::Stored | SyncOutcome::Unchanged => continue,
            SyncOutcome::GroupHasMembers => (OffsetOutcome::GroupActive, Offset::NONE),
            SyncOutcome::KeptLocalCommit(ours) => (OffsetOutcome::CommittedOnDestination, ours),
            SyncOutcome::UnknownPartition => (OffsetOutcome::PartitionNotReady, Offset::NONE),
        };
    }
    Ok(account)
}

//! Makes a mirrored partition writable, in three steps that are each safe to repeat.
//!
//! The leader finds the cut, seals the log after it, and has the controller release the partition.
//! Clients can write once the broker has applied that release.

use std::collections::BTreeMap;

use ferry_env::clock;
use ferry_log::Origin;
use ferry_metadata::records::DecidedCommit;
use ferry_wire::batch::end_txn_marker;
use ferry_wire::mirror::MirrorCut;
use ferry_wire::{ApiError, LeaderEpoch, Offset, ProducerId};

use super::lifecycle::steps::{Event, Step};
use super::task::{StepTask, on_each_log};
use crate::channel::MirrorChannel;
use crate::copy::MirrorLeader;
use crate::protocol::calls::{MirrorChange, Release, ReleasedTopic};

/// Returns where the mirrored batches end, and the epoch of the last. An earlier leader of this
/// stop may have left its markers after them.
pub(crate) fn measure_cut(
    leader: &MirrorLeader,
    stop_epoch: LeaderEpoch,
    origin: Offset,
) -> Result<(Offset, LeaderEpoch), ApiError> {
    leader.with_log(|log, _| {
        let offsets = log.offsets();
        if offsets.start >= offsets.end && offsets.end < origin {
            log.restart_at(origin)?;
        }
        let cut = log.end_of_epoch(stop_epoch).map_or(log.offsets().end, |end| end.end_offset);
        Ok((cut, leader.reader().epoch_at(cut + -1).unwrap_or(LeaderEpoch::NONE)))
    })
}

/// Ends the copied transactions, durably. It is safe to repeat.
pub(crate) fn seal(leader: &MirrorLeader, is_synchronous: bool) -> Result<(), ApiError> {
    leader.with_log(|log, leadership| {
        let now = clock::wall();
        // Any other log may end in the middle of a transaction, or of an earlier one.
        let topic_mirror = leadership.topic.mirror.as_ref().filter(|_| is_synchronous);
        let commits = topic_mirror.map_or(&[][..], |topic_mirror| &topic_mirror.conclusion.commits);
        for open in log.open_transactions() {
            let (partition, producer_id) = (leader.name().partition, open.id);
            let commit = commits.contains(&DecidedCommit {
                partition,
                producer_id,
                producer_epoch: open.epoch,
            });
            let coordinator_epoch = open.coordinator_epoch.max(0);
            let marker = end_txn_marker(open.id, open.epoch, commit, coordinator_epoch, now);
            log.append_as_leader(&marker, leadership.epoch, Origin::Coordinator, now)?;
        }
        Ok(log.sync()?)
    })
}

/// Has the controller keep the cuts, move the producer ids past the copied ones, and allow writes.
pub(crate) async fn release(
    channel: &MirrorChannel,
    mirror: &str,
    tasks: &[StepTask],
) -> Result<Vec<Event>, ApiError> {
    let ids = on_each_log(tasks, |leader, _| leader.partition.with_log(|it| it.max_producer_id()));
    let highest_producer_id = ids.await.into_iter().flatten().max().unwrap_or(ProducerId::NONE);
    let mut topics = BTreeMap::new();
    for StepTask { leader, topic_mirror, step, .. } in tasks {
        let (topic_id, run, partition) =
            (topic_mirror.topic_id, topic_mirror.run, leader.name().partition);
        let empty = || ReleasedTopic { topic_id, run, ..Default::default() };
        let topic = topics.entry((topic_id, run)).or_insert_with(empty);
        topic.partitions.push(partition);
        if let Step::Release { cut: Some(cut) } = step {
            topic.cuts.push(MirrorCut { partition, ..*cut });
        }
    }
    let topics = topics.into_values().collect();
    let release = Release { broker: channel.identity.id, highest_producer_id, topics };
    for warning in channel.change(mirror, MirrorChange::Release(release)).await?.errors {
        tracing::warn!(mirror, "{warning}");
    }
    Ok(vec![Event::Decided; tasks.len()])
}

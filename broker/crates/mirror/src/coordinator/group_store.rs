//! Stores the offsets that a mirror's coordinator has read, on the coordinator of their groups.

use ferry_coordinator::group::{GroupShard, MirroredOffset, SyncOutcome};
use ferry_env::blocking;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_wire::mirror::{DesiredState, GroupSync, OffsetOutcome, OffsetSync};
use ferry_wire::{ApiError, Offset, TopicPartition};
use futures::future::join_all;

use super::{ClusterMirrorCoordinator, group_removal};
use crate::channel::{mirror_coordinator, not_coordinator};
use crate::protocol::calls::{
    GroupToStore, OffsetToStore, StoreMirrorOffsetsRequest, StoreMirrorOffsetsResponse,
};
use crate::protocol::choice::try_again;

impl ClusterMirrorCoordinator {
    /// Stores the offsets of a sync, on the groups' coordinator.
    pub async fn store_offsets(
        &self,
        request: StoreMirrorOffsetsRequest,
    ) -> Result<StoreMirrorOffsetsResponse, ApiError> {
        let StoreMirrorOffsetsRequest {
            mirror,
            mirror_coordinator: sender,
            metadata_end,
            durable,
            groups,
            is_conclusion,
        } = request;
        let image = self.channel.image_at(metadata_end).await?;
        if mirror_coordinator(&image, &mirror) != Ok(sender) {
            return Err(not_coordinator(sender, &mirror));
        }
        let (image, mirror) = (&image, &mirror);
        let stored = groups.into_iter().map(|GroupToStore { group, offsets }| async move {
            match self.store_group(image, mirror, &group, offsets, is_conclusion).await {
                Ok(offsets) => GroupSync { group, offsets, ..GroupSync::default() },
                Err(error) => not_synced(group, error),
            }
        });
        let groups = join_all(stored).await;
        if durable {
            let replicas = self.replicas.clone();
            blocking(move || replicas.sync_topic(OFFSETS_TOPIC)).await?;
        }
        Ok(StoreMirrorOffsetsResponse { groups, ..Default::default() })
    }

    async fn store_group(
        &self,
        image: &ClusterImage,
        mirror: &str,
        group: &str,
        offsets: Vec<OffsetToStore>,
        is_conclusion: bool,
    ) -> Result<Vec<OffsetSync>, ApiError> {
        // A stop may have come since the mirror coordinator read the source.
        let is_running = |topic: &str| {
            let topic_mirror = image.topic(topic).and_then(|topic| topic.mirror.as_ref());
            topic_mirror.is_some_and(|topic_mirror| {
                let is_due = if is_conclusion {
                    topic_mirror.awaits_conclusion()
                } else {
                    topic_mirror.desired == DesiredState::Mirroring
                };
                topic_mirror.mirror == mirror && is_due
            })
        };
        let (offsets, gone): (Vec<_>, Vec<_>) =
            offsets.into_iter().partition(|line| line.account.source_offset.known().is_some());
        if !gone.is_empty() {
            let name =
                |it: OffsetToStore| TopicPartition::new(it.account.topic, it.account.partition);
            let (id, gone) = (group.to_owned(), gone.into_iter().map(name).collect());
            let (metadata, mirror) = (self.channel.metadata.clone(), mirror.to_owned());
            let remove = move |shard: &mut GroupShard, _| {
                let removable = group_removal::removable(&metadata.image(), &mirror);
                shard.remove_mirrored_offsets(&id, &gone, &removable)
            };
            self.groups.decide(group, remove).await?;
        }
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
                None => {
                    line.outcome = OffsetOutcome::PartitionNotReady;
                    line.destination_offset = Offset::NONE;
                }
            }
            account.push(line);
        }
        if to_store.is_empty() {
            return Ok(account);
        }
        self.auto_topics.ensure_internal_topic(OFFSETS_TOPIC).await?;
        let id = group.to_owned();
        let metadata = self.channel.metadata.clone();
        let sync = move |shard: &mut GroupShard, now| {
            // A refresh that was held up must not undo what the stop has stored since.
            if !is_conclusion && has_stopped_synchronously(&metadata.image(), &to_store) {
                return Err(try_again("The mirror has been stopped meanwhile.")).into();
            }
            shard.sync_offsets(&id, to_store, now).into()
        };
        let outcomes = self.groups.decide(group, sync).await??;
        let stored = account.iter_mut().filter(|line| line.destination_offset.known().is_some());
        for (line, outcome) in stored.zip(outcomes) {
            let (outcome, offset) = match outcome {
                SyncOutcome::Stored | SyncOutcome::Unchanged => continue,
                SyncOutcome::GroupHasMembers => (OffsetOutcome::GroupActive, Offset::NONE),
                SyncOutcome::KeptLocalCommit(ours) => (OffsetOutcome::CommittedOnDestination, ours),
                SyncOutcome::UnknownPartition => (OffsetOutcome::PartitionNotReady, Offset::NONE),
            };
            line.outcome = outcome;
            line.destination_offset = offset;
        }
        Ok(account)
    }
}

fn has_stopped_synchronously(image: &ClusterImage, offsets: &[MirroredOffset]) -> bool {
    let mut topics =
        offsets.iter().filter_map(|it| image.topic(&it.partition.topic)?.mirror.as_ref());
    topics.any(|it| it.sync_term().is_some() && it.desired == DesiredState::Stopped)
}

pub(super) fn not_synced(group: String, error: ApiError) -> GroupSync {
    GroupSync { group, status: error.into(), offsets: Vec::new() }
}

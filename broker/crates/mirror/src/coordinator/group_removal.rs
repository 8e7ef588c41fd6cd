//! Finds the offsets that are gone from the source, so that they go here too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_coordinator::group::Removable;
use ferry_metadata::ClusterImage;
use ferry_metadata::names::OFFSETS_TOPIC;
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Timestamp, TopicPartition};
use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::ClusterMirrorCoordinator;
use super::log_status::LogStatuses;
use crate::channel::{RETRY_PAUSE, has_moved};
use crate::protocol::calls::{
    HeldGroup, ListMirrorOffsetsRequest, ListMirrorOffsetsResponse, PartitionName,
};
use crate::source::{SourceCluster, refusal};

/// A coordinator that died is replaced within its session's time-out.
pub(crate) const COORDINATOR_PATIENCE: Duration = Duration::from_secs(15);

/// The partitions on which each group has an offset.
pub(crate) type HeldOffsets = BTreeMap<String, Vec<TopicPartition>>;

/// The offsets on the mirror's running topics that the source has a say in.
pub(crate) fn removable(image: &ClusterImage, mirror: &str) -> Removable {
    let topic_mirrors = image.topics_of_mirror(mirror);
    let running =
        topic_mirrors.filter(|(_, topic_mirror)| topic_mirror.desired == DesiredState::Mirroring);
    // Only a topic that was here before its start can have commits from before it.
    Removable(
        running
            .map(|(topic, topic_mirror)| {
                (
                    topic.name.clone(),
                    if topic_mirror.reused { topic_mirror.started } else { Timestamp::NONE },
                )
            })
            .collect(),
    )
}

/// Returns the groups' [`removable`] offsets here. Without `groups`, it returns only the names of
/// all that have one.
pub(crate) async fn held(
    source: &SourceCluster,
    groups: Option<&[String]>,
) -> Result<HeldOffsets, ApiError> {
    let deadline = Instant::now() + COORDINATOR_PATIENCE;
    loop {
        let image = source.channel.metadata.image();
        let partitions = image.topic(OFFSETS_TOPIC).into_iter().flat_map(|it| &it.partitions);
        let coordinators: BTreeSet<_> = partitions.filter_map(|it| it.leader.known()).collect();
        let request = ListMirrorOffsetsRequest {
            mirror: source.mirror.clone(),
            metadata_end: image.end_offset(),
            groups: groups.map(<[_]>::to_vec),
        };
        let asked = coordinators.into_iter().map(|id| source.channel.ask(id, request.clone()));
        match try_join_all(asked).await {
            Err(error) if has_moved(&error) && Instant::now() < deadline => {
                sleep(RETRY_PAUSE).await;
            }
            replies => {
                let name = |it: PartitionName| TopicPartition::new(it.topic, it.partition);
                let entry =
                    |it: HeldGroup| (it.group, it.partitions.into_iter().map(name).collect());
                return Ok(replies?.into_iter().flat_map(|it| it.groups).map(entry).collect());
            }
        }
    }
}

/// Keeps those of the offsets that the source has left out which are proven to be gone. A source
/// also leaves out those of a topic that it hides, and drops those of one that is deleted. The
/// copy of such a topic keeps its groups, for a failover.
pub(crate) async fn keep_proven(
    source: &SourceCluster,
    logs: &LogStatuses,
    missing: &mut HeldOffsets,
) -> Result<(), ApiError> {
    let topics: BTreeSet<_> = missing.values().flatten().map(|it| it.topic.to_string()).collect();
    if topics.is_empty() {
        return Ok(());
    }
    let (theirs, _) = source.survey(Some(&Vec::from_iter(topics))).await.map_err(refusal)?;
    let image = source.channel.metadata.image();
    let is_same_topic = |name: &str| {
        let ours = image.topic(name).and_then(|it| it.mirror.as_ref()?.source_topic_id.known());
        theirs.topics.get(name).is_some_and(|it| ours.is_none() || it.id == ours)
    };
    for partitions in missing.values_mut() {
        partitions.retain(|partition| {
            let log = logs.get(partition);
            log.is_some_and(|it| it.carries_over && it.confirmed) && is_same_topic(&partition.topic)
        });
    }
    Ok(())
}

impl ClusterMirrorCoordinator {
    /// Answers [`held`] on a group's coordinator.
    pub async fn list_offsets(
        &self,
        request: ListMirrorOffsetsRequest,
    ) -> Result<ListMirrorOffsetsResponse, ApiError> {
        let removable =
            removable(&*self.channel.image_at(request.metadata_end).await?, &request.mirror);
        let shards = self.groups.read_all(move |shard| {
            let Some(groups) = &request.groups else {
                let names = shard.groups_with_removable_offsets(&removable);
                return names
                    .map(|it| HeldGroup { group: it.into(), partitions: Vec::new() })
                    .collect();
            };
            let name = |it: &TopicPartition| PartitionName {
                topic: it.topic.to_string(),
                partition: it.partition,
            };
            let held = groups.iter().map(|group| HeldGroup {
                group: group.clone(),
                partitions: shard.removable_offsets(group, &removable).map(name).collect(),
            });
            held.filter(|group| !group.partitions.is_empty()).collect()
        });
        let groups = shards.await.into_iter().collect::<Result<Vec<Vec<_>>, _>>()?.concat();
        Ok(ListMirrorOffsetsResponse { groups, ..Default::default() })
    }
}

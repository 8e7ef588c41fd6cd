//! What this broker can tell of the mirrors.

use std::sync::Arc;

use ferry_env::blocking;
use ferry_metadata::records::{Mirror, TopicMirror};
use ferry_metadata::{ClusterImage, Topic};
use ferry_wire::mirror::{
    DescribeMirrorsRequest, DescribeMirrorsResponse, ListMirrorsRequest, ListMirrorsResponse,
    MirrorDescription, MirrorListing, MirroredPartition, MirroredTopic, OpenTransaction,
};
use ferry_wire::synchronous::SyncStatus;
use ferry_wire::{ApiError, Timestamp, TopicPartition};

use super::MirrorAdmin;
use super::sync_source::awaited_mirror;
use crate::coordinator::commits::CommitStatus;
use crate::protocol::calls::{MirrorHistoryRequest, MirrorHistoryResponse, TopicHistory};

/// The oldest of a partition's open transactions are the ones that hold readers up.
const MAX_OPEN_TRANSACTIONS: usize = 1_000;

fn chosen<'a>(
    image: &'a ClusterImage,
    name: Option<&'a str>,
) -> impl Iterator<Item = &'a Arc<Mirror>> {
    image.mirrors().filter(move |mirror| name.is_none_or(|name| name == mirror.name))
}

/// Only the mirror's coordinator has `commits`.
fn sync_status(topic_mirror: &TopicMirror, commits: Option<&CommitStatus>) -> SyncStatus {
    let Some(term) = topic_mirror.sync_term() else { return SyncStatus::default() };
    let conclusion = &topic_mirror.conclusion;
    let running = commits.filter(|_| !conclusion.is_reached);
    let running = running.and_then(|commits| commits.synchronous_since(term));
    SyncStatus {
        is_concluded: conclusion.is_reached,
        is_on: true,
        commits_since: running.unwrap_or(conclusion.commits_since),
        skipped_groups: conclusion.skipped_groups.clone(),
    }
}

impl MirrorAdmin {
    pub async fn list(&self, request: ListMirrorsRequest) -> Result<ListMirrorsResponse, ApiError> {
        let image = self.channel.current_image().await;
        let listing = |mirror: &Arc<Mirror>| {
            let topic_mirrors =
                || image.topics_of_mirror(&mirror.name).map(|(_, topic_mirror)| topic_mirror);
            let bootstrap =
                mirror.settings.iter().find(|setting| setting.key == "bootstrap.servers");
            MirrorListing {
                name: mirror.name.clone(),
                source_bootstrap: bootstrap
                    .map(|setting| setting.value.clone())
                    .unwrap_or_default(),
                source_cluster_id: mirror.source_cluster_id.clone(),
                topic_count: topic_mirrors().count() as i32,
                stopped_topic_count: topic_mirrors()
                    .filter(|topic_mirror| topic_mirror.is_stopped())
                    .count() as i32,
            }
        };
        let mirrors = chosen(&image, request.mirror.as_deref()).map(listing).collect();
        let awaited = Vec::from_iter(awaited_mirror(&image));
        Ok(ListMirrorsResponse { mirrors, awaited, ..Default::default() })
    }

    pub async fn describe(
        &self,
        request: DescribeMirrorsRequest,
    ) -> Result<DescribeMirrorsResponse, ApiError> {
        let this = self.clone();
        blocking(move || {
            let (image, name) = (this.channel.metadata.image(), request.mirror.as_deref());
            name.map(|name| image.mirror(name)).transpose()?;
            let mirrors =
                chosen(&image, name).map(|mirror| this.describe_mirror(&image, &mirror.name));
            Ok(DescribeMirrorsResponse { mirrors: mirrors.collect(), ..Default::default() })
        })
        .await
    }

    /// Describes every mirror, with the partitions that this broker leads. It blocks the thread.
    pub fn describe_all(&self) -> Vec<MirrorDescription> {
        let image = self.channel.metadata.image();
        image.mirrors().map(|mirror| self.describe_mirror(&image, &mirror.name)).collect()
    }

    /// Tells another cluster how its topics were mirrored here.
    pub async fn history(
        &self,
        request: MirrorHistoryRequest,
    ) -> Result<MirrorHistoryResponse, ApiError> {
        let image = self.channel.current_image().await;
        let history = |name: String| {
            let topic_mirror = image.topic_mirror_from(image.topic(&name)?, &request.cluster_id)?;
            let (mirror, source_topic_id) =
                (topic_mirror.mirror.clone(), topic_mirror.source_topic_id);
            let (stopped, cuts) = (topic_mirror.is_stopped(), topic_mirror.cuts.clone());
            Some(TopicHistory { name, mirror, source_topic_id, stopped, cuts })
        };
        let topics = request.topics.into_iter().filter_map(history).collect();
        Ok(MirrorHistoryResponse { topics, ..Default::default() })
    }

    fn describe_mirror(&self, image: &ClusterImage, name: &str) -> MirrorDescription {
        let source =
            self.sources.get(name).ok().filter(|_| self.channel.is_coordinator(image, name));
        let commits = source.as_ref().and_then(|source| self.coordinator.commit_status(source));
        let topics = image.topics_of_mirror(name).map(|(topic, topic_mirror)| MirroredTopic {
            name: topic.name.to_string(),
            topic_id: topic.id,
            run: topic_mirror.run,
            desired_state: topic_mirror.desired,
            partition_count: topic_mirror.partition_count,
            forwarding: topic_mirror.forwarding,
            sync: sync_status(topic_mirror, commits.as_deref()),
            partitions: (0..topic_mirror.partition_count)
                .filter_map(|index| self.describe_partition(topic, index))
                .collect(),
        });
        let latest = source.as_ref().and_then(|source| self.coordinator.last_refresh(source));
        let mut latest = latest.unwrap_or_default();
        latest.errors.extend(commits.iter().flat_map(|commits| commits.errors()));
        MirrorDescription {
            name: name.into(),
            last_refresh: latest.succeeded.unwrap_or(Timestamp::NONE),
            refresh_errors: latest.errors,
            topics: topics.collect(),
            mirrored_back: self.replayer.describe(image, name),
            gaps_back: (image.mirror(name).into_iter().flat_map(|it| it.gaps_back.clone()))
                .filter(|gap| image.topic_by_id(gap.topic_id).is_some())
                .collect(),
        }
    }

    /// Describes one partition. It blocks, but only on a log that has an open transaction.
    fn describe_partition(&self, topic: &Topic, index: i32) -> Option<MirroredPartition> {
        let name = TopicPartition::new(topic.name.clone(), index);
        let mut described = self.leader.describe(&name)?;
        let partition = self.replicas.leader(&name).ok()?;
        let offsets = partition.reader().offsets();
        // The log start can pass the first record of a transaction that is still open.
        let may_be_open = offsets.last_stable < offsets.end || offsets.last_stable <= offsets.start;
        if topic.is_mirrored(index) && may_be_open {
            let producers = partition.with_log(|log| log.open_transactions());
            let open = producers.iter().filter_map(|producer| {
                Some(OpenTransaction {
                    producer_id: producer.id,
                    first_offset: producer.transaction_start?,
                })
            });
            described.open_transactions = open.collect();
            described.open_transactions.sort_by_key(|open| open.first_offset);
            described.open_transactions.truncate(MAX_OPEN_TRANSACTIONS);
        }
        Some(described)
    }
}

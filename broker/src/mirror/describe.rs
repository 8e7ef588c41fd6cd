//! What this broker can tell of the mirrors.

use std::sync::Arc;

use ferry_metadata::records::Mirror;
use ferry_metadata::{ClusterImage, Topic};
use ferry_wire::mirror::{
    DescribeMirrorsRequest, DescribeMirrorsResponse, ListMirrorsRequest, ListMirrorsResponse,
    MirrorDescription, MirrorListing, MirroredPartition, MirroredTopic, OpenTransaction,
};
use ferry_wire::{ApiError, Timestamp, TopicPartition};

use super::admin::current_image;
use super::calls;
use crate::node::{Node, blocking};

/// The oldest of a partition's open transactions are the ones that hold readers up.
const MAX_OPEN_TRANSACTIONS: usize = 1_000;

fn chosen<'a>(
    image: &'a ClusterImage,
    name: Option<&'a str>,
) -> impl Iterator<Item = &'a Arc<Mirror>> {
    image.mirrors().filter(move |mirror| name.is_none_or(|name| name == mirror.name))
}

pub(crate) async fn list(
    node: &Arc<Node>,
    request: ListMirrorsRequest,
) -> Result<ListMirrorsResponse, ApiError> {
    let image = current_image(node).await;
    let listing = |mirror: &Arc<Mirror>| {
        let ties = || image.topics_of_mirror(&mirror.name).map(|(_, tie)| tie);
        let bootstrap = mirror.settings.iter().find(|setting| setting.key == "bootstrap.servers");
        MirrorListing {
            name: mirror.name.clone(),
            source_bootstrap: bootstrap.map(|setting| setting.value.clone()).unwrap_or_default(),
            source_cluster_id: mirror.source_cluster_id.clone(),
            topic_count: ties().count() as i32,
            stopped_topic_count: ties().filter(|tie| tie.is_stopped()).count() as i32,
        }
    };
    let mirrors = chosen(&image, request.mirror.as_deref()).map(listing).collect();
    Ok(ListMirrorsResponse { mirrors, ..Default::default() })
}

pub(crate) async fn describe(
    node: &Arc<Node>,
    request: DescribeMirrorsRequest,
) -> Result<DescribeMirrorsResponse, ApiError> {
    let node = node.clone();
    blocking(move || {
        let (image, name) = (node.metadata.image(), request.mirror.as_deref());
        name.map(|name| image.mirror(name)).transpose()?;
        let mirrors =
            chosen(&image, name).map(|mirror| describe_mirror(&node, &image, &mirror.name));
        Ok(DescribeMirrorsResponse { mirrors: mirrors.collect(), ..Default::default() })
    })
    .await
}

/// Blocks. Empty on a node that is only a controller, or is still starting.
pub(crate) fn describe_all(node: &Node) -> Vec<MirrorDescription> {
    let image = node.metadata.image();
    let mirrors = image.mirrors().filter(|_| node.mirrors.get().is_some());
    mirrors.map(|mirror| describe_mirror(node, &image, &mirror.name)).collect()
}

fn describe_mirror(node: &Node, image: &ClusterImage, name: &str) -> MirrorDescription {
    let topics = image.topics_of_mirror(name).map(|(topic, tie)| MirroredTopic {
        name: topic.name.to_string(),
        topic_id: topic.id,
        run: tie.run,
        desired_state: tie.desired,
        partition_count: tie.partition_count,
        partitions: (0..tie.partition_count)
            .filter_map(|index| describe_partition(node, topic, index))
            .collect(),
    });
    let latest = node.mirrors().sources.lock().get(name).map(|source| source.refresher.latest());
    let latest = latest.filter(|_| calls::is_home(node, image, name)).unwrap_or_default();
    MirrorDescription {
        name: name.into(),
        last_refresh: latest.succeeded.unwrap_or(Timestamp::NONE),
        refresh_errors: latest.errors,
        topics: topics.collect(),
    }
}

/// Blocks, but only on a log that has an open transaction.
fn describe_partition(node: &Node, topic: &Topic, index: i32) -> Option<MirroredPartition> {
    let name = TopicPartition::new(topic.name.clone(), index);
    let mut described = node.mirrors().supervisor.describe(&name)?;
    let partition = node.leader(&name).ok()?;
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

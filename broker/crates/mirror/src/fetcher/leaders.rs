//! Notices that a partition has a new leader while the old one still answers.
//!
//! A source broker that is cut off from ZooKeeper or its controller never refuses a fetch. It serves
//! a high watermark that stands still, which would pass for a lag of zero.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::config::keys;
use ferry_wire::mirror::DesiredState;
use kafka_protocol::ResponseError;
use tokio::sync::watch;

use super::state::MirrorFetchState;
use crate::channel::MirrorChannel;
use crate::source::{SourceCluster, Survey, check_topic_id};

/// For about this long a copy may rest on a leader that has been replaced.
const INTERVAL: Duration = Duration::from_secs(3);

/// Tells the fetchers, at intervals, what the source's brokers say of this broker's partitions.
pub(crate) async fn watch(source: Arc<SourceCluster>, leaders: watch::Sender<Arc<Survey>>) {
    let refresh = source.channel.settings.get(keys::MIRROR_METADATA_REFRESH_INTERVAL_MS);
    loop {
        tokio::time::sleep(INTERVAL.min(refresh)).await;
        let topics = fetched_topics(&source.channel, &source.mirror);
        if topics.is_empty() {
            continue;
        }
        // The fetchers find out for themselves that a source is down.
        let cluster = &source.cluster;
        if let Ok(survey) = cluster.retrying(|| cluster.survey(Some(&topics))).await {
            leaders.send_replace(Arc::new(survey));
        }
    }
}

fn fetched_topics(channel: &MirrorChannel, mirror: &str) -> Vec<String> {
    let image = channel.metadata.image();
    let fetched = image.topics_of_mirror(mirror).filter(|(topic, topic_mirror)| {
        topic_mirror.desired == DesiredState::Mirroring
            && topic.partitions.iter().any(|partition| partition.leader == channel.identity.id)
    });
    fetched.map(|(topic, _)| topic.name.to_string()).collect()
}

/// Returns whether the partition, which is fetched from `address`, must go back to the manager.
pub(crate) fn is_outdated(state: &MirrorFetchState, address: &str, survey: &Survey) -> bool {
    let ((metadata, errors), name) = (survey, &state.copy.name);
    let Some(partition) = metadata.partition(name) else {
        let error = errors.get(&*name.topic).and_then(|error| error.kind());
        return error == Some(ResponseError::UnknownTopicOrPartition);
    };
    partition.leader_epoch > state.source_leader.as_ref().map(|source_leader| source_leader.epoch)
        || metadata.brokers.values().all(|broker| broker.address != address)
        || check_topic_id(state.source_id, metadata, name).is_err()
}

//! Reads the end of each partition that the brokers may have written back. It takes nobody's word.

use std::collections::BTreeMap;

use ferry_mirror::replay::{CONNECTIONS, Divergence, Logs, RemoteLog, ReplayError};
use ferry_wire::{Offset, TopicPartition};
use futures::{StreamExt, stream};

use super::contents;
use crate::clusters::Migration;
use crate::clusters::replay::failure;
use crate::judge::{ClusterFacts, Mirror, Query, Seen};

pub(super) async fn tails(
    whole: &Migration<'_>,
    query: &Query<'_>,
    mirror: &Mirror,
    source: &ClusterFacts,
    destination: &ClusterFacts,
) -> BTreeMap<TopicPartition, Seen<Option<Divergence>>> {
    let mut partitions = Vec::new();
    for (name, topic) in
        source.topics.iter().filter(|(name, _)| query.is_mirrored_back(name, mirror))
    {
        let (Ok(old), Some(Ok(new))) = (topic, destination.topics.get(name)) else { continue };
        let indexes = (0..).take(old.partitions.min(new.partitions));
        partitions.extend(indexes.map(|index| TopicPartition::new(name.as_str(), index)));
    }
    let each = stream::iter(contents::bounds(&whole.source, &partitions).await).map(
        async |(partition, bounds)| {
            let logs = Logs {
                source: &whole.source.client,
                partition: &partition,
                destination: &RemoteLog(&whole.destination.client, &partition),
                cut: query.cut(&partition, mirror).map_or(Offset(0), |cut| cut.copied),
            };
            let tail = async {
                let bounds = bounds?;
                match logs.compare_tail(bounds.start..bounds.end, bounds.end).await {
                    Ok(_) => Ok(None),
                    Err(ReplayError::Diverged(divergence)) => Ok(Some(divergence)),
                    Err(error) => Err(failure(&partition, error).into()),
                }
            };
            let tail = tail.await;
            (partition, tail)
        },
    );
    each.buffer_unordered(CONNECTIONS).collect().await
}

//! Tells a mirror's coordinator how the logs that are led here stand to the source's.

use std::time::Duration;

use ferry_wire::mirror::{FailureKind, MirrorState, MirroredPartition};
use ferry_wire::{ApiError, TopicPartition};
use tokio::time::timeout;

use super::manager::MirrorMetadataManager;
use crate::protocol::calls::{
    DescribeMirrorLogsRequest, DescribeMirrorLogsResponse, MirrorLogStatus, PartitionName,
};

/// After a start or a restart, partitions take a moment to hear from the source.
const SETTLING_TIME: Duration = Duration::from_secs(10);

impl MirrorMetadataManager {
    pub async fn describe_logs(
        &self,
        request: DescribeMirrorLogsRequest,
    ) -> Result<DescribeMirrorLogsResponse, ApiError> {
        self.sources.channel.image_at(request.metadata_end).await?;
        let name = |name: &PartitionName| TopicPartition::new(name.topic.as_str(), name.partition);
        let names: Vec<_> = request.partitions.iter().map(name).collect();
        if request.settle {
            let _ = timeout(SETTLING_TIME, self.settle(&names)).await;
        }
        let logs = names.iter().filter_map(|name| self.log_status(name)).collect();
        Ok(DescribeMirrorLogsResponse { logs, ..Default::default() })
    }

    async fn settle(&self, names: &[TopicPartition]) {
        let is_settled = |partition: MirroredPartition| {
            use MirrorState::{EpochFencing, LogAlignment, Mirroring, Unknown};
            !matches!(partition.state, Unknown | LogAlignment | EpochFencing | Mirroring)
                || partition.retry_attempt > 0
        };
        for name in names {
            loop {
                let round_ended = self.round_ended();
                if self.replicas.leader(name).is_err()
                    || self.is_confirmed(name)
                    || self.describe(name).is_some_and(is_settled)
                {
                    break;
                }
                round_ended.await;
            }
        }
    }

    fn log_status(&self, name: &TopicPartition) -> Option<MirrorLogStatus> {
        use FailureKind::{
            Diverged, SourceClusterChanged, SourceTopicDeleted, SourceTopicRecreated,
        };
        let partition = self.replicas.leader(name).ok()?;
        let described = self.describe(name).unwrap_or_else(|| MirroredPartition::unknown(0));
        let refuted = matches!(
            described.failure,
            Diverged | SourceClusterChanged | SourceTopicDeleted | SourceTopicRecreated
        );
        let offsets = partition.reader().offsets();
        // A new leader's watermark may trail the last one's, and would move groups back.
        let is_current = |leader: &mut ferry_replica::replication::Leader, _| {
            offsets.high_watermark >= leader.epoch_start().min(offsets.end)
        };
        Some(MirrorLogStatus {
            name: PartitionName { topic: name.topic.to_string(), partition: name.partition },
            leader_epoch: partition.leadership().ok()?.epoch,
            start: offsets.start,
            high_watermark: offsets.high_watermark,
            end: offsets.end,
            carries_over: !refuted
                && self.is_aligned(name)
                && partition.with_followers(is_current).ok()?,
            confirmed: self.is_confirmed(name),
            refuted,
            is_loaded: described.state != MirrorState::Unknown,
            is_synchronous: described.synchronous_since.if_set().is_some(),
        })
    }
}

//! Whether a copy is known to be of the log that the source has now.
//!
//! Configs and group offsets are matched by a topic's name. Those of a topic that was re-created
//! must not reach our copy of the old one: a short retention would destroy it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::Topic;
use ferry_mirror::calls::{
    DescribeMirrorLogsRequest, DescribeMirrorLogsResponse, LogStanding, PartitionName,
};
use ferry_wire::mirror::{FailureKind, MirrorState, MirroredPartition};
use ferry_wire::{ApiError, TopicPartition};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::calls;
use crate::node::Node;

/// After a start or a restart, partitions take a moment to hear from the source.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// A leader that died is replaced within its session's time-out.
const ELECTION_TIME: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    None,
    /// For each partition to have a leader that answers.
    ForLeaders,
    /// Also for each to hear from the source, or to fail to.
    ForSource,
}

pub(super) type Standings = HashMap<TopicPartition, LogStanding>;

/// Asks the partitions' leaders. A partition whose leader does not answer is left out.
pub(super) async fn gather(
    node: &Arc<Node>,
    mut names: Vec<TopicPartition>,
    patience: Patience,
) -> Standings {
    let (mut found, deadline) = (Standings::new(), Instant::now() + ELECTION_TIME);
    loop {
        let image = node.metadata.image();
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for name in &names {
            if let Some(leader) = image.partition(name).and_then(|it| it.leader.known()) {
                let name =
                    PartitionName { topic: name.topic.to_string(), partition: name.partition };
                by_leader.entry(leader).or_default().push(name);
            }
        }
        let (metadata_end, settle) = (image.end_offset(), patience == Patience::ForSource);
        let asked = by_leader.into_iter().map(|(leader, partitions)| {
            calls::ask(node, leader, DescribeMirrorLogsRequest { metadata_end, partitions, settle })
        });
        for log in join_all(asked).await.into_iter().flatten().flat_map(|reply| reply.logs) {
            found.insert(TopicPartition::new(log.name.topic.as_str(), log.name.partition), log);
        }
        names.retain(|name| !found.contains_key(name));
        if names.is_empty() || patience == Patience::None || Instant::now() > deadline {
            return found;
        }
        sleep(calls::RETRY_PAUSE).await;
    }
}

/// Whether some partition of the topic matches the source, and all have told that they may.
pub(super) fn is_same_topic(topic: &Topic, standings: &Standings) -> bool {
    let logs = || topic.partitions.iter().map(|each| standings.get(&topic.name_of(each)));
    logs().flatten().any(|log| log.confirmed) && logs().all(|log| log.is_some_and(|it| !it.refuted))
}

/// A leader's side of [`gather`].
pub(crate) async fn describe_logs(
    node: &Arc<Node>,
    request: DescribeMirrorLogsRequest,
) -> Result<DescribeMirrorLogsResponse, ApiError> {
    calls::image_at(node, request.metadata_end).await?;
    let name = |name: &PartitionName| TopicPartition::new(name.topic.as_str(), name.partition);
    let names: Vec<_> = request.partitions.iter().map(name).collect();
    if request.settle {
        let _ = timeout(SETTLING_TIME, settle(node, &names)).await;
    }
    let logs = names.iter().filter_map(|name| standing(node, name)).collect();
    Ok(DescribeMirrorLogsResponse { logs, ..Default::default() })
}

async fn settle(node: &Node, names: &[TopicPartition]) {
    let supervisor = &node.mirrors().supervisor;
    let is_settled = |partition: MirroredPartition| {
        use MirrorState::{EpochFencing, LogAlignment, Mirroring, Unknown};
        !matches!(partition.state, Unknown | LogAlignment | EpochFencing | Mirroring)
            || partition.retry_attempt > 0
    };
    for name in names {
        loop {
            let round_ended = supervisor.round_ended();
            if node.leader(name).is_err()
                || supervisor.is_confirmed(name)
                || supervisor.describe(name).is_some_and(is_settled)
            {
                break;
            }
            round_ended.await;
        }
    }
}

fn standing(node: &Node, name: &TopicPartition) -> Option<LogStanding> {
    use FailureKind::{Diverged, SourceClusterChanged, SourceTopicDeleted, SourceTopicRecreated};
    let (partition, supervisor) = (node.leader(name).ok()?, &node.mirrors().supervisor);
    let described = supervisor.describe(name).unwrap_or_else(|| MirroredPartition::unknown(0));
    let refuted = matches!(
        described.failure,
        Diverged | SourceClusterChanged | SourceTopicDeleted | SourceTopicRecreated
    );
    let offsets = partition.reader().offsets();
    // A new leader's watermark may trail the last one's, and would move groups back.
    let is_current = |leader: &mut ferry_replication::Leader, _| {
        offsets.high_watermark >= leader.epoch_start().min(offsets.end)
    };
    Some(LogStanding {
        name: PartitionName { topic: name.topic.to_string(), partition: name.partition },
        leader_epoch: partition.leadership().ok()?.epoch,
        start: offsets.start,
        high_watermark: offsets.high_watermark,
        end: offsets.end,
        carries_over: !refuted
            && supervisor.is_aligned(name)
            && partition.with_followers(is_current).ok()?,
        confirmed: supervisor.is_confirmed(name),
        refuted,
    })
}

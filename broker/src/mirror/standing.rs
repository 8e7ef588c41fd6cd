//! Whether a copy is known to be of the log that the source has now.
//!
//! Configs and group offsets are matched by a topic's name. Those of a topic that was re-created
//! must not reach our copy of the old one: a short retention would destroy it.

use std::time::Duration;

use ferry_metadata::Topic;
use ferry_wire::TopicPartition;
use ferry_wire::mirror::{FailureKind, MirrorState, MirroredPartition};

use crate::node::Node;

/// After a start or a restart, partitions take a moment to hear from the source.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// Waits, for a while, until each partition led here has heard from the source or has failed to.
pub(super) async fn settle(node: &Node, partitions: Vec<TopicPartition>) {
    let supervisor = &node.mirrors().supervisor;
    let is_settled = |partition: MirroredPartition| {
        use MirrorState::{EpochFencing, LogAlignment, Mirroring, Unknown};
        !matches!(partition.state, Unknown | LogAlignment | EpochFencing | Mirroring)
            || partition.lag().is_some()
            || partition.retry_attempt > 0
    };
    let all = async {
        for name in partitions.iter().filter(|name| node.leader(name).is_ok()) {
            loop {
                let round_ended = supervisor.round_ended();
                if supervisor.describe(name).is_some_and(is_settled) {
                    break;
                }
                round_ended.await;
            }
        }
    };
    let _ = tokio::time::timeout(SETTLING_TIME, all).await;
}

/// Whether an offset of the source means the same record here.
pub(super) fn offsets_carry_over(node: &Node, name: &TopicPartition) -> bool {
    node.mirrors().supervisor.describe(name).is_some_and(|partition| {
        !is_another_log(&partition)
            && !matches!(partition.state, MirrorState::Unknown | MirrorState::LogAlignment)
    })
}

/// Whether some partition of the topic matches the source, and none has shown otherwise.
pub(super) fn is_same_topic(node: &Node, topic: &Topic) -> bool {
    let describe = |each| node.mirrors().supervisor.describe(&topic.name_of(each));
    let partitions: Vec<_> = topic.partitions.iter().filter_map(describe).collect();
    partitions.iter().any(|each| each.lag().is_some()) && !partitions.iter().any(is_another_log)
}

fn is_another_log(partition: &MirroredPartition) -> bool {
    use FailureKind::{Diverged, SourceClusterChanged, SourceTopicDeleted, SourceTopicRecreated};
    matches!(
        partition.failure,
        Diverged | SourceClusterChanged | SourceTopicDeleted | SourceTopicRecreated
    )
}

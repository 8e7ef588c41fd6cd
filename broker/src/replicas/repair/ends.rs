//! A replica that may have lost the end of its log, and was elected because no other is known to be
//! whole. Before it leads, it makes sure that no other replica has more.

use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use ferry_log::{Log, LogError};
use ferry_metadata::{IsrChange, Topic};
use ferry_replication::{LogEnd, Verdict, judge_ends};
use ferry_wire::mirror::DesiredState;
use futures::future::join_all;

use super::donors::ask_end;
use crate::node::{Node, blocking};
use crate::replicas::Partition;
use crate::replication::submit_isr_changes;

/// Returns whether the doubt has ended. A follower's ends with its first fetch instead.
pub(super) async fn compare(
    node: &Arc<Node>,
    partition: &Arc<Partition>,
    elected_at: &mut Option<Instant>,
) -> anyhow::Result<bool> {
    let (image, name) = (node.metadata.image(), partition.name());
    let state = image.partition(name).filter(|state| state.leader == node.id());
    let Some((state, topic)) = state.zip(image.topic(&name.topic).cloned()) else {
        *elected_at = None;
        return Ok(false);
    };
    let others = state.replicas.iter().filter(|id| **id != node.id());
    let others = join_all(others.map(async |id| (*id, ask_end(node, partition, *id).await))).await;
    let patience = node.settings(&image).millis("unclean.recovery.timeout.ms");
    let is_patient = elected_at.get_or_insert_with(Instant::now).elapsed() < patience;
    match judge_ends(LogEnd::of(partition.reader()), &others, is_patient) {
        Verdict::Wait => {
            let silent =
                others.iter().filter(|(_, end)| end.is_none()).map(|(id, _)| id.to_string());
            bail!(
                "it may have lost its newest records, and waits up to unclean.recovery.timeout.ms \
                 for broker {}, which may have them",
                Vec::from_iter(silent).join(" and ")
            )
        }
        Verdict::HandOverTo(successor) => {
            tracing::warn!(partition = %name, "broker {successor} has more of the log, and takes over");
            let change = IsrChange::handing_over(state, successor);
            submit_isr_changes(node, vec![(partition.clone(), change)]).await;
            Ok(false)
        }
        Verdict::Lead => {
            let owner = partition.clone();
            blocking(move || owner.with_log(|log| settle_end(log, &topic, owner.name().partition)))
                .await?;
            node.replicas.take_on_role_again(name);
            Ok(true)
        }
    }
}

/// Makes do with the log as it is, since no replica has more.
pub(in crate::replicas) fn settle_end(
    log: &mut Log,
    topic: &Topic,
    index: i32,
) -> Result<(), LogError> {
    let tie = topic.mirror.as_ref().filter(|_| topic.is_mirrored(index));
    if tie.is_some_and(|tie| tie.desired != DesiredState::Stopped) {
        return log.trust_end();
    }
    let (dir, end) = (log.dir().display(), log.offsets().end);
    tracing::warn!("no replica has more than the log in {dir}, which goes on from offset {end}");
    log.close_off_end()
}

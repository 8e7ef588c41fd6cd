//! A replica that may have lost the end of its log, and was elected because no other is known to be
//! whole. Before it leads, it makes sure that no other replica has more.

use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use ferry_env::{blocking, clock};
use ferry_metadata::IsrChange;
use ferry_metadata::config::keys;
use futures::future::join_all;

use super::Repairer;
use super::donors::ask_end;
use crate::isr;
use crate::partition::{Partition, settle_end};
use crate::replication::{LogEnd, LogEndVerdict, judge_ends};

/// Returns whether the doubt has ended. A follower's ends with its first fetch instead.
pub(crate) async fn compare(
    repairer: &Repairer,
    partition: &Arc<Partition>,
    elected_at: &mut Option<Instant>,
) -> anyhow::Result<bool> {
    let (image, name) = (repairer.replicas.metadata.image(), partition.name());
    let state = image.partition(name).filter(|state| state.leader == repairer.replicas.identity.id);
    let Some((state, topic)) = state.zip(image.topic(&name.topic).cloned()) else {
        *elected_at = None;
        return Ok(false);
    };
    let others = state.replicas.iter().filter(|id| **id != repairer.replicas.identity.id);
    let others =
        join_all(others.map(async |id| (*id, ask_end(&repairer.peers, partition, *id).await)))
            .await;
    let patience = repairer.replicas.settings.get(keys::UNCLEAN_RECOVERY_TIMEOUT_MS);
    let is_patient = clock::since(*elected_at.get_or_insert_with(clock::instant)) < patience;
    match judge_ends(LogEnd::of(partition.reader()), &others, is_patient) {
        LogEndVerdict::Wait => {
            let silent =
                others.iter().filter(|(_, end)| end.is_none()).map(|(id, _)| id.to_string());
            bail!(
                "it may have lost its newest records, and waits up to unclean.recovery.timeout.ms \
                 for broker {}, which may have them",
                Vec::from_iter(silent).join(" and ")
            )
        }
        LogEndVerdict::HandOverTo(successor) => {
            tracing::warn!(partition = %name, "broker {successor} has more of the log, and takes over");
            let change = IsrChange::handing_over(state, successor);
            isr::submit(
                &repairer.controller,
                &repairer.replicas.identity,
                vec![(partition.clone(), change)],
            )
            .await;
            Ok(false)
        }
        LogEndVerdict::Lead => {
            let owner = partition.clone();
            blocking(move || owner.with_log(|log| settle_end(log, &topic, owner.name().partition)))
                .await?;
            repairer.replicas.take_on_role_again(name);
            Ok(true)
        }
    }
}

//! All that a switch can do before anything has to wait for it.

use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_metadata::records::Switch;
use ferry_wire::forwarding::{FenceMethod, PromoteMirrorRequest, TopicFence};
use ferry_wire::{ApiError, LeaderEpoch, random_uuid};
use tokio::time::sleep;

use crate::fence::{self, FenceError};
use crate::forwarding::census::{Census, is_all_that_is_forwarded};
use crate::protocol::choice::{invalid, try_again};
use crate::source::{SourceCluster, refusal};

/// The caller's request must not time out meanwhile.
const MAX_QUIET: Duration = Duration::from_secs(10);

/// Adds to `obstacles` what stands in the way of a switch of these topics. Returns it with the
/// coordinators' epochs, since only those coordinators will know of groups that begin after it.
pub(super) async fn prepare(
    source: &SourceCluster,
    call: &PromoteMirrorRequest,
    topics: Vec<String>,
    obstacles: &mut Vec<String>,
) -> Result<(Switch, Vec<LeaderEpoch>), ApiError> {
    let is_last = is_all_that_is_forwarded(source, &topics);
    let first = Census::take(source, &topics, &call.elections, is_last).await?;
    let quiet = Duration::from_millis(call.quiet_ms.max(0).unsigned_abs().into());
    sleep(quiet.min(MAX_QUIET)).await;
    let fence = plan_fence(source, &topics, call.fence, obstacles).await?;
    let coordinators = coordinator_epochs(&source.channel.metadata.image())?;
    let census = Census::take(source, &topics, &call.elections, is_last).await?;
    let direct = census.direct_use().since(&first.direct_use());
    obstacles.extend(direct.iter().map(|client| format!("A client has not moved: {client}.")));
    obstacles.extend(census.unfit_groups());
    obstacles.extend(census.rebalancing_groups());
    obstacles.extend_from_slice(&census.reports.lagging);
    let groups = census.groups_to_move();
    Ok((
        Switch { id: random_uuid(), topics, is_last, groups, fence, ..Switch::default() },
        coordinators,
    ))
}

async fn plan_fence(
    source: &SourceCluster,
    topics: &[String],
    method: FenceMethod,
    obstacles: &mut Vec<String>,
) -> Result<Vec<TopicFence>, ApiError> {
    let acls = source.cluster.acls_if_any().await.map_err(|error| failed(error.into()))?;
    match (method, acls) {
        (FenceMethod::None, _) => Ok(Vec::new()),
        (FenceMethod::Acls, None) => {
            Err(invalid("The source has no authorizer, so ACLs cannot fence it."))
        }
        (FenceMethod::Unknown | FenceMethod::Acls, Some(acls)) => {
            let image = source.channel.metadata.image();
            let is_open = image.mirror(&source.mirror)?.forwarding.is_source_open;
            Ok(fence::plan_acls(topics, &acls, is_open))
        }
        (FenceMethod::Unknown | FenceMethod::SizeLimit, _) => {
            let metadata = source.survey(Some(topics)).await.map_err(refusal)?.0;
            obstacles.extend(fence::out_of_sync(&metadata, topics).iter().map(|(name, what)| {
                format!(
                    "On the source's {name}, {what}, and a fence could stop the others for good."
                )
            }));
            fence::plan_size_limit(&source.cluster, topics).await.map_err(failed)
        }
    }
}

pub(super) fn failed(error: FenceError) -> ApiError {
    match error {
        FenceError::Client(error) if !error.is_retriable() => invalid(format!(
            "The source cannot be fenced: {error}. The mirror's user needs Alter on the cluster, \
             or AlterConfigs on the topics."
        )),
        FenceError::OthersFence(_) => invalid(format!("The source cannot be fenced: {error}.")),
        _ => try_again(format!("The source's fence is not ready: {error}.")),
    }
}

/// It fails while a partition of the coordinators here has no leader.
pub(super) fn coordinator_epochs(image: &ClusterImage) -> Result<Vec<LeaderEpoch>, ApiError> {
    let topics = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].into_iter().filter_map(|it| image.topic(it));
    let partitions = topics.flat_map(|topic| &topic.partitions);
    let epochs = partitions.map(|it| it.leader.known().map(|_| it.leader_epoch));
    epochs.collect::<Option<_>>().ok_or_else(|| try_again("A coordinator here is down."))
}

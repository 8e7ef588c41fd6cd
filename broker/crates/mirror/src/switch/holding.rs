//! A switch from its first record to its decision. Clients wait through all of it.

use std::time::Duration;

use ferry_client::OffsetSpec;
use ferry_metadata::records::Switch;
use ferry_wire::forwarding::{PromoteMirrorRequest, SwitchPhase, TopicFence};
use ferry_wire::mirror::ChangedTopic;
use ferry_wire::{ApiError, LeaderEpoch, TopicPartition};
use tokio::time::{Instant, sleep, timeout_at};

use super::calling_off::move_switch;
use super::preparing::{coordinator_epochs, failed};
use crate::coordinator::log_status::{self, Patience};
use crate::fence;
use crate::forwarding::tasks::ask_all;
use crate::protocol::calls::{ForwardingTask, MirrorChange, SwitchDecision};
use crate::protocol::choice::try_again;
use crate::source::{SourceCluster, refusal, unavailable};

/// Writes wait at most this long for the decision, which is within any client's default time-out.
const MAX_HOLD: Duration = Duration::from_secs(8);
const COPYING_PAUSE: Duration = Duration::from_millis(5);

/// After an error the switch must be called off, unless it turns out to be decided.
pub(super) async fn carry_out(
    source: &SourceCluster,
    switch: &Switch,
    coordinators: &[LeaderEpoch],
    call: PromoteMirrorRequest,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let (channel, mirror, id) = (&source.channel, &source.mirror, switch.id);
    channel.change(mirror, MirrorChange::BeginSwitch(switch.clone())).await?;
    // A grant changes nothing for anybody, so writes need not wait for it.
    let grant = |it: &TopicFence| TopicFence { is_denied: false, is_limited: false, ..it.clone() };
    let grants = Vec::from_iter(switch.fence.iter().map(grant));
    fence::raise(&source.cluster, &grants, MAX_HOLD).await.map_err(failed)?;
    ask_all(channel, ForwardingTask::EndTransactions(id)).await?;

    let deadline = Instant::now() + MAX_HOLD;
    let late = |_| try_again("The switch has not been ready in time.");
    move_switch(source, id, SwitchPhase::Draining, SwitchPhase::Holding, Vec::new()).await?;
    let drained = ask_all(channel, ForwardingTask::Drain(id)).await?;
    let new_groups = Vec::from_iter(drained.into_iter().flat_map(|it| it.new_groups));
    if !new_groups.is_empty() {
        move_switch(source, id, SwitchPhase::Holding, SwitchPhase::Holding, new_groups).await?;
        ask_all(channel, ForwardingTask::Drain(id)).await?;
    }
    let rest = |it: &TopicFence| TopicFence { is_kept_open: false, ..it.clone() };
    let rest = Vec::from_iter(switch.fence.iter().map(rest));
    // Neither is cut short, so that nothing is raised or staged after it has been called off.
    let (fenced, staged) = tokio::join!(
        fence::raise(&source.cluster, &rest, MAX_HOLD / 2),
        ask_all(channel, ForwardingTask::StageGroups(id))
    );
    fenced.map_err(failed)?;
    staged?;
    let partition_count = await_equal_ends(source, &switch.topics, deadline).await?;
    // A coordinator that has moved meanwhile may have been asked by neither of its brokers.
    let image = timeout_at(deadline, channel.current_image()).await.map_err(late)?;
    if coordinator_epochs(&image)? != coordinators {
        return Err(try_again("A coordinator has moved during the switch."));
    }
    let (topics, electing_groups) = (call.topics, call.elections.own);
    let decision = SwitchDecision { id, topics, partition_count, electing_groups };
    Ok(channel.change(mirror, MirrorChange::DecideSwitch(decision)).await?.topics)
}

/// Waits until every copy has all that the source has, with no transaction open. Returns how many
/// partitions there are.
async fn await_equal_ends(
    source: &SourceCluster,
    topics: &[String],
    deadline: Instant,
) -> Result<i32, ApiError> {
    let mut cause = "The source has not answered in time.".to_owned();
    let looks = async {
        let metadata = source.survey(Some(topics)).await.map_err(refusal)?.0;
        let names = Vec::from_iter(topics.iter().flat_map(|topic| metadata.partitions_of(topic)));
        while let Some(difference) = first_difference(source, &names).await? {
            cause = difference;
            sleep(COPYING_PAUSE).await;
        }
        Ok(names.len() as i32)
    };
    let outcome = timeout_at(deadline, looks).await;
    outcome.unwrap_or_else(|_| Err(try_again(cause)))
}

async fn first_difference(
    source: &SourceCluster,
    names: &[TopicPartition],
) -> Result<Option<String>, ApiError> {
    let failed = |error| refusal(unavailable(&error));
    // The source is read last, so that a write which passes the fence shows.
    let copies = log_status::gather(&source.channel, names.to_vec(), Patience::None).await;
    let (stable, ends) = tokio::join!(
        source.cluster.list_offsets(names, OffsetSpec::LastStable),
        source.cluster.list_offsets(names, OffsetSpec::LogEnd)
    );
    let (stable, ends) = (stable.all().map_err(failed)?, ends.all().map_err(failed)?);
    Ok(names.iter().find_map(|name| {
        let copy = copies.get(name).filter(|copy| copy.carries_over && copy.confirmed);
        if copy.is_none_or(|copy| (copy.high_watermark, copy.end) != (ends[name], ends[name])) {
            Some(format!("The copy of {name} has not reached the source's end in time."))
        } else if stable[name] != ends[name] {
            Some(format!("A transaction is open on the source's {name}."))
        } else {
            None
        }
    }))
}

//! Takes back all that an undecided switch has done. Each step may be repeated, by any broker.

use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::records::Switch;
use ferry_wire::ApiError;
use ferry_wire::forwarding::SwitchPhase::{self, Clearing, Draining, Holding, Lifting, Unknown};
use uuid::Uuid;

use super::preparing::{coordinator_epochs, failed};
use crate::fence;
use crate::forwarding::tasks::ask_all;
use crate::protocol::calls::{ForwardingTask, MirrorChange, SwitchMove};
use crate::protocol::choice::try_again;
use crate::source::{SourceCluster, refusal};

const LIFTING_TIME: Duration = Duration::from_secs(10);

pub(super) async fn move_switch(
    source: &SourceCluster,
    id: Uuid,
    from: SwitchPhase,
    to: SwitchPhase,
    new_groups: Vec<String>,
) -> Result<(), ApiError> {
    let change = SwitchMove { id, from, to, new_groups, time: clock::wall() };
    source.channel.change(&source.mirror, MirrorChange::MoveSwitch(change)).await.map(drop)
}

/// Returns once the mirror has no switch. The controller lets either this or the decision happen.
pub(super) async fn call_off(source: &SourceCluster) -> Result<(), ApiError> {
    let channel = &source.channel;
    let mut image = channel.current_image().await;
    let id = image.mirror(&source.mirror)?.forwarding.switch.id;
    loop {
        let switch = &image.mirror(&source.mirror)?.forwarding.switch;
        if switch.id != id || !channel.is_coordinator(&image, &source.mirror) {
            return Ok(());
        }
        let next = match switch.phase {
            Unknown => return Ok(()),
            Draining => Clearing,
            Holding => Lifting,
            Lifting => lift(source, switch).await.map(|()| Clearing)?,
            Clearing => {
                lift(source, switch).await?;
                let epochs = coordinator_epochs(&image)?;
                ask_all(channel, ForwardingTask::UnstageGroups(id)).await?;
                if coordinator_epochs(&*channel.current_image().await)? != epochs {
                    return Err(try_again("A coordinator has moved."));
                }
                Unknown
            }
        };
        move_switch(source, id, switch.phase, next, Vec::new()).await?;
        image = channel.metadata.image();
    }
}

async fn lift(source: &SourceCluster, switch: &Switch) -> Result<(), ApiError> {
    source.survey(Some(&[])).await.map_err(refusal)?;
    // A broker that was frozen would otherwise take down the fence of a later switch.
    let image = source.channel.confirmed_image().await?;
    if image.mirror(&source.mirror)?.forwarding.switch.id != switch.id {
        return Err(try_again("The switch has been called off."));
    }
    fence::lift(&source.cluster, &switch.fence, LIFTING_TIME).await.map_err(failed)
}

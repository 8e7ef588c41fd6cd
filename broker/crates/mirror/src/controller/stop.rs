//! Stops a mirror's topics.

use ferry_metadata::Controller;
use ferry_wire::ApiError;
use ferry_wire::mirror::{ChangedTopic, DesiredState};

use crate::protocol::choice::Choice;
use crate::protocol::filter::withdraw;

pub(super) fn stop(
    controller: &mut Controller,
    mirror: &str,
    topics: Option<String>,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let choice = Choice::parse(topics)?;
    let mut stopped = Vec::new();
    for (mut topic, _) in choice.topics(controller.image(), mirror)? {
        topic.changed = controller.set_desired_state(mirror, &topic.name, DesiredState::Stopped)?;
        stopped.push(topic);
    }
    controller.change_mirror(mirror, |mirror| {
        match &choice.0 {
            None => mirror.selections.clear(),
            Some((list, _)) => mirror.selections.retain_mut(|each| withdraw(each, list)),
        }
        Ok(stopped)
    })
}

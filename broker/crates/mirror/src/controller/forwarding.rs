//! The decisions that turn forwarding on and off, and those of a switch.

use std::collections::HashMap;

use ferry_metadata::Controller;
use ferry_metadata::records::{Forwarding, Switch, SwitchedGroup, TopicSelection};
use ferry_wire::ApiError;
use ferry_wire::forwarding::{SwitchPhase, TopicFence};
use ferry_wire::mirror::{ChangedTopic, DesiredState, ForwardingState};

use super::stop::stop;
use crate::protocol::calls::{Forward, SwitchDecision, SwitchMove};
use crate::protocol::choice::{Choice, invalid, try_again};
use crate::protocol::filter::{NameFilter, withdraw};

pub(super) fn forward(
    controller: &mut Controller,
    mirror: &str,
    Forward { topics, selection, is_source_open }: Forward,
) -> Result<Vec<ChangedTopic>, ApiError> {
    if let Some(other) = controller.image().forwarding_mirror().filter(|it| it.name != mirror) {
        return Err(invalid(format!(
            "Mirror '{}' forwards already, and only one can at a time. Promote or unforward its \
             topics first.",
            other.name
        )));
    }
    refuse_during_switch(controller, mirror)?;
    let mut forwarded = Vec::new();
    for name in topics {
        let topic = controller.topic(&name)?;
        if topic.mirror.as_ref().is_none_or(|it| it.desired != DesiredState::Mirroring) {
            return Err(try_again(format!("Topic '{name}' has just been paused or stopped.")));
        }
        let (state, fence) = (ForwardingState::Forwarded, TopicFence::default());
        let changed = controller.set_forwarding(mirror, &name, state, fence)?;
        forwarded.push(ChangedTopic {
            name,
            partition_count: topic.partitions.len() as i32,
            changed,
        });
    }
    controller.change_mirror(mirror, |mirror| {
        let forwarding = &mut mirror.forwarding;
        forwarding.is_on = true;
        forwarding.is_source_open = is_source_open;
        if !forwarding.selections.contains(&selection) {
            forwarding.selections.push(selection);
        }
        Ok(())
    })?;
    tidy(controller, mirror, None).map(|()| forwarded)
}

pub(super) fn unforward(
    controller: &mut Controller,
    mirror: &str,
    topics: Option<String>,
) -> Result<Vec<ChangedTopic>, ApiError> {
    refuse_during_switch(controller, mirror)?;
    let mut ended = Vec::new();
    for (mut topic, _) in Choice::parse(topics.clone())?.topics(controller.image(), mirror)? {
        if controller.image().is_forwarded(&topic.name) {
            let (state, fence) = (ForwardingState::Unknown, TopicFence::default());
            topic.changed = controller.set_forwarding(mirror, &topic.name, state, fence)?;
        }
        ended.push(topic);
    }
    tidy(controller, mirror, topics.as_deref()).map(|()| ended)
}

/// A stop must work when the source is gone, and with it any hope to call a switch off.
pub(super) fn follow_stop(controller: &mut Controller, mirror: &str) -> Result<(), ApiError> {
    let image = controller.image();
    let switched = &image.mirror(mirror)?.forwarding.switch.topics;
    let left = switched.iter().filter(|topic| image.is_forwarded(topic)).count();
    if left == 0 {
        controller.change_mirror(mirror, |mirror| {
            mirror.forwarding.switch = Switch::default();
            Ok(())
        })?;
    } else if left < switched.len() {
        return Err(invalid("A switch is under way. Wait for it, or stop all of its topics."));
    }
    tidy(controller, mirror, None)
}

pub(super) fn begin_switch(
    controller: &mut Controller,
    mirror: &str,
    mut switch: Switch,
) -> Result<(), ApiError> {
    let image = controller.image();
    if image.mirror(mirror)?.forwarding.switch.id == switch.id {
        return Ok(());
    }
    refuse_during_switch(controller, mirror)?;
    if let Some(topic) = switch.topics.iter().find(|topic| !image.is_forwarded(topic)) {
        return Err(try_again(format!("Topic '{topic}' is no longer forwarded.")));
    }
    switch.phase = SwitchPhase::Draining;
    switch.topics.sort_unstable();
    switch.groups.sort_unstable();
    controller.change_mirror(mirror, |mirror| {
        mirror.forwarding.switch = switch;
        Ok(())
    })
}

pub(super) fn move_switch(
    controller: &mut Controller,
    mirror: &str,
    &SwitchMove { id, from, to, ref new_groups, time }: &SwitchMove,
) -> Result<(), ApiError> {
    controller.change_mirror(mirror, |mirror| {
        let switch = &mut mirror.forwarding.switch;
        if switch.id != id || ![from, to].contains(&switch.phase) {
            return Err(called_off());
        }
        switch.phase = to;
        switch.groups.extend_from_slice(new_groups);
        switch.groups.sort_unstable();
        switch.groups.dedup();
        if !switch.is_under_way() {
            mirror.forwarding.called_off = std::mem::take(switch).fence;
            mirror.forwarding.called_off_at = time;
        }
        Ok(())
    })
}

/// This one decision makes this cluster the truth for the switch's topics, groups and
/// transactional ids.
pub(super) fn decide_switch(
    controller: &mut Controller,
    mirror: &str,
    decision: SwitchDecision,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let switch = controller.image().mirror(mirror)?.forwarding.switch.clone();
    if (switch.id, switch.phase) != (decision.id, SwitchPhase::Holding) {
        return Err(called_off());
    }
    let stopped = stop(controller, mirror, decision.topics.clone())?;
    let promoted = Vec::from_iter(stopped.iter().filter(|topic| topic.changed));
    let partitions: i32 = promoted.iter().map(|topic| topic.partition_count).sum();
    if !promoted.iter().map(|topic| &topic.name).eq(&switch.topics)
        || partitions != decision.partition_count
    {
        return Err(try_again("A topic or a partition has been added during the switch."));
    }
    let mut fences: HashMap<_, _> =
        switch.fence.into_iter().map(|fence| (fence.topic.clone(), fence)).collect();
    for topic in &switch.topics {
        let fence = fences.remove(topic).unwrap_or_default();
        controller.set_forwarding(mirror, topic, ForwardingState::Switched, fence)?;
    }
    controller.change_mirror(mirror, |mirror| {
        mirror.forwarding.switch = Switch::default();
        let moved = &decision.electing_groups;
        mirror.switched_groups.retain(|it| !moved.contains(&it.group));
        mirror.switched_groups.extend(moved.iter().filter_map(|group| {
            Some(SwitchedGroup { group: group.clone(), topic: switch.topics.first()?.clone() })
        }));
        Ok(())
    })?;
    tidy(controller, mirror, decision.topics.as_deref()).map(|()| stopped)
}

/// Drops the selections that take no forwarded topic any more, and ends the forwarding with the
/// last such topic.
fn tidy(controller: &mut Controller, mirror: &str, ended: Option<&str>) -> Result<(), ApiError> {
    let topics = controller.image().topics_of_mirror(mirror).map(|(topic, _)| topic);
    let topics = topics.filter(|topic| topic.forwarding() == ForwardingState::Forwarded);
    let forwarded = Vec::from_iter(topics.map(|topic| topic.name.clone()));
    let is_used = |selection: &TopicSelection| {
        let filter = NameFilter::topics(&selection.include, &selection.exclude);
        filter.is_ok_and(|filter| forwarded.iter().any(|name| filter.matches(name)))
    };
    controller.change_mirror(mirror, |mirror| {
        let selections = &mut mirror.forwarding.selections;
        selections.retain_mut(|it| is_used(it) && ended.is_none_or(|ended| withdraw(it, ended)));
        if forwarded.is_empty() {
            mirror.forwarding = Forwarding::default();
        }
        Ok(())
    })
}

fn refuse_during_switch(controller: &Controller, mirror: &str) -> Result<(), ApiError> {
    if controller.image().mirror(mirror)?.forwarding.switch.is_under_way() {
        return Err(try_again("A switch is under way, or is being called off."));
    }
    Ok(())
}

fn called_off() -> ApiError {
    try_again("The switch has been called off.")
}

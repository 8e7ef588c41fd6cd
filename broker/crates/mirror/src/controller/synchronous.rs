//! The decisions that begin and end the terms of a mirror with `mode=sync`.

use ferry_metadata::Controller;
use ferry_metadata::records::TopicMirror;
use ferry_wire::mirror::DesiredState;
use ferry_wire::{ApiError, Offset};

use crate::protocol::calls::ConcludedTopic;
use crate::protocol::choice::{invalid, try_again};
use crate::protocol::config::MirrorConfig;

const GO_ASYNCHRONOUS: &str = "Set mode=async with kafka-cluster-mirrors --alter first.";

/// Gives the running topics the term that the mirror's mode asks for. It follows every decision
/// that may change either, and refuses those that a synchronous mirror cannot keep its word under.
pub(super) fn follow_mode(controller: &mut Controller, mirror: &str) -> Result<(), ApiError> {
    let image = controller.image();
    let stored = image.mirror(mirror)?;
    if !MirrorConfig::parse(&stored.settings)?.is_sync {
        // This also frees a stop whose conclusion cannot be reached.
        return set_term(controller, mirror, Offset(0), |it| {
            is_running(it) || it.awaits_conclusion()
        });
    }
    let topics = || image.topics_of_mirror(mirror).map(|(_, topic_mirror)| topic_mirror);
    if stored.forwarding.is_on {
        return Err(invalid(
            "A mirror cannot both forward and have mode=sync. Forwarding alone loses no write that \
             it acknowledges.",
        ));
    }
    if topics().any(|it| it.desired == DesiredState::Paused) {
        return Err(invalid(
            "A mirror cannot have both a paused topic and mode=sync, since the source would take \
             no writes. Pause topics only with mode=async.",
        ));
    }
    match topics().filter(|it| is_running(it)).map(TopicMirror::sync_term).max() {
        None => Ok(()),
        Some(Some(term)) => set_term(controller, mirror, term, is_running),
        Some(None) if topics().any(TopicMirror::awaits_conclusion) => {
            Err(try_again("The mirror is still stopping; wait until it is STOPPED."))
        }
        Some(None) => begin_term(controller, mirror),
    }
}

/// A transaction may span any of the topics, so they stop at one point of the source's history.
pub(super) fn follow_stop(controller: &mut Controller, mirror: &str) -> Result<(), ApiError> {
    if !MirrorConfig::parse(&controller.image().mirror(mirror)?.settings)?.is_sync {
        return Ok(());
    }
    if controller.image().sync_term(mirror).is_some() {
        return Err(invalid(format!(
            "A mirror with mode=sync stops all its topics at once. {GO_ASYNCHRONOUS}"
        )));
    }
    controller.change_mirror(mirror, |mirror| {
        mirror.selections.clear();
        Ok(())
    })
}

/// The source has gone on alone, so nothing counts as synchronous until it has caught up again.
pub(super) fn renew_term(
    controller: &mut Controller,
    mirror: &str,
    ended: Offset,
) -> Result<(), ApiError> {
    if controller.image().sync_term(mirror) != Some(ended) {
        return Ok(());
    }
    begin_term(controller, mirror)
}

pub(super) fn conclude(
    controller: &mut Controller,
    mirror: &str,
    topics: Vec<ConcludedTopic>,
) -> Result<(), ApiError> {
    topics.into_iter().try_for_each(|ConcludedTopic { name, term, conclusion }| {
        controller.change_topic_mirror(mirror, &name, |topic_mirror| {
            if topic_mirror.awaits_conclusion() && topic_mirror.term == term {
                topic_mirror.conclusion = conclusion;
            }
        })
    })
}

fn is_running(topic_mirror: &TopicMirror) -> bool {
    topic_mirror.desired != DesiredState::Stopped
}

fn begin_term(controller: &mut Controller, mirror: &str) -> Result<(), ApiError> {
    set_term(controller, mirror, controller.image().end_offset(), is_running)?;
    controller.change_mirror(mirror, |mirror| {
        mirror.has_been_synchronous = true;
        Ok(())
    })
}

fn set_term(
    controller: &mut Controller,
    mirror: &str,
    term: Offset,
    is_chosen: fn(&TopicMirror) -> bool,
) -> Result<(), ApiError> {
    let topics = controller.image().topics_of_mirror(mirror);
    let outdated = topics.filter(|(_, it)| it.term != term && is_chosen(it));
    Vec::from_iter(outdated.map(|(topic, _)| topic.name.clone()))
        .iter()
        .try_for_each(|name| controller.change_topic_mirror(mirror, name, |it| it.term = term))
}

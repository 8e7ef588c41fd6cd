//! Decides which topics are mirrored back to the source.

use std::collections::BTreeSet;

use ferry_metadata::Controller;
use ferry_metadata::records::{MirrorBack, TopicSelection};
use ferry_wire::ApiError;
use ferry_wire::mirror_back::{StartMirrorBackRequest, StopMirrorBackRequest};

use crate::protocol::choice::invalid;
use crate::protocol::filter::NameFilter;

pub(super) fn start(
    controller: &mut Controller,
    request: StartMirrorBackRequest,
) -> Result<(), ApiError> {
    let StartMirrorBackRequest {
        mirror,
        topics,
        mut fence,
        later_include,
        later_exclude,
        passed_over,
    } = request;
    NameFilter::topics(&later_include, &later_exclude)?;
    controller.image().mirror(&mirror)?;
    let is_stopped = |name: &&String| {
        let topic_mirror = controller.image().topic(name).and_then(|it| it.mirror.as_ref());
        topic_mirror.is_some_and(|it| it.mirror == mirror && it.is_stopped())
    };
    if let Some(name) = topics.iter().find(|name| !is_stopped(name)) {
        return Err(invalid(format!("Mirror '{mirror}' has no stopped topic '{name}'.")));
    }
    if topics.is_empty() {
        return Err(invalid("Name the topics to mirror back."));
    }
    let topics = BTreeSet::from_iter(topics);
    fence.retain(|it| topics.contains(&it.topic));
    controller.change_mirror(&mirror, |mirror| {
        let back = &mut mirror.back;
        back.fence.retain(|it| !topics.contains(&it.topic));
        back.fence.extend(fence);
        add(&mut back.topics, topics);
        add(&mut back.passed_over, passed_over);
        if !later_include.is_empty() {
            back.selections =
                vec![TopicSelection { include: later_include, exclude: later_exclude }];
        }
        Ok(())
    })
}

pub(super) fn stop(
    controller: &mut Controller,
    StopMirrorBackRequest { mirror, topics }: StopMirrorBackRequest,
) -> Result<(), ApiError> {
    controller.change_mirror(&mirror, |mirror| {
        let back = &mut mirror.back;
        let ended = BTreeSet::from_iter(topics.unwrap_or_else(|| back.topics.clone()));
        back.topics.retain(|name| !ended.contains(name));
        back.fence.retain(|it| !ended.contains(&it.topic));
        add(&mut back.passed_over, ended);
        if back.topics.is_empty() {
            *back = MirrorBack::default();
        }
        Ok(())
    })
}

fn add(names: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    names.extend(more);
    names.sort();
    names.dedup();
}

//! Decides which topics are mirrored back to the source.

use std::collections::BTreeSet;

use ferry_metadata::Controller;
use ferry_metadata::records::{MirrorBack, TopicSelection};
use ferry_wire::ApiError;
use ferry_wire::mirror::GapBack;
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

pub(super) fn note_gap(
    controller: &mut Controller,
    mirror: &str,
    gap: GapBack,
) -> Result<(), ApiError> {
    let key = |it: &GapBack| (it.topic_id, it.partition, it.is_trimmed);
    controller.change_mirror(mirror, |mirror| {
        match mirror.gaps_back.iter_mut().find(|it| key(it) == key(&gap)) {
            Some(known) => known.offsets.end = known.offsets.end.max(gap.offsets.end),
            None => mirror.gaps_back.push(gap),
        }
        Ok(())
    })
}

/// A topic that is mirrored again has the source's log, and so nothing that the source lacks.
pub(super) fn forget_old_gaps(controller: &mut Controller, mirror: &str) -> Result<(), ApiError> {
    let image = controller.image();
    let mut gaps = image.mirror(mirror)?.gaps_back.clone();
    let before = gaps.len();
    gaps.retain(|gap| image.topic_by_id(gap.topic_id).is_some_and(|it| !it.is_mirrored(0)));
    if gaps.len() == before {
        return Ok(());
    }
    controller.change_mirror(mirror, |mirror| {
        mirror.gaps_back = gaps;
        Ok(())
    })
}

fn add(names: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    names.extend(more);
    names.sort();
    names.dedup();
}

//! What would keep a rollback, or `mirror_back`, from giving the source the same offsets.

use std::collections::BTreeMap;

use super::{Examination, Passage, PreflightFacts, Severity};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::History;
use crate::judge::is_accepted;
use crate::judge::rollback::TopicLimits;
use crate::playbook::{Action, FenceMethod, Playbook};
use crate::words::some_of;

fn left<'a>(playbook: &'a Playbook, history: &History) -> impl Iterator<Item = &'a Action> {
    let steps = playbook.steps_for(playbook.wave.as_ref());
    steps.filter(|step| history.is_left(step, playbook)).map(|step| &step.action)
}

/// Whether a `mirror_back` is to come while a fence stands, which is of ACLs if the source has them.
pub fn mirrors_back_behind_acls(playbook: &Playbook, history: &History) -> bool {
    let is_of_acls = |method: &_| matches!(method, FenceMethod::Auto | FenceMethod::Acls);
    let mut is_fenced = history.cutovers().any(|it| !it.source_fence.denied.is_empty());
    left(playbook, history).any(|action| {
        match action {
            Action::FenceSource(options) => is_fenced |= is_of_acls(&options.method),
            Action::SwitchOver { fence, .. } => is_fenced |= is_of_acls(fence),
            Action::UnfenceSource => is_fenced = false,
            _ => {}
        }
        is_fenced && matches!(action, Action::MirrorBack { .. })
    })
}

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let playbook = facts.playbook;
    if facts.topics.is_empty() || facts.settled.stops().next().is_none() {
        return;
    }
    let mirrors_back = left(playbook, facts.history).filter_map(|action| match action {
        Action::MirrorBack { required, .. } => Some(*required),
        _ => None,
    });
    let is_required = mirrors_back.max();
    let (severity, or_else) = match is_required {
        Some(true) => (Severity::Blocker, "Grant that, or remove `mirror_back`, which needs it."),
        Some(false) => (
            Severity::Warning,
            "Grant that, or nothing will be mirrored back. A rollback needs it too.",
        ),
        None => {
            (Severity::Warning, "Grant that before a rollback, or accept `offsets_shifted` then.")
        }
    };
    match facts.passage {
        Passage::Barred => found.add(
            severity,
            Code::WayBack,
            "nothing could be mirrored back: only a super user of the source passes a fence of ACLs, and this client is none",
            "Log in as one, or remove `mirror_back`. A rollback needs no super user.",
        ),
        Passage::Untried => found.unseen.push(
            "whether this client is a super user, as `mirror_back` needs; the preflight of a run tests that".into(),
        ),
        Passage::Free => {}
    }
    if !facts.unwritable.is_empty() {
        let what = format!(
            "there is no way back: this client lacks Write on the source's {}",
            some_of(&facts.unwritable)
        );
        let remedy = if is_required.is_some() { or_else } else { "Grant that before a rollback." };
        found.add(severity, Code::WayBack, what, remedy);
    }
    for (lack, topics) in facts.abilities.lacks() {
        found.add(
            severity,
            Code::WayBack,
            format!("{topics} could not go back at the same offsets: {lack}"),
            or_else,
        );
    }

    let mut unfit = BTreeMap::<_, Vec<_>>::new();
    for (topic, configs) in &facts.configs {
        let limits = TopicLimits::of(std::iter::once(configs));
        let partitions = facts.source.topics.get(topic).into_iter().flat_map(|it| &it.partitions);
        let replicas = partitions.map(|it| it.replicas.len()).min().unwrap_or(usize::MAX);
        let shifted = limits.against_replay(replicas).map(|why| {
            (
                Code::OffsetsShifted,
                format!(
                    "after transactions or compaction, a rollback would shift offsets, since {why}"
                ),
            )
        });
        let stamped = (!limits.keeps_times).then(|| {
            let what = "a rollback would give records new timestamps, since the source's topic has LogAppendTime or no timestamps";
            (Code::TimestampsChanged, what.to_owned())
        });
        for (code, what) in shifted.into_iter().chain(stamped) {
            if !is_accepted(&playbook.accept, &Finding::of_topic(topic, "").coded(code)) {
                unfit.entry((code, what)).or_default().push(topic);
            }
        }
    }
    for ((code, what), topics) in unfit {
        let remedy = format!(
            "Change that config on the source before a rollback, or add each to `accept:` as - {{ code: {code}, subject: TOPIC }}"
        );
        found.add(Severity::Warning, Code::WayBack, format!("{what}: {}", some_of(topics)), remedy);
    }
}

//! What would keep a rollback, or `mirror_back`, from giving the source the same offsets.

use std::collections::BTreeMap;

use super::{Examination, PreflightFacts, Severity};
use crate::code::Code;
use crate::finding::Finding;
use crate::judge::is_accepted;
use crate::judge::rollback::TopicLimits;
use crate::playbook::Action;
use crate::words::some_of;

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let playbook = facts.playbook;
    if facts.topics.is_empty() || facts.settled.stops().next().is_none() {
        return;
    }
    let mut left =
        playbook.steps_for(playbook.wave.as_ref()).filter(|it| facts.history.is_left(it, playbook));
    let mirrors_back = left.any(|step| matches!(step.action, Action::MirrorBack { .. }));
    let (severity, or_else) = if mirrors_back {
        (Severity::Blocker, "Grant that, or remove `mirror_back`, which needs it.")
    } else {
        (Severity::Warning, "Grant that before a rollback, or accept `offsets_shifted` then.")
    };
    if !facts.unwritable.is_empty() {
        let what = format!(
            "there is no way back: this client lacks Write on the source's {}",
            some_of(&facts.unwritable)
        );
        let remedy = if mirrors_back { or_else } else { "Grant that before a rollback." };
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

//! Whether the patterns take what they were meant to.

use std::collections::BTreeSet;

use super::Examination;
use super::advice::Severity::{Blocker, Warning};
use super::facts::PreflightFacts;
use crate::code::Code;
use crate::judge::facts::Topics;
use crate::judge::selection::{self, matches_nothing, refuse_missing, unmatched_patterns};
use crate::playbook::{Playbook, Wave};
use crate::words::some_of;

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let playbook = facts.playbook;
    if facts.history.part(playbook.wave.as_ref()).promotion().is_some() {
        return;
    }
    let on_source = facts.source.topics.iter();
    let mut all: Topics = on_source.map(|(name, it)| (name.clone(), it.partitions.len())).collect();
    // What has moved may have been deleted on the source since.
    all.extend(facts.moved.iter().map(|topic| (topic.clone(), 0)));

    let has_topics = all.keys().any(|topic| playbook.topics.matches(topic));
    let mut warnings = Vec::new();
    if passes(playbook, &all, has_topics, found) {
        warnings = unmatched_patterns(&playbook.topics, &all);
    }
    if playbook.wave.is_none() && !playbook.waves.is_empty() {
        warnings.extend(waves(facts, &all, found));
    }
    warnings.iter().for_each(|it| found.add(Warning, Code::Selection, it, "Correct `topics`."));
}

/// Adds a blocker unless the playbook, or a wave of it, has topics and all that it names.
fn passes(part: &Playbook, all: &Topics, has_topics: bool, found: &mut Examination) -> bool {
    let failure = match refuse_missing(&part.topics, |name| all.contains_key(name)) {
        Err(failure) => failure,
        Ok(()) if has_topics => return true,
        Ok(()) => selection::nothing_selected(part),
    };
    found.add_failure(Code::Selection, failure);
    false
}

/// Returns the warnings about the waves' patterns.
fn waves(facts: &PreflightFacts<'_>, all: &Topics, found: &mut Examination) -> Vec<String> {
    let mut filled = BTreeSet::new();
    let mut wider = Vec::new();
    let mut left = Vec::new();
    for topic in facts.source.topics.keys().filter(|topic| !facts.moved.contains(*topic)) {
        match (facts.settled.wave_of(topic), facts.topics.contains_key(topic)) {
            (Some(wave), true) => drop(filled.insert(&wave.name)),
            (Some(_), false) => wider.push(topic),
            (None, true) => left.push(topic),
            (None, false) => {}
        }
    }
    if !wider.is_empty() {
        let what = format!("a wave takes {}, which `topics` does not select", some_of(wider));
        found.add(Blocker, Code::Selection, what, "Narrow the wave's patterns, or widen `topics`.");
    }
    if !left.is_empty() {
        let what =
            format!("no wave takes {}, so the run would end with exit code 3", some_of(left));
        found.add(Warning, Code::Selection, what, "End with a wave that has no `topics`.");
    }

    let mut passed = BTreeSet::new();
    for Wave { name, .. } in facts.settled.waves.iter().filter(|it| !facts.has_moved(it)) {
        let part = facts.settled.in_wave(Some(name));
        passed.extend(passes(&part, all, filled.contains(name), found).then_some(name));
    }
    let mut unmatched = facts.settled.unmatched_in_waves(all.keys().map(String::as_str));
    unmatched.retain(|(wave, _)| passed.contains(&wave.name));
    unmatched.into_iter().map(|(_, pattern)| matches_nothing(pattern)).collect()
}

//! Whether a playbook still says what the journal has done.

use std::collections::BTreeMap;

use super::Journal;
use super::entry::Entry;
use super::history::History;
use super::progress::Done;
use crate::failure::{self, Failure};
use crate::playbook::{Mistake, Playbook, Step};

const REMEDY: &str = "Put it back as it was: only unfinished steps may change. To run every step \
                      again, hooks too, give a new --state-dir.";

impl Journal {
    /// Fails unless the playbook fits. It then brings the first release's fingerprints up to date,
    /// since those would not outlast an edit of an earlier wave.
    pub fn fit(&mut self, playbook: &Playbook) -> failure::Result<()> {
        let checked = self.history().check_against(playbook);
        checked.map_err(|mistake| Failure::in_playbook(&playbook.path, mistake))?;
        let history = self.history();
        let outdated = playbook.waves.iter().filter_map(|wave| {
            let kept = &playbook.steps[wave.steps.clone()]
                [..history.steps_kept(Some(&wave.name), playbook)];
            let is_old = |step: &Step| {
                history.done(step).is_some_and(|it| it.fingerprint != step.fingerprint)
            };
            let new = || kept.iter().map(|step| step.fingerprint.clone()).collect();
            kept.iter().any(is_old).then(|| (Some(wave.name.clone()), Entry::Fingerprints(new())))
        });
        for (wave, entry) in Vec::from_iter(outdated) {
            self.enter(&wave);
            self.record(entry)?;
        }
        self.enter(&None);
        Ok(())
    }
}

impl History {
    /// What has not run may change freely. What has must still say what it said.
    pub fn check_against(&self, playbook: &Playbook) -> Result<(), Mistake> {
        self.parts().try_for_each(|(wave, _)| self.check_steps(wave.as_ref(), playbook))?;
        self.check_topics(playbook, |wave| self.part(Some(wave)).is_under_way())
    }

    /// Checks just one wave, or the steps outside all. Other runs may have a newer playbook.
    pub fn check_part(&self, wave: Option<&String>, playbook: &Playbook) -> Result<(), Mistake> {
        self.check_steps(wave, playbook)?;
        match wave.filter(|_| self.part(wave).is_under_way()) {
            Some(wave) => self.check_topics(playbook, |it| it == wave),
            None => Ok(()),
        }
    }

    fn check_steps(&self, wave: Option<&String>, playbook: &Playbook) -> Result<(), Mistake> {
        let cutover = self.part(wave);
        let last_line = playbook.steps.last().map_or(1, |it| it.line);
        let kept = &cutover.progress.finished[..self.steps_kept(wave, playbook)];
        let is_needed = !kept.is_empty() || cutover.is_under_way() || cutover.is_rolling_back();
        if let Some(name) = wave.filter(|it| is_needed && playbook.wave_named(it).is_none()) {
            let problem = format!("the wave `{name}` has begun, but is no longer here");
            return Err(Mistake::new(last_line, problem, REMEDY));
        }
        let mut steps = playbook.steps_of(wave.map(String::as_str));
        let mut former = None;
        for (index, done) in kept.iter().enumerate() {
            let was = &done.step;
            let Some(step) = steps.next() else {
                let of = wave.map(|it| format!(" of wave {it}")).unwrap_or_default();
                let problem =
                    format!("step {}{of} (`{was}`) has run, but is no longer here", index + 1);
                return Err(Mistake::new(last_line, problem, REMEDY));
            };
            if step.fingerprint == done.fingerprint {
                continue;
            }
            let former = former.get_or_insert_with(|| self.first_definition(wave, done, playbook));
            let is_same =
                |it: &String| step.fingerprint_in(it, &playbook.topics) == done.fingerprint;
            if !former.as_ref().is_some_and(is_same) {
                return Err(Mistake::new(step.line, change(step, was), REMEDY));
            }
        }
        Ok(())
    }

    /// In journals of the first release, a wave's definition excludes the waves that ran before it.
    fn first_definition(
        &self,
        wave: Option<&String>,
        done: &Done,
        playbook: &Playbook,
    ) -> Option<String> {
        let own = playbook.wave_named(wave?)?;
        let ran_before = playbook.waves.iter().filter_map(|other| {
            let began = self.part(Some(&other.name)).progress.finished.first()?.sequence;
            (other.name != own.name && began < done.sequence)
                .then_some((began, &*other.topics.include))
        });
        let exclude = Some(&*playbook.topics.exclude).filter(|it| !it.is_empty());
        let lists = Vec::from_iter(
            exclude.into_iter().chain(BTreeMap::from_iter(ran_before).into_values()),
        );
        Some(own.definition(&lists.join(",")))
    }

    /// An edit of other waves must not take a topic from a wave that is under way, or give it one.
    fn check_topics(
        &self,
        playbook: &Playbook,
        is_fixed: impl Fn(&String) -> bool,
    ) -> Result<(), Mistake> {
        if !playbook.waves.iter().any(|wave| is_fixed(&wave.name)) {
            return Ok(());
        }
        let is_cut = |wave: &String| self.part(Some(wave)).promotion().is_some();
        let written = playbook.with_topics_kept(self.topics_cut(), is_cut);
        // A wave that is rolled back matches again what had come too late for it. That is no edit.
        let was_cut = |wave: &String| {
            let cutover = self.part(Some(wave));
            cutover.stop.is_some() || cutover.restarts > 0
        };
        for (topic, then) in &self.assigned {
            let then = then.as_ref();
            let now = written.wave_of(topic).map(|wave| &wave.name);
            if then == now || then.is_some_and(is_cut) {
                continue;
            }
            let (fixed, how) = match (then.filter(|it| is_fixed(it)), now.filter(|it| is_fixed(it)))
            {
                (Some(then), _) if !now.is_some_and(was_cut) => (then, "leave"),
                (None, Some(now)) => (now, "join"),
                _ => continue,
            };
            let line = playbook.steps_of(Some(fixed)).next().map_or(1, |step| step.line);
            return Err(Mistake::new(
                line,
                format!("topic {topic} would {how} the wave `{fixed}`, which has begun"),
                "Topics can move only between waves that have not begun. Put the other waves' \
                 `topics` back as they were, or give it a wave of its own.",
            ));
        }
        Ok(())
    }
}

fn change(step: &Step, was: &str) -> String {
    let number = step.number;
    if step.name != was {
        return format!("step {number} is `{}`, but `{was}` ran there", step.name);
    }
    let or_filter = match step.name {
        _ if step.wave.is_some() => ", or its wave,",
        "create_mirror" => ", or `groups`,",
        "discover_topics" => ", or `topics`,",
        _ => "",
    };
    format!("step {number} (`{was}`){or_filter} has changed since that step ran")
}

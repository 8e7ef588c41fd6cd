//! A run reads its playbook once, and may then wait for days while people edit the file.

use std::collections::BTreeSet;

use crate::commands::job::Job;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::playbook::Playbook;

/// Fails if any step of the file has changed.
pub fn refuse_any(job: &Job) -> Result<()> {
    refuse_unless_same(job, |playbook| {
        Vec::from_iter(playbook.steps.iter().map(|step| step.fingerprint.clone()))
    })
}

/// Fails if the file gives this wave other steps, topics or `max_pause`. Other waves may have
/// changed.
pub fn refuse_of_wave(job: &Job, wave: &str, history: &History) -> Result<()> {
    refuse_unless_same(job, |playbook| {
        let steps = playbook.steps_of(Some(wave)).map(|step| step.fingerprint.clone());
        let settled = history.settle(playbook);
        let is_its = |topic: &&String| settled.wave_of(topic).is_some_and(|it| it.name == wave);
        let topics = BTreeSet::from_iter(history.assigned.keys().filter(is_its));
        (Vec::from_iter(steps), topics, playbook.max_pause)
    })
}

fn refuse_unless_same<T: PartialEq>(job: &Job, says: impl Fn(&Playbook) -> T) -> Result<()> {
    if job.edited_playbook()?.is_none_or(|edited| says(&edited) == says(&job.playbook)) {
        return Ok(());
    }
    let path = job.playbook.path.display();
    Err(Failure::unfinished(format!("{path} has changed since this run read it"))
        .remedy("Run again, to go on as it is now."))
}

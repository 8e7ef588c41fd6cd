//! A migration at one moment. The text, the JSON, the pages and the metrics are all drawn from it.

use std::time::{Duration, SystemTime};

use super::facts::{Partition, Share, StatusFacts, total_lag};
use super::files::Files;
use super::health::Judge;
use super::observations::Observations;
use super::trend::Trend;
use super::waits;
use crate::clusters::fence::Fences;
use crate::commands::summary;
use crate::judge::clients::MoveState;
use crate::playbook::Wave;
use crate::report::state::State;
use crate::report::{Event, Health, RunState, StepStatus, WaveStatus};
use crate::words::{self, count, number};

/// A new snapshot is due each second, or once a cluster that is down has been waited for.
const STALE_AFTER: Duration = Duration::from_secs(20);

pub struct Snapshot {
    pub facts: StatusFacts,
    /// What the command is about: the whole migration, or one wave.
    pub subject: WaveStatus,
    /// These are the waves that the command is about, in the playbook's order.
    pub waves: Vec<WaveStatus>,
    pub per_second: Option<u64>,
    pub seconds_left: Option<u64>,
    pub lags: Vec<(SystemTime, Option<i64>)>,
    pub message: String,
    next: Option<String>,
}

impl Snapshot {
    pub fn new(facts: StatusFacts, trend: &Trend) -> Self {
        let job = facts.job();
        let chosen = job.wave.as_ref().and_then(|name| job.playbook.wave_named(name));
        let share = facts.share(job.wave.as_ref());
        let mut shares = facts.shares();
        let subject = conclude(&facts, chosen, &share);
        let waves = job.playbook.waves.iter().filter(|wave| job.covers(Some(&wave.name)));
        let waves = waves
            .map(|it| conclude(&facts, Some(it), &shares.remove(&it.name).unwrap_or_default()));
        let waves = waves.collect();

        let pace = trend.pace().filter(|_| subject.lag.is_some());
        let State { phrase, next, .. } = job.state(&facts.files.history, &facts.running);
        let name = match &job.wave {
            Some(wave) => format!("Wave {wave} of {}", job.playbook.name),
            None => job.playbook.name.clone(),
        };
        let rate = pace.filter(|_| subject.lag != Some(0)).map(|(rate, left)| {
            let left = left.map(|it| words::duration(Duration::from_secs(it)));
            let left = left.map_or("not gaining".to_owned(), |left| format!("{left} left"));
            format!(" Copying {} offsets a second, {left}.", number(rate))
        });
        let mirror = describe_mirror(&facts, &share);
        Self {
            message: format!("{name} {phrase}. {mirror}{}", rate.unwrap_or_default()),
            next: next.map(|verb| job.command(verb)),
            per_second: pace.map(|(rate, _)| rate),
            seconds_left: pace.and_then(|(_, left)| left),
            lags: trend.lags(),
            subject,
            waves,
            facts,
        }
    }

    /// The process that takes snapshots is held up.
    pub fn is_stale(&self) -> bool {
        self.facts.at + STALE_AFTER < SystemTime::now()
    }

    /// It is about several waves, whose own steps would be too many to show.
    pub fn is_overview(&self) -> bool {
        self.subject.wave.is_none() && !self.waves.is_empty()
    }

    pub fn wave(&self, name: &str) -> Option<&WaveStatus> {
        self.waves.iter().find(|it| it.wave.as_deref() == Some(name))
    }

    pub fn steps(&self) -> impl Iterator<Item = StepStatus> {
        self.facts.job().steps().map(|step| self.facts.step(step))
    }

    /// Returns the steps that people are shown.
    pub fn own_steps(&self) -> impl Iterator<Item = StepStatus> {
        self.steps().filter(|step| !self.is_overview() || step.wave.is_none())
    }

    pub fn share(&self) -> Share<'_> {
        self.facts.share(self.subject.wave.as_ref())
    }

    /// Where the copy of this wave, or of all, is not simply all that the source had.
    pub fn warnings(&self, wave: Option<&String>) -> Vec<String> {
        let Some(mirror) = self.facts.observations.mirror() else { return Vec::new() };
        let losses = mirror.losses_in(|topic| self.facts.has(wave, topic));
        mirror
            .refresh_errors
            .iter()
            .filter(|_| wave == self.subject.wave.as_ref())
            .cloned()
            .chain(losses)
            .collect()
    }

    /// A standby's playbook finishes, but its copy goes on.
    pub fn is_over(&self) -> bool {
        let StatusFacts { observations, files, unreadable, .. } = &self.facts;
        matches!(self.subject.state, RunState::Finished | RunState::RolledBack)
            && unreadable.is_none()
            && observations.mirror.current().is_some()
            && observations.mirror.at >= Some(files.changed_at)
            && !self.subject.may_be_copying
            && self.facts.mirrored_back(self.subject.wave.as_ref()).next().is_none()
    }

    pub fn event(&self) -> Event<'_> {
        Event::Status {
            state: self.subject.state,
            message: &self.message,
            lag: self.subject.lag,
            lag_back: self.subject.lag_back,
            per_second: self.per_second,
            seconds_left: self.seconds_left,
            next: self.next.as_deref(),
            health: self.subject.health,
            problems: &self.subject.problems,
            waits_for: self.subject.waits_for.as_ref(),
        }
    }
}

fn describe_mirror(facts: &StatusFacts, share: &Share<'_>) -> String {
    let Files { job, history, .. } = &*facts.files;
    let Some(mirror) = facts.observations.mirror.current() else {
        return "The destination does not answer.".to_owned();
    };
    let mut parts = history.parts_in(job.wave.as_ref());
    let has_acted = parts.any(|(_, it)| it.stop.is_some() || !it.source_fence.is_empty());
    let mut sentences = Vec::new();
    if has_acted {
        sentences.push(summary::mirror_state(
            &job.playbook,
            job.wave.as_ref(),
            history,
            &Fences::default(),
        ));
    }
    let Observations { source_fences, destination_fences, .. } = &facts.observations;
    for (side, fences) in [("source", source_fences), ("destination", destination_fences)] {
        if fences.current().and_then(|gaps| gaps.get(&job.wave)).is_some_and(Vec::is_empty) {
            sentences.push(format!("The {side} is fenced."));
        }
    }
    let live = Vec::from_iter(share.copies.iter().filter(|it| it.is_live()));
    let partitions = count(live.len(), "partition");
    if let Some(lag) = total_lag(&share.copies) {
        sentences.push(format!("The total lag of {partitions} is {}.", number(lag)));
    } else if !live.is_empty() {
        let unknown = number(live.iter().filter(|it| it.status.lag.is_none()).count());
        sentences.push(format!("The lag is unknown for {unknown} of {partitions}."));
    } else if !has_acted {
        sentences.push(match mirror {
            None => "The destination has no mirror of that name.".to_owned(),
            Some(_) if share.copies.is_empty() => "The mirror has no topic yet.".to_owned(),
            Some(_) => "The mirror has been told to stop.".to_owned(),
        });
    }
    if let back @ 1.. = facts.mirrored_back(job.wave.as_ref()).count() {
        let lag = facts.lag_back(job.wave.as_ref()).map_or("unknown".to_owned(), number);
        sentences.push(format!(
            "The lag back to the source, of {}, is {lag}.",
            count(back, "partition")
        ));
    }
    sentences.join(" ")
}

/// Concludes the status of one wave, or of all.
fn conclude(facts: &StatusFacts, wave: Option<&Wave>, share: &Share<'_>) -> WaveStatus {
    let Files { job, history, .. } = &*facts.files;
    let state = facts.state(wave);
    let name = wave.map(|it| &it.name);
    let steps = wave.map_or(&*job.playbook.steps, |it| &job.playbook.steps[it.steps.clone()]);
    let problems = Judge { facts, wave, share }.problems();
    let is_seen = facts.observations.mirror.current().is_some();
    let copies = |is_counted: fn(&Partition) -> bool| {
        is_seen.then(|| share.copies.iter().filter(|it| is_counted(it)).count())
    };
    let clients = |state| {
        let alike = share.clients.iter().filter(|it| it.state == state);
        // The census takes longer to notice that a cluster is silent.
        let Observations { clients, source, mirror, .. } = &facts.observations;
        let is_current = source.failure.is_none() && mirror.failure.is_none();
        clients.current().filter(|_| is_current).map(|_| alike.count())
    };
    WaveStatus {
        wave: name.cloned(),
        owner: wave.and_then(|it| it.owner.clone()),
        state: state.state,
        health: problems.first().map_or(Health::Ok, |worst| worst.health),
        problems,
        waits_for: waits::of(facts, name, &state, &share.clients),
        steps: steps.len(),
        steps_done: steps.iter().filter(|step| history.done(step).is_some()).count(),
        partitions: copies(|_| true),
        partitions_failing: copies(Partition::is_failing),
        partitions_stalled: copies(|it| it.is_stalled),
        lag: total_lag(&share.copies),
        lag_back: facts.lag_back(name),
        may_be_copying: copies(Partition::is_live)
            .map_or(history.part(name).stop.is_none(), |it| it > 0),
        clients_moved: clients(MoveState::Moved),
        clients_not_moved: clients(MoveState::NotMoved),
    }
}

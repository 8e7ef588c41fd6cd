//! A migration at one moment, and how fast that changes.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ferry_wire::TopicPartition;
use ferry_wire::mirror::{MirrorState, MirroredPartition};

use crate::commands::fences::Fences;
use crate::commands::state::{self, State};
use crate::commands::{Job, summary};
use crate::failure::Result;
use crate::journal::{History, Running};
use crate::migration::{Migration, Mirror};
use crate::report::words::{self, count, number};
use crate::report::{Event, PartitionStatus, RunState, StepStatus};

/// An hour of looks.
const MAX_SAMPLES: usize = 3_600;
const RATE_WINDOW: Duration = Duration::from_secs(20);

pub struct Snapshot {
    history: History,
    pub state: RunState,
    pub steps: Vec<StepStatus>,
    /// The worst first.
    pub partitions: Vec<PartitionStatus>,
    pub warnings: Vec<String>,
    pub lag: Option<i64>,
    pub per_second: Option<u64>,
    pub seconds_left: Option<u64>,
    next: Option<String>,
    about_run: String,
    about_mirror: String,
}

impl Snapshot {
    pub fn of_journal(job: &Job) -> Result<Self> {
        let running = Running::look(&job.state_dir);
        let history = job.history()?;
        let State { state, phrase, next } = State::of_job(job, &history, &running);
        Ok(Self {
            state,
            steps: steps(job, &history, &running),
            partitions: Vec::new(),
            warnings: Vec::new(),
            lag: None,
            per_second: None,
            seconds_left: None,
            next: next.map(|verb| job.command(verb)),
            about_run: format!("{} {phrase}.", job.playbook.name),
            about_mirror: "The destination does not answer.".to_owned(),
            history,
        })
    }

    pub async fn add_mirror(&mut self, migration: &Migration<'_>) -> Result<()> {
        migration.identify(&self.history, false).await?;
        let mirror = migration.mirror_if_any().await?;
        let has_stop = self.history.stops().next().is_some();
        let is_fenced = self.history.cutovers().any(|it| !it.source_fence.is_empty());
        let fences = Fences::look(migration, &self.history).await;
        let from_journal = summary::mirror_state(
            migration.whole,
            migration.playbook.wave.as_ref(),
            &self.history,
            &fences,
        );
        (self.lag, self.about_mirror) = match &mirror {
            Some(mirror) if !mirror.is_stopping => match describe_lag(mirror) {
                (lag, text) if has_stop || is_fenced => (lag, format!("{from_journal} {text}")),
                described => described,
            },
            _ if has_stop => (None, from_journal),
            Some(_) => (None, "The mirror has been told to stop.".to_owned()),
            None => (None, "The destination has no mirror of that name.".to_owned()),
        };
        let mirror = mirror.unwrap_or_default();
        let mut copies: Vec<_> = mirror.partitions.iter().collect();
        copies.sort_by_key(|(_, copy)| {
            Reverse((copy.error_message.is_some(), is_live(copy), copy.lag().unwrap_or(i64::MAX)))
        });
        self.partitions = copies.into_iter().map(|(place, copy)| row(place, copy)).collect();
        self.warnings = mirror.refresh_errors.iter().cloned().chain(mirror.losses()).collect();
        Ok(())
    }

    /// A standby's playbook finishes, but its copy goes on.
    pub fn is_over(&self) -> bool {
        matches!(self.state, RunState::Finished | RunState::RolledBack)
            && self.partitions.iter().all(|it| it.state == MirrorState::Stopped.to_string())
    }

    pub fn message(&self) -> String {
        let rate = self.per_second.filter(|_| self.lag != Some(0)).map(|rate| {
            let left = self.seconds_left.map(|it| words::duration(Duration::from_secs(it)));
            let left = left.map_or("not gaining".to_owned(), |left| format!("{left} left"));
            format!(" Copying {} offsets a second, {left}.", number(rate))
        });
        format!("{} {}{}", self.about_run, self.about_mirror, rate.unwrap_or_default())
    }

    pub fn event<'a>(&'a self, message: &'a str) -> Event<'a> {
        let Self { state, lag, per_second, seconds_left, .. } = *self;
        Event::Status { state, message, lag, per_second, seconds_left, next: self.next.as_deref() }
    }
}

fn steps(job: &Job, history: &History, running: &Running) -> Vec<StepStatus> {
    let steps = job.steps().map(|step| {
        let (state, message) = state::of_step(step, history, running);
        let (wave, message) = (step.wave.clone(), message.map(str::to_owned));
        StepStatus { number: step.number, step: step.name, wave, state, message }
    });
    steps.collect()
}

fn is_live(copy: &MirroredPartition) -> bool {
    copy.state != MirrorState::Stopped
}

fn row(place: &TopicPartition, copy: &MirroredPartition) -> PartitionStatus {
    PartitionStatus {
        topic: place.topic.to_string(),
        partition: place.partition,
        state: copy.state.to_string(),
        source_offset: copy.source_offset.known().map(|offset| offset.0),
        destination_offset: copy.destination_offset.known().map(|offset| offset.0),
        lag: copy.lag(),
        lag_ms: Some(copy.lag_ms).filter(|lag| *lag >= 0),
        error: copy.error_message.clone(),
    }
}

fn describe_lag(mirror: &Mirror) -> (Option<i64>, String) {
    let lags: Vec<_> =
        mirror.partitions.values().filter(|it| is_live(it)).map(|it| it.lag()).collect();
    let partitions = count(lags.len(), "partition");
    let lag = lags.iter().flatten().copied().fold(0, i64::saturating_add);
    match lags.iter().filter(|lag| lag.is_none()).count() {
        _ if lags.is_empty() => (None, "The mirror has no topic yet.".to_owned()),
        0 => (Some(lag), format!("The total lag of {partitions} is {}.", number(lag))),
        unknown => (None, format!("The lag is unknown for {} of {partitions}.", number(unknown))),
    }
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    lag: i64,
    copied: i64,
}

#[derive(Default)]
pub struct Trend(VecDeque<Sample>);

impl Trend {
    /// Also gives the snapshot its rate, and its time left by how fast the gap closes.
    pub fn add(&mut self, snapshot: &mut Snapshot) {
        let Some(lag) = snapshot.lag else { return };
        let ends = snapshot.partitions.iter().filter_map(|it| it.destination_offset);
        let now = Sample { at: Instant::now(), lag, copied: ends.fold(0, i64::saturating_add) };
        if let Some(then) = self.0.iter().find(|then| now.at - then.at <= RATE_WINDOW) {
            let (seconds, closed) = ((now.at - then.at).as_secs_f64(), then.lag - lag);
            snapshot.per_second = Some(((now.copied - then.copied) as f64 / seconds) as u64);
            snapshot.seconds_left =
                (closed > 0).then(|| (lag as f64 * seconds / closed as f64).ceil() as u64);
        }
        if self.0.len() == MAX_SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back(now);
    }

    /// Each lag with its age, the oldest first.
    pub fn lags(&self) -> Vec<(Duration, i64)> {
        self.0.iter().map(|sample| (sample.at.elapsed(), sample.lag)).collect()
    }
}

#[cfg(test)]
impl Snapshot {
    pub fn of_rows(steps: Vec<StepStatus>, partitions: Vec<PartitionStatus>) -> Self {
        Self {
            history: History::default(),
            state: RunState::Running,
            steps,
            partitions,
            warnings: Vec::new(),
            lag: Some(9),
            per_second: Some(3),
            seconds_left: Some(3),
            next: None,
            about_run: "m is running.".to_owned(),
            about_mirror: "The total lag is 9.".to_owned(),
        }
    }
}

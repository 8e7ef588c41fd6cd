//! A migration at one moment. The text, the JSON, the pages and the metrics are all drawn from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferry_wire::TopicPartition;
use ferry_wire::mirror::{MirrorState, MirroredPartition};

use super::clients::Client;
use super::health::Judge;
use super::records::Records;
use super::sightings::Sightings;
use super::trend::Trend;
use super::waits;
use crate::clients::MoveState;
use crate::commands::fences::Fences;
use crate::commands::state::{self, State};
use crate::commands::{Job, summary};
use crate::failure::Finding;
use crate::journal::Running;
use crate::playbook::{Step, Wave};
use crate::report::words::{self, count, number};
use crate::report::{Event, Health, PartitionStatus, Problem, RunState, StepStatus, WaveStatus};

/// A new snapshot is due each second, or once a cluster that is down has been waited for.
const STALE_AFTER: Duration = Duration::from_secs(20);

/// One mirrored partition.
pub struct Partition {
    pub status: PartitionStatus,
    pub state: MirrorState,
    pub is_stalled: bool,
}

impl Partition {
    fn new(place: &TopicPartition, copy: &MirroredPartition, trend: &Trend) -> Self {
        let status = PartitionStatus {
            topic: place.topic.to_string(),
            partition: place.partition,
            state: copy.state.to_string(),
            source_offset: copy.source_offset.known().map(|offset| offset.0),
            destination_offset: copy.destination_offset.known().map(|offset| offset.0),
            lag: copy.lag(),
            lag_ms: Some(copy.lag_ms).filter(|lag| *lag >= 0),
            error: copy.error_message.clone(),
        };
        Self { status, state: copy.state, is_stalled: trend.is_stalled(place) }
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.status.topic, self.status.partition)
    }

    pub fn is_live(&self) -> bool {
        self.state != MirrorState::Stopped
    }

    pub fn is_failing(&self) -> bool {
        self.state == MirrorState::Failed || self.status.error.is_some()
    }

    /// Nothing about it needs a look.
    pub fn is_even(&self) -> bool {
        !self.is_failing() && (!self.is_live() || self.status.lag == Some(0))
    }

    fn badness(&self) -> impl Ord + use<> {
        (self.is_failing(), self.is_stalled, self.is_live(), self.status.lag.unwrap_or(i64::MAX))
    }
}

/// `None` if nothing is being copied, or if any part of the sum is unknown.
pub fn total_lag(copies: &[&Partition]) -> Option<i64> {
    let lags = copies.iter().filter(|it| it.is_live()).map(|it| it.status.lag);
    lags.reduce(|sum, lag| Some(sum?.saturating_add(lag?))).flatten()
}

pub struct Topic {
    pub wave: Option<String>,
    /// The playbook selects it.
    pub is_selected: bool,
    pub partitions: usize,
}

/// What the clusters have of one wave, or of all.
#[derive(Default)]
pub struct Share<'a> {
    /// The worst first.
    pub copies: Vec<&'a Partition>,
    pub clients: Vec<&'a Client>,
}

/// What was read and seen, before anything is concluded from it.
pub struct Facts {
    pub at: SystemTime,
    pub records: Arc<Records>,
    /// Why the records may be out of date.
    pub unreadable: Option<Problem>,
    pub running: Running,
    pub sightings: Sightings,
    /// Every topic that a cluster or the journal has named, whether or not it is to move.
    pub topics: BTreeMap<String, Topic>,
    /// The worst first.
    pub copies: Vec<Partition>,
}

impl Facts {
    pub fn new(
        records: Arc<Records>,
        unreadable: Option<Problem>,
        running: Running,
        sightings: Sightings,
        trend: &Trend,
    ) -> Self {
        let mirrored = sightings.mirror().into_iter().flat_map(|it| &it.partitions);
        let mut copies =
            Vec::from_iter(mirrored.map(|(place, it)| Partition::new(place, it, trend)));
        copies.sort_by_key(|copy| Reverse(copy.badness()));
        let topics = topics(&records, &sightings);
        Self { at: SystemTime::now(), records, unreadable, running, sightings, topics, copies }
    }

    pub fn job(&self) -> &Job {
        &self.records.job
    }

    pub fn wave_of(&self, topic: &str) -> Option<&String> {
        self.topics.get(topic)?.wave.as_ref()
    }

    pub fn waves_of<'a>(&self, topics: impl IntoIterator<Item = &'a String>) -> BTreeSet<&String> {
        topics.into_iter().filter_map(|topic| self.wave_of(topic)).collect()
    }

    /// Whether the topic moves with this wave or, with `None`, at all.
    pub fn has(&self, wave: Option<&String>, topic: &str) -> bool {
        let is_in_wave = |it: &Topic| wave.is_none() || it.wave.as_ref() == wave;
        self.topics.get(topic).is_some_and(|it| it.is_selected && is_in_wave(it))
    }

    pub fn share(&self, wave: Option<&String>) -> Share<'_> {
        let has_any = |it: &&Client| it.topics.iter().any(|topic| self.has(wave, topic));
        Share {
            copies: self.copies.iter().filter(|it| self.has(wave, &it.status.topic)).collect(),
            clients: self.clients().filter(has_any).collect(),
        }
    }

    /// The share of every wave, in one pass.
    fn shares(&self) -> HashMap<&String, Share<'_>> {
        let mut shares = HashMap::<_, Share<'_>>::new();
        for copy in &self.copies {
            if let Some(wave) = self.wave_of(&copy.status.topic) {
                shares.entry(wave).or_default().copies.push(copy);
            }
        }
        for client in self.clients() {
            for wave in self.waves_of(&client.topics) {
                shares.entry(wave).or_default().clients.push(client);
            }
        }
        shares
    }

    fn clients(&self) -> impl Iterator<Item = &Client> {
        self.sightings.clients.current().into_iter().flat_map(|it| &it.all)
    }

    /// What the latest account has found in the topics of this wave, or of all. It is `None` if
    /// there is no account, or none of this wave as it stands now.
    pub fn open_findings(&self, wave: Option<&String>) -> Option<Vec<&Finding>> {
        let moved = self.sightings.moved.current()?;
        let is_covered = |wave: Option<&String>| {
            let cutover = self.records.history.part(wave);
            let cut = cutover.stopped_at.filter(|_| cutover.destination_fence.is_none());
            cut.is_some_and(|at| moved.waves.contains(&(wave.cloned(), at)))
        };
        let is_ours = |topic: &String| self.has(wave, topic) && is_covered(self.wave_of(topic));
        let open = moved.open.iter().filter(|it| it.topic.as_ref().is_some_and(is_ours));
        (wave.is_none() || is_covered(wave)).then(|| open.collect())
    }

    pub fn step(&self, step: &Step) -> StepStatus {
        let (state, message) = state::of_step(step, &self.records.history, &self.running);
        let (wave, message) = (step.wave.clone(), message.map(str::to_owned));
        StepStatus { number: step.number, step: step.name, wave, state, message }
    }

    pub fn state(&self, wave: Option<&Wave>) -> State {
        let Records { job, history, .. } = &*self.records;
        match wave {
            Some(wave) => State::of_wave(wave, &job.playbook, history, &self.running),
            None => State::of_whole(&job.playbook, history, &self.running),
        }
    }

    /// Of one wave, or of all.
    fn conclude(&self, wave: Option<&Wave>, share: &Share<'_>) -> WaveStatus {
        let Records { job, history, .. } = &*self.records;
        let (state, name) = (self.state(wave), wave.map(|it| &it.name));
        let steps = wave.map_or(&*job.playbook.steps, |it| &job.playbook.steps[it.steps.clone()]);
        let problems = Judge { facts: self, wave, share }.problems();
        let is_seen = self.sightings.mirror.current().is_some();
        let copies = |is_counted: fn(&Partition) -> bool| {
            is_seen.then(|| share.copies.iter().filter(|it| is_counted(it)).count())
        };
        let clients = |state| {
            let alike = share.clients.iter().filter(|it| it.state == state);
            // The census takes longer to notice that a cluster is silent.
            let Sightings { clients, source, mirror, .. } = &self.sightings;
            let is_current = source.failure.is_none() && mirror.failure.is_none();
            clients.current().filter(|_| is_current).map(|_| alike.count())
        };
        WaveStatus {
            wave: name.cloned(),
            owner: wave.and_then(|it| it.owner.clone()),
            state: state.state,
            health: problems.first().map_or(Health::Ok, |worst| worst.health),
            problems,
            waits_for: waits::of(self, name, &state, &share.clients),
            steps: steps.len(),
            steps_done: steps.iter().filter(|step| history.done(step).is_some()).count(),
            partitions: copies(|_| true),
            partitions_failing: copies(Partition::is_failing),
            partitions_stalled: copies(|it| it.is_stalled),
            lag: total_lag(&share.copies),
            may_be_copying: copies(Partition::is_live)
                .map_or(history.part(name).stop.is_none(), |it| it > 0),
            clients_moved: clients(MoveState::Moved),
            clients_not_moved: clients(MoveState::NotMoved),
        }
    }
}

fn topics(records: &Records, sightings: &Sightings) -> BTreeMap<String, Topic> {
    let mut sizes = BTreeMap::<&str, usize>::new();
    let mirror = sightings.mirror.last().and_then(Option::as_ref);
    let mirrored = mirror.into_iter().flat_map(|it| it.partitions.keys());
    for place in mirrored.chain(records.history.stops().flat_map(|stop| stop.cuts.keys())) {
        let size = sizes.entry(&place.topic).or_default();
        *size = (place.partition.unsigned_abs() as usize + 1).max(*size);
    }
    for (name, size) in sightings.source.last().into_iter().flatten() {
        sizes.entry(name).or_insert(*size);
    }
    let topics = sizes.into_iter().map(|(name, partitions)| {
        let is_selected = records.settled.topics.matches(name);
        let wave = records.wave_of(name).filter(|_| is_selected).cloned();
        (name.to_owned(), Topic { wave, is_selected, partitions })
    });
    topics.collect()
}

pub struct Snapshot {
    pub facts: Facts,
    /// What the command is about: the whole migration, or one wave.
    pub subject: WaveStatus,
    /// Those that the command is about, in the playbook's order.
    pub waves: Vec<WaveStatus>,
    pub per_second: Option<u64>,
    pub seconds_left: Option<u64>,
    pub lags: Vec<(SystemTime, Option<i64>)>,
    pub message: String,
    next: Option<String>,
}

impl Snapshot {
    pub fn new(facts: Facts, trend: &Trend) -> Self {
        let job = facts.job();
        let chosen = job.wave.as_ref().and_then(|name| job.playbook.wave_named(name));
        let (share, mut shares) = (facts.share(job.wave.as_ref()), facts.shares());
        let subject = facts.conclude(chosen, &share);
        let waves = job.playbook.waves.iter().filter(|wave| job.covers(Some(&wave.name)));
        let waves =
            waves.map(|it| facts.conclude(Some(it), &shares.remove(&it.name).unwrap_or_default()));
        let waves = waves.collect();

        let pace = trend.pace().filter(|_| subject.lag.is_some());
        let State { phrase, next, .. } = State::of_job(job, &facts.records.history, &facts.running);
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

    /// Those that people are shown.
    pub fn own_steps(&self) -> impl Iterator<Item = StepStatus> {
        self.steps().filter(|step| !self.is_overview() || step.wave.is_none())
    }

    pub fn share(&self) -> Share<'_> {
        self.facts.share(self.subject.wave.as_ref())
    }

    /// Where the copy of this wave, or of all, is not simply all that the source had.
    pub fn warnings(&self, wave: Option<&String>) -> Vec<String> {
        let Some(mirror) = self.facts.sightings.mirror() else { return Vec::new() };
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
        let Facts { sightings, records, unreadable, .. } = &self.facts;
        matches!(self.subject.state, RunState::Finished | RunState::RolledBack)
            && unreadable.is_none()
            && sightings.mirror.current().is_some()
            && sightings.mirror.at >= Some(records.changed_at)
            && !self.subject.may_be_copying
    }

    pub fn event(&self) -> Event<'_> {
        Event::Status {
            state: self.subject.state,
            message: &self.message,
            lag: self.subject.lag,
            per_second: self.per_second,
            seconds_left: self.seconds_left,
            next: self.next.as_deref(),
            health: self.subject.health,
            problems: &self.subject.problems,
            waits_for: self.subject.waits_for.as_ref(),
        }
    }
}

fn describe_mirror(facts: &Facts, share: &Share<'_>) -> String {
    let Records { job, history, .. } = &*facts.records;
    let Some(mirror) = facts.sightings.mirror.current() else {
        return "The destination does not answer.".to_owned();
    };
    let mut parts = history.parts().filter(|(wave, _)| job.covers(wave.as_ref()));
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
    let Sightings { source_fences, destination_fences, .. } = &facts.sightings;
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
    sentences.join(" ")
}

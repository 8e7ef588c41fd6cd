//! What `status` has read and seen, before it concludes anything.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use ferry_wire::TopicPartition;
use ferry_wire::mirror::{MirrorState, MirroredPartition, PartitionMirroredBack};

use super::clients::ClientStatus;
use super::files::Files;
use super::observations::Observations;
use super::trend::Trend;
use crate::commands::job::Job;
use crate::finding::Finding;
use crate::journal::Running;
use crate::playbook::{Step, Wave, covers};
use crate::report::state::{self, State};
use crate::report::{PartitionStatus, Problem, StepStatus};

/// One mirrored partition.
pub struct Partition {
    pub status: PartitionStatus,
    pub state: MirrorState,
    pub is_stalled: bool,
}

impl Partition {
    fn new(topic_partition: &TopicPartition, copy: &MirroredPartition, trend: &Trend) -> Self {
        let status = PartitionStatus {
            topic: topic_partition.topic.to_string(),
            partition: topic_partition.partition,
            state: copy.state.to_string(),
            source_offset: copy.source_offset.known().map(|offset| offset.0),
            destination_offset: copy.destination_offset.known().map(|offset| offset.0),
            lag: copy.lag(),
            lag_ms: Some(copy.lag_ms).filter(|lag| *lag >= 0),
            error: copy.error_message.clone(),
        };
        Self { status, state: copy.state, is_stalled: trend.is_stalled(topic_partition) }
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

/// Returns `None` if nothing is being copied, or if any part of the sum is unknown.
pub fn total_lag(copies: &[&Partition]) -> Option<i64> {
    let lags = copies.iter().filter(|it| it.is_live()).map(|it| it.status.lag);
    lags.reduce(|sum, lag| Some(sum?.saturating_add(lag?))).flatten()
}

pub struct TopicStatus {
    pub wave: Option<String>,
    /// The playbook selects it.
    pub is_selected: bool,
    pub partitions: usize,
}

/// What the clusters have of one wave, or of all.
#[derive(Default)]
pub struct Share<'a> {
    /// The worst comes first.
    pub copies: Vec<&'a Partition>,
    pub clients: Vec<&'a ClientStatus>,
}

/// What was read and seen, before anything is concluded from it.
pub struct StatusFacts {
    pub at: SystemTime,
    pub files: Arc<Files>,
    /// Why the records may be out of date.
    pub unreadable: Option<Problem>,
    pub running: Running,
    pub observations: Observations,
    /// Every topic that a cluster or the journal has named, whether or not it is to move.
    pub topics: BTreeMap<String, TopicStatus>,
    /// The worst comes first.
    pub copies: Vec<Partition>,
}

impl StatusFacts {
    pub fn new(
        files: Arc<Files>,
        unreadable: Option<Problem>,
        running: Running,
        observations: Observations,
        trend: &Trend,
    ) -> Self {
        let mirrored = observations.mirror().into_iter().flat_map(|it| &it.partitions);
        let mut copies =
            Vec::from_iter(mirrored.map(|(partition, it)| Partition::new(partition, it, trend)));
        copies.sort_by_key(|copy| Reverse(copy.badness()));
        let topics = topics(&files, &observations);
        Self { at: SystemTime::now(), files, unreadable, running, observations, topics, copies }
    }

    pub fn job(&self) -> &Job {
        &self.files.job
    }

    pub fn wave_of(&self, topic: &str) -> Option<&String> {
        self.topics.get(topic)?.wave.as_ref()
    }

    pub fn waves_of<'a>(&self, topics: impl IntoIterator<Item = &'a String>) -> BTreeSet<&String> {
        topics.into_iter().filter_map(|topic| self.wave_of(topic)).collect()
    }

    /// Whether the topic moves with this wave or, with `None`, at all.
    pub fn has(&self, wave: Option<&String>, topic: &str) -> bool {
        let is_in_wave = |it: &TopicStatus| covers(wave, it.wave.as_ref());
        self.topics.get(topic).is_some_and(|it| it.is_selected && is_in_wave(it))
    }

    pub fn share(&self, wave: Option<&String>) -> Share<'_> {
        let has_any = |it: &&ClientStatus| it.topics.iter().any(|topic| self.has(wave, topic));
        Share {
            copies: self.copies.iter().filter(|it| self.has(wave, &it.status.topic)).collect(),
            clients: self.clients().filter(has_any).collect(),
        }
    }

    /// The share of every wave, in one pass.
    pub fn shares(&self) -> HashMap<&String, Share<'_>> {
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

    /// The partitions of this wave, or of all, that the brokers write back to the source.
    pub fn mirrored_back(
        &self,
        wave: Option<&String>,
    ) -> impl Iterator<Item = (&TopicPartition, &PartitionMirroredBack)> {
        let all = self.observations.mirror().into_iter().flat_map(|it| &it.back);
        all.filter(move |(partition, _)| wave.is_none() || self.has(wave, &partition.topic))
    }

    /// It is `None` if nothing is mirrored back, or if any part of the sum is unknown.
    pub fn lag_back(&self, wave: Option<&String>) -> Option<i64> {
        let lags = self.mirrored_back(wave).map(|(_, it)| it.lag());
        lags.reduce(|sum, lag| Some(sum?.saturating_add(lag?))).flatten()
    }

    fn clients(&self) -> impl Iterator<Item = &ClientStatus> {
        self.observations.clients.current().into_iter().flat_map(|it| &it.all)
    }

    /// What the latest account has found in the topics of this wave, or of all. It is `None` if
    /// there is no account, or none of this wave as it stands now.
    pub fn open_findings(&self, wave: Option<&String>) -> Option<Vec<&Finding>> {
        let moved = self.observations.moved.current()?;
        let is_covered = |wave: Option<&String>| {
            let cutover = self.files.history.part(wave);
            let cut = cutover.stopped_at.filter(|_| cutover.destination_fence.is_none());
            cut.is_some_and(|at| moved.waves.contains(&(wave.cloned(), at)))
        };
        let is_ours = |topic: &String| self.has(wave, topic) && is_covered(self.wave_of(topic));
        let open = moved.open.iter().filter(|it| it.topic.as_ref().is_some_and(is_ours));
        (wave.is_none() || is_covered(wave)).then(|| open.collect())
    }

    pub fn step(&self, step: &Step) -> StepStatus {
        let (state, message) = state::of_step(step, &self.files.history, &self.running);
        let wave = step.wave.clone();
        let message = message.map(str::to_owned);
        StepStatus { number: step.number, step: step.name, wave, state, message }
    }

    pub fn state(&self, wave: Option<&Wave>) -> State {
        let Files { job, history, .. } = &*self.files;
        match wave {
            Some(wave) => State::of_wave(wave, &job.playbook, history, &self.running),
            None => State::of_whole(&job.playbook, history, &self.running),
        }
    }
}

fn topics(files: &Files, observations: &Observations) -> BTreeMap<String, TopicStatus> {
    let mut sizes = BTreeMap::<&str, usize>::new();
    let mirror = observations.mirror.last().and_then(Option::as_ref);
    let mirrored = mirror.into_iter().flat_map(|it| it.partitions.keys());
    for partition in mirrored.chain(files.history.stops().flat_map(|stop| stop.cuts.keys())) {
        let size = sizes.entry(&partition.topic).or_default();
        *size = (partition.partition.unsigned_abs() as usize + 1).max(*size);
    }
    for (name, size) in observations.source.last().into_iter().flatten() {
        sizes.entry(name).or_insert(*size);
    }
    let topics = sizes.into_iter().map(|(name, partitions)| {
        let is_selected = files.settled.topics.matches(name);
        let wave = files.wave_of(name).filter(|_| is_selected).cloned();
        (name.to_owned(), TopicStatus { wave, is_selected, partitions })
    });
    topics.collect()
}

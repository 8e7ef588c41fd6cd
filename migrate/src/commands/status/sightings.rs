//! What the clusters last said, and when. Each question is put by itself, so that a cluster that
//! hangs holds up no other number.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferry_wire::TopicPartition;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::clients::{Client, Clients, waits_for_writers};
use super::moved::{self, AtRest, Moved};
use super::records::Records;
use super::trend::Trend;
use crate::clients::{Depth, Watcher};
use crate::commands::fences::{Expected, Gaps};
use crate::failure::{Failure, Result};
use crate::journal::Running;
use crate::migration::{Migration, Mirror};
use crate::report::words;
use crate::site::{Site, Topics};

const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
/// These looks cost the source, which may be old and busy, a list of all its topics.
const SOURCE_INTERVAL: Duration = Duration::from_secs(3);
const CLIENTS_INTERVAL: Duration = Duration::from_secs(10);
/// An account asks both clusters about every partition, config and group of its waves.
const ACCOUNT_INTERVAL: Duration = Duration::from_secs(60);
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(1500);
const CLIENTS_TIMEOUT: Duration = Duration::from_secs(10);
/// Beyond its interval. A look that takes longer counts as failed.
const MAX_AGE: Duration = Duration::from_secs(20);
const MAX_CLIENTS_AGE: Duration = Duration::from_secs(120);

/// The latest answer to one question.
pub struct Seen<T> {
    answer: Option<Arc<T>>,
    /// When the question that got it was put.
    pub at: Option<SystemTime>,
    /// Set unless that answer still holds.
    pub failure: Option<Failure>,
}

impl<T> Seen<T> {
    pub fn current(&self) -> Option<&T> {
        self.last().filter(|_| self.failure.is_none())
    }

    /// For names, which do not go stale as numbers do.
    pub fn last(&self) -> Option<&T> {
        self.answer.as_deref()
    }

    pub fn record(&mut self, asked: SystemTime, answer: Result<T>) {
        match answer {
            Ok(it) => *self = Self { answer: Some(Arc::new(it)), at: Some(asked), failure: None },
            Err(failure) => self.failure = Some(failure),
        }
    }

    fn expire(&mut self, max_age: Duration) {
        if self.at.is_some_and(|at| at + max_age < SystemTime::now()) {
            let message = format!("no answer for over {}", words::duration(max_age));
            self.failure.get_or_insert(Failure::unfinished(message));
        }
    }
}

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Self { answer: None, at: None, failure: None }
    }
}

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        Self { answer: self.answer.clone(), at: self.at, failure: self.failure.clone() }
    }
}

#[derive(Clone, Default)]
pub struct Sightings {
    /// All its topics, whichever the playbook selects. `None` if there is no such mirror.
    pub mirror: Seen<Option<Mirror>>,
    pub source: Seen<Topics>,
    pub source_fences: Seen<Gaps>,
    pub destination_fences: Seen<Gaps>,
    /// The destination's partitions that have no leader.
    pub leaderless: Seen<Vec<TopicPartition>>,
    pub clients: Seen<Clients>,
    pub moved: Seen<Moved>,
}

impl Sightings {
    pub fn mirror(&self) -> Option<&Mirror> {
        self.mirror.current()?.as_ref()
    }
}

/// Puts the questions, and keeps the answers.
pub struct Observer {
    records: Mutex<Arc<Records>>,
    sightings: Mutex<Sightings>,
    pub trend: Mutex<Trend>,
}

impl Observer {
    pub fn new(records: Arc<Records>) -> Self {
        Self { records: Mutex::new(records), sightings: Mutex::default(), trend: Mutex::default() }
    }

    pub fn go_by(&self, records: &Arc<Records>) {
        *self.records.lock() = records.clone();
    }

    pub fn sightings(&self) -> Sightings {
        self.sightings.lock().clone()
    }

    /// Gives up on the answers that no newer one has followed in time.
    pub fn expire(&self) {
        let sightings = &mut *self.sightings.lock();
        sightings.mirror.expire(MIRROR_INTERVAL + MAX_AGE);
        sightings.source.expire(SOURCE_INTERVAL + MAX_AGE);
        sightings.source_fences.expire(SOURCE_INTERVAL + MAX_AGE);
        sightings.destination_fences.expire(SOURCE_INTERVAL + MAX_AGE);
        sightings.leaderless.expire(SOURCE_INTERVAL + MAX_AGE);
        sightings.clients.expire(MAX_CLIENTS_AGE);
        sightings.moved.expire(ACCOUNT_INTERVAL + MAX_CLIENTS_AGE);
    }

    /// At all but the clients, which take longer.
    pub async fn look(&self, migration: &Migration<'_>) {
        tokio::join!(
            self.look_at_mirror(migration),
            self.look_at_source(&migration.source),
            self.look_at_destination(&migration.destination)
        );
    }

    /// To follow a first [`Self::look`].
    pub async fn keep_looking(&self, migration: &Migration<'_>) -> Infallible {
        let Migration { source, destination, .. } = migration;
        let own = apart(migration);
        let accounts = async {
            loop {
                let waves = self.look_at_moved(&own).await;
                let has_failed = self.sightings().moved.failure.is_some();
                let due =
                    Instant::now() + if has_failed { CLIENTS_INTERVAL } else { ACCOUNT_INTERVAL };
                while Instant::now() < due && self.at_rest().1 == waves {
                    sleep(MIRROR_INTERVAL).await;
                }
            }
        };
        let clients = async {
            let mut watcher = Watcher::new(&own, Depth::BRIEF);
            loop {
                self.look_at_clients(&mut watcher).await;
                sleep(CLIENTS_INTERVAL).await;
            }
        };
        tokio::select! {
            never = every(MIRROR_INTERVAL, || self.look_at_mirror(migration)) => never,
            never = every(SOURCE_INTERVAL, || self.look_at_source(source)) => never,
            never = every(SOURCE_INTERVAL, || self.look_at_destination(destination)) => never,
            never = clients => never,
            never = accounts => never,
        }
    }

    /// For a command that ends.
    pub async fn look_at_teams_once(&self, migration: &Migration<'_>) {
        let own = apart(migration);
        let mut watcher = Watcher::new(&own, Depth::BRIEF);
        tokio::join!(self.look_at_clients_once(&mut watcher), self.look_at_moved(&own));
    }

    /// Returns the waves that it has looked at.
    async fn look_at_moved(&self, migration: &Migration<'_>) -> AtRest {
        let (asked, (records, waves)) = (SystemTime::now(), self.at_rest());
        let moved = Box::pin(Moved::look(migration, &records, waves.clone())).await;
        self.sightings.lock().moved.record(asked, moved);
        waves
    }

    fn at_rest(&self) -> (Arc<Records>, AtRest) {
        let records = self.records.lock().clone();
        let waves = moved::at_rest(&records, &Running::look(&records.job.state_dir));
        (records, waves)
    }

    /// Only a second look shows who writes, so it takes one where that matters.
    async fn look_at_clients_once(&self, watcher: &mut Watcher) {
        self.look_at_clients(watcher).await;
        let (records, clients) = (self.begin().0, self.sightings().clients);
        let Some(clients) = clients.current() else { return };
        let mut steps = records.job.steps();
        let may_be_held = steps.any(|step| {
            let is_open = records.history.attempt_at(step).is_some()
                || records.history.failure_at(step).is_some();
            is_open && waits_for_writers(&step.action)
        });
        if may_be_held || clients.all.iter().any(Client::may_be_at_work) {
            sleep(SECOND_LOOK_AFTER).await;
            self.look_at_clients(watcher).await;
        }
    }

    async fn look_at_clients(&self, watcher: &mut Watcher) {
        let (records, asked) = self.begin();
        let clients = Clients::look(watcher, &records).await;
        self.sightings.lock().clients.record(asked, clients);
    }

    async fn look_at_mirror(&self, migration: &Migration<'_>) {
        let (records, asked) = self.begin();
        let mirror = async {
            migration.identify(&records.history, false).await?;
            migration.mirror_of(|topic| migration.whole.topics.matches(topic)).await
        };
        let mirror = mirror.await;
        let is_ours = |topic: &str| {
            records.job.wave.is_none() || records.wave_of(topic) == records.job.wave.as_ref()
        };
        self.trend.lock().add(asked, mirror.as_ref().ok().and_then(Option::as_ref), is_ours);
        self.sightings.lock().mirror.record(asked, mirror);
    }

    async fn look_at_source(&self, source: &Site) {
        let (records, asked) = self.begin();
        let topics = async {
            source.pinned_id(&records.history).await?;
            let topics = source.survey().await?.0.topics.into_iter();
            Ok(topics.map(|(name, topic)| (name, topic.partitions.len())).collect())
        };
        let topics = topics.await;
        let failure = topics.as_ref().err().cloned();
        self.sightings.lock().source.record(asked, topics);
        let gaps = match failure {
            Some(failure) => Err(failure),
            None => self.gaps(source).await,
        };
        self.sightings.lock().source_fences.record(asked, gaps);
    }

    async fn look_at_destination(&self, destination: &Site) {
        let asked = SystemTime::now();
        let (gaps, surveyed) = tokio::join!(self.gaps(destination), destination.survey());
        let leaderless = surveyed.map(|(metadata, _)| {
            let places = metadata.topics.keys().flat_map(|topic| metadata.partitions_of(topic));
            places
                .filter(|it| metadata.partition(it).is_some_and(|it| it.leader.is_none()))
                .collect()
        });
        let mut sightings = self.sightings.lock();
        sightings.destination_fences.record(asked, gaps);
        sightings.leaderless.record(asked, leaderless);
    }

    async fn gaps(&self, site: &Site) -> Result<Gaps> {
        let records = self.records.lock().clone();
        let (history, running) = (&records.history, Running::look(&records.job.state_dir));
        // The journal is ahead of the cluster while a fence is raised, and behind it while one is lifted.
        let is_changing = |wave: Option<&String>| {
            let attempt =
                history.part(wave).progress.attempt.as_ref().filter(|it| it.failure.is_none());
            running.has(wave)
                && attempt.is_none_or(|it| ["fence_source", "unfence_source"].contains(&&*it.step))
        };
        Expected::on(site.side, history, |wave| !is_changing(wave)).gaps(site).await
    }

    fn begin(&self) -> (Arc<Records>, SystemTime) {
        (self.records.lock().clone(), SystemTime::now())
    }
}

/// It has connections of its own, so that no quick question waits in line behind a slow one.
fn apart<'a>(migration: &Migration<'a>) -> Migration<'a> {
    let mut own = Migration::new(migration.whole, migration.report);
    own.source = own.source.impatient(CLIENTS_TIMEOUT);
    own.destination = own.destination.impatient(CLIENTS_TIMEOUT);
    own
}

async fn every<F: Future<Output = ()>>(interval: Duration, look: impl Fn() -> F) -> Infallible {
    loop {
        sleep(interval).await;
        look().await;
    }
}

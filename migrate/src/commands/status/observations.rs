//! What the clusters last said, and when. Each request is made by itself, so that a cluster that
//! hangs holds up no other number.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferry_wire::TopicPartition;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::clients::{ClientStatus, Clients, waits_for_writers};
use super::files::Files;
use super::moved::{self, AtRest, Moved};
use super::trend::Trend;
use crate::clusters::clients::{Depth, Watcher};
use crate::clusters::fence::{ExpectedFences, Gaps};
use crate::clusters::{Cluster, Migration};
use crate::failure::{Failure, Result};
use crate::journal::Running;
use crate::judge::{Mirror, Topics};
use crate::words;

const MIRROR_INTERVAL: Duration = Duration::from_secs(1);
/// These looks cost the source, which may be old and busy, a list of all its topics.
const SOURCE_INTERVAL: Duration = Duration::from_secs(3);
const CLIENTS_INTERVAL: Duration = Duration::from_secs(10);
/// An account asks both clusters about every partition, config and group of its waves.
const ACCOUNT_INTERVAL: Duration = Duration::from_secs(60);
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(1500);
const CLIENTS_TIMEOUT: Duration = Duration::from_secs(10);
/// An answer may be this much older than its interval. A look that takes longer counts as failed.
const MAX_AGE: Duration = Duration::from_secs(20);
const MAX_CLIENTS_AGE: Duration = Duration::from_secs(120);

/// The latest answer to one request.
pub struct LatestAnswer<T> {
    answer: Option<Arc<T>>,
    /// When the request that got it was sent.
    pub at: Option<SystemTime>,
    /// It is set unless that answer still holds.
    pub failure: Option<Failure>,
}

impl<T> LatestAnswer<T> {
    pub fn current(&self) -> Option<&T> {
        self.last().filter(|_| self.failure.is_none())
    }

    /// Returns the last answer however old it is. That will do for names, which do not go stale as
    /// numbers do.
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

impl<T> Default for LatestAnswer<T> {
    fn default() -> Self {
        Self { answer: None, at: None, failure: None }
    }
}

impl<T> Clone for LatestAnswer<T> {
    fn clone(&self) -> Self {
        Self { answer: self.answer.clone(), at: self.at, failure: self.failure.clone() }
    }
}

#[derive(Clone, Default)]
pub struct Observations {
    /// The mirror has all its topics here, whichever the playbook selects. It is `None` if there is
    /// no such mirror.
    pub mirror: LatestAnswer<Option<Mirror>>,
    pub source: LatestAnswer<Topics>,
    pub source_fences: LatestAnswer<Gaps>,
    pub destination_fences: LatestAnswer<Gaps>,
    /// The destination's partitions that have no leader.
    pub leaderless: LatestAnswer<Vec<TopicPartition>>,
    pub clients: LatestAnswer<Clients>,
    pub moved: LatestAnswer<Moved>,
}

impl Observations {
    pub fn mirror(&self) -> Option<&Mirror> {
        self.mirror.current()?.as_ref()
    }
}

/// Makes the requests, and keeps the answers.
pub struct Poller {
    files: Mutex<Arc<Files>>,
    observations: Mutex<Observations>,
    pub trend: Mutex<Trend>,
}

impl Poller {
    pub fn new(files: Arc<Files>) -> Self {
        Self { files: Mutex::new(files), observations: Mutex::default(), trend: Mutex::default() }
    }

    pub fn go_by(&self, files: &Arc<Files>) {
        *self.files.lock() = files.clone();
    }

    pub fn observations(&self) -> Observations {
        self.observations.lock().clone()
    }

    /// Gives up on the answers that no newer one has followed in time.
    pub fn expire(&self) {
        let observations = &mut *self.observations.lock();
        observations.mirror.expire(MIRROR_INTERVAL + MAX_AGE);
        observations.source.expire(SOURCE_INTERVAL + MAX_AGE);
        observations.source_fences.expire(SOURCE_INTERVAL + MAX_AGE);
        observations.destination_fences.expire(SOURCE_INTERVAL + MAX_AGE);
        observations.leaderless.expire(SOURCE_INTERVAL + MAX_AGE);
        observations.clients.expire(MAX_CLIENTS_AGE);
        observations.moved.expire(ACCOUNT_INTERVAL + MAX_CLIENTS_AGE);
    }

    /// Looks at all but the clients, which take longer.
    pub async fn look(&self, migration: &Migration<'_>) {
        tokio::join!(
            self.look_at_mirror(migration),
            self.look_at_source(&migration.source),
            self.look_at_destination(&migration.destination)
        );
    }

    /// Goes on looking after a first [`Self::look`].
    pub async fn keep_looking(&self, migration: &Migration<'_>) -> Infallible {
        let Migration { source, destination, .. } = migration;
        let own = apart(migration);
        let accounts = async {
            loop {
                let waves = self.look_at_moved(&own).await;
                let has_failed = self.observations().moved.failure.is_some();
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

    /// Looks once at the clients and at the waves that have moved.
    pub async fn look_at_teams_once(&self, migration: &Migration<'_>) {
        let own = apart(migration);
        let mut watcher = Watcher::new(&own, Depth::BRIEF);
        tokio::join!(self.look_at_clients_once(&mut watcher), self.look_at_moved(&own));
    }

    /// Returns the waves that it has looked at.
    async fn look_at_moved(&self, migration: &Migration<'_>) -> AtRest {
        let asked = SystemTime::now();
        let (files, waves) = self.at_rest();
        let moved = Box::pin(Moved::look(migration, &files, waves.clone())).await;
        self.observations.lock().moved.record(asked, moved);
        waves
    }

    fn at_rest(&self) -> (Arc<Files>, AtRest) {
        let files = self.files.lock().clone();
        let waves = moved::at_rest(&files, &Running::look(&files.job.state_dir));
        (files, waves)
    }

    /// Only a second look shows who writes, so it takes one where that matters.
    async fn look_at_clients_once(&self, watcher: &mut Watcher) {
        self.look_at_clients(watcher).await;
        let files = self.begin().0;
        let clients = self.observations().clients;
        let Some(clients) = clients.current() else { return };
        let mut steps = files.job.steps();
        let may_be_held = steps.any(|step| {
            let is_open = files.history.attempt_at(step).is_some()
                || files.history.failure_at(step).is_some();
            is_open && waits_for_writers(&step.action)
        });
        if may_be_held || clients.all.iter().any(ClientStatus::may_be_at_work) {
            sleep(SECOND_LOOK_AFTER).await;
            self.look_at_clients(watcher).await;
        }
    }

    async fn look_at_clients(&self, watcher: &mut Watcher) {
        let (files, asked) = self.begin();
        let clients = Clients::look(watcher, &files).await;
        self.observations.lock().clients.record(asked, clients);
    }

    async fn look_at_mirror(&self, migration: &Migration<'_>) {
        let (files, asked) = self.begin();
        let mirror = async {
            migration.identify(&files.history, false).await?;
            migration.mirror_of(|topic| migration.whole.topics.matches(topic)).await
        };
        let mirror = mirror.await;
        let is_ours = |topic: &str| files.job.covers(files.wave_of(topic));
        self.trend.lock().add(asked, mirror.as_ref().ok().and_then(Option::as_ref), is_ours);
        self.observations.lock().mirror.record(asked, mirror);
    }

    async fn look_at_source(&self, source: &Cluster) {
        let (files, asked) = self.begin();
        let topics = async {
            source.pinned_id(&files.history).await?;
            let topics = source.metadata_with_errors().await?.0.topics.into_iter();
            Ok(topics.map(|(name, topic)| (name, topic.partitions.len())).collect())
        };
        let topics = topics.await;
        let failure = topics.as_ref().err().cloned();
        self.observations.lock().source.record(asked, topics);
        let gaps = match failure {
            Some(failure) => Err(failure),
            None => self.gaps(source).await,
        };
        self.observations.lock().source_fences.record(asked, gaps);
    }

    async fn look_at_destination(&self, destination: &Cluster) {
        let asked = SystemTime::now();
        let (gaps, surveyed) =
            tokio::join!(self.gaps(destination), destination.metadata_with_errors());
        let leaderless = surveyed.map(|(metadata, _)| {
            let partitions = metadata.topics.keys().flat_map(|topic| metadata.partitions_of(topic));
            partitions
                .filter(|it| metadata.partition(it).is_some_and(|it| it.leader.is_none()))
                .collect()
        });
        let mut observations = self.observations.lock();
        observations.destination_fences.record(asked, gaps);
        observations.leaderless.record(asked, leaderless);
    }

    async fn gaps(&self, cluster: &Cluster) -> Result<Gaps> {
        let files = self.files.lock().clone();
        let history = &files.history;
        let running = Running::look(&files.job.state_dir);
        // The journal is ahead of the cluster while a fence is raised, and behind it while one is
        // lifted.
        let is_changing = |wave: Option<&String>| {
            let attempt =
                history.part(wave).progress.attempt.as_ref().filter(|it| it.failure.is_none());
            running.has(wave)
                && attempt.is_none_or(|it| ["fence_source", "unfence_source"].contains(&&*it.step))
        };
        ExpectedFences::on(cluster.side, history, |wave| !is_changing(wave)).gaps(cluster).await
    }

    fn begin(&self) -> (Arc<Files>, SystemTime) {
        (self.files.lock().clone(), SystemTime::now())
    }
}

/// It has connections of its own, so that no quick request waits in line behind a slow one.
fn apart<'a>(migration: &Migration<'a>) -> Migration<'a> {
    let mut own = Migration::new(migration.whole, migration.reporter);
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

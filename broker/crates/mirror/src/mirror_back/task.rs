//! Replays one partition for as long as one leadership lasts.

use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Cluster};
use ferry_wire::Offset;
use ferry_wire::mirror::PartitionMirroredBack;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::local_log::LocalLog;
use super::target::Target;
use crate::replay::{Divergence, Logs, Replay, ReplayError, SETTLING_TIME};

/// A partition with a backlog lets the others have its client after this long.
const TURN: Duration = Duration::from_millis(500);
/// An open transaction here can keep that marker from becoming stable, and is awaited this long.
const CLOSING_TIME: Duration = Duration::from_secs(30);

pub(super) struct PartitionTask {
    pub target: Arc<Target>,
    pub log: LocalLog,
    /// It is `None` if the partition was made after the stop.
    cut: Option<Offset>,
    state: Mutex<State>,
    doubted: Notify,
    ended: CancellationToken,
}

#[derive(Default)]
struct State {
    /// The source's log end, once it is known.
    next: Option<Offset>,
    /// The source has all that is stable here, and no request is on its way.
    is_resting: bool,
    /// It is cleared by the next write, or once there is nothing to write.
    error: Option<ReplayError>,
}

impl PartitionTask {
    pub fn new(target: Arc<Target>, log: LocalLog, cut: Option<Offset>) -> Self {
        let (state, doubted, ended) = Default::default();
        Self { target, log, cut, state, doubted, ended }
    }

    /// A request that is on its way is awaited, since whoever goes on must know its outcome.
    pub fn end(&self) {
        self.ended.cancel();
    }

    pub fn resting_at(&self) -> Option<Offset> {
        let state = self.state.lock();
        state.next.filter(|_| state.is_resting)
    }

    /// Has the task look at the source's log again.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    pub fn describe(&self) -> PartitionMirroredBack {
        let stable = self.log.partition().map(|it| it.reader().offsets().last_stable);
        let state = self.state.lock();
        PartitionMirroredBack {
            source_offset: state.next.unwrap_or(Offset::NONE),
            destination_offset: stable.unwrap_or(Offset::NONE),
            error_message: state.error.as_ref().map(|error| match error {
                ReplayError::Diverged(Divergence { what, .. }) => what.clone(),
                error => error.to_string(),
            }),
            diverged_at: match &state.error {
                Some(ReplayError::Diverged(it)) => it.offset,
                _ => Offset::NONE,
            },
            ..PartitionMirroredBack::unknown(&self.log.name.topic, self.log.name.partition)
        }
    }

    pub async fn run(&self) {
        let name = &self.log.name;
        // An earlier leader's marker, or one whose answer was lost, lands in this time.
        while self.ended.run_until_cancelled(sleep(SETTLING_TIME)).await.is_some() {
            let Err(error) = self.replay().await else { return };
            let has_diverged = matches!(error, ReplayError::Diverged(_));
            let earlier = self.state.lock().error.replace(error.clone());
            if earlier.is_none_or(|it| it.to_string() != error.to_string()) {
                tracing::warn!(partition = %name, has_diverged, "cannot mirror back: {error}");
            }
            if has_diverged {
                while let Err(error) =
                    Replay::abandon(&self.logs(&self.target.source.cluster)).await
                {
                    tracing::debug!(partition = %name, "cannot end the replay's transaction: {error}");
                    if self.ended.run_until_cancelled(sleep(SETTLING_TIME)).await.is_none() {
                        return;
                    }
                }
                self.ended.cancelled().await;
            }
        }
    }

    fn logs<'a>(&'a self, source: &'a Cluster) -> Logs<'a, LocalLog> {
        Logs {
            source,
            partition: &self.log.name,
            destination: &self.log,
            cut: self.cut.unwrap_or(Offset(0)),
        }
    }

    /// Returns once the task is ended.
    async fn replay(&self) -> Result<(), ReplayError> {
        let partition = self.log.partition().map_err(ReplayError::Destination)?;
        let mut known = None;
        loop {
            let Some(mut replay) = known.take() else {
                match self.ended.run_until_cancelled(self.resume()).await {
                    Some(resumed) => known = Some(resumed?),
                    None => return Ok(()),
                }
                continue;
            };
            let changed = partition.changed();
            let stable = partition.reader().offsets().last_stable;
            self.state.lock().next = Some(replay.next());
            if replay.next() < stable {
                let Some(client) = self.ended.run_until_cancelled(self.target.client()).await
                else {
                    return self.close_transaction(replay).await;
                };
                self.target.open(&self.log.name.topic).await.map_err(ReplayError::Source)?;
                let began = Instant::now();
                let goes_on = |next| {
                    *self.state.lock() = State { next: Some(next), ..State::default() };
                    began.elapsed() < TURN && !self.ended.is_cancelled()
                };
                replay.advance(&self.logs(&client), stable, goes_on).await?;
                known = Some(replay);
                continue;
            }
            *self.state.lock() = State { next: Some(replay.next()), is_resting: true, error: None };
            tokio::select! {
                biased;
                () = self.ended.cancelled() => return self.close_transaction(replay).await,
                () = self.doubted.notified() => {}
                () = changed => known = Some(replay),
            }
            self.state.lock().is_resting = false;
        }
    }

    /// Goes on to the marker of the aborted records that it has written, or they would hold up the
    /// source's readers for good.
    async fn close_transaction(&self, mut replay: Replay) -> Result<(), ReplayError> {
        let deadline = Instant::now() + CLOSING_TIME;
        while replay.has_open_transaction() {
            let partition = self.log.partition().map_err(ReplayError::Destination)?;
            let changed = partition.changed();
            let stable = partition.reader().offsets().last_stable;
            if Instant::now() >= deadline {
                return Err(ReplayError::Unsettled("it ends within aborted records".into()));
            } else if replay.next() < stable {
                replay.advance(&self.logs(&*self.target.client().await), stable, |_| false).await?;
            } else {
                _ = timeout_at(deadline, changed).await;
            }
        }
        Ok(())
    }

    async fn resume(&self) -> Result<Replay, ReplayError> {
        let (source, name) = (&self.target.source, &self.log.name);
        let client = self.target.client().await;
        // Another cluster may answer at the source's address by now.
        let surveyed = source.survey(Some(&[])).await;
        surveyed.map_err(|failure| ReplayError::Unsettled(failure.message))?;
        let image = source.channel.metadata.image();
        if let Some(topic) = image.topic(&name.topic).filter(|_| self.cut.is_none()) {
            let back =
                image.mirror(&source.mirror).map(|it| &it.back.topics[..]).unwrap_or_default();
            if topic.mirror.is_none() && back.iter().any(|it| **it == *name.topic) {
                let what = "the destination's topic was deleted and made again".to_owned();
                return Err(ReplayError::Diverged(Divergence { offset: Offset(0), what }));
            }
            let is_there =
                |error: &ClientError| error.kind() == Some(ResponseError::TopicAlreadyExists);
            match self.target.grow(topic, name.partition).await {
                Err(error) if !is_there(&error) => return Err(ReplayError::Source(error)),
                _ => {}
            }
        }
        Replay::resume(&self.logs(&client), Instant::now()).await
    }
}

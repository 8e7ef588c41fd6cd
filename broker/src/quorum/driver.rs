//! The one owner of the quorum's state and disk. It takes turns on a blocking thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use ferry_cluster::{LoadedMetadata, QuorumLeader, not_controller};
use ferry_env::{Lifetime, Restart, blocking, clock};
use ferry_metadata::ClusterImage;
use ferry_raft::{Input, LogView, Message, Quorum, QuorumId, Ready, ReplyTo, VoterSet};
use ferry_storage::{Folder, Occupancy};
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::event::{Answer, AppendOutcome, ImageSubscription, QuorumEvent};
use super::images::Images;
use super::links::{SECOND_QUORUM, VoterLinks};
use super::log::{DiskError, MetadataLog, io_error_in};
use super::replay::{Replayer, SnapshotJob};
use crate::config::QuorumSettings;

const MAX_EVENTS_PER_TURN: usize = 256;

/// The broker's subscription to the images. It goes from `Absent` by way of `Waiting` to
/// `Following`.
#[derive(Default)]
pub(super) enum ImageSubscriber {
    #[default]
    Absent,
    /// The subscriber waits until the image has caught up with the leader.
    Waiting(oneshot::Sender<ImageSubscription>),
    Following(Arc<Images>),
}

pub(super) struct QuorumDriver {
    pub id: NodeId,
    pub settings: QuorumSettings,
    pub quorum: Quorum,
    pub disk: MetadataLog,
    pub replayer: Replayer,
    pub links: VoterLinks,
    pub leader: watch::Sender<QuorumLeader>,
    pub committed: watch::Sender<Arc<ClusterImage>>,
    pub voters: watch::Sender<VoterSet>,
    pub waiters: Waiters,
    /// The folder that holds the log.
    pub folder: Arc<Folder>,
    pub _occupancy: Occupancy,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// The requests that await a response. The fetches that the quorum holds bound their number.
    requests: BTreeMap<ReplyTo, Answer>,
    requests_seen: u64,
    /// The other quorum whose request was last refused, and logged.
    last_stranger: Option<QuorumId>,
    /// The epoch and the end of the one append that has yet to commit.
    append: Option<(LeaderEpoch, Offset, AppendOutcome)>,
    subscriber: ImageSubscriber,
}

/// What, besides an event, calls for the next turn.
struct NextWork {
    deadline: Instant,
    snapshot: Option<SnapshotJob>,
}

pub(super) async fn run(
    driver: Arc<Mutex<Option<QuorumDriver>>>,
    (sender, mut inbox): (mpsc::Sender<QuorumEvent>, mpsc::Receiver<QuorumEvent>),
    lifetime: Arc<Lifetime>,
) {
    let mut events = Vec::new();
    let Some(folder) = driver.lock().as_ref().map(|driver| driver.folder.clone()) else { return };
    loop {
        let (driver, taken) = (driver.clone(), std::mem::take(&mut events));
        let next = match blocking(move || Some(driver.lock().as_mut()?.turn(taken))).await {
            Some(Ok(next)) => next,
            Some(Err(cause)) => {
                let message = format!("the metadata log failed: {cause:#}");
                if let Some(error) = io_error_in(&cause) {
                    folder.fail(error);
                } else if !cause.is::<DiskError>() && !cause.is::<super::Damage>() {
                    return lifetime.fail(message);
                }
                return lifetime.fail_and(Restart::Always, message);
            }
            None => return,
        };
        if let Some(job) = next.snapshot {
            let sender = sender.clone();
            lifetime.spawn(async move {
                let _ =
                    sender.send(QuorumEvent::SnapshotWritten(blocking(|| job.run()).await)).await;
            });
        }

        tokio::select! {
            biased;
            _ = inbox.recv_many(&mut events, MAX_EVENTS_PER_TURN) => {}
            () = std::future::ready(()), if next.deadline <= clock::instant() => {}
            () = tokio::time::sleep_until(next.deadline.into()) => {}
        }
    }
}

impl QuorumDriver {
    fn turn(&mut self, events: Vec<QuorumEvent>) -> anyhow::Result<NextWork> {
        for event in events {
            self.handle(event)?;
        }
        while self.step(Input::Tick)? {}
        assert!(
            self.quorum.high_watermark() <= self.disk.end().offset,
            "the quorum's high watermark has passed its log"
        );
        let mut next = NextWork { deadline: self.quorum.next_deadline(), snapshot: None };
        if self.has_more_to_replay() {
            self.replay()?;
        }
        if self.has_more_to_replay() {
            next.deadline = clock::instant();
        }
        self.publish_voters();
        self.publish_leader();
        self.answer_append();
        self.answer_subscriber();
        if self.replayed() <= self.quorum.high_watermark() {
            next.snapshot = self.replayer.due_snapshot(&self.disk, &self.settings);
        }
        Ok(next)
    }

    fn handle(&mut self, event: QuorumEvent) -> anyhow::Result<()> {
        match event {
            QuorumEvent::Input(input) => drop(self.step(input)?),
            QuorumEvent::Request(_, Some(theirs), response)
                if self.disk.voters().quorum_id().is_some_and(|ours| ours != theirs) =>
            {
                if self.waiters.last_stranger.replace(theirs) != Some(theirs) {
                    tracing::error!("a node that calls this one {SECOND_QUORUM}");
                }
                drop(response.send(Err(ResponseError::InconsistentTopicId)));
            }
            QuorumEvent::Request(request, _, response) => {
                self.waiters.requests_seen += 1;
                let reply_to = ReplyTo(self.waiters.requests_seen);
                self.waiters.requests.insert(reply_to, response);
                self.step(Input::Request(reply_to, request))?;
            }
            QuorumEvent::Describe(reply) => {
                drop(reply.send(self.quorum.describe(&self.disk, clock::now())))
            }
            QuorumEvent::Append { epoch, base, values, outcome } => {
                let ready = self.quorum.append((epoch, base), values, &self.disk, clock::now());
                self.append(ready.ok_or_else(not_controller), outcome)?;
            }
            QuorumEvent::ChangeVoters(change, outcome) => {
                let ready = self.quorum.change_voters(change, &self.disk, clock::now());
                self.append(ready, outcome)?;
            }
            QuorumEvent::Subscribe(reply) => {
                self.waiters.subscriber = ImageSubscriber::Waiting(reply)
            }
            QuorumEvent::SnapshotWritten(written) => {
                self.replayer.snapshot_ended(written.is_ok());
                match written {
                    Ok((id, size)) => self.disk.adopt_snapshot(id, size)?,
                    Err(error) => tracing::warn!("cannot write a metadata snapshot: {error}"),
                }
            }
        }
        Ok(())
    }

    /// Returns whether the step did anything.
    fn step(&mut self, input: Input) -> anyhow::Result<bool> {
        let was_catching_up = self.quorum.is_catching_up();
        let ready = self.quorum.step(input, &self.disk, clock::now())?;
        let busy = !ready.is_empty();
        for message in ready.persist(&mut self.disk)? {
            match message {
                Message::Request { to, id, request } => {
                    self.links.send(&self.quorum, self.disk.voters().quorum_id(), to, id, request)
                }
                Message::Response(reply_to, response) => {
                    if let Some(asker) = self.waiters.requests.remove(&reply_to) {
                        let _ = asker.send(Ok(response));
                    }
                }
            }
        }
        if was_catching_up && !self.quorum.is_catching_up() && self.quorum.is_voter() {
            tracing::info!("this controller takes part in elections from now on");
        }
        Ok(busy)
    }

    /// Stores what the leader has added, and keeps `outcome` until that has committed.
    fn append(
        &mut self,
        ready: Result<Ready, ApiError>,
        outcome: AppendOutcome,
    ) -> anyhow::Result<()> {
        match ready.map(|ready| ready.persist(&mut self.disk)) {
            Err(refusal) => drop(outcome.send(Err(refusal))),
            // With other voters the node stops instead, so that one with room on its disk takes over.
            Ok(Err(DiskError::NotWritten(error @ ferry_log::LogError::Io(_))))
                if self.quorum.is_sole_voter() =>
            {
                drop(outcome.send(Err(error.into())));
            }
            Ok(persisted) => {
                persisted?;
                self.waiters.append = Some((self.quorum.epoch(), self.disk.end().offset, outcome));
            }
        }
        Ok(())
    }

    fn replay(&mut self) -> anyhow::Result<()> {
        self.replayer.advance(&self.disk, self.quorum.high_watermark())?;
        let image = &self.replayer.image;
        self.committed.send_replace(Arc::new(image.clone()));
        if let ImageSubscriber::Following(images) = &self.waiters.subscriber {
            images.push(image.clone(), !self.replayer.deleted_topics.is_empty());
            self.replayer.deleted_topics.clear();
        }
        Ok(())
    }

    fn publish_voters(&self) {
        let voters = self.quorum.voters();
        if *self.voters.borrow() != *voters {
            let ids = Vec::from_iter(voters.ids().iter().map(NodeId::to_string));
            tracing::info!("the quorum's voters are {}", ids.join(", "));
            self.voters.send_replace(voters.clone());
        }
    }

    fn publish_leader(&self) {
        let (id, epoch) = (self.quorum.leader(), self.quorum.epoch());
        assert!(self.leader.borrow().epoch <= epoch, "the quorum's epoch has fallen");
        let address = id.and_then(|id| self.links.address(&self.quorum, id));
        self.leader.send_if_modified(|known| {
            let has_whole_log = (known.active && known.epoch == epoch)
                || (self.is_caught_up() && self.replayed() == self.disk.end().offset);
            let active = self.leads_in(epoch) && has_whole_log;
            let caught_up = known.caught_up || self.is_caught_up();
            let new = QuorumLeader {
                id,
                address: address.map(|it| it.to_string()),
                epoch,
                active,
                caught_up,
            };
            match id {
                _ if (id, epoch) == (known.id, known.epoch) => {}
                Some(id) => tracing::info!(epoch = epoch.0, "node {id} leads the quorum"),
                None if known.id.is_some() => tracing::info!("the quorum has no known leader"),
                None => {}
            }
            std::mem::replace(known, new) != *known
        });
    }

    fn answer_append(&mut self) {
        let Some((epoch, end, outcome)) = self.waiters.append.take() else { return };
        // A leader that has removed itself resigns at the commit, and stays in its epoch for a while.
        if self.quorum.epoch() == epoch && self.replayed() >= end {
            let _ = outcome.send(Ok(()));
        } else if !self.leads_in(epoch) {
            let message =
                "The controller lost its leadership; the change may or may not take effect.";
            let _ = outcome.send(Err(ApiError::new(ResponseError::NotController, message)));
        } else {
            self.waiters.append = Some((epoch, end, outcome));
        }
    }

    fn answer_subscriber(&mut self) {
        self.waiters.subscriber = match std::mem::take(&mut self.waiters.subscriber) {
            ImageSubscriber::Waiting(reply) if self.is_caught_up() => {
                let images = Arc::new(Images::default());
                let deleted_topics = std::mem::take(&mut self.replayer.deleted_topics);
                let loaded = LoadedMetadata { image: self.replayer.image.clone(), deleted_topics };
                let _ = reply.send((loaded, images.clone()));
                ImageSubscriber::Following(images)
            }
            unchanged => unchanged,
        };
    }

    fn leads_in(&self, epoch: LeaderEpoch) -> bool {
        self.quorum.leader() == Some(self.id) && self.quorum.epoch() == epoch
    }

    fn replayed(&self) -> Offset {
        self.replayer.image.end_offset()
    }

    fn has_more_to_replay(&self) -> bool {
        self.replayed() < self.quorum.high_watermark()
    }

    fn is_caught_up(&self) -> bool {
        self.quorum.leaders_high_watermark().is_some_and(|end| self.replayed() >= end)
    }
}

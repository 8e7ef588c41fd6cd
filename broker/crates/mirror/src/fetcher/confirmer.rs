//! Tells one broker of a source how much of its partitions a synchronous mirror's ISRs have.
//!
//! The next fetch cannot say it: it leaves before the followers have the records, and then waits
//! for more. So confirmations have a connection of their own, and none waits for the one before.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{ClientError, Connection};
use ferry_env::clock;
use ferry_wire::synchronous::{
    ConfirmMirrorRequest, ConfirmMirrorResponse, ConfirmResult, Confirmation, ConfirmedLog,
    PartitionId,
};
use ferry_wire::{LeaderEpoch, Offset, Timestamp};
use futures::future::BoxFuture;
use futures::stream::{FuturesOrdered, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::append::PartitionCopy;
use super::synchrony::Synchrony;
use crate::protocol::failure::Halt;
use crate::source::SourceCluster;

/// A partition that is not synchronous yet is confirmed this often, even if it has not moved.
const TICK: Duration = Duration::from_millis(200);
/// A synchronous one is confirmed at every so many ticks, in case its leader has forgotten.
const TICKS_PER_ROUND: u64 = 5;
/// A copy with no more lag than this holds the source's writes up only briefly when it attaches.
const MAX_LAG_TO_ATTACH: Duration = Duration::from_secs(1);
const MAX_IN_FLIGHT: usize = 64;

/// A copy whose partition the broker leads on the source.
pub(crate) struct Assignment {
    pub copy: Arc<PartitionCopy>,
    pub synchrony: Arc<Synchrony>,
    pub id: PartitionId,
    /// It is cancelled when the partition is fetched from elsewhere, or not at all.
    pub revoked: CancellationToken,
}

/// One partition of a request that is under way.
struct Sent {
    assignment: Arc<Assignment>,
    key: u64,
    unawaited_replies: u64,
    at: Timestamp,
}

type Reply = (Vec<Sent>, Result<ConfirmMirrorResponse, ClientError>);

pub(crate) struct Confirmer {
    source: Arc<SourceCluster>,
    address: String,
    connection: Option<Connection>,
    assignments: BTreeMap<u64, Arc<Assignment>>,
    /// Each assignment has one, which gives its key when its high watermark moves.
    watches: FuturesUnordered<BoxFuture<'static, u64>>,
    /// The keys to confirm at once, and those to confirm at the next tick.
    due: BTreeSet<u64>,
    refused: BTreeSet<u64>,
    replies: FuturesOrdered<BoxFuture<'static, Reply>>,
    /// The partitions that have caught up and are not awaited, by their terms.
    to_attach: BTreeMap<Offset, BTreeSet<PartitionId>>,
    attaching: FuturesUnordered<BoxFuture<'static, ()>>,
}

impl Confirmer {
    pub async fn run(
        source: Arc<SourceCluster>,
        address: String,
        mut inbox: mpsc::UnboundedReceiver<Assignment>,
    ) {
        let (connection, assignments, watches, due, refused, replies, to_attach, attaching) =
            Default::default();
        let mut this = Self {
            source,
            address,
            connection,
            assignments,
            watches,
            due,
            refused,
            replies,
            to_attach,
            attaching,
        };
        let (mut keys, mut ticks, mut next_tick) = (0, 0, Instant::now());
        loop {
            tokio::select! {
                biased;
                Some(assignment) = inbox.recv() => {
                    keys += 1;
                    this.assignments.insert(keys, Arc::new(assignment));
                    this.watch(keys);
                }
                Some((sent, reply)) = this.replies.next() => match reply {
                    Ok(reply) => this.absorb(sent, reply),
                    Err(error) => this.back_off(&error).await,
                },
                () = sleep_until(next_tick), if !this.assignments.is_empty() => {
                    ticks += 1;
                    next_tick = Instant::now() + TICK;
                    this.tick(ticks % TICKS_PER_ROUND == 0);
                }
                Some(key) = this.watches.next() => this.watch(key),
                Some(()) = this.attaching.next() => {}
                else => return,
            }
            let moved = std::iter::from_fn(|| this.watches.next().now_or_never().flatten());
            Vec::from_iter(moved).into_iter().for_each(|key| this.watch(key));
            if inbox.is_empty()
                && let Err(error) = this.send().await
            {
                this.back_off(&error).await;
            }
        }
    }

    /// Makes a partition due, and watches it from where it is now.
    fn watch(&mut self, key: u64) {
        let assignment = self.assignments[&key].clone();
        if assignment.revoked.is_cancelled() {
            self.assignments.remove(&key);
            return;
        }
        self.due.insert(key);
        let from = assignment.copy.leader.reader().offsets().high_watermark;
        self.watches.push(Box::pin(async move {
            let partition = &assignment.copy.leader.partition;
            let moved = async {
                loop {
                    let changed = partition.changed();
                    if partition.reader().offsets().high_watermark != from {
                        return;
                    }
                    changed.await;
                }
            };
            assignment.revoked.run_until_cancelled(moved).await;
            key
        }));
    }

    fn tick(&mut self, is_round: bool) {
        let chosen = self.assignments.iter();
        let chosen = chosen.filter(|(_, it)| is_round || !it.synchrony.is_synchronous());
        self.due.extend(chosen.map(|(key, _)| key));
        self.due.append(&mut self.refused);
        if self.attaching.is_empty()
            && let Some((term, partitions)) = std::mem::take(&mut self.to_attach).pop_last()
        {
            let source = self.source.clone();
            // The mirror's coordinator meets the same refusals, and reports them.
            self.attaching.push(Box::pin(async move {
                _ = source.attach(term, Vec::from_iter(partitions)).await;
            }));
        }
    }

    async fn send(&mut self) -> Result<(), ClientError> {
        if self.due.is_empty() || self.replies.len() >= MAX_IN_FLIGHT {
            return Ok(());
        }
        let connection = match &self.connection {
            Some(connection) => connection.clone(),
            None => Connection::connect(&self.address, self.source.cluster.config()).await?,
        };
        self.connection = Some(connection.clone());
        let mut by_term = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for key in std::mem::take(&mut self.due) {
            let Some(assignment) = self.assignments.get(&key).cloned() else { continue };
            let unawaited_replies = assignment.synchrony.unawaited_replies();
            let Some(log) = assignment.confirmed_log() else { continue };
            let (logs, sent) = by_term.entry(assignment.synchrony.term).or_default();
            logs.push(log);
            sent.push(Sent { assignment, key, unawaited_replies, at: clock::wall() });
        }
        for (term, (partitions, sent)) in by_term {
            let cluster_id = self.source.channel.identity.cluster_id.to_string();
            let request = ConfirmMirrorRequest { cluster_id, term, partitions };
            let version = connection.version_of::<ConfirmMirrorRequest>()?;
            let reply = connection.dispatch(&request, version, Duration::ZERO).await?;
            self.replies.push_back(Box::pin(reply.map(|reply| (sent, reply))));
        }
        Ok(())
    }

    async fn back_off(&mut self, error: &ClientError) {
        tracing::debug!(mirror = self.source.mirror, "cannot confirm: {error}");
        self.connection = None;
        self.replies = FuturesOrdered::new();
        self.due.extend(self.assignments.keys());
        sleep(self.source.config.fetch.backoff).await;
    }

    fn absorb(&mut self, sent: Vec<Sent>, reply: ConfirmMirrorResponse) {
        for (sent, result) in sent.into_iter().zip(reply.partitions) {
            let Assignment { copy, synchrony, id, .. } = &*sent.assignment;
            let ConfirmResult { confirmation, high_watermark } = result;
            let lacks_some = copy.leader.reader().offsets().end < high_watermark;
            match (confirmation, synchrony.is_synchronous()) {
                (Confirmation::CaughtUp, _) => {
                    if synchrony.catch_up(sent.unawaited_replies) {
                        copy.report_synchronous(synchrony.term, sent.at);
                    }
                }
                (Confirmation::NotAwaited, true) => copy.halt(Halt::NotSynchronous),
                // Only a loss in this cluster can take away what was confirmed.
                (Confirmation::Behind, true) if lacks_some => copy.halt(Halt::NotSynchronous),
                (Confirmation::NotAwaited, false) if sent.assignment.keeps_up() => {
                    self.to_attach.entry(synchrony.term).or_default().insert(*id);
                }
                (Confirmation::Unknown, _) => _ = self.refused.insert(sent.key),
                (Confirmation::NotAwaited | Confirmation::Behind, _) => {}
            }
        }
    }
}

impl Assignment {
    fn confirmed_log(&self) -> Option<ConfirmedLog> {
        let (leader, reader) = (&self.copy.leader, self.copy.leader.reader());
        let end = reader.offsets().high_watermark;
        let last_epoch = reader.epoch_at(end + -1).unwrap_or(LeaderEpoch::NONE);
        // These come last, since a log is truncated only after one of them has turned false.
        let is_sound =
            !reader.has_lost_records() && self.copy.is_open() && leader.leadership().is_ok();
        is_sound.then_some(ConfirmedLog { id: self.id, end, last_epoch })
    }

    fn keeps_up(&self) -> bool {
        let (copy, leader) = (&self.copy, &self.copy.leader);
        let lag = leader.stats.lag(leader.reader().offsets().high_watermark);
        copy.has_caught_up()
            && copy.is_confirmed()
            && leader.partition.check_enough_replicas().is_ok()
            && lag.is_some_and(|lag| lag <= MAX_LAG_TO_ATTACH)
    }
}

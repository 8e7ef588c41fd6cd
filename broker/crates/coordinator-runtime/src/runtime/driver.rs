//! A loaded shard and its log: decide, replay, append, and hold back what must wait for the commit.
//! The methods that take a job or run a round block the thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_coordinator::{Decision, Record, Shard, Ticket, Transaction};
use ferry_env::clock;
use ferry_log::Origin;
use ferry_replica::Partition;
use ferry_wire::batch::{BatchBuilder, end_txn_marker};
use ferry_wire::{ApiError, LeaderEpoch, Now, Offset, WireError};
use kafka_protocol::ResponseError;

use super::backlog::{Backlog, ShardChange};
use super::deferred::{AnswerSender, Deferred, Lagging};

/// One round handles at most this many timers, so that a flood of them cannot starve requests.
const MAX_TICKS_PER_ROUND: usize = 1024;
/// Once a write has waited this long for its commit, reads leave it out and do not wait for it.
const READ_PATIENCE: Duration = Duration::from_millis(500);

/// An error means that the shard no longer matches its log, and has to go.
pub(super) type Job<S> = Box<dyn FnOnce(&mut ShardDriver<S>) -> Result<(), ApiError> + Send>;

/// One term of leading one partition.
#[derive(Debug, Clone)]
pub(super) struct ShardLeadership {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
    /// How long followers may take to copy a write: `offsets.commit.timeout.ms`.
    pub commit_timeout: Duration,
}

impl ShardLeadership {
    pub fn check(&self) -> Result<(), ApiError> {
        self.partition.leadership()?.check_epoch(Some(self.epoch))
    }
}

pub(super) struct ShardDriver<S: Shard> {
    leadership: ShardLeadership,
    /// The shard that decides. It has replayed the whole log, committed or not.
    pub shard: S,
    /// The end of what the shard has replayed. It is the log's end after each write.
    end: Offset,
    /// The high watermark as it was last seen while the leadership lasted.
    high_watermark: Offset,
    /// Up to here the log is an earlier leader's, which may have acknowledged all of it.
    inherited_end: Offset,
    backlog: Backlog<S>,
    tickets_issued: u64,
    /// The parked requests. They are at most as many as the shard keeps tickets of; it replies to
    /// each within its own time-outs.
    parked: HashMap<Ticket, AnswerSender<S::Reply>>,
    deferred: Deferred<S>,
}

impl<S: Shard> ShardDriver<S> {
    pub fn new(
        leadership: ShardLeadership,
        shard: S,
        backlog: Backlog<S>,
        end: Offset,
        inherited_end: Offset,
    ) -> Self {
        Self {
            high_watermark: leadership.partition.reader().offsets().high_watermark,
            leadership,
            shard,
            end,
            inherited_end,
            backlog,
            tickets_issued: 0,
            parked: HashMap::new(),
            deferred: Deferred::new(),
        }
    }

    /// Jobs go before timers: a heartbeat that waited in the queue still came in time.
    pub fn run_round(&mut self, jobs: Vec<Job<S>>) -> Result<(), ApiError> {
        self.note_commits()?;
        jobs.into_iter().try_for_each(|job| job(self))?;
        for _ in 0..MAX_TICKS_PER_ROUND {
            let now = clock::now();
            let is_due = self.shard.next_deadline().is_some_and(|due| due <= now.instant);
            if !is_due || self.refusal().is_some() {
                break;
            }
            let decision = self.shard.tick(now);
            self.carry_out(decision)??;
        }
        self.note_commits()?;
        self.backlog.commit(self.high_watermark, &self.shard).map_err(unreadable)?;
        self.give_up_waiting();
        Ok(())
    }

    /// Sends the answers that have committed, and returns the actions that have.
    pub fn release(&mut self) -> Result<Vec<S::Action>, ApiError> {
        self.note_commits()?;
        Ok(self.deferred.release(self.high_watermark))
    }

    /// Returns when a round must run even if no job comes. A change of the partition may move it.
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.refusal().is_some() {
            let is_awaited =
                self.deferred.has_answers() || self.deferred.has_reads() || !self.parked.is_empty();
            return is_awaited.then(clock::instant);
        }
        let since = self.backlog.waiting_since(self.high_watermark);
        let of_writes = since.map(|since| since + self.leadership.commit_timeout);
        let of_reads =
            since.filter(|_| self.deferred.has_reads()).map(|since| since + READ_PATIENCE);
        [self.shard.next_deadline(), of_writes, of_reads].into_iter().flatten().min()
    }

    fn note_commits(&mut self) -> Result<(), ApiError> {
        self.high_watermark = self.leadership.partition.reader().offsets().high_watermark;
        // Under a later leader, the records below it may be others.
        self.leadership.check()
    }

    fn has_waited(&self, patience: Duration) -> bool {
        let since = self.backlog.waiting_since(self.high_watermark);
        since.is_some_and(|since| clock::since(since) >= patience)
    }

    /// Returns why nothing may be written now. Timers rest meanwhile, and so the backlog stays
    /// small.
    fn refusal(&self) -> Option<ApiError> {
        let message = match self.leadership.partition.check_enough_replicas() {
            Err(error) => error.message,
            Ok(()) if self.has_waited(self.leadership.commit_timeout) => format!(
                "A follower of {} has not copied a write within offsets.commit.timeout.ms.",
                self.leadership.partition.name()
            ),
            Ok(()) => return None,
        };
        Some(ApiError::new(ResponseError::CoordinatorNotAvailable, message))
    }

    fn give_up_waiting(&mut self) {
        let refusal = self.refusal();
        if let Some(error) = &refusal {
            self.deferred.refuse_answers(self.high_watermark, error);
            self.parked.drain().for_each(|(_, caller)| _ = caller.send(Err(error.clone())));
        }
        if refusal.is_some() || self.has_waited(READ_PATIENCE) {
            let doubt = (self.high_watermark < self.inherited_end).then(|| {
                let name = self.leadership.partition.name();
                let message = format!("The new leader of {name} waits for its followers.");
                ApiError::new(ResponseError::CoordinatorLoadInProgress, message)
            });
            let lagging =
                Lagging { committed: self.backlog.committed(), latest: &self.shard, doubt };
            self.deferred.fall_back(self.high_watermark, &lagging);
        }
    }

    pub fn read<T: PartialEq + Send + 'static>(
        &mut self,
        read: impl Fn(&S, &S) -> T + Send + 'static,
        caller: AnswerSender<T>,
    ) {
        self.deferred.read((&self.shard, self.end), read, caller);
    }

    pub fn consult<T: Send + 'static>(
        &mut self,
        subject: &str,
        decide: impl FnOnce(&mut S, Now) -> Decision<S, T>,
        caller: AnswerSender<T>,
    ) -> Result<(), ApiError> {
        let decision = decide(&mut self.shard, clock::now());
        if !decision.records.is_empty() {
            return self.decide(|_, _| decision, caller);
        }
        let answer = self.carry_out(decision)?;
        self.deferred.answer(self.backlog.end_of(subject), caller, answer);
        Ok(())
    }

    pub fn decide<T: Send + 'static>(
        &mut self,
        decide: impl FnOnce(&mut S, Now) -> Decision<S, T>,
        caller: AnswerSender<T>,
    ) -> Result<(), ApiError> {
        let Some(caller) = self.admit(caller) else { return Ok(()) };
        let decision = decide(&mut self.shard, clock::now());
        match self.carry_out(decision) {
            Ok(answer) => self.deferred.answer(self.end, caller, answer),
            // Trying again would only bring the shard down again.
            Err(error) if error.kind == ResponseError::RecordListTooLarge => {
                _ = caller
                    .send(Err(ApiError::new(ResponseError::UnknownServerError, &error.message)));
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn park(
        &mut self,
        decide: impl FnOnce(&mut S, Ticket, Now) -> Decision<S>,
        caller: AnswerSender<S::Reply>,
    ) -> Result<(), ApiError> {
        let Some(caller) = self.admit(caller) else { return Ok(()) };
        self.tickets_issued += 1;
        let ticket = Ticket(self.tickets_issued);
        self.parked.insert(ticket, caller);
        let decision = decide(&mut self.shard, ticket, clock::now());
        self.carry_out(decision)?
    }

    pub fn write_marker(
        &mut self,
        Transaction { producer, epoch }: Transaction,
        commit: bool,
        coordinator_epoch: i32,
        origin: Origin,
        caller: AnswerSender<()>,
    ) -> Result<(), ApiError> {
        let Some(caller) = self.admit(caller) else { return Ok(()) };
        let marker = end_txn_marker(producer, epoch, commit, coordinator_epoch, clock::wall());
        let outcome = self.append_unless_fenced(&marker, origin)?;
        if outcome.is_ok() {
            self.shard.replay_marker(producer, commit);
            self.backlog.push(ShardChange::Marker { producer, commit }, self.end);
        }
        self.deferred.answer(self.end, caller, outcome);
        Ok(())
    }

    /// The inner error is the log's refusal of a transaction, which leaves the shard sound.
    pub fn carry_out<T>(
        &mut self,
        decision: Decision<S, T>,
    ) -> Result<Result<T, ApiError>, ApiError> {
        if !decision.records.is_empty() {
            let batch = build_batch(&decision.records, decision.transaction);
            if decision.transaction.is_none() {
                // Replay comes first, so that a record which cannot be read never reaches the log.
                self.replay(&decision)?;
                self.append(&batch, Origin::Coordinator)?;
            } else if let Err(refusal) = self.append_unless_fenced(&batch, Origin::Coordinator)? {
                return Ok(Err(refusal));
            } else {
                self.replay(&decision)?;
            }
            let producer = decision.transaction.map(|transaction| transaction.producer);
            self.backlog.push(ShardChange::Records(decision.records, producer), self.end);
        }
        for (ticket, reply) in decision.replies {
            if let Some(caller) = self.parked.remove(&ticket) {
                self.deferred.answer(self.end, caller, Ok(reply));
            }
        }
        self.deferred.actions(self.end, decision.actions);
        Ok(Ok(decision.answer))
    }

    /// Refuses a write before it is decided, so that it can never take effect later.
    fn admit<T>(&self, caller: AnswerSender<T>) -> Option<AnswerSender<T>> {
        let Some(error) = self.refusal() else { return Some(caller) };
        _ = caller.send(Err(error));
        None
    }

    fn replay<T>(&mut self, decision: &Decision<S, T>) -> Result<(), ApiError> {
        decision.replay_into(&mut self.shard).map_err(unreadable)
    }

    fn append(&mut self, batch: &[u8], origin: Origin) -> Result<(), ApiError> {
        let epoch = self.leadership.epoch;
        let appended = self.leadership.partition.lead(|log, current| {
            current.check_epoch(Some(epoch))?;
            Ok(log.append_as_leader(batch, epoch, origin, clock::wall())?)
        })?;
        assert!(appended.base_offset >= self.end, "a shard's log has shrunk under its leader");
        self.end = appended.last_offset + 1;
        Ok(())
    }

    fn append_unless_fenced(
        &mut self,
        batch: &[u8],
        origin: Origin,
    ) -> Result<Result<(), ApiError>, ApiError> {
        use ResponseError::{InvalidProducerEpoch, InvalidTxnState, TransactionCoordinatorFenced};
        match self.append(batch, origin) {
            Err(
                refusal @ ApiError {
                    kind: InvalidProducerEpoch | InvalidTxnState | TransactionCoordinatorFenced,
                    ..
                },
            ) => Ok(Err(refusal)),
            other => other.map(Ok),
        }
    }
}

fn unreadable(error: WireError) -> ApiError {
    let message = format!("cannot read its own record, which is a bug in Ferry: {error}");
    ApiError::new(ResponseError::UnknownServerError, message)
}

fn build_batch(records: &[Record], transaction: Option<Transaction>) -> Vec<u8> {
    let mut batch = BatchBuilder::new(clock::wall());
    if let Some(Transaction { producer, epoch }) = transaction {
        batch = batch.producer(producer, epoch, 0).transactional();
    }
    for record in records {
        batch.push(Some(&record.key), record.value.as_deref());
    }
    batch.finish()
}

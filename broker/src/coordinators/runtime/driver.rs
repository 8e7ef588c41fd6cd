//! A loaded shard and its log: decide, replay, append, and hold back what must wait for the commit.
//! All of it blocks.

use std::collections::HashMap;
use std::sync::Arc;

use ferry_coordinator::{Decision, Record, Shard, Ticket, Transaction};
use ferry_log::Origin;
use ferry_wire::batch::{BatchBuilder, end_txn_marker};
use ferry_wire::{ApiError, LeaderEpoch, Now, Offset};
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use crate::replicas::Partition;

/// Timers handled in one round, so that a flood of them cannot starve requests.
const MAX_TICKS_PER_ROUND: usize = 1024;

/// An error means that the shard no longer matches its log, and has to go.
pub(super) type Job<S> = Box<dyn FnOnce(&mut Driver<S>) -> Result<(), ApiError> + Send>;

pub(super) type Caller<T> = oneshot::Sender<Result<T, ApiError>>;

/// One term of leading one partition.
#[derive(Debug, Clone)]
pub(super) struct Seat {
    pub partition: Arc<Partition>,
    pub epoch: LeaderEpoch,
}

impl Seat {
    pub fn check(&self) -> Result<(), ApiError> {
        self.partition.leadership()?.check_epoch(Some(self.epoch))
    }
}

pub(super) struct Driver<S: Shard> {
    seat: Seat,
    pub shard: S,
    /// The end of what the shard has replayed. What is held back waits for it to commit.
    pub end: Offset,
    tickets_issued: u64,
    /// As many as the shard keeps tickets of; it replies to each within its own time-outs.
    parked: HashMap<Ticket, Caller<S::Reply>>,
    held_answers: Vec<Box<dyn FnOnce() + Send>>,
    held_actions: Vec<S::Action>,
}

impl<S: Shard> Driver<S> {
    pub fn new(seat: Seat, shard: S, end: Offset) -> Self {
        Self {
            seat,
            shard,
            end,
            tickets_issued: 0,
            parked: HashMap::new(),
            held_answers: Vec::new(),
            held_actions: Vec::new(),
        }
    }

    /// Jobs go before timers: a heartbeat that waited in the queue still came in time.
    pub fn run_round(&mut self, jobs: Vec<Job<S>>) -> Result<(), ApiError> {
        jobs.into_iter().try_for_each(|job| job(self))?;
        for _ in 0..MAX_TICKS_PER_ROUND {
            let now = Now::read();
            if self.shard.next_deadline().is_none_or(|deadline| deadline > now.instant) {
                break;
            }
            let decision = self.shard.tick(now);
            self.carry_out(decision)??;
        }
        Ok(())
    }

    /// Sends what was held back, and returns the actions. Call it once `end` is committed.
    pub fn release(&mut self) -> Vec<S::Action> {
        self.held_answers.drain(..).for_each(|send| send());
        std::mem::take(&mut self.held_actions)
    }

    pub fn decide<T: Send + 'static>(
        &mut self,
        decide: impl FnOnce(&mut S, Now) -> Decision<S, T>,
        caller: Caller<T>,
    ) -> Result<(), ApiError> {
        let decision = decide(&mut self.shard, Now::read());
        match self.carry_out(decision) {
            Ok(answer) => self.hold(caller, answer),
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
        caller: Caller<S::Reply>,
    ) -> Result<(), ApiError> {
        self.tickets_issued += 1;
        let ticket = Ticket(self.tickets_issued);
        self.parked.insert(ticket, caller);
        let decision = decide(&mut self.shard, ticket, Now::read());
        self.carry_out(decision)?
    }

    pub fn write_marker(
        &mut self,
        Transaction { producer, epoch }: Transaction,
        commit: bool,
        coordinator_epoch: i32,
        caller: Caller<()>,
    ) -> Result<(), ApiError> {
        let marker = end_txn_marker(producer, epoch, commit, coordinator_epoch, Now::read().wall);
        let outcome = self.append_unless_fenced(&marker)?;
        if outcome.is_ok() {
            self.shard.replay_marker(producer, commit);
        }
        self.hold(caller, outcome);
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
                self.append(&batch)?;
            } else if let Err(refusal) = self.append_unless_fenced(&batch)? {
                return Ok(Err(refusal));
            } else {
                self.replay(&decision)?;
            }
        }
        for (ticket, reply) in decision.replies {
            if let Some(caller) = self.parked.remove(&ticket) {
                self.hold(caller, Ok(reply));
            }
        }
        self.held_actions.extend(decision.actions);
        Ok(Ok(decision.answer))
    }

    fn hold<T: Send + 'static>(&mut self, caller: Caller<T>, answer: Result<T, ApiError>) {
        // The caller may have gone.
        self.held_answers.push(Box::new(move || _ = caller.send(answer)));
    }

    fn replay<T>(&mut self, decision: &Decision<S, T>) -> Result<(), ApiError> {
        decision.replay_into(&mut self.shard).map_err(|error| {
            let message = format!("cannot read its own record, which is a bug in Ferry: {error}");
            ApiError::new(ResponseError::UnknownServerError, message)
        })
    }

    fn append(&mut self, batch: &[u8]) -> Result<(), ApiError> {
        let epoch = self.seat.epoch;
        let appended = self.seat.partition.lead(|log, leadership| {
            leadership.check_epoch(Some(epoch))?;
            Ok(log.append_as_leader(batch, epoch, Origin::Coordinator, Now::read().wall)?)
        })?;
        self.end = appended.last_offset + 1;
        Ok(())
    }

    fn append_unless_fenced(&mut self, batch: &[u8]) -> Result<Result<(), ApiError>, ApiError> {
        use ResponseError::{InvalidProducerEpoch, InvalidTxnState, TransactionCoordinatorFenced};
        match self.append(batch) {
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

fn build_batch(records: &[Record], transaction: Option<Transaction>) -> Vec<u8> {
    let mut batch = BatchBuilder::new(Now::read().wall);
    if let Some(Transaction { producer, epoch }) = transaction {
        batch = batch.producer(producer, epoch, 0).transactional();
    }
    for record in records {
        batch.push(Some(&record.key), record.value.as_deref());
    }
    batch.finish()
}

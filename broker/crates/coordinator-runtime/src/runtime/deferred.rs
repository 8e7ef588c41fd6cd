//! Answers and actions that wait for records to commit.

use std::collections::VecDeque;

use ferry_coordinator::Shard;
use ferry_wire::{ApiError, Offset};
use tokio::sync::oneshot;

pub(super) type AnswerSender<T> = oneshot::Sender<Result<T, ApiError>>;

/// A shard whose newest records do not commit.
pub(super) struct Lagging<'a, S> {
    pub committed: &'a S,
    pub latest: &'a S,
    /// It is set if an earlier leader may have committed more than `committed` has.
    pub doubt: Option<ApiError>,
}

type DeferredAnswer = Box<dyn FnOnce(Result<(), ApiError>) + Send>;
/// Gets `None` if what the read saw has committed.
type DeferredRead<S> = Box<dyn FnOnce(Option<&Lagging<'_, S>>) + Send>;

/// Each item has the high watermark that releases it. A caller may have gone meanwhile.
pub(super) struct Deferred<S: Shard> {
    answers: Vec<(Offset, DeferredAnswer)>,
    reads: Vec<(Offset, DeferredRead<S>)>,
    /// The actions, in order of offset. They wait however long it takes.
    actions: VecDeque<(Offset, S::Action)>,
}

impl<S: Shard> Deferred<S> {
    pub fn new() -> Self {
        Self { answers: Vec::new(), reads: Vec::new(), actions: VecDeque::new() }
    }

    pub fn answer<T: Send + 'static>(
        &mut self,
        until: Offset,
        caller: AnswerSender<T>,
        answer: Result<T, ApiError>,
    ) {
        let send = move |outcome: Result<(), ApiError>| _ = caller.send(outcome.and(answer));
        self.answers.push((until, Box::new(send)));
    }

    /// Reads the latest state now, and the committed one later if the wait is given up.
    pub fn read<T: PartialEq + Send + 'static>(
        &mut self,
        (latest, end): (&S, Offset),
        read: impl Fn(&S, &S) -> T + Send + 'static,
        caller: AnswerSender<T>,
    ) {
        let answer = read(latest, latest);
        let send = move |lagging: Option<&Lagging<'_, S>>| {
            let Some(lagging) = lagging else { return drop(caller.send(Ok(answer))) };
            let committed = read(lagging.committed, lagging.latest);
            _ = caller.send(match &lagging.doubt {
                // The older answer could undo a write that was acknowledged.
                Some(doubt) if committed != answer => Err(doubt.clone()),
                _ => Ok(committed),
            });
        };
        self.reads.push((end, Box::new(send)));
    }

    pub fn actions(&mut self, until: Offset, actions: Vec<S::Action>) {
        let last = self.actions.back().map(|(until, _)| *until);
        assert!(last <= Some(until), "actions wait in the order of their offsets");
        self.actions.extend(actions.into_iter().map(|action| (until, action)));
    }

    /// Sends the answers that are committed, and returns the actions that are.
    pub fn release(&mut self, high_watermark: Offset) -> Vec<S::Action> {
        for (_, send) in self.answers.extract_if(.., |(until, _)| *until <= high_watermark) {
            send(Ok(()));
        }
        for (_, send) in self.reads.extract_if(.., |(until, _)| *until <= high_watermark) {
            send(None);
        }
        let count = self.actions.partition_point(|(until, _)| *until <= high_watermark);
        self.actions.drain(..count).map(|(_, action)| action).collect()
    }

    /// Fails the answers that are not committed.
    pub fn refuse_answers(&mut self, high_watermark: Offset, error: &ApiError) {
        for (_, send) in self.answers.extract_if(.., |(until, _)| *until > high_watermark) {
            send(Err(error.clone()));
        }
    }

    /// Answers from the committed state the reads that saw more than that.
    pub fn fall_back(&mut self, high_watermark: Offset, lagging: &Lagging<'_, S>) {
        for (_, send) in self.reads.extract_if(.., |(until, _)| *until > high_watermark) {
            send(Some(lagging));
        }
    }

    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }
}

//! How far the steps of one wave have come, or the steps outside all waves.

use std::ops::Deref;
use std::time::SystemTime;

use super::entry::{Approval, FinishedStep};

#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub step: String,
    /// It counts from 1.
    pub number: u32,
    /// When the first attempt began.
    pub began: SystemTime,
    pub failure: Option<String>,
    /// The question that this attempt has put, and when.
    pub asked: Option<(String, SystemTime)>,
    pub approval: Option<Approval>,
}

impl Attempt {
    /// The question that has no answer yet, and since when.
    pub fn question(&self) -> Option<&(String, SystemTime)> {
        self.asked.as_ref().filter(|_| self.approval.is_none() && self.failure.is_none())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Done {
    entry: FinishedStep,
    /// Orders the steps of all waves by when they ended.
    pub sequence: usize,
    pub began: SystemTime,
    pub ended: SystemTime,
}

impl Deref for Done {
    type Target = FinishedStep;

    fn deref(&self) -> &FinishedStep {
        &self.entry
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StepProgress {
    pub finished: Vec<Done>,
    /// The latest try at the first unfinished step.
    pub attempt: Option<Attempt>,
    /// The index and message of the step that failed last, even if its pause was then called off.
    pub failed: Option<(usize, String)>,
    /// It was rolled back before its promotion, and no step has begun since.
    pub is_called_off: bool,
}

impl StepProgress {
    pub fn has_begun(&self) -> bool {
        !self.finished.is_empty() || self.attempt.is_some()
    }

    pub fn last(&self, step: &str) -> Option<&Done> {
        self.finished.iter().rfind(|done| done.step == step)
    }

    pub(super) fn start(&mut self, step: String, time: SystemTime) {
        self.failed = None;
        self.is_called_off = false;
        let earlier = self.attempt.take().filter(|attempt| attempt.step == step);
        let (number, began) =
            earlier.map_or((1, time), |it| (it.number.saturating_add(1), it.began));
        self.attempt =
            Some(Attempt { step, number, began, failure: None, asked: None, approval: None });
    }

    pub(super) fn call_off(&mut self) {
        self.failed = None;
        self.is_called_off = true;
    }

    pub(super) fn fail(&mut self, message: String) {
        self.failed = Some((self.finished.len(), message.clone()));
        if let Some(attempt) = &mut self.attempt {
            attempt.failure = Some(message);
        }
    }

    pub(super) fn finish(&mut self, entry: FinishedStep, sequence: usize, time: SystemTime) {
        let began = self.attempt.take().map_or(time, |attempt| attempt.began);
        self.finished.push(Done { entry, sequence, began, ended: time });
    }

    pub(super) fn replace_fingerprints(&mut self, new: Vec<String>) {
        for (done, fingerprint) in self.finished.iter_mut().zip(new) {
            done.entry.fingerprint = fingerprint;
        }
    }

    pub(super) fn rewind(&mut self, to: usize) {
        self.finished.truncate(to);
        self.attempt = None;
    }
}

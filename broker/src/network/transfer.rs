//! How slowly a peer may send a request, or read a reply.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::closed::Closed;
use super::memory::{Memory, UNRESERVED_BYTES};

/// No frame may take longer, so a trickle cannot keep a deleted segment on the disk.
const MAX_DURATION: Duration = Duration::from_secs(600);
/// While others wait for memory, a peer must move what it holds at a pace that takes this long.
const HURRIED_DURATION: Duration = Duration::from_secs(30);
/// A peer may fall this far behind that pace.
const MAX_SLACK: Duration = Duration::from_secs(2);

/// One frame on its way. Only the time spent waiting for the peer counts.
pub(super) struct Transfer<'a> {
    memory: &'a Memory,
    /// What the peer keeps in memory for as long as this frame takes.
    held: &'a AtomicUsize,
    max_stall: Duration,
    time_left: Duration,
    slack: Duration,
}

impl<'a> Transfer<'a> {
    pub fn new(memory: &'a Memory, held: &'a AtomicUsize, max_stall: Duration) -> Self {
        Self { memory, held, max_stall, time_left: MAX_DURATION, slack: MAX_SLACK }
    }

    /// Runs a step that waits for the peer.
    pub async fn wait<T>(
        &mut self,
        step: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Closed> {
        let started = Instant::now();
        let outcome = tokio::select! {
            biased;
            outcome = step => Ok(outcome?),
            () = async { sleep(self.max_stall.min(self.time_left)).await } => Err(Closed::Stalled),
            () = self.is_in_the_way() => Err(Closed::HoldsMemory),
        };
        let waited = started.elapsed();
        self.time_left = self.time_left.saturating_sub(waited);
        self.slack = self.slack.saturating_sub(waited);
        outcome
    }

    pub fn note_moved(&mut self, bytes: usize) {
        let share = bytes as f64 / self.held.load(Ordering::Relaxed).max(1) as f64;
        self.slack = (self.slack + HURRIED_DURATION.mul_f64(share.min(1.0))).min(MAX_SLACK);
    }

    async fn is_in_the_way(&self) {
        sleep(self.slack).await;
        loop {
            self.memory.wanted().await;
            if self.held.load(Ordering::Relaxed) > UNRESERVED_BYTES {
                return;
            }
            // A large reply may yet be queued behind this frame.
            sleep(MAX_SLACK).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_trickle_is_cut_off_only_once_others_wait() {
        let (memory, held) = (Memory::new(1), AtomicUsize::new(100 << 20));
        let mut transfer = Transfer::new(&memory, &held, MAX_DURATION);
        transfer.slack = Duration::ZERO;
        let mut trickle = async || {
            transfer.note_moved(100);
            transfer.wait(sleep(Duration::from_millis(20)).map(Ok)).await
        };
        assert!(trickle().await.is_ok());

        let (mut holder, mut waiter) = (memory.nothing(), memory.nothing());
        holder.grow(2).await;
        tokio::select! {
            () = waiter.grow(2) => panic!("two have overdrawn"),
            () = async { while trickle().await.is_ok() {} } => {}
        }
    }
}

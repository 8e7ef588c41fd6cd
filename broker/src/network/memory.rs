//! The budget for requests and replies that are in memory: `queued.max.request.bytes`.
//!
//! The smallest waiter goes first, so large ones that stall cannot hold up the rest. One reservation
//! at a time may overdraw, in order of arrival. So a large waiter has its turn too, and holders that
//! wait for more cannot block each other for good.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turns, MutexGuard as Turn, Notify, watch};

/// A request or a reply up to this size needs no reservation, and so never waits for memory.
pub(super) const UNRESERVED_BYTES: usize = 64 * 1024;

#[derive(Debug)]
pub(crate) struct Memory {
    limit: usize,
    state: Mutex<MemoryState>,
    overdraft: Turns<()>,
    has_waiters: watch::Sender<bool>,
}

#[derive(Debug, Default)]
struct MemoryState {
    /// The bytes that are reserved. They never exceed the limit.
    used: usize,
    overdrawn: usize,
    arrivals: u64,
    /// The waiters, by the bytes that they want and then by arrival.
    waiters: BTreeMap<(usize, u64), Arc<Notify>>,
}

impl MemoryState {
    fn wake_smallest(&self) {
        if let Some(waiter) = self.waiters.values().next() {
            waiter.notify_one();
        }
    }
}

impl Memory {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            state: Mutex::default(),
            overdraft: Turns::new(()),
            has_waiters: watch::Sender::new(false),
        }
    }

    pub fn reserved(&self) -> usize {
        let state = self.state.lock();
        state.used + state.overdrawn
    }

    pub fn waiters(&self) -> usize {
        self.state.lock().waiters.len()
    }

    pub(super) fn nothing(&self) -> Reservation<'_> {
        Reservation { memory: self, bytes: 0, overdraft: None }
    }

    /// Returns once someone waits for memory.
    pub(super) async fn wanted(&self) {
        // The sender is ours, so it cannot have gone.
        let _ = self.has_waiters.subscribe().wait_for(|it| *it).await;
    }
}

/// Gives its bytes back when it is dropped.
#[derive(Debug)]
pub(super) struct Reservation<'a> {
    memory: &'a Memory,
    /// The bytes that count against the limit.
    bytes: usize,
    overdraft: Option<Turn<'a, ()>>,
}

impl Reservation<'_> {
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let mut state = self.memory.state.lock();
        if bytes <= self.memory.limit - state.used {
            state.used += bytes;
            self.bytes += bytes;
        } else if self.overdraft.is_some() {
            state.overdrawn += bytes;
        } else {
            return false;
        }
        true
    }

    pub async fn grow(&mut self, bytes: usize) {
        if self.try_grow(bytes) {
            return;
        }
        let memory = self.memory;
        // Overdrawing at once keeps a lone large frame from looking like a shortage.
        self.overdraft = memory.overdraft.try_lock().ok();
        if self.try_grow(bytes) {
            return;
        }
        let waiter = Waiter::join(memory, bytes);
        let mut turn = std::pin::pin!(memory.overdraft.lock());
        while !self.try_grow(bytes) {
            tokio::select! {
                biased;
                () = waiter.wake.notified() => {}
                turn = &mut turn => self.overdraft = Some(turn),
            }
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.bytes == 0 && self.overdraft.is_none() {
            return;
        }
        let mut state = self.memory.state.lock();
        state.used -= self.bytes;
        if self.overdraft.is_some() {
            state.overdrawn = 0;
        }
        state.wake_smallest();
    }
}

struct Waiter<'a> {
    memory: &'a Memory,
    key: (usize, u64),
    wake: Arc<Notify>,
}

impl<'a> Waiter<'a> {
    fn join(memory: &'a Memory, bytes: usize) -> Self {
        let mut state = memory.state.lock();
        state.arrivals += 1;
        let (key, wake) = ((bytes, state.arrivals), Arc::new(Notify::new()));
        state.waiters.insert(key, wake.clone());
        memory.has_waiters.send_if_modified(|has| !std::mem::replace(has, true));
        Self { memory, key, wake }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.memory.state.lock();
        state.waiters.remove(&self.key);
        state.wake_smallest();
        if state.waiters.is_empty() {
            self.memory.has_waiters.send_replace(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, poll};

    use super::*;

    async fn reserve(memory: &Memory, bytes: usize) -> Reservation<'_> {
        let mut reservation = memory.nothing();
        reservation.grow(bytes).await;
        reservation
    }

    #[tokio::test]
    async fn the_smallest_waiter_gets_what_is_freed_and_the_oldest_may_overdraw() {
        let memory = Memory::new(100);
        let (holder, overdrawer) = (reserve(&memory, 100).await, reserve(&memory, 500).await);
        assert!(memory.reserved() == 600 && memory.wanted().now_or_never().is_none());

        let [mut large, mut small] = [90, 20].map(|bytes| Box::pin(reserve(&memory, bytes)));
        assert!(poll!(&mut large).is_pending() && poll!(&mut small).is_pending());
        memory.wanted().await;
        drop(holder);
        assert!(poll!(&mut large).is_pending());
        let small = small.await;
        assert!(poll!(&mut large).is_pending());
        drop(overdrawer);
        let large = large.await;
        assert_eq!((memory.reserved(), memory.waiters()), (110, 0));
        drop((small, large));
        assert_eq!(memory.reserved(), 0);
    }

    #[tokio::test]
    async fn holders_that_all_want_more_finish_one_by_one() {
        let memory = Memory::new(90);
        let finish = async || {
            let mut reservation = reserve(&memory, 30).await;
            for _ in 0..3 {
                tokio::task::yield_now().await;
                reservation.grow(30).await;
                assert!(memory.reserved() <= 90 + 120);
            }
        };
        tokio::join!(finish(), finish(), finish());
        assert_eq!(memory.reserved(), 0);
    }
}

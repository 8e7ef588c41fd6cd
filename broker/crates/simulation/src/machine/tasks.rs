//! Runs a process's tasks in a fixed order. A task waits only for a condition or for the time, so
//! there are no wakers: all are polled until none moves.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ferry_wire::Now;

pub type Task = Pin<Box<dyn Future<Output = ()>>>;

const FOR_EVER: Duration = Duration::from_secs(1_000_000);

/// The tasks' side of it. The process owns the tasks, so that they end when it does.
pub struct Scheduler {
    now: Cell<Now>,
    alarm: Cell<Instant>,
    any_moved: Cell<bool>,
    spawned: RefCell<Vec<Task>>,
}

impl Scheduler {
    pub fn new(now: Now) -> Self {
        let (any_moved, spawned) = Default::default();
        Self { now: now.into(), alarm: now.instant.into(), any_moved, spawned }
    }

    pub fn now(&self) -> Now {
        self.now.get()
    }

    pub fn alarm(&self) -> Instant {
        self.alarm.get()
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.alarm() || !self.spawned.borrow().is_empty()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawned.borrow_mut().push(Box::pin(task));
    }

    /// They would keep alive the host that holds them.
    pub fn drop_unstarted(&self) {
        self.spawned.take();
    }

    pub fn run(&self, tasks: &mut Vec<Task>, now: Now) {
        let context = &mut Context::from_waker(Waker::noop());
        self.now.set(now);
        for _ in 0..1000 {
            tasks.append(&mut self.spawned.borrow_mut());
            self.alarm.set(now.instant + FOR_EVER);
            tasks.retain_mut(|task| task.as_mut().poll(context).is_pending());
            if !self.any_moved.take() && self.spawned.borrow().is_empty() {
                return;
            }
        }
        panic!("the tasks never come to rest");
    }

    /// Waits until `look` finds something, or for `patience`.
    pub fn within<T>(
        &self,
        patience: Duration,
        mut look: impl FnMut() -> Option<T>,
    ) -> impl Future<Output = Option<T>> {
        let deadline = self.now().instant + patience;
        poll_fn(move |_| {
            let found = look();
            if found.is_none() && self.now().instant < deadline {
                self.alarm.set(self.alarm().min(deadline));
                return Poll::Pending;
            }
            self.any_moved.set(true);
            Poll::Ready(found)
        })
    }

    pub fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        poll_fn(move |_| {
            look().inspect(|_| self.any_moved.set(true)).map_or(Poll::Pending, Poll::Ready)
        })
    }

    pub fn sleep(&self, duration: Duration) -> impl Future {
        self.within(duration, || None::<()>)
    }
}

//! Counts the calls that are on their way to the source.
//!
//! A call enters here before it looks at the metadata, and a switch changes the metadata before it
//! looks here. So either the call is held, or the switch waits for it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(super) struct InFlight(Arc<Counts>);

#[derive(Default)]
struct Counts {
    by_name: Mutex<HashMap<Arc<str>, usize>>,
    ended: Notify,
}

/// It counts while it lives.
pub(super) struct Call {
    counts: Arc<Counts>,
    name: Arc<str>,
}

impl InFlight {
    pub fn enter(&self, name: Arc<str>) -> Call {
        *self.0.by_name.lock().entry(name.clone()).or_default() += 1;
        Call { counts: self.0.clone(), name }
    }

    /// Returns once none of the names that `is_awaited` takes has a call.
    pub async fn drained(&self, is_awaited: impl Fn(&str) -> bool) {
        loop {
            let ended = self.0.ended.notified();
            if !self.0.by_name.lock().keys().any(|name| is_awaited(name)) {
                return;
            }
            ended.await;
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut by_name = self.counts.by_name.lock();
        match by_name.get_mut(&self.name) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                by_name.remove(&self.name);
                self.counts.ended.notify_waiters();
            }
        }
    }
}

//! Client quotas. One that is over its limit is told how long to pause, and is not read meanwhile.

use std::pin::Pin;
use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::config::{Layers, keys};
use ferry_security::QuotaLedger;
use ferry_wire::security::Operation::ClusterAction;
use ferry_wire::security::QuotaKind;
use parking_lot::Mutex;

use super::On;
use crate::api::Context;
use crate::config::ListenerKind;

/// A pause lasts at most as long as a response can say. The rest of a longer debt falls on the next
/// request.
const MAX_PAUSE: Duration = Duration::from_millis(i32::MAX as u64);

pub(crate) struct Quotas(Mutex<QuotaLedger>);

impl Quotas {
    pub fn new(settings: &Layers<'_>) -> Self {
        let (windows, seconds): (u64, u64) =
            (settings.get(keys::QUOTA_WINDOW_NUM), settings.get(keys::QUOTA_WINDOW_SIZE_SECONDS));
        Self(Mutex::new(QuotaLedger::new(Duration::from_secs((windows - 1).max(1) * seconds))))
    }
}

impl Context {
    /// Returns `throttle_time_ms`.
    pub(in crate::api) fn charge(&self, kind: QuotaKind, amount: f64) -> i32 {
        if self.peer.kind == ListenerKind::Controller {
            return 0;
        }
        let user = self.peer.principal.split_once(':').map_or("", |(_, name)| name);
        let quota = self.services.metadata.image().quota_of_client(kind, user, &self.client_id);
        let Some((sharers, limit)) = quota else { return 0 };
        let now = clock::instant();
        let pause = self
            .services
            .quotas
            .0
            .lock()
            .charge((kind, sharers), limit, amount, now)
            .min(MAX_PAUSE);
        if !pause.is_zero() {
            self.peer.pause.extend_to(now + pause);
        }
        pause.as_millis() as i32
    }

    /// Charges `request_percentage`, of which 100 is one second in each second.
    pub(in crate::api) fn charge_time(&self, busy: Duration) -> i32 {
        // A default quota must not slow what brokers ask of each other.
        if self.client_id.starts_with("broker-")
            && *self.peer.listener == self.services.config.inter_broker_listener
            && self.allows(ClusterAction, On::Cluster)
        {
            return 0;
        }
        self.charge(QuotaKind::Request, busy.as_secs_f64() * 100.0)
    }
}

/// Runs a future, and also returns how long the future ran, without the time that it waited.
pub(in crate::api) async fn timed<F: Future>(mut future: Pin<&mut F>) -> (F::Output, Duration) {
    let mut busy = Duration::ZERO;
    let output = std::future::poll_fn(|task| {
        let started = clock::instant();
        let polled = future.as_mut().poll(task);
        busy += clock::since(started);
        polled
    });
    (output.await, busy)
}

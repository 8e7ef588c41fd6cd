//! Fences a broker whose process has ended, without waiting out its session.
//!
//! A late heartbeat may be a stall or a slow network, and those get the whole session. But if the
//! broker's machine answers that nothing listens on any of its ports, waiting can only cost writes.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ferry_env::clock;
use ferry_env::net::{self, host_and_port};
use ferry_metadata::records::{Broker, Endpoint};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::ControllerHandle;

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// `interval` is that of the brokers' heartbeats.
pub(super) async fn watch(handle: Arc<ControllerHandle>, interval: Duration) {
    let (overdue, mut leader) = (interval + interval / 4, handle.quorum.leader());
    while leader.wait_for(|leader| leader.active).await.is_ok() {
        sleep(interval / 8).await;
        let (Ok(sessions), image, now) =
            (handle.sessions(), handle.quorum.committed(), clock::instant())
        else {
            continue;
        };
        let is_overdue =
            move |broker: &Broker| sessions.lock().silent_since(broker.id) + overdue < now;
        let late =
            image.live_brokers().filter(|it| it.id != handle.quorum.identity.id && is_overdue(it));
        let probes =
            late.map(|broker| async move { has_ended(broker).await.then(|| broker.clone()) });
        let dead: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
        if dead.is_empty() {
            continue;
        }
        // If this fails, the session still runs out.
        let _ = (handle.commit(move |controller| {
            for broker in dead.iter().filter(|broker| is_overdue(broker)) {
                if controller.broker_in_epoch(broker.id, broker.epoch).is_ok() {
                    tracing::warn!("fencing broker {}: its process has ended", broker.id);
                    controller.fence_broker(broker.id);
                }
            }
            Ok(())
        }))
        .await;
    }
}

async fn has_ended(broker: &Broker) -> bool {
    let refusals = join_all(broker.endpoints.iter().map(refuses)).await;
    !refusals.is_empty() && refusals.into_iter().all(|refused| refused)
}

async fn refuses(Endpoint { host, port, .. }: &Endpoint) -> bool {
    let outcome =
        timeout(PROBE_TIMEOUT, net::connect(&host_and_port(host, port), PROBE_TIMEOUT, None)).await;
    matches!(outcome, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

//! Fences a broker whose process has ended, without waiting out its session.
//!
//! A late heartbeat may be a stall or a slow network, and those get the whole session. But if the
//! broker's machine answers that nothing listens on any of its ports, waiting can only cost writes.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_metadata::records::{Broker, Endpoint};
use futures::future::join_all;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::node::Node;

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) async fn watch(node: Arc<Node>) {
    let interval = node.config.settings().millis("broker.heartbeat.interval.ms");
    let (overdue, mut leader) = (interval + interval / 4, node.quorum.leader());
    while leader.wait_for(|leader| leader.active).await.is_ok() {
        sleep(interval / 8).await;
        let (Ok(sessions), image, now) = (node.sessions(), node.quorum.committed(), Instant::now())
        else {
            continue;
        };
        let is_overdue =
            move |broker: &Broker| sessions.lock().silent_since(broker.id) + overdue < now;
        let late = image.live_brokers().filter(|it| it.id != node.id() && is_overdue(it));
        let probes =
            late.map(|broker| async move { has_ended(broker).await.then(|| broker.clone()) });
        let dead: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
        if dead.is_empty() {
            continue;
        }
        // If this fails, the session still runs out.
        let _ = (node.controller.commit(move |controller| {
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
    let outcome = timeout(PROBE_TIMEOUT, TcpStream::connect((host.as_str(), *port))).await;
    matches!(outcome, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

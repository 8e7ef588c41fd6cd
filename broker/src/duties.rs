//! What the active controller does unasked: it fences silent brokers, and moves leaders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_metadata::Sessions;
use ferry_wire::{ApiError, LeaderEpoch};
use parking_lot::Mutex;

use crate::node::Node;
use crate::quorum::not_controller;

/// The longest wait before a leaderless partition gets an unclean election, where that is enabled.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Shared = Arc<Mutex<Sessions>>;

/// The brokers' sessions, for one epoch of the quorum.
#[derive(Debug, Default)]
pub(crate) struct SessionsOfEpoch(Mutex<Option<(LeaderEpoch, Shared)>>);

impl Node {
    pub fn sessions(&self) -> Result<Shared, ApiError> {
        let leader = self.quorum.leader().borrow().clone();
        if !leader.active {
            return Err(not_controller());
        }
        let mut slot = self.sessions.0.lock();
        slot.take_if(|(epoch, _)| *epoch != leader.epoch);
        let timeout = self.config.settings().millis("broker.session.timeout.ms");
        Ok(slot
            .get_or_insert_with(|| {
                (leader.epoch, Arc::new(Mutex::new(Sessions::new(timeout, Instant::now()))))
            })
            .1
            .clone())
    }
}

pub(crate) async fn run(node: Arc<Node>) {
    let settings = node.config.settings();
    let rebalance_every =
        Duration::from_secs(settings.get("leader.imbalance.check.interval.seconds"));
    let (mut leader, mut rebalanced) = (node.quorum.leader(), Instant::now());
    while leader.wait_for(|leader| leader.active).await.is_ok() {
        let Ok(sessions) = node.sessions() else { continue };
        let rebalance = settings.flag("auto.leader.rebalance.enable")
            && rebalanced.elapsed() >= rebalance_every;
        if rebalance {
            rebalanced = Instant::now();
        }
        let (unclean_by_default, owner) =
            (settings.flag("unclean.leader.election.enable"), node.clone());
        let decided = node.controller.commit(move |controller| {
            // A controller in the same process as its only broker cannot outlive it, only stall with it.
            let is_alone = controller.image().brokers().all(|broker| broker.id == owner.id());
            for id in sessions
                .lock()
                .expired(controller.image(), Instant::now())
                .into_iter()
                .filter(|_| !is_alone)
            {
                tracing::warn!("fencing broker {id}: its heartbeats have stopped");
                controller.fence_broker(id);
            }
            controller.elect_unclean_leaders(unclean_by_default);
            if rebalance {
                controller.elect_preferred_leaders();
            }
            Ok(sessions.lock().next_expiry(controller.image()).filter(|_| !is_alone))
        });
        let next_check = Instant::now() + CHECK_INTERVAL;
        let next_expiry = decided.await.ok().flatten().unwrap_or(next_check);
        let wake_at = next_expiry.min(next_check).max(Instant::now());
        tokio::time::sleep_until(wake_at.into()).await;
        // This process was frozen, so the brokers' silence says nothing about them.
        if wake_at.elapsed() > settings.millis("broker.session.timeout.ms") / 2 {
            node.sessions.0.lock().take();
        }
    }
}

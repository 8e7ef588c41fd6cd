//! What the active controller does unasked: it fences silent brokers, and moves leaders.

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::Settings;
use ferry_env::clock;
use ferry_metadata::config::{keys, topic_keys};

use super::ControllerHandle;

/// The longest wait before a leaderless partition gets an unclean election, where that is enabled.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(handle: Arc<ControllerHandle>, settings: Settings) {
    // The controller itself looks at what was changed for all brokers.
    let (settings, own_id) = (settings.at_start(), handle.quorum.identity.id);
    let rebalance_every =
        Duration::from_secs(settings.get(keys::LEADER_IMBALANCE_CHECK_INTERVAL_SECONDS));
    let (mut leader, mut rebalanced) = (handle.quorum.leader(), clock::instant());
    while leader.wait_for(|leader| leader.active).await.is_ok() {
        let Ok(sessions) = handle.sessions() else { continue };
        let rebalance = settings.get(keys::AUTO_LEADER_REBALANCE_ENABLE)
            && clock::since(rebalanced) >= rebalance_every;
        if rebalance {
            rebalanced = clock::instant();
        }
        let unclean_by_default = settings.get(topic_keys::UNCLEAN_LEADER_ELECTION_ENABLE);
        let decided = handle.commit(move |controller| {
            // A controller in the same process as its only broker cannot outlive it, only stall with it.
            let is_alone = controller.image().brokers().all(|broker| broker.id == own_id);
            for id in sessions
                .lock()
                .expired(controller.image(), clock::instant())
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
        let next_check = clock::instant() + CHECK_INTERVAL;
        let next_expiry = decided.await.ok().flatten().unwrap_or(next_check);
        let wake_at = next_expiry.min(next_check).max(clock::instant());
        tokio::time::sleep_until(wake_at.into()).await;
        // This process was frozen, so the brokers' silence says nothing about them.
        if clock::since(wake_at) > settings.get(keys::BROKER_SESSION_TIMEOUT_MS) / 2 {
            handle.sessions.lock().take();
        }
    }
}

//! The drivers of replication: followers fetch from their leaders, and leaders keep their ISRs true.

mod fetcher;
mod isr;
mod session;
mod throttles;

use std::collections::HashMap;
use std::sync::Arc;

use ferry_wire::NodeId;
pub(crate) use isr::submit as submit_isr_changes;
pub(crate) use throttles::{Side, Throttles, lists_replica};
use tokio::sync::{Notify, watch};

use crate::node::Node;
use fetcher::Followed;

#[derive(Default)]
pub(crate) struct Replication {
    /// Some follower is ready to join an ISR.
    pub joiner_waits: Notify,
    pub throttles: Throttles,
}

pub(crate) fn start(node: &Arc<Node>) {
    node.spawn_vital("keeping the ISRs", isr::maintain(node.clone()));
    node.spawn_vital("assigning replica fetchers", assign_fetchers(node.clone()));
}

/// Runs `num.replica.fetchers` fetchers for each broker that leads something here. Mirrored
/// partitions get as many again, since a backlog makes its fetcher wait for the disk.
async fn assign_fetchers(node: Arc<Node>) {
    let per_leader: usize = node.config.settings().get("num.replica.fetchers");
    let mut fetchers = HashMap::<(NodeId, bool, usize), watch::Sender<Vec<Followed>>>::new();
    let mut images = node.metadata.subscribe();
    loop {
        let mut wanted = HashMap::<_, Vec<_>>::new();
        for partition in node.replicas.all() {
            if let Some(following) = partition.following() {
                let lane = (partition.topic_id().0.as_u128() as usize)
                    .wrapping_add(partition.name().partition as usize);
                wanted
                    .entry((following.leader, following.mirrored, lane % per_leader))
                    .or_default()
                    .push(Followed { partition, following });
            }
        }
        fetchers.retain(|key, _| wanted.contains_key(key));
        for (key @ (leader, ..), partitions) in wanted {
            let fetcher = fetchers.entry(key).or_insert_with(|| {
                let (sender, assigned) = watch::channel(Vec::new());
                node.spawn_vital("a replica fetcher", fetcher::run(node.clone(), leader, assigned));
                sender
            });
            fetcher.send_replace(partitions);
        }
        if images.changed().await.is_err() {
            return;
        }
    }
}

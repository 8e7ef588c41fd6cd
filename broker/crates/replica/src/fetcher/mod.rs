//! Followers fetch from their leaders.

mod replica_fetcher;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

use ferry_cluster::Peers;
use ferry_env::Lifetime;
use ferry_metadata::config::keys;
use ferry_wire::NodeId;
use tokio::sync::watch;

use self::replica_fetcher::Followed;
use crate::manager::ReplicaManager;
use crate::partition::Following;

/// Runs `num.replica.fetchers` fetchers for each broker that leads something here. Mirrored
/// partitions get as many again, since a backlog makes its fetcher wait for the disk.
pub(crate) async fn assign_fetchers(
    replicas: Arc<ReplicaManager>,
    peers: Peers,
    lifetime: Arc<Lifetime>,
) {
    let mut fetchers = HashMap::<(NodeId, bool, usize), watch::Sender<Vec<Followed>>>::new();
    let mut images = replicas.metadata.subscribe();
    let mut placed = HashMap::new();
    loop {
        let before: HashMap<_, (Following, usize)> = std::mem::take(&mut placed);
        let per_leader: usize = replicas.settings.get(keys::NUM_REPLICA_FETCHERS);
        let mut wanted = HashMap::<_, Vec<_>>::new();
        for partition in replicas.all() {
            if let Some(following) = partition.following() {
                let id = (partition.topic_id(), partition.name().partition);
                let spread = (id.0.0.as_u128() as usize).wrapping_add(id.1 as usize);
                // Only a new leadership voids the reply that its last fetcher may be waiting for.
                let kept = before.get(&id).filter(|(then, _)| *then == following);
                let number = kept.map_or(spread % per_leader, |(_, number)| *number);
                placed.insert(id, (following, number));
                wanted
                    .entry((following.leader, following.mirrored, number))
                    .or_default()
                    .push(Followed { partition, following });
            }
        }
        fetchers.retain(|key, _| wanted.contains_key(key));
        for (key @ (leader, ..), partitions) in wanted {
            let fetcher = fetchers.entry(key).or_insert_with(|| {
                let (sender, assigned) = watch::channel(Vec::new());
                let fetching =
                    replica_fetcher::run(replicas.clone(), peers.clone(), leader, assigned);
                lifetime.spawn_vital("a replica fetcher", fetching);
                sender
            });
            fetcher.send_replace(partitions);
        }
        if images.changed().await.is_err() {
            return;
        }
    }
}

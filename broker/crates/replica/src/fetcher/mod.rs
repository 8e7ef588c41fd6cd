//! Followers fetch from their leaders.

mod replica_fetcher;
mod session;

use std::collections::HashMap;
use std::sync::Arc;

use ferry_cluster::Peers;
use ferry_env::Lifetime;
use ferry_metadata::config::keys;
use ferry_wire::NodeId;
use futures::future::join_all;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use self::replica_fetcher::Followed;
use crate::manager::ReplicaManager;

/// Runs `num.replica.fetchers` fetchers for each broker that leads something here. Mirrored
/// partitions get as many again, since a backlog makes its fetcher wait for the disk.
pub(crate) async fn assign_fetchers(
    replicas: Arc<ReplicaManager>,
    peers: Peers,
    lifetime: Arc<Lifetime>,
) {
    let mut fetchers = HashMap::<(NodeId, bool, usize), watch::Sender<Vec<Followed>>>::new();
    let mut images = replicas.metadata.subscribe();
    let count = || replicas.settings.get(keys::NUM_REPLICA_FETCHERS);
    let (mut per_leader, mut running) = (count(), HashMap::<NodeId, TaskTracker>::new());
    let mut ending = Vec::new();
    loop {
        let now = count();
        if std::mem::replace(&mut per_leader, now) != now {
            fetchers.clear();
            ending.extend(running.drain().inspect(|(_, tasks)| _ = tasks.close()));
        }
        ending.retain(|(_, tasks)| !tasks.is_empty());
        let mut wanted = HashMap::<_, Vec<_>>::new();
        for partition in replicas.all() {
            if let Some(following) = partition.following() {
                let spread = (partition.topic_id().0.as_u128() as usize)
                    .wrapping_add(partition.name().partition as usize);
                wanted
                    .entry((following.leader, following.mirrored, spread % per_leader))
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
                // A reply that one of those is still waiting for would race this one's.
                let earlier = ending.iter().filter(|(of, _)| *of == leader);
                let earlier = Vec::from_iter(earlier.map(|(_, tasks)| tasks.clone()));
                let fetching = running.entry(leader).or_default().track_future(async move {
                    join_all(earlier.iter().map(TaskTracker::wait)).await;
                    fetching.await;
                });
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

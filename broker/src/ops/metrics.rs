//! The node's Prometheus metrics.

use std::sync::Arc;

use ferry_cluster::QuorumLeader;
use ferry_env::Lifetime;
use ferry_mirror::MirrorAdmin;
use ferry_replica::{ReplicaManager, ReplicaMetrics};
use ferry_storage::Folder;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::mirror_metrics::MirrorMetrics;
use super::network_metrics;
use crate::network::NetworkLimits;
use crate::request::RequestMetrics;

/// The parts of a running node that monitoring reads.
pub(crate) struct Monitored {
    pub lifetime: Arc<Lifetime>,
    pub quorum_leader: watch::Receiver<QuorumLeader>,
    pub replicas: Arc<ReplicaManager>,
    pub requests: Arc<RequestMetrics>,
    pub network: Arc<NetworkLimits>,
    /// A node that is only a controller runs no mirrors.
    pub mirrors: Option<MirrorAdmin>,
}

/// Writes all metrics, as they are now, as OpenMetrics text. With a node, it blocks the thread.
pub(super) fn render(
    node: Option<&Monitored>,
    folders: &[Arc<Folder>],
) -> Result<String, std::fmt::Error> {
    let (mut text, mut registry) = (String::new(), Registry::with_prefix("ferry"));
    let is_left_out = |folder: &Arc<Folder>| {
        let mut log_dirs = node.iter().flat_map(|node| node.replicas.log_dirs());
        log_dirs.any(|it| Arc::ptr_eq(&it.folder, folder) && !it.is_in_use())
    };
    let offline =
        folders.iter().filter(|folder| !folder.is_online() || is_left_out(folder)).count();
    let help = "Folders whose disk is full, fails or hangs";
    registry.register("offline_log_dirs", help, ConstGauge::new(offline as i64));
    if let Some(node) = node {
        register_requests(&mut registry, &node.requests);
        register_upkeep(&mut registry, &node.replicas.metrics);
        register_gauges(&mut registry, node);
        network_metrics::register(&mut registry, &node.network);
        let mirrors = node.mirrors.as_ref().map(MirrorAdmin::describe_all).unwrap_or_default();
        registry.register_collector(Box::new(MirrorMetrics(mirrors)));
    }
    encode(&mut text, &registry)?;
    Ok(text)
}

fn register_requests(registry: &mut Registry, metrics: &RequestMetrics) {
    registry.register("received_bytes", "Bytes of requests", metrics.received_bytes.clone());
    registry.register("sent_bytes", "Bytes of responses", metrics.sent_bytes.clone());
    let help = "Records that clients wrote";
    registry.register("produced_records", help, metrics.produced_records.clone());
    let help = "Batches refused, by error";
    registry.register("refused_writes", help, metrics.refused_writes.clone());
    let help = "Time to handle a request, long polls included";
    registry.register("request_duration_seconds", help, metrics.request_seconds.clone());
}

fn register_upkeep(registry: &mut Registry, metrics: &ReplicaMetrics) {
    let help = "Damaged replicas that became sound again";
    registry.register("repaired_partitions", help, metrics.repaired_partitions.clone());
    let help = "Bytes that the scrubber has checked";
    registry.register("scrubbed_bytes", help, metrics.scrubbed_bytes.clone());
    let help = "Partitions whose syncing, retention or compaction fails, by task";
    registry.register("failing_upkeep_partitions", help, metrics.failing_upkeep.clone());
}

fn register_gauges(registry: &mut Registry, Monitored { replicas, quorum_leader, .. }: &Monitored) {
    let (image, here) = (replicas.metadata.image(), replicas.all());
    let all = || image.topics().flat_map(|topic| &topic.partitions);
    let led = all().filter(|it| it.leader == replicas.identity.id);
    let under_replicated = led.filter(|it| it.isr.len() < it.replicas.len()).count();
    let leaderless = all().filter(|it| it.leader.known().is_none()).count();
    let damaged = || here.iter().filter(|partition| partition.reader().has_lost_records());
    let beyond_repair = damaged().filter(|it| it.is_beyond_repair()).count();
    let fenced = image.brokers().filter(|broker| broker.fenced).count();
    let log_bytes = here.iter().map(|partition| partition.reader().size() as usize).sum();
    let is_active = quorum_leader.borrow().active;
    let mut gauge = |name: &str, help: &str, value: usize| {
        registry.register(name, help, ConstGauge::new(value as i64));
    };
    gauge("topics", "Topics in the cluster", image.topics().count());
    gauge("partitions", "Partitions on this broker", here.len());
    gauge("offline_partitions", "Partitions whose log is unusable", replicas.offline_count());
    let help = "Replicas here that may lack records that they had";
    gauge("damaged_partitions", help, damaged().count());
    let help = "Partitions led here that lack records of which no copy is left";
    gauge("partitions_beyond_repair", help, beyond_repair);
    let help = "Partitions led here that have a replica outside the ISR";
    gauge("under_replicated_partitions", help, under_replicated);
    gauge("leaderless_partitions", "Partitions of the cluster that have no leader", leaderless);
    gauge("active_controller", "1 on the quorum's leader", is_active.into());
    gauge("fenced_brokers", "Brokers of the cluster that are registered but do not serve", fenced);
    let unconfirmed = || here.iter().filter_map(|partition| partition.unconfirmed_count());
    let help = "Partitions led here that wait for a synchronous mirror";
    gauge("awaiting_mirror_partitions", help, unconfirmed().count());
    let help = "Offsets of those partitions that only the mirror has yet to confirm";
    gauge("awaiting_mirror_records", help, unconfirmed().sum::<i64>() as usize);
    gauge("log_bytes", "Size of this broker's partitions", log_bytes);
    gauge("metadata_offset", "End of the metadata applied", image.end_offset().0 as usize);
}

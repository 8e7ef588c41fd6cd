//! The node's Prometheus metrics.

use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::records::Partition;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::mirror_metrics::MirrorMetrics;
use crate::mirror::describe::describe_all;
use crate::node::Node;
use crate::storage::Folder;

type Label<T> = [(&'static str, T); 1];

#[derive(Debug)]
pub(crate) struct Metrics {
    registry: Registry,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub produced_records: Counter,
    pub repaired_partitions: Counter,
    pub scrubbed_bytes: Counter,
    damaged_partitions: Gauge,
    partitions_beyond_repair: Gauge,
    refused_writes: Family<Label<String>, Counter>,
    request_seconds: Family<Label<&'static str>, Histogram>,
    topics: Gauge,
    partitions: Gauge,
    offline_partitions: Gauge,
    under_replicated_partitions: Gauge,
    active_controller: Gauge,
    fenced_brokers: Gauge,
    leaderless_partitions: Gauge,
    failing_upkeep: Family<Label<&'static str>, Gauge>,
    log_bytes: Gauge,
    metadata_offset: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("ferry");
        let r = &mut registry;
        let from_100_microseconds = || Histogram::new(exponential_buckets(0.0001, 4.0, 10));
        Self {
            received_bytes: add(r, "received_bytes", "Bytes of requests", Counter::default()),
            sent_bytes: add(r, "sent_bytes", "Bytes of responses", Counter::default()),
            produced_records: add(
                r,
                "produced_records",
                "Records that clients wrote",
                Counter::default(),
            ),
            repaired_partitions: add(
                r,
                "repaired_partitions",
                "Damaged replicas that became sound again",
                Counter::default(),
            ),
            scrubbed_bytes: add(
                r,
                "scrubbed_bytes",
                "Bytes that the scrubber has checked",
                Counter::default(),
            ),
            damaged_partitions: add(
                r,
                "damaged_partitions",
                "Replicas here that may lack records that they had",
                Gauge::default(),
            ),
            partitions_beyond_repair: add(
                r,
                "partitions_beyond_repair",
                "Partitions led here that lack records of which no copy is left",
                Gauge::default(),
            ),
            refused_writes: add(
                r,
                "refused_writes",
                "Batches refused, by error",
                Family::default(),
            ),
            request_seconds: add(
                r,
                "request_duration_seconds",
                "Time to handle a request, long polls included",
                Family::new_with_constructor(from_100_microseconds),
            ),
            topics: add(r, "topics", "Topics in the cluster", Gauge::default()),
            partitions: add(r, "partitions", "Partitions on this broker", Gauge::default()),
            offline_partitions: add(
                r,
                "offline_partitions",
                "Partitions whose log is unusable",
                Gauge::default(),
            ),
            under_replicated_partitions: add(
                r,
                "under_replicated_partitions",
                "Partitions led here that have a replica outside the ISR",
                Gauge::default(),
            ),
            active_controller: add(
                r,
                "active_controller",
                "1 on the quorum's leader",
                Gauge::default(),
            ),
            fenced_brokers: add(
                r,
                "fenced_brokers",
                "Brokers of the cluster that are registered but do not serve",
                Gauge::default(),
            ),
            leaderless_partitions: add(
                r,
                "leaderless_partitions",
                "Partitions of the cluster that have no leader",
                Gauge::default(),
            ),
            failing_upkeep: add(
                r,
                "failing_upkeep_partitions",
                "Partitions whose syncing, retention or compaction fails, by task",
                Family::default(),
            ),
            log_bytes: add(r, "log_bytes", "Size of this broker's partitions", Gauge::default()),
            metadata_offset: add(
                r,
                "metadata_offset",
                "End of the metadata applied",
                Gauge::default(),
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn observe_request(&self, api: &'static str, took: Duration) {
        self.request_seconds.get_or_create(&[("api", api)]).observe(took.as_secs_f64());
    }

    pub fn set_failing_upkeep(&self, task: &'static str, partitions: usize) {
        self.failing_upkeep.get_or_create(&[("task", task)]).set(partitions as i64);
    }

    pub fn count_refused_write(&self, error: kafka_protocol::ResponseError) {
        self.refused_writes.get_or_create(&[("error", format!("{error:?}"))]).inc();
    }
}

/// Reads the gauges afresh and writes all metrics as OpenMetrics text.
pub(super) fn render(
    node: Option<&Node>,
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
    add(&mut registry, "offline_log_dirs", help, <Gauge>::default()).set(offline as i64);
    if let Some(node) = node {
        read_gauges(node, &mut registry);
        encode_registry(&mut text, &node.metrics.registry)?;
    }
    encode(&mut text, &registry)?;
    Ok(text)
}

/// What is not kept from one reading to the next goes into `of_now`.
fn read_gauges(node: &Node, of_now: &mut Registry) {
    let (metrics, image, partitions) = (&node.metrics, node.metadata.image(), node.replicas.all());
    metrics.topics.set(image.topics().count() as i64);
    metrics.partitions.set(partitions.len() as i64);
    metrics.offline_partitions.set(node.replicas.offline_count() as i64);
    metrics
        .log_bytes
        .set(partitions.iter().map(|partition| partition.reader().size() as i64).sum());
    let lacks_replica = |partition: &&Partition| {
        partition.leader == node.id() && partition.isr.len() < partition.replicas.len()
    };
    let led = image.topics().flat_map(|topic| &topic.partitions).filter(lacks_replica);
    metrics.under_replicated_partitions.set(led.count() as i64);
    metrics.active_controller.set(node.quorum.leader().borrow().active.into());
    metrics.fenced_brokers.set(image.brokers().filter(|broker| broker.fenced).count() as i64);
    let all = image.topics().flat_map(|topic| &topic.partitions);
    metrics.leaderless_partitions.set(all.filter(|it| it.leader.known().is_none()).count() as i64);
    // A counter that first appears above zero shows no rate, so its alert would miss the errors.
    drop(metrics.refused_writes.get_or_create(&[("error", "KafkaStorageError".into())]));
    metrics.metadata_offset.set(image.end_offset().0);
    let damaged = partitions.iter().filter(|partition| partition.reader().has_lost_records());
    metrics.damaged_partitions.set(damaged.clone().count() as i64);
    metrics.partitions_beyond_repair.set(damaged.filter(|it| it.is_beyond_repair()).count() as i64);
    of_now.register_collector(Box::new(MirrorMetrics(describe_all(node))));
    super::network_metrics::register(of_now, &node.network);
}

//! What the replicas' own tasks count.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

#[derive(Debug, Default)]
pub struct ReplicaMetrics {
    pub repaired_partitions: Counter,
    pub scrubbed_bytes: Counter,
    /// It has a gauge for each kind of upkeep.
    pub failing_upkeep: Family<[(&'static str, &'static str); 1], Gauge>,
}

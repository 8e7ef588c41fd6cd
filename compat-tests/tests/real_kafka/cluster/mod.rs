//! Three Ferry processes as one cluster.

mod faults;
mod live_mirror;
mod migration;
mod stock_kafka;
pub mod traffic;
mod walk;

use ferry_compat_tests::{FerryCluster, FerryClusterBuilder};

/// A cluster that soon notices a fault, and soon gives a mended node its partitions back.
fn brisk_cluster() -> FerryClusterBuilder {
    FerryCluster::builder().monitored().set_all(&[
        ("default.replication.factor", "3"),
        ("min.insync.replicas", "2"),
        ("replica.lag.time.max.ms", "3000"),
        ("request.timeout.ms", "3000"),
        ("leader.imbalance.check.interval.seconds", "1"),
    ])
}

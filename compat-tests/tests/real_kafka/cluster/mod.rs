//! Three Ferry processes as one cluster.

mod bad_disks;
mod damage;
mod failed_folder;
mod faults;
mod live_mirror;
mod migration;
mod stock_kafka;
pub mod traffic;
mod voters;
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
        ("log.dir.failure.timeout.ms", "4000"),
        ("log.initial.task.delay.ms", "500"),
        ("log.scrubber.interval.ms", "2000"),
        // Each replica compacts at its own pace, and the tests compare their bytes.
        ("log.cleaner.enable", "false"),
    ])
}

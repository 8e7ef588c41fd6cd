//! A broker's partitions: their logs, their leaders and followers, and their repairs.
//!
//! | Part | Job |
//! |---|---|
//! | `replication` | Decides, without I/O, on the ISR, the high watermark and a follower's truncation |
//! | `partition` | Owns one log, and knows whether this broker leads it |
//! | `manager` | Opens, deletes and closes partitions to match the metadata |
//! | `fetcher`, `isr`, `throttles` | Copy from leaders, and keep each ISR true |
//! | `health`, `scrubber`, `repair` | Report, find and mend damage |
//! | `mover` | Copies logs from one of `log.dirs` to another |
//! | `maintenance` | Syncs, retention and compaction |
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod fetcher;
mod health;
mod isr;
mod maintenance;
mod manager;
mod metrics;
mod mirror_source;
mod mover;
mod partition;
mod rate_limiter;
mod repair;
pub mod replication;
mod scrubber;
mod throttles;

use std::sync::Arc;

use ferry_cluster::{ControllerChannel, Peers};
use ferry_env::Lifetime;

pub use crate::health::HealthReporter;
pub use crate::manager::{LogDir, ReplicaManager, clean_shutdown_epoch};
pub use crate::metrics::ReplicaMetrics;
pub use crate::mirror_source::{MirrorSource, SourceHoldings};
pub use crate::partition::{Leadership, Partition, Place};
pub use crate::rate_limiter::RateLimiter;
use crate::repair::Repairer;
pub use crate::repair::read_replica;
pub use crate::throttles::{ThrottleSide, lists_replica};

/// Starts the tasks that keep the logs replicated, sound and tidy.
pub fn start(
    lifetime: &Arc<Lifetime>,
    replicas: &Arc<ReplicaManager>,
    peers: &Peers,
    controller: &ControllerChannel,
    mirror_source: Arc<dyn MirrorSource>,
) {
    let checkpoints = manager::write_checkpoints(replicas.clone(), lifetime.clone());
    lifetime.spawn_vital("writing checkpoints", checkpoints);
    let repairer = Repairer {
        replicas: replicas.clone(),
        peers: peers.clone(),
        controller: controller.clone(),
        mirror_source: mirror_source.clone(),
    };
    lifetime.spawn_vital("repairing replicas", repairer.run());
    lifetime.spawn_vital("the scrubber", scrubber::run(replicas.clone()));
    lifetime.spawn_vital("moving logs", mover::run(replicas.clone()));
    maintenance::start(lifetime, replicas, &mirror_source);
    lifetime.spawn_vital("keeping the ISRs", isr::maintain(replicas.clone(), controller.clone()));
    let fetchers = fetcher::assign_fetchers(replicas.clone(), peers.clone(), lifetime.clone());
    lifetime.spawn_vital("assigning replica fetchers", fetchers);
}

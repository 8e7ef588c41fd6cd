//! Clients and an operator. Each checks what it is told while the faults strike, and checks all
//! that it was promised once they have ended.

mod forwarding;
mod groups;
mod metadata;
mod mirror;
mod records;
mod synchronous;
mod topics;
mod transactions;
mod voters;

use futures::future::{LocalBoxFuture, join_all};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::machine::up_to_millis;

/// Each run loads one layer most, so that its faults go deep there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    Quorum,
    /// The same, while an operator changes the voters.
    Voters,
    Replication,
    Coordinators,
    Mirror,
    Forwarding,
    Synchronous,
}

impl Workload {
    pub fn of(seed: u64) -> Self {
        use Workload::*;
        let quorum = if seed % 14 == 7 { Voters } else { Quorum };
        [quorum, Replication, Coordinators, Mirror, Mirror, Forwarding, Synchronous]
            [seed as usize % 7]
    }

    /// A fourth node is only a broker. It observes the quorum, and replicas can move to it.
    pub fn nodes(self) -> u8 {
        if matches!(self, Self::Quorum | Self::Voters | Self::Replication) && rand::random() {
            4
        } else {
            3
        }
    }

    pub fn settings(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Replication => {
                &[("log.initial.task.delay.ms", "0"), ("log.scrubber.interval.ms", "1500")]
            }
            Self::Mirror | Self::Forwarding | Self::Synchronous => {
                &[("mirror.failed.retry.max.backoff.ms", "1000"), ("mirror.auto.fetchers.max", "2")]
            }
            Self::Quorum | Self::Voters | Self::Coordinators => &[],
        }
    }

    pub fn partition_to_damage(self) -> Option<&'static str> {
        (self == Self::Replication).then_some(records::PARTITION)
    }

    /// Sets the workload up, runs it beside `faults`, and makes its last checks after them.
    pub async fn run(self, cluster: &'static Cluster, faults: impl Future<Output = ()>) {
        let calm = &Calm::default();
        let clients: Vec<LocalBoxFuture<'_, ()>> = match self {
            Self::Quorum => vec![Box::pin(metadata::run(cluster, calm))],
            Self::Voters => {
                vec![Box::pin(metadata::run(cluster, calm)), Box::pin(voters::run(cluster, calm))]
            }
            Self::Replication => {
                records::set_up(cluster).await;
                vec![Box::pin(records::run(cluster, calm))]
            }
            Self::Coordinators => {
                transactions::set_up(cluster).await;
                vec![
                    Box::pin(groups::run(cluster, calm)),
                    Box::pin(transactions::run(cluster, calm, true)),
                ]
            }
            Self::Mirror => {
                vec![Box::pin(mirror::run(cluster, mirror::set_up(cluster).await, calm))]
            }
            Self::Forwarding => {
                vec![Box::pin(forwarding::run(cluster, forwarding::set_up(cluster).await, calm))]
            }
            Self::Synchronous => {
                vec![Box::pin(synchronous::run(synchronous::set_up(cluster).await, calm))]
            }
        };
        let faults = async {
            faults.await;
            tracing::info!("the faults have ended");
            calm.0.cancel();
        };
        tokio::join!(faults, join_all(clients));
    }
}

/// Comes when the faults have ended, and every node serves.
#[derive(Default)]
struct Calm(CancellationToken);

impl Calm {
    /// Waits a moment between two of a client's actions. Returns false once there is calm.
    async fn is_awaited_after(&self, most_millis: u64) -> bool {
        self.0.run_until_cancelled(sleep(up_to_millis(most_millis))).await.is_some()
            && !self.has_come()
    }

    fn has_come(&self) -> bool {
        self.0.is_cancelled()
    }
}

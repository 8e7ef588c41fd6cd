//! A walk during which every log keeps moving from one of its node's disks to the other.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::eventually;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::faults::Fault::{Kill, PowerCut, PowerCutOfAll};
use super::{Walk, seeds};

/// Returns how many moves are under way. If there is none, it asks for one of each log, if it `may`.
async fn swap_disks(address: &str, may: bool) -> Result<usize> {
    let config = ferry_client::ClientConfig::new(address)?;
    let node = ferry_client::Connection::connect(address, &config).await?;
    let folders = node.send(&DescribeLogDirsRequest::default().with_topics(None)).await?.results;
    let logs = folders.iter().flat_map(|it| &it.topics).flat_map(|it| &it.partitions);
    let under_way = logs.filter(|log| log.is_future_key).count();
    if may && under_way == 0 {
        let dirs = folders.iter().zip(folders.iter().rev()).map(|(from, to)| {
            let topics = from.topics.iter().map(|topic| {
                let indexes = topic.partitions.iter().map(|it| it.partition_index).collect();
                AlterReplicaLogDirTopic::default()
                    .with_name(topic.name.clone())
                    .with_partitions(indexes)
            });
            AlterReplicaLogDir::default()
                .with_path(to.log_dir.clone())
                .with_topics(topics.collect())
        });
        node.send(&AlterReplicaLogDirsRequest::default().with_dirs(dirs.collect())).await?;
    }
    Ok(under_way)
}

/// It walks only the first of the seeds, unless `FERRY_SEEDS` names them.
#[tokio::test(flavor = "multi_thread")]
async fn logs_that_keep_moving_between_disks_outlive_power_cuts() -> Result<()> {
    let count = if std::env::var_os("FERRY_SEEDS").is_some() { usize::MAX } else { 1 };
    for seed in seeds()?.into_iter().take(count) {
        walk(seed).await.with_context(|| format!("to run this again, set FERRY_SEEDS={seed}"))?;
    }
    Ok(())
}

async fn walk(seed: u64) -> Result<()> {
    let (mut walk, mut random) = (Walk::start(2, true).await?, SmallRng::seed_from_u64(seed));
    let addresses = Vec::from_iter(walk.machines.cluster.nodes.iter().map(|it| it.bootstrap()));
    let is_over = Cell::new(false);
    let moving = async {
        while !is_over.get() {
            for address in &addresses {
                let _unless_it_is_down = swap_disks(address, true).await;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let faults = async {
        let stepped = async {
            for (step, fault) in (1..).zip([PowerCut, PowerCutOfAll, Kill, PowerCutOfAll]) {
                walk.step(step, fault, &mut random).await.with_context(|| format!("{fault:?}"))?;
            }
            anyhow::Ok(())
        };
        let outcome = stepped.await;
        is_over.set(true);
        outcome
    };
    tokio::join!(faults, moving).0?;
    for (address, node) in addresses.iter().zip(&walk.machines.cluster.nodes) {
        eventually("the end of the moves", async || {
            ensure!(swap_disks(address, false).await? == 0, "a log is still moving");
            Ok(())
        })
        .await?;
        let log = node.log();
        ensure!(log.contains("moved the log") && !log.contains("has failed"), "{log}");
    }
    walk.finish(true, &mut random).await
}

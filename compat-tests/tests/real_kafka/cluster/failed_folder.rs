//! What the rest of a cluster, and an operator, see of a log folder that fails.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Ferry, FerryCluster, eventually};
use ferry_wire::TopicPartition;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeLogDirsRequest;

const METADATA_LOG: &str = "__cluster_metadata-0";
const OFFLINE: &str = "ferry_offline_log_dirs";

pub struct FailingFolder {
    node: usize,
    path: PathBuf,
    partitions: Vec<TopicPartition>,
    holds_metadata: bool,
}

impl FailingFolder {
    /// Call it while the folder still works.
    pub async fn look_at(cluster: &FerryCluster, node: usize, path: &Path) -> Result<Self> {
        let mut partitions = cluster.client().all_partitions().await?;
        partitions.retain(|partition| path.join(partition.to_string()).is_dir());
        ensure!(!partitions.is_empty(), "{} holds no replica", path.display());
        let holds_metadata = path.join(METADATA_LOG).is_dir();
        Ok(Self { node, path: path.into(), partitions, holds_metadata })
    }

    /// Waits until its replicas have left the ISR and others lead. Returns how long that took.
    pub async fn gets_out_of_the_way(&self, cluster: &FerryCluster) -> Result<Duration> {
        let began = Instant::now();
        let witness = cluster.nodes[(self.node + 1) % FerryCluster::SIZE].client();
        let moved = eventually("the failed folder's partitions to move", async || {
            let metadata = witness.cluster()?.metadata().await?;
            for name in &self.partitions {
                let partition = metadata.partition(name).context("a partition is gone")?;
                let is_in_sync = partition.isr.iter().any(|id| id.0 as usize == self.node);
                ensure!(partition.leader.is_some() && !is_in_sync, "{name} has {partition:?}");
            }
            Ok(())
        });
        // Monitoring asks from the first moment, so a scrape meets the disk before the node knows.
        let shown = eventually("the failed folder to show", async || {
            self.shows(&cluster.nodes[self.node]).await
        });
        let (took, ()) = tokio::try_join!(async { moved.await.map(|()| began.elapsed()) }, shown)?;
        Ok(took)
    }

    pub async fn comes_back(&self, cluster: &FerryCluster) -> Result<()> {
        eventually("the folder to come back", async || {
            ensure!(cluster.nodes[self.node].metric(OFFLINE).await? == 0.0, "it is offline");
            Ok(())
        })
        .await?;
        cluster.wait_until_whole().await
    }

    async fn shows(&self, node: &Ferry) -> Result<()> {
        ensure!(node.metric(OFFLINE).await? == 1.0, "{OFFLINE} is not 1");
        // Without its metadata log, a node answers no client.
        if self.holds_metadata {
            return Ok(());
        }
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let folders = node.client().connect().await?.send(&request).await?.results;
        let failed = folders.iter().filter(|folder| folder.error_code != 0);
        let failed = Vec::from_iter(failed.map(|it| (Path::new(&*it.log_dir), it.error_code)));
        let expected = (&*self.path, ResponseError::KafkaStorageError.code());
        ensure!(failed == [expected], "DescribeLogDirs has the errors {failed:?}");
        Ok(())
    }
}

//! A mirror of another Ferry process, whose topic keeps growing.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferry_compat_tests::{Client, Ferry, FerryCluster, eventually};
use ferry_wire::TopicPartition;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::equality::check_same_bytes;

const TOPIC: &str = "mirrored";
const WRITE_INTERVAL: Duration = Duration::from_millis(50);

pub struct LiveMirror {
    source: Ferry,
    copy: Client,
    partitions: Vec<TopicPartition>,
    /// Dropping it stops the writer.
    keep_writing: oneshot::Sender<()>,
    writer: JoinHandle<Result<()>>,
}

impl LiveMirror {
    pub async fn start(cluster: &FerryCluster, topic_configs: &[(&str, &str)]) -> Result<Self> {
        let source = Ferry::start().await?;
        source.client().create_topic(TOPIC, 3, topic_configs).await?;
        let partitions = source.client().partitions(&[TOPIC]).await?;
        let (keep_writing, stop) = oneshot::channel();
        let writer = tokio::spawn(write(source.client(), partitions.clone(), stop));
        let node = &cluster.nodes[0];
        node.create_mirror("m", &source.bootstrap(), &[("replication.factor", "3")]).await?;
        node.mirrors(&["--start", "--mirror", "m", "--topics", TOPIC]).await?.success()?;
        Ok(Self { source, copy: cluster.client(), partitions, keep_writing, writer })
    }

    /// Waits until the copy has all that the source has now.
    pub async fn goes_on(&self) -> Result<()> {
        catch_up(&self.source.client(), &self.copy, &self.partitions).await
    }

    /// The stopped copy must hold its source's very bytes.
    pub async fn stop_and_check(self, cluster: &FerryCluster) -> Result<()> {
        drop(self.keep_writing);
        self.writer.await??;
        catch_up(&self.source.client(), &self.copy, &self.partitions).await?;
        cluster.nodes[0].mirrors(&["--stop", "--mirror", "m"]).await?.success()?;
        check_same_bytes(&self.source.client(), &self.copy, &[TOPIC]).await
    }
}

async fn catch_up(source: &Client, copy: &Client, partitions: &[TopicPartition]) -> Result<()> {
    for partition in partitions {
        let end = source.offsets(partition).await?.end;
        eventually("the mirror to catch up", async || {
            let copied = copy.copied_end(partition).await?;
            ensure!(copied >= end, "{partition} is copied to {copied} of {end}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn write(
    source: Client,
    partitions: Vec<TopicPartition>,
    mut stop: oneshot::Receiver<()>,
) -> Result<()> {
    let writer = source.writer(&[("enable.idempotence", "true")])?;
    for (number, partition) in partitions.iter().cycle().enumerate() {
        writer.write(partition, [format!("{number:0200}")]).await?;
        if tokio::time::timeout(WRITE_INTERVAL, &mut stop).await.is_ok() {
            break;
        }
    }
    Ok(())
}

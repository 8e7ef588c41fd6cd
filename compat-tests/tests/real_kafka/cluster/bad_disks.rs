//! One bad replica never costs what two good ones hold, and its node comes back by itself.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferry_compat_tests::{
    Disk, DiskFault, Ferry, FerryCluster, Isolation, Scratch, Tmpfs, eventually, files_ending,
};
use ferry_wire::TopicPartition;

use super::brisk_cluster;
use super::damage::{flip_bit, replica_on, shorten};
use super::failed_folder::FailingFolder;
use super::traffic::Traffic;
use crate::equality::check_equal;

const TOPIC: &str = "orders";
/// Partition N prefers node N as its leader.
const REPLICAS: [&[i32]; 3] = [&[0, 1, 2], &[1, 2, 0], &[2, 0, 1]];
const SMALL_SEGMENTS: [(&str, &str); 1] = [("segment.bytes", "1048576")];

/// A topic whose partitions all hold the same acknowledged values.
struct Orders {
    partitions: Vec<TopicPartition>,
    values: Vec<String>,
}

impl Orders {
    async fn write(
        cluster: &FerryCluster,
        partitions: usize,
        count: usize,
        configs: &[(&str, &str)],
    ) -> Result<Self> {
        let client = cluster.client();
        client.create_topic_on(TOPIC, &REPLICAS[..partitions], configs).await?;
        cluster.wait_until_whole().await?;
        let partitions = client.partitions(&[TOPIC]).await?;
        let values = Vec::from_iter((0..count).map(|number| format!("{number:0700}")));
        let writer = client.writer(&[("enable.idempotence", "true"), ("batch.size", "50000")])?;
        for partition in &partitions {
            writer.write(partition, &values).await?;
        }
        cluster.wait_until_equal(&partitions).await?;
        Ok(Self { partitions, values })
    }

    /// Every replica must have every value, and the damaged ones must serve them when they lead.
    async fn check(&self, cluster: &FerryCluster) -> Result<()> {
        let client = cluster.client();
        cluster.wait_until_equal(&self.partitions).await?;
        cluster.wait_until_whole().await?;
        for (node, partition) in self.partitions.iter().enumerate() {
            eventually("the preferred leader", async || {
                ensure!(client.leader(partition).await? == node, "another leads {partition}");
                ensure!(cluster.nodes[node].metric("ferry_damaged_partitions").await? == 0.0);
                Ok(())
            })
            .await?;
        }
        let stored = client.values(TOPIC, Isolation::ReadCommitted).await?;
        check_equal(&vec![&self.values[..]; self.partitions.len()].concat(), &stored)
    }
}

fn files(node: &Ferry, partition: &TopicPartition, suffix: &str) -> Result<Vec<PathBuf>> {
    files_ending(&node.log_dir_of(partition)?.join(partition.to_string()), suffix)
}

async fn check_repaired(node: &Ferry, partition: &TopicPartition) -> Result<()> {
    ensure!(!files(node, partition, ".damaged")?.is_empty(), "the bad bytes were not kept");
    eventually("the repair to be counted", async || {
        ensure!(node.metric("ferry_repaired_partitions_total").await? >= 1.0);
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_in_a_newest_segment_and_a_kill_of_all_nodes_lose_nothing() -> Result<()> {
    let mut cluster = brisk_cluster().set("log.scrubber.enable", "false").start().await?;
    let orders = Orders::write(&cluster, 3, 1_000, &[]).await?;
    // Whichever node is back first, it last led a partition of which its own replica is damaged.
    for (node, partition) in cluster.nodes.iter().zip(&orders.partitions) {
        flip_bit(&files(node, partition, ".log")?[0], 70_000, 0)?;
    }
    cluster.kill_all().await?;
    cluster.restart_all().await?;

    orders.check(&cluster).await?;
    for (node, partition) in cluster.nodes.iter().zip(&orders.partitions) {
        check_repaired(node, partition).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_older_segment_that_is_left_in_place_is_fetched_again() -> Result<()> {
    let mut cluster = brisk_cluster().start().await?;
    let orders = Orders::write(&cluster, 1, 5_000, &SMALL_SEGMENTS).await?;
    let partition = &orders.partitions[0];

    // Nobody reads the segment, so only the scrubber can find this.
    flip_bit(&files(&cluster.nodes[0], partition, ".log")?[1], 500_000, 3)?;
    orders.check(&cluster).await?;
    check_repaired(&cluster.nodes[0], partition).await?;

    cluster.nodes[0].stop().await?;
    shorten(&files(&cluster.nodes[0], partition, ".log")?[0], 500_000)?;
    cluster.nodes[0].restart().await?;
    orders.check(&cluster).await?;
    check_repaired(&cluster.nodes[0], partition).await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_segment_that_is_moved_away_is_fetched_before_its_replica_is_in_sync() -> Result<()>
{
    let mut cluster = brisk_cluster().set("log.scrubber.enable", "false").start().await?;
    let orders = Orders::write(&cluster, 1, 5_000, &SMALL_SEGMENTS).await?;
    let (partition, elsewhere) = (&orders.partitions[0], Scratch::new()?);
    let whole = replica_on(&cluster.nodes[0], partition)?;
    for place in [1, 0] {
        cluster.nodes[0].stop().await?;
        let segment = &files(&cluster.nodes[0], partition, ".log")?[place];
        fs::rename(segment, elsewhere.file("segment"))?;
        cluster.nodes[0].restart().await?;

        cluster.wait_until_whole().await?;
        ensure!(replica_on(&cluster.nodes[0], partition)? == whole, "it is in sync with a hole");
        orders.check(&cluster).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_leave_a_full_disk_and_return_when_there_is_room() -> Result<()> {
    let metadata = Scratch::new()?;
    survive_a_full_disk(Some(&metadata.file("metadata"))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_leave_a_full_disk_that_also_holds_the_metadata_log() -> Result<()> {
    survive_a_full_disk(None).await
}

async fn survive_a_full_disk(metadata_dir: Option<&str>) -> Result<()> {
    let disk = Tmpfs::mount()?;
    let mut builder = brisk_cluster().set_on(0, "log.dirs", &disk.folder().to_string_lossy());
    if let Some(folder) = metadata_dir {
        builder = builder.set_on(0, "metadata.log.dir", folder);
    }
    let cluster = builder.start().await?;
    let client = cluster.client();
    let mut traffic = Traffic::start(client.clone()).await?;
    traffic.goes_on().await?;
    let orders = Orders::write(&cluster, 1, 100, &[]).await?;
    orders.check(&cluster).await?;

    let folder = FailingFolder::look_at(&cluster, 0, &disk.folder()).await?;
    disk.fill()?;
    println!("The partitions moved in {:.1?}", folder.gets_out_of_the_way(&cluster).await?);
    traffic.goes_on().await?;

    disk.make_room()?;
    folder.comes_back(&cluster).await?;
    traffic.goes_on().await?;
    traffic.stop_and_check().await?;
    orders.check(&cluster).await?;
    cluster.wait_until_equal(&client.all_partitions().await?).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_whose_sync_failed_before_a_kill_is_not_whole() -> Result<()> {
    let (disk, metadata) = (Disk::mount()?, Scratch::new()?);
    let mut cluster = brisk_cluster()
        .set_on(0, "log.dirs", &disk.folder().to_string_lossy())
        .set_on(0, "metadata.log.dir", &metadata.file("metadata"))
        .start()
        .await?;
    let mut orders = Orders::write(&cluster, 1, 1_000, &[("flush.messages", "1002")]).await?;
    orders.check(&cluster).await?;
    let partition = orders.partitions[0].clone();
    let settings = [("acks", "1"), ("retries", "0"), ("message.timeout.ms", "0")];
    let writer = cluster.client().writer(&settings)?;
    writer.write(&partition, ["unsynced"]).await?;
    orders.values.push("unsynced".into());
    orders.check(&cluster).await?;

    // With no quorum left, nobody hears of the failure, and node 0 stays the leader.
    cluster.nodes[1].kill().await?;
    cluster.nodes[2].kill().await?;
    disk.fail(DiskFault::Syncs);
    let has_failed = eventually("a sync to fail", async || {
        ensure!(cluster.nodes[0].metric("ferry_offline_log_dirs").await? == 1.0);
        Ok(())
    });
    let write = async {
        let outcome = writer.write(&partition, ["due for a sync"]).await;
        ensure!(outcome.is_err(), "a write was acknowledged although its sync failed");
        std::future::pending().await
    };
    tokio::select! {
        biased;
        outcome = write => outcome,
        outcome = has_failed => outcome,
    }?;
    cluster.nodes[0].kill().await?;
    drop(writer);
    disk.mend();
    cluster.restart_all().await?;
    orders.check(&cluster).await
}

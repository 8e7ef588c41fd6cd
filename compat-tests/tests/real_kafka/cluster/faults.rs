//! Nothing acknowledged is lost, repeated or reordered, whatever happens to one node at a time.

use anyhow::{Context, Result};
use ferry_compat_tests::{FerryCluster, eventually};

use super::brisk_cluster;
use super::traffic::{TOPICS, Traffic};

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    Freeze,
    Restart,
    Wipe,
    Isolate,
    CutOneLink,
}

/// Which node, counting from the active controller.
const CONTROLLER: usize = 0;
const ANOTHER: usize = 1;

#[tokio::test(flavor = "multi_thread")]
async fn traffic_survives_kills_a_rolling_restart_and_a_wiped_disk() -> Result<()> {
    use Fault::{Kill, Restart, Wipe};
    let rolling = [(Restart, ANOTHER), (Restart, 2), (Restart, CONTROLLER)];
    let lost = [(Kill, CONTROLLER), (Kill, ANOTHER), (Wipe, ANOTHER), (Wipe, CONTROLLER)];
    survive(&[&rolling[..], &lost].concat()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn traffic_survives_frozen_nodes_and_cut_links() -> Result<()> {
    use Fault::{CutOneLink, Freeze, Isolate};
    survive(&[
        (Freeze, CONTROLLER),
        (Isolate, CONTROLLER),
        (Isolate, ANOTHER),
        (CutOneLink, ANOTHER),
    ])
    .await
}

async fn survive(faults: &[(Fault, usize)]) -> Result<()> {
    let mut cluster = brisk_cluster().cuttable().start().await?;
    let client = cluster.client();
    let mut traffic = Traffic::start(client.clone()).await?;
    traffic.goes_on().await?;
    for &(fault, place) in faults {
        let controller =
            eventually("a controller", async || client.active_controller().await).await?;
        let victim = (controller + place) % FerryCluster::SIZE;
        println!("{fault:?} of node {victim}, with the controller on {controller}");
        suffer(&mut cluster, &mut traffic, fault, victim).await.context(format!("{fault:?}"))?;
    }
    traffic.stop_and_check().await?;
    let all = [TOPICS, &["__consumer_offsets", "__transaction_state"]].concat();
    cluster.wait_until_equal(&client.partitions(&all).await?).await
}

/// The traffic must go on while the fault lasts, and again once it is mended.
async fn suffer(
    cluster: &mut FerryCluster,
    traffic: &mut Traffic,
    fault: Fault,
    victim: usize,
) -> Result<()> {
    let (node, others) = (&mut cluster.nodes[victim], [1, 2].map(|step| (victim + step) % 3));
    match fault {
        Fault::Kill | Fault::Wipe => node.kill().await?,
        Fault::Restart => node.stop().await?,
        Fault::Freeze => node.pause().await?,
        Fault::Isolate => others.iter().for_each(|other| cluster.links.cut(victim, *other)),
        Fault::CutOneLink => cluster.links.cut(victim, others[0]),
    }
    match fault {
        Fault::CutOneLink => traffic.goes_on_but_for_transactions().await?,
        _ => traffic.goes_on().await?,
    }
    match fault {
        Fault::Kill | Fault::Restart => node.restart().await?,
        Fault::Wipe => {
            std::fs::remove_dir_all(node.data_dir())?;
            node.restart().await?;
        }
        Fault::Freeze => node.resume()?,
        Fault::Isolate | Fault::CutOneLink => cluster.links.mend_all(),
    }
    cluster.wait_until_whole().await?;
    traffic.goes_on().await
}

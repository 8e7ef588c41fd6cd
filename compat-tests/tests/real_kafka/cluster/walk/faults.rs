//! Each fault of a walk: how it strikes, what must go on meanwhile, and how it ends.

use anyhow::{Result, ensure};
use ferry_compat_tests::{DiskFault, FerryCluster, eventually};
use rand::Rng;
use rand::rngs::SmallRng;

use super::Walk;
use crate::cluster::damage::Damage;
use crate::cluster::failed_folder::FailingFolder;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Kill,
    Freeze,
    PowerCut,
    PowerCutOfAll,
    /// Of the link to one other node, or of both.
    Cut(Way),
    SlowDisk,
    FailedDisk(DiskFault),
    BadSector,
    Damage(Damage),
}

/// As the victim sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    In,
    Out,
    Both,
}

pub const FAULTS: &[Fault] = &[
    Fault::Kill,
    Fault::Freeze,
    Fault::PowerCut,
    Fault::Cut(Way::In),
    Fault::Cut(Way::Out),
    Fault::Cut(Way::Both),
    Fault::SlowDisk,
    Fault::FailedDisk(DiskFault::Full),
    Fault::FailedDisk(DiskFault::Reads),
    Fault::FailedDisk(DiskFault::Writes),
    Fault::FailedDisk(DiskFault::Syncs),
    Fault::FailedDisk(DiskFault::ReadOnly),
    Fault::FailedDisk(DiskFault::Hang),
    Fault::BadSector,
    Fault::Damage(Damage::FlipBit),
    Fault::Damage(Damage::Shorten),
    Fault::Damage(Damage::Remove),
];

impl Walk {
    /// Returns once the fault is over, though the cluster may not yet have recovered.
    pub async fn suffer(
        &mut self,
        fault: Fault,
        victim: usize,
        random: &mut SmallRng,
    ) -> Result<()> {
        match fault {
            Fault::Kill => {
                self.machines.cluster.nodes[victim].kill().await?;
                self.restart(victim, random).await
            }
            Fault::Freeze => {
                self.machines.cluster.nodes[victim].pause().await?;
                self.traffic.goes_on().await?;
                self.machines.cluster.nodes[victim].resume()
            }
            Fault::PowerCut => {
                self.machines.cluster.nodes[victim].kill().await?;
                for disk in &mut self.machines.disks[victim] {
                    disk.cut_power(random.random())?;
                }
                self.restart(victim, random).await
            }
            Fault::PowerCutOfAll => self.machines.cut_all_power(random).await,
            Fault::Cut(way) => self.cut_links(victim, way, random).await,
            Fault::SlowDisk => self.slow_disk(victim, random).await,
            Fault::FailedDisk(fault) => self.fail_disk(victim, fault, random).await,
            Fault::BadSector => self.spoil_sector(victim, random).await,
            Fault::Damage(damage) => self.damage_files(victim, damage, random).await,
        }
    }

    /// Half of the time the node is back before the others have missed it.
    pub async fn restart(&mut self, victim: usize, random: &mut SmallRng) -> Result<()> {
        if random.random() {
            self.traffic.goes_on().await?;
        }
        self.machines.cluster.nodes[victim].restart().await
    }

    async fn cut_links(&mut self, victim: usize, way: Way, random: &mut SmallRng) -> Result<()> {
        let others = [1, 2].map(|step| (victim + step) % FerryCluster::SIZE);
        let others = [&others[..1], &others[1..], &others, &others][random.random_range(0..4)];
        println!("    to {others:?}");
        let links = &self.machines.cluster.links;
        for &other in others {
            if way != Way::In {
                links.cut_one_way(victim, other);
            }
            if way != Way::Out {
                links.cut_one_way(other, victim);
            }
        }
        if others.len() == 1 {
            self.traffic.goes_on_but_for_transactions().await?;
        } else {
            self.traffic.goes_on().await?;
        }
        links.mend_all();
        Ok(())
    }

    async fn slow_disk(&mut self, victim: usize, random: &mut SmallRng) -> Result<()> {
        let disks = &self.machines.disks[victim];
        let disk = &disks[random.random_range(0..disks.len())];
        disk.fail(DiskFault::Slow);
        self.traffic.goes_on().await?;
        self.mirror.goes_on().await?;
        eventually("calls to the slow disk", async || {
            ensure!(disk.struck_calls() >= 100, "it has had {}", disk.struck_calls());
            Ok(())
        })
        .await?;
        disk.mend();
        Ok(())
    }

    async fn fail_disk(
        &mut self,
        victim: usize,
        fault: DiskFault,
        random: &mut SmallRng,
    ) -> Result<()> {
        let (cluster, disks) = (&mut self.machines.cluster, &self.machines.disks[victim]);
        let place = random.random_range(0..disks.len());
        let disk = &disks[place];
        let folder = FailingFolder::look_at(cluster, victim, &disk.folder()).await?;
        disk.fail(fault);
        let took = folder.gets_out_of_the_way(cluster).await?;
        println!(
            "    the partitions of folder {} of {} moved in {took:.1?}",
            place + 1,
            disks.len()
        );
        self.traffic.goes_on().await?;
        if random.random_ratio(1, 4) {
            println!("    killed before the disk is mended");
            // A process ends only once its calls to a hung disk have returned.
            let node = &mut cluster.nodes[victim];
            tokio::join!(biased; node.kill(), async { disk.mend() }).0?;
            node.restart().await?;
        } else {
            disk.mend();
        }
        folder.comes_back(cluster).await
    }
}

//! Each fault of a walk: how it strikes, what must go on meanwhile, and how it ends.

use anyhow::{Result, ensure};
use ferry_compat_tests::{DiskFault, FerryCluster, eventually};
use rand::Rng;
use rand::rngs::SmallRng;

use super::Walk;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Kill,
    Freeze,
    PowerCut,
    PowerCutOfAll,
    /// Of the link to one other node, or of both.
    Cut(Way),
    SlowDisk,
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
                self.machines.cluster.nodes[victim].pause()?;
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
}

//! Seeded walks through faults of machines, links and disks, under traffic and beside a mirror.

mod faults;
mod files;
mod moves;

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferry_compat_tests::{Client, Disk, FerryCluster, eventually};
use ferry_wire::{Offset, TopicPartition};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use self::faults::{FAULTS, Fault};
use super::brisk_cluster;
use super::live_mirror::LiveMirror;
use super::traffic::{TOPICS, Traffic};

/// This many seeds in a row share all the faults among them, and have each kind of cluster once.
const HANDS: u64 = 4;
const USUAL_SEEDS: Range<u64> = 0..HANDS;
/// A roll makes an older segment, a producer snapshot and a sync.
const TOPIC_CONFIGS: &[(&str, &str)] = &[("segment.ms", "4000"), ("index.interval.bytes", "512")];
/// A group that commits before each fault.
const GROUP: &str = "bookmarks";

/// `FERRY_SEEDS` holds seeds and ranges, as in `17,100..200`.
fn seeds() -> Result<Vec<u64>> {
    let Ok(list) = std::env::var("FERRY_SEEDS") else { return Ok(USUAL_SEEDS.collect()) };
    let number = |text: &str| text.parse::<u64>().context("FERRY_SEEDS is like 17,100..200");
    let mut seeds = Vec::new();
    for item in list.split(',') {
        match item.split_once("..") {
            Some((first, end)) => seeds.extend(number(first)?..number(end)?),
            None => seeds.push(number(item)?),
        }
    }
    Ok(seeds)
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_is_promised_is_lost() -> Result<()> {
    for seed in seeds()? {
        walk(seed).await.with_context(|| format!("to run this again, set FERRY_SEEDS={seed}"))?;
    }
    Ok(())
}

async fn walk(seed: u64) -> Result<()> {
    let syncs_every_write = seed % 2 == 1;
    let log_dirs = if seed % HANDS < 2 { 1 } else { 2 };
    let mut deck = FAULTS.to_vec();
    deck.shuffle(&mut SmallRng::seed_from_u64(seed / HANDS));
    let mut hand =
        Vec::from_iter(deck.into_iter().skip((seed % HANDS) as usize).step_by(HANDS as usize));
    let mut random = SmallRng::seed_from_u64(seed);
    if syncs_every_write {
        hand.insert(random.random_range(0..=hand.len()), Fault::PowerCutOfAll);
    }
    println!("Seed {seed}: {log_dirs} log.dirs, flush.messages=1 is {syncs_every_write}, {hand:?}");

    let mut walk = Walk::start(log_dirs, syncs_every_write).await?;
    for (step, fault) in (1..).zip(hand) {
        // A step draws as often as it finds files, which must not change the next one.
        let mut random = SmallRng::seed_from_u64(random.random());
        walk.step(step, fault, &mut random).await.with_context(|| format!("{fault:?}"))?;
    }
    walk.finish(syncs_every_write, &mut random).await
}

struct Walk {
    traffic: Traffic,
    mirror: LiveMirror,
    machines: Machines,
    client: Client,
}

/// The brokers come first, so that they end before their disks do.
struct Machines {
    cluster: FerryCluster,
    /// For each node, one for each of its `log.dirs`. The first also holds the metadata log.
    disks: Vec<Vec<Disk>>,
}

impl Machines {
    async fn start(log_dirs: usize, syncs_every_write: bool) -> Result<Self> {
        let mut builder = brisk_cluster().cuttable();
        if syncs_every_write {
            builder = builder.set("log.flush.interval.messages", "1");
        }
        let mut disks = Vec::new();
        for node in 0..FerryCluster::SIZE {
            let own = (0..log_dirs).map(|_| Disk::mount()).collect::<Result<Vec<_>>>()?;
            let folders =
                Vec::from_iter(own.iter().map(|disk| disk.folder().display().to_string()));
            builder = builder.set_on(node, "log.dirs", &folders.join(","));
            disks.push(own);
        }
        Ok(Self { cluster: builder.start().await?, disks })
    }

    async fn cut_all_power(&mut self, random: &mut SmallRng) -> Result<()> {
        self.cluster.kill_all().await?;
        for disk in self.disks.iter_mut().flatten() {
            disk.cut_power(random.random())?;
        }
        self.cluster.restart_all().await
    }
}

impl Walk {
    async fn start(log_dirs: usize, syncs_every_write: bool) -> Result<Self> {
        let machines = Machines::start(log_dirs, syncs_every_write).await?;
        let client = machines.cluster.client();
        let traffic = Traffic::start_with(client.clone(), TOPIC_CONFIGS).await?;
        let mirror = LiveMirror::start(&machines.cluster, TOPIC_CONFIGS).await?;
        let mut walk = Self { traffic, mirror, machines, client };
        walk.settle().await?;
        Ok(walk)
    }

    async fn step(&mut self, step: i64, fault: Fault, random: &mut SmallRng) -> Result<()> {
        let began = Instant::now();
        let bookmarked = TopicPartition::new(TOPICS[0], 0);
        self.client.commit(GROUP, &bookmarked, Offset(step)).await?;
        let controller =
            eventually("a controller", async || self.client.active_controller().await).await?;
        let victim = (controller + random.random_range(0..FerryCluster::SIZE)) % FerryCluster::SIZE;
        println!("  {fault:?} of node {victim}, with the controller on {controller}");
        self.suffer(fault, victim, random).await?;
        self.settle().await?;
        let committed = self.client.committed(GROUP, &bookmarked).await?;
        ensure!(committed == Some(Offset(step)), "{GROUP} committed {step}, but has {committed:?}");
        println!("    whole again after {:.1?}", began.elapsed());
        Ok(())
    }

    async fn settle(&mut self) -> Result<()> {
        self.traffic.goes_on().await?;
        self.mirror.goes_on().await?;
        self.machines.cluster.wait_until_whole().await
    }

    /// Where writes are not synced, a power cut of all nodes may lose some, so it comes last.
    async fn finish(self, syncs_every_write: bool, random: &mut SmallRng) -> Result<()> {
        let Self { traffic, mirror, mut machines, client } = self;
        let written = traffic.stop().await?;
        written.check_all_is_kept(&client).await?;
        if !syncs_every_write {
            machines.cut_all_power(random).await?;
            machines.cluster.wait_until_whole().await?;
            let lost = written.check_a_prefix_is_kept(&client).await?;
            println!("  A power cut of all nodes lost the newest {lost} records");
            check_takes_new_work(&client).await?;
        }
        mirror.stop_and_check(&machines.cluster).await?;
        machines.cluster.wait_until_equal(&client.all_partitions().await?).await
    }
}

async fn check_takes_new_work(client: &Client) -> Result<()> {
    let till = client.transactor("after the power cut").await?;
    let partitions = client.partitions(TOPICS).await?;
    till.begin()?;
    for partition in &partitions {
        till.write(partition, ["new"]).await?;
    }
    till.commit().await?;
    client.commit(GROUP, &partitions[0], Offset(0)).await?;
    ensure!(client.committed(GROUP, &partitions[0]).await? == Some(Offset(0)), "a commit is lost");
    Ok(())
}

//! What goes wrong with the nodes and the network, and when.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use ferry_raft::ElectionState;
use ferry_wire::batch::HEADER_SIZE;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, MIN_ISR, VOTERS};
use crate::log_files;
use crate::machine::disk::{self, Fuse, METADATA_LOG};
use crate::machine::process::Host;
use crate::machine::{Weather, network, set_weather, up_to_millis};
use crate::sights::Sight;

#[derive(Debug, Clone, Copy)]
enum Fault {
    Boot,
    MendLinks,
    FreeSpace,
    Kill,
    Restart,
    KillAtTheDisk,
    CutPower,
    Terminate,
    Freeze,
    Wipe,
    Isolate,
    Split,
    CutOneWay,
    ResetConnections,
    FillDisk,
    FlipBit,
    LoseEnd,
}

/// Those that weigh less than 8 may be left out of a run, so that the others get to go deep.
const WEIGHTS: &[(Fault, u32)] = &[
    (Fault::Boot, 30),
    (Fault::MendLinks, 14),
    (Fault::FreeSpace, 8),
    (Fault::Kill, 2),
    (Fault::Restart, 3),
    (Fault::KillAtTheDisk, 3),
    (Fault::CutPower, 3),
    (Fault::Terminate, 3),
    (Fault::Freeze, 3),
    (Fault::Wipe, 1),
    (Fault::Isolate, 4),
    (Fault::Split, 1),
    (Fault::CutOneWay, 3),
    (Fault::ResetConnections, 3),
    (Fault::FillDisk, 1),
    (Fault::FlipBit, 3),
    (Fault::LoseEnd, 3),
];

/// What a broker may have lost. They are in order of gravity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    /// It has lost nothing, but a kill during a start or a stop looks like a power cut.
    Suspected,
    Damaged,
    PowerCut,
}

/// The brokers that have come to harm and are not known to be whole again, each with the time.
type Harmed = Mutex<BTreeMap<Host, (Harm, Instant)>>;

pub struct Faults {
    cluster: &'static Cluster,
    weights: Vec<(Fault, u32)>,
    /// The folder of the partition that may be damaged.
    fragile: Option<&'static str>,
    /// Without partitions, any number of nodes may lose power at once.
    has_partitions: bool,
    harmed: Arc<Harmed>,
}

impl Faults {
    pub fn choose(
        cluster: &'static Cluster,
        fragile: Option<&'static str>,
        has_partitions: bool,
    ) -> Self {
        let weigh = |&(fault, weight): &(Fault, u32)| {
            (fault, weight * rand::random_range(u32::from(weight >= 8)..=2))
        };
        let weights = WEIGHTS.iter().map(weigh).collect();
        Self { cluster, weights, fragile, has_partitions, harmed: Arc::default() }
    }

    /// Whether a disk may be lost depends on who the voters are. The quorum's own model tests that.
    pub fn spare_disks(&mut self) {
        self.weights.retain(|(fault, _)| !matches!(fault, Fault::Wipe));
    }

    /// Afterwards every link is mended, and every node serves.
    pub async fn strike_for(&self, duration: Duration) {
        let chance = |most: f64| *[0.0, most / 5.0, most].choose(&mut rand::rng()).unwrap();
        set_weather(Weather { long_delay: chance(0.01), stall: chance(0.03) });
        let watching =
            tokio::spawn(watch_recoveries(self.cluster, self.harmed.clone(), self.fragile));
        let (end, longest_pause) =
            (Instant::now() + duration, *[200, 400, 1000].choose(&mut rand::rng()).unwrap());
        while Instant::now() < end {
            let (fault, _) = *self.weights.choose_weighted(&mut rand::rng(), |it| it.1).unwrap();
            let victim = *self.cluster.hosts.choose(&mut rand::rng()).unwrap();
            self.strike(fault, victim).await;
            sleep(up_to_millis(longest_pause)).await;
        }
        watching.abort();
        set_weather(Weather::default());
        network::mend_all();
        for host in &self.cluster.hosts {
            disk::with(*host, |disk| {
                disk.fuse = None;
                disk.is_full = false;
            });
        }
        self.cluster.boot_all().await;
    }

    async fn strike(&self, fault: Fault, victim: Host) {
        let cluster = self.cluster;
        tracing::info!("fault: {fault:?} {victim}");
        match fault {
            Fault::Boot => {
                let down = Vec::from_iter(
                    cluster.hosts.iter().filter(|it| cluster.process(**it).is_none()),
                );
                let chosen = down.choose(&mut rand::rng()).map_or(victim, |it| **it);
                cluster.boot(chosen).await;
            }
            Fault::MendLinks => network::mend_all(),
            Fault::FreeSpace => {
                cluster.hosts.iter().for_each(|it| disk::with(*it, |disk| disk.is_full = false))
            }
            Fault::Kill => self.kill(victim),
            Fault::Restart => {
                self.kill(victim);
                cluster.boot(victim).await;
            }
            Fault::KillAtTheDisk => {
                let fuse = Fuse {
                    changes_left: rand::random_range(0..6),
                    cuts_power: !self.has_partitions,
                };
                disk::with(victim, |disk| disk.fuse = Some(fuse));
            }
            Fault::CutPower if self.allows(victim, Harm::PowerCut) => {
                cluster.kill(victim);
                disk::cut_power(victim);
            }
            Fault::Terminate => cluster.terminate(victim),
            Fault::Freeze => {
                drop(cluster.process(victim).inspect(|it| it.freeze_for(up_to_millis(4000))))
            }
            Fault::Wipe if others_keep_the_quorum(victim) && self.allows(victim, Harm::Damaged) => {
                Sight::WipedDisk.note();
                cluster.kill(victim);
                cluster.wiped.lock().insert(victim);
                disk::wipe(victim);
                cluster.boot(victim).await;
            }
            Fault::Isolate => self.split(&[victim]),
            Fault::Split => {
                network::mend_all();
                self.split(&Vec::from_iter(
                    cluster.hosts.iter().copied().filter(|_| rand::random()),
                ));
            }
            Fault::CutOneWay => {
                let others = [&cluster.hosts[..], &[Host::SOURCE]].concat();
                let other = *others.choose(&mut rand::rng()).unwrap();
                if rand::random() {
                    network::cut(victim, other)
                } else {
                    network::cut(other, victim)
                }
            }
            Fault::ResetConnections => network::reset(victim, 0.3),
            Fault::FillDisk if self.fragile.is_some() => {
                disk::with(victim, |disk| disk.is_full = true)
            }
            Fault::FlipBit | Fault::LoseEnd => self.damage(fault, victim),
            Fault::CutPower | Fault::Wipe | Fault::FillDisk => {}
        }
    }

    fn kill(&self, victim: Host) {
        let is_running = self.cluster.process(victim).is_some();
        if self.cluster.is_serving(victim) || (is_running && self.allows(victim, Harm::Suspected)) {
            self.cluster.kill(victim);
        }
    }

    fn split(&self, side: &[Host]) {
        for other in self.cluster.hosts.iter().filter(|host| !side.contains(host)) {
            for host in side {
                network::cut(*host, *other);
                network::cut(*other, *host);
            }
        }
    }

    /// Flips a bit among some batch's records, or kills the node and cuts its last segment in a batch.
    fn damage(&self, fault: Fault, victim: Host) {
        let mut segments =
            self.fragile.map(|it| log_files::files(victim, it, "log")).unwrap_or_default();
        let segment = match fault {
            Fault::FlipBit => segments.choose(&mut rand::rng()).cloned(),
            _ => segments.pop(),
        };
        let Some(segment) = segment else { return };
        let bytes = fs::read(&segment).unwrap().into();
        let batches = log_files::sound_batches(&bytes);
        if batches.is_empty() || !self.allows(victim, Harm::Damaged) {
            return;
        }
        let chosen = rand::random_range(0..batches.len());
        let start: usize = batches[..chosen].iter().map(|batch| batch.bytes.len()).sum();
        let position = start + rand::random_range(HEADER_SIZE..batches[chosen].bytes.len());
        let file = File::options().write(true).open(segment).unwrap();
        tracing::info!("{victim} is damaged in {:?}", batches[chosen].id);
        if matches!(fault, Fault::FlipBit) {
            Sight::FlippedBit.note();
            file.write_all_at(&[bytes[position] ^ 1], position as u64).unwrap();
        } else {
            Sight::EndLost.note();
            self.cluster.kill(victim);
            file.set_len(position as u64).unwrap();
        }
    }

    /// Takes the harm into account, unless Ferry would promise nothing after it: fewer brokers than
    /// `min.insync.replicas` may have lost data. Beside a power cut, a suspected loss counts too.
    fn allows(&self, host: Host, harm: Harm) -> bool {
        let mut harmed = self.harmed.lock();
        let mut after = harmed.clone();
        after.insert(
            host,
            (harmed.get(&host).map_or(harm, |(before, _)| harm.max(*before)), Instant::now()),
        );
        let count = |least| after.values().filter(|(harm, _)| *harm >= least).count();
        let least = if count(Harm::PowerCut) > 0 { Harm::Suspected } else { Harm::Damaged };
        let is_allowed = !self.has_partitions || count(least) < MIN_ISR;
        if is_allowed {
            *harmed = after;
        }
        is_allowed
    }
}

/// A broker is whole again once it has rejoined every ISR, and its fragile log has no hole.
async fn watch_recoveries(cluster: &Cluster, harmed: Arc<Harmed>, fragile: Option<&str>) {
    let has_no_hole = |host| {
        fragile.is_none_or(|partition| {
            let sizes = log_files::files(host, partition, "log")
                .into_iter()
                .map(|it| it.metadata().unwrap().len());
            let batches = log_files::read(host, partition);
            batches.iter().map(|it| it.bytes.len() as u64).sum::<u64>() == sizes.sum::<u64>()
                && batches.windows(2).all(|pair| pair[0].id.next == pair[1].id.base)
                && !ferry_log::has_holes(&disk::folder(host).join(partition)).unwrap_or(false)
        })
    };
    loop {
        sleep(Duration::from_secs(1)).await;
        let before = harmed.lock().clone();
        for (host, harm) in before {
            if cluster.is_serving(host) && has_no_hole(host) && cluster.is_in_sync(host).await {
                tracing::info!("{host} is whole again");
                harmed.lock().retain(|other, now| (*other, *now) != (host, harm));
            }
        }
    }
}

/// The quorum promises nothing unless a majority keeps its votes and its log.
fn others_keep_the_quorum(victim: Host) -> bool {
    let may_vote = |host: &Host| {
        let state = fs::read(disk::folder(*host).join(METADATA_LOG).join("quorum-state"));
        state.is_ok_and(|json| !ElectionState::from_json(&json).unwrap().catching_up)
    };
    VOTERS.iter().filter(|host| **host != victim).all(may_vote)
}

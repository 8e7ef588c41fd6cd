//! The Ferry nodes. Each is a broker, and the first three are the quorum's voters too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferry_broker::{Broker, BrokerConfig, BrokerError};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::client::{CLIENT_PORT, Client, insist};
use crate::machine::disk;
use crate::machine::process::{Host, Process};
use crate::sights::Sight;

pub const VOTERS: [Host; 3] = [Host(0), Host(1), Host(2)];
pub const MIN_ISR: usize = 2;
pub const CONTROLLER_PORT: u16 = 9093;

/// Times are a fraction of the usual ones, so that a short run has many elections.
const SETTINGS: &[(&str, &str)] = &[
    ("broker.heartbeat.interval.ms", "500"),
    ("broker.session.timeout.ms", "2000"),
    ("cluster.id", "simulated"),
    ("controller.quorum.election.backoff.max.ms", "500"),
    ("controller.quorum.election.timeout.ms", "500"),
    ("controller.quorum.fetch.timeout.ms", "1000"),
    ("controller.quorum.request.timeout.ms", "500"),
    ("controller.quorum.retry.backoff.ms", "100"),
    ("log.cleaner.enable", "false"),
    ("metadata.log.max.record.bytes.between.snapshots", "3000"),
    ("metadata.log.segment.bytes", "4096"),
    ("min.insync.replicas", "2"),
    ("mirror.state.topic.num.partitions", "1"),
    ("offsets.commit.timeout.ms", "1000"),
    ("offsets.topic.num.partitions", "1"),
    ("replica.fetch.backoff.ms", "400"),
    ("replica.high.watermark.checkpoint.interval.ms", "3000"),
    ("replica.lag.time.max.ms", "2000"),
    ("request.timeout.ms", "1500"),
    ("transaction.state.log.num.partitions", "1"),
    ("unclean.recovery.timeout.ms", "60000"),
];

/// A node's last process, and the way to send it SIGTERM.
type Running = (Arc<Process>, Arc<Notify>);

pub struct Cluster {
    pub hosts: Vec<Host>,
    configs: BTreeMap<Host, BrokerConfig>,
    running: Mutex<BTreeMap<Host, Running>>,
    /// The voters that have lost a disk, and so may have acknowledged more than they hold.
    pub wiped: Mutex<BTreeSet<Host>>,
}

fn config(host: Host, voters: &[Host], settings: &[(&str, &str)]) -> BrokerConfig {
    let is_voter = voters.contains(&host);
    let voters = voters.iter().map(|voter| format!("{}@{}:{CONTROLLER_PORT}", voter.0, voter.ip()));
    let voters = Vec::from_iter(voters);
    let (mut roles, mut listeners) = ("broker", format!("PLAINTEXT://{}:{CLIENT_PORT}", host.ip()));
    if is_voter {
        roles = "broker,controller";
        listeners += &format!(",CONTROLLER://{}:{CONTROLLER_PORT}", host.ip());
    }
    let own = [
        ("node.id", &*host.0.to_string()),
        ("process.roles", roles),
        ("listeners", &listeners),
        ("controller.quorum.voters", &voters.join(",")),
    ];
    BrokerConfig::standalone(disk::folder(host), [SETTINGS, settings, &own].concat()).unwrap()
}

impl Cluster {
    /// Returns once every node serves.
    pub async fn found(nodes: u8, settings: &[(&str, &str)]) -> &'static Self {
        Self::found_on((0..nodes).map(Host).collect(), &VOTERS, settings).await
    }

    /// A cluster of one node, for the other to mirror.
    pub async fn found_source() -> &'static Self {
        Self::found_on(vec![Host::SOURCE], &[Host::SOURCE], &[("cluster.id", "source")]).await
    }

    async fn found_on(
        hosts: Vec<Host>,
        voters: &[Host],
        settings: &[(&str, &str)],
    ) -> &'static Self {
        let configs = hosts.iter().map(|host| (*host, config(*host, voters, settings))).collect();
        let (running, wiped) = Default::default();
        let cluster = &*Box::leak(Box::new(Self { hosts, configs, running, wiped }));
        cluster.boot_all().await;
        cluster
    }

    pub fn client(&self) -> Client {
        Client::new(&self.hosts)
    }

    /// The process that runs on the host, if one does.
    pub fn process(&self, host: Host) -> Option<Arc<Process>> {
        self.running
            .lock()
            .get(&host)
            .map(|(process, _)| process.clone())
            .filter(|it| !it.is_dead())
    }

    pub fn is_serving(&self, host: Host) -> bool {
        self.process(host).is_some_and(|process| process.is_serving())
    }

    pub async fn boot_all(&self) {
        let all_serve = async || {
            for host in &self.hosts {
                self.boot(*host).await;
            }
            self.hosts.iter().all(|host| self.is_serving(*host)).then_some(())
        };
        insist("every node serves", all_serve).await;
    }

    /// Does nothing if the node runs.
    pub async fn boot(&self, host: Host) {
        if self.process(host).is_some() {
            return;
        }
        // The tasks of the last process let go of its folder meanwhile.
        sleep(Duration::from_millis(1)).await;
        if self.process(host).is_some() {
            return;
        }
        tracing::info!("{host} boots");
        disk::restore_power(host);
        // The node would otherwise spend most of a run's real time on filling this file.
        fs::create_dir_all(disk::folder(host)).unwrap();
        File::create(disk::folder(host).join(".ferry_reserve")).unwrap().set_len(4 << 20).unwrap();
        let (config, sigterm) = (self.configs[&host].clone(), Arc::new(Notify::new()));
        let process = Process::start(host, |process| serve(process, config, sigterm.clone()));
        self.running.lock().insert(host, (process, sigterm));
    }

    pub fn kill(&self, host: Host) {
        tracing::info!("{host} is killed");
        self.process(host).inspect(|process| process.kill());
    }

    pub fn terminate(&self, host: Host) {
        if let Some((process, sigterm)) =
            self.running.lock().get(&host).filter(|(it, _)| it.is_serving())
        {
            tracing::info!("{host} is asked to stop");
            process.is_serving.store(false, Ordering::Relaxed);
            sigterm.notify_one();
        }
    }

    /// Whether this node sees every partition with a leader, and itself in each ISR that it belongs in.
    pub async fn is_in_sync(&self, host: Host) -> bool {
        let Ok(topics) = self.client().topics_at(host).await else { return false };
        topics.iter().flat_map(|topic| &topic.partitions).all(|it| {
            let id = i32::from(host.0).into();
            let is_missing = it.replica_nodes.contains(&id) && !it.isr_nodes.contains(&id);
            it.leader_id.0 >= 0 && it.isr_nodes.len() >= MIN_ISR && !is_missing
        })
    }
}

/// Like a real node, it starts again after a late registration.
async fn serve(process: Arc<Process>, config: BrokerConfig, sigterm: Arc<Notify>) {
    loop {
        let outcome = run(&process, config.clone(), &sigterm).await;
        process.is_serving.store(false, Ordering::Relaxed);
        match outcome {
            _ if process.is_dead() => return,
            Ok(()) => return Sight::CleanShutdown.note(),
            Err(error) if error.to_string().contains("was registered again") => {
                sleep(Duration::from_millis(250)).await
            }
            Err(error) => panic!("{} has failed: {error}", process.host),
        }
    }
}

async fn run(process: &Process, config: BrokerConfig, sigterm: &Notify) -> Result<(), BrokerError> {
    let broker = Broker::start(config).await?;
    process.is_serving.store(true, Ordering::Relaxed);
    let was_asked = tokio::select! {
        () = sigterm.notified() => true,
        () = broker.failed() => false,
    };
    broker.shutdown().await?;
    assert!(was_asked || process.is_dead(), "{} has stopped with no cause", process.host);
    Ok(())
}

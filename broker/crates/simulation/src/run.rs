//! One seed's run: a cluster is founded, faults strike while clients work, and then calm returns.

use std::io::stderr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::cluster::Cluster;
use crate::faults::Faults;
use crate::machine::{self, network, process};
use crate::sights::Sight;
use crate::workloads::Workload;

const FAULTS_LAST: Duration = Duration::from_secs(12);
/// A run takes under a second.
const MAX_REAL_TIME: Duration = Duration::from_secs(120);
/// Syncs cost nothing here. The simulated disk decides what a power cut loses.
const IN_MEMORY: &str = "/dev/shm";

/// Prints a digest of all that crossed the network, and then the sights.
pub fn one(seed: u64) -> ExitCode {
    let parent =
        Some(PathBuf::from(IN_MEMORY)).filter(|it| it.is_dir()).unwrap_or_else(std::env::temp_dir);
    let root =
        parent.canonicalize().unwrap().join(format!("ferry-simulation-{:010}", std::process::id()));
    let _left_by_an_earlier_process = std::fs::remove_dir_all(&root);
    fail_on_any_panic(root.clone());
    log_if_asked();
    std::thread::spawn(|| {
        std::thread::sleep(MAX_REAL_TIME);
        panic!("some task never waits, so the simulated time stands still");
    });
    // A new thread takes the keys of its hash tables from the seed.
    machine::seed(seed);
    let folder = root.clone();
    let running = std::thread::Builder::new().stack_size(64 << 20).spawn(move || {
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(simulate(seed, &folder));
        println!("{:016x}", network::digest());
        Sight::seen().iter().for_each(|sight| println!("{sight}"));
        // The nodes are left running, since stopping them would check nothing more.
        std::mem::forget(runtime);
    });
    running.unwrap().join().unwrap();
    std::fs::remove_dir_all(root).unwrap();
    ExitCode::SUCCESS
}

/// A node would catch its own tasks' panics, and they must fail the run too.
fn fail_on_any_panic(root: PathBuf) {
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("{panic}");
        if std::env::var_os("RUST_LOG").is_some() {
            eprintln!("the nodes' folders are kept in {}", root.display());
        } else {
            let _nothing_more_to_do = std::fs::remove_dir_all(&root);
        }
        std::process::exit(1);
    }));
}

fn time_and_host(out: &mut Writer<'_>) -> std::fmt::Result {
    write!(out, "{:7.3} {}", machine::elapsed().as_secs_f64(), process::current_host())
}

async fn simulate(seed: u64, root: &Path) {
    machine::install(root);
    let workload = Workload::of(seed);
    let cluster = Cluster::found(workload.nodes(), workload.settings()).await;
    let has_partitions = !matches!(workload, Workload::Quorum | Workload::Voters);
    let mut faults = Faults::choose(cluster, workload.partition_to_damage(), has_partitions);
    if workload == Workload::Voters {
        faults.spare_disks();
    }
    workload.run(cluster, faults.strike_for(FAULTS_LAST)).await;
}

fn log_if_asked() {
    if let Ok(filter) = EnvFilter::try_from_default_env() {
        let timer = time_and_host as fn(&mut Writer<'_>) -> std::fmt::Result;
        let log =
            tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_ansi(false);
        log.with_timer(timer).with_writer(stderr).init();
    }
}

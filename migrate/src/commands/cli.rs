//! The command line.

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use super::approve::{self, ApproveOptions};
use super::clients::{self, ClientsOptions};
use super::init::{self, InitOptions};
use super::job::{Job, load_playbook};
use super::{check, demo, plan, rehearse, rollback, run, status, verify, worker};
use crate::failure::{Exit, Failure};
use crate::playbook::{self, Action};
use crate::report::Reporter;
use crate::steps::{Approver, Terminal, Yes};

/// Lets the readers of `verify_data` close before the process ends.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

const AFTER_HELP: &str = "\
Start with `migrate demo`, then `migrate init`.

Exit codes: 0 done; 1 could not finish; 2 bad command line or playbook;
3 a check found a blocker or a difference.";

/// Moves a Kafka cluster onto Ferry by a playbook, and proves the result.
#[derive(Parser)]
#[command(name = "migrate", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Also write JSON lines to stdout
    #[arg(long, global = true)]
    json: bool,
    /// Where the journal and the reports are kept [default: .migrate/<name> beside the playbook]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Migrate between two embedded clusters, with live traffic
    Demo,
    /// Write a playbook from what is on the source
    Init(InitOptions),
    /// Validate a playbook, without touching a cluster
    Check { playbook: PathBuf },
    /// Show what a run would do and what would go wrong; change nothing
    Plan(Target),
    /// Copy and verify a sample in a scratch broker, and estimate the time
    Rehearse {
        playbook: PathBuf,
        /// How much to copy, like 10GB, or `all`
        #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = parse_sample)]
        sample: SampleSize,
    },
    /// Run a playbook, or resume it
    Run {
        #[command(flatten)]
        target: Target,
        /// Answer yes to every `confirm` step
        #[arg(long, short)]
        yes: bool,
        /// Without a terminal, wait at each `confirm` for `migrate approve`; --wave does so too
        #[arg(long, conflicts_with = "yes")]
        wait_for_approval: bool,
    },
    /// Answer yes to the question at which a run waits
    Approve {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: ApproveOptions,
    },
    /// Show each wave, the steps done so far, and the lag
    Status {
        #[command(flatten)]
        target: Target,
        /// Keep showing it until the run and the copy have ended
        #[arg(long)]
        watch: bool,
        /// Serve a read-only page and /metrics, as on 127.0.0.1:8080
        #[arg(long, value_name = "IP:PORT", value_parser = parse_address)]
        serve: Option<SocketAddr>,
        /// Also write the page as one file, which can be sent
        #[arg(long, value_name = "FILE", conflicts_with_all = ["watch", "serve"])]
        html: Option<PathBuf>,
    },
    /// List who uses each cluster, by wave and topic; change nothing
    Clients {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: ClientsOptions,
    },
    /// Compare offsets, groups, configs, ACLs and all records
    Verify {
        #[command(flatten)]
        target: Target,
        /// Also read every record with librdkafka, and not just a sample
        #[arg(long)]
        deep: bool,
    },
    /// Compare a share of the records for a run, until the mirror is stopped
    Worker { playbook: PathBuf },
    /// Make the source the cluster to use again
    Rollback {
        #[command(flatten)]
        target: Target,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// A playbook, or one wave of it.
#[derive(Args)]
struct Target {
    playbook: PathBuf,
    /// Only this wave
    #[arg(long, value_name = "NAME")]
    wave: Option<String>,
}

/// The size is in bytes, and `None` is everything.
#[derive(Clone)]
struct SampleSize(Option<u64>);

fn parse_sample(text: &str) -> Result<SampleSize, &'static str> {
    match playbook::parse_bytes(text) {
        None if text != "all" => Err("write a size like 500MB or 10GB, or `all`"),
        size => Ok(SampleSize(size)),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    text.replace("localhost:", "127.0.0.1:").parse().map_err(|_| "write it like 127.0.0.1:8080")
}

/// Does what the `migrate` binary does. The first argument is the program's name.
pub fn main(arguments: impl IntoIterator<Item: Into<OsString> + Clone>) -> ExitCode {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            drop(error.print());
            return ExitCode::from(if error.use_stderr() { Exit::BadInput as u8 } else { 0 });
        }
    };
    // The embedded brokers and the client log only when asked to.
    if let Ok(filter) = EnvFilter::try_from_default_env() {
        drop(
            tracing_subscriber::fmt()
                .with_env_filter(filter)
                .with_writer(std::io::stderr)
                .try_init(),
        );
    }
    let reporter = Reporter::new(cli.json);
    let result = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let result = runtime.block_on(dispatch(cli, &reporter));
            runtime.shutdown_timeout(SHUTDOWN_GRACE);
            result
        }
        Err(error) => Err(Failure::unfinished(format!("cannot start threads: {error}"))),
    };
    result.map_or_else(
        |failure| ExitCode::from(reporter.failed(&failure) as u8),
        |()| ExitCode::SUCCESS,
    )
}

async fn dispatch(cli: Cli, reporter: &Reporter) -> Result<(), Failure> {
    let job = |path: &PathBuf| {
        let job = Job::new(load_playbook(path)?, cli.state_dir.clone());
        rehearse::remove_dead_rehearsals(&job.state_dir)
            .into_iter()
            .for_each(|it| reporter.warn(it));
        Ok::<_, Failure>(job)
    };
    let aimed = |target: &Target| job(&target.playbook)?.in_wave(&target.wave);
    match &cli.command {
        Command::Demo => demo::demo(cli.state_dir.clone(), reporter).await,
        Command::Check { playbook } => check::check(&job(playbook)?, reporter),
        Command::Run { target, yes, wait_for_approval } => {
            let waits_for_approval = *wait_for_approval || target.wave.is_some();
            run_playbook(&Job { yes: *yes, waits_for_approval, ..aimed(target)? }, reporter).await
        }
        Command::Approve { target, options } => {
            approve::approve(&aimed(target)?, options, reporter).await
        }
        Command::Status { target, watch: false, serve: None, html } => {
            status::status(aimed(target)?, html.as_deref(), reporter).await
        }
        Command::Status { target, watch, serve, .. } => {
            status::follow(aimed(target)?, *watch, *serve, reporter).await
        }
        Command::Clients { target, options } => {
            clients::clients(&aimed(target)?, options, reporter).await
        }
        Command::Verify { target, deep } => verify::verify(&aimed(target)?, *deep, reporter).await,
        Command::Worker { playbook } => worker::worker(&job(playbook)?, reporter).await,
        Command::Init(options) => init::init(options, cli.state_dir.clone(), reporter).await,
        Command::Plan(target) => plan::plan(&aimed(target)?, reporter).await,
        Command::Rehearse { playbook, sample } => {
            rehearse::rehearse(&job(playbook)?, sample.0, reporter).await
        }
        Command::Rollback { target, yes: true } => {
            rollback::rollback(&Job { yes: true, ..aimed(target)? }, &mut Yes, reporter).await
        }
        Command::Rollback { target, yes: false } => {
            rollback::rollback(&aimed(target)?, &mut Terminal, reporter).await
        }
        Command::Completions { shell } => {
            // The script goes into memory first, since the generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "migrate", &mut script);
            std::io::stdout().write_all(&script).map_err(Failure::unfinished)
        }
    }
}

async fn run_playbook(job: &Job, reporter: &Reporter) -> Result<(), Failure> {
    if job.yes {
        return run::run(job, &mut Yes, reporter).await;
    }
    if std::io::stdin().is_terminal() {
        return run::run(job, &mut Terminal, reporter).await;
    }
    if !job.waits_for_approval {
        refuse_questions(job)?;
    }
    run::run(job, &mut Approver, reporter).await
}

/// Refuses a `confirm` that nobody could answer. That is better now than hours into the run.
fn refuse_questions(job: &Job) -> Result<(), Failure> {
    let history = job.history()?;
    let mut left = job.steps().filter(|step| history.is_left(step, &job.playbook));
    let Some(step) = left.find(|step| matches!(step.action, Action::Confirm { .. })) else {
        return Ok(());
    };
    let location = format!("{}:{}", job.playbook.path.display(), step.line);
    Err(Failure::bad_input(format!("{location}: `confirm` has no terminal to ask on")).remedy(
        "Run this in a terminal. Or add --yes to answer yes to every `confirm`, or \
         --wait-for-approval to answer each with `migrate approve`.",
    ))
}

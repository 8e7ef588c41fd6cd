//! The command line.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::commands::{self, Job};
use crate::failure::{Exit, Failure};
use crate::playbook::{Action, Playbook};
use crate::report::Report;
use crate::steps::{Terminal, Yes};

/// Lets the readers of `verify_data` close before the process ends.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

const AFTER_HELP: &str = "\
Start with `migrate demo`, then adapt playbooks/minimal.yaml.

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
    /// Where the journal is kept [default: .migrate/<name> beside the playbook]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Migrate between two embedded clusters, with live traffic
    Demo,
    /// Validate a playbook, without touching a cluster
    Check { playbook: PathBuf },
    /// Run a playbook, or resume it
    Run {
        playbook: PathBuf,
        /// Answer yes to every `confirm` step
        #[arg(long, short)]
        yes: bool,
    },
    /// Show the steps done so far, and the lag
    Status {
        playbook: PathBuf,
        #[arg(long, hide = true)]
        watch: bool,
        #[arg(long, hide = true)]
        serve: Option<String>,
    },
    /// Compare offsets, groups and all records on both clusters
    Verify { playbook: PathBuf },
    #[command(hide = true)]
    Init(Ignored),
    #[command(hide = true)]
    Plan(Ignored),
    #[command(hide = true)]
    Rehearse(Ignored),
    #[command(hide = true)]
    Rollback(Ignored),
}

/// The arguments of a command that is not available yet.
#[derive(Args)]
#[command(about = "Not available yet")]
struct Ignored {
    #[arg(hide = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Does what the `migrate` binary does. The first argument is the program's name.
pub fn run(arguments: impl IntoIterator<Item: Into<OsString> + Clone>) -> ExitCode {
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
    let report = Report::new(cli.json);
    let result = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let result = runtime.block_on(dispatch(cli, &report));
            runtime.shutdown_timeout(SHUTDOWN_GRACE);
            result
        }
        Err(error) => Err(Failure::unfinished(format!("cannot start threads: {error}"))),
    };
    result.map_or_else(
        |failure| ExitCode::from(report.failed(&failure) as u8),
        |()| ExitCode::SUCCESS,
    )
}

async fn dispatch(cli: Cli, report: &Report) -> Result<(), Failure> {
    let job =
        |path: &PathBuf| Ok::<_, Failure>(Job::new(Playbook::load(path)?, cli.state_dir.clone()));
    match &cli.command {
        Command::Demo => commands::demo(cli.state_dir.clone(), report).await,
        Command::Check { playbook } => commands::check(&job(playbook)?, report),
        Command::Run { playbook, yes: true } => {
            let job = Job { yes: true, ..job(playbook)? };
            commands::run(&job, &mut Yes, report).await
        }
        Command::Run { playbook, yes: false } => {
            let job = job(playbook)?;
            refuse_questions_for_nobody(&job)?;
            commands::run(&job, &mut Terminal, report).await
        }
        Command::Status { watch: true, .. } => Err(not_yet("status --watch", REPEAT_STATUS)),
        Command::Status { serve: Some(_), .. } => Err(not_yet("status --serve", REPEAT_STATUS)),
        Command::Status { playbook, .. } => commands::status(&job(playbook)?, report).await,
        Command::Verify { playbook } => commands::verify(&job(playbook)?, report).await,
        Command::Init(_) => Err(not_yet("init", "Copy playbooks/minimal.yaml and edit it.")),
        Command::Plan(_) => Err(not_yet("plan", "`migrate check` validates a playbook.")),
        Command::Rehearse(_) => {
            Err(not_yet("rehearse", "Run the playbook against a scratch ferry-broker instead."))
        }
        Command::Rollback(_) => Err(not_yet(
            "rollback",
            "No step changes the source, so applications can go back to it; what they wrote to \
             the destination stays there.",
        )),
    }
}

const REPEAT_STATUS: &str = "Use `watch migrate status PLAYBOOK`.";

fn not_yet(command: &str, remedy: &str) -> Failure {
    Failure::bad_input(format!("`migrate {command}` is not available yet")).remedy(remedy)
}

/// Better now than hours into the run.
fn refuse_questions_for_nobody(job: &Job) -> Result<(), Failure> {
    let mut remaining = job.playbook.steps.iter().skip(job.history()?.finished.len());
    match remaining.find(|step| matches!(step.action, Action::Confirm { .. })) {
        Some(step) if !std::io::stdin().is_terminal() => {
            let place = format!("{}:{}", job.playbook.path.display(), step.line);
            Err(Failure::bad_input(format!("{place}: `confirm` has no terminal to ask on"))
                .remedy("Run this in a terminal, or add --yes to answer yes to every `confirm`."))
        }
        _ => Ok(()),
    }
}

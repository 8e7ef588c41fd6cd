//! The broker's command line.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use ferry_broker::{BrokerConfig, ConfigError, FormatOptions, KafkaVersion};
use ferry_wire::{format_uuid, random_uuid};
use tokio::signal::unix::{SignalKind, signal};

/// A KRaft broker with cluster mirroring built in.
#[derive(Parser)]
#[command(name = "ferry-broker", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a node until SIGTERM or Ctrl-C
    Start {
        /// A server.properties file [default: one node on localhost:9092, with its data in ./data]
        config: Option<PathBuf>,
        /// Sets a config, ahead of the file and of KAFKA_* variables
        #[arg(long = "override", value_name = "KEY=VALUE")]
        overrides: Vec<String>,
    },
    /// Gives a node's empty folders a cluster id; leaves formatted ones as they are
    Format {
        /// The node's server.properties [default: as for start]
        #[arg(short, long, value_name = "FILE")]
        config: Option<PathBuf>,
        #[command(flatten)]
        options: FormatOptions,
    },
    /// Writes the KRaft config for a ZooKeeper-era server.properties, and says what became of each key
    ConvertConfig {
        /// The old broker's server.properties
        old: PathBuf,
        /// The file to write, which must not exist [default: OLD, ending in .kraft.properties]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// The new cluster's controllers, as ID@HOST:PORT,... [default: this node alone]
        #[arg(long, value_name = "VOTERS")]
        controllers: Option<String>,
    },
    /// Prints a new id for a cluster or a directory
    RandomUuid,
    /// Makes sure that Apache Kafka 4 can start on a stopped node's folders
    Handover {
        /// The node's server.properties, which Apache Kafka will use too
        #[arg(short, long, value_name = "FILE")]
        config: PathBuf,
        /// Changes nothing, and works beside a running node: prints the lines that the file needs,
        /// and exits with 1 unless it is ready
        #[arg(long)]
        check: bool,
        /// The release that takes over, such as 4.4 [default: any from 4.1 to 4.4]
        #[arg(long, value_name = "VERSION")]
        kafka_version: Option<KafkaVersion>,
        /// As given to start; needed only for a data folder or a secret that the file lacks
        #[arg(long = "override", value_name = "KEY=VALUE")]
        overrides: Vec<String>,
    },
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Start { config, overrides } => {
            BrokerConfig::load(config.as_deref(), &overrides).map_err(Into::into).and_then(start)
        }
        Command::Format { config, options } => format(config, &options),
        Command::ConvertConfig { old, output, controllers } => {
            let output = output.unwrap_or_else(|| old.with_extension("kraft.properties"));
            convert_config(&old, &output, controllers.as_deref())
        }
        Command::RandomUuid => {
            writeln!(std::io::stdout(), "{}", format_uuid(random_uuid())).map_err(Into::into)
        }
        Command::Handover { config, check: true, kafka_version, overrides } => {
            check_handover(config, kafka_version, &overrides)
        }
        Command::Handover { config, kafka_version, overrides, .. } => {
            handover(config, kafka_version, &overrides)
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    if error.is::<ConfigError>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

fn format(config: Option<PathBuf>, options: &FormatOptions) -> anyhow::Result<()> {
    let cluster_id = &options.cluster_id;
    match ferry_broker::format(&BrokerConfig::load(config.as_deref(), &[])?, options)? {
        0 => println!("Every folder already belongs to cluster {cluster_id}."),
        count => println!("Formatted {count} folder(s) for cluster {cluster_id}."),
    }
    Ok(())
}

/// The config goes to a private file, since it has the old one's secrets.
fn convert_config(old: &Path, new: &Path, controllers: Option<&str>) -> anyhow::Result<()> {
    let conversion = ferry_broker::convert_config(old, controllers)?;
    let (file, name) =
        (File::options().write(true).create_new(true).mode(0o600).open(new), new.display());
    let written = file.and_then(|mut file| file.write_all(conversion.file().as_bytes()));
    written.with_context(|| format!("cannot write {name}; name a new file with --output"))?;
    write!(std::io::stdout(), "{}", conversion.report())?;
    BrokerConfig::load(Some(new), &[]).with_context(|| {
        format!("{name} is written, but Ferry would not start with it on this machine")
    })?;
    Ok(writeln!(std::io::stdout(), "Wrote {name}.")?)
}

/// Standard output gets only what may go at the end of the file.
fn check_handover(
    path: PathBuf,
    version: Option<KafkaVersion>,
    overrides: &[String],
) -> anyhow::Result<()> {
    let config = BrokerConfig::load_for_handover(Some(&path), overrides)?;
    let report = ferry_broker::check_handover(&config, version)?;
    write!(std::io::stdout(), "{report}")?;
    anyhow::ensure!(report.is_ready(), report.verdict());
    eprintln!("{}", report.verdict());
    Ok(())
}

fn handover(
    path: PathBuf,
    version: Option<KafkaVersion>,
    overrides: &[String],
) -> anyhow::Result<()> {
    let config = BrokerConfig::load_for_handover(Some(&path), overrides)?;
    eprint!("{}", ferry_broker::handover_to(&config, version)?);
    let kafka = version.map_or("4.1 or later".into(), |it| it.to_string());
    println!("Ready. Start Apache Kafka {kafka} with {}.", path.display());
    Ok(())
}

fn start(config: BrokerConfig) -> anyhow::Result<()> {
    ferry_broker::start_logging(config.logs_as_json());
    raise_open_file_limit();

    // The node has threads of its own. These only watch it, and serve its metrics.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        Ok(ferry_broker::serve(config, stop).await?)
    });
    runtime.shutdown_background();
    served
}

/// Raises the limit as the JVM does. Ferry also runs within the lower limit, so a refusal does not
/// matter.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

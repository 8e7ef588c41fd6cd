//! Creates, steers and describes the mirrors of a Ferry cluster.

mod describe;
mod drain;
mod forwarding;
mod start;
mod stop;
mod synchronous;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgGroup, Parser};
use ferry_client::{ClientConfig, Cluster, Properties, Providers, read_properties};
use ferry_wire::mirror::{ChangedTopic, StartMirrorRequest, SteerAction};

/// This is longer than a broker spends on the source before it answers.
const API_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Mirrors topics from another Kafka cluster into this Ferry cluster.
#[derive(Debug, Parser)]
#[command(name = "kafka-cluster-mirrors", version)]
#[command(group(ArgGroup::new("action").required(true)))]
struct Arguments {
    /// The destination cluster, which runs the mirrors
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: String,
    /// Client settings for the destination
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,

    /// Create a mirror
    #[arg(long, group = "action", requires_all = ["mirror", "mirror_config"], help_heading = "Actions")]
    create: bool,
    /// Start copying the topics that match, now and later
    #[arg(long, group = "action", requires_all = ["mirror", "topics"], help_heading = "Actions")]
    start: bool,
    /// Copy the rest if the source answers, then stop for good; returns once the topics are writable
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    stop: bool,
    /// Serve the topics' clients here, and pass their writes, groups and transactions to the source
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    forward: bool,
    /// End the forwarding, once no client depends on it; the topics are read-only again
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    unforward: bool,
    /// Fence the source and make this cluster the truth for forwarded topics, while clients run
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    promote: bool,
    /// Stop fetching for now; the topics stay read-only
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    pause: bool,
    /// Go on after a pause
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    resume: bool,
    /// Retry failed partitions, passing over any records that the source has deleted
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    recover: bool,
    /// Change the settings in --mirror-config, and keep the others
    #[arg(long, group = "action", requires_all = ["mirror", "mirror_config"], help_heading = "Actions")]
    alter: bool,
    /// Show each partition's offsets, lag and state
    #[arg(long, group = "action", help_heading = "Actions")]
    describe: bool,
    /// List the mirrors
    #[arg(long, group = "action", conflicts_with = "mirror", help_heading = "Actions")]
    list: bool,
    /// Delete a stopped mirror; its topics stay
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    delete: bool,
    /// On the source of a mirror with mode=sync: go on without it, until it has caught up again
    #[arg(long, group = "action", requires = "mirror", help_heading = "Actions")]
    detach: bool,

    /// The mirror's name
    #[arg(long, value_name = "NAME")]
    mirror: Option<String>,
    /// The mirror's settings; at least the source's bootstrap.servers
    #[arg(long, value_name = "FILE", conflicts_with_all = all_but(&["create", "alter"]))]
    mirror_config: Option<PathBuf>,
    /// Whole-name regular expressions, separated by commas [default: all the mirror's topics]
    #[arg(long, value_name = "PATTERNS")]
    #[arg(conflicts_with_all = all_but(&["start", "stop", "pause", "resume", "recover", "forward", "unforward", "promote"]))]
    topics: Option<String>,
    /// Topics for --start to leave out
    #[arg(long, value_name = "PATTERNS", conflicts_with_all = all_but(&["start"]))]
    exclude: Option<String>,
    /// Let --start destroy what the destination has of these topics, and copy them anew.
    /// Let --stop end the copy at once, and leave records behind.
    /// Let --unforward cut clients off
    #[arg(long, conflicts_with_all = all_but(&["start", "stop", "unforward"]))]
    force: bool,
    /// How --promote keeps writers off the source [default: acls, or size-limit with no authorizer]
    #[arg(long, value_name = "METHOD", conflicts_with_all = all_but(&["promote"]))]
    fence: Option<forwarding::Fence>,
    /// Describe only the failed partitions
    #[arg(long, conflicts_with_all = all_but(&["describe"]))]
    failed: bool,
    /// Describe as one JSON array, with -1 for unknown
    #[arg(long, conflicts_with_all = all_but(&["describe"]))]
    json: bool,
}

/// Returns the other actions. An option is refused beside them, not ignored.
fn all_but(wanted: &[&str]) -> Vec<&'static str> {
    let actions = "create start stop forward unforward promote pause resume recover alter describe list delete detach";
    actions.split(' ').filter(|action| !wanted.contains(action)).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let output = run(Arguments::parse()).await;
    let printed = output.and_then(|text| match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    });
    printed.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Returns what to print.
async fn run(arguments: Arguments) -> Result<String> {
    let mut settings = read_file(&arguments.mirror_config)?;
    ferry_client::embed_files(&mut settings).context("check --mirror-config")?;
    let cluster = connect(&arguments).await?;
    let (name, topics) = (arguments.mirror.as_deref(), arguments.topics.as_deref());
    let mirror = name.unwrap_or_default();
    match arguments {
        Arguments { create: true, .. } => {
            let reply = cluster.create_mirror(mirror, &settings).await?;
            warn(&reply.warnings);
            Ok(if reply.existed {
                format!("Mirror {mirror} exists already, with these settings.\n")
            } else {
                format!("Created mirror {mirror}.\n")
            })
        }
        Arguments { alter: true, .. } => {
            warn(&cluster.alter_mirror(mirror, &settings).await?);
            Ok(format!("Altered mirror {mirror}.\n"))
        }
        Arguments { start: true, ref exclude, force, .. } => {
            let request = StartMirrorRequest {
                mirror: mirror.into(),
                include: topics.unwrap_or_default().into(),
                exclude: exclude.clone().unwrap_or_default(),
                force,
                restart: true,
            };
            start::start(&cluster, &request).await
        }
        Arguments { stop: true, force, .. } => stop::stop(&cluster, mirror, topics, force).await,
        Arguments { forward: true, .. } => forwarding::forward(&cluster, mirror, topics).await,
        Arguments { unforward: true, force, .. } => {
            forwarding::unforward(&cluster, mirror, topics, force).await
        }
        Arguments { promote: true, fence, .. } => {
            forwarding::promote(&cluster, mirror, topics, fence).await
        }
        Arguments { pause: true, .. } => {
            let reply = cluster.steer_mirror(mirror, SteerAction::Pause, topics).await?;
            Ok(summary(&reply.topics, "Pausing", "Already paused or stopped"))
        }
        Arguments { resume: true, .. } => {
            let reply = cluster.steer_mirror(mirror, SteerAction::Resume, topics).await?;
            Ok(summary(&reply.topics, "Resuming", "Not paused"))
        }
        Arguments { recover: true, .. } => {
            let reply = cluster.steer_mirror(mirror, SteerAction::Recover, topics).await?;
            Ok(summary(&reply.topics, "Retrying any failed partitions of", "Stopped"))
        }
        Arguments { delete: true, .. } => {
            warn(&cluster.delete_mirror(mirror).await?);
            Ok(format!("Deleted mirror {mirror}. Its topics stay.\n"))
        }
        Arguments { detach: true, .. } => synchronous::detach(&cluster, mirror).await,
        Arguments { list: true, .. } => {
            let own = describe::list(&cluster.list_mirrors().await?);
            Ok(own + &synchronous::awaited_mirror(&cluster).await?)
        }
        Arguments { failed, json, .. } => {
            let mirrors = cluster.describe_mirrors(name).await?;
            let clients = forwarding::clients(&cluster, &mirrors).await;
            describe::describe(&mirrors, &clients, failed, json)
        }
    }
}

fn read_file(path: &Option<PathBuf>) -> Result<Properties> {
    Ok(path.as_ref().map(read_properties).transpose()?.unwrap_or_default())
}

async fn connect(arguments: &Arguments) -> Result<Cluster> {
    let mut properties = read_file(&arguments.command_config)?;
    Providers::declared_in(&properties)
        .and_then(|it| it.resolve(&mut properties))
        .map_err(anyhow::Error::msg)?;
    properties.insert("bootstrap.servers".into(), arguments.bootstrap_server.clone());
    let timeout = API_TIMEOUT.as_millis().to_string();
    properties.entry("default.api.timeout.ms".into()).or_insert(timeout);
    let config = ClientConfig::from_properties(&properties)
        .context("check --bootstrap-server and --command-config")?;
    Ok(Cluster::connect(config).await?)
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
}

/// A line for the topics that changed, and one for those that did not.
fn summary(topics: &[ChangedTopic], changed: &str, unchanged: &str) -> String {
    let line = |(verb, wanted): (&str, bool)| {
        let chosen = topics.iter().filter(|topic| topic.changed == wanted);
        let names: Vec<_> = chosen.map(|topic| topic.name.as_str()).collect();
        (!names.is_empty()).then(|| format!("{verb}: {}\n", names.join(", ")))
    };
    match topics {
        [] => "There is no such topic yet.\n".into(),
        _ => [(changed, true), (unchanged, false)].into_iter().filter_map(line).collect(),
    }
}

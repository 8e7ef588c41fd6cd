//! `ferry-broker format`, which takes the flags of `kafka-storage.sh format`.

use anyhow::{Context, anyhow, bail, ensure};
use ferry_metadata::features;
use ferry_raft::VoterSet;
use ferry_security::SaltedPassword;
use ferry_storage::{FirstVoters, Formatting, Joining};
use ferry_wire::parse_uuid;
use uuid::Uuid;

use crate::config::{BrokerConfig, parse_voter};
use crate::server::BrokerError;

/// The release of Apache Kafka whose `metadata.version` Ferry writes.
const RELEASE: &str = "4.1";

/// How a node's folders are to be formatted.
#[derive(Clone, Default, clap::Args)]
pub struct FormatOptions {
    /// The same on every node; `ferry-broker random-uuid` makes one
    #[arg(short = 't', long, value_name = "ID", allow_hyphen_values = true)]
    pub cluster_id: String,
    /// A user that a new cluster starts with, as 'SCRAM-SHA-256=[name=NAME,password=PASSWORD]'
    #[arg(short = 'S', long, value_name = "USER")]
    pub add_scram: Vec<String>,
    /// Makes this controller the only voter of a new quorum, to which you can add others
    #[arg(short, long, group = "voters")]
    pub standalone: bool,
    /// The voters of a new quorum, as ID@HOST:PORT:DIRECTORY_ID,...; give each of them the same list
    #[arg(short = 'I', long, group = "voters", value_name = "VOTERS")]
    pub initial_controllers: Option<String>,
    /// This node will join a quorum that exists
    #[arg(short = 'N', long, group = "voters")]
    pub no_initial_controllers: bool,
    /// Succeeds on a node that has run already, and then leaves its users and voters as they are
    #[arg(short = 'g', long)]
    pub ignore_formatted: bool,
    /// Only 4.1 is taken, whose metadata Ferry writes
    #[arg(short, long, value_name = "VERSION")]
    pub release_version: Option<String>,
    /// Only the level that the cluster gets anyway is taken
    #[arg(short, long, value_name = "NAME=LEVEL")]
    pub feature: Vec<String>,
}

/// Gives the configured folders a cluster id. Returns how many were not formatted before.
pub fn format(config: &BrokerConfig, options: &FormatOptions) -> Result<usize, BrokerError> {
    let user = |user: &String| {
        let user = config.security.providers.resolve_text(user);
        let user = user.and_then(|user| Ok(SaltedPassword::parse_argument(&user)?));
        user.map_err(|problem| anyhow!("--add-scram: {problem}"))
    };
    let format = || {
        let voters = first_voters(config, options)?;
        let may_be_dynamic =
            voters.is_some() || config.quorum.static_voters.is_empty() && !config.quorum.is_alone;
        check_levels(options, may_be_dynamic)?;
        let formatting = Formatting {
            cluster_id: &options.cluster_id,
            users: options.add_scram.iter().map(user).collect::<Result<_, _>>()?,
            joining: match voters {
                _ if options.no_initial_controllers => Joining::Asked,
                None if may_be_dynamic && config.roles.controller => Joining::Unclear,
                _ => Joining::NotAsked,
            },
            voters,
            ignore_formatted: options.ignore_formatted,
        };
        ferry_storage::format(&config.storage, formatting)
    };
    format().map_err(BrokerError)
}

fn first_voters(
    config: &BrokerConfig,
    options: &FormatOptions,
) -> anyhow::Result<Option<FirstVoters>> {
    let quorum = &config.quorum;
    ensure!(
        !(options.no_initial_controllers && quorum.is_alone && quorum.static_voters.is_empty()),
        "this node knows no quorum to join; name the other controllers in controller.quorum.bootstrap.servers"
    );
    if !options.standalone && options.initial_controllers.is_none() {
        return Ok(None);
    }
    ensure!(
        quorum.static_voters.is_empty(),
        "controller.quorum.voters names static voters; replace it with controller.quorum.bootstrap.servers, \
         or leave out --standalone and --initial-controllers"
    );
    let Some(list) = &options.initial_controllers else {
        ensure!(
            config.roles.controller && !quorum.endpoints.is_empty(),
            "--standalone is for a controller; add that role, and {}://:9093 to listeners",
            quorum.listener
        );
        return Ok(Some(FirstVoters::Standalone(quorum.as_voter(config.node_id, Uuid::nil()))));
    };
    let voter = |text: &str| {
        let (voter, directory) = text.trim().rsplit_once(':')?;
        let mut voter = parse_voter(voter, &quorum.listener)?;
        voter.key.directory = parse_uuid(directory).filter(|it| !it.is_nil())?;
        Some(voter)
    };
    let listed = list.split(',').map(|text| {
        voter(text).with_context(|| {
            format!("--initial-controllers: write {text:?} as ID@HOST:PORT:DIRECTORY_ID, with an id from ferry-broker random-uuid")
        })
    });
    let listed = listed.collect::<Result<Vec<_>, _>>()?;
    let voters = VoterSet::from_iter(listed.iter().cloned());
    ensure!(voters.len() == listed.len(), "--initial-controllers names a node twice; remove one");
    ensure!(
        voters.with_id(config.node_id).is_none()
            || config.roles.controller && !quorum.endpoints.is_empty(),
        "--initial-controllers names this node; give it the controller role and listener, or another node.id"
    );
    Ok(Some(FirstVoters::Listed(voters)))
}

/// A script that asks for other levels is refused, since it would not get them.
fn check_levels(options: &FormatOptions, may_be_dynamic: bool) -> anyhow::Result<()> {
    if let Some(release) = &options.release_version {
        let is_ours = release
            .strip_prefix(RELEASE)
            .is_some_and(|rest| rest.is_empty() || rest == "-IV1" || rest.starts_with('.'));
        ensure!(
            is_ours,
            "--release-version: Ferry writes the metadata of Kafka {RELEASE}; give that, or leave it out"
        );
    }
    for asked in &options.feature {
        let (name, level) = asked.split_once('=').context("write each --feature as NAME=LEVEL")?;
        let given = match features::SUPPORTED.iter().find(|it| it.name == name.trim()) {
            Some(feature) => feature.max,
            None => i16::from(name.trim() == features::KRAFT.name && may_be_dynamic),
        };
        if level.trim().parse() != Ok(given) {
            bail!(
                "--feature {asked}: a cluster that is formatted like this has level {given}; give that, or leave it out"
            );
        }
    }
    Ok(())
}

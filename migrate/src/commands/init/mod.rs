//! `migrate init`: writes a playbook from what is on the source.

mod draft;
mod proposal;
mod teams;

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{self, Path, PathBuf};

use clap::Args;
use ferry_client::ClientError;

use super::job::Job;
use super::plan::show_waves;
use super::signals::until_interrupted;
use crate::clusters::{Migration, ZooKeeper, applications};
use crate::code;
use crate::failure::{Failure, Result};
use crate::journal::History;
use crate::judge::{Topics, fence, is_application_topic, preflight};
use crate::playbook::{MAX_WAVES, Mistake, Playbook};
use crate::report::{Event, Reporter};
use crate::words::{self, count, quoted, shell_word};
use draft::Discovery;
use proposal::{Inventory, Proposal};
use teams::Spreadsheet;

const USUAL_NAME: &str = "old-to-new";

#[derive(Args)]
pub struct InitOptions {
    /// The old cluster's bootstrap servers
    #[arg(long, value_name = "HOST:PORT")]
    source: String,
    /// The Ferry cluster's bootstrap servers
    #[arg(long, value_name = "HOST:PORT")]
    destination: String,
    /// Java client settings for the source
    #[arg(long, value_name = "FILE")]
    source_config: Option<PathBuf>,
    /// Java client settings for the destination
    #[arg(long, value_name = "FILE")]
    destination_config: Option<PathBuf>,
    /// The source's zookeeper.connect, for SCRAM users and quotas
    #[arg(long, value_name = "HOST:PORT")]
    zookeeper: Option<String>,
    /// The zookeeper.ssl.* settings and the login for ZooKeeper
    #[arg(long, value_name = "FILE", requires = "zookeeper")]
    zookeeper_config: Option<PathBuf>,
    /// Move in N waves of similar size, or in one for each team of a CSV file of topics and teams
    #[arg(long, value_name = "N|FILE", allow_negative_numbers = true)]
    waves: Option<PathBuf>,
    /// Move the applications by rolling restarts, and switch while they run
    #[arg(long)]
    no_stop: bool,
    /// The playbook to write
    #[arg(long, short, value_name = "FILE", default_value = "migration.yaml")]
    output: PathBuf,
}

/// How to divide the topics.
enum Division {
    Even(usize),
    ByTeam(Spreadsheet),
}

impl Division {
    fn read(argument: &Path) -> Result<Self> {
        match argument.to_str().and_then(|text| text.parse::<i128>().ok()).map(usize::try_from) {
            None => Spreadsheet::load(argument).map(Self::ByTeam),
            Some(Ok(count @ 1..=MAX_WAVES)) => Ok(Self::Even(count)),
            Some(_) => {
                Err(Failure::bad_input(format!("a playbook has from 1 to {MAX_WAVES} waves"))
                    .remedy("Give --waves such a number, or a CSV file of topics and teams."))
            }
        }
    }

    fn divide(&self, inventory: &Inventory<'_>, reporter: &Reporter) -> Result<Vec<Proposal>> {
        match self {
            Self::Even(wanted) => {
                let waves = inventory.even_waves(*wanted);
                if waves.len() < *wanted {
                    reporter.warn(format!(
                        "there cannot be {wanted} waves that tear nothing apart, so the playbook \
                         has {}, each of one topic or of topics that must move together",
                        waves.len()
                    ));
                }
                Ok(waves)
            }
            Self::ByTeam(sheet) => {
                let split = sheet.split(inventory.topics)?;
                split.notes.iter().for_each(|note| reporter.note(note));
                split.warnings.iter().for_each(|warning| reporter.warn(warning));
                Ok(split.waves)
            }
        }
    }
}

pub async fn init(
    options: &InitOptions,
    state_dir: Option<PathBuf>,
    reporter: &Reporter,
) -> Result<()> {
    let path = &options.output;
    let cannot_write = |why: &dyn std::fmt::Display| {
        Failure::bad_input(format!("cannot write {}: {why}", path.display()))
            .remedy("Give another --output.")
    };
    if path.exists() {
        return Err(cannot_write(&"it exists already"));
    }
    let division = options.waves.as_deref().map(Division::read).transpose()?;
    let parse =
        |text: &str| Playbook::parse(path, text.as_bytes(), &|_| None, &code::known_to_playbooks());
    // The file is not there yet, so a mistake has no line to point at.
    let refuse = |mistake: Mistake| Failure::bad_input(mistake.problem).remedy(mistake.remedy);
    let outline =
        parse(&format!("{}steps: [preflight]", head(options, USUAL_NAME))).map_err(refuse)?;
    let migration = Migration::new(&outline, reporter);
    let both =
        async { Ok((look(&migration, options.no_stop).await?, free_name(&migration).await?)) };
    let (discovery, name) = until_interrupted(both).await?;

    let inventory = discovery.inventory();
    let mut waves = match &division {
        Some(division) => division.divide(&inventory, reporter)?,
        None => inventory.smallest_waves(),
    };
    inventory.add_groups(&mut waves);
    let write = if division.is_some() { draft::in_waves } else { draft::in_one_cutover };
    let text = write(&head(options, &name), &discovery, &waves);
    let job = Job::new(parse(&text).map_err(refuse)?, state_dir);
    let file = OpenOptions::new().write(true).create_new(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| cannot_write(&error))?;

    if division.is_some() {
        let groups = |wave: usize| Some(&waves[wave].groups[..]);
        show_waves(
            &job.playbook,
            None,
            &discovery.topics,
            discovery.disks.as_ref(),
            groups,
            reporter,
        );
        let torn = preflight::torn_applications(&job.playbook, &discovery.applications.all);
        torn.iter().for_each(|advice| reporter.emit(Event::Advice(advice)));
    } else {
        reporter.heading("Topics that must move together");
        for Proposal { name, topics, groups, .. } in &waves {
            reporter.emit(Event::Wave { name, topics, groups: Some(groups), size: None });
        }
    }
    discovery
        .applications
        .unseen
        .iter()
        .for_each(|message| reporter.emit(Event::Unseen { message }));
    discovery.doubts().for_each(|doubt| reporter.warn(doubt));
    let size =
        discovery.size().map(|size| format!(" ({})", words::bytes(size))).unwrap_or_default();
    let file = shell_word(&path.to_string_lossy());
    let topics = count(discovery.topics.len(), "topic");
    let message = &format!("Wrote {file}, for {topics}{size}. Read it before you run it.");
    reporter.emit(Event::Planned { message, next: &job.command("plan") });
    Ok(())
}

/// A name that no mirror, journal or playbook nearby has, so that no two migrations share one.
async fn free_name(migration: &Migration<'_>) -> Result<String> {
    let destination = &migration.destination;
    let folder = migration.playbook.folder();
    let mirrors = destination.client.list_mirrors().await.map_err(|it| destination.failure(it))?;
    let mut taken: BTreeSet<_> = mirrors.into_iter().map(|mirror| mirror.name).collect();
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_yaml = |file: &PathBuf| file.extension().is_some_and(|it| it == "yaml" || it == "yml");
    taken.extend(files.filter(is_yaml).filter_map(|file| Playbook::name_in(&file)));
    let numbered = (2..).map(|number| format!("{USUAL_NAME}-{number}"));
    let mut names = [USUAL_NAME.to_owned()].into_iter().chain(numbered);
    let journals = migration.playbook.default_state_dir();
    let is_free = |name: &String| !taken.contains(name) && !journals.with_file_name(name).exists();
    Ok(names.find(is_free).expect("the numbers do not end"))
}

fn head(options: &InitOptions, name: &str) -> String {
    // In the playbook, a relative path starts at the playbook's folder.
    let is_here = options.output.parent().is_none_or(|folder| folder.as_os_str().is_empty());
    let config = |key: &str, file: &Option<PathBuf>| {
        let locate = |file: &Path| if is_here { Ok(file.to_owned()) } else { path::absolute(file) };
        let file = file.as_deref().map(|file| locate(file).unwrap_or_default());
        file.map(|file| format!("  {key}: {}\n", quoted(&file.to_string_lossy())))
            .unwrap_or_default()
    };
    let zookeeper = options.zookeeper.as_ref().map(|it| format!("  zookeeper: {}\n", quoted(it)));
    format!(
        "name: {name}\nsource:\n  bootstrap: {}\n{}{}destination:\n  bootstrap: {}\n{}",
        quoted(&options.source),
        config("config", &options.source_config),
        zookeeper.unwrap_or_default() + &config("zookeeper_config", &options.zookeeper_config),
        quoted(&options.destination),
        config("config", &options.destination_config),
    )
}

async fn look(migration: &Migration<'_>, no_stop: bool) -> Result<Discovery> {
    let source = &migration.source;
    migration.identify(&History::default(), true).await?;
    migration.listing().await?;
    let has_zookeeper = ZooKeeper::of(migration).await?.is_some();
    let mut topics: Topics = source.topics().await?;
    topics.retain(|topic, _| is_application_topic(topic));
    if topics.is_empty() {
        return Err(Failure::found("the source shows no topic to migrate")
            .remedy("Check --source, and that this client may describe its topics."));
    }
    let (disks, acls, broker, destination) = tokio::try_join!(
        source.disks(),
        source.acls(),
        source.broker_configs(),
        migration.destination.metadata()
    )?;
    let is_offered = |error: Option<ClientError>| {
        has_zookeeper || !matches!(error, Some(ClientError::Unsupported { .. }))
    };
    let has_unprotected =
        acls.as_ref().is_some_and(|acls| !fence::unprotected(topics.keys(), acls).is_empty());
    Ok(Discovery {
        no_stop,
        disks,
        brokers: destination.brokers.len(),
        has_authorizer: acls.is_some(),
        hides_default: has_unprotected && fence::is_open_to_all(&broker).is_none(),
        gives_quotas: is_offered(source.client.describe_quotas().await.err()),
        gives_users: is_offered(source.client.describe_scram_users().await.err()),
        acls: acls.unwrap_or_default(),
        applications: applications::find(source, &topics).await,
        topics,
    })
}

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

use super::plan::show_waves;
use super::{Job, until_interrupted};
use crate::checks::is_application_topic;
use crate::failure::{Failure, Result};
use crate::fence;
use crate::journal::History;
use crate::migration::Migration;
use crate::playbook::{MAX_WAVES, Playbook};
use crate::preflight::{tears, ties};
use crate::report::words::{self, count, quoted, shell_word};
use crate::report::{Event, Report};
use crate::site::Topics;
use crate::zookeeper::ZooKeeper;
use draft::Findings;
use proposal::{Estate, Proposal};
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
    /// Move in N waves of similar size, or in one for each team of a CSV file of topics and teams
    #[arg(long, value_name = "N|FILE", allow_negative_numbers = true)]
    waves: Option<PathBuf>,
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

    fn divide(&self, estate: &Estate<'_>, report: &Report) -> Result<Vec<Proposal>> {
        match self {
            Self::Even(wanted) => {
                let waves = estate.even_waves(*wanted);
                if waves.len() < *wanted {
                    report.warn(format!(
                        "there cannot be {wanted} waves that tear nothing apart, so the playbook \
                         has {}, each of one topic or of topics that must move together",
                        waves.len()
                    ));
                }
                Ok(waves)
            }
            Self::ByTeam(sheet) => {
                let split = sheet.split(estate.topics)?;
                split.notes.iter().for_each(|note| report.note(note));
                split.warnings.iter().for_each(|warning| report.warn(warning));
                Ok(split.waves)
            }
        }
    }
}

pub async fn init(
    options: &InitOptions,
    state_dir: Option<PathBuf>,
    report: &Report,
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
    let parse = |text: &str| Playbook::parse(path, text.as_bytes(), &|_| None);
    // The file that a mistake's line would refer to is not there yet.
    let outline =
        parse(&format!("{}steps: [preflight]", head(options, USUAL_NAME))).map_err(|failure| {
            let problem = failure
                .message
                .strip_prefix(&*path.to_string_lossy())
                .and_then(|it| it.split_once(": "));
            Failure {
                message: problem.map_or(failure.message.clone(), |it| it.1.to_owned()),
                ..failure
            }
        })?;
    let migration = Migration::new(&outline, report);
    let both = async { Ok((look(&migration).await?, free_name(&migration).await?)) };
    let (findings, name) = until_interrupted(both).await?;

    let estate = findings.estate();
    let mut waves = match &division {
        Some(division) => division.divide(&estate, report)?,
        None => estate.smallest_waves(),
    };
    estate.add_groups(&mut waves);
    let write = if division.is_some() { draft::in_waves } else { draft::in_one_cutover };
    let text = write(&head(options, &name), &findings, &waves);
    let job = Job::new(parse(&text)?, state_dir);
    let file = OpenOptions::new().write(true).create_new(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| cannot_write(&error))?;

    if division.is_some() {
        let groups = |wave: usize| Some(&waves[wave].groups[..]);
        show_waves(&job.playbook, None, &findings.topics, findings.disks.as_ref(), groups, report);
        let torn = tears::judge(&job.playbook, &findings.ties.all);
        torn.iter().for_each(|advice| report.emit(Event::Advice(advice)));
    } else {
        report.heading("Topics that must move together");
        for Proposal { name, topics, groups, .. } in &waves {
            report.emit(Event::Wave { name, topics, groups: Some(groups), size: None });
        }
    }
    findings.ties.unseen.iter().for_each(|message| report.emit(Event::Unseen { message }));
    findings.doubts().for_each(|doubt| report.warn(doubt));
    let size = findings.size().map(|size| format!(" ({})", words::bytes(size))).unwrap_or_default();
    let (file, topics) =
        (shell_word(&path.to_string_lossy()), count(findings.topics.len(), "topic"));
    let message = &format!("Wrote {file}, for {topics}{size}. Read it before you run it.");
    report.emit(Event::Planned { message, next: &job.command("plan") });
    Ok(())
}

/// A name that no mirror, journal or playbook nearby has, so that no two migrations share one.
async fn free_name(migration: &Migration<'_>) -> Result<String> {
    let (destination, folder) = (&migration.destination, migration.playbook.folder());
    let mirrors = destination.cluster.list_mirrors().await.map_err(|it| destination.failure(it))?;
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
    let config = |file: &Option<PathBuf>| {
        let place = |file: &Path| if is_here { Ok(file.to_owned()) } else { path::absolute(file) };
        let file = file.as_deref().map(|file| place(file).unwrap_or_default());
        file.map(|file| format!("  config: {}\n", quoted(&file.to_string_lossy())))
            .unwrap_or_default()
    };
    let zookeeper = options.zookeeper.as_ref().map(|it| format!("  zookeeper: {}\n", quoted(it)));
    format!(
        "name: {name}\nsource:\n  bootstrap: {}\n{}{}destination:\n  bootstrap: {}\n{}",
        quoted(&options.source),
        config(&options.source_config),
        zookeeper.unwrap_or_default(),
        quoted(&options.destination),
        config(&options.destination_config),
    )
}

async fn look(migration: &Migration<'_>) -> Result<Findings> {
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
        acls.as_ref().is_some_and(|acls| !fence::unprotected(&topics, acls).is_empty());
    Ok(Findings {
        disks,
        brokers: destination.brokers.len(),
        has_authorizer: acls.is_some(),
        hides_default: has_unprotected && fence::is_open_to_all(&broker).is_none(),
        gives_quotas: is_offered(source.cluster.describe_quotas().await.err()),
        gives_users: is_offered(source.cluster.describe_scram_users().await.err()),
        acls: acls.unwrap_or_default(),
        ties: ties::find(source, &topics).await,
        topics,
    })
}

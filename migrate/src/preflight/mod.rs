//! Measures both clusters before anything changes, and says what would go wrong.

mod access;
mod capacity;
mod contents;
mod selection;
mod settings;
pub mod tears;
pub mod ties;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use ferry_client::{Configs, Metadata};
use serde::Serialize;

use crate::account::{Account, Aspects, Occasion, Status};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::journal::{History, Outcome};
use crate::migration::Migration;
use crate::playbook::{Playbook, Wave};
use crate::report::Event;
use crate::report::words::{self, count};
use crate::site::{Disks, Topics, is_denied};
pub use capacity::copy_time;

/// Every finding's code. Scripts and `ignore` rely on them.
pub const CODES: &[&str] = &[
    "active_groups",
    "authorizer",
    "broker_setting",
    "destination_fenced",
    "disk",
    "dropped_config",
    "fence",
    "hidden",
    "hook",
    "identity",
    "name_clash",
    "no_leader",
    "old_format",
    "permission",
    "replication_factor",
    "retention",
    "selection",
    "torn",
    "transactions",
    "unreachable",
    "unseen",
    "unsupported",
    "version",
    "zookeeper",
    "zookeeper_groups",
];

/// Users and quotas have yet to be copied.
const GUARDED: Aspects = Aspects { identity: false, ..Aspects::ALL };

const UNSEEN: [&str; 3] = [
    "offsets kept outside Kafka, as by Flink, Spark or a database: they hold for as long as \
     nothing is rolled back",
    "clients older than Kafka 2.1, which Kafka 4 and Ferry refuse",
    "other users of ZooKeeper, which must move before it is shut down",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The migration would fail, or lose something.
    Blocker,
    Warning,
    Note,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Advice {
    pub severity: Severity,
    pub code: &'static str,
    pub message: String,
    pub remedy: String,
    /// What a `torn` finding is about.
    #[serde(flatten)]
    pub tear: Option<tears::Tear>,
}

/// What the examinations share.
struct Facts<'a> {
    migration: &'a Migration<'a>,
    history: &'a History,
    /// The whole playbook, in which each wave has the topics that the journal gives it.
    settled: Playbook,
    source: Metadata,
    destination: Metadata,
    /// Selected on the source, and yet to move.
    topics: Topics,
    /// These stand promoted, so nothing can keep them from moving.
    moved: BTreeSet<String>,
    /// Of those of them whose configs this client may see.
    configs: BTreeMap<String, Configs>,
    /// This migration has taken these up already.
    begun: BTreeSet<String>,
    source_disks: Option<Disks>,
}

impl Facts<'_> {
    fn has_moved(&self, wave: &Wave) -> bool {
        self.history.part(Some(&wave.name)).promotion().is_some()
    }
}

#[derive(Default)]
pub struct Examination {
    /// What could not be seen on this source.
    unseen: Vec<String>,
    advice: Vec<Advice>,
    /// What was selected, in words.
    subject: String,
    /// In bytes, if the source tells.
    size: Option<u64>,
}

pub async fn examine(migration: &Migration<'_>, history: &History) -> Result<Examination> {
    let mut found = Examination::default();
    let facts = gather(migration, history, &mut found).await?;
    access::examine(&facts, &mut found).await?;
    selection::examine(&facts, &mut found);
    contents::examine(&facts, &mut found).await?;
    capacity::examine(&facts, &mut found).await?;
    settings::examine(&facts, &mut found).await?;
    tears::examine(&facts, &mut found).await;
    let account = migration.account_of(history, Occasion::Start, GUARDED).await?;
    found.add_account(&account, &facts.moved);

    let partitions = count(facts.topics.values().sum::<usize>(), "partition");
    let size = found.size.map(|size| format!(", {}", words::bytes(size))).unwrap_or_default();
    let left = if facts.moved.is_empty() { "" } else { " left to move" };
    found.subject = format!("{}{left} ({partitions}{size})", count(facts.topics.len(), "topic"));
    Ok(found)
}

async fn gather<'a>(
    migration: &'a Migration<'a>,
    history: &'a History,
    found: &mut Examination,
) -> Result<Facts<'a>> {
    let (source, destination, mut topics, source_disks, mirror) = tokio::try_join!(
        migration.source.metadata(),
        migration.destination.metadata(),
        migration.selected_topics(),
        migration.source.disks(),
        migration.mirror_if_any(),
    )?;
    let promotions = history.cutovers().filter_map(|cutover| cutover.promotion());
    let cuts = promotions.flat_map(|stop| stop.cuts.keys());
    let moved: BTreeSet<_> = cuts.map(|place| place.topic.to_string()).collect();
    topics.retain(|topic, _| !moved.contains(topic));
    let resources: Vec<_> =
        topics.keys().cloned().map(ferry_client::ConfigResource::Topic).collect();
    let (mut configs, mut denied) = (BTreeMap::new(), Vec::new());
    let answers = migration.source.cluster.describe_configs(&resources).await;
    for (topic, (_, answer)) in topics.keys().zip(answers) {
        match answer {
            Ok(answer) => drop(configs.insert(topic.clone(), answer)),
            Err(error) if is_denied(&error) => denied.push(topic),
            Err(error) => return Err(migration.source.failure(error)),
        }
    }
    access::report_denied(found, "DescribeConfigs", "topics", &denied);

    let mirror = mirror.unwrap_or_default();
    let stopped: BTreeSet<_> = mirror.stopped_topics.iter().map(String::as_str).collect();
    let running = mirror.partitions.keys().map(|it| &*it.topic).filter(|it| !stopped.contains(it));
    // A run mirrors again by itself what a rollback has taken back.
    let journaled = history.parts().flat_map(|(wave, _)| history.topics_of(wave));
    let begun = running.chain(journaled).map(str::to_owned).collect();
    let settled = history.settle(migration.whole);
    Ok(Facts {
        migration,
        history,
        settled,
        source,
        destination,
        topics,
        moved,
        configs,
        begun,
        source_disks,
    })
}

impl Examination {
    fn add(
        &mut self,
        severity: Severity,
        code: &'static str,
        what: impl Display,
        remedy: impl Display,
    ) {
        debug_assert!(CODES.contains(&code));
        self.advice.push(Advice {
            severity,
            code,
            message: what.to_string(),
            remedy: remedy.to_string(),
            tear: None,
        });
    }

    /// What would keep `create_mirror` from copying.
    fn add_account(&mut self, account: &Account, moved: &BTreeSet<String>) {
        for item in account.items.iter().filter(|item| item.status != Status::Moved) {
            if item.finding.topic.as_ref().is_some_and(|topic| moved.contains(topic)) {
                continue;
            }
            let (finding, code) = (&item.finding, item.finding.code.unwrap_or(Code::Excluded));
            // The other examinations say which right is missing.
            let Some(remedy) = code.remedy().filter(|_| code != Code::Permission) else { continue };
            match &finding.accept {
                Some(line) => {
                    let remedy = format!("{remedy} Or add to `accept:` the line {line}");
                    self.add(Severity::Blocker, code.name(), &finding.message, remedy);
                }
                None => self.add(
                    Severity::Warning,
                    code.name(),
                    &finding.message,
                    "The playbook lets it pass.",
                ),
            }
        }
    }

    /// For what a step would later fail with.
    fn add_failure(&mut self, code: &'static str, failure: Failure) {
        let details: Vec<_> = failure.findings.iter().map(|it| &it.message).collect();
        let what = match details.is_empty() {
            true => failure.message.clone(),
            false => format!("{} ({})", failure.message, words::some_of(details)),
        };
        self.add(Severity::Blocker, code, what, failure.remedy.as_deref().unwrap_or("Mend that."));
    }

    /// Shows the advice, and fails on a blocker whose code is not in `ignore`.
    pub fn conclude(
        mut self,
        migration: &Migration<'_>,
        ignore: &BTreeSet<String>,
    ) -> Result<Outcome> {
        let mut waived = Vec::new();
        for advice in &mut self.advice {
            if advice.severity == Severity::Blocker && ignore.contains(advice.code) {
                advice.severity = Severity::Warning;
                waived.push(format!("a blocker was ignored: {}", advice.message));
            }
        }
        self.advice.sort();
        self.advice.dedup();
        self.advice.iter().for_each(|advice| migration.report.emit(Event::Advice(advice)));
        let unseen = self.unseen.iter().map(String::as_str).chain(UNSEEN);
        unseen.for_each(|message| migration.report.emit(Event::Unseen { message }));

        let tally = |severity| self.advice.iter().filter(|it| it.severity == severity).count();
        match tally(Severity::Blocker) {
            0 => {
                let warnings = count(tally(Severity::Warning), "warning");
                Ok(Outcome::new(format!("no blocker and {warnings} for {}", self.subject))
                    .warnings(waived))
            }
            blockers => {
                Err(Failure::found(format!("preflight found {}", count(blockers, "blocker")))
                    .remedy(
                        "Mend each, or accept it by its code: `preflight: { ignore: [code] }`.",
                    ))
            }
        }
    }
}

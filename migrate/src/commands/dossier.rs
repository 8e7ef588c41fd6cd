//! `report.json` and `report.html`: the account, and all that the journal knows of a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{Job, summary, write_whole};
use crate::account::{Account, Item, Kind, Pair, Status};
use crate::code::Code;
use crate::failure::{Failure, Finding, Result};
use crate::journal::{History, Overrides};
use crate::playbook::Side;
use crate::report::page::{Page, Tone, cell};
use crate::report::words::{self, count, number};
use crate::report::{Event, Report, StepState, Summary};

/// The names and fields here are the JSON format.
#[derive(Serialize)]
struct Dossier<'a> {
    format: u32,
    name: &'a str,
    time: String,
    result: Ending,
    summary: Summary,
    findings: &'a [Finding],
    account: Vec<&'a Item>,
    clusters: BTreeMap<Side, ClusterRow<'a>>,
    steps: Vec<StepRow<'a>>,
    partitions: Vec<PartitionRow<'a>>,
    groups: Vec<GroupRow<'a>>,
    configs: &'a BTreeMap<String, Overrides>,
    acls: Vec<&'a String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Ending {
    Finished,
    Unfinished,
    RolledBack,
}

#[derive(Serialize)]
struct ClusterRow<'a> {
    bootstrap: &'a str,
    cluster_id: Option<&'a String>,
}

#[derive(Serialize)]
struct StepRow<'a> {
    number: usize,
    step: &'a str,
    wave: Option<&'a str>,
    state: StepState,
    began: Option<String>,
    seconds: Option<f64>,
    message: Option<&'a str>,
}

#[derive(Serialize)]
struct PartitionRow<'a> {
    topic: &'a str,
    partition: i32,
    cut: Option<i64>,
    copied: Option<i64>,
    compared_to: Option<i64>,
    equal: u64,
    not_compared: u64,
    digest: Option<String>,
}

#[derive(Serialize)]
struct GroupRow<'a> {
    group: &'a str,
    topic: &'a str,
    partition: i32,
    source: Option<i64>,
    destination: Option<i64>,
}

pub fn of_run(
    job: &Job,
    history: &History,
    account: Option<&Account>,
    summary: Summary,
    report: &Report,
) {
    write(job, &Dossier::new(job, history, account, Ending::Finished, summary, &[]), report);
}

pub fn of_failure(
    job: &Job,
    history: &History,
    account: Option<&Account>,
    failure: &Failure,
    state: &str,
    report: &Report,
) {
    let summary = Summary {
        message: format!("The last command ended early: {failure}. {state}"),
        warnings: summary::warnings(&job.playbook, history),
        account: account.map(Account::totals),
        ..Summary::default()
    };
    let dossier =
        Dossier::new(job, history, account, Ending::Unfinished, summary, &failure.findings);
    write(job, &dossier, report);
}

pub fn of_rollback(
    job: &Job,
    history: &History,
    account: Option<&Account>,
    summary: Summary,
    report: &Report,
) {
    write(job, &Dossier::new(job, history, account, Ending::RolledBack, summary, &[]), report);
}

/// Written before anything changes, so that a command that is killed leaves no stale success.
pub fn under_way(job: &Job, history: &History, command: &str, report: &Report) {
    let message =
        format!("{command} has begun, and has not ended. `migrate status` shows where it stands.");
    let summary = Summary { message, ..Summary::default() };
    let dossier = Dossier::new(job, history, None, Ending::Unfinished, summary, &[]);
    if let Err(failure) = store(job, &dossier) {
        report.warn(failure.message);
    }
}

/// The journal has all of it, so a failure to write changes no exit code.
fn write(job: &Job, dossier: &Dossier<'_>, report: &Report) {
    match store(job, dossier) {
        Ok(None) => {}
        Ok(Some([json, html])) => {
            report.emit(Event::Report {
                json: &json.to_string_lossy(),
                html: &html.to_string_lossy(),
            });
        }
        Err(failure) => report.warn(failure.message),
    }
}

fn store(job: &Job, dossier: &Dossier<'_>) -> Result<Option<[PathBuf; 2]>> {
    if !job.keeps_report {
        return Ok(None);
    }
    let text = serde_json::to_string_pretty(dossier).map_err(Failure::unfinished)? + "\n";
    let json = write_whole(&job.state_dir.join("report.json"), &text)?;
    Ok(Some([json, write_whole(&job.state_dir.join("report.html"), &dossier.page())?]))
}

impl<'a> Dossier<'a> {
    fn new(
        job: &'a Job,
        history: &'a History,
        account: Option<&'a Account>,
        result: Ending,
        summary: Summary,
        findings: &'a [Finding],
    ) -> Self {
        let playbook = &job.playbook;
        let sides = [(Side::Source, &playbook.source), (Side::Destination, &playbook.destination)];
        let clusters = sides.map(|(side, it)| {
            (
                side,
                ClusterRow { bootstrap: &it.bootstrap, cluster_id: history.cluster_ids.get(&side) },
            )
        });
        let steps = playbook.steps.iter().enumerate().map(|(index, step)| {
            let done = history.finished.get(index);
            let failure = history.failed.as_ref().filter(|(at, _)| *at == index).map(|it| &*it.1);
            let state = match (done, failure) {
                (Some(_), _) => StepState::Done,
                (None, Some(_)) => StepState::Failed,
                _ if index == history.finished.len() && history.attempt.is_some() => {
                    StepState::Interrupted
                }
                _ => StepState::Pending,
            };
            StepRow {
                number: index + 1,
                step: step.name,
                wave: step.wave.as_deref(),
                state,
                began: done.map(|it| words::time(it.began)),
                seconds: done.map(|it| {
                    words::seconds(it.ended.duration_since(it.began).unwrap_or_default())
                }),
                message: done.map(|it| &*it.outcome.message).or(failure),
            }
        });
        let mut items = Vec::from_iter(account.iter().flat_map(|account| &account.items));
        items.sort_by_key(|item| (item.status, item.kind));
        let is_shared =
            |item: &&&Item| item.kind == Kind::Acl && item.finding.code == Some(Code::Equal);
        let acls = match account {
            Some(_) => items.iter().filter(is_shared).flat_map(|it| &it.finding.subject).collect(),
            None => history.acls.iter().collect(),
        };
        Self {
            format: 1,
            time: words::time(SystemTime::now()),
            account: items,
            name: &playbook.name,
            result,
            summary,
            findings,
            clusters: clusters.into(),
            steps: steps.collect(),
            partitions: partitions(history, account),
            groups: groups(history),
            configs: &history.configs,
            acls,
        }
    }

    fn page(&self) -> String {
        let Summary { message, pauses, proven, warnings, not_checked, account } = &self.summary;
        let mut page = Page::new(&format!("Migration report: {}", self.name), None);
        let (tone, verdict) = match (self.result, warnings.len()) {
            (Ending::Finished, _) if self.partitions.iter().all(|it| it.equal == 0) => {
                (Tone::Warn, "Finished, but no record was compared".to_owned())
            }
            (Ending::Finished, 0) if self.partitions.iter().any(|it| it.not_compared > 0) => {
                (Tone::Warn, "Finished, but not every record was compared".to_owned())
            }
            (Ending::Finished, 0) => (Tone::Good, "Finished".to_owned()),
            (Ending::Finished, all) => {
                (Tone::Warn, format!("Finished, with {}", count(all, "warning")))
            }
            (Ending::RolledBack, _) => (Tone::Warn, "Rolled back".to_owned()),
            (Ending::Unfinished, _) => (Tone::Bad, "Not finished".to_owned()),
        };
        page.banner(tone, &verdict, message);
        page.aside(format!("Written at {}.", self.time));
        if let Some(it) = account {
            page.aside(it);
        }
        page.list("Findings", self.findings.iter().map(|finding| &finding.message));
        page.list("Proven", proven);
        page.list("Warnings", warnings);
        page.list("Not checked", not_checked);
        page.list("Pause", pauses.iter().map(|pause| &pause.message));

        let clusters = self
            .clusters
            .iter()
            .map(|(side, it)| [side.to_string(), it.bootstrap.into(), cell(it.cluster_id)]);
        page.table("Clusters", ["Side", "Address", "Cluster id"], clusters);
        let steps = self.steps.iter().map(|it| {
            let took = it.seconds.map(|it| words::duration(Duration::from_secs_f64(it.max(0.001))));
            let result = match (it.state, it.message) {
                (StepState::Failed, Some(message)) => format!("FAILED: {message}"),
                (_, Some(message)) => message.to_owned(),
                (StepState::Interrupted, None) => "begun, and not ended".to_owned(),
                (_, None) => "never ran".to_owned(),
            };
            [
                it.number.to_string(),
                words::step(it.step, it.wave),
                cell(it.began.as_ref()),
                cell(took),
                result,
            ]
        });
        page.table("Steps", ["#No.", "Step", "#Began", "#Took", "Result"], steps);
        let partitions = self.partitions.iter().map(|it| {
            [
                format!("{}-{}", it.topic, it.partition),
                cell(it.cut),
                cell(it.copied),
                cell(it.compared_to),
                number(it.equal),
                number(it.not_compared),
                cell(it.digest.as_ref()),
            ]
        });
        let columns = [
            "Partition",
            "#Cut",
            "#Copied to",
            "#Compared to",
            "#Equal records",
            "#Not compared",
            "#Digest",
        ];
        page.table("Partitions", columns, partitions);
        let groups = self.groups.iter().map(|it| {
            [
                it.group.into(),
                format!("{}-{}", it.topic, it.partition),
                cell(it.source),
                cell(it.destination),
            ]
        });
        page.table("Groups at the stop", ["Group", "Partition", "#Source", "#Destination"], groups);
        let configs = self.configs.iter().map(|(topic, set)| {
            let set: Vec<_> = set.iter().map(|(key, value)| format!("{key}={value}")).collect();
            [
                topic.clone(),
                if set.is_empty() { "the brokers' defaults".into() } else { set.join(", ") },
            ]
        });
        page.table("Topic configs on the destination", ["Topic", "Configs"], configs);
        page.list("ACLs on both sides", &self.acls);
        let items = self.account.iter().map(|it| {
            let status = match it.status {
                Status::Open => "OPEN",
                Status::Accepted => "accepted",
                Status::LeftOut => "left out",
                Status::Moved => "moved",
            };
            [status.to_owned(), cell(it.finding.code), it.finding.message.clone()]
        });
        page.table("The account", ["Status", "Code", "Evidence"], items);
        page.finish()
    }
}

fn partitions<'a>(history: &'a History, account: Option<&'a Account>) -> Vec<PartitionRow<'a>> {
    let pairs: BTreeMap<_, _> = account.iter().flat_map(|account| &account.pairs).collect();
    let cuts: BTreeMap<_, _> = history.stops().flat_map(|stop| stop.cuts.iter()).collect();
    let places: BTreeSet<_> =
        cuts.keys().chain(pairs.keys()).copied().chain(history.compared.keys()).collect();
    let rows = places.into_iter().map(|place| {
        let (cut, compared) = (cuts.get(place), history.compared.get(place));
        let unread = match (pairs.get(place), cut) {
            (Some(pair), _) => pair.unread(compared),
            (None, Some(cut)) => Pair::unread_up_to(
                cut.source.map(|it| it.start).unwrap_or_default(),
                cut.offset(),
                compared,
            ),
            (None, None) => 0,
        };
        PartitionRow {
            topic: &place.topic,
            partition: place.partition,
            cut: cut.filter(|cut| cut.source.is_some()).map(|cut| cut.offset().0),
            copied: cut.map(|cut| cut.copied.0),
            compared_to: compared.map(|it| it.next.0),
            equal: compared.map_or(0, |it| it.equal),
            not_compared: unread + compared.map_or(0, |it| it.compacted + it.expired),
            digest: compared.filter(|it| it.equal > 0).map(|it| format!("{:016x}", it.digest)),
        }
    });
    rows.collect()
}

fn groups(history: &History) -> Vec<GroupRow<'_>> {
    let mut both = BTreeMap::<_, [Option<i64>; 2]>::new();
    for stop in history.stops() {
        let sides = [stop.source_positions.as_ref(), Some(&stop.destination_positions)];
        for (side, positions) in sides.into_iter().enumerate() {
            for (group, offsets) in positions.into_iter().flatten() {
                for (place, position) in offsets.iter() {
                    both.entry((group, place)).or_default()[side] = Some(position.0.0);
                }
            }
        }
    }
    let rows = both.into_iter().map(|((group, place), [source, destination])| GroupRow {
        group,
        topic: &place.topic,
        partition: place.partition,
        source,
        destination,
    });
    rows.collect()
}

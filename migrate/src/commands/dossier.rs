//! `report.json` and `report.html`: all that the journal knows of a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{Job, summary, write_whole};
use crate::failure::{Failure, Finding, Result};
use crate::journal::{History, Overrides};
use crate::playbook::Side;
use crate::report::page::{Page, Tone, cell};
use crate::report::words::{self, count, number};
use crate::report::{Event, Report, Summary};

/// The names and fields here are the JSON format.
#[derive(Serialize)]
struct Dossier<'a> {
    format: u32,
    name: &'a str,
    result: Ending,
    summary: Summary,
    findings: &'a [Finding],
    clusters: BTreeMap<Side, ClusterRow<'a>>,
    steps: Vec<StepRow<'a>>,
    partitions: Vec<PartitionRow<'a>>,
    groups: Vec<GroupRow<'a>>,
    configs: &'a BTreeMap<String, Overrides>,
    acls: &'a [String],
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

pub fn of_run(job: &Job, history: &History, report: &Report) {
    let summary = summary::of_run(&job.playbook, history, false);
    write(job, &Dossier::new(job, history, Ending::Finished, summary, &[]), report);
}

pub fn of_failure(job: &Job, history: &History, failure: &Failure, state: &str, report: &Report) {
    let message = format!("The run ended: {failure}. {state}");
    let summary = Summary {
        message,
        warnings: summary::warnings(&job.playbook, history),
        ..Summary::default()
    };
    write(job, &Dossier::new(job, history, Ending::Unfinished, summary, &failure.findings), report);
}

pub fn of_rollback(job: &Job, history: &History, summary: Summary, report: &Report) {
    write(job, &Dossier::new(job, history, Ending::RolledBack, summary, &[]), report);
}

/// The journal has all of it, so a failure to write changes no exit code.
fn write(job: &Job, dossier: &Dossier<'_>, report: &Report) {
    let both = || -> Result<()> {
        let text = serde_json::to_string_pretty(dossier).map_err(Failure::unfinished)? + "\n";
        let json = write_whole(&job.state_dir.join("report.json"), &text)?;
        let html = write_whole(&job.state_dir.join("report.html"), &dossier.page())?;
        report.emit(Event::Report { json: &json.to_string_lossy(), html: &html.to_string_lossy() });
        Ok(())
    };
    if job.keeps_report {
        both().unwrap_or_else(|failure| report.warn(failure.message));
    }
}

impl<'a> Dossier<'a> {
    fn new(
        job: &'a Job,
        history: &'a History,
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
            let time = |at: SystemTime| humantime::format_rfc3339_seconds(at).to_string();
            StepRow {
                number: index + 1,
                step: step.name,
                wave: step.wave.as_deref(),
                began: done.map(|it| time(it.began)),
                seconds: done.map(|it| {
                    words::seconds(it.ended.duration_since(it.began).unwrap_or_default())
                }),
                message: done.map(|it| &*it.outcome.message),
            }
        });
        Self {
            format: 1,
            name: &playbook.name,
            result,
            summary,
            findings,
            clusters: clusters.into(),
            steps: steps.collect(),
            partitions: partitions(history),
            groups: groups(history),
            configs: &history.configs,
            acls: &history.acls,
        }
    }

    fn page(&self) -> String {
        let Summary { message, pauses, proven, warnings, not_checked } = &self.summary;
        let mut page = Page::new(&format!("Migration report: {}", self.name), None);
        let (tone, verdict) = match (self.result, warnings.len()) {
            (Ending::Finished, 0) => (Tone::Good, "Finished".to_owned()),
            (Ending::Finished, all) => {
                (Tone::Warn, format!("Finished, with {}", count(all, "warning")))
            }
            (Ending::RolledBack, _) => (Tone::Warn, "Rolled back".to_owned()),
            (Ending::Unfinished, _) => (Tone::Bad, "Not finished".to_owned()),
        };
        page.banner(tone, &verdict, message);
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
            let result = it.message.unwrap_or("not done").to_owned();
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
        page.list("ACLs on both sides", self.acls);
        page.finish()
    }
}

fn partitions(history: &History) -> Vec<PartitionRow<'_>> {
    let cuts: BTreeMap<_, _> = history.stops().flat_map(|stop| stop.cuts.iter()).collect();
    let places: BTreeSet<_> = cuts.keys().copied().chain(history.compared.keys()).collect();
    let rows = places.into_iter().map(|place| {
        let (cut, compared) = (cuts.get(place), history.compared.get(place));
        PartitionRow {
            topic: &place.topic,
            partition: place.partition,
            cut: cut.filter(|cut| cut.source.is_some()).map(|cut| cut.offset().0),
            copied: cut.map(|cut| cut.copied.0),
            compared_to: compared.map(|it| it.next.0),
            equal: compared.map_or(0, |it| it.equal),
            not_compared: compared.map_or(0, |it| it.compacted + it.expired),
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

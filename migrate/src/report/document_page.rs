//! `report.html`, which shows what `report.json` holds.

use std::time::Duration;

use super::document::{Ending, Report};
use super::page::{Page, Tone, cell};
use super::status::StepState;
use crate::journal::How;
use crate::judge::{Status, Summary};
use crate::words::{self, count, number};

impl Report<'_> {
    pub fn page(&self) -> String {
        let Summary { message, pauses, proven, warnings, not_checked, account } = &self.summary;
        let title = match self.wave {
            Some(wave) => format!("Migration report: {}, wave {wave}", self.name),
            None => format!("Migration report: {}", self.name),
        };
        let mut page = Page::new(&title);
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
        if let Some(owner) = self.owner {
            page.aside(format!("The wave belongs to {owner}."));
        }
        if let Some(it) = account {
            page.aside(it);
        }
        page.list("Findings", self.findings.iter().map(|finding| &finding.message));
        page.list("Proven", proven);
        page.list("Warnings", warnings);
        page.list("Not checked", not_checked);
        page.list("Pause", pauses.iter().map(|pause| &pause.message));
        let waves = self.waves.iter().map(|it| {
            let proven = if it.proven.is_empty() { String::new() } else { it.proven.join(". ") };
            [
                it.name.to_owned(),
                cell(it.owner),
                it.message.clone(),
                cell(it.accounted_at.as_ref()),
                proven,
            ]
        });
        page.table("Waves", ["Wave", "Owner", "State", "#Last account", "Proven then"], waves);
        let approvals = self.approvals.iter().map(|it| {
            let how = match it.approval.how {
                How::Terminal => "at the terminal",
                How::Approve => "with migrate approve",
                How::YesFlag => "by --yes, without being asked",
            };
            let step =
                it.approval.step.map_or("rollback".to_owned(), |number| format!("step {number}"));
            let what =
                format!("{}: {}", words::step(&step, it.wave.as_deref()), it.approval.question);
            [it.approved_at.clone(), it.approval.who(), how.to_owned(), what]
        });
        page.table("Approvals", ["#When", "Who", "How", "What"], approvals);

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
                number(it.identical),
                number(it.witnessed),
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
            "#Equal as bytes",
            "#Also read by librdkafka",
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
                (*topic).clone(),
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

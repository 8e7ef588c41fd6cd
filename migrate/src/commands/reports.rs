//! `report.json` and `report.html`: the account, and all that the journal knows. The migration has
//! one pair of them, and so has each wave.

use std::fs;
use std::path::PathBuf;

use super::job::Job;
use super::summary;
use crate::clusters::fence::Fences;
use crate::failure::{Failure, Result};
use crate::journal::{History, Journal, Running};
use crate::judge::{Account, Summary};
use crate::report::state::State;
use crate::report::{Ending, Event, Report, Reporter, RunState, Statement, write_whole};

/// Writes reports. Each call is about one wave or, with `None`, about all. The journal has all that
/// they hold, so a failure to write one changes no exit code.
#[derive(Clone, Copy)]
pub struct ReportWriter<'a> {
    job: &'a Job,
    reporter: &'a Reporter,
}

impl<'a> ReportWriter<'a> {
    pub fn new(job: &'a Job, reporter: &'a Reporter) -> Self {
        Self { job, reporter }
    }

    pub fn folder(job: &Job, wave: Option<&String>) -> PathBuf {
        wave.map_or(job.state_dir.clone(), |wave| job.state_dir.join("waves").join(wave))
    }

    pub fn of_success(
        self,
        journal: &mut Journal,
        wave: Option<&String>,
        account: Option<&Account>,
        result: Ending,
        summary: Summary,
    ) {
        self.write(journal, Statement { wave, account, result, summary, findings: &[] }, true);
        if wave.is_some() && self.job.wave.is_some() {
            self.of_progress(journal);
        }
    }

    pub fn of_failure(
        self,
        journal: &mut Journal,
        wave: Option<&String>,
        account: Option<&Account>,
        failure: &Failure,
        state: &str,
    ) {
        let summary = Summary {
            message: format!("The last command ended early: {failure}. {state}"),
            warnings: summary::warnings(&self.job.playbook, wave, journal.history()),
            account: account.filter(|_| wave == self.job.wave.as_ref()).map(Account::totals),
            ..Summary::default()
        };
        let findings = &failure.findings;
        self.write(
            journal,
            Statement { wave, account, result: Ending::Unfinished, summary, findings },
            true,
        );
    }

    /// It is written before anything changes, so that a command that is killed leaves no stale
    /// success.
    pub fn under_way(self, journal: &mut Journal, wave: Option<&String>, command: &str) {
        let message = format!(
            "{command} has begun, and has not ended. `migrate status` shows where it stands."
        );
        self.write(journal, Statement::bare(wave, Ending::Unfinished, message), false);
    }

    /// The migration's report after a command about one wave. It proves nothing of its own.
    pub fn of_progress(self, journal: &mut Journal) {
        let playbook = &self.job.playbook;
        let written = journal.with_latest(|history| {
            let State { state, phrase, .. } =
                State::of_whole(playbook, history, &Running::default());
            let result = match state {
                // The report of the run that finished it still holds.
                RunState::Finished => return Ok(None),
                RunState::RolledBack => Ending::RolledBack,
                _ => Ending::Unfinished,
            };
            let waves = summary::mirror_state(playbook, None, history, &Fences::default());
            self.store(
                history,
                Statement::bare(None, result, format!("{} {phrase}. {waves}", playbook.name)),
            )
        });
        if let Err(failure) = written {
            self.reporter.warn(failure.message);
        }
    }

    /// It names the files only if they are of what the command is about.
    fn write(self, journal: &mut Journal, statement: Statement<'_>, is_final: bool) {
        let is_named = is_final && statement.wave == self.job.wave.as_ref();
        match journal.with_latest(|history| self.store(history, statement)) {
            Ok(Some([json, html])) if is_named => {
                self.reporter.emit(Event::Report {
                    json: &json.to_string_lossy(),
                    html: &html.to_string_lossy(),
                });
            }
            Ok(_) => {}
            Err(failure) => self.reporter.warn(failure.message),
        }
    }

    fn store(self, history: &History, statement: Statement<'_>) -> Result<Option<[PathBuf; 2]>> {
        if !self.job.keeps_report {
            return Ok(None);
        }
        let folder = Self::folder(self.job, statement.wave);
        fs::create_dir_all(&folder).map_err(|error| {
            Failure::unfinished(format!("cannot write {}: {error}", folder.display()))
        })?;
        let report = Report::new(&self.job.playbook, history, statement);
        let text = serde_json::to_string_pretty(&report).map_err(Failure::unfinished)? + "\n";
        let json = write_whole(&folder.join("report.json"), &text)?;
        Ok(Some([json, write_whole(&folder.join("report.html"), &report.page())?]))
    }
}

impl<'a> Statement<'a> {
    fn bare(wave: Option<&'a String>, result: Ending, message: String) -> Self {
        let summary = Summary { message, ..Summary::default() };
        Self { wave, account: None, result, summary, findings: &[] }
    }
}

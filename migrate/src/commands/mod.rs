//! The commands, and what they share.

mod budget;
mod demo;
mod dossier;
mod fences;
mod init;
mod plan;
mod rehearse;
mod rollback;
mod run;
mod status;
mod summary;
mod verify;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};
use crate::journal::{History, Journal};
use crate::playbook::Playbook;
use crate::report::words::{shell_word, some_of};
use crate::report::{Event, Report};
pub use demo::demo;
pub use init::{InitOptions, init};
pub use plan::plan;
pub use rehearse::{rehearse, remove_dead_rehearsals};
pub use rollback::rollback;
pub use run::run;
pub use status::{follow, status};
pub use verify::verify;

/// A playbook, with what the command line says about it.
pub struct Job {
    pub playbook: Playbook,
    pub state_dir: PathBuf,
    pub yes: bool,
    /// False if the state folder goes when the command ends.
    pub keeps_report: bool,
}

impl Job {
    pub fn new(playbook: Playbook, state_dir: Option<PathBuf>) -> Self {
        let state_dir = state_dir.unwrap_or_else(|| playbook.default_state_dir());
        Self { playbook, state_dir, yes: false, keeps_report: true }
    }

    /// The journal as it is now, provided that it fits the playbook.
    pub fn history(&self) -> Result<History> {
        let history = Journal::read(&self.state_dir, &self.playbook.name)?;
        self.refuse_changes(&history)?;
        Ok(history)
    }

    fn refuse_changes(&self, history: &History) -> Result<()> {
        let checked = history.check_against(&self.playbook);
        checked.map_err(|mistake| Failure::in_playbook(&self.playbook.path, mistake))
    }

    fn refuse_rolled_back(&self, history: &History) -> Result<()> {
        if history.rollbacks().any(|it| it.rolled_back.is_none()) {
            return Err(Failure::found("a rollback of this migration has begun")
                .remedy(format!("Finish it: {}", self.command("rollback"))));
        }
        if history.rollbacks().next().is_none() {
            return Ok(());
        }
        let cuts = history.rollbacks().flat_map(|it| &it.stop).flat_map(|stop| stop.cuts.keys());
        let topics = some_of(BTreeSet::from_iter(cuts.map(|place| &place.topic)));
        let mut remedy = format!(
            "To migrate the topics that went back ({topics}) again, delete just those and their \
             fence from the destination, and use a new `name`."
        );
        if !self.playbook.waves.is_empty() {
            remedy += " Other waves are as they were. To promote one, run a playbook with this `name`, \
                       only that wave's `topics`, no `create_mirror`, and a new --state-dir.";
        }
        Err(Failure::found("this migration was rolled back after a promotion").remedy(remedy))
    }

    /// What to type to go on with this job.
    fn command(&self, verb: &str) -> String {
        let mut line =
            format!("migrate {verb} {}", shell_word(&self.playbook.path.to_string_lossy()));
        if self.state_dir != self.playbook.default_state_dir() {
            line += &format!(" --state-dir {}", shell_word(&self.state_dir.to_string_lossy()));
        }
        if self.yes && verb == "run" { line + " --yes" } else { line }
    }
}

pub fn check(job: &Job, report: &Report) -> Result<()> {
    job.history()?;
    let Playbook { name, source, destination, topics, groups, steps, .. } = &job.playbook;
    report.emit(Event::Valid {
        name,
        source: &source.bootstrap,
        destination: &destination.bootstrap,
        topics: topics.to_string(),
        groups: groups.to_string(),
        steps: steps.iter().map(|step| step.name).collect(),
    });
    Ok(())
}

/// Drops `work` on Ctrl-C or SIGTERM.
async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        caught = interruption() => caught.and(Err(Failure::unfinished("interrupted"))),
        result = work => result,
    }
}

/// SIGHUP is left alone, so that `nohup` works.
async fn interruption() -> Result<()> {
    let listen =
        |kind| signal(kind).map_err(|e| Failure::unfinished(format!("cannot catch signals: {e}")));
    let (mut interrupt, mut terminate) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// A reader sees the old file or the new, never half of one.
fn write_whole(path: &Path, text: &str) -> Result<PathBuf> {
    let draft = path.with_extension("part");
    fs::write(&draft, text)
        .and_then(|()| fs::File::open(&draft)?.sync_all())
        .and_then(|()| fs::rename(&draft, path))
        .map_err(|error| {
            Failure::unfinished(format!("cannot write {}: {error}", path.display()))
        })?;
    Ok(path.to_owned())
}

//! The commands, and what they share.

mod demo;
mod run;
mod status;
mod summary;
mod verify;

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};
use crate::journal::{History, Journal};
use crate::playbook::Playbook;
use crate::report::words::shell_word;
use crate::report::{Event, Report};
pub use demo::demo;
pub use run::run;
pub use status::status;
pub use verify::verify;

/// A playbook, with what the command line says about it.
pub struct Job {
    pub playbook: Playbook,
    pub state_dir: PathBuf,
    pub yes: bool,
}

impl Job {
    pub fn new(playbook: Playbook, state_dir: Option<PathBuf>) -> Self {
        let state_dir = state_dir.unwrap_or_else(|| playbook.default_state_dir());
        Self { playbook, state_dir, yes: false }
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

    /// What to type to go on with this job.
    fn resume_command(&self) -> String {
        let mut line = format!("migrate run {}", shell_word(&self.playbook.path.to_string_lossy()));
        if self.state_dir != self.playbook.default_state_dir() {
            line += &format!(" --state-dir {}", shell_word(&self.state_dir.to_string_lossy()));
        }
        if self.yes { line + " --yes" } else { line }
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

/// Drops `work` on Ctrl-C or SIGTERM. SIGHUP is left alone, so that `nohup` works.
async fn until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let listen =
        |kind| signal(kind).map_err(|e| Failure::unfinished(format!("cannot catch signals: {e}")));
    let (mut interrupt, mut terminate) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    tokio::select! {
        biased;
        _ = interrupt.recv() => Err(Failure::unfinished("interrupted")),
        _ = terminate.recv() => Err(Failure::unfinished("interrupted")),
        result = work => result,
    }
}

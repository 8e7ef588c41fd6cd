//! The commands, and what they share.

mod approve;
mod budget;
mod clients;
mod demo;
mod dossier;
mod fences;
mod init;
mod plan;
mod rehearse;
mod rollback;
mod run;
mod state;
mod status;
mod summary;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};
use crate::journal::{History, Journal};
use crate::playbook::{Playbook, Step};
use crate::report::words::{shell_word, some_of};
use crate::report::{Event, Report};
pub use approve::{ApproveOptions, approve};
pub use clients::{ClientsOptions, clients};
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
    /// The only wave that the command is about.
    pub wave: Option<String>,
    pub yes: bool,
    /// `run` leaves its questions to `migrate approve`.
    pub waits_for_approval: bool,
    /// False if the state folder goes when the command ends.
    pub keeps_report: bool,
}

impl Job {
    pub fn new(playbook: Playbook, state_dir: Option<PathBuf>) -> Self {
        let state_dir = state_dir.unwrap_or_else(|| playbook.default_state_dir());
        Self {
            playbook,
            state_dir,
            wave: None,
            yes: false,
            waits_for_approval: false,
            keeps_report: true,
        }
    }

    /// The same job, about one wave or all.
    pub fn in_wave(self, wave: &Option<String>) -> Result<Self> {
        let Some(name) = wave.as_ref().filter(|it| self.playbook.wave_named(it).is_none()) else {
            return Ok(Self { wave: wave.clone(), ..self });
        };
        let names = some_of(self.playbook.waves.iter().map(|wave| &wave.name));
        let remedy = if names.is_empty() {
            "Leave --wave out.".into()
        } else {
            format!("Use one of: {names}.")
        };
        Err(Failure::bad_input(format!("the playbook has no wave `{name}`")).remedy(remedy))
    }

    /// Whether the command is about this wave, or about the steps outside all.
    fn covers(&self, wave: Option<&String>) -> bool {
        self.wave.is_none() || self.wave.as_ref() == wave
    }

    /// Those that a run of this job does: all, or a wave's and those before the first wave.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        let leading = self.playbook.leading_steps().len();
        let steps = self.playbook.steps.iter();
        steps.filter(move |step| step.number <= leading || self.covers(step.wave.as_ref()))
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

    fn refuse_half_rollback(&self, history: &History) -> Result<()> {
        let mut parts = history.parts().filter(|(wave, _)| self.covers(wave.as_ref()));
        let Some((wave, _)) = parts.find(|(_, cutover)| cutover.is_rolling_back()) else {
            return Ok(());
        };
        let of = wave.as_ref().map_or("this migration".to_owned(), |wave| format!("wave {wave}"));
        Err(Failure::found(format!("a rollback of {of} has begun"))
            .remedy(format!("Finish it: {}", self.command_in("rollback", wave.as_ref()))))
    }

    /// What to type to go on with this job.
    fn command(&self, verb: &str) -> String {
        self.command_in(verb, self.wave.as_ref())
    }

    fn command_in(&self, verb: &str, wave: Option<&String>) -> String {
        let mut line =
            format!("migrate {verb} {}", shell_word(&self.playbook.path.to_string_lossy()));
        if self.state_dir != self.playbook.default_state_dir() {
            line += &format!(" --state-dir {}", shell_word(&self.state_dir.to_string_lossy()));
        }
        if let Some(wave) = wave {
            line += &format!(" --wave{}{wave}", if wave.starts_with('-') { '=' } else { ' ' });
        }
        if verb == "run" && self.yes {
            line += " --yes";
        } else if verb == "run" && self.waits_for_approval && wave.is_none() {
            line += " --wait-for-approval";
        }
        line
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

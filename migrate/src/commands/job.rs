//! A playbook, with what the command line says about it.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::code;
use crate::failure::{Failure, Result};
use crate::journal::{History, Journal, Running};
use crate::playbook::{self, Playbook, Step, covers};
use crate::report::state::State;
use crate::words::{shell_word, some_of};

pub struct Job {
    pub playbook: Playbook,
    pub state_dir: PathBuf,
    /// The only wave that the command is about.
    pub wave: Option<String>,
    pub yes: bool,
    /// `run` leaves its questions to `migrate approve`.
    pub waits_for_approval: bool,
    /// It is false if the state folder goes when the command ends.
    pub keeps_report: bool,
    /// The latest edit of the playbook that [`Self::edited_playbook`] has parsed.
    pub(super) last_edit: Mutex<Option<Playbook>>,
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
            last_edit: Mutex::default(),
        }
    }

    /// Returns the same job, about one wave or all.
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
    pub fn covers(&self, wave: Option<&String>) -> bool {
        covers(self.wave.as_ref(), wave)
    }

    /// Returns the steps that a run of this job does.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.playbook.steps_for(self.wave.as_ref())
    }

    /// The journal as it is now, provided that it fits the playbook.
    pub fn history(&self) -> Result<History> {
        let history = Journal::read(&self.state_dir, &self.playbook.name)?;
        self.refuse_changes(&history)?;
        Ok(history)
    }

    pub fn refuse_changes(&self, history: &History) -> Result<()> {
        let checked = history.check_against(&self.playbook);
        checked.map_err(|mistake| Failure::in_playbook(&self.playbook.path, mistake))
    }

    pub fn refuse_half_rollback(&self, history: &History) -> Result<()> {
        let mut parts = history.parts_in(self.wave.as_ref());
        let Some((wave, _)) = parts.find(|(_, cutover)| cutover.is_rolling_back()) else {
            return Ok(());
        };
        let of = wave.as_ref().map_or("this migration".to_owned(), |wave| format!("wave {wave}"));
        Err(Failure::found(format!("a rollback of {of} has begun"))
            .remedy(format!("Finish it: {}", self.command_in("rollback", wave.as_ref()))))
    }

    /// What to type to go on with this job.
    pub fn command(&self, verb: &str) -> String {
        self.command_in(verb, self.wave.as_ref())
    }

    pub fn command_in(&self, verb: &str, wave: Option<&String>) -> String {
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

    /// The playbook that is on disk now, if the file has changed. Each version is parsed only once.
    pub fn edited_playbook(&self) -> Result<Option<Playbook>> {
        let path = &self.playbook.path;
        // A playbook that came through a pipe cannot be read again.
        if !path.is_file() {
            return Ok(None);
        }
        let bytes = read_playbook(path)?;
        if self.playbook.is_parsed_from(&bytes) {
            return Ok(None);
        }
        let mut last_edit = self.last_edit.lock();
        if !last_edit.as_ref().is_some_and(|it| it.is_parsed_from(&bytes)) {
            *last_edit = Some(parse_playbook(path, &bytes)?);
        }
        Ok(last_edit.clone())
    }

    /// The state of the job's wave, or of the whole migration.
    pub fn state(&self, history: &History, running: &Running) -> State {
        match self.wave.as_ref().and_then(|name| self.playbook.wave_named(name)) {
            Some(wave) => State::of_wave(wave, &self.playbook, history, running),
            None => State::of_whole(&self.playbook, history, running),
        }
    }
}

pub fn load_playbook(path: &Path) -> Result<Playbook> {
    parse_playbook(path, &read_playbook(path)?)
}

fn read_playbook(path: &Path) -> Result<Vec<u8>> {
    playbook::read_file(path).map_err(|error| {
        Failure::bad_input(format!("cannot read the playbook {}: {error}", path.display()))
            .remedy("Give the path of a playbook, such as playbooks/minimal.yaml.")
    })
}

fn parse_playbook(path: &Path, bytes: &[u8]) -> Result<Playbook> {
    let environment = |name: &str| std::env::var(name).ok();
    let parsed = Playbook::parse(path, bytes, &environment, &code::known_to_playbooks());
    parsed.map_err(|mistake| Failure::in_playbook(path, mistake))
}

//! The playbook and the journal, followed as they change on disk.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::commands::job::{Job, load_playbook};
use crate::failure::{Failure, Result};
use crate::journal::{History, JOURNAL_FILE, JournalReader};
use crate::playbook::Playbook;
use crate::report::Problem;
use crate::words;

/// The files that a playbook names change too, as when a password is renewed.
const RELOAD_INTERVAL: Duration = Duration::from_secs(30);

/// A playbook, and a journal that fits it.
pub struct Files {
    pub job: Arc<Job>,
    pub history: History,
    /// The playbook with each topic in the wave that the journal gives it.
    pub settled: Playbook,
    /// When they were last found to have changed.
    pub changed_at: SystemTime,
}

impl Files {
    fn new(job: &Arc<Job>, history: &History) -> Result<Self> {
        job.refuse_changes(history)?;
        let settled = history.settle(&job.playbook);
        Ok(Self {
            job: job.clone(),
            history: history.clone(),
            settled,
            changed_at: SystemTime::now(),
        })
    }

    pub fn wave_of(&self, topic: &str) -> Option<&String> {
        self.settled.wave_of(topic).map(|wave| &wave.name)
    }
}

/// What tells one version of a file from the next.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok().filter(|it| it.is_file())?;
        Some(Self { inode: file.ino(), length: file.len(), modified: file.modified().ok() })
    }

    fn has_only_grown(then: Option<Self>, now: Option<Self>) -> bool {
        then.zip(now).is_some_and(|(then, now)| then.inode == now.inode && then.length < now.length)
    }
}

pub struct FileFollower {
    /// The latest that could be used.
    pub files: Arc<Files>,
    /// When the files last said just that.
    valid_at: SystemTime,
    /// A playbook that came through a pipe cannot be read again.
    is_playbook_a_file: bool,
    playbook_stamp: Option<Stamp>,
    loaded_at: Instant,
    job: Result<Arc<Job>>,
    journal_stamp: Option<Stamp>,
    journal: Result<JournalReader>,
    failure: Option<Failure>,
}

impl FileFollower {
    pub fn new(job: Job) -> Result<Self> {
        let journal_stamp = Stamp::of(&job.state_dir.join(JOURNAL_FILE));
        let journal = replay(&job)?;
        let job = Arc::new(job);
        let playbook_stamp = Stamp::of(&job.playbook.path);
        Ok(Self {
            files: Arc::new(Files::new(&job, &journal.history)?),
            valid_at: SystemTime::now(),
            is_playbook_a_file: playbook_stamp.is_some(),
            playbook_stamp,
            loaded_at: Instant::now(),
            job: Ok(job),
            journal_stamp,
            journal: Ok(journal),
            failure: None,
        })
    }

    /// It reads only what has changed.
    pub fn refresh(&mut self) {
        let is_due = self.loaded_at.elapsed() > RELOAD_INTERVAL;
        if is_due {
            self.loaded_at = Instant::now();
        }
        let has_new_playbook = self.is_playbook_a_file && self.refresh_playbook(is_due);
        if self.refresh_journal(is_due) || has_new_playbook {
            self.failure = self.combine().err();
        }
        if self.failure.is_none() {
            self.valid_at = SystemTime::now();
        }
    }

    /// Why [`Self::records`] may be out of date.
    pub fn problem(&self) -> Option<Problem> {
        let message = format!(
            "The playbook or its journal cannot be used, so waves and steps are as of {}",
            words::time(self.valid_at)
        );
        Some(Problem::critical(message).because(Some(self.failure.as_ref()?.message.clone())))
    }

    /// A broken playbook does not hold the journal's news back.
    fn combine(&mut self) -> Result<()> {
        let history = &self.journal.as_ref().map_err(Failure::clone)?.history;
        let latest = self.job.clone().and_then(|job| Files::new(&job, history));
        let failure = latest.as_ref().err().cloned();
        if let Ok(files) = latest.or_else(|_| Files::new(&self.files.job, history)) {
            self.files = Arc::new(files);
        }
        failure.map_or(Ok(()), Err)
    }

    fn refresh_playbook(&mut self, is_due: bool) -> bool {
        let old = &self.files.job;
        let stamp = Stamp::of(&old.playbook.path);
        let is_edited = stamp != self.playbook_stamp;
        if !is_edited && !is_due {
            return false;
        }
        self.playbook_stamp = stamp;
        let new = reload(old);
        let has_same_logins =
            self.job.as_ref().ok().zip(new.as_ref().ok()).is_some_and(|(a, b)| {
                a.playbook.source.properties == b.playbook.source.properties
                    && a.playbook.destination.properties == b.playbook.destination.properties
            });
        if !is_edited && has_same_logins {
            return false;
        }
        self.job = new.map(Arc::new);
        true
    }

    fn refresh_journal(&mut self, is_due: bool) -> bool {
        let job = &self.files.job;
        let path = job.state_dir.join(JOURNAL_FILE);
        let stamp = Stamp::of(&path);
        let is_retried = is_due && self.journal.is_err();
        if stamp == self.journal_stamp && !is_retried {
            return false;
        }
        let has_grown = Stamp::has_only_grown(self.journal_stamp, stamp);
        self.journal_stamp = stamp;
        if stamp.is_none() {
            self.journal = Err(Failure::unfinished(format!("{} is gone", path.display())));
        } else if !has_grown || !self.journal.as_mut().is_ok_and(|it| it.refresh().is_ok()) {
            self.journal = replay(job);
        }
        true
    }
}

fn replay(job: &Job) -> Result<JournalReader> {
    let mut reader = JournalReader::new(&job.state_dir, &job.playbook.name);
    reader.refresh().map(|()| reader)
}

fn reload(old: &Job) -> Result<Job> {
    let playbook = load_playbook(&old.playbook.path)?;
    if playbook.name != old.playbook.name {
        let path = playbook.path.display();
        let name = &playbook.name;
        return Err(Failure::bad_input(format!(
            "{path} is now named `{name}`; start `status` again"
        )));
    }
    Job::new(playbook, Some(old.state_dir.clone())).in_wave(&old.wave)
}

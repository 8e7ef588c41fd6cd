//! The journal: a header line, then one JSON entry a line, each on disk before work goes on.
//!
//! Several processes may write it, one for each wave. A writer locks the file, reads what the
//! others have added, and then appends. So all of them replay the same entries in the same order.

mod compared;
mod entry;
mod fence;
mod fit;
mod history;
mod lock;
mod offsets;
mod progress;
mod reader;
mod replay;
mod rollback;
mod stored;

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::playbook::Side;

pub use compared::{Compared, Witnessed};
pub use entry::{
    Agreed, Approval, Cut, Difference, Entry, FinishedStep, How, Ledger, Measured, Outcome, Stop,
    Suspension, TopicIds,
};
pub use fence::Fence;
pub use history::{Approved, Cutover, History};
pub use lock::{Lock, LockScope, Running, Turn};
pub use offsets::{Bounds, Position, Positions, commits_since, position};
pub use reader::JournalReader;
pub use rollback::{Baseline, OffsetRun, Origin, Return, Settled, SettledPositions, Span};
pub use stored::{ByPartition, Overrides};

const FORMAT: u32 = 1;
pub const JOURNAL_FILE: &str = "journal.jsonl";
/// No writer holds the file this long, unless its process has been suspended.
const WRITER_PATIENCE: Duration = Duration::from_secs(120);
const WRITER_POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    name: String,
}

#[derive(Serialize, Deserialize)]
struct Line<E> {
    time: String,
    entry: E,
}

#[derive(Debug)]
pub struct Journal {
    folder: PathBuf,
    file: File,
    reader: JournalReader,
}

impl Journal {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let reader = JournalReader::new(folder, name);
        let cannot_write = |error| cannot_use(folder, error);
        fs::create_dir_all(folder).map_err(cannot_write)?;
        let file = OpenOptions::new().create(true).read(true).append(true).open(&reader.path);
        let mut journal =
            Self { folder: folder.to_owned(), file: file.map_err(cannot_write)?, reader };
        // Most of it is read before the lock, so that a long journal holds no other wave up.
        journal.refresh()?;
        journal.exclusively(|journal| {
            if journal.reader.length > 0 {
                return Ok(());
            }
            journal.append(&Header { format: FORMAT, name: name.to_owned() })?;
            // The file and up to two folders (`.migrate/<name>`) may be new.
            let folder = fs::canonicalize(folder).map_err(cannot_write)?;
            File::open(&folder).and_then(|folder| folder.sync_all()).map_err(cannot_write)?;
            for parent in folder.ancestors().skip(1).take(2).filter_map(|up| File::open(up).ok()) {
                parent.sync_all().map_err(cannot_write)?;
            }
            Ok(())
        })?;
        Ok(journal)
    }

    /// Reads a journal without changing or locking anything. No journal is an empty history.
    pub fn read(folder: &Path, name: &str) -> Result<History> {
        let mut reader = JournalReader::new(folder, name);
        reader.refresh()?;
        Ok(reader.history)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn history(&self) -> &History {
        &self.reader.history
    }

    /// Takes in what other processes have written.
    pub fn refresh(&mut self) -> Result<()> {
        self.reader.read_on(&self.file)
    }

    /// Waits for this process's turn, and then takes in what the others did in theirs.
    pub async fn turn(&mut self, turn: Turn) -> Result<Lock> {
        let lock = Lock::take(&self.folder, LockScope::Turn(turn)).await?;
        self.refresh().map(|()| lock)
    }

    /// Makes the entries that this process writes next those of this wave.
    pub fn enter(&mut self, wave: &Option<String>) {
        self.reader.history.wave.clone_from(wave);
    }

    pub fn record(&mut self, entry: Entry) -> Result<()> {
        self.decide(|_| Ok(Some(entry)))
    }

    /// Records what `decide` makes of the latest history. No other entry can come between.
    pub fn decide(&mut self, decide: impl FnOnce(&History) -> Result<Option<Entry>>) -> Result<()> {
        self.exclusively(|journal| {
            let Some(entry) = decide(journal.history())? else { return Ok(()) };
            let now = SystemTime::now();
            let wave = journal.history().wave.clone();
            let time = humantime::format_rfc3339_millis(now).to_string();
            if journal.reader.wave != wave {
                let entry = Entry::Entered { wave: wave.clone() };
                journal.append(&Line { time: time.clone(), entry })?;
                journal.reader.wave.clone_from(&wave);
            }
            journal.append(&Line { time, entry: &entry })?;
            journal.reader.history.apply(&wave, entry, now);
            Ok(())
        })
    }

    /// Enters a wave whose lock has just been taken. Whoever asked its last question is gone, so
    /// nobody may answer that any more.
    pub fn withdraw_question(&mut self, wave: &Option<String>) -> Result<()> {
        self.enter(wave);
        self.decide(|history| {
            let question = history.cutover().progress.attempt.as_ref().and_then(|it| it.question());
            let message = "the run ended before the question had an answer".to_owned();
            Ok(question.map(|_| Entry::StepFailed { message }))
        })
    }

    /// Runs `work` on the latest history, while no other process writes.
    pub fn with_latest<T>(&mut self, work: impl FnOnce(&History) -> Result<T>) -> Result<T> {
        self.exclusively(|journal| work(journal.history()))
    }

    fn exclusively<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match self.file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => {
                    return Err(cannot_use(&self.reader.path, error));
                }
                Err(TryLockError::WouldBlock) if began.elapsed() > WRITER_PATIENCE => {
                    let path = self.reader.path.display();
                    return Err(Failure::unfinished(format!(
                        "another process keeps {path} locked"
                    ))
                    .remedy("If a `migrate` has been suspended, let it go on or end it."));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(WRITER_POLL_INTERVAL),
            }
        }
        let result = self.refresh().and_then(|()| work(self));
        self.file.unlock().map_err(|error| cannot_use(&self.reader.path, error))?;
        result
    }

    fn append(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value).expect("an entry's keys are strings or numbers");
        line.push(b'\n');
        // Cutting first drops the half of a line that a crash or a full disk left.
        self.file
            .set_len(self.reader.length)
            .and_then(|()| self.file.write_all(&line))
            .and_then(|()| self.file.sync_data())
            .map_err(|error| cannot_use(&self.reader.path, error))?;
        self.reader.length += line.len() as u64;
        self.reader.lines += 1;
        Ok(())
    }

    /// Records the id of each cluster that the journal does not know yet.
    pub fn pin(&mut self, ids: BTreeMap<Side, String>) -> Result<()> {
        for (side, cluster_id) in ids {
            if !self.history().cluster_ids.contains_key(&side) {
                self.record(Entry::Pinned { side, cluster_id })?;
            }
        }
        Ok(())
    }
}

fn cannot_use(path: &Path, error: io::Error) -> Failure {
    Failure::unfinished(format!("cannot keep the journal in {}: {error}", path.display()))
        .remedy("Make that place writable and leave it some room, or give another --state-dir.")
}

#[cfg(test)]
mod tests {
    use ferry_wire::{Offset, TopicPartition};

    use super::*;

    fn compared(next: i64) -> Entry {
        let progress = Compared { next: Offset(next), ..Compared::default() };
        Entry::DataCompared([(TopicPartition::new("t", 3), progress)].into_iter().collect())
    }

    fn next(history: &History) -> Option<i64> {
        history.compared.values().next().map(|progress| progress.next.0)
    }

    #[test]
    fn a_journal_cut_at_any_byte_keeps_its_whole_entries_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(JOURNAL_FILE);
        let mut journal = Journal::open(folder.path(), "m").unwrap();
        journal.record(compared(1)).unwrap();
        let first_end = journal.reader.length as usize;
        journal.record(compared(2)).unwrap();
        drop(journal);
        let whole = fs::read(&path).unwrap();

        for length in (0..whole.len()).step_by(7).chain([first_end, whole.len() - 1]) {
            fs::write(&path, &whole[..length]).unwrap();
            let mut journal = Journal::open(folder.path(), "m").unwrap();
            assert_eq!(next(journal.history()), (length >= first_end).then_some(1), "{length}");
            journal.record(compared(9)).unwrap();
            assert_eq!(next(&Journal::read(folder.path(), "m").unwrap()), Some(9), "{length}");
        }
    }

    #[test]
    fn damage_a_newer_format_and_another_name_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        for (content, expected) in [
            (
                "{\"format\":1,\"name\":\"m\"}\nnonsense\n",
                "journal.jsonl:2: the journal is damaged",
            ),
            ("{\"format\":2}\n", "has format 2"),
            ("{\"format\":1,\"name\":\"other\"}\n", "the journal of `other`"),
        ] {
            fs::write(folder.path().join(JOURNAL_FILE), content).unwrap();
            let message = Journal::open(folder.path(), "m").unwrap_err().message;
            assert!(message.contains(expected), "{message}");
            assert_eq!(fs::read_to_string(folder.path().join(JOURNAL_FILE)).unwrap(), content);
        }
    }

    #[test]
    fn writers_that_take_turns_keep_each_entry_with_its_wave() {
        let folder = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for wave in ["a", "b", "c"] {
                let folder = folder.path();
                scope.spawn(move || {
                    let mut journal = Journal::open(folder, "m").unwrap();
                    journal.enter(&Some(wave.to_owned()));
                    for _ in 0..30 {
                        journal.record(Entry::StepStarted { step: wave.to_owned() }).unwrap();
                    }
                });
            }
        });
        let history = Journal::read(folder.path(), "m").unwrap();
        for wave in ["a", "b", "c"] {
            let attempt = history.part(Some(&wave.to_owned())).progress.attempt.clone().unwrap();
            assert_eq!((&*attempt.step, attempt.number), (wave, 30));
        }
    }
}

//! The journal: a header line, then one JSON entry a line, each on disk before work goes on.

mod entry;
mod history;
mod reversal;
mod stored;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
pub use entry::{
    Agreed, Bounds, Compared, Cut, Difference, Entry, Fence, FinishedStep, Ledger, Measured,
    Outcome, Overrides, Position, Positions, Stop, TopicIds, commits_since, position,
};
pub use history::{Cutover, History};
pub use reversal::{Baseline, Origin, Return, Settled, SettledPositions, Span};
pub use stored::ByPartition;

const FORMAT: u32 = 1;
const JOURNAL_FILE: &str = "journal.jsonl";
const LOCK_FILE: &str = "lock";
/// The largest entry is a stop's: about 30 bytes for each position of each group.
const MAX_LINE_BYTES: u64 = 1 << 30;
/// `status` takes the lock for an instant to see whether it is free.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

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

/// The journal of the one run that holds the state folder.
#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    file: File,
    /// Where the last whole entry ends.
    length: u64,
    history: History,
    /// The system frees it when this process ends, however that happens.
    _lock: File,
}

impl Journal {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let path = folder.join(JOURNAL_FILE);
        let cannot_write = |error| cannot_use(folder, error);
        fs::create_dir_all(folder).map_err(cannot_write)?;
        let lock = lock(folder)?;
        let (history, length) = replay(&path, name)?;
        let file =
            OpenOptions::new().create(true).append(true).open(&path).map_err(cannot_write)?;
        let mut journal = Self { path, file, length, history, _lock: lock };
        if length == 0 {
            journal.append(&Header { format: FORMAT, name: name.to_owned() })?;
            // The file and up to two folders (`.migrate/<name>`) may be new.
            let folder = fs::canonicalize(folder).map_err(cannot_write)?;
            File::open(&folder).and_then(|folder| folder.sync_all()).map_err(cannot_write)?;
            for parent in folder.ancestors().skip(1).take(2).filter_map(|up| File::open(up).ok()) {
                parent.sync_all().map_err(cannot_write)?;
            }
        }
        Ok(journal)
    }

    /// Reads a journal without changing or locking anything. No journal is an empty history.
    pub fn read(folder: &Path, name: &str) -> Result<History> {
        Ok(replay(&folder.join(JOURNAL_FILE), name)?.0)
    }

    pub fn is_in_use(folder: &Path) -> bool {
        File::open(folder.join(LOCK_FILE))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn record(&mut self, entry: Entry) -> Result<()> {
        let now = SystemTime::now();
        let time = humantime::format_rfc3339_millis(now).to_string();
        self.append(&Line { time, entry: &entry })?;
        self.history.apply(entry, now);
        Ok(())
    }

    /// Makes the entries that follow those of this wave.
    pub fn enter(&mut self, wave: &Option<String>) -> Result<()> {
        if self.history.wave == *wave {
            return Ok(());
        }
        self.record(Entry::Entered { wave: wave.clone() })
    }

    fn append(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value).expect("an entry's keys are strings or numbers");
        line.push(b'\n');
        // Cutting first drops the half of a line that a crash or a full disk left.
        self.file
            .set_len(self.length)
            .and_then(|()| self.file.write_all(&line))
            .and_then(|()| self.file.sync_data())
            .map_err(|error| cannot_use(&self.path, error))?;
        self.length += line.len() as u64;
        Ok(())
    }
}

fn cannot_use(path: &Path, error: io::Error) -> Failure {
    Failure::unfinished(format!("cannot keep the journal in {}: {error}", path.display()))
        .remedy("Make that place writable and leave it some room, or give another --state-dir.")
}

fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK_FILE);
    let cannot_write = |error| cannot_use(folder, error);
    let mut file =
        OpenOptions::new().create(true).append(true).open(&path).map_err(cannot_write)?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(cannot_write(error)),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(LOCK_PATIENCE / 10);
            }
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(&path).unwrap_or_default();
                let message = format!("another run of this migration is under way ({holder})");
                return Err(Failure::unfinished(message)
                    .remedy("Follow it with `migrate status`, or end it and run this again."));
            }
        }
    }
    file.set_len(0)
        .and_then(|()| write!(file, "process {}", std::process::id()))
        .map_err(cannot_write)?;
    Ok(file)
}

/// Returns the history, and the length of the file without a torn last line.
fn replay(path: &Path, name: &str) -> Result<(History, u64)> {
    let mut reader = match File::open(path) {
        Ok(file) => BufReader::new(file),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Default::default()),
        Err(error) => return Err(cannot_use(path, error)),
    };
    let (mut history, mut length, mut line) = (History::default(), 0, Vec::new());
    for number in 1_u64.. {
        line.clear();
        let read = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        let is_last = read
            .and_then(|_| reader.fill_buf().map(<[u8]>::is_empty))
            .map_err(|error| cannot_use(path, error))?;
        // A power cut can also leave the end of a line on disk with zeros before it.
        if is_last && (!line.ends_with(b"\n") || line.contains(&0)) {
            break;
        }
        let damaged = |error| {
            Failure::unfinished(format!(
                "{}:{number}: the journal is damaged: {error}",
                path.display()
            ))
            .remedy("Restore it, or give a new --state-dir to run every step again, hooks too.")
        };
        if number == 1 {
            check_header(path, &serde_json::from_slice(&line).map_err(damaged)?, name)?;
        } else {
            let Line { time, entry } = serde_json::from_slice(&line).map_err(damaged)?;
            let time = humantime::parse_rfc3339(&time).map_err(serde::de::Error::custom);
            history.apply(entry, time.map_err(damaged)?);
        }
        length += line.len() as u64;
    }
    Ok((history, length))
}

fn check_header(path: &Path, header: &Header, name: &str) -> Result<()> {
    let path = path.display();
    if header.format != FORMAT {
        let message = format!("{path} has format {}; this migrate reads {FORMAT}", header.format);
        return Err(Failure::unfinished(message).remedy("Use the migrate that began this run."));
    }
    if header.name != name {
        let message = format!("{path} is the journal of `{}`, not of `{name}`", header.name);
        return Err(Failure::bad_input(message).remedy("Give each migration its own --state-dir."));
    }
    Ok(())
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
        let first_end = journal.length as usize;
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
    fn one_run_holds_the_folder_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let first = Journal::open(folder.path(), "m").unwrap();
        assert!(Journal::is_in_use(folder.path()));
        assert!(Journal::open(folder.path(), "m").unwrap_err().message.contains("another run"));
        drop(first);
        assert!(!Journal::is_in_use(folder.path()));
    }
}

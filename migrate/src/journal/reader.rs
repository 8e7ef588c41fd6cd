//! Reads a journal's lines, and replays them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use super::history::History;
use super::{FORMAT, Header, JOURNAL_FILE, Line, cannot_use};
use crate::failure::{Failure, Result};

/// The largest entry is a stop's: about 30 bytes for each position of each group.
const MAX_LINE_BYTES: u64 = 1 << 30;

/// Follows a journal as it grows. It changes and locks nothing.
#[derive(Debug)]
pub struct JournalReader {
    pub(super) path: PathBuf,
    name: String,
    /// Where the last whole line ends.
    pub(super) length: u64,
    pub(super) lines: u64,
    /// The wave that the next line is about.
    pub(super) wave: Option<String>,
    pub history: History,
}

impl JournalReader {
    pub fn new(folder: &Path, name: &str) -> Self {
        let path = folder.join(JOURNAL_FILE);
        let name = name.to_owned();
        Self { path, name, length: 0, lines: 0, wave: None, history: History::default() }
    }

    /// Takes in the entries that are new.
    pub fn refresh(&mut self) -> Result<()> {
        match File::open(&self.path) {
            Ok(file) => self.read_on(&file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(cannot_use(&self.path, error)),
        }
    }

    /// A torn last line is left for a later call.
    pub(super) fn read_on(&mut self, mut file: &File) -> Result<()> {
        let path = &self.path;
        file.seek(SeekFrom::Start(self.length)).map_err(|error| cannot_use(path, error))?;
        let mut reader = BufReader::new(file);
        let mut line = Vec::new();
        loop {
            line.clear();
            let read = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
            let read = read.map_err(|error| cannot_use(path, error))? as u64;
            // Another process may be in the middle of writing it.
            if !line.ends_with(b"\n") && read < MAX_LINE_BYTES {
                return Ok(());
            }
            // A power cut can also leave the end of a line on disk with zeros before it.
            let is_last = reader.fill_buf().map_err(|error| cannot_use(path, error))?.is_empty();
            if is_last && line.contains(&0) {
                return Ok(());
            }
            let number = self.lines + 1;
            let damaged = |error| {
                let path = path.display();
                Failure::unfinished(format!("{path}:{number}: the journal is damaged: {error}"))
                    .remedy(
                        "Restore it, or give a new --state-dir to run every step again, hooks too.",
                    )
            };
            if number == 1 {
                check_header(path, &serde_json::from_slice(&line).map_err(damaged)?, &self.name)?;
            } else {
                let Line { time, entry } = serde_json::from_slice(&line).map_err(damaged)?;
                let time = humantime::parse_rfc3339(&time).map_err(serde::de::Error::custom);
                match entry {
                    Entry::Entered { wave } => self.wave = wave,
                    entry => self.history.apply(&self.wave, entry, time.map_err(damaged)?),
                }
            }
            self.length += read;
            self.lines = number;
        }
    }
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

//! The text files in which a data folder keeps one offset for each of its partitions.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use ferry_wire::{Offset, TopicPartition};

use crate::disk;
use crate::error::{LogError, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OffsetCheckpoint {
    /// How much of each log is known to be on disk.
    RecoveryPoint,
    LogStart,
    HighWatermark,
    /// How much of each log has been compacted.
    Cleaner,
}

impl OffsetCheckpoint {
    pub fn file_name(self) -> &'static str {
        match self {
            Self::RecoveryPoint => "recovery-point-offset-checkpoint",
            Self::LogStart => "log-start-offset-checkpoint",
            Self::HighWatermark => "replication-offset-checkpoint",
            Self::Cleaner => "cleaner-offset-checkpoint",
        }
    }

    /// A missing file has no entries.
    pub fn read(self, data_dir: &Path) -> Result<HashMap<TopicPartition, Offset>> {
        let entries = read_lines(&data_dir.join(self.file_name()), |fields| {
            let [topic, partition, offset] = fields else { return None };
            Some((
                TopicPartition::new(*topic, partition.parse().ok()?),
                Offset(offset.parse().ok()?),
            ))
        })?;
        Ok(entries.into_iter().flatten().collect())
    }

    /// Replaces the file durably.
    pub fn write<'a>(
        self,
        data_dir: &Path,
        offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
    ) -> io::Result<()> {
        let line =
            |(id, offset): (&TopicPartition, _)| format!("{} {} {offset}", id.topic, id.partition);
        write_lines(&data_dir.join(self.file_name()), offsets.into_iter().map(line))
    }
}

/// Reads a version, a count and that many lines. `None` if the file is missing or empty.
pub(crate) fn read_lines<T>(
    path: &Path,
    parse: impl Fn(&[&str]) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let bytes = disk::read(path)?.unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let mut lines = lines.filter(|line| !line.is_empty());
    let bad = |problem| LogError::BadFile { path: path.to_owned(), problem };
    match lines.next() {
        None => return Ok(None),
        Some("0") => {}
        Some(_) => return Err(bad("its first line is not the version, 0".to_owned())),
    }
    let count = lines.next().and_then(|count| count.parse::<usize>().ok());
    let entries = lines.map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        parse(&fields).ok_or_else(|| bad(format!("the line {line:?} is malformed")))
    });
    let entries = entries.collect::<Result<Vec<T>>>()?;
    if count != Some(entries.len()) {
        return Err(bad(format!("its second line does not count its {} entries", entries.len())));
    }
    Ok(Some(entries))
}

pub(crate) fn write_lines(path: &Path, lines: impl Iterator<Item = String>) -> io::Result<()> {
    let lines: Vec<_> = lines.map(|line| line + "\n").collect();
    disk::write_atomically(path, format!("0\n{}\n{}", lines.len(), lines.concat()).as_bytes())
}

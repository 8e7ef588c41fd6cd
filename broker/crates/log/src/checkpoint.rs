//! The text files in which a data folder keeps one offset for each of its partitions.
//!
//! One wrong digit could delete records, so the last entry is a checksum of the others. Apache Kafka
//! passes it over, as it does any partition that it does not have.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use ferry_wire::{Offset, TopicPartition};

use crate::disk;
use crate::error::{LogError, Result};

/// No topic can have this name.
const CHECKSUM: &str = "#crc32c";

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
        let path = data_dir.join(self.file_name());
        let entries = read_lines(&path, |fields| {
            let [topic, partition, offset] = fields else { return None };
            Some((
                TopicPartition::new(*topic, partition.parse().ok()?),
                Offset(offset.parse().ok()?),
            ))
        })?;
        let mut entries = entries.unwrap_or_default();
        if let Some((_, stored)) = entries.pop_if(|(id, _)| &*id.topic == CHECKSUM)
            && stored.0 != checksum(entries.iter().map(|(id, offset)| line(id, *offset)))
        {
            return Err(LogError::BadFile { path, problem: "its checksum is wrong".into() });
        }
        Ok(entries.into_iter().collect())
    }

    /// Replaces the file durably.
    pub fn write<'a>(
        self,
        data_dir: &Path,
        offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
    ) -> io::Result<()> {
        let mut lines = Vec::from_iter(offsets.into_iter().map(|(id, offset)| line(id, offset)));
        lines.push(format!("{CHECKSUM} 0 {}", checksum(lines.iter())));
        write_lines(&data_dir.join(self.file_name()), lines.into_iter())
    }
}

fn line(id: &TopicPartition, offset: Offset) -> String {
    format!("{} {} {offset}", id.topic, id.partition)
}

pub(crate) fn checksum(lines: impl Iterator<Item = impl AsRef<str>>) -> i64 {
    lines.fold(0, |sum, line| crc32c::crc32c_append(sum, line.as_ref().as_bytes())).into()
}

/// Reads a version, a count and that many lines. Returns `None` if the file is missing or empty.
pub(crate) fn read_lines<T>(
    path: &Path,
    parse: impl Fn(&[&str]) -> Option<T>,
) -> Result<Option<Vec<T>>> {
    let bytes = disk::read(path)?.unwrap_or_default();
    let bad = |problem| LogError::BadFile { path: path.to_owned(), problem };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(bad("it is not UTF-8 text".to_owned()));
    }
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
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

//! The names in a partition's folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ferry_wire::{Offset, TopicId, parse_uuid, random_uuid};

use crate::disk;
use crate::error::{LogError, Result};

pub(crate) const LOG: &str = ".log";
pub(crate) const OFFSET_INDEX: &str = ".index";
pub(crate) const TIME_INDEX: &str = ".timeindex";
pub(crate) const ABORT_INDEX: &str = ".txnindex";
/// The `.log` comes last: renaming it is what commits a change to all four.
pub(crate) const SEGMENT_FILES: [&str; 4] = [OFFSET_INDEX, TIME_INDEX, ABORT_INDEX, LOG];

/// A file that compaction is still writing.
pub(crate) const CLEANED: &str = ".cleaned";
/// A file that compaction has finished, and that replaces the segments it covers.
pub(crate) const SWAP: &str = ".swap";
pub(crate) const DELETED: &str = ".deleted";

/// The folder of a log that is being copied here from another of `log.dirs`.
pub(crate) const FUTURE: &str = "-future";
/// The folder that a log is leaving for its future one.
pub(crate) const MOVED: &str = "-moved";

/// The folder for records that a mirror has cut from the log.
pub(crate) const TRUNCATED: &str = "truncated";
pub(crate) const PARTITION_METADATA: &str = "partition.metadata";

const BEFORE_TOPIC_ID: &str = "version: 0\ntopic_id: ";
const TOPIC_ID_LENGTH: usize = 22;
const OFFSET_DIGITS: usize = 20;

pub(crate) fn path(dir: &Path, offset: Offset, suffix: &str) -> PathBuf {
    dir.join(format!("{:0OFFSET_DIGITS$}{suffix}", offset.0))
}

pub(crate) fn is_segment_file(name: &str) -> bool {
    name.get(OFFSET_DIGITS..).is_some_and(|suffix| SEGMENT_FILES.contains(&suffix))
}

/// Returns whether a start would finish or remove a file of this name.
pub(crate) fn is_temporary(name: &str) -> bool {
    [CLEANED, SWAP, DELETED, ".tmp"].iter().any(|end| name.ends_with(end))
}

pub(crate) fn names(dir: &Path) -> io::Result<Vec<String>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| disk::explain("list", dir, error))?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// The numbers of a name like `12.34`. None is negative.
pub(crate) fn numbers_in<const N: usize>(name: &str) -> Option<[i64; N]> {
    let number =
        |digits: &str| digits.parse().ok().filter(|it: &i64| it.to_string() == digits && *it >= 0);
    name.split('.').map(number).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// The files named after an offset, as that offset and the rest of the name, in order.
pub(crate) fn list(dir: &Path) -> io::Result<Vec<(Offset, String)>> {
    let parse = |name: &String| {
        let (digits, suffix) = name.split_at_checked(OFFSET_DIGITS)?;
        let offset = digits.parse().ok().filter(|_| digits.starts_with('0'))?;
        Some((Offset(offset), suffix.to_owned()))
    };
    let mut files: Vec<_> = names(dir)?.iter().filter_map(parse).collect();
    files.sort();
    Ok(files)
}

/// The topic that a partition's folder belongs to. Returns `None` if the folder does not say, as
/// after a power cut during its creation.
pub fn read_topic_id(dir: &Path) -> Result<Option<TopicId>> {
    let path = dir.join(PARTITION_METADATA);
    let bytes = disk::read(&path)?.unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    if is_torn(&text) {
        return Ok(None);
    }
    let id =
        text.lines().find_map(|line| parse_uuid(line.trim().strip_prefix("topic_id:")?.trim()));
    let id = id.ok_or_else(|| LogError::BadFile { path, problem: "it has no topic_id".into() })?;
    Ok(Some(TopicId(id)))
}

/// Returns whether it is only a beginning of what [`claim`] writes, with or without zeros for the
/// rest.
fn is_torn(text: &str) -> bool {
    let text = text.trim_end_matches('\0');
    let id = text.strip_prefix(BEFORE_TOPIC_ID);
    BEFORE_TOPIC_ID.starts_with(text) || id.is_some_and(|id| id.len() < TOPIC_ID_LENGTH)
}

/// The next [`Log::open`](crate::Log::open) gives the folder the id that it is told.
pub fn forget_topic_id(dir: &Path) -> io::Result<()> {
    disk::remove(&dir.join(PARTITION_METADATA))
}

/// Makes sure that the folder exists and belongs to this topic. It syncs nothing. Returns whether
/// the folder is new.
pub(crate) fn claim(dir: &Path, expected: TopicId) -> Result<bool> {
    match read_topic_id(dir)? {
        Some(found) if found == expected => Ok(false),
        Some(found) => Err(LogError::WrongTopic { dir: dir.to_owned(), found, expected }),
        None => {
            let is_new = disk::if_present(names(dir))?.is_none_or(|names| names.is_empty());
            disk::create_dir(dir)?;
            let path = dir.join(PARTITION_METADATA);
            let temporary = disk::with_suffix(&path, ".tmp");
            disk::write(&temporary, format!("{BEFORE_TOPIC_ID}{expected}").as_bytes())?;
            disk::rename(&temporary, &path)?;
            Ok(is_new)
        }
    }
}

/// Removes a partition's folder. A crash leaves it whole, or under a name that ends in `-delete`.
pub fn remove_partition_dir(dir: &Path) -> io::Result<()> {
    // Kafka's form, which must fit a file name's 255 bytes.
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let (topic, partition) = name.rsplit_once('-').unwrap_or((&name, "0"));
    let topic = &topic[..topic.floor_char_boundary(200)];
    let doomed =
        dir.with_file_name(format!("{topic}-{partition}.{}-delete", random_uuid().simple()));
    if disk::if_present(disk::rename(dir, &doomed))?.is_none() {
        return Ok(());
    }
    fs::remove_dir_all(&doomed).map_err(|error| disk::explain("remove", &doomed, error))
}

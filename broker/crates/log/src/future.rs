//! The copy of a log that grows in another of `log.dirs`, until the log moves there (KIP-113).
//!
//! It is a copy of files, and not of records. So the log keeps its holes, its indexes and all that
//! it has in memory, and only its path changes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ferry_wire::{Offset, TopicPartition, random_uuid};

use crate::cache::{CachedFile, FileVersion};
use crate::disk;
use crate::layout::{self, FUTURE, MOVED};
use crate::scanner::LONG_READS;
use crate::segment::Segment;

/// A file this small can be written twice within one tick of the file system's clock.
const SMALL_FILE: u64 = 1 << 20;

#[derive(Debug)]
pub struct FutureLog {
    dir: PathBuf,
    /// The segments' files that are here, by name. Each has this many bytes of that version.
    copied: BTreeMap<PathBuf, (FileVersion, u64)>,
    /// The other files that are here, by their path in the folder.
    others: BTreeMap<PathBuf, Stamp>,
    progress: Progress,
}

/// How much of a log its future one holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// The bytes in its `.log` files.
    pub size: u64,
    /// It has every record before this offset, and perhaps some more.
    pub end: Offset,
}

/// What a log's files held at one moment. It is read without the log's owner.
#[derive(Debug)]
pub struct Contents {
    dir: Arc<Path>,
    parts: Vec<Part>,
}

/// The start of a segment's file. It stays as it is for as long as the file keeps its version.
#[derive(Debug)]
struct Part {
    segment: Arc<Segment>,
    /// Its place in [`Segment::files`].
    kind: usize,
    name: PathBuf,
    version: FileVersion,
    length: u64,
}

/// It differs once a file has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    length: u64,
    modified: SystemTime,
    checksum: Option<u32>,
}

impl Contents {
    pub(crate) fn new(dir: Arc<Path>, segments: &[Arc<Segment>]) -> Self {
        let mut parts = Vec::new();
        for segment in segments {
            for (kind, length) in segment.stored_lengths().into_iter().enumerate() {
                parts.extend(length.map(|length| Part {
                    segment: segment.clone(),
                    kind,
                    name: layout::path(Path::new(""), segment.base, layout::SEGMENT_FILES[kind]),
                    version: segment.files()[kind].version(),
                    length,
                }));
            }
        }
        Self { dir, parts }
    }
}

impl Part {
    fn file(&self) -> &CachedFile {
        self.segment.files()[self.kind]
    }

    fn is_data(&self) -> bool {
        layout::SEGMENT_FILES[self.kind] == layout::LOG
    }
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let file = disk::metadata(path)?;
        let content = if file.len() <= SMALL_FILE { disk::read(path)? } else { None };
        let checksum = content.map(|bytes| crc32c::crc32c(&bytes));
        Ok(Self { inode: file.ino(), length: file.len(), modified: file.modified()?, checksum })
    }
}

impl FutureLog {
    /// Durably makes an empty one in `log_dir`.
    pub fn create(log_dir: &Path, partition: &TopicPartition) -> io::Result<Self> {
        let dir = log_dir.join(format!("{partition}.{}{FUTURE}", random_uuid().simple()));
        disk::create_dir(&dir)?;
        disk::sync_dir(log_dir)?;
        let (copied, others, progress) = Default::default();
        Ok(Self { dir, copied, others, progress })
    }

    /// Returns whether a file's name has room for what [`Self::create`] adds.
    pub fn can_name(partition: &TopicPartition) -> bool {
        partition.to_string().len() + ".".len() + 32 + FUTURE.len() <= 255
    }

    /// Returns its partition, if `dir` is the folder of a future log.
    pub fn partition_of(dir: &Path) -> Option<TopicPartition> {
        Some(parse_name(dir, FUTURE)?.0)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// The bytes of the segments' files that it has yet to copy.
    pub fn lag(&self, contents: &Contents) -> u64 {
        contents.parts.iter().map(|part| part.length - self.held(part).unwrap_or(0)).sum()
    }

    /// Durably copies up to `max_bytes` more of the segments' files, and returns how many.
    pub fn copy(&mut self, contents: &Contents, max_bytes: u64) -> io::Result<u64> {
        let wanted = BTreeMap::from_iter(contents.parts.iter().map(|it| (&it.name, it.version)));
        let is_outdated = |name: &PathBuf, (version, _): &mut (FileVersion, u64)| {
            wanted.get(name) != Some(version)
        };
        for (name, _) in self.copied.extract_if(.., is_outdated) {
            disk::remove(&self.dir.join(name))?;
        }
        let mut left = max_bytes;
        for part in &contents.parts {
            let held = self.held(part);
            let end = part.length.min(held.unwrap_or(0).saturating_add(left));
            if held != Some(end) {
                if !self.extend(part, held, end)? {
                    break;
                }
                left -= end - held.unwrap_or(0);
            }
            if end < part.length {
                break;
            }
        }
        self.progress = self.measure(contents);
        Ok(max_bytes - left)
    }

    /// Durably copies the files that belong to no segment, unless it has them as they are.
    pub fn copy_others(&mut self, contents: &Contents) -> io::Result<()> {
        let mut before = std::mem::take(&mut self.others);
        self.copy_folder(&contents.dir, Path::new(""), &mut before)?;
        before.keys().try_for_each(|gone| disk::remove(&self.dir.join(gone)))?;
        disk::sync_dir(&self.dir)
    }

    fn held(&self, part: &Part) -> Option<u64> {
        self.copied.get(&part.name).filter(|(version, _)| *version == part.version).map(|it| it.1)
    }

    /// Returns false if the log's owner has cut or removed the file meanwhile.
    fn extend(&mut self, part: &Part, held: Option<u64>, end: u64) -> io::Result<bool> {
        let path = self.dir.join(&part.name);
        let target = match held {
            Some(_) => disk::open_to_write(&path)?,
            None => disk::create(&path)?,
        };
        let start = held.unwrap_or(0);
        self.copied.insert(part.name.clone(), (part.version, start));
        let copied =
            part.file().open().and_then(|source| copy_range(&source, (&target, &path), start, end));
        if part.file().version() != part.version {
            return Ok(false);
        }
        copied?;
        self.copied.insert(part.name.clone(), (part.version, end));
        Ok(true)
    }

    /// Takes each file that it meets out of `before`.
    fn copy_folder(
        &mut self,
        root: &Path,
        folder: &Path,
        before: &mut BTreeMap<PathBuf, Stamp>,
    ) -> io::Result<()> {
        for name in layout::names(&root.join(folder))? {
            let is_top = folder.as_os_str().is_empty();
            if is_top && (layout::is_segment_file(&name) || layout::is_temporary(&name)) {
                continue;
            }
            let name = folder.join(name);
            let (from, to) = (root.join(&name), self.dir.join(&name));
            if from.is_dir() {
                disk::create_dir(&to)?;
                self.copy_folder(root, &name, before)?;
                disk::sync_dir(&to)?;
                continue;
            }
            // The log's owner may remove a file at any time, until the last round.
            let Some(source) = disk::if_present(disk::open(&from))? else { continue };
            let Some(stamp) = disk::if_present(Stamp::of(&from))? else { continue };
            let mut is_whole = before.remove(&name) == Some(stamp);
            if !is_whole {
                is_whole = copy_whole(&source, &to, stamp)?;
            }
            let stamp = if is_whole { stamp } else { Stamp { inode: 0, ..stamp } };
            self.others.insert(name, stamp);
        }
        Ok(())
    }

    fn measure(&self, contents: &Contents) -> Progress {
        let mut progress = Progress::default();
        for part in contents.parts.iter().filter(|part| part.is_data()) {
            let (held, segment) = (self.held(part).unwrap_or(0), &part.segment);
            let indexed = || segment.offsets.last_where(|it| it.position < held).ok().flatten();
            progress.size += held;
            if held < segment.size() {
                progress.end = indexed().map_or(segment.base, |entry| entry.offset);
                break;
            }
            progress.end = segment.extent().end;
        }
        progress
    }
}

/// Returns false if the file is not the one that `stamp` was taken of.
fn copy_whole(source: &File, to: &Path, stamp: Stamp) -> io::Result<bool> {
    let target = disk::create(to)?;
    match copy_range(source, (&target, to), 0, stamp.length) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        copied => copied.and_then(|()| Ok(source.metadata()?.ino() == stamp.inode)),
    }
}

fn copy_range(
    source: &File,
    (target, path): (&File, &Path),
    start: u64,
    end: u64,
) -> io::Result<()> {
    let mut buffer = vec![0; LONG_READS.min((end - start) as usize)];
    for position in (start..end).step_by(LONG_READS) {
        let chunk = &mut buffer[..LONG_READS.min((end - position) as usize)];
        let read = source.read_exact_at(chunk, position);
        read.map_err(|error| disk::explain("read the original of", path, error))?;
        disk::write_at(target, path, position, chunk)?;
    }
    // Retention goes by this time where the records have none.
    target.set_modified(source.metadata()?.modified()?)?;
    disk::sync_data(target, path)
}

/// Reads a name like `TOPIC-0.ID-future` as the partition and the move's id.
fn parse_name<'a>(dir: &'a Path, suffix: &str) -> Option<(TopicPartition, &'a str)> {
    let (partition, id) = dir.file_name()?.to_str()?.strip_suffix(suffix)?.rsplit_once('.')?;
    let (topic, index) = partition.rsplit_once('-')?;
    Some((TopicPartition::new(topic, index.parse().ok()?), id))
}

/// Returns the partition, if `dir` is the folder that its log had before a move.
pub fn left_by(dir: &Path) -> Option<TopicPartition> {
    Some(parse_name(dir, MOVED)?.0)
}

/// Finishes or undoes each move that a crash interrupted in its switch. `log_dirs` are those that
/// can be read. It returns the folders of the future logs that are left.
pub fn settle_moves(log_dirs: &[&Path]) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for log_dir in log_dirs {
        folders.extend(layout::names(log_dir)?.iter().map(|name| log_dir.join(name)));
    }
    for left in &folders {
        let Some(this_move) = parse_name(left, MOVED) else { continue };
        let name = this_move.0.to_string();
        // A future log that still has its name has never taken a write.
        if folders.iter().any(|other| parse_name(other, FUTURE).as_ref() == Some(&this_move)) {
            disk::rename(left, &left.with_file_name(name))?;
            disk::sync_parent(left)?;
        } else if folders.iter().any(|other| other.ends_with(&name)) {
            fs::remove_dir_all(left).map_err(|error| disk::explain("remove", left, error))?;
        }
    }
    folders.retain(|folder| FutureLog::partition_of(folder).is_some());
    Ok(folders)
}

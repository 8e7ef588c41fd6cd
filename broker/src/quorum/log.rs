//! `__cluster_metadata-0`: the log, its snapshots and `quorum-state`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use ferry_env::clock;
use ferry_log::{FileCache, Isolation, Log, LogConfig, LogError, Recovery};
use ferry_raft::wire::METADATA_TOPIC_ID;
use ferry_raft::{
    ElectionState, LogView, Position, Storage, UnreadableVoters, VoterHistory, snapshot,
};
use ferry_storage::{is_full, make_folder_private, reserve};
use ferry_wire::batch::{Batch, batches};
use ferry_wire::{LeaderEpoch, Offset};

pub(super) const QUORUM_STATE: &str = "quorum-state";
const READ_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum DiskError {
    /// The log is as it was, as after a write to a full disk.
    #[error(transparent)]
    NotWritten(LogError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Voters(#[from] UnreadableVoters),
}

/// The error of the disk itself that is behind a failure, if there is one.
pub(super) fn io_error_in(error: &anyhow::Error) -> Option<&io::Error> {
    error.chain().find_map(|cause| {
        let of_log = match cause.downcast_ref() {
            Some(DiskError::Io(error)) => return Some(error),
            Some(DiskError::NotWritten(error) | DiskError::Log(error)) => Some(error),
            Some(DiskError::Voters(_)) | None => cause.downcast_ref(),
        };
        match of_log {
            Some(LogError::Io(error)) => Some(error),
            _ => cause.downcast_ref(),
        }
    })
}

pub(super) struct MetadataLog {
    log: Log,
    /// Zero, or the snapshot at which the log starts.
    start: Position,
    /// The snapshots, with their sizes. None is older than `start`.
    snapshots: BTreeMap<Position, u64>,
    voters: VoterHistory,
}

impl MetadataLog {
    /// `remedy` is what to do about damage.
    pub fn open(dir: &Path, segment_bytes: u64, remedy: &str) -> anyhow::Result<Self> {
        make_folder_private(dir)?;
        refuse_inner_damage(dir, remedy)?;
        let segment_time = Duration::MAX;
        let config =
            LogConfig { segment_bytes, segment_time, delete: false, ..LogConfig::default() };
        let (files, now) = (FileCache::new(8), clock::wall());
        let mut log = Log::open(dir, METADATA_TOPIC_ID, config, &files, Recovery::default(), now)?;
        ensure!(
            !ferry_log::has_holes(dir)?,
            "a segment of {} is missing or short; {remedy}",
            dir.display()
        );
        // The last process may have died between a write and its sync.
        log.sync()?;
        let (start, voters) = Default::default();
        let mut disk = Self { log, start, snapshots: find_snapshots(dir)?, voters };
        let first = disk.log.offsets().start;
        match disk.latest_snapshot() {
            // A crash came between storing a leader's snapshot and emptying the log.
            Some(id) if id.offset > first && !disk.holds(id) => disk.restart_at(id)?,
            _ if first > Offset(0) || disk.snapshots.len() > 1 => {
                let oldest = disk.snapshots.keys().find(|id| id.offset >= first);
                let missing = || format!("no snapshot covers the offsets before {first}; {remedy}");
                disk.trim_to(*oldest.with_context(missing)?)?;
            }
            _ => {}
        }
        ensure!(disk.end() >= disk.start, "its log and its snapshots disagree; {remedy}");
        disk.voters =
            disk.read_voters().with_context(|| format!("cannot tell the voters; {remedy}"))?;
        Ok(disk)
    }

    fn read_voters(&self) -> anyhow::Result<VoterHistory> {
        let id = self.latest_snapshot().unwrap_or_default();
        let (mut voters, mut next) = (voters_in_snapshot(self.log.dir(), id)?, id.offset);
        while next < self.end().offset {
            let from = next;
            for batch in batches(&self.read(from, READ_BYTES)?).map_while(Result::ok) {
                voters.note(&batch)?;
                next = batch.next_offset();
            }
            ensure!(next > from, "offset {from} is missing");
        }
        Ok(voters)
    }

    pub fn read_election(&self) -> anyhow::Result<Option<ElectionState>> {
        match fs::read(self.log.dir().join(QUORUM_STATE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => Ok(Some(ElectionState::from_json(&json?)?)),
        }
    }

    pub fn snapshot_path(&self, id: Position) -> PathBuf {
        self.log.dir().join(snapshot::file_name(id))
    }

    /// Takes up a snapshot that this node wrote. The log since the one before it stays, for
    /// followers that are only a little behind.
    pub fn adopt_snapshot(&mut self, id: Position, size: u64) -> Result<(), DiskError> {
        let previous = self.latest_snapshot();
        self.snapshots.insert(id, size);
        match previous {
            Some(previous) if previous < id => self.trim_to(previous),
            // The leader's snapshot has overtaken this one.
            _ => self.remove_old_snapshots(),
        }
    }

    pub fn close(&mut self) -> Result<(), LogError> {
        self.log.close()
    }

    /// Tries again after a full disk, if the folder has a reserve to give up.
    fn with_reserve<T>(
        &mut self,
        write: impl Fn(&mut Log) -> Result<T, LogError>,
    ) -> Result<T, LogError> {
        match write(&mut self.log) {
            Err(LogError::Io(error)) if is_full(&error) => {
                self.log.dir().parent().map(reserve::release);
                write(&mut self.log)
            }
            written => written,
        }
    }

    fn holds(&self, id: Position) -> bool {
        id.offset <= self.log.offsets().end
            && self.log.reader().epoch_at(id.offset + -1) == Some(id.epoch)
    }

    fn trim_to(&mut self, id: Position) -> Result<(), DiskError> {
        self.log.set_high_watermark(id.offset);
        self.log.advance_log_start(id.offset)?;
        self.start = id;
        self.log.enforce_retention(clock::wall())?;
        self.remove_old_snapshots()
    }

    fn restart_at(&mut self, id: Position) -> Result<(), DiskError> {
        self.log.restart_at(id.offset)?;
        self.start = id;
        self.remove_old_snapshots()
    }

    fn remove_old_snapshots(&mut self) -> Result<(), DiskError> {
        let kept = self.snapshots.split_off(&self.start);
        for id in std::mem::replace(&mut self.snapshots, kept).into_keys() {
            fs::remove_file(self.snapshot_path(id))?;
        }
        Ok(())
    }
}

impl LogView for MetadataLog {
    fn start(&self) -> Position {
        self.start
    }

    fn end(&self) -> Position {
        let offset = self.log.offsets().end;
        let epoch = self.log.latest_epoch().filter(|_| offset > self.start.offset);
        Position { epoch: epoch.unwrap_or(self.start.epoch), offset }
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Position {
        match self.log.end_of_epoch(epoch) {
            None => self.end(),
            Some(end) if end.end_offset <= self.start.offset => self.start,
            Some(end) => Position { epoch: end.epoch, offset: end.end_offset },
        }
    }

    fn latest_snapshot(&self) -> Option<Position> {
        self.snapshots.keys().next_back().copied()
    }

    fn snapshot_size(&self, id: Position) -> Option<u64> {
        self.snapshots.get(&id).copied()
    }

    fn voters(&self) -> &VoterHistory {
        &self.voters
    }
}

impl Storage for MetadataLog {
    type Error = DiskError;

    fn store_election(&mut self, state: &ElectionState) -> Result<(), DiskError> {
        let path = self.log.dir().join(QUORUM_STATE);
        Ok(self.with_reserve(|_| Ok(ferry_log::write_atomically(&path, &state.to_json())?))?)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), DiskError> {
        let appended = self.with_reserve(|log| log.append_as_follower(bytes, clock::wall()));
        appended.map_err(DiskError::NotWritten)?;
        Ok(batches(bytes).map_while(Result::ok).try_for_each(|batch| self.voters.note(&batch))?)
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        Ok(self.log.sync()?)
    }

    fn truncate(&mut self, end: Offset) -> Result<(), DiskError> {
        self.log.truncate_to(end)?;
        self.voters.truncate(self.log.offsets().end);
        Ok(())
    }

    fn install_snapshot(&mut self, id: Position, bytes: &[u8]) -> Result<(), DiskError> {
        ferry_log::write_atomically(&self.snapshot_path(id), bytes)?;
        self.snapshots.insert(id, bytes.len() as u64);
        self.voters = VoterHistory::of_snapshot(id.offset, bytes)?;
        self.restart_at(id)
    }

    fn read(&self, from: Offset, max_bytes: usize) -> Result<Bytes, DiskError> {
        let read = self.log.reader().read(from, max_bytes, Isolation::LogEnd, true)?;
        Ok(read.slice.map(|slice| slice.read()).transpose()?.unwrap_or_default())
    }

    fn read_snapshot(&self, id: Position, from: u64, length: usize) -> Result<Bytes, DiskError> {
        let mut bytes = vec![0; length];
        File::open(self.snapshot_path(id))?.read_exact_at(&mut bytes, from)?;
        Ok(bytes.into())
    }
}

/// At offset 0 that is the snapshot that `format` writes, and only for a quorum's first voters.
pub(super) fn voters_in_snapshot(dir: &Path, id: Position) -> anyhow::Result<VoterHistory> {
    let path = dir.join(snapshot::file_name(id));
    let read = || match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && id.offset == Offset(0) => {
            Ok(VoterHistory::default())
        }
        file => {
            let file = file?;
            snapshot::decode(&file)?;
            anyhow::Ok(VoterHistory::of_snapshot(id.offset, &file)?)
        }
    };
    read().with_context(|| format!("cannot read the snapshot {}", path.display()))
}

fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// Lists the snapshots, and clears away those that a crash left unfinished.
fn find_snapshots(dir: &Path) -> io::Result<BTreeMap<Position, u64>> {
    let id_in = |name: Option<&std::ffi::OsStr>| snapshot::parse_file_name(name?.to_str()?);
    let mut snapshots = BTreeMap::new();
    for path in list(dir)? {
        // `format` may write one at offset 0, which stands for no records.
        if let Some(id) = id_in(path.file_name()).filter(|id| id.offset > Offset(0)) {
            snapshots.insert(id, path.metadata()?.len());
        } else if id_in(path.file_stem()).is_some() && path.extension() == Some("tmp".as_ref()) {
            fs::remove_file(path)?;
        }
    }
    Ok(snapshots)
}

/// Each write is synced before the next, so a crash tears only the last. Recovery would cut the log
/// at any other damage too, and the topics created after it would be forgotten.
fn refuse_inner_damage(dir: &Path, remedy: &str) -> anyhow::Result<()> {
    fn sound(bytes: &[u8]) -> Option<Batch<'_>> {
        Batch::parse(bytes).ok().filter(|batch| batch.verify_crc().is_ok())
    }
    let mut segments = list(dir)?;
    segments.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    segments.sort();
    let mut epoch = LeaderEpoch(0);
    for path in &segments {
        let bytes = fs::read(path)?;
        let mut rest = &bytes[..];
        // No checksum covers a batch's offset and epoch, but this log has no gap, and its epochs rise.
        let mut next = path.file_stem().and_then(|base| base.to_str()?.parse().ok().map(Offset));
        while let Some(batch) = sound(rest) {
            let is_in_place = next == Some(batch.base_offset()) && epoch <= batch.leader_epoch();
            ensure!(
                is_in_place,
                "{} is damaged at byte {}; {remedy}",
                path.display(),
                bytes.len() - rest.len()
            );
            next = Some(batch.next_offset());
            epoch = batch.leader_epoch();
            rest = &rest[batch.size()..];
        }
        let goes_on = Some(path) != segments.last()
            || (1..rest.len()).any(|skip| sound(&rest[skip..]).is_some());
        if !rest.is_empty() && goes_on {
            bail!("{} is damaged at byte {}; {remedy}", path.display(), bytes.len() - rest.len());
        }
    }
    Ok(())
}

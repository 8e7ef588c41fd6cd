//! Files that are opened on use, so that the number of partitions does not decide the number of
//! open files.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use crate::{disk, layout};

/// Keeps the most recently used files of many logs open. Clones share one cache.
#[derive(Debug, Clone)]
pub struct FileCache {
    open: Arc<Mutex<OpenFiles>>,
    suspicions: Arc<AtomicU64>,
}

#[derive(Debug, Default)]
struct OpenFiles {
    capacity: usize,
    clock: u64,
    /// Each file with its last use.
    by_id: HashMap<u64, (Arc<File>, u64)>,
    ids_by_last_use: BTreeMap<u64, u64>,
}

impl FileCache {
    /// Beyond `capacity`, a file stays open only for as long as an operation is using it.
    pub fn new(capacity: usize) -> Self {
        let open = Arc::new(Mutex::new(OpenFiles { capacity, ..OpenFiles::default() }));
        Self { open, suspicions: Arc::default() }
    }

    /// Counts the reads that have met damage. While it stands still, no log has a new suspect.
    pub fn suspicions(&self) -> u64 {
        self.suspicions.load(Ordering::Acquire)
    }

    /// Opens a file. If the process has no descriptor left, those of idle files are given up.
    fn open_file(&self, path: &Path) -> io::Result<File> {
        loop {
            let opened = File::options().read(true).write(true).open(path);
            let error = match opened {
                Ok(file) => return Ok(file),
                Err(error) => disk::explain("open", path, error),
            };
            if !disk::is_out_of_descriptors(&error) {
                return Err(error);
            }
            let oldest = self.open.lock().remove_oldest();
            drop(oldest.ok_or(error)?);
        }
    }

    pub(crate) fn file(&self, path: PathBuf) -> CachedFile {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        CachedFile {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            cache: self.clone(),
            path: RwLock::new(path.into()),
            cuts: AtomicU64::new(0),
            revoked: AtomicBool::new(false),
            discarded: AtomicBool::new(false),
            is_suspect: AtomicBool::new(false),
            sync_failed: Mutex::new(false),
        }
    }
}

impl OpenFiles {
    fn get(&mut self, id: u64) -> Option<Arc<File>> {
        let (file, last_use) = self.by_id.get_mut(&id)?;
        self.ids_by_last_use.remove(last_use);
        self.clock += 1;
        *last_use = self.clock;
        self.ids_by_last_use.insert(self.clock, id);
        Some(file.clone())
    }

    /// Returns the file that had to make room, for the caller to close outside the lock.
    fn insert(&mut self, id: u64, file: Arc<File>) -> Option<Arc<File>> {
        let replaced = self.remove(id);
        self.clock += 1;
        self.by_id.insert(id, (file, self.clock));
        self.ids_by_last_use.insert(self.clock, id);
        if self.by_id.len() > self.capacity { self.remove_oldest() } else { replaced }
    }

    fn remove_oldest(&mut self) -> Option<Arc<File>> {
        let (_, &oldest) = self.ids_by_last_use.first_key_value()?;
        self.remove(oldest)
    }

    fn remove(&mut self, id: u64) -> Option<Arc<File>> {
        let (file, last_use) = self.by_id.remove(&id)?;
        self.ids_by_last_use.remove(&last_use);
        Some(file)
    }
}

/// While it stays the same, a file has only grown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileVersion {
    id: u64,
    cuts: u64,
}

/// Stands for one file, and never for a later one that takes its name.
#[derive(Debug)]
pub(crate) struct CachedFile {
    id: u64,
    cache: FileCache,
    /// It is read-locked while opening, so that a rename cannot slip in between.
    path: RwLock<Arc<Path>>,
    /// It counts the changes that were no appends.
    cuts: AtomicU64,
    revoked: AtomicBool,
    discarded: AtomicBool,
    /// A read of it has failed, or found something wrong.
    pub is_suspect: AtomicBool,
    /// Whether a sync has failed. The lock is held across a sync, since the system reports lost
    /// data to only one of the syncs that overlap.
    sync_failed: Mutex<bool>,
}

impl CachedFile {
    pub fn path(&self) -> Arc<Path> {
        self.path.read().clone()
    }

    pub fn version(&self) -> FileVersion {
        FileVersion { id: self.id, cuts: self.cuts.load(Ordering::SeqCst) }
    }

    pub fn open(&self) -> io::Result<Arc<File>> {
        let path = self.path.read();
        if self.revoked.load(Ordering::Relaxed) {
            return Err(disk::explain("open", &path, io::Error::other("its log was closed")));
        }
        if let Some(file) = self.cache.open.lock().get(self.id) {
            return Ok(file);
        }
        let file = Arc::new(self.cache.open_file(&path)?);
        let evicted = self.cache.open.lock().insert(self.id, file.clone());
        drop(evicted);
        Ok(file)
    }

    pub fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<()> {
        let read = self.open().and_then(|file| {
            let read = file.read_exact_at(buffer, position);
            read.map_err(|error| disk::explain("read", &self.path(), error))
        });
        if read.as_ref().is_err_and(disk::is_damage) {
            self.suspect();
        }
        read
    }

    pub fn suspect(&self) {
        self.is_suspect.store(true, Ordering::Relaxed);
        self.cache.suspicions.fetch_add(1, Ordering::Release);
    }

    pub fn evict(&self, bytes: std::ops::Range<u64>) -> io::Result<()> {
        self.open().map(|file| disk::evict(&file, bytes))
    }

    pub fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        disk::write_at(&*self.open()?, &self.path(), position, bytes)
    }

    pub fn truncate(&self, size: u64) -> io::Result<()> {
        self.cuts.fetch_add(1, Ordering::SeqCst);
        disk::truncate(&*self.open()?, &self.path(), size)
    }

    pub fn sync(&self) -> io::Result<()> {
        let (file, mut failed) = (self.open()?, self.sync_failed.lock());
        self.refuse_after(*failed)?;
        disk::sync_data(&file, &self.path()).inspect_err(|_| *failed = true)
    }

    /// Waits for a sync that is under way, and fails if any has failed.
    pub fn check_syncs(&self) -> io::Result<()> {
        self.refuse_after(*self.sync_failed.lock())
    }

    fn refuse_after(&self, failed_sync: bool) -> io::Result<()> {
        let cause = || io::Error::other("an earlier sync of it failed");
        if failed_sync { Err(disk::explain("sync", &self.path(), cause())) } else { Ok(()) }
    }

    /// Lets each file stand for the one of its name in `dir`, which `switch` puts there. None can be
    /// opened meanwhile.
    pub fn move_all(
        files: &[&Self],
        dir: &Path,
        switch: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut paths = Vec::from_iter(files.iter().map(|file| file.path.write()));
        switch()?;
        for (file, path) in files.iter().zip(&mut paths) {
            **path = dir.join(path.file_name().unwrap_or_default()).into();
            let closed = file.cache.open.lock().remove(file.id);
            drop(closed);
        }
        Ok(())
    }

    pub fn rename(&self, to: PathBuf) -> io::Result<()> {
        let mut path = self.path.write();
        disk::rename(&path, &to)?;
        *path = to.into();
        Ok(())
    }

    /// Frees the file's name now, and its space once the last reader has let go.
    pub fn discard(&self) -> io::Result<()> {
        let aside = disk::with_suffix(&self.path(), &format!(".{}{}", self.id, layout::DELETED));
        // If there was no file, its name may belong to another by the time this is dropped.
        if disk::if_present(self.rename(aside))?.is_some() {
            self.discarded.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Removes the file, so that another can be created in its place.
    pub fn forget(&self) -> io::Result<()> {
        let path = self.path.write();
        self.cuts.fetch_add(1, Ordering::SeqCst);
        let closed = self.cache.open.lock().remove(self.id);
        drop(closed);
        disk::remove(&path)
    }

    /// Makes every later use fail.
    pub fn revoke(&self) {
        let _no_one_is_opening = self.path.write();
        self.revoked.store(true, Ordering::Relaxed);
        let closed = self.cache.open.lock().remove(self.id);
        drop(closed);
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        self.revoke();
        if *self.discarded.get_mut()
            && let Err(error) = disk::remove(self.path.get_mut())
        {
            tracing::warn!("{error}; the next start will try again");
        }
    }
}

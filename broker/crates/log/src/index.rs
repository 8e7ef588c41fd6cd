//! A segment's three indexes: sorted files of fixed-size entries.
//!
//! The newest entries wait in memory. So an append is one write to one file, and a consumer near
//! the end of the log finds its place without reading an index. Recovery rebuilds what a crash lost.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Buf, BufMut};
use ferry_wire::{Offset, ProducerId, Timestamp};
use parking_lot::Mutex;

use crate::cache::CachedFile;
use crate::disk;

/// How many entries gather in memory before they are written.
const WRITE_AFTER: usize = 128;
/// How many entries one read takes from the file.
const BLOCK: u64 = 256;

pub(crate) trait IndexEntry: Copy {
    const SIZE: u64;

    /// `base` is the segment's base offset.
    fn write(&self, base: Offset, out: &mut Vec<u8>);
    fn read(base: Offset, bytes: &[u8]) -> Self;
}

/// The last offset of a batch, and where that batch starts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct OffsetEntry {
    pub offset: Offset,
    pub position: u64,
}

impl IndexEntry for OffsetEntry {
    const SIZE: u64 = 8;

    fn write(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_u32((self.offset - base) as u32);
        out.put_u32(self.position as u32);
    }

    fn read(base: Offset, mut bytes: &[u8]) -> Self {
        Self { offset: base + i64::from(bytes.get_u32()), position: bytes.get_u32().into() }
    }
}

/// The greatest timestamp so far, and the last offset of the first batch that had it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TimeEntry {
    pub timestamp: Timestamp,
    pub offset: Offset,
}

impl IndexEntry for TimeEntry {
    const SIZE: u64 = 12;

    fn write(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp.0);
        out.put_u32((self.offset - base) as u32);
    }

    fn read(base: Offset, mut bytes: &[u8]) -> Self {
        Self { timestamp: Timestamp(bytes.get_i64()), offset: base + i64::from(bytes.get_u32()) }
    }
}

/// A transaction that was aborted. It is indexed in the segment that holds its marker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    /// The offset of its marker.
    pub last_offset: Offset,
    /// No transaction that ended later began before this offset.
    pub(crate) last_stable_offset: Offset,
}

impl IndexEntry for AbortedTransaction {
    const SIZE: u64 = 34;

    fn write(&self, _: Offset, out: &mut Vec<u8>) {
        out.put_i16(0);
        out.put_i64(self.producer_id.0);
        for offset in [self.first_offset, self.last_offset, self.last_stable_offset] {
            out.put_i64(offset.0);
        }
    }

    fn read(_: Offset, mut bytes: &[u8]) -> Self {
        let _version = bytes.get_i16();
        Self {
            producer_id: ProducerId(bytes.get_i64()),
            first_offset: Offset(bytes.get_i64()),
            last_offset: Offset(bytes.get_i64()),
            last_stable_offset: Offset(bytes.get_i64()),
        }
    }
}

/// Only the log's owner changes an index; anyone may read it meanwhile.
#[derive(Debug)]
pub(crate) struct Index<E> {
    pub file: CachedFile,
    base: Offset,
    state: Mutex<IndexState<E>>,
    was_cut: AtomicBool,
}

#[derive(Debug, Clone)]
struct IndexState<E> {
    file_exists: bool,
    /// How many entries the file holds.
    stored: u64,
    last_stored: Option<E>,
    waiting: Vec<E>,
}

impl<E: IndexEntry> Index<E> {
    /// Makes an index with no file yet.
    pub fn new(file: CachedFile, base: Offset) -> Self {
        let state =
            IndexState { file_exists: false, stored: 0, last_stored: None, waiting: Vec::new() };
        Self { file, base, state: Mutex::new(state), was_cut: AtomicBool::new(false) }
    }

    /// Adopts the file. Returns whether there is one, and it holds only whole entries.
    pub fn load(&self) -> io::Result<bool> {
        let Some(file) = disk::if_present(disk::metadata(&self.file.path()))? else {
            return Ok(false);
        };
        let stored = file.len() / E::SIZE;
        let last_stored = self.read(stored.saturating_sub(1)..stored)?.pop();
        *self.state.lock() =
            IndexState { file_exists: true, stored, last_stored, waiting: Vec::new() };
        Ok(file.len() % E::SIZE == 0)
    }

    pub fn count(&self) -> u64 {
        let state = self.state.lock();
        state.stored + state.waiting.len() as u64
    }

    pub fn size(&self) -> u64 {
        self.count() * E::SIZE
    }

    /// The bytes that its file holds, if it has one.
    pub fn stored_length(&self) -> Option<u64> {
        let state = self.state.lock();
        state.file_exists.then_some(state.stored * E::SIZE)
    }

    pub fn last(&self) -> Option<E> {
        let state = self.state.lock();
        state.waiting.last().copied().or(state.last_stored)
    }

    pub fn push(&self, entry: E) {
        self.state.lock().waiting.push(entry);
    }

    pub fn write_if_due(&self) -> io::Result<()> {
        let due = self.state.lock().waiting.len() >= WRITE_AFTER;
        if due { self.write() } else { Ok(()) }
    }

    /// Brings the file up to date, creating it if need be.
    pub fn write(&self) -> io::Result<()> {
        let IndexState { file_exists, stored, waiting, .. } = self.state.lock().clone();
        if !file_exists {
            disk::create(&self.file.path())?;
            self.state.lock().file_exists = true;
        }
        let Some(&last) = waiting.last() else { return Ok(()) };
        let mut bytes = Vec::new();
        waiting.iter().for_each(|entry| entry.write(self.base, &mut bytes));
        // A failed write may leave a part behind. The next attempt starts at the same place.
        self.file.write_at(stored * E::SIZE, &bytes)?;
        let stored = stored + waiting.len() as u64;
        *self.state.lock() =
            IndexState { file_exists: true, stored, last_stored: Some(last), waiting: Vec::new() };
        Ok(())
    }

    /// A file that was always empty needs no sync of its own: syncing its folder covers it.
    pub fn sync(&self) -> io::Result<()> {
        let stored = self.state.lock().stored;
        if stored > 0 || self.was_cut.load(Ordering::Relaxed) { self.file.sync() } else { Ok(()) }
    }

    /// The last of the leading entries that satisfy `before`.
    pub fn last_where(&self, before: impl Fn(&E) -> bool) -> io::Result<Option<E>> {
        let stored = {
            let state = self.state.lock();
            let newest = state.waiting.iter().rev().chain(&state.last_stored).find(|e| before(e));
            if let Some(&entry) = newest {
                return Ok(Some(entry));
            }
            state.stored
        };
        Ok(self.read(self.narrow(stored, &before)?)?.into_iter().take_while(before).last())
    }

    /// Visits the entries that follow the leading ones that satisfy `before`.
    pub fn visit_after(
        &self,
        before: impl Fn(&E) -> bool,
        mut visit: impl FnMut(E) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let IndexState { stored, last_stored, waiting, .. } = self.state.lock().clone();
        let mut visit_all =
            |entries: Vec<E>| entries.into_iter().filter(|e| !before(e)).try_for_each(&mut visit);
        if last_stored.is_some_and(|last| !before(&last)) {
            for start in (self.narrow(stored, &before)?.start..stored).step_by(BLOCK as usize) {
                if visit_all(self.read(start..stored.min(start + BLOCK))?).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(visit_all(waiting))
    }

    pub fn all(&self) -> io::Result<Vec<E>> {
        self.between(|_| 0, 0..1)
    }

    /// The entries whose key, which rises through the index, is within `keys`.
    pub fn between<K: Ord>(&self, key: impl Fn(&E) -> K, keys: Range<K>) -> io::Result<Vec<E>> {
        let mut found = Vec::new();
        let take = |entry| {
            if key(&entry) >= keys.end {
                return ControlFlow::Break(());
            }
            found.push(entry);
            ControlFlow::Continue(())
        };
        let _either = self.visit_after(|entry| key(entry) < keys.start, take)?;
        Ok(found)
    }

    /// Removes the file and every entry, whatever state they are in.
    pub fn clear(&self) -> io::Result<()> {
        self.file.forget()?;
        *self.state.lock() =
            IndexState { file_exists: false, stored: 0, last_stored: None, waiting: Vec::new() };
        Ok(())
    }

    /// Cuts the index at its first entry that fails `keep`. What follows may be any rubbish.
    pub fn keep_while(&self, keep: impl Fn(&E) -> bool) -> io::Result<()> {
        let mut state = self.state.lock().clone();
        let (mut kept, mut last_kept) = (0, None);
        'file: while kept < state.stored {
            for entry in self.read(kept..state.stored.min(kept + BLOCK))? {
                if !keep(&entry) {
                    state.waiting.clear();
                    break 'file;
                }
                kept += 1;
                last_kept = Some(entry);
            }
        }
        state.waiting.retain(keep);
        if state.file_exists && disk::metadata(&self.file.path())?.len() != kept * E::SIZE {
            self.was_cut.store(true, Ordering::Relaxed);
            self.file.truncate(kept * E::SIZE)?;
        }
        *self.state.lock() = IndexState { stored: kept, last_stored: last_kept, ..state };
        Ok(())
    }

    /// One block of the file that holds the last entry that satisfies `before`, if any does.
    fn narrow(&self, stored: u64, before: impl Fn(&E) -> bool) -> io::Result<Range<u64>> {
        let mut range = 0..stored;
        while range.end - range.start > BLOCK {
            let middle = range.start.midpoint(range.end);
            if self.read(middle..middle + 1)?.iter().all(&before) {
                range.start = middle;
            } else {
                range.end = middle;
            }
        }
        Ok(range)
    }

    fn read(&self, entries: Range<u64>) -> io::Result<Vec<E>> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let mut bytes = vec![0; ((entries.end - entries.start) * E::SIZE) as usize];
        self.file.read_at(entries.start * E::SIZE, &mut bytes)?;
        Ok(bytes.chunks_exact(E::SIZE as usize).map(|entry| E::read(self.base, entry)).collect())
    }
}

//! Serves the kernel's calls from a [`Tree`], unless a fault strikes them.

use std::ffi::OsStr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, LockOwner, OpenAccMode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request,
    TimeOrNow, WriteFlags,
};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::DiskFault;
use super::tree::Tree;

/// Names and sizes change only through the kernel, so it may cache them.
const CACHED_FOR: Duration = Duration::from_secs(3600);
/// Contents are not cached, so that a fault strikes the very next read.
const UNCACHED: FopenFlags = FopenFlags::FOPEN_DIRECT_IO.union(FopenFlags::FOPEN_NOFLUSH);
const BLOCK_BYTES: u32 = 4096;
const BLOCKS: u64 = 1 << 22;
const SLOW_ACCESS: Duration = Duration::from_millis(5);
const SLOW_SYNC: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub(super) struct Device {
    pub state: Mutex<State>,
    pub mended: Condvar,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub tree: Tree,
    pub fault: Option<DiskFault>,
    /// An inode, and some of its bytes.
    pub unreadable: Option<(u64, Range<u64>)>,
    pub struck_calls: usize,
}

impl State {
    fn refuse<T>(&mut self, error: Errno) -> Result<T, Errno> {
        self.struck_calls += 1;
        Err(error)
    }

    fn check_room(&mut self, is_needed: bool) -> Result<(), Errno> {
        if is_needed && self.fault == Some(DiskFault::Full) {
            return self.refuse(Errno::ENOSPC);
        }
        Ok(())
    }

    fn is_unreadable(&self, inode: u64, bytes: Range<u64>) -> bool {
        (self.unreadable.as_ref()).is_some_and(|(file, bad)| {
            *file == inode && bad.start < bytes.end && bytes.start < bad.end
        })
    }

    fn attributes(&mut self, number: u64) -> FileAttr {
        let inode = self.tree.inode(number);
        FileAttr {
            ino: INodeNo(number),
            size: inode.size() as u64,
            blocks: inode.size().div_ceil(512) as u64,
            atime: inode.modified,
            mtime: inode.modified,
            ctime: inode.modified,
            crtime: inode.modified,
            kind: if inode.is_folder { FileType::Directory } else { FileType::RegularFile },
            perm: inode.permissions,
            nlink: 1,
            uid: rustix::process::getuid().as_raw(),
            gid: rustix::process::getgid().as_raw(),
            rdev: 0,
            blksize: BLOCK_BYTES,
            flags: 0,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Look,
    Read,
    Change,
    Sync,
}

pub(super) struct Server(pub Arc<Device>);

impl Server {
    /// Runs a call, after what the disk's fault does to all of its kind.
    fn run<T>(
        &self,
        call: Call,
        work: impl FnOnce(&mut State) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let mut state = self.0.state.lock();
        match (state.fault, call) {
            (Some(DiskFault::Reads), Call::Read) | (Some(DiskFault::Writes), Call::Change) => {
                return state.refuse(Errno::EIO);
            }
            (Some(DiskFault::ReadOnly), Call::Change) => return state.refuse(Errno::EROFS),
            (Some(DiskFault::Hang), _) => {
                state.struck_calls += 1;
                self.0.mended.wait_while(&mut state, |it| it.fault == Some(DiskFault::Hang));
            }
            (Some(DiskFault::Slow), Call::Read | Call::Change | Call::Sync) => {
                state.struck_calls += 1;
                let delay = if call == Call::Sync { SLOW_SYNC } else { SLOW_ACCESS };
                MutexGuard::unlocked(&mut state, || std::thread::sleep(delay));
            }
            _ => {}
        }
        work(&mut state)
    }

    fn make(
        &self,
        folder: INodeNo,
        name: &OsStr,
        is_folder: bool,
        mode: u32,
    ) -> Result<FileAttr, Errno> {
        self.run(Call::Change, |state| {
            state.check_room(is_folder)?;
            let number = state.tree.create(folder.0, name, is_folder, permissions(mode));
            Ok(state.attributes(number))
        })
    }
}

fn permissions(mode: u32) -> u16 {
    (mode & 0o7777) as u16
}

/// Each kind of reply has an `error` method of its own, and they share no trait.
macro_rules! answer {
    ($reply:ident, $outcome:expr, $value:pat => $success:expr) => {
        match $outcome {
            Ok($value) => $success,
            Err(error) => $reply.error(error),
        }
    };
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.run(Call::Look, |state| {
            state.tree.find(folder.0, name).map(|number| state.attributes(number))
        });
        answer!(reply, found, it => reply.entry(&CACHED_FOR, &it, Generation(0)));
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let found = self.run(Call::Look, |state| Ok(state.attributes(inode.0)));
        answer!(reply, found, it => reply.attr(&CACHED_FOR, &it));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        _: Option<FileHandle>,
        _created: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changed = self.run(Call::Change, |state| {
            if let Some(size) = size {
                let grows = size as usize > state.tree.inode(inode.0).size();
                state.check_room(grows)?;
                state.tree.inode(inode.0).resize(size as usize);
            }
            if let Some(mode) = mode {
                state.tree.inode(inode.0).permissions = permissions(mode);
            }
            if let Some(TimeOrNow::SpecificTime(time)) = modified {
                state.tree.inode(inode.0).modified = time;
            }
            Ok(state.attributes(inode.0))
        });
        answer!(reply, changed, it => reply.attr(&CACHED_FOR, &it));
    }

    fn mkdir(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let made = self.make(folder, name, true, mode);
        answer!(reply, made, it => reply.entry(&CACHED_FOR, &it, Generation(0)));
    }

    fn create(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let made = self.make(folder, name, false, mode);
        answer!(reply, made, it => reply.created(&CACHED_FOR, &it, Generation(0), FileHandle(0), UNCACHED));
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let removed = self.run(Call::Change, |state| state.tree.remove(folder.0, name));
        answer!(reply, removed, () => reply.ok());
    }

    fn rmdir(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, folder, name, reply);
    }

    fn rename(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        new_folder: INodeNo,
        new_name: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = ((folder.0, name), (new_folder.0, new_name));
        answer!(reply, self.run(Call::Change, |state| state.tree.rename(from, to)), () => reply.ok());
    }

    fn open(&self, _: &Request, _: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = self.run(Call::Look, |state| {
            let writes = flags.acc_mode() != OpenAccMode::O_RDONLY;
            if writes && state.fault == Some(DiskFault::ReadOnly) {
                return state.refuse(Errno::EROFS);
            }
            Ok(())
        });
        answer!(reply, opened, () => reply.opened(FileHandle(0), UNCACHED));
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        at: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let read = self.run(Call::Read, |state| {
            let bytes = state.tree.inode(inode.0).read(at as usize, length as usize).to_vec();
            if !bytes.is_empty() && state.is_unreadable(inode.0, at..at + bytes.len() as u64) {
                return state.refuse(Errno::EIO);
            }
            Ok(bytes)
        });
        answer!(reply, read, bytes => reply.data(&bytes));
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        at: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let end = at + bytes.len() as u64;
        let written = self.run(Call::Change, |state| {
            let grows = end as usize > state.tree.inode(inode.0).size();
            state.check_room(grows)?;
            // A drive replaces a bad sector when it is written.
            if state.is_unreadable(inode.0, at..end) {
                state.unreadable = None;
            }
            state.tree.inode(inode.0).write(at as usize, bytes);
            Ok(())
        });
        answer!(reply, written, () => reply.written(bytes.len() as u32));
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let synced = self.run(Call::Sync, |state| {
            if state.fault == Some(DiskFault::Syncs) {
                state.tree.inode(inode.0).drop_unsynced();
                return state.refuse(Errno::EIO);
            }
            state.tree.inode(inode.0).sync();
            Ok(())
        });
        answer!(reply, synced, () => reply.ok());
    }

    fn fsyncdir(&self, _: &Request, folder: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let synced = self.run(Call::Sync, |state| {
            if state.fault == Some(DiskFault::Syncs) {
                return state.refuse(Errno::EIO);
            }
            state.tree.sync_folder(folder.0);
            Ok(())
        });
        answer!(reply, synced, () => reply.ok());
    }

    /// Lists by inode number, so that a listing can go on after names were removed.
    fn readdir(
        &self,
        _: &Request,
        folder: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.run(Call::Look, |state| {
            let mut names = Vec::from_iter(state.tree.inode(folder.0).names.clone());
            names.sort_by_key(|(_, number)| *number);
            for (name, number) in names.into_iter().filter(|(_, number)| *number > after) {
                if reply.add(INodeNo(number), number, state.attributes(number).kind, name) {
                    break;
                }
            }
            Ok(())
        });
        answer!(reply, listed, () => reply.ok());
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let room = self.run(Call::Look, |state| {
            Ok(if state.fault == Some(DiskFault::Full) { 0 } else { BLOCKS / 2 })
        });
        answer!(reply, room, free => reply.statfs(BLOCKS, free, free, 0, 0, BLOCK_BYTES, 255, BLOCK_BYTES));
    }
}

//! Files and folders, each as programs see it and as a power cut would leave it.
//!
//! It promises what POSIX does, and one thing more: a folder's changes reach the disk in order.
//! Syncing a file does not make its name durable, nor does syncing a folder make its files so.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::time::SystemTime;

use fuser::Errno;
use rand::Rng;

const ROOT: u64 = 1;
const PAGE: usize = 4096;

type Names = BTreeMap<OsString, u64>;

/// One atomic change of names. Each edit is a folder, a name in it, and the name's new inode.
type Change = Vec<(u64, OsString, Option<u64>)>;

#[derive(Debug)]
pub(super) struct Inode {
    pub is_folder: bool,
    pub permissions: u16,
    pub modified: SystemTime,
    pub names: Names,
    durable_names: Names,
    bytes: Vec<u8>,
    durable_bytes: Vec<u8>,
    /// The pages of `bytes` that have changed since the last sync.
    dirty: BTreeSet<usize>,
}

impl Inode {
    fn new(is_folder: bool, permissions: u16) -> Self {
        Self {
            is_folder,
            permissions,
            modified: SystemTime::now(),
            names: Names::new(),
            durable_names: Names::new(),
            bytes: Vec::new(),
            durable_bytes: Vec::new(),
            dirty: BTreeSet::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn read(&self, at: usize, length: usize) -> &[u8] {
        &self.bytes[at.min(self.size())..(at + length).min(self.size())]
    }

    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        let end = at + bytes.len();
        self.resize(end.max(self.size()));
        self.bytes[at..end].copy_from_slice(bytes);
        self.touch(at..end);
    }

    pub fn resize(&mut self, size: usize) {
        if size > self.size() {
            self.touch(self.size()..size);
        }
        resize(&mut self.bytes, size);
        self.modified = SystemTime::now();
    }

    pub fn sync(&mut self) {
        self.write_back(self.size(), || true);
    }

    /// The size stays, and what was not synced reads as it did before, or as zeros.
    pub fn drop_unsynced(&mut self) {
        self.write_back(self.size(), || false);
        self.bytes.clone_from(&self.durable_bytes);
    }

    fn cut_power(&mut self, random: &mut impl Rng) {
        let (old, new) = (self.durable_bytes.len(), self.size());
        match random.random_range(0..8) {
            0 => self.sync(),
            1 | 2 => self.write_back(random.random_range(old.min(new)..=new), || true),
            3 => self.write_back(new, || random.random()),
            _ => self.dirty.clear(),
        }
        self.bytes.clone_from(&self.durable_bytes);
        self.names.clone_from(&self.durable_names);
    }

    fn touch(&mut self, bytes: Range<usize>) {
        self.dirty.extend(bytes.start / PAGE..bytes.end.div_ceil(PAGE));
    }

    /// `size` is at most the file's.
    fn write_back(&mut self, size: usize, mut reaches_disk: impl FnMut() -> bool) {
        resize(&mut self.durable_bytes, size);
        for page in std::mem::take(&mut self.dirty) {
            let bytes = page * PAGE..size.min((page + 1) * PAGE);
            if !bytes.is_empty() && reaches_disk() {
                self.durable_bytes[bytes.clone()].copy_from_slice(&self.bytes[bytes]);
            }
        }
    }
}

/// An inode is never freed, since a process may have it open and a power cut may bring it back.
#[derive(Debug)]
pub(super) struct Tree {
    inodes: Vec<Inode>,
    /// Oldest first.
    unsynced: Vec<Change>,
}

impl Default for Tree {
    fn default() -> Self {
        Self { inodes: vec![Inode::new(true, 0o755)], unsynced: Vec::new() }
    }
}

impl Tree {
    pub fn inode(&mut self, number: u64) -> &mut Inode {
        &mut self.inodes[(number - ROOT) as usize]
    }

    pub fn find(&mut self, folder: u64, name: &OsStr) -> Result<u64, Errno> {
        self.inode(folder).names.get(name).copied().ok_or(Errno::ENOENT)
    }

    /// The kernel has made sure that the name is free.
    pub fn create(&mut self, folder: u64, name: &OsStr, is_folder: bool, permissions: u16) -> u64 {
        let number = ROOT + self.inodes.len() as u64;
        self.inodes.push(Inode::new(is_folder, permissions));
        self.change(vec![(folder, name.into(), Some(number))]);
        number
    }

    pub fn remove(&mut self, folder: u64, name: &OsStr) -> Result<(), Errno> {
        let removed = self.find(folder, name)?;
        self.check_is_empty(removed)?;
        self.change(vec![(folder, name.into(), None)]);
        Ok(())
    }

    pub fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr)) -> Result<(), Errno> {
        let moved = self.find(from.0, from.1)?;
        if let Ok(replaced) = self.find(to.0, to.1) {
            self.check_is_empty(replaced)?;
        }
        self.change(vec![(from.0, from.1.into(), None), (to.0, to.1.into(), Some(moved))]);
        Ok(())
    }

    /// A rename between two folders takes the earlier changes of the other one along.
    pub fn sync_folder(&mut self, folder: u64) {
        let mut folders = BTreeSet::from([folder]);
        let mut due = Vec::new();
        for place in (0..self.unsynced.len()).rev() {
            if folders_of(&self.unsynced[place]).any(|it| folders.contains(&it)) {
                folders.extend(folders_of(&self.unsynced[place]));
                due.push(self.unsynced.remove(place));
            }
        }
        for change in due.iter().rev() {
            self.apply(change, |folder| &mut folder.durable_names);
        }
    }

    pub fn cut_power(&mut self, random: &mut impl Rng) {
        let mut cut_short = BTreeSet::new();
        for change in std::mem::take(&mut self.unsynced) {
            if folders_of(&change).any(|it| cut_short.contains(&it)) || random.random_ratio(1, 4) {
                cut_short.extend(folders_of(&change));
            } else {
                self.apply(&change, |folder| &mut folder.durable_names);
            }
        }
        self.inodes.iter_mut().for_each(|inode| inode.cut_power(random));
    }

    /// Edits each file that has this name, or may have it after a power cut. Lengths must not change.
    pub fn replace_in(&mut self, name: &str, old: &str, new: &str) {
        let durable = self.inodes.iter().filter_map(|it| it.durable_names.get(OsStr::new(name)));
        let unsynced = self.unsynced.iter().flatten().filter(|edit| edit.1 == name);
        for number in Vec::from_iter(durable.copied().chain(unsynced.filter_map(|edit| edit.2))) {
            let file = self.inode(number);
            for bytes in [&mut file.bytes, &mut file.durable_bytes] {
                if let Some(at) = bytes.windows(old.len()).position(|it| it == old.as_bytes()) {
                    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
                }
            }
        }
    }

    fn check_is_empty(&mut self, number: u64) -> Result<(), Errno> {
        if self.inode(number).names.is_empty() { Ok(()) } else { Err(Errno::ENOTEMPTY) }
    }

    fn change(&mut self, change: Change) {
        self.apply(&change, |folder| &mut folder.names);
        self.unsynced.push(change);
    }

    fn apply(&mut self, change: &Change, names: fn(&mut Inode) -> &mut Names) {
        for (folder, name, inode) in change {
            let names = names(self.inode(*folder));
            match inode {
                Some(inode) => names.insert(name.clone(), *inode),
                None => names.remove(name),
            };
        }
    }
}

/// Without optimisation, `Vec::resize` takes a tenth of a second for a few megabytes.
fn resize(bytes: &mut Vec<u8>, size: usize) {
    bytes.truncate(size);
    bytes.append(&mut vec![0; size - bytes.len()]);
}

fn folders_of(change: &Change) -> impl Iterator<Item = u64> {
    change.iter().map(|edit| edit.0)
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    /// All that the file "a" may hold after `steps` and a power cut. `None` if it may be absent.
    fn outcomes(steps: impl Fn(&mut Tree)) -> BTreeSet<Option<String>> {
        BTreeSet::from_iter((0..200).map(|seed| {
            let mut tree = Tree::default();
            steps(&mut tree);
            tree.cut_power(&mut SmallRng::seed_from_u64(seed));
            let file = tree.find(ROOT, "a".as_ref()).ok()?;
            Some(String::from_utf8_lossy(&tree.inode(file).bytes).into())
        }))
    }

    fn synced_file(tree: &mut Tree, name: &str, text: &str) -> u64 {
        let file = tree.create(ROOT, name.as_ref(), false, 0o644);
        tree.inode(file).write(0, text.as_bytes());
        tree.inode(file).sync();
        file
    }

    fn any_of(texts: &[&str]) -> BTreeSet<Option<String>> {
        texts.iter().map(|&text| Some(text.into())).collect()
    }

    #[test]
    fn an_unsynced_write_is_kept_dropped_torn_or_zeros() {
        let found = outcomes(|tree| {
            let file = synced_file(tree, "a", "old");
            tree.sync_folder(ROOT);
            tree.inode(file).write(3, b"12");
        });
        assert_eq!(found, any_of(&["old", "old1", "old12", "old\0\0"]));
    }

    #[test]
    fn a_name_is_durable_only_once_its_folder_is_synced() {
        let found = outcomes(|tree| _ = synced_file(tree, "a", "old"));
        assert_eq!(found, BTreeSet::from([None, Some("old".into())]));

        let replace = |tree: &mut Tree| {
            synced_file(tree, "a", "old");
            tree.sync_folder(ROOT);
            synced_file(tree, "b", "new");
            tree.rename((ROOT, "b".as_ref()), (ROOT, "a".as_ref())).unwrap();
        };
        assert_eq!(outcomes(replace), any_of(&["old", "new"]));
        let found = outcomes(|tree| {
            replace(tree);
            tree.sync_folder(ROOT);
        });
        assert_eq!(found, any_of(&["new"]));
    }

    #[test]
    fn a_later_sync_does_not_bring_back_what_a_failed_one_dropped() {
        let found = outcomes(|tree| {
            let file = synced_file(tree, "a", "old");
            tree.sync_folder(ROOT);
            tree.inode(file).write(3, b"12");
            tree.inode(file).drop_unsynced();
            tree.inode(file).sync();
        });
        assert_eq!(found, any_of(&["old\0\0"]));
    }
}

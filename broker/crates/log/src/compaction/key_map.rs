//! The last offset of each key, in a fixed amount of memory.

use std::hash::{BuildHasher, RandomState};

use ferry_wire::Offset;
use twox_hash::XxHash3_128;

/// Two words of a key's hash, and its offset plus one. A free slot is all zeros, so that the system
/// provides only the pages that are used.
type Slot = [u64; 3];

/// A hash table with open addressing of 128-bit hashes. The keys themselves would be unbounded.
#[derive(Debug)]
pub(super) struct KeyMap {
    slots: Vec<Slot>,
    room: usize,
    /// The hash's seed is secret, so that no producer can pick a key that collides with another's.
    seed: u64,
}

impl KeyMap {
    pub fn new(max_bytes: usize, max_keys: usize) -> Self {
        let slots = (max_bytes / size_of::<Slot>()).min(max_keys.saturating_mul(2)).max(16);
        let seed = RandomState::new().hash_one(());
        Self { slots: vec![[0; 3]; slots], room: slots * 9 / 10, seed }
    }

    /// Returns false if the key is new and there is no room for it.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let (index, [high, low]) = self.find(key);
        if self.slots[index][2] == 0 {
            let Some(room) = self.room.checked_sub(1) else { return false };
            self.room = room;
        }
        self.slots[index] = [high, low, offset.0.unsigned_abs() + 1];
        true
    }

    pub fn get(&self, key: &[u8]) -> Option<Offset> {
        self.slots[self.find(key).0][2].checked_sub(1).map(|offset| Offset(offset as i64))
    }

    /// The key's slot or a free one, of which there always are some.
    fn find(&self, key: &[u8]) -> (usize, [u64; 2]) {
        let hash = XxHash3_128::oneshot_with_seed(self.seed, key);
        let hash = [(hash >> 64) as u64, hash as u64];
        let mut index = hash[1] as usize % self.slots.len();
        while self.slots[index][2] != 0 && self.slots[index][..2] != hash {
            index = (index + 1) % self.slots.len();
        }
        (index, hash)
    }
}

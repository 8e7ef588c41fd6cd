//! Memory for large replies that is used again. The allocator gives such memory back to the system,
//! which then has to map and clear every page of the next reply.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

/// Smaller ones are no trouble to the allocator, and larger ones too much to keep.
const KEPT_SIZES: std::ops::RangeInclusive<usize> = 64 << 10..=9 << 20;

type Free = Mutex<Vec<Vec<u8>>>;

/// It keeps as many buffers as were in use at one time, until its last clone is dropped.
#[derive(Clone, Default)]
pub struct ReplyBuffers(Arc<Free>);

struct Lent {
    buffer: Vec<u8>,
    owner: Weak<Free>,
}

impl ReplyBuffers {
    /// Returns an empty buffer with room for `length` bytes.
    pub(crate) fn take(&self, length: usize) -> Vec<u8> {
        let kept = KEPT_SIZES.contains(&length).then(|| self.0.lock().pop()).flatten();
        // The margin lets one buffer serve replies of about the same size.
        let new = || Vec::with_capacity(length + length.min(*KEPT_SIZES.end()) / 16);
        kept.filter(|buffer| buffer.capacity() >= length).unwrap_or_else(new)
    }

    /// Gives the unused ones back to the allocator.
    pub fn release(&self) {
        self.0.lock().clear();
    }

    /// The buffer comes back once nothing refers to these bytes any more.
    pub(crate) fn lend(&self, buffer: Vec<u8>) -> Bytes {
        if !KEPT_SIZES.contains(&buffer.len()) {
            return buffer.into();
        }
        Bytes::from_owner(Lent { buffer, owner: Arc::downgrade(&self.0) })
    }
}

impl std::fmt::Debug for ReplyBuffers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ReplyBuffers").field(&self.0.lock().len()).finish()
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(free) = self.owner.upgrade() {
            self.buffer.clear();
            free.lock().push(std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_once_no_slice_of_it_is_left() {
        let buffers = ReplyBuffers::default();
        let mut first = buffers.take(100_000);
        first.resize(100_000, 7);
        let address = first.as_ptr();
        let slice = buffers.lend(first).slice(10..20);
        let second = buffers.take(100_000);
        assert_ne!(second.as_ptr(), address);
        assert_eq!(slice, [7; 10][..]);
        drop(slice);
        let again = buffers.take(101_000);
        assert_eq!((again.as_ptr(), again.len()), (address, 0));
    }
}

//! The records of `__consumer_offsets`, which alone tell when a group last committed.

use ferry_wire::fields::Reader;
use ferry_wire::{Timestamp, WireError};

/// Ferry sets this tag on a position that a mirror has copied.
const MIRRORED_TAG: u32 = 12790;
const FIRST_FLEXIBLE_VERSION: i16 = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct Commit {
    pub group: String,
    pub topic: String,
    pub time: Timestamp,
}

/// Reads an `OffsetCommitKey` and its value. It returns `None` for any other record, and for a
/// mirror's.
pub fn read(key: &[u8], value: &[u8]) -> Result<Option<Commit>, WireError> {
    let mut key = Reader::new(key, false);
    let mut value = Reader::new(value, false);
    if !matches!(key.get::<i16>()?, 0 | 1) {
        return Ok(None);
    }
    let version: i16 = value.get()?;
    value.set_flexible(version >= FIRST_FLEXIBLE_VERSION);
    let _offset: i64 = value.get()?;
    let _leader_epoch: i32 = value.get_if(version >= 3, 0)?;
    let _metadata = value.nullable_string()?;
    let commit = Commit { group: key.get()?, topic: key.get()?, time: value.get()? };
    let mut is_mirrored = false;
    value.tags(|tag, field| {
        is_mirrored = field.get_if(tag == MIRRORED_TAG, is_mirrored)?;
        Ok(())
    })?;
    Ok((!is_mirrored).then_some(commit))
}

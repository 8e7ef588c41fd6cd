//! The types of the records in `__mirror_state`. A key begins with its type, and a value with its
//! version, as in Kafka's own internal topics.

use bytes::Bytes;
use ferry_wire::WireError;
use ferry_wire::fields::{Field, Reader, Writer};

pub(super) const PARTITION_STATE_KEY: i16 = 0;
pub(super) const COMMITS_HEADER_KEY: i16 = 1;
pub(super) const COMMITS_POSITION_KEY: i16 = 2;
pub(super) const COMMITS_RECORD_KEY: i16 = 3;

pub(super) const VALUE_VERSION: i16 = 0;

pub(super) fn versioned(version: i16, body: &impl Field) -> Bytes {
    Writer::new(true).put(&version).put(body).take()
}

pub(super) fn read_value<T: Field>(value: &[u8]) -> Result<T, WireError> {
    let mut value = Reader::new(value, true);
    match value.get::<i16>()? {
        VALUE_VERSION => value.get(),
        version => Err(WireError::malformed(format!(
            "mirror state version {version} is newer than this release"
        ))),
    }
}

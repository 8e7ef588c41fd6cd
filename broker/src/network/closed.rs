//! Why a connection ends.

use std::io;

use ferry_wire::WireError;

use crate::request::RequestError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Closed {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error(
        "a frame of {length} bytes is outside 0 to {key} ({limit}); \
         is the client speaking TLS or HTTP to this port?"
    )]
    Length { length: i32, key: &'static str, limit: usize },
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("{0}")]
    Login(String),
    #[error("it did not log in within connection.login.timeout.ms")]
    SlowLogin,
    #[error("it stalled in the middle of a request or a reply")]
    Stalled,
    #[error("it was slow to send or to read while others waited for queued.max.request.bytes")]
    HoldsMemory,
    #[error("{0} allows no more connections")]
    NoPlace(&'static str),
    #[error("{0}")]
    Request(#[from] RequestError),
}

impl From<WireError> for Closed {
    fn from(error: WireError) -> Self {
        RequestError::from(error).into()
    }
}

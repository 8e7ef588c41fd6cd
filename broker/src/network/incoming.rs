//! Reading a request frame within the memory budget.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferry_metadata::config::keys;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;

use super::NetworkLimits;
use super::closed::Closed;
use super::memory::{Reservation, UNRESERVED_BYTES};
use super::transfer::Transfer;

/// How long a peer may fall silent in the middle of a frame.
const MAX_STALL: Duration = Duration::from_secs(30);
/// A reservation starts at this size, which holds most requests, and doubles as it fills. So a
/// peer has to send bytes to hold memory.
const FIRST_RESERVATION: usize = 2 << 20;
/// This much of a large frame comes before its reservation. With the connection's own buffers, a
/// waiter then holds less than a frame that needs none.
const HEAD_BYTES: usize = UNRESERVED_BYTES / 2;

pub(super) type SocketReader = BufReader<Box<dyn AsyncRead + Send + Unpin>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    /// It has not logged in, and must not be able to hold the memory that others wait for.
    Stranger,
    Client,
    /// It never waits for memory that clients hold.
    Node,
}

/// Returns `None` if the peer has left, or stays idle.
pub(super) async fn next_frame<'a>(
    input: &mut SocketReader,
    limits: &'a NetworkLimits,
    sender: Sender,
) -> Result<Option<(Bytes, Reservation<'a>)>, Closed> {
    match timeout(limits.max_idle, input.fill_buf()).await {
        Err(_) | Ok(Ok([])) => return Ok(None),
        Ok(filled) => filled?,
    };
    let held = AtomicUsize::new(0);
    let mut transfer = Transfer::new(&limits.memory, &held, MAX_STALL);
    let length = transfer.wait(input.read_i32()).await?;
    let (key, limit) = match sender {
        Sender::Stranger => (keys::SASL_SERVER_MAX_RECEIVE_SIZE.name(), limits.max_login_bytes),
        Sender::Client | Sender::Node => {
            (keys::SOCKET_REQUEST_MAX_BYTES.name(), limits.max_request_bytes)
        }
    };
    let size = (usize::try_from(length).ok().filter(|size| *size <= limit))
        .ok_or(Closed::Length { length, key, limit })?;

    let (mut frame, mut reservation) = (Vec::new(), limits.memory.nothing());
    let head = if size > UNRESERVED_BYTES { HEAD_BYTES } else { size };
    fill(input, &mut frame, head, &mut transfer).await?;
    while frame.len() < size {
        let next = size.min(FIRST_RESERVATION.max(2 * frame.len()));
        if sender == Sender::Client {
            reservation.grow(next - held.load(Ordering::Relaxed)).await;
            held.store(next, Ordering::Relaxed);
        }
        fill(input, &mut frame, next, &mut transfer).await?;
    }
    Ok(Some((frame.into(), reservation)))
}

async fn fill(
    input: &mut SocketReader,
    frame: &mut Vec<u8>,
    size: usize,
    transfer: &mut Transfer<'_>,
) -> Result<(), Closed> {
    frame.reserve_exact(size - frame.len());
    while frame.len() < size {
        let mut rest = input.take((size - frame.len()) as u64);
        match transfer.wait(rest.read_buf(frame)).await? {
            0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            count => transfer.note_moved(count),
        }
    }
    Ok(())
}

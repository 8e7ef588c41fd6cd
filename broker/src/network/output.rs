//! Writes a response frame, with its records by `sendfile` where it can.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use ferry_env::blocking;
use ferry_log::FileSlice;
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::time::timeout;

use super::closed::Closed;
use super::transfer::Transfer;
use crate::request::{Outgoing, Part};

/// Records that cannot go by `sendfile` pass through memory, this much at a time if the budget has
/// room.
pub(super) const LARGE_CHUNK_BYTES: usize = 256 * 1024;
/// They pass this much at a time if the budget has no room.
pub(super) const SMALL_CHUNK_BYTES: usize = 32 * 1024;

type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(super) enum Output {
    Plain(Arc<OwnedWriteHalf>),
    /// Every byte passes through memory, as it must for TLS.
    Copied(Writer),
}

impl Output {
    /// Returns how many of the frame's bytes would have to be read from files into memory.
    pub fn bytes_to_copy(&self, frame: &Outgoing) -> usize {
        let copies_all = matches!(self, Self::Copied(_));
        let files = frame.0.iter().filter(|part| matches!(part, Part::File(_)));
        files.filter(|part| copies_all || !part.is_worth_sendfile()).map(Part::len).sum()
    }

    pub async fn send(
        &mut self,
        frame: Outgoing,
        chunk_bytes: usize,
        transfer: &mut Transfer<'_>,
    ) -> Result<(), Closed> {
        match self {
            Self::Plain(socket) => send_plain(frame, socket, chunk_bytes, transfer).await,
            Self::Copied(stream) => send_copied(frame, stream, chunk_bytes, transfer).await,
        }
    }

    pub async fn close(self) {
        if let Self::Copied(mut stream) = self {
            // This is only a courtesy, which tells the peer that nothing was cut off.
            drop(timeout(Duration::from_secs(1), stream.shutdown()).await);
        }
    }
}

async fn send_copied(
    mut frame: Outgoing,
    stream: &mut Writer,
    chunk_bytes: usize,
    transfer: &mut Transfer<'_>,
) -> Result<(), Closed> {
    while !frame.0.is_empty() {
        let gathered;
        if frame.reads_files() {
            (gathered, frame) =
                blocking(move || (frame.gather(chunk_bytes, |_| false), frame)).await;
        } else {
            gathered = frame.gather(chunk_bytes, |_| false);
        }
        let mut chunk = gathered?;
        while !chunk.is_empty() {
            match transfer.wait(stream.write_buf(&mut chunk)).await? {
                0 => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                count => transfer.note_moved(count),
            }
        }
    }
    transfer.wait(stream.flush()).await
}

async fn send_plain(
    mut frame: Outgoing,
    output: &Arc<OwnedWriteHalf>,
    chunk_bytes: usize,
    transfer: &mut Transfer<'_>,
) -> Result<(), Closed> {
    loop {
        transfer.wait(output.writable()).await?;
        let unsent = frame.len();
        let outcome;
        if frame.reads_files() {
            // The socket never blocks, but a file that is not in the page cache does.
            let output = output.clone();
            let send = move || (send_what_fits(&mut frame, (*output).as_ref(), chunk_bytes), frame);
            (outcome, frame) = blocking(send).await;
        } else {
            outcome = send_what_fits(&mut frame, (**output).as_ref(), chunk_bytes);
        }
        match outcome {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                transfer.note_moved(unsent - frame.len())
            }
            done => return Ok(done?),
        }
    }
}

fn send_what_fits(frame: &mut Outgoing, socket: &TcpStream, chunk_bytes: usize) -> io::Result<()> {
    while let Some(part) = frame.0.front_mut() {
        match part {
            _ if part.len() == 0 => drop(frame.0.pop_front()),
            Part::Bytes(bytes) => bytes.advance(socket.try_write(bytes)?),
            Part::File(slice) if slice.length < Part::MIN_ZERO_COPY_BYTES => {
                let chunk = frame.gather(chunk_bytes, Part::is_worth_sendfile)?;
                frame.0.push_front(Part::Bytes(chunk));
            }
            Part::File(slice) => {
                let sent = socket.try_io(Interest::WRITABLE, || send_file(socket, slice))?;
                if sent == 0 {
                    return Err(io::Error::other("the log was truncated while it was being sent"));
                }
                slice.position += sent as u64;
                slice.length -= sent;
            }
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn send_file(socket: &TcpStream, slice: &FileSlice) -> io::Result<usize> {
    let mut position = slice.position;
    Ok(rustix::fs::sendfile(socket, slice.open()?, Some(&mut position), slice.length)?)
}

#[cfg(not(target_os = "linux"))]
fn send_file(socket: &TcpStream, slice: &FileSlice) -> io::Result<usize> {
    use std::os::unix::fs::FileExt;

    let mut chunk = vec![0; slice.length.min(256 * 1024)];
    let read = slice.open()?.read_at(&mut chunk, slice.position)?;
    Ok(rustix::io::write(socket, &chunk[..read])?)
}

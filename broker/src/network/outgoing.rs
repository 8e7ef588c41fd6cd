//! A response frame whose record data stays in the log's files until the peer takes it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use ferry_log::FileSlice;
use tokio::io::{AsyncWriteExt, Interest, WriteHalf};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::connection::Closed;
use super::transfer::Transfer;
use crate::node::blocking;

/// Records that cannot go by `sendfile` pass through memory, this much at a time if the budget
/// has room,
pub(super) const LARGE_CHUNK_BYTES: usize = 256 * 1024;
/// and otherwise this much.
pub(super) const SMALL_CHUNK_BYTES: usize = 32 * 1024;

pub(super) enum Output {
    Plain(Arc<OwnedWriteHalf>),
    Tls(WriteHalf<TlsStream<TcpStream>>),
}

impl Output {
    /// How many of the frame's bytes would have to be read from files into memory.
    pub fn bytes_to_copy(&self, frame: &Outgoing) -> usize {
        let is_tls = matches!(self, Self::Tls(_));
        let files = frame.0.iter().filter(|part| matches!(part, Part::File(_)));
        files.filter(|part| is_tls || !part.is_worth_sendfile()).map(Part::len).sum()
    }

    pub async fn send(
        &mut self,
        frame: Outgoing,
        chunk_bytes: usize,
        transfer: &mut Transfer<'_>,
    ) -> Result<(), Closed> {
        match self {
            Self::Plain(socket) => frame.send_plain(socket, chunk_bytes, transfer).await,
            Self::Tls(stream) => frame.send_encrypted(stream, chunk_bytes, transfer).await,
        }
    }

    pub async fn close(self) {
        if let Self::Tls(mut stream) = self {
            // Only a courtesy, which tells the peer that nothing was cut off.
            drop(timeout(Duration::from_secs(1), stream.shutdown()).await);
        }
    }
}

#[derive(Debug)]
pub(crate) enum Part {
    Bytes(Bytes),
    File(FileSlice),
}

impl Part {
    /// Below this, a copy costs less than a call of its own to `sendfile`.
    pub const MIN_ZERO_COPY_BYTES: usize = 16 * 1024;

    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::File(slice) => slice.length,
        }
    }

    fn is_worth_sendfile(&self) -> bool {
        matches!(self, Self::File(slice) if slice.length >= Self::MIN_ZERO_COPY_BYTES)
    }

    /// Takes up to `most` bytes off its front. Blocks on a file.
    fn take(&mut self, most: usize) -> io::Result<Bytes> {
        let length = self.len().min(most);
        match self {
            Self::Bytes(bytes) => Ok(bytes.split_to(length)),
            Self::File(slice) => {
                let mut head = slice.clone();
                head.length = length;
                slice.position += length as u64;
                slice.length -= length;
                head.read()
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Outgoing(VecDeque<Part>);

impl From<Bytes> for Outgoing {
    fn from(frame: Bytes) -> Self {
        Self([Part::Bytes(frame)].into())
    }
}

impl From<Vec<Part>> for Outgoing {
    fn from(parts: Vec<Part>) -> Self {
        Self(parts.into())
    }
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.0.iter().map(Part::len).sum()
    }

    /// The memory that it takes until it is sent.
    pub fn memory(&self) -> usize {
        let in_memory = self.0.iter().filter(|part| matches!(part, Part::Bytes(_)));
        in_memory.map(Part::len).sum::<usize>() + self.0.capacity() * size_of::<Part>()
    }

    /// `None` if it is in several parts.
    pub fn into_bytes(mut self) -> Option<Bytes> {
        match (self.0.pop_front(), self.0.is_empty()) {
            (Some(Part::Bytes(bytes)), true) => Some(bytes),
            _ => None,
        }
    }

    fn reads_files(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::File(_)))
    }

    /// Takes up to `most` bytes off the front, as far as the first part that is to stay. Blocks.
    fn gather(&mut self, most: usize, stays: fn(&Part) -> bool) -> io::Result<Bytes> {
        let (mut pieces, mut room) = (Vec::new(), most);
        while let Some(part) = self.0.front_mut().filter(|part| room > 0 && !stays(part)) {
            let piece = part.take(room)?;
            room -= piece.len();
            pieces.push(piece);
            if part.len() == 0 {
                self.0.pop_front();
            }
        }
        Ok(if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() })
    }

    async fn send_encrypted(
        mut self,
        stream: &mut WriteHalf<TlsStream<TcpStream>>,
        chunk_bytes: usize,
        transfer: &mut Transfer<'_>,
    ) -> Result<(), Closed> {
        while !self.0.is_empty() {
            let gathered;
            if self.reads_files() {
                (gathered, self) =
                    blocking(move || (self.gather(chunk_bytes, |_| false), self)).await;
            } else {
                gathered = self.gather(chunk_bytes, |_| false);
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
        mut self,
        output: &Arc<OwnedWriteHalf>,
        chunk_bytes: usize,
        transfer: &mut Transfer<'_>,
    ) -> Result<(), Closed> {
        loop {
            transfer.wait(output.writable()).await?;
            let unsent = self.len();
            let outcome;
            if self.reads_files() {
                // The socket never blocks, but a file that is not in the page cache does.
                let output = output.clone();
                let send = move || (self.send_what_fits((*output).as_ref(), chunk_bytes), self);
                (outcome, self) = blocking(send).await;
            } else {
                outcome = self.send_what_fits((**output).as_ref(), chunk_bytes);
            }
            match outcome {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    transfer.note_moved(unsent - self.len())
                }
                done => return Ok(done?),
            }
        }
    }

    fn send_what_fits(&mut self, socket: &TcpStream, chunk_bytes: usize) -> io::Result<()> {
        while let Some(part) = self.0.front_mut() {
            match part {
                _ if part.len() == 0 => drop(self.0.pop_front()),
                Part::Bytes(bytes) => bytes.advance(socket.try_write(bytes)?),
                Part::File(slice) if slice.length < Part::MIN_ZERO_COPY_BYTES => {
                    let chunk = self.gather(chunk_bytes, Part::is_worth_sendfile)?;
                    self.0.push_front(Part::Bytes(chunk));
                }
                Part::File(slice) => {
                    let sent = socket.try_io(Interest::WRITABLE, || send_file(socket, slice))?;
                    if sent == 0 {
                        return Err(io::Error::other(
                            "the log was truncated while it was being sent",
                        ));
                    }
                    slice.position += sent as u64;
                    slice.length -= sent;
                }
            }
        }
        Ok(())
    }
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

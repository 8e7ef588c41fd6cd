//! A response frame whose record data stays in the log's files until the kernel sends it.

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

use crate::node::blocking;

/// Records pass through memory to be encrypted, this much at a time.
const TLS_CHUNK_BYTES: usize = 256 * 1024;

pub(super) enum Output {
    Plain(Arc<OwnedWriteHalf>),
    Tls(WriteHalf<TlsStream<TcpStream>>),
}

impl Output {
    /// Gives up on a peer that takes nothing for `max_stall`.
    pub async fn send(&mut self, frame: Outgoing, max_stall: Duration) -> io::Result<()> {
        let stream = match self {
            Self::Plain(socket) => return frame.send(socket, max_stall).await,
            Self::Tls(stream) => stream,
        };
        for mut part in frame.0 {
            while part.len() > 0 {
                let length = part.len().min(TLS_CHUNK_BYTES);
                let chunk = match &mut part {
                    Part::Bytes(bytes) => bytes.split_to(length),
                    Part::File(slice) => {
                        let mut head = slice.clone();
                        head.length = length;
                        slice.position += length as u64;
                        slice.length -= length;
                        blocking(move || head.read()).await?
                    }
                };
                timeout(max_stall, stream.write_all(&chunk)).await??;
            }
        }
        timeout(max_stall, stream.flush()).await?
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
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::File(slice) => slice.length,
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

    /// `None` if it is in several parts.
    pub fn into_bytes(mut self) -> Option<Bytes> {
        match (self.0.pop_front(), self.0.is_empty()) {
            (Some(Part::Bytes(bytes)), true) => Some(bytes),
            _ => None,
        }
    }

    async fn send(mut self, output: &Arc<OwnedWriteHalf>, max_stall: Duration) -> io::Result<()> {
        let reads_files = self.0.iter().any(|part| matches!(part, Part::File(_)));
        loop {
            timeout(max_stall, output.writable()).await??;
            let sent;
            if reads_files {
                // The socket never blocks, but a file that is not in the page cache does.
                let output = output.clone();
                (sent, self) =
                    blocking(move || (self.send_what_fits((*output).as_ref()), self)).await;
            } else {
                sent = self.send_what_fits((**output).as_ref());
            }
            match sent {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) => {}
                done => return done,
            }
        }
    }

    fn send_what_fits(&mut self, socket: &TcpStream) -> io::Result<()> {
        while let Some(part) = self.0.front_mut() {
            match part {
                _ if part.len() == 0 => drop(self.0.pop_front()),
                Part::Bytes(bytes) => bytes.advance(socket.try_write(bytes)?),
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

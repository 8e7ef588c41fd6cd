//! A response frame whose record data stays in the log's files until the peer takes it.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use ferry_log::FileSlice;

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

    pub fn is_worth_sendfile(&self) -> bool {
        matches!(self, Self::File(slice) if slice.length >= Self::MIN_ZERO_COPY_BYTES)
    }

    /// Takes up to `most` bytes off its front. It blocks on a file.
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
pub(crate) struct Outgoing(pub VecDeque<Part>);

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

    /// Returns `None` if it is in several parts.
    pub fn into_bytes(mut self) -> Option<Bytes> {
        match (self.0.pop_front(), self.0.is_empty()) {
            (Some(Part::Bytes(bytes)), true) => Some(bytes),
            _ => None,
        }
    }

    pub fn reads_files(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::File(_)))
    }

    /// Takes up to `most` bytes off the front, as far as the first part that is to stay. It blocks
    /// the thread.
    pub fn gather(&mut self, most: usize, stays: fn(&Part) -> bool) -> io::Result<Bytes> {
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
}

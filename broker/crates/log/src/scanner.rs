//! Walks the batches of a segment's file through one buffer.

use std::ops::Range;

use ferry_wire::Offset;
use ferry_wire::batch::{Batch, BatchError, BatchHeader, HEADER_SIZE};

use crate::cache::CachedFile;
use crate::error::{LogError, Result};

/// This covers the stretch between two entries of an offset index.
pub(crate) const SHORT_READS: usize = 8 << 10;
pub(crate) const LONG_READS: usize = 256 << 10;

pub(crate) struct Scanner<'a> {
    file: &'a CachedFile,
    /// What is yet to be walked.
    rest: Range<u64>,
    read_size: usize,
    buffer: Vec<u8>,
    /// The part of the file that `buffer` holds.
    buffered: Range<u64>,
    /// Where the last batch ended. No checksum covers a base offset, so this is the check on it.
    floor: Option<Offset>,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a CachedFile, bytes: Range<u64>, read_size: usize) -> Self {
        Self {
            file,
            rest: bytes,
            read_size,
            buffer: Vec::new(),
            buffered: 0..0,
            floor: Some(Offset(0)),
        }
    }

    /// Leaves the order of the offsets for the caller to check.
    pub fn in_any_order(self) -> Self {
        Self { floor: None, ..self }
    }

    pub fn not_before(self, floor: Offset) -> Self {
        Self { floor: Some(floor), ..self }
    }

    fn pass(&mut self, size: u64, end: Offset) {
        self.rest.start += size;
        self.floor = self.floor.and(Some(end));
    }

    fn size_and_end(&mut self) -> Result<Option<(u64, Offset)>> {
        Ok(self.peek()?.map(|header| (header.size() as u64, header.next_offset())))
    }

    /// Returns where the next batch starts.
    pub fn position(&self) -> u64 {
        self.rest.start
    }

    /// Returns the next batch's header, without moving on.
    pub fn peek(&mut self) -> Result<Option<BatchHeader<'_>>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let left = self.rest.end - self.rest.start;
        let header = self.fill(left.min(HEADER_SIZE as u64))?;
        match BatchHeader::parse(&self.buffer[header]) {
            Ok(header) if Some(header.base_offset()) < self.floor => {
                let cause = format!("offset {} is out of place", header.base_offset());
                Err(damaged(self.file, self.rest.start, BatchError::Corrupt(cause)))
            }
            Ok(header) if header.size() as u64 <= left => Ok(Some(header)),
            Ok(_) => Err(damaged(self.file, self.rest.start, BatchError::Truncated)),
            Err(cause) => Err(damaged(self.file, self.rest.start, cause)),
        }
    }

    /// Moves past the next batch, reading no more of it than its header.
    pub fn next_header(&mut self) -> Result<Option<BatchHeader<'_>>> {
        let Some((size, end)) = self.size_and_end()? else { return Ok(None) };
        let header = self.fill(HEADER_SIZE as u64)?;
        self.pass(size, end);
        Ok(Some(BatchHeader::parse(&self.buffer[header])?))
    }

    /// Moves past the next batch, and checks its checksum.
    pub fn next_batch(&mut self) -> Result<Option<Batch<'_>>> {
        let Some((size, end)) = self.size_and_end()? else { return Ok(None) };
        let bytes = self.fill(size)?;
        let checked = Batch::parse(&self.buffer[bytes.clone()])?.verify_crc();
        checked.map_err(|cause| damaged(self.file, self.rest.start, cause))?;
        self.pass(size, end);
        Ok(Some(Batch::parse(&self.buffer[bytes])?))
    }

    /// Moves to the first batch that fails `skip`, or to the end.
    pub fn skip_while(&mut self, mut skip: impl FnMut(&BatchHeader<'_>) -> bool) -> Result<()> {
        while let Some(header) = self.peek()?.filter(&mut skip) {
            let (size, end) = (header.size() as u64, header.next_offset());
            self.pass(size, end);
        }
        Ok(())
    }

    /// Returns where in the buffer the next `length` bytes are, after reading them if need be.
    fn fill(&mut self, length: u64) -> Result<Range<usize>> {
        let position = self.rest.start;
        if position + length > self.buffered.end {
            let size = length.max(self.read_size as u64).min(self.rest.end - position);
            if self.buffer.len() < size as usize {
                self.buffer = vec![0; size as usize];
            }
            self.buffered = 0..0;
            self.file.read_at(position, &mut self.buffer[..size as usize])?;
            self.buffered = position..position + size;
        }
        let start = (position - self.buffered.start) as usize;
        Ok(start..start + length as usize)
    }
}

/// Makes the error for damage, and makes the file a suspect, so that whoever meets damage sets off
/// its repair.
pub(crate) fn damaged(file: &CachedFile, position: u64, cause: BatchError) -> LogError {
    file.suspect();
    LogError::Damaged { path: file.path().to_path_buf(), position, cause }
}

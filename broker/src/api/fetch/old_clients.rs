//! What clients of Fetch before version 11 cannot be sent. It is found from the batches' headers,
//! so that the records can stay in their file.

use std::io;

use bytes::Bytes;
use ferry_log::FileSlice;
use ferry_wire::batch::{Batch, BatchHeader, Compression, Control};

/// Headers are read this much at a time.
const WINDOW_BYTES: usize = 16 * 1024;
/// This much of each batch is looked at, which is more than a header or a whole marker.
const MARKER_BYTES: usize = 1024;
/// The rest is left for the next fetch, since each stretch takes memory.
const MAX_STRETCHES: usize = 64;

#[derive(Default)]
pub(super) struct Screened {
    /// The stretches of the slice that may be sent, in order.
    pub shown: Vec<FileSlice>,
    pub has_zstd: bool,
    /// Whether `shown` stops short of the slice's end.
    pub is_cut: bool,
}

/// With `hides`, leaves out empty batches and MIRROR_PID_RESET. It blocks the thread.
pub(super) fn screen(slice: &FileSlice, hides: bool) -> io::Result<Screened> {
    let mut screened = Screened::default();
    let (mut window, mut window_at, mut at) = (Bytes::new(), 0, 0);
    while at < slice.length {
        let left = slice.length - at;
        let wanted = left.min(MARKER_BYTES);
        if at + wanted > window_at + window.len() {
            window = stretch(slice, at, left.min(WINDOW_BYTES)).read()?;
            window_at = at;
        }
        let bytes = &window[at - window_at..];
        // Damage is the client's to notice.
        let header = BatchHeader::parse(bytes).ok().filter(|header| header.size() <= left);
        let size = header.map_or(left, |header| header.size());
        let is_hidden = hides
            && (header.is_some_and(|header| header.record_count() <= 0)
                || Batch::parse(bytes)
                    .is_ok_and(|it| it.control() == Some(Control::MirrorPidReset)));
        if !is_hidden {
            let is_full = screened.shown.len() == MAX_STRETCHES;
            match screened.shown.last_mut() {
                Some(last) if last.position + last.length as u64 == slice.position + at as u64 => {
                    last.length += size;
                }
                _ if is_full => return Ok(Screened { is_cut: true, ..screened }),
                _ => screened.shown.push(stretch(slice, at, size)),
            }
            screened.has_zstd |= header.is_some_and(|it| it.compression() == Compression::Zstd);
        }
        at += size;
    }
    Ok(screened)
}

fn stretch(slice: &FileSlice, at: usize, length: usize) -> FileSlice {
    let mut stretch = slice.clone();
    stretch.position += at as u64;
    stretch.length = length;
    stretch
}

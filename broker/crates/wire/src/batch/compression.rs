//! The five codecs, framed as Kafka's clients frame them.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use bytes::BufMut;
use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::BatchError;

/// The usual bound on one batch's decompressed records: 256 times the default size of a batch.
pub const DECOMPRESSION_CEILING: usize = 256 << 20;

/// Java's snappy library opens its stream with a name and two version numbers.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_NAME_SIZE: usize = 8;
const XERIAL_BLOCK_SIZE: usize = 32 << 10;

/// Snappy's densest element turns 3 bytes into 64.
const SNAPPY_MAX_EXPANSION: usize = 22;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    #[inline]
    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// Returns the name that a producer's `compression.type` has for it.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// Uncompressed input is borrowed, and so is not held to `ceiling`.
    pub fn decompress(self, input: &[u8], ceiling: usize) -> Result<Cow<'_, [u8]>, BatchError> {
        let output = match self {
            Self::None => return Ok(Cow::Borrowed(input)),
            Self::Gzip => read_bounded(flate2::bufread::MultiGzDecoder::new(input), ceiling),
            Self::Snappy => decompress_snappy(input, ceiling),
            Self::Lz4 => decompress_lz4(input, ceiling),
            Self::Zstd => zstd::Decoder::with_buffer(input).and_then(|z| read_bounded(z, ceiling)),
        };
        output.map(Cow::Owned).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => BatchError::TooLarge { ceiling },
            _ => BatchError::corrupt(format!("its {} data is invalid: {error}", self.name())),
        })
    }

    /// Appends to `out`. Only gzip and zstd have levels.
    pub(super) fn compress(self, input: &[u8], level: Option<i32>, out: &mut Vec<u8>) {
        let mut compress = || -> io::Result<()> {
            match self {
                Self::None => out.write_all(input),
                Self::Gzip => {
                    let level = level.and_then(|level| u32::try_from(level).ok());
                    let level = flate2::Compression::new(level.unwrap_or(6).min(9));
                    let mut encoder = flate2::write::GzEncoder::new(&mut *out, level);
                    encoder.write_all(input)?;
                    encoder.try_finish()
                }
                Self::Snappy => {
                    out.put_slice(XERIAL_HEADER);
                    let mut encoder = snap::raw::Encoder::new();
                    for block in input.chunks(XERIAL_BLOCK_SIZE) {
                        let block = encoder.compress_vec(block)?;
                        out.put_u32(block.len() as u32);
                        out.put_slice(&block);
                    }
                    Ok(())
                }
                Self::Lz4 => {
                    let frame = FrameInfo::new()
                        .block_size(BlockSize::Max64KB)
                        .block_mode(BlockMode::Independent);
                    let mut encoder = FrameEncoder::with_frame_info(frame, &mut *out);
                    encoder.write_all(input)?;
                    Ok(encoder.try_finish()?)
                }
                Self::Zstd => out.write_all(&zstd::bulk::compress(input, level.unwrap_or(3))?),
            }
        };
        compress().expect("compressing into memory cannot fail");
    }
}

fn read_bounded(input: impl Read, ceiling: usize) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    input.take((ceiling as u64).saturating_add(1)).read_to_end(&mut output)?;
    if output.len() > ceiling { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(output) }
}

/// Java sends a stream of blocks, and librdkafka one bare block.
fn decompress_snappy(mut input: &[u8], ceiling: usize) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    let mut add_block = |block: &[u8]| {
        let (start, size) = (output.len(), snap::raw::decompress_len(block)?);
        if size > block.len().saturating_mul(SNAPPY_MAX_EXPANSION) {
            return Err(io::Error::other("a block declares an impossible size"));
        }
        if size > ceiling - start {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        output.resize(start + size, 0);
        snap::raw::Decoder::new().decompress(block, &mut output[start..])?;
        Ok(())
    };
    let name = &XERIAL_HEADER[..XERIAL_NAME_SIZE];
    if !input.starts_with(name) {
        add_block(input)?;
        return Ok(output);
    }
    let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
    while !input.is_empty() {
        if input.starts_with(name) {
            input = input.get(XERIAL_HEADER.len()..).ok_or_else(cut_short)?;
            continue;
        }
        let (size, rest) = input.split_first_chunk().ok_or_else(cut_short)?;
        let size = u32::from_be_bytes(*size) as usize;
        let (block, rest) = rest.split_at_checked(size).ok_or_else(cut_short)?;
        add_block(block)?;
        input = rest;
    }
    Ok(output)
}

/// Refuses what Java consumers cannot read, since one such batch would stop them for good.
fn decompress_lz4(input: &[u8], ceiling: usize) -> io::Result<Vec<u8>> {
    const INDEPENDENT_BLOCKS: u8 = 0x20;
    match input {
        [0x04, 0x22, 0x4d, 0x18, flags, ..] if flags & INDEPENDENT_BLOCKS != 0 => {
            read_bounded(FrameDecoder::new(input.chain(MissingEndMark)), ceiling)
        }
        _ => Err(io::Error::other("it is not a frame of independent blocks")),
    }
}

/// Follows the input, because the decoder takes a plain end of input for the end of the frame.
struct MissingEndMark;

impl Read for MissingEndMark {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("the frame has no end mark"))
    }
}

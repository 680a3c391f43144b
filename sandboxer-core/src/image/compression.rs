//! The ways in which a layer may be compressed. Registries mislabel those, so its first bytes decide.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use sha2::{Digest as _, Sha256};

use super::saved::archive::is_compressed;
use super::{Digest, damaged};
use crate::model::format_size;
use crate::{Error, ErrorCode, Result};

const BUFFER: usize = 256 << 10;

/// Gives `take` the plain contents of a file, piece by piece. Returns their digest and their length.
pub fn expand(
    path: &Path,
    max_bytes: u64,
    unwanted: &AtomicBool,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<(Digest, u64)> {
    let failed = |error: io::Error| match error.raw_os_error() {
        Some(_) => Error::os("cannot expand a layer", error),
        None => damaged(format_args!("a layer cannot be expanded: {error}")),
    };
    let mut reader = open(path).map_err(failed)?;
    let mut buffer = vec![0; BUFFER];
    let mut hasher = Sha256::new();
    let mut total = 0;
    loop {
        let length = reader.read(&mut buffer).map_err(failed)?;
        total += length as u64;
        if length == 0 {
            return Ok((hasher.into(), total));
        } else if total > max_bytes {
            return Err(too_large(max_bytes));
        } else if unwanted.load(Ordering::Relaxed) {
            return Err(sandboxer_guest::error::Fault::cancelled().into());
        }
        hasher.update(&buffer[..length]);
        take(&buffer[..length]).map_err(failed)?;
    }
}

pub fn too_large(max_bytes: u64) -> Error {
    let entries = super::LIMIT.entries;
    let message = format!(
        "the image expands past its limit of {} and {entries} files",
        format_size(max_bytes)
    );
    Error::new(ErrorCode::TooLarge, message)
        .with_hint("raise `max_bytes` (`--max-bytes`) if you trust it")
}

/// The plain contents of a file that is compressed in any of the ways that `ADD` knows.
pub fn open_archive(file: File) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(BUFFER, file);
    Ok(match file.fill_buf()? {
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
        _ => decode(file)?,
    })
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    decode(BufReader::with_capacity(BUFFER, File::open(path)?))
}

fn decode(mut file: BufReader<File>) -> io::Result<Box<dyn Read>> {
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd { source: file, decoder: FrameDecoder::new() })
        }
        start if is_compressed(start) => {
            return Err(io::Error::other("it is compressed with neither gzip nor zstd"));
        }
        _ => Box::new(file),
    })
}

/// The library reads one frame. A `zstd:chunked` layer has many, and some that are to be skipped.
struct Zstd<R> {
    source: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            if !self.decoder.is_finished() {
                let some = BlockDecodingStrategy::UptoBytes(buffer.len());
                self.decoder.decode_blocks(&mut self.source, some).map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match self.decoder.reset(&mut self.source) {
                    Err(FrameDecoderError::ReadFrameHeaderError(
                        ReadFrameHeaderError::SkipFrame { length, .. },
                    )) => {
                        io::copy(&mut (&mut self.source).take(length.into()), &mut io::sink())?;
                    }
                    started => started.map_err(io::Error::other)?,
                }
            }
        }
        self.decoder.read(buffer)
    }
}

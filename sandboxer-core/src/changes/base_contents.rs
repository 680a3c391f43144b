//! The file contents in a diff's base. Each is held against its checksum when it is read, so a diff
//! pays only for the files that it looks at.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::Crc;
use sandboxer_guest::tree::bundle::{Blob, Writer};
use serde::{Deserialize, Serialize};

use super::version::{Version, Versioner};
use crate::{Error, ErrorCode, Result};

/// Set in the offset of a blob that lies in [`BaseContents::synced`].
pub const SYNCED: u64 = 1 << 62;
const CHUNK: u64 = 256 << 10;

/// The offset and the CRC-32 of each blob that is not empty, in the order of the offsets.
#[derive(Default, Serialize, Deserialize)]
pub struct Checksums(Vec<(u64, u32)>);

impl Checksums {
    pub fn add(&mut self, blob: Blob, checksum: u32) {
        // An empty blob shares its offset with the next one.
        if blob.length > 0 {
            self.0.push((blob.offset, checksum));
        }
    }

    fn get(&self, blob: Blob) -> Option<u32> {
        let found = self.0.binary_search_by_key(&blob.offset, |(offset, _)| *offset).ok()?;
        (blob.length > 0).then_some(self.0[found].1)
    }
}

pub struct BaseContents {
    pub path: PathBuf,
    pub file: File,
    /// Empty for a base that was written without them.
    pub checksums: Checksums,
    /// The contents that syncs have brought since.
    pub synced: Option<Box<Self>>,
}

impl BaseContents {
    /// Fails with `state_corrupt` if `blob` was stored with another checksum.
    pub fn verify(&self, blob: Blob, checksum: u32) -> Result<()> {
        let (holder, offset) = self.locate(blob.offset);
        if holder.checksums.get(Blob { offset, ..blob }).is_some_and(|stored| stored != checksum) {
            return Err(unreadable(&holder.path, damaged()));
        }
        Ok(())
    }

    pub fn version(&self, blob: Blob) -> Result<Version> {
        let mut versioner = Versioner::default();
        self.read(blob, |chunk| versioner.update(chunk))?;
        Ok(versioner.finish(blob.kind))
    }

    /// Passes `blob` to `take` in chunks, and then verifies it.
    pub fn read(&self, blob: Blob, mut take: impl FnMut(&[u8])) -> Result<()> {
        let checksum = self.scan(blob, |chunk| {
            take(chunk);
            Ok(())
        });
        self.verify(blob, checksum.map_err(|error| unreadable(&self.path, error))?)
    }

    /// Appends `blob` to another bundle. Returns its place there, and a checksum for [`Self::verify`].
    pub fn copy_unverified(&self, blob: Blob, to: &mut Writer) -> io::Result<(Blob, u32)> {
        let offset = to.end();
        let checksum = self.scan(blob, |chunk| to.append(chunk))?;
        Ok((Blob { offset, ..blob }, checksum))
    }

    pub fn read_unverified(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (holder, offset) = self.locate(offset);
        holder.file.read_exact_at(buffer, offset)
    }

    /// The bundle that `offset` is in, and the offset there.
    fn locate(&self, offset: u64) -> (&Self, u64) {
        match &self.synced {
            Some(synced) if offset & SYNCED != 0 => (synced, offset & !SYNCED),
            _ => (self, offset),
        }
    }

    fn scan(&self, blob: Blob, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<u32> {
        let (holder, offset) = self.locate(blob.offset);
        let mut reader = Blob { offset, ..blob }.reader(&holder.file);
        let mut chunk = vec![0; blob.length.min(CHUNK) as usize];
        let mut crc = Crc::new();
        while let length @ 1.. = reader.read(&mut chunk)? {
            crc.update(&chunk[..length]);
            take(&chunk[..length])?;
        }
        Ok(crc.sum())
    }
}

pub fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is damaged")
}

/// The error for a failure to read the base at `path`.
pub fn unreadable(path: &Path, error: io::Error) -> Error {
    let action = format!("cannot read the diff's base {path:?}");
    let code = match error.kind() {
        io::ErrorKind::InvalidData => ErrorCode::StateCorrupt,
        io::ErrorKind::Unsupported => ErrorCode::StateTooNew,
        _ => return Error::os(format_args!("{action}"), error),
    };
    Error::new(code, format!("{action}: {error}"))
}

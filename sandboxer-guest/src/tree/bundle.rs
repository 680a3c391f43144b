//! The contents of many files in one, with an index at its end. It holds a diff, a diff's base, or
//! the files that a write to the host has replaced.
//!
//! After the contents come the index in postcard, its offset (8 bytes, big-endian) and [`MAGIC`].

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::inventory::Kind;
use super::is_hole;

/// The end of every bundle. Its last byte is the version of the format. The index of a later version
/// goes on where that of the one before ends.
pub const MAGIC: &[u8; 8] = b"sbxbndl\x02";

const BUFFER: usize = 256 << 10;

/// The largest index, above what the limits on paths allow. A bundle may come from another machine.
pub const MAX_INDEX: u64 = 2 << 30;
/// A shorter write is gathered in the buffer.
const MIN_WRITE: usize = 64 << 10;

/// A file's contents, or a link's target, in a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Blob {
    pub kind: Kind,
    pub offset: u64,
    pub length: u64,
}

impl Blob {
    /// Reads the blob from `bundle`, whose position is left alone.
    pub fn reader(self, bundle: &File) -> impl Read {
        Section { bundle, offset: self.offset }.take(self.length)
    }

    /// Fills an empty file with the blob, and leaves holes for long runs of zeros.
    pub fn write_to(self, bundle: &File, file: &File) -> io::Result<()> {
        let mut reader = self.reader(bundle);
        let mut chunk = vec![0; MIN_WRITE.min(self.length as usize)];
        let mut offset = 0;
        while let length @ 1.. = reader.read(&mut chunk)? {
            if !is_hole(&chunk[..length]) {
                file.write_all_at(&chunk[..length], offset)?;
            }
            offset += length as u64;
        }
        file.set_len(offset)
    }

    /// Reads the whole blob into memory.
    pub fn read(self, bundle: &File) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader(bundle).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

struct Section<'a> {
    bundle: &'a File,
    offset: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bundle.read_at(buffer, self.offset).inspect(|length| self.offset += *length as u64)
    }
}

/// A bundle in the making.
pub struct Writer {
    file: File,
    flushed: u64,
    buffer: Vec<u8>,
}

impl Writer {
    /// `file` is empty, and open to read and write.
    pub fn new(file: File) -> Self {
        Self { file, flushed: 0, buffer: Vec::new() }
    }

    /// Where the next byte goes.
    pub fn end(&self) -> u64 {
        self.flushed + self.buffer.len() as u64
    }

    /// Adds to the contents.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < MIN_WRITE {
            self.buffer.extend_from_slice(bytes);
            return if self.buffer.len() < BUFFER { Ok(()) } else { self.file().map(drop) };
        }
        if is_hole(bytes) {
            return self.skip(bytes.len() as u64);
        }
        let end = self.end();
        self.file()?.write_all_at(bytes, end)?;
        self.flushed += bytes.len() as u64;
        Ok(())
    }

    /// Adds zeros that take no room.
    pub fn skip(&mut self, length: u64) -> io::Result<()> {
        let end = self.end().saturating_add(length);
        self.file()?.set_len(end)?;
        self.flushed = end;
        Ok(())
    }

    /// Adds a blob of another bundle.
    pub fn copy(&mut self, blob: Blob, from: &File) -> io::Result<Blob> {
        let offset = self.end();
        let mut reader = blob.reader(from);
        let mut chunk = vec![0; BUFFER.min(blob.length as usize)];
        while let length @ 1.. = reader.read(&mut chunk)? {
            self.append(&chunk[..length])?;
        }
        Ok(Blob { offset, ..blob })
    }

    /// Takes back all from `offset` on.
    pub fn rewind(&mut self, offset: u64) -> io::Result<()> {
        self.buffer.truncate(offset.saturating_sub(self.flushed) as usize);
        if offset < self.flushed {
            self.flushed = offset;
            self.file.set_len(offset)?;
        }
        Ok(())
    }

    /// The file, with all that has been added.
    pub fn file(&mut self) -> io::Result<&File> {
        self.file.write_all_at(&self.buffer, self.flushed)?;
        self.flushed = self.end();
        self.buffer.clear();
        Ok(&self.file)
    }

    /// Completes the bundle with its index.
    pub fn seal(mut self, index: &impl Serialize) -> io::Result<File> {
        let offset = self.end();
        postcard::to_io(index, &mut self.buffer).map_err(io::Error::other)?;
        self.buffer.extend(offset.to_be_bytes().iter().chain(MAGIC));
        self.file()?;
        Ok(self.file)
    }
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is damaged")
}

/// The index of a complete bundle. The error is `Unsupported` for one of a later version.
pub fn index<T: DeserializeOwned>(bundle: &File) -> io::Result<T> {
    decode(&index_bytes(bundle)?).map(|(index, _)| index)
}

/// The value at the start of `bytes`, and what follows it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    postcard::take_from_bytes(bytes).map_err(|_| damaged())
}

/// The reverse of [`decode`].
pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

/// The index of a complete bundle, not yet decoded.
pub fn index_bytes(bundle: &File) -> io::Result<Vec<u8>> {
    let mut trailer = [0; 16];
    let end = bundle.metadata()?.len().checked_sub(16).ok_or_else(damaged)?;
    bundle.read_exact_at(&mut trailer, end)?;
    let (offset, magic) = trailer.split_first_chunk().ok_or_else(damaged)?;
    if magic[..7] != MAGIC[..7] {
        return Err(damaged());
    }
    if magic[7] > MAGIC[7] {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "a later release wrote it"));
    }
    let offset = u64::from_be_bytes(*offset);
    let length = end.checked_sub(offset).filter(|length| *length <= MAX_INDEX);
    let mut bytes = vec![0; length.ok_or_else(damaged)? as usize];
    bundle.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// The folder in which an `apply` keeps its work.
pub const APPLY_STAGE: &str = ".sandboxer-apply";

/// Whether no diff may hold this name: `.git`, in any spelling that some filesystem takes for it.
pub fn is_reserved(name: &[u8]) -> bool {
    let is_git = |part: &[u8]| {
        // HFS+ skips these code points. NTFS drops what follows a colon, and dots and spaces at the end.
        let is_skipped = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
        let plain: String = String::from_utf8_lossy(part)
            .chars()
            .filter(|c| !is_skipped(c))
            .take_while(|c| *c != ':')
            .collect();
        [".git", "git~1"]
            .iter()
            .any(|git| plain.trim_end_matches(['.', ' ']).eq_ignore_ascii_case(git))
    };
    let could_be = |part: &&[u8]| part.first().is_some_and(|first| b".gG\xe2\xef".contains(first));
    name == APPLY_STAGE.as_bytes() || name.split(|byte| *byte == b'\\').filter(could_be).any(is_git)
}

#[test]
fn every_spelling_of_git_is_reserved() {
    for name in [
        ".git",
        ".GiT",
        "GIT~1",
        ".git. .",
        ".git::$INDEX_ALLOCATION",
        "a\\.git\\b",
        "\u{feff}.g\u{200c}it",
    ] {
        assert!(is_reserved(name.as_bytes()), "{name}");
    }
    for name in [".gitignore", "git", "a.git", ".github", "git~2"] {
        assert!(!is_reserved(name.as_bytes()), "{name}");
    }
}

//! Moving a file or a tree, between folders or over a stream.
//!
//! A tree is a sequence of [`Entry`]s, depth first. An entry is placed by one name in the folder that
//! is open, never by a path, and every step is taken by descriptor without following links. So there
//! is no way to express, and no link that could cause, a write outside the destination.

mod access;
pub mod bundle;
mod cursor;
pub mod inventory;
mod mounts;
mod pack;
mod relay;
mod remove;
mod replace;
mod swap;
#[cfg(test)]
mod tests;
mod unpack;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{Dir, Mode, OFlags};

use crate::error::{Context, Fault, FaultKind};
use crate::wire::MAX_CHUNK;

pub use crate::wire::{Entry, Mtime};
pub use access::Force;
pub use cursor::{Cursor, ancestors, join, split};
pub use mounts::mounts_in;
pub use pack::{Pack, open_regular};
pub use relay::Relay;
pub use remove::{remove, remove_leaf};
pub use replace::Replacement;
pub use swap::swap;
pub use unpack::Unpack;

/// How deep folders may nest. Each level holds a descriptor at both ends.
pub const MAX_DEPTH: usize = 256;

/// How many of the special files that were left out are named.
pub const MAX_OMITTED: usize = 1000;

const MAX_NAME: usize = 255;
/// A run of zeros this long is left as a hole, so that a sparse file does not fill the disk.
const MIN_HOLE: usize = 64 << 10;

/// Where a tree comes from.
pub trait Source {
    /// The next entry.
    fn entry(&mut self) -> Result<Entry, Fault>;
    /// Moves some of the current file into `sink`, and says how much: `None` at its end.
    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault>;
}

/// The length of one piece of a file.
#[allow(missing_docs)]
pub enum Poured {
    Data(u64),
    Hole(u64),
}

impl Poured {
    /// Gives `sink` some bytes.
    pub fn data(data: Bytes, sink: &mut dyn Sink) -> Result<Self, Fault> {
        let length = data.len() as u64;
        sink.write(data)?;
        Ok(Self::Data(length))
    }

    /// Gives `sink` a hole.
    pub fn hole(length: u64, sink: &mut dyn Sink) -> Result<Self, Fault> {
        sink.hole(length)?;
        Ok(Self::Hole(length))
    }
}

/// Whether these bytes are better stored as a hole.
pub fn is_hole(data: &[u8]) -> bool {
    // With no early exit, the compiler looks at many bytes at once.
    data.len() >= MIN_HOLE && data[0] == 0 && data.iter().fold(0, |any, byte| any | byte) == 0
}

/// Where a tree goes.
pub trait Sink {
    /// Takes the next entry.
    fn entry(&mut self, entry: Entry) -> Result<(), Fault>;
    /// Appends to the current file.
    fn write(&mut self, data: Bytes) -> Result<(), Fault>;
    /// Appends zeros that take no room.
    fn hole(&mut self, length: u64) -> Result<(), Fault>;

    /// Appends up to `limit` bytes of `file` without reading them, if it has a way to.
    fn splice(&mut self, _file: &File, _limit: u64) -> Option<u64> {
        None
    }
    /// The current file is complete.
    fn end_file(&mut self) -> Result<(), Fault>;
}

/// What has been moved so far.
#[derive(Debug, Default)]
pub struct Tally {
    /// Files and links.
    pub files: u64,
    /// Entries of every kind.
    pub entries: u64,
    /// Bytes of content, but for holes.
    pub bytes: u64,
    /// Bytes in holes.
    pub hole_bytes: u64,
    /// Special files, relative to the root of the tree.
    pub omitted: Vec<PathBuf>,
}

/// Moves one tree. `observe` hears of each step, and can stop the work with an error.
pub fn transfer(
    source: &mut dyn Source,
    sink: &mut dyn Sink,
    mut observe: impl FnMut(&Tally) -> Result<(), Fault>,
) -> Result<Tally, Fault> {
    let mut tally = Tally::default();
    let mut folder = PathBuf::new();
    let mut depth = 0;
    loop {
        let entry = source.entry()?;
        let sound = match depth {
            0 => matches!(entry, Entry::Dir { .. } | Entry::File { .. }),
            _ => entry.name().is_none_or(is_one_name),
        };
        if !sound {
            return Err(Fault::lost("the peer sent a malformed tree"));
        }
        tally.entries += u64::from(entry != Entry::Up);
        let has_contents = matches!(entry, Entry::File { .. });
        match &entry {
            Entry::Dir { .. } if depth == MAX_DEPTH => {
                let top: PathBuf = folder.iter().take(3).collect();
                let message = format!("folders nest more than {MAX_DEPTH} deep under {top:?}");
                return Err(Fault::new(FaultKind::TooLarge, message));
            }
            Entry::Dir { name, .. } => {
                folder.extend((depth > 0).then_some(name));
                depth += 1;
            }
            Entry::Up => {
                folder.pop();
                depth -= 1;
            }
            Entry::File { .. } | Entry::Link { .. } | Entry::HardLink { .. } => tally.files += 1,
            Entry::Special { name } if tally.omitted.len() < MAX_OMITTED => {
                tally.omitted.push(folder.join(name));
            }
            Entry::Special { .. } => {}
        }
        sink.entry(entry)?;
        if has_contents {
            while let Some(poured) = source.pour(sink)? {
                match poured {
                    Poured::Data(length) => tally.bytes += length,
                    Poured::Hole(length) => {
                        // Each counts as an entry, so that a peer cannot send them without end.
                        tally.entries += 1;
                        tally.hole_bytes = tally.hole_bytes.saturating_add(length);
                    }
                }
                observe(&tally)?;
            }
            sink.end_file()?;
        }
        if depth == 0 {
            return Ok(tally);
        }
        observe(&tally)?;
    }
}

const TEMPORARY: &str = ".sandboxer-";

/// A fresh hidden name for a file or folder that is still being written.
pub(crate) fn temporary_name() -> rustix::io::Result<OsString> {
    Ok(format!("{TEMPORARY}{:016x}", crate::sys::random()?).into())
}

/// Whether `name` is one that unfinished files have.
pub fn is_temporary(name: &[u8]) -> bool {
    let digits = name.strip_prefix(TEMPORARY.as_bytes());
    digits.is_some_and(|digits| digits.len() == 16 && digits.iter().all(u8::is_ascii_hexdigit))
}

/// Whether `name` can only mean an entry of the folder that it is looked up in.
pub fn is_one_name(name: &OsStr) -> bool {
    let name = name.as_bytes();
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// Up to `limit` bytes of `file`, and at most one frame's worth. Empty at the end of the file.
pub fn read_chunk(file: &File, limit: u64, path: &Path) -> Result<Bytes, Fault> {
    let limit = limit.min(MAX_CHUNK as u64);
    let mut chunk = Vec::with_capacity(limit as usize);
    file.take(limit).read_to_end(&mut chunk).context(|| format!("cannot read {path:?}"))?;
    Ok(chunk.into())
}

/// The names in an open folder, sorted.
pub fn names(folder: impl AsFd) -> rustix::io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Opens a folder to read, unless it is a link.
pub fn open_folder(parent: impl AsFd, name: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name.as_ref(), flags, Mode::empty())
}

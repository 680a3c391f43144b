//! Writes the contents of a diff. Only a file that differs from the base is written.

use std::fs::File;
use std::io;

use flate2::Crc;
use sandboxer_guest::tree::bundle::{Blob, Writer};
use sandboxer_guest::tree::inventory::Kind;

use super::base_contents::BaseContents;
use crate::Result;

pub(super) struct Draft<'a> {
    pub writer: Writer,
    base: Option<&'a BaseContents>,
    new: New,
    /// A buffer for a piece of the old contents.
    old: Vec<u8>,
    /// The checksum of the bytes that [`New::Same`] counts.
    same_crc: Crc,
    /// Each blob of the base that has been relied on, with the checksum of what was read.
    unverified: Vec<(Blob, u32)>,
}

/// The contents of the current file, so far.
#[derive(Clone, Copy)]
enum New {
    /// They equal this many bytes at the start of the old contents, and have not been written.
    Same(u64),
    WrittenAt(u64),
}

impl<'a> Draft<'a> {
    pub fn new(file: File, base: Option<&'a BaseContents>) -> Self {
        Self {
            writer: Writer::new(file),
            base,
            new: New::Same(0),
            old: Vec::new(),
            same_crc: Crc::new(),
            unverified: Vec::new(),
        }
    }

    /// Fails with `state_corrupt` if what has been read from the base so far was damaged.
    pub fn verify_base(&mut self) -> Result<()> {
        let Some(base) = self.base else { return Ok(()) };
        self.unverified.drain(..).try_for_each(|(blob, checksum)| base.verify(blob, checksum))
    }

    /// Takes the next piece of the current file, which is `old` in the base.
    pub fn feed(&mut self, old: Option<Blob>, data: &[u8]) -> io::Result<()> {
        if let (New::Same(length), Some(old), Some(base)) = (self.new, old, self.base)
            && length + data.len() as u64 <= old.length
        {
            self.old.resize(data.len(), 0);
            base.read_unverified(&mut self.old, old.offset + length)?;
            if self.old == data {
                self.same_crc.update(data);
                self.new = New::Same(length + data.len() as u64);
                return Ok(());
            }
        }
        self.flush(old)?;
        self.writer.append(data)
    }

    /// Whether the current file, which is of `kind` if it is there, differs from `old`.
    pub fn differs(&self, old: Option<Blob>, kind: Option<Kind>) -> bool {
        match (old, kind, self.new) {
            (Some(old), Some(kind), New::Same(length)) => (old.kind, old.length) != (kind, length),
            (old, kind, _) => old.is_some() || kind.is_some(),
        }
    }

    /// Ends the current file, and gives its old and its new contents.
    pub fn keep(&mut self, old: Option<Blob>, kind: Option<Kind>) -> io::Result<[Option<Blob>; 2]> {
        let offset = self.flush(old)?;
        let new = kind.map(|kind| Blob { kind, offset, length: self.writer.end() - offset });
        self.new = New::Same(0);
        self.same_crc.reset();
        let Some((old, base)) = old.zip(self.base) else { return Ok([None, new]) };
        let (copy, checksum) = base.copy_unverified(old, &mut self.writer)?;
        self.unverified.push((old, checksum));
        Ok([Some(copy), new])
    }

    /// Ends the current file, which is equal to `old`.
    pub fn skip_unchanged(&mut self, old: Option<Blob>) -> io::Result<()> {
        self.unverified.extend(old.map(|old| (old, self.same_crc.sum())));
        self.skip()
    }

    /// Ends the current file, which is not needed.
    pub fn skip(&mut self) -> io::Result<()> {
        self.same_crc.reset();
        match std::mem::replace(&mut self.new, New::Same(0)) {
            New::WrittenAt(offset) => self.writer.rewind(offset),
            New::Same(_) => Ok(()),
        }
    }

    /// Writes the new contents that have been held back, and returns the offset at which they start.
    fn flush(&mut self, old: Option<Blob>) -> io::Result<u64> {
        let offset = match self.new {
            New::WrittenAt(offset) => offset,
            New::Same(length) => {
                let offset = self.writer.end();
                if let Some((old, base)) = old.zip(self.base) {
                    // These bytes were found equal to the new ones, so they need no checksum.
                    base.copy_unverified(Blob { length, ..old }, &mut self.writer)?;
                }
                offset
            }
        };
        self.new = New::WrittenAt(offset);
        Ok(offset)
    }
}

//! The contents of a diff, in the making. Only a file that differs from the base is written down.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sandboxer_guest::tree::bundle::{Blob, Writer};
use sandboxer_guest::tree::inventory::Kind;

pub(super) struct Draft<'a> {
    pub writer: Writer,
    base: Option<&'a File>,
    new: New,
    /// Room for a piece of the old contents.
    old: Vec<u8>,
}

/// The contents of the current file, so far.
#[derive(Clone, Copy)]
enum New {
    /// They are this many bytes from the start of the old ones, and have not been written.
    Same(u64),
    WrittenAt(u64),
}

impl<'a> Draft<'a> {
    pub fn new(file: File, base: Option<&'a File>) -> Self {
        Self { writer: Writer::new(file), base, new: New::Same(0), old: Vec::new() }
    }

    /// Takes the next piece of the current file, which is `old` in the base.
    pub fn feed(&mut self, old: Option<Blob>, data: &[u8]) -> io::Result<()> {
        if let (New::Same(length), Some(old), Some(base)) = (self.new, old, self.base)
            && length + data.len() as u64 <= old.length
        {
            self.old.resize(data.len(), 0);
            base.read_exact_at(&mut self.old, old.offset + length)?;
            if self.old == data {
                self.new = New::Same(length + data.len() as u64);
                return Ok(());
            }
        }
        self.write_down(old)?;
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
        let offset = self.write_down(old)?;
        let new = kind.map(|kind| Blob { kind, offset, length: self.writer.end() - offset });
        self.new = New::Same(0);
        Ok([self.carry_over(old)?, new])
    }

    /// Ends the current file, which is not needed.
    pub fn skip(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.new, New::Same(0)) {
            New::WrittenAt(offset) => self.writer.rewind(offset),
            New::Same(_) => Ok(()),
        }
    }

    /// Where the new contents start, once all that has come of them is written.
    fn write_down(&mut self, old: Option<Blob>) -> io::Result<u64> {
        let offset = match self.new {
            New::WrittenAt(offset) => offset,
            New::Same(length) => {
                let offset = self.writer.end();
                self.carry_over(old.map(|old| Blob { length, ..old }))?;
                offset
            }
        };
        self.new = New::WrittenAt(offset);
        Ok(offset)
    }

    fn carry_over(&mut self, old: Option<Blob>) -> io::Result<Option<Blob>> {
        old.zip(self.base).map(|(old, base)| self.writer.copy(old, base)).transpose()
    }
}

//! A tree as bytes, in a snapshot's file. `docs/snapshots.md` gives the format.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use bytes::Bytes;
use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::{Entry, Mtime, Poured, Sink, Source};

const MAX_TEXT: usize = 4096;
const MAX_PIECE: usize = 1 << 20;
/// A path has at most 256 names of 255 bytes.
const MAX_PATH: usize = 64 << 10;
/// In place of the length of a piece.
const HOLE: u32 = u32::MAX;

pub struct Encoder<W>(pub W);

impl<W: Write> Encoder<W> {
    fn put(&mut self, parts: &[&[u8]]) -> Result<(), Fault> {
        let written = parts.iter().try_for_each(|part| self.0.write_all(part));
        written.context(|| "cannot write the snapshot's file")
    }

    fn counted(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.put(&[&(bytes.len() as u32).to_be_bytes(), bytes])
    }

    fn head(&mut self, tag: &[u8; 1], name: &OsStr, mode: u32, mtime: Mtime) -> Result<(), Fault> {
        self.put(&[
            tag,
            &mode.to_be_bytes(),
            &mtime.seconds.to_be_bytes(),
            &mtime.nanos.to_be_bytes(),
        ])?;
        self.counted(name.as_bytes())
    }
}

impl<W: Write> Sink for Encoder<W> {
    fn entry(&mut self, entry: Entry) -> Result<(), Fault> {
        match entry {
            Entry::Dir { name, mode, mtime } => self.head(b"D", &name, mode, mtime),
            Entry::File { name, mode, mtime } => self.head(b"F", &name, mode, mtime),
            Entry::Link { name, target, mtime } => {
                self.head(b"L", &name, 0, mtime)?;
                self.counted(target.as_bytes())
            }
            Entry::HardLink { name, first } => {
                self.head(b"H", &name, 0, Mtime::default())?;
                self.counted(first.as_bytes())
            }
            Entry::Up => self.put(&[b"U"]),
            Entry::Special { .. } => Ok(()),
        }
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        data.chunks(MAX_PIECE).try_for_each(|piece| self.counted(piece))
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        self.put(&[&HOLE.to_be_bytes(), &length.to_be_bytes()])
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        self.counted(&[])
    }
}

/// Reads what an [`Encoder`] wrote. Malformed input is a fault of the kind `Lost`.
pub struct Decoder<R>(pub R);

impl<R: Read> Decoder<R> {
    fn fixed<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn counted(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.fixed()?);
        self.exactly(length as usize, most)
    }

    fn exactly(&mut self, length: usize, most: usize) -> io::Result<Vec<u8>> {
        if length > most {
            return Err(io::Error::other("a length is out of range"));
        }
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn next(&mut self) -> io::Result<Entry> {
        let [tag] = self.fixed()?;
        if tag == b'U' {
            return Ok(Entry::Up);
        }
        let mode = u32::from_be_bytes(self.fixed()?);
        let mtime = Mtime {
            seconds: i64::from_be_bytes(self.fixed()?),
            nanos: u32::from_be_bytes(self.fixed()?),
        };
        let name = OsString::from_vec(self.counted(MAX_TEXT)?);
        match tag {
            b'D' => Ok(Entry::Dir { name, mode, mtime }),
            b'F' => Ok(Entry::File { name, mode, mtime }),
            b'L' => {
                Ok(Entry::Link { name, mtime, target: OsString::from_vec(self.counted(MAX_TEXT)?) })
            }
            b'H' => {
                Ok(Entry::HardLink { name, first: OsString::from_vec(self.counted(MAX_PATH)?) })
            }
            _ => Err(io::Error::other("an entry is of no known kind")),
        }
    }
}

impl<R: Read> Source for Decoder<R> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        self.next().map_err(|error| Fault::lost(error.to_string()))
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        let lost = |error: io::Error| Fault::lost(error.to_string());
        let poured = match u32::from_be_bytes(self.fixed().map_err(lost)?) {
            0 => return Ok(None),
            HOLE => Poured::hole(u64::from_be_bytes(self.fixed().map_err(lost)?), sink),
            length => {
                Poured::data(self.exactly(length as usize, MAX_PIECE).map_err(lost)?.into(), sink)
            }
        };
        poured.map(Some)
    }
}

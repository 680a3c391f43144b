//! The lines of a binary patch: a letter for the length, then up to 52 bytes in git's base 85.

use std::io::{self, Write};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const LINE: usize = 52;

pub struct Base85<W> {
    to: W,
    pending: Vec<u8>,
}

impl<W: Write> Base85<W> {
    pub fn new(to: W) -> Self {
        Self { to, pending: Vec::new() }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.emit(self.pending.len())
    }

    fn emit(&mut self, length: usize) -> io::Result<()> {
        let mut text = Vec::with_capacity(length * 4 / 3);
        for line in self.pending[..length].chunks(LINE) {
            // The letters among the digits count from 1 to 52.
            text.push(DIGITS[9 + line.len()]);
            for group in line.chunks(4) {
                let value = u32::from_be_bytes(std::array::from_fn(|at| {
                    group.get(at).copied().unwrap_or(0)
                }));
                text.extend(
                    [4, 3, 2, 1, 0].map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]),
                );
            }
            text.push(b'\n');
        }
        self.pending.drain(..length);
        self.to.write_all(&text)
    }
}

impl<W: Write> Write for Base85<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(bytes);
        self.emit(self.pending.len() / LINE * LINE)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

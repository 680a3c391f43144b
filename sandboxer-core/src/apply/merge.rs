//! Merging a file that has changed on both sides, three ways.

use std::fs::File;
use std::io;

use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;

/// A larger file is not merged. All three versions are held in memory.
pub const MAX_TEXT: u64 = 4 << 20;

/// One version of a file that can be merged.
#[derive(Debug, PartialEq, Eq)]
pub struct Text {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

/// Why a file cannot be merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Obstacle {
    #[strum(to_string = "both changed the same or adjacent lines")]
    Overlap,
    #[strum(to_string = "binary")]
    Binary,
    #[strum(to_string = "larger than 4 MiB")]
    TooLarge,
    #[strum(to_string = "not a file on both sides")]
    NoFile,
}

impl Text {
    pub fn new(kind: Kind, bytes: Vec<u8>) -> Result<Self, Obstacle> {
        if kind == Kind::Link {
            Err(Obstacle::NoFile)
        } else if bytes.len() as u64 > MAX_TEXT {
            Err(Obstacle::TooLarge)
        } else if bytes.contains(&0) {
            Err(Obstacle::Binary)
        } else {
            Ok(Self { kind, bytes })
        }
    }

    /// The file that `blob` is in `bundle`.
    pub fn read(blob: Blob, bundle: &File) -> io::Result<Result<Self, Obstacle>> {
        let start = Blob { length: blob.length.min(MAX_TEXT + 1), ..blob };
        Ok(Self::new(blob.kind, start.read(bundle)?))
    }

    fn has_crlf(&self) -> bool {
        let mut ends = memchr::memchr_iter(b'\n', &self.bytes).peekable();
        ends.peek().is_some() && ends.all(|at| self.bytes[..at].ends_with(b"\r"))
    }

    fn with_lf(&self) -> Vec<u8> {
        replace(&self.bytes, b"\r\n", b"\n")
    }
}

/// `common`, with the changes that each of the other two has made to it.
pub fn merge(common: &Text, ours: &Text, theirs: &Text) -> Result<Text, Obstacle> {
    let kind = changed(common.kind, ours.kind, theirs.kind);
    let has_crlf = [common, ours, theirs].map(Text::has_crlf);
    if has_crlf.iter().all(|it| *it == has_crlf[0]) {
        let bytes = diffy::merge_bytes(&common.bytes, &ours.bytes, &theirs.bytes);
        return Ok(Text { kind, bytes: bytes.map_err(|_| Obstacle::Overlap)? });
    }
    // An editor has changed the line ends, which is no change to any line.
    let merged = diffy::merge_bytes(&common.with_lf(), &ours.with_lf(), &theirs.with_lf());
    let mut bytes = merged.map_err(|_| Obstacle::Overlap)?;
    if changed(has_crlf[0], has_crlf[1], has_crlf[2]) {
        bytes = replace(&bytes, b"\n", b"\r\n");
    }
    Ok(Text { kind, bytes })
}

/// The value of the side that has changed it.
fn changed<T: PartialEq>(common: T, ours: T, theirs: T) -> T {
    if ours == common { theirs } else { ours }
}

fn replace(bytes: &[u8], line_end: &[u8], with: &[u8]) -> Vec<u8> {
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let parts =
        lines.flat_map(|line| line.strip_suffix(line_end).map_or([line, b""], |text| [text, with]));
    parts.flatten().copied().collect()
}

#[test]
fn a_change_of_line_ends_or_of_mode_is_kept_beside_the_other_sides_edit() {
    let text = |kind, text: &str| Text::new(kind, text.into()).unwrap();
    let common = text(Kind::File, "a\nb\nc\nd");
    let ours = text(Kind::File, "A\r\nb\r\nc\r\nd");
    let theirs = text(Kind::Executable, "a\nb\nc\nD");
    let merged = text(Kind::Executable, "A\r\nb\r\nc\r\nD");
    assert_eq!(merge(&common, &ours, &theirs), Ok(merged));
    assert_eq!(merge(&common, &ours, &text(Kind::File, "x\nb\nc\nd")), Err(Obstacle::Overlap));
}

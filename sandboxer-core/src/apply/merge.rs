//! Merging a file that has changed on both sides, three ways.

use std::fs::File;
use std::io;
use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput};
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
        return Ok(Text { kind, bytes: merge_lines(&common.bytes, &ours.bytes, &theirs.bytes)? });
    }
    // An editor has changed the line ends, which is no change to any line.
    let mut bytes = merge_lines(&common.with_lf(), &ours.with_lf(), &theirs.with_lf())?;
    if changed(has_crlf[0], has_crlf[1], has_crlf[2]) {
        bytes = replace(&bytes, b"\n", b"\r\n");
    }
    Ok(Text { kind, bytes })
}

/// Lines of the common version, and what one side has in their place.
struct Edit<'a> {
    replaced: Range<usize>,
    lines: &'a [&'a [u8]],
    is_ours: bool,
}

/// The libraries that merge use a diff with no bound on its cost, which takes minutes on a file that was regenerated.
fn merge_lines(common: &[u8], ours: &[u8], theirs: &[u8]) -> Result<Vec<u8>, Obstacle> {
    let [common_lines, our_lines, their_lines] = [common, ours, theirs]
        .map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let mut edits = edits_of(common, ours, &our_lines, true);
    edits.extend(edits_of(common, theirs, &their_lines, false));
    edits.sort_by_key(|edit| edit.replaced.start);

    let (mut merged, mut done) = (Vec::new(), 0);
    let mut rest = &edits[..];
    while let Some(first) = rest.first() {
        // Edits that overlap or touch are judged together.
        let (mut span, mut count) = (first.replaced.clone(), 1);
        while let Some(next) = rest.get(count).filter(|next| next.replaced.start <= span.end) {
            span.end = span.end.max(next.replaced.end);
            count += 1;
        }
        let (group, later) = rest.split_at(count);
        let [ours, theirs] = [true, false].map(|is_ours| {
            edited(&common_lines, span.clone(), group.iter().filter(|it| it.is_ours == is_ours))
        });
        let before = common_lines[span.clone()].concat();
        if ours != before && theirs != before && ours != theirs {
            return Err(Obstacle::Overlap);
        }
        merged.extend(common_lines[done..span.start].concat());
        merged.extend(changed(before, ours, theirs));
        (done, rest) = (span.end, later);
    }
    merged.extend(common_lines[done..].concat());
    Ok(merged)
}

fn edits_of<'a>(common: &[u8], side: &[u8], lines: &'a [&[u8]], is_ours: bool) -> Vec<Edit<'a>> {
    let input = InternedInput::new(common, side);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_no_heuristic(&input);
    let widen = |range: Range<u32>| range.start as usize..range.end as usize;
    let edit = |Hunk { before, after }| Edit {
        replaced: widen(before),
        lines: &lines[widen(after)],
        is_ours,
    };
    diff.hunks().map(edit).collect()
}

/// The lines in `span`, with `edits` made to them.
fn edited<'a>(
    lines: &[&[u8]],
    span: Range<usize>,
    edits: impl Iterator<Item = &'a Edit<'a>>,
) -> Vec<u8> {
    let (mut text, mut done) = (Vec::new(), span.start);
    for edit in edits {
        text.extend(lines[done..edit.replaced.start].concat());
        text.extend(edit.lines.concat());
        done = edit.replaced.end;
    }
    text.extend(lines[done..span.end].concat());
    text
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

#[test]
fn edits_merge_unless_they_touch_and_differ() {
    let merged = |ours: &str, theirs: &str| {
        let [common, ours, theirs] = ["abcde", ours, theirs].map(|it| it.replace("", "\n"));
        let bytes = merge_lines(common.as_bytes(), ours.as_bytes(), theirs.as_bytes());
        bytes.ok().map(|bytes| String::from_utf8(bytes).unwrap().replace('\n', ""))
    };
    assert_eq!(merged("Xabde", "abcdeY").as_deref(), Some("XabdeY"));
    assert_eq!(merged("aXcde", "aXcdY").as_deref(), Some("aXcdY"));
    assert_eq!(merged("aXcde", "abYde"), None);
    assert_eq!(merged("abXcde", "abYcde"), None);
    assert_eq!(merged("ae", "abYde"), None);
}

//! One changed path, in git's patch format.

use std::fs::File;
use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use gix_imara_diff::{Algorithm, Hunk, InternedInput, Token};
use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;

use super::base85::Base85;
use super::encoding;
use crate::changes::{Delta, LineCounts};
use crate::workspace::git::object::Format;

/// A larger file is written as a binary one, which takes no memory.
const MAX_TEXT: u64 = 4 << 20;

const CONTEXT: u32 = 3;
const SHORT_ID: usize = 12;

/// Writes the patch of one path.
pub struct Patcher<'a> {
    /// It holds the contents.
    pub bundle: &'a File,
    /// Git checks the ids of a binary patch.
    pub format: Format,
    /// The path's `working-tree-encoding`.
    pub encoding: Option<&'a str>,
}

impl Patcher<'_> {
    pub fn write(&self, delta: &Delta, to: &mut dyn Write) -> io::Result<()> {
        match (delta.old, delta.new) {
            // Git has no way to say that a file became a link.
            (Some(old), Some(new)) if (old.kind == Kind::Link) != (new.kind == Kind::Link) => {
                self.section(&delta.path, Some(old), None, to)?;
                self.section(&delta.path, None, Some(new), to)
            }
            (old, new) => self.section(&delta.path, old, new, to),
        }
    }

    pub fn count(&self, delta: &Delta) -> io::Result<Option<LineCounts>> {
        let texts = self.text(delta.old)?.zip(self.text(delta.new)?);
        Ok(texts.map(|(old, new)| {
            let diff = by_line(&InternedInput::new(&old[..], &new[..]));
            LineCounts {
                added: diff.count_additions().into(),
                removed: diff.count_removals().into(),
            }
        }))
    }

    fn section(
        &self,
        path: &[u8],
        old: Option<Blob>,
        new: Option<Blob>,
        to: &mut dyn Write,
    ) -> io::Result<()> {
        let (a, b) = (quote("a/", path), quote("b/", path));
        writeln!(to, "diff --git {a} {b}")?;
        let mut same_mode = String::new();
        match (old.map(mode), new.map(mode)) {
            (None, Some(new)) => writeln!(to, "new file mode {new}")?,
            (Some(old), None) => writeln!(to, "deleted file mode {old}")?,
            (Some(old), Some(new)) if old != new => writeln!(to, "old mode {old}\nnew mode {new}")?,
            (_, mode) => same_mode = format!(" {}", mode.unwrap_or_default()),
        }
        let (old_id, new_id) = (self.object_id(old)?, self.object_id(new)?);
        if old_id == new_id {
            return Ok(());
        }
        let Some((before, after)) = self.text(old)?.zip(self.text(new)?) else {
            writeln!(to, "index {old_id}..{new_id}{same_mode}\nGIT binary patch")?;
            return [new, old].into_iter().try_for_each(|blob| literal(self.bundle, blob, to));
        };
        writeln!(to, "index {}..{}{same_mode}", &old_id[..SHORT_ID], &new_id[..SHORT_ID])?;
        if before != after {
            let or_null = |name, blob: Option<Blob>| blob.map_or("/dev/null", |_| name);
            writeln!(to, "--- {}\n+++ {}", or_null(&*a, old), or_null(&*b, new))?;
            hunks(&InternedInput::new(&before[..], &after[..]), to)?;
        }
        Ok(())
    }

    fn object_id(&self, blob: Option<Blob>) -> io::Result<String> {
        let Some(blob) = blob else { return Ok(self.format.null_id()) };
        let header = |length: u64| io::Cursor::new(format!("blob {length}\0"));
        match self.decoded(blob)? {
            Some(text) => self.format.hash(header(text.len() as u64).chain(&text[..])),
            None => self.format.hash(header(blob.length).chain(blob.reader(self.bundle))),
        }
    }

    /// `None` for a binary file. One that is not there is empty.
    fn text(&self, blob: Option<Blob>) -> io::Result<Option<Vec<u8>>> {
        let bytes = match blob {
            None => Vec::new(),
            Some(blob) if blob.length > MAX_TEXT => return Ok(None),
            Some(blob) => self.decoded(blob)?.map_or_else(|| blob.read(self.bundle), Ok)?,
        };
        Ok(Some(bytes).filter(|bytes| !bytes.contains(&0)))
    }

    /// The contents in UTF-8, if the file has an encoding and is in it.
    fn decoded(&self, blob: Blob) -> io::Result<Option<Vec<u8>>> {
        match self.encoding.filter(|_| blob.kind != Kind::Link && blob.length <= MAX_TEXT) {
            Some(name) => Ok(encoding::decode(&blob.read(self.bundle)?, name).map(Into::into)),
            None => Ok(None),
        }
    }
}

fn mode(blob: Blob) -> &'static str {
    match blob.kind {
        Kind::Link => "120000",
        Kind::Executable => "100755",
        _ => "100644",
    }
}

/// Quotes a path as a C string, unless it has only plain characters.
fn quote(prefix: &str, path: &[u8]) -> String {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' | b'\t' | b'\n' | b'\r' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = path.iter().map(escape).collect();
    let marker = if escaped.contains(['\\', ' ']) { "\"" } else { "" };
    format!("{marker}{prefix}{escaped}{marker}")
}

fn literal(bundle: &File, blob: Option<Blob>, to: &mut dyn Write) -> io::Result<()> {
    writeln!(to, "literal {}", blob.map_or(0, |blob| blob.length))?;
    let mut encoder = ZlibEncoder::new(Base85::new(&mut *to), Compression::fast());
    if let Some(blob) = blob {
        io::copy(&mut blob.reader(bundle), &mut encoder)?;
    }
    encoder.finish()?.finish()?;
    writeln!(to)
}

fn by_line(input: &InternedInput<&[u8]>) -> gix_imara_diff::Diff {
    let mut diff = gix_imara_diff::Diff::compute(Algorithm::Myers, input);
    diff.postprocess_lines(input);
    diff
}

fn hunks(input: &InternedInput<&[u8]>, to: &mut dyn Write) -> io::Result<()> {
    let edits: Vec<Hunk> = by_line(input).hunks().collect();
    let lines = |to: &mut dyn Write, marker: &[u8], side: &[Token], from: u32, until: u32| {
        side[from as usize..until as usize].iter().try_for_each(|token| {
            let line = input.interner[*token];
            let end = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
            [marker, line, end.as_bytes()].iter().try_for_each(|part| to.write_all(part))
        })
    };
    for group in edits.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let lead = first.before.start.min(CONTEXT);
        let trail = (input.before.len() as u32 - last.before.end).min(CONTEXT);
        let range = |start: u32, end: u32| match (start - lead, end + trail - (start - lead)) {
            (start, 0) => format!("{start},0"),
            (start, 1) => (start + 1).to_string(),
            (start, count) => format!("{},{count}", start + 1),
        };
        let (old, new) =
            (range(first.before.start, last.before.end), range(first.after.start, last.after.end));
        writeln!(to, "@@ -{old} +{new} @@")?;
        let mut at = first.before.start - lead;
        for Hunk { before, after } in group {
            lines(to, b" ", &input.before, at, before.start)?;
            lines(to, b"-", &input.before, before.start, before.end)?;
            lines(to, b"+", &input.after, after.start, after.end)?;
            at = before.end;
        }
        lines(to, b" ", &input.before, at, at + trail)?;
    }
    Ok(())
}

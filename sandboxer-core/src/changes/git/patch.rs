//! One changed path, in git's patch format.

use std::fs::File;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use imara_diff::{Algorithm, Hunk, InternedInput, Token};
use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;
use sha1_smol::Sha1;

use super::base85::Base85;
use crate::changes::{Delta, LineCounts};

/// A larger file is written as a binary one, which takes no memory.
const MAX_TEXT: u64 = 4 << 20;

const CONTEXT: u32 = 3;
const SHORT_ID: usize = 12;

pub fn write(bundle: &File, delta: &Delta, to: &mut dyn Write) -> io::Result<()> {
    match (delta.old, delta.new) {
        // Git has no way to say that a file became a link.
        (Some(old), Some(new)) if (old.kind == Kind::Link) != (new.kind == Kind::Link) => {
            section(bundle, &delta.path, Some(old), None, to)?;
            section(bundle, &delta.path, None, Some(new), to)
        }
        (old, new) => section(bundle, &delta.path, old, new, to),
    }
}

pub fn count(bundle: &File, delta: &Delta) -> io::Result<Option<LineCounts>> {
    let texts = text(bundle, delta.old)?.zip(text(bundle, delta.new)?);
    Ok(texts.map(|(old, new)| {
        let diff = by_line(&InternedInput::new(&old[..], &new[..]));
        LineCounts { added: diff.count_additions().into(), removed: diff.count_removals().into() }
    }))
}

fn section(
    bundle: &File,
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
    let (old_id, new_id) = (object_id(bundle, old)?, object_id(bundle, new)?);
    if old_id == new_id {
        return Ok(());
    }
    let Some((before, after)) = text(bundle, old)?.zip(text(bundle, new)?) else {
        writeln!(to, "index {old_id}..{new_id}{same_mode}\nGIT binary patch")?;
        return [new, old].into_iter().try_for_each(|blob| literal(bundle, blob, to));
    };
    writeln!(to, "index {}..{}{same_mode}", &old_id[..SHORT_ID], &new_id[..SHORT_ID])?;
    if before != after {
        let or_null = |name, blob: Option<Blob>| blob.map_or("/dev/null", |_| name);
        writeln!(to, "--- {}\n+++ {}", or_null(&*a, old), or_null(&*b, new))?;
        hunks(&InternedInput::new(&before[..], &after[..]), to)?;
    }
    Ok(())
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

fn object_id(bundle: &File, blob: Option<Blob>) -> io::Result<String> {
    let Some(blob) = blob else { return Ok("0".repeat(40)) };
    let mut hash = Sha1::from(format!("blob {}\0", blob.length));
    let (mut reader, mut chunk) = (blob.reader(bundle), [0; 32 << 10]);
    while let length @ 1.. = io::Read::read(&mut reader, &mut chunk)? {
        hash.update(&chunk[..length]);
    }
    Ok(hash.digest().to_string())
}

/// `None` for a binary file. One that is not there is empty.
fn text(bundle: &File, blob: Option<Blob>) -> io::Result<Option<Vec<u8>>> {
    match blob {
        None => Ok(Some(Vec::new())),
        Some(blob) if blob.length > MAX_TEXT => Ok(None),
        Some(blob) => Ok(Some(blob.read(bundle)?).filter(|bytes| !bytes.contains(&0))),
    }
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

fn by_line(input: &InternedInput<&[u8]>) -> imara_diff::Diff {
    let mut diff = imara_diff::Diff::compute(Algorithm::Myers, input);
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

//! A patch, for a person. It is the workload's text, so its control characters are escaped.

use std::io::{self, Write};

use console::{Style, style};
use sandboxer_core::{Change, LineCounts};

use crate::terminal::table;

const MAX_BAR: u64 = 40;

/// Colours a patch on its way to a terminal, and leaves out the contents of binary files.
pub struct Painter<W> {
    to: W,
    line: Vec<u8>,
    part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Header,
    Text,
    Binary,
}

impl<W: Write> Painter<W> {
    pub fn new(to: W) -> Self {
        Self { to, line: Vec::new(), part: Part::Header }
    }

    fn paint(&mut self, line: &str) -> io::Result<()> {
        let (part, ink) = match (self.part, line.chars().next()) {
            _ if line.starts_with("diff --git ") => (Part::Header, Style::new().bold()),
            (Part::Binary, _) => return Ok(()),
            (Part::Header, _) if line == "GIT binary patch" => (Part::Binary, Style::new().dim()),
            (_, Some('@')) => (Part::Text, Style::new().cyan()),
            (Part::Header, _) => (Part::Header, Style::new().bold()),
            (_, Some('+')) => (Part::Text, Style::new().green()),
            (_, Some('-')) => (Part::Text, Style::new().red()),
            _ => (Part::Text, Style::new()),
        };
        self.part = part;
        let line = if part == Part::Binary {
            "(binary; pipe this command for the whole patch)"
        } else {
            line
        };
        let cells: Vec<_> = line.split('\t').map(table::escape).collect();
        writeln!(self.to, "{}", ink.apply_to(cells.join("\t")))
    }
}

impl<W: Write> Write for Painter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(piece);
            if self.line.pop_if(|last| *last == b'\n').is_some() {
                let line = std::mem::take(&mut self.line);
                self.paint(&String::from_utf8_lossy(&line))?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

/// A line for each path, and the totals.
pub fn summary(changes: &[Change], counts: &[Option<LineCounts>]) -> String {
    let most =
        counts.iter().flatten().map(|it| it.added + it.removed).max().unwrap_or(0).max(MAX_BAR);
    let bar = |mark: &str, lines: u64| mark.repeat((lines * MAX_BAR).div_ceil(most) as usize);
    let row = |(change, counts): (&Change, &Option<LineCounts>)| {
        let (size, bar) = counts.map_or(
            ("binary".into(), String::new()),
            |LineCounts { added, removed, .. }| {
                (
                    (added + removed).to_string(),
                    format!("{}{}", style(bar("+", added)).green(), style(bar("-", removed)).red()),
                )
            },
        );
        [change.kind.to_string(), table::escape(&change.path.to_string_lossy()), size, bar]
    };
    let (added, removed) =
        counts.iter().flatten().fold((0, 0), |sum, it| (sum.0 + it.added, sum.1 + it.removed));
    let files = if changes.len() == 1 { "file" } else { "files" };
    let rows = table::align(changes.iter().zip(counts).map(row).collect());
    format!("{rows}{} {files} changed, +{added} -{removed}\n", changes.len())
}

#[test]
fn a_patch_cannot_drive_the_terminal() {
    console::set_colors_enabled(false);
    let mut shown = Vec::new();
    let patch = "diff --git a/a b/a\nGIT binary patch\nliteral 1\n@abc\n\ndiff --git a/b b/b\n@@ -1 +1 @@\n+\t\x1b[2J\r\n";
    Painter::new(&mut shown).write_all(patch.as_bytes()).unwrap();
    let shown = String::from_utf8(shown).unwrap();
    assert!(
        shown.ends_with("patch)\ndiff --git a/b b/b\n@@ -1 +1 @@\n+\t\\u{1b}[2J\\r\n"),
        "{shown}"
    );
}

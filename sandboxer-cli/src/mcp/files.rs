//! The tools for files.

use std::fmt::Write;

use sandboxer_core::{FileKind, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::session::Session;
use super::text::{self, MAX_ANSWER};
use super::{Call, invalid};

/// The largest file that is edited.
const MAX_EDITED: u64 = 16 << 20;
/// How much of a file is fetched at a time.
const PIECE: u64 = 1 << 20;

/// Gives the text of a file, up to 32 KiB at a time. If there is more, the last line says where to go on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    path: String,
    /// The line to start at. The first is 1.
    offset: Option<u64>,
    /// The most lines to give.
    limit: Option<u64>,
}

impl Call for ReadFile {
    const ONLY_READS: bool = true;

    async fn answer(self, session: &Session) -> Result<String> {
        let first = self.offset.unwrap_or(1).max(1);
        let read =
            |offset, length| session.sandbox.read_file(&self.path).offset(offset).length(length);
        let (mut start, mut line) = (0, 1);
        while line < first {
            let piece = read(start, PIECE).await?;
            if piece.is_empty() {
                return Err(invalid(format!("{:?} ends before line {first}", self.path)));
            }
            for part in piece.split_inclusive(|byte| *byte == b'\n') {
                if line < first {
                    start += part.len() as u64;
                    line += u64::from(part.ends_with(b"\n"));
                }
            }
        }

        let bytes = read(start, MAX_ANSWER as u64 + 1).await?;
        if bytes.contains(&0) {
            return Err(invalid(format!("{:?} is not text", self.path))
                .with_hint("look at it with `exec`, as by `file` or `od`"));
        }
        let lines = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .take(self.limit.unwrap_or(u64::MAX).max(1) as usize);
        let ends = lines.scan(0, |end, line| {
            *end += line.len();
            Some(*end)
        });
        let (count, end) =
            (1..).zip(ends.take_while(|end| *end <= MAX_ANSWER)).last().unwrap_or((0, bytes.len()));
        let shown = String::from_utf8_lossy(&bytes[..end]);
        Ok(match count {
            0 if bytes.is_empty() => "[there is no text here]".into(),
            0 => text::noted(
                &shown,
                &format!("line {first} is cut here; the next is at offset {}", first + 1),
            ),
            _ if end < bytes.len() => {
                text::noted(&shown, &format!("there is more, from offset {}", first + count))
            }
            _ => shown.into(),
        })
    }
}

/// Writes a whole file, in place of any that is there. It makes the folders above it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    path: String,
    content: String,
}

impl Call for WriteFile {
    async fn answer(self, session: &Session) -> Result<String> {
        let (_turn, length) = (session.file_turn.lock().await, self.content.len());
        session.sandbox.write_file(&self.path, self.content).await?;
        Ok(format!("wrote {length} bytes"))
    }
}

/// Replaces a piece of text in a file. That must match exactly, with its spaces, and be there only once.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    path: String,
    old_text: String,
    new_text: String,
    /// Replaces it wherever it is.
    replace_all: Option<bool>,
}

impl Call for EditFile {
    async fn answer(self, session: &Session) -> Result<String> {
        let Self { path, mut old_text, mut new_text, replace_all } = self;
        let _turn = session.file_turn.lock().await;
        let text = String::from_utf8(session.sandbox.read_file(&path).max_bytes(MAX_EDITED).await?)
            .map_err(|_| {
                invalid(format!("{path:?} is not UTF-8 text")).with_hint("change it with `exec`")
            })?;
        // A model does not see how lines end, and the file is to keep its way.
        if text.contains('\n') && text.matches('\n').count() == text.matches("\r\n").count() {
            [old_text, new_text] =
                [old_text, new_text].map(|it| it.replace("\r\n", "\n").replace('\n', "\r\n"));
        }
        match text.matches(&old_text).count() {
            _ if old_text.is_empty() => {
                Err(invalid("old_text is empty").with_hint("`write_file` makes a whole file"))
            }
            0 => Err(invalid(format!("old_text is not in {path:?}"))
                .with_hint("read the file again, and copy the text exactly")),
            count @ 2.. if replace_all != Some(true) => {
                Err(invalid(format!("old_text is in {path:?} {count} times"))
                    .with_hint("give more of the text around it, or set replace_all"))
            }
            count if count.saturating_mul(new_text.len()) as u64 > MAX_EDITED => {
                Err(invalid("that would add more than 16MiB"))
            }
            count => {
                session.sandbox.write_file(&path, text.replace(&old_text, &new_text)).await?;
                Ok(format!("replaced {count}"))
            }
        }
    }
}

/// Lists a folder. The name of a folder ends in `/`, that of a link in `@`, and a file has its size in bytes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListDir {
    /// The default is the working directory.
    path: Option<String>,
}

impl Call for ListDir {
    const ONLY_READS: bool = true;

    async fn answer(self, session: &Session) -> Result<String> {
        let mut listing = String::new();
        for entry in session.sandbox.list_dir(self.path.as_deref().unwrap_or(".")).await? {
            let name = entry.name.to_string_lossy().replace('\n', "\\n");
            let _ = match entry.kind {
                FileKind::Directory => writeln!(listing, "{name}/"),
                FileKind::Symlink => writeln!(listing, "{name}@"),
                _ => writeln!(listing, "{name}\t{}", entry.size),
            };
        }
        Ok(if listing.is_empty() {
            "[the folder is empty]".into()
        } else {
            text::cut(listing, "narrow it down with `exec` and `find`")
        })
    }
}

//! Errors in a profile, with the line that they are on and the nearest thing that would be right.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;
use toml::de::DeTable;

use super::lenient::{Lenient, is_same};
use super::origin::Origin;
use crate::model::value::HINT;
use crate::{Error, ErrorCode, Result};

/// The one of `candidates` that `word` may be a slip for. One that is far from it could mean the opposite.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness =
        |candidate: &&str| strsim::normalized_damerau_levenshtein(&word, &candidate.to_lowercase());
    let is_near = |candidate: &&str| {
        likeness(candidate) >= 0.6 || word.len() > 2 && candidate.contains(&word)
    };
    candidates.into_iter().filter(is_near).max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

impl Origin {
    /// Reads `value`, which is what the profile has at `key`.
    pub(super) fn read<T: DeserializeOwned>(&self, key: &[&str], value: &Value) -> Result<T> {
        serde_path_to_error::deserialize(Lenient(value)).map_err(|error| {
            let below = error.path().iter().filter_map(|segment| match segment {
                Segment::Map { key } => Some(key.as_str()),
                _ => None,
            });
            self.explain(
                &key.iter().copied().chain(below).collect::<Vec<_>>(),
                &error.inner().to_string(),
            )
        })
    }

    /// Serde reports a wrong name as "unknown field `x`, expected one of `a`, `b`".
    fn explain(&self, key: &[&str], message: &str) -> Error {
        for (prefix, what) in [("unknown field `", "key"), ("unknown variant `", "value")] {
            if let Some((word, rest)) =
                message.strip_prefix(prefix).and_then(|it| it.rsplit_once("`, expected"))
            {
                return self.unknown(key, what, word, rest.split('`').skip(1).step_by(2));
            }
        }
        match message.split_once(HINT) {
            Some((cause, hint)) => self.mistake(key, cause).with_hint(hint),
            None => self.mistake(key, in_plain_words(message)),
        }
    }

    pub(super) fn unknown<'a>(
        &self,
        key: &[&str],
        what: &str,
        word: &str,
        valid: impl Iterator<Item = &'a str>,
    ) -> Error {
        let valid: Vec<_> = valid.collect();
        let near = nearest(word, valid.iter().copied())
            .map(|near| format!("; the nearest valid one is `{near}`"));
        let near = near.unwrap_or_default();
        self.mistake(key, format_args!("unknown {what} {word:?}{near}"))
            .with_hint(format!("the choices are {}", valid.join(", ")))
    }

    /// `cause` is what is wrong at `key`.
    pub(super) fn mistake(&self, key: &[&str], cause: impl Display) -> Error {
        let is_override =
            key.iter().try_fold(&self.overrides, |table, name| table.get(name)).is_some();
        let place =
            if is_override { "an override".into() } else { self.place(self.offset_of(key)) };
        let key = key.join(".").escape_debug().to_string();
        Error::new(ErrorCode::InvalidProfile, format!("{place}: {key}: {cause}"))
    }

    pub(super) fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let offset = error.span().map(|span| span.start);
        let line = offset.and_then(|offset| self.text.lines().nth(self.line_of(offset) - 1));
        let is_unseen = |c: &char| !c.is_ascii() && (c.is_whitespace() || *c == '\u{200b}');
        let hint = match line.unwrap_or_default().chars().find(is_unseen) {
            Some(space) => format!(
                "the line holds the special space {}; type a plain one",
                space.escape_unicode()
            ),
            None => {
                r#"a profile is TOML, in which text goes in straight quotes: timeout = "5 min""#
                    .into()
            }
        };
        let message = format!("{}: {}", self.place(offset), error.message().trim());
        Error::new(ErrorCode::InvalidProfile, message).with_hint(hint)
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    fn place(&self, offset: Option<usize>) -> String {
        let file = self.path.as_ref().map_or(self.name.clone(), |path| path.display().to_string());
        offset.map_or(file.clone(), |offset| format!("{file}, line {}", self.line_of(offset)))
    }

    /// Where the file has `key`, or as much of it as the file has.
    fn offset_of(&self, key: &[&str]) -> Option<usize> {
        let root = DeTable::parse(&self.text).ok()?;
        let mut table = Some(root.get_ref());
        let mut offset = None;
        for name in key {
            let found =
                table.and_then(|table| table.iter().find(|(key, _)| is_same(key.get_ref(), name)));
            let Some((key, value)) = found else { break };
            (table, offset) = (value.get_ref().as_table(), Some(key.span().start));
        }
        offset
    }
}

/// Serde names Rust's types, which mean nothing to the author of a profile.
fn in_plain_words(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message.into() };
    let expected = match expected {
        "u16" => "a whole number from 0 to 65535",
        "u32" | "u64" => "a whole number",
        "f64" => "a number",
        "a sequence" => "a list",
        "path string" | "string or map" => "a string",
        other if other.starts_with("struct ") => "a table",
        other => other,
    };
    format!(
        "expected {expected}, found {}",
        found.split_once(": ").map_or(found, |(_, found)| found)
    )
}

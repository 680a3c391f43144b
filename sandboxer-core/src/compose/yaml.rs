//! From YAML to plain values, with every alias and `<<` resolved, in bounded memory.

use std::borrow::Cow;
use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde_json::{Map, Value};

use super::mistake;
use crate::{Error, ErrorCode, Result};

/// Compose's own tags. A value that has one is read as a mapping with the tag as its one key.
pub const RESET: &str = "!reset";
pub const OVERRIDE: &str = "!override";

const MAX_DEPTH: usize = 64;
/// What a file may expand to, as [`weight`] counts it.
pub const MAX_WEIGHT: usize = 32 << 20;
/// About what a value takes in memory, besides its text.
const NODE: usize = 64;

/// About the bytes that a value takes in memory.
pub fn weight(value: &Value) -> usize {
    NODE + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => fields.iter().map(|(key, it)| NODE + key.len() + weight(it)).sum(),
        _ => 0,
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Whether any value has one of Compose's tags.
pub fn has_tags(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_tags),
        Value::Object(fields) => {
            fields.iter().any(|(key, it)| key == RESET || key == OVERRIDE || has_tags(it))
        }
        _ => false,
    }
}

/// The text of a file, whichever system saved it.
pub fn decode(bytes: &[u8]) -> Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n")),
        _ => Err(mistake("it is not UTF-8")),
    }
}

/// Reads a file that holds one mapping.
pub fn parse(bytes: &[u8]) -> Result<Value> {
    let text = decode(bytes)?;
    let text = without_tabs(&text);
    let parser = Parser::new_from_str(&text);
    let mut reader = Reader { parser, line: 1, anchors: HashMap::new(), room: MAX_WEIGHT };
    reader.document().map_err(|error| {
        let line = text.lines().nth(reader.line.saturating_sub(1)).unwrap_or_default();
        let error = error.because(&format!("line {}", reader.line));
        match line.trim_start_matches(' ').starts_with('\t') {
            true => error.with_hint("it is indented with tabs in some lines and spaces in others"),
            false => error,
        }
    })
}

/// YAML forbids indenting with tabs. A file that is indented with nothing else is clear all the same.
fn without_tabs(text: &str) -> Cow<'_, str> {
    let is_comment =
        |line: &str| line.trim_start().is_empty() || line.trim_start().starts_with('#');
    if text.lines().any(|line| line.starts_with(' ') && !is_comment(line)) {
        return text.into();
    }
    let lines = text.split_inclusive('\n').map(|line| {
        let rest = line.trim_start_matches('\t');
        "  ".repeat(line.len() - rest.len()) + rest
    });
    lines.collect()
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    line: usize,
    anchors: HashMap<usize, Value>,
    room: usize,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Value> {
        let mut found = None;
        loop {
            match self.next()? {
                Event::StreamEnd => break,
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                event => match self.value(event, 0)? {
                    Value::Null => {}
                    _ if found.is_some() => return Err(mistake("it has several documents")),
                    value => found = Some(value),
                },
            }
        }
        found.filter(Value::is_object).ok_or_else(|| mistake("it is not a mapping"))
    }

    fn next(&mut self) -> Result<Event<'a>> {
        match self.parser.next_event() {
            None => Ok(Event::StreamEnd),
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(mistake(error.info()))
            }
        }
    }

    fn spend(&mut self, weight: usize) -> Result<()> {
        let too_large = || Error::new(ErrorCode::TooLarge, "its aliases expand to more than 32MiB");
        self.room = self.room.checked_sub(weight).ok_or_else(too_large)?;
        Ok(())
    }

    fn value(&mut self, event: Event<'a>, level: usize) -> Result<Value> {
        let too_deep =
            || Error::new(ErrorCode::TooLarge, format!("it nests more than {MAX_DEPTH} deep"));
        if level > MAX_DEPTH {
            return Err(too_deep());
        }
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).cloned();
                let value =
                    value.ok_or_else(|| mistake("an alias stands within its own anchor"))?;
                self.spend(weight(&value))?;
                return if level + depth(&value) > MAX_DEPTH { Err(too_deep()) } else { Ok(value) };
            }
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = tag.as_ref().is_some_and(|tag| tag.suffix == "str");
                let is_plain = style == ScalarStyle::Plain && !is_text;
                (if is_plain { plain(&text) } else { text.into() }, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.sequence(level)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.mapping(level)?, anchor, tag),
            _ => return Err(mistake("it ends too soon")),
        };
        let value = tagged(value, tag.as_deref())?;
        if anchor != 0 {
            self.spend(weight(&value))?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn sequence(&mut self, level: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(items.into()),
                event => items.push(self.value(event, level + 1)?),
            }
        }
    }

    fn mapping(&mut self, level: usize) -> Result<Value> {
        let (mut fields, mut merged) = (Map::new(), Vec::new());
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                event => super::text_of(&self.value(event, level + 1)?),
            };
            let key = key.ok_or_else(|| mistake("a key is not text"))?;
            if fields.contains_key(&key) {
                return Err(mistake(format!("the key {key:?} stands twice")));
            }
            let event = self.next()?;
            match (key.as_str(), self.value(event, level + 1)?) {
                ("<<", Value::Array(several)) => merged.extend(several),
                ("<<", one) => merged.push(one),
                (_, value) => _ = fields.insert(key, value),
            }
        }
        // The mapping's own keys win, and then those that were merged first.
        for other in merged {
            let Value::Object(other) = other else { return Err(mistake("`<<` takes mappings")) };
            for (key, value) in other {
                fields.entry(key).or_insert(value);
            }
        }
        Ok(fields.into())
    }
}

/// A number counts only if nothing is lost by it: `3.10` and `0440` stay text.
fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => match text.parse::<serde_json::Number>() {
            Ok(number) if number.to_string() == text => number.into(),
            _ => text.into(),
        },
    }
}

fn tagged(value: Value, tag: Option<&Tag>) -> Result<Value> {
    let Some(tag) = tag.filter(|tag| !tag.is_yaml_core_schema()) else { return Ok(value) };
    match format!("{}{}", tag.handle, tag.suffix).as_str() {
        name @ (RESET | OVERRIDE) => Ok(Value::from_iter([(name, value)])),
        name => Err(mistake(format!("Compose has no tag {name}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn anchors_are_merged_and_numbers_keep_their_spelling() {
        let text = "x: &x {a: 1, b: 3.10}\ny: &y {<<: *x, c: ~}\nz: {a: !reset [], <<: [*y, {c: 2, d: '4'}]}";
        let expected = json!({"a": {RESET: []}, "c": null, "b": "3.10", "d": "4"});
        assert_eq!(parse(text.as_bytes()).unwrap()["z"], expected);
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_its_clean_twin() {
        let clean = "a:\n  b: |\n    text\n  c:\n    - d: 1\n      e: 2\n";
        let typed = format!("\u{feff}{}", clean.replace("  ", "\t").replace('\n', "\r\n"));
        assert_eq!(parse(typed.as_bytes()).unwrap(), parse(clean.as_bytes()).unwrap());
        let mixed = parse(b"a:\n  b: 1\nc:\n\td: 2\n").unwrap_err();
        assert!(mixed.message().starts_with("line 4") && mixed.hint().unwrap().contains("tabs"));
    }

    #[test]
    fn a_file_cannot_fill_the_memory_or_the_stack() {
        let level = |n: usize, copies| {
            format!("k{n}: &k{n} [{}]\n", format!("*k{},", n - 1).repeat(copies))
        };
        let levels = |count, copies| (1..count).map(|n| level(n, copies)).collect::<String>();
        let wide = format!("k0: &k0 {}\n{}", "x".repeat(500_000), levels(2, 100_000));
        for text in [
            format!("k0: &k0 x\n{}", levels(30, 9)),
            format!("k0: &k0 x\n{}", levels(200, 1)),
            format!("a:\n  {}x", "- ".repeat(100)),
            wide,
        ] {
            assert_eq!(parse(text.as_bytes()).unwrap_err().code(), ErrorCode::TooLarge);
        }
        for text in ["[".repeat(1 << 20), "a: &a [*a]".into(), "a: 1\na: 2".into()] {
            assert!(parse(text.as_bytes()).is_err());
        }
    }
}

//! From TOML to values, with nothing lost of how they were written.
//!
//! Where a key takes text, a bare `3.10` or `0o22` is that text, and not the number that it reads as.

use serde_json::Value;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::lenient::is_same;

/// The keys under which every value is text.
const TEXT_KEYS: [&str; 7] = ["backend", "image", "build", "user", "command", "setup", "env"];

fn is_text(key: &str) -> bool {
    TEXT_KEYS.iter().any(|known| is_same(key, known))
}

/// The keys and values of a profile's file.
pub fn of_file(source: &str) -> Result<Value, toml::de::Error> {
    // Only this way of reading it refuses a number that is out of range.
    source.parse::<toml::Table>()?;
    let entries = DeTable::parse(source)?.into_inner().into_iter().map(|(key, value)| {
        let key = key.into_inner().into_owned();
        let value = convert(&value, source, is_text(&key));
        (key, value)
    });
    Ok(entries.collect())
}

/// The value that was typed for the dotted `key`: TOML where it parses as such, and otherwise text.
pub fn of_override(key: &str, typed: &str) -> Value {
    let source = typed.trim();
    let Ok(value) = DeValue::parse(source) else { return typed.into() };
    let top = key.split('.').next().unwrap_or(key).trim();
    let is_variable = is_same(top, "env") && key.contains('.');
    match convert(&value, source, is_text(top)) {
        // A variable's value is text, whatever it looks like. Only quotes are taken off.
        _ if is_variable && !value.get_ref().is_str() => typed.into(),
        // A number counts only if nothing is lost by it: a backend's key may want the text.
        Value::Number(number) if number.to_string() != source && !source.ends_with(".0") => {
            typed.into()
        }
        value => value,
    }
}

fn convert(value: &Spanned<DeValue>, source: &str, is_text: bool) -> Value {
    match value.get_ref() {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Array(items) => items.iter().map(|item| convert(item, source, is_text)).collect(),
        DeValue::Table(table) => {
            let entries = table.iter();
            entries
                .map(|(key, it)| (key.get_ref().as_ref(), convert(it, source, is_text)))
                .collect()
        }
        _ => {
            let written = &source[value.span()];
            match written.parse() {
                _ if is_text => written.into(),
                Ok(toml::Value::Boolean(flag)) => flag.into(),
                Ok(toml::Value::Integer(number)) => number.into(),
                // JSON has a null for `inf` and `nan`, which would stand for the key's default.
                Ok(toml::Value::Float(number)) if number.is_finite() => number.into(),
                _ => written.into(),
            }
        }
    }
}

//! For `#[serde(with)]`: values that may be written as a number or as text.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{format_duration, format_size};
use crate::{Error, Result, parse_duration, parse_size};

/// Separates the cause from the fix in an error that has to pass through serde as one string.
pub const HINT: &str = "\nhint: ";

pub trait Written: Sized {
    fn read(value: Value) -> Result<Self>;
    fn written(&self) -> Value;
}

pub fn serialize<S: Serializer>(value: &impl Written, to: S) -> Result<S::Ok, S::Error> {
    value.written().serialize(to)
}

pub fn deserialize<'de, T: Written, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::read(Value::deserialize(from)?).map_err(to_serde)
}

/// `error` as one string, with any hint after [`HINT`].
pub fn to_serde<E: serde::de::Error>(error: Error) -> E {
    match error.hint() {
        Some(hint) => E::custom(format_args!("{error}{HINT}{hint}")),
        None => E::custom(error),
    }
}

impl Written for String {
    fn read(value: Value) -> Result<Self> {
        match value {
            Value::String(text) if text.contains('\0') => {
                Err(Error::invalid("text cannot hold a NUL"))
            }
            Value::String(text) => Ok(text),
            // It came as a number, from another language, so its spelling is already lost.
            Value::Number(number) if number.is_f64() => Err(Error::invalid(format!(
                "expected text, found the number {number}: quote it, since 3.10 would read as 3.1"
            ))),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            Value::Array(_) => Err(Error::invalid("expected one value, not a list")),
            Value::Object(_) => Err(Error::invalid("expected one value, not a table")),
            Value::Null => Err(Error::invalid("expected a value")),
        }
    }

    fn written(&self) -> Value {
        self.as_str().into()
    }
}

impl Written for Duration {
    fn read(value: Value) -> Result<Self> {
        parse_duration(&number_or_text(value)?)
    }

    fn written(&self) -> Value {
        format_duration(*self).into()
    }
}

/// A size in bytes.
impl Written for u64 {
    fn read(value: Value) -> Result<Self> {
        parse_size(&number_or_text(value)?)
    }

    fn written(&self) -> Value {
        format_size(*self).into()
    }
}

/// Rust, unlike JSON, writes a float with no exponent.
fn number_or_text(value: Value) -> Result<String> {
    match value.as_f64() {
        Some(number) if value.is_f64() => Ok(number.to_string()),
        _ => String::read(value),
    }
}

impl<T: Written> Written for Option<T> {
    fn read(value: Value) -> Result<Self> {
        T::read(value).map(Some)
    }

    fn written(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::written)
    }
}

/// Commands.
impl Written for Vec<Vec<String>> {
    fn read(value: Value) -> Result<Self> {
        let not_argv = || {
            Error::invalid("expected a list of commands, each a list of arguments")
                .with_hint(r#"write setup = [["sh", "-c", "make deps"], ["make"]]"#)
        };
        let list = |value| match value {
            Value::Array(items) => Ok(items.into_iter()),
            _ => Err(not_argv()),
        };
        list(value)?.map(|argv| list(argv)?.map(String::read).collect()).collect()
    }

    fn written(&self) -> Value {
        self.clone().into()
    }
}

/// Variables.
impl Written for BTreeMap<String, String> {
    fn read(value: Value) -> Result<Self> {
        let Value::Object(table) = value else { return Err(Error::invalid("expected a table")) };
        let read = |(name, value): (String, Value)| match String::read(value) {
            Ok(value) => Ok((name, value)),
            Err(error) => Err(Error::invalid(format!("{name:?}: {error}"))),
        };
        table.into_iter().map(read).collect()
    }

    fn written(&self) -> Value {
        self.iter().map(|(name, value)| (name.clone(), value.clone())).collect()
    }
}

//! The forms in which an option may be written, for `#[serde(deserialize_with)]`.
//!
//! These use visitors, where an untagged enum would be shorter, so that a value of the wrong type
//! is serde's `invalid_type`. Python raises that as a `TypeError`.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use crate::model::value::{HINT, to_serde};
use crate::{Error, parse_duration, parse_size};

/// The error for options that did not deserialize, with any hint back in its own field.
pub fn refusal(message: &str) -> Error {
    match message.rsplit_once(HINT) {
        Some((cause, hint)) => Error::invalid(cause).with_hint(hint),
        None => Error::invalid(message),
    }
}

/// Seconds, or text such as `90s` or `1h30m`.
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "Amount"))]
pub struct Seconds(pub Duration);

/// Bytes, or text such as `512KiB`.
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "Amount"))]
pub struct Size(pub u64);

#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only its schema is used")]
enum Amount {
    Number(f64),
    Text(String),
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = from.deserialize_any(NumberOrText("seconds, or text such as \"90s\""))?;
        parse_duration(&text).map(Self).map_err(to_serde)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = from.deserialize_any(NumberOrText("bytes, or text such as \"1MiB\""))?;
        parse_size(&text).map(Self).map_err(to_serde)
    }
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    Ok(Option::deserialize(from)?.map(|Seconds(duration)| duration))
}

/// A time such as `2030-01-31T09:00:00Z`, or a duration that counts back from now.
pub fn parse_moment(text: &str) -> crate::Result<Timestamp> {
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    let ago = parse_duration(text).map_err(|_| {
        Error::invalid(format!("{text:?} is neither a time nor a duration"))
            .with_hint("write a time with its zone, such as 2030-01-31T09:00:00Z, or how long ago, such as 10m")
    })?;
    Ok(Timestamp::now().checked_sub(ago).unwrap_or(Timestamp::MIN))
}

pub fn moment<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    let text = from.deserialize_any(NumberOrText("a time, or how long ago"))?;
    parse_moment(&text).map(Some).map_err(to_serde)
}

pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Ok(Option::deserialize(from)?.map(|Size(bytes)| bytes))
}

pub fn path<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    Ok(Option::deserialize(from)?.map(|OsText(path)| path.into()))
}

pub fn paths<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(Vec::deserialize(from)?.into_iter().map(|OsText(path)| path.into()).collect())
}

pub fn env<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(OsString, OsString)>, D::Error> {
    from.deserialize_map(Variables)
}

/// Turns a number into text, so that one parser decides which values are refused.
struct NumberOrText(&'static str);

impl Visitor<'_> for NumberOrText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(format!("{number:.9}"))
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }
}

/// Text, or bytes that need not be UTF-8.
struct OsText(OsString);

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(TextOrBytes)
    }
}

struct TextOrBytes;

impl Visitor<'_> for TextOrBytes {
    type Value = OsText;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<OsText, E> {
        Ok(OsText(text.into()))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<OsText, E> {
        Ok(OsText(OsStr::from_bytes(bytes).into()))
    }
}

struct Variables;

impl<'de> Visitor<'de> for Variables {
    type Value = Vec<(OsString, OsString)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut variables = Vec::new();
        while let Some((OsText(name), OsText(value))) = map.next_entry()? {
            variables.push((name, value));
        }
        Ok(variables)
    }
}

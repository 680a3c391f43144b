//! A profile as people type it. One rule holds for every key:
//!
//! - letter case does not count in a key or in a choice, and `-` is `_` there;
//! - a number or a flag may be in quotes;
//! - one value stands for a list of one, and for a table's main key.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Map, Value, json};

/// The tables that have a main key.
const MAIN_KEYS: [(&str, &str); 4] =
    [("network", "mode"), ("workspace", "mode"), ("build", "context"), ("ssh", "host")];

/// Whether two keys, or two choices, are the same.
pub fn is_same(typed: &str, known: &str) -> bool {
    typed.trim().replace('-', "_").eq_ignore_ascii_case(&known.replace('-', "_"))
}

/// Gives each key its one spelling and each table its long form, so that documents can be merged. The error is a
/// key that is there twice.
pub fn tidy<'a>(
    document: Value,
    known: impl Iterator<Item = &'a str> + Clone,
) -> Result<Value, String> {
    let Value::Object(top) = document else { return Ok(document) };
    let mut tidied = Map::new();
    for (key, value) in top {
        let key = known.clone().find(|known| is_same(&key, known)).map_or(key, Into::into);
        let main = MAIN_KEYS.iter().find(|(table, _)| *table == key).map(|(_, main)| *main);
        let value = match (key.as_str(), value, main) {
            // The names of variables are the user's own.
            ("env", value, _) => value,
            (_, Value::String(text), Some(main)) => json!({ main: text }),
            ("mounts", Value::Array(mounts), _) => {
                mounts.into_iter().map(tidy_mount).collect::<Result<_, _>>()?
            }
            ("mounts", one @ (Value::String(_) | Value::Object(_)), _) => json!([tidy_mount(one)?]),
            (_, value, _) => tidy_keys(value)?,
        };
        if tidied.insert(key.clone(), value).is_some() {
            return Err(key);
        }
    }
    Ok(tidied.into())
}

fn tidy_mount(mount: Value) -> Result<Value, String> {
    mount.as_str().map(super::mounts::lengthen).map_or_else(|| tidy_keys(mount), Ok)
}

fn tidy_keys(value: Value) -> Result<Value, String> {
    let Value::Object(table) = value else { return Ok(value) };
    let mut tidied = Map::new();
    for (key, value) in table {
        let key = key.to_ascii_lowercase().replace('-', "_");
        if tidied.insert(key.clone(), value).is_some() {
            return Err(key);
        }
    }
    Ok(tidied.into())
}

/// A value that is read as the type that its key has.
#[derive(Clone, Copy)]
pub struct Lenient<'a>(pub &'a Value);

macro_rules! unquoted {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.0.as_str().and_then(|text| text.trim().to_ascii_lowercase().parse().ok()) {
                Some(plain @ (Value::Number(_) | Value::Bool(_))) => plain.$method(visitor),
                _ => self.0.$method(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Lenient)).deserialize_any(visitor)
            }
            Value::Object(table) => MapDeserializer::new(
                table.iter().map(|(key, value)| (key.as_str(), Lenient(value))),
            )
            .deserialize_any(visitor),
            plain => plain.deserialize_any(visitor),
        }
    }

    unquoted!(deserialize_bool deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(_) | Value::Null => self.deserialize_any(visitor),
            _ => SeqDeserializer::new([self].into_iter()).deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match choices
            .iter()
            .find(|choice| self.0.as_str().is_some_and(|typed| is_same(typed, choice)))
        {
            Some(choice) => visitor.visit_enum((*choice).into_deserializer()),
            None => self.0.deserialize_enum(name, choices, visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 char str string bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct map
        struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

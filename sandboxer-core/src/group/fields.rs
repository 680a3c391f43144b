//! Reading the keys of one mapping in a compose file, so that none is passed over.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::compose::vetting::{is_nothing, not_honoured};
use crate::compose::{mistake, text_of};
use crate::{Error, Result, parse_duration, parse_size};

/// The keys that have not been read yet. Any value may be text, since a variable may have given it.
pub struct Fields {
    /// Such as `services.web`.
    place: String,
    rest: Map<String, Value>,
}

impl Fields {
    pub fn of(place: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(rest) => Ok(Self { place, rest }),
            Value::Null => Ok(Self { place, rest: Map::new() }),
            _ => Err(mistake(format!("{place} must be a mapping"))),
        }
    }

    pub fn place_of(&self, key: &str) -> String {
        format!("{}.{key}", self.place).trim_start_matches('.').into()
    }

    pub fn wrong(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        mistake(format!("{}: {cause}", self.place_of(key)))
    }

    /// The error for a value that a group has no means for.
    pub fn refuse(&self, key: &str, value: &str) -> Error {
        not_honoured(&format!("`{}: {value}`", self.place_of(key)))
    }

    /// Fails if a key is left that asks for anything.
    pub fn finish(&self) -> Result<()> {
        match self.rest.iter().find(|(key, value)| !key.starts_with("x-") && !is_nothing(value)) {
            Some((key, _)) => Err(not_honoured(&format!("`{}`", self.place_of(key)))),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.rest.shift_remove(key).filter(|value| !value.is_null())
    }

    /// Takes keys that change nothing for a program inside.
    pub fn skip(&mut self, keys: &[&str]) {
        self.rest.retain(|key, _| !keys.contains(&key.as_str()));
    }

    /// Takes keys that have no effect here, and gives the places of those that were there.
    pub fn ignore(&mut self, keys: &[&str]) -> Vec<String> {
        keys.iter().filter_map(|key| self.take(key).map(|_| self.place_of(key))).collect()
    }

    fn as_text(&self, key: &str, value: &Value) -> Result<String> {
        let text = text_of(value).filter(|text| !text.contains('\0'));
        text.ok_or_else(|| self.wrong(key, "expected text"))
    }

    /// Empty text counts as none.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        let text = self.take(key).map(|value| self.as_text(key, &value)).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    pub fn required(&mut self, key: &str) -> Result<String> {
        self.text(key)?.ok_or_else(|| self.wrong(key, "it is missing"))
    }

    pub fn read<T, E: std::fmt::Display>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        self.text(key)?.map(|text| parse(&text).map_err(|cause| self.wrong(key, cause))).transpose()
    }

    pub fn parsed<T: FromStr<Err: std::fmt::Display>>(&mut self, key: &str) -> Result<Option<T>> {
        self.read(key, str::parse)
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.read(key, |text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Ok(true),
            "false" | "no" | "n" | "off" => Ok(false),
            _ => Err("expected true or false"),
        })
    }

    pub fn duration(&mut self, key: &str) -> Result<Option<Duration>> {
        self.read(key, parse_duration)
    }

    pub fn size(&mut self, key: &str) -> Result<Option<u64>> {
        self.read(key, size)
    }

    /// A number that YAML has read is decimal, and text is octal.
    pub fn mode(&mut self, key: &str) -> Result<Option<u32>> {
        match self.rest.get(key).is_some_and(Value::is_number) {
            true => self.parsed(key),
            false => self.read(key, |text| u32::from_str_radix(text.trim_start_matches("0o"), 8)),
        }
    }

    fn items(&mut self, key: &str) -> Result<Vec<Value>> {
        match self.take(key) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => Ok(items),
            Some(_) => Err(self.wrong(key, "expected a list")),
        }
    }

    pub fn texts(&mut self, key: &str) -> Result<Vec<String>> {
        self.items(key)?.iter().map(|item| self.as_text(key, item)).collect()
    }

    /// A list of words, or a line that `split` makes those of.
    pub fn words(
        &mut self,
        key: &str,
        split: impl FnOnce(&str) -> Option<Vec<String>>,
    ) -> Result<Option<Vec<String>>> {
        match self.rest.get(key) {
            Some(Value::Array(_)) => self.texts(key).map(Some),
            _ => {
                let line = self.take(key).map(|value| self.as_text(key, &value)).transpose()?;
                line.map(|line| {
                    split(&line).ok_or_else(|| self.wrong(key, "a quote is never closed"))
                })
                .transpose()
            }
        }
    }

    pub fn table(&mut self, key: &str) -> Result<Self> {
        Self::of(self.place_of(key), self.take(key).unwrap_or_default())
    }

    pub fn has(&self, key: &str) -> bool {
        self.rest.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn list(&mut self, key: &str) -> Result<Vec<Self>> {
        self.items(key)?.into_iter().map(|item| Self::of(self.place_of(key), item)).collect()
    }

    /// A mapping of mappings.
    pub fn tables(&mut self, key: &str) -> Result<Vec<(String, Self)>> {
        let Self { place, rest } = self.table(key)?;
        let table =
            |(name, value)| Ok((String::clone(&name), Self::of(format!("{place}.{name}"), value)?));
        rest.into_iter().map(table).collect()
    }

    /// A mapping of texts.
    pub fn variables(&mut self, key: &str) -> Result<BTreeMap<String, String>> {
        let table = self.table(key)?;
        let given = table.rest.iter().filter(|(_, value)| !value.is_null());
        given.map(|(name, value)| Ok((name.clone(), table.as_text(name, value)?))).collect()
    }
}

/// To Compose, `1gb` is as binary as `1g`.
pub fn size(text: &str) -> Result<u64> {
    parse_size(text.trim().trim_end_matches(['b', 'B']))
}

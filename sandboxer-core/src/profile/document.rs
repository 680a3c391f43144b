//! From a file and its overrides to a [`Profile`].

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::origin::Origin;
use super::{Profile, catalog, lenient, spelling};
use crate::{Error, ErrorCode, Result};

pub(super) const KEYS: [&str; 23] = [
    "backend",
    "image",
    "build",
    "pull",
    "ids",
    "user",
    "command",
    "capabilities",
    "setuid",
    "ttl",
    "max_ttl",
    "setup",
    "read_only",
    "toolchains",
    "mounts",
    "env",
    "workspace",
    "exec",
    "credentials",
    "limits",
    "network",
    "group",
    "ssh",
];

/// A change to a profile.
#[derive(Clone)]
pub enum Override {
    /// A dotted key, and a value as it was typed.
    Typed(String, String),
    /// Keys and values in the shape of a profile.
    Tables(Value),
}

impl Override {
    fn into_tables(self) -> Result<Value> {
        let invalid = |message| Err(Error::new(ErrorCode::InvalidProfile, message));
        match self {
            Self::Tables(tables @ Value::Object(_)) => Ok(tables),
            Self::Tables(_) => invalid("the overrides must be a table of keys and values".into()),
            Self::Typed(key, _)
                if key.split('.').count() > 8 || key.split('.').any(str::is_empty) =>
            {
                invalid(format!("{key:?} is not a key such as exec.timeout"))
            }
            Self::Typed(key, text) => {
                let value = spelling::of_override(&key, &text);
                Ok(key
                    .rsplit('.')
                    .fold(value, |inner, name| Value::from_iter([(name.trim(), inner)])))
            }
        }
    }
}

/// Tables merge key by key; anything else replaces what was there.
fn merge(base: &mut Value, change: Value) {
    match (base, change) {
        (Value::Object(base), Value::Object(changes)) => {
            for (key, change) in changes {
                merge(base.entry(key).or_insert(Value::Null), change);
            }
        }
        (base, change) => *base = change,
    }
}

/// A null override returns a key to its default.
fn drop_nulls(table: &mut Map<String, Value>) {
    table.retain(|_, value| !value.is_null());
    table.values_mut().filter_map(Value::as_object_mut).for_each(drop_nulls);
}

impl Profile {
    /// `backends` are the names that `backend` may have, and those of the tables that backends read.
    pub(crate) fn load(
        reference: Option<&Path>,
        overrides: Vec<Override>,
        backends: &[&str],
    ) -> Result<Self> {
        Self::from_origin(catalog::find(reference)?, overrides, backends)
    }

    pub(super) fn from_origin(
        mut origin: Origin,
        overrides: Vec<Override>,
        backends: &[&str],
    ) -> Result<Self> {
        let known = || KEYS.iter().chain(backends).copied();
        let tidy = |origin: &Origin, document| {
            lenient::tidy(document, known())
                .map_err(|key| origin.mistake(&[&key], "is there twice, in two spellings"))
        };
        let document =
            spelling::of_file(&origin.text).map_err(|error| origin.syntax_error(&error))?;
        let mut document = tidy(&origin, document)?;
        let host = std::env::var("SANDBOXER_HOST").ok().filter(|host| !host.is_empty());
        let from_env =
            host.map(|host| Override::Tables(serde_json::json!({ "ssh": { "host": host } })));
        for change in from_env.into_iter().chain(overrides) {
            let change = tidy(&origin, change.into_tables()?)?;
            merge(&mut origin.overrides, change.clone());
            merge(&mut document, change);
        }
        if let Some(table) = document.as_object_mut() {
            drop_nulls(table);
            if let Some(key) = table.keys().find(|key| known().all(|known| known != *key)) {
                return Err(origin.unknown(&[key], "key", key, known()));
            }
        }

        let mut profile: Self = origin.read(&[], &document)?;
        profile.origin = Arc::new(origin);
        profile.check(backends)?;
        profile.check_build()?;
        profile.check_mounts()?;
        profile.check_network(&document["network"])?;
        Ok(profile)
    }
}

//! Parsers for the values of flags.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use sandboxer_core::{Error, Timestamp};

pub fn duration(text: &str) -> Result<Duration, String> {
    sandboxer_core::parse_duration(text).map_err(with_hint)
}

pub fn moment(text: &str) -> Result<Timestamp, String> {
    sandboxer_core::options::parse_moment(text).map_err(with_hint)
}

pub fn size(text: &str) -> Result<u64, String> {
    sandboxer_core::parse_size(text).map_err(with_hint)
}

pub fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').ok_or("expected KEY=VALUE, such as exec.timeout=30s")?;
    Ok((key.trim().into(), value.into()))
}

/// Each is `NAME=VALUE`, or a `NAME` that takes its value from this environment if it has one there.
pub fn assignments(texts: &[String]) -> BTreeMap<String, String> {
    let value = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    texts.iter().filter_map(value).collect()
}

pub fn repo_input(text: OsString) -> Result<PathBuf, &'static str> {
    let input = split_assignment(&text).filter(|(name, _)| name == "repo");
    input.map(|(_, path)| path.into()).ok_or("the only input is `repo`: write repo=PATH")
}

pub fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let inherited = || Some((text.clone(), std::env::var_os(&text)?));
    split_assignment(&text).or_else(inherited).ok_or("it has no value here or in the environment")
}

fn with_hint(error: Error) -> String {
    error.hint().map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"))
}

fn split_assignment(text: &OsString) -> Option<(OsString, OsString)> {
    let mut parts =
        text.as_bytes().splitn(2, |byte| *byte == b'=').map(std::ffi::OsStr::from_bytes);
    Some((parts.next()?.into(), parts.next()?.into()))
}

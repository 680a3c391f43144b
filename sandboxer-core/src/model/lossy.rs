//! Paths in JSON, which has no way to hold bytes that are not UTF-8.

use std::ffi::OsStr;
use std::path::PathBuf;

use serde::Serializer;

pub fn one<S: Serializer>(path: &impl AsRef<OsStr>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.as_ref().to_string_lossy())
}

pub fn all<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

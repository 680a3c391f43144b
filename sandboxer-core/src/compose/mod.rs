//! Compose files: reading them, and judging what they ask for. Groups and `compose-ssh` both start from here.

mod forms;
mod merge;
mod project;
mod variables;
pub mod vetting;
pub mod yaml;

use std::path::{Path, PathBuf};

use serde_json::Value;

pub use forms::{absolute, text_of};
pub use project::Project;

use crate::Error;
use crate::model::printable;

/// What a folder's compose file is called, best first.
pub const FILES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];

/// What the override beside a compose file is called, best first.
pub fn overrides_of(file: &Path) -> [PathBuf; 2] {
    ["override.yaml", "override.yml"].map(|end| file.with_extension(end))
}

/// The most that one file may hold.
pub const MAX_FILE: u64 = 1 << 20;

/// The entries of a mapping, or none.
pub fn entries(value: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    value.as_object_mut().into_iter().flatten()
}

/// The items of a list, or the one value that stands for a list.
pub fn items(value: Option<&mut Value>) -> &mut [Value] {
    match value {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => &mut [],
        Some(one) => std::slice::from_mut(one),
    }
}

/// Something is wrong with a compose file.
pub fn mistake(cause: impl AsRef<str>) -> Error {
    Error::invalid(printable(cause.as_ref()))
}

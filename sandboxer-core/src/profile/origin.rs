//! The file and the overrides that a profile was read from.

use std::path::PathBuf;

use serde_json::Value;

/// What a profile was read from.
#[derive(Default)]
pub struct Origin {
    pub name: String,
    pub path: Option<PathBuf>,
    pub text: String,
    /// All overrides, merged.
    pub overrides: Value,
}

impl std::fmt::Debug for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

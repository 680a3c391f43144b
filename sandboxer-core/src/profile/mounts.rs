//! The profile's `mounts` and `toolchains`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Profile;
use crate::Result;

const MAX_MOUNTS: usize = 128;

crate::model::words! {
    /// The programs and package caches of one language.
    Toolchain {
        /// Each of the others that the host has.
        Auto,
        /// Python, with pyenv, uv and virtualenvs.
        Python,
        /// Node.js, with nvm.
        Node,
        /// Rust, with rustup.
        Rust,
        /// Go.
        Go,
        /// Java, with Maven and Gradle.
        Java,
    }
}

/// A file or a folder of the host that is shown inside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// Its path on the host.
    pub source: PathBuf,
    /// Its path inside, in which `~` is the sandbox's home. The default is the same place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<PathBuf>,
    /// What becomes of writes.
    #[serde(default)]
    pub mode: MountMode,
}

crate::model::words! {
    /// What becomes of a write to a mount.
    #[derive(Default)]
    MountMode {
        /// It is refused.
        #[default]
        ReadOnly,
        /// It stays inside.
        Layered,
        /// It reaches the host.
        ReadWrite,
    }
}

/// The table that `SOURCE[:TARGET][:MODE]` is short for.
pub fn lengthen(text: &str) -> Value {
    let (source, rest) = text.split_once(':').unwrap_or((text, ""));
    let (target, mode) = match rest.starts_with(['/', '~']) {
        true => rest.split_once(':').unwrap_or((rest, "")),
        false => ("", rest),
    };
    let mode = match mode.to_ascii_lowercase().as_str() {
        "" | "ro" => "read_only",
        "rw" => "read_write",
        _ => mode,
    };
    json!({ "source": source, "target": Some(target).filter(|it| !it.is_empty()), "mode": mode })
}

impl Profile {
    pub(super) fn check_mounts(&mut self) -> Result<()> {
        if self.mounts.len() > MAX_MOUNTS {
            return Err(self.mistake("mounts", format!("may have at most {MAX_MOUNTS} entries")));
        }
        let check = |mount: &Mount| {
            let source = self.host_path("mounts", &mount.source)?;
            let check_target = |target: &Path| self.host_path("mounts", target).map(drop);
            mount.target.as_deref().map_or(Ok(()), check_target)?;
            Ok(Mount { source, ..mount.clone() })
        };
        self.mounts = self.mounts.iter().map(check).collect::<Result<_>>()?;
        Ok(())
    }
}

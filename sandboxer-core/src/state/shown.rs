//! What a sandbox with no image is shown of the host, besides its system.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// It is found at the create, from the caller's variables, and holds for every later start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostTools {
    /// Each comes before those that lie in it.
    pub shown: Vec<Shown>,
    pub env: Vec<(String, String)>,
    /// The folders that go in front of the usual `PATH`. A relative one starts at the workspace.
    pub path: Vec<PathBuf>,
    /// About the programs that the host has, and that cannot be shown.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shown {
    /// Its path inside.
    pub target: PathBuf,
    pub what: What,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum What {
    ReadOnly(PathBuf),
    Layered(PathBuf),
    ReadWrite(PathBuf),
    /// An empty folder of the sandbox's own, for a program that writes beside its caches.
    Scratch,
    Text(String),
    Link(PathBuf),
    /// An empty file or folder, over one that may hold a secret.
    Hidden,
}

impl What {
    /// The path of the host that it shows.
    pub fn source(&self) -> Option<&PathBuf> {
        match self {
            Self::ReadOnly(source) | Self::Layered(source) | Self::ReadWrite(source) => {
                Some(source)
            }
            _ => None,
        }
    }
}

impl HostTools {
    pub fn is_empty(&self) -> bool {
        self.shown.is_empty() && self.path.is_empty() && self.warnings.is_empty()
    }

    /// Where the workload can write, and no snapshot looks.
    pub fn writable(&self) -> impl Iterator<Item = &PathBuf> {
        let is_writable = |shown: &&Shown| {
            matches!(shown.what, What::Layered(_) | What::ReadWrite(_) | What::Scratch)
        };
        self.shown.iter().filter(is_writable).map(|shown| &shown.target)
    }

    /// The paths of the host that show at their own place.
    pub fn in_place(&self) -> impl Iterator<Item = &PathBuf> {
        self.shown.iter().filter_map(|shown| shown.what.source().filter(|it| **it == shown.target))
    }
}

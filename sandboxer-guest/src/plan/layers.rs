//! What the host asks of the role `layers`, which works on files that have an image's owners.
//!
//! Its one argument is a [`LayerJob`] in JSON, which needs no room on a disk. It answers on stdout with a
//! `Result<Report, Fault>` in JSON.

use serde::{Deserialize, Serialize};

use super::ids::Mapping;
use crate::layer::{Amount, Placement};

/// A task, to be done as root of a user namespace.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LayerJob {
    pub mapping: Mapping,
    /// The folder that the task's paths are relative to.
    pub state_dir: String,
    pub task: Task,
}

/// Each folder that is written must exist, and belong to the image's root.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Task {
    /// Applies the tar on stdin.
    Unpack {
        to: RootFs,
        limit: Amount,
    },
    Copy {
        from: Layers,
        to: String,
        limit: Amount,
    },
    /// Writes a tar to the new file `to`.
    Pack {
        from: Layers,
        to: String,
        limit: Amount,
    },
    /// Writes a tar of what the patterns name to the new file `to`.
    Select {
        from: Vec<String>,
        patterns: Vec<String>,
        to: String,
        limit: Amount,
    },
    /// Adds the sources on stdin.
    Place {
        to: RootFs,
        placement: Placement,
        limit: Amount,
    },
    /// Takes these mount points out of the top one of the layers, and writes that as a tar to the new file `to`.
    PackStep {
        from: Layers,
        stubs: Vec<String>,
        to: String,
        limit: Amount,
    },
    Measure(Layers),
    Remove(String),
    /// Fails unless this overlay works.
    Probe(RootFs),
}

/// The paths of a [`Merge`](crate::layer::Merge).
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Layers {
    pub trees: Vec<String>,
    pub keeps_marks: bool,
    pub only: Option<std::path::PathBuf>,
}

/// The folders of a root filesystem. Lower layers are listed bottom first.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum RootFs {
    /// One folder with all of it.
    Plain(String),
    /// The same, for a folder that must never change.
    ReadOnly(String),
    /// `work` is empty, and on the filesystem of `upper`.
    Overlay { lower: Vec<String>, upper: String, work: String },
    /// An overlay whose writes go to a little memory, and are thrown away.
    Throwaway { lower: Vec<String> },
}

//! Writing a sandbox's work into a folder of the host: `apply`, a pull, and `undo`.
//!
//! Each first checks that the host has not moved on, then keeps what it is about to replace in the
//! journal, and then has a process of its own make all of the changes or none.

mod check;
mod commits;
mod diff;
mod git_dirs;
mod journal;
mod links;
mod pull;
mod recorder;
mod role;
mod undo;
mod write;

use std::path::PathBuf;

use serde::Serialize;

use crate::Change;
use crate::model::lossy;

pub use diff::Apply;
pub(crate) use journal::{History, Journal};
pub(crate) use links::refuse_sandbox_links;
pub(crate) use pull::Pull;
pub(crate) use role::run_role;
pub use undo::Undo;

/// What an `apply` or an `undo` did, or would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ApplyReport {
    /// The folder of the host.
    #[serde(serialize_with = "lossy::one")]
    pub folder: PathBuf,
    /// What was written or deleted there, sorted by path. What was already as it should be is not listed.
    pub changes: Vec<Change>,
    /// The refs that now hold the sandbox's commits, such as `refs/remotes/sandboxer/ID/main`.
    pub refs: Vec<String>,
    /// What stayed behind: the `.git` of each repository with commits that could not be brought, each git
    /// directory under another name, and all that the diff omits.
    #[serde(serialize_with = "lossy::all")]
    pub omitted: Vec<PathBuf>,
    /// For an `undo`: a folder that holds, for a week, the files that it replaced or deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<PathBuf>,
}

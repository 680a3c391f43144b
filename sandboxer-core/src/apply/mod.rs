//! Writing a sandbox's work into a folder of the host: `apply`, a pull, and `undo`.
//!
//! Each first checks that the host has not moved on, then keeps what it is about to replace in the
//! journal, and then has a process of its own make all of the changes or none.

mod check;
mod commits;
mod diff;
mod git_dirs;
mod graft;
mod inside;
mod journal;
mod lfs;
mod links;
mod merge;
mod pull;
mod recorder;
mod refs_inside;
mod role;
mod three_way;
mod undo;
mod write;

use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use serde::Serialize;

use crate::model::lossy;
use crate::{Change, Error, ErrorCode, Result};

pub use diff::Apply;
pub(crate) use inside::Inbound;
pub(crate) use journal::{History, Journal};
pub(crate) use links::refuse_sandbox_links;
pub(crate) use pull::Pull;
pub(crate) use refs_inside::{Incoming, RefsReset};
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
    /// The files in which both sides' changes were merged.
    #[serde(serialize_with = "lossy::all")]
    pub merged: Vec<PathBuf>,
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

/// The real path of a folder that changes are to go to or come from. `source` is the sandbox's repo.
pub(crate) fn existing_folder(folder: &Path, source: Option<&Path>) -> Result<PathBuf> {
    if source == Some(folder) && !folder.is_dir() {
        let message = format!("the sandbox's repo, {folder:?}, has been moved or removed");
        return Err(Error::new(ErrorCode::FileNotFound, message).with_hint(
            "put a link to its new place there; `apply` and `fetch` also take the new folder",
        ));
    }
    let action = || format!("cannot use the folder {folder:?}");
    let real = folder.canonicalize().context(action)?;
    if real.is_dir() { Ok(real) } else { Err(Error::os(action(), rustix::io::Errno::NOTDIR)) }
}

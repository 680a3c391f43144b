//! One sandbox's folder, and the lock on it.

mod reserve;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::{self, Force};

use super::Lock;
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, SandboxId};

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    id: SandboxId,
}

impl Folder {
    pub(super) fn new(path: PathBuf, id: SandboxId) -> Self {
        Self { path, id }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    /// While this exists, the sandbox keeps the snapshot's storage that it rests on.
    pub fn changes(&self) -> PathBuf {
        self.path.join("changes")
    }

    /// Locked by the process that swaps the sandbox's folders in a rollback.
    pub fn swapping(&self) -> PathBuf {
        self.changes().join("swapping")
    }

    pub fn baseline(&self) -> PathBuf {
        self.changes().join("baseline")
    }

    /// The folder's lock, or `None` if someone else holds it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let folder = File::open(&self.path).map_err(|error| self.failed("open", error))?;
        let lock = Lock::try_on(folder).map_err(|error| self.failed("lock", error))?;
        if lock.as_ref().is_some_and(Lock::is_unlinked) { Err(self.not_found()) } else { Ok(lock) }
    }

    /// The right to change the sandbox's record or to remove its folder.
    pub async fn lock(&self) -> Result<Lock> {
        Lock::wait_for(|| self.try_lock()).await
    }

    pub async fn remove(&self, _lock: &Lock) -> Result<()> {
        let path = self.path.clone();
        blocking(move |_| remove_tree(&path)).await
    }

    pub(super) fn not_found(&self) -> Error {
        let state = self.path.ancestors().nth(2).unwrap_or(&self.path);
        Error::new(
            ErrorCode::SandboxNotFound,
            format!("there is no sandbox {} in {state:?}", self.id),
        )
        .with_hint("`sandboxer list` shows those that exist")
    }

    /// The error for `verb` having failed on this folder, or on a file of ours in it.
    pub(super) fn failed(&self, verb: &str, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => self.not_found(),
            _ => Error::os(
                format_args!("cannot {verb} the state of {} in {:?}", self.id, self.path),
                error,
            ),
        }
    }
}

/// Removes whatever is at `path`, whatever its modes. Nothing there is no error.
pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let removed =
        File::open(parent).and_then(|parent| Ok(tree::remove(parent.as_fd(), name, Force::Yes)?));
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.exists() => Ok(()),
        removed => Ok(removed.context(|| format!("cannot remove {path:?}"))?),
    }
}

//! One sandbox's folder, and the lock on it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use sandboxer_guest::tree::{self, Force};
use sandboxer_guest::wire::Context;

use crate::{Error, ErrorCode, Result, SandboxId};

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    id: SandboxId,
}

/// The right to change a sandbox's record or to remove its folder.
pub(crate) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do: a child that was forked meanwhile shares the lock.
        let _ = rustix::fs::flock(&self.0, FlockOperation::Unlock);
    }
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

    /// `None` if someone else holds it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        let folder = File::open(&self.path).map_err(|error| self.failed("open", error))?;
        match rustix::fs::flock(&folder, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => Ok(None),
            Err(errno) => Err(self.failed("lock", errno.into())),
            Ok(()) if folder.metadata()?.nlink() == 0 => Err(self.not_found()),
            Ok(()) => Ok(Some(Lock(folder))),
        }
    }

    /// Polls, because a thread that is blocked in `flock` could not be cancelled.
    pub async fn lock(&self) -> Result<Lock> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(lock) = self.try_lock()? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(50));
        }
    }

    pub async fn remove(&self, _lock: &Lock) -> Result<()> {
        let path = self.path.clone();
        crate::workspace::blocking(move |_| remove_tree(&path)).await
    }

    pub(super) fn not_found(&self) -> Error {
        let state = self.path.ancestors().nth(2).unwrap_or(&self.path);
        Error::new(
            ErrorCode::SandboxNotFound,
            format!("there is no sandbox {} in {state:?}", self.id),
        )
        .with_hint("`sandboxer list` shows those that exist")
    }

    /// `verb` failed on this folder or a file of ours in it.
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

//! A lock on a file or a folder, among processes and threads alike.
//!
//! NFS passes the `flock` of a file to the server, and NFSv4 refuses an exclusive one unless the file
//! is open for writing. The `flock` of a folder stays on the client, so it works, but for one host only.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use sandboxer_guest::error::Context;

use crate::Result;

pub(crate) struct Lock(Option<File>);

impl Lock {
    /// An exclusive lock on a folder, or on a file that is open for writing. `None` if another holds it.
    pub fn try_on(file: File) -> io::Result<Option<Self>> {
        Self::attempt(file, FlockOperation::NonBlockingLockExclusive)
    }

    /// A lock that others can hold too. `None` if someone holds an exclusive one.
    pub fn try_shared(file: File) -> io::Result<Option<Self>> {
        Self::attempt(file, FlockOperation::NonBlockingLockShared)
    }

    /// Waits for an exclusive lock on a file or a folder.
    pub async fn on_path(path: &Path) -> Result<Self> {
        let open = || File::options().read(true).write(!path.is_dir()).open(path);
        let attempt = || open().and_then(Self::try_on).context(|| format!("cannot lock {path:?}"));
        Self::wait_for(|| Ok(attempt()?)).await
    }

    fn attempt(file: File, operation: FlockOperation) -> io::Result<Option<Self>> {
        match rustix::fs::flock(&file, operation) {
            Err(Errno::WOULDBLOCK) => Ok(None),
            Err(error) => Err(error.into()),
            Ok(()) => Ok(Some(Self(Some(file)))),
        }
    }

    /// Polls, because a thread that is blocked in `flock` could not be cancelled.
    pub async fn wait_for(mut attempt: impl FnMut() -> Result<Option<Self>>) -> Result<Self> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(lock) = attempt()? {
                return Ok(lock);
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(50));
        }
    }

    /// Whether the file or folder was removed before the lock was taken.
    pub fn is_unlinked(&self) -> bool {
        self.0.as_ref().and_then(|file| file.metadata().ok()).is_some_and(|file| file.nlink() == 0)
    }

    /// The lock then lasts until the last copy of the descriptor is closed, in any process.
    pub fn into_file(mut self) -> File {
        self.0.take().expect("only this method takes the file")
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do: a child that was forked meanwhile shares the lock.
        if let Some(file) = &self.0 {
            let _ = rustix::fs::flock(file, FlockOperation::Unlock);
        }
    }
}

/// A stand-in for NFS: a local `fcntl` lock has the rule of NFSv4's `flock` on a descriptor's mode.
#[cfg(test)]
#[tokio::test]
async fn a_file_is_locked_through_a_descriptor_that_nfs_accepts() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let as_on_nfs = |file| rustix::fs::fcntl_lock(file, FlockOperation::NonBlockingLockExclusive);
    assert_eq!(as_on_nfs(File::open(&file).unwrap()), Err(Errno::BADF));
    assert_eq!(as_on_nfs(Lock::on_path(file.path()).await.unwrap().into_file()), Ok(()));
}

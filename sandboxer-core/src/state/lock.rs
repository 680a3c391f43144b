//! A lock on a file or a folder, among processes and threads alike.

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
    /// `None` if someone else holds it.
    pub fn try_on(file: File) -> io::Result<Option<Self>> {
        Self::attempt(file, FlockOperation::NonBlockingLockExclusive)
    }

    /// One that others can hold too. `None` if someone holds it alone.
    pub fn try_shared(file: File) -> io::Result<Option<Self>> {
        Self::attempt(file, FlockOperation::NonBlockingLockShared)
    }

    pub async fn on_path(path: &Path) -> Result<Self> {
        let attempt =
            || File::open(path).and_then(Self::try_on).context(|| format!("cannot lock {path:?}"));
        Self::wait_for(|| Ok(attempt()?)).await
    }

    fn attempt(file: File, operation: FlockOperation) -> io::Result<Option<Self>> {
        match rustix::fs::flock(&file, operation) {
            Err(Errno::WOULDBLOCK) => Ok(None),
            locked => Ok(locked.map(|()| Some(Self(Some(file))))?),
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

    /// Whether what it locks was removed before the lock was had.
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

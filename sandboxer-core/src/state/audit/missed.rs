//! The count of requests that were served while a full disk had no room for their lines.
//!
//! The count is the length of a file that is all hole, so that it takes no block.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use jiff::Timestamp;
use rustix::fs::FlockOperation;

use super::is_full;
use crate::state::Folder;

const FILE: &str = "audit.missed";

/// Requests that are not in the log.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Missed {
    pub count: u64,
    /// When the count last changed.
    pub time: Timestamp,
}

impl Missed {
    /// The missed requests that the log does not yet mention.
    pub fn read(folder: &Folder) -> Option<Self> {
        Self::of(&fs::metadata(path(folder)).ok()?)
    }

    /// Adds `change`, which may be negative, to the count.
    pub fn add(folder: &Folder, change: i64) -> io::Result<()> {
        let add = |file: &File| file.set_len(file.metadata()?.len().saturating_add_signed(change));
        match locked(folder, add) {
            // With no inode left, the reserve's own is the last.
            Err(error) if is_full(&error) && folder.free_reserve() => locked(folder, add),
            added => added,
        }
    }

    /// Hands any count to `log`, and forgets it if that succeeds.
    pub fn flush(folder: &Folder, log: impl Fn(Self) -> io::Result<()>) -> io::Result<()> {
        let path = path(folder);
        if !path.exists() {
            return Ok(());
        }
        locked(folder, |file| {
            if let Some(missed) = Self::of(&file.metadata()?) {
                log(missed)?;
            }
            fs::remove_file(&path)
        })
    }

    fn of(file: &fs::Metadata) -> Option<Self> {
        let time = Timestamp::new(file.mtime(), file.mtime_nsec() as i32).unwrap_or_default();
        (file.len() > 0).then_some(Self { count: file.len(), time })
    }
}

fn path(folder: &Folder) -> PathBuf {
    folder.path().join(FILE)
}

/// The lock is held for a system call or two, so this waits for it in place.
fn locked(folder: &Folder, change: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    loop {
        let mut options = File::options();
        let file =
            options.write(true).create(true).truncate(false).mode(0o600).open(path(folder))?;
        rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
        // Whoever had the lock may have removed the file.
        let changed = (file.metadata()?.nlink() > 0).then(|| change(&file));
        // Closing would not do: a child that was forked meanwhile shares the lock.
        rustix::fs::flock(&file, FlockOperation::Unlock)?;
        if let Some(changed) = changed {
            return changed;
        }
    }
}

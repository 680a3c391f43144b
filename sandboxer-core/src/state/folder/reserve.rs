//! Room that is set aside on the state directory's disk, for when a workload has filled the rest.
//!
//! It is one file of allocated blocks, shared by all sandboxes. Each request puts back what was taken
//! from it, once there is room again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::fs::FallocateFlags;

use super::Folder;
use crate::state::{GUESTS, RESERVE};
use crate::{ErrorCode, Result};

/// The reserve's size, unless that is more than a sixteenth of the disk.
const SIZE: u64 = 16 << 20;

impl Folder {
    /// Runs `write`, and once more if it met a full disk and the reserve could be given up for it.
    pub fn with_reserve<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(error) if error.code() == ErrorCode::NoSpace && self.free_reserve() => write(),
            written => written,
        }
    }

    /// Gives the reserved room back to the disk. `false` if there was none left.
    pub fn free_reserve(&self) -> bool {
        fs::remove_file(self.reserve()).is_ok()
    }

    /// Gives back `bytes` of the reserve, unless that would leave less than half for getting the work out.
    pub(in crate::state) fn borrow_from_reserve(&self, bytes: u64) -> bool {
        let shrink = || -> io::Result<bool> {
            let file = File::options().write(true).open(self.reserve())?;
            let left = file.metadata()?.len().saturating_sub(bytes);
            let (size, _) = self.size_and_free()?;
            if left < size / 2 {
                return Ok(false);
            }
            file.set_len(left)?;
            Ok(true)
        };
        shrink().unwrap_or(false)
    }

    /// Makes the reserve whole, if the disk can spare that. It fails on a filesystem that cannot
    /// allocate ahead, and requests go on without one.
    pub(in crate::state) fn refill_reserve(&self) -> io::Result<()> {
        let path = self.reserve();
        let held = fs::metadata(&path).map_or(0, |file| file.len());
        if held >= SIZE {
            return Ok(());
        }
        let (size, free) = self.size_and_free()?;
        // The first room that is freed is for whoever freed it.
        if held < size && free >= 3 * size {
            let file =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)?;
        }
        Ok(())
    }

    /// The reserve's full size, and the free space beside it.
    fn size_and_free(&self) -> io::Result<(u64, u64)> {
        let disk = rustix::fs::statvfs(&self.path)?;
        Ok((SIZE.min(disk.f_blocks * disk.f_frsize / 16), disk.f_bavail * disk.f_frsize))
    }

    fn reserve(&self) -> PathBuf {
        self.path.ancestors().nth(2).unwrap_or(&self.path).join(GUESTS).join(RESERVE)
    }
}

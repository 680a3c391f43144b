//! Removing a tree that a workload made: of any depth, with any modes, and with links to anywhere.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags, fstat};
use rustix::io::{Errno, Result};

use super::access::inode;
use super::{Force, names, open_folder};

/// A folder above the one that is open.
struct Level {
    /// Checked on the way back up, in case the folder below it was moved meanwhile.
    inode: (u64, u64),
    entered: OsString,
    left: Vec<OsString>,
}

/// Removes `name` and all below it. It follows no link, and holds two descriptors at any depth.
pub fn remove(parent: BorrowedFd, name: &OsStr, force: Force) -> Result<()> {
    if remove_leaf(parent, name)? {
        return Ok(());
    }
    let mut folder = enter(parent, name, force)?;
    let mut left = names(&folder)?;
    let mut above = Vec::new();
    loop {
        if let Some(name) = left.pop() {
            match remove_leaf(folder.as_fd(), &name) {
                Ok(true) | Err(Errno::NOENT) => continue,
                removed => removed?,
            };
            let inner = enter(folder.as_fd(), &name, force)?;
            let left = std::mem::replace(&mut left, names(&inner)?);
            above.push(Level { inode: inode(&fstat(&folder)?), entered: name, left });
            folder = inner;
        } else if let Some(level) = above.pop() {
            folder = open_folder(&folder, "..")?;
            if inode(&fstat(&folder)?) != level.inode {
                return Err(Errno::STALE);
            }
            rustix::fs::unlinkat(&folder, &level.entered, AtFlags::REMOVEDIR)?;
            left = level.left;
        } else {
            return rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR);
        }
    }
}

/// Removes anything but a folder that has entries, and says whether it did.
pub fn remove_leaf(parent: BorrowedFd, name: &OsStr) -> Result<bool> {
    let removed = match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    };
    match removed {
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        removed => removed.map(|()| true),
    }
}

/// Opens a folder. With `force`, its owner can write to it afterwards.
pub(super) fn enter(parent: BorrowedFd, name: &OsStr, force: Force) -> Result<OwnedFd> {
    let folder = match open_folder(parent, name) {
        Err(Errno::ACCESS) if force == Force::Yes => {
            // `fchmodat` would follow a link put there meanwhile, and `fchmod` refuses `O_PATH`.
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let handle = rustix::fs::openat(parent, name, flags, Mode::empty())?;
            rustix::fs::chmod(crate::sys::path_of(&handle), Mode::RWXU)?;
            open_folder(&handle, ".")
        }
        folder => folder,
    }?;
    if force == Force::Yes && fstat(&folder)?.st_mode & 0o700 != 0o700 {
        rustix::fs::fchmod(&folder, Mode::RWXU)?;
    }
    Ok(folder)
}

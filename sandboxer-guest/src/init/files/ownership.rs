//! Whose the files of a workspace are: the workload's, and once there are members also their group's.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use crate::sys::{self, Credentials};
use crate::tree::{self, Cursor};

type Visit<'a> = dyn Fn(BorrowedFd, &Stat) -> Result<()> + 'a;

/// Gives `owner` what is root's, or belongs to the owner of `path` itself.
pub fn hand_over(path: &Path, owner: &Credentials) -> Result<()> {
    let owners = [0, rustix::fs::stat(path)?.st_uid];
    if owners == [0, 0] && owner.uid.is_root() {
        return Ok(());
    }
    walk(CWD, path.join(".").as_os_str(), tree::MAX_DEPTH, &|node, stat| match stat.st_uid {
        uid if uid == 0 && owner.uid.is_root() => Ok(()),
        uid if owners.contains(&uid) => {
            rustix::fs::chownat(node, "", Some(owner.uid), Some(owner.gid), AtFlags::EMPTY_PATH)
        }
        _ => Ok(()),
    })
}

/// A workspace that members share.
#[derive(Clone)]
pub struct SharedWorkspace {
    pub workdir: PathBuf,
    pub group: Gid,
}

impl SharedWorkspace {
    /// Shares what is at `path`, if that is in the workspace and no link is on the way to it.
    pub fn share(&self, path: &Path) {
        let Ok(below) = path.strip_prefix(&self.workdir) else { return };
        let Ok(mut cursor) = Cursor::new(&self.workdir) else { return };
        let below: PathBuf = below.components().collect();
        let place = match below.as_os_str().as_bytes() {
            b"" => cursor.folder(b"").map(|root| (root, OsStr::new("."))),
            below => cursor.parent(below),
        };
        if let Ok((folder, name)) = place {
            share(folder, name, self.group);
        }
    }
}

/// Lets `group` do what the owner can, with all that the owner does not keep private. What this
/// thread may not change is left as it is.
fn share(folder: BorrowedFd, name: &OsStr, group: Gid) {
    let _ = walk(folder, name, tree::MAX_DEPTH, &|node, stat| {
        let kind = FileType::from_raw_mode(stat.st_mode);
        let mode = stat.st_mode & 0o1777;
        // A file of root's with another name could be one of the system's.
        let is_shareable =
            kind.is_dir() || kind.is_file() && (stat.st_nlink == 1 || stat.st_uid != 0);
        // Set-group-id on a folder gives its group to all that is made in it.
        let shared = mode | (mode & 0o700) >> 3 | if kind.is_dir() { 0o2000 } else { 0 };
        if is_shareable
            && mode & 0o044 != 0
            && (stat.st_gid, stat.st_mode & 0o7777) != (group.as_raw(), shared)
        {
            let _ = rustix::fs::chownat(node, "", None, Some(group), AtFlags::EMPTY_PATH)
                .and_then(|()| rustix::fs::chmod(sys::path_of(&node), Mode::from_raw_mode(shared)));
        }
        Ok(())
    });
}

/// Visits a tree, children first. Each step is by descriptor, so no link is ever followed.
fn walk(parent: BorrowedFd, name: &OsStr, depth: usize, visit: &Visit) -> Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let node = rustix::fs::openat(parent, name, flags, Mode::empty())?;
    let stat = rustix::fs::fstat(&node)?;
    if FileType::from_raw_mode(stat.st_mode).is_dir() {
        let depth = depth.checked_sub(1).ok_or(Errno::LOOP)?;
        for name in tree::names(tree::open_folder(&node, ".")?)? {
            match walk(node.as_fd(), &name, depth, visit) {
                Err(Errno::NOENT | Errno::ACCESS) => {}
                done => done?,
            }
        }
    }
    visit(node.as_fd(), &stat)
}

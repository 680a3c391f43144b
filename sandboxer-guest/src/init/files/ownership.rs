//! Whose the files of a workspace are: the workload's, and once there are members also their group's.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::MAX_LINKS;
use crate::error::{Context, Fault};
use crate::sys::{self, Credentials};
use crate::tree::{self, Cursor};

type Visit<'a> = dyn Fn(BorrowedFd, &Stat) -> Result<()> + 'a;

/// Opens an absolute path, as a handle, for work with root's privileges. A link on the way must be root's, or
/// belong to the owner of what the path leads to. A user could otherwise aim that work at `/etc`.
pub fn open_for_root(path: &Path) -> Result<OwnedFd> {
    let last_first = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut names = last_first(path);
    let mut reached = sys::folder_handle("/")?;
    let mut link_owners = Vec::new();
    while let Some(name) = names.pop() {
        let (node, stat) = open_entry(reached.as_fd(), &name)?;
        if !FileType::from_raw_mode(stat.st_mode).is_symlink() {
            reached = node;
            continue;
        }
        if link_owners.len() == MAX_LINKS {
            return Err(Errno::LOOP);
        }
        link_owners.push(stat.st_uid);
        let target = rustix::fs::readlinkat(&node, "", Vec::new())?;
        names.extend(last_first(OsStr::from_bytes(target.as_bytes()).as_ref()));
    }
    let trusted = [0, rustix::fs::fstat(&reached)?.st_uid];
    if link_owners.iter().any(|owner| !trusted.contains(owner)) {
        return Err(Errno::ACCESS);
    }
    Ok(reached)
}

/// Runs `work` on a path that leads to what [`open_for_root`] finds at `folder`, whatever is renamed meanwhile.
pub fn pin(
    folder: &Path,
    work: impl FnOnce(&Path) -> std::result::Result<(), Fault>,
) -> std::result::Result<(), Fault> {
    let handle = open_for_root(folder).context(|| format!("cannot open {folder:?}"))?;
    let pinned = sys::path_of(&handle);
    work(pinned.as_ref()).map_err(|fault| Fault {
        message: fault.message.replace(&pinned, &folder.to_string_lossy()),
        ..fault
    })
}

/// Gives `owner` what is root's, or belongs to the owner of `path` itself.
pub fn hand_over(path: &Path, owner: &Credentials) -> Result<()> {
    let folder = open_for_root(path)?;
    let owners = [0, rustix::fs::fstat(&folder)?.st_uid];
    if owners == [0, 0] && owner.uid.is_root() {
        return Ok(());
    }
    walk(folder.as_fd(), OsStr::new("."), tree::MAX_DEPTH, &|node, stat| match stat.st_uid {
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
        let Ok(workspace) = open_for_root(&self.workdir) else { return };
        let mut cursor = Cursor::at(workspace);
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
    let (node, stat) = open_entry(parent, name)?;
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

/// A handle of the entry itself, even if that is a link.
fn open_entry(parent: BorrowedFd, name: &OsStr) -> Result<(OwnedFd, Stat)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let node = rustix::fs::openat(parent, name, flags, Mode::empty())?;
    let stat = rustix::fs::fstat(&node)?;
    Ok((node, stat))
}

#[test]
fn a_users_link_leads_root_only_to_what_that_user_owns() {
    use std::os::unix::fs::{MetadataExt, lchown, symlink};
    let scratch = tempfile::tempdir().unwrap();
    let at = |name| scratch.path().join(name);
    std::fs::create_dir_all(at("own/inner")).unwrap();
    for (link, target) in [("to-own", "own"), ("to-root", "/"), ("circle", "circle")] {
        symlink(target, at(link)).unwrap();
    }
    if rustix::process::geteuid().is_root() {
        for name in ["own/inner", "to-own", "to-root"] {
            lchown(at(name), Some(1000), None).unwrap();
        }
    }
    let inode = |name| open_for_root(&at(name)).and_then(rustix::fs::fstat).map(|it| it.st_ino);
    assert_eq!(inode("to-own/inner/."), Ok(at("own/inner").metadata().unwrap().ino()));
    assert_eq!(inode("to-root"), Err(Errno::ACCESS));
    assert_eq!(inode("to-root/etc"), Err(Errno::ACCESS));
    assert_eq!(inode("circle"), Err(Errno::LOOP));
}

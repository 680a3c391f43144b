//! Reaching folders by relative paths that are not trusted: one name at a time, following no link.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::access::Unlocked;
use super::{Force, MAX_DEPTH, is_one_name, open_folder};

/// Keeps the way to the last folder open, so that paths in sorted order cost little.
pub struct Cursor {
    root: OwnedFd,
    chain: Vec<(Vec<u8>, OwnedFd, Option<Unlocked>)>,
    force: Force,
    _unlocked: Option<Unlocked>,
}

impl Cursor {
    /// A cursor at `root`, which itself may be a link.
    pub fn new(root: &Path) -> Result<Self> {
        open_folder(CWD, root.join(".")).map(Self::at)
    }

    /// A cursor at an open folder.
    pub fn at(root: OwnedFd) -> Self {
        Self { root, chain: Vec::new(), force: Force::No, _unlocked: None }
    }

    /// A cursor that also enters this user's folders whose mode keeps even their owner out.
    pub fn forcing(root: &Path) -> Result<Self> {
        // A `.` at the end would take the right to search the folder.
        let root: PathBuf = root.components().collect();
        let unlocked = Unlocked::new(CWD, &root, OFlags::empty())?;
        Ok(Self { force: Force::Yes, _unlocked: unlocked, ..Self::new(&root)? })
    }

    /// The folder at `path`, which is empty for the root. A link on the way is `NOTDIR`.
    pub fn folder(&mut self, path: &[u8]) -> Result<BorrowedFd<'_>> {
        let mut depth = 0;
        for name in path.split(|byte| *byte == b'/').filter(|_| !path.is_empty()) {
            if self.chain.get(depth).is_none_or(|(known, ..)| known != name) {
                if !is_one_name(OsStr::from_bytes(name)) || depth == MAX_DEPTH {
                    return Err(Errno::INVAL);
                }
                self.chain.truncate(depth);
                let (folder, unlocked) = self.open(depth, OsStr::from_bytes(name).as_ref())?;
                self.chain.push((name.into(), folder, unlocked));
            }
            depth += 1;
        }
        Ok(self.level(depth))
    }

    /// The folder that holds `path`, and its last name.
    pub fn parent<'a>(&mut self, path: &'a [u8]) -> Result<(BorrowedFd<'_>, &'a OsStr)> {
        let (folder, name) = split(path);
        if !is_one_name(OsStr::from_bytes(name)) || path.starts_with(b"/") {
            return Err(Errno::INVAL);
        }
        Ok((self.folder(folder)?, OsStr::from_bytes(name)))
    }

    /// What is at `path`. `None` also if there is a file or a link where a folder above it would be.
    pub fn look(&mut self, path: &[u8]) -> Result<Option<Stat>> {
        let stat = |(folder, name)| rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        match self.parent(path).and_then(stat) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            stat => stat.map(Some),
        }
    }

    /// Closes the folders that are kept open. Call it after one has been moved or removed.
    pub fn forget(&mut self) {
        self.chain.clear();
    }

    fn open(&self, depth: usize, name: &Path) -> Result<(OwnedFd, Option<Unlocked>)> {
        let parent = self.level(depth);
        let opened = open_folder(parent, name);
        let is_locked = match &opened {
            _ if self.force == Force::No => false,
            Ok(folder) => super::access::is_locked(&rustix::fs::fstat(folder)?),
            Err(errno) => *errno == Errno::ACCESS,
        };
        if !is_locked {
            return Ok((opened?, None));
        }
        let unlocked = Unlocked::new(parent, name, OFlags::NOFOLLOW)?;
        Ok((open_folder(parent, name)?, unlocked))
    }

    fn level(&self, depth: usize) -> BorrowedFd<'_> {
        depth.checked_sub(1).map_or(self.root.as_fd(), |index| self.chain[index].1.as_fd())
    }
}

/// A relative path's folder, and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter()
        .rposition(|byte| *byte == b'/')
        .map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

/// The reverse of [`split`].
pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.into() } else { [folder, b"/", name].concat() }
}

/// The folders above a relative path, innermost first, and without the root.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(split(path).0), |folder| Some(split(folder).0))
        .take_while(|it| !it.is_empty())
}

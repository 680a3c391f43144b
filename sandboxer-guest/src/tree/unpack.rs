//! Writing a tree to the filesystem.
//!
//! Whatever is put into a folder that already exists is built under a temporary name, and all of it
//! is renamed once the tree is complete. So a transfer that fails or is cancelled changes nothing.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::pack::open_file;
use super::swap::merge;
use super::{
    Cursor, Entry, Force, MAX_DEPTH, Mtime, Sink, ancestors, is_hole, join, open_folder, remove,
    split, temporary_name,
};
use crate::error::{Context, Fault, FaultKind};

/// Set-user-id and set-group-id bits never cross from one side to the other.
const KEPT_BITS: u32 = 0o1777;

/// Relative to the destination, which is itself the empty path.
type RelPath = Vec<u8>;

/// The path that a file or tree is to have, as a [`Sink`].
pub struct Unpack {
    destination: PathBuf,
    /// The folder that holds the destination, and the destination's name in it.
    base: (OwnedFd, OsString),
    /// The path of what is being written.
    path: RelPath,
    owner: Option<(Uid, Gid)>,
    /// The folders that are open, then the file that is being written.
    open: Vec<Node>,
    /// Reaches the folders that have been left, if the destination is a folder.
    cursor: Option<Cursor>,
    /// The temporary name of each thing that was put into an existing folder.
    staged: BTreeMap<RelPath, OsString>,
    /// Folders that get their mode last, innermost first, since it would keep a hard link from them.
    locked: Vec<(RelPath, u32)>,
    merges_late: bool,
}

struct Node {
    file: File,
    /// The mode and time to give it once complete. A folder that was already there keeps its own.
    finish: Option<(u32, Mtime)>,
}

impl Unpack {
    /// Makes the parents of `path`. A link at `path` itself is refused, not followed or replaced.
    pub fn new(path: &Path) -> Result<Self, Fault> {
        let kind = path.symlink_metadata().map(|metadata| metadata.file_type());
        if kind.as_ref().is_ok_and(|kind| !kind.is_dir() && !kind.is_file()) {
            let message = format!("cannot write {path:?}: not a regular file or a folder");
            return Err(Fault::new(FaultKind::NotAFile, message));
        }
        let (parent, name) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => (Path::new(".").join(parent), name),
            _ => (path.to_owned(), OsStr::new(".")),
        };
        let open = || Ok(crate::sys::folder_handle(&parent)?);
        let folder = open().or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => std::fs::create_dir_all(&parent).and_then(|()| open()),
            _ => Err(error),
        });
        Ok(Self {
            destination: path.to_owned(),
            base: (folder.context(|| format!("cannot write {path:?}"))?, name.to_owned()),
            path: RelPath::new(),
            owner: None,
            open: Vec::new(),
            cursor: None,
            staged: BTreeMap::new(),
            locked: Vec::new(),
            merges_late: false,
        })
    }

    /// Gives everything that is made to another user.
    pub fn owned_by(mut self, uid: u32, gid: u32) -> Self {
        self.owner = Some((Uid::from_raw(uid), Gid::from_raw(gid)));
        self
    }

    /// Also merges into a folder that another writer has made since this transfer began.
    pub fn merging_late(mut self) -> Self {
        self.merges_late = true;
        self
    }

    fn parent(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(self.base.0.as_fd(), |node| node.file.as_fd())
    }

    /// Steps to `name`, which is to be a folder or not.
    fn step(&mut self, name: OsString, is_folder: bool) -> io::Result<Place> {
        let name = match self.open.last() {
            None => self.base.1.clone(),
            Some(parent) => {
                self.path = join(&self.path, name.as_bytes());
                if parent.finish.is_some() {
                    return Ok(Place::New(name));
                }
                name
            }
        };
        let found = match rustix::fs::statat(self.parent(), &name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Some(FileType::from_raw_mode(stat.st_mode).is_dir()),
            Err(Errno::NOENT) => None,
            Err(errno) => return Err(errno.into()),
        };
        match (found, is_folder) {
            (Some(true), true) => Ok(Place::ExistingFolder(name)),
            (Some(true), false) => Err(Errno::ISDIR.into()),
            (Some(false), true) => Err(Errno::NOTDIR.into()),
            _ if self.staged.contains_key(&self.path) => Err(Errno::EXIST.into()),
            _ => {
                let temporary = temporary_name()?;
                self.staged.insert(self.path.clone(), temporary.clone());
                Ok(Place::New(temporary))
            }
        }
    }

    fn start_folder(&mut self, place: Place, mode: u32, mtime: Mtime) -> io::Result<()> {
        let is_new = matches!(place, Place::New(_));
        if is_new {
            rustix::fs::mkdirat(self.parent(), place.name(), Mode::RWXU)?;
        }
        let folder = open_folder(self.parent(), place.name())?;
        if self.open.is_empty() {
            self.cursor = Some(Cursor::at(folder.try_clone()?));
        }
        self.open.push(Node { file: folder.into(), finish: is_new.then_some((mode, mtime)) });
        Ok(())
    }

    fn start_file(&mut self, place: Place, mode: u32, mtime: Mtime) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(self.parent(), place.name(), flags, Mode::RUSR)?.into();
        self.open.push(Node { file, finish: Some((mode, mtime)) });
        Ok(())
    }

    fn link(&mut self, place: Place, target: &OsStr, mtime: Mtime) -> io::Result<()> {
        let (parent, name) = (self.parent(), place.name());
        rustix::fs::symlinkat(target, parent, name)?;
        if let Some((uid, gid)) = self.owner {
            rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        rustix::fs::utimensat(parent, name, &mtime.timestamps(), AtFlags::SYMLINK_NOFOLLOW)?;
        self.leave()
    }

    fn hard_link(&mut self, place: Place, first: &[u8]) -> io::Result<()> {
        // Only a file of this same tree may get another name.
        let first = self.built_path(first).ok_or(Errno::NOENT)?;
        let (Some(cursor), Some(parent)) = (&mut self.cursor, self.open.last()) else {
            return Err(Errno::NOENT.into());
        };
        let (folder, name) = cursor.parent(&first)?;
        match rustix::fs::linkat(folder, name, &parent.file, place.name(), AtFlags::empty()) {
            // Another mount, a filesystem that has no hard links, or a file that has all it may.
            Err(Errno::XDEV | Errno::PERM | Errno::NOTSUP | Errno::MLINK) => {}
            Err(errno) => return Err(errno.into()),
            Ok(()) => return self.leave(),
        }
        let opened = open_file(folder, name.as_ref(), OFlags::NOFOLLOW)?;
        let (mut original, stat) = opened.ok_or(Errno::NOENT)?;
        self.start_file(place, stat.st_mode, Mtime::from(&stat))?;
        if let Some(copy) = self.open.last_mut() {
            io::copy(&mut original, &mut copy.file)?;
        }
        self.close()
    }

    /// Where `path` is until the tree is complete. `None` if it is no part of what is being built.
    fn built_path(&self, path: &[u8]) -> Option<RelPath> {
        if self.staged.contains_key(&b""[..]) {
            return Some(path.into());
        }
        [path].into_iter().chain(ancestors(path)).find_map(|staged| {
            let temporary = join(split(staged).0, self.staged.get(staged)?.as_bytes());
            Some([&temporary, &path[staged.len()..]].concat())
        })
    }

    fn close_folder(&mut self) -> io::Result<()> {
        if self.open.len() == 1 {
            self.lock_inner_folders()?;
        } else if let Some(Node { finish: Some((mode, _)), .. }) = self.open.last_mut()
            && *mode & 0o500 != 0o500
        {
            let mode = std::mem::replace(mode, 0o700);
            self.locked.push((self.built_path(&self.path).ok_or(Errno::NOENT)?, mode));
        }
        self.close()
    }

    fn lock_inner_folders(&mut self) -> io::Result<()> {
        let Some(cursor) = &mut self.cursor else { return Ok(()) };
        for (path, mode) in self.locked.drain(..) {
            rustix::fs::fchmod(cursor.folder(&path)?, Mode::from_raw_mode(mode & KEPT_BITS))?;
        }
        Ok(())
    }

    /// Completes the innermost file or folder.
    fn close(&mut self) -> io::Result<()> {
        if let Some(Node { file, finish: Some((mode, mtime)) }) = self.open.pop() {
            if let Some((uid, gid)) = self.owner {
                rustix::fs::fchown(&file, Some(uid), Some(gid))?;
            }
            rustix::fs::fchmod(&file, Mode::from_raw_mode(mode & KEPT_BITS))?;
            // The time comes last: each entry that is made in a folder moves it.
            rustix::fs::futimens(&file, &mtime.timestamps())?;
        }
        self.leave()
    }

    /// Steps back to the folder above. After the root, all that was staged gets its name.
    fn leave(&mut self) -> io::Result<()> {
        if !self.open.is_empty() {
            self.path.truncate(split(&self.path).0.len());
            return Ok(());
        }
        while let Some((path, temporary)) = self.staged.pop_first() {
            self.path.clone_from(&path);
            let merges_late = self.merges_late;
            let (folder, name) = self.locate(&path)?;
            let renamed = match rustix::fs::renameat(folder, &temporary, folder, name) {
                Err(Errno::NOTEMPTY | Errno::EXIST) if merges_late => {
                    merge((folder, &temporary), (folder, name), MAX_DEPTH)
                }
                renamed => renamed,
            };
            if let Err(errno) = renamed {
                self.staged.insert(path, temporary);
                return Err(errno.into());
            }
        }
        Ok(())
    }

    /// The folder that holds `path`, and its last name.
    fn locate<'a>(&'a mut self, path: &'a [u8]) -> io::Result<(BorrowedFd<'a>, &'a OsStr)> {
        match &mut self.cursor {
            Some(cursor) if !path.is_empty() => Ok(cursor.parent(path)?),
            _ => Ok((self.base.0.as_fd(), &self.base.1)),
        }
    }

    fn failed(&self, error: io::Error) -> Fault {
        let mut path = self.destination.clone();
        path.extend(Path::new(OsStr::from_bytes(&self.path)));
        Fault::os(format_args!("cannot write {path:?}"), error)
    }
}

impl Sink for Unpack {
    fn entry(&mut self, entry: Entry) -> Result<(), Fault> {
        let done = match entry {
            Entry::Dir { name, mode, mtime } => {
                self.step(name, true).and_then(|place| self.start_folder(place, mode, mtime))
            }
            Entry::File { name, mode, mtime } => {
                self.step(name, false).and_then(|place| self.start_file(place, mode, mtime))
            }
            Entry::Link { name, target, mtime } => {
                self.step(name, false).and_then(|place| self.link(place, &target, mtime))
            }
            Entry::HardLink { name, first } => {
                self.step(name, false).and_then(|place| self.hard_link(place, first.as_bytes()))
            }
            Entry::Up => self.close_folder(),
            Entry::Special { .. } => Ok(()),
        };
        done.map_err(|error| self.failed(error))
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        if is_hole(&data) {
            return self.hole(data.len() as u64);
        }
        let Some(node) = self.open.last_mut() else { return Ok(()) };
        node.file.write_all(&data).map_err(|error| self.failed(error))
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        let Some(Node { file, .. }) = self.open.last_mut() else { return Ok(()) };
        let end = file.seek(SeekFrom::Current(length.try_into().unwrap_or(i64::MAX)));
        end.and_then(|end| file.set_len(end)).map_err(|error| self.failed(error))
    }

    fn splice(&mut self, file: &File, limit: u64) -> Option<u64> {
        // This shares blocks where the filesystem can. If it fails, a plain write finds out why.
        let target = &self.open.last()?.file;
        let moved = rustix::fs::copy_file_range(file, None, target, None, limit as usize).ok()?;
        (moved > 0).then_some(moved as u64)
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        self.close().map_err(|error| self.failed(error))
    }
}

impl Drop for Unpack {
    fn drop(&mut self) {
        self.open.clear();
        for (path, temporary) in std::mem::take(&mut self.staged) {
            if let Ok((folder, _)) = self.locate(&path) {
                let _ = remove(folder, &temporary, Force::Yes);
            }
        }
    }
}

/// A name in the innermost open folder.
enum Place {
    /// Nothing is there yet.
    New(OsString),
    ExistingFolder(OsString),
}

impl Place {
    fn name(&self) -> &OsStr {
        let (Self::New(name) | Self::ExistingFolder(name)) = self;
        name
    }
}

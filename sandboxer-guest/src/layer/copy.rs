//! Copying layers into one folder, with their owners, attributes, hard links and holes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, SeekFrom, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::merge::{Found, Merge, Node, Visitor};
use super::{Amount, Report, attributes};
use crate::error::Fault;
use crate::tree::{self, Force};

/// Copies the merged layers into `to`. That must be empty, unless only one folder is copied.
pub fn copy(layers: Merge, to: OwnedFd, limit: Amount) -> Result<Report, Fault> {
    let mut copier = Copier {
        root: to,
        open: Vec::new(),
        first_names: HashMap::new(),
        writes_marks: layers.keeps_marks,
        limit,
        report: Report::default(),
    };
    layers.walk(&mut copier)?;
    Ok(copier.report)
}

struct Copier {
    root: OwnedFd,
    /// The folders that are being filled, outermost first.
    open: Vec<OwnedFd>,
    /// Of the files that have several.
    first_names: HashMap<(u64, u64), PathBuf>,
    writes_marks: bool,
    limit: Amount,
    report: Report,
}

impl Copier {
    fn folder(&self) -> BorrowedFd<'_> {
        self.open.last().unwrap_or(&self.root).as_fd()
    }

    fn enter(&mut self, node: &Node, is_opaque: bool) -> io::Result<()> {
        let make = || rustix::fs::mkdirat(self.folder(), node.name, Mode::RWXU);
        match make() {
            Err(Errno::EXIST)
                if is_opaque || tree::open_folder(self.folder(), node.name).is_err() =>
            {
                tree::remove(self.folder(), node.name, Force::No)?;
                make()?;
            }
            Err(Errno::EXIST) => {}
            made => made?,
        }
        let folder = tree::open_folder(self.folder(), node.name)?;
        if is_opaque && self.writes_marks {
            attributes::mark_opaque(&folder)?;
        }
        self.open.push(folder);
        Ok(())
    }

    /// Gives a copy the owner, the mode and the times of its original.
    fn set_metadata(&self, Node { name, stat, found, .. }: &Node) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
        rustix::fs::chownat(self.folder(), *name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        // After the owner, whose change clears the set-id bits.
        if !matches!(found, Found::Link(_)) {
            rustix::fs::chmodat(
                self.folder(),
                *name,
                Mode::from_raw_mode(stat.st_mode),
                AtFlags::empty(),
            )?;
        }
        let times = Timestamps {
            last_access: Timespec { tv_sec: stat.st_atime as _, tv_nsec: stat.st_atime_nsec as _ },
            last_modification: Timespec {
                tv_sec: stat.st_mtime as _,
                tv_nsec: stat.st_mtime_nsec as _,
            },
        };
        Ok(rustix::fs::utimensat(self.folder(), *name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

impl Visitor for Copier {
    fn visit(&mut self, node: &Node) -> io::Result<()> {
        if let Some(first) = node.inode().and_then(|inode| self.first_names.get(&inode)) {
            match rustix::fs::linkat(&self.root, first, self.folder(), node.name, AtFlags::empty())
            {
                // It has no path that the kernel takes, and so becomes a file of its own.
                Err(Errno::NAMETOOLONG) => {}
                linked => return Ok(linked?),
            }
        }
        self.first_names.extend(node.inode().map(|inode| (inode, node.path.into())));
        self.report.count(node.bytes(), self.limit).map_err(io::Error::other)?;
        match &node.found {
            Found::Folder { is_opaque, .. } => self.enter(node, *is_opaque),
            Found::File(original) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let copy =
                    File::from(rustix::fs::openat(self.folder(), node.name, flags, Mode::RUSR)?);
                copy_contents(original, &copy, node.stat.st_size as u64)?;
                self.set_metadata(node)?;
                Ok(attributes::write(&copy, &attributes::read_with_owner(original)?)?)
            }
            Found::Link(target) => {
                rustix::fs::symlinkat(target, self.folder(), node.name)?;
                self.set_metadata(node)
            }
            // The device 0:0, which is a whiteout, is the one that anyone may make.
            Found::Whiteout | Found::Special => {
                let kind = FileType::from_raw_mode(node.stat.st_mode);
                rustix::fs::mknodat(
                    self.folder(),
                    node.name,
                    kind,
                    Mode::empty(),
                    node.stat.st_rdev as _,
                )?;
                self.set_metadata(node)
            }
        }
    }

    fn leave(&mut self, node: &Node) -> io::Result<()> {
        if let (Some(copy), Found::Folder { parts, .. }) = (self.open.pop(), &node.found) {
            self.set_metadata(node)?;
            attributes::write(copy, &attributes::read_with_owner(&parts[0])?)?;
        }
        Ok(())
    }
}

/// `io::copy` has the filesystem share the blocks, where it can.
fn copy_contents(mut from: &File, mut to: &File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match rustix::fs::seek(from, SeekFrom::Data(end)) {
            // The rest is a hole.
            Err(Errno::NXIO) => return to.set_len(size),
            start => start?,
        };
        end = rustix::fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    Ok(())
}

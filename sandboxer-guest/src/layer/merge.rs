//! Reading several layers as one, by the rules of an overlay.
//!
//! A workload made these files. Each step is taken by descriptor, and follows no link.

use std::collections::{BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::{Amount, Owners, Report, attributes, unpack};
use crate::error::{Context, Fault, FaultKind};
use crate::owner::{self, Owner};
use crate::tree::{self, MAX_DEPTH};

/// Layers to read as one.
pub struct Merge {
    /// Their folders, bottom first.
    pub layers: Vec<OwnedFd>,
    /// Whether the result will lie over other layers, and so needs whiteouts and opaque folders.
    pub keeps_marks: bool,
    /// Only this folder, which then hides all below it, and the folders on the way to it.
    pub only: Option<PathBuf>,
}

/// What a name is in the merged layers.
pub(super) enum Found {
    Whiteout,
    Folder {
        /// In each layer that has a part of it, top first.
        parts: Vec<OwnedFd>,
        is_opaque: bool,
    },
    File(File),
    Link(PathBuf),
    /// A pipe, a socket or a device.
    Special,
}

impl Found {
    pub fn owner(&self, stat: &Stat, owners: Owners) -> Owner {
        let file = match self {
            _ if owners != Owners::Remembered => {
                return Owner { uid: stat.st_uid, gid: stat.st_gid };
            }
            Self::Folder { parts, .. } => parts[0].as_fd(),
            Self::File(file) => file.as_fd(),
            _ => return Owner::in_time(stat).unwrap_or_default(),
        };
        Owner::read(stat, |to| rustix::fs::fgetxattr(file, owner::ATTRIBUTE, to))
            .unwrap_or_default()
    }
}

/// One entry of the merged layers.
pub(super) struct Node<'a> {
    /// Relative to the root.
    pub path: &'a Path,
    pub name: &'a OsStr,
    pub stat: Stat,
    pub found: Found,
}

impl Node<'_> {
    /// What all its names share, if it has several.
    pub fn inode(&self) -> Option<(u64, u64)> {
        let has_names =
            self.stat.st_nlink > 1 && !matches!(self.found, Found::Folder { .. } | Found::Whiteout);
        has_names.then_some((self.stat.st_dev as _, self.stat.st_ino as _))
    }

    /// The bytes that it takes up.
    pub fn bytes(&self) -> u64 {
        let Found::File(_) = self.found else { return 0 };
        (self.stat.st_size as u64).min(self.stat.st_blocks as u64 * 512)
    }
}

pub(super) trait Visitor {
    /// A folder comes before its entries.
    fn visit(&mut self, node: &Node) -> io::Result<()>;

    /// A folder's entries have all come.
    fn leave(&mut self, _folder: &Node) -> io::Result<()> {
        Ok(())
    }
}

impl Merge {
    pub(super) fn walk(mut self, visitor: &mut dyn Visitor) -> Result<(), Fault> {
        self.layers.reverse();
        let way = self.only.as_ref().map(|path| {
            let resolved = unpack::resolve(path, |path| read_link(&self.layers, path));
            resolved.context(|| format!("cannot find {path:?}"))
        });
        let way = way.transpose()?.unwrap_or_default();
        let way: Vec<_> = way.iter().collect();
        walk(&self.layers, Path::new(""), &way, self.keeps_marks, visitor)
    }
}

/// Visits the entries of one folder, or only the first name of `way` if that has any.
fn walk(
    parts: &[OwnedFd],
    folder: &Path,
    way: &[&OsStr],
    keeps_marks: bool,
    visitor: &mut dyn Visitor,
) -> Result<(), Fault> {
    if folder.iter().count() > MAX_DEPTH {
        let top: PathBuf = folder.iter().take(3).collect();
        let message = format!("folders nest more than {MAX_DEPTH} deep under {top:?}");
        return Err(Fault::new(FaultKind::TooLarge, message));
    }
    let mut names: BTreeSet<OsString> = way.iter().take(1).map(Into::into).collect();
    for part in parts.iter().filter(|_| way.is_empty()) {
        names.extend(tree::names(part).context(|| format!("cannot list {folder:?}"))?);
    }
    for name in &names {
        let path = folder.join(name);
        let action = || format!("cannot save {:?}", Path::new("/").join(&path));
        let Some((stat, mut found)) = look_up(parts, name).context(action)? else { continue };
        if let Found::Folder { is_opaque, .. } = &mut found {
            *is_opaque = if way.is_empty() { *is_opaque && keeps_marks } else { way.len() == 1 };
        } else if matches!(found, Found::Whiteout) && !keeps_marks || !way.is_empty() {
            continue;
        }
        let node = Node { path: &path, name, stat, found };
        visitor
            .visit(&node)
            .map_err(|error| error.downcast().unwrap_or_else(|error| Fault::os(action(), error)))?;
        if let Found::Folder { parts, is_opaque } = &node.found {
            // Within an opaque folder there is nothing to hide, and an overlay would list a whiteout.
            walk(
                parts,
                &path,
                way.get(1..).unwrap_or_default(),
                keeps_marks && !is_opaque,
                visitor,
            )?;
            visitor.leave(&node).context(action)?;
        }
    }
    Ok(())
}

pub(super) fn look_up(parts: &[OwnedFd], name: &OsStr) -> io::Result<Option<(Stat, Found)>> {
    let mut top = None;
    let mut folders = Vec::new();
    let mut is_opaque = false;
    for part in parts {
        let stat = match rustix::fs::statat(part, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            stat => stat?,
        };
        if FileType::from_raw_mode(stat.st_mode).is_dir() {
            let folder = tree::open_folder(part, name)?;
            is_opaque = attributes::is_opaque(&folder);
            folders.push(folder);
            top.get_or_insert(stat);
        } else if top.is_none() {
            return Ok(Some((stat, open_leaf(part.as_fd(), name, &stat)?)));
        } else {
            // What is no folder hides the folders below it.
            is_opaque = true;
        }
        if is_opaque {
            break;
        }
    }
    Ok(top.map(|stat| (stat, Found::Folder { parts: folders, is_opaque })))
}

fn open_leaf(folder: BorrowedFd, name: &OsStr, stat: &Stat) -> io::Result<Found> {
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::CharacterDevice if stat.st_rdev == 0 => Found::Whiteout,
        FileType::RegularFile => {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            Found::File(rustix::fs::openat(folder, name, flags, Mode::empty())?.into())
        }
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
            Found::Link(OsString::from_vec(target.into_bytes()).into())
        }
        _ => Found::Special,
    })
}

/// The target of the link at `path`, on whose way there is none.
pub(super) fn read_link(layers: &[OwnedFd], path: &Path) -> io::Result<Option<PathBuf>> {
    let mut folder: Option<Vec<OwnedFd>> = None;
    for name in path {
        match look_up(folder.as_deref().unwrap_or(layers), name)? {
            Some((_, Found::Folder { parts, .. })) => folder = Some(parts),
            Some((_, Found::Link(target))) => return Ok(Some(target)),
            _ => break,
        }
    }
    Ok(None)
}

/// Counts what the layers hold.
pub fn measure(layers: Merge) -> Result<Report, Fault> {
    #[derive(Default)]
    struct Counter(Amount, HashSet<(u64, u64)>);

    impl Visitor for Counter {
        fn visit(&mut self, node: &Node) -> io::Result<()> {
            self.0.entries += 1;
            if node.inode().is_none_or(|inode| self.1.insert(inode)) {
                self.0.bytes += node.bytes();
            }
            Ok(())
        }
    }

    let mut counter = Counter::default();
    layers.walk(&mut counter)?;
    Ok(Report { amount: counter.0, omitted: Vec::new() })
}

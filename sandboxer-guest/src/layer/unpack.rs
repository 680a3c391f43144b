//! Applying a tar, which is not trusted, to a root.
//!
//! Every link on the way to an entry is resolved here, within the root, and the entry's own name is
//! never followed.

pub mod place;

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::EntryType;

use super::attributes::{self, Attributes, PAX_PREFIX};
use super::{Amount, Entry, OPAQUE, Owners, Report, WHITEOUT};
use crate::error::{Context, Fault, FaultKind};
use crate::owner::Owner;
use crate::tree::{self, Force};

/// The names of all entries, and the attributes of folders, are kept until the end.
const MAX_REMEMBERED: usize = 1 << 30;
/// What an attribute takes beside its name and its value: its place in a list, and two allocations.
const ATTRIBUTE_OVERHEAD: usize = 112;
/// As many as Linux follows in one path.
pub(super) const MAX_LINKS: usize = 40;
const CHUNK: u64 = 256 << 10;

/// Applies a layer to `root`.
pub fn unpack(tar: impl Read, root: &Path, owners: Owners, limit: Amount) -> Result<Report, Fault> {
    let mut unpacker = Unpacker { root: root.into(), owners, limit, ..Unpacker::default() };
    for_each_entry(tar, |entry, contents| {
        unpacker.report.count(entry.size, limit)?;
        unpacker.add(entry, contents)?;
        unpacker.check_memory()
    })?;
    unpacker.finish()
}

fn for_each_entry(
    mut tar: impl Read,
    mut take: impl FnMut(&Entry, &mut dyn Read) -> Result<(), Fault>,
) -> Result<(), Fault> {
    while let Some(entry) = Entry::read(&mut tar).map_err(damaged)? {
        let mut contents = tar.by_ref().take(entry.stored);
        take(&entry, &mut contents)?;
        io::copy(&mut contents, &mut io::sink()).map_err(damaged)?;
        if contents.limit() > 0 {
            return Err(cut_short(&clean(&entry.path)));
        }
        // The last entry may lack it, as in the layers of `umoci insert`.
        io::copy(&mut tar.by_ref().take(entry.padding()), &mut io::sink()).map_err(damaged)?;
    }
    Ok(())
}

fn cut_short(path: &Path) -> Fault {
    damaged(format_args!("it is cut short in {path:?}"))
}

fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Invalid, cause.to_string())
}

/// What an entry's headers say.
struct Metadata {
    mode: Mode,
    owner: (u64, u64),
    modified: Timespec,
    attributes: Attributes,
    /// Whether it has attributes that are not among those.
    has_others: bool,
}

impl Metadata {
    fn of(Entry { header, records, .. }: &Entry) -> io::Result<Self> {
        // Some writers leave a number blank for 0.
        let uid = records.number("uid")?.unwrap_or_else(|| header.uid().unwrap_or(0));
        let gid = records.number("gid")?.unwrap_or_else(|| header.gid().unwrap_or(0));
        let seconds = Timespec { tv_sec: header.mtime().unwrap_or(0) as i64, tv_nsec: 0 };
        let mut metadata = Self {
            mode: Mode::from_raw_mode(header.mode().unwrap_or(0) & 0o7777),
            owner: (uid, gid),
            modified: records.get("mtime").and_then(parse_time).unwrap_or(seconds),
            attributes: Vec::new(),
            has_others: false,
        };
        for (key, value) in &records.values {
            match key.strip_prefix(PAX_PREFIX.as_bytes()) {
                Some(name) if attributes::is_kept(name) => {
                    metadata.attributes.push((OsString::from_vec(name.into()), value.clone()));
                }
                // That one is the label which the builder's host gave to every file.
                Some(name) => metadata.has_others |= name != b"security.selinux",
                None => {}
            }
        }
        Ok(metadata)
    }
}

/// Seconds, with any fraction.
fn parse_time(text: &[u8]) -> Option<Timespec> {
    let text = std::str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

/// Its paths are relative to the root, and have no link on their way.
#[derive(Default)]
struct Unpacker {
    root: PathBuf,
    owners: Owners,
    limit: Amount,
    /// What this layer has made, and the folders above that. A whiteout spares them.
    written: HashSet<PathBuf>,
    /// The folders in which a whiteout has left nothing of the layers below.
    cleared: HashSet<PathBuf>,
    /// What each folder gets at the end. A new entry would change its time, and inherit its ACL.
    folders: HashMap<PathBuf, (Timespec, Attributes)>,
    remembered: usize,
    /// The folder of the last entry, as that named it and as it was resolved.
    last_parent: Option<(PathBuf, PathBuf)>,
    devices: HashSet<PathBuf>,
    report: Report,
}

impl Unpacker {
    fn add(&mut self, entry: &Entry, contents: &mut dyn Read) -> Result<(), Fault> {
        let metadata = Metadata::of(entry).map_err(damaged)?;
        let named = clean(&entry.path);
        // The root's own entry has no say, as in Docker.
        let (Some(parent), Some(name)) = (named.parent(), named.file_name()) else { return Ok(()) };
        // The private folders of AUFS.
        if parent.iter().any(|name| name.as_bytes().starts_with(WHITEOUT)) {
            return Ok(());
        }
        let action = || format!("cannot unpack {:?}", Path::new("/").join(&named));
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT).map(OsStr::from_bytes) {
            if !tree::is_one_name(hidden) {
                return Err(damaged(format_args!("{named:?} is a whiteout of no name")));
            }
            return self.white_out(parent, (name != OPAQUE).then_some(hidden)).context(action);
        }
        let path = self.make_parent(parent).context(action)?.join(name);
        self.remember(&path)?;
        self.make(entry, contents, &path, metadata, "".as_ref()).map_err(|error| {
            match error.downcast::<Fault>() {
                Ok(fault) => fault,
                Err(error) => Fault::os(action(), error),
            }
        })
    }

    /// `top` is the folder that the names in the tar start at.
    fn make(
        &mut self,
        entry: &Entry,
        contents: &mut dyn Read,
        path: &Path,
        metadata: Metadata,
        top: &Path,
    ) -> io::Result<()> {
        let full = self.root.join(path);
        let mut is_whole = !metadata.has_others;
        self.devices.remove(path);
        match entry.kind() {
            // The oldest tars mark a folder only by the slash at the end of its name.
            kind if kind.is_dir() || kind.is_file() && entry.path.ends_with(b"/") => {
                self.make_folder(path, &metadata)?;
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let file = self.replacing(path, || File::create_new(&full))?;
                fill(&file, entry, contents, path)?;
                self.set_owner(path, &metadata)?;
                rustix::fs::fchmod(&file, metadata.mode)?;
                is_whole &= attributes::write_if_supported(&file, &metadata.attributes)?;
                rustix::fs::futimens(&file, &times(metadata.modified))?;
            }
            EntryType::Symlink => {
                self.replacing(path, || symlink(OsStr::from_bytes(&entry.target), &full))?;
                // First, since an owner may be remembered in its times.
                set_time(&full, metadata.modified)?;
                self.set_owner(path, &metadata)?;
            }
            EntryType::Link => {
                let first = top.join(clean(&entry.target));
                let folder = self.resolve(first.parent().unwrap_or(&first))?;
                let first = folder.join(first.file_name().unwrap_or_default());
                if self.devices.contains(&first) {
                    self.leave_out_device(path)?;
                    is_whole = false;
                } else if first != path {
                    // An overlay copies a file of a lower layer in order to link to it.
                    if !self.written.contains(&first) {
                        let size = self.root.join(&first).symlink_metadata()?.len();
                        self.report.count(size, self.limit).map_err(io::Error::other)?;
                    }
                    let first = self.root.join(first);
                    self.replacing(path, || fs::hard_link(&first, &full))?;
                }
            }
            EntryType::Fifo => {
                let make =
                    || Ok(rustix::fs::mknodat(CWD, &full, FileType::Fifo, Mode::empty(), 0)?);
                self.replacing(path, make)?;
                set_time(&full, metadata.modified)?;
                self.set_owner(path, &metadata)?;
                rustix::fs::chmod(&full, metadata.mode)?;
            }
            // A user namespace can make no device. Those in `/dev` would be mounted over.
            _ => {
                self.leave_out_device(path)?;
                is_whole = path.starts_with("dev");
            }
        }
        if !is_whole {
            self.report.omit(path);
        }
        Ok(())
    }

    /// It still takes the place of what was there.
    fn leave_out_device(&mut self, path: &Path) -> io::Result<()> {
        self.devices.insert(path.into());
        self.remove(path)
    }

    /// A folder that is there keeps its entries.
    fn make_folder(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let full = self.root.join(path);
        if full.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let folder = tree::open_folder(CWD, &full)?;
            for (name, _) in attributes::read_with_owner(&folder)? {
                rustix::fs::fremovexattr(&folder, name)?;
            }
        } else {
            self.replacing(path, || fs::create_dir(&full))?;
        }
        self.set_owner(path, metadata)?;
        rustix::fs::chmod(&full, metadata.mode)?;
        let sizes = metadata.attributes.iter().map(|(name, value)| name.len() + value.len());
        self.remembered += sizes.sum::<usize>() + ATTRIBUTE_OVERHEAD * metadata.attributes.len();
        self.folders.insert(path.into(), (metadata.modified, metadata.attributes.clone()));
        Ok(())
    }

    fn set_owner(
        &self,
        path: &Path,
        Metadata { owner: (uid, gid), .. }: &Metadata,
    ) -> io::Result<()> {
        // The largest number would mean "unchanged".
        let id = |id: u64| id.min(u64::from(u32::MAX - 1)) as u32;
        let (full, owner) = (self.root.join(path), Owner { uid: id(*uid), gid: id(*gid) });
        let changed = match self.owners {
            Owners::Real => lchown(full, Some(owner.uid), Some(owner.gid)),
            Owners::Remembered if owner != Owner::ROOT => {
                owner.write(&full, AtFlags::SYMLINK_NOFOLLOW).map_err(Into::into)
            }
            _ => Ok(()),
        };
        match changed {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                let message =
                    format!("{path:?} belongs to {uid}:{gid}, which is past the range of ids");
                Err(io::Error::other(Fault::new(FaultKind::Unsupported, message)))
            }
            changed => changed,
        }
    }

    /// Runs `make`, and again if something had to be removed from `path` first.
    fn replacing<T>(&mut self, path: &Path, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(path)?;
                make()
            }
            made => made,
        }
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        // It may have been on the way there.
        self.last_parent = None;
        match tree::remove(CWD.as_fd(), self.root.join(path).as_os_str(), Force::No) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    fn remember(&mut self, path: &Path) -> Result<(), Fault> {
        let mut is_parent = false;
        for path in path.ancestors() {
            if !self.written.insert(path.into()) {
                break;
            }
            // A folder that has no entry of its own is made all the same.
            self.report.amount.entries += u64::from(is_parent);
            is_parent = true;
            // Once for `written`, and once for `folders` or `devices`.
            self.remembered += 2 * path.as_os_str().len();
        }
        self.check_memory()
    }

    fn check_memory(&self) -> Result<(), Fault> {
        match self.remembered {
            ..=MAX_REMEMBERED => Ok(()),
            _ => Err(Fault::new(FaultKind::TooLarge, "the names in a layer take more than 1GiB")),
        }
    }

    /// Removes from `folder` what the layers below have at `name`, or with no name all that they have.
    fn white_out(&mut self, folder: &Path, name: Option<&OsStr>) -> io::Result<()> {
        let folder = self.resolve(folder)?;
        let mut pending = match name {
            Some(name) if self.keep_time(&folder) => vec![folder.join(name)],
            _ => self.start_clearing(&folder)?,
        };
        while let Some(path) = pending.pop() {
            if self.written.contains(&path) {
                pending.extend(self.start_clearing(&path)?);
            } else {
                self.remove(&path)?;
            }
        }
        Ok(())
    }

    /// The entries of a folder, only the first time: else each further whiteout would walk all of them again.
    fn start_clearing(&mut self, path: &Path) -> io::Result<Vec<PathBuf>> {
        if !self.keep_time(path) || !self.cleared.insert(path.into()) {
            return Ok(Vec::new());
        }
        let names = tree::names(tree::open_folder(CWD, self.root.join(path))?)?;
        Ok(names.iter().map(|name| path.join(name)).collect())
    }

    /// Notes the time of a folder that is about to change. Says whether `path` is one.
    fn keep_time(&mut self, path: &Path) -> bool {
        let found = self.root.join(path).symlink_metadata();
        let Some(folder) = found.ok().filter(fs::Metadata::is_dir) else { return false };
        let modified = Timespec { tv_sec: folder.mtime(), tv_nsec: folder.mtime_nsec() };
        if !self.folders.contains_key(path) {
            self.folders.insert(path.into(), (modified, Vec::new()));
            // Once for `folders`, and once for `cleared`.
            self.remembered += 2 * path.as_os_str().len();
        }
        true
    }

    /// Resolves the folder of an entry. A tar need not have an entry for that.
    fn make_parent(&mut self, named: &Path) -> io::Result<PathBuf> {
        if let Some((_, resolved)) = self.last_parent.as_ref().filter(|(last, _)| last == named) {
            return Ok(resolved.clone());
        }
        let resolved = self.resolve(named)?;
        if !self.keep_time(&resolved) {
            fs::create_dir_all(self.root.join(&resolved)).map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => Errno::NOTDIR.into(),
                _ => error,
            })?;
        }
        self.last_parent = Some((named.into(), resolved.clone()));
        Ok(resolved)
    }

    /// Follows the links in a [`clean`] path as a process in the root would. What it leads to need not exist.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        // Most paths have no link. One call says so, where a call for each name takes the square of the depth.
        let (flags, rules) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        match rustix::fs::openat2(CWD, self.root.join(path), flags, Mode::empty(), rules) {
            Ok(_) | Err(Errno::NOENT) => Ok(path.iter().collect()),
            Err(_) => resolve(path, |path| Ok(fs::read_link(self.root.join(path)).ok())),
        }
    }

    fn finish(mut self) -> Result<Report, Fault> {
        self.report.count(0, self.limit)?;
        for (path, (modified, attributes)) in std::mem::take(&mut self.folders) {
            // A later entry may have put a link in its place, or on the way to it.
            if self.resolve(&path).is_ok_and(|resolved| resolved == path)
                && let Ok(folder) = tree::open_folder(CWD, self.root.join(&path))
            {
                let action = || format!("cannot unpack {path:?}");
                if !attributes::write_if_supported(&folder, &attributes).context(action)? {
                    self.report.omit(&path);
                }
                rustix::fs::futimens(&folder, &times(modified)).context(action)?;
            }
        }
        Ok(self.report)
    }
}

/// `path`, relative to a root that it cannot leave, with each link replaced by what `read_link` gives.
pub(super) fn resolve(
    path: &Path,
    read_link: impl Fn(&Path) -> io::Result<Option<PathBuf>>,
) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let mut links = 0..MAX_LINKS;
    while let Some(name) = pending.pop() {
        match name.as_bytes() {
            b"/" => resolved.clear(),
            b"." => {}
            b".." => _ = resolved.pop(),
            _ => {
                resolved.push(name);
                if resolved.as_os_str().len() >= libc::PATH_MAX as usize {
                    return Err(Errno::NAMETOOLONG.into());
                }
                if let Some(target) = read_link(&resolved)? {
                    links.next().ok_or(Errno::LOOP)?;
                    resolved.pop();
                    pending.extend(target.iter().rev().map(Into::into));
                }
            }
        }
    }
    Ok(resolved)
}

/// A name in a tar, relative to the root. As in Docker, `..` is taken as text, and stops at the root.
pub(super) fn clean(name: &[u8]) -> PathBuf {
    let mut path = PathBuf::new();
    for component in Path::new(OsStr::from_bytes(name)).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
    }
    path
}

/// Writes an entry's contents, with holes for long runs of zeros.
fn fill(file: &File, entry: &Entry, contents: &mut dyn Read, path: &Path) -> io::Result<()> {
    let mut buffer = vec![0; entry.stored.min(CHUNK) as usize];
    let mut written_until = 0;
    for extent in &entry.extents {
        for offset in extent.clone().step_by(CHUNK as usize) {
            let chunk = &mut buffer[..(extent.end - offset).min(CHUNK) as usize];
            contents.read_exact(chunk).map_err(|_| io::Error::other(cut_short(path)))?;
            if !tree::is_hole(chunk) {
                file.write_all_at(chunk, offset)?;
                written_until = offset + chunk.len() as u64;
            }
        }
    }
    if written_until < entry.size {
        file.set_len(entry.size)?;
    }
    Ok(())
}

fn times(modified: Timespec) -> Timestamps {
    Timestamps { last_access: modified, last_modification: modified }
}

fn set_time(path: &Path, modified: Timespec) -> rustix::io::Result<()> {
    rustix::fs::utimensat(CWD, path, &times(modified), AtFlags::SYMLINK_NOFOLLOW)
}

#[test]
fn empty_attributes_and_the_folders_of_whiteouts_count_as_memory() {
    let root = tempfile::tempdir().unwrap();
    let mut unpacker = Unpacker { root: root.path().into(), ..Unpacker::default() };
    fs::create_dir(root.path().join("lower")).unwrap();
    unpacker.white_out(Path::new("lower"), None).unwrap();
    assert!(unpacker.remembered > 0);

    let metadata = Metadata {
        mode: Mode::RWXU,
        owner: (0, 0),
        modified: Timespec { tv_sec: 0, tv_nsec: 0 },
        attributes: vec![(OsString::from("user.a"), Vec::new()); 1000],
        has_others: false,
    };
    unpacker.make_folder(Path::new("folder"), &metadata).unwrap();
    assert!(unpacker.remembered > size_of_val(&metadata.attributes[..]));
}

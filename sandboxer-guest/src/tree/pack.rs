//! Reading a tree from the filesystem.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::{Entry, Sink, Source, names, open_folder, read_chunk};
use crate::wire::{Context, Fault, FaultKind};

/// Progress is reported, and cancellation noticed, at least this often within one file.
const MAX_SPLICE: u64 = 32 << 20;

type Filter<'a> = Box<dyn FnMut(&Path, bool) -> bool + 'a>;
type Rewriter<'a> = Box<dyn FnMut(&Path, &File) -> Result<Option<Vec<u8>>, Fault> + 'a>;

/// The file or tree at a path, as a [`Source`]. A link is followed only if it is that path itself.
pub struct Pack<'a> {
    root: PathBuf,
    keep: Filter<'a>,
    rewrite: Option<Rewriter<'a>>,
    /// What is sent in place of the current file's contents.
    rewritten: Option<Vec<u8>>,
    /// The open folders, each with the names still to visit.
    folders: Vec<(OwnedFd, std::vec::IntoIter<OsString>)>,
    /// The innermost open folder, relative to the root.
    folder: PathBuf,
    /// The current file, its path, and how much of it is left. One that grows meanwhile is cut at
    /// the size that it had, so that a busy writer cannot keep a transfer going.
    file: Option<(File, PathBuf, u64)>,
    is_lenient: bool,
    is_linkless: bool,
}

impl<'a> Pack<'a> {
    /// Everything at `root`.
    pub fn new(root: &Path) -> Self {
        Self::filtered(root, |_, _| true)
    }

    /// What `keep` accepts, given a path relative to `root` and whether it is a folder.
    pub fn filtered(root: &Path, keep: impl FnMut(&Path, bool) -> bool + 'a) -> Self {
        let (root, keep) = (root.to_owned(), Box::new(keep));
        Self {
            root,
            keep,
            rewrite: None,
            rewritten: None,
            folders: Vec::new(),
            folder: PathBuf::new(),
            file: None,
            is_lenient: false,
            is_linkless: false,
        }
    }

    /// Lets `rewrite` give other contents for a file in the tree, given its path relative to the root.
    /// It must not move the position of a file that it leaves as it is.
    pub fn rewriting(
        self,
        rewrite: impl FnMut(&Path, &File) -> Result<Option<Vec<u8>>, Fault> + 'a,
    ) -> Self {
        Self { rewrite: Some(Box::new(rewrite)), ..self }
    }

    /// Also leaves out, by name, what may not be read.
    pub fn lenient(self) -> Self {
        Self { is_lenient: true, ..self }
    }

    /// Whether the root must be a folder with no link on the way to it.
    pub fn linkless(self, is_linkless: bool) -> Self {
        Self { is_linkless, ..self }
    }

    fn first(&mut self) -> Result<Entry, Fault> {
        let root = self.root.clone();
        if self.is_linkless || root.is_dir() {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let folder = match self.is_linkless {
                true => {
                    rustix::fs::openat2(CWD, &root, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                }
                false => open_folder(CWD, root.join(".")),
            };
            folder.and_then(|fd| self.enter(fd, OsString::new())).context(|| cannot_read(&root))
        } else {
            let (file, stat) = open_regular(&root)?;
            Ok(self.start_file(file, &stat, OsString::new(), root))
        }
    }

    /// The entry for `name` in the innermost folder, unless it is filtered out.
    fn visit(&mut self, name: &OsStr) -> rustix::io::Result<Option<Entry>> {
        let Some((parent, _)) = self.folders.last() else { return Ok(None) };
        let stat = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (kind, relative) = (FileType::from_raw_mode(stat.st_mode), self.folder.join(name));
        if !(self.keep)(&relative, kind.is_dir()) {
            return Ok(None);
        }
        let name = name.to_owned();
        Ok(Some(match kind {
            FileType::Directory => {
                let entry = self.enter(open_folder(parent, &name)?, name)?;
                self.folder = relative;
                entry
            }
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(parent, &name, Vec::new())?.into_bytes();
                Entry::Link { name, target: OsString::from_vec(target), mtime: (&stat).into() }
            }
            FileType::RegularFile => {
                match open_file(std::os::fd::AsFd::as_fd(parent), name.as_ref(), OFlags::NOFOLLOW)?
                {
                    Some((file, stat)) => {
                        self.start_file(file, &stat, name, self.root.join(relative))
                    }
                    None => Entry::Special { name },
                }
            }
            _ => Entry::Special { name },
        }))
    }

    fn enter(&mut self, folder: OwnedFd, name: OsString) -> rustix::io::Result<Entry> {
        let (stat, names) = (rustix::fs::fstat(&folder)?, names(&folder)?);
        self.folders.push((folder, names.into_iter()));
        Ok(Entry::Dir { name, mode: stat.st_mode & 0o7777, mtime: (&stat).into() })
    }

    fn start_file(&mut self, file: File, stat: &Stat, name: OsString, path: PathBuf) -> Entry {
        self.file = Some((file, path, stat.st_size as u64));
        Entry::File { name, mode: stat.st_mode & 0o7777, mtime: stat.into() }
    }
}

impl Source for Pack<'_> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        self.file = None;
        loop {
            let Some((_, names)) = self.folders.last_mut() else { return self.first() };
            let Some(name) = names.next() else {
                self.folders.pop();
                self.folder.pop();
                return Ok(Entry::Up);
            };
            match self.visit(&name) {
                Ok(Some(entry)) => {
                    if let (Some(rewrite), Some((file, ..))) = (&mut self.rewrite, &self.file) {
                        self.rewritten = rewrite(&self.folder.join(name), file)?;
                    }
                    return Ok(entry);
                }
                // Deleted since the folder was listed.
                Ok(None) | Err(Errno::NOENT) => {}
                Err(Errno::ACCESS) if self.is_lenient => return Ok(Entry::Special { name }),
                Err(errno) => {
                    let path = self.root.join(&self.folder).join(name);
                    return Err(Fault::os(cannot_read(&path), errno));
                }
            }
        }
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>, Fault> {
        if let Some(contents) = self.rewritten.take() {
            self.file = None;
            let length = contents.len() as u64;
            return sink.write(contents.into()).map(|()| Some(length));
        }
        let Some((file, path, left @ 1..)) = &mut self.file else { return Ok(None) };
        let moved = match sink.splice(file, MAX_SPLICE.min(*left)) {
            Some(moved) => moved,
            None => {
                let chunk = read_chunk(file, *left, path)?;
                let moved = chunk.len() as u64;
                sink.write(chunk)?;
                moved
            }
        };
        *left -= moved;
        Ok((moved > 0).then_some(moved))
    }
}

/// Opens a regular file to read. A pipe or a device is refused without being opened.
pub fn open_regular(path: &Path) -> Result<(File, Stat), Fault> {
    let stat = rustix::fs::stat(path).context(|| cannot_read(path))?;
    let opened = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Err(Errno::ISDIR),
        FileType::RegularFile => open_file(CWD, path, OFlags::empty()),
        _ => Ok(None),
    };
    opened.context(|| cannot_read(path))?.ok_or_else(|| {
        Fault::new(FaultKind::NotAFile, format!("{}: not a regular file", cannot_read(path)))
    })
}

/// `None` if something else has taken the file's place. `NONBLOCK` is for that case too.
pub(super) fn open_file(
    parent: BorrowedFd,
    path: &Path,
    flags: OFlags,
) -> rustix::io::Result<Option<(File, Stat)>> {
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(parent, path, flags, Mode::empty())?;
    let stat = rustix::fs::fstat(&file)?;
    Ok(FileType::from_raw_mode(stat.st_mode).is_file().then(|| (file.into(), stat)))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {path:?}")
}

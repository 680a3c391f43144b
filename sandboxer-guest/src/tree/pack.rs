//! Reading a tree from the filesystem.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, SeekFrom, Stat};
use rustix::io::Errno;

use super::access::{Unlocked, inode, true_mode};
use super::{Entry, Force, Poured, Sink, Source, names, open_folder, read_chunk};
use crate::error::{Context, Fault, FaultKind};

/// Progress is reported, and cancellation noticed, at least this often within one file.
const MAX_SPLICE: u64 = 32 << 20;

type Filter<'a> = Box<dyn FnMut(&Path, bool) -> bool + 'a>;
type Rewriter<'a> = Box<dyn FnMut(&Path, &File) -> Result<Option<Vec<u8>>, Fault> + 'a>;

/// The file or tree at a path, as a [`Source`]. A link is followed only if it is that path itself.
pub struct Pack<'a> {
    root: PathBuf,
    keep: Filter<'a>,
    rewrite: Option<Rewriter<'a>>,
    /// The folders that are open, outermost first.
    folders: Vec<OpenFolder>,
    /// The innermost open folder, relative to the root.
    folder: PathBuf,
    contents: Contents,
    /// The first name that was met of each file with several.
    first_names: HashMap<(u64, u64), PathBuf>,
    force: Force,
    is_lenient: bool,
    is_linkless: bool,
}

struct OpenFolder {
    fd: OwnedFd,
    left: std::vec::IntoIter<OsString>,
    _unlocked: Option<Unlocked>,
}

/// What is still to be sent of the current file.
enum Contents {
    None,
    File(OpenFile),
    Rewritten(Vec<u8>),
}

struct OpenFile {
    file: File,
    path: PathBuf,
    position: u64,
    /// Where the run of data that holds `position` ends.
    data_end: u64,
    /// A file that grows meanwhile is cut here, so that a busy writer cannot keep a transfer going.
    size: u64,
}

impl<'a> Pack<'a> {
    /// Everything at `root`.
    pub fn new(root: &Path) -> Self {
        Self::filtered(root, |_, _| true)
    }

    /// What `keep` accepts, given a path relative to `root` and whether it is a folder.
    pub fn filtered(root: &Path, keep: impl FnMut(&Path, bool) -> bool + 'a) -> Self {
        Self {
            root: root.to_owned(),
            keep: Box::new(keep),
            rewrite: None,
            folders: Vec::new(),
            folder: PathBuf::new(),
            contents: Contents::None,
            first_names: HashMap::new(),
            force: Force::No,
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

    /// Also reads what is this user's own, and has a mode that keeps even its owner out.
    pub fn forcing(self) -> Self {
        Self { force: Force::Yes, ..self }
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
        // A `.` at the end would take the right to search the folder.
        let root: PathBuf = self.root.components().collect();
        let unlocked = match self.force {
            Force::Yes => Unlocked::new(CWD, &root, OFlags::empty()).ok().flatten(),
            Force::No => None,
        };
        if !self.is_linkless && !root.is_dir() {
            let (file, stat) = open_regular(&self.root)?;
            return Ok(self.start_file(file, &stat, OsString::new(), root));
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = if self.is_linkless {
            rustix::fs::openat2(CWD, &root, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        } else {
            open_folder(CWD, root.join("."))
        };
        let entered = folder.and_then(|fd| self.enter(fd, OsString::new(), unlocked));
        entered.context(|| cannot_read(&root))
    }

    /// The entry for `name` in the innermost folder, unless it is filtered out.
    fn visit(&mut self, name: &OsStr) -> rustix::io::Result<Option<Entry>> {
        let Some(OpenFolder { fd: parent, .. }) = self.folders.last() else { return Ok(None) };
        let stat = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let relative = self.folder.join(name);
        if !(self.keep)(&relative, kind.is_dir()) {
            return Ok(None);
        }
        let name = name.to_owned();
        if let Some(first) = self.first_names.get(&inode(&stat)).filter(|_| stat.st_nlink > 1) {
            return Ok(Some(Entry::HardLink { name, first: first.clone().into() }));
        }
        let unlocked = Unlocked::entry(parent, name.as_ref(), &stat, self.force)?;
        Ok(Some(match kind {
            FileType::Directory => {
                let entry = self.enter(open_folder(parent, &name)?, name, unlocked)?;
                self.folder = relative;
                entry
            }
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(parent, &name, Vec::new())?.into_bytes();
                Entry::Link { name, target: OsString::from_vec(target), mtime: (&stat).into() }
            }
            FileType::RegularFile => {
                let opened = open_file(parent.as_fd(), name.as_ref(), OFlags::NOFOLLOW)?;
                let Some((file, stat)) = opened else { return Ok(Some(Entry::Special { name })) };
                let path = self.root.join(&relative);
                if stat.st_nlink > 1 {
                    self.first_names.insert(inode(&stat), relative);
                }
                self.start_file(file, &stat, name, path)
            }
            _ => Entry::Special { name },
        }))
    }

    fn enter(
        &mut self,
        fd: OwnedFd,
        name: OsString,
        unlocked: Option<Unlocked>,
    ) -> rustix::io::Result<Entry> {
        let stat = rustix::fs::fstat(&fd)?;
        let left = names(&fd)?.into_iter();
        self.folders.push(OpenFolder { fd, left, _unlocked: unlocked });
        Ok(Entry::Dir { name, mode: true_mode(&stat), mtime: (&stat).into() })
    }

    fn start_file(&mut self, file: File, stat: &Stat, name: OsString, path: PathBuf) -> Entry {
        let size = stat.st_size as u64;
        // Only a file with fewer blocks than its size needs can have holes.
        let may_have_holes = (stat.st_blocks as u64).saturating_mul(512) < size;
        let data_end = if may_have_holes { 0 } else { size };
        self.contents = Contents::File(OpenFile { file, path, position: 0, data_end, size });
        Entry::File { name, mode: true_mode(stat), mtime: stat.into() }
    }
}

impl Source for Pack<'_> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        self.contents = Contents::None;
        loop {
            let Some(innermost) = self.folders.last_mut() else { return self.first() };
            let Some(name) = innermost.left.next() else {
                self.folders.pop();
                self.folder.pop();
                return Ok(Entry::Up);
            };
            match self.visit(&name) {
                Ok(Some(entry)) => {
                    if let (Some(rewrite), Contents::File(open)) =
                        (&mut self.rewrite, &self.contents)
                        && let Some(contents) = rewrite(&self.folder.join(name), &open.file)?
                    {
                        self.contents = Contents::Rewritten(contents);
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

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        match &mut self.contents {
            Contents::None => Ok(None),
            Contents::File(open) => open.pour(sink),
            Contents::Rewritten(contents) => {
                let contents = std::mem::take(contents);
                self.contents = Contents::None;
                Poured::data(contents.into(), sink).map(Some)
            }
        }
    }
}

impl OpenFile {
    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        if self.position == self.size {
            return Ok(None);
        }
        if self.position == self.data_end {
            let length = self.skip_hole().context(|| cannot_read(&self.path))?;
            if length > 0 {
                return Poured::hole(length, sink).map(Some);
            }
        }
        let left = self.data_end - self.position;
        let moved = match sink.splice(&self.file, MAX_SPLICE.min(left)) {
            Some(moved) => moved,
            None => {
                let chunk = read_chunk(&self.file, left, &self.path)?;
                let moved = chunk.len() as u64;
                sink.write(chunk)?;
                moved
            }
        };
        self.position += moved;
        Ok((moved > 0).then_some(Poured::Data(moved)))
    }

    /// Moves to the next run of data, and says how far that was.
    fn skip_hole(&mut self) -> rustix::io::Result<u64> {
        let seek = |to| rustix::fs::seek(&self.file, to);
        let (start, end) = match seek(SeekFrom::Data(self.position)) {
            Ok(start) => (start, seek(SeekFrom::Hole(start))?),
            // Nothing but a hole follows.
            Err(Errno::NXIO) => (self.size, self.size),
            // The filesystem does not tell.
            Err(_) => (self.position, self.size),
        };
        let start = start.clamp(self.position, self.size);
        seek(SeekFrom::Start(start))?;
        let length = start - self.position;
        self.position = start;
        self.data_end = end.clamp(start, self.size);
        Ok(length)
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

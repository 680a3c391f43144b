//! Listing many folders, or reading many files, in one exchange. The host finds changes with these,
//! and so decides for itself what to look at.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, OFlags, Stat};
use rustix::io::Errno;
use rustix::time::{ClockId, Timespec};
use serde::{Deserialize, Serialize, Serializer};

use super::access::{Unlocked, true_mode};
use super::pack::open_file;
use super::{Cursor, Force, Mtime, Relay, Sink, names};
use crate::error::{Context, Fault};
use crate::wire::{MAX_CHUNK, Message};

pub use crate::wire::Query;

/// The most data in one piece, such that two pieces fit in a frame.
const MAX_DATA: usize = MAX_CHUNK / 2 - 1024;

/// A part of the answer to a [`Query`]. For each path in turn come its pieces, and then an `End`.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Piece<'a> {
    Found {
        #[serde(serialize_with = "in_bulk")]
        name: &'a [u8],
        info: Info,
    },
    Data(#[serde(serialize_with = "in_bulk")] &'a [u8]),
    End(Reach),
}

fn in_bulk<S: Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// What `lstat` says of a path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Info {
    pub kind: Kind,
    pub stamp: Option<Stamp>,
    /// Its permission bits.
    pub mode: u32,
    pub size: u64,
    pub modified: Mtime,
    /// When it, or anything about it, last changed.
    pub changed: Mtime,
    pub device: u64,
    pub inode: u64,
    pub has_other_names: bool,
}

impl Info {
    fn of(stat: &Stat, now: Timespec) -> Self {
        let kind = Kind::from(stat);
        Self {
            kind,
            stamp: Stamp::of(stat, now),
            mode: true_mode(stat),
            size: stat.st_size as _,
            modified: stat.into(),
            changed: Mtime { seconds: stat.st_ctime as _, nanos: stat.st_ctime_nsec as _ },
            device: stat.st_dev as _,
            inode: stat.st_ino as _,
            has_other_names: kind != Kind::Folder && stat.st_nlink > 1,
        }
    }
}

/// How looking at one path went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Reach {
    Whole,
    Missing,
    Denied,
}

/// What is at a path, as git tells things apart. Baselines store these by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    File,
    Executable,
    Link,
    Folder,
    Special,
}

impl From<&Stat> for Kind {
    fn from(stat: &Stat) -> Self {
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile if stat.st_mode & 0o100 != 0 => Self::Executable,
            FileType::RegularFile => Self::File,
            FileType::Symlink => Self::Link,
            FileType::Directory => Self::Folder,
            _ => Self::Special,
        }
    }
}

/// A fingerprint that differs after any change to a file. It holds the `ctime`, which, unlike the
/// time of modification, nobody can set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    changed_nanos: i64,
    size: u64,
}

impl Stamp {
    /// The number of the file's inode.
    pub fn inode(self) -> u64 {
        self.inode
    }
    /// `None` if the file changed so lately that another change could get the same time. `now` was
    /// read before `stat` was.
    fn of(stat: &Stat, now: Timespec) -> Option<Self> {
        let nanos =
            |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        let changed_nanos = nanos(stat.st_ctime as _, stat.st_ctime_nsec as _);
        // Whole seconds suggest a filesystem with coarse times, and FAT's are two seconds apart.
        let tick = if stat.st_ctime_nsec == 0 { 2_000_000_000 } else { 0 };
        let is_settled = changed_nanos.saturating_add(tick) < nanos(now.tv_sec, now.tv_nsec as _);
        let stamp = Self { inode: stat.st_ino as _, changed_nanos, size: stat.st_size as _ };
        is_settled.then_some(stamp)
    }
}

/// Takes the pieces of an answer.
pub type Take<'a> = dyn FnMut(Piece) -> Result<(), Fault> + 'a;

/// Answers `query` about the tree at `root`.
pub fn answer(root: &Path, query: &Query, force: Force, take: &mut Take) -> Result<(), Fault> {
    let (Query::List(paths) | Query::Fetch(paths)) = query;
    let cursor = if force == Force::Yes { Cursor::forcing(root) } else { Cursor::new(root) };
    let mut cursor = cursor.context(|| format!("cannot read {root:?}"))?;
    let mut buffer = Vec::new();
    for path in paths {
        // This is the clock that files get their times from.
        let now = rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let looked = match query {
            Query::List(_) => {
                cursor.folder(path).map_err(Into::into).and_then(|folder| list(folder, now, take))
            }
            Query::Fetch(_) => (cursor.parent(path).map_err(Into::into))
                .and_then(|(folder, name)| fetch(folder, name, force, now, &mut buffer, take)),
        };
        let reach = match looked.map_err(|error: io::Error| (Errno::from_io_error(&error), error)) {
            Ok(taken) => taken.map(|()| Reach::Whole)?,
            Err((Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP), _)) => Reach::Missing,
            Err((Some(Errno::ACCESS | Errno::PERM), _)) => Reach::Denied,
            Err((_, error)) => {
                let path = OsStr::from_bytes(path);
                return Err(Fault::os(format_args!("cannot read {path:?}"), error));
            }
        };
        take(Piece::End(reach))?;
    }
    Ok(())
}

/// The outcome for one path. The outer error is the filesystem's, and the inner that of `take`.
type Looked = io::Result<Result<(), Fault>>;

fn list(folder: BorrowedFd, now: Timespec, take: &mut Take) -> Looked {
    for name in names(folder)? {
        let stat = match rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => continue,
            stat => stat?,
        };
        let found = Piece::Found { name: name.as_bytes(), info: Info::of(&stat, now) };
        if let Err(fault) = take(found) {
            return Ok(Err(fault));
        }
    }
    Ok(Ok(()))
}

fn fetch(
    folder: BorrowedFd,
    name: &OsStr,
    force: Force,
    now: Timespec,
    buffer: &mut Vec<u8>,
    take: &mut Take,
) -> Looked {
    let found = |stat| Piece::Found { name: &[], info: Info::of(&stat, now) };
    let open = || open_file(folder, name.as_ref(), OFlags::NOFOLLOW);
    let mut opened = open();
    let mut _unlocked = None;
    if force == Force::Yes && matches!(opened, Err(Errno::ACCESS)) {
        _unlocked = Unlocked::new(folder, name.as_ref(), OFlags::NOFOLLOW)?;
        opened = open();
    }
    let (file, stat) = match opened {
        Err(Errno::LOOP) => {
            let stat = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
            return Ok(take(found(stat)).and_then(|()| take(Piece::Data(target.as_bytes()))));
        }
        opened => opened?.ok_or(Errno::NOENT)?,
    };
    buffer.resize(MAX_DATA, 0);
    // A file that grows meanwhile is cut at the size that it had.
    let mut file = file.take(stat.st_size as u64);
    let mut taken = take(found(stat));
    while taken.is_ok() {
        match file.read(buffer)? {
            0 => break,
            length => taken = take(Piece::Data(&buffer[..length])),
        }
    }
    Ok(taken)
}

/// Sends the answer to `query`, from the guest: frames of whole pieces, and then `Done`.
pub fn send(root: &Path, query: &Query, relay: &mut Relay) -> Result<(), Fault> {
    let mut frame = Vec::new();
    answer(root, query, Force::Yes, &mut |piece| {
        postcard::to_io(&piece, &mut frame).map_err(|_| Fault::lost("cannot encode"))?;
        if frame.len() < MAX_DATA { Ok(()) } else { relay.write(std::mem::take(&mut frame).into()) }
    })?;
    relay.write(frame.into())?;
    relay.send(&Message::Done)
}

/// Takes in, on the host, what [`send`] sent.
pub fn receive(relay: &Relay, take: &mut Take) -> Result<(), Fault> {
    while let Some(frame) = relay.recv_data()? {
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let (piece, after) = postcard::take_from_bytes(rest)
                .map_err(|_| Fault::lost("the peer sent a malformed answer"))?;
            rest = after;
            take(piece)?;
        }
    }
    Ok(())
}

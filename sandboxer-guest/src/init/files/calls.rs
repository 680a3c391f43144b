//! The file calls. They run with the workload's own permissions, on a thread that may block.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::ownership::{self, SharedWorkspace};
use super::{MAX_LINKS, folders};
use crate::error::{Context, Fault, FaultKind};
use crate::init::accounts::Account;
use crate::plan::apply::Apply;
use crate::tree::{self, Entry, Force, Mtime, Pack, Relay, Sink, Source, Unpack};
use crate::wire::{FileAction, FileInfo, FileKind, Message, Stream};

/// The value that `utimensat` takes for the present.
const NOW: Mtime = Mtime { seconds: 0, nanos: rustix::fs::UTIME_NOW as u32 };

/// Serves one file call. `owner` is whom a tree is handed over to, or restored for.
pub fn answer(
    action: FileAction,
    path: &Path,
    workdir: &Path,
    owner: Option<&Account>,
    shared: Option<SharedWorkspace>,
    stream: &Stream,
) -> Result<(), Fault> {
    if stream.is_unwanted() {
        return Err(Fault::cancelled());
    }
    let mut relay = Relay::new(stream, None).interruptible();
    match action {
        FileAction::Read { max_bytes, offset, length } => {
            read(path, offset, length.unwrap_or(u64::MAX), max_bytes, &mut relay)?
        }
        FileAction::Write { mode } => {
            let is_shared = shared.is_some_and(|shared| path.starts_with(shared.workdir));
            write(path, mode, if is_shared { 0o664 } else { 0o644 }, &mut relay)?
        }
        FileAction::Remove { recursive } => remove(path, recursive)?,
        FileAction::List => list(path, &relay)?,
        FileAction::HandOver | FileAction::TakeOver => {
            if let Some(owner) = owner {
                ownership::hand_over(path, &owner.credentials)
                    .context(|| format!("cannot give {path:?} to {:?}", owner.name))?;
            }
        }
        FileAction::Upload | FileAction::Restore => {
            let target = follow_links(path)?;
            let mut unpack = Unpack::new(&target)?.merging_late();
            if let Some((uid, gid)) = owner.map(Account::raw_ids) {
                unpack = unpack.owned_by(uid, gid);
            }
            tree::transfer(&mut relay, &mut unpack, |_| Ok(()))?;
            if let Some(shared) = shared {
                shared.share(&target);
            }
        }
        FileAction::Apply => apply(path, &relay)?,
        FileAction::SetModes(modes) => set_modes(path, &modes)?,
        FileAction::Download => {
            let mut pack = Pack::filtered(path, |path, _| !folders::is_unfinished(path)).forcing();
            return tree::transfer(&mut pack, &mut relay, |_| Ok(())).map(drop);
        }
        FileAction::Capture => return folders::capture(path, workdir, &mut relay),
        FileAction::Ask(query) => return tree::inventory::send(path, &query, &mut relay),

        FileAction::Stat => {
            let stat = rustix::fs::lstat(path).context(|| format!("cannot look at {path:?}"))?;
            let name = path.file_name().unwrap_or(path.as_os_str());
            return relay.send(&Message::Info(info(name.to_owned(), &stat)));
        }
    }
    // What has been done is reported as done, even to a caller who has just cancelled it.
    Relay::new(stream, None).send(&Message::Done)
}

/// Receives the whole bundle before it changes anything, so a connection that is lost changes nothing.
fn apply(folder: &Path, relay: &Relay) -> Result<(), Fault> {
    let action = || format!("cannot write in {folder:?}");
    // In the workspace, since `/tmp` may be memory. Not every filesystem has `O_TMPFILE`.
    let path = folder.join(tree::temporary_name().context(action)?);
    let mut file = fs::File::create_new(&path).context(action)?;
    fs::remove_file(&path).context(action)?;
    while let Some(data) = relay.recv_data()? {
        file.write_all(&data).context(action)?;
    }
    let plan: Apply = tree::bundle::index(&file).context(|| "cannot read the changes")?;
    Apply { folder: folder.into(), ..plan }.run(&file)
}

fn set_modes(folder: &Path, modes: &[(Vec<u8>, u32)]) -> Result<(), Fault> {
    for (path, mode) in modes {
        let path = folder.join(OsStr::from_bytes(path));
        rustix::fs::chmod(&path, Mode::from_raw_mode(*mode))
            .context(|| format!("cannot set the mode of {path:?}"))?;
    }
    Ok(())
}

fn read(
    path: &Path,
    offset: u64,
    length: u64,
    max_bytes: u64,
    relay: &mut Relay,
) -> Result<(), Fault> {
    let (mut file, stat) = tree::open_regular(path)?;
    // Not every file of `/proc` can seek.
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))
            .context(|| format!("cannot read {path:?} from byte {offset}"))?;
    }
    let expected = (stat.st_size as u64).saturating_sub(offset).min(length);
    // Files in `/proc` claim to be empty, and others grow, so what is read is counted as well.
    let mut total = 0;
    while total.max(expected) <= max_bytes {
        let chunk = tree::read_chunk(&file, length - total, path)?;
        if chunk.is_empty() {
            return Ok(());
        }
        total += chunk.len() as u64;
        if total <= max_bytes {
            relay.write(chunk)?;
        }
    }
    Err(Fault::new(FaultKind::TooLarge, format!("{path:?} is larger than {max_bytes} bytes")))
}

fn write(path: &Path, mode: Option<u32>, new_mode: u32, relay: &mut Relay) -> Result<(), Fault> {
    let action = || format!("cannot write {path:?}");
    if path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(Fault::os(action(), Errno::ISDIR));
    }
    let target = follow_links(path)?;
    let mut file = Unpack::new(&target)?;
    let old = fs::metadata(&target).ok().filter(fs::Metadata::is_file);
    if let Some(old) = &old {
        // The file is replaced by a rename, which would ask only the folder's permission.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if let Err(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) =
            rustix::fs::open(&target, flags, Mode::empty())
        {
            return Err(Fault::os(action(), errno));
        }
        // In a folder such as `/tmp`, anyone could have made the file in order to own root's.
        let is_shared =
            target.with_file_name(".").metadata().is_ok_and(|it| it.mode() & 0o1000 != 0);
        if rustix::process::geteuid().is_root() && !is_shared {
            file = file.owned_by(old.uid(), old.gid());
        }
    }
    let mode = mode.or(old.map(|old| old.mode())).unwrap_or(new_mode);
    file.entry(Entry::File { name: OsString::new(), mode, mtime: NOW })?;
    while relay.pour(&mut file)?.is_some() {}
    file.end_file()
}

/// Where a write to `path` would land, even if nothing is there yet.
fn follow_links(path: &Path) -> Result<PathBuf, Fault> {
    let mut target = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = fs::read_link(&target) else { return Ok(target) };
        if rustix::process::geteuid().is_root()
            && target.symlink_metadata().is_ok_and(|link| link.uid() != 0)
        {
            let message =
                format!("cannot write {path:?} as root: {target:?} is another user's link");
            return Err(Fault::new(FaultKind::PermissionDenied, message));
        }
        target.pop();
        target.push(next);
    }
    Err(Fault::os(format_args!("cannot write {path:?}"), Errno::LOOP))
}

fn remove(path: &Path, recursive: bool) -> Result<(), Fault> {
    let action = || format!("cannot remove {path:?}");
    // As with `rm`, a path that ends in `.` or `..` is more likely a slip than a wish.
    let last =
        path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|name| !name.is_empty());
    let name = last.filter(|name| !matches!(*name, b"." | b".."));
    let (Some(parent), Some(name)) = (path.parent(), name) else {
        let message = format!("{}: name the folder itself", action());
        return Err(Fault::new(FaultKind::Invalid, message));
    };
    let name = OsStr::from_bytes(name);
    let parent = crate::sys::folder_handle(parent).context(action)?;
    if recursive {
        return tree::remove(parent.as_fd(), name, Force::No).context(action);
    }
    if !tree::remove_leaf(parent.as_fd(), name).context(action)? {
        let message =
            format!("{}: the folder is not empty, and the call is not recursive", action());
        return Err(Fault::new(FaultKind::IsADirectory, message));
    }
    Ok(())
}

fn list(path: &Path, relay: &Relay) -> Result<(), Fault> {
    let action = || format!("cannot list {path:?}");
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(path, flags, Mode::empty()).context(action)?;
    for name in tree::names(&folder).context(action)? {
        match rustix::fs::statat(&folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => {}
            stat => relay.send(&Message::Info(info(name, &stat.context(action)?)))?,
        }
    }
    Ok(())
}

fn info(name: OsString, stat: &Stat) -> FileInfo {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let mode = stat.st_mode & 0o7777;
    FileInfo { name, kind, size: stat.st_size as u64, mode, mtime: stat.into() }
}

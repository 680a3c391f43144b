//! Exchanging the contents of a folder, which itself stays: it may be mounted, or be someone's cwd.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode};
use rustix::io::{Errno, Result};

use super::remove::{enter, remove};
use super::{Force, names, open_folder};

/// Gives `folder` the contents and the mode of `incoming`, which is removed. What it held is moved to
/// the new folder `aside`, or else removed. The relative paths in `foreign` stay as they are, with the
/// folders that lead to them.
pub fn swap(
    folder: &Path,
    incoming: &Path,
    aside: Option<&Path>,
    foreign: &[Vec<u8>],
) -> Result<()> {
    let foreign: Vec<_> = foreign.iter().map(Vec::as_slice).collect();
    let incoming = (CWD, incoming.as_os_str());
    let aside = aside.map(|aside| (CWD, aside.as_os_str()));
    swap_at((CWD, folder.as_os_str()), Some(incoming), aside, &foreign)?;
    remove(CWD, incoming.1, Force::Yes)
}

/// A name in an open folder.
type Place<'a> = (BorrowedFd<'a>, &'a OsStr);

fn swap_at(
    folder: Place,
    incoming: Option<Place>,
    aside: Option<Place>,
    foreign: &[&[u8]],
) -> Result<()> {
    let (folder, old_mode) = open(folder)?;
    let incoming = incoming.map(open).transpose()?;
    let aside = aside.map(make).transpose()?;
    let mut stayed = Vec::new();
    for name in names(&folder)? {
        let below =
            |path: &&[u8]| path.strip_prefix(name.as_bytes())?.strip_prefix(b"/").map(Vec::from);
        let inner: Vec<_> = foreign.iter().filter_map(below).collect();
        if foreign.contains(&name.as_bytes()) {
            stayed.push(name);
        } else if !inner.is_empty() && folder_mode((folder.as_fd(), &name))?.is_some() {
            let mut inner_incoming = incoming.as_ref().map(|(fd, _)| (fd.as_fd(), &*name));
            inner_incoming.take_if(|place| !matches!(folder_mode(*place), Ok(Some(_))));
            let inner_aside = aside.as_ref().map(|fd| (fd.as_fd(), &*name));
            let inner: Vec<_> = inner.iter().map(Vec::as_slice).collect();
            swap_at((folder.as_fd(), &name), inner_incoming, inner_aside, &inner)?;
            stayed.push(name);
        } else if let Some(aside) = &aside {
            move_entry((folder.as_fd(), &name), (aside.as_fd(), &name))?;
        } else {
            remove(folder.as_fd(), &name, Force::Yes)?;
        }
    }
    if let Some(aside) = &aside {
        rustix::fs::fchmod(aside, old_mode)?;
    }
    let Some((incoming, new_mode)) = incoming else { return Ok(()) };
    for name in names(&incoming)?.iter().filter(|name| !stayed.contains(name)) {
        move_entry((incoming.as_fd(), name), (folder.as_fd(), name))?;
    }
    // Commands could not start in a folder that keeps its owner out.
    match rustix::fs::fchmod(&folder, new_mode | Mode::RWXU) {
        // It is another user's, as `/tmp` may be.
        Err(Errno::PERM) => Ok(()),
        changed => changed,
    }
}

/// Makes a folder writable, and also gives the mode that it had.
fn open(place: Place) -> Result<(OwnedFd, Mode)> {
    let mode = folder_mode(place)?.ok_or(Errno::NOTDIR)?;
    Ok((enter(place.0, place.1, Force::Yes)?, mode))
}

fn make((parent, name): Place) -> Result<OwnedFd> {
    rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
    enter(parent, name, Force::No)
}

/// `None` if it is no folder.
fn folder_mode((parent, name): Place) -> Result<Option<Mode>> {
    let mode = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
    Ok(FileType::from_raw_mode(mode).is_dir().then(|| Mode::from_raw_mode(mode)))
}

fn move_entry(from: Place, to: Place) -> Result<()> {
    let rename = || rustix::fs::renameat(from.0, from.1, to.0, to.1);
    // A folder can change parents only while it is writable, since its `..` changes.
    let Some(mode) = folder_mode(from)?.filter(|mode| !mode.contains(Mode::WUSR)) else {
        return rename();
    };
    let (folder, _) = open(from)?;
    rename()?;
    rustix::fs::fchmod(folder, mode)
}

/// Moves `from` to `to`. Where both are folders, the one at `to` stays and gets the other's entries.
pub(super) fn merge(from: Place, to: Place, max_depth: usize) -> Result<()> {
    match move_entry(from, to) {
        // `rename` replaces only an empty folder. Filesystems differ in which of these they say.
        Err(Errno::NOTEMPTY | Errno::EXIST) if max_depth > 0 => {}
        moved => return moved,
    }
    let (source, _) = open(from)?;
    let target = open_folder(to.0, to.1)?;
    for name in names(&source)? {
        merge((source.as_fd(), &name), (target.as_fd(), &name), max_depth - 1)?;
    }
    rustix::fs::unlinkat(from.0, from.1, AtFlags::REMOVEDIR)
}

//! Taking out of a layer what was only made to be mounted on.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType};

use super::attributes;
use super::merge::{Found, look_up, read_link};
use super::unpack;
use crate::tree;

/// Removes the mount point at `path` from `upper`, and the folders above it that say nothing else. `lower` has
/// the layers below, bottom first. Unless `is_overlay`, `upper` is a copy of them, and keeps all that they have.
pub fn remove_stub(
    upper: &OwnedFd,
    mut lower: Vec<OwnedFd>,
    is_overlay: bool,
    path: &Path,
) -> io::Result<()> {
    lower.reverse();
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let parent = unpack::resolve(parent, |path| read_link(&lower, path))?;
    let names: Vec<_> = parent.iter().chain([name]).collect();
    remove(upper, &lower, is_overlay, &names)
}

fn remove(
    upper: &OwnedFd,
    lower: &[OwnedFd],
    is_overlay: bool,
    names: &[&OsStr],
) -> io::Result<()> {
    let [name, rest @ ..] = names else { return Ok(()) };
    let Ok(stat) = rustix::fs::statat(upper, *name, AtFlags::SYMLINK_NOFOLLOW) else {
        return Ok(());
    };
    let below = look_up(lower, name)?.filter(|(_, found)| !matches!(found, Found::Whiteout));
    let is_needed = below.is_some() && !is_overlay;
    if !FileType::from_raw_mode(stat.st_mode).is_dir() {
        if rest.is_empty() && !is_needed {
            rustix::fs::unlinkat(upper, *name, AtFlags::empty())?;
        }
        return Ok(());
    }
    let folder = tree::open_folder(upper, name)?;
    let (parts, is_changed) = match below {
        Some((old, Found::Folder { parts, .. })) => {
            let is_same = (old.st_mode, old.st_uid, old.st_gid)
                == (stat.st_mode, stat.st_uid, stat.st_gid)
                && attributes::read_with_owner(&parts[0])? == attributes::read_with_owner(&folder)?;
            (parts, !is_same || attributes::is_opaque(&folder))
        }
        _ => (Vec::new(), false),
    };
    remove(&folder, &parts, is_overlay, rest)?;
    if !is_needed && !is_changed {
        // It fails unless the folder is empty.
        let _ = rustix::fs::unlinkat(upper, *name, AtFlags::REMOVEDIR);
    }
    Ok(())
}

//! The folders in which the workload keeps its files, and giving them other contents.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::ownership;
use crate::error::{Context, Fault};
use crate::init::accounts::Account;
use crate::plan::remote::INIT_PID;
use crate::tree::bundle::APPLY_STAGE;
use crate::tree::{self, Force, Pack, Relay, Replacement};
use crate::wire::{FolderInfo, Folders, PAUSE_LEASE, Stream};

/// Finds the workload's folders. `workload` is its account, where the sandbox has accounts.
pub fn find(workdir: &Path, workload: Option<&Account>) -> Folders {
    let (home, tmp) = match workload {
        Some(account) => (Some(account.home.clone()), None),
        None => (std::env::var_os("HOME"), std::env::var_os("TMPDIR")),
    };
    let tmp = PathBuf::from(tmp.unwrap_or_else(|| "/tmp".into()));
    let var_tmp = Path::new("/var/tmp");
    // An image may give an account `/`, or the workspace, for a home.
    let is_its_own = |home: &PathBuf| {
        let overlaps = |other: &&Path| other.starts_with(home) || home.starts_with(other);
        home.is_dir() && ![workdir, &tmp, var_tmp].iter().any(overlaps)
    };
    let describe = |path: &Path| FolderInfo { path: path.into(), foreign: foreign_in(path) };
    Folders {
        workspace: describe(workdir),
        home: home.map(PathBuf::from).filter(is_its_own).as_deref().map(describe),
        tmp: describe(&tmp),
        var_tmp: describe(var_tmp),
    }
}

/// See [`FolderInfo::foreign`].
fn foreign_in(folder: &Path) -> Vec<Vec<u8>> {
    let mut foreign = tree::mounts_in(folder);
    // In a virtual machine the guest lies in the home of the login, beside the key that lets the host in.
    if let Ok(guest) = std::env::current_exe()
        && guest.parent() == Some(folder)
        && let Some(name) = guest.file_name()
    {
        foreign.extend([name.as_bytes(), INIT_PID.as_bytes(), b".ssh"].map(Vec::from));
    }
    foreign
}

/// Whether `path` is the staging of a write or a rollback. A guest that is killed leaves that behind,
/// and in a snapshot or a download it would outlive the sandbox.
pub fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|name| tree::is_temporary(name.as_bytes()))
}

/// Removes all such staging below `folder`, and a sync's, but for what cannot be read or removed. It follows
/// no link.
pub fn remove_unfinished(folder: &Path) -> Result<(), Fault> {
    fn sweep(folder: BorrowedFd, depth: usize) {
        for name in tree::names(folder).unwrap_or_default() {
            if tree::is_temporary(name.as_bytes()) || (depth == 0 && name == APPLY_STAGE) {
                let _ = tree::remove(folder, &name, Force::Yes);
            } else if depth < tree::MAX_DEPTH
                && let Ok(inner) = tree::open_folder(folder, &name)
            {
                sweep(inner.as_fd(), depth + 1);
            }
        }
    }
    sweep(File::open(folder).context(|| format!("cannot open {folder:?}"))?.as_fd(), 0);
    Ok(())
}

/// Sends the tree at `folder`, as a snapshot has it.
pub fn capture(folder: &Path, workdir: &Path, relay: &mut Relay) -> Result<(), Fault> {
    // What is mounted in the workspace, such as git's config in a bound one, is a part of the repo.
    let foreign = if folder == workdir { Vec::new() } else { foreign_in(folder) };
    let is_own = |path: &Path, _| {
        !is_unfinished(path) && foreign.iter().all(|it| it != path.as_os_str().as_bytes())
    };
    let mut pack = Pack::filtered(folder, is_own).forcing().lenient();
    tree::transfer(&mut pack, relay, |_| Ok(())).map(drop)
}

/// The first part of [`Request::Replace`](crate::wire::Request::Replace), which changes nothing.
pub fn stage(
    folders: &[OsString],
    workdir: &Path,
    owner: Option<(u32, u32)>,
    stream: &Stream,
) -> Result<Vec<Replacement>, Fault> {
    let relay = &mut Relay::new(stream, Some(PAUSE_LEASE)).interruptible();
    for folder in folders {
        if owner.is_some() {
            // The workload is paused, so the path leads to the same folder until the commit.
            ownership::open_for_root(folder.as_ref())
                .context(|| format!("cannot replace the contents of {folder:?}"))?;
        }
        capture(folder.as_ref(), workdir, relay)?;
    }
    folders.iter().map(|folder| Replacement::stage(folder.as_ref(), relay, owner)).collect()
}

/// The second part of a replace: swaps the staged trees in.
pub fn commit(replacements: Vec<Replacement>) -> Result<(), Fault> {
    for replacement in replacements {
        let foreign = foreign_in(replacement.folder());
        replacement.commit(foreign)?;
    }
    Ok(())
}

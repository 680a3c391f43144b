//! Files that mean nothing to git, put in a git directory for as long as it is bound.
//!
//! A mount can only cover what exists. Without these, the workload could make a `commondir` that leads
//! the host's git to a configuration of its own.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use sandboxer_guest::tree::open_folder;

use crate::SandboxId;
use crate::workspace::git::repositories::{read_start, settings};

/// In the git directory: a file for each sandbox that needs the placeholders.
pub const USERS: &str = "sandboxer-binds";

/// A `commondir` that names the git directory itself. libgit2 takes a bare `.` for the working directory.
const COMMONDIR: (&str, &str) = ("commondir", "./\n");
const WORKTREE_CONFIG: (&str, &str) = ("config.worktree", "");

/// With any `commondir`, git ignores `core.bare` and `core.worktree`, and locks a reftable twice. A
/// submodule does without its `core.worktree`, since its `.git` file says the same.
pub fn can_have_commondir(git_dir: &Path) -> bool {
    let is_submodule = git_dir.ancestors().any(|folder| folder.ends_with(".git/modules"));
    let is_plain = || git_dir.ends_with(".git") && settings(git_dir, "core", "worktree").is_empty();
    !git_dir.join("reftable").exists() && (is_submodule || is_plain())
}

/// The switch of a linked worktree, in `worktrees/NAME`, is that of its repository.
fn reads_worktree_config(git_dir: &Path) -> bool {
    let is_linked = git_dir.parent().is_some_and(|parent| parent.ends_with("worktrees"));
    let common = if is_linked { git_dir.join("../..") } else { git_dir.into() };
    !settings(&common, "extensions", "worktreeconfig").is_empty()
}

/// Adds the placeholders, and returns whether they exist. A git directory that the caller may not write needs none.
pub fn add(git_dir: &Path, id: &SandboxId) -> io::Result<bool> {
    let folder = open(git_dir)?;
    match make_folder(&folder, USERS) {
        Err(Errno::ACCESS | Errno::ROFS) => return Ok(false),
        made => made?,
    }
    make_file(&open_folder(&folder, USERS)?, (id.as_str(), ""))?;
    if reads_worktree_config(git_dir) {
        make_file(&folder, WORKTREE_CONFIG)?;
    }
    if can_have_commondir(git_dir) {
        make_file(&folder, COMMONDIR)?;
    }
    // These two stay: `git init` makes them, and a linked worktree has neither.
    if git_dir.join("objects").exists() {
        make_folder(&folder, "hooks")?;
        make_file(&folder, ("config", ""))?;
    }
    Ok(true)
}

/// Removes the placeholders, unless another sandbox still needs them or git has since written to one.
pub fn remove(git_dir: &Path, id: &SandboxId) {
    let Ok(folder) = open(git_dir) else { return };
    let Ok(users) = open_folder(&folder, USERS) else { return };
    let _ = rustix::fs::unlinkat(users, id.as_str(), AtFlags::empty());
    if rustix::fs::unlinkat(&folder, USERS, AtFlags::REMOVEDIR).is_err() {
        return;
    }
    for (name, text) in [COMMONDIR, WORKTREE_CONFIG] {
        let path = git_dir.join(name);
        let has_that_size = path.symlink_metadata().is_ok_and(|it| it.len() == text.len() as u64);
        if has_that_size && read_start(&path, text.len()) == text.as_bytes() {
            let _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
        }
    }
}

/// Opens a git directory without following links, since a workload may have put one on the way.
fn open(git_dir: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, git_dir, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

fn make_folder(parent: &OwnedFd, name: &str) -> rustix::io::Result<()> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
        Err(Errno::EXIST) => Ok(()),
        made => made.and_then(|()| give_to_owner(parent, &open_folder(parent, name)?)),
    }
}

fn make_file(parent: &OwnedFd, (name, text): (&str, &str)) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = match rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o644)) {
        Err(Errno::EXIST) => return Ok(()),
        file => file?,
    };
    // Git dies of a `commondir` that is empty, or that another user of the repo may not read.
    let filled = rustix::fs::fchmod(&file, Mode::from_raw_mode(0o644))
        .and_then(|()| give_to_owner(parent, &file))
        .map_err(io::Error::from)
        .and_then(|()| File::from(file).write_all(text.as_bytes()));
    if filled.is_err() {
        let _ = rustix::fs::unlinkat(parent, name, AtFlags::empty());
    }
    filled
}

/// What root makes in another user's repo is that user's.
fn give_to_owner(parent: &OwnedFd, made: &OwnedFd) -> rustix::io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let owner = rustix::fs::fstat(parent)?;
    rustix::fs::fchown(made, Some(Uid::from_raw(owner.st_uid)), Some(Gid::from_raw(owner.st_gid)))
}

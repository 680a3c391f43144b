//! Reading files and folders whose mode keeps their own owner out.
//!
//! The owner may always change a mode. So the read bits are set for as long as they are needed, and
//! the true mode is put back afterwards.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Result;

use crate::sys;

/// Whether a mode that keeps this process out may be changed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Force {
    Yes,
    No,
}

type Inode = (u64, u64);

/// The true mode of each unlocked inode, and how many readers need it unlocked.
static UNLOCKED: Mutex<BTreeMap<Inode, (u32, usize)>> = Mutex::new(BTreeMap::new());

fn table() -> MutexGuard<'static, BTreeMap<Inode, (u32, usize)>> {
    UNLOCKED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn inode(stat: &Stat) -> Inode {
    (stat.st_dev as _, stat.st_ino as _)
}

/// The permission bits, as they are when no reader has unlocked them.
pub(super) fn true_mode(stat: &Stat) -> u32 {
    table().get(&inode(stat)).map_or(stat.st_mode & 0o7777, |(mode, _)| *mode)
}

/// The bits that the owner needs in order to read it.
fn needed(stat: &Stat) -> u32 {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => 0o500,
        FileType::RegularFile => 0o400,
        _ => 0,
    }
}

/// Whether its mode keeps its owner from reading it.
pub(super) fn is_locked(stat: &Stat) -> bool {
    true_mode(stat) & needed(stat) != needed(stat)
}

/// A file or a folder that its owner can read until this is dropped.
pub(super) struct Unlocked {
    handle: OwnedFd,
    inode: Inode,
}

impl Unlocked {
    /// Unlocks `name`. `None` if there is no need, or it is another user's. `flags` may hold `NOFOLLOW`.
    pub fn new(parent: BorrowedFd, name: &Path, flags: OFlags) -> Result<Option<Self>> {
        // `fchmodat` would follow a link put there meanwhile, and `fchmod` refuses `O_PATH`.
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let handle = rustix::fs::openat(parent, name, flags, Mode::empty())?;
        let mut table = table();
        let stat = rustix::fs::fstat(&handle)?;
        let inode = inode(&stat);
        if let Some((_, readers)) = table.get_mut(&inode) {
            *readers += 1;
            return Ok(Some(Self { handle, inode }));
        }
        let mode = stat.st_mode & 0o7777;
        let user = rustix::process::geteuid();
        if mode & needed(&stat) == needed(&stat) || user.is_root() || stat.st_uid != user.as_raw() {
            return Ok(None);
        }
        rustix::fs::chmod(sys::path_of(&handle), Mode::from_raw_mode(mode | needed(&stat)))?;
        table.insert(inode, (mode, 1));
        Ok(Some(Self { handle, inode }))
    }

    /// Unlocks an entry of a folder if `force` allows, given what `lstat` has said of it.
    pub fn entry(dir: impl AsFd, name: &Path, stat: &Stat, force: Force) -> Result<Option<Self>> {
        if force == Force::No || !is_locked(stat) {
            return Ok(None);
        }
        Self::new(dir.as_fd(), name, OFlags::NOFOLLOW)
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        let mut table = table();
        let Some((mode, readers)) = table.get_mut(&self.inode) else { return };
        *readers -= 1;
        if *readers > 0 {
            return;
        }
        // A mode that the workload has set in the meantime stays.
        if let Ok(stat) = rustix::fs::fstat(&self.handle)
            && stat.st_mode & 0o7777 == *mode | needed(&stat)
        {
            let _ = rustix::fs::chmod(sys::path_of(&self.handle), Mode::from_raw_mode(*mode));
        }
        table.remove(&self.inode);
    }
}

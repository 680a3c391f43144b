//! Mounting the folders of an image's root filesystem.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::fs::{AtFlags, Mode, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::MountFlags;

pub use super::host_paths::make_private;
use super::host_paths::{self, Tree};
pub use super::rootfs::STAGE;
use super::rootfs::{self, PLAIN};
use crate::error::{Context, Fault};
use crate::plan::launch::Access;
use crate::plan::layers::RootFs;
use crate::sys;

/// A [`RootFs`], opened in the mount namespace in which it is to be mounted.
pub enum Folders {
    Plain(Tree),
    /// With no upper and work folders, those are made in memory.
    Overlay {
        lower: Vec<OwnedFd>,
        writable: Option<[OwnedFd; 2]>,
    },
}

/// What `fsync` does in an overlay.
#[derive(Clone, Copy, PartialEq)]
pub enum Fsync {
    /// It reaches the disk. The last unmount then waits for a sync of that whole disk.
    Honoured,
    /// Nothing. This is for files that are synced once they are finished, and are made again after a crash.
    Ignored,
}

impl Folders {
    pub fn open(root: &RootFs) -> Result<Self, Fault> {
        let open = |path: &String| {
            sys::folder_handle(path).context(|| format!("cannot open the layer {path:?}"))
        };
        let (lower, writable) = match root {
            RootFs::Plain(path) => return Tree::clone_of(path.as_ref()).map(Self::Plain),
            RootFs::ReadOnly(path) => {
                return host_paths::open(path.as_ref(), Access::Read, None).map(Self::Plain);
            }
            RootFs::Overlay { lower, upper, work } => (lower, Some([open(upper)?, open(work)?])),
            RootFs::Throwaway { lower } => (lower, None),
        };
        Ok(Self::Overlay { lower: lower.iter().map(open).collect::<Result<_, _>>()?, writable })
    }

    /// Mounts it at [`STAGE`]. An overlay acts on its layers as whoever mounted it, who must not be the
    /// host's root.
    pub fn mount(self, fsync: Fsync) -> Result<(), Fault> {
        match self {
            Self::Plain(tree) => tree.attach(STAGE.as_ref()).map_err(Into::into),
            Self::Overlay { lower, writable } => writable
                .map_or_else(in_memory, Ok)
                .and_then(|writable| mount_overlay(&lower, writable, fsync)),
        }
        .context(|| "cannot mount the image")
    }
}

fn in_memory() -> io::Result<[OwnedFd; 2]> {
    rootfs::mount(c"tmpfs", STAGE, PLAIN, c"size=16m")?;
    let make = |name| {
        let path = format!("{STAGE}/{name}");
        fs::create_dir(&path)?;
        io::Result::Ok(sys::folder_handle(path)?)
    };
    Ok([make("upper")?, make("work")?])
}

/// Names each folder by the number of its descriptor, since all options must fit in one page.
fn mount_overlay(lower: &[OwnedFd], [upper, work]: [OwnedFd; 2], fsync: Fsync) -> io::Result<()> {
    let top_first: Vec<_> = lower.iter().rev().map(|fd| fd.as_raw_fd().to_string()).collect();
    // A user namespace may not write the `trusted.*` attributes that an overlay uses by default.
    let options = CString::new(format!(
        "userxattr,{}lowerdir={},upperdir={},workdir={}",
        if fsync == Fsync::Ignored { "volatile," } else { "" },
        top_first.join(":"),
        upper.as_raw_fd(),
        work.as_raw_fd(),
    ))?;
    rustix::process::chdir("/proc/self/fd")?;
    // Not `nosuid`: `su` and `sudo` need their bit.
    rustix::mount::mount(c"overlay", STAGE, c"overlay", MountFlags::NODEV, &*options)?;
    rustix::process::chdir("/")?;
    must_be_writable(&work)
}

/// The kernel mounts an overlay read-only if it can make no folder in `work`, and only logs why.
fn must_be_writable(work: &OwnedFd) -> io::Result<()> {
    if !rustix::fs::statvfs(STAGE)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Ok(());
    }
    rustix::fs::mkdirat(work, "probe", Mode::RWXU)?;
    rustix::fs::unlinkat(work, "probe", AtFlags::REMOVEDIR)?;
    Err(Errno::ROFS.into())
}

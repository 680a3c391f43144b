//! Building a [`Layout`] in a fresh mount namespace, and leaving the host's filesystem behind.

use std::ffi::{CStr, CString};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use rustix::mount::{MountFlags, UnmountFlags};

use super::host_paths::Tree;
use crate::error::{Context, Fault, FaultKind};
use crate::plan::launch::{Content, Layout, Mount, Texts};

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

pub const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Where a new root is mounted before it is entered. Any folder would do; every host has this one.
pub const STAGE: &str = "/dev";

/// Fills the root that [`enter_empty`] has made. `trees` is what `host_paths::open_all` gave for `layout`.
pub fn fill(
    layout: &Layout,
    shm_size: Option<u64>,
    trees: Vec<Tree>,
    devices: Devices,
) -> Result<(), Fault> {
    // With the host's tree gone, no link on the way to a target can lead out.
    if Path::new(STAGE).exists() {
        return Err(Fault::new(FaultKind::Io, "cannot switch to the new root"));
    }
    devices.place(shm_size, None)?;
    let mut trees = trees.into_iter();
    for mount in &layout.mounts {
        place(mount, &mut trees).context(|| format!("cannot set up {:?}", mount.target))?;
    }
    rustix::mount::mount_remount("/", PLAIN | MountFlags::BIND | MountFlags::RDONLY, c"")
        .context(|| "cannot make the root read-only")
}

/// Enters a root that has only `/proc`, which only a process of that pid namespace can mount.
pub fn enter_empty() -> Result<(), Fault> {
    mount(c"tmpfs", STAGE, PLAIN, c"mode=755").context(|| "cannot mount a root")?;
    rustix::process::chdir(STAGE).context(|| "cannot enter the new root")?;
    // The kernel allows a new `/proc` only while one that hides nothing is in the namespace.
    mount(c"proc", "proc", PLAIN | MountFlags::NOEXEC, c"").context(|| "cannot mount /proc")?;
    leave_the_host()
}

/// Makes the working folder the root.
pub fn leave_the_host() -> Result<(), Fault> {
    // With the same folder twice, the old root ends up mounted over the new, and is detached there.
    rustix::process::pivot_root(".", ".")
        .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
        .and_then(|()| rustix::process::chdir("/"))
        .context(|| "cannot switch to the new root")
}

/// The host's harmless devices. A user namespace cannot make nodes of its own.
pub struct Devices(Vec<Tree>);

impl Devices {
    /// Takes them while they are in sight.
    pub fn open() -> Result<Self, Fault> {
        DEVICES.iter().map(|path| Tree::clone_of(path.as_ref())).collect::<Result<_, _>>().map(Self)
    }

    /// Fills `/dev`. A new terminal gets `tty_group`, or else the group of whoever opens it.
    pub fn place(self, shm_size: Option<u64>, tty_group: Option<u32>) -> Result<(), Fault> {
        let action = || "cannot set up /dev";
        let group = tty_group.map(|id| format!(",gid={id}")).unwrap_or_default();
        let options = format!("newinstance,ptmxmode=0666,mode=620,max=1024{group}");
        let options = CString::new(options).context(action)?;
        mount(c"devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, &options)
            .context(action)?;
        let size = shm_size.map(|bytes| format!(",size={bytes}")).unwrap_or_default();
        let options = CString::new(format!("mode=1777{size}")).context(action)?;
        mount(c"tmpfs", "/dev/shm", PLAIN, &options).context(action)?;
        for (path, device) in DEVICES.iter().zip(self.0) {
            device.attach(path.as_ref()).context(action)?;
        }
        DEVICE_LINKS.iter().try_for_each(|(link, target)| symlink(target, link)).context(action)
    }
}

fn place(wanted: &Mount, trees: &mut impl Iterator<Item = Tree>) -> io::Result<()> {
    let Mount { target, content } = wanted;
    if let Some(parent) = Path::new(target).parent().filter(|parent| !parent.exists()) {
        fs::create_dir_all(parent)?;
    }
    match content {
        Content::Again(source) => {
            Ok(Tree::clone_of(source).map_err(io::Error::other)?.attach(target)?)
        }
        Content::Host(..) | Content::Layers(_) => {
            Ok(trees.next().ok_or(io::ErrorKind::NotFound)?.attach(target)?)
        }
        Content::Link(destination) => symlink(destination, target),
        Content::Text(text) => fs::write(target, text),
        Content::Mask => mount(c"tmpfs", target, PLAIN | MountFlags::RDONLY, c"mode=555"),
        Content::Folder(files) => mount_texts(target.as_ref(), files),
    }
}

/// Mounts a read-only folder that has these files.
pub fn mount_texts(target: &Path, files: &Texts) -> io::Result<()> {
    mount(c"tmpfs", target, PLAIN, c"mode=755")?;
    files.iter().try_for_each(|(name, text)| fs::write(target.join(name), text))?;
    Ok(rustix::mount::mount_remount(target, PLAIN | MountFlags::BIND | MountFlags::RDONLY, c"")?)
}

/// Mounts a new filesystem at `target`, which is made if it is missing.
pub fn mount(
    kind: &CStr,
    target: impl AsRef<Path>,
    flags: MountFlags,
    data: &CStr,
) -> io::Result<()> {
    fs::create_dir_all(&target)?;
    Ok(rustix::mount::mount(kind, target.as_ref(), kind, flags, data)?)
}

//! `mount_setattr`, which alone can change a whole tree of mounts at once (Linux 5.12).

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::mount::MountAttrFlags;

use super::check;

/// What to set on a mount.
pub struct MountAttributes<'a> {
    pub flags: MountAttrFlags,
    /// Whether the mounts below it change too.
    pub recursive: bool,
    /// A user namespace whose id mapping the mount takes.
    pub id_map: Option<BorrowedFd<'a>>,
}

/// Sets `attributes`, and makes the mount private, so that no later mount reaches or leaves it.
pub fn set_mount_attributes(mount: BorrowedFd, attributes: MountAttributes) -> io::Result<()> {
    let mut flags = attributes.flags;
    flags.set(MountAttrFlags::MOUNT_ATTR_IDMAP, attributes.id_map.is_some());
    let request = libc::mount_attr {
        attr_set: flags.bits().into(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE as _,
        userns_fd: attributes.id_map.map_or(0, |fd| fd.as_raw_fd() as _),
    };
    let lookup = libc::AT_EMPTY_PATH | if attributes.recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&request));
    // SAFETY: the path is a C string and `request` is `size` bytes; the kernel only reads them.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), lookup, &request, size)
    })
    .map(drop)
}

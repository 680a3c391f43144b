//! What the kernel knows of a socket, and which sockets a workload may reach.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null;

use super::check;

const SO_PEERPIDFD: libc::c_int = 77;

const LANDLOCK_CREATE_RULESET_VERSION: libc::c_uint = 1;
const LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET: u64 = 1;
/// The Landlock ABI of Linux 6.12.
const LANDLOCK_ABI_WITH_SCOPES: libc::c_long = 6;

/// A pidfd of the process that connected, on Linux 6.5 and later.
pub fn peer_pidfd(socket: BorrowedFd) -> Option<OwnedFd> {
    let (mut pidfd, mut size) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    let (socket, value) = (socket.as_raw_fd(), (&raw mut pidfd).cast());
    // SAFETY: the kernel writes at most `size` bytes to `value`, which has that many.
    check(unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_PEERPIDFD, value, &mut size) })
        .ok()?;
    // SAFETY: the call has just made this descriptor.
    Some(unsafe { OwnedFd::from_raw_fd(pidfd) })
}

/// The user and the group of the process at the other end. It may have no pid in our namespace, which
/// rustix has no type for.
pub fn peer_ids(socket: &impl AsRawFd) -> Option<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (socket, value) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `size` bytes to `value`, which has that many.
    check(unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut size)
    })
    .ok()?;
    Some((peer.uid, peer.gid))
}

/// How many of the bytes that were written to a TCP socket it has not sent yet.
pub fn unsent_bytes(socket: &impl AsRawFd) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut count) })?;
    Ok(count as usize)
}

/// Whether this kernel can keep a sandbox that shares the host's network namespace from the host's
/// abstract Unix sockets, which belong to that namespace.
pub fn can_scope_abstract_sockets() -> bool {
    let flags = LANDLOCK_CREATE_RULESET_VERSION;
    // SAFETY: asking for the version reads no memory.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, null::<()>(), 0usize, flags) };
    abi >= LANDLOCK_ABI_WITH_SCOPES
}

/// Keeps this thread, and all that it starts, from the abstract sockets of other processes.
pub fn scope_abstract_sockets() -> io::Result<()> {
    // No rule on files, none on TCP, and one scope.
    let attributes = [0, 0, LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET];
    let size = size_of_val(&attributes);
    // SAFETY: the kernel reads `size` bytes from `attributes`.
    let ruleset =
        check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, &attributes, size, 0) })?;
    // SAFETY: the call has just made this descriptor.
    let ruleset = unsafe { OwnedFd::from_raw_fd(ruleset as _) };
    // SAFETY: this call takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}

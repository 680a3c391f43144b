//! Every `unsafe` call of the crate: the system calls that rustix does not wrap safely.

mod interface;
mod mount;
mod packet;
mod pattern;
mod process;
#[cfg(target_arch = "x86_64")]
pub mod ptrace;
mod signal;
mod socket;
mod spawn;
mod units;

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags};

pub use interface::{live_interfaces, set_interface};
pub use mount::{MountAttributes, set_mount_attributes};
pub use packet::{receive_packets, send_packet};
pub use pattern::matches_pattern;
#[cfg(target_arch = "x86_64")]
pub use process::ASK_TRACER;
pub use process::{
    ask_tracer, command, exit_now, fork, fork_into, install_seccomp, owner_of, unshare,
};
pub use signal::{
    SIGCANCEL, block_all_signals, ignore_broken_pipes, ignore_unblockable_signal, queue_signals,
    reset_signals, signal_fd,
};
pub use socket::{
    can_scope_abstract_sockets, peer_ids, peer_pidfd, scope_abstract_sockets, unsent_bytes,
};
pub use spawn::{Credentials, Program, SpawnError, Step, spawn};
pub use units::{page_size, ticks_per_second};

/// Turns the `-1` of a C call into its `errno`.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Eight random bytes.
pub fn random() -> rustix::io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A path that leads to what `fd` has open.
pub fn path_of(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// A descriptor that only names a folder, and so needs no permission to read it.
pub fn folder_handle(path: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Takes a descriptor that the command line names, and keeps it from further programs.
///
/// Call it at start-up, before anything else is opened, and once for each number.
pub fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: setting a flag touches no memory, and fails if the number is not open.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open and came from the parent, so nothing in this process owns it yet.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Closes what the parent leaked: all but stdio, and but what [`inherit`] has taken.
pub fn close_leaked_descriptors() -> io::Result<()> {
    let entries = std::fs::read_dir("/proc/self/fd")?;
    let names: Vec<_> = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse().ok()).filter(|fd| *fd > 2) {
        // SAFETY: reading a flag touches no memory.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0 {
            // SAFETY: all that this program owns is close-on-exec, so this one has no owner.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

//! Signal state. The guest has no handlers: it blocks all, and reads what it cares about from a
//! descriptor. These are raw calls because libc's refuse the two signals that it reserves, which
//! its own `posix_spawn` leaves ignored.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use libc::c_int;

use super::check;

const SET_SIZE: usize = size_of::<u64>();

/// Gives every signal its default action, whatever the parent or Rust's runtime chose.
pub fn reset_signals() {
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: all zeros is the default action, and no kernel's `sigaction` is larger than this.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &default, null_mut::<()>(), SET_SIZE)
        };
    }
}

/// Blocks every signal or none, in this thread and those that it starts.
pub fn block_all_signals(block: bool) {
    let (how, set) = (libc::SIG_SETMASK, if block { u64::MAX } else { 0 });
    // SAFETY: the kernel reads `SET_SIZE` bytes from `set`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &set, null_mut::<()>(), SET_SIZE) };
}

/// A descriptor that is readable while the blocked `signal` is pending.
pub fn signal_fd(signal: c_int) -> io::Result<OwnedFd> {
    let (set, flags) = (1u64 << (signal - 1), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
    // SAFETY: the kernel reads `SET_SIZE` bytes from `set`.
    let fd = check(unsafe { libc::syscall(libc::SYS_signalfd4, -1, &set, SET_SIZE, flags) })?;
    // SAFETY: the call has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as _) })
}

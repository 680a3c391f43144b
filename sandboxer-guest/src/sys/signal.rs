//! Signal state. The guest has no handlers: it blocks all, and reads what it cares about from a
//! descriptor. These are raw calls because libc's refuse the signals that it reserves, which
//! its own `posix_spawn` leaves ignored.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use libc::c_int;
use rustix::process::{Resource, Rlimit};

use super::check;

const SET_SIZE: usize = size_of::<u64>();

/// Libc unblocks it in each new thread.
pub const SIGCANCEL: c_int = if cfg!(target_env = "musl") { 33 } else { 32 };

fn set_action(signal: c_int, handler: libc::sighandler_t) {
    let action = [handler, 0, 0, 0];
    // SAFETY: the handler is no function, and no kernel's `sigaction` is larger than this.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &action, null_mut::<()>(), SET_SIZE) };
}

/// Gives every signal its default action, whatever the parent or Rust's runtime chose.
pub fn reset_signals() {
    (1..=64).for_each(|signal| set_action(signal, libc::SIG_DFL));
}

/// Ignores the one signal that cannot be kept blocked, or stops doing so. The kernel spares a PID 1 only
/// while the thread that a signal is aimed at leaves it unblocked, and otherwise tries the others.
pub fn ignore_unblockable_signal(ignore: bool) {
    set_action(SIGCANCEL, if ignore { libc::SIG_IGN } else { libc::SIG_DFL });
}

/// Makes a write that nobody reads an error, and not the end of the process.
pub fn ignore_broken_pipes() {
    set_action(libc::SIGPIPE, libc::SIG_IGN);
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

/// Lets real-time signals queue for this process, or not. Blocked ones would pile up by the ten thousand, and the
/// kernel walks the whole queue for each signal that is taken.
pub fn queue_signals(queue: bool) {
    let maximum = rustix::process::getrlimit(Resource::Sigpending).maximum;
    let current = if queue { maximum } else { Some(0) };
    // gVisor refuses it.
    let _ = rustix::process::setrlimit(Resource::Sigpending, Rlimit { current, maximum });
}

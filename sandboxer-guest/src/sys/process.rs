//! Forking, namespaces and seccomp. `fork` and `unshare` are for a process with one thread.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Pid;
use rustix::thread::UnshareFlags;

use super::check;

/// Forks this process, which must have no other thread. The parent gets the child's pid.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: each role that forks does so before it starts a thread, so no lock is held.
    let pid = check(unsafe { libc::fork() })?;
    Ok(Pid::from_raw(pid))
}

/// [`fork`], with the child in new namespaces. libc does not learn its new thread id, so it should soon `exec`.
pub fn fork_into(namespaces: UnshareFlags) -> io::Result<Option<Pid>> {
    let flags = libc::c_long::from(namespaces.bits()) | libc::c_long::from(libc::SIGCHLD);
    // SAFETY: as for `fork`. With no stack and only flags of namespaces, the child shares nothing.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    Ok(Pid::from_raw(pid as i32))
}

/// A command that does not inherit this process's blocked signals.
pub fn command(argv: &[OsString]) -> io::Result<Command> {
    let (program, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    let unblock = || {
        super::block_all_signals(false);
        Ok(())
    };
    // SAFETY: `unblock` makes one system call, and neither allocates nor locks.
    unsafe { command.args(args).pre_exec(unblock) };
    Ok(command)
}

/// The user namespace that owns `namespace`.
pub fn owner_of(namespace: BorrowedFd) -> io::Result<OwnedFd> {
    const NS_GET_USERNS: u32 = 0xb701;
    // SAFETY: this request takes no argument.
    let owner = check(unsafe { libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS as _) })?;
    // SAFETY: the call has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(owner) })
}

/// Ends the process without running destructors or waiting for threads.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` takes no pointer and does not return.
    unsafe { libc::_exit(code) }
}

/// Moves this process into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only `FILES` is unsafe, as it would hide descriptors from other threads.
    unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }
}

/// Puts every thread, and all that they start, under a seccomp filter.
pub fn install_seccomp(filter: &[libc::sock_filter]) -> io::Result<()> {
    let length = filter.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: `program` points at `length` instructions, which the kernel copies and never writes.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) }).map(drop)
}

/// An option of `prctl` that the kernel does not have. The tracer of emulated ids answers it.
pub const ASK_TRACER: libc::c_int = 0x5342_5854;

/// Whether that tracer is about to let the thread go on. `None` if there is no tracer.
pub fn ask_tracer(thread: Pid) -> Option<bool> {
    // SAFETY: nobody takes the argument for a pointer.
    let answer = unsafe { libc::prctl(ASK_TRACER, thread.as_raw_pid() as libc::c_ulong, 0, 0, 0) };
    check(answer).ok().map(|answer| answer != 0)
}

//! The launcher: a short-lived, single-threaded child of the host that starts a guest and exits.
//!
//! The guest is thus never the host's child. The host has nothing to reap, and may exit.

mod bwrap;
mod host_paths;
mod ids;
mod namespace;
mod rootfs;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;
use rustix::process::{Pid, PidfdFlags};

use super::serve;
use crate::launch::{EPITAPH, Isolation, Launch, Layout};
use crate::sys::{self, Forked};
use crate::wire::{Context, Fault};

pub fn run() -> Result<(), Fault> {
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    sys::reset_signals();
    // Out of the caller's session, the guest gets no Ctrl-C and has no terminal to inject into.
    rustix::process::setsid().context(|| "cannot start a session")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Not `io::stdin`: its buffer would swallow the start of the guest's connection.
    let stdin = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3).map(std::fs::File::from);
    let launch = stdin.map_err(io::Error::from).and_then(Launch::read);
    let launch = launch.context(|| "cannot read what to launch")?;
    // The guest's connection is this one socket, in both directions.
    rustix::stdio::dup2_stdout(rustix::stdio::stdin()).context(|| "cannot set up stdout")?;

    let args = ["serve", "--stdio", "--report"].map(OsString::from).into();
    let mut guest = Guest { args, env: launch.env, fds: Vec::new() };
    guest.pass("--creator-fd", watch(launch.creator).context(|| "cannot watch the caller")?)?;
    if let Some(dir) = &launch.dir {
        // From within the folder, the length of its path does not matter to `bind`.
        rustix::process::chdir(dir).context(|| format!("cannot enter {dir:?}"))?;
        guest.pass("--listen-fd", serve::listen(crate::launch::SOCKET.as_ref())?.into())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let epitaph = rustix::fs::open(EPITAPH, flags, Mode::RUSR | Mode::WUSR);
        guest.pass("--epitaph-fd", epitaph.context(|| format!("cannot write in {dir:?}"))?)?;
    }
    rustix::process::chdir("/").context(|| "cannot enter /")?;

    match &launch.isolation {
        Isolation::None => in_child(|| Err(guest.exec("/proc/self/exe".as_ref()))).map(drop),
        Isolation::Namespace(layout) => namespace::start(layout, &guest.confined(layout)),
        Isolation::Bwrap { program, layout } => {
            bwrap::start(program, layout, &guest.confined(layout))
        }
    }
}

/// A pidfd, not `PDEATHSIG`, which fires when the spawning thread ends.
fn watch(creator: u32) -> io::Result<OwnedFd> {
    let creator = Pid::from_raw(creator as i32).ok_or(rustix::io::Errno::SRCH)?;
    let pidfd = rustix::process::pidfd_open(creator, PidfdFlags::empty())?;
    // While it is still our parent, the number cannot have passed to another process.
    if rustix::process::getppid() != Some(creator) {
        return Err(rustix::io::Errno::SRCH.into());
    }
    Ok(pidfd)
}

/// Runs `work` in a forked child, which never returns from here.
fn in_child(work: impl FnOnce() -> Result<(), Fault>) -> Result<Pid, Fault> {
    match sys::fork().context(|| "cannot start a process")? {
        Forked::Parent(child) => Ok(child),
        Forked::Child => super::finish(work()),
    }
}

/// The guest's command line, and what it inherits.
struct Guest {
    args: Vec<OsString>,
    env: Vec<(String, OsString)>,
    fds: Vec<OwnedFd>,
}

impl Guest {
    fn pass(&mut self, flag: &str, fd: OwnedFd) -> Result<(), Fault> {
        self.args.extend([flag.into(), keep_on_exec(&fd)?]);
        self.fds.push(fd);
        Ok(())
    }

    fn confined(mut self, layout: &Layout) -> Self {
        self.args.push("--confine".into());
        self.args.extend(layout.borrows_an_owner().then(|| "--no-set-id".into()));
        let scope = layout.share_network && sys::can_scope_abstract_sockets();
        self.args.extend(scope.then(|| "--scope-sockets".into()));
        self
    }

    /// Becomes the guest, or says why not.
    fn exec(&self, path: &OsStr) -> Fault {
        let error = self.command(path).arg0("sandboxer-guest").args(&self.args).exec();
        Fault::os("cannot run the guest", error)
    }

    fn command(&self, program: &OsStr) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.env.iter().map(|(name, value)| (name, value)));
        command
    }
}

/// Lets the next program inherit `fd`, and gives its number as an argument.
fn keep_on_exec(fd: &OwnedFd) -> Result<OsString, Fault> {
    rustix::io::fcntl_setfd(fd, FdFlags::empty()).context(|| "cannot pass on a descriptor")?;
    Ok(fd.as_raw_fd().to_string().into())
}

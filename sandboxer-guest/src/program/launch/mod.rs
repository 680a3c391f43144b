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
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;
use rustix::process::{Pid, PidfdFlags};

use super::{connections, shim};
use crate::cgroup::Membership;
use crate::error::{Context, Fault};
use crate::plan::launch::{EXIT_REASON, Isolation, Launch, Layout};
use crate::sys::{self, Forked};

pub fn run() -> Result<(), Fault> {
    super::leave_the_caller()?;
    // Not `io::stdin`: its buffer would swallow the start of the guest's connection.
    let stdin = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3).map(std::fs::File::from);
    let launch = stdin.map_err(io::Error::from).and_then(Launch::read);
    let launch = launch.context(|| "cannot read what to launch")?;
    // The guest's connection is this one socket, in both directions.
    rustix::stdio::dup2_stdout(rustix::stdio::stdin()).context(|| "cannot set up stdout")?;

    let creator = watch(launch.creator).context(|| "cannot watch the caller")?;
    let (listener, exit_reason) = launch.dir.as_deref().map(settle_in).transpose()?.unzip();
    rustix::process::chdir("/").context(|| "cannot enter /")?;
    for cgroup in &launch.cgroups {
        let joined = std::fs::write(Path::new(cgroup).join("cgroup.procs"), "0");
        joined.context(|| format!("cannot join the cgroup {cgroup:?}"))?;
    }
    let post = Endpoints { creator: Some(creator), listener, exit_reason };
    let guest = |post| Guest::new(&launch, post);

    match &launch.isolation {
        Isolation::None => in_child(|| Err(guest(post)?.exec("/proc/self/exe".as_ref()))).map(drop),
        Isolation::Namespace(layout) => {
            namespace::start(layout, launch.shm_size, &guest(post)?.confined(layout))
        }
        Isolation::Bwrap { program, layout } => {
            bwrap::start(program, layout, launch.shm_size, &guest(post)?.confined(layout))
        }
        Isolation::Shim(plan) => in_child(|| shim::run(plan, &launch.env, post)).map(drop),
    }
}

/// What a guest on this machine, or a shim, takes over from the launcher.
pub struct Endpoints {
    /// A pidfd of the process that created the sandbox, if that is on this machine. Its first
    /// connection is then on stdio.
    pub creator: Option<OwnedFd>,
    pub listener: Option<UnixListener>,
    pub exit_reason: Option<OwnedFd>,
}

/// The socket and the exit reason in `dir`.
pub fn settle_in(dir: &OsStr) -> Result<(UnixListener, OwnedFd), Fault> {
    // From within the folder, the length of its path does not matter to `bind`.
    rustix::process::chdir(dir).context(|| format!("cannot enter {dir:?}"))?;
    let listener = connections::listen(crate::plan::launch::SOCKET.as_ref())?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    let exit_reason = rustix::fs::open(EXIT_REASON, flags, Mode::RUSR | Mode::WUSR);
    Ok((listener, exit_reason.context(|| format!("cannot write in {dir:?}"))?))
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
    fn new(
        launch: &Launch,
        Endpoints { creator, listener, exit_reason }: Endpoints,
    ) -> Result<Self, Fault> {
        let args = ["serve", "--stdio", "--report"].map(OsString::from).into();
        let mut guest = Self { args, env: launch.env.clone(), fds: Vec::new() };
        // The sandbox has no `/sys` in which to find it.
        let oom_counter = launch.limits_memory.then(|| Membership::of("self").oom_counter());
        for (flag, fd) in [
            ("--creator-fd", creator),
            ("--listen-fd", listener.map(OwnedFd::from)),
            ("--exit-reason-fd", exit_reason),
            ("--oom-fd", oom_counter.flatten().map(OwnedFd::from)),
        ] {
            let Some(fd) = fd else { continue };
            guest.args.extend([flag.into(), keep_on_exec(&fd)?]);
            guest.fds.push(fd);
        }
        if let Some(count) = launch.max_processes {
            guest.args.extend(["--max-processes".into(), count.to_string().into()]);
        }
        Ok(guest)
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

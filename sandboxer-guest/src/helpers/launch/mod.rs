//! The launcher: a short-lived, single-threaded child of the host that starts a guest and exits.
//!
//! The guest is thus never the host's child. The host has nothing to reap, and may exit.

mod bwrap;
mod host_paths;
pub mod ids;
mod image;
mod namespace;
pub mod overlay;
mod rootfs;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::io::FdFlags;
use rustix::process::{Pid, PidfdFlags};

use super::{gateway, shim};
use crate::cgroup::Membership;
use crate::error::{Context, Fault};
use crate::plan::launch::{Access, Content, Isolation, Launch, Layout, Mount, ShownCgroup};
use crate::role::endpoints::Endpoints;
use crate::role::{detach_from_caller, in_child};
use crate::sys;

/// How the launcher is related to [`Launch::creator`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Creator {
    Parent,
    /// Any process may restart a sandbox, which must still end with the one that created it. The
    /// caller checks afterwards that the pid had not passed to another process.
    AnyProcess,
}

pub fn run(relation: Creator) -> Result<(), Fault> {
    detach_from_caller()?;
    // Not `io::stdin`: its buffer would swallow the start of the guest's connection.
    let stdin = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3).map(std::fs::File::from);
    let launch = stdin.map_err(io::Error::from).and_then(Launch::read);
    let (launch, mut isolation) = launch.context(|| "cannot read what to launch")?;
    // The guest's connection is this one socket, in both directions.
    rustix::stdio::dup2_stdout(rustix::stdio::stdin()).context(|| "cannot set up stdout")?;

    let creator = watch(launch.creator, relation).context(|| match relation {
        Creator::Parent => "cannot watch the caller",
        Creator::AnyProcess => "cannot watch the sandbox's creator",
    })?;
    let mut endpoints = match &launch.dir {
        Some(dir) => Endpoints::open_in(dir)?,
        None => Endpoints::default(),
    };
    endpoints.creator = Some(creator);
    rustix::process::chdir("/").context(|| "cannot enter /")?;
    // `0` means the writer. Joining comes first, since a cgroup namespace is rooted where it is made.
    for cgroup in &launch.cgroups {
        let joined = std::fs::write(Path::new(cgroup).join("cgroup.procs"), "0");
        joined.context(|| format!("cannot join the cgroup {cgroup:?}"))?;
    }
    if let Isolation::Namespace(layout) | Isolation::Bwrap { layout, .. } = &mut isolation {
        show_cgroups(&launch.shown_cgroups, layout);
    }
    let guest = |endpoints| Guest::new(&launch, endpoints);

    match &isolation {
        Isolation::None => {
            in_child(|| Err(guest(endpoints)?.exec("/proc/self/exe".as_ref()))).map(drop)
        }
        Isolation::Namespace(layout) => {
            namespace::start(layout, launch.shm_size, guest(endpoints)?.confined(layout))
        }
        Isolation::Bwrap { program, layout } => {
            bwrap::start(program, layout, launch.shm_size, &guest(endpoints)?.confined(layout))
        }
        Isolation::Image(root) => {
            let mut guest = guest(endpoints)?.confined_on(root.share_network);
            guest.args.push("--system".into());
            image::start(root, &launch, guest)
        }
        Isolation::Gateway(dir) => {
            drop(endpoints);
            in_child(|| gateway::run(dir)).map(drop)
        }
        Isolation::Shim(plan) => in_child(|| shim::run(plan, &launch.env, endpoints)).map(drop),
    }
}

fn show_cgroups(shown: &[ShownCgroup], layout: &mut Layout) {
    let ours = (!shown.is_empty()).then(|| Membership::of("self"));
    for ShownCgroup { controller, files } in shown {
        let Some(own) = ours.as_ref().and_then(|ours| ours.cgroup(controller)) else { continue };
        let target = if own.unified {
            "/sys/fs/cgroup".into()
        } else {
            format!("/sys/fs/cgroup/{controller}")
        };
        if layout.mounts.iter().all(|mount| mount.target != *target) {
            let contents = [Content::Host(own.dir.into(), Access::Read)]
                .into_iter()
                .chain(files.clone().map(Content::Folder));
            layout
                .mounts
                .extend(contents.map(|content| Mount { target: (&target).into(), content }));
        }
    }
}

/// A pidfd of the creator. `PDEATHSIG` would not do: it fires when the spawning thread ends.
fn watch(creator: u32, relation: Creator) -> io::Result<OwnedFd> {
    let creator = Pid::from_raw(creator as i32).ok_or(rustix::io::Errno::SRCH)?;
    let pidfd = rustix::process::pidfd_open(creator, PidfdFlags::empty())?;
    // While it is still our parent, the number cannot have passed to another process.
    if relation == Creator::Parent && rustix::process::getppid() != Some(creator) {
        return Err(rustix::io::Errno::SRCH.into());
    }
    Ok(pidfd)
}

/// Lets every user in this network namespace bind a low port, as Docker does. A container may have made the
/// file read-only.
fn allow_low_ports() {
    let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
}

/// The guest's command line, and what it inherits.
struct Guest {
    args: Vec<OsString>,
    env: Vec<(String, OsString)>,
    fds: Vec<OwnedFd>,
}

impl Guest {
    fn new(launch: &Launch, endpoints: Endpoints) -> Result<Self, Fault> {
        let Endpoints { creator, listener, exit_reason } = endpoints;
        let args = ["serve", "--stdio", "--report"].map(OsString::from).into();
        let mut guest = Self { args, env: launch.env.clone(), fds: Vec::new() };
        // Opened here, since the sandbox has no `/sys`.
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
        if layout.borrows_an_owner() {
            self.args.push("--no-set-id".into());
        }
        self.confined_on(layout.share_network)
    }

    fn confined_on(mut self, shared_network: bool) -> Self {
        self.args.push("--confine".into());
        if shared_network && sys::can_scope_abstract_sockets() {
            self.args.push("--scope-sockets".into());
        }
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

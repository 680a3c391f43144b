//! The command line of `serve`.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use lexopt::prelude::*;

use crate::cgroup::Membership;
use crate::error::{Context, Fault};
use crate::role::{Args, usage};
use crate::sys;

#[derive(Default)]
pub struct Options {
    /// Serve one connection on stdin and stdout.
    pub stdio: bool,
    /// Exit unless the host speaks on stdin within moments. A container that someone restarts then
    /// stops again, which is the only way in which Podman tells an attached client of it.
    pub expected: bool,
    /// Serve connections to a Unix socket at this path.
    pub listen: Option<PathBuf>,
    /// Serve connections to a socket that is already bound.
    pub listen_fd: Option<OwnedFd>,
    /// A pidfd of the process that created the sandbox.
    pub creator: Option<OwnedFd>,
    /// A file in which to say why the guest ended.
    pub exit_reason: Option<OwnedFd>,
    /// The file in which the sandbox's cgroup counts its OOM kills.
    pub oom_counter: Option<OwnedFd>,
    /// A user namespace to enter, in which the workload can be root.
    pub user_namespace: Option<OwnedFd>,
    /// A socket on which one byte comes once the launcher has filled the root.
    pub root_filled: Option<OwnedFd>,
    /// The `RLIMIT_NPROC` of every command. The guest stays free of it, so that it can start one more.
    pub max_processes: Option<u64>,
    /// Send `READY` on stderr, and let go of it.
    pub report: bool,
    /// When it ends, kill the commands that still run, and spare what others have left running.
    pub runner: bool,
    /// Set `no_new_privs` and the seccomp filter.
    pub confine: bool,
    /// The workload has a system of its own: allow `chroot`, 32-bit programs, and `sendfile` to a pipe.
    pub system: bool,
    /// Hand the calls on ids and owners to the tracer that has started it.
    pub emulate_ids: bool,
    /// Have the filter also refuse set-user-id and set-group-id modes.
    pub no_set_id: bool,
    /// Also keep the workload from the abstract Unix sockets of processes outside.
    pub scope_sockets: bool,
    /// In a pod, the ids of its shim, for the probe. No flag sets this or the next.
    pub neighbour: Option<(u32, u32)>,
    /// Runs another program in place of exiting, and returns only if that fails.
    pub exec_next: Option<fn() -> Fault>,
}

impl Options {
    pub fn parse(args: Args) -> Result<Self, Fault> {
        let mut options = Self::default();
        let mut parser = lexopt::Parser::from_args(args);
        while let Some(arg) = parser.next()? {
            match arg {
                Long("stdio") => options.stdio = true,
                Long("expected") => options.expected = true,
                Long("listen") => options.listen = Some(parser.value()?.into()),
                Long("listen-fd") => options.listen_fd = Some(descriptor(&mut parser)?),
                Long("creator-fd") => options.creator = Some(descriptor(&mut parser)?),
                Long("exit-reason-fd") => options.exit_reason = Some(descriptor(&mut parser)?),
                Long("enter-fd") => options.user_namespace = Some(descriptor(&mut parser)?),
                Long("root-fd") => options.root_filled = Some(descriptor(&mut parser)?),
                Long("oom-fd") => options.oom_counter = Some(descriptor(&mut parser)?),
                Long("max-processes") => {
                    options.max_processes = Some(process_limit(parser.value()?.parse()?))
                }
                Long("fallback-max-processes") => {
                    options.max_processes = fallback_process_limit(parser.value()?.parse()?)
                }
                Long("runner") => options.runner = true,
                Long("report") => options.report = true,
                Long("confine") => options.confine = true,
                Long("system") => options.system = true,
                Long("emulate-ids") => options.emulate_ids = true,
                Long("no-set-id") => options.no_set_id = true,
                Long("scope-sockets") => options.scope_sockets = true,
                _ => return Err(usage()),
            }
        }
        let reachable = options.stdio || options.listen.is_some() || options.listen_fd.is_some();
        if reachable { Ok(options) } else { Err(usage()) }
    }
}

fn process_limit(asked: u64) -> u64 {
    // A hard limit can only be lowered.
    let inherited = rustix::process::getrlimit(rustix::process::Resource::Nproc).maximum;
    asked.min(inherited.unwrap_or(u64::MAX))
}

/// The limit for a container whose engine may have had no cgroup to give it. `None` if a cgroup holds
/// the number already, or if this limit would not hold.
fn fallback_process_limit(asked: u64) -> Option<u64> {
    let has_cgroup = Membership::of("self").limits().pids.is_some_and(|pids| pids <= asked);
    // The kernel exempts the host's root from `RLIMIT_NPROC`.
    let uid_map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let mut outer_ids = uid_map.lines().map(|line| line.split_whitespace().nth(1));
    let is_rootless = !uid_map.is_empty() && outer_ids.all(|id| id != Some("0"));
    (is_rootless && !has_cgroup).then(|| process_limit(asked))
}

fn descriptor(parser: &mut lexopt::Parser) -> Result<OwnedFd, Fault> {
    let fd @ 3.. = parser.value()?.parse()? else { return Err(usage()) };
    sys::inherit(fd).context(|| format!("cannot use descriptor {fd}"))
}

//! The guest proper: PID 1 of the sandbox, which serves the host's requests.
//!
//! One thread runs commands and connections. File calls run on a small pool, and a watchdog thread
//! ends the sandbox on time whatever the others are doing.

mod accounts;
mod claimed;
mod commands;
mod confinement;
mod files;
mod limits;
mod options;
mod ports;
mod processes;
mod requests;
mod trust;
mod watchdog;
mod workers;

use std::io;
use std::rc::Rc;

use confinement::{probe, root, seccomp};
use limits::memory::Memory;
use requests::Guest;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal};
use tokio::task::spawn_local;
use watchdog::Watchdog;

use crate::error::{Context, Fault};
use crate::role::{Args, block_on, connections};
use crate::sys;
use crate::wire::{Ending, bypass};

pub use accounts::ids_of;
pub use accounts::sole::sole_account;
pub use confinement::root::limit_bounding_set;
pub use options::Options;

const GREETING_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// The role `with-folders DIR... serve FLAG...`, which makes the folders first. An image need not
/// have the folder of a `VOLUME`, since the engine would mount one there.
pub fn run_with_folders(mut args: Args) -> Result<(), Fault> {
    for folder in args.by_ref().take_while(|arg| arg != "serve") {
        // A workload may have put a file there, which must not keep its work out of reach.
        let _ = std::fs::create_dir_all(folder);
    }
    run(Options::parse(args)?)
}

/// The role `serve`.
pub fn run(mut options: Options) -> Result<(), Fault> {
    // First, since the workload may have left a root folder that only its capabilities open.
    let is_root_inside = options.user_namespace.is_some();
    if let Some(namespace) = options.user_namespace.take() {
        root::enter(namespace).context(|| "cannot enter the workload's user namespace")?;
    }
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    if options.expected && !is_greeted() {
        return Err(Fault::lost("no host is attached: only sandboxer can start this container"));
    }
    let memory = Memory::new(options.oom_counter.take());
    protect_self().context(|| "cannot protect the guest")?;
    check_signals()?;
    let listener = match &options.listen {
        Some(path) => Some(connections::listen(path)?),
        None => options.listen_fd.take().map(Into::into),
    };
    let creator = options.creator.as_ref().and_then(|pidfd| pidfd.try_clone().ok());
    // The watchdog comes before the filter, which names its thread.
    let (watchdog, thread) =
        Watchdog::start(&mut options, is_root_inside).context(|| "cannot start")?;
    if options.confine {
        confine(&options, thread, is_root_inside).context(|| "cannot confine the guest")?;
    }
    // Up to here there may be only `/proc`. A launcher that fails has said why.
    if options.root_filled.take().is_some_and(|it| rustix::io::read(it, &mut [0]) != Ok(1)) {
        return Ok(());
    }
    let serving = block_on(async {
        let guest = Rc::new(Guest::new(watchdog, memory, &options)?);
        let handler = guest.handler();
        let report = options.report.then(|| probe::confinement(options.max_processes).encode());
        if let Some(first) = connections::take_stdio(options.stdio, report.transpose()?.as_deref())?
        {
            let handler = handler.clone();
            let is_alone = listener.is_none();
            spawn_local(async move {
                first.serve(creator, handler).await;
                if is_alone || !guest.is_claimed() {
                    guest.watchdog.end(Ending::Abandoned);
                }
            });
        }
        connections::accept(listener, handler).await
    });
    serving?.context(|| "cannot start")
}

/// A security module can deny every signal, and then no timeout would end its command. Ubuntu 24.04's AppArmor does so
/// in a container that root's Podman starts through crun.
fn check_signals() -> Result<(), Fault> {
    rustix::process::kill_process(rustix::process::getpid(), Signal::WINCH).context(|| {
        "no signal may be sent here, so no command could be ended; \
         with Podman on AppArmor 4, upgrade it or set runtime = \"runc\" in containers.conf"
    })
}

fn is_greeted() -> bool {
    let stdin = rustix::stdio::stdin();
    rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&GREETING_LIMIT)) != Ok(0)
}

/// The workload may have the guest's user id. What keeps it off the guest is that the kernel drops
/// a `SIGKILL` or `SIGSTOP` sent to PID 1 from inside, all other signals are blocked, and nobody may
/// trace, or reach through `/proc`, a process that is not dumpable.
fn protect_self() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    sys::reset_signals();
    sys::block_all_signals(true);
    sys::ignore_unblockable_signal(true);
    sys::queue_signals(false);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Where the guest is not PID 1, orphans must still come to it.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(rustix::thread::set_name(c"sandboxer-guest")?)
}

fn confine(options: &Options, watchdog: Pid, is_root_inside: bool) -> io::Result<()> {
    // Without `CAP_SYS_ADMIN`, the kernel takes a seccomp filter or a Landlock rule only after this. It
    // would keep `sudo` from working.
    if !is_root_inside {
        rustix::thread::set_no_new_privs(true)?;
    }
    // A real-time process is outside `cpu.max`, and either kind would outrank the watchdog.
    // gVisor has both at 0, and refuses to set them.
    let is_above_zero = |it: &Resource| rustix::process::getrlimit(*it).maximum != Some(0);
    for resource in [Resource::Rtprio, Resource::Nice].into_iter().filter(is_above_zero) {
        rustix::process::setrlimit(resource, Rlimit { current: Some(0), maximum: Some(0) })?;
    }
    if options.scope_sockets {
        sys::scope_abstract_sockets()?;
    }
    let threads = [rustix::process::getpid(), watchdog].map(|id| id.as_raw_pid() as u32);
    let splice_key = (!options.system).then(bypass::enable).transpose()?;
    let guest = seccomp::Guest { threads, splice_key };
    sys::install_seccomp(&seccomp::filter(&guest, options.no_set_id, options.system))?;
    if is_root_inside {
        root::drop_capabilities()?;
    }
    // Last, since from here on a change of capabilities is only emulated. So is what a set-id program gets.
    #[cfg(target_arch = "x86_64")]
    if options.emulate_ids {
        rustix::thread::set_no_new_privs(true)?;
        sys::install_seccomp(&crate::tracer::first_filter())?;
    }
    Ok(())
}

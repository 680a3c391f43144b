//! The guest proper: PID 1 of the sandbox, which serves the host's requests.
//!
//! One thread runs commands and connections. File calls run on a small pool, and a watchdog thread
//! ends the sandbox on time whatever the others are doing.

mod accounts;
mod background;
mod bpf;
mod claimed;
mod clock;
mod disk;
mod environment;
mod exec;
mod files;
mod folders;
mod job;
mod members;
mod memory;
mod monitor;
mod options;
mod output;
mod ownership;
mod pause;
mod ports;
mod prepare;
mod probe;
mod process_tree;
mod processes;
mod reaper;
mod requests;
mod ring;
mod seccomp;
mod slots;
mod start;
mod tail;
mod terminal;
mod unsettled;
mod watchdog;
mod workers;

use std::io;
use std::rc::Rc;

use memory::Memory;
use requests::Guest;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit};
use tokio::task::{LocalSet, spawn_local};
use watchdog::Watchdog;

use super::connections;
use crate::error::{Context, Fault};
use crate::sys;
use crate::wire::Ending;

pub use options::Options;

const GREETING_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub fn run(mut options: Options) -> Result<(), Fault> {
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    if options.expected && !is_greeted() {
        return Err(Fault::lost("no host is attached: only sandboxer can start this container"));
    }
    let memory = Memory::new(options.oom_counter.take());
    protect_self().context(|| "cannot protect the guest")?;
    let listener = match &options.listen {
        Some(path) => Some(connections::listen(path)?),
        None => options.listen_fd.take().map(Into::into),
    };
    let creator = options.creator.as_ref().and_then(|pidfd| pidfd.try_clone().ok());
    let (watchdog, thread) = Watchdog::start(&mut options).context(|| "cannot start")?;
    if options.confine {
        confine(&options, thread).context(|| "cannot confine the guest")?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();

    let serving = LocalSet::new().block_on(&runtime.context(|| "cannot start")?, async {
        let guest = Rc::new(Guest::new(watchdog, memory, &options)?);
        let answer = guest.answerer();
        if let Some(first) = connections::take_stdio(options.stdio, options.report)? {
            let (answer, is_alone) = (answer.clone(), listener.is_none());
            spawn_local(async move {
                first.serve(creator, answer).await;
                if is_alone || !guest.is_claimed() {
                    guest.watchdog.end(Ending::Abandoned);
                }
            });
        }
        connections::accept(listener, answer).await
    });
    serving.context(|| "cannot start")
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
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Where the guest is not PID 1, orphans must still come to it.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(rustix::thread::set_name(c"sandboxer-guest")?)
}

fn confine(options: &Options, watchdog: Pid) -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    // A real-time process is outside `cpu.max`, and either kind would outrank the watchdog.
    for resource in [Resource::Rtprio, Resource::Nice] {
        rustix::process::setrlimit(resource, Rlimit { current: Some(0), maximum: Some(0) })?;
    }
    if options.scope_sockets {
        sys::scope_abstract_sockets()?;
    }
    let threads = [rustix::process::getpid(), watchdog].map(|id| id.as_raw_pid() as u32);
    sys::install_seccomp(&seccomp::filter(&threads, options.no_set_id))
}

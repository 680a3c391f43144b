//! Emulated ids: users, groups and owners where the host has given only one id.
//!
//! Every process inside really is root of a user namespace, and every file really is root's. This process, outside
//! the pid namespace, traces them all. It keeps each thread's [`credentials`], remembers [owners](crate::owner),
//! answers the [`calls`] that show either, and refuses what the kernel would refuse that user.
//!
//! A check and the call that it allows are two steps, so this is no wall between users. It must not weaken the
//! sandbox's own walls, though. So it never blocks on a tracee, and never lends one its own access to the guest.

mod call;
mod calls;
mod credentials;
mod events;
mod exec;
mod inject;
mod lookup;
mod nodes;
mod permissions;
mod procfs;
mod signals;
mod tasks;

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::error::{Context, Fault};
use crate::role::in_child;
use crate::sys::ptrace::{self, Event, Tracee};
use crate::sys::{self, folder_handle};

pub use calls::first_filter;

/// What the tracer needs in order to see into the guest, and to change any file or signal any process inside.
const CAPABILITIES: CapabilitySet = CapabilitySet::SYS_PTRACE
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::KILL);

/// With more events than this waiting, the guest's go first.
const CROWD: usize = 4;

/// One wait in this many also takes all other events that are ready. The kernel always reports the newest tracee
/// first, so a few busy ones could starve the rest. But that takes a further call, which looks at every tracee.
const FAIR_EVERY: usize = 8;

/// All that is known of one sandbox.
struct Tracer {
    tasks: tasks::Tasks,
    files: nodes::Files,
    sockets: calls::Sockets,
    objects: calls::Objects,
}

/// Starts `guest` as the first process of a new pid namespace, and traces it until it has ended. The guest must
/// make a new root for both, and then exec.
pub fn run(guest: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
    let action = || "cannot trace the guest, which ids = \"emulated\" needs";
    let proc = folder_handle("/proc").context(action)?;
    // A number then names one of our descriptors, for the calls that take only a path.
    rustix::process::chdir("/proc/self/fd").context(action)?;
    sys::unshare(UnshareFlags::NEWPID).context(|| "cannot create namespaces")?;

    // A root caller's change of user has closed this memory, and so the child's, to all but the host's root.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).context(action)?;
    let (mut seized, announce) = std::io::pipe().context(action)?;
    let mut announce = Some(announce);
    let guest = in_child(|| {
        announce.take();
        // No byte means that the tracer has failed, and has said why.
        seized.read_exact(&mut [0]).map_or(Ok(()), |()| guest())
    })?;
    Tracee(guest).seize().context(action)?;
    sys::block_all_signals(true);
    rustix::process::setsid().context(action)?;
    // Each tracee that is making a file holds one of the tracer's descriptors.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let kept = CapabilitySets {
        effective: CAPABILITIES,
        permitted: CAPABILITIES,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, kept).context(action)?;
    announce.as_mut().map(|pipe| pipe.write_all(&[0]));
    let _ = rustix::thread::set_name(c"sandboxer-ids");
    // The host waits for some of these to close.
    let traced = ptrace::close_all_but(proc.as_fd()).and_then(|()| trace(guest, proc));
    sys::exit_now(traced.is_err().into())
}

fn trace(guest: Pid, proc: OwnedFd) -> rustix::io::Result<()> {
    // Until its exec, the guest is still making the root.
    loop {
        match ptrace::wait(None, true)? {
            Some((_, Event::Executed)) => break,
            Some((_, Event::Ended)) | None => return Ok(()),
            Some((tracee, Event::Signal(signal))) => tracee.resume(false, signal)?,
            Some((tracee, _)) => tracee.resume(false, 0)?,
        }
    }
    let mut tracer = Tracer {
        tasks: tasks::Tasks::new(Tracee(guest), proc),
        files: nodes::Files::new()?,
        sockets: Default::default(),
        objects: Default::default(),
    };
    Tracee(guest).resume(false, 0)?;

    let mut events = VecDeque::new();
    let mut waits = 0;
    loop {
        if events.is_empty() {
            waits = (waits + 1) % FAIR_EVERY;
            gather(&mut events, &mut tracer.tasks, waits == 0)?;
        } else if events.len() > CROWD {
            // It ends commands on time, and so must not queue behind them.
            ptrace::wait(Some(Tracee(guest)), false)
                .into_iter()
                .flatten()
                .for_each(|it| events.push_front(it));
        }
        let Some((tracee, event)) = events.pop_front() else { continue };
        if tracee.0 == guest && matches!(event, Event::Ended) {
            return Ok(());
        }
        // What fails here has been killed meanwhile, or cannot go on with true answers.
        if tracer.handle(tracee, event).is_err_and(|errno| errno != rustix::io::Errno::SRCH) {
            tracee.signal(libc::SIGKILL);
        }
    }
}

/// Waits for an event. If it `takes_all`, the others that are ready come too.
fn gather(
    events: &mut VecDeque<(Tracee, Event)>,
    tasks: &mut tasks::Tasks,
    takes_all: bool,
) -> rustix::io::Result<()> {
    while takes_all || events.is_empty() {
        let has_orphans = tasks.kill_orphans();
        match ptrace::wait(None, events.is_empty() && !has_orphans)? {
            Some((tracee, event)) => {
                // A thread that execs takes the id of its process's first, whose stop is then no more.
                if matches!(event, Event::Executed) {
                    events.retain(|(earlier, _)| *earlier != tracee);
                }
                events.push_back((tracee, event));
            }
            None if events.is_empty() => std::thread::sleep(Duration::from_micros(20)),
            None => break,
        }
    }
    Ok(())
}

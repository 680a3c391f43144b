//! What one user may do to another's processes.

use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use crate::sys::SIGCANCEL;
use crate::sys::ptrace::Tracee;
use crate::tracer::call::{ALLOW, Call, DONE, Outcome, require};
use crate::tracer::tasks::{Task, last_number};

const MAX_SIGNAL: i32 = 64;
/// The signals that stop the guest for the tracer although it blocks all that it can. A stream of them would keep it
/// from ending a command or the sandbox on time.
pub const UNBLOCKABLE: &[u32] = &[libc::SIGSTOP as u32, libc::SIGCONT as u32, SIGCANCEL as u32];

fn may_signal(call: &Call, target: Tracee, task: &Task, signal: i32) -> bool {
    let process = |tracee| call.tracer.tasks.numbers(tracee).map(|it| it.process);
    let session = |tracee: Tracee| rustix::process::getsid(Some(tracee.0));
    call.credentials.may_signal(&task.credentials)
        || process(target) == process(call.tracee)
        || signal == libc::SIGCONT && session(target) == session(call.tracee)
}

pub fn signal(call: &mut Call, target: i32, signal: i32) -> Outcome {
    // It signals every process in turn, and must not pay for a search each time.
    if call.task().is_guest && call.has(CapabilitySet::KILL) {
        return ALLOW;
    }
    let Some((target, task)) = call.tracer.tasks.find(target) else { return ALLOW };
    require(may_signal(call, target, task, signal), Errno::PERM)?;
    let is_dropped =
        UNBLOCKABLE.contains(&(signal as u32)) && call.tracer.tasks.is_in_the_guest(target);
    if is_dropped { DONE } else { ALLOW }
}

pub fn signal_by_descriptor(call: &mut Call) -> Outcome {
    let info = call.tracer.tasks.read(call.tracee, format_args!("fdinfo/{}", call.int(0)));
    let target = info.and_then(|info| last_number(&info, "NSpid:"));
    let number = call.int(1);
    if !UNBLOCKABLE.contains(&(number as u32)) {
        return target.map_or(ALLOW, |target| signal(call, target, number));
    }
    // Another thread could put the guest at that descriptor, so the tracer sends the signal.
    require(call.args[2] == 0 && call.int(3) == 0, Errno::INVAL)?;
    let target = target.map_err(|_| Errno::BADF)?;
    let (tracee, task) = call.tracer.tasks.find(target).ok_or(Errno::SRCH)?;
    require(may_signal(call, tracee, task, number), Errno::PERM)?;
    if !call.tracer.tasks.is_in_the_guest(tracee) {
        tracee.signal(number);
    }
    DONE
}

pub fn kill(call: &mut Call) -> Outcome {
    let (target, number) = (call.int(0), call.int(1));
    if target > 0 || !(0..=MAX_SIGNAL).contains(&number) {
        return signal(call, target, number);
    }
    let tasks = &call.tracer.tasks;
    let own = tasks.numbers(call.tracee)?.process;
    let group = match target {
        0 => Some(group_of(call, call.tracee)?),
        -1 => None,
        _ => Some(target.wrapping_neg()),
    };
    let is_meant = |tracee: Tracee| match group {
        _ if tracee == tasks.guest
            || !tasks.numbers(tracee).is_ok_and(|it| it.process == tracee.0) =>
        {
            false
        }
        Some(group) => group_of(call, tracee) == Ok(group),
        None => tracee.0 != own,
    };
    let is_allowed = |(tracee, task): &(&Tracee, &Task)| may_signal(call, **tracee, task, number);
    if !tasks.all.iter().any(|entry| !is_allowed(&entry) && is_meant(*entry.0)) {
        return ALLOW;
    }
    // The kernel would reach them all, so the tracer signals those that may be.
    let allowed: Vec<_> =
        tasks.all.iter().filter(is_allowed).filter(|it| is_meant(*it.0)).collect();
    allowed.iter().for_each(|(tracee, _)| tracee.signal(number));
    require(group.is_none() || !allowed.is_empty(), Errno::PERM).and(DONE)
}

fn group_of(call: &Call, tracee: Tracee) -> Result<i32> {
    last_number(&call.tracer.tasks.read(tracee, "status")?, "NSpgid:")
}

/// Its priority, or its processors.
pub fn schedule(call: &mut Call, target: i32) -> Outcome {
    let is_same_user = |(_, task): (Tracee, &Task)| {
        let theirs = task.credentials.user;
        [theirs.real, theirs.effective].contains(&call.credentials.user.effective)
    };
    require(call.tracer.tasks.find(target).is_none_or(is_same_user), Errno::PERM).and(ALLOW)
}

pub fn reach_memory(call: &mut Call) -> Outcome {
    let own = call.tracer.tasks.numbers(call.tracee)?.inner_process;
    let target = call.tracer.tasks.find(call.int(0)).filter(|_| call.int(0) != own);
    require(
        target.is_none_or(|(_, task)| call.credentials.may_inspect(&task.credentials)),
        Errno::PERM,
    )
    .and(ALLOW)
}

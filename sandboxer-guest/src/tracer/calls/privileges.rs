//! Capabilities, and the options of `prctl` that bear on them.
//!
//! None of these reaches the kernel: a process must keep its real capabilities, which let it past every real mode.

use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitiesSecureBits as SecureBits, CapabilitySet};

use super::Filters;
use crate::sys::ASK_TRACER;
use crate::tracer::call::{ALLOW, Action, Call, DONE, Outcome, require, then};
use crate::tracer::credentials::Credentials;
use crate::tracer::inject;

/// The versions of the structures in which each set has one word, or two.
const VERSION_1: u32 = 0x1998_0330;
const LATER_VERSIONS: [u32; 2] = [0x2007_1026, 0x2008_0522];
/// `CAP_CHECKPOINT_RESTORE`, of Linux 5.9.
const LAST_CAPABILITY: u64 = 40;
/// Each of these bits locks the one below it.
const LOCKS: u32 = 0xaa;

pub const OPTIONS: &[u32] = &[
    libc::PR_GET_DUMPABLE as u32,
    libc::PR_SET_DUMPABLE as u32,
    libc::PR_GET_KEEPCAPS as u32,
    libc::PR_SET_KEEPCAPS as u32,
    libc::PR_SET_SECCOMP as u32,
    libc::PR_CAPBSET_READ as u32,
    libc::PR_CAPBSET_DROP as u32,
    libc::PR_GET_SECUREBITS as u32,
    libc::PR_SET_SECUREBITS as u32,
    libc::PR_SET_NO_NEW_PRIVS as u32,
    libc::PR_GET_NO_NEW_PRIVS as u32,
    libc::PR_CAP_AMBIENT as u32,
    ASK_TRACER as u32,
];

/// The pid in the header, and the number of words in each set. `None` for a version that the kernel will refuse.
fn header(call: &Call) -> Result<Option<(i32, usize)>> {
    let words = call.read_words(call.args[0], 2)?;
    let length = if words[0] == VERSION_1 {
        Some(1)
    } else {
        LATER_VERSIONS.contains(&words[0]).then_some(2)
    };
    Ok(length.map(|length| (words[1] as i32, length)))
}

pub fn get_capabilities(call: &mut Call) -> Outcome {
    let Some((pid, length)) = header(call)?.filter(|_| call.args[1] != 0) else { return ALLOW };
    let credentials = match pid {
        0 => &call.credentials,
        _ => match call.tracer.tasks.find(pid) {
            Some((_, task)) => &task.credentials,
            None => return ALLOW,
        },
    };
    let sets = [credentials.effective, credentials.permitted, credentials.inheritable];
    let words: Vec<_> =
        (0..length).flat_map(|half| sets.map(|set| (set.bits() >> (32 * half)) as u32)).collect();
    call.write_words(call.args[1], &words).and(DONE)
}

pub fn set_capabilities(call: &mut Call) -> Outcome {
    let Some((pid, length)) = header(call)? else { return ALLOW };
    require(pid == 0 || pid == call.tracer.tasks.numbers(call.tracee)?.inner_thread, Errno::PERM)?;
    let words = call.read_words(call.args[1], 3 * length)?;
    let sets = [0, 1, 2].map(|index| {
        let bits =
            u64::from(words[index]) | u64::from(words.get(index + 3).copied().unwrap_or(0)) << 32;
        CapabilitySet::from_bits_retain(bits & ((2 << LAST_CAPABILITY) - 1))
    });
    call.change_credentials(|credentials| credentials.set_capabilities(sets).and(Ok(0)))
}

pub fn prctl(call: &mut Call) -> Outcome {
    let args = call.args;
    match call.int(0) {
        libc::PR_SET_SECCOMP => add_own_filter(call),
        ASK_TRACER => {
            let is_stopped =
                call.tracer.tasks.find(call.int(1)).is_some_and(|(_, task)| task.is_stopped);
            Ok(Action::Return((!is_stopped).into()))
        }
        // The guest's own is real, and is what protects it.
        libc::PR_GET_DUMPABLE | libc::PR_SET_DUMPABLE if call.task().is_guest => ALLOW,
        // This one is real as well, so that no core is dumped.
        libc::PR_SET_DUMPABLE => then(move |call, _| {
            call.change_credentials(|credentials| {
                credentials.is_dumpable = args[1] == 1;
                Ok(0)
            })
        }),
        option => {
            call.change_credentials(|credentials| apply(credentials, option, args[1], args[2]))
        }
    }
}

fn apply(own: &mut Credentials, option: i32, value: u64, more: u64) -> Result<i64> {
    let capability = |number: u64| {
        require(number <= LAST_CAPABILITY, Errno::INVAL)
            .map(|()| CapabilitySet::from_bits_retain(1 << number))
    };
    match (option, value as i32) {
        (libc::PR_GET_DUMPABLE, _) => return Ok(own.is_dumpable.into()),
        (libc::PR_GET_KEEPCAPS, _) => {
            return Ok(own.secure_bits.contains(SecureBits::KEEP_CAPS).into());
        }
        (libc::PR_GET_SECUREBITS, _) => return Ok(own.secure_bits.bits().into()),
        (libc::PR_GET_NO_NEW_PRIVS, 0) => return Ok(own.no_new_privs.into()),
        (libc::PR_CAPBSET_READ, _) => return Ok(own.bounding.contains(capability(value)?).into()),
        (libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_IS_SET) => {
            return Ok(own.ambient.contains(capability(more)?).into());
        }

        (libc::PR_SET_NO_NEW_PRIVS, 1) => own.no_new_privs = true,
        (libc::PR_SET_KEEPCAPS, 0 | 1) => {
            require(!own.secure_bits.contains(SecureBits::KEEP_CAPS_LOCKED), Errno::PERM)?;
            own.secure_bits.set(SecureBits::KEEP_CAPS, value == 1);
        }
        (libc::PR_SET_SECUREBITS, _) => {
            let locks = own.secure_bits.bits() & LOCKS;
            let keeps_locked = (own.secure_bits.bits() ^ value as u32) & (locks | locks >> 1) == 0;
            require(own.has(CapabilitySet::SETPCAP) && keeps_locked && value <= 0xff, Errno::PERM)?;
            own.secure_bits = SecureBits::from_bits_retain(value as u32);
        }
        (libc::PR_CAPBSET_DROP, _) => {
            require(own.has(CapabilitySet::SETPCAP), Errno::PERM)?;
            own.bounding -= capability(value)?;
        }
        (libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL) => {
            own.ambient = CapabilitySet::empty()
        }
        (libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_LOWER) => own.ambient -= capability(more)?,
        (libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE) => {
            let is_held = (own.permitted & own.inheritable).contains(capability(more)?);
            require(
                is_held && !own.secure_bits.contains(SecureBits::NO_CAP_AMBIENT_RAISE),
                Errno::PERM,
            )?;
            own.ambient |= capability(more)?;
        }
        _ => return Err(Errno::INVAL),
    }
    Ok(0)
}

pub fn seccomp(call: &mut Call) -> Outcome {
    // A listener outranks a tracer: it could let any call through unseen, and forge the result of one of ours.
    // This is the answer before Linux 5.0.
    require(call.args[1] & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER == 0, Errno::INVAL)?;
    add_own_filter(call)
}

/// Under a filter of its own, a call of ours could be the end of it. So it first gets all of our filters.
fn add_own_filter(call: &mut Call) -> Outcome {
    let task = call.task_mut()?;
    task.wanted = Filters::ALL;
    if task.lacks_a_filter() {
        return Ok(Action::Inject(inject::missing_filters(task)));
    }
    then(|call, _| {
        call.tracer.tasks.change_process(call.tracee, |task| task.has_own_filter = true).and(ALLOW)
    })
}

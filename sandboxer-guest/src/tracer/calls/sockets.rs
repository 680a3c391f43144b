//! Sockets that have a path, raw ones, and who is at the other end.

use std::collections::HashMap;
use std::rc::Rc;

use rustix::io::{Errno, Result};
use rustix::process::Pid;
use rustix::thread::CapabilitySet;

use super::{entries, open};
use crate::tracer::call::{ALLOW, Call, Outcome, require, then};
use crate::tracer::credentials::Credentials;
use crate::tracer::lookup::Place;
use crate::tracer::permissions::WRITE;

/// `SO_PEERGROUPS`.
pub const PEER_GROUPS: i32 = 59;
/// The most control data that a message can bring.
const MAX_CONTROL: u64 = 128 << 10;

/// For each pid inside, the process that had it when it last connected or listened as a user, and who it was then.
/// Root is not stopped for either, and so is what has no entry.
#[derive(Default)]
pub struct Peers(HashMap<i32, (Pid, Rc<Credentials>)>);

pub fn make(call: &mut Call) -> Outcome {
    let is_raw = call.int(1) & 0xf == libc::SOCK_RAW
        && matches!(call.int(0), libc::AF_INET | libc::AF_INET6);
    require(!is_raw || call.has(CapabilitySet::NET_RAW), Errno::PERM).and(ALLOW)
}

/// The file that the address in the second argument names, if it names one.
fn place(call: &Call) -> Result<Option<Place>> {
    let length = (call.int(2) as usize).min(size_of::<libc::sockaddr_un>());
    let address = call.read_bytes(call.args[1], length)?;
    let path = address
        .strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())
        .and_then(|it| it.split(|byte| *byte == 0).next());
    Ok(path.filter(|path| !path.is_empty()).map(Place::at_path))
}

pub fn bind(call: &mut Call) -> Outcome {
    let Some(place) = place(call)? else { return ALLOW };
    entries::make_leaf(call, place.following(false))
        .map_err(|errno| if errno == Errno::EXIST { Errno::ADDRINUSE } else { errno })
}

pub fn connect(call: &mut Call) -> Outcome {
    if let Some(place) = place(call)? {
        open::needs(call, place, WRITE)?;
    }
    note_ids(call)
}

pub fn note_ids(call: &mut Call) -> Outcome {
    let numbers = call.tracer.tasks.numbers(call.tracee)?;
    call.tracer
        .peers
        .0
        .insert(numbers.inner_process, (numbers.process, Rc::clone(&call.credentials)));
    ALLOW
}

pub fn get_peer(call: &mut Call) -> Outcome {
    // As before Linux 4.13, after which programs look the groups up themselves.
    require(call.int(2) != PEER_GROUPS, Errno::NOPROTOOPT)?;
    then(|call, _| {
        let length = call.read_words(call.args[4], 1)?[0] as usize;
        let [pid, 0, 0] = call.read_words(call.args[3], length.min(12) / 4)?[..] else {
            return ALLOW;
        };
        let living = call.tracer.tasks.find(pid as i32).map(|(tracee, _)| tracee.0);
        // The pid may have passed to a process of root's.
        let peer = call
            .tracer
            .peers
            .0
            .get(&(pid as i32))
            .filter(|(process, _)| living.is_none_or(|it| it == *process));
        let owner = peer.map(|(_, credentials)| credentials.effective_owner()).unwrap_or_default();
        call.write_words(call.args[3], &[pid, owner.uid, owner.gid]).and(ALLOW)
    })
}

pub fn ask_for_senders(call: &mut Call) -> Outcome {
    call.task_mut()?.wanted.receiver = true;
    ALLOW
}

/// The kernel puts the sender's ids first among the control messages, or after a time stamp.
pub fn receive(_: &mut Call) -> Outcome {
    then(|call, _| {
        let [.., control, length] = call.read_longs(call.args[1], 6)?[..] else { return ALLOW };
        let words = call.read_words(control, length.min(MAX_CONTROL) as usize / 4)?;
        let mut start = 0;
        // Each has its length in two words, its level and its type.
        while let Some(&[length @ 16..=u32::MAX, _, level, kind, ref data @ ..]) =
            words.get(start..)
        {
            if let (libc::SOL_SOCKET, libc::SCM_CREDENTIALS, &[pid, 0, 0, ..]) =
                (level as i32, kind as i32, data)
            {
                let living = call.tracer.tasks.find(pid as i32).map(|(_, task)| &task.credentials);
                if let Some(sender) =
                    living.or(call.tracer.peers.0.get(&(pid as i32)).map(|(_, it)| it))
                {
                    call.write_words(
                        control + 4 * (start as u64 + 5),
                        &[sender.user.real, sender.group.real],
                    )?;
                }
            }
            start += (length as usize).next_multiple_of(8) / 4;
        }
        ALLOW
    })
}

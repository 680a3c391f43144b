//! Sockets that have a path, raw ones, and who is at the other end.

use std::collections::HashMap;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::process::Pid;
use rustix::thread::CapabilitySet;

use super::{entries, open};
use crate::sys::ptrace::Tracee;
use crate::tracer::Tracer;
use crate::tracer::call::{ALLOW, Call, Outcome, require, then};
use crate::tracer::credentials::Ids;
use crate::tracer::lookup::Place;
use crate::tracer::nodes::Node;
use crate::tracer::permissions::WRITE;

/// `SO_PEERGROUPS`.
pub const PEER_GROUPS: i32 = 59;
/// The type of a raw socket, with each choice of flags.
pub const RAW: &[u32] = &[
    libc::SOCK_RAW as u32,
    (libc::SOCK_RAW | libc::SOCK_CLOEXEC) as u32,
    (libc::SOCK_RAW | libc::SOCK_NONBLOCK) as u32,
    (libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) as u32,
];
/// The most control data that a message can bring.
const MAX_CONTROL: u64 = 128 << 10;

/// How many peers and timeouts are remembered. Nothing tells when a socket has gone.
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub struct Sockets {
    /// By pid inside. Root is not stopped when it connects or listens, and so is what has no entry.
    peers: HashMap<i32, Peer>,
    /// By device and inode.
    timeouts: HashMap<(u64, u64), Duration>,
}

/// A process, and who it was when it last connected or listened.
struct Peer {
    process: Pid,
    user: Ids,
    group: Ids,
}

impl Sockets {
    pub fn timeout_of(&self, socket: &Node) -> Option<Duration> {
        self.timeouts
            .get(&(socket.stat.st_dev, socket.stat.st_ino))
            .copied()
            .filter(|it| !it.is_zero())
    }
}

pub fn make_raw(call: &mut Call) -> Outcome {
    require(call.has(CapabilitySet::NET_RAW), Errno::PERM).and(ALLOW)
}

/// The file that a socket's address names, if it names one.
fn place(call: &Call, address: u64, length: i32) -> Result<Option<Place>> {
    let address =
        call.read_bytes(address, (length as usize).min(size_of::<libc::sockaddr_un>()))?;
    let path = address
        .strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())
        .and_then(|it| it.split(|byte| *byte == 0).next());
    Ok(path.filter(|path| !path.is_empty()).map(Place::at_path))
}

pub fn bind(call: &mut Call) -> Outcome {
    let Some(place) = place(call, call.args[1], call.int(2))? else { return ALLOW };
    entries::make_leaf(call, place.following(false))
        .map_err(|errno| if errno == Errno::EXIST { Errno::ADDRINUSE } else { errno })
}

pub fn send_to(call: &mut Call, address: u64, length: i32) -> Outcome {
    place(call, address, length)?.map_or(ALLOW, |place| open::needs(call, place, WRITE))
}

pub fn send_message(call: &mut Call) -> Outcome {
    match call.read_longs(call.args[1], 2)?[..] {
        [address @ 1..=u64::MAX, length] => send_to(call, address, length as i32),
        _ => ALLOW,
    }
}

pub fn connect(call: &mut Call) -> Outcome {
    send_to(call, call.args[1], call.int(2))?;
    note_ids(call)
}

pub fn note_ids(call: &mut Call) -> Outcome {
    let numbers = call.tracer.tasks.numbers(call.tracee)?;
    let Tracer { sockets, tasks, .. } = &mut *call.tracer;
    if sockets.peers.len() >= MAX_REMEMBERED {
        sockets.peers.retain(|_, peer| tasks.all.contains_key(&Tracee(peer.process)));
    }
    let peer = Peer {
        process: numbers.process,
        user: call.credentials.user,
        group: call.credentials.group,
    };
    sockets.peers.insert(numbers.inner_process, peer);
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
            .sockets
            .peers
            .get(&(pid as i32))
            .filter(|peer| living.is_none_or(|it| it == peer.process));
        let ids = peer.map_or([0, 0], |peer| [peer.user.effective, peer.group.effective]);
        call.write_words(call.args[3] + 4, &ids).and(ALLOW)
    })
}

pub fn set_option(call: &mut Call) -> Outcome {
    if call.int(2) == libc::SO_PASSCRED {
        call.task_mut()?.wanted.receiver = true;
        return ALLOW;
    }
    let socket = call.find(&call.fd(0)?)?.stat;
    let time = call.read_longs(call.args[3], 2)?;
    let timeouts = &mut call.tracer.sockets.timeouts;
    if timeouts.len() >= MAX_REMEMBERED {
        timeouts.clear();
    }
    let timeout = Duration::from_secs(time[0]).saturating_add(Duration::from_micros(time[1]));
    timeouts.insert((socket.st_dev, socket.st_ino), timeout);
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
                let living = call
                    .tracer
                    .tasks
                    .find(pid as i32)
                    .map(|(_, it)| (it.credentials.user, it.credentials.group));
                let known =
                    || call.tracer.sockets.peers.get(&(pid as i32)).map(|it| (it.user, it.group));
                if let Some((user, group)) = living.or_else(known) {
                    call.write_words(control + 4 * (start as u64 + 5), &[user.real, group.real])?;
                }
            }
            start += (length as usize).next_multiple_of(8) / 4;
        }
        ALLOW
    })
}

//! The owners of System V's shared memory, semaphores and queues.

use std::collections::HashMap;

use rustix::io::{Errno, Result};

use crate::owner::Owner;
use crate::sys::ptrace::set_queue_size;
use crate::tracer::call::{ALLOW, Call, DONE, Outcome, require, then};
use crate::tracer::permissions::{READ, WRITE};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Memory,
    Semaphores,
    Messages,
}

/// What `struct ipc_perm` has after its key.
#[derive(Clone, Copy)]
struct Permissions {
    owner: Owner,
    creator: Owner,
    mode: u32,
}

#[derive(Default)]
pub struct Objects(HashMap<(Kind, i32), Permissions>);

/// Root has no capability that overrides these, as in Docker.
fn must_permit(call: &Call, key: (Kind, i32), wanted: u32) -> Result<()> {
    let Some(Permissions { owner, creator, mode }) = call.tracer.objects.0.get(&key) else {
        return Ok(());
    };
    let own = &call.credentials;
    let shift = match [owner.uid, creator.uid].contains(&own.user.effective) {
        true => 6,
        false if own.is_in(owner.gid) || own.is_in(creator.gid) => 3,
        false => 0,
    };
    require(mode >> shift & wanted == wanted, Errno::ACCESS)
}

pub fn needs(call: &mut Call, kind: Kind, wanted: u32) -> Outcome {
    must_permit(call, (kind, call.int(0)), wanted).and(ALLOW)
}

pub fn get(kind: Kind, flags: i32) -> Outcome {
    let mode = flags as u32 & 0o777;
    then(move |call, id| {
        let key = (kind, id as i32);
        must_permit(call, key, (mode >> 6 | mode >> 3 | mode) & 7)?;
        let owner = call.credentials.effective_owner();
        call.tracer.objects.0.entry(key).or_insert(Permissions { owner, creator: owner, mode });
        ALLOW
    })
}

pub fn control(call: &mut Call, kind: Kind, command: i32, buffer: u64) -> Outcome {
    let key = (kind, call.int(0));
    let Some(known) = call.tracer.objects.0.get(&key).copied() else { return ALLOW };
    let Permissions { owner, creator, mode } = known;
    let is_theirs = [owner.uid, creator.uid].contains(&call.credentials.user.effective);
    match command {
        libc::IPC_STAT => {
            must_permit(call, key, READ)?;
            then(move |call, _| {
                let flags = call.read_words(buffer + 20, 1)?[0] & !0o777;
                call.write_words(
                    buffer + 4,
                    &[owner.uid, owner.gid, creator.uid, creator.gid, flags | mode],
                )
                .and(ALLOW)
            })
        }
        libc::IPC_SET => {
            require(is_theirs, Errno::PERM)?;
            let words = call.read_words(buffer.wrapping_add(4), 5)?;
            if kind == Kind::Messages {
                let size = buffer + std::mem::offset_of!(libc::msqid_ds, msg_qbytes) as u64;
                set_queue_size(key.1, call.read_longs(size, 1)?[0])?;
            }
            let changed = Permissions {
                owner: Owner { uid: words[0], gid: words[1] },
                mode: words[4] & 0o777,
                ..known
            };
            call.tracer.objects.0.insert(key, changed);
            DONE
        }
        libc::IPC_RMID => {
            require(is_theirs, Errno::PERM)?;
            call.tracer.objects.0.remove(&key);
            ALLOW
        }
        libc::SETVAL | libc::SETALL if kind == Kind::Semaphores => needs(call, kind, WRITE),
        _ => ALLOW,
    }
}

//! Showing and changing a file's owner, mode and times.

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use super::ids::id_in;
use crate::owner::{MAX_ID, Owner};
use crate::sys::ptrace::Plain;
use crate::tracer::call::{ALLOW, Action, Call, DONE, Outcome, require, then};
use crate::tracer::lookup::Place;
use crate::tracer::nodes::Node;
use crate::tracer::permissions::WRITE;
use crate::tracer::procfs;

const PLACE_FLAGS: i32 = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH;
/// `AT_STATX_SYNC_TYPE`.
const SYNC_FLAGS: i32 = 0x6000;

/// The place of a `stat` with flags. The kernel never sees the call, and so cannot refuse those that it lacks.
pub fn looked_at(call: &Call, flags: i32) -> Result<Place> {
    require(flags & !(PLACE_FLAGS | SYNC_FLAGS | libc::AT_NO_AUTOMOUNT) == 0, Errno::INVAL)?;
    call.at(0, flags)
}

/// The tracer answers by itself, which spares a second stop.
pub fn stat(call: &mut Call, place: Place, buffer: u64) -> Outcome {
    let node = call.find(&place)?;
    if let Some(action) = notice_proc(call, &place, &node)? {
        return Ok(action);
    }
    let mut stat = node.stat;
    Owner { uid: stat.st_uid, gid: stat.st_gid } = call.owner_of(&node);
    if Owner::in_time(&stat).is_some() {
        (stat.st_atime, stat.st_atime_nsec) = (stat.st_mtime, stat.st_mtime_nsec);
    }
    call.fill(buffer, stat.bytes())
}

pub fn statx(call: &mut Call, place: Place) -> Outcome {
    let node = call.find(&place)?;
    if let Some(action) = notice_proc(call, &place, &node)? {
        return Ok(action);
    }
    let wanted = StatxFlags::from_bits_retain(call.args[3] as u32) | StatxFlags::BASIC_STATS;
    let mut stat = rustix::fs::statx(&node.fd, "", AtFlags::EMPTY_PATH, wanted)?;
    Owner { uid: stat.stx_uid, gid: stat.stx_gid } = call.owner_of(&node);
    if Owner::in_time(&node.stat).is_some() {
        stat.stx_atime = stat.stx_mtime;
    }
    call.fill(call.args[4], stat.bytes())
}

/// Root is not stopped when it opens a `status`, whose ids would be wrong. But programs look at a process's folder
/// before they open that file, or at the file before they read it.
fn notice_proc(call: &mut Call, place: &Place, node: &Node) -> Result<Option<Action>> {
    if call.task().filters.user || call.task().is_guest || !call.leads_to_status(node) {
        return Ok(None);
    }
    call.task_mut()?.wanted.user = true;
    let replacement =
        place.as_descriptor().and_then(|fd| Some(procfs::replace(fd, call.true_status(node)?)));
    Ok(replacement.map(Action::Inject))
}

pub fn fchown(call: &mut Call) -> Outcome {
    let place = call.fd(0)?;
    // The link of a descriptor that only names its file has no permissions. The guest's are out of reach.
    let flags = OFlags::PATH | OFlags::NOFOLLOW;
    let link = call.tracer.tasks.open(call.tracee, format_args!("fd/{}", call.int(0)), flags);
    require(!link.and_then(Node::new).is_ok_and(|it| it.mode().is_empty()), Errno::BADF)?;
    chown(call, place, 1)
}

pub fn fchownat(call: &mut Call) -> Outcome {
    require(call.int(4) & !PLACE_FLAGS == 0, Errno::INVAL)?;
    require(call.args[1] != 0, Errno::FAULT)?;
    chown(call, call.at(0, call.int(4))?, 2)
}

/// The user and the group are the arguments from `first` on.
pub fn chown(call: &mut Call, place: Place, first: usize) -> Outcome {
    let node = call.find(&place)?;
    let [uid, gid] = [first, first + 1].map(|index| id_in(call, index));
    require(uid.max(gid) <= Some(MAX_ID), Errno::INVAL)?;
    let old = call.owner_of(&node);
    let new = Owner { uid: uid.unwrap_or(old.uid), gid: gid.unwrap_or(old.gid) };
    let is_owner = call.credentials.user.files == old.uid;
    let stays_within_its_own =
        is_owner && new.uid == old.uid && (new.gid == old.gid || call.credentials.is_in(new.gid));
    let may = call.has(CapabilitySet::CHOWN) || stays_within_its_own;
    require(uid.or(gid).is_none() || may && !call.tracer.files.is_foreign(&node), Errno::PERM)?;

    let mut lost =
        if node.kind().is_dir() { Mode::empty() } else { node.mode() & (Mode::SUID | Mode::SGID) };
    if !node.mode().contains(Mode::XGRP) && call.keeps_set_group(old.gid) {
        lost -= Mode::SGID;
    }
    require(lost.is_empty() || call.owns(&node), Errno::PERM)?;
    // The kernel then takes the file's capabilities and moves its time of change, or says why it cannot.
    rustix::fs::chownat(&node.fd, "", None, None, AtFlags::EMPTY_PATH)?;
    if !lost.is_empty() {
        rustix::fs::chmod(node.path(), node.mode() - lost)?;
    }
    if new != old {
        call.tracer.files.give(&node, new)?;
    }
    DONE
}

pub fn chmod(call: &mut Call, place: Place, index: usize) -> Outcome {
    let node = call.find(&place)?;
    if node.kind().is_symlink() || call.tracer.files.is_foreign(&node) {
        return ALLOW;
    }
    call.must_own(&node)?;
    let mode = Mode::from_raw_mode(call.args[index] as u32);
    if mode.contains(Mode::SGID) && !call.keeps_set_group(call.owner_of(&node).gid) {
        return rustix::fs::chmod(node.path(), mode - Mode::SGID).and(DONE);
    }
    ALLOW
}

/// For the calls in which no path at all means the descriptor.
pub fn timed(call: &Call, flags: i32) -> Result<Place> {
    if call.args[1] == 0 { call.fd(0) } else { call.at(0, flags) }
}

pub fn utimensat(call: &mut Call) -> Outcome {
    let is_now = match call.args[2] {
        0 => true,
        // The permission depends on the times only for a user.
        _ if call.has(CapabilitySet::FOWNER) => false,
        times => match call.read_longs(times, 4)?[..] {
            [_, access, _, change] if [access, change] == [libc::UTIME_OMIT as u64; 2] => {
                return ALLOW;
            }
            ref times => [times[1], times[3]] == [libc::UTIME_NOW as u64; 2],
        },
    };
    set_times(call, timed(call, call.int(3))?, is_now)
}

pub fn set_times(call: &mut Call, place: Place, is_now: bool) -> Outcome {
    let node = call.find(&place)?;
    if !call.owns(&node) && !call.tracer.files.is_foreign(&node) {
        require(is_now, Errno::PERM)?;
        call.must_permit(&node, WRITE)?;
    }
    // The call is about to write over it.
    let Some(owner) = Owner::in_time(&node.stat).filter(|it| node.remembered() == Some(*it)) else {
        return ALLOW;
    };
    call.expect_owner(Node::new(rustix::io::fcntl_dupfd_cloexec(&node.fd, 0)?)?, Vec::new(), owner);
    then(move |call, _| call.tracer.files.give(&node, owner).and(ALLOW))
}

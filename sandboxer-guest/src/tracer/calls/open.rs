//! Opening a file, and the other uses that take a permission on it.

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use crate::owner::Owner;
use crate::tracer::call::{ALLOW, Action, Call, Outcome, require, then};
use crate::tracer::lookup::Place;
use crate::tracer::nodes::Node;
use crate::tracer::permissions::{READ, SEARCH, WRITE};
use crate::tracer::procfs;
use crate::tracer::tasks::last_number;

/// The group of terminals, in every distribution.
const TTY_GROUP: u32 = 5;

pub fn open(call: &mut Call, place: Place, flags: i32) -> Outcome {
    let flags = OFlags::from_bits_retain(flags as u32);
    let place = place.following(!flags.contains(OFlags::NOFOLLOW));
    if flags.contains(OFlags::PATH) {
        return needs(call, place, 0);
    } else if flags.contains(OFlags::TMPFILE) {
        let folder = call.find(&place)?;
        require(folder.kind().is_dir(), Errno::NOTDIR)?;
        call.must_add_to(&folder)?;
        return own_new_descriptor(call.owner_for_new(&folder));
    } else if flags.contains(OFlags::CREATE) && place.wants_folder() {
        return call.find_entry(&place).and(ALLOW);
    } else if flags.contains(OFlags::CREATE) {
        return create(call, place, flags);
    }
    let node = call.find(&place)?;
    check(call, &node, flags)?;
    match call.true_status(&node) {
        Some(text) => then(|_, fd| Ok(Action::Inject(procfs::replace(fd as i32, text)))),
        None => ALLOW,
    }
}

fn create(call: &mut Call, place: Place, flags: OFlags) -> Outcome {
    let is_exclusive = flags.contains(OFlags::EXCL);
    let entry =
        call.find_entry(&place.following(!is_exclusive && !flags.contains(OFlags::NOFOLLOW)))?;
    match &entry.node {
        // The kernel might find the name free a moment later, and make a file that we have not checked.
        Some(_) if is_exclusive => return Err(Errno::EXIST),
        _ if entry.wants_folder => return Err(Errno::ISDIR),
        Some(node) if node.kind().is_dir() => return Err(Errno::ISDIR),
        Some(node) => {
            call.must_reuse(&entry.folder, node).and_then(|()| check(call, node, flags))?
        }
        None => call.must_add_to(&entry.folder)?,
    }
    let owner = call.owner_for_new(&entry.folder);
    match entry.node {
        _ if owner == Owner::ROOT => ALLOW,
        None => {
            call.expect_owner(entry.folder, entry.name, owner);
            own_new_descriptor(owner)
        }
        // The host's devices are mount points, which cannot be removed.
        Some(old) if old.kind().is_char_device() && call.tracer.files.is_foreign(&old) => ALLOW,
        // Opening a pipe can wait for ever, and must not keep a descriptor of the tracer's meanwhile.
        Some(old) if old.kind().is_fifo() => then(move |call, fd| {
            let opened = call.descriptor(fd as i32)?;
            if opened.kind().is_fifo() { ALLOW } else { call.adopt(&opened, owner) }
        }),
        // It may be removed before the kernel gets to it.
        Some(old) => then(move |call, fd| {
            let opened = call.descriptor(fd as i32)?;
            if opened.is(&rustix::fs::fstat(&old.fd)?) { ALLOW } else { call.adopt(&opened, owner) }
        }),
    }
}

pub fn own_new_descriptor(owner: Owner) -> Outcome {
    then(move |call, fd| call.adopt(&call.descriptor(fd as i32)?, owner))
}

/// Fails unless a file that is there may be opened so.
fn check(call: &Call, node: &Node, flags: OFlags) -> Result<()> {
    let mut wanted = match flags & OFlags::ACCMODE {
        OFlags::RDONLY => READ,
        OFlags::WRONLY => WRITE,
        _ => READ | WRITE,
    };
    if flags.contains(OFlags::TRUNC) {
        wanted |= WRITE;
    }
    // The kernel has other errors for these, which come first.
    let is_folder = node.kind().is_dir();
    if node.kind().is_symlink()
        || is_folder && wanted != READ
        || !is_folder && flags.contains(OFlags::DIRECTORY)
    {
        return Ok(());
    }
    call.must_permit(node, wanted)?;
    require(!flags.contains(OFlags::NOATIME) || call.owns(node), Errno::PERM)?;
    if wanted & WRITE != 0 {
        drop_set_id(call, node);
    }
    Ok(())
}

/// The kernel does this at a user's first write. Writes are not traced, so it is done before.
fn drop_set_id(call: &Call, node: &Node) {
    let mut lost = node.mode() & (Mode::SUID | Mode::SGID);
    if lost.is_empty() || !node.kind().is_file() || call.has(CapabilitySet::FSETID) {
        return;
    }
    if !node.mode().contains(Mode::XGRP) && call.keeps_set_group(call.owner_of(node).gid) {
        lost -= Mode::SGID;
    }
    // If the file is read-only, the call fails too.
    let _ = rustix::fs::chmod(node.path(), node.mode() - lost);
}

pub fn truncate(call: &mut Call, place: Place) -> Outcome {
    let node = call.find(&place)?;
    if node.kind().is_file() {
        check(call, &node, OFlags::WRONLY)?;
    }
    ALLOW
}

pub fn needs(call: &mut Call, place: Place, wanted: u32) -> Outcome {
    call.must_permit(&call.find(&place)?, wanted).and(ALLOW)
}

pub fn access(call: &mut Call, place: Place, wanted: i32, flags: i32) -> Outcome {
    require(wanted & !0o7 == 0, Errno::INVAL)?;
    if flags & libc::AT_EACCESS == 0 {
        call.credentials = call.credentials.as_real().into();
    }
    needs(call, place, wanted as u32)
}

pub fn execute(call: &mut Call, place: Place) -> Outcome {
    needs(call, place, SEARCH)
}

pub fn enter(call: &mut Call, place: Place) -> Outcome {
    let node = call.find(&place)?;
    require(node.kind().is_dir(), Errno::NOTDIR)?;
    call.must_permit(&node, SEARCH).and(ALLOW)
}

pub fn chroot(call: &mut Call, place: Place) -> Outcome {
    enter(call, place)?;
    require(call.has(CapabilitySet::SYS_CHROOT), Errno::PERM)?;
    call.tracer.tasks.change_process(call.tracee, |task| task.is_chrooted = true).and(ALLOW)
}

pub fn read_link(call: &mut Call, place: Place) -> Outcome {
    let node = call.find(&place)?;
    if node.kind().is_symlink() && call.is_of_a_process(&node) {
        call.must_inspect(&node)?;
    }
    ALLOW
}

/// Whoever makes a terminal unlocks it before anyone can use it, and so it gets its owner here.
pub fn unlock_terminal(call: &mut Call) -> Outcome {
    let info = call.tracer.tasks.read(call.tracee, format_args!("fdinfo/{}", call.int(0)));
    if let Ok(index) = info.and_then(|info| last_number(&info, "tty-index:")) {
        let terminal = rustix::fs::open(
            format!("/dev/pts/{index}"),
            OFlags::PATH | OFlags::NOFOLLOW,
            Mode::empty(),
        )?;
        call.tracer
            .files
            .give(&Node::new(terminal)?, Owner { gid: TTY_GROUP, ..call.credentials.owner() })?;
    }
    ALLOW
}

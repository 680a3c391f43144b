//! Making, linking, removing and renaming the names in a folder. The checks come in the kernel's order, so that a
//! call with two faults has the same error.

use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};

use crate::owner::Owner;
use crate::tracer::call::{ALLOW, Call, Outcome, require, then};
use crate::tracer::lookup::{Entry, Place};
use crate::tracer::nodes::Node;
use crate::tracer::permissions::WRITE;

/// A link, a pipe or a socket.
pub fn make_leaf(call: &mut Call, place: Place) -> Outcome {
    // That is refused, whoever asks.
    if place.wants_folder() { call.find_entry(&place).and(ALLOW) } else { make(call, place) }
}

pub fn make(call: &mut Call, place: Place) -> Outcome {
    let Entry { folder, name, node, .. } = call.find_entry(&place)?;
    // The kernel might find the name free a moment later, and make something that we have not checked.
    require(node.is_none(), Errno::EXIST)?;
    call.must_add_to(&folder)?;
    let owner = call.owner_for_new(&folder);
    if owner == Owner::ROOT {
        return ALLOW;
    }
    call.expect_owner(folder, name, owner);
    then(move |call, _| {
        let birth = call.tracer.files.births.get(&call.tracee).ok_or(Errno::INVAL)?;
        match birth.find() {
            // Someone has removed it already.
            Err(Errno::NOENT) => ALLOW,
            made => call.adopt(&made?, owner),
        }
    })
}

pub fn link(call: &mut Call, from: Place, to: Place) -> Outcome {
    let node = call.find(&from)?;
    let new = call.find_entry(&to)?;
    require(new.node.is_none(), Errno::EXIST)?;
    if !new.wants_folder && is_same_mount(&node, &new.folder)? {
        call.must_link_to(&node)?;
        call.must_add_to(&new.folder)?;
    }
    ALLOW
}

pub fn remove(call: &mut Call, place: Place, is_for_a_folder: bool) -> Outcome {
    let entry = call.find_entry(&place)?;
    let node = entry.node.as_ref().ok_or(Errno::NOENT)?;
    if !entry.is_dots() && (is_for_a_folder || !place.wants_folder()) {
        call.must_remove_from(&entry.folder, node)?;
    }
    ALLOW
}

pub fn rename(call: &mut Call, from: Place, to: Place, flags: u32) -> Outcome {
    let flags = RenameFlags::from_bits_retain(flags);
    let (old, new) = (call.find_entry(&from)?, call.find_entry(&to)?);
    let lacks_folder = |place: &Place, entry: &Entry| {
        place.wants_folder() && entry.node.as_ref().is_some_and(|it| !it.kind().is_dir())
    };
    let other = if flags.contains(RenameFlags::EXCHANGE) { &new } else { &old };
    let is_no_folder = lacks_folder(&from, &old) || lacks_folder(&to, other);
    match check_rename(call, &old, &new, flags) {
        Err(Errno::ACCESS | Errno::PERM)
            if is_no_folder || has_earlier_fault(&old, &new, flags)? =>
        {
            ALLOW
        }
        checked => checked.and(ALLOW),
    }
}

fn check_rename(call: &Call, old: &Entry, new: &Entry, flags: RenameFlags) -> Result<()> {
    let Some(moved) = &old.node else { return Ok(()) };
    let exchanges = flags.contains(RenameFlags::EXCHANGE);
    call.must_remove_from(&old.folder, moved)?;
    match &new.node {
        None => call.must_add_to(&new.folder)?,
        Some(replaced) => {
            call.must_remove_from(&new.folder, replaced)?;
            if !exchanges && replaced.kind().is_dir() != moved.kind().is_dir() {
                return Ok(());
            }
        }
    }
    // A folder that gets another parent has its `..` rewritten.
    let movers = [Some(moved), new.node.as_ref().filter(|_| exchanges)].into_iter().flatten();
    let mut folders =
        movers.filter(|node| node.kind().is_dir() && !old.folder.is(&new.folder.stat));
    folders.try_for_each(|folder| call.must_permit(folder, WRITE))
}

/// Whether the kernel refuses a rename, or finds nothing to do, before it looks at any permission.
fn has_earlier_fault(old: &Entry, new: &Entry, flags: RenameFlags) -> Result<bool> {
    let path = |node: &Node| std::fs::read_link(node.path()).unwrap_or_default();
    let holds = |outer: &Entry, inner: &Entry| {
        outer.node.as_ref().is_some_and(|it| path(&inner.folder).starts_with(path(it)))
    };
    let is_same_file =
        matches!((&old.node, &new.node), (Some(old), Some(new)) if old.is(&new.stat));
    let forbidden = if new.node.is_some() { RenameFlags::NOREPLACE } else { RenameFlags::EXCHANGE };
    Ok(!is_same_mount(&old.folder, &new.folder)?
        || old.is_dots()
        || new.is_dots()
        || flags.contains(forbidden)
        || holds(old, new)
        || holds(new, old)
        || is_same_file)
}

fn is_same_mount(first: &Node, second: &Node) -> Result<bool> {
    let mount = |node: &Node| {
        rustix::fs::statx(
            &node.fd,
            "",
            rustix::fs::AtFlags::EMPTY_PATH,
            rustix::fs::StatxFlags::MNT_ID,
        )
    };
    Ok(mount(first)?.stx_mnt_id == mount(second)?.stx_mnt_id)
}

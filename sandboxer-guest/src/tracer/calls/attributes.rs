//! Extended attributes. The one that holds the owner is in no list, so that no copy takes it along.

use rustix::fs::Mode;
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use crate::owner::ATTRIBUTE;
use crate::tracer::call::{ALLOW, Action, Call, Outcome, require};
use crate::tracer::lookup::Place;
use crate::tracer::permissions::{READ, WRITE};

/// The kernel's limit on a value, and on a list of names.
const MAX_SIZE: usize = 64 << 10;
/// The tags of the entries of an ACL that name a user or a group.
const NAMED: [u32; 2] = [2, 8];

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Get,
    Set,
    Remove,
}

pub fn list(call: &mut Call, place: Place) -> Outcome {
    let node = call.find(&place)?;
    let mut all = Vec::with_capacity(MAX_SIZE);
    rustix::fs::listxattr(node.path(), rustix::buffer::spare_capacity(&mut all))?;
    let names = all.split_inclusive(|byte| *byte == 0);
    let shown = names
        .filter(|name| name.strip_suffix(&[0]) != Some(ATTRIBUTE.as_bytes()))
        .collect::<Vec<_>>()
        .concat();
    let room = call.args[2] as usize;
    if room > 0 && !shown.is_empty() {
        require(shown.len() <= room, Errno::RANGE)?;
        call.tracee.write(call.args[1], &shown)?;
    }
    Ok(Action::Return(shown.len() as i64))
}

pub fn check(call: &mut Call, place: Place, purpose: Use) -> Outcome {
    let name = call
        .read_text(call.args[1])
        .map_err(|errno| if errno == Errno::FAULT { errno } else { Errno::RANGE })?;
    let node = call.find(&place)?;
    if name == ATTRIBUTE.as_bytes() {
        return Err(if purpose == Use::Set { Errno::PERM } else { Errno::NODATA });
    }
    let is_folder = node.kind().is_dir();
    if name.starts_with(b"user.") && (is_folder || node.kind().is_file()) {
        let is_sticky = is_folder && node.mode().contains(Mode::SVTX);
        require(purpose == Use::Get || !is_sticky || call.owns(&node), Errno::PERM)?;
        call.must_permit(&node, if purpose == Use::Get { READ } else { WRITE })?;
    } else if name.starts_with(b"system.posix_acl_") && purpose != Use::Get {
        call.must_own(&node)?;
        if purpose == Use::Set && names_someone(call)? {
            return call.refuse("an ACL that names a user or a group", Errno::NOTSUP);
        }
    } else if name == b"security.capability" && purpose != Use::Get {
        require(call.has(CapabilitySet::SETFCAP), Errno::PERM)?;
    }
    ALLOW
}

/// An ACL is a version, and then two words for each entry. The low half of the first is its tag.
fn names_someone(call: &Call) -> Result<bool> {
    let words = call.read_words(call.args[2], (call.args[3] as usize).min(MAX_SIZE) / 4)?;
    Ok(words.iter().skip(1).step_by(2).any(|word| NAMED.contains(&(word & 0xffff))))
}

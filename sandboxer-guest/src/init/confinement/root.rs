//! Root inside an image on `namespace`: the user namespace that it is root of, and its capabilities.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets, LinkNameSpaceType};

use crate::plan::launch::root_capabilities;

/// Enters the workload's user namespace, which takes a process with one thread. The guest then has every
/// capability there, and what it starts gets no more than the workload's.
pub fn enter(namespace: OwnedFd) -> io::Result<()> {
    rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?;
    Ok(limit_bounding_set(root_capabilities())?)
}

/// Gives up the capabilities that the guest needed only in order to confine itself.
pub fn drop_capabilities() -> io::Result<()> {
    // With this one more it sees what a set-id program writes. And the kernel lets no process change the
    // priority of one that has a capability which it lacks.
    let of_root = root_capabilities() | CapabilitySet::SYS_PTRACE;
    let kept = if rustix::process::geteuid().is_root() { of_root } else { CapabilitySet::empty() };
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

/// Keeps every later `exec` from giving any capability but these.
pub fn limit_bounding_set(kept: CapabilitySet) -> rustix::io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !kept.contains(*capability)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last capability that this kernel knows.
            Err(Errno::INVAL) if capability.bits() > 1 => break,
            result => result?,
        }
    }
    Ok(())
}

#[test]
fn each_capability_of_root_is_one_that_the_kernel_has() {
    assert_eq!(
        root_capabilities().bits().count_ones() as usize,
        crate::plan::launch::ROOT_CAPABILITIES.len()
    );
}

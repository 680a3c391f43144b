//! Getting power over a sandbox's network from outside it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::thread::LinkNameSpaceType;

use crate::plan::gateway::NetworkNamespace;
use crate::sys;

pub fn network_of(pid: u32) -> io::Result<OwnedFd> {
    File::open(format!("/proc/{pid}/ns/net")).map(OwnedFd::from)
}

/// `None` if that guest has ended.
pub fn network_of_guest(guest: NetworkNamespace) -> io::Result<Option<OwnedFd>> {
    match network_of(guest.pid) {
        Ok(network) => Ok((rustix::fs::fstat(&network)?.st_ino == guest.inode).then_some(network)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Enters the user namespace that owns `namespace`, which takes a process with one thread. The user who made
/// that has every capability there.
pub fn enter_owner(namespace: BorrowedFd) -> io::Result<()> {
    let owner = sys::owner_of(namespace)?;
    // Root's engine makes none, and a process cannot enter the one that it is in.
    if rustix::fs::fstat(&owner)?.st_ino == rustix::fs::stat("/proc/self/ns/user")?.st_ino {
        return Ok(());
    }
    Ok(rustix::thread::move_into_link_name_space(owner.as_fd(), Some(LinkNameSpaceType::User))?)
}

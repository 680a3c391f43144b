//! Isolation with nothing but the kernel.
//!
//! Two processes share the work, each on a processor of its own. They signal each other by a byte on a socket; its
//! end means that the other has failed, and has said why.
//!
//! ```text
//! launcher                      its child, PID 1
//! opens the host's paths        makes the network
//!                    ── opened ──>
//!                               enters an empty root
//!                    <── entered ──
//! fills the root                becomes the guest, and confines itself
//!                    ── filled ──>
//!                               serves
//! ```

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::Pid;
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::host_paths::{self, Tree};
use super::rootfs::{self, Devices};
use super::{Guest, ids, keep_on_exec};
use crate::error::{Context, Fault};
use crate::init::limit_bounding_set;
use crate::plan::launch::{Access, Content, GUEST_PATH, HOSTNAME, Layout, Mount, WORKLOAD_ID};
use crate::role::{finish, usage};
use crate::sys;

/// These belong to the sandbox's user namespace, whose capabilities make them possible.
const NAMESPACES: UnshareFlags = UnshareFlags::NEWNS
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWCGROUP);

pub fn start(layout: &Layout, shm_size: Option<u64>, guest: Guest) -> Result<(), Fault> {
    let map = layout.host_id.map(|host_id| format!("{WORKLOAD_ID} {host_id} 1"));
    // Root's power to enter any folder, and to id-map a mount, ends at the user namespace.
    let outside_map = map.as_ref().filter(|_| ids::can_mount());
    let new_for_child = if outside_map.is_some() {
        ids::drop_roots_groups()?;
        NAMESPACES | UnshareFlags::NEWUSER
    } else {
        map.as_ref().map_or_else(ids::enter_as_caller, |map| ids::enter_with_map(map))?;
        // This leaves the launcher in its old pid namespace. Its first child is PID 1 of the new one.
        sys::unshare(NAMESPACES).context(|| "cannot create namespaces")?;
        host_paths::make_private()?;
        UnshareFlags::empty()
    };

    let program = open_program(layout)?;
    let (mut socket, theirs) = UnixStream::pair().context(|| "cannot make a socket")?;
    let Some(child) = sys::fork_into(new_for_child).context(|| "cannot create namespaces")? else {
        drop(socket);
        finish(become_the_guest(layout, guest, program, theirs))
    };
    drop(theirs);

    let to_join = outside_map.map(|map| prepare_as_root(layout, child, map)).transpose()?;
    let (trees, devices) = (host_paths::open_all(layout)?, Devices::open()?);
    if socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut [0])).is_err() {
        return Ok(());
    }
    // A launcher that was in these already has been taken to the new root by its child's `pivot_root`.
    for namespace in to_join.into_iter().flatten() {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None)
            .context(|| "cannot enter the sandbox's namespaces")?;
    }
    ids::assume(WORKLOAD_ID)?;
    rootfs::fill(layout, shm_size, trees, devices)?;
    let _ = socket.write_all(&[0]);
    Ok(())
}

/// The guest's program on a read-only mount, which is all that a workload could reach through `/proc`.
fn open_program(layout: &Layout) -> Result<Tree, Fault> {
    match layout.mounts.iter().find(|mount| mount.target == GUEST_PATH) {
        Some(Mount { content: Content::Host(source, _), .. }) => {
            host_paths::open(source, Access::Read, None)
        }
        _ => Err(usage()),
    }
}

/// Gives `child` its ids, and opens its user and mount namespaces. Once it has changed its user, that could be refused.
fn prepare_as_root(layout: &Layout, child: Pid, map: &str) -> Result<[File; 2], Fault> {
    let child = child.as_raw_pid().to_string();
    ids::write_maps(&child, map, map)?;
    let open =
        |kind| File::open(format!("/proc/{child}/ns/{kind}")).context(|| "cannot open a namespace");
    let namespaces = [open("user")?, open("mnt")?];

    let borrows =
        |mount: &Mount| matches!(&mount.content, Content::Layers(it) if it.borrowed_at.is_some());
    if layout.mounts.iter().any(borrows) {
        sys::unshare(UnshareFlags::NEWNS).context(|| "cannot create namespaces")?;
        host_paths::make_private()?;
    }
    Ok(namespaces)
}

fn become_the_guest(
    layout: &Layout,
    mut guest: Guest,
    program: Tree,
    mut launcher: UnixStream,
) -> Result<(), Fault> {
    host_paths::make_private()?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).context(|| "cannot set the host name")?;
    if !layout.share_network {
        sys::unshare(UnshareFlags::NEWNET).context(|| "cannot create namespaces")?;
        sys::set_interface("lo", true).context(|| "cannot bring up the loopback")?;
    }
    if launcher.read_exact(&mut [0]).is_err() {
        return Ok(());
    }
    // No id maps to root in here, so this keeps the capabilities until `exec` takes them.
    ids::assume(WORKLOAD_ID)?;
    rootfs::enter_empty()?;
    let _ = launcher.write_all(&[0]);

    if !layout.share_network {
        super::allow_low_ports();
    }
    // Seccomp refuses nested user namespaces too. A container may have made this file read-only.
    let _ = std::fs::write("/proc/sys/user/max_user_namespaces", "0");
    limit_bounding_set(CapabilitySet::empty()).context(|| "cannot drop capabilities")?;
    let launcher = OwnedFd::from(launcher);
    guest.args.extend(["--root-fd".into(), keep_on_exec(&launcher)?]);
    Err(guest.exec(sys::path_of(&program.fd).as_ref()))
}

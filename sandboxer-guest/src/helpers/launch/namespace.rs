//! Isolation with nothing but the kernel.

use std::thread;

use rustix::thread::{CapabilitySet, UnshareFlags};

use super::host_paths::{self, Tree};
use super::{Guest, ids, rootfs};
use crate::error::{Context, Fault};
use crate::init::limit_bounding_set;
use crate::plan::launch::{Content, GUEST_PATH, HOSTNAME, Layout, Mount, WORKLOAD_ID};
use crate::role::in_child;
use crate::sys;

/// These belong to the sandbox's user namespace, whose capabilities make them possible.
const NAMESPACES: UnshareFlags = UnshareFlags::NEWNS
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWCGROUP);

pub fn start(layout: &Layout, shm_size: Option<u64>, guest: &Guest) -> Result<(), Fault> {
    let map = layout.host_id.map(|host_id| format!("{WORKLOAD_ID} {host_id} 1"));
    let become_the_guest = |trees| become_the_guest(layout, shm_size, trees, guest);
    if let Some(map) = map.as_ref().filter(|_| ids::can_mount()) {
        let trees = open_as_root(layout)?;
        return ids::in_child_with_map(map, NAMESPACES, || {
            host_paths::make_private()?;
            become_the_guest(trees)
        });
    }
    match map {
        Some(map) => ids::enter_with_map(&map)?,
        None => ids::enter_as_caller()?,
    }
    sys::unshare(NAMESPACES).context(|| "cannot create namespaces")?;
    host_paths::make_private()?;
    let trees = host_paths::open_all(layout)?;
    // `unshare` leaves this process in its old pid namespace. Its first child is PID 1 of the new one,
    // and only from in there can that namespace's `/proc` be mounted.
    in_child(|| become_the_guest(trees)).map(drop)
}

/// Root's power to enter any folder, and to id-map a mount, ends at the user namespace.
fn open_as_root(layout: &Layout) -> Result<Vec<Tree>, Fault> {
    let borrows =
        |mount: &Mount| matches!(&mount.content, Content::Layers(it) if it.borrowed_at.is_some());
    if layout.mounts.iter().any(borrows) {
        sys::unshare(UnshareFlags::NEWNS).context(|| "cannot create namespaces")?;
        host_paths::make_private()?;
    }
    host_paths::open_all(layout)
}

fn become_the_guest(
    layout: &Layout,
    shm_size: Option<u64>,
    trees: Vec<Tree>,
    guest: &Guest,
) -> Result<(), Fault> {
    // No id maps to root in here, so this keeps the capabilities until `exec` takes them.
    ids::assume(WORKLOAD_ID)?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).context(|| "cannot set the host name")?;
    let build_root = || rootfs::build(layout, shm_size, trees);
    if layout.share_network {
        build_root()?;
    } else {
        // A network takes as long to make as all the mounts. It is this thread's alone, and they are the process's.
        thread::scope(|scope| {
            let mounting = thread::Builder::new().spawn_scoped(scope, build_root);
            let mounting = mounting.context(|| "cannot start a thread")?;
            sys::unshare(UnshareFlags::NEWNET).context(|| "cannot create namespaces")?;
            sys::set_interface("lo", true).context(|| "cannot bring up the loopback")?;
            mounting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        super::allow_low_ports();
    }
    // Seccomp refuses nested user namespaces too. A container may have made this file read-only.
    let _ = std::fs::write("/proc/sys/user/max_user_namespaces", "0");
    limit_bounding_set(CapabilitySet::empty()).context(|| "cannot drop capabilities")?;
    Err(guest.exec(GUEST_PATH.as_ref()))
}

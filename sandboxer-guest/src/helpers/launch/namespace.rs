//! Isolation with nothing but the kernel.

use rustix::thread::{CapabilitySet, UnshareFlags};

use super::{Guest, host_paths, ids, rootfs};
use crate::error::{Context, Fault};
use crate::init::limit_bounding_set;
use crate::plan::launch::{Content, GUEST_PATH, HOSTNAME, Layout, Mount, WORKLOAD_ID};
use crate::role::in_child;
use crate::sys;

pub fn start(layout: &Layout, shm_size: Option<u64>, guest: &Guest) -> Result<(), Fault> {
    // Root's power to enter any folder, and to id-map a mount, ends at the user namespace.
    let privileged = layout.host_id.is_some() && ids::can_mount();
    let borrows =
        |mount: &Mount| matches!(&mount.content, Content::Layers(it) if it.borrowed_at.is_some());
    if privileged && layout.mounts.iter().any(borrows) {
        sys::unshare(UnshareFlags::NEWNS).context(|| "cannot create namespaces")?;
        host_paths::make_private()?;
    }
    let trees = privileged.then(|| host_paths::open_all(layout)).transpose()?;

    match layout.host_id {
        Some(host_id) => ids::enter_with_map(&format!("{WORKLOAD_ID} {host_id} 1"))?,
        None => ids::enter_as_caller()?,
    }
    // These belong to the user namespace just entered, whose capabilities make them possible.
    let mut namespaces = UnshareFlags::NEWNS
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWUTS
        | UnshareFlags::NEWCGROUP;
    namespaces.set(UnshareFlags::NEWNET, !layout.share_network);
    sys::unshare(namespaces).context(|| "cannot create namespaces")?;
    host_paths::make_private()?;
    let trees = match trees {
        Some(trees) => trees,
        None => host_paths::open_all(layout)?,
    };

    // `unshare` leaves this process in its old pid namespace. Its first child is PID 1 of the new one,
    // and only from in there can that namespace's `/proc` be mounted.
    in_child(|| {
        // No id maps to root in here, so this keeps the capabilities until `exec` takes them.
        ids::assume(WORKLOAD_ID)?;
        rustix::system::sethostname(HOSTNAME.as_bytes()).context(|| "cannot set the host name")?;
        if !layout.share_network {
            sys::set_interface("lo", true).context(|| "cannot bring up the loopback")?;
            super::allow_low_ports();
        }
        rootfs::build(layout, shm_size, trees)?;
        // Seccomp refuses nested user namespaces too. A container may have made this file read-only.
        let _ = std::fs::write("/proc/sys/user/max_user_namespaces", "0");
        limit_bounding_set(CapabilitySet::empty()).context(|| "cannot drop capabilities")?;
        Err(guest.exec(GUEST_PATH.as_ref()))
    })
    .map(drop)
}

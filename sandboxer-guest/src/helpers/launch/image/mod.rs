//! An image as the root, with root inside.
//!
//! There are two user namespaces. The outer one owns the mounts, the pids and the guest's memory, and has
//! no id 0. The inner one has the image's ids and owns the network; the guest enters it after its `exec`.
//! So no capability of the workload's reaches a mount or the guest, and the guest's files in `/proc` belong
//! to a root that does not exist inside.

mod inner;
mod kernel_files;
mod root;

use std::fs;

use rustix::thread::UnshareFlags;

use super::{Guest, host_paths, ids, keep_on_exec};
use crate::error::{Context, Fault};
use crate::init::sole_account;
use crate::plan::launch::{ImageRoot, Launch};
use crate::role::in_child;
use crate::sys;
use inner::Inner;
use root::Sources;

/// The id that the image's root has in the outer user namespace.
const OUTER_ROOT: u32 = 1;

pub fn start(plan: &ImageRoot, launch: &Launch, mut guest: Guest) -> Result<(), Fault> {
    // The working folder carries over into a new mount namespace, where the way to it may be closed.
    rustix::process::chdir(&plan.state_dir).context(|| "cannot enter the state directory")?;
    ids::enter(&plan.mapping, OUTER_ROOT)?;
    let namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
    sys::unshare(namespaces).context(|| "cannot create namespaces")?;
    host_paths::make_private()?;
    let sources = Sources::open(plan)?;

    ids::assume(OUTER_ROOT)?;
    let inner = Inner::begin(plan.share_network, launch.max_processes)?;
    let mounted = sources.mount()?;
    let inner = inner.finish()?;

    let become_the_guest = || {
        rustix::system::sethostname(plan.hostname.as_bytes())
            .context(|| "cannot set the host name")?;
        // The inner namespace is the one that is allowed. A container may have made this file read-only.
        let _ = fs::write("/proc/sys/user/max_user_namespaces", "1");
        if !plan.share_network {
            open_the_network(plan)?;
        }
        let kernel = kernel_files::Mounts::new(plan.share_network, &launch.shown_cgroups)?;
        let program = mounted.enter(plan, launch.shm_size)?;

        let mut first_ids = (0, 0);
        if let Some(user) = &plan.sole_user {
            let account = sole_account(user, plan.workdir.as_ref(), plan.is_bare)?;
            first_ids = account.ids;
            // The image's own variables come later, and so win.
            guest.env.splice(..0, account.variables);
        }
        // After all that follows the image's links, which could lead through `/proc` to our descriptors.
        kernel.attach()?;
        let namespace = inner.map(&plan.mapping.ids, first_ids)?;
        guest.args.extend(["--enter-fd".into(), keep_on_exec(&namespace)?]);
        guest.args.extend(plan.mapping.ids.is_emulated.then(|| "--emulate-ids".into()));
        Err(guest.exec(sys::path_of(&program).as_ref()))
    };
    #[cfg(target_arch = "x86_64")]
    if plan.mapping.ids.is_emulated {
        return in_child(|| crate::tracer::run(become_the_guest)).map(drop);
    }
    sys::unshare(UnshareFlags::NEWPID).context(|| "cannot create namespaces")?;
    in_child(become_the_guest).map(drop)
}

/// Brings up the loopback, and lets every user bind a low port and send a ping, as Docker does.
fn open_the_network(plan: &ImageRoot) -> Result<(), Fault> {
    sys::set_interface("lo", true).context(|| "cannot bring up the loopback")?;
    let last_group = OUTER_ROOT + plan.mapping.ids.counts().1 - 1;
    // Where these are read-only, root still has the capabilities for both.
    super::allow_low_ports();
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", format!("{OUTER_ROOT} {last_group}"));
    Ok(())
}

//! Starting a guest in a virtual machine, as PID 1 of a namespace, so that all it runs ends with it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::process::{Signal, WaitOptions};
use rustix::thread::UnshareFlags;

use crate::error::{Context, Fault};
use crate::plan::WORKDIR;
use crate::plan::remote::INIT_PID;
use crate::role::in_child;
use crate::sys;

pub fn run(workspace: Option<OsString>) -> Result<(), Fault> {
    let namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWPID;
    sys::unshare(namespaces).context(|| "cannot create namespaces in the machine")?;
    let guest = in_child(|| become_the_guest(workspace).context(|| "cannot start the guest"))?;
    let _ = std::fs::write(INIT_PID, guest.as_raw_pid().to_string());
    rustix::process::waitpid(Some(guest), WaitOptions::empty()).context(|| "cannot wait")?;
    let _ = std::fs::remove_file(INIT_PID);
    Ok(())
}

fn become_the_guest(workspace: Option<OsString>) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // The mounts below stay out of the machine's own namespace, whose later mounts still arrive here.
    let propagation = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", propagation)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("proc", "/proc", "proc", flags, None)?;
    if let Some(workspace) = workspace {
        std::fs::create_dir_all(WORKDIR)?;
        rustix::mount::mount_bind(workspace, WORKDIR)?;
    }
    let mut guest = Command::new("/proc/self/exe");
    guest.arg0("sandboxer-guest").args(["serve", "--stdio"]).env_clear().current_dir("/");
    Err(guest.exec())
}

//! The `launch-for` role: a launcher for a shim that ends with some other process than its parent.
//!
//! Any process may restart a sandbox, which must still end with the one that created it. The caller
//! checks afterwards that the pid had not passed on.

use std::fs::File;
use std::io;

use rustix::process::{Pid, PidfdFlags};

use crate::error::{Context, Fault};
use crate::plan::launch::{Isolation, Launch};
use crate::program::launch::{Endpoints, settle_in};
use crate::program::{finish, leave_the_caller, shim, usage};
use crate::sys::{self, Forked};

pub fn run() -> Result<(), Fault> {
    leave_the_caller()?;
    // Not `io::stdin`: its buffer would swallow the start of the first connection.
    let stdin = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), 3).map(File::from);
    let launch = stdin.map_err(io::Error::from).and_then(Launch::read);
    let launch = launch.context(|| "cannot read what to launch")?;
    let (Isolation::Shim(plan), Some(dir)) = (&launch.isolation, &launch.dir) else {
        return Err(usage());
    };
    rustix::stdio::dup2_stdout(rustix::stdio::stdin()).context(|| "cannot set up stdout")?;

    let creator = Pid::from_raw(launch.creator as i32).ok_or_else(usage)?;
    let creator = rustix::process::pidfd_open(creator, PidfdFlags::empty());
    let creator = creator.context(|| "cannot watch the sandbox's creator")?;
    let (listener, exit_reason) = settle_in(dir)?;
    rustix::process::chdir("/").context(|| "cannot enter /")?;
    let post = Endpoints {
        creator: Some(creator),
        listener: Some(listener),
        exit_reason: Some(exit_reason),
    };
    match sys::fork().context(|| "cannot start a process")? {
        Forked::Parent(_) => Ok(()),
        Forked::Child => finish(shim::run(plan, &launch.env, post)),
    }
}

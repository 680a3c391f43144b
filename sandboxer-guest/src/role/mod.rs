//! What the guest and its helpers share: arguments, an event loop, connections, timers and the exit.

pub mod connections;
pub mod endpoints;
pub mod namespaces;
pub mod netlink;
pub mod timer;

use std::env::ArgsOs;
use std::ffi::OsString;
use std::str::FromStr;

use lexopt::ValueExt;
use rustix::process::{Pid, WaitOptions};
use tokio::task::LocalSet;

use crate::error::{Context, Fault, FaultKind};
use crate::sys;

const USAGE: &str = "\
usage: sandboxer-guest serve [--stdio] [--listen PATH]

This program is a part of sandboxer, which starts it inside each sandbox.";

/// The arguments that are still unread. Helpers take theirs by position, and verbatim.
pub struct Args(ArgsOs);

impl Args {
    pub fn from_env() -> Self {
        let mut args = std::env::args_os();
        args.next();
        Self(args)
    }

    pub fn required(&mut self) -> Result<OsString, Fault> {
        self.next().ok_or_else(usage)
    }

    pub fn parse<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(
        &mut self,
    ) -> Result<T, Fault> {
        Ok(self.required()?.parse()?)
    }
}

impl Iterator for Args {
    type Item = OsString;

    fn next(&mut self) -> Option<OsString> {
        self.0.next()
    }
}

impl From<lexopt::Error> for Fault {
    fn from(_: lexopt::Error) -> Self {
        usage()
    }
}

pub fn usage() -> Fault {
    Fault::new(FaultKind::Invalid, USAGE)
}

/// Sheds what a child of the host inherits. Out of the caller's session, it gets no Ctrl-C and has
/// no terminal to inject into.
pub fn detach_from_caller() -> Result<(), Fault> {
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    sys::reset_signals();
    rustix::process::setsid().context(|| "cannot start a session")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// Runs `work` on an event loop of this thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Fault> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context(|| "cannot start")?;
    Ok(LocalSet::new().block_on(&runtime, work))
}

/// Runs `work` in a forked child, which never returns from here.
pub fn in_child(work: impl FnOnce() -> Result<(), Fault>) -> Result<Pid, Fault> {
    match sys::fork().context(|| "cannot start a process")? {
        Some(child) => Ok(child),
        None => finish(work()),
    }
}

/// Waits for `child` to end, and says whether it succeeded.
pub fn wait_for(child: Pid) -> bool {
    let status = rustix::process::waitpid(Some(child), WaitOptions::empty());
    matches!(status, Ok(Some((_, status))) if status.exit_status() == Some(0))
}

/// Ends this process, which may be a forked one, with any fault on stderr.
pub fn finish(outcome: Result<(), Fault>) -> ! {
    if let Err(fault) = &outcome {
        let _ = rustix::io::write(rustix::stdio::stderr(), format!("{fault}\n").as_bytes());
    }
    sys::exit_now(outcome.is_err().into())
}

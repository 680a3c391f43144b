//! The descriptors by which the host reaches a guest or a shim, and learns of its end.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use rustix::fs::{Mode, OFlags};

use super::connections;
use crate::error::{Context, Fault};
use crate::plan::launch::{EXIT_REASON, SOCKET};

/// What a guest on this machine, or a shim, takes over from the process that starts it.
#[derive(Default)]
pub struct Endpoints {
    /// A pidfd of the process that created the sandbox, if that is on this machine. Its first
    /// connection is then on stdio.
    pub creator: Option<OwnedFd>,
    pub listener: Option<UnixListener>,
    pub exit_reason: Option<OwnedFd>,
}

impl Endpoints {
    /// Enters `dir`, and opens the socket and the exit reason there.
    pub fn open_in(dir: &OsStr) -> Result<Self, Fault> {
        // `bind` takes a path of at most 108 bytes, which a relative one always fits.
        rustix::process::chdir(dir).context(|| format!("cannot enter {dir:?}"))?;
        let listener = connections::listen(SOCKET.as_ref())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let exit_reason = rustix::fs::open(EXIT_REASON, flags, Mode::RUSR | Mode::WUSR)
            .context(|| format!("cannot write in {dir:?}"))?;
        Ok(Self { creator: None, listener: Some(listener), exit_reason: Some(exit_reason) })
    }
}

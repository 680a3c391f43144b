//! The roles of [`crate::plan::remote`].

pub mod enclose;
pub mod pod;
mod supervisor;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal};
use serde::de::DeserializeOwned;

use super::shim;
use crate::error::{Context, Fault};
use crate::plan::launch::{READY, SOCKET, ShimPlan};
use crate::plan::remote::{AGAIN, GONE};
use crate::role::connections::readable;
use crate::role::endpoints::Endpoints;
use crate::role::{Args, block_on, finish, in_child, usage};
use crate::tree::{self, Force};

/// Runs a role that takes a `DIR`. It works in that folder, from where a socket's path is short.
pub fn run(role: &str, mut args: Args) -> Result<(), Fault> {
    let dir = args.required()?;
    match (role, rustix::process::chdir(&dir)) {
        ("relay", Err(_)) => Err(Fault::lost(GONE)),
        ("stop-all" | "wipe", Err(Errno::NOENT)) => Ok(()),
        (_, Err(errno)) => Err(Fault::os(format_args!("cannot enter {dir:?}"), errno)),
        ("relay", _) => relay(),
        ("supervise", _) => daemonize(read_plan()?, supervisor::run),
        ("is-supervised", _) if supervisor::is_running() => Ok(()),
        ("is-supervised", _) => Err(Fault::lost(GONE)),
        ("start-shim", _) => daemonize(read_plan()?, run_shim),
        ("stop", _) => stop_shim(),
        ("stop-all", _) => stop_shim().and_then(|()| supervisor::stop()),
        ("wipe", _) => wipe(args.next().is_some()).context(|| format!("cannot empty {dir:?}")),
        _ => Err(usage()),
    }
}

fn read_plan<T: DeserializeOwned>() -> Result<T, Fault> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).context(|| "cannot read the plan")?;
    postcard::from_bytes(&bytes).map_err(|_| usage())
}

/// Returns once a child that does `work` has sent [`READY`] on its stderr, or with what it said instead.
fn daemonize<T>(plan: T, work: fn(&T) -> Result<(), Fault>) -> Result<(), Fault> {
    let (mut ready_reader, ready_writer) = io::pipe().context(|| "cannot start")?;
    // The closure takes the writing end, and so closes the parent's.
    in_child(|| {
        rustix::stdio::dup2_stderr(ready_writer).context(|| "cannot start")?;
        rustix::process::setsid().context(|| "cannot start")?;
        work(&plan)
    })?;
    let mut said = Vec::new();
    ready_reader.read_to_end(&mut said).context(|| "cannot start")?;
    if said.last() == Some(&READY) {
        Ok(())
    } else {
        Err(Fault::lost(String::from_utf8_lossy(&said).trim()))
    }
}

fn run_shim(plan: &ShimPlan) -> Result<(), Fault> {
    let _supervisor = supervisor::connect();
    let endpoints = Endpoints::open_in(".".as_ref())?;
    let _ = std::fs::remove_file(AGAIN);
    let env: Vec<_> = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
        .collect();
    shim::run(plan, &env, endpoints)
}

/// Joins stdio to the shim. Succeeds when the shim has exited, unless another is to follow.
fn relay() -> Result<(), Fault> {
    let restarting = || {
        (supervisor::expects_new_shim() && supervisor::is_running())
            .then(|| Fault::lost("the sandbox is being restarted"))
    };
    let shim =
        UnixStream::connect(SOCKET).map_err(|_| restarting().unwrap_or(Fault::lost(GONE)))?;
    join_stdio(shim)?;
    restarting().map_or(Ok(()), Err)
}

/// Returns when `peer` has exited. If stdin ends first, so does this process.
fn join_stdio(peer: UnixStream) -> Result<(), Fault> {
    let own = |fd: std::os::fd::BorrowedFd| fd.try_clone_to_owned().map(File::from);
    let ends = own(io::stdin().as_fd())
        .and_then(|stdin| Ok((stdin, own(io::stdout().as_fd())?, peer.try_clone()?)));
    let (stdin, stdout, inward) = ends.context(|| "cannot start")?;
    std::thread::spawn(move || {
        // If the peer cannot be written to, it has exited, and its last output is still to be read.
        if pump(stdin, inward).is_ok() {
            finish(Err(Fault::lost("the caller has left")));
        }
    });
    match pump(peer, stdout) {
        Err(error) if error.kind() != io::ErrorKind::ConnectionReset => {
            Err(Fault::os("the caller has left", error))
        }
        _ => Ok(()),
    }
}

fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; crate::wire::MAX_CHUNK];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
    }
    Ok(())
}

/// Ends any shim, and waits until it has exited. It is sent a signal, since it may be another release's.
fn stop_shim() -> Result<(), Fault> {
    let Ok(shim) = UnixStream::connect(SOCKET) else { return Ok(()) };
    let action = || "cannot stop the shim";
    let pid = rustix::net::sockopt::socket_peercred(&shim).context(action)?.pid;
    let pidfd = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Ok(()),
        opened => opened.context(action)?,
    };
    // If it still listens, its pid has not passed to another process.
    if UnixStream::connect(SOCKET).is_ok() {
        let _ = rustix::process::pidfd_send_signal(&pidfd, Signal::TERM);
        block_on(readable(pidfd))?.context(action)?;
    }
    Ok(())
}

fn wipe(and_free: bool) -> io::Result<()> {
    if and_free {
        rustix::fs::chmod(".", rustix::fs::Mode::from_raw_mode(0o755))?;
    }
    let folder = File::open(".")?;
    for name in tree::names(&folder)? {
        tree::remove(folder.as_fd(), &name, Force::Yes)?;
    }
    Ok(())
}

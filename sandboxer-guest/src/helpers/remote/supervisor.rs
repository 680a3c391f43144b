//! The supervisor: it is there before anything else is started for a sandbox, and ends all that.
//!
//! A shim stays connected to it for life. So a virtual machine or a set of services ends with its
//! shim however that dies, and also if the caller is lost before there is one.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::fs::FlockOperation;
use rustix::process::{Pid, PidfdFlags};
use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;
use tokio::time::timeout;

use crate::error::{Context, Fault};
use crate::plan::remote::{AGAIN, COMPANION_LOG, Supervisor};
use crate::role::block_on;
use crate::role::connections::{self, readable};
use crate::sys;

const SOCKET: &str = "ward.sock";

/// Held for as long as a supervisor lives.
const LOCK: &str = "ward.lock";
const HALT_LIMIT: Duration = Duration::from_secs(60);

pub fn run(plan: &Supervisor) -> Result<(), Fault> {
    let _ = rustix::thread::set_name(c"sandboxer-super");
    let _lock = lock().context(|| "cannot lock the sandbox's folder")?;
    let listener = connections::listen(SOCKET.as_ref())?;
    let companion = File::create(COMPANION_LOG).and_then(|log| start(&plan.companion, log.into()));
    let mut companion = companion.context(|| format!("cannot run {:?}", plan.companion.first()))?;
    sys::block_all_signals(true);

    let watched = block_on(async {
        connections::take_stdio(false, Some(&[]))?;
        tokio::select! {
            watched = watch(listener, plan.deadline) => watched?,
            _ = exit_of(companion.as_ref()) => return Ok(()),
        }
        if let Some(mut halt) = start(&plan.halt, Stdio::null())? {
            let _ = timeout(HALT_LIMIT, exit_of(Some(&halt))).await;
            let _ = halt.kill();
        }
        io::Result::Ok(())
    });
    if let Some(companion) = &mut companion {
        let _ = companion.kill();
        let _ = companion.wait();
    }
    watched?.context(|| "cannot watch the sandbox")
}

/// Starts the program of `argv`, unless that is empty.
fn start(argv: &[OsString], stderr: Stdio) -> io::Result<Option<Child>> {
    if argv.is_empty() {
        return Ok(None);
    }
    sys::command(argv)?.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr).spawn().map(Some)
}

async fn exit_of(child: Option<&Child>) -> io::Result<()> {
    let Some(child) = child else { return std::future::pending().await };
    readable(rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?).await
}

/// Returns when it is time to end. A shim sends nothing on its connection; [`stop`] sends a byte.
async fn watch(listener: std::os::unix::net::UnixListener, deadline: Duration) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    while let Ok(accepted) = timeout(deadline, listener.accept()).await {
        let mut shim = accepted?.0;
        let has_left = tokio::select! {
            biased;
            read = shim.read_u8() => read.is_err(),
            _ = listener.accept() => false,
        };
        if !has_left || !expects_new_shim() {
            break;
        }
    }
    Ok(())
}

fn lock() -> io::Result<File> {
    let file = File::create(LOCK)?;
    rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
    Ok(file)
}

pub fn expects_new_shim() -> bool {
    std::path::Path::new(AGAIN).exists()
}

pub fn is_running() -> bool {
    File::open(LOCK)
        .is_ok_and(|file| rustix::fs::flock(file, FlockOperation::NonBlockingLockShared).is_err())
}

/// Connects to the supervisor, if there is one. A shim keeps this open for life.
pub fn connect() -> Option<UnixStream> {
    UnixStream::connect(SOCKET).ok()
}

/// Tells any supervisor to end the sandbox, and waits until it has.
pub fn stop() -> Result<(), Fault> {
    if let Some(mut supervisor) = connect() {
        let _ = supervisor.write_all(&[0]);
    }
    // A supervisor that is already ending the sandbox no longer listens, but still has the lock.
    if is_running() {
        lock().context(|| "cannot wait for the sandbox to end")?;
    }
    Ok(())
}

//! The supervisor: it is there before anything else is started for a sandbox, and ends all that.
//!
//! A shim stays connected to it for life. So a virtual machine or a set of services ends with its
//! shim however that dies, and also if the caller is lost before there is one.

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
use crate::program::connections::{self, readable};
use crate::sys;

const SOCKET: &str = "ward.sock";

/// Held for as long as a supervisor lives.
const LOCK: &str = "ward.lock";
const HALT_LIMIT: Duration = Duration::from_secs(60);

pub fn run(plan: &Supervisor) -> Result<(), Fault> {
    let _ = rustix::thread::set_name(c"sandboxer-super");
    let _lock = lock().context(|| "cannot lock the sandbox's folder")?;
    let listener = connections::listen(SOCKET.as_ref())?;
    let start = |argv: &[_], stderr: Stdio| match argv {
        [] => Ok(None),
        argv => sys::command(argv)?
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr)
            .spawn()
            .map(Some),
    };
    let companion = File::create(COMPANION_LOG).and_then(|log| start(&plan.companion, log.into()));
    let mut companion = companion.context(|| format!("cannot run {:?}", plan.companion.first()))?;
    sys::block_all_signals(true);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let watched = runtime.and_then(|runtime| {
        runtime.block_on(async {
            connections::take_stdio(false, true)?;
            tokio::select! {
                watched = watch(listener, plan.deadline) => watched?,
                _ = exit_of(companion.as_ref()) => return Ok(()),
            }
            if let Some(mut halt) = start(&plan.halt, Stdio::null())? {
                let _ = (timeout(HALT_LIMIT, exit_of(Some(&halt))).await, halt.kill());
            }
            Ok(())
        })
    });
    let _ = companion.as_mut().map(|child| (child.kill(), child.wait()));
    watched.context(|| "cannot watch the sandbox")
}

async fn exit_of(child: Option<&Child>) -> io::Result<()> {
    let Some(child) = child else { return std::future::pending().await };
    readable(rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?).await
}

/// Returns when it is time to end. A shim says nothing, and whoever dismisses the supervisor sends a byte.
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
        if !has_left || !expects_another() {
            break;
        }
    }
    Ok(())
}

fn lock() -> io::Result<File> {
    let file = File::create(LOCK)?;
    Ok(rustix::fs::flock(&file, FlockOperation::LockExclusive).map(|()| file)?)
}

pub fn expects_another() -> bool {
    std::path::Path::new(AGAIN).exists()
}

pub fn lives() -> bool {
    File::open(LOCK)
        .is_ok_and(|file| rustix::fs::flock(file, FlockOperation::NonBlockingLockShared).is_err())
}

/// A shim's connection, if there is a supervisor.
pub fn join() -> Option<UnixStream> {
    UnixStream::connect(SOCKET).ok()
}

/// Returns once any supervisor has done its work.
pub fn dismiss() -> Result<(), Fault> {
    if let Some(mut supervisor) = join() {
        let _ = supervisor.write_all(&[0]);
    }
    // One that is already at that work no longer listens.
    if lives() {
        lock().context(|| "cannot wait for the sandbox to end")?;
    }
    Ok(())
}

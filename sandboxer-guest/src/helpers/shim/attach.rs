//! The program whose stdio carries the guest's connection.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::error::{Context, Fault};
use crate::plan::launch::{SHIM_START_LIMIT, ShimPlan};
use crate::role::connections::readable;
use crate::sys;
use crate::wire::Client;

/// How long the guest has to end by itself, and then the engine to end it.
const GRACE: Duration = Duration::from_secs(3);
const HALT_LIMIT: Duration = Duration::from_secs(30);

const MAX_STDERR: u64 = 8 << 10;

type Env = [(String, OsString)];

pub struct Attachment {
    attach: Child,
    halt: Option<Command>,
}

impl Attachment {
    /// Fails with the program's own words if no guest answers.
    pub async fn start(plan: &ShimPlan, env: &Env) -> Result<(Self, Client), Fault> {
        let action = || format!("cannot run {:?}", plan.attach.first());
        let mut attachment = Self::spawn(plan, env).context(action)?;
        let child = &mut attachment.attach;
        let reader =
            take_pipe(&mut child.stdout).and_then(Receiver::from_owned_fd).context(action)?;
        let writer = take_pipe(&mut child.stdin).and_then(Sender::from_owned_fd).context(action)?;
        let stderr =
            take_pipe(&mut child.stderr).and_then(Receiver::from_owned_fd).context(action)?;
        let diagnostics = spawn_local(async move {
            let mut start = stderr.take(MAX_STDERR);
            let mut said = Vec::new();
            let _ = start.read_to_end(&mut said).await;
            // The program would block on a full pipe.
            let _ = tokio::io::copy(&mut start.into_inner(), &mut tokio::io::sink()).await;
            String::from_utf8_lossy(&said).trim().to_owned()
        });
        let fault = match timeout(SHIM_START_LIMIT, Client::connect(reader, writer)).await {
            Ok(Ok(guest)) => return Ok((attachment, guest)),
            Ok(Err(fault)) => fault,
            Err(_) => Fault::lost("the guest did not start in time"),
        };
        attachment.finish().await;
        Err(match timeout(GRACE, diagnostics).await {
            Ok(Ok(said)) if !said.is_empty() => Fault::lost(said),
            _ => fault,
        })
    }

    fn spawn(plan: &ShimPlan, env: &Env) -> io::Result<Self> {
        let command = |argv, stdio: fn() -> Stdio| {
            let mut command = sys::command(argv)?;
            command.env_clear().envs(env.iter().cloned());
            command.stdin(stdio()).stdout(stdio()).stderr(stdio());
            io::Result::Ok(command)
        };
        let halt = command(&plan.halt, Stdio::null).ok();
        Ok(Self { attach: command(&plan.attach, Stdio::piped)?.spawn()?, halt })
    }

    /// Returns once the guest has exited, or all has been done to end it.
    pub async fn finish(&mut self) {
        if self.has_succeeded().await {
            return;
        }
        if let Some(Ok(mut halt)) = self.halt.as_mut().map(Command::spawn) {
            succeeds_within(&mut halt, HALT_LIMIT).await;
            let _ = halt.kill();
        }
        succeeds_within(&mut self.attach, GRACE).await;
        self.kill();
    }

    /// Whether `attach` has succeeded, which it does when the guest has exited.
    pub async fn has_succeeded(&mut self) -> bool {
        succeeds_within(&mut self.attach, GRACE).await
    }

    pub fn kill(&mut self) {
        let _ = self.attach.kill();
        let _ = self.attach.wait();
    }
}

fn take_pipe(pipe: &mut Option<impl Into<OwnedFd>>) -> io::Result<OwnedFd> {
    Ok(pipe.take().ok_or(io::ErrorKind::BrokenPipe)?.into())
}

async fn succeeds_within(child: &mut Child, limit: Duration) -> bool {
    if let Ok(None) = child.try_wait()
        && let Ok(pidfd) = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())
    {
        let _ = timeout(limit, readable(pidfd)).await;
    }
    child.try_wait().is_ok_and(|status| status.is_some_and(|status| status.success()))
}

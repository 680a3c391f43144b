//! Starting, finding and ending a sandbox's process on this machine: its guest, or its shim.

use std::fs::{self, File};
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::gateway;
use sandboxer_guest::plan::launch::{
    Confinement, EXIT_REASON, Isolation, Launch, READY, SHIM_START_LIMIT, SOCKET, ShimPlan,
};
use sandboxer_guest::wire::{Ending, Probe};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::time::{sleep, timeout};

use crate::backend::{Condition, SandboxContext};
use crate::connection::{Channel, Transport};
use crate::host::{Tool, when_not_busy};
use crate::model::printable;
use crate::state::{Lock, Presence, ProcessStamp, remove_tree};
use crate::{Error, ErrorCode, Result};

const START_LIMIT: Duration = SHIM_START_LIMIT.saturating_mul(2);
const CONNECT_LIMIT: Duration = Duration::from_secs(60);
const STOP_LIMIT: Duration = Duration::from_secs(60);
const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// How long a shim, or a guest that is not a PID 1, gets to end the sandbox.
const TERMINATE_LIMIT: Duration = Duration::from_secs(45);

/// The reason for an end that left no exit reason.
pub const GUEST_KILLED: &str = "guest_killed";
/// In the sandbox's folder: what is mounted over a file that is to look empty.
pub const EMPTY_FILE: &str = "empty";
const MAX_REPORT: usize = 16 << 10;

/// A guest, a shim or a gateway that has started.
pub struct Launched {
    pub process: ProcessStamp,
    pub transport: Transport,
    pub confinement: Confinement,
}

/// The launcher's command, for [`launch`].
pub fn command(guest: &Path, context: Option<&SandboxContext>) -> Command {
    let mut command = Command::new(guest);
    command.arg(role(context)).env_clear();
    command
}

/// The launcher's first argument.
pub fn role(context: Option<&SandboxContext>) -> &'static str {
    if context.is_some_and(|context| context.creator.is_some()) { "launch-for" } else { "launch" }
}

/// [`launch`], for a guest that must end with the sandbox's creator, which may be another process.
pub async fn launch_for(
    context: Option<&SandboxContext>,
    command: Command,
    mut request: Launch,
    isolate: impl FnOnce() -> Result<Isolation>,
) -> Result<Launched> {
    let Some(creator) = context.and_then(|context| context.creator.as_ref()) else {
        return launch(command, &request, isolate).await;
    };
    request.creator = creator.pid;
    let launched = launch(command, &request, isolate).await;
    // A pid can be used again. If the creator still runs, it is the process that the launcher has found.
    if creator.presence() != Presence::Running {
        return Err(Error::new(ErrorCode::NotReady, "the sandbox's creator has exited"));
    }
    launched
}

/// Runs the launcher, and waits until its guest is confined. A failure there is `backend_failed`.
///
/// `isolate` runs while the launcher starts. If it fails, or this is cancelled, the launcher reads no plan and exits.
#[tracing::instrument(level = "debug", skip_all)]
pub async fn launch(
    mut command: Command,
    launch: &Launch,
    isolate: impl FnOnce() -> Result<Isolation>,
) -> Result<Launched> {
    let action = || "cannot start the launcher";
    let (connection, stdin) = socket_pair().context(action)?;
    let mut connection = Transport::from(connection);
    let (report, stderr) = socket_pair().context(action)?;
    // The kernel then says who wrote, with the pid as we see it.
    rustix::net::sockopt::set_socket_passcred(&report, true).context(action)?;
    // With no `pre_exec`, this is a `posix_spawn`: none of our code runs in the child.
    command.stdin(stdin).stdout(Stdio::null()).stderr(stderr);
    let lock = match &launch.dir {
        Some(dir) => Some(lock_for_launch(dir.as_ref()).await?),
        None => None,
    };
    let child = when_not_busy(move || command.spawn()).await.context(action)?;
    let launcher = Launcher { child, lock };
    let plan = launch.encode(&isolate()?).context(action)?;
    let sent = connection.writer.write_all(&plan).await;

    let failed = |message: String| Error::new(ErrorCode::BackendFailed, message);
    let finished = async { tokio::join!(read_report(&report), launcher.wait()) };
    let Ok((reported, ())) = timeout(START_LIMIT, finished).await else {
        return Err(failed("the guest did not start in time".into()));
    };
    let (pid, confinement) = match reported.context(action)? {
        Ok(ready) => ready,
        Err(text) if text.trim().is_empty() => return Err(ended_early()),
        Err(text) => return Err(failed(printable(&text.trim().replace('\n', "; ")))),
    };
    let process = sent.and_then(|()| ProcessStamp::of(pid)).context(|| "cannot find the guest")?;
    Ok(Launched { process, transport: connection, confinement })
}

/// The error for a guest that ended with nothing said, before its start was complete.
pub(crate) fn ended_early() -> Error {
    Error::new(ErrorCode::BackendFailed, "the guest ended as it started")
}

/// Starts a shim that runs `plan` with the environment of `tool`. With a context, the shim listens in the
/// sandbox's folder. Without one, it ends with the connection that this gives.
pub async fn start_shim(
    tool: &Tool,
    plan: ShimPlan,
    context: Option<&SandboxContext>,
) -> Result<(ProcessStamp, Transport)> {
    let mut request = Launch::new(tool.env.clone());
    request.dir = context.map(|context| context.dir().into());
    let command = command(&tool.guest, context);
    let shim = launch_for(context, command, request, || Ok(Isolation::Shim(plan))).await?;
    Ok((shim.process, shim.transport))
}

/// Whether the handle names a guest or a shim, which may still be running.
pub fn has_started(context: &SandboxContext) -> bool {
    context.handle::<ProcessStamp>().is_some()
}

/// Our end, and the launcher's.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

/// Locks the exit reason in a sandbox's folder. A stop waits for this lock, since the launcher of a
/// start that was cancelled would otherwise write in a folder that is being removed.
async fn lock_for_launch(dir: &Path) -> Result<Lock> {
    let path = dir.join(EXIT_REASON);
    let made = File::options().append(true).create(true).mode(0o600).open(&path);
    made.context(|| format!("cannot write in {dir:?}"))?;
    Lock::on_path(&path).await
}

/// The child process that starts a guest and then exits. Dropping this has it reaped, and never blocks.
struct Launcher {
    child: Child,
    /// From [`lock_for_launch`], and held until the child has exited.
    lock: Option<Lock>,
}

impl Launcher {
    /// Reaps it if it has exited. A host that ignores SIGCHLD, or a forked one, has no such child.
    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    async fn wait(mut self) {
        let pidfd = rustix::process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty());
        // While it is still our child, its pid cannot have passed to another process.
        if self.is_running()
            && let Ok(Ok(pidfd)) = pidfd.map(Receiver::from_owned_fd_unchecked)
        {
            let _ = pidfd.readable().await;
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if !self.is_running() {
            return;
        }
        let pid = Pid::from_child(&self.child);
        let lock = self.lock.take();
        // On a thread of its own, since the runtime may be shutting down.
        let reaper = std::thread::Builder::new().name("sandboxer-reap".into()).spawn(move || {
            let wait = || rustix::process::waitpid(Some(pid), WaitOptions::empty());
            let _ = rustix::io::retry_on_intr(wait);
            drop(lock);
        });
        if reaper.is_err() {
            let _ = self.child.wait();
        }
    }
}

/// The pid and the report of the guest that says it is ready, or all that was said instead.
async fn read_report(socket: &UnixStream) -> io::Result<Result<(u32, Confinement), String>> {
    let mut text = Vec::new();
    while text.len() < MAX_REPORT {
        let mut bytes = [0; 1024];
        let (length, sender) =
            socket.async_io(Interest::READABLE, || receive(socket, &mut bytes)).await?;
        match (&bytes[..length], sender) {
            ([], _) => break,
            ([report @ .., READY], Some(pid)) => return Ok(Ok((pid, Confinement::decode(report)))),
            (bytes, _) => text.extend(bytes),
        }
    }
    Ok(Err(String::from_utf8_lossy(&text).into()))
}

fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<u32>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length = rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(bytes)],
        &mut control,
        RecvFlags::empty(),
    )?
    .bytes;
    // At the end of the stream there is no sender, and a pid of 0 that rustix has no type for.
    if length == 0 {
        return Ok((0, None));
    }
    let sender = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmCredentials(sender)) => Some(sender.pid.as_raw_pid() as u32),
        _ => None,
    };
    Ok((length, sender))
}

pub async fn connect(dir: &Path) -> Result<Transport> {
    let connect = async {
        // A socket's path has room for 107 bytes, and this one is short however long `dir` is.
        let dir = File::open(dir)?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
        loop {
            match UnixStream::connect(&path).await {
                // The guest's backlog is full.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    sleep(Duration::from_millis(5)).await
                }
                connected => return connected,
            }
        }
    };
    let connected =
        timeout(CONNECT_LIMIT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    connected.map(Transport::from).map_err(|error| {
        match Error::os("cannot reach the guest", error) {
            error if error.code() == ErrorCode::ResourceExhausted => error,
            error => error.reword(ErrorCode::ConnectionLost, str::to_owned),
        }
    })
}

pub async fn probe(context: &SandboxContext) -> Result<Probe> {
    Channel::open(connect(context.dir()).await?).await?.probe().await
}

/// Whether a guest listens in `dir`, for when its pid is not known.
pub(crate) async fn guest_answers(dir: &Path) -> bool {
    !connect(dir).await.is_err_and(|error| error.code() == ErrorCode::ConnectionLost)
}

/// Stops the guest that listens in `dir`, for when its pid is not known.
pub(crate) async fn ask_guest_to_stop(dir: &Path) -> Result<()> {
    let stopped = async { Channel::open(connect(dir).await?).await?.stop().await }.await;
    let Err(error) = stopped else { return Ok(()) };
    // It may be exiting anyway. The kernel then closes our connection first, and its socket a moment later.
    let closed = async {
        while guest_answers(dir).await {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(CLOSE_LIMIT, closed).await.map_err(|_| error)
}

/// Whether the process that the handle names still runs, and if not, why it ended.
pub fn inspect(context: &SandboxContext) -> Condition {
    let presence =
        context.handle::<ProcessStamp>().map_or(Presence::Unknown, |guest| guest.presence());
    if presence == Presence::Running {
        return Condition::Running;
    }
    let path = context.dir().join(EXIT_REASON);
    let mut word = Vec::new();
    let _ = File::open(&path).and_then(|file| file.take(64).read_to_end(&mut word));
    let (reason, at) = match (Ending::from_word(&word), presence) {
        (Some(ending), _) => {
            (ending.word(), fs::metadata(&path).and_then(|file| file.modified()).ok())
        }
        (None, Presence::EarlierBoot) => ("host_restarted", None),
        (None, Presence::Exited) => (GUEST_KILLED, None),
        (None, _) => return Condition::Running,
    };
    Condition::ended(reason, at.and_then(|at| at.try_into().ok()))
}

#[cfg(feature = "kubernetes")]
pub fn is_disconnected(context: &SandboxContext) -> bool {
    fs::read(context.dir().join(EXIT_REASON))
        .is_ok_and(|word| word == sandboxer_guest::plan::launch::DISCONNECTED.as_bytes())
}

/// Asks the guest or the shim to end the sandbox, and returns once nothing runs in it any more.
pub async fn stop(context: &SandboxContext) -> Result<()> {
    signal(context, &[(Signal::TERM, TERMINATE_LIMIT), (Signal::KILL, STOP_LIMIT)]).await
}

/// Returns once a guest that has begun to exit has done so. It closes its socket first, and is still there while the
/// kernel ends its other processes and its mounts.
pub async fn wait_if_exiting(context: &SandboxContext) {
    let guest = context.handle::<ProcessStamp>().filter(ProcessStamp::is_exiting);
    if let Some(Ok(pidfd)) =
        guest.and_then(|it| it.open().ok()).map(Receiver::from_owned_fd_unchecked)
    {
        let _ = timeout(STOP_LIMIT, pidfd.readable()).await;
    }
}

/// Kills a guest that is a PID 1. The kernel ends a pid namespace with that process.
pub async fn kill(context: &SandboxContext) -> Result<()> {
    signal(context, &[(Signal::KILL, STOP_LIMIT)]).await
}

/// Sends each signal in turn, until the process exits within the time that is given for it.
#[tracing::instrument(level = "debug", skip_all)]
async fn signal(context: &SandboxContext, attempts: &[(Signal, Duration)]) -> Result<()> {
    // See `lock_for_launch`. With no such file, nothing has been launched.
    let path = context.dir().join(EXIT_REASON);
    let launched = Lock::wait_for(|| Ok(File::open(&path).and_then(Lock::try_shared)?));
    let _ = timeout(STOP_LIMIT, launched).await;

    let guest = context.handle::<ProcessStamp>().ok_or(Presence::Unknown);
    let pidfd = match guest.and_then(|guest| guest.open()) {
        Ok(pidfd) => pidfd,
        Err(Presence::Unknown) => return ask_guest_to_stop(context.dir()).await,
        Err(_) => return Ok(()),
    };
    let pidfd = Receiver::from_owned_fd_unchecked(pidfd).context(|| "cannot watch the guest")?;
    for &(signal, limit) in attempts {
        let _ = rustix::process::pidfd_send_signal(&pidfd, signal);
        if timeout(limit, pidfd.readable()).await.is_ok() {
            return Ok(());
        }
    }
    Err(Error::new(
        ErrorCode::BackendFailed,
        "a process of the sandbox is stuck in the kernel, and does not die",
    ))
}

/// Removes what was made for the launcher, and by it, in the sandbox's folder.
pub fn tidy(dir: &Path) -> Result<()> {
    let names = [SOCKET, gateway::SOCKET, EXIT_REASON, EMPTY_FILE];
    names.iter().try_for_each(|name| remove_tree(&dir.join(name)))
}

#[test]
fn a_dropped_launcher_blocks_nothing_and_is_reaped_with_no_runtime() {
    let dir = tempfile::tempdir().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let child = Command::new("sleep").arg("30").spawn().unwrap();
    let pid = Pid::from_child(&child);
    let exists = || rustix::process::test_kill_process(pid).is_ok();
    let is_locked =
        || File::open(dir.path().join(EXIT_REASON)).and_then(Lock::try_shared).unwrap().is_none();
    runtime.block_on(async {
        drop(Launcher { child, lock: Some(lock_for_launch(dir.path()).await.unwrap()) });
    });
    drop(runtime);
    assert!(exists() && is_locked(), "the drop waited for it");

    rustix::process::kill_process(pid, Signal::KILL).unwrap();
    let started = std::time::Instant::now();
    while exists() || is_locked() {
        assert!(started.elapsed() < Duration::from_secs(30), "it is still a zombie");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[tokio::test]
async fn a_guest_that_closes_its_connection_before_its_socket_has_stopped() {
    let dir = tempfile::tempdir().unwrap();
    let listener = tokio::net::UnixListener::bind(dir.path().join(SOCKET)).unwrap();
    let exit = async move {
        // The second is the look at whether it still listens.
        for _ in 0..2 {
            drop(listener.accept().await.unwrap());
        }
    };
    tokio::join!(ask_guest_to_stop(dir.path()), exit).0.unwrap();
}

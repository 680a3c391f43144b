//! The guest proper: PID 1 of the sandbox, which serves the host's requests.
//!
//! One thread runs commands and connections. File calls run on a small pool, and a watchdog thread
//! ends the sandbox on time whatever the others are doing.

mod bpf;
mod environment;
mod exec;
mod family;
mod files;
mod options;
mod output;
mod reaper;
mod requests;
mod seccomp;
mod slots;
mod start;
mod watchdog;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::DumpableBehavior;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{LocalSet, spawn_local};

pub use options::Options;
use requests::Guest;
use watchdog::Watchdog;

use crate::launch::READY;
use crate::sys;
use crate::wire::{Context, Ending, Fault, Server};

const FILE_THREADS: usize = 32;

pub fn run(options: Options) -> Result<(), Fault> {
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    protect_self(&options).context(|| "cannot confine the guest")?;
    let listener = match &options.listen {
        Some(path) => Some(listen(path)?),
        None => options.listen_fd.map(Into::into),
    };
    let creator = options.creator.as_ref().and_then(|pidfd| pidfd.try_clone().ok());
    let watchdog = Watchdog::start(options.creator, options.epitaph).context(|| "cannot start")?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(FILE_THREADS)
        .build()
        .context(|| "cannot start")?;

    let serving = LocalSet::new().block_on(&runtime, async {
        let guest = Rc::new(Guest::new(watchdog)?);
        let stdio = take_stdio(options.stdio, options.report)?;
        if let Some(stdio) = stdio {
            spawn_local(serve_stdio(Rc::clone(&guest), stdio, creator, listener.is_some()));
        }
        match listener {
            Some(listener) => accept(guest, listener).await,
            None => std::future::pending().await,
        }
    });
    serving.context(|| "cannot start")
}

/// Binds a socket that only this user can connect to, in place of one that an earlier guest left.
pub fn listen(path: &Path) -> Result<std::os::unix::net::UnixListener, Fault> {
    use std::os::unix::fs::FileTypeExt;
    if path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
        let _ = std::fs::remove_file(path);
    }
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o177));
    let listener = std::os::unix::net::UnixListener::bind(path);
    rustix::process::umask(umask);
    listener.context(|| format!("cannot listen on {path:?}"))
}

/// The workload has the guest's user id. What keeps it off the guest is that the kernel drops a
/// `SIGKILL` or `SIGSTOP` sent to PID 1 from inside, all other signals are blocked, and nobody may
/// trace, or reach through `/proc`, a process that is not dumpable.
fn protect_self(options: &Options) -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    sys::reset_signals();
    sys::block_all_signals(true);
    // Where the guest is not PID 1, orphans must still come to it.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::thread::set_name(c"sandboxer-guest")?;
    if options.confine {
        rustix::thread::set_no_new_privs(true)?;
        if options.scope_sockets {
            sys::scope_abstract_sockets()?;
        }
        sys::install_seccomp(&seccomp::filter(options.no_set_id))?;
    }
    Ok(())
}

type Stdio = (Box<dyn AsyncRead + Unpin>, Box<dyn AsyncWrite + Unpin>);

/// Moves the connection on stdio, if there is one, out of the way of the commands' own stdio.
fn take_stdio(connected: bool, report: bool) -> io::Result<Option<Stdio>> {
    let take = |fd| rustix::io::fcntl_dupfd_cloexec(fd, 3);
    let (stdin, stdout) = (take(rustix::stdio::stdin())?, take(rustix::stdio::stdout())?);
    let connection = connected.then(|| connection_on(stdin, stdout)).transpose()?;
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    if report {
        rustix::io::write(rustix::stdio::stderr(), &[READY])?;
        rustix::stdio::dup2_stderr(&null)?;
    }
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(connection)
}

/// Stdio is two pipes or two sockets, depending on who made it.
fn connection_on(stdin: OwnedFd, stdout: OwnedFd) -> io::Result<Stdio> {
    if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&stdin)?.st_mode).is_fifo() {
        let reader = pipe::Receiver::from_owned_fd(stdin)?;
        return Ok((Box::new(reader), Box::new(pipe::Sender::from_owned_fd(stdout)?)));
    }
    let adopt = |fd: OwnedFd| {
        rustix::io::ioctl_fionbio(&fd, true)?;
        UnixStream::from_std(fd.into())
    };
    Ok((Box::new(adopt(stdin)?), Box::new(adopt(stdout)?)))
}

async fn serve_stdio(
    guest: Rc<Guest>,
    (reader, writer): Stdio,
    peer: Option<OwnedFd>,
    has_listener: bool,
) {
    serve(&guest, reader, writer, peer).await;
    if !has_listener || !guest.is_claimed() {
        guest.watchdog.end(Ending::Abandoned);
    }
}

async fn accept(guest: Rc<Guest>, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((socket, _)) if is_from_outside(&socket) => {
                let guest = Rc::clone(&guest);
                spawn_local(async move {
                    let (peer, (reader, writer)) =
                        (sys::peer_pidfd(socket.as_fd()), socket.into_split());
                    serve(&guest, reader, writer, peer).await;
                });
            }
            Ok(_) => {}
            // Out of descriptors: the caller waits in the backlog until one is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// The socket is out of the workload's sight; this holds even if a mount were to show it. A peer
/// outside our pid namespace has no pid in it.
fn is_from_outside(socket: &UnixStream) -> bool {
    !rustix::process::getpid().is_init()
        || socket.peer_cred().is_ok_and(|peer| peer.pid().is_none_or(|pid| pid == 0))
}

/// Serves a connection until it ends, or the `peer` process does: a child that it has forked may
/// hold the socket open for long after.
async fn serve(
    guest: &Rc<Guest>,
    reader: impl AsyncRead + Unpin,
    writer: impl AsyncWrite + Unpin,
    peer: Option<OwnedFd>,
) {
    let peer = peer.and_then(|pidfd| pipe::Receiver::from_owned_fd_unchecked(pidfd).ok());
    let accept = |request, stream| drop(spawn_local(Rc::clone(guest).answer(request, stream)));
    tokio::select! {
        // A peer that fails the greeting has been sent our version, and can tell its user.
        _ = Server::serve(reader, writer, accept) => {}
        Some(()) = async { peer?.readable().await.ok() } => {}
    }
}
